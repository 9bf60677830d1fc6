"""Backup, restore and audit over HTTP, as the commands run them.

An interrupted restore goes on where it stopped.
"""

import asyncio
import contextlib
import itertools
import sqlite3
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final, TypeVar

import msgspec

from coordinator.backup.audit import Difference, audit
from coordinator.backup.kinds import CONFIG, KINDS, SAVED, name_at, subject
from coordinator.backup.ledger_copy import LedgerCopy, fill
from coordinator.backup.messages import (
    RECORDS_PER_PART,
    LedgerBegin,
    LedgerCatchUp,
    LedgerChanges,
    LedgerPage,
    LedgerPart,
    LedgerProgress,
    LedgerStart,
    Repair,
    Repaired,
    RestoreTarget,
)
from coordinator.backup.placements import misplaced_in
from ring import codec
from ring.errors import Fault
from ringyard.api.replies import RingyardError
from ringyard.backup.documents import CHECKS
from ringyard.backup.file_format import Advance, Backup, private_copy, read_backup, replacing, write_backup
from ringyard.client.errors import Unavailable
from ringyard.client.settings import Settings
from ringyard.client.transport import Answer, Transport
from scheduler.model.errors import Invalid, TooLarge
from scheduler.placement.breaches import Misplaced

T = TypeVar("T")


class RemoteLedger:
    """A cluster's ledger, over HTTP. Each call is safe to repeat, on any replica."""

    def __init__(self, transport: Transport) -> None:
        self._call = transport.call

    async def identify(self) -> None:
        """A ledger gets its identity when it is first asked for it."""
        (await self._call("GET", "cluster")).unwrap()

    async def start(self) -> LedgerStart:
        return _as(LedgerStart, await self._call("GET", "ledger"))

    async def page(self, cursor: str | None) -> LedgerPage:
        return _as(LedgerPage, await self._call("GET", "ledger", "records", query={"cursor": cursor}))

    async def changes(self, question: LedgerCatchUp) -> LedgerChanges:
        return _as(LedgerChanges, await self._call("POST", "ledger", "changes", body=question))

    async def repair(self, repair: Repair) -> Repaired:
        return _as(Repaired, await self._call("POST", "ledger", "repairs", body=repair))

    async def begin(self, begin: LedgerBegin) -> LedgerProgress:
        return _as(LedgerProgress, await self._call("PUT", "ledger", "restore", body=begin))

    async def write(self, part: LedgerPart) -> LedgerProgress:
        return _as(LedgerProgress, await self._call("POST", "ledger", "restore", body=part))

    async def abandon(self) -> LedgerProgress:
        return _as(LedgerProgress, await self._call("DELETE", "ledger", "restore"))


def _as(kind: type[T], answer: Answer) -> T:
    try:
        return msgspec.convert(answer.unwrap(), kind)
    except msgspec.ValidationError as error:
        raise RingyardError(f"the cluster's reply is not understood ({error}); use the cluster's own release") from None


_BYTES_PER_PART = 2 * 2**20

_Record = tuple[str, str, bytes]


async def restore(backup: Backup, target: RestoreTarget, advance: Advance = lambda _: None) -> None:
    reservation = codec.encode(backup.reservation) if backup.reservation else b""
    identity = codec.encode(backup.identity) if backup.identity else b""
    progress = await target.begin(LedgerBegin(backup.checksum, backup.header.format, sum(backup.counts.values())))
    first = progress.records
    advance(first)
    for records in _parts(itertools.islice(backup.stored(), first, None)):
        progress = await target.write(LedgerPart(backup.checksum, first, records, reservation, identity))
        advance(len(records))
        if progress.ended:
            return
        first += len(records)
    raise Fault("the cluster took every record, but did not end the restore")


async def abandon(target: RestoreTarget, advance: Advance = lambda _: None) -> int:
    """Returns how many records were removed."""
    removed = 0
    while True:
        progress = await target.abandon()
        removed += progress.records
        advance(progress.records)
        if progress.ended:
            return removed


def _parts(records: Iterable[_Record]) -> Iterator[list[_Record]]:
    """At least one, as it takes a part to end a restore."""
    part: list[_Record] = []
    size = 0
    for record in records:
        if len(part) == RECORDS_PER_PART or size >= _BYTES_PER_PART:
            yield part
            part, size = [], 0
        part.append(record)
        size += len(record[1]) + len(record[2])
    yield part


