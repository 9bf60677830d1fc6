"""Guarantees, classes, minimum run times and fair share, as the queue decides them on a virtual clock."""

from collections import Counter
from random import Random

import pytest

from scheduler.model.past_use import PastUses
from tests.coordinator.queue.desk import Desk

SPOT = {"preemptible": True}
H100 = {"model": "H100"}


def cpus(amount):
    return {"guarantee": {"cpu": amount}}


def desk_of(*sizes, **tenants):
    desk = Desk()
    for number, size in enumerate(sizes):
        desk.host(f"h{number}", size)
    desk.describe(**tenants)
    return desk


def fill(desk, tenant, count, cpu=1, **fields):
    for number in range(count):
        desk.run(f"{tenant}{number}", cpu, tenant=tenant, **SPOT | fields)


def losses(desk):
    return Counter(desk.record(id).spec.tenant for id in desk.evicted)


def test_a_guarantee_comes_back_whatever_the_priorities_and_then_is_safe():
    desk = desk_of(4, 4, a=cpus(4), b=cpus(4))
    fill(desk, "a", 8, priority=9)
    desk.wait("train", 1, count=4, tenant="b", **SPOT)
    assert desk.settle() == ["train"] and losses(desk) == {"a": 4}
    for tenant in ("a", "guest"):
        desk.wait(f"urgent-{tenant}", 1, tenant=tenant, priority=9, **SPOT)
    assert desk.settle() == []


def test_no_tenant_loses_more_than_it_borrowed():
    desk = desk_of(12, a=cpus(4), b=cpus(4), c=cpus(4))
    fill(desk, "a", 5, priority=0)
    fill(desk, "b", 7, priority=5)
    desk.wait("back", 4, tenant="c")
    assert desk.settle() == ["back"] and losses(desk) == {"a": 1, "b": 3}


def test_a_host_is_found_on_which_nobody_loses_too_much():
    desk = desk_of(2, 2, a=cpus(2), c=cpus(2))
    fill(desk, "a", 2, on="h0")
    desk.run("third", 1, on="h1", tenant="a", **SPOT)
    desk.run("guest", 1, on="h1", tenant="guest", priority=5, **SPOT)
    desk.wait("back", 2, tenant="c")
    assert desk.settle() == ["back"] and sorted(desk.evicted) == ["guest", "third"]


def test_what_is_owed_comes_back_before_the_tenants_own_work_goes():
    desk = desk_of(4, a=cpus(2))
    desk.run("own", 1, tenant="a", **SPOT)
    fill(desk, "guest", 3, priority=9)
    desk.wait("next", 1, tenant="a", priority=5)
    assert desk.settle() == ["next"] and losses(desk) == {"guest": 1}


def test_a_reservation_does_not_keep_a_tenant_from_its_guarantee():
    desk = desk_of(4, a=cpus(2))
    fill(desk, "guest", 4, priority=9)
    desk.wait("large", 4, tenant="guest", priority=9, **SPOT)
    desk.wait("beyond", 3, tenant="a", priority=1, **SPOT)
    assert desk.settle() == []
    desk.wait("within", 2, tenant="a")
    assert desk.settle() == ["within"]


def test_only_preemptible_work_borrows_and_siblings_share_their_parents_rest():
    desk = desk_of(12, lab=cpus(10), a={"parent": "lab", **cpus(4)}, b={"parent": "lab", **cpus(4)})
    desk.wait("guest", 2, tenant="guest")
    desk.wait("own-and-parents", 6, tenant="a")
    assert sorted(desk.settle()) == ["guest", "own-and-parents"]
    desk.wait("siblings", 1, tenant="a")
    desk.wait("spot", 2, tenant="a", **SPOT)
    assert desk.settle() == ["spot"]
    assert desk.why("siblings").code == "quota" and "lent only to preemptible" in desk.why("siblings").detail
    desk.release("guest")
    assert desk.settle() == ["siblings"]


def test_a_full_cluster_without_idle_guarantees_is_no_room():
    desk = desk_of(4, a=cpus(2))
    desk.run("all", 4, tenant="a")
    desk.wait("more", 1, tenant="guest")
    assert desk.settle() == [] and desk.why("more").code == "no_room"


def test_a_child_reclaims_its_parents_guarantee_from_other_branches():
    desk = desk_of(8, lab=cpus(6), a={"parent": "lab"})
    fill(desk, "guest", 8, priority=9)
    desk.wait("six", 6, tenant="a", **SPOT)
    desk.wait("seventh", 1, tenant="a", **SPOT)
    assert desk.settle() == ["six"]


def test_a_guarantee_is_reclaimed_from_a_sibling_at_the_parents_quota():
    desk = desk_of(16, lab={"quota": {"cpu": 4}}, a={"parent": "lab", **cpus(2)}, b={"parent": "lab", **cpus(2)})
    fill(desk, "a", 4, priority=9)
    fill(desk, "guest", 2)
    desk.wait("back", 2, tenant="b")
    assert desk.settle() == ["back"] and losses(desk) == {"a": 2}


def test_guarantees_beyond_the_cluster_shrink_in_proportion():
    desk = desk_of(8, a=cpus(12), b=cpus(4))
    fill(desk, "a", 8)
    for number in range(4):
        desk.wait(f"b{number}", 1, tenant="b", **SPOT)
    assert desk.settle() == ["b0", "b1"]


