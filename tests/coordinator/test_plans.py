"""Whatever decided a plan, it is validated at its commit: each case changes the cluster between the two."""

import asyncio

import pytest
from msgspec import structs

from coordinator.queue.pass_result import PassResult
from coordinator.queue.passes import Pass
from coordinator.queue.reservations import Reservations
from coordinator.queue.rounds import Round
from coordinator.resizes import Resize
from ring.errors import Unavailable
from ring.store import Conflict
from scheduler.model.config import TENANT, ConfigChange, Tenant, tenant_in
from scheduler.model.edits import Terms
from scheduler.model.errors import Conflicted, GateClosed, NoFit, NoRoom, OverQuota
from scheduler.model.records import Claim, group_path
from scheduler.model.requests import EXPIRED, Grant, Route
from scheduler.model.tenants import non_preemptible, tenant_tree
from scheduler.placement.accounts import Accounts
from scheduler.plan.plan import Change, Plan
from scheduler.policy.documents import POLICY, Policy
from scheduler.shard.decisions import Order
from tests.coordinator.moves.harness import key, running_harness, spec_of
from tests.support.rig import until

APART = [{"type": "apart", "by": "rack", "group": "db"}]


@pytest.fixture
async def harness(tmp_path):
    async with running_harness(tmp_path) as harness:
        yield harness


def leader(harness):
    return harness.rig[harness.coordinator]


def before_the_commit(harness, rival):
    applier = leader(harness).applier
    apply = applier.apply

    async def after_the_rival(*arguments):
        applier.apply = apply
        await rival()
        await apply(*arguments)

    applier.apply = after_the_rival


async def reserve(harness, **fields):
    await harness.rig.submit("waiter", wait="forever", **fields)
    await until(lambda: leader(harness).context.shard.slice.rules.reservation)


def plan_of(harness, id, host, cpu=1, **fields):
    order = Order(spec_of({"id": id, "resources": {"cpu": cpu}, **fields}), id, 0.0, Claim(0), Route())
    return order.plan((Grant(host, 0, 1),), leader(harness).context.shard.slice.rules.config, {})


async def apply_all(harness, *plans):
    outcomes = await leader(harness).applier.apply_all(leader(harness).context.membership.ring, plans)
    return [outcome and type(outcome) for outcome in outcomes]


async def set_quota(harness, cpu):
    await harness.rig.any.config.change([ConfigChange(TENANT, "default", Tenant({"cpu": cpu * 1000}))])
    await leader(harness).context.shard.barrier()


async def test_a_resize_does_not_land_under_a_replaced_policy(harness):
    await harness.hosts(a="1")
    await harness.rig.submit("web")
    before_the_commit(
        harness, lambda: harness.rig.any.config.change([ConfigChange(POLICY, "shut", Policy(gate="false"))])
    )
    with pytest.raises(GateClosed):
        await harness.rig.any.resizes.resize(Resize(key("web"), None, None, {"cpu": 2000}))
    assert await harness.used() == {"a": 1}


async def test_more_time_does_not_land_under_a_replaced_policy(harness):
    await harness.hosts(a="1")
    await harness.rig.submit("web", max_runtime="10m")
    before_the_commit(
        harness, lambda: harness.rig.any.config.change([ConfigChange(POLICY, "shut", Policy(gate="false"))])
    )
    with pytest.raises(GateClosed):
        await leader(harness).term_edits.change(key("web"), None, Terms(max_runtime=7200))


async def test_more_time_does_not_land_in_room_that_was_reserved_meanwhile(harness):
    await harness.hosts(a="1")
    await harness.rig.submit("web", 2, max_runtime="10m")
    before_the_commit(harness, lambda: reserve(harness, cpu=4))
    with pytest.raises(NoRoom, match="reserved for a waiting request"):
        await leader(harness).term_edits.change(key("web"), None, Terms(max_runtime=7200))
    assert (await harness.rig.any.reads.request("default", "web")).spec.max_runtime == 600


