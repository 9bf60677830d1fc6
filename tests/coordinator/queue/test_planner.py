"""Order, wake-ups, the reservation and backfill."""

import math
import random

import pytest

from coordinator.queue import free_room
from tests.coordinator.queue.harness import QueueHarness


@pytest.fixture
def harness():
    return QueueHarness()


def one_at_a_time(harness, first, count):
    order = [first]
    for _ in range(count):
        harness.release(order[-1])
        order += harness.settle()
    return order[1:]


def test_priority_goes_first_and_then_age_within_a_tenant(harness):
    harness.host("h")
    harness.run("x")
    for id, priority in [("low", -1), ("old", 0), ("young", 0), ("urgent", 5)]:
        harness.wait(id, priority=priority)
    assert one_at_a_time(harness, "x", 4) == ["urgent", "old", "young", "low"]


def test_tenants_share_by_their_dominant_resource(harness):
    # The example of Ghodsi et al., "Dominant Resource Fairness": three tasks of a, and two of b.
    for number in range(6):
        harness.wait(f"a{number}", tenant="a", resources={"cpu": 1, "memory": "4Gi"})
    for number in range(6):
        harness.wait(f"b{number}", tenant="b", resources={"cpu": 3, "memory": "1Gi"})
    harness.host("h", 9, memory="18Gi")
    assert sorted(harness.settle()) == ["a0", "a1", "a2", "b0", "b1"]


def test_a_weight_multiplies_a_tenants_part(harness):
    harness.tenants(heavy={"weight": 3000})
    for tenant in ("light", "heavy"):
        for number in range(10):
            harness.wait(f"{tenant}{number}", tenant=tenant)
    harness.host("h", 8)
    assert sum(id.startswith("heavy") for id in harness.settle()) == 6


def test_between_equal_shares_the_smaller_or_shorter_goes_first(harness):
    harness.wait("large", 4, tenant="a")
    harness.wait("small", 3, tenant="b")
    harness.host("h", 4)
    assert harness.settle() == ["small"]
    harness.release("large")
    harness.wait("long", 4, tenant="c", duration="2h")
    harness.wait("short", 4, tenant="d", duration="1h")
    assert one_at_a_time(harness, "small", 2) == ["short", "long"]


@pytest.mark.parametrize(("waited", "first"), [(3_000, "modest"), (4_000, "greedy")])
def test_a_starving_waiter_goes_ahead_of_fair_share(waited, first):
    harness = QueueHarness(starving_seconds=3_600)
    harness.host("h", 4)
    harness.run("held", 3, tenant="big")
    harness.run("x")
    harness.wait("greedy", tenant="big")
    harness.now += waited
    harness.wait("modest", tenant="small")
    assert one_at_a_time(harness, "x", 1) == [first]


def test_only_waiters_whose_cause_may_have_gone_are_tried(harness, monkeypatch):
    harness.host("plain", 8)
    harness.host("special", 8, {"kind": "special"})
    harness.run("busy", 8, on="special")
    for number in range(1_000):
        harness.wait(f"w{number}", 1 + number % 4, where={"kind": "special"})
    harness.wait("huge", 100)
    harness.run("unrelated", on="plain")
    assert harness.settle() == []
    tried, find = [], free_room.place
    monkeypatch.setattr(
        free_room, "place", lambda snapshot, spec, *rest: tried.append(spec.id) or find(snapshot, spec, *rest)
    )
    harness.release("unrelated")
    assert (harness.settle(), tried) == ([], [])
    harness.release("busy")
    assert harness.settle() == ["w0", "w1", "w2"]
    assert "huge" not in tried and len(tried) < 30


def test_a_waiter_that_can_never_start_blocks_nobody(harness):
    harness.host("h", 2)
    harness.run("x", 2)
    harness.wait("too-large", 3)
    harness.wait("too-many", 1, count=3)
    harness.wait("fine")
    assert harness.settle() == [] and harness.reservation.key == "default+fine"
    assert (harness.why("too-large").code, harness.why("too-many").code) == ("never_fits", "no_room")
    harness.host("larger", 3)
    assert harness.settle() == ["too-large"] and harness.reservation.key == "default+too-many"


def test_a_quota_holds_within_a_pass_and_reserves_no_host(harness):
    harness.tenants(capped={"quota": {"cpu": 2000}})
    for number in range(4):
        harness.wait(f"c{number}", tenant="capped")
    harness.host("h", 8)
    assert harness.settle() == ["c0", "c1"] and harness.why("c2").code == "quota" and harness.reservation.hosts == ()
    assert one_at_a_time(harness, "c0", 2) == ["c2", "c3"]


def test_backfill_takes_what_ends_in_time_or_is_to_spare(harness):
    harness.host("h", 10)
    harness.run("x", 5, duration=1_000)
    harness.wait("wide", 8)
    harness.wait("too-long", 3, duration=1_001)
    harness.wait("spare", 2)
    harness.wait("in-time", 3, duration=900)
    assert harness.settle() == ["in-time", "spare"]
    assert harness.reservation.starts_at == pytest.approx(1_001_000)
    harness.release("in-time")
    assert harness.settle() == [] and harness.why("too-long").reasons == {"reserved": 1}
    harness.release("x")
    assert harness.settle() == ["wide"]


