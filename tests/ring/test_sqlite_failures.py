"""The embedded store refuses a damaged file, and says so when it cannot write."""

import json
import os
import resource
import shutil
import subprocess
import time
from contextlib import closing, suppress

import pytest

from ring.errors import Fault, Unreachable
from ring.sqlite import open_database
from ring.sqlite_file import FILE_NAME
from ring.store import Committed, Create, Unknown
from ringyard.doctor.embedded import judge_folder
from ringyard.local.process import PortClaims, Process, stop_all, wait_until
from tests.support import http
from tests.support.up import RINGYARD


def opened(database):
    store = database.client()
    store.open(lambda: None)
    return store


async def fill(store, prefix):
    assert await store.commit([Create(f"/{prefix}{n}", os.urandom(3000)) for n in range(100)]) == Committed()


@pytest.fixture(params=["stopped", "killed"])
async def folder(request, tmp_path):
    """A data folder as its process left it. After a kill, the latest writes are in SQLite's log."""
    live, left = tmp_path / "live", tmp_path / "left? 100%"
    with open_database(live) as database:
        await fill(opened(database), "a")
    with open_database(live) as database:
        await opened(database).commit([Create("/last", b"write")])
        if request.param == "killed":
            return shutil.copytree(live, left)
    return live.rename(left)


async def test_a_sound_file_opens_whole(folder):
    assert judge_folder(folder).level == "ok"
    with open_database(folder) as database:
        assert all(await opened(database).read(["/a0", "/a99", "/last"]))


@pytest.mark.parametrize("kept", [0, 1, 100, 4096, 200_000, 204_800, -8192])
def test_a_file_that_was_cut_is_refused_and_left_as_it_is(folder, kept):
    file = folder / FILE_NAME
    file.write_bytes(file.read_bytes()[:kept])
    before = {path: path.read_bytes() for path in (file, *folder.glob("*-wal"))}
    with (
        pytest.raises(Fault, match=r"ringyard.sqlite is damaged: it has been cut.*ringyard restore"),
        open_database(folder),
    ):
        pass
    assert "is damaged" in judge_folder(folder).detail
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("folder", ["stopped"], indirect=True)
def test_a_file_that_lacks_one_byte_is_refused(folder):
    os.truncate(folder / FILE_NAME, (folder / FILE_NAME).stat().st_size - 1)
    with pytest.raises(Fault, match="has been cut to"), open_database(folder):
        pass


@pytest.mark.parametrize("folder", ["killed"], indirect=True)
def test_a_log_without_its_database_is_refused(folder):
    (folder / FILE_NAME).unlink()
    with pytest.raises(Fault, match="it is missing"), open_database(folder):
        pass


async def test_no_write_to_a_deleted_file_is_acknowledged(tmp_path, caplog):
    with open_database(tmp_path) as database:
        store = opened(database)
        (tmp_path / FILE_NAME).unlink()
        assert await store.commit([Create("/a")]) == Unknown()
        with pytest.raises(Unreachable, match="removed or replaced"):
            await store.read(["/a"])
    assert store.session is None and "removed or replaced" in caplog.text


def test_doctor_names_a_full_disk(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: usage)
    assert "only 4,096 bytes free" in judge_folder(tmp_path).detail


def test_a_replica_that_cannot_write_says_so_and_resumes_with_its_leases(tmp_path):
    with closing(PortClaims()) as ports:
        address = f"127.0.0.1:{ports.claim()}"
        url, log = f"http://{address}", tmp_path / "solo.log"
        command = [*RINGYARD, "serve", f"--store=sqlite:{tmp_path / 'data'}", f"--listen={address}"]
        replica = Process("solo", command, log)

        def ready():
            with suppress(ConnectionError):
                return http.call(url, "GET", "/readyz").status == 200

        def submit(id, **fields):
            return http.call(url, "POST", "/v1/requests", {"id": id, "resources": {"cpu": 1}, **fields})

        replica.start()
        try:
            wait_until(ready, "the replica", [replica], seconds=60)
            http.call(url, "PUT", "/v1/hosts/h1", {"resources": {"cpu": 2}})
            assert submit("leased", ttl="3s").status == 201
            lease_ends = time.monotonic() + 3
            limits = resource.prlimit(replica.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(replica.pid, resource.RLIMIT_FSIZE, (65_536, limits[1]))

            for reply in (submit("late"), http.call(url, "GET", "/readyz")):
                assert reply.status == 503 and "the embedded store has failed" in reply.body["detail"]
            doctor = subprocess.run([*RINGYARD, "doctor", "--url", url, "-o", "json"], capture_output=True, timeout=60)
            (finding,) = (each for each in json.loads(doctor.stdout)["items"] if each["level"] == "problem")
            assert "the embedded store has failed" in finding["detail"] and "Free space" in finding["remedy"]
            time.sleep(max(lease_ends + 0.2 - time.monotonic(), 0))
            assert not ready()

            resource.prlimit(replica.pid, resource.RLIMIT_FSIZE, limits)
            wait_until(ready, "the replica to resume", [replica], seconds=30)
            assert submit("late").status == 201
            assert http.call(url, "GET", "/v1/requests/leased").body["state"] == "placed"
        finally:
            stop_all([replica])
    assert log.read_text().count("Calls get 503") == 1 and "works again" in log.read_text()
    assert replica.exit_status == 0 and "Traceback" not in log.read_text()
