"""Backup, restore and audit from end to end, as the commands run them."""

import asyncio
import contextlib
import sqlite3
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final, TypeVar

from coordinator.backup.audit import Difference, audit
from coordinator.backup.kinds import CONFIG, KINDS, SAVED, name_at, subject
from coordinator.backup.messages import Repair
from coordinator.backup.snapshot import Snapshot, fill
from ring.errors import Fault
from ringyard.backup import restoring
from ringyard.backup.contents import Advance, Backup, read_backup, write_backup
from ringyard.backup.documents import CHECKS
from ringyard.backup.files import private_copy, replacing
from ringyard.backup.remote import RemoteLedger
from ringyard.client.errors import Unavailable
from ringyard.client.settings import Settings
from ringyard.client.transport import Transport
from scheduler.errors import Invalid, TooLarge

T = TypeVar("T")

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
        _on_cluster(settings, lambda ledger: restoring.restore(backup, ledger, advance))


def abandon_restore(settings: Settings, bar: Bar) -> int:
    with bar("Removing", None) as advance:
        return _on_cluster(settings, lambda ledger: restoring.abandon(ledger, advance))


def audit_cluster(settings: Settings, bar: Bar) -> tuple[dict[str, int], list[Difference]]:
    """The `census`, and the differences."""
    with _snapshot(settings, bar) as snapshot:
        counts = {kind.noun: snapshot.count(kind) for kind in KINDS}
        documents = Counter(subject(CONFIG, name_at(path))[0] for path, _ in snapshot.records(CONFIG))
        with bar("Recounting", sum(counts.values())) as advance:
            return census(counts, documents), audit(snapshot, advance, CHECKS)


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


def census(records: Mapping[str, int], documents: Counter[str]) -> dict[str, int]:
    """How many there are of each thing that users know. To them, a usage record is part of its host."""
    return {
        **{f"{noun}s": records[noun] for noun in ("host", "request", "group", "pool")},
        "tenants": documents["tenant"],
        "policies": documents["policy"],
        "probes": documents["probe"],
        "named_profiles": documents["profile"],
        "learned_profiles": records["profile"],
    }


@contextlib.contextmanager
def _snapshot(settings: Settings, bar: Bar, *, identified: bool = False) -> Iterator[Snapshot]:
    try:
        if identified:
            _on_cluster(settings, RemoteLedger.identify)
        with contextlib.closing(Snapshot()) as snapshot:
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
