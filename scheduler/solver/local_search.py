"""The local search stage: moves and swaps, for tight packings.

Every instance is on a host, which may be overfull. Each step makes the move or swap that lowers the weighted overflow
most. A host's weight is that of its instances, and theirs rises while it is overfull, so the hardest get room first.
Overflow counts by its square root, so that one host far over is better than many just over.
"""

from dataclasses import dataclass

import numpy as np

from scheduler.placement.table import Counts, Scores
from scheduler.solver.bounds import headroom, holding_all
from scheduler.solver.problem import Effort, Problem, Rule
from scheduler.solver.solution import (
    Mask,
    Solution,
    bound_by,
    completed,
    count_by,
    counted,
    instances_of,
    look_up,
    sum_by,
    water_level,
)


@dataclass(frozen=True)
class Packing:
    """A problem relaxed to vector packing: every solution fits it. Its hosts are those that have slots."""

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


# Hard rules in the move-and-swap search. `together` is settled beforehand, and segments are judged at the end.
# The others count like overflow.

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


class RuleExcess:
    """How far the new instances at each value are from what an `apart`, `between` or `spread` allows.

    It counts like overflow. `together` is settled before the search.
    """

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


STAGE = "search"

_MOVERS = 12
_PAIRS_EVERY = 2
_RAISE = 0.07
_DECAY = 0.9993
_GAIN = 1e-5
_FORBIDDEN = 1e30


