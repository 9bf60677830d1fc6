"""Guarantees, classes, minimum run times and fair share, as the queue decides them on a virtual clock."""

from collections import Counter
from random import Random

import pytest

from scheduler.model.past_use import PastUses
from tests.coordinator.queue.harness import QueueHarness

SPOT = {"preemptible": True}
H100 = {"model": "H100"}


def cpus(amount):
    return {"guarantee": {"cpu": amount}}


def desk_of(*sizes, **tenants):
    harness = QueueHarness()
    for number, size in enumerate(sizes):
        harness.host(f"h{number}", size)
    harness.describe(**tenants)
    return harness


def fill(harness, tenant, count, cpu=1, **fields):
    for number in range(count):
        harness.run(f"{tenant}{number}", cpu, tenant=tenant, **SPOT | fields)


def losses(harness):
    return Counter(harness.record(id).spec.tenant for id in harness.evicted)


def test_a_guarantee_comes_back_whatever_the_priorities_and_then_is_safe():
    harness = desk_of(4, 4, a=cpus(4), b=cpus(4))
    fill(harness, "a", 8, priority=9)
    harness.wait("train", 1, count=4, tenant="b", **SPOT)
    assert harness.settle() == ["train"] and losses(harness) == {"a": 4}
    for tenant in ("a", "guest"):
        harness.wait(f"urgent-{tenant}", 1, tenant=tenant, priority=9, **SPOT)
    assert harness.settle() == []


def test_no_tenant_loses_more_than_it_borrowed():
    harness = desk_of(12, a=cpus(4), b=cpus(4), c=cpus(4))
    fill(harness, "a", 5, priority=0)
    fill(harness, "b", 7, priority=5)
    harness.wait("back", 4, tenant="c")
    assert harness.settle() == ["back"] and losses(harness) == {"a": 1, "b": 3}


def test_a_host_is_found_on_which_nobody_loses_too_much():
    harness = desk_of(2, 2, a=cpus(2), c=cpus(2))
    fill(harness, "a", 2, on="h0")
    harness.run("third", 1, on="h1", tenant="a", **SPOT)
    harness.run("guest", 1, on="h1", tenant="guest", priority=5, **SPOT)
    harness.wait("back", 2, tenant="c")
    assert harness.settle() == ["back"] and sorted(harness.evicted) == ["guest", "third"]


def test_what_is_owed_comes_back_before_the_tenants_own_work_goes():
    harness = desk_of(4, a=cpus(2))
    harness.run("own", 1, tenant="a", **SPOT)
    fill(harness, "guest", 3, priority=9)
    harness.wait("next", 1, tenant="a", priority=5)
    assert harness.settle() == ["next"] and losses(harness) == {"guest": 1}


def test_a_reservation_does_not_keep_a_tenant_from_its_guarantee():
    harness = desk_of(4, a=cpus(2))
    fill(harness, "guest", 4, priority=9)
    harness.wait("large", 4, tenant="guest", priority=9, **SPOT)
    harness.wait("beyond", 3, tenant="a", priority=1, **SPOT)
    assert harness.settle() == []
    harness.wait("within", 2, tenant="a")
    assert harness.settle() == ["within"]


def test_only_preemptible_work_borrows_and_siblings_share_their_parents_rest():
    harness = desk_of(12, lab=cpus(10), a={"parent": "lab", **cpus(4)}, b={"parent": "lab", **cpus(4)})
    harness.wait("guest", 2, tenant="guest")
    harness.wait("own-and-parents", 6, tenant="a")
    assert sorted(harness.settle()) == ["guest", "own-and-parents"]
    harness.wait("siblings", 1, tenant="a")
    harness.wait("spot", 2, tenant="a", **SPOT)
    assert harness.settle() == ["spot"]
    assert harness.why("siblings").code == "quota" and "lent only to preemptible" in harness.why("siblings").detail
    harness.release("guest")
    assert harness.settle() == ["siblings"]


def test_a_full_cluster_without_idle_guarantees_is_no_room():
    harness = desk_of(4, a=cpus(2))
    harness.run("all", 4, tenant="a")
    harness.wait("more", 1, tenant="guest")
    assert harness.settle() == [] and harness.why("more").code == "no_room"


