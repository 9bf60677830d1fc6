"""An index of the preemptible requests: what each holds on each host, as one NumPy column per resource."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from msgspec import msgpack

from scheduler.model.amounts import Amounts
from scheduler.model.requests import RequestRecord
from scheduler.placement import fit
from scheduler.placement.table import Counts, HostTable, Mask, Scores

STARTS_ELSEWHERE, WAITS_AGAIN, ENDS = range(3)
"""What an eviction costs its victim, from the least to the most."""

_FIRST_ENTRIES = 64
_MOST_SHAPES_CHECKED = 32
_FIELDS = {
    "row": np.int64,
    "priority": np.int64,
    "started_at": np.float64,
    "waits_until": np.float64,
    "instances": np.int64,
    "hosts": np.int64,
    "shape": np.int64,
    "shares_records": np.int64,
    "tenant": np.int64,
}


INSTANCES = " instances"
"""The name of the column for the number of instances. No resource's name starts with a space."""


def of_pools(resource: str) -> str:
    """The name of the column for what is held of pools. No host's resource has such a name."""
    return f"{resource} in pools"


def holdings(record: RequestRecord) -> dict[str, Amounts]:
    """What its eviction frees, by host."""
    held: dict[str, Amounts] = {}
    for grant in record.debits:
        amounts = held.setdefault(grant.host, {INSTANCES: 0})
        amounts[INSTANCES] += grant.count
        for name, amount in record.spec.members[grant.member].resources.items():
            amounts[name] = amounts.get(name, 0) + amount * grant.count
    return held