_RECOUNTED: Final = ("host", "pool", "group", "usage")

Bar = Callable[[str, int | None], contextlib.AbstractContextManager[Advance]]


def take_backup(path: Path, settings: Settings, bar: Bar) -> Backup:
    with replacing(path) as file, _snapshot(settings, bar, identified=True) as snapshot:
        total = sum(map(snapshot.count, SAVED))
        try:
            with bar("Writing", total) as advance:
                write_backup(file, snapshot, int(time.time()), advance)
            # A file that no restore would accept must not take the place of one that it would.
            with bar("Reading it back", total) as advance:
                return read_backup(file, advance)
        except (Invalid, TooLarge) as error:
            raise Fault(f"{path} was not written, as {error.detail}; `ringyard audit` names every difference") from None


@contextlib.contextmanager
def opened_backup(path: Path, bar: Bar) -> Iterator[Backup]:
    with contextlib.ExitStack() as stack:
        try:
            with bar("Checking the file", None) as advance:
                backup = read_backup(stack.enter_context(private_copy(path)), advance)
        except (Invalid, TooLarge) as error:
            raise Invalid(f"{path}: {error.detail}. Nothing was written") from None
        yield backup


def restore_backup(backup: Backup, settings: Settings, bar: Bar) -> None:
    with bar("Restoring", sum(backup.counts.values())) as advance:
        _on_cluster(settings, lambda ledger: restore(backup, ledger, advance))


def abandon_restore(settings: Settings, bar: Bar) -> int:
    with bar("Removing", None) as advance:
        return _on_cluster(settings, lambda ledger: abandon(ledger, advance))


def audit_cluster(settings: Settings, bar: Bar) -> tuple[dict[str, int], list[Difference], list[Misplaced]]:
    """The `summary`, the differences, and if there are none, the misplaced requests."""
    with _snapshot(settings, bar) as snapshot:
        counts = {kind.noun: snapshot.count(kind) for kind in KINDS}
        documents = Counter(subject(CONFIG, name_at(path))[0] for path, _ in snapshot.records(CONFIG))
        with bar("Recounting", sum(counts.values())) as advance:
            differences = audit(snapshot, advance, CHECKS)
        return summary(counts, documents), differences, [] if differences else misplaced_in(snapshot)


def repair_cluster(differences: Sequence[Difference], settings: Settings, bar: Bar) -> list[Repair]:
    """Have the cluster count again the records that an audit named. Returns those that it changed."""
    named = dict.fromkeys((each.kind, each.name) for each in differences)
    repairs = [Repair(kind, name) for kind in _RECOUNTED for noun, name in named if noun == kind]

    async def repair(ledger: RemoteLedger) -> list[Repair]:
        changed = []
        for each in repairs:
            if (await ledger.repair(each)).changed:
                changed.append(each)
            advance(1)
        return changed

    with bar("Repairing", len(repairs)) as advance:
        return _on_cluster(settings, repair)


def summary(records: Mapping[str, int], documents: Counter[str]) -> dict[str, int]:
    """How many there are of each thing that users know. To them, a usage record is part of its host."""
    return {
        **{f"{noun}s": records[noun] for noun in ("host", "request", "group", "pool")},
        "tenants": documents["tenant"],
        "policies": documents["policy"],
        "probes": documents["probe"],
        "named_profiles": documents["profile"],
        "learned_profiles": records["profile"],
        "reservations": documents["reservation"],
    }


@contextlib.contextmanager
def _snapshot(settings: Settings, bar: Bar, *, identified: bool = False) -> Iterator[LedgerCopy]:
    try:
        if identified:
            _on_cluster(settings, RemoteLedger.identify)
        with contextlib.closing(LedgerCopy()) as snapshot:
            with bar("Reading the cluster", None) as advance:
                _on_cluster(settings, lambda ledger: fill(snapshot, ledger, advance))
            yield snapshot
    except Unavailable as error:  # Reading changes nothing, whatever the method of the call that was lost.
        raise Unavailable(error.detail) from None
    except sqlite3.OperationalError as error:
        raise Fault(f"cannot keep a temporary copy of the ledger: {error}; set TMPDIR to a folder with room") from None


def _on_cluster(settings: Settings, work: Callable[[RemoteLedger], Awaitable[T]]) -> T:
    async def run() -> T:
        transport = Transport(settings)
        try:
            return await work(RemoteLedger(transport))
        finally:
            await transport.close()

    return asyncio.run(run())
