"""The host table: a shard's resources and labels as NumPy columns."""

from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from scheduler.model.amounts import CELL_RESOURCES, GPU, GPU_MEMORY, WHOLE
from scheduler.model.calendar import Calendar
from scheduler.model.hosts import CORDONED, HOST_LABEL, READY, Host, HostSpec
from scheduler.model.selectors import (
    COMPARISONS,
    TAINT_LABELS,
    Requirement,
    Selector,
    named_units,
    taints_in,
    tolerations,
)
from scheduler.placement.devices import free_shares
from scheduler.placement.pack_score import Packer

Mask = NDArray[np.bool_]
Counts = NDArray[np.int64]
Scores = NDArray[np.float64]

_Key = Selector | str | tuple[str, Selector]

_CACHED_SELECTORS = 256
_FIRST_ROWS = 64


class LabelColumn:
    """One label's values as integer codes. Code 0 means that the host lacks the label."""

    def __init__(self, rows: int) -> None:
        self.codes = np.zeros(rows, np.int32)
        self.values: list[str | None] = [None]
        self.code_of: dict[str, int] = {}
        self._users = [0]
        self._unused: list[int] = []

    def set(self, row: int, value: str) -> None:
        code = self.code_of.get(value)
        if code is None:
            if not self._unused:
                self._unused.append(len(self.values))
                self.values.append(None)
                self._users.append(0)
            code = self.code_of[value] = self._unused.pop()
            self.values[code] = value
        self._users[code] += 1
        self.codes[row] = code

    def clear(self, row: int, value: str) -> None:
        code = self.code_of[value]
        self.codes[row] = 0
        self._users[code] -= 1
        if not self._users[code]:
            del self.code_of[value]
            self.values[code] = None
            self._unused.append(code)

    def accepted(self, term: Requirement) -> Mask:
        if term.operator in COMPARISONS:
            by_code = np.array([term.accepts(value) for value in self.values])
        else:
            by_code = np.full(len(self.values), term.operator in ("notin", "exists"))
            by_code[[self.code_of[value] for value in term.values if value in self.code_of]] = term.operator == "in"
            by_code[0] = term.accepts(None)
        accepted: Mask = by_code[self.codes]
        return accepted


