"""The commands submit and release, and the flags that describe a request."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ring.errors import Fault
from ringyard import ApiError, Client, Instance, Refused, Request, Route, Unavailable, Victim
from ringyard.cli import jobs, movers, options, output
from ringyard.cli.job_files import with_listed_files
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from scheduler.model.amounts import FOREVER, parse_amount, parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.names import check_key, check_name, check_text, shown
from scheduler.model.selectors import joined_text

File = Annotated[Path | None, typer.Argument(help="A request in YAML or JSON; - is standard input.")]
Tenant = Annotated[str | None, typer.Option(help="The tenant that the id belongs to.")]

_NAMED_RESOURCES = ("cpu", "memory", "disk", "gpu", "gpu_memory")
_PROFILE_FIELDS = ("profile", "book", "margin")
_MEMBER_FIELDS = ("resources", "shared", "count", "where", "prefer", "image", "cells", "exclusive", *_PROFILE_FIELDS)
_DURATIONS = ("duration", "max_runtime", "ttl")
_AS_GIVEN = ("cells", "count", "image", "strategy", "id", "tenant", "priority", *_DURATIONS, *_PROFILE_FIELDS)


def _flag(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The request", **settings)


def _term(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Its turn and its life")


@dataclass(frozen=True)
class RequestFlags:
    """The flags that describe a request, which `submit`, `plan`, `explain` and `capacity` share."""

    cpu: Annotated[str | None, _flag("Cores per instance: 2, 0.5 or 500m.")] = None
    memory: Annotated[str | None, _flag("Memory per instance, such as 4Gi.")] = None
    disk: Annotated[str | None, _flag("Disk per instance, such as 100Gi.")] = None
    gpu: Annotated[str | None, _flag("Whole GPUs, or a share of one such as 0.5.")] = None
    gpu_memory: Annotated[str | None, _flag("GPU memory per instance, such as 16Gi.")] = None
    resource: Annotated[list[str] | None, _flag("Any other resource. Repeatable.", metavar="NAME=AMOUNT")] = None
    shared: Annotated[list[str] | None, _flag("From a pool, such as ip=1. Repeatable.", metavar="NAME=AMOUNT")] = None
    cells: Annotated[int | None, _flag("NUMA cells that an instance spans evenly; 1 keeps it in one.", min=1)] = None
    exclusive: Annotated[bool, _flag("Each instance has its host to itself.", "--exclusive")] = False
    count: Annotated[int | None, _flag("Instances, placed all or none. 1 if not given.", min=1)] = None
    where: Annotated[list[str] | None, _flag("Such as zone=a or 'zone in (a,b)'. Repeatable.", metavar="SELECTOR")] = (
        None
    )
    prefer: Annotated[list[str] | None, _flag("Like --where, as a wish. Repeatable.", metavar="SELECTOR")] = None
    image: Annotated[str | None, _flag("Prefer hosts that have this image.")] = None
    profile: Annotated[str | None, _flag("The kind of task. A named profile also gives its needs.")] = None
    book: Annotated[str | None, _flag("asked, or learned to be booked by what the profile has used.")] = None
    margin: Annotated[str | None, _flag("Added to what was learned, such as 20%.")] = None
    strategy: Annotated[str | None, _flag("pack or spread.")] = None
    id: Annotated[str | None, _flag("Makes a repeat harmless. Made up if not given.")] = None
    tenant: Annotated[str | None, _flag("The tenant that the id belongs to.")] = None
    priority: Annotated[int | None, _term("Higher goes first, and may preempt. 0 if not given.")] = None
    preemptible: Annotated[bool, _term("A request of higher priority may evict it.", "--preemptible")] = False
    reschedule: Annotated[bool, _term("Place it elsewhere if its host is lost.", "--reschedule")] = False
    duration: Annotated[str | None, _term("How long it is expected to run, such as 2h. Lets it backfill.")] = None
    max_runtime: Annotated[str | None, _term("It expires this long after it is placed.")] = None
    ttl: Annotated[str | None, _term("A lease: it expires unless it is renewed this often.")] = None

    @property
    def has_amounts(self) -> bool:
        return bool(self._fields({}).keys() & {"resources", "shared", "profile", "exclusive"})

    def request(self, file: Path | None, **more: str | None) -> dict[str, Any]:
        """The file's request, if there is one, with these flags in place of its fields."""
        given = self._fields(more)
        if file is None:
            if not self.has_amounts:
                raise Invalid("nothing to place: give a request file, or amounts such as --cpu 2 --memory 4Gi")
            return {"resources": {}} | given
        from ringyard.inventory.files import read_request  # Here, so that other commands start without it.

        request = with_listed_files(read_request(file), file)
        if request.get("members") is not None and given.keys() & _MEMBER_FIELDS:
            raise Invalid(f"{file}: has members, so flags that describe an instance do not apply to it; edit the file")
        for field in ("resources", "shared"):
            if field in given and isinstance(request.get(field), dict):
                given[field] = request[field] | given[field]
        return request | given

    def _fields(self, more: dict[str, str | None]) -> dict[str, Any]:
        named = {name: amount for name in _NAMED_RESOURCES if (amount := getattr(self, name)) is not None}
        for name, amount in named.items():
            parse_amount(name, amount, f"--{name.replace('_', '-')}")
        fields = {
            "resources": _with_pairs(named, self.resource, "--resource", "iops=500") or None,
            "shared": _with_pairs({}, self.shared, "--shared", "ip=1") or None,
            "where": joined_text(self.where, "--where") if self.where else None,
            "prefer": joined_text(self.prefer, "--prefer") if self.prefer else None,
            "exclusive": self.exclusive or None,
            "preemptible": self.preemptible or None,
            "reschedule": self.reschedule or None,
            **{name: getattr(self, name) for name in _AS_GIVEN},
            **more,
        }
        for field, value in fields.items():
            if isinstance(value, str):
                flag = f"--{field.replace('_', '-')}"
                check_text(value, flag, len(value))
                if field in _DURATIONS or (field == "wait" and value != FOREVER):
                    parse_duration(value, flag)
        return {field: value for field, value in fields.items() if value is not None}


