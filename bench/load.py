"""A closed-loop HTTP load generator that leaves the cores to the servers.

Each client is one keep-alive connection with one call in flight. Calls are encoded before the clock starts, and
a reply is only framed and its status read. A general client costs about as much per call as the server does.
"""

import asyncio
import json
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import uvloop

from ringyard.local.ports import LOOPBACK

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_NO_CONTENT = 204


class LoadFailed(Exception):
    """The run cannot be counted."""


@dataclass
class Outcome:
    seconds: float = 0.0
    latencies_seconds: list[float] = field(default_factory=list)
    statuses: Counter[int] = field(default_factory=Counter)
    first_bodies: dict[int, bytes] = field(default_factory=dict)

    @property
    def per_second(self) -> float:
        return len(self.latencies_seconds) / self.seconds

    def percentile_ms(self, percent: int) -> float:
        """By nearest rank."""
        rank = (percent * len(self.latencies_seconds) + 99) // 100
        return sorted(self.latencies_seconds)[rank - 1] * 1000

    def require_only(self, status: int) -> None:
        for other, count in self.statuses.items():
            if other != status:
                raise LoadFailed(f"{count} replies were {other}, not {status}: {self.first_bodies[other][:300]!r}")


def encode_call(method: str, path: str, body: object = None) -> bytes:
    content = b"" if body is None else json.dumps(body, separators=(",", ":")).encode()
    head = (
        f"{method} {path} HTTP/1.1\r\nHost: {LOOPBACK}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    return head.encode() + content


def whole_reply(received: bytes) -> tuple[int, bytes] | None:
    """The status and the body, once both have arrived."""
    head, blank_line, body = received.partition(b"\r\n\r\n")
    if not blank_line:
        return None
    status, length = int(head[9:12]), _CONTENT_LENGTH.search(head)
    if length is None and status != _NO_CONTENT:
        raise LoadFailed(f"a {status} reply has no Content-Length")
    return (status, body) if length is None or len(body) >= int(length[1]) else None


def send_all(ports: Sequence[int], calls: Sequence[bytes], clients: int, limit_seconds: float = 300) -> Outcome:
    """Send each call once, from `clients` connections spread evenly over the loopback `ports`."""
    try:
        return uvloop.run(asyncio.wait_for(_send_all(ports, calls, clients), limit_seconds))
    except TimeoutError:
        raise LoadFailed(f"{len(calls)} calls took more than {limit_seconds:g} s") from None


async def _send_all(ports: Sequence[int], calls: Sequence[bytes], clients: int) -> Outcome:
    loop = asyncio.get_running_loop()
    outcome, unsent = Outcome(), iter(calls)
    connections: list[_Connection] = []
    try:
        for number in range(clients):
            port = ports[number % len(ports)]
            _, connection = await loop.create_connection(lambda: _Connection(unsent, outcome), LOOPBACK, port)
            connections.append(connection)
        began = time.perf_counter()
        for connection in connections:
            connection.send_next()
        await asyncio.gather(*(connection.finished for connection in connections))
        outcome.seconds = time.perf_counter() - began
    finally:
        for connection in connections:
            connection.close()
    return outcome


class _Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, unsent: Iterator[bytes], outcome: Outcome) -> None:
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._unsent = unsent
        self._outcome = outcome
        self._received = b""
        self._sent_at = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("a server closed its connection")

    def send_next(self) -> None:
        call = next(self._unsent, None)
        if call is None:
            self.finished.set_result(None)
        else:
            self._sent_at = time.perf_counter()
            self._transport.write(call)

    def data_received(self, data: bytes) -> None:
        self._received += data
        try:
            reply = whole_reply(self._received)
        except LoadFailed as error:
            self._fail(str(error))
            return
        if reply:
            status, body = reply
            self._outcome.latencies_seconds.append(time.perf_counter() - self._sent_at)
            self._outcome.statuses[status] += 1
            self._outcome.first_bodies.setdefault(status, body)
            self._received = b""
            self.send_next()

    def close(self) -> None:
        self.finished.cancel()
        self._transport.close()

    def _fail(self, cause: str) -> None:
        if not self.finished.done():
            self.finished.set_exception(LoadFailed(cause))
