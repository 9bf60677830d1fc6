"""Bound a replica's connections, and end those whose clients are slow, stalled or do not speak HTTP.

Deadlines count the ticks of one patrol, so a call sets no timer, and a pause of the replica is not blamed on clients.
"""

import asyncio
import logging
import math
from dataclasses import dataclass
from http import HTTPStatus
from typing import cast

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import LineTooLong

from ring.errors import Fault
from ringyard.server.admission import Admission
from ringyard.server.framing import Head, read_head
from ringyard.server.quick_lane import QuickLane, on_the_wire
from ringyard.server.replies import problem_reply
from scheduler.errors import Busy, Invalid, TooLarge

log = logging.getLogger(__name__)

_LINE_BYTES = 8190
_HEADERS = 100
_HEAD_BYTES = 64 * 2**10
_READ_BUFFER_BYTES = 64 * 2**10
_SUBMISSION_WEIGHT = 2
_SUBMISSIONS = (b"POST /v1/requests", b"POST /v1/batch")
_NEVER_SECONDS = 10**9
_HEAD_LIMITS = f"the limits are {_LINE_BYTES} bytes in a line, {_HEADERS} headers and {_HEAD_BYTES} bytes in all"


@dataclass(frozen=True)
class Patience:
    connections: int = 4096
    tick_seconds: float = 1.0
    head_ticks: int = 10
    body_ticks: int = 10
    body_bytes_per_tick: int = 128 * 2**10
    """A body earns one more tick for each so many bytes."""
    idle_ticks: int = 75
    """Longer than a proxy or a client keeps a connection for reuse, so that it is they who close it."""
    unread_ticks: int = 20
    unread_bytes: int = 128 * 2**20
    """Of replies, over all connections."""


