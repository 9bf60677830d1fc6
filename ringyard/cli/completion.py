"""Names from the cluster, for a shell's completion."""

import os
import time
from collections.abc import Callable, Iterable
from itertools import takewhile

import typer

from ringyard import Client, RingyardError
from ringyard.cli.options import DEFAULT_URL, connect
from scheduler.errors import Invalid

_PATIENCE_SECONDS = 2


def host_names(ctx: typer.Context, incomplete: str) -> list[str]:
    return _names(ctx, incomplete, lambda client: (host.name for host in client.list_hosts()))


def request_ids(ctx: typer.Context, incomplete: str) -> list[str]:
    tenant = ctx.params.get("tenant")
    return _names(ctx, incomplete, lambda client: (request.id for request in client.list_requests(tenant=tenant)))


def _names(ctx: typer.Context, incomplete: str, list_names: Callable[[Client], Iterable[str]]) -> list[str]:
    """What is found in time. A prompt is no place for an error."""
    url = ctx.params.get("url") or os.environ.get("RINGYARD_URL") or DEFAULT_URL
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        with connect(url, f"{_PATIENCE_SECONDS}s") as client:
            in_time = takewhile(lambda _: time.monotonic() < deadline, list_names(client))
            return sorted({name for name in in_time if name.startswith(incomplete)})
    except (RingyardError, Invalid):
        return []
