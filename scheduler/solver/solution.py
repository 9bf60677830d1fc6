"""Solutions as arrays, whole or partial, and what they cost."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from scheduler.placement.table import Counts, Scores
from scheduler.solver.devices import DeviceAssigner, need_of, span_of, times
from scheduler.solver.problem import NO_VALUE, Placement, Pools, Problem, Rule, Solved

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


Cost = tuple[int, ...]
"""Whether it is on too many hosts, the soft rules' cost at each depth, and then each wish's."""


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
        soft = [0] * problem.depths
        for rule in problem.rules:
            soft[rule.depth] += _soft_cost(problem, rule, portions) if rule.soft else 0
        wishes = (
            sum(int(wish[portion.hosts, member] @ portion.counts) for member, portion in enumerate(portions))
            for wish in problem.wishes
        )
        return cls(tuple(portions), stage, (int(too_wide), *soft, *wishes))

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
    if rule.kind == "segments":
        return not _split_segments(rule, portions)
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
        return max(int(np.count_nonzero(heights)) - 1, 0)
    heights = heights[counted(rule)]
    return max(int(heights.max() - heights.min()) - rule.limit, 0) if len(heights) else 0


def stray_cost(problem: Problem, rule: Rule) -> int:
    """What a soft rule charges for an instance on a host without a value."""
    return instances_of(problem, rule.members) + 1 if rule.kind == "together" else 1


def _split_segments(rule: Rule, portions: Sequence[Portion]) -> int:
    return sum(
        int(portions[member].counts.sum() // rule.limit - (added(rule, [member], portions) // rule.limit).sum())
        for member in rule.members
    )


def _soft_cost(problem: Problem, rule: Rule, portions: Sequence[Portion]) -> int:
    bound = (portions[member] for member in bound_by(rule))
    unlabelled = sum(int(portion.counts[rule.value_of[portion.hosts] == NO_VALUE].sum()) for portion in bound)
    if rule.kind == "segments":
        return unlabelled + _split_segments(rule, portions)
    heights = rule.standing + added(rule, rule.members, portions)
    others = standing_others(rule) + added(rule, rule.others, portions)
    return unlabelled * stray_cost(problem, rule) + cost_at(rule, heights, others)


def _by_host(rows: Counts | None, counts: Counts) -> Iterable[tuple[tuple[int, ...], ...]]:
    if rows is None:
        return repeat(())
    picks = tuple(zip(*rows.T.tolist(), strict=True))
    ends = np.cumsum(counts)
    return [picks[start:end] for start, end in zip((ends - counts).tolist(), ends.tolist(), strict=True)]


Batch = tuple[Counts, Counts, list[Counts]]
"""Hosts, the instances on each, and for each shared resource of the member the pool of each host."""


def levels(problem: Problem, free: Counts, member: int, hosts: Counts) -> tuple[Scores, Scores]:
    """The share in use of the resources that a member asks for, summed, and what one instance adds to it."""
    level, step = np.zeros(len(hosts)), np.zeros(len(hosts))
    for resource in np.flatnonzero(problem.demand[member]).tolist():
        capacity = np.maximum(problem.capacity[hosts, resource], 1)
        level += 1 - free[hosts, resource] / capacity
        step += problem.demand[member, resource] / capacity
    return level, (np.maximum(step, 1e-9) if step.any() else step + 1)


def pool_order(pools: Pools) -> Counts:
    """A pool that few hosts reach is used first, which saves the others for hosts that have no choice."""
    return np.argsort(np.count_nonzero(pools.reach, axis=0), kind="stable")


class PartialSolution:
    """The members placed so far, and what they have left of hosts, devices, cells and pools."""

    def __init__(self, problem: Problem, slots: Counts) -> None:
        self.problem = problem
        self.free = problem.free.copy()
        self.slack = problem.slack.copy()
        self.touched = np.zeros(len(problem.free), np.bool_)
        self.portions: dict[int, Portion] = {}
        self._slots = slots
        self._assigner = DeviceAssigner(problem)
        self._weights = np.array([1 / max(int(column.max(initial=0)), 1) for column in problem.capacity.T])
        if problem.pools:
            self._pool_free = problem.pools.free.copy()
            self._pool_order = pool_order(problem.pools)
            self._reach = problem.pools.reach[:, self._pool_order]

    def room(self, member: int) -> Counts:
        """(H) as to resources, devices and cells."""
        room: Counts = self._slots[member].copy()
        hosts = np.flatnonzero(self.touched & (room > 0))
        if len(hosts):
            demand = self.problem.demand[member]
            asked = np.flatnonzero(demand)
            fits = (self.free[hosts][:, asked] // demand[asked]).min(axis=1, initial=self.problem.counts[member])
            room[hosts] = np.minimum(np.minimum(room[hosts], fits), self._assigner.room(member, hosts))
        return room

    def next_pools(self, member: int, hosts: Counts) -> list[tuple[Counts, Counts]]:
        """For each shared resource: the pool that each host would use, or `NO_VALUE`, and how many each pool serves."""
        found = []
        for shared, amount in self._shared(member):
            fits = times(self._pool_free[:, shared], amount, int(self.problem.counts[member]))
            usable = self._reach[hosts] & (fits[self._pool_order] > 0)
            found.append((np.where(usable.any(axis=1), self._pool_order[usable.argmax(axis=1)], NO_VALUE), fits))
        return found

    def claim(self, member: int, batch: Batch) -> None:
        """Debit the pools."""
        _, counts, picks = batch
        for (shared, amount), pools in zip(self._shared(member), picks, strict=True):
            self._pool_free[:, shared] -= count_by(pools, counts, len(self._pool_free)) * amount

    def settle(self, member: int, batches: Sequence[Batch]) -> None:
        """Debit the hosts for all of a member's claimed batches."""
        problem = self.problem
        each_host = np.concatenate([np.repeat(hosts, counts) for hosts, counts, _ in batches])
        pools = None
        if self._shared(member):
            rows = np.concatenate([np.repeat(np.transpose(picks), counts, axis=0) for _, counts, picks in batches])
            pools = rows[np.argsort(each_host, kind="stable")]
        hosts, counts = np.unique(each_host, return_counts=True)
        taken = counts[:, None] * problem.demand[member]
        self.free[hosts] -= taken
        self.slack[hosts] -= taken @ self._weights
        self.touched[hosts] = True
        self.portions[member] = Portion(hosts, counts, *self._assigner.take(member, hosts, counts), pools)

    def put(self, member: int, taken: Counts) -> bool:
        """Place a member on given hosts (H). False if devices, cells or pools are not found for it."""
        if (taken > self.room(member)).any():
            return False
        batches: list[Batch] = []
        left = taken.copy()
        while len(hosts := np.flatnonzero(left)):
            counts, picks = left[hosts], self.next_pools(member, hosts)
            for pools, fits in picks:
                if (pools == NO_VALUE).any():
                    return False
                counts = clip_by(pools, counts, fits)
            batches.append((hosts, counts, [pools for pools, _ in picks]))
            self.claim(member, batches[-1])
            left[hosts] -= counts
        self.settle(member, batches)
        return True

    def finished(self) -> list[Portion]:
        return [self.portions[member] for member in range(len(self._slots))]

    def _shared(self, member: int) -> list[tuple[int, int]]:
        amounts = self.problem.pools.demand[member].tolist() if self.problem.pools else []
        return [(shared, amount) for shared, amount in enumerate(amounts) if amount]


def completed(problem: Problem, slots: Counts, taken: Counts, stage: str) -> Solution | None:
    """The solution with these instances (M, H) on each host, if it is valid and devices, cells and pools are found."""
    draft = PartialSolution(problem, slots)
    if not all(draft.put(member, taken[member]) for member in _choosiest_first(problem)):
        return None
    portions = draft.finished()
    if not all(rule.soft or keeps(rule, portions) for rule in problem.rules):
        return None
    return Solution.of(problem, portions, stage)


def _choosiest_first(problem: Problem) -> list[int]:
    def pieces(member: int) -> tuple[bool, int, list[int], list[int]]:
        need, span = need_of(problem, member), span_of(problem, member)
        parts = problem.cells.parts[member].tolist() if problem.cells else []
        shared = problem.pools.demand[member].tolist() if problem.pools else []
        return span > 0, need.share * need.count if need else 0, parts, shared

    return sorted(range(len(problem.counts)), key=pieces, reverse=True)
