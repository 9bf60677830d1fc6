"""The options that every client command shares, and shell completion."""

import os
import time
from collections.abc import Callable, Iterable
from enum import StrEnum
from itertools import takewhile
from typing import Annotated

import typer

from ringyard import Client, RingyardError
from ringyard.client.settings import DEFAULT_TIMEOUT_SECONDS, DEFAULT_URL, Settings, read_settings
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


DEFAULT_TIMEOUT = f"{DEFAULT_TIMEOUT_SECONDS:g}s"
PANEL = "Cluster and output"

Url = Annotated[
    str,
    typer.Option("--url", envvar="RINGYARD_URL", help="Replicas to try, joined by commas.", rich_help_panel=PANEL),
]
Timeout = Annotated[
    str,
    typer.Option("--timeout", envvar="RINGYARD_TIMEOUT", help="How long to keep trying.", rich_help_panel=PANEL),
]
Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.", rich_help_panel=PANEL)]

__all__ = ["DEFAULT_TIMEOUT", "DEFAULT_URL", "PANEL", "Format", "Output", "Timeout", "Url", "connect", "settings_from"]


def settings_from(url: str, timeout: str) -> Settings:
    try:
        return read_settings(url, None, parse_duration(timeout, "--timeout"))
    except ValueError as error:
        raise Invalid(str(error)) from None


def connect(url: str, timeout: str) -> Client:
    settings = settings_from(url, timeout)
    return Client(settings.urls, token=settings.token, timeout=settings.timeout_seconds)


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
