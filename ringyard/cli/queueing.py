"""The commands for the queue, leases and resizing."""

from collections.abc import Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Annotated, Any

import typer

from ringyard import Request
from ringyard.cli import options, output
from ringyard.cli.listing import ListFormat, Listing, ListOutput, ListTable, Watch
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.cli.placing import Tenant, show_placement, showing_problems
from scheduler.model.errors import Invalid
from scheduler.model.names import shown

Id = Annotated[str, typer.Argument(metavar="ID", help="The request.", autocompletion=options.request_ids)]

_UNITS = (("d", 86_400), ("h", 3_600), ("m", 60))


def register(app: typer.Typer) -> None:
    for command in (queue, renew, resize, update):
        app.command()(command)


def queue(
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    watch: Watch = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: ListOutput = ListFormat.TABLE,
) -> None:
    """List the waiting requests in order, and why each waits.

    Example: ringyard queue --tenant ci
    """
    with connect(url, timeout) as client:
        none = "Nothing waits. `ringyard submit --wait 10m` queues what does not fit."
        waiters = Listing(
            lambda: list(client.list_queue(tenant=tenant)), attrgetter("id"), _queue_table, none, attrgetter("tenant")
        )
        waiters.show(form, watch)


def renew(
    id: Id,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Restart the lease of a request that was submitted with --ttl.

    Example: ringyard renew build-17
    """
    with connect(url, timeout) as client, showing_problems(form, explainable=False):
        renewed = client.renew(id, tenant=tenant)
    if form is Format.JSON:
        output.print_json(renewed.raw)
    elif renewed.state == "pending":
        output.say(f"{id} is still pending; its lease begins when it is placed.")
    else:
        output.say(f"Renewed {id} for {_span(float(renewed.raw['ttl']))}.")


def resize(
    id: Id,
    resources: Annotated[
        list[str], typer.Argument(metavar="NAME=AMOUNT...", help="Others stay; 0 drops one. Or count=N.")
    ],
    member: Annotated[str | None, typer.Option(help="Which member, if there are several.")] = None,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Change what each instance of a member holds, on the hosts where it stands; or how many there are.

    Example: ringyard resize web cpu=4 memory=8Gi, or ringyard resize web count=10
    """
    amounts = amounts_of(resources)
    count = _count(amounts.pop("count")) if "count" in amounts else None
    with connect(url, timeout) as client, showing_problems(form, explainable=False):
        resized = client.resize(id, amounts or None, count=count, member=member, tenant=tenant)
    if form is Format.JSON:
        output.print_json(resized.raw)
    else:
        show_placement(f"Resized {id}:", resized.instances, resized.route)


def update(
    id: Id,
    priority: Annotated[int | None, typer.Option(help="Higher goes first. A waiter keeps its age.")] = None,
    wait: Annotated[str | None, typer.Option(help="How long it may wait, from its submission; or forever.")] = None,
    duration: Annotated[str | None, typer.Option(help="How long it is expected to run; or none.")] = None,
    max_runtime: Annotated[str | None, typer.Option(help="When it expires, from its placement; or none.")] = None,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Change the priority or the time limits of a waiting or placed request.

    Example: ringyard update train-7 --priority 5 --max-runtime 12h
    """
    given = {"priority": priority, "wait": wait, "duration": duration, "max_runtime": max_runtime}
    fields: dict[str, Any] = {
        name: None if value == "none" else value for name, value in given.items() if value is not None
    }
    with connect(url, timeout) as client, showing_problems(form, explainable=False):
        updated = client.update_request(id, tenant=tenant, **fields)
    if form is Format.JSON:
        output.print_json(updated.raw)
    else:
        output.say(f"Updated {id}, which is {updated.state}.")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise Invalid(f"count: {shown(text)} is not a whole number")
    return int(text)


def amounts_of(pairs: list[str]) -> dict[str, str]:
    amounts: dict[str, str] = {}
    for pair in pairs:
        resource, equals, amount = pair.partition("=")
        if not (resource and equals and amount) or resource in amounts:
            raise Invalid(f"{shown(pair)}: name each resource once, as in cpu=4")
        amounts[resource] = amount
    return amounts


def _queue_table(waiters: Sequence[Request]) -> ListTable:
    headers = ["POSITION", "ID", "TENANT", "PRIORITY", "WAITED", "STARTS IN", "CODE", "WHY"]
    return ListTable(headers, [*map(_waiter_row, waiters)], optional=["STARTS IN"])


def _waiter_row(waiter: Request) -> list[object]:
    now = datetime.now(UTC)
    waited = _span((now - datetime.fromisoformat(waiter.raw["submitted_at"])).total_seconds())
    starts = _span((waiter.expected_start - now).total_seconds()) if waiter.expected_start else ""
    priority = waiter.raw.get("priority", 0)
    return [waiter.position, waiter.id, waiter.tenant, priority, waited, starts, waiter.code or "", waiter.detail or ""]


def _span(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= 2 * size), ("s", 1))
    return f"{max(seconds, 0) / size:.0f}{unit}"
