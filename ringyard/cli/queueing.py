"""The commands for the queue, leases and resizing."""

from collections.abc import Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Annotated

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
    for command in (queue, renew, resize):
        app.command()(command)


def queue(
    tenant: Tenant = None,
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
    with connect(url, timeout) as client, showing_problems(form):
        renewed = client.renew(id, tenant=tenant)
    if form is Format.JSON:
        output.print_json(renewed.raw)
    elif renewed.state == "pending":
        output.say(f"{id} is still pending; its lease begins when it is placed.")
    else:
        output.say(f"Renewed {id} for {_span(float(renewed.raw['ttl']))}.")


def resize(
    id: Id,
    resources: Annotated[list[str], typer.Argument(metavar="NAME=AMOUNT...", help="Others stay; 0 drops one.")],
    member: Annotated[str | None, typer.Option(help="Which member, if there are several.")] = None,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Change what each instance of a member holds, on the hosts where it stands.

    Example: ringyard resize web cpu=4 memory=8Gi
    """
    with connect(url, timeout) as client, showing_problems(form):
        resized = client.resize(id, amounts_of(resources), member=member, tenant=tenant)
    if form is Format.JSON:
        output.print_json(resized.raw)
    else:
        show_placement(f"Resized {id}:", resized.instances, resized.route)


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
