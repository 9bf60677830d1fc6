"""The flags that describe a request, which `submit`, `plan`, `explain` and `capacity` share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from scheduler.amounts import parse_amount
from scheduler.durations import FOREVER, parse_duration
from scheduler.errors import Invalid
from scheduler.names import check_key, check_text, shown

File = Annotated[Path | None, typer.Argument(help="A request in YAML or JSON; - is standard input.")]
Tenant = Annotated[str | None, typer.Option(help="The tenant that the id belongs to.")]

_NAMED_RESOURCES = ("cpu", "memory", "disk", "gpu", "gpu_memory")
_PROFILE_FIELDS = ("profile", "book", "margin")
_MEMBER_FIELDS = ("resources", "shared", "count", "where", "prefer", "image", "cells", *_PROFILE_FIELDS)
_DURATIONS = ("duration", "max_runtime", "ttl")
_AS_GIVEN = ("cells", "count", "image", "strategy", "id", "tenant", "priority", *_DURATIONS, *_PROFILE_FIELDS)


def _flag(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="The request", **settings)


def _term(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Its turn and its life")


@dataclass(frozen=True)
class RequestFlags:
    cpu: Annotated[str | None, _flag("Cores per instance: 2, 0.5 or 500m.")] = None
    memory: Annotated[str | None, _flag("Memory per instance, such as 4Gi.")] = None
    disk: Annotated[str | None, _flag("Disk per instance, such as 100Gi.")] = None
    gpu: Annotated[str | None, _flag("Whole GPUs, or a share of one such as 0.5.")] = None
    gpu_memory: Annotated[str | None, _flag("GPU memory per instance, such as 16Gi.")] = None
    resource: Annotated[list[str] | None, _flag("Any other resource. Repeatable.", metavar="NAME=AMOUNT")] = None
    shared: Annotated[list[str] | None, _flag("From a pool, such as ip=1. Repeatable.", metavar="NAME=AMOUNT")] = None
    cells: Annotated[int | None, _flag("NUMA cells that an instance spans evenly; 1 keeps it in one.", min=1)] = None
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

    def request(self, file: Path | None, **more: str | None) -> dict[str, Any]:
        """The file's request, if there is one, with these flags in place of its fields."""
        given = self._fields(more)
        if file is None:
            if not given.keys() & {"resources", "shared", "profile"}:
                raise Invalid("nothing to place: give a request file, or amounts such as --cpu 2 --memory 4Gi")
            return {"resources": {}} | given
        from ringyard.inventory.files import read_request  # Here, so that other commands start without it.

        request = read_request(file)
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
            "where": ",".join(self.where) if self.where else None,
            "prefer": ",".join(self.prefer) if self.prefer else None,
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
    """Show Typer each flag in place of the command's first parameter, and pass them to it as one `RequestFlags`."""
    flags = inspect.signature(RequestFlags).parameters
    _, *own = inspect.signature(command).parameters.values()
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*own[:1], *flags.values(), *own[1:])]

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        command(RequestFlags(**{name: given.pop(name) for name in flags}), **given)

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
