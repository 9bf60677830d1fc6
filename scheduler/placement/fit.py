"""Feasibility: which hosts can take a member's instances, how many, and why the others cannot. Vectorised."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
from msgspec import Struct

from scheduler.model import limits
from scheduler.model.amounts import GPU, GPU_MEMORY
from scheduler.model.hosts import NUMA
from scheduler.model.requests import DeviceNeed, Member
from scheduler.model.selectors import TAINT
from scheduler.placement.table import Counts, HostTable, Mask

EXCLUSIVE = "exclusive"
"""The reason for a host that an instance has to itself; for an exclusive member, also for one that is not empty."""


@dataclass(frozen=True)
class FeasibilityMask:
    """What a member needs of a host beyond its own fields."""

    further: tuple[tuple[str, Mask], ...] = ()
    """Causes, each with the hosts that pass it now."""
    ever: tuple[Mask, ...] = ()
    """Masks that a host would have to pass even if the whole cluster were empty."""
    ready: Mask | None = None
    """In place of the table's, to ask what would happen after an uncordon."""
    first: tuple[tuple[str, Mask], ...] = ()
    """Causes that are reported before the resources."""

    @property
    def passing(self) -> Mask | None:
        """The hosts that no cause rules out; None if there is no cause."""
        masks = [mask for _, mask in (*self.first, *self.further)]
        return reduce(np.logical_and, masks) if masks else None


NO_MASK = FeasibilityMask()


class Tally(Struct, frozen=True, array_like=True):
    """What some hosts can do for one member."""

    slots: int = 0
    """How many instances fit now, leaving aside the rules between them and the size of pools."""
    possible: bool = False
    """Whether one would fit if every host were empty and uncordoned."""
    reasons: dict[str, int] = {}
    """Hosts that take none, each under its first cause."""


def total(tallies: Iterable[Tally]) -> Tally:
    slots, possible, reasons = 0, False, Counter[str]()
    for each in tallies:
        slots, possible = slots + each.slots, possible or each.possible
        reasons.update(each.reasons)
    return Tally(slots, possible, dict(reasons))


def tests(table: HostTable, member: Member, feasibility: FeasibilityMask = NO_MASK) -> Iterator[tuple[str, Mask]]:
    """Each cause that can rule a host out, in the order of reporting, with the hosts that pass it."""
    if member.where:
        yield "where", table.labels.matching(member.where)
    if (tolerated := table.labels.tolerated(member.where)) is not None:
        yield TAINT, tolerated
    ready = table.ready if feasibility.ready is None else feasibility.ready
    for state, hosts in table.unready.items():
        yield state, ready | ~hosts
    yield from feasibility.first
    if member.exclusive or table.exclusive_rows:
        yield EXCLUSIVE, may_join(table, member, table.instances)
    for resource, amount in member.resources.items():
        column = table.columns.get(resource)
        passing = column.usable >= amount if column else np.zeros_like(table.ready)
        if resource in (GPU, GPU_MEMORY) and (need := member.device_need):
            memory = need.memory if resource == GPU_MEMORY else 0
            passing &= _on_devices(table, DeviceNeed(need.count, need.share, memory)).sum(axis=0) >= need.count
        yield f"resource:{resource}", passing
    if member.cells:
        yield NUMA, _cell_slots(table, member) > 0
    yield from feasibility.further


def may_join(table: HostTable, member: Member, instances: Counts) -> Mask:
    """The hosts where exclusive use does not keep the member out, if each has so many of its instances left."""
    if member.exclusive:
        empty: Mask = instances == 0
        return empty
    mask, rows = np.ones_like(table.present), np.fromiter(table.exclusive_rows, np.intp)
    mask[rows] = instances[rows] == 0
    return mask


def fitting(table: HostTable, member: Member, feasibility: FeasibilityMask = NO_MASK) -> Mask:
    """The hosts that can take one instance."""
    mask = table.present.copy()
    for _, passing in tests(table, member, feasibility):
        mask &= passing
    return mask