class Labels:
    """What selectors test, as columns, so that a selector is a few array operations."""

    def __init__(self, rows: int) -> None:
        self.columns: dict[str, LabelColumn] = {}
        self.version = 0
        """Rises whenever a host comes, goes or is described anew."""
        self._rows = rows
        self._masks: dict[_Key, Mask] = {}
        self._amounts: dict[str, Counts] = {}
        """Each host's own amount of each resource, before `reserved` and overcommit."""
        self._rows_with_image: dict[str, set[int]] = {}
        self._tainted = 0

    def grow(self, rows: int) -> None:
        for column in self.columns.values():
            column.codes = np.pad(column.codes, (0, rows - self._rows))
        self._amounts = {name: np.pad(column, (0, rows - self._rows)) for name, column in self._amounts.items()}
        self._rows = rows
        self._changed()

    def add(self, row: int, spec: HostSpec) -> None:
        for key, value in {**spec.labels, HOST_LABEL: spec.name}.items():
            if key not in self.columns:
                self.columns[key] = LabelColumn(self._rows)
            self.columns[key].set(row, value)
        for resource, amount in spec.resources.items():
            if resource not in self._amounts:
                self._amounts[resource] = np.zeros(self._rows, np.int64)
            self._amounts[resource][row] = amount
        for image in spec.images:
            self._rows_with_image.setdefault(image, set()).add(row)
        self._tainted += bool(taints_in(spec.labels))
        self._changed()

    def remove(self, row: int, spec: HostSpec) -> None:
        for key, value in {**spec.labels, HOST_LABEL: spec.name}.items():
            self.columns[key].clear(row, value)
            if not self.columns[key].code_of:
                del self.columns[key]
        for resource in spec.resources:
            self._amounts[resource][row] = 0
        for image in spec.images:
            self._rows_with_image[image].remove(row)
            if not self._rows_with_image[image]:
                del self._rows_with_image[image]
        self._tainted -= bool(taints_in(spec.labels))
        self._changed()

    def forget(self, resource: str) -> None:
        """No host has it any more."""
        del self._amounts[resource]

    def codes(self, label: str) -> NDArray[np.int32]:
        """Each row's code for its value of the label; 0 if it has none."""
        column = self.columns.get(label)
        return column.codes if column else np.zeros(self._rows, np.int32)

    def values(self, label: str) -> Sequence[str | None]:
        """By code."""
        column = self.columns.get(label)
        return column.values if column else [None]

    def matching(self, selector: Selector) -> Mask:
        """Shared between callers, who must not change it. Empty rows may match."""
        mask = self._masks.get(selector)
        if mask is None:
            self._remember(selector, mask := self._meeting_all(selector))
        return mask

    def _meeting_all(self, selector: Selector) -> Mask:
        mask = np.ones(self._rows, np.bool_)
        for term in selector:
            mask &= self._meeting(term)
        return mask

    def _meeting(self, term: Requirement) -> Mask | bool:
        if term.branches:
            return reduce(np.logical_or, map(self._meeting_all, term.branches))
        column = self.columns.get(term.key)
        if not (resource := term.resource):
            return column.accepted(term) if column else term.accepts(None)
        by_amount = self._meeting_by_amount(term, resource)
        return np.where(column.codes > 0, column.accepted(term), by_amount) if column else by_amount

    def _meeting_by_amount(self, term: Requirement, resource: str) -> Mask | bool:
        amounts, named = self._amounts.get(resource), named_units(term)
        if amounts is None:
            return term.accepts_units(0)
        if isinstance(named, range):
            return (amounts >= named.start) & (amounts < named.stop)
        return np.isin(amounts, list(named), invert=term.operator == "notin")

    def tolerated(self, where: Selector) -> Mask | None:
        """The hosts whose taints do not keep this `where` away; None if no host has a taint. Shared like `matching`."""
        if not self._tainted:
            return None
        mask = self._masks.get(("tolerated", where))
        if mask is None:
            mask = np.zeros(self._rows, np.bool_)
            for asked, hosts in tolerations(where, self.matching).items():
                mask |= reduce(np.logical_and, map(self._without_taint, TAINT_LABELS.keys() - asked), hosts)
            self._remember(("tolerated", where), mask)
        return mask

    def _without_taint(self, key: str) -> Mask:
        harmless, codes = TAINT_LABELS[key], self.codes(key)
        clean: Mask = codes == 0
        return clean | self.matching((Requirement(key, "in", (harmless,)),)) if harmless else clean

    def taking(self, where: Selector) -> Mask:
        """The hosts on which a member with this `where` may arrive. Shared like `matching`."""
        tolerated = self.tolerated(where)
        return self.matching(where) if tolerated is None else self.matching(where) & tolerated

    def having_image(self, image: str) -> Mask:
        mask = self._masks.get(image)
        if mask is None:
            mask = np.zeros(self._rows, np.bool_)
            mask[list(self._rows_with_image.get(image, ()))] = True
            self._remember(image, mask)
        return mask

    def _changed(self) -> None:
        self._masks.clear()
        self.version += 1

    def _remember(self, key: _Key, mask: Mask) -> None:
        if len(self._masks) >= _CACHED_SELECTORS:
            self._masks.clear()
        self._masks[key] = mask


class ResourceColumn:
    def __init__(self, rows: int) -> None:
        self.capacity: Counts = np.zeros(rows, np.int64)
        self.ceiling: Counts = np.zeros(rows, np.int64)
        """The most that one instance could get on the empty host."""
        self.free: Counts = np.zeros(rows, np.int64)
        self.usable: Counts = np.zeros(rows, np.int64)
        """The most that one instance can get now."""
        self.hosts = 0
        self.weight = 0.0

    def grow(self, extra: int) -> None:
        self.capacity, self.ceiling, self.free, self.usable = (
            np.pad(array, (0, extra)) for array in (self.capacity, self.ceiling, self.free, self.usable)
        )


