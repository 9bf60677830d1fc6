"""The store on ZooKeeper, through kazoo."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Sequence
from typing import Any

from kazoo import exceptions as errors
from kazoo.client import KazooClient
from kazoo.protocol import serialization as requests
from kazoo.retry import KazooRetry
from kazoo.security import CREATOR_ALL_ACL, OPEN_ACL_UNSAFE

from ring.errors import Fault, Unavailable, Unreachable
from ring.store import Committed, Conflict, Node, Op, Outcome, Unknown, check_size
from ring.zookeeper_security import Credentials, TlsHandler, close_tree
from ring.zookeeper_wire import Failure, Multi, MultiRead, PollingHandler, send

_CALL_SECONDS = 15.0  # Electing a ZooKeeper leader stalls writes for about 5 s at full scale.
_CALLS_IN_FLIGHT = 64  # At about 280, kazoo blocks the calling thread.
_PATHS_PER_READ = 500
_CONFLICTS = (errors.BadVersionError, errors.NodeExistsError, errors.NoNodeError, errors.NotEmptyError)


class AccessDenied(Fault):
    """ZooKeeper's access lists shut this client out. Trying again cannot help."""


class ZooKeeperStore:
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