def test_backfill_goes_shortest_first(harness):
    harness.host("h", 2)
    harness.run("x", duration=1_000)
    harness.wait("wide", 2)
    for seconds in (300, 100, 200):
        harness.wait(f"s{seconds}", duration=seconds)
    assert harness.settle() == ["s100"]
    assert one_at_a_time(harness, "s100", 2) == ["s200", "s300"]


@pytest.mark.parametrize(("known_for", "first"), [(60, "modest"), (7_200, "padded")])
def test_a_known_tenants_past_runs_correct_the_order_of_backfill(harness, known_for, first):
    harness.host("h", 2)
    for gap in (0, known_for):
        harness.now += gap
        harness.run("past", tenant="padder", duration=900)
        harness.now += 20
        harness.release("past")
    harness.run("x", duration=1_000)
    harness.wait("wide", 2, priority=1)
    harness.wait("modest", duration=100)
    harness.wait("padded", tenant="padder", duration=900)
    harness.wait("too-long", tenant="padder", duration=2_000)
    assert harness.settle() == [first]
    assert "too-long" not in one_at_a_time(harness, first, 2)


def test_nothing_backfills_while_the_start_is_unknown(harness):
    harness.host("a")
    harness.host("b")
    harness.run("x")
    harness.wait("gang", count=2)
    harness.wait("short", duration=1)
    assert harness.settle() == [] and harness.reservation.starts_at == math.inf
    harness.release("gang")
    assert harness.settle() == ["short"] and harness.reservation is None


def test_work_that_overruns_moves_the_expected_start(harness):
    harness.host("h", 2)
    harness.run("x", duration=100)
    harness.wait("wide", 2)
    harness.wait("y", duration=120)
    assert harness.settle() == []
    harness.now += 250
    assert harness.settle() == ["y"] and harness.reservation.starts_at == pytest.approx(1_000_400)


def test_a_reserved_device_is_kept_while_other_resources_are_not(harness):
    harness.host("h", 8, gpu=2)
    harness.run("x", resources={"gpu": 1}, duration=100)
    harness.wait("both", resources={"cpu": 2, "gpu": 2})
    harness.wait("share", resources={"gpu": 0.1})
    harness.wait("cores", 6)
    assert harness.settle() == ["cores"]


def test_waiters_are_matched_together(harness):
    for need in ("ssd", "nic", "fpga"):
        harness.wait(need, where={need: "y"})
    for name, has in {"a": ("ssd", "nic"), "b": ("nic", "fpga"), "c": ("ssd",)}.items():
        harness.host(name, labels=dict.fromkeys(has, "y"))
    assert [harness.record(id).hosts for id in harness.settle()] == [["c"], ["a"], ["b"]]


@pytest.mark.parametrize(("size", "behind_another"), [(12, False), (300, False), (300, True)])
def test_a_queue_that_fits_the_new_hosts_in_few_ways_starts_whole(harness, size, behind_another):
    if behind_another:
        harness.host("taken")
        harness.run("x")
        harness.wait("first", where={"host": "taken"})
    harness.settle()
    chance, names = random.Random(size), [f"h{number}" for number in range(size)]
    for number, own in enumerate(chance.sample(names, size)):
        harness.wait(f"w{number}", where={"host": [own, *chance.sample(names, 2)]})
    for name in names:
        harness.host(name)
    assert len(harness.settle()) == size


def test_sets_are_matched_to_labs_together(harness):
    for id, count in [("pair", 2), ("triple", 3), ("other-pair", 2)]:
        harness.wait(id, count=count, constraints=[{"type": "together", "by": "lab"}])
    for number, lab in enumerate("aaabbbb"):
        harness.host(f"{lab}{number}", labels={"lab": lab})
    labs = {id: {name[0] for name in harness.record(id).hosts} for id in harness.settle()}
    assert labs == {"pair": {"b"}, "triple": {"a"}, "other-pair": {"b"}}


@pytest.mark.parametrize("duration", [{}, {"duration": "1h"}])
def test_fair_share_also_holds_behind_a_blocked_waiter(harness, duration):
    harness.host("special", labels={"kind": "special"})
    harness.run("x")
    harness.wait("first", priority=1, where={"kind": "special"})
    for tenant in "ab":
        for number in range(8):
            harness.wait(f"{tenant}{number}", tenant=tenant, **duration)
    harness.host("h1", 3)
    harness.host("h2", 3)
    assert harness.settle() == ["a0", "b0", "a1", "b1", "a2", "b2"]


def test_age_also_holds_behind_a_blocked_waiter(harness):
    harness.host("special", labels={"kind": "special"})
    harness.run("x")
    harness.wait("first", where={"kind": "special"})
    for id, cpu in [("a", 1), ("b", 2), ("c", 1), ("d", 1)]:
        harness.wait(id, cpu)
    harness.host("h", 3)
    assert harness.settle() == ["a", "b"]


