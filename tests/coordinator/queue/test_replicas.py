"""The queue, quotas and leases on replicas in this process, through races, takeovers and lost replies."""

import asyncio
from collections import Counter

import pytest

from coordinator import queue_signals
from coordinator.commit.applier import Applier
from coordinator.leader import timer_controller
from coordinator.leader.timer_controller import ENDINGS
from coordinator.leader.timers import Due
from coordinator.queue import service
from coordinator.resizes import Resize
from ring.backoff import Backoff
from ring.errors import Unreachable
from ring.store import Unknown
from ringyard.server.host_parser import parse_host, parse_pool
from scheduler.model import limits
from scheduler.model.config import TENANT, ConfigChange, Tenant
from scheduler.model.errors import Busy, NoRoom, NotFound, NotPlaced, OverQuota
from scheduler.solver.problem import OutOfTime
from scheduler.solver.stages import quick
from scheduler.solver.worker import WorkerPool
from tests.coordinator.backup.ledgers import differences


async def read(rig, id, tenant="default"):
    return await rig.any.reads.request(tenant, id)


async def becomes(rig, id, state, tenant="default"):
    async with asyncio.timeout(30):
        while (record := await read(rig, id, tenant)).state != state:
            await asyncio.sleep(0.01)
    return record


async def cap(rig, cpu, via="r2"):
    await rig[via].config.change([ConfigChange(TENANT, "default", Tenant({"cpu": cpu * 1000}))])


async def outcomes(calls):
    results = await asyncio.gather(*calls, return_exceptions=True)
    return Counter(each.code if isinstance(each, Exception) else each.record.state for each in results)


def coordinator(rig):
    return rig.any.context.membership.ring.coordinator


async def stop_coordinator(rig):
    await rig.stop(coordinator(rig))
    await rig.settle()
    return next(iter(rig.replicas))


async def test_a_release_that_the_coordinator_never_heard_of_wakes_a_waiter(rig):
    other = next(name for name in rig.replicas if name != coordinator(rig))
    await rig.add_on(other, 1)
    await rig.submit("x")
    assert (await rig.submit("y", wait="1h")).record.pending_reason.code == "no_room"
    await rig.stop(coordinator(rig))
    await rig.release("x", via=other)
    await becomes(rig, "y", "placed")
    assert await differences(rig.any.backups.exports) == []


async def test_a_start_whose_reply_was_lost_happens_once(rig):
    await rig.add_on("r2", 2)
    await rig.submit("x", 2)
    await rig.submit("y", wait="1h")

    async def lose_the_reply(commit, ops):
        await commit(ops)
        return Unknown()

    rig.stores[coordinator(rig)].disturb_once("default+y", lose_the_reply)
    await rig.release("x")
    await becomes(rig, "y", "placed")
    assert await rig.cores_used() == 1


async def test_cancelling_races_starting_without_a_leak(rig):
    await rig.add_on("r3", 4)
    await rig.submit("x", 4)
    ids = [f"w{number}" for number in range(30)]
    assert await outcomes(rig.submit(id, wait="1h", via=f"r{1 + n % 3}") for n, id in enumerate(ids)) == {"pending": 30}
    await rig.release("x")
    for first in range(0, 30, 3):
        await asyncio.gather(*(rig.release(id, via="r2") for id in ids[first : first + 3]))
    assert (await rig.ids(), await rig.cores_used()) == ([], 0)


async def test_one_id_sent_to_every_replica_waits_once(rig):
    sent = await asyncio.gather(*(rig.submit("x", wait="1h", via=name) for name in [*rig.replicas] * 2))
    assert len({each.record.uid for each in sent}) == 1 and sum(each.created for each in sent) == 1


async def test_a_walk_in_gets_only_what_the_reservation_can_spare(rig):
    await rig.add_on("r2", 10)
    await rig.submit("x", 5, duration="1h")
    await rig.submit("wide", 8, wait="1h")
    assert await outcomes(rig.submit(f"w{n}", via=f"r{1 + n % 3}") for n in range(6)) == {"placed": 2, "no_room": 4}
    with pytest.raises(NoRoom) as refused:
        await rig.send({"id": "plan", "resources": {"cpu": 1}}, dry_run=True)
    assert refused.value.facts["reasons"] == {"reserved": 1}
    assert await outcomes([rig.submit("short", duration="10m"), rig.submit("urgent", priority=1)]) == {"placed": 2}


