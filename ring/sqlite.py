"""The embedded store: one SQLite file, shared by the replicas of one process."""

import asyncio
import contextlib
import itertools
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ring.errors import Fault, Unavailable, Unreachable
from ring.folder_lock import lock_folder
from ring.store import ANY_VERSION, Committed, Conflict, Create, Delete, Node, Op, Outcome, Put, Unknown, check_size

T = TypeVar("T")

FILE_NAME = "ringyard.sqlite"
_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS nodes (
    parent TEXT NOT NULL,
    name TEXT NOT NULL,
    data BLOB NOT NULL,
    version INTEGER NOT NULL DEFAULT 0,
    session INTEGER NOT NULL DEFAULT 0,
    next_child INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (parent, name)
);
CREATE INDEX IF NOT EXISTS ephemeral ON nodes (session) WHERE session != 0;
DELETE FROM nodes WHERE session != 0;
"""
_AT = "parent = ? AND name = ?"


def _split(path: str) -> tuple[str, str]:
    parent, _, name = path.rpartition("/")
    return parent, name


class _Tree:
    """The nodes, as blocking calls."""

    def __init__(self, file: Path) -> None:
        self._sql = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
        self._sql.executescript(_SETUP)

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
            return Committed(sequence)
        finally:
            self._sql.rollback()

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
        self._thread = thread
        self._sessions = itertools.count(1)
        self._watches: dict[str, dict[Callable[[], None], None]] = {}

    def client(self) -> "SqliteStore":
        return SqliteStore(self, next(self._sessions))

    async def run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            raise Unavailable(f"the embedded store failed: {error}") from error

    def watch(self, path: str, notify: Callable[[], None]) -> None:
        self._watches.setdefault(path, {})[notify] = None

    def changed(self, path: str) -> None:
        for notify in self._watches.pop(path, ()):
            notify()


@contextlib.contextmanager
def open_database(folder: Path) -> Iterator[SqliteDatabase]:
    with lock_folder(folder):
        try:
            tree = _Tree(folder / FILE_NAME)
        except sqlite3.Error as error:
            raise Fault(f"cannot open {folder / FILE_NAME}: {error}") from None
        with contextlib.closing(tree), ThreadPoolExecutor(1, "sqlite") as thread:
            yield SqliteDatabase(tree, thread)


class SqliteStore:
    def __init__(self, database: SqliteDatabase, session: int) -> None:
        self._database = database
        self._tree = database.tree
        self._session = session
        self._on_change: Callable[[], None] | None = None

    @property
    def session(self) -> int | None:
        return self._session if self._on_change else None

    def open(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        on_change()

    async def close(self) -> None:
        self._on_change = None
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
        if self._on_change is None:
            raise Unreachable("the embedded store is closed")
        return self._on_change
