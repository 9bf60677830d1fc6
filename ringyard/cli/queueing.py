"""The commands for the queue, leases, resizing and tenants."""

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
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
    for command in (queue, renew, resize, tenants, tenant):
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
        resized = client.resize(id, _amounts(resources), member=member, tenant=tenant)
    if form is Format.JSON:
        output.print_json(resized.raw)
    else:
        show_placement(f"Resized {id}:", resized.instances, resized.route)


def tenants(url: Url = DEFAULT_URL, timeout: Timeout = DEFAULT_TIMEOUT, form: Output = Format.TABLE) -> None:
    """List the tenants that have a quota or a weight, with what they use.

    Example: ringyard tenants -o json
    """
    with connect(url, timeout) as client:
        found = list(client.list_tenants())
    if form is Format.JSON:
        output.print_json_list(each.raw for each in found)
    elif not found:
        output.hint("No tenant has a quota or a weight. Set one with `ringyard tenant NAME cpu=100`.")
    else:
        rows = (
            [each.name, each.weight, each.max_priority, *map(output.amounts_text, (each.quota, each.used))]
            for each in found
        )
        output.print_table(["NAME", "WEIGHT", "MAX PRIORITY", "QUOTA", "USED"], rows)


def tenant(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tenant.")],
    caps: Annotated[
        list[str] | None, typer.Argument(metavar="[RESOURCE=AMOUNT]...", help="Caps to set; `none` lifts one.")
    ] = None,
    weight: Annotated[str | None, typer.Option(help="Its part in fair share, beside the usual 1.")] = None,
    max_priority: Annotated[
        int | None, typer.Option(min=0, help="The highest priority that its tokens may give.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Drop all its settings.")] = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Show a tenant, or change its settings. What is not named stays, and nothing is evicted.

    Example: ringyard tenant ci cpu=100 memory=400Gi --weight 2
    """
    changing = bool(caps) or weight is not None or max_priority is not None
    if delete and changing:
        raise Invalid("--delete takes no caps, --weight or --max-priority")
    changes = _amounts(caps or [])
    with connect(url, timeout) as client:
        if delete:
            client.delete_tenant(name)
        elif changing:
            old = client.get_tenant(name)
            quota = {resource: cap for resource, cap in {**old.quota, **changes}.items() if cap != "none"}
            client.put_tenant(
                name,
                quota=quota,
                weight=old.weight if weight is None else _weight(weight),
                max_priority=old.max_priority if max_priority is None else max_priority,
            )
        now = client.get_tenant(name)
    if form is Format.JSON:
        output.print_json(now.raw)
    else:
        cap, used = output.amounts_text(now.quota) or "none", output.amounts_text(now.used) or "nothing"
        highest = f", priority up to {now.max_priority}" if now.max_priority else ""
        output.say(f"Tenant {name}: weight {now.weight}{highest}, quota {cap}, uses {used}.")


def _amounts(pairs: list[str]) -> dict[str, str]:
    amounts: dict[str, str] = {}
    for pair in pairs:
        resource, equals, amount = pair.partition("=")
        if not (resource and equals and amount) or resource in amounts:
            raise Invalid(f"{shown(pair)}: name each resource once, as in cpu=4")
        amounts[resource] = amount
    return amounts


def _weight(text: str) -> Decimal:
    try:
        if (weight := Decimal(text)).is_finite():
            return weight
    except InvalidOperation:
        pass
    raise Invalid(f"--weight: {shown(text)} is not a number")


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