async def test_a_walk_in_of_a_smaller_tenant_does_not_pass_the_reservation(rig):
    await rig.add_on("r2", 2)
    await rig.submit("x")
    await rig.submit("wide", 2, wait="1h")
    assert await outcomes([rig.submit("y", tenant="idle")]) == {"no_room": 1}


async def test_the_reservation_outlasts_the_coordinator_and_ends_with_its_waiter(rig):
    await rig.add_on("r2", 2)
    await rig.submit("x")
    await rig.submit("wide", 2, wait="1h")
    via = await stop_coordinator(rig)
    assert await outcomes([rig.submit("y", via=via)]) == {"no_room": 1}
    await rig.release("wide", via=via)
    assert await outcomes([rig.submit("y", via=via)]) == {"placed": 1}


async def test_a_waiter_reserves_a_pool_and_is_woken_by_it(rig):
    await rig.add_on("r1", 8)
    await rig.add_on("r2", 8)
    await rig.any.pools.describe(parse_pool({"name": "seats", "resources": {"licence": 3}}))
    await rig.submit("x", shared={"licence": 2})
    await rig.submit("all", shared={"licence": 3}, wait="1h")
    assert await outcomes([rig.submit("one", shared={"licence": 1})]) == {"no_room": 1}
    await rig.release("x")
    await becomes(rig, "all", "placed")
    assert await differences(rig.any.backups.exports) == []


async def test_waiters_of_one_group_keep_its_rule(rig):
    rule = [{"type": "apart", "by": "host", "group": "db"}]
    for id in "abc":
        await rig.submit(id, constraints=rule, wait="1h")
    await rig.add(*({"name": name, "resources": {"cpu": 8}} for name in ("h1", "h2")))
    first, second = [await becomes(rig, id, "placed") for id in "ab"]
    assert first.hosts != second.hosts and (await read(rig, "c")).state == "pending"
    await rig.release("a")
    assert (await becomes(rig, "c", "placed")).hosts == first.hosts


async def test_a_set_starts_from_the_queue_though_its_first_searches_find_the_workers_busy(rig, monkeypatch):
    busy = [OutOfTime()] * 2

    async def busy_at_first(_pool, problem, *_):
        return busy.pop() if busy else quick(problem)

    monkeypatch.setattr(WorkerPool, "solve", busy_at_first)
    monkeypatch.setattr(service, "_BACKOFF", Backoff(0.01, 600))
    monkeypatch.setattr(
        "scheduler.placement.place.quick", lambda _problem: None
    )  # So that even this set takes a search.
    monkeypatch.setattr("scheduler.placement.small_sets._MOST_STEPS", 0)
    await rig.submit("tight", count=2, constraints=[{"type": "apart", "by": "host"}], wait="1h")
    await rig.add(*({"name": name, "resources": {"cpu": 2}} for name in "ab"))
    await becomes(rig, "tight", "placed")
    assert not busy


async def test_racing_preemptors_evict_one_each_across_shards_and_pools(rig):
    for owner in rig.replicas:
        await rig.add_on(owner, 2)
    await rig.any.pools.describe(parse_pool({"name": "net", "resources": {"ip": 6}}))
    for number in range(6):
        await rig.submit(f"v{number}", preemptible=True, shared={"ip": 1})
    plan = await rig.send({"id": "plan", "resources": {"cpu": 2}, "priority": 1}, dry_run=True)
    assert plan.record.grants and await rig.cores_used() == 6
    urgent = (rig.submit(f"u{n}", priority=1, shared={"ip": 1}, via=f"r{1 + n % 3}") for n in range(8))
    assert await outcomes(urgent) == {"placed": 6, "no_room": 2}
    assert {(await read(rig, f"v{number}")).state for number in range(6)} == {"preempted"}
    assert await differences(rig.any.backups.exports) == []


async def test_a_quota_set_in_the_middle_of_a_race_binds_all_that_follow(rig):
    for owner in rig.replicas:
        await rig.add_on(owner, 100)
    early = asyncio.gather(*(rig.submit(f"e{n}", via=f"r{1 + n % 3}") for n in range(5)))
    await cap(rig, 8)
    late = await outcomes(rig.submit(f"l{n}", via=f"r{1 + n % 3}") for n in range(3))
    await early
    assert late == {"placed": 3}
    assert await outcomes(rig.submit(f"m{n}", via=f"r{1 + n % 3}") for n in range(6)) == {"quota": 6}


