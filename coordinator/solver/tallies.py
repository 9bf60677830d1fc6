"""A rule's counts during a greedy pass, and what they allow next."""

import numpy as np

from coordinator.solver.columns import Mask, count_by, look_up, standing_others, water_level
from coordinator.solver.problem import Rule
from scheduler.table import Counts


class Tally:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.heights = rule.standing.copy()
        self.target: int | None = None
        """The value chosen for `together`."""
        self._others = standing_others(rule).copy()
        self._placed = False

    @property
    def started(self) -> bool:
        return self._placed or self.target is not None

    def add(self, member: int, hosts: Counts, counts: Counts) -> None:
        heights = self.heights if member in self.rule.members else self._others
        heights += count_by(self.rule.value_of[hosts], counts, len(heights))
        self._placed = True

    def open_to(self, member: int) -> Mask:
        """The values that a hard rule leaves. A `spread` is judged only at the end."""
        if self.rule.kind == "apart":
            return self.heights < self.rule.limit
        if self.rule.kind == "between":
            return np.equal(self._others if member in self.rule.members else self.heights, 0)
        if self.target is not None:
            return np.equal(np.arange(len(self.heights)), self.target)
        return np.ones(len(self.heights), np.bool_)

    def penalty(self, member: int, hosts: Counts) -> Counts:
        """About what a soft rule charges for one more instance on each host."""
        costs: Counts | Mask
        if self.rule.kind == "apart":
            costs = np.clip(self.heights + 1 - self.rule.limit, 0, 2)  # Beyond that, `limits` levels them.
        elif self.rule.kind == "between":
            costs = self.heights < self._others if member in self.rule.members else self._others < self.heights
        else:
            costs = ~self.open_to(member)
        return look_up(costs, self.rule.value_of[hosts], 1)

    def limits(self, hosts: Counts, room: Counts, left: int) -> Counts | None:
        """How many each value may get in one round. At least one of the hosts may get some."""
        rule, heights = self.rule, self.heights
        if rule.kind in ("between", "together") or not len(heights):
            return None
        if rule.kind == "apart" and not rule.soft:
            return np.maximum(rule.limit - heights, 0)
        fits = count_by(rule.value_of[hosts], room, len(heights))
        if not fits.any():
            return None
        lowest = int(heights[fits > 0].min())
        if rule.kind == "apart" and lowest <= rule.limit:
            return np.maximum(max(rule.limit, lowest + 1) - heights, 0)
        return np.maximum(max(water_level(heights, fits, left), lowest + 1) - heights, 0)
