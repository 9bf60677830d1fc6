import itertools
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from scheduler.model.requests import DeviceNeed
from scheduler.solver.problem import NO_VALUE, Cells, Devices, Impossible, OutOfTime, Pools, Solved
from scheduler.solver.stages import quick, solve
from tests.scheduler.solver.oracle import checked_cost
from tests.scheduler.solver.problems import ints, packing, problem_of, rule

AMPLE = 120


def hosts_by_member(problem, verdict=None):
    verdict = verdict or solve(problem, AMPLE)
    assert isinstance(verdict, Solved), verdict
    checked_cost(problem, verdict)
    return [
        sorted(each.host for each in verdict.placements if each.member == member for _ in range(each.count))
        for member in range(len(problem.counts))
    ]


def with_gpus(problem, feasibility, devices):
    hosts = len(problem.free)
    return replace(
        problem, devices=Devices(tuple(feasibility), np.full((hosts, devices), 1000), np.full((hosts, devices), 0))
    )


def test_anti_affinity_that_defeats_best_fit():
    problem = problem_of([4, 2], [1, 2], [2, 2], rules=(rule("apart", [1], [0, 1]),))
    assert hosts_by_member(problem) == [[0, 0], [0, 1]]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_scarce_labels_in_every_order(order):
    allowed = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0]])[:, order]
    assert hosts_by_member(problem_of([1, 1, 1], [1, 1, 1], allowed=allowed)) == [[(2, 0, 1)[need]] for need in order]


def test_a_packing_that_no_greedy_order_finds():
    assert hosts_by_member(problem_of([9, 6], [5, 3, 2], [1, 2, 2])) == [[0], [1, 1], [0, 0]]


def test_a_set_stays_in_the_one_lab_that_holds_it():
    free, together = [1] * 15 + [50], (rule("together", [0], [0] * 5 + [1] * 6 + [2] * 4 + [NO_VALUE]),)
    assert quick(problem_of(free, [1], [7], rules=together)) == Impossible("proof", rule=0)
    assert hosts_by_member(problem_of(free, [1], [6], rules=together)) == [list(range(5, 11))]


def test_spread_counts_a_full_zone_but_not_a_closed_one():
    def spread(**fields):
        return problem_of([8, 8, 0], [1], [4], rules=(rule("spread", [0], [0, 1, 2], **fields),))

    assert quick(spread()) == Impossible("proof", rule=0)
    assert hosts_by_member(spread(soft=True)) == [[0, 0, 1, 1]]
    assert hosts_by_member(spread(counted=np.array([True, True, False]))) == [[0, 0, 1, 1]]


def test_a_group_leaves_only_the_empty_rack():
    def joining(standing):
        return quick(problem_of([8] * 8, [1], rules=(rule("apart", [0], [0, 1, 2, 3] * 2, standing),)))

    assert joining([1, 1, 0, 1]).placements[0].host == 2
    assert joining([1, 1, 1, 1]) == Impossible("proof", rule=0)


def test_addresses_and_volumes_come_from_pools_that_the_host_reaches():
    pools = Pools(ints([[1, 100]]), ints([[9, 0], [5, 0], [0, 10_000]]), np.array([[1, 0, 0], [0, 1, 1]], np.bool_))
    (placement,) = quick(problem_of([8, 8], [1], [5], pools=pools)).placements
    assert (placement.host, placement.pools) == (1, ((1, 2),) * 5)
    assert isinstance(quick(problem_of([8, 8], [1], [6], pools=pools)), Impossible)


def test_a_wish_outranks_the_strategy_and_never_refuses():
    problem = problem_of([4, 6, 8], [1], [7], wishes=(ints([[1], [0], [1]]),))
    assert hosts_by_member(problem, quick(problem)) == [[0] + [1] * 6]


@pytest.mark.parametrize(("strategy", "hosts"), [("pack", [0, 0, 2, 2]), ("spread", [0, 1, 1, 2])])
def test_the_strategy_decides_what_rules_leave(strategy, hosts):
    apart = (rule("apart", [0], [0, 1, 2], limit=2),)
    problem = problem_of([7, 8, 7], [2], [4], capacity=ints([[8]] * 3), rules=apart, strategy=strategy)
    assert hosts_by_member(problem) == [hosts]


@pytest.mark.parametrize(("share", "most"), [(1000, 8), (600, 8), (400, 16)])
def test_identical_devices_do_not_explode_the_search(share, most):
    def members(count):
        together = (rule("together", range(count), [0, 1, 2]),)
        problem = problem_of([640] * 3, list(range(1, count + 1)), rules=together)
        return with_gpus(problem, [DeviceNeed(1, share, 0)] * count, 8)

    assert isinstance(solve(members(most + 1), AMPLE), Impossible)
    assert len({host for (host,) in hosts_by_member(members(most))}) == 1


