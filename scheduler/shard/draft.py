"""The draft: a shard's next transaction, while it is being put together.

Changes show in the table and the rows at once, so each job sees those before it. They are taken back if the commit
fails. Invariant: requests are written only by `apply`, and so only once they have passed `validate`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import UNSET, structs

from ring import codec
from ring.store import ANY_VERSION, Check, Create, Delete, Op, Put, op_bytes, transaction_bytes
from scheduler.model.booking import usage_allowance
from scheduler.model.config import Config
from scheduler.model.groups import GroupCounts, groups_in
from scheduler.model.hosts import Host, Usage
from scheduler.model.pools import pools_of
from scheduler.model.records import RULES, Entry, Rules, host_path, usage_path
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import HostTable
from scheduler.plan.plan import Plan
from scheduler.plan.transitions import encode_transitions
from scheduler.plan.validate import Effects, Recounted, View, validate
from scheduler.shard.holds import Holds
from scheduler.shard.rows import Row, Rows, StaleRow, held_host

_GROUP_BYTES = 400_000  # One job may be larger, and then travels alone.
_NO_CONFIG = Config()
_NO_ROWS = Rows()


class Postponed(Exception):
    """The work cannot share this transaction, and goes into a later one."""


class Draft:
    """A transaction under construction: the plans accepted so far, and the writes that they need."""

    def __init__(self, table: HostTable, holds: Holds, rules: Rules, config: Config = _NO_CONFIG) -> None:
        self.config = config
        self.table = table
        self.snapshot = Snapshot(table)
        self.holds = holds
        self.rules = rules
        self.entry = Entry()
        self.ops: list[Op] = []
        """Those of the jobs themselves. `merged_ops` has the rest."""
        self.before: dict[str, Host | None] = {}
        self.rows: dict[Row[Any], Any] = {}
        """Each with its value before this transaction."""
        self.full = False
        self.history_time: float | None = None
        """The time of the transitions that it journals; None unless this replica keeps history."""
        self._view = View(rules, config, table.hosts, calendar=table.calendar)
        self._recounted: list[tuple[GroupCounts, Recounted]] = []
        self._paths: set[str] = set()
        self._bytes = 0

    def apply(self, plan: Plan, rows: Rows = _NO_ROWS, *, dry_run: bool = False) -> None:
        """Validate a plan, and add it. Raises what `validate` does, `StaleRow`, and `Blocked` for a host on hold."""
        if rows.hosts is None and self.holds.held:
            self.holds.require_free(name for record in plan.booked for name in record.hosts)
        unreadable = [] if rows is _NO_ROWS else _unreadable_rows(plan, rows)
        effects = validate(plan, self._view if rows is _NO_ROWS else self._view_with(rows))
        if dry_run:
            return
        entry = Entry()
        ops = [change.write(entry) for change in plan.changes]
        if self.history_time is not None and ops:
            entry.history = encode_transitions(plan, self.history_time)
        if unreadable:  # Once it has been recounted, it must be credited.
            ops += (Check(row.path, row.version or 0) for row in unreadable)
            effects.pools = {name: pool for name, pool in effects.pools.items() if not rows.pools[name].unreadable}
            effects.groups = {key: group for key, group in effects.groups.items() if not rows.groups[key].unreadable}
        if reserves := plan.reserves is not UNSET and plan.reserves != self.rules.reservation:
            ops.append(_rules_op(structs.replace(self.rules, reservation=plan.reserves)))
        if rows is _NO_ROWS:
            self.stage(ops, entry, effects.hosts)
        else:
            self._stage_with(rows, ops, entry, effects)
        self.full |= reserves

    def stage(self, ops: Sequence[Op], entry: Entry, hosts: Mapping[str, Host | None], more_bytes: int = 0) -> None:
        """Add one job's writes, whole or not at all. A host of None is deleted."""
        paths = [op.path for op in ops]
        if not self._paths.isdisjoint(paths) or (self.rows and any(map(self._written_by_holder, hosts))):
            raise Postponed
        names = entry.names()
        size = transaction_bytes(ops) + sum(map(len, names)) + 3 * len(names) + more_bytes
        size += sum(map(self._host_bytes, hosts, hosts.values()))
        if self._bytes and self._bytes + size > _GROUP_BYTES:
            self.full = True
            raise Postponed
        self._bytes += size
        self._paths.update(paths)
        self.ops += ops
        self.entry.extend(entry)
        for name, host in hosts.items():
            stored = self.before.setdefault(name, self.table.hosts.get(name))
            if host is None:
                self.table.remove(name)
            else:
                same = stored is not None and stored.record.key == host.record.key
                self.table.put(Host(host.record, host.usage, stored.version + 1 if stored and same else 0))
                # Only a repeated release overdraws, and the store will refuse it. No later job may build on it.
                self.full |= _overdrawn(host.usage)

    def stage_rows(
        self, ops: Sequence[Op], entry: Entry, hosts: Mapping[str, Host], values: Mapping[Row[Any], Any]
    ) -> None:
        """As `stage`, with new values for rows."""
        first = [row for row in values if row not in self.rows]
        if not self._paths.isdisjoint(row.path for row in first):
            raise Postponed
        self.stage(ops, entry, hosts, sum(row.most_bytes for row in first))
        for row, value in values.items():
            self._paths.add(row.path)
            self.rows.setdefault(row, row.value)
            row.value = value

    def change_rules(self, rules: Rules, ops: Sequence[Op] = (), entry: Entry | None = None) -> None:
        """The transaction checks the rules' version anyway. It ends here, so that no job goes by the old ones."""
        self.stage([_rules_op(rules), *ops], entry or Entry(), {})
        self.full = True

    @property
    def changes_rules(self) -> bool:
        return RULES in self._paths

    def merged_ops(self) -> list[tuple[str | Row[Any], Op]]:
        """One write for all the changes to each host and each row, with the host's name or the row."""
        hosts = ((name, op) for name, old in self.before.items() for op in _diff(name, old, self.table.hosts.get(name)))
        return [*hosts, *((row, row.write()) for row in self.rows)]

    def committed(self) -> None:
        for row in self.rows:
            row.version = 0 if row.version is None else row.version + 1

    def roll_back(self) -> None:
        for name, host in self.before.items():
            if host is None:
                self.table.remove(name)
            else:
                self.table.put(host)
        for row, value in self.rows.items():
            row.value = value
        for counts, (name, value, (ours, others)) in reversed(self._recounted):
            counts.add(name, value, (-ours, -others))

    def _view_with(self, rows: Rows) -> View:
        if not all(row.is_current(self.rules) for row in rows):
            raise StaleRow
        return View(
            self.rules,
            self.config,
            self.table.hosts if rows.hosts is None else {name: held_host(*held) for name, held in rows.hosts.items()},
            {name: row.value for name, row in rows.pools.items() if row.value},
            {key: row.value for key, row in rows.groups.items() if row.value},
            {key: row.counts for key, row in rows.groups.items() if row.counts},
            calendar=self.table.calendar,
        )

    def _stage_with(self, rows: Rows, ops: Sequence[Op], entry: Entry, effects: Effects) -> None:
        values: dict[Row[Any], Any] = {rows.pools[name]: pool for name, pool in effects.pools.items()}
        values |= {rows.groups[key]: group for key, group in effects.groups.items()}
        if rows.hosts is not None:
            if not self.before.keys().isdisjoint(effects.hosts):  # Its hold is lapsing, and this replica owns it.
                raise Postponed
            values |= {rows.hosts[name][1]: host.usage for name, host in effects.hosts.items()}
        entry.pools += (name for name in effects.pools if rows.pools[name] not in self.rows)
        entry.groups += (key for key in effects.groups if rows.groups[key] not in self.rows)
        self.stage_rows(ops, entry, effects.hosts if rows.hosts is None else {}, values)
        for key, changes in effects.counts.items():
            if counts := rows.groups[key].counts:
                for change in changes:
                    counts.add(*change)
                    self._recounted.append((counts, change))

    def _written_by_holder(self, name: str) -> bool:
        return name in self.table.hosts and usage_path(self.table.hosts[name].record.key) in self._paths

    def _host_bytes(self, name: str, host: Host | None) -> int:
        present = self.table.hosts.get(name)
        if host is None:
            return 2 * op_bytes(len(host_path(name)), 0)
        if present is not None and present.record is host.record:
            return 0 if name in self.before else usage_allowance(host.spec, host.usage)
        description = Create(host_path(name), codec.encode(host.record))
        return transaction_bytes([description]) + usage_allowance(host.spec, host.usage)


