"""The cost function. docs/matching.md gives it in words."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from coordinator.queue.matching.problem import Assignment, Member, Problem, Waiter
from scheduler.labels import Mask
from scheduler.table import Counts

WHOLE = 1_000_000
"""Waste and scarcity are counted in millionths, so that sums are exact."""

_WASTE_WEIGHTS = {"memory": 1.0, "disk": 1.0}
_OTHER_WASTE_WEIGHT = 0.25

Kind = tuple[bytes, int, int]


class Cost(NamedTuple):
    """Lower is better, and a field counts only between assignments that tie on all before it."""

    left: tuple[int, ...]
    """Waiters not started, by tier: one for each required waiter, then one for each priority from the highest."""
    splits: int
    """Labs beyond the first, over the sets that would like one."""
    age: int
    """Seconds that those left have waited."""
    order: int
    """How near the head of the queue those left are."""
    fit: int
    """Waste plus scarcity."""


def kind_of(member: Member) -> Kind:
    """Equal for members that fit the same hosts in the same way."""
    return member.demand.tobytes(), id(member.eligible), id(member.slots)


def lab_codes(labs: Counts) -> Counts:
    """A host without a lab counts as a lab of its own."""
    return np.where(labs < 0, -1 - np.arange(len(labs)), labs)


class Tariff:
    """The terms of the cost function for one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.tiers = _tiers(problem)
        self.fitting = _fitting(problem)
        weights = np.array([_WASTE_WEIGHTS.get(name, _OTHER_WASTE_WEIGHT) for name in problem.resources])
        self._worth = WHOLE * weights / problem.capacity.max(axis=0, initial=1)
        self.opening: Counts = (problem.free * self._worth).sum(axis=1).round().astype(np.int64)
        """What is wasted on a host once it is used, before its new instances are taken off."""
        self.scarcity: Counts = self._rarity() + self._contention()
        """What each instance on a host pays."""
        self._fillings: dict[bytes, int] = {}

    def filling(self, waiter: Waiter) -> int:
        """The room that a set puts to use, and so does not waste."""
        total = 0
        for member in waiter.members:
            shape = member.demand.tobytes()
            if shape not in self._fillings:
                self._fillings[shape] = round(float((member.demand * self._worth).sum()))
            total += member.count * self._fillings[shape]
        return total

    def cost(self, assignment: Assignment) -> Cost:
        waiters = self.problem.waiters
        left = [0] * (max(self.tiers, default=-1) + 1)
        splits = age = order = fit = 0
        used: set[int] = set()
        for position, (waiter, seats) in enumerate(zip(waiters, assignment, strict=True)):
            if seats is None:
                left[self.tiers[position]] += 1
                age += whole_seconds(waiter)
                order += len(waiters) - position
                continue
            hosts = [seat.host for seat in seats]
            used.update(hosts)
            fit += sum(seat.instances * int(self.scarcity[seat.host]) for seat in seats) - self.filling(waiter)
            if waiter.labs is not None:
                splits += len(set(lab_codes(waiter.labs)[hosts].tolist())) - 1
        return Cost(tuple(left), splits, age, order, fit + int(self.opening[list(used)].sum()))

    def _rarity(self) -> Counts:
        """For each resource that a host has, the share of hosts that lack it."""
        has = self.problem.capacity > 0
        rarity: Counts = (has * (WHOLE - WHOLE * has.sum(axis=0) // max(len(has), 1))).sum(axis=1)
        return rarity

    def _contention(self) -> Counts:
        """What each host would get if every instance were spread over all that it fits, as a share of the most."""
        wanted = Counter[Kind]()
        for waiter in self.problem.waiters:
            for member in waiter.members:
                wanted[kind_of(member)] += member.count
        load = np.zeros(len(self.problem.free))
        for kind, count in wanted.items():
            if hosts := np.count_nonzero(self.fitting[kind]):
                load += self.fitting[kind] * (count / hosts)
        contention: Counts = (load * (WHOLE / (load.max(initial=0) or 1))).round().astype(np.int64)
        return contention


def whole_seconds(waiter: Waiter) -> int:
    return max(int(waiter.age_seconds), 0)


def _tiers(problem: Problem) -> list[int]:
    keys = [(0, at) if waiter.required else (1, -waiter.priority) for at, waiter in enumerate(problem.waiters)]
    tier_of = {key: tier for tier, key in enumerate(sorted(set(keys)))}
    return [tier_of[key] for key in keys]


def _fitting(problem: Problem) -> dict[Kind, Mask]:
    """For each kind of member, the hosts that could take one instance if nobody else came."""
    columns = np.ascontiguousarray(problem.free.T)
    roomy: dict[bytes, Mask] = {}
    fitting: dict[Kind, Mask] = {}
    for waiter in problem.waiters:
        for member in waiter.members:
            if (kind := kind_of(member)) not in fitting:
                if (shape := kind[0]) not in roomy:
                    roomy[shape] = np.logical_and.reduce(columns >= member.demand[:, None], axis=0)
                fitting[kind] = roomy[shape] & member.eligible
                if member.slots is not None:
                    fitting[kind] &= member.slots > 0
    return fitting
