"""Bound a replica's connections, and end those whose clients are slow, stalled or do not speak HTTP.

Deadlines count the ticks of one patrol, so a call sets no timer, and a pause of the replica is not blamed on clients.
"""

import asyncio
import logging
from dataclasses import dataclass
from http import HTTPStatus
from typing import cast

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import LineTooLong

from ring.errors import Fault
from ringyard.server.replies import problem_reply
from scheduler.model.errors import Busy, Invalid, TooLarge

log = logging.getLogger(__name__)

_LINE_BYTES = 8190
_HEADERS = 100
_HEAD_BYTES = 64 * 2**10
READ_BUFFER_BYTES = 64 * 2**10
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

    def __init__(self, server: web.Server, patience: Patience) -> None:
        self.patience = patience
        self.tick = 0
        self.open: dict[Connection, None] = {}
        self.waiting: dict[Connection, int] = {}
        """Those with no call running, and since when; the longest first."""
        self._server = server
        self._handle = server.request_handler
        server.request_handler = self._run_call

    def __call__(self) -> asyncio.Protocol:
        return Connection(self, self._server)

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

    def add(self, connection: "Connection") -> None:
        """At the limit, whoever has kept the replica waiting longest makes way, so that they cannot shut others out."""
        if len(self.open) >= self.patience.connections:
            slowest = self._slowest()
            if slowest is None:
                connection.refuse(Busy(f"this replica is at its limit of {self.patience.connections} connections"))
                return
            slowest.drop()
        self.open[connection] = None
        self.rest(connection)

    def _slowest(self) -> "Connection | None":
        idlest, since = next(iter(self.waiting.items()), (None, self.tick))
        if since < self.tick - 1:
            return idlest
        # The idlest may have only just connected.
        return next((each for each in self.open if each.in_body), idlest)

    def rest(self, connection: "Connection") -> None:
        self.waiting.pop(connection, None)
        self.waiting[connection] = self.tick

    def remove(self, connection: "Connection") -> None:
        self.open.pop(connection, None)
        self.waiting.pop(connection, None)

    async def _run_call(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(Connection, request.protocol)
        connection.begin_call(request.content)
        self.waiting.pop(connection, None)
        try:
            return await self._handle(request)
        finally:
            if connection in self.open:
                self.waiting[connection] = self.tick


class Connection(web.RequestHandler):
    """One client's connection, and how long it has been in each part of a call."""

    __slots__ = ("_all", "_body", "_call_began", "_head_began", "_received", "_socket", "last_read", "unread")

    def __init__(self, connections: Connections, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # ringyard/server/call.py does it, within the limit.
            keepalive_timeout=_NEVER_SECONDS,  # The patrol closes idle connections.
            max_line_size=_LINE_BYTES,
            max_field_size=_LINE_BYTES,
            max_headers=_HEADERS,
            read_bufsize=READ_BUFFER_BYTES,
        )
        self._all = connections
        self._body: StreamReader | None = None
        self._head_began: int | None = None
        self._call_began = self._received = self.unread = 0
        self.last_read = connections.tick

    @property
    def between_calls(self) -> bool:
        return self._head_began is None and self in self._all.waiting and not self.in_body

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
        if data and self.between_calls:
            self._head_began, self._received = self._all.tick, 0
        self._received += len(data)
        super().data_received(data)

    def begin_call(self, body: StreamReader) -> None:
        self._body, self._head_began, self._call_began = body, None, self._all.tick

    def inspect(self) -> None:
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
            self._socket.write(_last_reply(problem_reply(fault, status)))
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


def _last_reply(reply: web.Response) -> bytes:
    """A reply as bytes, for a connection that has no request to write it through."""
    body = cast(bytes, reply.body)
    headers = {**reply.headers, "Content-Length": len(body), "Connection": "close"}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {reply.status} {reply.reason}\r\n{lines}\r\n".encode() + body
