"""Preemption evicts the fewest, and none if that would not help."""

import random
from itertools import combinations

import pytest

from scheduler.placement.place import place
from tests.coordinator.queue.desk import Desk, spec_of


def test_one_large_victim_goes_before_two_small_ones():
    desk = Desk()
    desk.host("a", 4)
    desk.host("b", 4)
    for number in range(2):
        desk.run(f"small{number}", 2, on="a", preemptible=True, priority=-5)
    desk.run("large", 4, on="b", preemptible=True)
    desk.wait("urgent", 4, priority=1)
    assert (desk.settle(), desk.evicted) == (["urgent"], ["large"])
    assert (desk.record("large").state, desk.record("large").grants) == ("preempted", ())


def test_of_equal_victims_the_lowest_and_then_the_youngest_goes():
    desk = Desk()
    desk.host("h", 3)
    for id, priority in [("old", 0), ("young", 0), ("higher", 1)]:
        desk.now += 1
        desk.run(id, preemptible=True, priority=priority)
    desk.wait("urgent", priority=2)
    assert (desk.settle(), desk.evicted) == (["urgent"], ["young"])


def test_a_victim_with_wait_left_is_pending_again_and_comes_back():
    desk = Desk()
    desk.host("h")
    desk.run("victim", preemptible=True, wait="1h")
    desk.wait("equal")
    assert desk.settle() == []
    desk.wait("urgent", priority=1)
    assert desk.settle() == ["urgent"] and desk.record("victim").state == "pending"
    desk.release("urgent")
    assert desk.settle() == ["victim"]


def test_the_one_host_of_thousands_that_takes_a_single_victim_is_found():
    desk = Desk()
    for number in range(600):
        desk.host(f"h{number}", 4)
        for part, cpu in enumerate([3, 1] if number == 444 else [2, 1, 1]):
            desk.run(f"v{number}-{part}", cpu, on=f"h{number}", preemptible=True)
    desk.wait("urgent", 3, priority=1)
    assert (desk.settle(), desk.evicted) == (["urgent"], ["v444-0"])


@pytest.mark.parametrize("seed", range(60))
def test_no_smaller_set_of_victims_would_do(seed):
    chance, desk, running = random.Random(seed), Desk(), []
    for number in range(3):
        desk.host(f"h{number}", 6, {"rack": f"r{number % 2}"}, memory="6Gi")

    def shape(most):
        resources = {"cpu": chance.randint(1, most), "memory": f"{chance.randint(1, most)}Gi"}
        return {"count": chance.randint(1, 2), "resources": resources}

    for number in range(30):
        fields = shape(3) | {"preemptible": chance.random() < 0.85, "strategy": "spread"}
        if place(desk.snapshot, spec_of("x", **fields)).grants:
            desk.run(f"v{number}", **fields)
            running += [desk.record(f"v{number}")] * fields["preemptible"]
    members = [{"name": f"m{number}", **shape(5)} for number in range(chance.randint(1, 2))]
    fields = {"members": members, "constraints": [{"type": "together", "by": "rack"}] * (seed % 3 == 0)}

    def helps(victims):
        with desk.snapshot.trial():
            for victim in victims:
                desk.snapshot.credit(victim)
            return place(desk.snapshot, spec_of("urgent", **fields)).grants

    sizes = (size for size in range(len(running) + 1) if any(map(helps, combinations(running, size))))
    least = next(sizes) if helps(running) else None
    desk.wait("urgent", priority=1, **fields)
    assert (desk.settle(), len(desk.evicted)) == ([] if least is None else ["urgent"], least or 0)
