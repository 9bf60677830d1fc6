"""Which shapes a shard has placed lately, and how often. Bounded, and in memory only."""

from collections import Counter

from scheduler.requests import Member
from scheduler.selectors import Requirement, Selector

Shape = tuple[tuple[tuple[str, int], ...], Selector]
"""An instance's amounts and its `where`."""

_MOST_SHAPES = 1_024
_MOST_SELECTOR_VALUES = 64
_LONGEST_INTERVAL = 16_384
_REMEMBERED = 2 * _LONGEST_INTERVAL


def shape_of(member: Member) -> Shape:
    return tuple(member.resources.items()), member.where


class Mix:
    def __init__(self) -> None:
        self.counts: dict[Shape, float] = {}
        self._seen = 0
        self._next_revision = 1

    def add(self, member: Member) -> bool:
        """Also says whether it is time to look at the mix again, which is ever more rarely so."""
        amounts, where = shape_of(member)
        if where and sum(1 + len(term.values) for term in where) > _MOST_SELECTOR_VALUES:
            where = ()
        shape = amounts, where
        if shape not in self.counts and len(self.counts) >= _MOST_SHAPES:
            self.counts = dict(sorted(self.counts.items(), key=lambda item: -item[1])[: _MOST_SHAPES // 2])
        self.counts[shape] = self.counts.get(shape, 0) + member.count
        self._seen += 1
        if self._seen < self._next_revision:
            return False
        self._next_revision += min(self._seen // 2 + 1, _LONGEST_INTERVAL)
        if self._seen > _REMEMBERED:
            self.counts = {shape: count / 2 for shape, count in self.counts.items() if count >= 1}
        return True

    def common_terms(self, most: int) -> tuple[Requirement, ...]:
        """The terms of `where` that recur most."""
        uses = Counter[Requirement]()
        for (_, where), count in self.counts.items():
            for term in where:
                uses[term] += round(count)
        return tuple(term for term, count in uses.most_common(most) if count > 1)