def test_a_quota_evicts_the_fewest_of_the_lowest_of_its_own_tenant():
    desk = desk_of(32, shop={"quota": {"cpu": 8}})
    for id, cpu, priority in (("one", 1, 0), ("three", 3, 0), ("two", 2, 1), ("high", 2, 7)):
        desk.run(id, cpu, tenant="shop", priority=priority, **SPOT)
    fill(desk, "other", 4)
    desk.wait("too-large", 7, tenant="shop", priority=5)
    assert desk.settle() == [] and desk.evicted == []
    desk.release("too-large")
    desk.wait("serving", 3, tenant="shop", priority=5)
    assert desk.settle() == ["serving"] and desk.evicted == ["three"]


def test_an_exclusive_instance_counts_as_its_whole_host():
    desk = desk_of(16, 4, 4, lab={"quota": {"cpu": 6}})
    for id in ("first", "second"):
        desk.wait(id, tenant="lab", exclusive=True, prefer="host=h0")
    assert desk.settle() == ["first"] and desk.requests.used["lab"] == {"cpu": 4000}
    assert desk.why("second").code == "quota"


def with_two_kinds(**tenants):
    desk = Desk()
    desk.host("new", 8, H100, gpu=4)
    desk.host("old", 8, {"model": "A100"}, gpu=2)
    desk.describe(**tenants)
    return desk


def test_a_request_takes_what_is_left_of_a_class_and_the_rest_elsewhere():
    desk = with_two_kinds(team={"classes": [{"where": H100, "quota": {"gpu": 1}}]})
    desk.wait("three", tenant="team", resources={"gpu": 1}, count=3)
    assert desk.settle() == ["three"]
    assert {grant.host: grant.count for grant in desk.record("three").grants} == {"new": 1, "old": 2}
    desk.wait("only-new", tenant="team", resources={"gpu": 1}, where=H100)
    assert desk.settle() == [] and "quota of 1 gpu on model=H100" in desk.why("only-new").detail


def test_a_guarantee_in_a_class_is_reclaimed_only_there():
    desk = with_two_kinds(team={"classes": [{"where": H100, "guarantee": {"gpu": 2}}]})
    desk.run("on-old", on="old", tenant="guest", resources={"gpu": 2}, **SPOT)
    for number in range(4):
        desk.run(f"on-new{number}", on="new", tenant="guest", resources={"gpu": 1}, priority=9, **SPOT)
    desk.wait("back", tenant="team", resources={"gpu": 2})
    assert desk.settle() == ["back"] and desk.record("back").hosts == ["new"] and "on-old" not in desk.evicted


def test_work_runs_its_minimum_and_is_evicted_without_another_event():
    desk = desk_of(1, slow={"min_runtime": "10m"})
    desk.run("batch", tenant="slow", **SPOT)
    desk.wait("urgent", priority=9)
    desk.now += 599
    assert desk.settle() == []
    desk.now += 2
    assert desk.settle() == ["urgent"]


def test_work_with_a_minimum_is_not_lent_reserved_room():
    desk = desk_of(2, slow={"min_runtime": "1h"})
    desk.run("short", duration="10m")
    desk.wait("large", 2, priority=9)
    for tenant in ("slow", "quick"):
        desk.wait(tenant, tenant=tenant, **SPOT)
    assert desk.settle() == ["quick"]


@pytest.mark.parametrize(
    ("tenants", "turns"),
    [
        ({"a": {"weight": 3}, "b": {}}, {"a": 18, "b": 6}),
        ({"a": {"parent": "lab"}, "b": {"parent": "lab", "weight": 3}, "c": {}}, {"a": 3, "b": 9, "c": 12}),
    ],
)
def test_turns_at_one_slot_follow_the_weights_down_the_tree(tenants, turns):
    desk, taken = desk_of(8, **tenants), Counter()
    for number in range(24):
        for tenant in tenants:
            desk.wait(f"{tenant}{number}", 8, tenant=tenant)
    for _ in range(24):
        (id,) = desk.settle()
        taken[id[0]] += 1
        desk.now += 60
        desk.release(id)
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
    desk, live = desk_of(*sizes, **tenants), []
    guarantees = Counter({name: terms["guarantee"]["cpu"] for name, terms in tenants.items()})

    for step in range(60):
        if live and random.random() < 0.3:
            desk.release(live.pop(random.randrange(len(live))))
        else:
            terms = {"priority": random.randint(0, 3), "preemptible": random.random() < 0.8}
            desk.wait(f"r{step}", 1, count=random.randint(1, 4), tenant=random.choice([*tenants, "guest"]), **terms)
            live.append(f"r{step}")
        desk.settle()
        used = Counter({name: amounts["cpu"] // 1000 for name, amounts in desk.requests.used.items()})
        for spec in (record.spec for record, *_ in desk.planner.room.waiters.values()):
            assert used[spec.tenant] + spec.instances > guarantees[spec.tenant], (step, spec.id, tenants, used)
    for winner, loser, before in desk.losses:
        assert winner == loser or before > 1000 * guarantees[loser]