def test_a_child_reclaims_its_parents_guarantee_from_other_branches():
    harness = desk_of(8, lab=cpus(6), a={"parent": "lab"})
    fill(harness, "guest", 8, priority=9)
    harness.wait("six", 6, tenant="a", **SPOT)
    harness.wait("seventh", 1, tenant="a", **SPOT)
    assert harness.settle() == ["six"]


def test_a_guarantee_is_reclaimed_from_a_sibling_at_the_parents_quota():
    harness = desk_of(16, lab={"quota": {"cpu": 4}}, a={"parent": "lab", **cpus(2)}, b={"parent": "lab", **cpus(2)})
    fill(harness, "a", 4, priority=9)
    fill(harness, "guest", 2)
    harness.wait("back", 2, tenant="b")
    assert harness.settle() == ["back"] and losses(harness) == {"a": 2}


def test_guarantees_beyond_the_cluster_shrink_in_proportion():
    harness = desk_of(8, a=cpus(12), b=cpus(4))
    fill(harness, "a", 8)
    for number in range(4):
        harness.wait(f"b{number}", 1, tenant="b", **SPOT)
    assert harness.settle() == ["b0", "b1"]


def test_a_quota_evicts_the_fewest_of_the_lowest_of_its_own_tenant():
    harness = desk_of(32, shop={"quota": {"cpu": 8}})
    for id, cpu, priority in (("one", 1, 0), ("three", 3, 0), ("two", 2, 1), ("high", 2, 7)):
        harness.run(id, cpu, tenant="shop", priority=priority, **SPOT)
    fill(harness, "other", 4)
    harness.wait("too-large", 7, tenant="shop", priority=5)
    assert harness.settle() == [] and harness.evicted == []
    harness.release("too-large")
    harness.wait("serving", 3, tenant="shop", priority=5)
    assert harness.settle() == ["serving"] and harness.evicted == ["three"]


def test_an_exclusive_instance_counts_as_its_whole_host():
    harness = desk_of(16, 4, 4, lab={"quota": {"cpu": 6}})
    for id in ("first", "second"):
        harness.wait(id, tenant="lab", exclusive=True, prefer="host=h0")
    assert harness.settle() == ["first"] and harness.requests.used["lab"] == {"cpu": 4000}
    assert harness.why("second").code == "quota"


def with_two_kinds(**tenants):
    harness = QueueHarness()
    harness.host("new", 8, H100, gpu=4)
    harness.host("old", 8, {"model": "A100"}, gpu=2)
    harness.describe(**tenants)
    return harness


def test_a_request_takes_what_is_left_of_a_class_and_the_rest_elsewhere():
    harness = with_two_kinds(team={"classes": [{"where": H100, "quota": {"gpu": 1}}]})
    harness.wait("three", tenant="team", resources={"gpu": 1}, count=3)
    assert harness.settle() == ["three"]
    assert {grant.host: grant.count for grant in harness.record("three").grants} == {"new": 1, "old": 2}
    harness.wait("only-new", tenant="team", resources={"gpu": 1}, where=H100)
    assert harness.settle() == [] and "quota of 1 gpu on model=H100" in harness.why("only-new").detail


def test_a_guarantee_in_a_class_is_reclaimed_only_there():
    harness = with_two_kinds(team={"classes": [{"where": H100, "guarantee": {"gpu": 2}}]})
    harness.run("on-old", on="old", tenant="guest", resources={"gpu": 2}, **SPOT)
    for number in range(4):
        harness.run(f"on-new{number}", on="new", tenant="guest", resources={"gpu": 1}, priority=9, **SPOT)
    harness.wait("back", tenant="team", resources={"gpu": 2})
    assert harness.settle() == ["back"] and harness.record("back").hosts == ["new"] and "on-old" not in harness.evicted


