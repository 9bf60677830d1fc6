"""Filters and scores bind single shards, ensembles, dry runs and the coordinator's snapshot alike."""

import asyncio
import random

import pytest

from ring.hashring import Ring
from scheduler.model.errors import NoRoom, PolicyFailed
from scheduler.placement.place import place
from tests.support.policies import add_hosts, eventually, hosts_of, report, set_policy, spec_of
from tests.support.rig import running_rig, until

LOADS = {f"h{number:02}": (number * 7 % 12 + 1) / 20 for number in range(12)}
IDLEST = sorted(LOADS, key=LOADS.get)
APART = {"constraints": [{"type": "apart", "by": "host"}]}


async def refusal_of(attempt):
    with pytest.raises(NoRoom) as refusal:
        await attempt
    return refusal.value


@pytest.mark.parametrize("fields", [{}, APART, {"strategy": "spread"}, {"prefer": {"host": "busy"}}])
async def test_a_filter_binds_every_kind_of_request(rig, fields):
    await add_hosts(rig, {"busy": 0.9, "silent": None, "fine": 0.1, "calm": 0.2})
    await set_policy(rig, "load", filter="host.metrics.load < 0.7")
    body = {"id": "x", "resources": {"cpu": 1}, "count": 2, **fields}
    assert hosts_of(await rig.send(body, "r2", dry_run=True)) == ["calm", "fine"]
    assert hosts_of(await rig.send(body, "r3")) == ["calm", "fine"]
    refusal = await refusal_of(rig.submit("y", **fields))
    assert refusal.facts["reasons"] == {"policy:load": 2, "resource:cpu": 2}


async def test_each_host_counts_under_the_first_policy_that_rules_it_out(rig):
    await add_hosts(rig, {"a": 0.9, "b": 0.5, "c": 0.1})
    await set_policy(rig, "a-last", priority=2, filter="host.metrics.load < 0.05")
    await set_policy(rig, "z-first", priority=1, filter="host.metrics.load < 0.7")
    assert (await refusal_of(rig.submit("x"))).facts["reasons"] == {"policy:z-first": 1, "policy:a-last": 2}


async def test_a_change_is_in_force_on_every_replica_once_acknowledged(rig):
    await add_hosts(rig, {"h": 0.9}, cpu=100)
    for round, via in enumerate(("r2", "r3", "r2")):
        await set_policy(rig, "load", filter="host.metrics.load < 0.7")
        await refusal_of(rig.submit(f"x{round}", via=via))
        await set_policy(rig, "load")
        assert hosts_of(await rig.submit(f"x{round}", via=via)) == ["h"]


async def test_rules_follow_the_request_the_site_and_the_hosts_own_state(rig):
    await add_hosts(rig, {"a": 0.2}, cpu=8, zone="east")
    await add_hosts(rig, {"b": 0.2}, cpu=8, zone="west")
    await report(rig, most_load=0.5)
    rule = "host.labels.zone == request.annotations.zone && host.metrics.load < site.most_load && host.free.cpu > 6"
    await set_policy(rig, "near", when="has(request.annotations.zone)", filter=rule)
    assert hosts_of(await rig.submit("1", annotations={"zone": "west"})) == ["b"]
    assert hosts_of(await rig.submit("2", annotations={"zone": "west"})) == ["b"]
    await refusal_of(rig.submit("3", annotations={"zone": "west"}))
    await rig.add({"name": "a", "resources": {"cpu": 8}, "labels": {"zone": "west"}})
    assert hosts_of(await rig.submit("3", annotations={"zone": "west"})) == ["a"]
    await report(rig, most_load=0.1, via="r3")
    await refusal_of(rig.submit("4", annotations={"zone": "west"}))
    assert (await rig.submit("exempt")).created
    with pytest.raises(PolicyFailed, match=r"would read 20.. bytes of this request; the limit is 1024"):
        await rig.submit("5", annotations={"zone": "w" * 2000})


