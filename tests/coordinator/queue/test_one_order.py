"""Resizes, units and instances from a lost host obey the waiters' order of priority, and may evict."""

import pytest

from coordinator.resizes import Resize
from scheduler.model.errors import NoRoom
from tests.coordinator.moves.harness import key, running_harness, soon


@pytest.fixture
async def harness(tmp_path):
    async with running_harness(tmp_path) as harness:
        yield harness


async def states(harness, *ids):
    return [(await harness.record(id)).state for id in ids]


async def test_a_resize_evicts_the_lowest_work_on_each_host_or_none(harness):
    await harness.hosts(8, a="1", b="2")
    await harness.put("db", "a b", 4, count=2, priority=9, constraints=[{"type": "apart", "by": "host"}])
    for id, host, priority in [("low", "a", 1), ("middle", "a", 5), ("spot", "b", 0)]:
        await harness.put(id, host, 2, preemptible=True, priority=priority)
    await harness.put("peer", "b", 2, preemptible=True, priority=9)

    with pytest.raises(NoRoom, match="the old size stands"):
        await harness.rig.any.resizes.resize(Resize(key("db"), None, None, {"cpu": 7_000}))
    assert set(await states(harness, "low", "middle", "spot", "peer")) == {"placed"}
    grown = await harness.rig.any.resizes.resize(Resize(key("db"), None, None, {"cpu": 6_000}))
    assert grown.evicts == (("default", "low"), ("default", "spot"))
    assert await states(harness, "low", "middle", "spot") == ["preempted", "placed", "preempted"]


@pytest.mark.parametrize(("rules", "hosts"), [({}, ["a"]), ({"global": True}, ["a", "b"])])
async def test_a_unit_evicts_lower_work(harness, rules, hosts):
    await harness.hosts(a="1", b="2", c="3")
    for host, priority in zip("abc", (1, 2, 5), strict=True):
        await harness.put(f"on-{host}", host, 4, preemptible=True, priority=priority)

    record, _ = await harness.rig.submit("mesh.service", unit=rules, priority=5)
    assert sorted(record.hosts) == hosts and record.evicts == tuple(("default", f"on-{host}") for host in hosts)


async def test_a_new_host_goes_to_waiters_and_a_global_unit_in_order_of_priority(harness):
    await harness.hosts(1, a="1")
    await harness.rig.submit("mesh.service", unit={"global": True}, priority=75, wait="forever")
    for id, priority in [("urgent", 90), ("job", 50)]:
        await harness.rig.submit(id, priority=priority, wait="1h")

    await harness.hosts(1, b="2")
    await soon(lambda: states(harness, "urgent", "job"), ["placed", "pending"])
    await harness.hosts(1, c="3")
    await soon(lambda: harness.where("mesh.service"), ["a", "c"])
    assert await states(harness, "job") == ["pending"]


async def test_an_instance_from_a_lost_host_evicts_lower_work_where_its_rules_allow(harness):
    await harness.hosts(a="1", b="2", c="2", d="3")
    await harness.put(
        "db", "a b", 4, count=2, priority=9, reschedule=True, constraints=[{"type": "apart", "by": "rack"}]
    )
    await harness.put("lowest", "c", 4, preemptible=True)
    await harness.put("low", "d", 4, preemptible=True, priority=1)

    await harness.lose("a")
    await soon(lambda: states(harness, "lowest", "low"), ["placed", "preempted"])
    assert sorted(await harness.where("db")) == ["b", "d"]


async def test_an_instance_from_a_lost_host_gets_freed_room_before_lower_waiters(harness):
    await harness.hosts(a="1", b="2")
    await harness.put("db", "a", 4, priority=9, reschedule=True)
    await harness.put("leaving", "b", 4)
    await harness.rig.submit("batch", 4, wait="1h")
    await harness.lose("a")

    async def is_refused():
        return key("db") in harness.rig[harness.coordinator].moves.rescheduler._refused

    await soon(is_refused, True)
    await harness.rig.release("leaving")
    await soon(lambda: harness.where("db"), ["b"])
