"""The holistic pass on small stories, and against trying every assignment."""

from collections import Counter
from dataclasses import replace
from itertools import combinations_with_replacement, product
from random import Random

import numpy as np
import pytest

from coordinator.queue.matching.problem import CostTerms, Match, MatchingProblem, Waiter, WaiterMember
from coordinator.queue.matching.search import match, place_all

AMPLE = 0.05


def problem(free, *waiters, resources=("cpu",)):
    free = np.array(free, np.int64).reshape(-1, len(resources))
    return MatchingProblem(resources, free, free, waiters)


def member(hosts, *demand, count=1, only=None):
    eligible = np.ones(hosts, bool) if only is None else np.isin(np.arange(hosts), only)
    return WaiterMember(count, np.array(demand, np.int64), eligible)


def hosts_of(assignment):
    return [
        matches and [matched.host for matched in matches for _ in range(matched.instances)] for matches in assignment
    ]


def valid(given, assignment):
    free = given.free.copy()
    for waiter, matches in zip(given.waiters, assignment, strict=True):
        if matches is None:
            continue
        counts, hosts = Counter(), [matched.host for matched in matches for _ in range(matched.instances)]
        for host, index, count in matches:
            wanted = waiter.members[index]
            if count < 1 or not wanted.eligible[host] or (wanted.slots is not None and count > wanted.slots[host]):
                return False
            counts[index] += count
            free[host] -= count * wanted.demand
        if counts != {index: each.count for index, each in enumerate(waiter.members)}:
            return False
        if waiter.apart and len(set(hosts)) < len(hosts):
            return False
        if waiter.labs is not None and not waiter.soft_lab:
            labs = set(waiter.labs[hosts])
            if len(labs) > 1 or min(labs) < 0:
                return False
    return bool((free >= 0).all())


def test_earlier_waiters_are_shifted_so_that_all_start():
    waiters = [Waiter([member(3, 1, only=only)], required=True) for only in ([0, 2], [0, 1], [1])]
    assert hosts_of(match(problem([1, 1, 1], *waiters), AMPLE)) == [[2], [0], [1]]


def test_a_chain_of_shifts_may_be_as_long_as_the_cluster():
    size = 1500
    waiters = [Waiter([member(size, 1, only=[at, at + 1])]) for at in range(size - 1)]
    waiters.append(Waiter([member(size, 1, only=[0])]))
    start = [[Match(at, 0, 1)] for at in range(size - 1)] + [None]
    assert hosts_of(place_all(problem([1] * size, *waiters), 1, start)) == [[at + 1] for at in range(size - 1)] + [[0]]


def test_small_instances_are_gathered_to_free_a_host_for_a_large_one():
    waiters = [Waiter([member(2, size)]) for size in (1, 1, 1)] + [Waiter([member(2, 3, only=[0])])]
    start = [[Match(0, 0, 1)]] * 3 + [None]
    assert hosts_of(place_all(problem([3, 4], *waiters), AMPLE, start)) == [[1], [1], [1], [0]]


@pytest.mark.parametrize(
    ("standing", "started"),
    [({}, [False, True, True]), ({"priority": 1}, [True, False, False]), ({"required": True}, [True, False, False])],
)
def test_two_sets_beat_an_older_one_unless_it_outranks_them(standing, started):
    large, small = Waiter([member(2, 1, count=2)], age_seconds=999, **standing), Waiter([member(2, 1)])
    assert [matches is not None for matches in match(problem([1, 1], large, small, small), AMPLE)] == started


def test_the_older_of_two_starts_and_the_earlier_of_equals():
    young, old = (Waiter([member(1, 1)], age_seconds=age) for age in (5, 50))
    assert hosts_of(match(problem([1], young, old, old), AMPLE)) == [None, [0], None]


def test_a_set_is_split_between_labs_only_if_it_may_be_and_must_be():
    labs = np.array([0, 1, 1, -1])
    pair, triple = (Waiter([member(4, 1, count=count)], labs=labs, soft_lab=True) for count in (2, 3))
    assert hosts_of(match(problem([1] * 4, pair), AMPLE)) == [[1, 2]]
    assert {1, 2} < set(hosts_of(match(problem([1] * 4, triple), AMPLE))[0])
    assert match(problem([1] * 4, replace(triple, soft_lab=False)), AMPLE) == [None]


