"""Problem reduction: clearing slots, and finding small parts that may be impossible by themselves.

Such a part is far cheaper to refute than the whole set.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from scheduler.placement.table import Counts
from scheduler.solver import greedy
from scheduler.solver.bounds import headroom
from scheduler.solver.problem import Effort, Exhausted, Problem, Rule
from scheduler.solver.solution import bound_by, count_by, counted, instances_of, look_up, order_by, standing_others


def kinds_of(columns: Sequence[Counts], size: int) -> Counts:
    """A number for each row, the same for equal rows, counted from 0 in order of appearance."""
    rows = np.column_stack([np.zeros(size, np.int64), *(column.reshape(size, -1) for column in columns)])
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows], np.int64)


def pruned(problem: Problem, slots: Counts, effort: Effort) -> Counts:
    """Fewer slots, with a best solution still among them."""
    slots = slots.copy()
    total = int(problem.counts.sum())
    if total <= problem.most_hosts:
        # Of `total` hosts that are alike to a member's rules, one is always empty for an instance to move to.
        kinds: dict[tuple[int, ...], Counts] = {}
        for member, room in enumerate(slots):
            if len(hosts := np.flatnonzero(room)) > total:
                effort.check()
                hosts = hosts[order_by([*(wish[hosts, member] for wish in problem.wishes), problem.slack[hosts]])]
                room[hosts[_turn_in_kind(_placement_context(problem, member, kinds)[hosts]) >= total]] = 0
    for twins in interchangeable(problem, slots):
        slots[:, twins[_most_used(problem, slots[:, twins[0]], twins) :]] = 0
    return slots


def interchangeable(problem: Problem, slots: Counts) -> list[Counts]:
    """Groups of two or more hosts that can swap their instances in any solution, at no cost."""
    hosts = np.flatnonzero(slots.any(axis=0))
    hosts = hosts[np.argsort(problem.slack[hosts] * (1 if problem.strategy == "pack" else -1), kind="stable")]
    room = slots[:, hosts].T
    never_short = room @ problem.demand.astype(np.float64) < problem.free[hosts] * 0.999
    columns = [room, np.where(never_short, -1, problem.free[hosts])]
    columns += [wish[hosts] * (room > 0) for wish in problem.wishes]
    if devices := problem.devices:
        columns += [devices.shares[hosts], devices.memory[hosts]]
    if cells := problem.cells:
        columns += [cells.free[hosts], cells.ceiling[hosts], cells.of_device[hosts]]
    if problem.pools:
        columns.append(problem.pools.reach[hosts].astype(np.int64))
    for rule in problem.rules:
        columns += _standpoint(rule, hosts)
    kinds = kinds_of(columns, len(hosts))
    groups = np.split(hosts[np.argsort(kinds, kind="stable")], np.cumsum(np.bincount(kinds))[:-1])
    return [group for group in groups if len(group) > 1]


def shortlisted(problem: Problem, slots: Counts, pairs: int, seed: int) -> Counts:
    """About this many pairs of host and member, which may lose solutions; or `slots` itself if it has no more."""
    if np.count_nonzero(slots) <= pairs:
        return slots
    rng = np.random.default_rng(seed)
    short = np.zeros_like(slots)
    kinds: dict[tuple[int, ...], Counts] = {}
    quotas = pairs * (1 / len(slots) + problem.counts / problem.counts.sum()) / 4
    for member, room in enumerate(slots):
        hosts = rng.permutation(np.flatnonzero(room))  # Members that chose alike would crowd each other out.
        wishes = [wish[hosts, member] for wish in problem.wishes]
        order = order_by([*wishes, -room[hosts]])
        hosts, wishes = hosts[order], [wish[order] for wish in wishes]
        turn = _turn_in_kind(_placement_context(problem, member, kinds)[hosts])
        quota = int(quotas[member]) + 1
        varied = np.argsort(turn, kind="stable")
        wished = order_by([*wishes, turn])[:quota]
        kept = hosts[np.concatenate((wished, varied[~np.isin(varied, wished)][:quota]))]
        short[member, kept] = room[kept]
    return short


def _standpoint(rule: Rule, hosts: Counts) -> list[Counts]:
    """What a rule sees of each host. Of a value that no other host has, only the counts matter."""
    values = rule.value_of[hosts]
    sole = look_up(count_by(values, np.ones_like(values), len(rule.standing)), values) == 1
    facts = (rule.standing, standing_others(rule), counted(rule))
    return [np.where(sole, -2, values), *(look_up(fact, values) for fact in facts)]


def _placement_context(problem: Problem, member: int, known: dict[tuple[int, ...], Counts]) -> Counts:
    """(H) the same for two hosts if an instance can move from either to the other, when empty, at no rule's cost."""
    pooled = bool(problem.pools and problem.pools.demand[member].any())
    indexes = tuple(index for index, rule in enumerate(problem.rules) if member in bound_by(rule))
    if (key := (pooled, *indexes)) not in known:
        hosts = np.arange(len(problem.free))
        columns = [problem.pools.reach.astype(np.int64)] if problem.pools and pooled else []
        for rule in (problem.rules[index] for index in indexes):
            columns += _standpoint(rule, hosts) if rule.kind in ("apart", "between") else [rule.value_of]
        known[key] = kinds_of(columns, len(hosts))
    return known[key]