class HostTable:
    """Hosts as one column for each resource. Rows are reused, and an empty row has nothing free."""

    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self.row_of: dict[str, int] = {}
        self.names: list[str] = [""] * _FIRST_ROWS
        self.columns: dict[str, ResourceColumn] = {}
        self.labels = Labels(_FIRST_ROWS)
        self.present: Mask = np.zeros(_FIRST_ROWS, np.bool_)
        self.ready: Mask = np.zeros(_FIRST_ROWS, np.bool_)
        self.unready: dict[str, Mask] = {CORDONED: np.zeros(_FIRST_ROWS, np.bool_)}
        """The hosts in each other state."""
        self.instances: Counts = np.zeros(_FIRST_ROWS, np.int64)
        self.exclusive_rows: set[int] = set()
        """The hosts that an instance has to itself. Their columns show only what it asked for."""
        self.device_shares: Counts = np.zeros((0, _FIRST_ROWS), np.int64)
        """What is free, by device and row; and likewise memory."""
        self.device_memory: Counts = np.zeros((0, _FIRST_ROWS), np.int64)
        self.device_ceiling: Counts = np.zeros(_FIRST_ROWS, np.int64)
        self.device_size: Counts = np.zeros(_FIRST_ROWS, np.int64)
        """The memory that each of a host's devices can give in all."""
        self.device_cells: Counts = np.zeros((0, _FIRST_ROWS), np.int64)
        """-1 where there is no device."""
        self.has_cells: Mask = np.zeros(_FIRST_ROWS, np.bool_)
        self.cell_free: Counts = np.zeros((0, len(CELL_RESOURCES), _FIRST_ROWS), np.int64)
        """By cell, resource and row, for hosts that describe cells; and likewise the ceiling, -1 for no cell."""
        self.cell_ceiling: Counts = np.zeros((0, len(CELL_RESOURCES), _FIRST_ROWS), np.int64)
        self.calendar: Calendar | None = None
        """The windows at the moment of a decision. Whoever keeps the table sets it before each."""
        self.changes = 0
        self.packer = Packer(self)
        self.watchers = [self.packer.touched]
        """Each gets the rows that are put or removed."""
        self._slack: Scores | None = None
        self._empty_rows = list(reversed(range(_FIRST_ROWS)))

    @property
    def slack(self) -> Scores:
        """Each host's free room: the sum over resources of its part of the largest host's capacity."""
        if self._slack is None:
            self._slack = np.zeros(len(self.names))
            for column in self.columns.values():
                column.weight = 1 / max(int(column.capacity.max()), 1)
                self._slack += column.free * column.weight
        return self._slack

    def mask_of(self, names: Iterable[str]) -> Mask:
        mask = np.zeros(len(self.names), np.bool_)
        mask[[self.row_of[name] for name in names if name in self.row_of]] = True
        return mask

    def put(self, host: Host) -> None:
        name = host.record.spec.name
        before = self.hosts.get(name)
        if before is None or before.record is not host.record:
            if before is not None:
                self.remove(name)
            self._describe(host)
        self.hosts[name] = host
        row = self.row_of[name]
        self._count(row, host)
        for watcher in self.watchers:
            watcher.add(row)
        self.changes += 1

    def remove(self, name: str) -> None:
        host = self.hosts.pop(name, None)
        if host is None:
            return
        row = self.row_of.pop(name)
        self.labels.remove(row, host.spec)
        for resource in host.spec.resources:
            column = self.columns[resource]
            column.capacity[row] = column.ceiling[row] = column.free[row] = column.usable[row] = 0
            column.hosts -= 1
            if not column.hosts:
                del self.columns[resource]
                self.labels.forget(resource)
        if host.record.state != READY:
            self.unready[host.record.state][row] = False
        self.present[row] = self.ready[row] = self.has_cells[row] = False
        self.cell_free[:, :, row], self.cell_ceiling[:, :, row], self.device_cells[:, row] = 0, -1, -1
        self.device_shares[:, row] = self.device_memory[:, row] = self.device_ceiling[row] = self.device_size[row] = 0
        self.names[row] = ""
        self.exclusive_rows.discard(row)
        self._empty_rows.append(row)
        self._slack, self.packer.redescribed = None, True
        for watcher in self.watchers:
            watcher.add(row)
        self.changes += 1

    def _describe(self, host: Host) -> None:
        if not self._empty_rows:
            self._grow()
        spec, row = host.spec, self._empty_rows.pop()
        self.row_of[spec.name], self.names[row] = row, spec.name
        ceiling = spec.ceiling
        for resource, capacity in spec.capacity.items():
            if resource not in self.columns:
                self.columns[resource] = ResourceColumn(len(self.names))
            column = self.columns[resource]
            column.capacity[row], column.ceiling[row] = capacity, min(ceiling[resource], capacity)
            column.hosts += 1
        if devices := spec.devices:
            self.device_shares, self.device_memory = (
                _widened(self.device_shares, devices),
                _widened(self.device_memory, devices),
            )
            self.device_cells = _widened(self.device_cells, devices, -1)
            self.device_ceiling[row], self.device_cells[:devices, row] = spec.device_ceiling, spec.device_cells
            self.device_size[row] = spec.device_memory
        if cells := len(spec.cells):
            self.cell_free, self.cell_ceiling = _widened(self.cell_free, cells), _widened(self.cell_ceiling, cells, -1)
            self.has_cells[row], self.cell_ceiling[:cells, :, row] = True, [cell.ceiling for cell in spec.cell_limits]
        self.labels.add(row, spec)
        self.present[row], self.ready[row] = True, host.record.state == READY
        if host.record.state != READY:
            self.unready.setdefault(host.record.state, np.zeros_like(self.ready))[row] = True
        self._slack, self.packer.redescribed = None, True

    def _count(self, row: int, host: Host) -> None:
        spec, used = host.record.spec, host.unavailable
        ceiling, slack = spec.ceiling, 0.0
        capacities = spec.capacity if spec.overcommit else ceiling
        for resource, capacity in capacities.items():
            column, most, free = self.columns[resource], ceiling[resource], capacity - used.get(resource, 0)
            column.free[row] = free = free if free > 0 else 0
            column.usable[row] = free if free < most else most
            slack += free * column.weight
        self.instances[row] = host.usage.instances
        if host.usage.exclusive:
            self.exclusive_rows.add(row)
        elif self.exclusive_rows:
            self.exclusive_rows.discard(row)
        if self._slack is not None:
            self._slack[row] = slack
        if devices := capacities.get(GPU, 0) // WHOLE:
            if GPU_MEMORY in capacities:
                self.device_shares[:devices, row], self.device_memory[:devices, row] = host.free_devices()
            else:
                self.device_shares[:devices, row] = free_shares(host, devices)
        if spec.cells:
            self.cell_free[: len(spec.cells), :, row] = host.free_cells()

    def _grow(self) -> None:
        rows = len(self.names)
        extra = max(rows // 4, _FIRST_ROWS)  # Every request pays for empty rows too.
        self.names += [""] * extra
        self._empty_rows = list(reversed(range(rows, rows + extra)))
        for column in self.columns.values():
            column.grow(extra)
        self.labels.grow(rows + extra)
        self.unready = {state: np.pad(hosts, (0, extra)) for state, hosts in self.unready.items()}
        of_devices = "device_ceiling", "device_size", "device_shares", "device_memory"
        for name in ("present", "ready", "has_cells", "instances", *of_devices):
            setattr(self, name, _lengthened(getattr(self, name), extra))
        self.cell_free, self.cell_ceiling = (
            _lengthened(self.cell_free, extra),
            _lengthened(self.cell_ceiling, extra, -1),
        )
        self.device_cells = _lengthened(self.device_cells, extra, -1)


def _lengthened(array: Counts, extra_rows: int, filler: int = 0) -> Counts:
    return np.concatenate([array, np.full((*array.shape[:-1], extra_rows), filler, array.dtype)], axis=-1)


def _widened(array: Counts, size: int, filler: int = 0) -> Counts:
    """With room for at least this many devices, or cells."""
    if size <= len(array):
        return array
    return np.concatenate([array, np.full((size - len(array), *array.shape[1:]), filler, array.dtype)])
