"""The commands that take and free room: submit and release."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from ring.errors import Fault
from ringyard import ApiError, Client, Instance, Refused, Request, Route, Unavailable, Victim
from ringyard.cli import completion, movers, output, wording
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.cli.request_flags import File, RequestFlags, Tenant, with_request_flags
from scheduler.names import check_name

_ENDED_BADLY = ("failed", "expired", "preempted")


@with_request_flags
def submit(
    flags: RequestFlags,
    file: File = None,
    wait: Annotated[str | None, typer.Option(help="Queue and wait this long, such as 10m or forever.")] = None,
    no_block: Annotated[bool, typer.Option("--no-block", help="With --wait: exit once it is queued.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show where it would go, and hold nothing.")] = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Place a request, from a file or from flags. Flags override the file's fields.

    The status is 1 if it is refused, or if its id stands as failed, expired or preempted.

    Example: ringyard submit --cpu 2 --memory 4Gi --count 50
    """
    request = flags.request(file, wait=wait)
    with connect(url, timeout) as client, showing_problems(form):
        placed = client.submit(request, dry_run=dry_run)
        if wait is not None and not (no_block or dry_run):
            placed = wait_in_queue(client, placed)
    if form is Format.JSON:
        output.print_json(placed.raw)
    elif placed.instances:
        show_placement("Would place" if dry_run else f"Placed {placed.id}:", placed.instances, placed.route)
        show_victims("Would evict" if dry_run else "Evicted", placed.evicts)
    elif placed.state not in _ENDED_BADLY:
        output.say(f"Request {standing(placed)}.")
    if placed.state in _ENDED_BADLY:
        raise Fault(f"{standing(placed)}; release it to use its id again")


def wait_in_queue(client: Client, request: Request) -> Request:
    """The request once it is no longer pending. Meanwhile standard error says why it waits."""
    if request.state != "pending":
        return request
    output.complain(f"{standing(request)}; waiting")
    try:
        return client.wait(request)
    except (KeyboardInterrupt, Unavailable):
        tenant = "" if request.tenant == "default" else f" --tenant {request.tenant}"
        output.complain(f"the request may still be placed; `ringyard release {request.id}{tenant}` cancels it")
        raise


def standing(request: Request) -> str:
    """Its state, and what is known of the cause."""
    causes = [str(cause) for field in ("cause", "detail") if (cause := request.raw.get(field))]
    return f"{request.id} is {request.state}" + (f": {'; '.join(causes)}" if causes else "")


def release(
    ids: Annotated[
        list[str],
        typer.Argument(metavar="ID...", help="The requests to release.", autocompletion=completion.request_ids),
    ],
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Free what requests hold. An id that holds nothing is not an error.

    Example: ringyard release web shop
    """
    for id in ids:
        check_name(id, "ID")
    if tenant is not None:
        check_name(tenant, "--tenant")
    report: dict[str, list[str]] = {"released": [], "absent": []}
    with connect(url, timeout) as client:
        for id in ids:
            try:
                holder: Request | str = client.get_request(id, tenant=tenant)
            except ApiError as error:
                if error.code != "not_found":
                    raise
                holder = id  # Still released, to stop a lost submit that has yet to land.
            client.release(holder, tenant=tenant)
            found = isinstance(holder, Request)
            report["released" if found else "absent"].append(id)
            if form is Format.TABLE:
                output.say(f"Released {id}." if found else f"No request has the id {id}; nothing to release.")
    if form is Format.JSON:
        output.print_json(report)


@contextmanager
def showing_problems(form: Format) -> Iterator[None]:
    """A program gets the problem document; a person who is refused is told where to learn more."""
    try:
        yield
    except ApiError as error:
        if form is Format.JSON:
            output.print_json(error.raw)
        elif isinstance(error, Refused):
            error.add_note("`ringyard explain` with the same request says what would help")
        raise


def show_placement(subject: str, instances: Sequence[Instance], route: Route) -> None:
    groups: dict[tuple[str, str], list[Instance]] = defaultdict(list)
    for instance in sorted(instances, key=lambda each: [*map(wording.natural_order, (each.member, each.host))]):
        groups[instance.member, instance.host].append(instance)
    hosts = wording.counted(len({instance.host for instance in instances}), "host")
    output.say(f"{subject} {wording.counted(len(instances), 'instance')} on {hosts}{_route_text(route)}.")
    output.print_table(
        ["MEMBER", "HOST", "INSTANCES", "EACH", "GPUS", "CELLS", "POOLS"],
        ([member, host, *_holdings(group)] for (member, host), group in groups.items()),
        optional=["GPUS", "CELLS", "POOLS"],
    )


def show_victims(subject: str, victims: Sequence[Victim]) -> None:
    names = [movers.named(each.tenant, each.id) for each in victims if each.tenant and each.id]
    if hidden := len(victims) - len(names):
        names.append(f"{wording.counted(hidden, 'request')} of other tenants")
    if names:
        output.say(f"{subject} {', '.join(names)}.")


def _route_text(route: Route) -> str:
    steps = [*route.shards, *(["the coordinator"] if route.coordinated else [])]
    return f", by way of {', then '.join(steps)}" if steps else ""


def _holdings(instances: list[Instance]) -> list[object]:
    pools = sorted({pair for instance in instances for pair in instance.pools.items()})
    return [
        len(instances),
        wording.amounts_text(instances[0].resources),
        ",".join(map(str, sorted({device for instance in instances for device in instance.gpus}))),
        ",".join(map(str, sorted({cell for instance in instances for cell in instance.cells}))),
        ",".join(f"{resource}={pool}" for resource, pool in pools),
    ]