def test_identical_hosts_do_not_explode_the_search():
    assert isinstance(solve(problem_of([100] * 30, list(range(51, 82))), AMPLE), Impossible)
    assert isinstance(solve(problem_of([10] * 1000, [6, 7, 8], [400, 400, 201]), AMPLE), Impossible)


def test_a_small_impossible_part_of_a_huge_set_is_proven():
    rng = np.random.default_rng(0)
    allowed = np.ones((3000, 63), np.bool_)
    allowed[2:, :3] = False
    free, demand = [9, 9, *rng.integers(20, 2000, 2998)], [5, 6, 7, *rng.integers(1, 20, 60)]
    assert isinstance(solve(problem_of(free, demand, [1] * 3 + [9] * 60, allowed), AMPLE), Impossible)


@pytest.mark.parametrize(("hosts", "each"), [(20, 3), (4, 8)])
def test_exact_packings_are_found_the_same_way_every_time(hosts, each):
    problem = packing(1, hosts, each, resources=3 if each == 3 else 1)
    verdict = solve(problem, AMPLE)
    hosts_by_member(problem, verdict)
    assert verdict.stage != "greedy" and solve(problem, AMPLE) == verdict


def test_amounts_near_the_limit_of_int64_are_exact():
    half = 2**62 - 1
    assert hosts_by_member(problem_of([2 * half, half + 1], [half, half + 1], [2, 1])) == [[0, 0], [1]]
    assert isinstance(solve(problem_of([2 * half] * 2, [half, half + 1], [2, 2]), AMPLE), Impossible)


def test_a_search_that_runs_out_of_time_proves_nothing():
    ticks = itertools.count()
    assert solve(packing(1, 30, 8, 5), 1000, lambda: next(ticks)) == OutOfTime()


def test_wishes_do_not_lose_a_solution_when_time_runs_out():
    wishes = (ints([[0, 0], [1, 1]]),)
    problem = problem_of([2, 2], [2, 2], wishes=wishes)
    assert quick(problem) is None
    assert checked_cost(problem, solve(problem, 0)) == (False, 0, 1)


def test_members_that_ask_for_no_resource_are_placed():
    problem = problem_of([1] * 3, [0, 0], [2, 2], rules=(rule("apart", [0, 1], [0, 1, 2], soft=True),))
    bare = replace(problem, **{name: getattr(problem, name)[:, :0] for name in ("demand", "free", "capacity")})
    for each in (problem, bare, replace(bare, strategy="spread")):
        assert checked_cost(each, solve(each, AMPLE)) == (False, 1)


@pytest.mark.parametrize("strategy", ["pack", "spread"])
def test_one_huge_member_is_placed_at_once_on_few_enough_hosts(strategy):
    hosts = 10_000
    problem = problem_of([1, 1, 1, 4] * (hosts // 4), [1], [10_000], strategy=strategy, most_hosts=2500)
    room = np.full((hosts, 2, 2), 4)
    cells = Cells(ints([2]), ints([[1, 1]]), room, room, np.tile(np.arange(8) // 4, (hosts, 1)))
    verdict = quick(replace(with_gpus(problem, [DeviceNeed(2, 1000, 0)], 8), cells=cells))
    assert sorted(each.host for each in verdict.placements) == list(range(3, hosts, 4))
    whole_host = ((0, 4), (1, 5), (2, 6), (3, 7)), ((0, 1),) * 4
    assert {(each.devices, each.cells) for each in verdict.placements} == {whole_host}


def test_a_large_set_with_rules_needs_no_search():
    hosts = np.arange(7000)
    rules = (rule("apart", [0], hosts // 20), rule("apart", [1], hosts), rule("together", range(3), hosts // 20 % 3))
    problem = problem_of(8 + hosts % 57, [8, 4, 2], [100, 150, 250], rules=rules)
    first, second, third = hosts_by_member(problem, quick(problem) or OutOfTime())
    assert len({host // 20 for host in first}) == 100 and len(set(second)) == 150
    assert len(Counter(host // 20 % 3 for host in first + second + third)) == 1


def test_quick_leaves_a_big_problem_alone():
    problem = problem_of([64] * 2000, list(range(1, 31)) * 10)
    assert quick(problem) is None
    hosts_by_member(problem)


def test_the_replica_does_not_import_or_tools():
    code = "import sys, scheduler.solver.worker; sys.exit('ortools' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
