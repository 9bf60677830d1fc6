"""Cheap proofs of "no". Each counts the room that a relaxed problem has, so none can refuse what fits.

`slots` is (M, H) here and in the later stages: the problem's, less the hosts that no solution can use.
"""

from collections.abc import Mapping

import numpy as np

from coordinator.solver.columns import (
    ROUNDING,
    UNLIMITED,
    Mask,
    bound_by,
    count_by,
    counted,
    instances_of,
    look_up,
    per_value,
    standing_others,
    sum_by,
)
from coordinator.solver.effort import Effort
from coordinator.solver.interiors import times
from coordinator.solver.problem import Impossible, Pools, Problem, Rule
from scheduler.table import Counts

STAGE = "proof"


def narrow(problem: Problem, effort: Effort) -> Counts | Impossible:
    """The slots that are left, or a proof."""
    slots: Counts = np.minimum(problem.slots.T, problem.counts[:, None], order="C")
    if _short(problem, slots):
        return Impossible(STAGE)
    if (resource := _scarce_resource(problem, slots)) is not None:
        return Impossible(STAGE, resource=resource)
    if problem.pools and (shared := _narrow_to_pools(problem, problem.pools, slots, effort)) is not None:
        return Impossible(STAGE, shared=shared)
    hard = [(index, rule) for index, rule in enumerate(problem.rules) if not rule.soft and bound_by(rule)]
    for index, rule in sorted(hard, key=lambda entry: entry[1].kind == "together"):
        effort.spend(slots.shape[1], len(bound_by(rule)))
        if not _narrow_to_rule(problem, rule, slots):
            return Impossible(STAGE, rule=index)
    if hard and (resource := _scarce_resource(problem, slots)) is not None:
        return Impossible(STAGE, resource=resource)
    return slots


def open_values(rule: Rule, member: int) -> Mask:
    """Where what stands lets one instance go, under a hard `apart`, `between` or `together`."""
    if rule.kind == "apart":
        return rule.standing < rule.limit
    if rule.kind == "together":
        return (rule.standing > 0) | (not rule.standing.any())
    facing = (standing_others(rule) + (member in rule.others)) if member in rule.members else rule.standing
    return np.equal(facing, 0)


def room_within(problem: Problem, rule: Rule, member: int, room: Counts) -> Counts:
    """The most of a member that each value of the rule can hold, given the hard `apart` rules nested in it."""
    most = per_value(rule, room)
    hosts = np.flatnonzero(room)
    for inner in problem.rules:
        if inner.kind == "apart" and not inner.soft and member in inner.members:
            values, outer = inner.value_of[hosts], rule.value_of[hosts]
            parent = np.full(len(inner.standing), -1)
            parent[values] = outer
            if (parent[values] == outer).all():
                fits = np.minimum(count_by(values, room[hosts], len(parent)), headroom(inner))
                most = np.minimum(most, count_by(parent, fits, len(most)))
    return np.minimum(most, int(problem.counts[member]))


def holding_all(problem: Problem, rule: Rule, rooms: Mapping[int, Counts], free: Counts) -> Mask:
    """The values that may be able to hold every instance of these members."""
    holds = np.ones(len(rule.standing), np.bool_)
    for member, room in rooms.items():
        holds &= room_within(problem, rule, member, room) >= problem.counts[member]
    if len(rooms) > 1:
        members = list(rooms)
        usable = np.any(list(rooms.values()), axis=0)
        needed = problem.counts[members].astype(np.float64) @ problem.demand[members]
        for resource in np.flatnonzero(needed).tolist():
            there = sum_by(rule.value_of, np.maximum(free[:, resource], 0) * usable, len(holds))
            holds &= there * ROUNDING >= needed[resource]
    return holds


def headroom(rule: Rule) -> Counts:
    return np.maximum(rule.limit - rule.standing, 0)


def _short(problem: Problem, slots: Counts) -> bool:
    return bool((slots.sum(axis=1) < problem.counts).any())


def _scarce_resource(problem: Problem, slots: Counts) -> int | None:
    if len(slots) == 1:
        return None
    demand = problem.demand.astype(np.float64)
    usable = np.minimum(demand.T @ slots, np.maximum(problem.free.T, 0)).sum(axis=1)
    scarce = np.flatnonzero(problem.counts @ demand > usable * ROUNDING)
    return int(scarce[0]) if len(scarce) else None


def _narrow_to_pools(problem: Problem, pools: Pools, slots: Counts, effort: Effort) -> int | None:
    for shared, demand in enumerate(pools.demand.T):
        reached = np.zeros(len(pools.free), np.bool_)
        for member in np.flatnonzero(demand).tolist():
            effort.spend(slots.shape[1] + pools.reach.size // 16)
            count = int(problem.counts[member])
            fits = times(pools.free[:, shared], int(demand[member]), count)
            np.minimum(slots[member], pools.reach @ fits, out=slots[member])
            each = np.minimum(slots[member] @ pools.reach, fits)
            if min(each.sum(), slots[member].sum()) < count:
                return shared
            reached |= each > 0
        if problem.counts @ demand.astype(np.float64) > pools.free[reached, shared].sum(dtype=np.float64) * ROUNDING:
            return shared
    return None


def _narrow_to_rule(problem: Problem, rule: Rule, slots: Counts) -> bool:
    """False if the rule cannot be kept."""
    members = list(bound_by(rule))
    if rule.kind == "between":
        for member in members:
            slots[member] *= look_up(open_values(rule, member), rule.value_of)
        return not _short(problem, slots)
    if rule.kind == "together":
        holds = holding_all(problem, rule, {member: slots[member] for member in members}, problem.free)
        holds &= open_values(rule, members[0])
        slots[members] *= look_up(holds, rule.value_of)
        return bool(holds.any())
    rooms = np.array([np.minimum(per_value(rule, slots[member]), problem.counts[member]) for member in members])
    total, limits = instances_of(problem, members), headroom(rule)
    if rule.kind == "spread":
        highest = (rule.standing + rooms.sum(axis=0))[counted(rule)]
        average = (int(rule.standing[counted(rule)].sum()) + total) // max(len(highest), 1)
        limits = np.maximum(min(int(highest.min(initial=UNLIMITED)), average) + rule.limit - rule.standing, 0)
    slots[members] = np.minimum(slots[members], look_up(limits, rule.value_of))
    each_fits = (np.minimum(rooms, limits).sum(axis=1) >= problem.counts[members]).all()
    return bool(each_fits and np.minimum(rooms.sum(axis=0), limits).sum() >= total)
