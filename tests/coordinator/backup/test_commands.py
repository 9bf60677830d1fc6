"""backup, restore and audit as an operator runs them, against real processes."""

import asyncio
import base64
import json
import os
import socket
import threading

import pytest
from msgspec import structs

from coordinator.backup.kinds import POOLS
from ring import codec
from ring.sqlite import open_database
from ring.store import ANY_VERSION, Delete, Put
from ringyard.cli.main import run
from scheduler.model.records import host_path
from tests.coordinator.backup.ledgers import COUNTS, IN_WORDS, opened
from tests.formats.served import Served
from tests.support.up import running_up


@pytest.fixture
def ringyard(capsys):
    def command(url, *words):
        status = run([*map(str, words), "--url", url])
        out, err = capsys.readouterr()
        return status, out + err

    return command


@pytest.fixture
def nobody():
    """The URL of a port that is this test's, and refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def test_from_embedded_to_zookeeper_and_back(ringyard, lent, original_folder, tmp_path):
    cluster = lent
    there, back, urls = tmp_path / "there", tmp_path / "back", ",".join(cluster.urls)
    with running_up(original_folder) as up:
        embedded, zookeeper = Served(up.url), Served(cluster.urls[2])
        status, printed = ringyard(up.url, "backup", there, "-o", "json")
        assert (status, json.loads(printed).items() >= {**COUNTS, "format": codec.FORMAT}.items()) == (0, True)
        assert ringyard(urls, "restore", there)[1].startswith(f"Restored {IN_WORDS}, as of")
        assert zookeeper.state() == embedded.state()

        assert cluster.submit("later", 0.5, where="plain").status == 201
        assert ringyard(urls, "backup", back)[0] == 0
        status, printed = ringyard(up.url, "restore", back)
        assert status == 1 and "needs a cluster without hosts or requests" in printed
        embedded.remove_all()
        assert ringyard(up.url, "restore", back)[0] == 0
        assert embedded.state() == zookeeper.state()
        assert ringyard(up.url, "audit") == (0, f"Audited {IN_WORDS.replace('29', '30')}: 0 differences.\n")


async def test_a_damaged_ledger_fails_the_audit_and_replaces_no_backup(ringyard, original_folder, tmp_path):
    with open_database(original_folder) as database:
        (store := database.client()).open(lambda: None)
        (node,) = await store.read([POOLS.path("net")])
        pool = structs.replace(codec.decode(node.data, POOLS.record), used={})
        await store.commit([Put(POOLS.path("net"), codec.encode(pool), ANY_VERSION), Delete(host_path("shrunk"), -1)])
    (file := tmp_path / "backup").write_bytes(b"yesterday's")

    def operate():
        with running_up(original_folder) as up:
            return [ringyard(up.url, *words) for words in (["audit"], ["audit", "-o", "json"], ["backup", file])]

    text, document, backup = await asyncio.to_thread(operate)
    assert text[0] == 1 and text[1].splitlines()[1:] == [
        "host shrunk: it is missing, but request default+big draws on it",
        "pool net: ip is stored as 0, but the requests add up to 7",
        f"Audited {IN_WORDS.replace('43', '42')}: 3 differences.",
    ]
    assert (document[0], [each["kind"] for each in json.loads(document[1])["differences"]]) == (
        1,
        ["usage", "host", "pool"],
    )
    assert backup[0] == 1 and "the host 'shrunk', which is missing" in backup[1]
    assert file.read_bytes() == b"yesterday's"


def test_an_unfinished_restore_is_abandoned(ringyard, cluster, original):
    backup, url = opened(original.backup), cluster.urls[0]
    records = [(noun, name, base64.b64encode(data).decode()) for noun, name, data in backup.stored()]
    cluster.ok("PUT", "/v1/ledger/restore", {"backup": backup.checksum, "format": 1, "total": len(records)})
    try:
        cluster.ok("POST", "/v1/ledger/restore", {"backup": backup.checksum, "first": 0, "records": records[:75]})
        status, printed = ringyard(url, "audit")
        assert status == 1 and "a restore is under way" in printed
        cluster.settle()
    finally:
        assert ringyard(url, "restore", "--abandon") == (0, "Removed 75 records; no restore is under way.\n")
    assert cluster.submit("x").outcome == "never_fits"
    assert ringyard(url, "audit") == (0, "Audited 0 hosts and 0 requests: 0 differences.\n")


def test_a_file_is_judged_before_any_cluster_is_asked(ringyard, nobody, original, tmp_path):
    (good := tmp_path / "good").write_bytes(original.backup)
    (cut := tmp_path / "cut").write_bytes(original.backup[:-1])
    for words, status, cause in [
        (["restore", good, "--dry-run"], 0, f"Would restore {IN_WORDS}, as of 2027-01-15"),
        (["restore", cut], 2, "does not match its checksum"),
        (["restore", __file__], 2, "not a Ringyard backup"),
        (["restore", tmp_path / "absent"], 2, "No such file"),
        (["restore", tmp_path], 2, "Is a directory"),
        (["restore"], 2, "give either"),
        (["restore", good, "--abandon"], 2, "give either"),
        (["backup", tmp_path], 2, "not a regular file"),
        (["backup", tmp_path / "absent" / "file"], 2, "cannot write in"),
        (["restore", good], 3, "cannot reach"),
        (["backup", good], 3, "cannot reach"),
        (["audit"], 3, "cannot reach"),
    ]:
        outcome = ringyard(nobody, *words)
        assert outcome[0] == status and cause in outcome[1], (words, outcome)
    assert (sorted(tmp_path.iterdir()), good.read_bytes()) == ([cut, good], original.backup)


def test_a_backup_is_read_from_a_pipe(ringyard, nobody, original, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[original.backup], daemon=True).start()
    assert ringyard(nobody, "restore", pipe, "--dry-run")[0] == 0
