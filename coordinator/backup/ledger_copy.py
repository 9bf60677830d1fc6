"""The caller's side of a backup or an audit: scan the store, then catch up with the journal until it ends."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from coordinator.backup.kinds import RecordKind, kind_at, name_at
from coordinator.backup.messages import LedgerCatchUp, LedgerChanges, LedgerMark, Source
from ring import codec
from ring.errors import Fault, FormatTooNew
from scheduler.model.records import Rules

_PAGES_PER_CATCH_UP = 5  # The journal is trimmed, so a long scan must not leave it all for the end.
_UNPAUSED_ROUNDS = 10
_FINISHING_ROUNDS = 30


class LedgerCopy:
    """A copy of the stored records, by path. It spills to an unnamed temporary file, so memory stays flat."""

    def __init__(self) -> None:
        self.format = codec.FIRST_FORMAT
        self.began_at = 0.0
        self.rules = Rules()
        """As they stood a moment after the records."""
        self._sql = sqlite3.connect("")
        self._sql.execute("CREATE TABLE records (path TEXT PRIMARY KEY, noun TEXT, name TEXT, data BLOB)")

    def close(self) -> None:
        self._sql.close()

    def update(self, records: Iterable[tuple[str, bytes | None]]) -> None:
        rows, gone = [], []
        for path, data in records:
            if (kind := kind_at(path)) is None:
                raise FormatTooNew(f"the cluster holds {path}, which this release does not know; use the cluster's own")
            if data is None:
                gone.append((path,))
            else:
                rows.append((path, kind.noun, name_at(path), data))
        self._sql.executemany("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)", rows)
        self._sql.executemany("DELETE FROM records WHERE path = ?", gone)

    def records(self, kind: RecordKind[Any]) -> Iterator[tuple[str, bytes]]:
        """Paths and data, in the order of their names."""
        return self._sql.execute("SELECT path, data FROM records WHERE noun = ? ORDER BY name", (kind.noun,))

    def get(self, path: str) -> bytes | None:
        row = self._sql.execute("SELECT data FROM records WHERE path = ?", (path,)).fetchone()
        return row[0] if row else None

    def count(self, kind: RecordKind[Any]) -> int:
        return int(self._sql.execute("SELECT count(*) FROM records WHERE noun = ?", (kind.noun,)).fetchone()[0])


async def fill(snapshot: LedgerCopy, source: Source, advance: Callable[[int], None] = lambda _: None) -> None:
    """Afterwards the snapshot is the ledger as it stood at one moment during this call."""

    async def catch_up(since: LedgerMark, *, finish: bool) -> LedgerChanges:
        changes = await source.changes(LedgerCatchUp(since, finish))
        snapshot.format = _readable(changes.format)
        snapshot.rules = codec.decode(changes.rules, Rules)
        snapshot.update(changes.records)
        return changes

    async def draw_near(since: LedgerMark) -> LedgerMark:
        for _ in range(_UNPAUSED_ROUNDS):
            changes = await catch_up(since, finish=False)
            since = changes.mark
            if not changes.behind:
                break
        return since

    start = await source.start()
    _readable(start.format)
    snapshot.began_at = start.at
    mark, cursor, pages = start.mark, None, 0
    while cursor or not pages:
        page = await source.page(cursor)
        snapshot.update(page.records)
        advance(len(page.records))
        cursor, pages = page.next, pages + 1
        if cursor is None or pages % _PAGES_PER_CATCH_UP == 0:
            mark = await draw_near(mark)
    for _ in range(_FINISHING_ROUNDS):
        changes = await catch_up(mark, finish=True)
        if changes.final:
            return
        mark = changes.mark
    raise Fault("the cluster kept writing faster than it could be read; try again under less load")


def _readable(level: int) -> int:
    if level > codec.FORMAT:
        raise codec.too_new(level, codec.FORMAT)
    return level
