"""What every format's first release stored, this release opens whole. make.py makes the fixtures."""

import asyncio
import json
import shutil

import pytest

from coordinator.backup.kinds import KINDS, REQUESTS, kind_at
from coordinator.backup.walking import walk
from ring import codec
from ring.sqlite import open_database
from ringyard.cli.main import run
from scheduler.model.records import TOMBSTONE
from tests.coordinator.backup.ledgers import opened
from tests.formats.at_work import check_at_work
from tests.formats.make import EXPECTED, FORMATS
from tests.formats.served import Served
from tests.support import http
from tests.support.cluster import Cluster
from tests.support.up import running_up

pytestmark = [
    pytest.mark.parametrize("number", range(codec.FIRST_FORMAT, codec.FORMAT + 1)),
    pytest.mark.filterwarnings("ignore:Python 3.14 will, by default, filter extracted tar archives"),
]


def unpack(number, name, folder):
    archive = FORMATS / str(number) / f"{name}.tar.xz"
    assert archive.exists(), f"format {number} has no stored fixture; run `python -m tests.formats.make`"
    shutil.unpack_archive(archive, folder)
    return json.loads((folder / EXPECTED).read_text())


def as_far_as(now, then):
    """`now` without the fields that were gained since. A record stored as a list gains empty ones at its end."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_far_as(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) >= len(then) and not any(now[len(then) :]):
        return list(map(as_far_as, now, then))
    return now


def check_records(bodies):
    """Each, by its kind, loses no field and no value by being read and written again."""
    for kind, body in bodies:
        again = codec.unpack(codec.encode(codec.from_plain(body, kind.record)))
        assert as_far_as(again, body) == body


def check_whole(url, expected):
    served = Served(url)
    ledger = served.ok("GET", "/v1/cluster")["ledger"]
    assert len(ledger) == 16 and expected.get("ledger", ledger) == ledger  # Format 1 has none, and gets one.
    state = served.state()
    for key, request in list(expected["state"]["requests"].items()):
        if "ended_at" in request:  # Its hour is usually over, so it is being removed. `check_records` has read it.
            state["requests"].pop(key, None)
            del expected["state"]["requests"][key]
    assert as_far_as(state, expected["state"]) == expected["state"]
    assert all(state[kind].keys() == items.keys() for kind, items in expected["state"].items())
    for body in expected["sent"]:
        if f"{body.get('tenant', 'default')}/{body['id']}" in state["requests"]:
            assert http.call(url, "POST", "/v1/requests", body).status == 200, body
    assert run(["audit", "--url", url]) == 0
    check_at_work(served)
    served.release_to_zero()
    assert run(["audit", "--url", url]) == 0


async def read_store(folder):
    with open_database(folder) as database:
        (store := database.client()).open(lambda: None)
        nodes = [each async for part in walk(store, KINDS) for each in part]
        await store.close()
    return [(kind_at(path), codec.unpack(node.data)) for path, node in nodes if node.data != TOMBSTONE]


def test_the_embedded_store(number, tmp_path):
    expected = unpack(number, "embedded", tmp_path / "data")
    bodies = asyncio.run(read_store(tmp_path / "data"))
    assert sum(kind is REQUESTS for kind, _ in bodies) == len(expected["sent"])
    check_records(bodies)
    with running_up(tmp_path / "data") as up:
        check_whole(up.url, expected)


def test_zookeepers_own_files(number, tmp_path):
    expected = unpack(number, "zookeeper", tmp_path)
    with Cluster(tmp_path, 1, flags={"session-timeout": "30s"}) as cluster:
        check_whole(cluster.urls[0], expected)


def test_a_backup(number, tmp_path, cluster):
    expected = unpack(number, "backup", tmp_path)
    backup = opened((tmp_path / "backup").read_bytes())
    assert backup.counts["request"] == len(expected["sent"])
    assert "default+waiting" in [each.key for each in (backup.reservation, *backup.reservation.later)]
    try:
        assert run(["restore", str(tmp_path / "backup"), "--url", cluster.urls[0]]) == 0
        check_whole(cluster.urls[1], expected)
    finally:
        Served(cluster.urls[0]).remove_all()
