"""Wait for one moment in the traffic, and act before the frame that shows it is passed on."""

import asyncio
import contextlib
from collections.abc import Callable

from chaos.lab import wire
from chaos.lab.proxy import ZOOKEEPER, Connection, Proxy, Way

_AIM_SECONDS = 8.0

Trigger = Callable[[Connection, Way, bytes], bool]


async def strike(proxy: Proxy, trigger: Trigger, act: Callable[[Connection], object]) -> Connection | None:
    """Returns the connection on which the moment came, if it did."""
    struck: list[Connection] = []
    done = asyncio.Event()

    def tap(connection: Connection, way: Way, frame: bytes) -> None:
        if not struck and trigger(connection, way, frame):
            struck.append(connection)
            act(connection)
            done.set()

    with proxy.tap(tap), contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_AIM_SECONDS):
            await done.wait()
    return struck[0] if struck else None


class HoldGranted:
    """An owner answers the coordinator's call for a hold, so the hold is out and nothing is committed."""

    def __init__(self) -> None:
        self._asked: set[tuple[Connection, int]] = set()

    def __call__(self, connection: Connection, way: Way, frame: bytes) -> bool:
        if connection.callee == ZOOKEEPER:
            return False
        messages = wire.link_messages(frame)
        self._asked.update((connection, each.number) for each in messages if wire.asks_for_a_hold(each))
        return any(wire.is_answer(each) and (connection, each.number) in self._asked for each in messages)


class CommitUnderHold:
    """The coordinator sends a commit while a hold that it was granted is not yet settled."""

    def __init__(self) -> None:
        self._granted = HoldGranted()
        self._holder: str | None = None

    def __call__(self, connection: Connection, way: Way, frame: bytes) -> bool:
        if connection.callee == ZOOKEEPER:
            return way[0] == self._holder and wire.commits_a_request(frame)
        if self._granted(connection, way, frame):
            self._holder = connection.caller
        elif way[0] == self._holder and any(map(wire.settles_a_hold, wire.link_messages(frame))):
            self._holder = None
        return False


class CommitAnswered:
    """ZooKeeper answers a transaction that writes a request, so it has been decided and its sender does not know."""

    def __init__(self) -> None:
        self._sent: set[tuple[Connection, bytes]] = set()

    def __call__(self, connection: Connection, way: Way, frame: bytes) -> bool:
        if way[1] == ZOOKEEPER and wire.commits_a_request(frame):
            self._sent.add((connection, wire.call_number(frame)))
        return way[0] == ZOOKEEPER and (connection, wire.call_number(frame)) in self._sent


def commit_sent(_connection: Connection, way: Way, frame: bytes) -> bool:
    return way[1] == ZOOKEEPER and wire.commits_a_request(frame)