def _turn_in_kind(kinds: Counts) -> Counts:
    order = np.argsort(kinds, kind="stable")
    turn = np.empty_like(kinds)
    turn[order] = np.arange(len(kinds)) - np.searchsorted(kinds[order], kinds[order])
    return turn


def _most_used(problem: Problem, room: Counts, twins: Counts) -> int:
    """How many of these interchangeable hosts a solution can use."""
    most = total = int(problem.counts[room > 0].sum())
    for rule in problem.rules:
        members = [member for member in rule.members if room[member]]
        if rule.soft or not members:
            continue
        others, (value, next_value) = total - instances_of(problem, members), rule.value_of[twins[:2]]
        if rule.kind == "apart" and value == next_value:
            most = min(most, others + int(headroom(rule)[value]))
        if rule.kind == "together" and value != next_value:
            most = min(most, others + 1)
    return most


_WORK = 5_000_000
_TRIES = 2
_MOST_SUSPECTS = 3


def suspects(problem: Problem, slots: Counts, effort: Effort) -> list[tuple[Problem, Counts]]:
    """Parts that greedy cannot place, each with its slots."""
    found: list[tuple[Problem, Counts]] = []
    effort = effort.part(_WORK)
    with suppress(Exhausted):
        for members in dict.fromkeys(_parts(problem, slots)):
            if 0 < len(members) < len(slots) and len(found) < _MOST_SUSPECTS:
                part, room = part_of(problem, members), slots[list(members)]
                if not any(greedy.attempts(part, room, effort, _TRIES)):
                    found.append((part, pruned(part, room, effort)))
    return found


def part_of(problem: Problem, members: Sequence[int]) -> Problem:
    """Only these members and what they must obey. Any solution of the whole gives one of the part."""
    rows, number = list(members), {member: row for row, member in enumerate(members)}

    def kept(bound: Sequence[int]) -> tuple[int, ...]:
        return tuple(number[member] for member in bound if member in number)

    # Other members may be what evens out a `spread`.
    rules = (
        replace(rule, members=kept(rule.members), others=kept(rule.others))
        for rule in problem.rules
        if not rule.soft and (rule.kind != "spread" or number.keys() >= set(rule.members))
    )
    devices, cells, pools = problem.devices, problem.cells, problem.pools
    return replace(
        problem,
        counts=problem.counts[rows],
        demand=problem.demand[rows],
        slots=problem.slots[:, rows],
        devices=devices and replace(devices, needs=tuple(devices.needs[row] for row in rows)),
        cells=cells and replace(cells, spans=cells.spans[rows], parts=cells.parts[rows]),
        pools=pools and replace(pools, demand=pools.demand[rows]),
        rules=tuple(rule for rule in rules if bound_by(rule)),
        wishes=(),
        most_hosts=2**31,
    )


def _parts(problem: Problem, slots: Counts) -> Iterator[tuple[int, ...]]:
    """The members that vie for few hosts, those that vie for pools, and those of each hard rule."""
    order = np.argsort(np.count_nonzero(slots, axis=1), kind="stable")
    hosts = np.logical_or.accumulate(slots[order] > 0).sum(axis=1)
    for last in np.flatnonzero(hosts[1:] >= 2 * hosts[:-1]).tolist():
        yield tuple(sorted(order[: last + 1].tolist()))
    for demand in problem.pools.demand.T if problem.pools else ():
        yield tuple(np.flatnonzero(demand).tolist())
    hard = [tuple(sorted(bound_by(rule))) for rule in problem.rules if not rule.soft]
    yield from sorted(hard, key=len)
    yield tuple(sorted(set().union(*hard)))
