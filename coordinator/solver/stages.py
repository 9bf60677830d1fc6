"""The stages in order: cheap proofs, greedy, move-and-swap search, CP-SAT."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from coordinator.solver import greedy
from coordinator.solver.bounds import least_cost
from coordinator.solver.effort import Clock, Effort, Exhausted
from coordinator.solver.problem import Impossible, OutOfTime, Problem, Solved, Verdict
from coordinator.solver.proofs import narrow
from coordinator.solver.shrink import pruned
from coordinator.solver.single import place_one
from coordinator.solver.solution import Solution, better

_QUICK_WORK = 300_000
_QUICK_TRIES = 4
_TRIES = 8


def quick(problem: Problem) -> Solved | Impossible | None:
    """A proof, or a solution known to be the best, within a few milliseconds. None leaves it to `solve`."""
    found = _quick(problem)
    return None if isinstance(found, Solution) else found


def make_do(problem: Problem) -> Solved | None:
    """Any solution that takes a few milliseconds, for when a search has brought none: wishes must not refuse."""
    hard = tuple(rule for rule in problem.rules if not rule.soft)
    found = _quick(problem) or _quick(replace(problem, rules=hard, wishes=()))
    if isinstance(found, Solution):
        return found.verdict()
    return found if isinstance(found, Solved) else None


def solve(problem: Problem, seconds: float, clock: Clock = time.monotonic) -> Verdict:
    """The same problem gives the same verdict, unless time runs out."""
    effort = Effort(seconds=seconds, clock=clock)
    best = _quick(problem)
    if isinstance(best, Solved | Impossible):
        return best
    with suppress(Exhausted):
        for found in _findings(problem, effort):
            if isinstance(found, Impossible):
                return found
            best = better(best, found)
    return best.verdict() if best else OutOfTime()


def _quick(problem: Problem) -> Solved | Impossible | Solution | None:
    """A verdict, or else the best solution so far."""
    if problem.counts.sum() == 1:
        return place_one(problem)
    alone, best = _alone(problem), None
    effort = Effort() if alone else Effort(_QUICK_WORK)
    with suppress(Exhausted):
        effort.spend(len(problem.free), len(problem.counts))
        slots = narrow(problem, effort)
        if isinstance(slots, Impossible):
            return slots
        least = least_cost(problem, slots, effort)
        for solution in greedy.attempts(problem, slots, effort, _QUICK_TRIES):
            best = better(best, solution)
            if solution.cost <= least or (alone and solution.cost[0] == least[0]):
                return solution.verdict()
    return best


def _findings(problem: Problem, effort: Effort) -> Iterator[Solution | Impossible]:
    """A proof, or solutions until no better one is worth looking for."""
    slots = narrow(problem, effort)
    if isinstance(slots, Impossible):
        yield slots
        return
    least, best = least_cost(problem, slots, effort), None
    for solution in greedy.attempts(problem, slots, effort, _TRIES):
        yield solution
        best = better(best, solution)
        if solution.cost <= least:
            return
    from coordinator.solver import exact, turns  # Only now, as OR-Tools takes half a second and 60 MB to import.

    slots = pruned(problem, slots, effort)
    if best is None:
        found = turns.first_found(problem, slots, effort)
        yield found
        if isinstance(found, Impossible) or found.cost <= least:
            return
        best = found
    yield from exact.improvements(problem, slots, best, least, effort.part(seconds=effort.seconds_left / 2))


def _alone(problem: Problem) -> bool:
    """For one member that nothing else binds, greedy is exact."""
    return len(problem.counts) == 1 and not problem.rules and not (problem.pools and problem.pools.demand.any())
