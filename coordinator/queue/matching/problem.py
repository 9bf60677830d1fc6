"""The matching problem: its inputs, its cost function, and the integer form that the search works on.

Hosts and resources are positions in plain arrays. docs/internals/controllers.md gives the cost function in words.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scheduler.placement.table import Counts, Mask


@dataclass(frozen=True, eq=False)
class WaiterMember:
    count: int
    demand: Counts
    """Of one instance, by resource."""
    eligible: Mask
    """By host. It need not take room into account. Members that share the array are prepared once."""
    slots: Counts | None = None
    """The most instances of this member that each host may take."""


@dataclass(frozen=True, eq=False)
class Waiter:
    """A set that starts whole or not at all."""

    members: Sequence[WaiterMember]
    priority: int = 0
    age_seconds: float = 0.0
    required: bool = False
    """Never given up for a waiter that is not required, or for any number of later ones."""
    labs: Counts | None = None
    """A code for each host, negative for none. The set stays on hosts of one code."""
    soft_lab: bool = False
    """The set may span labs, and use hosts without one, at a cost."""
    apart: bool = False
    """No two of its instances share a host."""


@dataclass(frozen=True, eq=False)
class MatchingProblem:
    resources: Sequence[str]
    free: Counts
    """By host and resource; and likewise the capacity."""
    capacity: Counts
    waiters: Sequence[Waiter]
    """In queue order."""


class Match(NamedTuple):
    host: int
    member: int
    instances: int


Assignment = Sequence[Sequence[Match] | None]
"""For each waiter its matches, or None if it goes on waiting."""


WHOLE = 1_000_000
"""Waste and scarcity are counted in millionths, so that sums are exact."""

_WASTE_WEIGHTS = {"memory": 1.0, "disk": 1.0}
_OTHER_WASTE_WEIGHT = 0.25

Kind = tuple[bytes, int, int]


class Cost(NamedTuple):
    """The cost of an assignment.

    Lower is better, and a field counts only between assignments that tie on all before it.
    """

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


def kind_of(member: WaiterMember) -> Kind:
    """Equal for members that fit the same hosts in the same way."""
    return member.demand.tobytes(), id(member.eligible), id(member.slots)


def lab_codes(labs: Counts) -> Counts:
    """A host without a lab counts as a lab of its own."""
    return np.where(labs < 0, -1 - np.arange(len(labs)), labs)


class CostTerms:
    """The terms of the cost function for one problem."""

    def __init__(self, problem: MatchingProblem) -> None:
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
        for position, (waiter, matches) in enumerate(zip(waiters, assignment, strict=True)):
            if matches is None:
                left[self.tiers[position]] += 1
                age += whole_seconds(waiter)
                order += len(waiters) - position
                continue
            hosts = [matched.host for matched in matches]
            used.update(hosts)
            fit += sum(matched.instances * int(self.scarcity[matched.host]) for matched in matches) - self.filling(
                waiter
            )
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


def _tiers(problem: MatchingProblem) -> list[int]:
    keys = [(0, at) if waiter.required else (1, -waiter.priority) for at, waiter in enumerate(problem.waiters)]
    tier_of = {key: tier for tier, key in enumerate(sorted(set(keys)))}
    return [tier_of[key] for key in keys]


def _fitting(problem: MatchingProblem) -> dict[Kind, Mask]:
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


Hosts = int
EVERYWHERE: Hosts = -1


def lowest(hosts: Hosts) -> int:
    return (hosts & -hosts).bit_length() - 1


def each(hosts: Hosts) -> Iterator[int]:
    while hosts:
        bit = hosts & -hosts
        hosts ^= bit
        yield bit.bit_length() - 1


def _bits(mask: Mask) -> Hosts:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


class Labs:
    def __init__(self, codes: Counts) -> None:
        self._codes = codes
        self._hosts: dict[int, Hosts] = {}
        self.labelled = _bits(codes >= 0)

    def placement_context(self, host: int) -> Hosts:
        """All the hosts in this one's lab."""
        code = self._codes.item(host)
        if code not in self._hosts:
            self._hosts[code] = _bits(self._codes == code)
        return self._hosts[code]

    def among(self, hosts: Hosts) -> Iterator[Hosts]:
        """The labs that these hosts are in, from that of the cheapest."""
        while hosts:
            lab = self.placement_context(lowest(hosts))
            hosts &= ~lab
            yield lab


@dataclass(eq=False, slots=True)
class Gang:
    """A waiter that may be able to start."""

    position: int
    tier: int
    apart: bool
    labs: Labs | None
    soft_lab: bool
    parts: list["GangMember"] = field(default_factory=list)
    """Those with the fewest hosts first."""
    reach: Hosts = 0
    """Hosts that fit any part."""
    size: float = 0.0
    """Roughly how many hosts it fills."""
    value: int = 0
    """What starting it takes off the cost."""


@dataclass(eq=False, slots=True)
class GangMember:
    """A member."""

    gang: Gang
    member: int
    count: int
    shape: int
    """The same for equal demands."""
    demand: int
    hosts: Hosts
    slots: Counts | None
    """By the problem's own numbering."""