async def test_a_unit_does_not_land_in_reserved_room(harness):
    await harness.hosts(a="1")
    await harness.rig.submit("busy", 2)
    before_the_commit(harness, lambda: reserve(harness, cpu=4))
    with pytest.raises(NoRoom, match="reserved"):
        await harness.rig.submit("unit", unit={})
    assert await harness.used() == {"a": 2}


async def test_a_waiter_is_not_acknowledged_before_its_reservation_is_stored(harness):
    await harness.hosts(a="1")
    await harness.rig.submit("busy", 2, wait="1h")
    applier, landed = leader(harness).applier, []
    apply_all = applier.apply_all

    async def fail_once(ring, plans):
        reserves = any(plan.reserves for plan in plans)
        if reserves and not landed:
            landed.append("nothing")
            return [Unavailable("the store is slow") for _ in plans]
        landed.extend("reservation" if reserves else "waiter" for _ in plans)
        return await apply_all(ring, plans)

    applier.apply_all = fail_once
    await harness.rig.submit("wide", 4, wait="1h")
    assert landed == ["nothing", "reservation", "waiter"]


async def test_a_waiter_is_not_acknowledged_by_a_pass_that_did_not_reach_it(harness):
    await harness.hosts(a="1")
    await harness.rig.submit("busy", 2, wait="1h")
    planner, cut_short = leader(harness).queue.planner, []
    plan = planner.plan

    def end_early_once(*arguments):
        if planner.room.waiters and not cut_short:
            cut_short.append(True)
            return PassResult(unfinished=True)
        return plan(*arguments)

    planner.plan = end_early_once
    waiter = (await harness.rig.submit("wide", 4, wait="1h")).record
    assert cut_short and "no host has room" in waiter.pending_reason.detail


async def test_a_waiter_is_not_acknowledged_by_a_pass_that_tried_it_and_ended_before_reserving(harness, monkeypatch):
    await harness.hosts(a="1")
    await harness.rig.submit("busy", 2)
    take_turns, passes = Pass._take_turns, []

    def only_try_at_first(self, *arguments):
        waiting = list(self._room.equivalence_classes.values())
        passes.extend(waiting)
        if len(passes) != 1:
            return take_turns(self, *arguments)
        return any(self._start_in_turn(each, each.waiters[0]) for each in waiting)

    monkeypatch.setattr(Pass, "_take_turns", only_try_at_first)
    stored, store_pending = [], Round._store_pending

    async def note_the_reservation(self, ring):
        stored.extend(bool(self.outcome.reservations) for _ in self._pending)
        await store_pending(self, ring)

    monkeypatch.setattr(Round, "_store_pending", note_the_reservation)
    await harness.rig.submit("wide", 4, wait="1h")
    assert stored == [True]


async def test_room_is_offered_again_if_a_start_is_released_before_the_leader_has_read_it(harness, monkeypatch):
    await harness.hosts(a="1")
    await harness.rig.submit("busy", 4)
    await harness.rig.submit("brief", 4, wait="forever", priority=1)
    await reserve(harness, cpu=4)
    replica, commit = leader(harness), Round._commit
    requests = replica.leader.requests
    await until(lambda: len(replica.queue.planner.room.waiters) == 2)

    async def release_at_once(self, ring, starts):
        faults = await commit(self, ring, starts)
        for change in (plan.changes[-1] for plan in starts if plan.changes[-1].key == key("brief")):
            _, claim = await replica.context.look_up(change.key)
            await replica.applier.apply(ring, Plan((Change(change.key, claim, change.new, None),)))
        return faults

    monkeypatch.setattr(Round, "_commit", release_at_once)
    await harness.rig.release("busy")
    await until(lambda: (cached := requests.get(key("waiter"))) and cached.record.grants)


def forget_forecasts_before_each_round(harness, monkeypatch):
    """A new leader has only what is stored. Returns the rounds that have run."""
    planner, run, rounds = leader(harness).queue.planner, Round.run, []

    async def run_without_forecasts(self):
        planner.reservations = Reservations()
        await run(self)
        rounds.append(self)

    monkeypatch.setattr(Round, "run", run_without_forecasts)
    return rounds


