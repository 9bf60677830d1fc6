"""Small random problems with every feature mixed, each stage against exhaustive search."""

from collections import Counter
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

from scheduler.solver import exact, greedy, shrink
from scheduler.solver.bounds import least_cost, narrow
from scheduler.solver.fillings import Fillings
from scheduler.solver.local_search import Search
from scheduler.solver.problem import Effort, Exhausted, Impossible, Solved
from scheduler.solver.shrink import pruned
from scheduler.solver.solution import Solution
from scheduler.solver.stages import quick, solve
from tests.scheduler.solver import oracle
from tests.scheduler.solver.problems import random_problem

SEEDS = range(500)


@cache
def case(seed):
    problem = random_problem(seed)
    return problem, oracle.least_cost(problem)


def unrefuted():
    """The cases that get past the cheap proofs, with their slots. Greedy would settle most, so stages are called."""
    for seed in SEEDS:
        problem, best = case(seed)
        if not isinstance(slots := narrow(problem, Effort()), Impossible):
            yield seed, problem, best, slots


def valid_cost(problem, solution):
    assert oracle.checked_cost(problem, solution.verdict()) == solution.cost
    return solution.cost


@pytest.mark.parametrize("stage", [quick, lambda problem: solve(problem, 60)], ids=["quick", "solve"])
def test_a_verdict_is_the_best_solution_or_a_true_no(stage):
    seen = Counter()
    for seed in SEEDS:
        problem, best = case(seed)
        verdict = stage(problem)
        seen[type(verdict)] += 1
        if isinstance(verdict, Solved):
            assert oracle.checked_cost(problem, verdict) == best, seed
        elif verdict is not None or stage is not quick:
            assert isinstance(verdict, Impossible) and best is None, seed
    assert min(seen[Solved], seen[Impossible]) > len(SEEDS) // 4


def test_greedy_is_valid_and_never_beats_the_lower_bound():
    for seed, problem, best, slots in unrefuted():
        assert best is None or least_cost(problem, slots, Effort()) <= best, seed
        for solution in greedy.attempts(problem, slots, Effort(), 4):
            assert valid_cost(problem, solution) >= best, seed


def test_cp_sat_alone_is_exact_after_pruning():
    for seed, problem, best, slots in unrefuted():
        slots = pruned(problem, slots, Effort())
        found = exact.decide(problem, slots, 1000, 10, Effort(), 0)
        assert isinstance(found, Impossible if best is None else Solution), seed
        if best is not None:
            no_bound = (-1,) * len(best)
            solutions = [found, *exact.improvements(problem, slots, found, no_bound, Effort())]
            assert min(valid_cost(problem, solution) for solution in solutions) == best, seed


def test_fillings_and_the_search_are_valid_and_find_most_solutions():
    seen = Counter()
    for seed, problem, best, slots in unrefuted():
        seen["possible"] += best is not None
        fillings = Fillings(problem, slots, Effort())
        found = {"fillings": fillings.run(10, Effort(), 0)}
        assert found["fillings"] or not fillings.is_whole_problem, seed
        with suppress(Exhausted):
            found["search"] = Search(problem, slots, Effort(), 0).run(Effort(200_000))
        for stage, verdict in found.items():
            if isinstance(verdict, Solution):
                assert valid_cost(problem, verdict) >= best, seed
                seen[stage] += 1
            assert not (isinstance(verdict, Impossible) and best), seed
    assert seen["search"] > 0.9 * seen["possible"] and seen["fillings"] > 0.6 * seen["possible"]


def test_a_part_of_a_possible_set_is_possible_and_order_changes_nothing():
    for seed, problem, best, _ in unrefuted():
        members = np.random.default_rng(seed).permutation(len(problem.counts)).tolist()
        assert isinstance(solve(shrink.part_of(problem, members), 60), Solved if best else Impossible), seed
        if best and len(members) > 1:
            assert oracle.least_cost(shrink.part_of(problem, members[1:])), seed
