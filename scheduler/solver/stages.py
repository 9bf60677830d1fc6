"""The solver's stages in order: cheap proofs, greedy, local search, CP-SAT.

A single instance needs none of them: every host's cost is known at once, so the answer is exact.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from scheduler.placement.table import Counts, Scores
from scheduler.solver import greedy
from scheduler.solver.bounds import STAGE, least_cost, narrow, open_values
from scheduler.solver.devices import DeviceAssigner
from scheduler.solver.problem import Clock, Effort, Exhausted, Impossible, OutOfTime, Problem, Rule, Solved, Verdict
from scheduler.solver.shrink import pruned
from scheduler.solver.solution import (
    UNLIMITED,
    Mask,
    Portion,
    Solution,
    better,
    counted,
    first_by,
    levels,
    look_up,
    pool_order,
    solved,
    standing_others,
    stray_cost,
)


def place_one(problem: Problem) -> Solved | Impossible:
    hosts = np.flatnonzero(problem.slots[:, 0])
    if not len(hosts):
        return Impossible(STAGE)
    rules = [(index, rule) for index, rule in enumerate(problem.rules) if rule.members or rule.others]
    for index, rule in rules:
        if not rule.soft:
            hosts = hosts[_allowed(rule)[rule.value_of[hosts]]]
            if not len(hosts):
                return Impossible(STAGE, rule=index)
    pools, roomy_pools = problem.pools, []
    if pools:
        for shared in np.flatnonzero(pools.demand[0]).tolist():
            roomy_pools.append(pools.free[:, shared] >= pools.demand[0, shared])
            hosts = hosts[(pools.reach @ roomy_pools[-1])[hosts]]
            if not len(hosts):
                return Impossible(STAGE, shared=shared)

    soft = np.zeros((problem.depths, len(hosts)), np.int64)
    for _, rule in rules:
        if rule.soft:
            stray = stray_cost(problem, rule) + (rule.kind == "segments")
            soft[rule.depth] += look_up(_added_cost(rule), rule.value_of[hosts], stray)
    keys: list[Counts | Scores] = [*soft, *(wish[hosts, 0] for wish in problem.wishes)]
    keys.append(problem.slack[hosts] if problem.strategy == "pack" else levels(problem, problem.free, 0, hosts)[0])
    host, one = hosts[[first_by(keys)]], np.ones(1, np.int64)
    picks = None
    if pools and roomy_pools:
        order = pool_order(pools)
        picks = np.array([[order[(roomy & pools.reach[host[0]])[order].argmax()] for roomy in roomy_pools]])
    return solved([Portion(host, one, *DeviceAssigner(problem).take(0, host, one), picks)], "greedy")


def _allowed(rule: Rule) -> Mask:
    if rule.kind != "spread":
        return open_values(rule, 0)
    return rule.standing + 1 - _floors(rule) <= rule.limit


def _floors(rule: Rule) -> Counts:
    """The lowest count over the counted values, once each value in turn has one more."""
    heights = np.where(counted(rule), rule.standing, UNLIMITED)
    floor = heights.min(initial=UNLIMITED)
    lowest = heights == floor
    floors: Counts = floor + lowest * (np.count_nonzero(lowest) == 1)
    return floors


def _added_cost(rule: Rule) -> Counts:
    heights = rule.standing
    if rule.kind == "apart":
        return np.where(heights < rule.limit, 0, heights + 1 - rule.limit)
    if rule.kind == "between":
        others = standing_others(rule)
        return np.where(heights < others if rule.members else others < heights, 1, 0)
    if rule.kind == "together":
        return np.where(heights == 0, int(heights.any()), 0)
    if rule.kind == "segments":
        return np.zeros_like(heights)
    among = heights[counted(rule)]
    if not len(among):
        return np.zeros_like(heights)
    skew = np.maximum(heights + 1, among.max()) - _floors(rule)
    change = np.maximum(skew - rule.limit, 0) - max(int(among.max() - among.min()) - rule.limit, 0)
    return np.where(counted(rule), change, 0)


_QUICK_WORK = 300_000
_QUICK_TRIES = 4
_TRIES = 8


def quick(problem: Problem) -> Solved | Impossible | None:
    """A proof, or a solution known to be the best, within a few milliseconds. None leaves it to `solve`."""
    found = _quick(problem)
    return None if isinstance(found, Solution) else found


def best_effort(problem: Problem) -> Solved | None:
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
    from scheduler.solver import (
        exact,  # Only now, as OR-Tools takes half a second and 60 MB to import.
        portfolio,  # Only now, as OR-Tools takes half a second and 60 MB to import.
    )

    slots = pruned(problem, slots, effort)
    if best is None:
        found = portfolio.first_found(problem, slots, effort)
        yield found
        if isinstance(found, Impossible) or found.cost <= least:
            return
        best = found
    yield from exact.improvements(problem, slots, best, least, effort.part(seconds=effort.seconds_left / 2))


def _alone(problem: Problem) -> bool:
    """For one member that nothing else binds, greedy is exact."""
    return len(problem.counts) == 1 and not problem.rules and not (problem.pools and problem.pools.demand.any())