async def test_a_rule_is_evaluated_when_a_reading_changes_and_not_for_each_request(rig):
    await add_hosts(rig, {f"h{number}": number / 1000 for number in range(300)}, cpu=4)
    await set_policy(rig, "load", filter="host.metrics.load < 0.123456")
    for number in range(6):
        await rig.submit(f"warm{number}", count=2, **APART)
    rule = rig.any.chain.in_force.rulebook.entries["load"].rule
    answer, asked = rule.answer, []
    rule.answer = lambda inputs: asked.append(inputs) or answer(inputs)
    await report(rig, "h7", load=0.5)
    for number in range(30):
        await rig.submit(f"x{number}", annotations={"build": number})
    assert asked == [{"host.metrics": {"load": 0.5}}]


async def test_a_reading_runs_out(rig):
    await add_hosts(rig, {"h": None}, cpu=1000)
    await set_policy(rig, "load", filter="host.metrics.load < 0.7")
    await report(rig, "h", load=0.1)
    await rig.submit("x")
    await report(rig, "h", ttl=0.05, load=0.1)
    await asyncio.sleep(0.06)
    await refusal_of(rig.submit("y"))


async def test_one_caller_at_a_time_always_gets_the_best_host_without_the_coordinator(rig):
    loads, chance = dict(LOADS), random.Random(5)
    await add_hosts(rig, loads)
    await set_policy(rig, "idle", score="-host.metrics.load")
    for number in range(len(LOADS)):
        changed = chance.choice(sorted(loads))
        loads[changed] = chance.random()
        await report(rig, changed, load=loads[changed], via=chance.choice(["r1", "r2", "r3"]))
        placed = await rig.submit(f"x{number}", via=chance.choice(["r1", "r2", "r3"]))
        best = min(loads, key=loads.get)
        assert hosts_of(placed) == [best]
        assert len(placed.record.route.shards) == 1 and not placed.record.route.coordinated
        del loads[best]
    assert (await refusal_of(rig.submit("y"))).facts["reasons"] == {"resource:cpu": 12}


async def test_a_crowd_shares_its_polls_and_still_fills_the_best_hosts(rig):
    loads = {f"h{number}": number / 1000 for number in range(400)}
    await add_hosts(rig, loads)
    await set_policy(rig, "idle", score="-host.metrics.load")
    await rig["r1"].config.current()
    placed = await asyncio.gather(*(rig.submit(f"x{number}") for number in range(200)))
    assert {host for each in placed for host in hosts_of(each)} == set(list(loads)[:200])
    assert rig["r1"].chain.score_router.polls < 20


async def test_a_burst_through_every_replica_gets_exactly_the_best_hosts(rig):
    loads, chance = {f"h{number}": None for number in range(90)}, random.Random(2)
    await add_hosts(rig, loads)
    await set_policy(rig, "flat", priority=1, score="1")
    await set_policy(rig, "idle", priority=2, score="-host.metrics.load")
    for burst in range(3):
        loads = {name: chance.random() for name in loads}
        await rig.any.chain.readings.report_many({name: {"load": load} for name, load in loads.items()}, 600)
        placed = await asyncio.gather(*(rig.submit(f"x{burst}-{n}", via=f"r{n % 3 + 1}") for n in range(12)))
        best = sorted(loads, key=loads.get)[:12]
        assert {host for each in placed for host in hosts_of(each)} == set(best)
        loads = {name: load for name, load in loads.items() if name not in best}


@pytest.mark.parametrize("fields", [{}, APART, {"strategy": "spread"}])
async def test_several_instances_get_the_best_hosts_of_all_shards(rig, fields):
    await add_hosts(rig, LOADS)
    await set_policy(rig, "idle", score="-host.metrics.load")
    assert hosts_of(await rig.submit("x", count=3, **fields)) == sorted(IDLEST[:3])


async def test_instances_that_fit_the_best_host_stay_with_its_shard(rig):
    await add_hosts(rig, LOADS, cpu=8)
    await set_policy(rig, "idle", score="-host.metrics.load")
    placed = await rig.submit("x", count=5)
    assert hosts_of(placed) == [IDLEST[0]] * 5 and not placed.record.route.coordinated
    assert hosts_of(await rig.submit("y", count=5)) == sorted([IDLEST[0]] * 3 + [IDLEST[1]] * 2)


