"""Bounds from relaxed problems: cheap proofs that nothing fits, and a cost that no solution can beat.

`slots` is (M, H) here and in the later stages: the problem's, less the hosts that no solution can use.

Invariant: a proof counts the room of a relaxed problem, so none refuses what fits.
"""

from collections.abc import Mapping

import numpy as np

from scheduler.placement.domains import fewest_count
from scheduler.placement.strategies import fill_in_order
from scheduler.placement.table import Counts, Scores
from scheduler.solver.devices import times
from scheduler.solver.problem import NO_VALUE, Effort, Impossible, Pools, Problem, Rule
from scheduler.solver.solution import (
    ROUNDING,
    UNLIMITED,
    Cost,
    Mask,
    bound_by,
    clip_by,
    cost_at,
    count_by,
    counted,
    first_by,
    instances_of,
    look_up,
    order_by,
    per_value,
    standing_others,
    stray_cost,
    sum_by,
    water_level,
)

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
    """Where what stands lets one instance go, under a hard rule other than `spread`."""
    if rule.kind == "segments":
        return np.ones(len(rule.standing), np.bool_)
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
    if rule.kind == "segments":
        for member in members:
            slots[member] *= look_up(room_within(problem, rule, member, slots[member]) >= rule.limit, rule.value_of)
        return not _least_split(problem, rule, slots)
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


def least_cost(problem: Problem, slots: Counts, effort: Effort) -> Cost:
    soft = [0] * problem.depths
    for rule in problem.rules:
        if rule.soft:
            effort.spend(slots.shape[1], len(bound_by(rule)))
            soft[rule.depth] += _least_of_rule(problem, rule, slots)
    return (
        int(_must_be_too_wide(problem, slots)),
        *soft,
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
    if rule.kind == "segments":
        return _least_split(problem, rule, slots)
    if rule.kind == "together" and rule.members:
        return _least_domains(problem, rule, slots)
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
    if rule.kind == "spread":
        among = counted(rule)
        if not among.any():
            return must_stray
        # An instance that strays costs 1, and would raise the skew by no more than that.
        return max(must_stray, cost_at(rule, _levelled(heights, room * among, count), others))
    free_of_cost = int(np.minimum(room, headroom(rule)).sum())
    strays = min(may_stray, max(count - free_of_cost, 0))
    return strays + cost_at(rule, _levelled(heights, room, count - strays), others)


def _least_split(problem: Problem, rule: Rule, slots: Counts) -> int:
    """The segments for which no value has room."""
    fit = [(room_within(problem, rule, member, slots[member]) // rule.limit).sum() for member in rule.members]
    return int(np.maximum(problem.counts[list(rule.members)] // rule.limit - fit, 0).sum())


def _least_domains(problem: Problem, rule: Rule, slots: Counts) -> int:
    members, in_use = list(rule.members), rule.standing > 0
    counts = problem.counts[members]
    rooms = np.array([room_within(problem, rule, member, slots[member]) for member in members])
    strays = int(np.maximum(counts - rooms.sum(axis=1), 0).sum())
    needs: list[tuple[Counts | Scores, float]] = [*zip(rooms, counts.tolist(), strict=True)]
    if len(members) > 1:
        free = np.maximum(problem.free.T, 0) * slots[members].any(axis=0)
        for there, needed in zip(free, counts.astype(np.float64) @ problem.demand[members], strict=True):
            needs.append((sum_by(rule.value_of, there, len(in_use)), needed / ROUNDING))
    more = max(fewest_count(room[~in_use], needed - room[in_use].sum()) for room, needed in needs)
    more = min(more, int(counts.sum()) - strays)
    return strays * stray_cost(problem, rule) + max(int(in_use.sum()) + more - 1, 0)


def _levelled(heights: Counts, room: Counts, count: int) -> Counts:
    """The heights after each instance has gone to the lowest value with room."""
    level = water_level(heights, room, count)
    taken = np.minimum(np.maximum(level - heights, 0), room)
    rises = (heights + taken == level) & (taken < room)
    return heights + taken + fill_in_order(rises.astype(np.int64), count - int(taken.sum()))
