"""The embedded store: one SQLite file, shared by the replicas of one process.

After any failure its clients count as disconnected, until the file passes a trial write. So a full disk is an outage
like ZooKeeper's: replicas are not ready, and no lease runs out while its holder cannot renew it.
"""

import asyncio
import contextlib
import itertools
import logging
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ring.errors import Fault, Unavailable, Unreachable
from ring.folder_lock import lock_folder
from ring.sqlite_file import FILE_NAME, REMEDY, check_pages, close_to_others, create, damage
from ring.store import (
    ANY_VERSION,
    TRANSACTION_BYTES,
    Committed,
    Conflict,
    Create,
    Delete,
    Node,
    Op,
    Outcome,
    Put,
    Unknown,
    check_size,
)

T = TypeVar("T")

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 1.0
_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
DELETE FROM nodes WHERE session != 0;
"""
_AT = "parent = ? AND name = ?"


def _split(path: str) -> tuple[str, str]:
    parent, _, name = path.rpartition("/")
    return parent, name


class _Tree:
    """The tree of nodes in SQLite, behind blocking calls."""

    def __init__(self, file: Path) -> None:
        self._sql = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
        self._sql.executescript(_SETUP)
        self.file, self._inode = file, file.stat().st_ino

    def close(self) -> None:
        self._sql.close()

    def read(self, path: str) -> Node | None:
        row = self._sql.execute(f"SELECT data, version, session FROM nodes WHERE {_AT}", _split(path)).fetchone()
        return Node(*row) if row else None

    def children(self, path: str) -> list[str]:
        return [name for (name,) in self._sql.execute("SELECT name FROM nodes WHERE parent = ? ORDER BY name", (path,))]

    def end_session(self, session: int) -> list[str]:
        """Delete the session's ephemeral nodes, and return their parents."""
        where = "FROM nodes WHERE session = ? AND session != 0"
        parents = [parent for (parent,) in self._sql.execute(f"SELECT parent {where}", (session,))]
        self._sql.execute(f"DELETE {where}", (session,))
        return parents

    def commit(self, ops: Sequence[Op], session: int) -> Committed | Conflict:
        sequence = None
        self._sql.execute("BEGIN IMMEDIATE")
        try:
            for index, op in enumerate(ops):
                if not self._allows(op):
                    return Conflict(index)
                if isinstance(op, Create):
                    number = self._create(op, session)
                    sequence = sequence if number is None else number
                elif isinstance(op, Put):
                    update = f"UPDATE nodes SET data = ?, version = version + 1 WHERE {_AT}"
                    self._sql.execute(update, (op.data, *_split(op.path)))
                elif isinstance(op, Delete):
                    self._sql.execute(f"DELETE FROM nodes WHERE {_AT}", _split(op.path))
            self._sql.commit()
            self._check_in_place()
            return Committed(sequence)
        finally:
            self._sql.rollback()

    def trial(self) -> None:
        """Raises unless the file is sound and takes the largest transaction. A nearly full disk takes small ones."""
        self._check_in_place()
        self._sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        # An ephemeral node outside the tree, so that no client sees it and no crash leaves it behind.
        insert = "INSERT OR REPLACE INTO nodes (parent, name, data, session) VALUES ('trial', '', randomblob(?), -1)"
        self._sql.execute(insert, (TRANSACTION_BYTES,))
        self.end_session(-1)
        check_pages(self._sql)

    def _check_in_place(self) -> None:
        """SQLite goes on writing to a deleted file, which the next start would not find."""
        if not self.file.exists() or self.file.stat().st_ino != self._inode:
            raise sqlite3.OperationalError("its file has been removed or replaced")

    def _version(self, path: str) -> int | None:
        row = self._sql.execute(f"SELECT version FROM nodes WHERE {_AT}", _split(path)).fetchone()
        return row[0] if row else None

    def _allows(self, op: Op) -> bool:
        version = self._version(op.path)
        if isinstance(op, Create):
            parent = _split(op.path)[0]
            return (op.sequential or version is None) and (not parent or self._version(parent) is not None)
        if version is None or op.version not in (version, ANY_VERSION):
            return False
        return not (
            isinstance(op, Delete) and self._sql.execute("SELECT 1 FROM nodes WHERE parent = ?", (op.path,)).fetchone()
        )

    def _create(self, op: Create, session: int) -> int | None:
        parent, name = _split(op.path)
        number: int | None = None
        if op.sequential:
            (number,) = self._sql.execute(f"SELECT next_child FROM nodes WHERE {_AT}", _split(parent)).fetchone()
            self._sql.execute(f"UPDATE nodes SET next_child = next_child + 1 WHERE {_AT}", _split(parent))
            name += f"{number:010}"
        values = (parent, name, op.data, session if op.ephemeral else 0)
        self._sql.execute("INSERT INTO nodes (parent, name, data, session) VALUES (?, ?, ?, ?)", values)
        return number


