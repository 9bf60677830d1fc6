"""Placement strategies: how identical instances are shared out among the hosts that have room for them."""

import numpy as np

from scheduler.placement.table import Counts, Scores

_LEVEL_STEPS = 40


def fill_in_order(slots: Counts, count: int) -> Counts:
    """Fill each host before the next."""
    before = np.cumsum(slots) - slots
    return np.clip(count - before, 0, slots)


def fill_evenly(slots: Counts, level: Scores, step: Scores, count: int) -> Counts:
    """Give each instance to the host at the lowest level. Taking one raises a host by its `step`."""

    def below(line: float) -> Counts:
        return np.clip(np.ceil((line - level) / step), 0, slots).astype(np.int64)

    low, high = float(level.min()), float((level + step * (slots + 1)).max())
    for _ in range(_LEVEL_STEPS):
        middle = (low + high) / 2
        low, high = (middle, high) if below(middle).sum() < count else (low, middle)
    taken = below(low)
    return taken + fill_in_order(below(high) - taken, count - int(taken.sum()))


def fill_fewest(slots: Counts, count: int) -> Counts:
    """Use as few hosts as there can be."""
    order = np.argsort(-slots, kind="stable")
    taken = np.zeros_like(slots)
    taken[order] = fill_in_order(slots[order], count)
    return taken


def lowest(scores: Scores, count: int) -> Counts:
    """The places of the `count` lowest scores, lowest first, and in their own order among equals."""
    places = np.arange(len(scores))
    if count < len(scores):
        places = np.flatnonzero(scores <= np.partition(scores, count - 1)[count - 1])
    return places[np.argsort(scores[places], kind="stable")[:count]]
