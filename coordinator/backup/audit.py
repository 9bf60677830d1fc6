"""Compare every counter of a snapshot with a recount, and every record with those that it depends on.

Use above capacity is no difference: a host or a pool may have been shrunk, which evicts nothing.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from msgspec import Struct, structs

from coordinator.backup import kinds, validation
from coordinator.backup.kinds import (
    CONFIG,
    GROUPS,
    HOSTS,
    PAST_USE,
    POOLS,
    PROFILES,
    REQUESTS,
    USAGE,
    RecordKind,
    name_at,
)
from coordinator.backup.ledger_copy import LedgerCopy
from coordinator.backup.recount import Counters, Recount, counters_of
from coordinator.backup.validation import CHECKS, Checks, audit_document, check_ranges
from ring import codec
from ring.errors import FormatTooNew
from scheduler.model.amounts import GPU, GPU_MEMORY, WHOLE, to_number
from scheduler.model.config import TENANT, Config, config_key
from scheduler.model.errors import Invalid
from scheduler.model.records import usage_path
from scheduler.model.tenants import tenant_tree

T = TypeVar("T")

_RECORDS_PER_ADVANCE = 1_000
_LISTS = {
    "device_shares": ("the share of device", GPU),
    "device_memory": ("the memory of device", GPU_MEMORY),
    "cell_cpu": ("the cpu of cell", "cpu"),
    "cell_memory": ("the memory of cell", "memory"),
}


class Difference(Struct, frozen=True):
    kind: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}: {self.detail}"


def audit(
    snapshot: LedgerCopy, advance: Callable[[int], None] = lambda _: None, checks: Checks = CHECKS
) -> list[Difference]:
    auditor = _Auditor(snapshot, advance)
    for check in (auditor.requests, auditor.hosts, auditor.pools, auditor.groups, auditor.profiles):
        check()
    auditor.documents(checks)
    return auditor.differences


class _Auditor:
    """One audit of a copy of the ledger, and the faults that it has found."""

    def __init__(self, snapshot: LedgerCopy, advance: Callable[[int], None]) -> None:
        self.differences: list[Difference] = []
        self._snapshot = snapshot
        self._advance = advance
        self._recount = Recount()
        self._unreadable: set[tuple[str, str]] = set()

    def requests(self) -> None:
        rules = self._snapshot.rules
        for key, request in self._read(REQUESTS):
            for fault in self._recount.add(request) or validation.request_faults(request, rules):
                self._report(REQUESTS, key, fault)
        if not rules.needs_leader:  # Else the queue drops those that it does not want.
            for reservation in rules.reservations:
                self._report(REQUESTS, reservation.key, "room is reserved for it, but no queue is at work")

    def hosts(self) -> None:
        counted = self._recount.hosts
        unmatched: dict[str, tuple[str, int]] = {}
        """By the name of its usage record, each host's name and revision."""
        names = set()
        for name, host in self._read(HOSTS):
            names.add(name)
            for fault in validation.host_faults(host):
                self._report(HOSTS, name, fault)
            other, _ = unmatched.setdefault(name_at(usage_path(host.key)), (name, host.revision))
            if other != name:
                self._report(HOSTS, name, f"it shares its usage record with host {other}")
        for key, usage in self._read(USAGE):
            if key not in unmatched:
                self._report(USAGE, key, "it belongs to no host")
                continue
            name, revision = unmatched.pop(key)
            stored = structs.asdict(usage)
            if stored.pop("revision") != revision:
                self._report(HOSTS, name, f"its description has revision {revision}, but its usage {usage.revision}")
            self._compare(HOSTS, name, stored, counted.get(name, {}))
        for key, (name, _) in unmatched.items():
            state = "cannot be read" if (USAGE.noun, key) in self._unreadable else "is missing"
            self._report(HOSTS, name, f"its usage record {key} {state}")
        for name, counters in counted.items():
            if counters.get(("exclusive", None)) and (others := counters["instances", None] - 1):
                self._report(HOSTS, name, f"an exclusive instance shares it with {others} more")
            for (field, number), share in counters.items():
                if field == "device_shares" and share > WHOLE:
                    self._report(HOSTS, name, f"its requests take device {number} {to_number(GPU, share)} times over")
        self._require(HOSTS, counted.keys() - names)

    def pools(self) -> None:
        unseen = dict(self._recount.pools)
        for name, pool in self._read(POOLS):
            self._compare(POOLS, name, {"used": pool.used}, unseen.pop(name, {}))
        self._require(POOLS, set(unseen))

    def groups(self) -> None:
        unseen = dict(self._recount.groups)
        for key, group in self._read(GROUPS):
            if key not in unseen:
                self._report(GROUPS, key, "no request is in it")
                continue
            if group.rule != (rule := self._recount.rules[key]):
                self._report(
                    GROUPS, key, f"its rule is {group.rule.describe()}, but its requests give {rule.describe()}"
                )
            self._compare(GROUPS, key, {"instances": group.size}, unseen.pop(key))
        self._require(GROUPS, set(unseen))

    def profiles(self) -> None:
        """And tenants' past use."""
        for _ in (*self._read(PROFILES), *self._read(PAST_USE)):
            pass  # Reading checks all that can be checked.

    def documents(self, checks: Checks) -> None:
        items = dict(self._read(CONFIG))
        for key, item in items.items():
            try:
                audit_document(item, checks)
            except Invalid as error:
                self._report(CONFIG, key, error.detail)
        for name, fault in tenant_tree(Config(items.values())).faults():
            self._report(CONFIG, config_key(TENANT, name), fault)

    def _read(self, kind: RecordKind[T]) -> Iterator[tuple[str, T]]:
        """The records that can be read and stand where they belong, by name."""
        number = 0
        for number, (path, data) in enumerate(self._snapshot.records(kind), start=1):
            if number % _RECORDS_PER_ADVANCE == 0:
                self._advance(_RECORDS_PER_ADVANCE)
            name = name_at(path)
            try:
                record = codec.decode(data, kind.record)
                due = kind.path(kind.name_of(record) if kind.name_of else name)
            except (FormatTooNew, *codec.DECODE_ERRORS) as error:
                self._unreadable.add((kind.noun, name))
                self._report(kind, name, f"its record cannot be read: {error or type(error).__name__}")
                continue
            if due != path:
                self._report(kind, name, f"the record at {path} belongs at {due}")
                continue
            try:
                check_ranges(record)
            except Invalid as error:
                self._report(kind, name, error.detail)
            yield name, record
        self._advance(number % _RECORDS_PER_ADVANCE)

    def _compare(self, kind: RecordKind[Any], name: str, fields: Mapping[str, Any], counted: Counters) -> None:
        stored = counters_of(fields)
        for counter in sorted(stored.keys() | counted.keys()):
            amounts = stored.get(counter, 0), counted.get(counter, 0)
            if amounts[0] != amounts[1]:
                what, resource = _in_words(*counter)
                has, due = (to_number(resource, amount) if resource else amount for amount in amounts)
                self._report(kind, name, f"{what} is stored as {has}, but the requests add up to {due}")

    def _require(self, kind: RecordKind[Any], missing: set[str]) -> None:
        for name in sorted(missing):
            self._report(kind, name, f"it is missing, but request {self._recount.users[kind.noun, name]} draws on it")

    def _report(self, kind: RecordKind[Any], name: str, detail: str) -> None:
        self.differences.append(Difference(*kinds.subject(kind, name), detail))


def _in_words(field: str, part: Any) -> tuple[str, str | None]:
    """A counter's name for people, and the resource in whose units it counts."""
    if field in _LISTS:
        return f"{_LISTS[field][0]} {part}", _LISTS[field][1]
    if field in ("amounts", "used"):
        return part, part
    return field if part is None else f"{field} {part}", None
