"""The cluster under test as a run reaches it over HTTP, whoever started it."""

import asyncio
import contextlib
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import aiohttp

from chaos.history import Ownership, Recorder
from chaos.workload import Reply

_PROBE_SECONDS = 2.0
_POLL_SECONDS = 0.1
_WATCH_SECONDS = 0.25
_FROM_A_PROXY = (502, 504)


async def eventually(reached: Callable[[], Awaitable[object]], seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not await reached():
                await asyncio.sleep(_POLL_SECONDS)
            return True
    return False


def open_session(connector: Callable[..., aiohttp.TCPConnector], token: str = "") -> aiohttp.ClientSession:
    """It sends each call once, on a connection of its own."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return aiohttp.ClientSession(
        connector=connector(limit=0, force_close=True),
        headers=headers,
        timeout=aiohttp.ClientTimeout(),
        middlewares=[_send_once],
    )


async def _send_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """After these errors aiohttp would repeat a PUT or a DELETE, which no history would show."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(str(error)) from error


def without_items(reply: Reply | None, hidden: Callable[[dict[str, Any]], bool]) -> Reply | None:
    """Leave out of a list what the workload did not add, since the checker could not account for it."""
    if reply is None or reply[0] != 200 or not isinstance(reply[1], dict) or "items" not in reply[1]:
        return reply
    return 200, reply[1] | {"items": list(itertools.filterfalse(hidden, reply[1]["items"]))}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text) if text else None
    except ValueError:
        return text


class Target(ABC):
    """The workload's `Cluster`, and what the schedule of faults needs to know of it."""

    def __init__(self, http: aiohttp.ClientSession, recorder: Recorder, size: int) -> None:
        self.size = size
        """How many replicas the run began with."""
        self.members: list[str] = []
        """The names by which clients reach the cluster, whatever has been done to the replicas behind them."""
        self.ownership = Ownership(0, -1, "", {})
        self.recorder = recorder
        self._http = http

    @abstractmethod
    def url(self, member: str) -> str: ...

    @abstractmethod
    def own_address(self) -> str: ...

    @abstractmethod
    async def is_healthy(self) -> bool:
        """Whether it has recovered from every fault."""

    def replicas(self) -> Sequence[str]:
        return self.members

    async def call(self, replica: str, method: str, path: str, body: Any) -> Reply | None:
        while True:
            try:
                reply = await self._call(replica, method, path, body)
                return None if reply[0] in _FROM_A_PROXY else reply
            except aiohttp.ClientConnectorError:  # Nothing was sent, and a replica's first moments are worth a call.
                if replica not in self.members:
                    return None
                await asyncio.sleep(_POLL_SECONDS)
            except (aiohttp.ClientError, OSError):
                return None

    async def listen(self, replica: str, path: str, seconds: float) -> Reply | None:
        reply: Reply | None = None
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(seconds), self._http.get(self.url(replica) + path) as response:
                if response.status in _FROM_A_PROXY:
                    return None
                if response.status != 200:
                    return response.status, _parsed(await response.text(errors="replace"))
                events: list[Any] = []
                reply = 200, {"events": events}
                async for line in response.content:
                    if line.startswith(b"data: ") and line.endswith(b"\n"):
                        events.append(json.loads(line.removeprefix(b"data: ")))
        return reply

    async def probe(self, member: str, path: str) -> Reply | None:
        """A short GET that is not part of the history."""
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self._call(member, "GET", path, None)
        return None

    async def watch_ownership(self) -> None:
        for turn in itertools.count():
            if members := self._not_paused():
                await self._ring(members[turn % len(members)])
            await asyncio.sleep(_WATCH_SECONDS)

    def _not_paused(self) -> Sequence[str]:
        return self.members

    async def _in_one_ring(self) -> bool:
        """Whether every member is ready, and reports the latest ring."""
        names = list(self.members)
        rings = [await self._ring(name) for name in names]
        if not all(ring and ring.epoch == self.ownership.epoch for ring in rings):
            return False
        return all(reply and reply[0] == 200 for reply in [await self.probe(name, "/readyz") for name in names])

    async def _ring(self, member: str) -> Ownership | None:
        reply = await self.probe(member, "/v1/cluster")
        if reply is None or reply[0] != 200:
            return None
        hosts = {each["name"]: each["hosts"] for each in reply[1]["replicas"]}
        seen = Ownership(self.recorder.now(), reply[1]["epoch"], reply[1]["coordinator"], hosts)
        if seen.epoch > self.ownership.epoch or (seen.epoch == self.ownership.epoch and hosts != self.ownership.hosts):
            self.ownership = seen
            self.recorder.add(seen)
        return seen

    async def _call(self, member: str, method: str, path: str, body: Any) -> Reply:
        async with self._http.request(method, self.url(member) + path, json=body, allow_redirects=False) as response:
            text = await response.text(errors="replace")
        return response.status, _parsed(text)
