"""Whatever decided a plan, it is validated at its commit: each case changes the cluster between the two."""

import asyncio

import pytest
from msgspec import structs

from coordinator.resizes import Resize
from scheduler.model.config import TENANT, ConfigChange, Tenant
from scheduler.model.errors import Conflicted, GateClosed, NoFit, NoRoom, OverQuota
from scheduler.model.records import Claim, group_path
from scheduler.model.requests import EXPIRED, Grant, Route
from scheduler.policy.documents import POLICY, Policy
from scheduler.shard.decisions import Order
from tests.coordinator.moves.yard import key, running_yard, spec_of
from tests.support.rig import until

APART = [{"type": "apart", "by": "rack", "group": "db"}]


@pytest.fixture
async def yard(tmp_path):
    async with running_yard(tmp_path) as yard:
        yield yard


def leader(yard):
    return yard.rig[yard.coordinator]


def before_the_commit(yard, rival):
    applier = leader(yard).applier
    apply = applier.apply

    async def after_the_rival(*arguments):
        applier.apply = apply
        await rival()
        await apply(*arguments)

    applier.apply = after_the_rival


async def reserve(yard, **fields):
    await yard.rig.submit("waiter", wait="forever", **fields)
    await until(lambda: leader(yard).context.shard.slice.rules.reservation)


def plan_of(yard, id, host, cpu=1, **fields):
    order = Order(spec_of({"id": id, "resources": {"cpu": cpu}, **fields}), id, 0.0, Claim(0), Route())
    return order.plan((Grant(host, 0, 1),), leader(yard).context.shard.slice.rules.config, {})


async def apply_all(yard, *plans):
    outcomes = await leader(yard).applier.apply_all(leader(yard).context.membership.ring, plans)
    return [outcome and type(outcome) for outcome in outcomes]


async def set_quota(yard, cpu):
    await yard.rig.any.config.change([ConfigChange(TENANT, "default", Tenant({"cpu": cpu * 1000}))])
    await leader(yard).context.shard.barrier()


async def test_a_resize_does_not_land_under_a_replaced_policy(yard):
    await yard.hosts(a="1")
    await yard.rig.submit("web")
    before_the_commit(yard, lambda: yard.rig.any.config.change([ConfigChange(POLICY, "shut", Policy(gate="false"))]))
    with pytest.raises(GateClosed):
        await yard.rig.any.resizes.resize(Resize(key("web"), None, None, {"cpu": 2000}))
    assert await yard.used() == {"a": 1}


async def test_a_unit_does_not_land_in_reserved_room(yard):
    await yard.hosts(a="1")
    await yard.rig.submit("busy", 2)
    before_the_commit(yard, lambda: reserve(yard, cpu=4))
    with pytest.raises(NoRoom, match="reserved"):
        await yard.rig.submit("unit", unit={})
    assert await yard.used() == {"a": 2}


async def test_a_move_does_not_land_in_a_reserved_pool(yard):
    await yard.hosts(a="1", b="2", c="2")
    await yard.pool("one", resources={"ip": 2}, where={"rack": "1"})
    await yard.pool("two", resources={"ip": 2}, where={"rack": "2"})
    await yard.put("web", "a", shared={"ip": 1})
    await yard.put("busy", "c", shared={"ip": 1})
    before_the_commit(yard, lambda: reserve(yard, shared={"ip": 2}, where={"host": "c"}))
    with pytest.raises(NoRoom, match="pool:ip"):
        await yard.move("web", target="b")
    assert await yard.used() == {"a": 1, "c": 1}


async def test_plans_share_a_transaction_and_each_fails_alone(yard):
    await yard.hosts(a="1", b="1", c="2", d="3")
    await yard.put("taken", "d")
    whole = plan_of(yard, "half", "d", count=2)
    plans = [
        (plan_of(yard, "first", "a", constraints=APART), None),
        (plan_of(yard, "same-rack", "b", constraints=APART), NoFit),
        (plan_of(yard, "taken", "c", constraints=APART), Conflicted),
        (plan_of(yard, "other-rack", "d", constraints=APART), None),
        (plan_of(yard, "too-large", "a", 4), NoFit),
        (whole, NoFit),
        (structs.replace(plan_of(yard, "other-policies", "a"), config=7), NoFit),
        (plan_of(yard, "beside", "a", 3), None),
    ]
    writes = []

    async def note(commit, ops):
        outcome = await commit(ops)
        writes.extend(type(outcome).__name__ for op in ops if op.path == group_path(key("db")))
        return outcome

    yard.rig.stores[yard.coordinator].on_commit = note
    assert await apply_all(yard, *(plan for plan, _ in plans)) == [outcome for _, outcome in plans]
    assert await yard.used() == {"a": 4, "d": 2}
    assert writes.count("Committed") == 1


async def test_what_another_replica_gave_back_to_a_pool_and_a_group_is_found(yard):
    await yard.hosts(a="1")
    await yard.pool("net", resources={"ip": 1})
    other = next(replica for name, replica in yard.rig.replicas.items() if name != yard.coordinator)
    for id, by in ("one", "rack"), ("two", "rack"), ("three", "host"):
        assert (await yard.rig.submit(id, shared={"ip": 1}, constraints=[APART[0] | {"by": by}])).created
        await other.lifecycle.amend(key(id), None, lambda record: record.ended(EXPIRED, "done", 1.0))


async def test_plans_of_one_batch_share_a_quota(yard):
    await yard.hosts(a="1")
    await set_quota(yard, 2)
    assert await apply_all(yard, *(plan_of(yard, id, "a") for id in "xyz")) == [None, None, OverQuota]


async def test_a_ticket_that_is_lost_delays_but_refuses_nobody_and_cannot_be_used_later(yard, monkeypatch):
    monkeypatch.setattr("coordinator.leader.quotas._VOID_AFTER_SECONDS", 0.05)
    await yard.hosts(a="1")
    await set_quota(yard, 1)
    context = leader(yard).context
    lost = await leader(yard).applier._tickets.take(context.membership.ring, plan_of(yard, "lost", "a"))
    assert (await asyncio.wait_for(yard.rig.submit("next"), 20)).created
    with pytest.raises(Conflicted):
        await context.shard.submit(lambda draft: draft.apply(lost), None)
