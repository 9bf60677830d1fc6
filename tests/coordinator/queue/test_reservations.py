"""Which waiters are protected, from whom, and when each is expected to start."""

import math
import random

import pytest

from coordinator.queue.expected_starts import expected_starts
from coordinator.queue.reservations import ReservationPolicy
from scheduler.model.pools import Pool, PoolSpec
from scheduler.model.records import Rules
from tests.coordinator.queue.harness import QueueHarness, spec_of


@pytest.fixture
def harness():
    return QueueHarness()


def starts_in(harness):
    """In whole seconds from now, by id."""
    planner, known = harness.planner, (harness.requests.used, harness.config, harness.now)
    starts = expected_starts(planner, harness.snapshot, list(planner.in_order(harness.snapshot, *known)), *known)
    return {key.partition("+")[2]: round(at - harness.now) for key, at in starts.items()}


def two_pools(harness):
    for name in "ab":
        harness.host(name, 4, {"pool": name})
    harness.run("a-busy", 4, on="a", duration="10h")
    harness.run("b-1", 2, on="b", duration="5m")
    harness.run("b-2", 2, on="b", duration="10m")
    harness.wait("a-big", 4, where="pool=a")
    harness.wait("b-big", 4, where="pool=b", duration="1h")
    harness.wait("b-late", 2, where="pool=b", duration="5h")
    assert harness.settle() == []


def test_each_set_of_hosts_keeps_room_for_its_own_first_waiter(harness):
    two_pools(harness)
    harness.release("b-1")
    harness.wait("b-short", 2, where="pool=b", duration="1m")
    assert harness.settle() == ["b-short"]
    assert set(Rules(reservation=harness.reservation).binding(spec_of("new"), harness.now).hosts) == {"a", "b"}
    harness.release("b-2", "b-short")
    assert harness.settle() == ["b-big"]


def test_the_depth_bounds_the_reservations():
    two_pools(harness := QueueHarness(ReservationPolicy(depth=1)))
    harness.release("b-1")
    assert harness.settle() == ["b-late"]


def test_a_waiter_for_a_pool_is_protected_behind_one_for_hosts(harness):
    harness.host("a", 4)
    harness.host("b", 8)
    harness.snapshot.pools["licences"] = Pool(PoolSpec("licences", {"seat": 2000}))
    harness.run("busy", 8, on="b", duration="10h")
    harness.wait("wide", 8)
    harness.run("seated", 1, on="a", shared={"seat": 1}, duration="10m")
    harness.snapshot.pools["licences"] = Pool(PoolSpec("licences", {"seat": 2000}), {"seat": 1000})
    harness.wait("both-seats", 1, shared={"seat": 2})
    harness.wait("one-seat", 1, shared={"seat": 1}, duration="1h")
    harness.wait("no-seat", 1)
    assert harness.settle() == ["no-seat"]


@pytest.mark.parametrize(("priority", "started"), [(0, []), (9, ["small"])])
def test_the_second_waiter_is_protected_against_lower_priorities_only(harness, priority, started):
    for name in ("h1", "h2"):
        harness.host(name, 4)
    harness.run("on-1", 4, on="h1", duration="5m")
    harness.run("on-2a", 2, on="h2", duration="5m")
    harness.run("on-2b", 2, on="h2", duration="10m")
    for id in ("urgent-1", "urgent-2"):
        harness.wait(id, 4, priority=9, duration="5h")
    harness.wait("small", 2, priority=priority, duration="24h")
    harness.settle()
    harness.release("on-2a")
    assert harness.settle() == started
    bound = Rules(reservation=harness.reservation).binding(spec_of("new", priority=priority), harness.now)
    assert ("h2" in bound.hosts) == (not started)


def test_a_reservation_that_is_late_does_not_make_each_pass_call_for_another(harness):
    for name in ("h1", "h2", "h3"):
        harness.host(name, 4)
    harness.tenants(lab={"quota": {"cpu": 4_000}})
    harness.run("overruns", 1, on="h3", tenant="lab", max_runtime="5m")
    harness.run("rest", 3, on="h3")
    harness.run("on-1", 2, on="h1")
    harness.run("on-2", 2, on="h2")
    harness.wait("over-quota", 4, tenant="lab", priority=9, where={"host": "h3"})
    harness.wait("first", 4, priority=9)
    harness.wait("second", 4, priority=9)
    harness.wait("small", 2, duration="24h")
    assert harness.settle() == []
    harness.now += 301
    for _ in range(2):
        assert not harness.planner.plan(harness.snapshot, harness.requests.used, harness.config, harness.now).starts
    assert harness.planner.reservations.is_past_a_start(harness.now)
    assert not harness.planner.stirred


