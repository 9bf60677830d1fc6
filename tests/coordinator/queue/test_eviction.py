"""Preemption evicts the lowest, the fewest and those who lose least, and none if that would not help."""

import random
from itertools import combinations

import pytest

from scheduler.placement.place import place
from tests.coordinator.queue.harness import QueueHarness, spec_of


def test_one_large_victim_goes_before_two_small_ones():
    harness = QueueHarness()
    harness.host("a", 4)
    harness.host("b", 4)
    for number in range(2):
        harness.run(f"small{number}", 2, on="a", preemptible=True)
    harness.run("large", 4, on="b", preemptible=True)
    harness.wait("urgent", 4, priority=1)
    assert (harness.settle(), harness.evicted) == (["urgent"], ["large"])
    assert (harness.record("large").state, harness.record("large").grants) == ("preempted", ())


@pytest.mark.parametrize("count", [1, 2])
def test_two_low_victims_go_before_one_that_is_higher(count):
    harness = QueueHarness()
    harness.host("a", 4)
    harness.host("b", 4)
    harness.run("middle", 4, on="a", preemptible=True, priority=5)
    for number in range(2):
        harness.run(f"low{number}", 2, on="b", preemptible=True, priority=1)
    harness.wait("urgent", 4 // count, count=count, priority=9)
    assert (harness.settle(), sorted(harness.evicted)) == (["urgent"], ["low0", "low1"])


@pytest.mark.parametrize("count", [1, 2])
def test_the_victim_that_can_start_elsewhere_goes_first_and_then_one_that_waits(count):
    harness = QueueHarness()
    harness.host("a", 6)
    for id, fields in [("movable", {"wait": "1h"}), ("pinned", {"wait": "1h", "on": "a"}), ("final", {})]:
        harness.now += 1
        harness.run(id, 2, preemptible=True, **fields)
    harness.host("b", 2)
    for id in "first", "second":
        harness.wait(id, 2 // count, count=count, priority=1, where={"host": "a"})
    assert (harness.settle(), harness.evicted) == (["first", "second", "movable"], ["movable", "pinned"])


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("wished", range(3))
def test_of_equal_victims_the_one_on_the_wished_host_goes(wished, count):
    harness = QueueHarness()
    for number in range(3):
        harness.host(f"h{number}", 2)
        harness.run(f"v{number}", 2, on=f"h{number}", preemptible=True)
    harness.wait("urgent", 2 // count, count=count, priority=1, prefer={"host": f"h{wished}"})
    assert (harness.settle(), harness.evicted) == (["urgent"], [f"v{wished}"])


def full_of_preemptible_work(hosts):
    harness = QueueHarness()
    for number in range(hosts):
        harness.host(f"h{number}", 4)
        for part in range(4):
            harness.run(f"v{number}-{part}", 0.9, on=f"h{number}", preemptible=True)
    return harness


def one_pass(harness, **options):
    return harness.planner.plan(harness.snapshot, harness.requests.used, harness.config, harness.now, **options)


def test_one_pass_makes_many_evictions_and_uses_the_room_that_they_leave():
    harness = full_of_preemptible_work(10)
    for number in range(10):
        harness.wait(f"urgent{number}", 3, priority=2)
    harness.wait("small", 0.1, priority=1)
    starts = one_pass(harness).starts
    assert [len(each.victims) for each in starts] == [3] * 10 + [0]
    assert len({victim.spec.id for each in starts for victim in each.victims}) == 30


def test_a_victim_gets_free_room_before_a_lower_waiter():
    harness = QueueHarness()
    harness.host("h", 4)
    harness.run("victim", preemptible=True, wait="1h", priority=1)
    harness.host("g")
    harness.wait("urgent", 4, priority=2)
    harness.wait("low", 1)
    assert harness.settle() == ["urgent", "victim"]


@pytest.mark.parametrize("rule", ["apart", "together", "spread"])
def test_a_set_with_a_rule_takes_the_fewest_among_many_hosts(rule):
    harness = QueueHarness()
    for number in range(150):
        harness.host(f"h{number}", 2, {"rack": f"r{number // 50}"})
        for part, cpu in enumerate([2] if number % 50 > 46 else [1, 1]):
            harness.run(f"v{number}-{part}", cpu, on=f"h{number}", preemptible=True)
    harness.wait("urgent", 2, count=3, priority=1, constraints=[{"type": rule, "by": "rack"}])
    assert (harness.settle(), len(harness.evicted)) == (["urgent"], 3)


def test_a_late_pass_stops_and_the_next_ones_go_on():
    harness = full_of_preemptible_work(3)
    for number in range(20):
        harness.wait(f"blocked{number}", 2, count=7 + number, priority=1)
    harness.wait("last", 3, priority=1)
    outcomes = [one_pass(harness, is_late=lambda: True) for _ in range(11)]
    assert [len(each.refusals) for each in outcomes] == [2] * 10 + [0]
    assert [each.waiter.spec.id for each in outcomes[-1].starts] == ["last"]


def test_a_late_pass_leaves_a_started_waiters_host_reserved_until_the_next_in_line_is_reached():
    harness = QueueHarness()
    harness.host("a", 4)
    harness.host("b", 2)
    harness.run("on-a", 4, on="a")
    harness.run("on-b", 2, on="b")
    harness.wait("elsewhere", 2, where={"host": "b"}, priority=1)
    harness.wait("first", 2, where={"host": "a"})
    harness.wait("second", 4, where={"host": "a"})
    assert harness.settle() == []
    harness.release("on-a")
    outcome = one_pass(harness, is_late=lambda: True)
    assert [each.waiter.spec.id for each in outcome.starts] == ["first"] and outcome.unfinished

    def binding_equal_priorities(outcome):
        found = (each.reservation for each in outcome.reservations if not each.reservation.follows)
        return {each.key.partition("+")[2]: each.hosts for each in found}

    assert binding_equal_priorities(outcome) == {"elsewhere": ("b",), "first": ("a",)}
    harness.commit(outcome.starts[0])
    assert binding_equal_priorities(one_pass(harness)) == {"elsewhere": ("b",), "second": ("a",)}


def test_steady_releases_do_not_keep_a_waiter_behind_blocked_ones_from_its_turn():
    harness = full_of_preemptible_work(10)
    harness.run("firm", 0.4, count=10)
    for number in range(12):
        harness.wait(f"blocked{number}", 2, count=11 + number, priority=1)
    harness.wait("first", 4, where={"host": "h9"}, priority=2)
    harness.wait("last", 1, where={"host": "h0"}, preemptible=True)
    assert harness.settle() == []
    harness.release("v0-0", "v0-1")
    for number in range(20):
        harness.release(f"v{1 + number // 4}-{number % 4}")
        if starts := one_pass(harness, is_late=lambda: True).starts:
            break
    assert [each.waiter.spec.id for each in starts] == ["last"]


def test_room_that_comes_free_between_late_passes_reaches_those_refused_before():
    harness = QueueHarness()
    for name in "abc":
        harness.host(name, 2)
        harness.run(name, 2, on=name)
    harness.wait("first", 2, where={"host": "a"}, priority=2)
    harness.wait("pair", 1, count=3, priority=1)
    for number in range(6):
        harness.wait(f"blocked{number}", 1, count=5, priority=-number)
    assert harness.settle() == []
    harness.release("b")
    assert one_pass(harness, is_late=lambda: True).exhausted
    harness.release("c")
    assert harness.settle() == ["pair"]


def test_a_release_tries_nobody_whom_no_eviction_there_could_help():
    harness = full_of_preemptible_work(3)
    harness.run("firm", 0.4, count=3)
    for number in range(10):
        harness.wait(f"blocked{number}", f"{3_700 + number}m", priority=1)
    assert harness.settle() == []
    harness.release("v0-0")
    assert not one_pass(harness).refusals
    harness.release("firm")
    assert harness.settle() == ["blocked0", "blocked1", "blocked2"]


def test_a_host_with_too_many_victims_to_try_every_set_loses_none_in_vain():
    harness = QueueHarness()
    harness.host("h", 48)
    for number in range(44):
        harness.run(f"v{number}", 1 if number > 3 else 2, preemptible=True)
    harness.wait("urgent", 14, priority=1)
    assert (harness.settle(), len(harness.evicted)) == (["urgent"], 10)


@pytest.mark.parametrize("seed", range(80))
def test_no_set_of_lower_victims_and_no_smaller_set_would_do(seed):
    chance, harness, running = random.Random(seed), QueueHarness(), []
    for number in range(3):
        harness.host(f"h{number}", 6, memory="6Gi", gpu=2)

    def shape(most):
        sizes = {"cpu": chance.randint(1, most), "memory": f"{chance.randint(1, most)}Gi"}
        return {"resources": sizes | {"gpu": chance.choice([0, 0, 0.4, 0.7, 1])}, "count": chance.choice([1, 1, 1, 2])}

    for number in range(14):
        fields = shape(3) | {"preemptible": chance.random() < 0.9, "priority": chance.randrange(4)}
        if place(harness.snapshot, spec_of("x", **fields)).grants:
            harness.run(f"v{number}", **fields)
            running += [harness.record(f"v{number}")] * (fields["preemptible"] and fields["priority"] < 3)
    fields = shape(6)

    def rank(victims):
        return max((each.spec.priority for each in victims), default=-1), len(victims)

    def helps(victims):
        with harness.snapshot.trial():
            for victim in victims:
                harness.snapshot.credit(victim)
            return place(harness.snapshot, spec_of("urgent", **fields)).grants

    sets = sorted((each for size in range(len(running) + 1) for each in combinations(running, size)), key=rank)
    best = next(filter(helps, sets)) if helps(running) else None
    harness.wait("urgent", priority=3, **fields)
    assert harness.settle() == ([] if best is None else ["urgent"])
    assert rank([each for each in running if each.spec.id in harness.evicted]) == rank(best or ())


def test_of_equal_victims_the_lowest_and_then_the_youngest_goes():
    harness = QueueHarness()
    harness.host("h", 3)
    for id, priority in [("old", 0), ("young", 0), ("higher", 1)]:
        harness.now += 1
        harness.run(id, preemptible=True, priority=priority)
    harness.wait("urgent", priority=2)
    assert (harness.settle(), harness.evicted) == (["urgent"], ["young"])


def test_a_victim_with_wait_left_is_pending_again_and_comes_back():
    harness = QueueHarness()
    harness.host("h")
    harness.run("victim", preemptible=True, wait="1h")
    harness.wait("equal")
    assert harness.settle() == []
    harness.wait("urgent", priority=1)
    assert harness.settle() == ["urgent"] and harness.record("victim").state == "pending"
    harness.release("urgent")
    assert harness.settle() == ["victim"]


def test_the_one_host_of_thousands_that_takes_a_single_victim_is_found():
    harness = QueueHarness()
    for number in range(600):
        harness.host(f"h{number}", 4)
        for part, cpu in enumerate([3, 1] if number == 444 else [2, 1, 1]):
            harness.run(f"v{number}-{part}", cpu, on=f"h{number}", preemptible=True)
    harness.wait("urgent", 3, priority=1)
    assert (harness.settle(), harness.evicted) == (["urgent"], ["v444-0"])


@pytest.mark.parametrize("seed", range(60))
def test_no_smaller_set_of_victims_would_do(seed):
    chance, harness, running = random.Random(seed), QueueHarness(), []
    for number in range(3):
        harness.host(f"h{number}", 6, {"rack": f"r{number % 2}"}, memory="6Gi")

    def shape(most):
        resources = {"cpu": chance.randint(1, most), "memory": f"{chance.randint(1, most)}Gi"}
        return {"count": chance.randint(1, 2), "resources": resources}

    for number in range(30):
        fields = shape(3) | {"preemptible": chance.random() < 0.85, "strategy": "spread"}
        if place(harness.snapshot, spec_of("x", **fields)).grants:
            harness.run(f"v{number}", **fields)
            running += [harness.record(f"v{number}")] * fields["preemptible"]
    members = [{"name": f"m{number}", **shape(5)} for number in range(chance.randint(1, 2))]
    fields = {"members": members, "constraints": [{"type": "together", "by": "rack"}] * (seed % 3 == 0)}

    def helps(victims):
        with harness.snapshot.trial():
            for victim in victims:
                harness.snapshot.credit(victim)
            return place(harness.snapshot, spec_of("urgent", **fields)).grants

    sizes = (size for size in range(len(running) + 1) if any(map(helps, combinations(running, size))))
    least = next(sizes) if helps(running) else None
    harness.wait("urgent", priority=1, **fields)
    assert (harness.settle(), len(harness.evicted)) == ([] if least is None else ["urgent"], least or 0)
