"""Which waiters are protected, from whom, and when each is expected to start."""

import math
import random

import pytest

from coordinator.queue.expected_starts import expected_starts
from coordinator.queue.reservations import ReservationPolicy
from scheduler.model.pools import Pool, PoolSpec
from scheduler.model.records import Rules
from tests.coordinator.queue.desk import Desk, spec_of


@pytest.fixture
def desk():
    return Desk()


def starts_in(desk):
    """In whole seconds from now, by id."""
    planner, known = desk.planner, (desk.requests.used, desk.config, desk.now)
    starts = expected_starts(planner, desk.snapshot, list(planner.in_order(desk.snapshot, *known)), *known)
    return {key.partition("+")[2]: round(at - desk.now) for key, at in starts.items()}


def two_pools(desk):
    for name in "ab":
        desk.host(name, 4, {"pool": name})
    desk.run("a-busy", 4, on="a", duration="10h")
    desk.run("b-1", 2, on="b", duration="5m")
    desk.run("b-2", 2, on="b", duration="10m")
    desk.wait("a-big", 4, where="pool=a")
    desk.wait("b-big", 4, where="pool=b", duration="1h")
    desk.wait("b-late", 2, where="pool=b", duration="5h")
    assert desk.settle() == []


def test_each_set_of_hosts_keeps_room_for_its_own_first_waiter(desk):
    two_pools(desk)
    desk.release("b-1")
    desk.wait("b-short", 2, where="pool=b", duration="1m")
    assert desk.settle() == ["b-short"]
    assert set(Rules(reservation=desk.reservation).binding(spec_of("new"), desk.now).hosts) == {"a", "b"}
    desk.release("b-2", "b-short")
    assert desk.settle() == ["b-big"]


def test_the_depth_bounds_the_reservations():
    two_pools(desk := Desk(ReservationPolicy(depth=1)))
    desk.release("b-1")
    assert desk.settle() == ["b-late"]


def test_a_waiter_for_a_pool_is_protected_behind_one_for_hosts(desk):
    desk.host("a", 4)
    desk.host("b", 8)
    desk.snapshot.pools["licences"] = Pool(PoolSpec("licences", {"seat": 2000}))
    desk.run("busy", 8, on="b", duration="10h")
    desk.wait("wide", 8)
    desk.run("seated", 1, on="a", shared={"seat": 1}, duration="10m")
    desk.snapshot.pools["licences"] = Pool(PoolSpec("licences", {"seat": 2000}), {"seat": 1000})
    desk.wait("both-seats", 1, shared={"seat": 2})
    desk.wait("one-seat", 1, shared={"seat": 1}, duration="1h")
    desk.wait("no-seat", 1)
    assert desk.settle() == ["no-seat"]


@pytest.mark.parametrize(("priority", "started"), [(0, []), (9, ["small"])])
def test_the_second_waiter_is_protected_against_lower_priorities_only(desk, priority, started):
    for name in ("h1", "h2"):
        desk.host(name, 4)
    desk.run("on-1", 4, on="h1", duration="5m")
    desk.run("on-2a", 2, on="h2", duration="5m")
    desk.run("on-2b", 2, on="h2", duration="10m")
    for id in ("urgent-1", "urgent-2"):
        desk.wait(id, 4, priority=9, duration="5h")
    desk.wait("small", 2, priority=priority, duration="24h")
    desk.settle()
    desk.release("on-2a")
    assert desk.settle() == started
    bound = Rules(reservation=desk.reservation).binding(spec_of("new", priority=priority), desk.now)
    assert ("h2" in bound.hosts) == (not started)


@pytest.mark.parametrize("times", [{"duration": "10m"}, {}])
def test_small_work_does_not_starve_a_large_waiter_within_a_quota(desk, times):
    desk.host("h", 64)
    desk.tenants(lab={"quota": {"cpu": 10_000}})
    for number in range(10):
        desk.run(f"s{number}", tenant="lab", **times)
    desk.wait("large", 8, tenant="lab")
    started = []
    for number in range(10):
        desk.wait(f"later{number}", tenant="lab", duration="30m")
        desk.release(f"s{number}")
        started += desk.settle()
    assert started == ["later0", "later1", "large"]
    desk.wait("other", 8, tenant="other")
    assert desk.settle() == ["other"]


