"""Who decides a request: a shard where it can, with a ticket under a quota, and else the leader in batches."""

import asyncio
from collections import Counter

import pytest

from scheduler.model.config import TENANT, ConfigChange, Tenant
from scheduler.model.errors import NoRoom, OverQuota
from scheduler.model.records import group_path
from tests.coordinator.moves.harness import key, running_harness
from tests.support.rig import until

APART = {"type": "apart", "by": "host"}


@pytest.fixture
async def harness(tmp_path):
    async with running_harness(tmp_path) as harness:
        labels = [{"zone": f"z{n % 3}", "rack": f"r{n // 12}", "disk": "hdd" if n % 2 else "ssd"} for n in range(60)]
        await harness.rig.add(*({"name": f"h{n}", "resources": {"cpu": 8}, "labels": labels[n]} for n in range(60)))
        await harness.pool("net", resources={"ip": 20})
        yield harness


async def set_quota(harness, cpu):
    await harness.rig.any.config.change([ConfigChange(TENANT, "default", Tenant({"cpu": cpu * 1000}))])
    for replica in harness.rig.replicas.values():
        await replica.context.shard.barrier()


async def race(harness, count, **fields):
    sends = (harness.rig.submit(f"x{n}", via=f"r{n % 3 + 1}", **fields) for n in range(count))
    results = await asyncio.gather(*sends, return_exceptions=True)
    placed = [each.record for each in results if not isinstance(each, Exception)]
    return placed, Counter(type(each) for each in results if isinstance(each, Exception))


@pytest.mark.parametrize(
    ("fields", "coordinated"),
    [
        ({"prefer": {"disk": "ssd"}}, False),
        ({"count": 3, "constraints": [{"type": "apart", "by": "rack"}]}, False),
        ({"count": 8, "constraints": [{"type": "together", "by": "rack"}]}, False),
        ({"prefer": {"disk": "tape"}}, True),
        ({"count": 3, "constraints": [{"type": "spread", "by": "zone"}]}, True),
        ({"constraints": [APART | {"group": "db"}]}, True),
        ({"shared": {"ip": 1}}, True),
    ],
)
async def test_a_shard_decides_what_it_can_know_to_be_best_also_under_a_quota(harness, fields, coordinated):
    await set_quota(harness, 100)
    assert (await harness.rig.submit("x", **fields)).record.route.coordinated is coordinated


async def test_racing_shards_fill_a_quota_exactly(harness):
    await set_quota(harness, 20)
    placed, refused = await race(harness, 50)
    assert (len(placed), refused) == (20, {OverQuota: 30})
    assert not any(record.route.coordinated for record in placed)


async def test_a_ticket_that_finds_no_room_is_returned_and_voids_no_claim(harness):
    await set_quota(harness, 16)
    await harness.rig.submit("full", 8, where={"host": "h0"})
    with pytest.raises(NoRoom):
        await harness.rig.submit("second", 8, where={"host": "h0"})
    assert (await harness.rig.submit("elsewhere", 8)).created
    assert harness.rig[harness.coordinator].context.shard.slice.rules.sweep == 0


async def test_racing_requests_of_a_group_and_a_pool_share_transactions_and_keep_every_rule(harness):
    writes = []

    async def note(commit, ops):
        writes.extend(op for op in ops if op.path == group_path(key("web")))
        return await commit(ops)

    harness.rig.stores[harness.coordinator].on_commit = note
    rules = [APART | {"group": "db"}, {"type": "spread", "by": "zone", "group": "web"}]
    placed, refused = await race(harness, 30, shared={"ip": 1}, constraints=rules)
    hosts = [int(record.hosts[0][1:]) for record in placed]
    assert (len(set(hosts)), refused) == (20, {NoRoom: 10})
    assert sorted(Counter(number % 3 for number in hosts).values()) == [6, 7, 7]
    await asyncio.gather(*(harness.rig.release(record.spec.id) for record in placed))
    assert await harness.used() == {} and len(writes) <= 20


async def test_a_group_takes_every_host_and_its_record_does_not_grow(harness):
    async def size():
        return len((await harness.rig.stores["r1"].read([group_path(key("db"))]))[0].data)

    rules = [APART | {"group": "db"}]
    await harness.rig.submit("first", constraints=rules)
    small = await size()
    placed, refused = await race(harness, 61, constraints=rules)
    assert (len({record.hosts[0] for record in placed}), refused, await size()) == (59, {NoRoom: 2}, small)
    await harness.rig.release(placed[0].spec.id)
    assert (await harness.rig.submit("again", constraints=rules)).record.hosts == placed[0].hosts


async def test_a_silent_shard_holds_up_only_what_needs_its_hosts(harness, monkeypatch):
    monkeypatch.setattr("coordinator.routing.shard_picker._SILENT_AFTER", 8)
    rig, leader = harness.rig, harness.coordinator
    silent, ring = next(name for name in rig.replicas if name != leader), rig.any.context.membership.ring
    await until(lambda: silent in rig[leader].shard_picker.digests)
    withheld = []
    rig.intercept = lambda pipe, frame: silent in pipe.route and not withheld.append((pipe, frame))
    for number, fields in enumerate([{}, {"shared": {"ip": 1}}, {"prefer": {"disk": "tape"}}] * 3):
        record = (await rig.submit(f"x{number}", via=leader, **fields)).record
        assert ring.owner(record.hosts[0]) != silent
    its_host = next(name for n in range(60) if ring.owner(name := f"h{n}") == silent)
    waiting = asyncio.create_task(rig.submit("there", via=leader, where={"host": its_host}, shared={"ip": 1}))
    await asyncio.sleep(0.1)
    assert not waiting.done()
    rig.intercept = lambda *_: False
    for pipe, frame in withheld:
        pipe.outbox.put_nowait(frame)
    assert (await waiting).record.hosts == [its_host]


async def test_room_that_a_busy_leader_has_not_yet_seen_freed_is_found(harness):
    async def churn(client):
        for number in range(8):
            await harness.rig.submit(f"c{client}-{number}", shared={"ip": 2})
            await harness.rig.release(f"c{client}-{number}")

    await asyncio.gather(*map(churn, range(10)))
    assert (await harness.rig.any.pools.get("net")).used == {}