def test_work_runs_its_minimum_and_is_evicted_without_another_event():
    harness = desk_of(1, slow={"min_runtime": "10m"})
    harness.run("batch", tenant="slow", **SPOT)
    harness.wait("urgent", priority=9)
    harness.now += 599
    assert harness.settle() == []
    harness.now += 2
    assert harness.settle() == ["urgent"]


def test_a_step_of_the_clock_does_not_count_towards_the_minimum():
    harness = desk_of(1, slow={"min_runtime": "10m"})
    harness.run("batch", tenant="slow", **SPOT)
    harness.wait("urgent", priority=9)
    gap = harness.now + 100, harness.now + 86_500
    harness.planner.gaps, harness.now = lambda: [gap], gap[1] + 499
    assert harness.settle() == []
    harness.now += 2
    assert harness.settle() == ["urgent"]


def test_work_with_a_minimum_is_not_lent_reserved_room():
    harness = desk_of(2, slow={"min_runtime": "1h"})
    harness.run("short", duration="10m")
    harness.wait("large", 2, priority=9)
    for tenant in ("slow", "quick"):
        harness.wait(tenant, tenant=tenant, **SPOT)
    assert harness.settle() == ["quick"]


@pytest.mark.parametrize(
    ("tenants", "turns"),
    [
        ({"a": {"weight": 3}, "b": {}}, {"a": 18, "b": 6}),
        ({"a": {"parent": "lab"}, "b": {"parent": "lab", "weight": 3}, "c": {}}, {"a": 3, "b": 9, "c": 12}),
    ],
)
def test_turns_at_one_slot_follow_the_weights_down_the_tree(tenants, turns):
    harness, taken = desk_of(8, **tenants), Counter()
    for number in range(24):
        for tenant in tenants:
            harness.wait(f"{tenant}{number}", 8, tenant=tenant)
    for _ in range(24):
        (id,) = harness.settle()
        taken[id[0]] += 1
        harness.now += 60
        harness.release(id)
    assert taken == turns


def test_past_use_halves_with_every_half_life_and_is_forgotten():
    past = PastUses(100)
    past.note("a", {"cpu": 8000}, 0)
    past.note("a", {}, 100)
    assert [past.of("a", now)["cpu"] for now in (100, 200, 300)] == pytest.approx([4000, 2000, 1000])
    assert (past.forget(1000, 10), past.forget(3000, 10)) == ([], ["a"])


def random_tenants(random, capacity):
    """Leaves under up to two parents, whose guarantees together fit the cluster."""
    cuts = sorted(random.randint(0, capacity) for _ in range(4))
    tenants = {f"t{at}": cpus(high - low) for at, (low, high) in enumerate(zip([0, *cuts], cuts, strict=False))}
    for terms in tenants.values():
        terms |= random.choice(({}, {"parent": "p0"}, {"parent": "p1"}))
    return tenants


@pytest.mark.parametrize("seed", range(12))
def test_a_tenant_within_its_guarantee_always_gets_room_that_borrowers_hold(seed):
    """Instances of 1 cpu fit any free room. `settle` fails if two requests evict each other in turn."""
    random = Random(seed)
    sizes = [random.randint(2, 8) for _ in range(random.randint(1, 4))]
    tenants = random_tenants(random, sum(sizes))
    harness, live = desk_of(*sizes, **tenants), []
    guarantees = Counter({name: terms["guarantee"]["cpu"] for name, terms in tenants.items()})

    for step in range(60):
        if live and random.random() < 0.3:
            harness.release(live.pop(random.randrange(len(live))))
        else:
            terms = {"priority": random.randint(0, 3), "preemptible": random.random() < 0.8}
            harness.wait(f"r{step}", 1, count=random.randint(1, 4), tenant=random.choice([*tenants, "guest"]), **terms)
            live.append(f"r{step}")
        harness.settle()
        used = Counter({name: amounts["cpu"] // 1000 for name, amounts in harness.requests.used.items()})
        for spec in (record.spec for record, *_ in harness.planner.room.waiters.values()):
            assert used[spec.tenant] + spec.instances > guarantees[spec.tenant], (step, spec.id, tenants, used)
    for winner, loser, before in harness.losses:
        assert winner == loser or before > 1000 * guarantees[loser]
