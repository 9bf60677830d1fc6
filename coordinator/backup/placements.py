"""The part of an audit that names the requests which break a rule or miss a wish. These are no differences."""

from collections.abc import Iterator
from typing import TypeVar

from coordinator.backup.kinds import HOSTS, REQUESTS, RecordKind
from coordinator.backup.ledger_copy import LedgerCopy
from ring import codec
from scheduler.model.groups import groups_in
from scheduler.model.hosts import Host, Usage
from scheduler.model.requests import RequestRecord
from scheduler.placement.breaches import Misplaced, may_breach, misplaced
from scheduler.placement.snapshot import Snapshot

T = TypeVar("T")


def misplaced_in(ledger: LedgerCopy) -> list[Misplaced]:
    """For a ledger without differences. Broken rules come first."""
    snapshot, found = Snapshot(), list[Misplaced]()
    grouped: list[RequestRecord] = []
    for record in filter(may_breach, _decoded(ledger, REQUESTS)):
        for host in () if snapshot.table.hosts else _decoded(ledger, HOSTS):
            snapshot.table.put(Host(host, Usage(), 0))
        if groups_in(record.spec):
            snapshot.book_groups(record.spec, record.debits, 1)
            snapshot.keep()
            grouped.append(record)
        else:
            found += misplaced(snapshot, record)
    found += (each for record in grouped for each in misplaced(snapshot, record))
    return sorted(found, key=lambda each: (each.wish, each.tenant, each.id))


def _decoded(ledger: LedgerCopy, kind: RecordKind[T]) -> Iterator[T]:
    return (codec.decode(data, kind.record) for _, data in ledger.records(kind))
