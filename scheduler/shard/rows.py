"""Rows: records that a shard writes but does not own. They are held hosts' usage, pools and groups.

Invariant: a row is written only at the version that it was read at, or that this replica last wrote. All the changes
that one transaction makes to a row are merged into one write.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ring import codec
from ring.store import Op, put_or_create
from scheduler.model.errors import Unreadable
from scheduler.model.groups import Group, GroupCounts
from scheduler.model.hosts import Host, HostRecord, Usage
from scheduler.model.pools import Pool
from scheduler.model.records import TOMBSTONE, Rules

T = TypeVar("T")


class StaleRow(Exception):
    """A row has to be read again. Nothing was written."""


@dataclass(eq=False, slots=True)
class Row(Generic[T]):
    path: str
    value: T | None
    """With the changes of the transaction that is under way. None is no record."""
    version: int | None
    most_bytes: int
    """That a write of it can take."""
    generation: tuple[int, int] | None = None
    """For a record that can be deleted, and so can come back at the same version."""
    counts: GroupCounts | None = None
    stale: bool = False
    unreadable: Unreadable | None = None
    """Set if the record cannot be decoded. Nothing can then join it, and what leaves it is not credited."""

    def write(self) -> Op:
        data = TOMBSTONE if self.value is None else codec.encode(self.value, compress=False)
        return put_or_create(self.path, data, self.version)

    def is_current(self, rules: Rules) -> bool:
        return not self.stale and self.generation in (None, generation_of(rules))


@dataclass(slots=True)
class Rows:
    """The rows that one plan touches."""

    hosts: Mapping[str, tuple[HostRecord, Row[Usage]]] | None = None
    """None if the hosts are the shard's own."""
    pools: dict[str, Row[Pool]] = field(default_factory=dict)
    groups: dict[str, Row[Group]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Row[Any]]:
        yield from (row for _, row in (self.hosts or {}).values())
        yield from self.pools.values()
        yield from self.groups.values()


def generation_of(rules: Rules) -> tuple[int, int]:
    return rules.sweep, rules.restores


def held_host(record: HostRecord, row: Row[Usage]) -> Host:
    assert row.value is not None and row.version is not None
    return Host(record, row.value, row.version)
