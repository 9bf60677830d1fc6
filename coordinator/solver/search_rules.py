"""Hard rules in the move-and-swap search. `together` is settled beforehand; the others count like overflow."""

import numpy as np

from coordinator.solver.columns import Mask, count_by, counted, instances_of, sum_by, water_level
from coordinator.solver.packing import Packing
from coordinator.solver.problem import Problem, Rule
from coordinator.solver.proofs import headroom, holding_all
from scheduler.table import Counts, Scores

_HEAVIEST = 1e6


def confined(problem: Problem, slots: Counts, rng: np.random.Generator) -> Counts:
    """The slots, with the members of each hard `together` kept to one of its roomiest values."""
    slots, free = slots.copy(), np.maximum(problem.free, 0).astype(np.float64)
    rules = [rule for rule in problem.rules if rule.kind == "together" and not rule.soft and rule.members]
    for rule in sorted(rules, key=lambda rule: (len(rule.standing), -instances_of(problem, rule.members))):
        members = list(rule.members)
        usable, needed = (
            slots[members].any(axis=0),
            problem.counts[members] @ problem.demand[members].astype(np.float64),
        )
        margin = np.full(len(rule.standing), 1e9)
        for resource in np.flatnonzero(needed).tolist():
            there = sum_by(rule.value_of, free[:, resource] * usable, len(margin))
            margin = np.minimum(margin, there / needed[resource])
        holds = holding_all(problem, rule, {member: slots[member] for member in members}, problem.free)
        chosen = rule.value_of == np.argmax(holds * (margin + 1e-9) * rng.uniform(1, 1.2, len(margin)))
        slots[members] *= chosen
        free[chosen] *= 1 - np.minimum(needed / np.maximum(free[chosen].sum(axis=0), 1), 1)
    return slots


class Strain:
    """How far the new instances at each value are from what an `apart`, `between` or `spread` allows."""

    def __init__(self, rule: Rule, packing: Packing) -> None:
        values, members = len(rule.standing), np.arange(len(packing.counts) + 1)
        self._between = rule.kind == "between"
        self._value = np.maximum(rule.value_of[packing.hosts], 0)  # The rule's members cannot go where there is none.
        self._sides = np.array([np.isin(members, rule.members), np.isin(members, rule.others)], np.int64)
        self._new = np.zeros((2, values), np.int64)
        self._weight = np.ones(values)
        self._least, self._most = np.zeros(values, np.int64), headroom(rule)
        if rule.kind == "spread":
            among, bound = counted(rule), list(rule.members)
            room = count_by(rule.value_of[packing.hosts], packing.slots[bound].sum(axis=0), values)[among]
            level = water_level(rule.standing[among], room, int(packing.counts[bound].sum()))
            floor = min(level, int((rule.standing[among] + room).min()))
            floor = min(floor, level - (rule.limit - 1) // 2)
            self._least = np.maximum(floor - rule.standing, 0) * among
            self._most = np.maximum(floor + rule.limit - rule.standing, 0)

    def shift(self, member: int, host: int, sign: int) -> None:
        self._new[:, self._value[host]] += sign * self._sides[:, member]

    def troubled(self, members: Counts, hosts: Counts) -> Mask:
        """The instances whose leaving may help."""
        strained = self._now() > 0
        if (self._new[0] < self._least).any():
            strained = self._new[0] > self._least
        troubled: Mask = strained[self._value[hosts]] & (self._sides[:, members].sum(axis=0) > 0)
        return troubled

    def of_adding(self, member: int) -> Scores:
        return self._change(self._value, self._sides[:, member])

    def of_swapping(self, members: Counts, hosts: Counts, movers: Counts) -> Scores:
        sides, values = self._sides[:, members], self._value[hosts]
        homes = values[movers, None]
        flow = (sides[:, movers, None] - sides[:, None, :]) * (homes != values)
        return self._change(values, flow) + self._change(homes, -flow)

    def reweigh(self, growth: float, decay: float) -> None:
        self._weight = np.clip(self._weight * np.where(self._now() > 0, growth, decay), 1, _HEAVIEST)

    def _now(self) -> Counts:
        return self._strain(np.arange(len(self._weight)), *self._new)

    def _change(self, values: Counts, flow: Counts) -> Scores:
        ours, theirs = self._new[:, values]
        after = self._strain(values, ours + flow[0], theirs + flow[1])
        change: Scores = self._weight[values] * (after - self._strain(values, ours, theirs))
        return change

    def _strain(self, values: Counts, ours: Counts, theirs: Counts) -> Counts:
        if self._between:
            return np.minimum(ours, theirs)
        outside: Counts = np.maximum(ours - self._most[values], self._least[values] - ours)
        return np.maximum(outside, 0)
