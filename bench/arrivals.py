"""A load generator whose calls arrive on a schedule, whether or not earlier ones were answered.

Each arrival takes a free keep-alive connection. It never waits for `Retry-After`, and is never repeated. An arrival
that finds no free connection is not sent, and so does not count as offered.
"""

import asyncio
import itertools
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import uvloop

from bench.load import LoadFailed, whole_reply
from ringyard.local.ports import LOOPBACK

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
    def __init__(self, call: bytes, per_second: float | None) -> None:
        self.tally = Tally()
        self._parts = call.split(SERIAL.encode())
        self._per_second = per_second
        self._free: deque[_Connection] = deque()
        self._timing = True
        self.broken = 0

    async def offer(self, ports: Sequence[int], count: int, seconds: float) -> Tally:
        loop = asyncio.get_running_loop()
        connections: list[_Connection] = []
        try:
            for port in itertools.islice(itertools.cycle(ports), count):
                connections.append((await loop.create_connection(lambda: _Connection(self), LOOPBACK, port))[1])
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

    def _send(self, connection: "_Connection") -> None:
        self.tally.sent += 1
        connection.sent_at = time.perf_counter()
        connection.transport.write((b"%08x" % next(_serials)).join(self._parts))

    def answered(self, connection: "_Connection", status: int, body: bytes) -> None:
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


class _Connection(asyncio.Protocol):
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