class Search:
    """A resumable move-and-swap search. Its items are the instances, then an empty one per host: a move is a swap with
    that.
    """

    def __init__(self, problem: Problem, slots: Counts, effort: Effort, seed: int) -> None:
        self._problem, self._slots = problem, slots
        self._rng = np.random.default_rng(seed)
        self._packing = packing = Packing.of(problem, confined(problem, slots, self._rng))
        members, hosts = packing.slots.shape
        self._member = np.concatenate((np.repeat(np.arange(members), packing.counts), np.full(hosts, members)))
        self._instances = len(self._member) - hosts
        sizes = np.vstack((packing.sizes, np.zeros_like(packing.sizes[0]))).astype(np.float64)
        totals = packing.counts @ sizes[:-1]
        free = np.minimum(packing.free, totals)
        kind: type = np.float32 if totals.max() < 2**24 else np.float64  # The faster, where it is exact.
        self._size: Scores = np.ascontiguousarray(sizes[self._member].T, kind)
        self._over: Scores = np.ascontiguousarray(-free.T, kind)
        """(R, B) load less room"""
        self._unit: Scores = (self._instances / np.maximum(totals, 1)).astype(kind)[:, None]
        self._lightest = np.repeat(np.sqrt(self._unit), len(self._member), axis=1)
        self._lightest[:, : self._instances] *= hosts / self._instances
        self._lightest[:, self._instances :] = 0
        self._weight = self._lightest.copy()
        """(R, items)"""
        self._row_starts = np.arange(len(totals))[:, None] * hosts
        self._vacant = np.vstack((packing.slots, np.full(hosts, self._instances + 1)))
        self._restricted = packing.is_restricted()
        self._strains = [RuleExcess(rule, packing) for rule in packing.rules if rule.kind != "segments"]
        self._swaps_pairs = not (self._restricted or self._strains)
        self._steps = 0
        self._host = np.concatenate((np.zeros(self._instances, np.int64), np.arange(hosts)))
        self.ended = bool((packing.slots.sum(axis=1) < packing.counts).any())
        """Whether more turns are of no use."""
        self.is_a_guess = np.count_nonzero(packing.slots) < np.count_nonzero(slots)
        """Whether it has chosen where sets stay together, so that a fresh search may do better."""
        if not self.ended:
            self._start(effort)

    def run(self, effort: Effort) -> Solution | None:
        """Raises `Exhausted` at the end of its turn."""
        while not self.ended:
            sums = np.bincount((self._row_starts + self._host).ravel(), self._weight.ravel(), self._over.size)
            burden: Scores = sums.reshape(self._over.shape).astype(self._over.dtype)
            pain = (np.sqrt(np.maximum(self._over, 0)) * burden).sum(axis=0)
            troubled = pain[self._host[: self._instances]] > 0
            for strain in self._strains:
                troubled |= strain.troubled(self._member[: self._instances], self._host[: self._instances])
            movers = troubled.nonzero()[0]
            if not len(movers):
                self.ended = True
                return self._solution()
            self._step(movers, burden, pain, effort)
            self._reweigh()
        return None

    def _step(self, movers: Counts, burden: Scores, pain: Scores, effort: Effort) -> None:
        """Make the best swap, and any other good ones that it leaves untouched."""
        host, size, weight, items = self._host, self._size, self._weight, len(self._host)
        self._steps += 1
        firsts = seconds = movers[:0]
        if self._swaps_pairs and self._steps % _PAIRS_EVERY == 0:
            firsts, seconds = self._pairs()
            host = np.concatenate((host, host[firsts]))
            size, weight = (
                np.concatenate((each, each.take(firsts, axis=1) + each.take(seconds, axis=1)), axis=1)
                for each in (size, weight)
            )
            movers = np.concatenate((movers, items + (pain[host[items:]] > 0).nonzero()[0]))
        if len(movers) > _MOVERS:
            movers = self._rng.permutation(movers)[:_MOVERS]
        effort.spend(len(movers) * size.size // 16, 1 + len(self._strains))
        change = self._changes(host, size, weight, movers, burden, pain)
        homes, others = host[movers], change.argmin(axis=1)
        gains = change.min(axis=1) + _GAIN * (pain[homes] + 1)
        touched: set[int] = set()
        swaps = zip(*(each.tolist() for each in (gains, movers, homes, others, host[others])), strict=True)
        for gain, mover, here, other, there in sorted(swaps):
            if gain >= 0 or (touched and self._strains):
                break
            if here not in touched and there not in touched:
                touched.update((here, there))
                for piece, source, target in ((mover, here, there), (other, there, here)):
                    for item in (piece,) if piece < items else (firsts[piece - items], seconds[piece - items]):
                        if item < self._instances:
                            self._shift(item, source, -1)
                            self._shift(item, target, 1)

    def _pairs(self) -> tuple[Counts, Counts]:
        """Some pairs of instances that share a host."""
        hosts = self._host[: self._instances]
        order = (hosts + self._rng.random(len(hosts))).argsort()
        neighbours = (hosts[order[:-1]] == hosts[order[1:]]).nonzero()[0]
        return order[neighbours], order[neighbours + 1]

    def _start(self, effort: Effort) -> None:
        """The largest first, each where it overflows least and leaves the most even room."""
        scaled = self._size[:, : self._instances] * self._unit
        choices = np.count_nonzero(self._vacant, axis=1)[self._member[: self._instances]]
        for item in np.lexsort((-scaled.sum(axis=0), choices * self._restricted)).tolist():
            effort.check()
            member = self._member[item]
            after = (self._over + self._size[:, item, None]) * self._unit
            cost = (np.maximum(after, 0) - np.maximum(self._over * self._unit, 0)).sum(axis=0)
            cost = cost + 1e-4 * (scaled[:, item] @ after) + 1e-6 * self._rng.random(len(cost))
            for strain in self._strains:
                cost += strain.of_adding(member)
            self._shift(item, int(np.where(self._vacant[member] > 0, cost, np.inf).argmin()), 1)

    def _shift(self, item: int, host: int, sign: int) -> None:
        member = self._member[item]
        self._host[item] = host
        self._over[:, host] += sign * self._size[:, item]
        self._vacant[member, host] -= sign
        for strain in self._strains:
            strain.shift(member, host, sign)

    def _changes(
        self, host: Counts, size: Scores, weight: Scores, movers: Counts, burden: Scores, pain: Scores
    ) -> Scores:
        """(movers, pieces) what swapping each mover with each item or pair does to the weighted overflow."""
        homes = host[movers]
        without = self._over.take(host, axis=1) - size
        lightened = burden.take(host, axis=1) - weight
        there = without[:, None, :] + size.take(movers, axis=1)[:, :, None]
        here = without.take(movers, axis=1)[:, :, None] + size[:, None, :]
        np.sqrt(np.maximum(there, 0, out=there), out=there)
        np.sqrt(np.maximum(here, 0, out=here), out=here)
        there *= lightened[:, None, :] + weight.take(movers, axis=1)[:, :, None]
        here *= lightened.take(movers, axis=1)[:, :, None] + weight[:, None, :]
        there += here
        change: Scores = there.sum(axis=0)
        change -= pain.take(host)
        change -= pain.take(homes)[:, None]
        barred = homes[:, None] == host
        if self._restricted:
            barred |= self._vacant[self._member[movers]].take(host, axis=1) <= 0
            barred |= self._vacant[:, homes].T.take(self._member, axis=1) <= 0
        for strain in self._strains:
            change += strain.of_swapping(self._member, host, movers)
        change[barred] = _FORBIDDEN
        return change

    def _reweigh(self) -> None:
        growth = 1 + _RAISE * self._rng.random(self._weight.shape, np.float32)
        self._weight *= np.where((self._over > 0).take(self._host, axis=1), growth, np.float32(_DECAY))
        np.maximum(self._weight, self._lightest, out=self._weight)
        np.minimum(self._weight, self._lightest * _HEAVIEST, out=self._weight)
        for strain in self._strains:
            strain.reweigh(1 + _RAISE * self._rng.random(), _DECAY)

    def _solution(self) -> Solution | None:
        taken = self._packing.widened(self._packing.slots - self._vacant[:-1], len(self._problem.free))
        return completed(self._problem, self._slots, taken, STAGE)
