"""A cost that no solution can beat. One that meets it needs no further search."""

import numpy as np

from coordinator.solver.columns import (
    bound_by,
    clip_by,
    count_by,
    counted,
    first_by,
    instances_of,
    order_by,
    per_value,
    standing_others,
    water_level,
)
from coordinator.solver.effort import Effort
from coordinator.solver.problem import NO_VALUE, Problem, Rule
from coordinator.solver.proofs import headroom
from coordinator.solver.solution import Cost, cost_at
from scheduler.strategies import fill_in_order
from scheduler.table import Counts


def least_cost(problem: Problem, slots: Counts, effort: Effort) -> Cost:
    soft = 0
    for rule in problem.rules:
        if rule.soft:
            effort.spend(slots.shape[1], len(bound_by(rule)))
            soft += _least_of_rule(problem, rule, slots)
    return (
        int(_must_be_too_wide(problem, slots)),
        soft,
        *(_least_wishes(problem, slots, effort) if problem.wishes else ()),
    )


def wishes_within(problem: Problem, rule: Rule, member: int, room: Counts) -> Counts:
    """(wishes, V) the least that the member's wishes cost if it goes wholly to each value."""
    hosts, size = _by_wishes(problem, member, room), len(rule.standing)
    values = rule.value_of[hosts]
    fits = room[hosts]
    if apart := _apart_of(problem, member):
        # Each value is an alternative with limits of its own, so the limits apply to pairs of values.
        pairs, pair_of = np.unique((values + 1) * len(apart.standing) + apart.value_of[hosts], return_inverse=True)
        fits = clip_by(pair_of, fits, headroom(apart)[pairs % len(apart.standing)])
    taken = clip_by(values, fits, np.full(size, problem.counts[member]))
    costs = [count_by(values, taken * wish[hosts, member], size) for wish in problem.wishes]
    return np.array(costs, np.int64).reshape(-1, size)


def _must_be_too_wide(problem: Problem, slots: Counts) -> bool:
    crowds = np.flatnonzero(problem.counts > problem.most_hosts)
    return bool((np.sort(slots[crowds])[:, -problem.most_hosts :].sum(axis=1) < problem.counts[crowds]).any())


def _least_wishes(problem: Problem, slots: Counts, effort: Effort) -> list[int]:
    """Members are taken alone, but for those that must be together."""
    total = np.zeros(len(problem.wishes), np.int64)
    left = set(range(len(slots)))
    for rule in problem.rules:
        if rule.kind == "together" and not rule.soft and rule.members and left.issuperset(rule.members):
            effort.spend(slots.shape[1], len(rule.members))
            left.difference_update(rule.members)
            costs = np.sum([wishes_within(problem, rule, member, slots[member]) for member in rule.members], axis=0)
            holds = np.all([per_value(rule, slots[member]) > 0 for member in rule.members], axis=0)
            if holds.any():
                total += costs[:, holds][:, first_by(list(costs[:, holds]))]
    for member in left:
        effort.spend(slots.shape[1])
        hosts = _by_wishes(problem, member, slots[member])
        room = slots[member, hosts]
        if apart := _apart_of(problem, member):
            room = clip_by(apart.value_of[hosts], room, headroom(apart))
        taken = fill_in_order(room, int(problem.counts[member]))
        total += [wish[hosts, member] @ taken for wish in problem.wishes]
    return [int(cost) for cost in total]


def _by_wishes(problem: Problem, member: int, room: Counts) -> Counts:
    hosts = np.flatnonzero(room)
    return hosts[order_by([wish[hosts, member] for wish in problem.wishes])]


def _apart_of(problem: Problem, member: int) -> Rule | None:
    """The tightest: under one such rule, the best hosts first is the least cost, but not under two."""
    rules = (rule for rule in problem.rules if rule.kind == "apart" and not rule.soft and member in rule.members)
    return min(rules, key=lambda rule: int(headroom(rule).sum()), default=None)


def _least_of_rule(problem: Problem, rule: Rule, slots: Counts) -> int:
    heights, others = rule.standing, standing_others(rule)
    unlabelled = rule.value_of == NO_VALUE
    members = list(bound_by(rule))
    if not members:
        return cost_at(rule, heights, others)
    count = instances_of(problem, members)
    rooms = np.array([np.minimum(per_value(rule, slots[member]), problem.counts[member]) for member in members])
    room = rooms.sum(axis=0)
    must_stray = int(np.maximum(problem.counts[members] - rooms.sum(axis=1), 0).sum())
    may_stray = int(np.minimum(slots[members] @ unlabelled, problem.counts[members]).sum())
    if rule.kind == "between" or not len(heights):
        return must_stray + cost_at(rule, heights, others)
    if rule.kind == "together":
        return count + int(heights.sum() - (heights + room).max())
    if rule.kind == "spread":
        among = counted(rule)
        if not among.any():
            return must_stray
        # An instance that strays costs 1, and would raise the skew by no more than that.
        return max(must_stray, cost_at(rule, _levelled(heights, room * among, count), others))
    free_of_cost = int(np.minimum(room, headroom(rule)).sum())
    strays = min(may_stray, max(count - free_of_cost, 0))
    return strays + cost_at(rule, _levelled(heights, room, count - strays), others)


def _levelled(heights: Counts, room: Counts, count: int) -> Counts:
    """The heights after each instance has gone to the lowest value with room."""
    level = water_level(heights, room, count)
    taken = np.minimum(np.maximum(level - heights, 0), room)
    rises = (heights + taken == level) & (taken < room)
    return heights + taken + fill_in_order(rises.astype(np.int64), count - int(taken.sum()))