class Connections:
    """The protocol factory for a listening socket."""

    def __init__(self, server: web.Server, lane: QuickLane, admission: Admission, patience: Patience) -> None:
        self.lane = lane
        self.admission = admission
        self.busy_reply = problem_reply(admission.refusal())
        self.patience = patience
        self.tick = 0
        self.open: dict[_Connection, None] = {}
        self.waiting: dict[_Connection, int] = {}
        """Those with no call running, and since when; the longest first."""
        self.arriving: set[_Connection] = set()
        """Those whose POST has been read, and will be weighed when the event loop gets to it."""
        self._server = server
        self._handle = server.request_handler
        server.request_handler = self._run_call

    def __call__(self) -> asyncio.Protocol:
        return _Connection(self, self._server)

    @property
    def full(self) -> bool:
        arriving = len(self.arriving) + self.lane.arriving
        return self.admission.weight + _SUBMISSION_WEIGHT * arriving >= self.admission.limit

    async def patrol(self) -> None:
        while True:
            await asyncio.sleep(self.patience.tick_seconds)
            self.tick += 1
            for connection in list(self.open):
                connection.inspect()
            unread = 0
            for connection in sorted((each for each in self.open if each.unread), key=lambda each: -each.last_read):
                unread += connection.unread
                if unread > self.patience.unread_bytes:
                    connection.drop()

    def add(self, connection: "_Connection") -> None:
        """At the limit, whoever has kept the replica waiting longest makes way, so that they cannot shut others out."""
        if len(self.open) >= self.patience.connections:
            slowest = self._slowest()
            if slowest is None:
                connection.refuse(Busy(f"this replica is at its limit of {self.patience.connections} connections"))
                return
            slowest.drop()
        self.open[connection] = None
        self.rest(connection)

    def _slowest(self) -> "_Connection | None":
        idlest, since = next(iter(self.waiting.items()), (None, self.tick))
        if since < self.tick - 1:
            return idlest
        # The idlest may have only just connected.
        return next((each for each in self.open if each.in_body), idlest)

    def rest(self, connection: "_Connection") -> None:
        self.waiting.pop(connection, None)
        self.waiting[connection] = self.tick

    def remove(self, connection: "_Connection") -> None:
        self.open.pop(connection, None)
        self.arriving.discard(connection)
        self.waiting.pop(connection, None)

    async def _run_call(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(_Connection, request.protocol)
        connection.begin_call(request.content)
        self.arriving.discard(connection)
        self.waiting.pop(connection, None)
        try:
            return await self._handle(request)
        finally:
            if connection in self.open:
                self.waiting[connection] = self.tick


class _Connection(web.RequestHandler):
    """Gives each call to the quick lane or to aiohttp. It changes lanes only between calls, when neither has any."""

    __slots__ = (
        *("_all", "_body", "_call_began", "_head_began", "_received", "_socket", "last_read", "unread"),
        *("_held", "_in_quick_call", "_owed", "_replied_at"),
    )

    def __init__(self, connections: Connections, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # ringyard/server/bodies.py does it, within the limit.
            keepalive_timeout=_NEVER_SECONDS,  # It would take a connection in the quick lane for an idle one.
            max_line_size=_LINE_BYTES,
            max_field_size=_LINE_BYTES,
            max_headers=_HEADERS,
            read_bufsize=_READ_BUFFER_BYTES,
        )
        self._all = connections
        self._body: StreamReader | None = None
        self._head_began: int | None = None
        self._call_began = self._received = self.unread = 0
        self.last_read = connections.tick
        self._held = b""
        """The start of a quick call, or what came while one is running."""
        self._in_quick_call = False
        self._owed = 0
        """How many bytes of the latest call are still to come. Below 0, for good, once that is in doubt."""
        self._replied_at = -math.inf

    @property
    def in_body(self) -> bool:
        return self._body is not None and not self._body.is_eof()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)  # aiohttp forgets it on closing, while it may still be open.
        self._all.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._all.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not data:  # aiohttp's own call, to go on with what it has.
            self._parse(data)
        elif self._in_quick_call:
            self._held += data
            if len(self._held) > _READ_BUFFER_BYTES:
                self._socket.pause_reading()
        elif self._owed:
            self._owed -= len(data)
            self._parse(data)
        else:
            self._choose_lane(self._held + data, may_hold=True)

    def _choose_lane(self, data: bytes, *, may_hold: bool) -> None:
        """`data` starts a call."""
        self._held = b""
        head = read_head(data)
        owed = head.end - len(data) if head else -1
        if head and (owed == 0 or (owed > 0 and may_hold)) and self._is_idle() and self._take(head, data):
            return
        self._owed = owed
        self._parse(data)

    def _is_idle(self) -> bool:
        """Whether aiohttp has answered all that it was given, and the client has taken every reply."""
        answered = not self._request_count or (self._waiter is not None and not self._waiter.done())
        return answered and not self._socket.get_write_buffer_size()

    def _take(self, head: Head, data: bytes) -> bool:
        connections, whole = self._all, head.end == len(data)
        if whole and connections.full and head.action.partition(b"?")[0] in _SUBMISSIONS:
            self._socket.write(on_the_wire(connections.busy_reply))
            connections.admission.shed += 1
            connections.rest(self)
        elif (request := connections.lane.request(head, data, self._socket)) is None:
            return False
        elif whole:
            self._in_quick_call = True
            connections.waiting.pop(self, None)
            connections.lane.start(request, self._finish_quick_call, self._replied_at)
        else:
            self._held = data  # Many clients send the body apart.
        return True

    def _finish_quick_call(self, reply: bytes) -> None:
        self._in_quick_call, self._replied_at = False, self._loop.time()
        if self._socket.is_closing():
            return
        self._socket.write(reply)
        self._all.waiting[self] = self._all.tick
        if self._held:
            if len(self._held) > _READ_BUFFER_BYTES:
                self._socket.resume_reading()
            self._choose_lane(self._held, may_hold=True)

    def _parse(self, data: bytes) -> None:
        if self._head_began is None and data and self in self._all.waiting and not self.in_body:
            if data.startswith(b"POST") and b"\r\n\r\n" in data:
                self._all.arriving.add(self)
            self._head_began, self._received = self._all.tick, 0
        self._received += len(data)
        super().data_received(data)
        # aiohttp queues a bad chunk as the next call, and would leave this one waiting for the rest of its body.
        if self._body is not None and not self._body.is_eof() and self._messages:
            self._body.set_exception(web.RequestPayloadError("a malformed chunk"))

    def begin_call(self, body: StreamReader) -> None:
        self._body, self._head_began, self._call_began = body, None, self._all.tick

    def inspect(self) -> None:
        if self._held and not self._in_quick_call:
            self._choose_lane(self._held, may_hold=False)  # The deadlines below are for calls that aiohttp has.
        patience, tick = self._all.patience, self._all.tick
        unread = self._socket.get_write_buffer_size()
        if not unread or unread != self.unread:
            self.last_read = tick
        self.unread = unread
        if unread:
            if tick - self.last_read > patience.unread_ticks:
                self.drop()
        elif self._head_began is not None:
            if tick - self._head_began > patience.head_ticks:
                seconds = patience.head_ticks * patience.tick_seconds
                self.refuse(Invalid(f"the headers took longer than the limit of {seconds:g} s"), 408)
            elif tick - self._head_began > 1 and self._received > _HEAD_BYTES:
                self.refuse(TooLarge(f"the headers are too large; {_HEAD_LIMITS}"), 431)
        elif self in self._all.waiting:
            if tick - self._all.waiting[self] > patience.idle_ticks:
                self.drop()
        elif self.in_body:
            allowed = patience.body_ticks + self._received // patience.body_bytes_per_tick
            if tick - self._call_began > allowed:
                seconds = allowed * patience.tick_seconds
                self.refuse(Invalid(f"the body took longer than the limit of {seconds:g} s for its size"), 408)

    def refuse(self, fault: Fault, status: int | None = None) -> None:
        """Answer outside any call, and close."""
        if not self._socket.is_closing():
            self._socket.write(on_the_wire(problem_reply(fault, status), b"Connection: close\r\n"))
        self._all.remove(self)
        if self._socket.get_write_buffer_size():
            self._socket.abort()
        else:
            self._socket.close()

    def drop(self) -> None:
        self._all.remove(self)
        self._socket.abort()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp's own answer and log line would quote the bad line, which may hold a token."""
        if status != HTTPStatus.BAD_REQUEST:
            return super().handle_error(request, status, exc, message)
        log.debug("malformed HTTP from %s: %s", request.remote, type(exc).__name__)
        if isinstance(exc, LineTooLong) or "too many headers" in (message or "").lower():
            response = problem_reply(TooLarge(f"the URL or the headers are too large; {_HEAD_LIMITS}"), 431)
        else:
            response = problem_reply(Invalid("the call is not valid HTTP/1.1"))
        response.force_close()
        return response

    def log_exception(self, *args: object, **kw: object) -> None:
        """A malformed body that no route read is the client's fault."""
        if not isinstance(kw.get("exc_info"), web.RequestPayloadError | ConnectionError):
            super().log_exception(*args, **kw)
