"""The store interface: a tree of versioned nodes, changed only by all-or-nothing transactions.

Paths start with "/". A node is created at version 0, and each `Put` adds 1. A node that is deleted and created
again is back at 0, so a version alone does not identify what a reader saw.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from ring.errors import Unavailable
from ring.tasks import Tasks

ANY_VERSION = -1

TRANSACTION_BYTES = 1_030_000
"""ZooKeeper drops the connection at 1,048,575, failing every call in flight. Every backend has the same limit."""

ROOT_CHARS = 64
_OP_OVERHEAD = 21
_CREATE_OVERHEAD = 100  # Flags and an access list.


class Node(Struct, frozen=True, gc=False):
    data: bytes
    version: int
    session: int = 0
    """The session that an ephemeral node ends with; 0 for any other."""


class Create(Struct, frozen=True, gc=False):
    """Create a node.

    Fails if the node exists or its parent does not. `sequential` appends the parent's next ten-digit number.
    """

    path: str
    data: bytes = b""
    ephemeral: bool = False
    sequential: bool = False


class Put(Struct, frozen=True, gc=False):
    path: str
    data: bytes
    version: int


class Delete(Struct, frozen=True, gc=False):
    """Delete a node. Fails if the node has children."""

    path: str
    version: int


class Check(Struct, frozen=True, gc=False):
    path: str
    version: int


Op = Create | Put | Delete | Check


class Committed(Struct, frozen=True):
    sequence: int | None = None
    """The number given to the last sequential node, if there was one."""


class Conflict(Struct, frozen=True):
    """A transaction's precondition failed. Nothing was written."""

    index: int
    """The first operation that failed. Later ones may be stale too."""


class Unknown(Struct, frozen=True):
    """The transaction may have landed, or may still land."""


Outcome = Committed | Conflict | Unknown


class TransactionTooLarge(ValueError):
    """A transaction exceeds the store's limit. Raised before anything is sent."""


class Store(Protocol):
    """One client's view of the store. Every call raises `Unavailable` rather than wait for a connection.

    A client sees its own writes, and everything committed before them. Other reads may be stale until `sync`.
    """

    @property
    def session(self) -> int | None:
        """The current session, or None while disconnected. An expired session is replaced unasked."""

    @property
    def failure(self) -> str | None:
        """Why there is no session, where that is more than a lost connection. Anyone may be shown it."""

    def open(self, on_change: Callable[[], None]) -> None:
        """Start connecting. `on_change` says that the connection, or something watched, may have changed."""

    async def close(self) -> None:
        """End the session, and with it its ephemeral nodes."""

    async def read(self, paths: Sequence[str]) -> list[Node | None]:
        """Each node, or None where there is none. They are read in order, but not as one snapshot."""

    async def children(self, paths: Sequence[str]) -> list[list[str]]:
        """The sorted names under each path; none for a missing node."""

    async def watch(self, path: str) -> None:
        """Report the next change to an existing node's data or children. A disconnect drops the watch."""

    async def sync(self) -> None:
        """Make later reads see everything that was committed before this call."""

    async def commit(self, ops: Sequence[Op]) -> Outcome:
        """Apply all the operations in order, or none. `Unreachable` means that they were not sent."""


def put_or_create(path: str, data: bytes, version: int | None) -> Op:
    """Write a node that was seen at `version`, or seen to be absent."""
    return Create(path, data) if version is None else Put(path, data, version)


def op_bytes(path_bytes: int, data_bytes: int) -> int:
    """An upper bound for a `Put` on the wire, under any root."""
    return _OP_OVERHEAD + ROOT_CHARS + path_bytes + data_bytes


def transaction_bytes(ops: Iterable[Op]) -> int:
    """An upper bound for these operations on the wire. Paths are ASCII."""
    total = 0
    for op in ops:
        if isinstance(op, Create):
            total += op_bytes(len(op.path), len(op.data)) + _CREATE_OVERHEAD
        else:
            total += op_bytes(len(op.path), len(op.data) if isinstance(op, Put) else 0)
    return total


def check_size(ops: Iterable[Op]) -> None:
    if (size := transaction_bytes(ops)) > TRANSACTION_BYTES:
        raise TransactionTooLarge(f"a transaction of {size} bytes is past the limit of {TRANSACTION_BYTES}")


class Reader:
    """A batching reader: it gathers single reads into one call to the store."""

    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store = store
        self._tasks = tasks
        self._waiting: list[tuple[str, asyncio.Future[Node | None]]] = []
        self._reading = False

    async def read(self, path: str) -> Node | None:
        """The read is sent after this call begins, so it is as fresh as one of its own."""
        future: asyncio.Future[Node | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((path, future))
        if not self._reading:
            self._reading = True
            self._tasks.start(self._drain())
        return await future

    async def _drain(self) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting, []
                try:
                    nodes = await self._store.read([path for path, _ in batch])
                except Unavailable as error:
                    for _, future in batch:
                        if not future.done():
                            future.set_exception(error)
                    continue
                for (_, future), node in zip(batch, nodes, strict=True):
                    if not future.done():
                        future.set_result(node)
        finally:
            self._reading = False
