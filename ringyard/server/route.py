"""What the route table holds for each call."""

from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import NamedTuple

from aiohttp import web

from ringyard.server.access.roles import Access
from ringyard.server.call import Call
from ringyard.server.replies import BareReply

__all__ = ["PAGE", "Access", "Lane", "Route"]

PAGE = ("limit", "cursor")


class Lane(Enum):
    """See ringyard/server/quick_lane. A handler outside the common lane does not stream, or use `call.http`."""

    COMMON = auto()
    QUICK = auto()
    UNHURRIED = auto()
    """The quick lane, for calls that nobody is waiting on."""


class Route(NamedTuple):
    method: str
    path: str
    handler: Callable[[Call], Awaitable[web.StreamResponse | BareReply]]
    access: Access
    options: tuple[str, ...] = ()
    """The query parameters that it takes. Any other is refused, so that a misspelt `dry_run` places nothing."""
    lane: Lane = Lane.COMMON
