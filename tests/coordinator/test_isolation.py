"""One failing loop, item or stored record harms only itself."""

import asyncio
from contextlib import closing

import pytest
from msgspec import structs

from coordinator.backup.audit import audit
from coordinator.backup.ledger_copy import LedgerCopy, fill
from coordinator.backup.messages import Repair
from coordinator.leader.timers import Due, TimerRule
from coordinator.queue import free_room
from ring import codec
from ring.errors import Fault, Unreachable
from ring.store import ANY_VERSION, Create, Delete, Put
from ringyard.doctor.asking import Reply, Visit
from ringyard.doctor.checks import judge_replicas
from scheduler.model.errors import InUse, NoRoom, Unreadable
from scheduler.model.hosts import Usage
from scheduler.model.pools import PoolSpec
from scheduler.model.records import group_path, host_path, pool_path, profile_path, request_path, usage_path
from tests.support.rig import until

APART = [{"type": "apart", "by": "host", "group": "db"}]


def leader(rig):
    return rig[rig.any.context.membership.ring.coordinator]


async def overwrite(rig, path, data=b"\x92\x02\x85half"):
    await rig.stores["r1"].commit([Put(path, data, ANY_VERSION)])


async def restart(rig):
    names = list(rig.replicas)
    for name in names:
        await rig.stop(name)
    for name in names:
        rig.start(name)
    await rig.settle()


async def reaches(rig, id, state):
    async with asyncio.timeout(10):
        while (record := await rig.any.reads.request("default", id)).state != state:
            await asyncio.sleep(0.02)
    return record


async def differences(rig):
    with closing(LedgerCopy()) as snapshot:
        await fill(snapshot, rig.any.backups.exports)
        return audit(snapshot)


async def repair(rig):
    for kind, name in {(each.kind, each.name) for each in await differences(rig)}:
        await rig.any.repairs.repair(Repair(kind, name))
    assert await differences(rig) == []


async def problems(rig):
    """What `doctor` says of controllers and records."""
    health = Reply(200, codec.to_plain(await rig.any.health.of_cluster()))
    ring = Reply(200, {"replicas": [{"name": "r1", "url": "http://127.0.0.1"}]})
    visit = Visit("http://127.0.0.1", Reply(200, {"status": "ok"}), Reply(200), ring, Reply(200), failures=health)
    return {each.subject: each.detail for each in judge_replicas([visit], False) if each.level == "problem"}


async def test_a_loop_that_fails_answers_its_callers_and_starts_again(rig):
    await rig.add_on("r1", 1)
    replica = leader(rig)
    replica.leader.on_caught_up.append(lambda *_: {}["bug"])
    with pytest.raises(Unreachable, match="doctor"):
        await replica.leader.catch_up()
    replica.leader.on_caught_up.pop()
    assert (await rig.submit("x", wait="1h")).created
    assert (await rig.submit("y", wait="1h")).record.state == "pending"
    assert "KeyError: 'bug'" in (await problems(rig))[f"controller leader_state on {replica.context.name}"]


async def test_a_waiter_that_raises_says_so_and_holds_nobody_up(rig, monkeypatch):
    await rig.add_on("r1", 2)
    await rig.submit("first", 2)
    await rig.submit("cursed", 2, wait="1h", priority=5)
    await rig.submit("next", 1, wait="1h")
    place = free_room.place
    monkeypatch.setattr(
        free_room, "place", lambda s, spec, *rest: 1 / 0 if spec.id == "cursed" else place(s, spec, *rest)
    )
    await rig.release("first")
    await reaches(rig, "next", "placed")
    replica = leader(rig)
    assert replica.queue.planner.room.equivalence_class_of("default+cursed").pending_reason.code == "internal"
    status = replica.context.controllers.status["queue"]
    assert status.restarts == 0 and status.item_failures > 0


async def test_a_timer_that_raises_stops_no_other(rig):
    await rig.add_on("r1", 2)
    cursed = TimerRule(lambda record: Due(0) if record.spec.id == "cursed" else None, lambda *_: 1 / 0)
    leader(rig).leader.timers.rules.append(cursed)
    await rig.submit("cursed", ttl="1h")
    await rig.submit("brief", ttl="1s")
    await reaches(rig, "brief", "expired")
    assert leader(rig).context.controllers.status["timers"].item_failures == 1


async def test_an_unreadable_request_keeps_its_room_until_it_is_released_and_recounted(rig):
    await rig.add(*({"name": name, "resources": {"cpu": 1}} for name in "ab"))
    (kept,) = (await rig.submit("victim")).record.hosts
    await rig.submit("other", ttl="1h")
    await overwrite(rig, request_path("default+victim"))
    await restart(rig)
    assert "cpu" in str((await rig.submit("next", wait="1h")).record.pending_reason)
    assert await rig.ids() == ["next", "other"] and "request default+victim" in await problems(rig)
    with pytest.raises(Unreadable, match="victim"):
        await rig.any.reads.request("default", "victim")
    with pytest.raises(InUse, match="victim"):
        await rig.any.repairs.repair(Repair("host", kept))

    await rig.release("victim")
    await restart(rig)
    await rig.submit("last", wait="1h")
    await rig.release("other")
    assert (await reaches(rig, "next", "placed")).hosts != [kept]
    await repair(rig)
    assert (await reaches(rig, "last", "placed")).hosts == [kept] and not await problems(rig)


