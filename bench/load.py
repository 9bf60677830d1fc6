"""HTTP load generators, closed-loop and open-loop.

Each client is one keep-alive connection with one call in flight. Calls are encoded before the clock starts, and
a reply is only framed and its status read. A general client costs about as much per call as the server does.
"""

import asyncio
import itertools
import json
import re
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import cast

import uvloop

from ringyard.local.process import LOOPBACK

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


def with_token(call: bytes, token: str) -> bytes:
    return call.replace(b"\r\n", f"\r\nAuthorization: Bearer {token}\r\n".encode(), 1)


def whole_reply(received: bytes) -> tuple[int, bytes] | None:
    """The status and the body, once both have arrived."""
    head, blank_line, body = received.partition(b"\r\n\r\n")
    if not blank_line:
        return None
    status, length = int(head[9:12]), _CONTENT_LENGTH.search(head)
    if length is None and status != _NO_CONTENT:
        raise LoadFailed(f"a {status} reply has no Content-Length")
    return (status, body) if length is None or len(body) >= int(length[1]) else None


def send_all(
    ports: Sequence[int],
    calls: Iterable[bytes],
    clients: int,
    limit_seconds: float = 300,
    tls: SSLContext | None = None,
) -> Outcome:
    """Send each call once, from `clients` connections spread evenly over the loopback `ports`."""
    try:
        return uvloop.run(asyncio.wait_for(_send_all(ports, calls, clients, tls), limit_seconds))
    except TimeoutError:
        raise LoadFailed(f"the calls took more than {limit_seconds:g} s") from None


async def _send_all(ports: Sequence[int], calls: Iterable[bytes], clients: int, tls: SSLContext | None) -> Outcome:
    loop = asyncio.get_running_loop()
    outcome, unsent = Outcome(), iter(calls)
    connections: list[_Connection] = []
    try:
        for number in range(clients):
            port = ports[number % len(ports)]
            _, connection = await loop.create_connection(lambda: _Connection(unsent, outcome), LOOPBACK, port, ssl=tls)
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
    """One client of the closed-loop generator."""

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


SERIAL = "########"
"""In a call, this is replaced by a number that no other call has."""

_STEP_SECONDS = 0.002
_CATCH_UP_SECONDS = 1.0
_LAST_REPLY_SECONDS = 60.0
_PLACED = b'"state":"placed"'
_BUSY = 429
_serials = itertools.count()


@dataclass
class Tally:
    sent: int = 0
    placed_in_time: int = 0
    placed: int = 0
    """Also those that were acknowledged after the time was up."""
    statuses: Counter[int] = field(default_factory=Counter)
    served_seconds: list[float] = field(default_factory=list)


def offer(ports: Sequence[int], call: bytes, connections: int, seconds: float, per_second: float | None) -> Tally:
    """Without `per_second`, each connection sends again as soon as it is answered."""
    return uvloop.run(_Run(call, per_second).offer(ports, connections, seconds))


class _Run:
    """One run of the open-loop generator, whose calls arrive on a schedule, whether or not earlier ones were answered.

    Each arrival takes a free keep-alive connection. It never waits for `Retry-After`, and is never repeated. An arrival
    that finds no free connection is not sent, and so does not count as offered.
    """

    def __init__(self, call: bytes, per_second: float | None) -> None:
        self.tally = Tally()
        self._parts = call.split(SERIAL.encode())
        self._per_second = per_second
        self._free: deque[_ScheduledConnection] = deque()
        self._timing = True
        self.broken = 0

    async def offer(self, ports: Sequence[int], count: int, seconds: float) -> Tally:
        loop = asyncio.get_running_loop()
        connections: list[_ScheduledConnection] = []
        try:
            for port in itertools.islice(itertools.cycle(ports), count):
                connections.append(
                    (await loop.create_connection(lambda: _ScheduledConnection(self), LOOPBACK, port))[1]
                )
            self._free.extend(connections)
            await self._keep_schedule(seconds)
            self._timing = False
            give_up_at = time.perf_counter() + _LAST_REPLY_SECONDS
            while len(self._free) < count and not self.broken and time.perf_counter() < give_up_at:
                await asyncio.sleep(_STEP_SECONDS)
            if len(self._free) < count:
                raise LoadFailed(f"{count - len(self._free)} calls got no answer; {self.broken} connections broke")
        finally:
            for connection in connections:
                connection.transport.abort()
        return self.tally

    async def _keep_schedule(self, seconds: float) -> None:
        began, skipped = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            due = len(self._free)
            if self._per_second is not None:
                due = int(elapsed * self._per_second) - self.tally.sent - skipped
                skipped += max(0, due - int(_CATCH_UP_SECONDS * self._per_second))
            for _ in range(min(due, len(self._free))):
                self._send(self._free.popleft())
            await asyncio.sleep(_STEP_SECONDS)

    def _send(self, connection: "_ScheduledConnection") -> None:
        self.tally.sent += 1
        connection.sent_at = time.perf_counter()
        connection.transport.write((b"%08x" % next(_serials)).join(self._parts))

    def answered(self, connection: "_ScheduledConnection", status: int, body: bytes) -> None:
        self.tally.statuses[status] += 1
        if status != _BUSY:
            placed = body.count(_PLACED)
            self.tally.placed += placed
            self.tally.placed_in_time += placed * self._timing
            self.tally.served_seconds.append(time.perf_counter() - connection.sent_at)
        if self._timing and self._per_second is None:
            self._send(connection)
        else:
            self._free.append(connection)


class _ScheduledConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, run: _Run) -> None:
        self.sent_at = 0.0
        self._run = run
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._run.broken += 1

    def data_received(self, data: bytes) -> None:
        self._received += data
        if reply := whole_reply(self._received):
            self._received = b""
            self._run.answered(self, *reply)