def _unreadable_rows(plan: Plan, rows: Rows) -> list[Row[Any]]:
    """Raises `Unreadable` if the plan would add an instance to one."""
    unreadable = [row for row in rows if row.unreadable]
    for change in plan.changes if unreadable else ():
        if change.new and (arriving := change.arriving):
            pools, groups = map(rows.pools.get, pools_of(arriving)), map(rows.groups.get, groups_in(change.new.spec))
            for row in (*pools, *groups):
                if row and row.unreadable:
                    raise row.unreadable
    return unreadable


def _rules_op(rules: Rules) -> Put:
    return Put(RULES, codec.encode(rules), ANY_VERSION)


def usage_op(host: Host, usage: Usage) -> Put:
    return Put(usage_path(host.record.key), codec.encode(usage, compress=False), host.version)


def _overdrawn(usage: Usage) -> bool:
    counters = usage.device_shares + usage.device_memory + usage.cell_cpu + usage.cell_memory
    return min((0, *usage.amounts.values(), *counters)) < 0


def _diff(name: str, old: Host | None, new: Host | None) -> list[Op]:
    """The usage record's version guards the description too."""
    if old and new and old.record.key == new.record.key:
        described = old.record is not new.record
        description = [Put(host_path(name), codec.encode(new.record), ANY_VERSION)] if described else []
        return [usage_op(old, new.usage), *description]
    ops: list[Op] = []
    if old:
        ops += [Delete(usage_path(old.record.key), old.version), Delete(host_path(name), ANY_VERSION)]
    if new:
        ops.append(Create(host_path(name), codec.encode(new.record)))
        ops.append(Create(usage_path(new.record.key), codec.encode(new.usage, compress=False)))
    return ops