class Preemptible:
    """The index, with one entry for each request and host. Entries are reused."""

    def __init__(self) -> None:
        self.records: dict[str, RequestRecord] = {}
        self.fields = {name: np.zeros(0, kind) for name, kind in _FIELDS.items()}
        """`row` is the host's in the table, or -1. Requests with the same members have the same `shape`."""
        self.amounts: dict[str, Counts] = {}
        self.keys: list[str] = []
        self._on_host: dict[str, dict[str, int]] = {}
        """Entries, by host and key."""
        self._unused: list[int] = []
        self._shapes: dict[bytes, dict[str, int]] = {}
        """The requests with the same members, each with the number of that shape."""
        self._added = 0
        self._tenant_numbers: dict[str, int] = {}
        self._unmapped: set[str] = set()
        self._mapped_for: tuple[HostTable, int] | None = None

    def __bool__(self) -> bool:
        return bool(self.records)

    def add(self, record: RequestRecord) -> None:
        spec, held = record.spec, holdings(record)
        self.records[spec.key], self._added = record, self._added + 1
        alike = self._shapes.setdefault(msgpack.encode(spec.members), {})
        shape = alike[spec.key] = next(reversed(alike.values()), self._added)
        waits_until = record.submitted_at + spec.wait if spec.wait else -math.inf
        values = (
            -1,
            spec.priority,
            record.started_at,
            waits_until,
            spec.instances,
            len(held),
            shape,
            spec.shares_records,
            self._number_of(spec.tenant),
        )
        for grant in record.debits:
            for name, amount in spec.members[grant.member].shared.items():
                held[grant.host][of_pools(name)] = held[grant.host].get(of_pools(name), 0) + amount * grant.count
        for host, amounts in held.items():
            if not self._unused:
                self._grow()
            entry = self._on_host.setdefault(host, {})[spec.key] = self._unused.pop()
            self.keys[entry] = spec.key
            for column, value in zip(self.fields.values(), values, strict=True):
                column[entry] = value
            for name in amounts.keys() - self.amounts.keys():
                self.amounts[name] = np.zeros(len(self.keys), np.int64)
            for name, column in self.amounts.items():
                column[entry] = amounts.get(name, 0)
            self._unmapped.add(host)

    def remove(self, key: str) -> None:
        if (record := self.records.pop(key, None)) is None:
            return
        del self._shapes[shape := msgpack.encode(record.spec.members)][key]
        if not self._shapes[shape]:
            del self._shapes[shape]
        for host in record.hosts:
            self._unused.append(entry := self._on_host[host].pop(key))
            self.fields["row"][entry] = -1
            if not self._on_host[host]:
                del self._on_host[host]
                self._unmapped.discard(host)

    def lowest_priority_on(self, host: str) -> float:
        return min((self.records[key].spec.priority for key in self._on_host.get(host, ())), default=math.inf)

    def held_on(self, table: HostTable, rows: Counts) -> dict[str, Counts]:
        """By resource, what all of them together hold on each of these hosts."""
        on_hosts = [self._on_host.get(table.names[row], {}) for row in rows.tolist()]
        places = np.repeat(np.arange(len(rows)), [len(each) for each in on_hosts])
        entries = [entry for each in on_hosts for entry in each.values()]
        return {name: _sums(places, column[entries], len(rows)) for name, column in self.amounts.items()}

    def below(self, table: HostTable, priority: float, evicted: Iterable[RequestRecord]) -> "Candidates":
        """Those of a lower priority, without the ones that the table already counts as gone."""
        self._map_rows(table)
        chosen = (self.fields["row"] >= 0) & (self.fields["priority"] < priority)
        chosen[self.entries_of(evicted)] = False
        entries = np.flatnonzero(chosen)
        return Candidates(self, table, entries, self.fields["row"][entries], self.fields["priority"][entries])

    def _number_of(self, tenant: str) -> int:
        """The same for all of a tenant's entries."""
        if len(self._tenant_numbers) > 2 * len(self.records) + _FIRST_ENTRIES:
            live = {record.spec.tenant for record in self.records.values()}
            self._tenant_numbers = {name: number for name, number in self._tenant_numbers.items() if name in live}
        return self._tenant_numbers.setdefault(tenant, self._added)

    def entries_of(self, records: Iterable[RequestRecord]) -> list[int]:
        return [self._on_host[host][each.spec.key] for each in records for host in each.hosts]

    def _map_rows(self, table: HostTable) -> None:
        current = table, table.labels.version
        for host in self._unmapped if current == self._mapped_for else self._on_host:
            for entry in self._on_host[host].values():
                self.fields["row"][entry] = table.row_of.get(host, -1)
        self._unmapped, self._mapped_for = set(), current

    def _grow(self) -> None:
        size, extra = len(self.keys), max(len(self.keys) // 2, _FIRST_ENTRIES)
        self.keys += [""] * extra
        self._unused = list(reversed(range(size, size + extra)))
        self.fields = {name: np.pad(column, (0, extra), constant_values=-1) for name, column in self.fields.items()}
        self.amounts = {name: np.pad(column, (0, extra)) for name, column in self.amounts.items()}


@dataclass(frozen=True)
class Candidates:
    """Some of the index's entries, with their hosts' rows and their priorities. Good until the index next changes."""

    index: Preemptible
    table: HostTable
    entries: Counts
    rows: Counts
    priorities: Counts

    def only(self, mask: Mask) -> "Candidates":
        return Candidates(self.index, self.table, self.entries[mask], self.rows[mask], self.priorities[mask])

    def record(self, at: int) -> RequestRecord:
        return self.index.records[self.index.keys[self.entries[at]]]

    def records(self) -> list[RequestRecord]:
        """Each request once."""
        keys = dict.fromkeys(self.index.keys[entry] for entry in self.entries.tolist())
        return [self.index.records[key] for key in keys]

    def of(self, records: Iterable[RequestRecord]) -> Mask:
        return np.isin(self.entries, self.index.entries_of(records))

    def by_tenant(self, value: Callable[[str], float]) -> Scores:
        """For each entry, its tenant's value."""
        _, firsts, tenants = np.unique(self.field("tenant"), return_index=True, return_inverse=True)
        values: Scores = np.array([value(self.record(at).spec.tenant) for at in firsts.tolist()], np.float64)[tenants]
        return values

    def field(self, name: str) -> Counts | Scores:
        values: Counts | Scores = self.index.fields[name][self.entries]
        return values

    def amounts(self, resource: str) -> Counts:
        column = self.index.amounts.get(resource)
        return np.zeros_like(self.entries) if column is None else column[self.entries]

    def by_host(self, values: Counts | Mask) -> Counts:
        return _sums(self.rows, values.astype(np.int64), len(self.table.names))

    def fewest_to_free(self, resource: str, short: Counts) -> Counts:
        """For each host, how many of the largest holders must go to free that much, or all of them."""
        amounts = self.amounts(resource)
        order = np.lexsort((-amounts, self.rows))
        rows, amounts = self.rows[order], amounts[order]
        ahead = np.cumsum(amounts) - amounts
        ahead -= ahead[np.searchsorted(rows, rows)]
        return np.bincount(rows[ahead < short[rows]], minlength=len(short))

    def costs(self, now: float) -> Counts:
        """What an eviction costs each. Room elsewhere is judged by each member's own needs."""
        table, waits = self.table, self.field("waits_until") > now
        costs, hopeful, instances = np.where(waits, WAITS_AGAIN, ENDS), waits, self.field("instances")
        for name in self.index.amounts.keys() & table.columns.keys() if waits.any() else ():
            hopeful = hopeful & (self.amounts(name) // instances <= table.columns[name].usable.max())
        shapes = self.field("shape")
        for _ in range(_MOST_SHAPES_CHECKED):
            if not hopeful.any():
                break
            first = int(hopeful.argmax())
            fits = alike = hopeful & (shapes == shapes[first])
            for member in self.record(first).spec.members:
                slots = fit.slots(table, member, fit.fitting(table, member))
                fits = fits & (slots.sum() - slots[self.rows] >= member.count)
            costs[fits], hopeful = STARTS_ELSEWHERE, hopeful & ~alike
        return costs


def _sums(places: Counts, values: Counts, size: int) -> Counts:
    sums = np.zeros(size, np.int64)
    np.add.at(sums, places, values)
    return sums
