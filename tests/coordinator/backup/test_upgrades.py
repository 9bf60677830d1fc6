"""Replicas of two formats never share a ring. A release of the next format is made by raising the number."""

import asyncio
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from coordinator.backup import ledger_copy
from coordinator.backup.walking import read_ring
from ring import codec
from ring.errors import FormatTooNew
from ring.membership import OlderMembers
from ring.store import Conflict
from ringyard import Client
from ringyard.local.cluster import ReplicaProcess
from ringyard.local.process import PortClaims, stop_all, wait_until
from tests.coordinator.backup.ledgers import differences
from tests.support.cluster import host
from tests.support.waiting import eventually

OLD, NEW = codec.FORMAT, codec.FORMAT + 1
TOO_OLD = f"the cluster stores format {NEW}, but this release reads only up to {OLD}"


@pytest.fixture
def start(bare_rig, monkeypatch):
    """Starts a replica of either release."""
    monkeypatch.setattr(codec, "FORMAT", NEW)

    def start(name, newest):
        bare_rig.start(name)
        bare_rig[name].context.membership.newest_format = newest

    return start


async def test_a_new_replica_joins_only_once_the_old_ones_have_left(bare_rig, start):
    rig = bare_rig
    start("r1", OLD)
    await rig.settle()
    start("r2", NEW)
    rig["r2"].context.membership._name_wait = 0
    rig.stores["r2"].on_commit = lambda commit, ops: pytest.fail(f"committed {ops}")
    with pytest.raises(OlderMembers, match=rf"format {OLD} \(r1\). Stop all old replicas, then start the new"):
        await rig.running["r2"]
    assert (await read_ring(rig.stores["r1"]))[0].format == OLD

    start("r3", NEW)
    await rig.stop("r1")
    while not rig["r3"].ready:
        await asyncio.sleep(0.005)
    assert (await read_ring(rig.stores["r3"]))[0].format == NEW


async def test_a_replica_that_is_too_old_writes_nothing(bare_rig, start):
    start("r1", NEW)
    await bare_rig.settle()
    start("r2", OLD)
    bare_rig.stores["r2"].on_commit = lambda commit, ops: pytest.fail(f"committed {ops}")
    with pytest.raises(FormatTooNew, match=TOO_OLD):
        await bare_rig.running["r2"]


async def test_nor_does_one_that_the_level_overtakes_while_it_joins(bare_rig, start):
    rig, outcomes = bare_rig, []
    start("r1", OLD)
    await rig.settle()
    start("r2", NEW)

    async def after_the_last_old_one_leaves(commit, ops):
        await rig.stop("r1")
        while (await read_ring(rig.stores["r2"]))[0].format < NEW:
            await asyncio.sleep(0.005)
        outcomes.append(await commit(ops))
        return outcomes[-1]

    start("r3", OLD)
    rig.stores["r3"].on_commit = after_the_last_old_one_leaves
    with pytest.raises(FormatTooNew, match=TOO_OLD):
        await rig.running["r3"]
    assert [type(outcome) for outcome in outcomes] == [Conflict]


async def test_a_tool_that_is_too_old_does_not_judge_the_ledger(bare_rig, start, monkeypatch):
    start("r1", NEW)
    await bare_rig.settle()
    # For the tool alone: the replica shares this process, and would stop if it were too old as well.
    monkeypatch.setattr(ledger_copy, "codec", SimpleNamespace(**vars(codec) | {"FORMAT": OLD}))
    with pytest.raises(FormatTooNew, match=TOO_OLD):
        await differences(bare_rig.any.backups.exports)


class NewerReplica(ReplicaProcess):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        program = f"import ring.codec; ring.codec.FORMAT = {NEW}; from ringyard.cli.main import main; main()"
        self._command = [sys.executable, "-P", "-c", program, *self._command[self._command.index("serve") :]]


@pytest.fixture
def launch(tmp_path):
    """Starts a replica's process. One of the same name has the same port."""
    with closing(PortClaims()) as claims:
        ports, started = {}, []

        def launch(release, name, store, session_timeout="30s"):
            port = ports.get(name) or ports.setdefault(name, claims.claim())
            flags = {"store": store, "session-timeout": session_timeout}
            started.append(release(name, port, flags, tmp_path / f"{len(started)}.log"))
            started[-1].start()
            return started[-1]

        yield launch
        stop_all(started)


def settle(*replicas):
    def agreed():
        rings = {replica.ready_ring() for replica in replicas}
        return len(rings) == 1 and None not in rings and rings.pop()[1] == {replica.name for replica in replicas}

    wait_until(agreed, "one ring", replicas, 60)


def test_an_old_process_on_a_newer_embedded_store_says_why_and_exits(launch, tmp_path):
    settle(newer := launch(NewerReplica, "r1", f"sqlite:{tmp_path}/data"))
    stop_all([newer])
    older = launch(ReplicaProcess, "r1", f"sqlite:{tmp_path}/data")
    assert (older.wait(60), older.exit_status) == (True, 1)
    assert TOO_OLD in older.log_tail()


@pytest.mark.integration
def test_an_old_process_exits_if_the_level_rose_while_it_was_away(launch, zookeeper, tmp_path):
    store = f"zk://{zookeeper.address}/away/{tmp_path.name}"
    settle(older := launch(ReplicaProcess, "r1", store, "3s"))
    older.pause()
    settle(launch(NewerReplica, "r2", store))
    older.resume()
    assert (older.wait(60), older.exit_status) == (True, 1)
    assert TOO_OLD in older.log_tail()


def test_a_rolling_upgrade_under_load_fails_no_call(launch, zookeeper, tmp_path):
    store = f"zk://{zookeeper.address}/rolling/{tmp_path.name}"
    replicas = [launch(ReplicaProcess, name, store) for name in ("r1", "r2", "r3")]
    settle(*replicas)
    urls, stop, rounds = [replica.url for replica in replicas], threading.Event(), [0] * 3
    with Client(urls) as client:
        client.put_hosts(host(f"h{number}", 2) for number in range(30))
        client.put_pool("net", {"resources": {"ip": 10}})
        kept = client.submit(id="kept", count=30, resources={"cpu": 1}, strategy="spread")

    def work(worker):
        shapes = itertools.cycle([{}, {"count": 9}, {"shared": {"ip": 1}}])
        with Client(urls[worker:] + urls[:worker]) as client:
            while not stop.wait(0.01):
                placed = client.submit(id=f"w{worker}-{rounds[worker]}", resources={"cpu": 1}, **next(shapes))
                assert client.get_request(placed.id).instances == placed.instances
                client.release(placed)
                rounds[worker] += 1

    def see_progress():
        before = list(rounds)
        eventually(lambda: any(each.done() for each in workers) or all(map(int.__lt__, before, rounds)), 90)

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work, worker) for worker in range(3)]
        try:
            for index, older in enumerate(list(replicas)):
                see_progress()
                stop_all([older])
                assert older.exit_status == 0
                replicas[index] = launch(ReplicaProcess, older.name, store)
                settle(*replicas)
            see_progress()
        finally:
            stop.set()
        for worker in workers:
            worker.result()

    with Client(urls) as client:
        assert [request.instances for request in client.list_requests()] == [kept.instances]
        assert sum(each.used["cpu"] for each in client.list_hosts()) == 30
