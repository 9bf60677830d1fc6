"""The commands that show the cluster: hosts, pools, requests and status."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Annotated, TypeVar

import typer

from ringyard import Host, Pool, Replica, Request
from ringyard.api.replies import Amount
from ringyard.cli import completion, output, wording
from ringyard.cli.listings import ListFormat, Listing, ListOutput, Table, Watch
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from scheduler.errors import Invalid
from scheduler.names import check_name
from scheduler.selectors import parse_selector

Item = TypeVar("Item")

Selector = Annotated[
    list[str] | None,
    typer.Option("--selector", "-l", metavar="SELECTOR", help="Labels, such as zone=a or 'rack in (r1,r2),!spot'."),
]


def hosts(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[HOST]...", help="Only these hosts.", autocompletion=completion.host_names),
    ] = None,
    selector: Selector = None,
    state: Annotated[str | None, typer.Option(help="Only hosts that are ready, cordoned, draining or lost.")] = None,
    watch: Watch = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: ListOutput = ListFormat.TABLE,
) -> None:
    """List the hosts, with use and capacity.

    Example: ringyard hosts -l zone=a --watch
    """
    if names and (selector or state):
        raise Invalid("give either hosts' names, or --selector and --state")
    named, labels = [check_name(name, "HOST") for name in dict.fromkeys(names or ())], selector_text(selector)
    with connect(url, timeout) as client:

        def read() -> list[Host]:
            found = map(client.get_host, named) if named else client.list_hosts(selector=labels, state=state)
            return sorted(_collect(found, "Reading hosts"), key=lambda host: wording.natural_order(host.name))

        none = "No host matches." if labels or state else "No hosts. Add some with `ringyard import FILE`."
        Listing(read, attrgetter("name"), _host_table, none).show(form, watch)


def selector_text(given: list[str] | None) -> str | None:
    """All must hold."""
    if given is None:
        return None
    if not all(parse_selector(text, "--selector") for text in given):
        raise Invalid("--selector: is empty")
    return ",".join(given)


def pools(
    watch: Watch = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: ListOutput = ListFormat.TABLE,
) -> None:
    """List the pools, with use and capacity.

    Example: ringyard pools -o json
    """
    with connect(url, timeout) as client:

        def read() -> list[Pool]:
            return sorted(client.list_pools(), key=lambda pool: wording.natural_order(pool.name))

        Listing(read, attrgetter("name"), _pool_table, "No pools. Add some with `ringyard import FILE`.").show(
            form, watch
        )


def requests(
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="Only these requests.", autocompletion=completion.request_ids),
    ] = None,
    state: Annotated[str | None, typer.Option(help="Only those pending, placed, expired or preempted.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    watch: Watch = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: ListOutput = ListFormat.TABLE,
) -> None:
    """List the requests, with what they hold and where.

    Example: ringyard requests --state placed --tenant ci
    """
    if ids and state:
        raise Invalid("give either ids or --state")
    named = [check_name(id, "ID") for id in dict.fromkeys(ids or ())]
    with connect(url, timeout) as client:

        def read() -> list[Request]:
            one_by_one = (client.get_request(id, tenant=tenant) for id in named)
            found = one_by_one if named else client.list_requests(state=state, tenant=tenant)
            return sorted(
                _collect(found, "Reading requests"), key=lambda each: (each.tenant, wording.natural_order(each.id))
            )

        Listing(read, attrgetter("id"), _request_table, "No requests.", attrgetter("tenant")).show(form, watch)


def status(url: Url = DEFAULT_URL, timeout: Timeout = DEFAULT_TIMEOUT, form: Output = Format.TABLE) -> None:
    """Show the live replicas, their slices and the coordinator.

    Example: ringyard status --url http://127.0.0.1:7401
    """
    with connect(url, timeout) as client:
        cluster = client.get_cluster()
    if form is Format.JSON:
        output.print_json(cluster.raw)
        return
    output.say(f"Ring epoch {cluster.epoch}, {wording.counted(len(cluster.replicas), 'replica')}.")
    replicas = sorted(cluster.replicas, key=lambda replica: wording.natural_order(replica.name))
    output.print_table(
        ["REPLICA", "URL", "HOSTS", "ROLE"], (_replica_row(each, cluster.coordinator) for each in replicas)
    )


def _replica_row(replica: Replica, coordinator: str | None) -> list[object]:
    role = "coordinator" if replica.name == coordinator else ""
    return [replica.name, replica.url, "" if replica.hosts is None else replica.hosts, role]


def _host_table(found: Sequence[Host]) -> Table:
    resources = wording.in_usual_order(name for host in found for name in (*host.capacity, *host.used))
    headers = ["NAME", "STATE", "OWNER", *map(str.upper, resources), "CELLS", "LABELS", "IMAGES"]
    return Table(headers, [_host_row(host, resources) for host in found], optional=["CELLS", "IMAGES"])


def _pool_table(found: Sequence[Pool]) -> Table:
    resources = wording.in_usual_order(name for pool in found for name in (*pool.capacity, *pool.used))
    return Table(["NAME", *map(str.upper, resources), "WHERE"], [_pool_row(pool, resources) for pool in found])


def _request_table(found: Sequence[Request]) -> Table:
    headers = ["ID", "TENANT", "STATE", "INSTANCES", "HOLDS", "HOSTS", "POOLS", "MOVING TO"]
    return Table(headers, [*map(_request_row, found)], optional=["POOLS", "MOVING TO"])


def _collect(items: Iterable[Item], title: str) -> list[Item]:
    found = []
    with output.progress(title) as advance:
        for item in items:
            found.append(item)
            advance(1)
    return found


def _host_row(host: Host, resources: list[str]) -> list[str]:
    uses = (wording.use_text(resource, host.used, host.capacity) for resource in resources)
    described = str(len(host.cells) or ""), wording.labels_text(host.labels), wording.some_of(host.images)
    state = host.state if host.resumes in (None, "ready") else f"{host.state},{host.resumes}"
    return [host.name, state, host.owner or "", *uses, *described]


def _pool_row(pool: Pool, resources: list[str]) -> list[str]:
    uses = (wording.use_text(resource, pool.used, pool.capacity) for resource in resources)
    return [pool.name, *uses, wording.selector_text(pool.where)]


def _request_row(request: Request) -> list[object]:
    held: dict[str, Amount] = {}
    for instance in request.instances:
        for resource, amount in instance.resources.items():
            held[resource] = held.get(resource, 0) + amount
    return [
        request.id,
        request.tenant,
        request.state,
        len(request.instances),
        wording.amounts_text(held),
        wording.some_of(instance.host for instance in request.instances),
        wording.some_of(pool for instance in request.instances for pool in instance.pools.values()),
        wording.some_of(move.target for move in request.moves),
    ]
