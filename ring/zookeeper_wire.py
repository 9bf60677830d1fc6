"""What kazoo lacks: ZooKeeper's multiRead, a lean transaction, results straight to an event loop, and a cheap wait.

The first three go through `KazooClient._call`, the only private part of kazoo that Ringyard uses.
"""

import asyncio
import contextlib
import select
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from kazoo.client import KazooClient
from kazoo.exceptions import EXCEPTIONS, NoNodeError
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.protocol import serialization as requests
from kazoo.protocol.serialization import GetChildren, GetData, read_buffer, read_string, stat_struct, write_string
from kazoo.security import ACL

from ring.store import Check, Create, Delete, Node, Op, Put

_HEADER = struct.Struct("!iBi")  # Operation, done, error.
_INT = struct.Struct("!i")
_END = _HEADER.pack(-1, True, -1)
_STAT_VERSION, _STAT_OWNER = 4, 7
_OP_START = struct.Struct("!iBii")  # A header, and the length of the path.
_TYPES = {
    Create: requests.Create.type,
    Put: requests.SetData.type,
    Delete: requests.Delete.type,
    Check: requests.CheckVersion.type,
}
_EPHEMERAL, _SEQUENTIAL = 1, 2
_SEQUENCE_DIGITS = 10
_FAILED = -1


class Failure(NamedTuple):
    position: int
    error: Exception


class Multi:
    """A transaction. kazoo's own makes several objects for each operation, and for each result."""

    type = requests.Transaction.type

    def __init__(self, root: str, ops: Sequence[Op], acl: Sequence[ACL]) -> None:
        self._ops = ops
        access, pack, parts = _packed_acl(tuple(acl)), _INT.pack, list[bytes]()
        for op in ops:
            path = (root + op.path).encode()
            parts += _OP_START.pack(_TYPES[op.__class__], False, -1, len(path)), path
            if isinstance(op, Create):
                flags = _EPHEMERAL * op.ephemeral + _SEQUENTIAL * op.sequential
                parts += pack(len(op.data)), op.data, access, pack(flags)
            elif isinstance(op, Put):
                parts += pack(len(op.data)), op.data, pack(op.version)
            else:
                parts.append(pack(op.version))
        self._packed = b"".join((*parts, _END))

    def serialize(self) -> bytes:
        return self._packed

    def deserialize(self, buffer: bytes, offset: int) -> list[Failure | int | None]:
        """The failure, or else the number of the last sequential node. kazoo wants it in a list."""
        sequence = None
        for position, op in enumerate(self._ops):
            kind, _, _, number = _OP_START.unpack_from(buffer, offset)
            offset += _HEADER.size
            if kind == _FAILED:
                if number:  # Those before the cause were rolled back, and say 0.
                    return [Failure(position, EXCEPTIONS[number]())]
                offset += _INT.size
            elif isinstance(op, Create):
                offset += _INT.size + number
                if op.sequential:
                    sequence = int(buffer[offset - _SEQUENCE_DIGITS : offset])
            elif isinstance(op, Put):
                offset += stat_struct.size
        return [sequence]


@lru_cache(maxsize=4)
def _packed_acl(acl: tuple[ACL, ...]) -> bytes:
    entries = (_INT.pack(each.perms) + write_string(each.id.scheme) + write_string(each.id.id) for each in acl)
    return _INT.pack(len(acl)) + b"".join(entries)


class MultiRead:
    """Many reads in one call (ZooKeeper 3.6 and later): over ten times faster than a call for each."""

    type = 22

    def __init__(self, paths: Sequence[str], *, children: bool) -> None:
        self._paths = paths
        self._children = children

    def serialize(self) -> bytes:
        header = _HEADER.pack(GetChildren.type if self._children else GetData.type, False, -1)
        encoded = (path.encode() for path in self._paths)
        return b"".join(header + _INT.pack(len(path)) + path + b"\0" for path in encoded) + _END

    def deserialize(self, buffer: bytes, offset: int) -> list[Node | list[str] | None] | Exception:
        """An error is returned, as kazoo would log a traceback for one that is raised."""
        results: list[Node | list[str] | None] = []
        for _ in self._paths:
            kind = _HEADER.unpack_from(buffer, offset)[0]
            offset += _HEADER.size
            if kind == GetData.type:
                data, offset = read_buffer(buffer, offset)
                stat = stat_struct.unpack_from(buffer, offset)
                offset += stat_struct.size
                results.append(Node(data or b"", stat[_STAT_VERSION], stat[_STAT_OWNER]))
                continue
            (number,) = _INT.unpack_from(buffer, offset)
            offset += _INT.size
            if kind == GetChildren.type:
                names = []
                for _ in range(number):
                    name, offset = read_string(buffer, offset)
                    names.append(name)
                results.append(sorted(names))
            elif number == NoNodeError.code:
                results.append([] if self._children else None)
            else:
                error: Exception = EXCEPTIONS[number]()
                return error
        return results


class PollingHandler(SequentialThreadingHandler):  # type: ignore[misc]
    """kazoo waits five times in each call, and each time makes, fills and closes a selector. This is one `poll`."""

    def select(self, read: list[Any], write: list[Any], errors: list[Any], timeout: float) -> tuple[list[Any], ...]:
        poll = select.poll()
        for sockets, event in ((read, select.POLLIN), (write, select.POLLOUT)):
            for each in sockets:
                poll.register(each, event)
        ready = dict(poll.poll(max(timeout, 0) * 1000))
        return [each for each in read if each.fileno() in ready], [each for each in write if each.fileno() in ready], []


class _LoopResult:
    """Takes the place of kazoo's own result object, which would pass through one more thread."""

    def __init__(self, future: asyncio.Future[Any]) -> None:
        self._future = future

    def set(self, value: object = None) -> None:
        self._deliver(self._future.set_exception if isinstance(value, Exception) else self._future.set_result, value)

    def set_exception(self, error: BaseException) -> None:
        self._deliver(self._future.set_exception, error)

    def _deliver(self, setter: Any, value: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._future.get_loop().call_soon_threadsafe(lambda: self._future.done() or setter(value))


def send(client: KazooClient, request: object) -> asyncio.Future[Any]:
    future = asyncio.get_running_loop().create_future()
    client._call(request, _LoopResult(future))
    return future
