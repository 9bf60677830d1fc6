"""A shard's ready hosts, grouped by their free room. Hosts in one state are scored once, and the score never ages."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.hosts import READY, Host, HostRecord
from scheduler.seating import free_shares
from scheduler.selectors import Requirement, Selector
from scheduler.taints import taints_in

NO_STATE = -1

TAINTED = 1 << 40
"""A bit of a state, above those for the terms."""

_FIRST_STATES = 256
_VACANT_KEPT = 4_096  # Hosts tend to come back to a state, whose scores are then at hand.


@dataclass(frozen=True)
class Lens:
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
    def __init__(self, lens: Lens) -> None:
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
        new = self._number(self._key(row, host)) if host and host.record.state == READY else NO_STATE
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
        used, key = host.usage.amounts, [bits]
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
