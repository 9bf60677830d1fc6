"""Order, wake-ups, the reservation and backfill."""

import math
import random

import pytest

from coordinator.queue import passes
from tests.coordinator.queue.desk import Desk


@pytest.fixture
def desk():
    return Desk()


def one_at_a_time(desk, first, count):
    order = [first]
    for _ in range(count):
        desk.release(order[-1])
        order += desk.settle()
    return order[1:]


def test_priority_goes_first_and_then_age_within_a_tenant(desk):
    desk.host("h")
    desk.run("x")
    for id, priority in [("low", -1), ("old", 0), ("young", 0), ("urgent", 5)]:
        desk.wait(id, priority=priority)
    assert one_at_a_time(desk, "x", 4) == ["urgent", "old", "young", "low"]


def test_tenants_share_by_their_dominant_resource(desk):
    # The example of Ghodsi et al., "Dominant Resource Fairness": three tasks of a, and two of b.
    for number in range(6):
        desk.wait(f"a{number}", tenant="a", resources={"cpu": 1, "memory": "4Gi"})
    for number in range(6):
        desk.wait(f"b{number}", tenant="b", resources={"cpu": 3, "memory": "1Gi"})
    desk.host("h", 9, memory="18Gi")
    assert sorted(desk.settle()) == ["a0", "a1", "a2", "b0", "b1"]


def test_a_weight_multiplies_a_tenants_part(desk):
    desk.tenants(heavy={"weight": 3000})
    for tenant in ("light", "heavy"):
        for number in range(10):
            desk.wait(f"{tenant}{number}", tenant=tenant)
    desk.host("h", 8)
    assert sum(id.startswith("heavy") for id in desk.settle()) == 6


def test_between_equal_shares_the_smaller_or_shorter_goes_first(desk):
    desk.wait("large", 4, tenant="a")
    desk.wait("small", 3, tenant="b")
    desk.host("h", 4)
    assert desk.settle() == ["small"]
    desk.release("large")
    desk.wait("long", 4, tenant="c", duration="2h")
    desk.wait("short", 4, tenant="d", duration="1h")
    assert one_at_a_time(desk, "small", 2) == ["short", "long"]


@pytest.mark.parametrize(("waited", "first"), [(3_000, "modest"), (4_000, "greedy")])
def test_a_starving_waiter_goes_ahead_of_fair_share(waited, first):
    desk = Desk(starving_seconds=3_600)
    desk.host("h", 4)
    desk.run("held", 3, tenant="big")
    desk.run("x")
    desk.wait("greedy", tenant="big")
    desk.now += waited
    desk.wait("modest", tenant="small")
    assert one_at_a_time(desk, "x", 1) == [first]


def test_only_waiters_whose_cause_may_have_gone_are_tried(desk, monkeypatch):
    desk.host("plain", 8)
    desk.host("special", 8, {"kind": "special"})
    desk.run("busy", 8, on="special")
    for number in range(1_000):
        desk.wait(f"w{number}", 1 + number % 4, where={"kind": "special"})
    desk.wait("huge", 100)
    desk.run("unrelated", on="plain")
    assert desk.settle() == []
    tried, find = [], passes.place
    monkeypatch.setattr(
        passes, "place", lambda snapshot, spec, *rest: tried.append(spec.id) or find(snapshot, spec, *rest)
    )
    desk.release("unrelated")
    assert (desk.settle(), tried) == ([], [])
    desk.release("busy")
    assert desk.settle() == ["w0", "w1", "w2"]
    assert "huge" not in tried and len(tried) < 30


def test_a_waiter_that_can_never_start_blocks_nobody(desk):
    desk.host("h", 2)
    desk.run("x", 2)
    desk.wait("too-large", 3)
    desk.wait("too-many", 1, count=3)
    desk.wait("fine")
    assert desk.settle() == [] and desk.reservation.key == "default+fine"
    assert (desk.why("too-large").code, desk.why("too-many").code) == ("never_fits", "no_room")
    desk.host("larger", 3)
    assert desk.settle() == ["too-large"] and desk.reservation.key == "default+too-many"


def test_a_quota_holds_within_a_pass_and_reserves_no_host(desk):
    desk.tenants(capped={"quota": {"cpu": 2000}})
    for number in range(4):
        desk.wait(f"c{number}", tenant="capped")
    desk.host("h", 8)
    assert desk.settle() == ["c0", "c1"] and desk.why("c2").code == "quota" and desk.reservation.hosts == ()
    assert one_at_a_time(desk, "c0", 2) == ["c2", "c3"]


def test_backfill_takes_what_ends_in_time_or_is_to_spare(desk):
    desk.host("h", 10)
    desk.run("x", 5, duration=1_000)
    desk.wait("wide", 8)
    desk.wait("too-long", 3, duration=1_001)
    desk.wait("spare", 2)
    desk.wait("in-time", 3, duration=900)
    assert desk.settle() == ["in-time", "spare"]
    assert desk.reservation.starts_at == pytest.approx(1_001_000)
    desk.release("in-time")
    assert desk.settle() == [] and desk.why("too-long").reasons == {"reserved": 1}
    desk.release("x")
    assert desk.settle() == ["wide"]


