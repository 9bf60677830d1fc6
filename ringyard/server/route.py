"""What the route table holds for each call."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import web

from ringyard.server.access.roles import Access
from ringyard.server.call import Call

__all__ = ["PAGE", "Access", "Route"]

PAGE = ("limit", "cursor")


class Route(NamedTuple):
    method: str
    path: str
    handler: Callable[[Call], Awaitable[web.StreamResponse]]
    access: Access
    options: tuple[str, ...] = ()
    """The query parameters that it takes. Any other is refused, so that a misspelt `dry_run` places nothing."""
