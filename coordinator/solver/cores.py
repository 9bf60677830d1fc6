"""Parts of a large set that may be impossible by themselves. Such a part is far cheaper to refute than the whole."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from coordinator.solver import greedy
from coordinator.solver.columns import bound_by
from coordinator.solver.effort import Effort, Exhausted
from coordinator.solver.problem import Problem
from coordinator.solver.shrink import pruned
from scheduler.table import Counts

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
