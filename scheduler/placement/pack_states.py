"""The inputs of the `pack` score: host states, the recent mix of shapes, and the worth of free devices."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.model.amounts import GPU, WHOLE
from scheduler.model.hosts import READY, Host, HostRecord
from scheduler.model.requests import DeviceNeed, Member
from scheduler.model.selectors import Requirement, Selector, leaves, taints_in
from scheduler.placement.devices import free_shares

NO_STATE = -1

TAINTED, HAS_GPUS = 1 << 40, 1 << 41
"""Bits of a state, above those for the terms."""

_FIRST_STATES = 256
_VACANT_KEPT = 4_096  # Hosts tend to come back to a state, whose scores are then at hand.


@dataclass(frozen=True)
class StateEncoder:
    """What tells states apart. A state is a row of integers: terms met, free amounts, free shares in rising order."""

    resources: tuple[str, ...] = ()
    devices: int = 0
    terms: tuple[Requirement, ...] = ()

    def bits(self, where: Selector) -> int:
        """A bit for each term of `where` that states keep track of."""
        return sum(1 << index for index, term in enumerate(self.terms) if term in where)

    @property
    def amount_columns(self) -> slice:
        return slice(1, 1 + len(self.resources))

    @property
    def width(self) -> int:
        return 1 + len(self.resources) + self.devices


class _Kind(NamedTuple):
    """What a host's description adds to its state."""

    bits: int
    capacity: tuple[tuple[str, int], ...]
    devices: int


class States:
    """A shard's ready hosts, grouped by their free room. A state is scored once, and its score never ages."""

    def __init__(self, lens: StateEncoder) -> None:
        self.lens = lens
        self.values: NDArray[np.int64] = np.zeros((_FIRST_STATES, lens.width), np.int64)
        self.vacancy: NDArray[np.float32] = np.full(_FIRST_STATES, np.inf, np.float32)
        """0 for a state that some host is in, so that adding it to scores hides the others."""
        self.keys: list[tuple[int, ...]] = []
        """The same as `values`, for use without NumPy."""
        self.rows: list[list[int]] = []
        """The table's rows in each state."""
        self.of_row: NDArray[np.int32] = np.zeros(0, np.int32)
        self.reused: list[int] = []
        """Numbers that now stand for another state. Whoever keeps scores empties this."""
        self._numbers: dict[tuple[int, ...], int] = {}
        self._vacant: OrderedDict[int, None] = OrderedDict()
        self._places: list[int] = []
        self._records: list[HostRecord | None] = []
        self._kinds: list[_Kind] = []

    def cover(self, rows: int) -> None:
        if extra := rows - len(self.of_row):
            self.of_row = np.pad(self.of_row, (0, extra), constant_values=NO_STATE)
            self._places += [0] * extra
            self._records += [None] * extra
            self._kinds += [_Kind(0, (), 0)] * extra

    def update(self, row: int, host: Host | None) -> None:
        old = self.of_row.item(row)
        is_open = host is not None and host.record.state == READY and not host.usage.exclusive
        new = self._number(self._key(row, host)) if host and is_open else NO_STATE
        if new == old:
            return
        self.of_row[row] = new
        if old != NO_STATE:
            rows, place = self.rows[old], self._places[row]
            rows[place] = last = rows[-1]
            self._places[last] = place
            rows.pop()
            if not rows:
                self.vacancy[old], self._vacant[old] = np.inf, None
        if new != NO_STATE:
            rows = self.rows[new]
            if not rows:
                self.vacancy[new] = 0
                self._vacant.pop(new, None)
            self._places[row] = len(rows)
            rows.append(row)

    def _key(self, row: int, host: Host) -> tuple[int, ...]:
        if self._records[row] is not host.record:
            self._describe(row, host.record)
        bits, capacity, devices = self._kinds[row]
        used, key = host.unavailable, [bits]
        for resource, amount in capacity:
            free = amount - used.get(resource, 0)
            key.append(free if free > 0 else 0)
        if width := self.lens.devices:
            key += [0] * (width - devices)
            key += sorted(free_shares(host, devices))
        return tuple(key)

    def _describe(self, row: int, record: HostRecord) -> None:
        spec, lens = record.spec, self.lens
        bits = sum(1 << n for n, term in enumerate(lens.terms) if spec.matches((term,))) if lens.terms else 0
        bits |= TAINTED if taints_in(spec.labels) else 0
        bits |= HAS_GPUS if spec.devices else 0
        capacity = spec.capacity
        kind = _Kind(bits, tuple([(resource, capacity.get(resource, 0)) for resource in lens.resources]), spec.devices)
        neighbour = self._kinds[(row + 1) % len(self._kinds)]  # Most hosts are alike, and can share one.
        self._records[row], self._kinds[row] = record, neighbour if neighbour == kind else kind

    def _number(self, key: tuple[int, ...]) -> int:
        number = self._numbers.get(key)
        if number is not None:
            return number
        if len(self._vacant) > _VACANT_KEPT:
            number, _ = self._vacant.popitem(last=False)
            del self._numbers[self.keys[number]]
            self.keys[number] = key
            self.reused.append(number)
        else:
            number = len(self.keys)
            self.keys.append(key)
            self.rows.append([])
            if number == len(self.values):
                self.values = np.pad(self.values, ((0, number), (0, 0)))
                self.vacancy = np.pad(self.vacancy, (0, number), constant_values=np.inf)
        self._numbers[key], self.values[number] = number, key
        return number


