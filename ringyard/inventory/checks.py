"""Check whole files before any of them is sent, so that a bad one stores nothing."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ringyard.api.decoding import convert
from ringyard.api.requests import RunningBody
from ringyard.inventory.entries import Entry, Inventory
from ringyard.inventory.running import running_spec
from ringyard.server.host_parser import parse_host, parse_pool
from scheduler.errors import Invalid, TooLarge
from scheduler.hosts import HostSpec
from scheduler.names import shown
from scheduler.requests import RequestSpec
from scheduler.shared import PoolSpec

T = TypeVar("T")
Progress = Callable[[int], object]

_DUPLICATES_SHOWN = 5


def check_inventory(
    inventory: Inventory, on_progress: Progress = lambda _: None
) -> tuple[list[HostSpec], list[PoolSpec]]:
    hosts = _parsed(inventory.hosts, "host", parse_host, on_progress)
    pools = _parsed(inventory.pools, "pool", parse_pool, lambda _: None)
    _check_unique(inventory.hosts, (host.name for host in hosts), "host names")
    _check_unique(inventory.pools, (pool.name for pool in pools), "pool names")
    return hosts, pools


def check_work(inventory: Inventory) -> list[RequestSpec]:
    def parse(document: dict[str, object], field: str) -> RequestSpec:
        return running_spec(convert(document, RunningBody, field), field)

    specs = _parsed(inventory.work, "work", parse, lambda _: None)
    _check_unique(inventory.work, (spec.key for spec in specs), "ids (work on several hosts needs an id on each)")
    return specs


def _parsed(entries: list[Entry], kind: str, parse: Callable[[dict[str, object], str], T], step: Progress) -> list[T]:
    specs = []
    for entry in entries:
        try:
            specs.append(parse(entry.document, kind))
        except (Invalid, TooLarge) as error:
            raise type(error)(_blamed(entry, kind, error.detail)) from None
        step(1)
    return specs


def _blamed(entry: Entry, kind: str, detail: str) -> str:
    """In a table, a field is known by its column."""
    path, _, problem = detail.removeprefix(f"{kind}.").partition(": ")
    for field, header in (entry.headers or {}).items():
        section, _, key = field.partition(".")
        value = entry.document.get(section)
        if key:
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and (field == path or (section == path and key and shown(key) in problem)):
            return f"{entry.place}, column {shown(header)}: {shown(value)}: {problem}"
    return f"{entry.place}: {detail}"


def _check_unique(entries: Sequence[Entry], keys: Iterable[str], what: str) -> None:
    first: dict[str, Entry] = {}
    repeats = [
        f"{shown(entry.document.get('name') or entry.document['id'])} ({earlier.place} and {entry.place})"
        for entry, key in zip(entries, keys, strict=True)
        if (earlier := first.setdefault(key, entry)) is not entry
    ]
    if repeats:
        more = f" and {len(repeats) - _DUPLICATES_SHOWN} more" if len(repeats) > _DUPLICATES_SHOWN else ""
        raise Invalid(f"duplicate {what}: {', '.join(repeats[:_DUPLICATES_SHOWN])}{more}")
