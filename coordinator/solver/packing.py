"""A problem seen as plain vector packing, which is what the search and the fillings work on."""

from dataclasses import dataclass

import numpy as np

from coordinator.solver.columns import bound_by, look_up
from coordinator.solver.problem import Problem, Rule
from coordinator.solver.proofs import headroom
from scheduler.table import Counts


@dataclass(frozen=True)
class Packing:
    """A relaxation: every solution of the problem fits it. Its hosts are the problem's that have slots."""

    hosts: Counts
    """(B) their numbers in the problem"""
    counts: Counts
    """(M)"""
    sizes: Counts
    """(M, R) of the resources that can run short, and of each hard `apart` by host"""
    free: Counts
    """(B, R)"""
    slots: Counts
    """(M, B)"""
    rules: tuple[Rule, ...]
    """The hard rules that `sizes` leaves out."""

    @classmethod
    def of(cls, problem: Problem, slots: Counts) -> "Packing":
        hosts = np.flatnonzero(slots.any(axis=0))
        slots = slots[:, hosts]
        columns = list(zip(problem.demand.T, np.maximum(problem.free[hosts].T, 0), strict=True))
        rules = []
        for rule in problem.rules:
            values = rule.value_of[hosts]
            taken = values[slots[list(bound_by(rule))].any(axis=0)]
            if rule.soft or not len(taken):
                continue
            if rule.kind == "apart" and len(np.unique(taken)) == len(taken):
                columns.append((np.isin(np.arange(len(slots)), rule.members) * 1, look_up(headroom(rule), values)))
            elif rule.kind != "together" or len(np.unique(taken)) > 1:
                rules.append(rule)
        sizes, free = [np.zeros(len(slots), np.int64)], [np.zeros(len(hosts), np.int64)]
        for size, room in columns:
            if (size.astype(np.float64) @ slots > room * 0.999).any():
                divisor = np.gcd.reduce(size)
                sizes.append(size // divisor)
                free.append(room // divisor)
        first = int(len(sizes) > 1)  # The column of zeros stays only if there is no other.
        return cls(hosts, problem.counts, np.transpose(sizes[first:]), np.transpose(free[first:]), slots, tuple(rules))

    def is_restricted(self) -> bool:
        """Whether `slots` forbids anything that the sizes allow."""
        for size, count, slots in zip(self.sizes, self.counts, self.slots, strict=True):
            if (slots < (self.free[:, size > 0] // size[size > 0]).min(axis=1, initial=count)).any():
                return True
        return False

    def widened(self, taken: Counts, hosts: int) -> Counts:
        """(M, B) to (M, H)."""
        wide = np.zeros((len(taken), hosts), np.int64)
        wide[:, self.hosts] = taken
        return wide
