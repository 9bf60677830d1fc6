"""A problem in the form that the search works on, where a step is an operation or two on Python integers.

A set of hosts is an integer with a bit for each. Hosts are numbered cheapest first, so the lowest bit is the best.
A host's room is one integer too, with a field for each resource and a guard bit above each field: subtracting a
demand clears a guard exactly if that resource runs out. The cost is one integer that orders as `Cost` does.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from coordinator.queue.matching.cost import Kind, Tariff, kind_of, lab_codes, whole_seconds
from coordinator.queue.matching.problem import Member, Problem, Waiter
from scheduler.labels import Mask
from scheduler.table import Counts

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

    def around(self, host: int) -> Hosts:
        """All the hosts in this one's lab."""
        code = self._codes.item(host)
        if code not in self._hosts:
            self._hosts[code] = _bits(self._codes == code)
        return self._hosts[code]

    def among(self, hosts: Hosts) -> Iterator[Hosts]:
        """The labs that these hosts are in, from that of the cheapest."""
        while hosts:
            lab = self.around(lowest(hosts))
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
    parts: list["Part"] = field(default_factory=list)
    """Those with the fewest hosts first."""
    reach: Hosts = 0
    """Hosts that fit any part."""
    size: float = 0.0
    """Roughly how many hosts it fills."""
    value: int = 0
    """What starting it takes off the cost."""


@dataclass(eq=False, slots=True)
class Part:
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


class Layout:
    def __init__(self, problem: Problem) -> None:
        tariff = self._tariff = Tariff(problem)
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
            gang.parts.append(Part(gang, index, member.count, shape, demand, hosts, member.slots))
            gang.reach |= hosts
            gang.size += member.count * share
        gang.parts.sort(key=lambda part: part.hosts.bit_count())
        return gang

    def _fitting(self, member: Member) -> Hosts:
        if (kind := kind_of(member)) not in self._hosts:
            self._hosts[kind] = _bits(self._tariff.fitting[kind].take(self._rows))
        return self._hosts[kind]

    def _shape(self, member: Member) -> tuple[int, int, float]:
        if (key := member.demand.tobytes()) not in self._shapes:
            amounts = member.demand.tolist()
            shares = (amount / room for amount, room in zip(amounts, self._typical, strict=True) if amount)
            self._shapes[key] = len(self._shapes), self._packed(amounts), min(max(shares, default=0.0), 1.0)
        return self._shapes[key]

    def _set_values(self, problem: Problem) -> int:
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