async def test_a_new_leader_keeps_a_gone_waiters_hosts_until_it_reaches_the_next(harness, monkeypatch):
    await harness.hosts(a="1")
    await harness.rig.submit("busy", 2)
    await reserve(harness, cpu=4)
    await harness.rig.submit("next", 4, wait="1h")
    books = leader(harness).context.shard.slice
    with monkeypatch.context() as patch:
        rounds = forget_forecasts_before_each_round(harness, patch)
        patch.setattr(Pass, "_take_turns", lambda *_: False)
        await harness.rig.release("waiter")
        await until(lambda: len(rounds) > 3)
        assert [each.hosts for each in books.rules.reservations if not each.follows] == [("a",)]
    await until(lambda: [each.key for each in books.rules.reservations] == [key("next")])


@pytest.mark.parametrize("new_leader", [False, True])
async def test_a_waiter_whose_start_fails_keeps_its_reservation(harness, monkeypatch, new_leader):
    await harness.hosts(a="1")
    await harness.rig.submit("busy", 2)
    await reserve(harness, cpu=4)
    applier, rules = leader(harness).applier, leader(harness).context.shard.slice
    apply_all, reserved_for = applier.apply_all, []
    if new_leader:
        forget_forecasts_before_each_round(harness, monkeypatch)

    async def fail_the_first_start(ring, plans):
        if any(each.changes and each.changes[-1].key == key("waiter") for each in plans):
            reserved_for.append(rules.rules.reservation and rules.rules.reservation.key)
            if len(reserved_for) == 1:
                plans = [structs.replace(each, config=-1) if each.changes else each for each in plans]
        return await apply_all(ring, plans)

    applier.apply_all = fail_the_first_start
    await harness.rig.release("busy")
    await until(lambda: len(reserved_for) == 2)
    assert reserved_for == [key("waiter")] * 2


async def test_a_new_leader_keeps_the_stored_reservation_until_it_has_reached_its_waiter(harness, monkeypatch):
    await harness.hosts(a="1")
    await harness.rig.submit("busy", 2)
    await reserve(harness, cpu=4)
    planner, owned, seen = leader(harness).queue.planner, leader(harness).context.shard.slice, []
    await until(lambda: planner.room.waiters)
    take_turns = Pass._take_turns

    def end_early_twice(*arguments):
        seen.append(owned.rules.reserves_for(key("waiter")))
        return len(seen) >= 3 and take_turns(*arguments)

    monkeypatch.setattr(Pass, "_take_turns", end_early_twice)
    planner.reservations = Reservations()
    await until(lambda: len(seen) >= 3)
    assert all(seen)


async def test_an_edit_is_made_again_if_another_created_its_document_just_after_a_failed_commit(harness):
    mine, other = list(harness.rig.replicas.values())[:2]
    store, commit = mine.context.store, mine.context.store.commit

    async def fail_and_let_the_other_land(ops):
        if not any(op.path.endswith("tenant+team") for op in ops):
            return await commit(ops)
        store.commit = commit
        await other.config.change([ConfigChange(TENANT, "team", Tenant(quota={"cpu": 1000}))])
        return Conflict(len(ops) - 2)

    store.commit = fail_and_let_the_other_land
    before = await mine.config.change([ConfigChange(TENANT, "team", Tenant(quota={"cpu": 2000}))])
    assert [tenant_in(each, "team").quota["cpu"] for each in (before, await other.config.current())] == [1000, 2000]


async def test_tickets_do_not_open_guaranteed_room_to_others(harness):
    await harness.hosts(a="1")
    await harness.rig.any.config.change([ConfigChange(TENANT, "owner", Tenant(guarantee={"cpu": 3000}))])
    accounts = Accounts(tenant_tree(await harness.rig.any.config.current()), lambda _: 4000, {})
    three, two = ({"cpu": amount, non_preemptible("cpu"): amount} for amount in (3000, 2000))
    assert "guaranteed to others" in accounts.with_tickets({"owner": three}).refusal("other", two).detail
    assert accounts.plus({"owner": three}).refusal("other", two) is None  # The hosts then refuse it.