async def test_a_lower_quota_evicts_nothing_and_a_higher_one_wakes(rig):
    await rig.add_on("r3", 8)
    await rig.submit("x", 4)
    await cap(rig, 1)
    assert (await rig.submit("y", wait="1h")).record.pending_reason.code == "quota"
    via = await stop_coordinator(rig)
    with pytest.raises(OverQuota, match="quota of 1 cpu, uses 4"):
        await rig[via].resizes.resize(Resize("default+x", None, None, {"cpu": 5000}))
    await rig[via].resizes.resize(Resize("default+x", None, None, {"cpu": 3000}))
    await cap(rig, 4, via)
    await becomes(rig, "y", "placed")


async def test_a_resize_cannot_take_reserved_room(rig):
    await rig.add_on("r2", 10)
    await rig.submit("ends", 4, duration="1h")
    await rig.submit("stays", 1)
    await rig.submit("wide", 7, wait="1h")
    await rig.any.resizes.resize(Resize("default+stays", None, None, {"cpu": 3000}))
    with pytest.raises(NoRoom, match="reserved"):
        await rig.any.resizes.resize(Resize("default+stays", None, None, {"cpu": 4000}))


async def test_a_refused_resize_names_what_is_short(rig):
    await rig.add({"name": "h", "resources": {"cpu": 4, "gpu": 2}})
    for id in "xy":
        await rig.send({"id": id, "resources": {"cpu": 1, "gpu": 0.5}})
    for amounts, cause in [({"cpu": 4000}, "cpu"), ({"fpga": 1}, "fpga"), ({"cpu": 2000, "gpu": 600}, "gpu")]:
        with pytest.raises(NoRoom) as refused:
            await rig.any.resizes.resize(Resize("default+x", None, None, amounts))
        assert refused.value.facts["reasons"] == {f"resource:{cause}": 1}


async def test_room_goes_to_the_waiters_before_the_next_request_of_whoever_made_it(rig, monkeypatch):
    monkeypatch.setattr(queue_signals, "OFFER_SECONDS", 30)
    await rig.add(*({"name": name, "resources": {"cpu": 1}} for name in "ab"))
    for name in "ab":
        await rig.submit(name, where={"host": name})
    for number in range(4):
        await rig.submit(f"w{number}", wait="1h")
    await rig["r2"].context.shard.barrier()
    (reserved,) = rig["r2"].context.shard.slice.rules.reservation.hosts
    changes = [
        lambda: rig.release("b" if reserved == "a" else "a", via="r2"),
        lambda: rig["r2"].host_edits.describe(parse_host({"name": "c", "resources": {"cpu": 1}})),
        lambda: rig.add({"name": "d", "resources": {"cpu": 1}}),
    ]
    for number, change in enumerate(changes):
        await change()
        assert (await read(rig, f"w{number}")).state == "placed"


async def test_hosts_of_one_call_arrive_together_though_one_owner_is_slow(rig):
    ring = rig.any.context.membership.ring
    quick, slow = (next(name for n in range(99) if ring.owner(name := f"h{n}") == owner) for owner in ("r2", "r3"))
    await rig.submit("easy", wait="1h")
    await rig.submit("choosy", where={"host": quick}, wait="1h")

    async def dawdle(commit, ops):
        await asyncio.sleep(0.3)
        return await commit(ops)

    rig.stores["r3"].disturb_once(f"/{slow}", dawdle)
    await rig.add(*({"name": name, "resources": {"cpu": 1}} for name in (quick, slow)))
    assert [(await becomes(rig, id, "placed")).hosts for id in ("easy", "choosy")] == [[slow], [quick]]


async def test_preemptors_that_follow_another_skip_the_shards_and_evict_only_if_they_must(rig, monkeypatch):
    for owner in rig.replicas:
        await rig.add_on(owner, 1)
    for number in range(3):
        await rig.submit(f"v{number}", preemptible=True)

    monkeypatch.setattr(queue_signals, "_EXPECTED_SECONDS", 600)

    async def urgent(id):
        record = (await rig.submit(id, priority=1, via="r2")).record
        return len(record.evicts), record.route.shards

    await urgent("first")
    assert await urgent("second") == (1, ())
    await rig.release("first")
    assert (await urgent("fits"))[0] == 0
    assert (await urgent("last"))[0] == 1
    with pytest.raises(NoRoom):
        await urgent("refused")
    assert await rig.cores_used() == 3