async def test_wishes_rank_as_prefer_then_scores_by_priority_then_image(rig):
    hosts = [("preferred", 0, 0.9), ("fast", 1, 0.5), ("fast-idle", 1, 0.1), ("has-image", 0, 0.0)]
    for name, fast, load in hosts:
        await rig.add({"name": name, "resources": {"cpu": 1}, "images": ["app"] * (name == "has-image")})
        await report(rig, name, fast=fast, load=load)
    await add_hosts(rig, {"silent": None})
    await set_policy(rig, "a-idle", priority=2, score="-host.metrics.load")
    await set_policy(rig, "z-fast", priority=1, score="host.metrics.fast")
    wishes = {"prefer": {"host": "preferred"}, "image": "app"}
    order = [hosts_of(await rig.submit(f"x{number}", **wishes))[0] for number in range(5)]
    assert order == ["preferred", "fast-idle", "fast", "has-image", "silent"]


async def test_hosts_of_equal_score_go_to_the_shards_in_turn(rig):
    for owner in rig.replicas:
        await rig.add_on(owner, 10)
    await set_policy(rig, "flat", score="1")
    await until(lambda: sum(digest.may_hold(spec_of()) for digest in rig["r1"].shard_picker.digests.values()) == 3)
    placed = [await rig.submit(f"x{number}") for number in range(6)]
    assert {each.record.route.shards[0] for each in placed} == set(rig.replicas)


async def test_the_coordinators_snapshot_gets_the_owners_verdicts(rig):
    await add_hosts(rig, LOADS)
    await set_policy(rig, "not-best", filter=f"host.name != '{IDLEST[0]}'")
    await set_policy(rig, "idle", score="-host.metrics.load")
    coordinator = rig[rig.any.context.membership.ring.coordinator]
    await coordinator.config.current()
    spec = spec_of(count=2)
    policy_result, again = await asyncio.gather(*(coordinator.chain.evaluate(spec) for _ in range(2)))
    assert policy_result.steps[0] is again.steps[0]
    async with coordinator.leader.snapshot() as snapshot:
        assert {grant.host for grant in place(snapshot, spec, policy_result).grants} == set(IDLEST[1:3])


async def test_readings_follow_their_hosts_and_the_site_to_a_new_replica(rig):
    loads = {f"h{number}": number / 100 for number in range(40)}
    await add_hosts(rig, loads)
    await report(rig, dns=True)
    rig.start("r4")
    await rig.settle()
    assert any(rig.any.context.membership.ring.owner(name) == "r4" for name in loads)
    assert await rig["r4"].chain.readings.of_site() == {"dns": True}

    async def all_there():
        return await rig["r4"].chain.readings.of_hosts(list(loads)) == {n: {"load": v} for n, v in loads.items()}

    await eventually(all_there)


async def test_a_replica_that_missed_a_ring_forgets_its_readings(rig):
    """Another replica may have owned its hosts, and taken later reports."""
    names = [await rig.add_on(owner, 1) for owner in ("r1", "r2")]
    await rig.any.chain.readings.report_many({name: {"healthy": True} for name in names}, 600)
    ring = rig.any.context.membership.ring
    for replica, changes in ("r1", 1), ("r2", 2):
        for notify in rig[replica].context.shard.slice.on_ring:
            notify(Ring(ring.epoch + changes, ring.record))
    assert await rig.any.chain.readings.of_hosts(names) == {names[0]: {"healthy": True}, names[1]: {}}


async def test_a_run_of_like_requests_follows_each_change_to_the_hosts(tmp_path):
    async with running_rig(tmp_path, 1) as rig:
        await add_hosts(rig, {"a": 0.1, "b": 0.2, "c": 0.3}, cpu=100)
        await set_policy(rig, "open", filter="!('shut' in host.labels)")
        await set_policy(rig, "idle", score="-host.metrics.load")
        ids = map(str, range(100))

        async def next_three():
            return {host for _ in range(3) for host in hosts_of(await rig.submit(next(ids)))}

        assert await next_three() == {"a"}
        await rig.any.chain.readings.report("c", {"load": 0.0}, 60)
        assert await next_three() == {"c"}
        await rig.add({"name": "c", "resources": {"cpu": 100}, "labels": {"shut": "yes"}})
        assert await next_three() == {"a"}
        await set_policy(rig, "idle", score="host.free.cpu >= 99.0 ? 1.0 : host.name == 'a' ? 0.0 : -1.0")
        assert [hosts_of(await rig.submit(next(ids))) for _ in range(3)] == [["b"], ["b"], ["a"]]