def test_a_release_wakes_one_that_can_now_evict_the_rest(harness):
    harness.host("h", 4)
    harness.run("firm", 2)
    harness.run("spot", 2, preemptible=True)
    harness.wait("whole", 4, priority=1)
    assert harness.settle() == []
    harness.release("firm")
    assert (harness.settle(), harness.evicted) == (["whole"], ["spot"])


def test_one_whose_tenant_has_used_up_its_quota_gives_up_the_reservation(harness):
    harness.tenants(default={"quota": {"cpu": 4000}})
    harness.host("h", 2)
    harness.run("x", tenant="other")
    harness.wait("wide", 2)
    harness.wait("narrow", tenant="other", where={"host": "h"})
    assert harness.settle() == []
    for name in "abc":
        harness.host(name)
        harness.run(name, on=name)
    assert harness.settle() == ["narrow"] and harness.why("wide").code == "quota"


def test_the_reasons_count_the_hosts_as_they_are_now(harness):
    harness.host("h", 2)
    harness.run("x", 2)
    harness.wait("y", 2, where="!spot")
    harness.settle()
    harness.host("small")
    harness.host("spot", 2, {"spot": "y"})
    assert harness.settle() == [] and harness.why("y").reasons == {"where": 1, "resource:cpu": 2}


def test_a_release_is_not_tried_on_every_kind_of_waiter(harness, monkeypatch):
    harness.host("a")
    harness.host("b")
    harness.run("x", on="a")
    harness.run("y", on="b")
    harness.wait("gang", count=2)
    for number in range(300):
        harness.wait(f"w{number}", duration=1 + number)
    harness.settle()
    tried, find = [], free_room.place
    monkeypatch.setattr(
        free_room, "place", lambda snapshot, spec, *rest: tried.append(spec.id) or find(snapshot, spec, *rest)
    )
    assert one_at_a_time(harness, "x", 1) == [] and one_at_a_time(harness, "y", 1) == ["gang"]
    harness.release("gang")
    assert harness.settle() == ["w0", "w1"] and len(set(tried)) < 10


def test_more_sets_behind_the_reservation_than_a_pass_tries_come_to_rest(harness):
    harness.host("h", 4)
    harness.run("x", duration=1_000)
    harness.run("y")
    harness.wait("whole", 4)
    for number in range(250):
        harness.wait(f"w{number}", count=4, duration=1 + number)
    harness.wait("last", 3, duration=900)
    harness.settle()
    harness.release("whole", "y")
    assert harness.settle() == ["last"]


@pytest.mark.parametrize("seed", range(8))
def test_no_wake_up_is_lost(seed):
    chance, harness, live = random.Random(seed), QueueHarness(), []
    harness.tenants(t0={"quota": {"cpu": 6000}})
    for step in range(60):
        if (dice := chance.random()) < 0.1:
            harness.host(f"h{chance.randrange(6)}", chance.choice([2, 4, 8]), {"rack": f"r{chance.randrange(2)}"})
        elif dice < 0.4 and live:
            harness.release(live.pop(chance.randrange(len(live))))
        else:
            options = {
                "constraints": [{"type": chance.choice(["together", "apart", "spread"]), "by": "rack"}],
                "count": 2,
                "duration": chance.choice([100, 200, 400]),
                "priority": 1,
                "preemptible": True,
                "where": {"rack": "r0"},
            }
            fields = {name: value for name, value in options.items() if chance.random() < 0.35}
            harness.wait(f"j{step}", chance.randint(1, 4), tenant=f"t{chance.randrange(3)}", **fields)
            live.append(f"j{step}")
        harness.settle()
        harness.planner.wake_all()
        assert harness.settle() == []


@pytest.mark.parametrize("seed", range(25))
def test_a_reserved_start_is_never_put_off_and_everybody_starts(seed):
    chance, harness = random.Random(seed), QueueHarness(starving_seconds=0)
    for number in range(4):
        harness.host(f"h{number}", chance.choice([4, 8]), {"rack": f"r{number % 2}"})
    promised, ends, waiting = {}, {}, 0
    for step in range(10_000):
        harness.now += 10
        if step < 40:
            rules = [{"type": chance.choice(["together", "apart"]), "by": "rack"}] * (chance.random() < 0.3)
            fields = {"count": chance.randint(1, 2), "duration": 10 * chance.randint(1, 30), "constraints": rules}
            harness.wait(f"j{step}", chance.randint(1, 4), tenant=f"t{step}", **fields)
            waiting += 1
        for id in [id for id, end in ends.items() if end <= harness.now + 0.1]:
            del ends[id]
            harness.release(id)
        for id in harness.settle():
            assert harness.now <= promised.get(harness.keys[id], math.inf) + 0.1
            ends[id], waiting = harness.now + harness.record(id).spec.duration, waiting - 1
        if harness.reservation:
            promised.setdefault(harness.reservation.key, harness.reservation.starts_at)
        if step >= 40 and not waiting:
            break
    assert promised and not waiting and harness.reservation is None
