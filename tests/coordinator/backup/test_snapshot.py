"""A copy that is taken under writes is the ledger at one moment."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from random import Random

import pytest

from coordinator.backup import service
from coordinator.backup.messages import LedgerCatchUp
from coordinator.backup.service import Backups
from coordinator.leader.garbage_collector import GarbageCollector
from scheduler.model.errors import InUse, Refusal
from scheduler.model.records import USAGE
from scheduler.shard import slice
from tests.coordinator.backup.ledgers import backup_bytes, differences, opened, put_pool
from tests.support.rig import until


class InTurn:
    """Each call goes to the next replica, as behind a balancer, and only after `before(name)`."""

    def __init__(self, rig, before=lambda name: asyncio.sleep(0)):
        self.shard_picker, self.before = itertools.cycle(list(rig.replicas.values())), before

    def __getattr__(self, name):
        async def call(*arguments):
            await self.before(name)
            return await getattr(next(self.shard_picker).backups.exports, name)(*arguments)

        return call


@asynccontextmanager
async def churning(rig):
    """Hosts, requests, pools and groups come and go without a break. Yields the list of finished rounds."""
    rounds, stop = [], asyncio.Event()

    async def churn(number):
        random, via = Random(number), f"r{number % 3 + 1}"
        while not stop.is_set():
            own, body = f"own-{number}-{len(rounds)}", {"count": random.choice([1, 1, 12])}
            if number % 3 == 0:
                await rig.add({"name": own, "resources": {"cpu": 1}})
                body = {"where": {"host": own}}
            elif number == 1:
                body = {"shared": {"ip": 1}, "constraints": [{"type": "apart", "by": "host", "group": "g"}]}
            with suppress(Refusal):
                await rig.submit(f"x{number}", via=via, **body)
            await rig.release(f"x{number}", via=via)
            with suppress(InUse):
                await (rig.any.host_edits.delete(own) if number % 3 == 0 else asyncio.sleep(0))
            rounds.append(number)

    await rig.add(*({"name": f"h{n}", "resources": {"cpu": 2}} for n in range(12)))
    await put_pool(rig, "net", {"resources": {"ip": 9}})
    workers = asyncio.gather(*map(churn, range(9)))
    try:
        yield rounds
    finally:
        stop.set()
        await workers


async def test_steady_writes_raise_no_false_alarm_and_tear_no_backup(either_rig, monkeypatch):
    monkeypatch.setattr(service, "NODES_PER_REPLY", 25)
    async with churning(either_rig) as rounds:
        requests = 0
        while len(rounds) < 20 or not requests:
            assert await differences(InTurn(either_rig)) == []
            # Opening it refuses a request whose host or pool is missing.
            backup = opened(await backup_bytes(InTurn(either_rig)))
            assert all(counters["amounts", "cpu"] <= 2000 for counters in backup.recount.hosts.values())
            requests += backup.counts["request"]


class Outrun:
    """A store in which a request is placed before each read of usage, unless the owner is paused by then."""

    def __init__(self, rig):
        self.rig, self.placing = rig, []

    def __getattr__(self, name):
        return getattr(self.rig.stores["r1"], name)

    async def read(self, paths):
        if any(path.startswith(USAGE) for path in paths):
            self.placing.append(task := asyncio.ensure_future(self.rig.submit(f"x{len(self.placing)}", via="r2")))
            await until(lambda: task.done() or self.rig["r2"].context.shard.slice.pauses)
        return await self.rig.stores["r1"].read(paths)


async def test_writers_that_always_outrun_the_reader_are_paused_and_lose_nothing(rig, monkeypatch):
    for module in (slice, service):
        monkeypatch.setattr(module, "PAUSE_SECONDS", 600)  # Only its asker can end it in time.
    await rig.add_on("r2", 1000)
    store = Outrun(rig)
    assert await differences(Backups(replace(rig["r1"].context, store=store)).exports) == []
    async with asyncio.timeout(30):
        assert [submitted.created for submitted in await asyncio.gather(*store.placing)] == [True] * len(store.placing)
    assert len(store.placing) > 2


async def test_a_request_that_came_and_went_during_the_scan_leaves_no_trace(rig, monkeypatch):
    """Its usage is read while it stands, and afterwards only a tombstone, which names no host, is left of it."""
    await rig.add_on("r2", 4)

    async def before(call):
        await (rig.submit("x") if call == "page" else rig.release("x"))

    monkeypatch.setattr(service.Exports, "page", _without_requests(service.Exports.page))

    assert await differences(InTurn(rig, before)) == []


def _without_requests(page):
    """As when a request is placed just after the scan has passed its bucket."""

    async def scan(self, cursor):
        whole = await page(self, cursor)
        return type(whole)([record for record in whole.records if not record[0].startswith("/requests")], whole.next)

    return scan


async def test_a_change_of_the_ring_during_the_scan_loses_nothing(rig):
    await rig.add({"name": "h", "resources": {"cpu": 4}})

    async def before(call):
        if call == "changes" and "r4" not in rig.replicas:
            await rig.submit("before")
            rig.start("r4")
            await rig.settle()
            await rig.submit("after")

    assert opened(await backup_bytes(InTurn(rig, before))).counts["request"] == 2


async def test_an_idle_cluster_is_neither_paused_nor_written_to(rig, monkeypatch):
    await rig.add_on("r1", 4)
    await rig.submit("x")
    monkeypatch.delattr(slice.Pauses, "begin")
    rig.stores["r1"].on_commit = lambda commit, ops: pytest.fail(f"committed {ops}")
    assert await differences(rig.any.backups.exports) == []


async def test_a_pause_holds_writes_back_until_it_ends_or_lapses(rig, monkeypatch):
    await rig.add_on("r1", 4)
    standing = rig["r1"].context.shard.slice.pauses
    monkeypatch.setattr(slice, "PAUSE_SECONDS", 600)
    standing.begin("ends")
    placing = asyncio.ensure_future(rig.submit("x"))
    assert (await asyncio.wait([placing], timeout=0.1))[1]
    monkeypatch.setattr(slice, "PAUSE_SECONDS", 0.05)
    standing.begin("its asker has died")
    standing.end("ends")
    assert (await placing).created


async def test_a_journal_that_was_trimmed_meanwhile_fails_the_copy(rig):
    start = await rig.any.backups.exports.start()
    await rig.add_on("r2", 4)
    garbage_collector = GarbageCollector(rig["r1"].context)
    for _ in range(12):
        await garbage_collector.tidy(rig["r1"].context.membership.ring.epoch)
    with pytest.raises(InUse, match="trimmed"):
        await rig.any.backups.exports.changes(LedgerCatchUp(start.mark))
