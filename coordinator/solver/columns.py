"""Sums and limits per value of a label, over whole columns of hosts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from coordinator.solver.problem import Problem, Rule
from scheduler.table import Counts, Scores

Mask = NDArray[np.bool_]

UNLIMITED = 2**31
ROUNDING = 1 + 1e-9
"""Sums of amounts may overflow integers, so are taken as floats, and one exceeds another only by this factor."""


def sum_by(values: Counts, amounts: Counts | Scores | Mask, size: int) -> Scores:
    """The total at each value. Hosts without one are left out."""
    return np.bincount(values + 1, amounts, size + 1)[1:].astype(np.float64, copy=False)


def count_by(values: Counts, amounts: Counts | Mask, size: int) -> Counts:
    return sum_by(values, amounts, size).astype(np.int64)


def per_value(rule: Rule, amounts: Counts) -> Counts:
    return count_by(rule.value_of, amounts, len(rule.standing))


def look_up(by_value: Counts | Mask, values: Counts, missing: int = 0) -> Counts:
    """Each host's entry, or `missing` if it has no value."""
    return np.concatenate((by_value, (missing,)))[values]


def clip_by(values: Counts, room: Counts, limits: Counts) -> Counts:
    """What each host takes when all fill in order and no value passes its limit. One without a value is not limited."""
    keys = values + 1
    order = np.argsort(keys.astype(np.uint16) if len(limits) < 2**16 else keys, kind="stable")  # A radix sort.
    totals = np.bincount(keys, room, len(limits) + 1).astype(np.int64)
    before = np.empty_like(room)
    before[order] = np.cumsum(room[order])
    before -= room + (np.cumsum(totals) - totals)[keys]
    taken: Counts = np.minimum(np.maximum(look_up(limits, values, 2**62) - before, 0), room)
    return taken


def water_level(heights: Counts, room: Counts, count: int) -> int:
    """The highest level to which `count` instances can raise all the values, each as far as its room allows."""
    low, high = int(heights.min()), int((heights + room).max())
    while low < high:
        middle = (low + high + 1) // 2
        needed = np.minimum(np.maximum(middle - heights, 0), room).sum()
        low, high = (middle, high) if needed <= count else (low, middle - 1)
    return low


def first_by(keys: Sequence[Counts | Scores]) -> int:
    """The first place with the least keys, compared in turn."""
    places = np.flatnonzero(keys[0] == keys[0].min())
    for key in keys[1:]:
        left = key[places]
        places = places[left == left.min()]
    return int(places[0])


def order_by(keys: Sequence[Counts | Scores]) -> Counts:
    return np.lexsort(keys[::-1])


def bound_by(rule: Rule) -> tuple[int, ...]:
    return (*rule.members, *rule.others)


def instances_of(problem: Problem, members: Sequence[int]) -> int:
    return int(problem.counts[list(members)].sum())


def standing_others(rule: Rule) -> Counts:
    return np.zeros_like(rule.standing) if rule.standing_others is None else rule.standing_others


def counted(rule: Rule) -> Mask:
    return np.ones(len(rule.standing), np.bool_) if rule.counted is None else rule.counted
