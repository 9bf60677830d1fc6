"""The commands that show the cluster, once or as it changes."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from itertools import islice
from operator import attrgetter
from typing import Annotated, Generic, NoReturn, TypeVar

import typer

from ringyard import Cordon, Host, Pool, Replica, Request, Unavailable
from ringyard.api.cluster import Event
from ringyard.api.replies import Amount, Document
from ringyard.cli import options, output
from ringyard.cli.jobs import require_named
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, PANEL, Format, Output, Timeout, Url, connect
from ringyard.client import wire
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, check_text
from scheduler.model.selectors import joined_text, parse_selector

Listed = TypeVar("Listed", bound=Document)


class ListFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    NAME = "name"


ListOutput = Annotated[ListFormat, typer.Option("--output", "-o", help="How to print the list.", rich_help_panel=PANEL)]
Watch = Annotated[
    bool, typer.Option("--watch", "-w", help="Go on, and print each row that changes.", rich_help_panel=PANEL)
]

_LEAST_PAUSE_SECONDS = 1.0
_PAUSE_PER_SECOND_OF_READING = 4
"""A watcher of a very long list must not keep a replica busy."""


@dataclass(frozen=True)
class ListTable:
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    optional: Sequence[str] = ()


@dataclass(frozen=True)
class Listing(Generic[Listed]):
    """A list that is printed once, as a table, names or JSON, or followed as it changes."""

    read: Callable[[], list[Listed]]
    name: Callable[[Listed], str]
    table: Callable[[Sequence[Listed]], ListTable]
    when_empty: str
    tenant: Callable[[Listed], str] | None = None
    """For items whose names are unique only within a tenant."""

    def show(self, form: ListFormat, watch: bool) -> None:
        if watch:
            self._watch(form)
        items = self.read()
        if form is ListFormat.JSON:
            output.print_json_list(item.raw for item in items)
        elif items:
            self._print(items, form, output.Columns())
        else:
            output.hint(self.when_empty)

    def _watch(self, form: ListFormat) -> NoReturn:
        shown: dict[tuple[str, str], Listed] = {}
        columns, items, pause = output.Columns(), self.read(), _LEAST_PAUSE_SECONDS
        if not items:
            output.hint(self.when_empty)
        while True:
            now = {(self.tenant(item) if self.tenant else "", self.name(item)): item for item in items}
            if changed := [item for key, item in now.items() if key not in shown or shown[key].raw != item.raw]:
                self._print(changed, form, columns, among=items)
            for tenant, name in sorted(shown.keys() - now.keys()):
                _print_gone(tenant, name, form)
            sys.stdout.flush()
            shown = now
            time.sleep(pause)
            items, seconds = self._read_through_outages()
            pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_PER_SECOND_OF_READING * seconds)

    def _read_through_outages(self) -> tuple[list[Listed], float]:
        complained = False
        while True:
            began = time.monotonic()
            try:
                with output.without_progress():
                    return self.read(), time.monotonic() - began
            except Unavailable as error:
                if not complained:
                    output.complain(f"{error.detail}; still watching")
                complained = True
                time.sleep(_LEAST_PAUSE_SECONDS)

    def _print(
        self, items: Sequence[Listed], form: ListFormat, columns: output.Columns, among: Sequence[Listed] | None = None
    ) -> None:
        """The whole list, `among`, decides the columns."""
        if form is ListFormat.TABLE:
            whole, wanted = among or items, set(map(id, items))
            table = self.table(whole)
            columns.print(table.headers, table.rows, table.optional, only=[id(item) in wanted for item in whole])
            return
        for item in items:
            output.say(self.name(item) if form is ListFormat.NAME else wire.encode(item.raw).decode())


def _print_gone(tenant: str, name: str, form: ListFormat) -> None:
    if form is ListFormat.JSON:
        output.say(wire.encode({"gone": name} | ({"tenant": tenant} if tenant else {})).decode())
    elif form is ListFormat.TABLE:
        output.say(f"{name} is gone" if tenant in ("", "default") else f"{name} of {tenant} is gone")


Item = TypeVar("Item")

Selector = Annotated[
    list[str] | None,
    typer.Option("--selector", "-l", metavar="SELECTOR", help="Such as zone=a, or 'resource:gpu>=4, !spot'."),
]


def hosts(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[HOST]...", help="Only these hosts.", autocompletion=options.host_names),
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
            return sorted(_collect(found, "Reading hosts"), key=lambda host: output.natural_order(host.name))

        none = "No host matches." if labels or state else "No hosts. Add some with `ringyard import FILE`."
        Listing(read, attrgetter("name"), _host_table, none).show(form, watch)


def selector_text(given: list[str] | None) -> str | None:
    """All must hold."""
    if given is None:
        return None
    if not all(parse_selector(text, "--selector") for text in given):
        raise Invalid("--selector: is empty")
    return joined_text(given, "--selector")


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
            return sorted(client.list_pools(), key=lambda pool: output.natural_order(pool.name))

        Listing(read, attrgetter("name"), _pool_table, "No pools. Add some with `ringyard import FILE`.").show(
            form, watch
        )


def requests(
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="Only these requests or arrays.", autocompletion=options.request_ids),
    ] = None,
    state: Annotated[str | None, typer.Option(help="Only those in this state, such as pending or placed.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    group: Annotated[str | None, typer.Option(help="Only those with a constraint that names this group.")] = None,
    watch: Watch = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: ListOutput = ListFormat.TABLE,
) -> None:
    """List the requests, with what they hold and where.

    Example: ringyard requests --state placed --tenant ci
    """
    if ids and (state or group):
        raise Invalid("give either ids or --state and --group")
    named = [check_name(id, "ID") for id in dict.fromkeys(ids or ())]
    with connect(url, timeout) as client:

        def read() -> list[Request]:
            one_by_one = (each for id in named for each in require_named(client, id, tenant))
            found = one_by_one if named else client.list_requests(state=state, tenant=tenant, group=group)
            return sorted(
                _collect(found, "Reading requests"), key=lambda each: (each.tenant, output.natural_order(each.id))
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
    output.say(f"Ring epoch {cluster.epoch}, {output.counted(len(cluster.replicas), 'replica')}.")
    replicas = sorted(cluster.replicas, key=lambda replica: output.natural_order(replica.name))
    output.print_table(
        ["REPLICA", "URL", "HOSTS", "ROLE"], (_replica_row(each, cluster.coordinator) for each in replicas)
    )


def _replica_row(replica: Replica, coordinator: str | None) -> list[object]:
    role = "coordinator" if replica.name == coordinator else ""
    return [replica.name, replica.url, "" if replica.hosts is None else replica.hosts, role]


def _host_table(found: Sequence[Host]) -> ListTable:
    resources = output.in_usual_order(name for host in found for name in (*host.capacity, *host.used))
    headers = ["NAME", "STATE", "OWNER", *map(str.upper, resources), "CELLS", "LABELS", "IMAGES", "CORDON", "RESERVED"]
    return ListTable(
        headers, [_host_row(host, resources) for host in found], optional=["CELLS", "IMAGES", "CORDON", "RESERVED"]
    )


def _pool_table(found: Sequence[Pool]) -> ListTable:
    resources = output.in_usual_order(name for pool in found for name in (*pool.capacity, *pool.used))
    return ListTable(["NAME", *map(str.upper, resources), "WHERE"], [_pool_row(pool, resources) for pool in found])


def _request_table(found: Sequence[Request]) -> ListTable:
    headers = ["ID", "TENANT", "STATE", "INSTANCES", "HOLDS", "HOSTS", "POOLS", "MOVING TO"]
    return ListTable(headers, [*map(_request_row, found)], optional=["POOLS", "MOVING TO"])


def _collect(items: Iterable[Item], title: str) -> list[Item]:
    found = []
    with output.progress(title) as advance:
        for item in items:
            found.append(item)
            advance(1)
    return found


def _host_row(host: Host, resources: list[str]) -> list[str]:
    uses = (output.use_text(resource, host.used, host.capacity) for resource in resources)
    described = str(len(host.cells) or ""), output.labels_text(host.labels), output.some_of(host.images)
    state = host.state if host.resumes in (None, "ready") else f"{host.state},{host.resumes}"
    state += ",exclusive" * host.exclusive
    return [host.name, state, host.owner or "", *uses, *described, _cordons_text(host), _reserved_text(host)]


def _reserved_text(host: Host) -> str:
    """The reservation that decides now, or else the next."""
    if not host.reservations:
        return ""
    first = min(host.reservations, key=lambda each: (not each.active, each.active and bool(each.tenants)))
    more = f" +{len(host.reservations) - 1}" if len(host.reservations) > 1 else ""
    if not first.active:
        return f"{first.name} from {output.local_time(first.start)}{more}"
    return f"{first.name} until {output.local_time(first.end) if first.end else 'deleted'}{more}"


def _cordons_text(host: Host) -> str:
    """Why the host, or some of its GPUs, take no new work."""

    def text(cordon: Cordon) -> str:
        by = f"by {cordon.by}, " if cordon.by else ""
        return f"{cordon.reason} ({by}since {cordon.at.astimezone():%Y-%m-%d %H:%M})".lstrip()

    own = [text(host.cordon)] if host.cordon and (host.cordon.reason or host.cordon.by) else []
    return "; ".join([*own, *(f"GPU {each.gpu}: {text(each)}" for each in host.gpu_cordons)])


def _pool_row(pool: Pool, resources: list[str]) -> list[str]:
    uses = (output.use_text(resource, pool.used, pool.capacity) for resource in resources)
    return [pool.name, *uses, output.selector_text(pool.where)]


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
        output.amounts_text(held),
        output.some_of(instance.host for instance in request.instances),
        output.some_of(pool for instance in request.instances for pool in instance.pools.values()),
        output.some_of(move.target for move in request.moves),
    ]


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
