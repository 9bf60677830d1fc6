"""A route: an endpoint of `ringyard/api`, bound to the handler that serves it."""

import inspect
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from aiohttp import web

from ringyard.api.decoding import decode
from ringyard.api.endpoints import Endpoint
from ringyard.api.roles import Access
from ringyard.server.call import Call
from ringyard.server.replies import BareReply

Handler = Callable[[Call], Awaitable[web.StreamResponse | BareReply]]


class Lane(Enum):
    """See ringyard/server/quick_lane. A handler outside the common lane does not stream, or use `call.http`."""

    COMMON = auto()
    QUICK = auto()
    UNHURRIED = auto()
    """The quick lane, for calls that nobody is waiting on."""


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    access: Access
    options: tuple[str, ...] = ()
    """The query parameters that it takes."""
    lane: Lane = Lane.COMMON


class RouteTable(list[Route]):
    """The routes of one module of handlers."""

    def serve(
        self, endpoint: Endpoint[Any], lane: Lane = Lane.COMMON
    ) -> Callable[[Callable[..., Awaitable[Any]]], Handler]:
        """`add`, as a decorator."""
        return lambda handler: self.add(endpoint, handler, lane)

    def add(self, endpoint: Endpoint[Any], handler: Callable[..., Awaitable[Any]], lane: Lane = Lane.COMMON) -> Handler:
        """A handler takes the `Call`. If it has a second parameter, that gets the endpoint's body, decoded."""
        _, *more = inspect.signature(handler).parameters.values()
        served = _with_body(endpoint, handler, more[0].annotation) if more else handler
        options = tuple(parameter.name for parameter in endpoint.query)
        self.append(Route(endpoint.method, endpoint.path, served, endpoint.access, options, lane))
        return served


def _with_body(endpoint: Endpoint[Any], handler: Callable[..., Awaitable[Any]], kind: type) -> Handler:
    if endpoint.takes is None or endpoint.takes.type is not kind:
        raise TypeError(f"{endpoint.method} {endpoint.path} does not take a {kind.__name__}")
    absent = b"" if endpoint.takes.required else b"{}"

    async def served(call: Call) -> Any:
        return await handler(call, decode(await call.body() or absent, kind))

    return served