def test_backfill_goes_shortest_first(desk):
    desk.host("h", 2)
    desk.run("x", duration=1_000)
    desk.wait("wide", 2)
    for seconds in (300, 100, 200):
        desk.wait(f"s{seconds}", duration=seconds)
    assert desk.settle() == ["s100"]
    assert one_at_a_time(desk, "s100", 2) == ["s200", "s300"]


@pytest.mark.parametrize(("known_for", "first"), [(60, "modest"), (7_200, "padded")])
def test_a_known_tenants_past_runs_correct_the_order_of_backfill(desk, known_for, first):
    desk.host("h", 2)
    for gap in (0, known_for):
        desk.now += gap
        desk.run("past", tenant="padder", duration=900)
        desk.now += 20
        desk.release("past")
    desk.run("x", duration=1_000)
    desk.wait("wide", 2, priority=1)
    desk.wait("modest", duration=100)
    desk.wait("padded", tenant="padder", duration=900)
    desk.wait("too-long", tenant="padder", duration=2_000)
    assert desk.settle() == [first]
    assert "too-long" not in one_at_a_time(desk, first, 2)


def test_nothing_backfills_while_the_start_is_unknown(desk):
    desk.host("a")
    desk.host("b")
    desk.run("x")
    desk.wait("gang", count=2)
    desk.wait("short", duration=1)
    assert desk.settle() == [] and desk.reservation.starts_at == math.inf
    desk.release("gang")
    assert desk.settle() == ["short"] and desk.reservation is None


def test_work_that_overruns_moves_the_expected_start(desk):
    desk.host("h", 2)
    desk.run("x", duration=100)
    desk.wait("wide", 2)
    desk.wait("y", duration=120)
    assert desk.settle() == []
    desk.now += 250
    assert desk.settle() == ["y"] and desk.reservation.starts_at == pytest.approx(1_000_400)


def test_a_reserved_device_is_kept_while_other_resources_are_not(desk):
    desk.host("h", 8, gpu=2)
    desk.run("x", resources={"gpu": 1}, duration=100)
    desk.wait("both", resources={"cpu": 2, "gpu": 2})
    desk.wait("share", resources={"gpu": 0.1})
    desk.wait("cores", 6)
    assert desk.settle() == ["cores"]


def test_waiters_are_matched_together(desk):
    for need in ("ssd", "nic", "fpga"):
        desk.wait(need, where={need: "y"})
    for name, has in {"a": ("ssd", "nic"), "b": ("nic", "fpga"), "c": ("ssd",)}.items():
        desk.host(name, labels=dict.fromkeys(has, "y"))
    assert [desk.record(id).hosts for id in desk.settle()] == [["c"], ["a"], ["b"]]


@pytest.mark.parametrize(("size", "behind_another"), [(12, False), (300, False), (300, True)])
def test_a_queue_that_fits_the_new_hosts_in_few_ways_starts_whole(desk, size, behind_another):
    if behind_another:
        desk.host("taken")
        desk.run("x")
        desk.wait("first", where={"host": "taken"})
    desk.settle()
    chance, names = random.Random(size), [f"h{number}" for number in range(size)]
    for number, own in enumerate(chance.sample(names, size)):
        desk.wait(f"w{number}", where={"host": [own, *chance.sample(names, 2)]})
    for name in names:
        desk.host(name)
    assert len(desk.settle()) == size


def test_sets_are_matched_to_labs_together(desk):
    for id, count in [("pair", 2), ("triple", 3), ("other-pair", 2)]:
        desk.wait(id, count=count, constraints=[{"type": "together", "by": "lab"}])
    for number, lab in enumerate("aaabbbb"):
        desk.host(f"{lab}{number}", labels={"lab": lab})
    labs = {id: {name[0] for name in desk.record(id).hosts} for id in desk.settle()}
    assert labs == {"pair": {"b"}, "triple": {"a"}, "other-pair": {"b"}}


@pytest.mark.parametrize("duration", [{}, {"duration": "1h"}])
def test_fair_share_also_holds_behind_a_blocked_waiter(desk, duration):
    desk.host("special", labels={"kind": "special"})
    desk.run("x")
    desk.wait("first", priority=1, where={"kind": "special"})
    for tenant in "ab":
        for number in range(8):
            desk.wait(f"{tenant}{number}", tenant=tenant, **duration)
    desk.host("h1", 3)
    desk.host("h2", 3)
    assert desk.settle() == ["a0", "b0", "a1", "b1", "a2", "b2"]


