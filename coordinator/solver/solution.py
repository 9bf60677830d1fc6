"""A solution as arrays, and what it costs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from coordinator.solver.columns import bound_by, count_by, counted, standing_others
from coordinator.solver.problem import NO_VALUE, Placement, Problem, Rule, Solved
from scheduler.table import Counts

Cost = tuple[int, ...]
"""Whether it is on too many hosts, the soft rules' cost, and then each wish's."""


@dataclass(frozen=True)
class Portion:
    """Where one member goes. The last three have a row per instance, in the order of `hosts`."""

    hosts: Counts
    counts: Counts
    devices: Counts | None = None
    cells: Counts | None = None
    pools: Counts | None = None


@dataclass(frozen=True)
class Solution:
    portions: tuple[Portion, ...]
    """(M)"""
    stage: str
    cost: Cost

    @classmethod
    def of(cls, problem: Problem, portions: Sequence[Portion], stage: str) -> "Solution":
        spread_thin = sum(len(portion.hosts) for portion in portions) > problem.most_hosts
        too_wide = spread_thin and len(hosts_of(portions)) > problem.most_hosts
        soft = sum(_soft_cost(rule, portions) for rule in problem.rules if rule.soft)
        wishes = (
            sum(int(wish[portion.hosts, member] @ portion.counts) for member, portion in enumerate(portions))
            for wish in problem.wishes
        )
        return cls(tuple(portions), stage, (int(too_wide), soft, *wishes))

    @property
    def too_wide(self) -> bool:
        return bool(self.cost[0])

    def verdict(self) -> Solved:
        return solved(self.portions, self.stage)


def solved(portions: Sequence[Portion], stage: str) -> Solved:
    placements: list[Placement] = []
    for member, portion in enumerate(portions):
        picks = (_by_host(rows, portion.counts) for rows in (portion.devices, portion.cells, portion.pools))
        placements += map(Placement, portion.hosts.tolist(), repeat(member), portion.counts.tolist(), *picks)
    return Solved(tuple(placements), stage)


def better(best: Solution | None, found: Solution | None) -> Solution | None:
    return found if best is None or (found is not None and found.cost < best.cost) else best


def hosts_of(portions: Sequence[Portion]) -> Counts:
    return np.unique(np.concatenate([portion.hosts for portion in portions]))


def added(rule: Rule, members: Iterable[int], portions: Sequence[Portion]) -> Counts:
    """The members' new instances at each value."""
    total = np.zeros_like(rule.standing)
    for member in members:
        total += count_by(rule.value_of[portions[member].hosts], portions[member].counts, len(total))
    return total


def keeps(rule: Rule, portions: Sequence[Portion]) -> bool:
    """Whether a hard rule holds."""
    new, new_others = added(rule, rule.members, portions), added(rule, rule.others, portions)
    heights, used = rule.standing + new, (new + new_others) > 0
    if not used.any():
        return True
    if rule.kind == "between":
        return not np.minimum(heights, standing_others(rule) + new_others)[used].any()
    if rule.kind == "together":
        return bool(used.sum() == 1 and rule.standing[used].any() == rule.standing.any())
    floor = heights[counted(rule)].min() if rule.kind == "spread" else 0
    return bool(heights[used].max() - floor <= rule.limit)


def cost_at(rule: Rule, heights: Counts, other_heights: Counts) -> int:
    """A soft rule's cost with these instances at each value."""
    if rule.kind == "apart":
        excess = np.maximum(heights - rule.limit, 0)
        return int((excess * (excess + 1) // 2).sum())
    if rule.kind == "between":
        return int(np.minimum(heights, other_heights).sum())
    if rule.kind == "together":
        return int(heights.sum() - heights.max(initial=0))
    heights = heights[counted(rule)]
    return max(int(heights.max() - heights.min()) - rule.limit, 0) if len(heights) else 0


def _soft_cost(rule: Rule, portions: Sequence[Portion]) -> int:
    bound = (portions[member] for member in bound_by(rule))
    unlabelled = sum(int(portion.counts[rule.value_of[portion.hosts] == NO_VALUE].sum()) for portion in bound)
    heights = rule.standing + added(rule, rule.members, portions)
    return unlabelled + cost_at(rule, heights, standing_others(rule) + added(rule, rule.others, portions))


def _by_host(rows: Counts | None, counts: Counts) -> Iterable[tuple[tuple[int, ...], ...]]:
    if rows is None:
        return repeat(())
    picks = tuple(zip(*rows.T.tolist(), strict=True))
    ends = np.cumsum(counts)
    return [picks[start:end] for start, end in zip((ends - counts).tolist(), ends.tolist(), strict=True)]
