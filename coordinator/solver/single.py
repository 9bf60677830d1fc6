"""One instance: every host's cost is known at once, so the answer is exact."""

import numpy as np

from coordinator.solver.columns import UNLIMITED, Mask, counted, first_by, look_up, standing_others
from coordinator.solver.draft import levels, pool_order
from coordinator.solver.interiors import Interiors
from coordinator.solver.problem import Impossible, Problem, Rule, Solved
from coordinator.solver.proofs import STAGE, open_values
from coordinator.solver.solution import Portion, solved
from scheduler.table import Counts, Scores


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

    keys: list[Counts | Scores] = [wish[hosts, 0] for wish in problem.wishes]
    if soft := [look_up(_added_cost(rule), rule.value_of[hosts], 1) for _, rule in rules if rule.soft]:
        keys.insert(0, np.sum(soft, axis=0))
    keys.append(problem.slack[hosts] if problem.strategy == "pack" else levels(problem, problem.free, 0, hosts)[0])
    host, one = hosts[[first_by(keys)]], np.ones(1, np.int64)
    picks = None
    if pools and roomy_pools:
        order = pool_order(pools)
        picks = np.array([[order[(roomy & pools.reach[host[0]])[order].argmax()] for roomy in roomy_pools]])
    return solved([Portion(host, one, *Interiors(problem).take(0, host, one), picks)], "greedy")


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
        return np.where(heights < heights.max(initial=0), 1, 0)
    among = heights[counted(rule)]
    if not len(among):
        return np.zeros_like(heights)
    skew = np.maximum(heights + 1, among.max()) - _floors(rule)
    change = np.maximum(skew - rule.limit, 0) - max(int(among.max() - among.min()) - rule.limit, 0)
    return np.where(counted(rule), change, 0)
