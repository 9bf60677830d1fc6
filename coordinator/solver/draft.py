"""A solution in the making: what the members placed so far have left of hosts, devices, cells and pools."""

from collections.abc import Sequence

import numpy as np

from coordinator.solver.columns import clip_by, count_by
from coordinator.solver.interiors import Interiors, need_of, span_of, times
from coordinator.solver.problem import NO_VALUE, Pools, Problem
from coordinator.solver.solution import Portion, Solution, keeps
from scheduler.table import Counts, Scores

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


class Draft:
    def __init__(self, problem: Problem, slots: Counts) -> None:
        self.problem = problem
        self.free = problem.free.copy()
        self.slack = problem.slack.copy()
        self.touched = np.zeros(len(problem.free), np.bool_)
        self.portions: dict[int, Portion] = {}
        self._slots = slots
        self._interiors = Interiors(problem)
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
            room[hosts] = np.minimum(np.minimum(room[hosts], fits), self._interiors.room(member, hosts))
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
        self.portions[member] = Portion(hosts, counts, *self._interiors.take(member, hosts, counts), pools)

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
    draft = Draft(problem, slots)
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
