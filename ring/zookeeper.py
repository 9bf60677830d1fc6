"""The store on ZooKeeper, through kazoo, with its credentials and TLS.

kazoo lacks multiRead, a lean transaction, and results that go straight to an event loop. These use `KazooClient._call`,
the only private part of kazoo that Ringyard needs.
"""

import asyncio
import contextlib
import logging
import re
import select
import socket
import ssl
import struct
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from kazoo import exceptions as errors
from kazoo.client import KazooClient
from kazoo.exceptions import EXCEPTIONS, NoNodeError
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.protocol import serialization as requests
from kazoo.protocol.serialization import GetChildren, GetData, read_buffer, read_string, stat_struct, write_string
from kazoo.retry import KazooRetry
from kazoo.security import ACL, CREATOR_ALL_ACL, OPEN_ACL_UNSAFE

from ring.errors import Fault, Unavailable, Unreachable
from ring.link import SECRET_PATH
from ring.store import (
    ANY_VERSION,
    Check,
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
    """A kazoo handler that waits with one `poll`. kazoo's own builds a selector for each of a call's five waits."""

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


log = logging.getLogger(__name__)

_USER_CHARS = 28  # So that the access list fits the room that ring.store allows in a Create.
_CREDENTIALS = re.compile(rf"([A-Za-z0-9._-]{{1,{_USER_CHARS}}}):([ -~]{{1,1024}})")
_CLOSED = b"closed"
_NODES_AT_ONCE = 32

Send = Callable[[object], Awaitable[Any]]
"""Gives None for a node that does not exist."""


@dataclass(frozen=True)
class Credentials:
    user: str
    password: str = field(repr=False)


def parse_credentials(data: bytes) -> Credentials:
    match = _CREDENTIALS.fullmatch(data.decode("utf-8-sig", "replace").strip())
    if match is None:
        raise ValueError(
            f"expected one line, USER:PASSWORD, with a user of up to {_USER_CHARS} of A-Z a-z 0-9 . _ - "
            "and a password of up to 1024 ASCII characters"
        )
    return Credentials(match[1], match[2])


async def close_tree(send: Send, root: str) -> list[ACL]:
    """Give every node the session's own access list, and return that list.

    Access lists are not inherited, so each node needs one. The root's data says that the walk once ended, so a walk
    that is cut short is made again.
    """
    mark, _ = await send(requests.GetData(root, None))
    acl, _ = await send(requests.GetACL(root))
    if mark == _CLOSED and all(entry.id.scheme == "digest" for entry in acl):
        return list(acl)
    log.info("closing %s in ZooKeeper to clients without the credentials", root)
    await send(requests.SetData(root, b"", ANY_VERSION))
    # The server says how it hashes the password. It would also admit our TLS certificate, which others may share.
    await send(requests.SetACL(root, CREATOR_ALL_ACL, ANY_VERSION))
    acl = [entry for entry in (await send(requests.GetACL(root)))[0] if entry.id.scheme == "digest"]
    await _close_nodes(send, [root], acl)
    await send(requests.Delete(root + SECRET_PATH, ANY_VERSION))  # Anyone could have read it.
    await send(requests.SetData(root, _CLOSED, ANY_VERSION))
    return acl


async def _close_nodes(send: Send, paths: list[str], acl: list[ACL]) -> None:
    async def close(path: str) -> list[str]:
        # Closed before it is listed, so that no open child can be added unseen.
        status = await send(requests.SetACL(path, acl, ANY_VERSION))
        names = await send(requests.GetChildren(path, None)) if status and status.numChildren else None
        return [f"{path}/{name}" for name in names or ()]

    while paths:
        paths, part = paths[:-_NODES_AT_ONCE], paths[-_NODES_AT_ONCE:]
        for children in await asyncio.gather(*map(close, part)):
            paths += children


class TlsHandler(PollingHandler):
    """A kazoo handler for TLS.

    kazoo's own TLS also trusts the system's authorities, and overlooks replies that are already decrypted.
    """

    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__()
        self._context = context
        self._failures: dict[object, str] = {}

    def create_connection(self, address: tuple[str, int], hostname: str, timeout: float, **_: object) -> socket.socket:
        with contextlib.closing(super().create_connection(address, timeout=timeout)) as plain:
            try:
                secured = self._context.wrap_socket(plain, server_hostname=hostname)
            except OSError as error:
                cause = getattr(error, "verify_message", None) or getattr(error, "reason", None) or "no handshake"
                if self._failures.get(address) != cause:
                    log.error("TLS to ZooKeeper at %s:%d failed: %s", hostname, address[1], cause)
                self._failures[address] = cause
                raise
        self._failures.pop(address, None)
        return secured

    def select(self, read: list[Any], write: list[Any], errors: list[Any], timeout: float) -> tuple[list[Any], ...]:
        decrypted = [each for each in read if isinstance(each, ssl.SSLSocket) and each.pending()]
        return (decrypted, [], []) if decrypted else super().select(read, write, errors, timeout)


_CALL_SECONDS = 15.0  # Electing a ZooKeeper leader stalls writes for about 5 s at full scale.
_CALLS_IN_FLIGHT = 64  # At about 280, kazoo blocks the calling thread.
_PATHS_PER_READ = 500
_CONFLICTS = (errors.BadVersionError, errors.NodeExistsError, errors.NoNodeError, errors.NotEmptyError)


class AccessDenied(Fault):
    """ZooKeeper's access lists shut this client out. Trying again cannot help."""


class ZooKeeperStore:
    """The `Store` on one kazoo client."""

    failure = None

    def __init__(
        self,
        servers: str,
        root: str,
        session_timeout: float,
        credentials: Credentials | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._servers = servers
        self._root = root
        self._credentials = credentials
        self._acl = CREATOR_ALL_ACL if credentials else OPEN_ACL_UNSAFE
        self._root_ready = False
        self._preparing = asyncio.Lock()
        self._slots = asyncio.Semaphore(_CALLS_IN_FLIGHT)
        # kazoo's own back-off grows to an hour.
        reconnect = KazooRetry(max_tries=-1, delay=0.05, max_delay=0.5)
        self._client = KazooClient(
            servers,
            timeout=session_timeout,
            connection_retry=reconnect,
            handler=TlsHandler(tls) if tls else PollingHandler(),
            auth_data=[("digest", f"{credentials.user}:{credentials.password}")] if credentials else None,
        )
        self._notify: Callable[[object], None] = lambda _event: None

    @property
    def session(self) -> int | None:
        identity = self._client.client_id
        return int(identity[0]) if identity and identity[0] is not None else None

    def open(self, on_change: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def notify(_event: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(on_change)

        self._notify = notify
        self._client.add_listener(notify)
        self._client.start_async()

    async def close(self) -> None:
        await asyncio.to_thread(self._client.stop)
        self._client.close()

    async def read(self, paths: Sequence[str]) -> list[Node | None]:
        return await self._read_many(paths, children=False)

    async def children(self, paths: Sequence[str]) -> list[list[str]]:
        return await self._read_many(paths, children=True)

    async def watch(self, path: str) -> None:
        await self._call(requests.Exists(self._root + path, self._notify))
        if await self._call(requests.GetChildren(self._root + path, self._notify)) is None:
            raise Unavailable(f"{self._root}{path} is missing from ZooKeeper")

    async def sync(self) -> None:
        if self._credentials and not self._root_ready:
            await self._prepare_root()
        await self._call(requests.Sync("/"))

    async def commit(self, ops: Sequence[Op]) -> Outcome:
        check_size(ops)
        if not self._root_ready:
            await self._prepare_root()
        try:
            (result,) = await self._call(Multi(self._root, ops, self._acl))
        except Unreachable:
            raise
        except Unavailable:
            return Unknown()
        if not isinstance(result, Failure):
            return Committed(result)
        if isinstance(result.error, _CONFLICTS):
            return Conflict(result.position)
        if isinstance(result.error, errors.NoAuthError):
            raise self._denied()
        path = self._root + ops[result.position].path
        raise Unreachable(f"ZooKeeper refused a write to {path}: {type(result.error).__name__}")

    async def _prepare_root(self) -> None:
        async with self._preparing:
            if self._root_ready:
                return
            path = ""
            for part in self._root.split("/")[1:]:
                path += f"/{part}"
                if await self._call(requests.Exists(path, None)) is None:
                    await self._create_folder(path)
            if self._credentials:
                self._acl = await close_tree(self._call, self._root)
            self._root_ready = True

    async def _create_folder(self, path: str) -> None:
        acl = self._acl if path == self._root else OPEN_ACL_UNSAFE  # What lies above the root is shared with others.
        # As a transaction, losing the race to another replica is a value and not an error.
        (result,) = await self._call(requests.Transaction([requests.Create(path, b"", acl, 0)]))
        if isinstance(result, errors.NoAuthError):
            raise self._denied()
        if isinstance(result, Exception) and not isinstance(result, errors.NodeExistsError):
            raise Unreachable(f"ZooKeeper refused to create {path}: {type(result).__name__}")

    def _denied(self) -> AccessDenied:
        if self._credentials is None:
            return AccessDenied(
                f"ZooKeeper keeps {self._root} closed to clients without credentials; give --zookeeper-auth-file"
            )
        return AccessDenied(
            f"ZooKeeper refuses the user {self._credentials.user} access to {self._root}; "
            "--zookeeper-auth-file must hold the user and password that the cluster was first given"
        )

    async def _read_many(self, paths: Sequence[str], *, children: bool) -> list[Any]:
        results: list[Any] = []
        for first in range(0, len(paths), _PATHS_PER_READ):
            part = [self._root + path for path in paths[first : first + _PATHS_PER_READ]]
            results += await self._call(MultiRead(part, children=children))
        return results

    async def _call(self, request: object) -> Any:
        async with self._slots:
            # While suspended kazoo would queue the call, for as long as no server answers.
            if not self._client.connected:
                raise Unreachable(f"no connection to ZooKeeper at {self._servers}")
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    return await send(self._client, request)
            except errors.NoNodeError:
                return None
            except errors.NoAuthError:
                raise self._denied() from None
            except (errors.KazooException, TimeoutError) as error:
                raise Unavailable(f"ZooKeeper at {self._servers} did not answer: {type(error).__name__}") from error