def test_reserved_quota_is_given_as_the_reason_and_ends_with_its_waiter(desk):
    desk.host("h", 64)
    desk.tenants(lab={"quota": {"cpu": 10_000}})
    desk.run("busy", 5, tenant="lab", duration="10m")
    desk.wait("large", 10, tenant="lab")
    desk.wait("long", 1, tenant="lab", duration="1h")
    desk.wait("short", 1, tenant="lab", duration="1m")
    assert desk.settle() == ["short"]
    assert desk.why("long").detail == "the cpu quota of tenant lab is reserved for its request large"
    desk.release("large")
    assert desk.settle() == ["long"]


def test_preemptible_work_uses_reserved_room_and_delays_nothing(desk):
    for number in range(4):
        desk.host(f"h{number}", 8)
    desk.run("straggler", 8, duration="1h")
    desk.wait("gang", 8, count=4, priority=5)
    desk.settle()
    promised = desk.reservation.starts_at
    desk.wait("firm", 8)
    desk.wait("peer", 8, priority=5, preemptible=True)
    desk.wait("scavenger", 8, preemptible=True)
    assert desk.settle() == ["scavenger"] and desk.reservation.starts_at == promised
    desk.release("straggler")
    assert desk.settle() == ["gang"] and desk.evicted == ["scavenger"]


@pytest.mark.parametrize(("ran", "believed"), [(100, True), (200, False)])
def test_a_tenant_whose_backfill_overran_loses_its_credit_for_an_hour(desk, ran, believed):
    desk.host("h", 4)
    desk.run("busy", 2, duration="10h")
    desk.wait("wide", 4, priority=1)
    desk.wait("first", tenant="ci", duration=100)
    assert desk.settle() == ["first"]
    desk.now += ran
    desk.release("first")
    desk.wait("second", tenant="ci", duration=100)
    assert desk.settle() == ["second"] * believed
    assert bool(desk.reservation.binds(spec_of("new", tenant="ci", duration=100), desk.now)) != believed
    if not believed:
        desk.wait("bounded", tenant="ci", max_runtime=100)
        assert desk.settle() == ["bounded"]
        desk.release("bounded")
        desk.now += 3_601
        assert desk.settle() == ["second"]


def test_every_waiter_has_an_expected_start_where_those_ahead_gave_run_times(desk):
    two_pools(desk)
    desk.wait("a-next", 4, where="pool=a")
    desk.wait("never", 5)
    desk.settle()
    assert starts_in(desk) == {"a-big": 36_000, "b-big": 600, "b-late": 4_200}


def test_expected_starts_wait_for_the_quota(desk):
    desk.host("h", 64)
    desk.tenants(lab={"quota": {"cpu": 1_000}})
    for id in "abc":
        desk.wait(id, tenant="lab", duration=100)
    assert desk.settle() == ["a"] and starts_in(desk) == {"b": 100, "c": 200}


@pytest.mark.parametrize("seed", range(15))
def test_lower_priorities_never_put_off_a_waiter_within_the_depth(seed):
    def start_times(with_lower):
        chance, desk, ends, started = random.Random(seed), Desk(), {}, {}
        for number in range(3):
            desk.host(f"h{number}", 4)
            for half in "ab":
                desk.run(id := f"r{number}{half}", 2, on=f"h{number}", duration=(seconds := chance.randint(1, 900)))
                ends[id] = desk.now + seconds
        for number in range(5):
            desk.wait(f"urgent{number}", 4, priority=5, duration=chance.randint(100, 900))
        for number in range(20 * with_lower):
            desk.wait(f"low{number}", chance.randint(1, 2), duration=chance.randint(1, 900))
        while ends:
            desk.now = ends.pop(id := min(ends, key=ends.get))
            desk.release(id)
            for id in desk.settle():
                started[id], ends[id] = desk.now, desk.now + desk.record(id).spec.duration
        return started

    alone, crowded = start_times(False), start_times(True)
    assert len(crowded) == 25 and all(math.isclose(crowded[id], at, abs_tol=0.1) for id, at in alone.items())