def slots(table: HostTable, member: Member, mask: Mask, most: int = limits.INSTANCES) -> Counts:
    """How many instances each host can take. `mask` is `fitting`, or a part of it."""
    counts = mask * np.int64(min(most, 1) if member.exclusive else most)
    if mask.any():
        for resource, amount in member.resources.items():
            np.minimum(counts, table.columns[resource].free // amount, out=counts)
        if member.cells:
            np.minimum(counts, _cell_slots(table, member, most), out=counts)
        if need := member.device_need:
            np.minimum(counts, _on_devices(table, need).sum(axis=0) // need.count, out=counts)
    return counts


def possible(table: HostTable, member: Member, feasibility: FeasibilityMask = NO_MASK) -> Mask:
    """The hosts that could take one instance if they were empty and uncordoned."""
    mask = table.present & table.labels.taking(member.where)
    for resource, amount in member.resources.items():
        column = table.columns.get(resource)
        mask &= column.ceiling >= amount if column else False
    if need := member.device_need:
        mask &= table.device_ceiling >= need.memory
    if member.cells:
        large_enough = _large_cells(table, member)
        if need:
            large_enough &= _by_cell(table, table.device_cells >= 0) >= need.count // member.cells
        mask &= np.where(table.has_cells, large_enough.sum(axis=0), 1) >= member.cells
    for passing in feasibility.ever:
        mask &= passing
    return mask


def survey(table: HostTable, member: Member, feasibility: FeasibilityMask = NO_MASK) -> tuple[Tally, Counts]:
    """The tally, and each host's slots."""
    mask, reasons = table.present.copy(), dict[str, int]()
    for cause, passing in tests(table, member, feasibility):
        if ruled_out := int(np.count_nonzero(mask & ~passing)):
            reasons[cause] = reasons.get(cause, 0) + ruled_out
        mask &= passing
    counts = slots(table, member, mask)
    now = int(counts.sum())
    return Tally(now, now > 0 or bool(possible(table, member, feasibility).any()), reasons), counts


def tally(table: HostTable, member: Member, feasibility: FeasibilityMask = NO_MASK) -> Tally:
    return survey(table, member, feasibility)[0]


def _on_devices(table: HostTable, need: DeviceNeed) -> Counts:
    """How many times each device can meet the need, by device and row."""
    each = table.device_shares // need.share
    if need.memory:
        each = np.minimum(each, table.device_memory // need.memory) * (table.device_ceiling >= need.memory)
    return each


def _by_cell(table: HostTable, by_device: Counts | Mask) -> Counts:
    sums = np.zeros((len(table.cell_free), len(table.names)), np.int64)
    for cell, row in enumerate(sums):
        by_device.sum(axis=0, where=table.device_cells == cell, out=row)
    return sums


def _large_cells(table: HostTable, member: Member) -> Mask:
    large: Mask = np.all(table.cell_ceiling >= np.array(member.cell_part)[:, None], axis=1)
    return large


def _cell_slots(table: HostTable, member: Member, most: int = limits.INSTANCES) -> Counts:
    span = member.cells
    each = _large_cells(table, member) * np.int64(most)
    for index, part in enumerate(member.cell_part):
        if part:
            np.minimum(each, table.cell_free[:, index] // part, out=each)
    if need := member.device_need:
        np.minimum(each, _by_cell(table, _on_devices(table, need)) // (need.count // span), out=each)
    counts = np.zeros(len(table.names), np.int64)
    if len(each) >= span:
        # An instance uses a cell once at most. So leaving out the j roomiest, the rest must give it span - j parts.
        rest = np.cumsum(np.sort(each, axis=0), axis=0)[::-1][:span]
        counts = (rest // np.arange(span, 0, -1)[:, None]).min(axis=0)
    return np.where(table.has_cells, counts, most if span == 1 else 0)