def test_a_small_job_is_kept_off_large_machines_and_rare_ones():
    free = [[4, 256, 10, 0], [4, 16, 900, 0], [4, 8, 10, 1], [4, 16, 10, 0]]
    given = problem(free, Waiter([member(4, 4, 8, 10, 0)]), resources=("cpu", "memory", "disk", "gpu"))
    assert hosts_of(match(given, AMPLE)) == [[3]]


def test_a_host_is_kept_for_a_set_that_cannot_start_yet_and_has_no_other():
    choosy = Waiter([member(2, 1, count=2, only=[0])])
    assert hosts_of(match(problem([1, 1], choosy, Waiter([member(2, 1)])), AMPLE)) == [None, [1]]


def test_nothing_to_match_and_the_largest_amounts():
    assert match(problem([1]), AMPLE) == []
    assert match(problem([], Waiter([member(0, 1)])), AMPLE) == [None]
    assert hosts_of(match(problem([0], Waiter([member(1, 0, count=2)])), AMPLE)) == [[0, 0]]
    waiters = [Waiter([member(1, amount)]) for amount in (2**62, 2**62 - 1, 2**62)]
    assert hosts_of(match(problem([2**63 - 1], *waiters), AMPLE)) == [[0], [0], None]


def drawn(seed, hosts, waiters):
    chance = Random(seed)
    labs = np.array([chance.choice([0, 0, 1, 1, -1]) for _ in range(hosts)])

    def one_member():
        demand = np.array([chance.randint(1, 3), chance.randint(0, 4)])
        slots = np.array([chance.randint(0, 2) for _ in range(hosts)]) if chance.random() < 0.2 else None
        return WaiterMember(
            chance.choice([1, 1, 2]), demand, np.array([chance.random() < 0.8 for _ in range(hosts)]), slots
        )

    queue = [
        Waiter(
            [one_member() for _ in range(chance.choice([1, 1, 2]))],
            priority=chance.choice([0, 0, 1]),
            age_seconds=chance.randint(0, 100),
            required=at < seed % 3,
            labs=chance.choice([None, labs]),
            soft_lab=chance.random() < 0.5,
            apart=chance.random() < 0.3,
        )
        for at in range(waiters)
    ]
    free = [[chance.randint(1, 6), chance.randint(0, 9)] for _ in range(hosts)]
    return problem(free, *queue, resources=("cpu", "memory"))


def every_assignment(given, done=()):
    if len(done) == len(given.waiters):
        yield done
        return
    yield from every_assignment(given, (*done, None))
    members, hosts = given.waiters[len(done)].members, range(len(given.free))
    so_far = replace(given, waiters=given.waiters[: len(done) + 1])
    for choice in product(*(combinations_with_replacement(hosts, each.count) for each in members)):
        matches = [Match(host, at, count) for at, some in enumerate(choice) for host, count in Counter(some).items()]
        if valid(so_far, (*done, matches)):
            yield from every_assignment(given, (*done, matches))


@pytest.mark.integration
def test_small_queues_nearly_always_get_the_best_assignment_there_is():
    same = Counter()
    for seed in range(100):
        given = drawn(seed, hosts=3, waiters=4)
        tariff, found = CostTerms(given), match(given, AMPLE)
        assert valid(given, found), seed
        best, cost = min(map(tariff.cost, every_assignment(given))), tariff.cost(found)
        same.update(starts=cost.left == best.left, everything=cost == best)
    assert same["starts"] >= 99
    assert same["everything"] >= 95


@pytest.mark.parametrize("seconds", [0, 0.003, 0.02])
def test_any_budget_gives_a_valid_answer_that_repeats_and_is_no_worse_than_its_start(seconds):
    for seed in range(15):
        given = drawn(seed, hosts=25, waiters=30)
        found, tariff = match(given, seconds), CostTerms(given)
        assert valid(given, found) and any(found), seed
        assert found == match(drawn(seed, hosts=25, waiters=30), seconds)
        again = match(given, 0.004, found)
        assert valid(given, again) and tariff.cost(again) <= tariff.cost(found), seed