class PackedProblem:
    """A problem packed into Python integers, so that a step of the search is an operation or two.

    A set of hosts is an integer with a bit for each. Hosts are numbered cheapest first, so the lowest bit is the best.
    A host's room is one integer too, with a field for each resource and a guard bit above each field: subtracting a
    demand clears a guard exactly if that resource runs out. The cost is one integer that orders as `Cost` does.
    """

    def __init__(self, problem: MatchingProblem) -> None:
        tariff = self._tariff = CostTerms(problem)
        useful = np.zeros(len(problem.free), np.bool_)
        for mask in tariff.fitting.values():
            useful |= mask
        rows = np.flatnonzero(useful)
        self._rows = rows[np.argsort((tariff.opening + tariff.scarcity)[rows], kind="stable")]
        self.rows: list[int] = self._rows.tolist()
        """Each host's place in the problem."""
        self.opening: list[int] = tariff.opening[self._rows].tolist()
        self.scarcity: list[int] = tariff.scarcity[self._rows].tolist()
        self._free = problem.free[self._rows]
        self._widths = [most.bit_length() + 1 for most in self._free.max(axis=0, initial=0).tolist()]
        self.guards = self._packed([1 << (width - 1) for width in self._widths])
        self._hosts: dict[Kind, Hosts] = {}
        self._shapes: dict[bytes, tuple[int, int, float]] = {}
        self._labs: dict[int, Labs] = {}
        self._typical = (self._free.sum(axis=0, dtype=float) / (self._free > 0).sum(axis=0).clip(1)).tolist()
        self.gangs = [gang for at, waiter in enumerate(problem.waiters) if (gang := self._gang(at, waiter))]
        self.shapes, self.kinds = len(self._shapes), len(tariff.fitting)
        self.split_cost = self._set_values(problem)

    def room(self, host: int) -> int:
        return self._packed(self._free[host].tolist()) | self.guards

    def _packed(self, amounts: list[int]) -> int:
        packed = 0
        for amount, width in zip(amounts, self._widths, strict=True):
            packed = packed << width | amount
        return packed

    def _gang(self, position: int, waiter: Waiter) -> Gang | None:
        gang = Gang(position, self._tariff.tiers[position], waiter.apart, None, waiter.soft_lab)
        allowed = EVERYWHERE
        if waiter.labs is not None:
            if id(waiter.labs) not in self._labs:
                self._labs[id(waiter.labs)] = Labs(lab_codes(waiter.labs)[self._rows])
            labs = self._labs[id(waiter.labs)]
            allowed = EVERYWHERE if waiter.soft_lab else labs.labelled
            gang.labs = labs if sum(member.count for member in waiter.members) > 1 else None
        for index, member in enumerate(waiter.members):
            if not (hosts := self._fitting(member) & allowed):
                return None
            shape, demand, share = self._shape(member)
            gang.parts.append(GangMember(gang, index, member.count, shape, demand, hosts, member.slots))
            gang.reach |= hosts
            gang.size += member.count * share
        gang.parts.sort(key=lambda part: part.hosts.bit_count())
        return gang

    def _fitting(self, member: WaiterMember) -> Hosts:
        if (kind := kind_of(member)) not in self._hosts:
            self._hosts[kind] = _bits(self._tariff.fitting[kind].take(self._rows))
        return self._hosts[kind]

    def _shape(self, member: WaiterMember) -> tuple[int, int, float]:
        if (key := member.demand.tobytes()) not in self._shapes:
            amounts = member.demand.tolist()
            shares = (amount / room for amount, room in zip(amounts, self._typical, strict=True) if amount)
            self._shapes[key] = len(self._shapes), self._packed(amounts), min(max(shares, default=0.0), 1.0)
        return self._shapes[key]

    def _set_values(self, problem: MatchingProblem) -> int:
        """Gives each field of the cost a unit above all that the later ones can add up to. Returns that of a split."""
        waiters = [problem.waiters[gang.position] for gang in self.gangs]
        fillings = [self._tariff.filling(waiter) for waiter in waiters]
        instances = sum(part.count for gang in self.gangs for part in gang.parts)
        order_unit = sum(self.opening) + sum(fillings) + instances * max(self.scarcity, default=0) + 1
        age_unit = order_unit * (len(problem.waiters) ** 2 + 1)
        split_unit = age_unit * (sum(map(whole_seconds, waiters)) + 1)
        unit, tier_units = split_unit * (instances + 1), {}
        for tier, size in sorted(Counter(gang.tier for gang in self.gangs).items(), reverse=True):
            tier_units[tier] = unit
            unit *= size + 1
        for gang, waiter, filling in zip(self.gangs, waiters, fillings, strict=True):
            ahead = len(problem.waiters) - gang.position
            gang.value = tier_units[gang.tier] + whole_seconds(waiter) * age_unit + ahead * order_unit + filling
        return split_unit