async def test_one_that_follows_a_waiter_is_placed_at_once_if_it_fits_and_is_stored_once(rig):
    await rig.add_on("r1", 4)
    await rig.submit("blocked", where={"host": "elsewhere"}, wait="1h", via="r2")
    assert (await rig.submit("blocked", where={"host": "elsewhere"}, wait="1h", via="r2")).created is False
    assert (await rig.submit("fits", wait="1h", via="r2")).record.state == "placed"
    await cap(rig, 2)
    racing = (rig.submit(f"w{number}", wait="1h", via="r2") for number in range(10))
    assert await outcomes(racing) == {"placed": 1, "pending": 9}
    assert (await rig.submit("late", wait="1h", via="r2")).record.pending_reason.code == "quota"


async def test_a_matched_set_is_judged_by_the_labels_that_its_hosts_have_at_the_commit(rig, monkeypatch):
    def machine(name, lab):
        return {"name": name, "resources": {"cpu": 1}, "labels": {"lab": lab}}

    await rig.submit("pair", count=2, constraints=[{"type": "together", "by": "lab"}], wait="1h")
    await rig.submit("single", wait="1h")
    apply_all, relabelled = Applier.apply_all, []

    async def relabel_first(applier, ring, plans):
        for record in [record for plan in plans for record in plan.booked] if not relabelled else ():
            if record.spec.id == "pair":
                relabelled.append(record.hosts[0])
                monkeypatch.setattr(queue_signals, "OFFER_SECONDS", 0.01)  # The edit would wait for this very round.
                await rig.add(machine(relabelled[0], "west"))
        return await apply_all(applier, ring, plans)

    monkeypatch.setattr(Applier, "apply_all", relabel_first)
    await rig.add(*(machine(f"h{number}", "east") for number in range(4)))
    placed = await becomes(rig, "pair", "placed")
    assert relabelled[0] not in placed.hosts


async def test_a_new_coordinator_takes_over_the_timers(rig):
    await rig.add_on("r2", 2)
    await rig.submit("leased", ttl="1s")
    await rig.submit("bounded", max_runtime="1s")
    await rig.submit("impatient", 9, wait="1s")
    via = await stop_coordinator(rig)
    causes = [(await becomes(rig, id, "expired")).cause for id in ("leased", "bounded", "impatient")]
    assert causes == ["its lease was not renewed", "it reached its max_runtime", "its wait ran out"]
    assert await rig.cores_used() == 0
    with pytest.raises(NotPlaced):
        await rig[via].lifecycle.renew("default+leased", None)


async def test_leases_that_end_together_all_end_though_one_is_released_meanwhile(rig):
    await rig.add_on("r2", 30)
    leader = coordinator(rig)
    other = next(name for name in rig.replicas if name != leader)
    await asyncio.gather(*(rig.submit(f"x{number}", ttl="1h") for number in range(30)), rig.submit("y", 99, wait="1h"))
    leader_state = rig[leader].leader
    await leader_state.catch_up()

    async def cancel_first(commit, ops):
        await rig.release("y", via=other)
        return await commit(ops)

    rig.stores[leader].disturb_once("default+y", cancel_first)
    leader_state.timers.rules[:] = [
        rule._replace(due=lambda record, due=rule.due: due(record) and Due(0)) for rule in ENDINGS[:3]
    ]
    for key in leader_state.requests.nodes:
        leader_state.timers.observe(key, None, leader_state.requests.get(key).record)
    for number in range(30):
        await becomes(rig, f"x{number}", "expired")
    assert "y" not in await rig.ids() and await rig.cores_used() == 0


async def test_an_outage_of_the_store_ends_no_lease(rig):
    await rig.add_on("r2", 1)
    await rig.submit("x", ttl="2s")
    await rig[coordinator(rig)].leader.catch_up()

    async def refuse(_commit, _ops):
        raise Unreachable("no store")

    for store in rig.stores.values():
        store.on_commit = refuse
    await asyncio.sleep(2.2)
    for store in rig.stores.values():
        store.on_commit = None
    await rig[coordinator(rig)].leader.catch_up()
    await asyncio.sleep(0.2)
    assert (await rig["r2"].lifecycle.renew("default+x", None)).state == "placed"


async def test_an_ended_request_is_removed_after_a_while(rig, monkeypatch):
    monkeypatch.setattr(timer_controller, "KEPT_SECONDS", 0.2)
    await rig.submit("x", wait="100ms")
    with pytest.raises(NotFound):
        await becomes(rig, "x", "never")


async def test_a_full_queue_is_busy(rig, monkeypatch):
    monkeypatch.setattr(limits, "WAITERS", 2)
    assert await outcomes(rig.submit(id, wait="1h") for id in "abc") == {"pending": 2, Busy.code: 1}
