"""Order hosts by their scores. A host's rank is all of them, the weightiest first; higher is better."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from scheduler.placement.table import Counts, Mask, Scores

Rank = tuple[float, ...]


class ScoreLevel(Struct, array_like=True, gc=False):
    """Room for so many instances, on hosts of one rank."""

    rank: Rank
    slots: int


def best_rows(hosts: Mask, scores: Sequence[Scores]) -> Counts:
    """Those of the highest rank."""
    rows = hosts.nonzero()[0]
    for score in scores:
        if len(rows) > 1:
            values = score[rows]
            rows = rows[values == values[values.argmax()]]
    return rows


def tiers(slots: Counts, scores: Sequence[Scores], most: int) -> tuple[Counts, Counts]:
    """Rows with room, best first, and where each rank starts among them. At least the best `most`, in whole ranks."""
    rows = np.flatnonzero(slots)
    if len(rows) > most:
        first = scores[0][rows]
        rows = rows[first >= np.partition(first, -most)[-most]]
    rows = rows[np.lexsort([-score[rows] for score in reversed(scores)])]
    starts = np.arange(len(rows)) == 0
    for score in scores:
        starts[1:] |= score[rows[1:]] != score[rows[:-1]]
    return rows, np.flatnonzero(starts)


def split_at(slots: Counts, scores: Sequence[Scores], count: int) -> tuple[Counts, Counts]:
    """The best room for `count` instances: the rows that they fill, and those of the rank that takes the rest."""
    rows, starts = tiers(slots, scores, count)
    last = int(np.searchsorted(np.cumsum(np.add.reduceat(slots[rows], starts)), count))
    start, end = np.append(starts, len(rows))[last : last + 2]
    return rows[:start], rows[start:end]


def levels(slots: Counts, scores: Sequence[Scores], most: int) -> list[ScoreLevel]:
    rows, starts = tiers(slots, scores, most)
    if not len(rows):
        return []
    ranks = zip(*(score[rows[starts[:most]]].tolist() for score in scores), strict=True)
    return list(map(ScoreLevel, ranks, np.add.reduceat(slots[rows], starts)[:most].tolist()))


def costs(scores: Scores) -> Counts:
    """For the solver, which wants small whole numbers: how many distinct scores are better than each."""
    places: Counts = np.unique(-scores, return_inverse=True)[1]
    return places
