"""The options that every client command shares."""

from enum import StrEnum
from typing import Annotated

import typer

from ringyard import Client
from ringyard.client.settings import DEFAULT_TIMEOUT_SECONDS, DEFAULT_URL, Settings, read_settings
from scheduler.durations import parse_duration
from scheduler.errors import Invalid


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
