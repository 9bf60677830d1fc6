"""The busiest routes, served without aiohttp's request, router and writer.

Only small, plainly spelt calls take this lane. They pass the same gate, admission and handler as any other.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import cast
from urllib.parse import parse_qsl

from aiohttp import web
from multidict import CIMultiDictProxy, MultiDict, MultiDictProxy

from ringyard.server.quick_lane.framing import Head
from ringyard.server.replies import BareReply
from ringyard.server.route import Lane, Route

_BODY_BYTES = 8 * 2**10
_GATHER_SECONDS = 0.05
_PARAMETER = re.compile(r"\{(\w+)\}")
_PLAIN_NAME = r"(?P<\1>[A-Za-z0-9][A-Za-z0-9._-]*+)"
_PLAIN_QUERY = r"(?:\?([A-Za-z0-9._=&-]*+))?"
_NO_QUERY: MultiDictProxy[str] = MultiDictProxy(MultiDict())
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class QuickRequest:
    """As much of `web.Request` as the gates, `Call` and the log of changes use."""

    __slots__ = ("_action", "body", "headers", "match_info", "query", "query_string", "route", "transport")

    def __init__(
        self, route: Route, match: re.Match[str], headers: CIMultiDictProxy[str], body: bytes, socket: asyncio.Transport
    ) -> None:
        self.route, self.headers, self.body, self.transport = route, headers, body, socket
        self.match_info, self._action = match.groupdict(), match.string
        self.query_string = query = match[match.re.groups]
        self.query = MultiDictProxy(MultiDict(parse_qsl(query, keep_blank_values=True))) if query else _NO_QUERY

    @property
    def body_exists(self) -> bool:
        return bool(self.body)

    @property
    def method(self) -> str:
        return self.route.method

    @property
    def rel_url(self) -> str:
        return self._action.partition(" ")[2]

    @property
    def remote(self) -> str | None:
        peer = self.transport.get_extra_info("peername")
        return str(peer[0]) if peer else None


Answer = Callable[[Route, web.Request, bytes], Awaitable[web.StreamResponse | BareReply]]
Finish = Callable[[bytes], None]


class QuickLane:
    """Matches calls to the routes outside the common lane, and runs them."""

    def __init__(self, table: Iterable[Route], answer: Answer) -> None:
        self._routes = [
            (re.compile(f"{route.method} {_PARAMETER.sub(_PLAIN_NAME, route.path)}{_PLAIN_QUERY}"), route)
            for route in table
            if route.lane is not Lane.COMMON
        ]
        self.arriving = 0
        """Quick calls that have been read, and will be weighed when the event loop gets to them."""
        self._answer = answer
        self._running: dict[QuickRequest, asyncio.Task[None]] = {}
        self._next: list[tuple[QuickRequest, Finish]] = []
        self._gathered: list[tuple[QuickRequest, Finish]] = []
        self._loop = asyncio.get_running_loop()
        self._busy_until = 0.0

    def request(self, head: Head, data: bytes, socket: asyncio.Transport) -> QuickRequest | None:
        """None if the call is not for this lane."""
        if head.end - head.body_start <= _BODY_BYTES:
            action = head.action.decode()
            for pattern, route in self._routes:
                if match := pattern.fullmatch(action):
                    return QuickRequest(route, match, head.headers, data[head.body_start :], socket)
        return None

    def start(self, request: QuickRequest, finish: Finish, last_reply_at: float) -> None:
        """`finish` gets the reply.

        On a busy replica, unhurried calls wait for each other, since a run of like calls costs far less.
        A client that sends one after another is not held up.
        """
        now = self._loop.time()
        if request.route.lane is Lane.QUICK:
            self.arriving += 1
            self._busy_until = now + _GATHER_SECONDS
        elif last_reply_at + _GATHER_SECONDS < now < self._busy_until:
            if not self._gathered:
                self._loop.call_later(_GATHER_SECONDS, self._begin, self._gathered)
            self._gathered.append((request, finish))
            return
        # A turn of the loop later. By then it is known if the client hung up before its call was even read.
        if not self._next:
            self._loop.call_soon(self._begin, self._next)
        self._next.append((request, finish))

    async def close(self) -> None:
        self._next.clear()
        self._gathered.clear()
        running = list(self._running.values())
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    def _begin(self, calls: list[tuple[QuickRequest, Finish]]) -> None:
        for request, finish in calls:
            self._running[request] = self._loop.create_task(self._serve(request, finish))
        calls.clear()

    async def _serve(self, request: QuickRequest, finish: Finish) -> None:
        self.arriving -= request.route.lane is Lane.QUICK
        try:
            reply = await self._answer(request.route, cast(web.Request, request), request.body)
            # After the other calls that end now: a write wakes the client, which may take this core and its caches.
            self._loop.call_soon(finish, on_the_wire(reply))
        except BaseException:
            request.transport.abort()  # Or the client would wait for ever.
            raise
        finally:
            del self._running[request]


def on_the_wire(reply: web.StreamResponse | BareReply) -> bytes:
    """For a reply whose body is at hand."""
    start = _STATUS_LINES[reply.status] + _date_line(int(time.time()))
    if isinstance(reply, BareReply):
        if reply.body is None:
            return start + b"\r\n"
        headers, body = b"Content-Type: application/json\r\n", reply.body
    else:
        headers = "".join(f"{name}: {value}\r\n" for name, value in reply.headers.items()).encode()
        body = cast(bytes, cast(web.Response, reply).body)
    return b"%b%bContent-Length: %d\r\n\r\n%b" % (start, headers, len(body), body)


@lru_cache(maxsize=1)
def _date_line(second: int) -> bytes:
    return f"Date: {formatdate(second, usegmt=True)}\r\n".encode()