async def test_a_move_does_not_land_in_a_reserved_pool(harness):
    await harness.hosts(a="1", b="2", c="2")
    await harness.pool("one", resources={"ip": 2}, where={"rack": "1"})
    await harness.pool("two", resources={"ip": 2}, where={"rack": "2"})
    await harness.put("web", "a", shared={"ip": 1})
    await harness.put("busy", "c", shared={"ip": 1})
    before_the_commit(harness, lambda: reserve(harness, shared={"ip": 2}, where={"host": "c"}))
    with pytest.raises(NoRoom, match="pool:ip"):
        await harness.move("web", target="b")
    assert await harness.used() == {"a": 1, "c": 1}


async def test_plans_share_a_transaction_and_each_fails_alone(harness):
    await harness.hosts(a="1", b="1", c="2", d="3")
    await harness.put("taken", "d")
    whole = plan_of(harness, "half", "d", count=2)
    plans = [
        (plan_of(harness, "first", "a", constraints=APART), None),
        (plan_of(harness, "same-rack", "b", constraints=APART), NoFit),
        (plan_of(harness, "taken", "c", constraints=APART), Conflicted),
        (plan_of(harness, "other-rack", "d", constraints=APART), None),
        (plan_of(harness, "too-large", "a", 4), NoFit),
        (whole, NoFit),
        (structs.replace(plan_of(harness, "other-policies", "a"), config=7), NoFit),
        (plan_of(harness, "beside", "a", 3), None),
    ]
    writes = []

    async def note(commit, ops):
        outcome = await commit(ops)
        writes.extend(type(outcome).__name__ for op in ops if op.path == group_path(key("db")))
        return outcome

    harness.rig.stores[harness.coordinator].on_commit = note
    assert await apply_all(harness, *(plan for plan, _ in plans)) == [outcome for _, outcome in plans]
    assert await harness.used() == {"a": 4, "d": 2}
    assert writes.count("Committed") == 1


async def test_what_another_replica_gave_back_to_a_pool_and_a_group_is_found(harness):
    await harness.hosts(a="1")
    await harness.pool("net", resources={"ip": 1})
    other = next(replica for name, replica in harness.rig.replicas.items() if name != harness.coordinator)
    for id, by in ("one", "rack"), ("two", "rack"), ("three", "host"):
        assert (await harness.rig.submit(id, shared={"ip": 1}, constraints=[APART[0] | {"by": by}])).created
        await other.lifecycle.amend(key(id), None, lambda record: record.ended(EXPIRED, "done", 1.0))


async def test_plans_of_one_batch_share_a_quota(harness):
    await harness.hosts(a="1")
    await set_quota(harness, 2)
    assert await apply_all(harness, *(plan_of(harness, id, "a") for id in "xyz")) == [None, None, OverQuota]


async def test_a_ticket_that_is_lost_delays_but_refuses_nobody_and_cannot_be_used_later(harness, monkeypatch):
    monkeypatch.setattr("coordinator.leader.quotas._VOID_AFTER_SECONDS", 0.05)
    await harness.hosts(a="1")
    await set_quota(harness, 1)
    context = leader(harness).context
    lost = await leader(harness).applier._tickets.take(context.membership.ring, plan_of(harness, "lost", "a"))
    assert (await asyncio.wait_for(harness.rig.submit("next"), 20)).created
    with pytest.raises(Conflicted):
        await context.shard.submit(lambda draft: draft.apply(lost), None)


async def test_rounds_that_follow_each_other_and_wait_for_nothing_let_other_tasks_run(harness, monkeypatch):
    await harness.hosts(a="1")
    await harness.rig.submit("busy", resources={"cpu": 1})
    await reserve(harness, resources={"cpu": 4})
    run, others_ran, due = Pass.run, [], []

    def call_for_another(*arguments, **options):
        outcome = run(*arguments, **options)
        if len(others_ran) < 5:
            others_ran.append(not due)
            due.append(None)
            asyncio.get_running_loop().call_soon(due.clear)
            outcome.hurried = True
            outcome.refusals[next(iter(leader(harness).queue.planner.room.equivalence_classes.values()))] = NoRoom("")
        return outcome

    monkeypatch.setattr(Pass, "run", call_for_another)
    leader(harness).queue.wake_all()
    await until(lambda: len(others_ran) == 5)
    assert all(others_ran)