def test_age_also_holds_behind_a_blocked_waiter(desk):
    desk.host("special", labels={"kind": "special"})
    desk.run("x")
    desk.wait("first", where={"kind": "special"})
    for id, cpu in [("a", 1), ("b", 2), ("c", 1), ("d", 1)]:
        desk.wait(id, cpu)
    desk.host("h", 3)
    assert desk.settle() == ["a", "b"]


def test_a_release_wakes_one_that_can_now_evict_the_rest(desk):
    desk.host("h", 4)
    desk.run("firm", 2)
    desk.run("spot", 2, preemptible=True)
    desk.wait("whole", 4, priority=1)
    assert desk.settle() == []
    desk.release("firm")
    assert (desk.settle(), desk.evicted) == (["whole"], ["spot"])


def test_one_whose_tenant_has_used_up_its_quota_gives_up_the_reservation(desk):
    desk.tenants(default={"quota": {"cpu": 4000}})
    desk.host("h", 2)
    desk.run("x", tenant="other")
    desk.wait("wide", 2)
    desk.wait("narrow", tenant="other", where={"host": "h"})
    assert desk.settle() == []
    for name in "abc":
        desk.host(name)
        desk.run(name, on=name)
    assert desk.settle() == ["narrow"] and desk.why("wide").code == "quota"


def test_the_reasons_count_the_hosts_as_they_are_now(desk):
    desk.host("h", 2)
    desk.run("x", 2)
    desk.wait("y", 2, where="!spot")
    desk.settle()
    desk.host("small")
    desk.host("spot", 2, {"spot": "y"})
    assert desk.settle() == [] and desk.why("y").reasons == {"where": 1, "resource:cpu": 2}


def test_a_release_is_not_tried_on_every_kind_of_waiter(desk, monkeypatch):
    desk.host("a")
    desk.host("b")
    desk.run("x", on="a")
    desk.run("y", on="b")
    desk.wait("gang", count=2)
    for number in range(300):
        desk.wait(f"w{number}", duration=1 + number)
    desk.settle()
    tried, find = [], passes.place
    monkeypatch.setattr(
        passes, "place", lambda snapshot, spec, *rest: tried.append(spec.id) or find(snapshot, spec, *rest)
    )
    assert one_at_a_time(desk, "x", 1) == [] and one_at_a_time(desk, "y", 1) == ["gang"]
    desk.release("gang")
    assert desk.settle() == ["w0", "w1"] and len(set(tried)) < 10


def test_more_sets_behind_the_reservation_than_a_pass_tries_come_to_rest(desk):
    desk.host("h", 4)
    desk.run("x", duration=1_000)
    desk.run("y")
    desk.wait("whole", 4)
    for number in range(250):
        desk.wait(f"w{number}", count=4, duration=1 + number)
    desk.wait("last", 3, duration=900)
    desk.settle()
    desk.release("whole", "y")
    assert desk.settle() == ["last"]


@pytest.mark.parametrize("seed", range(8))
def test_no_wake_up_is_lost(seed):
    chance, desk, live = random.Random(seed), Desk(), []
    desk.tenants(t0={"quota": {"cpu": 6000}})
    for step in range(60):
        if (dice := chance.random()) < 0.1:
            desk.host(f"h{chance.randrange(6)}", chance.choice([2, 4, 8]), {"rack": f"r{chance.randrange(2)}"})
        elif dice < 0.4 and live:
            desk.release(live.pop(chance.randrange(len(live))))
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
            desk.wait(f"j{step}", chance.randint(1, 4), tenant=f"t{chance.randrange(3)}", **fields)
            live.append(f"j{step}")
        desk.settle()
        desk.planner.wake_all()
        assert desk.settle() == []


@pytest.mark.parametrize("seed", range(25))
def test_a_reserved_start_is_never_put_off_and_everybody_starts(seed):
    chance, desk = random.Random(seed), Desk(starving_seconds=0)
    for number in range(4):
        desk.host(f"h{number}", chance.choice([4, 8]), {"rack": f"r{number % 2}"})
    promised, ends, waiting = {}, {}, 0
    for step in range(10_000):
        desk.now += 10
        if step < 40:
            rules = [{"type": chance.choice(["together", "apart"]), "by": "rack"}] * (chance.random() < 0.3)
            fields = {"count": chance.randint(1, 2), "duration": 10 * chance.randint(1, 30), "constraints": rules}
            desk.wait(f"j{step}", chance.randint(1, 4), tenant=f"t{step}", **fields)
            waiting += 1
        for id in [id for id, end in ends.items() if end <= desk.now + 0.1]:
            del ends[id]
            desk.release(id)
        for id in desk.settle():
            assert desk.now <= promised.get(desk.keys[id], math.inf) + 0.1
            ends[id], waiting = desk.now + desk.record(id).spec.duration, waiting - 1
        if desk.reservation:
            promised.setdefault(desk.reservation.key, desk.reservation.starts_at)
        if step >= 40 and not waiting:
            break
    assert promised and not waiting and desk.reservation is None
