"""The next transaction, while it is being put together.

Changes show in the table at once, so each job sees those before it. They are taken back if the commit fails.
"""

from collections.abc import Mapping, Sequence

from ring import codec
from ring.store import ANY_VERSION, Create, Delete, Op, Put, op_bytes, transaction_bytes
from scheduler.booking import usage_allowance
from scheduler.config import Config
from scheduler.errors import Conflicted
from scheduler.holds import Holds
from scheduler.hosts import Host, Usage
from scheduler.records import RULES, Claim, Entry, Rules, host_path, usage_path
from scheduler.table import HostTable

_GROUP_BYTES = 400_000  # One job may be larger, and then travels alone.
_NO_CONFIG = Config()


class Postponed(Exception):
    """The work cannot share this transaction, and goes into a later one."""


class Draft:
    def __init__(self, table: HostTable, holds: Holds, rules: Rules, config: Config = _NO_CONFIG) -> None:
        self.config = config
        self.table = table
        self.holds = holds
        self.rules = rules
        self.entry = Entry()
        self.ops: list[Op] = []
        """Those of the jobs themselves. `host_ops` has the rest."""
        self.before: dict[str, Host | None] = {}
        self.full = False
        self._paths: set[str] = set()
        self._bytes = 0

    def check_claim(self, claim: Claim) -> None:
        # A claim newer than these rules needs no check: the rules' own version will fail the commit.
        if claim.sweep < self.rules.sweep:
            raise Conflicted("tombstones were deleted since the id was looked at")

    def stage(self, ops: Sequence[Op], entry: Entry, hosts: Mapping[str, Host | None]) -> None:
        """Add one job's writes, whole or not at all. A host of None is deleted."""
        paths = [op.path for op in ops]
        if not self._paths.isdisjoint(paths):
            raise Postponed
        names = entry.names()
        size = transaction_bytes(ops) + sum(map(len, names)) + 3 * len(names)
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

    def change_rules(self, rules: Rules, ops: Sequence[Op] = (), entry: Entry | None = None) -> None:
        """The transaction checks the rules' version anyway. It ends here, so that no job goes by the old ones."""
        self.stage([Put(RULES, codec.encode(rules), ANY_VERSION), *ops], entry or Entry(), {})
        self.full = True

    @property
    def changes_rules(self) -> bool:
        return RULES in self._paths

    def with_usage(self, usages: Mapping[str, Usage]) -> dict[str, Host]:
        hosts = self.table.hosts
        return {name: Host(hosts[name].record, usage, hosts[name].version) for name, usage in usages.items()}

    def host_ops(self) -> list[tuple[str, Op]]:
        """What brings the store from the hosts as they were to the hosts as they are, by host name."""
        return [(name, op) for name, old in self.before.items() for op in _diff(name, old, self.table.hosts.get(name))]

    def roll_back(self) -> None:
        for name, host in self.before.items():
            if host is None:
                self.table.remove(name)
            else:
                self.table.put(host)

    def _host_bytes(self, name: str, host: Host | None) -> int:
        present = self.table.hosts.get(name)
        if host is None:
            return 2 * op_bytes(len(host_path(name)), 0)
        if present is not None and present.record is host.record:
            return 0 if name in self.before else usage_allowance(host.spec, host.usage)
        description = Create(host_path(name), codec.encode(host.record))
        return transaction_bytes([description]) + usage_allowance(host.spec, host.usage)


def usage_op(host: Host, usage: Usage) -> Put:
    return Put(usage_path(host.record.key), codec.encode(usage, compress=False), host.version)


def _overdrawn(usage: Usage) -> bool:
    seats = usage.device_shares + usage.device_memory + usage.cell_cpu + usage.cell_memory
    return min((0, *usage.amounts.values(), *seats)) < 0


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