@pytest.mark.parametrize("times", [{"duration": "10m"}, {}])
def test_small_work_does_not_starve_a_large_waiter_within_a_quota(harness, times):
    harness.host("h", 64)
    harness.tenants(lab={"quota": {"cpu": 10_000}})
    for number in range(10):
        harness.run(f"s{number}", tenant="lab", **times)
    harness.wait("large", 8, tenant="lab")
    started = []
    for number in range(10):
        harness.wait(f"later{number}", tenant="lab", duration="30m")
        harness.release(f"s{number}")
        started += harness.settle()
    assert started == ["later0", "later1", "large"]
    harness.wait("other", 8, tenant="other")
    assert harness.settle() == ["other"]


def test_reserved_quota_is_given_as_the_reason_and_ends_with_its_waiter(harness):
    harness.host("h", 64)
    harness.tenants(lab={"quota": {"cpu": 10_000}})
    harness.run("busy", 5, tenant="lab", duration="10m")
    harness.wait("large", 10, tenant="lab")
    harness.wait("long", 1, tenant="lab", duration="1h")
    harness.wait("short", 1, tenant="lab", duration="1m")
    assert harness.settle() == ["short"]
    assert harness.why("long").detail == "the cpu quota of tenant lab is reserved for its request large"
    harness.release("large")
    assert harness.settle() == ["long"]


def test_preemptible_work_uses_reserved_room_and_delays_nothing(harness):
    for number in range(4):
        harness.host(f"h{number}", 8)
    harness.run("straggler", 8, duration="1h")
    harness.wait("gang", 8, count=4, priority=5)
    harness.settle()
    promised = harness.reservation.starts_at
    harness.wait("firm", 8)
    harness.wait("peer", 8, priority=5, preemptible=True)
    harness.wait("scavenger", 8, preemptible=True)
    assert harness.settle() == ["scavenger"] and harness.reservation.starts_at == promised
    harness.release("straggler")
    assert harness.settle() == ["gang"] and harness.evicted == ["scavenger"]


@pytest.mark.parametrize(("ran", "believed"), [(100, True), (200, False)])
def test_a_tenant_whose_backfill_overran_loses_its_credit_for_an_hour(harness, ran, believed):
    harness.host("h", 4)
    harness.run("busy", 2, duration="10h")
    harness.wait("wide", 4, priority=1)
    harness.wait("first", tenant="ci", duration=100)
    assert harness.settle() == ["first"]
    harness.now += ran
    harness.release("first")
    harness.wait("second", tenant="ci", duration=100)
    assert harness.settle() == ["second"] * believed
    assert bool(harness.reservation.binds(spec_of("new", tenant="ci", duration=100), harness.now)) != believed
    if not believed:
        harness.wait("bounded", tenant="ci", max_runtime=100)
        assert harness.settle() == ["bounded"]
        harness.release("bounded")
        harness.now += 3_601
        assert harness.settle() == ["second"]


def test_every_waiter_has_an_expected_start_where_those_ahead_gave_run_times(harness):
    two_pools(harness)
    harness.wait("a-next", 4, where="pool=a")
    harness.wait("never", 5)
    harness.settle()
    assert starts_in(harness) == {"a-big": 36_000, "b-big": 600, "b-late": 4_200}


def test_expected_starts_wait_for_the_quota(harness):
    harness.host("h", 64)
    harness.tenants(lab={"quota": {"cpu": 1_000}})
    for id in "abc":
        harness.wait(id, tenant="lab", duration=100)
    assert harness.settle() == ["a"] and starts_in(harness) == {"b": 100, "c": 200}


@pytest.mark.parametrize("seed", range(15))
def test_lower_priorities_never_put_off_a_waiter_within_the_depth(seed):
    def start_times(with_lower):
        chance, harness, ends, started = random.Random(seed), QueueHarness(), {}, {}
        for number in range(3):
            harness.host(f"h{number}", 4)
            for half in "ab":
                harness.run(id := f"r{number}{half}", 2, on=f"h{number}", duration=(seconds := chance.randint(1, 900)))
                ends[id] = harness.now + seconds
        for number in range(5):
            harness.wait(f"urgent{number}", 4, priority=5, duration=chance.randint(100, 900))
        for number in range(20 * with_lower):
            harness.wait(f"low{number}", chance.randint(1, 2), duration=chance.randint(1, 900))
        while ends:
            harness.now = ends.pop(id := min(ends, key=ends.get))
            harness.release(id)
            for id in harness.settle():
                started[id], ends[id] = harness.now, harness.now + harness.record(id).spec.duration
        return started

    alone, crowded = start_times(False), start_times(True)
    assert len(crowded) == 25 and all(math.isclose(crowded[id], at, abs_tol=0.1) for id, at in alone.items())
