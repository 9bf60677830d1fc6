"""Drain and defrag: each plan can be carried out as it stands, and is as short as these cases allow."""

import asyncio

import pytest

from coordinator.moves.service import Goal
from coordinator.moves.trial import MoveTrial
from scheduler.model.errors import NeverFits, Undecided
from scheduler.model.selectors import parse_selector
from tests.coordinator.moves.harness import hops, soon, spec_of


def wanting(cpu, **fields):
    return spec_of({"id": "big", "resources": {"cpu": cpu}, **fields})


async def test_a_drain_moves_what_it_can_and_says_why_the_rest_stays(small):
    await small.hosts(a="1", b="2", c="2")
    await small.put("free", "a", 2)
    await small.put("bound", "a", where={"rack": "1"})

    plan = await small.plan(drain="a")
    assert [hop[:2] for hop in hops(plan)] == [("free", "a")]
    assert [(each.id, each.instances, each.reasons) for each in plan.stuck] == [
        ("bound", 1, {"where": 2, "draining": 1})
    ]
    assert (await small.state("a"), await small.used(), plan.freed) == ("ready", {"a": 3}, [])


async def test_a_drain_lets_the_choosy_request_go_first_when_size_order_fails(small):
    await small.hosts(8, a="x")
    await small.hosts(3, b="x")
    await small.hosts(4, c="y")
    await small.put("large", "a", 3)
    await small.put("choosy", "a", 2, where={"rack": "x"})

    assert hops(await small.plan(drain="a")) == [("choosy", "a", "b"), ("large", "a", "c")]


async def test_a_set_that_must_stay_together_moves_whole(small):
    await small.hosts(a1="a", a2="a", b1="b", b2="b")
    await small.put("job", "a1 a2", 4, count=2, constraints=[{"type": "together", "by": "rack"}])

    await small.carry_out(plan := await small.plan(drain="a1"))
    assert len(plan.steps) == 1 and await small.used() == {"b1": 4, "b2": 4}


async def test_with_one_address_to_spare_instances_move_one_at_a_time(small):
    await small.hosts(a="1", b="2")
    await small.pool("net", resources={"ip": 4})
    await small.put("web", "a", count=3, shared={"ip": 1})

    await small.carry_out(plan := await small.plan(drain="a"))
    assert len(plan.steps) == 1 and await small.used() == {"b": 3}


async def test_a_drain_takes_up_the_move_that_is_under_way(small):
    await small.hosts(a="1", b="2")
    await small.put("web", "a", count=2)
    await small.move("web", *(await small.plan(drain="a")).steps[0].hops[:1])

    await small.carry_out(plan := await small.plan(drain="a"))
    assert [step.claimed for step in plan.steps] == [True, False] and await small.used() == {"b": 2}


async def test_a_plan_that_runs_out_of_time_says_so(small):
    await small.hosts(a="1", b="2")
    await small.put("web", "a")

    plan = await small.moves.plan(Goal(0.0, drain=("a",)))
    assert plan.cut_short and [each.code for each in plan.stuck] == ["undecided"]


async def test_freeing_takes_the_hosts_with_the_fewest_instances_and_fills_no_empty_one(small):
    await small.hosts(8, a="1", b="1", c="2", d="2", empty="3")
    for host, count in {"a": 1, "b": 2, "c": 3, "d": 6}.items():
        await small.put(f"on-{host}", host, count=count)

    for goal, freed, moves in [
        ({"most_hosts": 1}, ["a"], 1),
        ({"most_moves": 2}, ["a"], 1),
        ({"where": parse_selector("rack=2", ""), "most_hosts": 1}, ["c"], 3),
        ({}, ["a", "b"], 3),
    ]:
        plan = await small.plan(**goal)
        assert (plan.freed, len(hops(plan))) == (freed, moves)
    await small.carry_out(plan)
    assert (await small.used()).keys() == {"c", "d"}


async def test_admitting_moves_one_large_instance_rather_than_two_small(small):
    await small.hosts(8, a="1", b="2", c="3")
    await small.put("small", "a", 1, count=4)
    await small.put("large", "b", 2)
    await small.put("fixed", "b", 2, where={"rack": "2"})
    await small.put("filler", "c", 6)

    await small.carry_out(plan := await small.plan(admit=wanting(6)))
    assert hops(plan) == [("large", "b", "c")]
    await small.rig.submit("big", 6)


async def test_admitting_keeps_the_blocked_requests_constraints(small):
    await small.hosts(a1="a", a2="a", b1="b", b2="b")
    await small.hosts(3, c="c")
    for host in ("a1", "a2", "b2"):
        await small.put(f"on-{host}", host)
    together = {"count": 2, "constraints": [{"type": "together", "by": "rack"}]}

    await small.carry_out(plan := await small.plan(admit=wanting(4, **together)))
    assert [hop[0] for hop in hops(plan)] == ["on-b2"]
    await small.rig.submit("big", 4, **together)


async def test_admitting_frees_a_whole_device_from_its_shares(small):
    await small.rig.add({"name": "a", "resources": {"gpu": 2}}, {"name": "b", "resources": {"gpu": 1}})
    for id, host, share in (("most", "a", 0.7), ("half", "a", 0.5), ("part", "b", 0.4)):
        await small.put(id, host, resources={"gpu": share}, where={"host": host} if id == "part" else {})

    assert hops(await small.plan(admit=spec_of({"id": "big", "resources": {"gpu": 1}}))) == [("half", "a", "b")]


async def test_admitting_says_when_no_move_is_needed_or_none_helps(small):
    await small.hosts(a="1", b="2")
    await small.put("web", "a b", 3, count=2)

    assert (await small.plan(admit=wanting(1))).steps == []
    with pytest.raises(Undecided, match="no way was found"):
        await small.plan(admit=wanting(4))
    with pytest.raises(NeverFits):
        await small.plan(admit=wanting(5))


async def test_the_queue_goes_on_while_a_plan_is_made_from_the_state_at_its_start(small, monkeypatch):
    await small.hosts(a="1", b="2")
    await small.put("guest", "a", 2)
    begun, go_on = asyncio.Event(), asyncio.Event()

    async def pause(_trial):
        begun.set()
        await go_on.wait()

    monkeypatch.setattr(MoveTrial, "pause", pause)
    planning = asyncio.create_task(small.plan(drain="a"))
    await begun.wait()
    assert (await small.rig.submit("waiter", 4, wait="1h", where={"host": "a"})).record.state == "pending"
    await small.rig.release("guest")
    await soon(lambda: small.where("waiter"), ["a"])

    go_on.set()
    assert hops(await planning) == [("guest", "a", "b")]


async def test_defrag_restarts_only_the_jobs_that_can_bear_it(small):
    await small.rig.add(*({"name": n, "resources": {"cpu": 4}, "labels": {"ringyard/worker": "true"}} for n in "abc"))
    await small.put("anchor", "c", where="host=c")
    await small.put("long", "a", run={"command": ["true"]})
    await small.put("spot", "b", run={"command": ["true"]}, preemptible=True)
    assert [step.id for step in (await small.plan()).steps] == ["spot"]
    assert sorted(step.id for step in (await small.plan(restart_jobs=True)).steps) == ["long", "spot"]
    assert [step.id for step in (await small.plan(drain="a")).steps] == ["long"]
