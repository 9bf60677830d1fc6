"""Drains of whole racks, of `together` groups, and of those that hold most of a pool."""

import pytest
from msgspec import structs

from scheduler.model.errors import NoRoom
from tests.coordinator.backup.ledgers import differences
from tests.coordinator.moves.harness import hops, soon


def together(by):
    return {"constraints": [{"type": "together", "by": by, "group": "pair"}]}


@pytest.mark.parametrize("ending", ["confirm", "abort", "release"])
async def test_a_pool_that_serves_both_places_is_booked_once(small, ending):
    async def used():
        return (await small.rig.any.pools.get("san")).used

    await small.hosts(a="1", b="2")
    await small.pool("san", resources={"volume": 10})
    await small.put("database", "a", shared={"volume": 6})

    await small.claim(*(await small.plan(drain="a")).steps)
    assert await used() == {"volume": 6_000} and await differences(small.rig.any.backups.exports) == []
    await (small.rig.release if ending == "release" else getattr(small, ending))("database")
    assert await used() == ({} if ending == "release" else {"volume": 6_000})


async def test_a_pool_that_the_target_does_not_reach_is_not_kept(small):
    await small.hosts(a="1", b="2")
    await small.pool("near", resources={"volume": 10}, where={"rack": "1"})
    await small.pool("far", resources={"volume": 5}, where={"rack": "2"})
    await small.put("database", "a", shared={"volume": 6})
    assert [each.reasons for each in (await small.plan(drain="a")).stuck] == [{"draining": 1, "pool:volume": 1}]


async def test_a_group_is_claimed_as_one_on_a_host_that_holds_it_all(small):
    await small.hosts(a="1", roomy="2")
    await small.hosts(3, tight="2")
    for id in ("app", "cache"):
        await small.put(id, "a", 2, **together("host"))

    plan = await small.plan(drain="a")
    assert hops(plan) == [("app", "a", "roomy"), ("cache", "a", "roomy")]
    alone = structs.replace(plan.steps[0], group=structs.replace(plan.steps[0].group, requests=[]))
    with pytest.raises(NoRoom, match="would split the group pair"):
        await small.claim(alone)
    await small.claim(plan.steps[0])
    assert await small.used() == {"a": 4, "roomy": 4}
    await small.carry_out(plan)
    assert await small.used() == {"roomy": 4}


async def test_a_group_takes_along_its_requests_on_other_hosts_also_after_an_abort(small):
    await small.hosts(a1="a", a2="a", b1="b", b2="b")
    await small.put("app", "a1", 3, **together("rack"))
    await small.put("cache", "a2", 3, **together("rack"))

    await small.claim((await small.plan(drain="a1")).steps[0])
    assert [step.id for step in (await small.plan(drain="a1")).steps] == ["app", "cache"]
    await small.confirm("cache")
    await small.abort("app")
    await small.rig.any.host_edits.set_state("a2", "cordoned")
    await small.carry_out(await small.plan(drain="a1"))
    assert await small.used() == {"b1": 3, "b2": 3}


async def test_a_group_leaves_a_lost_host_in_one_transaction(harness):
    await harness.hosts(a="1", b="2")
    for id in ("app", "cache"):
        await harness.put(id, "a", 2, reschedule=True, **together("host"))
    await harness.lose("a")
    await soon(harness.used, {"b": 4})


async def test_no_work_goes_to_a_host_that_is_drained_with_its_own(small):
    await small.hosts(a1="a", a2="a")
    await small.hosts(8, b="b")
    await small.put("one", "a1")
    await small.put("two", "a2", 3)

    await small.carry_out(plan := await small.plan(drain="a1 a2"))
    assert hops(plan) == [("one", "a1", "b"), ("two", "a2", "b")] and plan.freed == ["a1", "a2"]