Shape = tuple[tuple[tuple[str, int], ...], Selector]
"""An instance's amounts and its `where`."""

_MOST_SHAPES = 1_024
_MOST_SELECTOR_VALUES = 64
_LONGEST_INTERVAL = 16_384
_REMEMBERED = 2 * _LONGEST_INTERVAL


def shape_of(member: Member) -> Shape:
    return tuple(member.resources.items()), member.where


class Mix:
    """The shapes that a shard has placed lately, and how often. Bounded, and in memory only."""

    def __init__(self) -> None:
        self.counts: dict[Shape, float] = {}
        self._seen = 0
        self._next_revision = 1

    def add(self, member: Member) -> bool:
        """Also says whether it is time to look at the mix again, which is ever more rarely so."""
        amounts, where = shape_of(member)
        if where and sum(1 + len(term.values) for term in leaves(where)) > _MOST_SELECTOR_VALUES:
            where = ()
        shape = amounts, where
        if shape not in self.counts and len(self.counts) >= _MOST_SHAPES:
            self.counts = dict(sorted(self.counts.items(), key=lambda item: -item[1])[: _MOST_SHAPES // 2])
        self.counts[shape] = self.counts.get(shape, 0) + member.count
        self._seen += 1
        if self._seen < self._next_revision:
            return False
        self._next_revision += min(self._seen // 2 + 1, _LONGEST_INTERVAL)
        if self._seen > _REMEMBERED:
            self.counts = {shape: count / 2 for shape, count in self.counts.items() if count >= 1}
        return True

    def common_terms(self, most: int) -> tuple[Requirement, ...]:
        """The terms of `where` that recur most."""
        uses = Counter[Requirement]()
        for (_, where), count in self.counts.items():
            for term in where:
                uses[term] += round(count)
        return tuple(term for term, count in uses.most_common(most) if count > 1)


# What a host's free devices are worth to the instances still to come, if they resemble those seen so far.
#
# The worth has two parts. The next instance can use the free shares that are large enough for it, on a host where it
# fits at all; this is the measure of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023). And the instances after
# it can use only as many devices as the host's other resources will feed, at the mix's average demand.

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]

_MOST_SHAPES_WEIGHED = 64
_LONG_RUN = 0.25  # The weight of the second part, beside 1 for the first.
_NOTABLE_DRIFT = 0.05


class DeviceWorth:
    """What a host's free devices are worth to future instances, if they resemble those seen so far."""

    def __init__(self, lens: StateEncoder, counts: Mapping[Shape, float], empty: Integers) -> None:
        """`counts` has only shapes with devices. `empty` has the states of some hosts, were they empty."""
        self.lens = lens
        shapes = sorted(counts, key=lambda shape: -counts[shape] * dict(shape[0])[GPU])[:_MOST_SHAPES_WEIGHED]
        demands = np.array([demand_of(lens, shape) for shape in shapes])
        seen = np.array([counts[shape] for shape in shapes])
        gpu = lens.resources.index(GPU)
        self._demands = np.ascontiguousarray(demands.T)[:, None, :]
        self._bits = np.array([lens.bits(where) for _, where in shapes])
        self._wanted = demands[:, gpu].astype(np.float32)
        levels = np.arange(WHOLE + 1, dtype=np.float32)[:, None]
        self._usable: Floats = levels * (levels >= np.minimum(self._wanted, WHOLE))
        """By a device's free share and by shape."""

        # A shape that few hosts can ever take has the more to lose on each of them.
        amounts = empty[:, lens.amount_columns]
        supply = amounts[:, gpu] @ self._fitting(empty[:, 0], amounts)
        weights = seen * (supply > 0) / np.maximum(supply, 1)
        self._weights: Floats = (weights / (weights.sum() or 1)).astype(np.float32)
        self._by_shape = dict(zip(shapes, self._weights.tolist(), strict=True))

        # A resource that most instances do without sets no bound on a host that lacks it.
        total_demand = seen @ demands
        self._feeds = _LONG_RUN * total_demand[gpu] / np.maximum(total_demand, 1)
        self._optional = np.where(seen @ (demands > 0) > seen.sum() / 2, 0, np.inf)

    def resembles(self, other: "DeviceWorth") -> bool:
        mine, theirs = self._by_shape, other._by_shape
        if self.lens != other.lens or mine.keys() != theirs.keys():
            return False
        return sum(abs(weight - theirs[shape]) for shape, weight in mine.items()) < _NOTABLE_DRIFT

    def loss(self, states: Integers, demand: Integers, need: DeviceNeed | None) -> tuple[Floats, Integers | None]:
        """The worth that an instance takes from states that it fits; for a share, also the best device's free share."""
        count, columns = len(states), self.lens.amount_columns
        both = np.concatenate((states, states))
        amounts, shares = both[:, columns], states[:, columns.stop :]
        amounts[count:] -= demand
        weights = self._fitting(both[:, 0], amounts) * self._weights
        long_run = (amounts * self._feeds + self._optional).min(axis=1)
        by_device = self._usable.take(shares.T, axis=0, mode="clip")
        usable = by_device.sum(axis=0)
        lost = self._worth(usable, weights[:count]) + long_run[:count] - long_run[count:]
        if need is None or need.share == WHOLE:
            return lost - self._worth(usable - WHOLE * need.count if need else usable, weights[count:]), None
        left = shares.T - need.share
        options = self._worth(self._usable.take(left, axis=0, mode="clip") - by_device + usable, weights[count:])
        options[left < 0] = -np.inf
        # Shares rise, so the tightest device wins among equals.
        return lost - options.max(axis=0), shares[np.arange(count), options.argmax(axis=0)]

    def _fitting(self, bits: Integers, amounts: Integers) -> NDArray[np.bool_]:
        """By state and shape, leaving aside how the free shares lie on the devices."""
        fits: NDArray[np.bool_] = np.logical_and.reduce(amounts.T[:, :, None] >= self._demands)
        if self.lens.terms:
            fits &= (bits[:, None] & self._bits) == self._bits
        return fits

    def _worth(self, usable: Floats, weights: Floats) -> Floats:
        worth: Floats = np.vecdot(usable * (usable >= self._wanted), weights)
        return worth


def demand_of(lens: StateEncoder, shape: Shape) -> Integers:
    amounts = dict(shape[0])
    return np.array([amounts.get(resource, 0) for resource in lens.resources], np.int64)