class SqliteDatabase:
    """The file, the one thread that touches it, and the watches of all its clients."""

    def __init__(self, tree: _Tree, thread: ThreadPoolExecutor) -> None:
        self.tree = tree
        self.failure: str | None = None
        self.listeners: dict[int, Callable[[], None]] = {}
        """The `on_change` of each open session."""
        self._thread = thread
        self._trial_at = 0.0
        self._sessions = itertools.count(1)
        self._watches: dict[str, dict[Callable[[], None], None]] = {}

    def client(self) -> "SqliteStore":
        return SqliteStore(self, next(self._sessions))

    async def run(self, work: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, work)
        except (sqlite3.Error, OSError) as error:
            self._trial_at = loop.time() + _TRIAL_SECONDS
            failure = f"the embedded store has failed: {error.strerror if isinstance(error, OSError) else error}"
            if not self.failure:
                log.error("%s. Calls get 503 until %s can be read and written", failure, self.tree.file)
                self._report(failure)
            raise Unavailable(failure) from error

    async def try_again(self) -> None:
        """End a failure, if a trial is due and passes."""
        now = asyncio.get_running_loop().time()
        if self.failure and now >= self._trial_at:
            self._trial_at = now + _TRIAL_SECONDS
            await self.run(self.tree.trial)
            log.warning("the embedded store works again")
            self._report(None)

    def _report(self, failure: str | None) -> None:
        self.failure = failure
        for notify in list(self.listeners.values()):
            notify()

    def watch(self, path: str, notify: Callable[[], None]) -> None:
        self._watches.setdefault(path, {})[notify] = None

    def changed(self, path: str) -> None:
        for notify in self._watches.pop(path, ()):
            notify()


@contextlib.contextmanager
def open_database(folder: Path) -> Iterator[SqliteDatabase]:
    with lock_folder(folder):
        file = folder / FILE_NAME
        try:
            if cause := damage(file):
                raise Fault(f"the database {file} is damaged: {cause}. {REMEDY}")
            if not file.exists():
                create(file)
            close_to_others(file)
            tree = _Tree(file)
        except (sqlite3.Error, OSError) as error:
            raise Fault(f"cannot open {file}: {error}") from None
        with contextlib.closing(tree), ThreadPoolExecutor(1, "sqlite") as thread:
            yield SqliteDatabase(tree, thread)


class SqliteStore:
    """The `Store` of one client of a `SqliteDatabase`."""

    def __init__(self, database: SqliteDatabase, session: int) -> None:
        self._database = database
        self._tree = database.tree
        self._session = session

    @property
    def session(self) -> int | None:
        return self._session if self._session in self._database.listeners and not self.failure else None

    @property
    def failure(self) -> str | None:
        return self._database.failure

    def open(self, on_change: Callable[[], None]) -> None:
        self._database.listeners[self._session] = on_change
        on_change()

    async def close(self) -> None:
        self._database.listeners.pop(self._session, None)
        with contextlib.suppress(Unavailable):  # The next start deletes what is left.
            for parent in await self._database.run(lambda: self._tree.end_session(self._session)):
                self._database.changed(parent)

    async def read(self, paths: Sequence[str]) -> list[Node | None]:
        self._check_open()
        return await self._database.run(lambda: [self._tree.read(path) for path in paths])

    async def children(self, paths: Sequence[str]) -> list[list[str]]:
        self._check_open()
        return await self._database.run(lambda: [self._tree.children(path) for path in paths])

    async def watch(self, path: str) -> None:
        self._database.watch(path, self._check_open())

    async def sync(self) -> None:
        await self._database.try_again()
        self._check_open()

    async def commit(self, ops: Sequence[Op]) -> Outcome:
        check_size(ops)
        self._check_open()
        try:
            outcome = await self._database.run(lambda: self._tree.commit(ops, self._session))
        except Unavailable:
            return Unknown()
        if isinstance(outcome, Committed):
            for op in ops:
                if isinstance(op, Put | Delete):
                    self._database.changed(op.path)
                if isinstance(op, Create | Delete):
                    self._database.changed(_split(op.path)[0])
        return outcome

    def _check_open(self) -> Callable[[], None]:
        if self.session is None:
            raise Unreachable(self.failure or "the embedded store is closed")
        return self._database.listeners[self._session]