def with_request_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each flag in place of a `RequestFlags` or `JobFlags` parameter, and pass the command those objects."""
    given = inspect.signature(command).parameters.values()
    groups = {each.name: each.annotation for each in given if each.annotation in (RequestFlags, jobs.JobFlags)}
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}
    first, *rest = (each for each in given if each.name not in groups)
    shown_flags = (flag for each in flags.values() for flag in each.values())
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (first, *shown_flags, *rest)]

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        gathered = {name: group(**{flag: values.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
        command(**gathered, **values)

    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in parameters}
    return gather


def _with_pairs(named: dict[str, str], pairs: list[str] | None, flag: str, example: str) -> dict[str, str]:
    amounts = dict(named)
    for pair in pairs or ():
        name, equals, amount = pair.rpartition("=")
        if not equals:
            raise Invalid(f"{flag}: {shown(pair)} is not NAME=AMOUNT, such as {example}")
        if check_key(name, flag) in amounts:
            raise Invalid(f"{flag}: {shown(name)} is given twice")
        parse_amount(name, amount, f"{flag} {name}")
        amounts[name] = amount
    return amounts


_ENDED_BADLY = ("failed", "expired", "preempted")


@with_request_flags
def submit(
    flags: RequestFlags,
    job: jobs.JobFlags,
    words: jobs.Words = None,
    wait: Annotated[str | None, typer.Option(help="Queue and wait this long, such as 10m or forever.")] = None,
    no_block: Annotated[bool, typer.Option("--no-block", help="With --wait: exit once it is queued.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show where it would go, and hold nothing.")] = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Place a request, from a file or from flags. Flags override the file's fields.

    A command after -- makes it a job, which workers run; with --image, in that container.

    The status is 1 if it is refused, or if its id stands as failed, expired or preempted.

    Example: ringyard submit --cpu 2 --memory 4Gi --count 50
    """
    file, command = jobs.file_and_command(words or (), has_amounts=flags.has_amounts)
    request = job.applied_to(flags.request(file, wait=wait), command, flags.image)
    if job.array and dry_run:
        raise Invalid("--dry-run: is for one request; `ringyard capacity` says how many copies fit")
    with connect(url, timeout) as client, showing_problems(form):
        if job.after:
            request["after"] = jobs.dependency_ids(client, job.after, request.get("tenant"))
        if job.array:
            jobs.send_array(client, request, job.array, form)
            return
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
        typer.Argument(metavar="ID...", help="The requests or arrays to release.", autocompletion=options.request_ids),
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
    absent = f"Tenant {tenant} has no request {{}}." if tenant else "Found no request {}; is --tenant missing?"
    report: dict[str, list[str]] = {"released": [], "absent": []}
    with connect(url, timeout) as client:
        for id in ids:
            found = jobs.requests_named(client, id, tenant)
            # Waiters go first, or each release would start one. An absent id is released to stop a lost submit.
            holders: list[Request | str] = [*sorted(found, key=lambda each: each.state != "pending")]
            for holder in holders or [id]:
                client.release(holder, tenant=tenant)
            report["released" if found else "absent"].append(id)
            if form is Format.TABLE:
                output.say(f"Released {id}." if found else absent.format(id))
    if form is Format.JSON:
        output.print_json(report)


