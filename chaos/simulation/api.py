"""Calls to the real route handlers, without HTTP. Tokens, limits on load and aiohttp itself are left out."""

import logging
from collections.abc import Callable
from typing import Any, cast
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web

from chaos.workload import Reply
from coordinator.events.entries import Cursor, Event, Filter, parse_cursor
from coordinator.replica import Replica
from ring.errors import Fault, Unavailable
from ringyard.server.call import Call
from ringyard.server.event_routes import STREAM_SECONDS
from ringyard.server.replies import problem, problem_reply
from ringyard.server.route import Route
from ringyard.server.routes import ROUTES

log = logging.getLogger(__name__)

SHUTTING_DOWN: Reply = 503, problem(Unavailable("this replica is shutting down; use another"))
_TEMPLATES = [(route, route.path.split("/")) for route in ROUTES]


class Request:
    """The part of aiohttp's request, and of its transport, that handlers use."""

    def __init__(self, method: str, target: str, body: Any, is_closing: Callable[[], bool]) -> None:
        path, _, query = target.partition("?")
        self.route, self.match_info = _match(method, path)
        self.query = dict(parse_qsl(query)) if query else {}
        self.transport = self
        self.is_closing = is_closing
        self._body = b"" if body is None else msgspec.json.encode(body)

    async def read(self) -> bytes:
        return self._body


async def answer(replica: Replica, request: Request) -> Reply:
    try:
        response = await request.route.handler(Call(cast(web.Request, request), replica))
    except Fault as fault:
        response = problem_reply(fault)
    except Exception:
        log.exception("%s %s failed", request.route.method, request.route.path)
        response = problem_reply(Fault("the replica failed; its log has the cause"))
    body = cast(web.Response, response).body
    return response.status, msgspec.json.decode(body) if isinstance(body, bytes) else None


class Stream:
    """One reader of the event stream. It gets what the route would write, without the framing."""

    def __init__(self, target: str) -> None:
        self.reply: Reply | None = None
        self._after = dict(parse_qsl(target.partition("?")[2])).get("after")
        self._events: list[Any] = []
        self._open = True

    def hang_up(self) -> None:
        self._open = False

    async def run(self, replica: Replica) -> None:
        after = parse_cursor(self._after, "after") if self._after else None
        try:
            await replica.events.stream(after, Filter(), self._send, STREAM_SECONDS, lambda: self._open)
        except Fault as fault:
            self.reply = self.reply or (problem(fault)["status"], problem(fault))

    async def _send(self, events: list[Event], _cursor: Cursor) -> None:
        if self._open:
            self._events += msgspec.to_builtins(events)
            self.reply = 200, {"events": self._events}


def _match(method: str, path: str) -> tuple[Route, dict[str, str]]:
    parts = path.split("/")
    for route, template in _TEMPLATES:
        if route.method == method and len(template) == len(parts):
            differing = [pair for pair in zip(template, parts, strict=True) if pair[0] != pair[1]]
            if all(wanted.startswith("{") for wanted, _ in differing):
                return route, {wanted.strip("{}"): part for wanted, part in differing}
    raise LookupError(f"there is no route {method} {path}")
