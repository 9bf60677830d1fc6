"""The command that follows events."""

import sys
from datetime import datetime
from itertools import islice
from typing import Annotated

import typer

from ringyard.api.cluster import Event
from ringyard.cli import output
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.client import wire
from scheduler.names import check_name, check_text

_LOST = "events were lost, as the journal does not reach that far; list again for the present state"


def register(app: typer.Typer) -> None:
    app.command()(events)


def events(
    name: Annotated[str | None, typer.Argument(help="Only the request, host or pool of this name.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="request, host or pool. Repeatable.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Of requests, only this tenant's.")] = None,
    after: Annotated[str | None, typer.Option(metavar="ID", help="Begin after this event instead of now.")] = None,
    count: Annotated[int | None, typer.Option(min=1, max=sys.maxsize, help="Exit after so many events.")] = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Print what happens to requests, hosts and pools, a line each, until interrupted.

    Example: ringyard events --kind request --tenant retail
    """
    for flag, value in (("NAME", name), ("--tenant", tenant)):
        if value is not None:
            check_name(value, flag)
    for flag, text in (("--after", after or ""), ("--kind", ",".join(kind or ()))):
        check_text(text, flag, len(text))
    with connect(url, timeout) as client:
        stream = client.events(kind=kind or None, tenant=tenant, name=name, after=after)
        for _ in islice((event for event in stream if _show(event, form)), count):
            pass


def _show(event: Event, form: Format) -> bool:
    """Returns whether the event is about anything but the stream."""
    if form is Format.JSON:
        output.say(wire.encode(event.raw).decode())
    elif event.kind != "stream":
        subject = f"{event.tenant}/{event.name}" if event.tenant else event.name
        output.say(f"{datetime.now():%H:%M:%S}  {event.id:<14}  {event.kind:<7}  {event.action:<9}  {subject}")
    elif event.action == "reset":
        output.complain(_LOST)
    sys.stdout.flush()  # Whoever reads a pipe wants each line as it comes.
    return event.kind != "stream"