async def test_a_waiter_that_is_damaged_while_it_waits_does_not_block_the_queue(rig):
    await rig.add_on("r2", 1)
    for id in ("first", "victim", "next"):
        await rig.submit(id, wait="1h")
    await overwrite(rig, request_path("default+victim"))
    await rig.release("first")
    await reaches(rig, "next", "placed")


@pytest.mark.parametrize("part", ["description", "usage", "missing usage", "outdated usage"])
async def test_an_unreadable_host_takes_nothing_until_it_is_described_again(rig, part):
    bad = await rig.add_on("r2", 3)
    for id in "xy":
        await rig.submit(id)
    key = (await rig.any.reads.host(bad)).record.key
    good = await rig.add_on("r3", 1)
    if part == "missing usage":
        await rig.stores["r1"].commit([Delete(usage_path(key), ANY_VERSION)])
    elif part == "outdated usage":
        await overwrite(rig, usage_path(key), codec.encode(Usage(revision=7)))
    else:
        await overwrite(rig, host_path(bad) if part == "description" else usage_path(key))
    await restart(rig)
    assert [host.name for host in (await rig.any.reads.hosts(None, 10)).items] == [good]
    assert f"host {bad}" in await problems(rig)
    with pytest.raises(Unreadable, match=bad):
        await rig.any.reads.host(bad)
    assert (await rig.submit("z")).record.hosts == [good]
    with pytest.raises(NoRoom):
        await rig.submit("more")
    await rig.release("x")
    with pytest.raises(InUse, match="1 instances"):
        await rig.any.host_edits.delete(bad)
    await rig.add_on("r2", 3)
    assert await rig.cores_used() == 2
    await repair(rig)


async def test_an_idle_unreadable_host_can_be_deleted(rig):
    bad = await rig.add_on("r2", 3)
    await overwrite(rig, host_path(bad))
    await restart(rig)
    await rig.any.host_edits.delete(bad)
    await repair(rig)


async def test_an_unreadable_pool_or_group_stops_only_what_would_join_it(rig):
    await rig.add(*({"name": name, "resources": {"cpu": 4}} for name in "abc"))
    await rig.any.pools.describe(net := PoolSpec("net", {"ip": 3000}))
    for id in "xy":
        await rig.submit(id, shared={"ip": 1}, constraints=APART)
    await overwrite(rig, pool_path("net"))
    await overwrite(rig, group_path("default+db"))
    await restart(rig)
    assert (await rig.any.pools.page(None, 10)).items == []
    with pytest.raises(Unreadable, match="pool net"):
        await rig.any.pools.get("net")
    with pytest.raises(Fault, match=r"group default\+db"):
        await rig.submit("z", constraints=APART)
    await rig.release("x")
    with pytest.raises(InUse):
        await rig.any.pools.delete("net")
    assert (await rig.any.pools.describe(net))[0].used == {"ip": 1000}
    await repair(rig)
    assert (await rig.submit("z", shared={"ip": 1}, constraints=APART)).created


async def test_an_unreadable_profile_can_be_forgotten(rig):
    await rig.stores["r1"].commit([Create(profile_path("default+p"), b"?")])
    archive = rig.any.profiles.learned
    assert (await archive.page(None, 10, None)).items == []
    with pytest.raises(Unreadable, match=r"profile default\+p"):
        await archive.find("default", ["p"])
    await archive.forget("default", "p")
    assert await archive.find("default", ["p"]) == {}


async def test_a_repair_under_load_is_exact(rig):
    name = await rig.add_on("r2", 100)
    await rig.any.pools.describe(net := PoolSpec("net", {"ip": 100_000}))
    host, pool = await rig.any.reads.host(name), await rig.any.pools.get(net.name)
    leaked = structs.replace(host.usage, instances=7, amounts={"cpu": 7000})
    await overwrite(rig, usage_path(host.record.key), codec.encode(leaked))
    await overwrite(rig, pool_path("net"), codec.encode(structs.replace(pool, used={"ip": 7000})))
    rounds, stop = [], False

    async def churn(id, **fields):
        while not stop:
            await rig.submit(id, **fields)
            await rig.release(id)
            rounds.append(id)

    load = asyncio.gather(churn("a"), churn("b"), churn("c", shared={"ip": 1}), churn("d", shared={"ip": 1}))
    await until(lambda: len(set(rounds)) == 4)
    for record in (Repair("host", name), Repair("pool", "net")):
        assert (await rig.any.repairs.repair(record)).changed
    stop = True
    await load
    assert await differences(rig) == [] and await rig.cores_used() == 0
