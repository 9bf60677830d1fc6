import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError

from ringyard import Client
from ringyard.local.demo import TENANT, TENANTS, run_demo
from ringyard.local.process import LOOPBACK, PortClaims
from tests.support import http
from tests.support.cluster import host
from tests.support.processes import has_ended
from tests.support.up import RINGYARD, running_up
from tests.support.waiting import eventually

both_stores = pytest.mark.parametrize(
    "store_flags", [(), pytest.param(("--zookeeper",), marks=pytest.mark.integration)], ids=["embedded", "zookeeper"]
)


@pytest.fixture
def spare_port():
    """The first of three."""
    with closing(PortClaims()) as claims:
        yield claims.claim(3)


def complaint_of_up(data, port, *flags) -> str:
    command = [*RINGYARD, "up", f"--data={data}", f"--port={port}", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    return line


def assert_shows_every_step(output: str) -> None:
    assert sorted(re.findall(r"request \d: placed by (r\d)", output)) == ["r1", "r2", "r3"], output
    assert re.search(r"kicked r\d( -> r\d)+", output), output
    assert re.search(r"placed by the coordinator.*: \d+ on r\d, \d+ on r\d", output), output
    assert re.search("fine-tuning waits: .*room.*\n.*transcode waits: .*quota.*\n.*monthly waits: .*gate", output), (
        output
    )


def users_own(requests: list[dict]) -> list[dict]:
    return [request for request in requests if request["tenant"] not in TENANTS]


@both_stores
@pytest.mark.integration
def test_the_demo_runs_twice_over_one_folder_and_keeps_the_users_work(tmp_path, spare_port, store_flags):
    data = tmp_path / "data"
    with running_up(data, "--demo", *store_flags) as up:
        assert_shows_every_step(up.output)
        curl = shlex.split(re.search(r"curl .*", up.output)[0])
        assert f"{up.url}/v1/requests" in curl
        mine = http.call(up.url, "POST", "/v1/requests", json.loads(curl[-1]))
        assert mine.status == 201

        assert "in use by another Ringyard" in complaint_of_up(data, spare_port, *store_flags)
        children = psutil.Process(up.pid).children(recursive=True)
    assert up.exit_status == 0 and "Traceback" not in up.output
    assert len(children) == (4 if store_flags else 0) and all(map(has_ended, children))

    other_store = () if store_flags else ("--zookeeper",)
    assert re.search("holds an? .* cluster; .* --zookeeper", complaint_of_up(data, spare_port, *other_store))

    with running_up(data, "--demo", *store_flags) as up:
        assert_shows_every_step(up.output)
        (kept,) = users_own(http.call(up.url, "GET", "/v1/requests").body["items"])
        assert (kept["uid"], kept["instances"]) == (mine.body["uid"], mine.body["instances"])
        psutil.Process(up.pid).send_signal(signal.SIGINT)
        assert up.wait(30) and up.exit_status == 0


@both_stores
def test_a_busy_port_is_named_and_nothing_is_made(tmp_path, spare_port, store_flags):
    with socket.create_server((LOOPBACK, spare_port + 1)):
        complaint = complaint_of_up(tmp_path / "data", spare_port, *store_flags)
    assert f"port {spare_port + 1} " in complaint and "in use" in complaint
    assert not (tmp_path / "data").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to call as another user")
def test_another_user_can_neither_call_nor_read_the_data(tmp_path):
    (tmp_path / "data").mkdir(mode=0o755)
    with running_up(tmp_path / "data", "--replicas=1") as up:
        assert {file.stat().st_mode & 0o077 for file in (tmp_path / "data").glob("ringyard.sqlite*")} == {0}
        os.seteuid(65534)  # A socket belongs to the user who made it.
        try:
            theirs = http.call(up.url, "POST", "/v1/requests", {"resources": {"cpu": 1}, "run": {"command": ["id"]}})
        finally:
            os.seteuid(0)
        assert theirs.status == 403 and "user 65534" in theirs.body["detail"]
        assert http.call(up.url, "GET", "/v1/requests").body["items"] == []


@both_stores
def test_up_takes_tokens_and_closes_its_zookeeper(tmp_path, store_flags):
    tokens = f"--tokens={tmp_path / 'tokens'}"
    token = subprocess.check_output([*RINGYARD, "token", "create", "ops", "--role=admin", tokens], text=True).strip()
    with running_up(tmp_path / "data", "--replicas=2", tokens, *store_flags) as up:
        assert http.call(up.url, "GET", "/v1/hosts").status == 401
        with Client(up.url, token=token) as client:
            assert list(client.list_hosts()) == []
        if store_flags:
            with closing(KazooClient(re.search(r"ZooKeeper at ([\d.:]+)", up.output)[1])) as stranger:
                stranger.start()
                with pytest.raises(NoAuthError):
                    stranger.get_children("/ringyard")
                stranger.stop()


def test_a_file_is_refused_as_the_data_folder(tmp_path, spare_port):
    (tmp_path / "notes").touch()
    assert "cannot use" in complaint_of_up(tmp_path / "notes", spare_port)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child's life to its parent's")
def test_up_outlives_a_replica_but_no_server_outlives_up(tmp_path):
    with running_up(tmp_path / "data", "--zookeeper", "--replicas=2") as up:
        children = {child.pid: child for child in psutil.Process(up.pid).children()}
        children[int(re.search(r"r2 .* pid (\d+)", up.output)[1])].kill()
        eventually(lambda: "r2 was ended by signal 9; its hosts pass to r1" in up.output)
        assert up.running

        up.kill()

        assert len(children) == 3
        assert eventually(lambda: all(map(has_ended, children.values())))


@pytest.mark.integration
async def test_the_demo_keeps_a_users_host_and_request_and_clears_its_own_leftovers(own_cluster):
    cluster = own_cluster
    cluster.add(host("example-a1-1", 3))
    mine = cluster.submit("mine")
    assert cluster.submit("leftover", tenant=TENANT).status == 201
    lines = []

    await run_demo(cluster.urls[0], lines.append)

    assert_shows_every_step("\n".join(lines))
    assert cluster.ok("GET", "/v1/hosts/example-a1-1")["capacity"] == {"cpu": 3}
    assert [request["uid"] for request in users_own(cluster.items("requests"))] == [mine.body["uid"]]


@pytest.mark.integration
async def test_on_a_full_cluster_the_demo_says_so_and_shows_nothing_false(own_cluster):
    cluster = own_cluster
    await run_demo(cluster.urls[0], lambda line: None)
    assert cluster.submit("everything", 16, count=len(cluster.owners())).status == 201  # The examples give way.
    lines = []

    await run_demo(cluster.urls[0], lines.append)

    assert any("no routing to show" in line for line in lines)
    assert not any("placed by" in line for line in lines)
    assert cluster.read("everything").outcome == "placed"