@contextmanager
def showing_problems(form: Format, *, explainable: bool = True) -> Iterator[None]:
    """A program gets the problem document. A person who is refused is sent to `explain`, if it can take the request."""
    try:
        yield
    except ApiError as error:
        if form is Format.JSON:
            output.print_json(error.raw)
        elif explainable and isinstance(error, Refused):
            error.add_note("`ringyard explain` with the same request says what would help")
        raise


def show_placement(subject: str, instances: Sequence[Instance], route: Route) -> None:
    groups: dict[tuple[str, str], list[Instance]] = defaultdict(list)
    for instance in sorted(instances, key=lambda each: [*map(output.natural_order, (each.member, each.host))]):
        groups[instance.member, instance.host].append(instance)
    hosts = output.counted(len({instance.host for instance in instances}), "host")
    output.say(f"{subject} {output.counted(len(instances), 'instance')} on {hosts}{_route_text(route)}.")
    output.print_table(
        ["MEMBER", "HOST", "INSTANCES", "EACH", "GPUS", "CELLS", "POOLS"],
        ([member, host, *_holdings(group)] for (member, host), group in groups.items()),
        optional=["GPUS", "CELLS", "POOLS"],
    )


def show_victims(subject: str, victims: Sequence[Victim]) -> None:
    names = [movers.request_name(each.tenant, each.id) for each in victims if each.tenant and each.id]
    if hidden := len(victims) - len(names):
        names.append(f"{output.counted(hidden, 'request')} of other tenants")
    if names:
        output.say(f"{subject} {', '.join(names)}.")


def _route_text(route: Route) -> str:
    steps = [*route.shards, *(["the coordinator"] if route.coordinated else [])]
    return f", by way of {', then '.join(steps)}" if steps else ""


def _holdings(instances: list[Instance]) -> list[object]:
    pools = sorted({pair for instance in instances for pair in instance.pools.items()})
    return [
        len(instances),
        output.amounts_text(instances[0].resources),
        ",".join(map(str, sorted({device for instance in instances for device in instance.gpus}))),
        ",".join(map(str, sorted({cell for instance in instances for cell in instance.cells}))),
        ",".join(f"{resource}={pool}" for resource, pool in pools),
    ]
