"""Inventory files: the choice of a reader, and the checks before anything is sent.

A reader is picked by the file's suffix, or else by how its content starts. Whole files are checked first, so a bad one
stores nothing.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ringyard.api.decoding import convert
from ringyard.api.requests import RunningBody
from ringyard.inventory import columns, kubectl, slurm, tabular
from ringyard.inventory.dialects import dialect_of
from ringyard.inventory.documents import ANCHOR_PREFIX, Fields, as_table, inventory_from, parse_json, parse_yaml
from ringyard.inventory.entries import Inventory, InventoryEntry
from ringyard.inventory.rows import Table, find_table, table_in
from ringyard.inventory.running import running_spec
from ringyard.inventory.slurm import has_node_lines, read_sinfo, read_slurm
from ringyard.inventory.text import (
    NO_HINTS,
    OLD_OFFICE_MARK,
    WINDOWS_1252,
    ZIP_MARK,
    FileFormat,
    Hints,
    format_by_suffix,
    read_bytes,
    read_text,
    source_name,
    to_text,
)
from ringyard.inventory.units import is_unit_file, read_unit
from ringyard.inventory.workbooks import Workbook
from ringyard.server.host_parser import parse_host, parse_pool
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import HostSpec
from scheduler.model.names import shown
from scheduler.model.pools import PoolSpec
from scheduler.model.requests import RequestSpec

_LINES = 2**20
_STARTS_LIKE_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*(\]|\{\s*"))')
_STARTS_LIKE_YAML = re.compile(
    r"(?:[ \t]*(?:#.*)?\n)*+ *(?:---|%YAML|- |[\[{]|(?:hosts|pools|work|name|id|apiVersion|kind|items|x-[\w-]+):\s)"
)


@dataclass(frozen=True)
class _Readers:
    """Those for one kind of list: of hosts, or of work."""

    is_header: Callable[[list[str]], bool]
    expected_header: str
    table: Callable[[Table, str, Hints], Inventory]
    documents: Callable[[list[Any], str], Inventory]
    kubernetes: Callable[[list[Any], str], Inventory]
    nothing: str


def _read_host_table(table: Table, source: str, hints: Hints) -> Inventory:
    if slurm.is_header(table.header.cells) and not tabular.is_header(columns.meant(table.header.cells, hints.columns)):
        return read_sinfo(slurm.records_in_table(table, source), source)
    return tabular.read_hosts(table, source, hints)


_HOSTS = _Readers(
    lambda cells: tabular.is_header(cells) or slurm.is_header(cells),
    tabular.EXPECTED_HEADER,
    _read_host_table,
    inventory_from,
    kubectl.read_nodes,
    "no hosts and no pools",
)
_WORK = _Readers(
    tabular.is_work_header,
    tabular.EXPECTED_WORK_HEADER,
    tabular.read_work_table,
    tabular.work_from,
    kubectl.read_pods,
    "no work that runs",
)


def read_inventory(paths: Iterable[Path], hints: Hints = NO_HINTS) -> Inventory:
    """The hosts and pools of all the files. `checks.check_inventory` says whether a server would take them."""
    return _read_all(paths, hints, _HOSTS)


def read_work(paths: Iterable[Path], hints: Hints = NO_HINTS) -> Inventory:
    """The running work in all the files. `checks.check_work` says whether a server would take it."""
    return _read_all(paths, hints, _WORK)


def read_request(path: Path) -> dict[str, Any]:
    """A request, with its fields left for the server to judge."""
    if is_unit_file(path):
        return read_unit(path)
    text, source = read_text(path), source_name(path)
    _check_not_empty(text, source)
    is_json = (format_by_suffix(path) or _guess_format(text)) is FileFormat.JSON
    documents = (parse_json if is_json else parse_yaml)(text, source)
    if len(documents) != 1 or not isinstance(documents[0], Fields):
        raise Invalid(f"{source}: expected one request: a YAML or JSON mapping with `resources` or `members`")
    request = _without_nulls(documents[0], source)
    if request.keys() & {"hosts", "pools"}:
        raise Invalid(f"{source}: describes hosts or pools, not a request; load it with `ringyard import`")
    for field in ("members", "constraints"):
        if isinstance(request.get(field), list):
            request[field] = [
                _without_nulls(each, source) if isinstance(each, Fields) else each for each in request[field]
            ]
    return {field: value for field, value in request.items() if not field.startswith(ANCHOR_PREFIX)}


def _without_nulls(fields: Fields, source: str) -> dict[str, Any]:
    """In YAML, `constraints:` with nothing below it is null."""
    if fields.get("count", 1) is None:
        raise Invalid(f"{source}, line {fields.line}: count is empty; give a number, or leave the field out for 1")
    return {field: value for field, value in fields.items() if value is not None}


def _read_all(paths: Iterable[Path], hints: Hints, readers: _Readers) -> Inventory:
    inventory = Inventory()
    for path in paths:
        found = _read(path, hints, readers)
        if not (found.work if readers is _WORK else found.hosts or found.pools):
            raise Invalid(f"{source_name(path)}: lists {readers.nothing}")
        inventory.extend(found)
    present = {columns.plain(column.header) for column in inventory.columns}
    for header in hints.columns:
        if columns.plain(header) not in present:
            raise Invalid(f"--column: no table has the header {shown(header)}")
    return inventory


def _read(path: Path, hints: Hints, readers: _Readers) -> Inventory:
    data, source = read_bytes(path), source_name(path)
    if data.startswith((ZIP_MARK, OLD_OFFICE_MARK)) or hints.format is FileFormat.XLSX:
        return _read_workbook(Workbook(data, source), source, hints, readers)
    text, encoding = to_text(data, source, hints.encoding, ", or name its --encoding")
    del data
    _check_not_empty(text, source)
    # Some programs call any text for a spreadsheet .xlsx.
    named = hints.format or format_by_suffix(path)
    form = _guess_format(text) if named in (None, FileFormat.XLSX) else named
    if form is FileFormat.SLURM:
        found = read_slurm(text, source, path.parent)
    elif form in (FileFormat.JSON, FileFormat.YAML):
        documents = (parse_json if form is FileFormat.JSON else parse_yaml)(text, source)
        found = _read_documents(documents, source, hints, readers)
    elif text.count("\n") > _LINES:
        raise TooLarge(f"{source}: has more than the limit of {_LINES:,} lines; split it")
    elif table := find_table(text, source, _header_test(hints, readers)):
        found = readers.table(table, source, hints)
    elif readers is _HOSTS and (table := find_table(text, source, slurm.is_header, delimiters=" ")):
        found = read_sinfo(slurm.records_in_table(table, source), source)
    else:
        raise _no_header(source, readers, "separate columns by commas, semicolons or tabs, or name the file's --format")
    if encoding == WINDOWS_1252 and not hints.encoding and not text.isascii():
        found.notes.append(f"{source}: is not UTF-8, and was read as Windows-1252; --encoding names another")
    return found


def _read_documents(documents: list[Any], source: str, hints: Hints, readers: _Readers) -> Inventory:
    if kubectl.is_from_kubernetes(documents):
        return readers.kubernetes(documents, source)
    if readers is _HOSTS and slurm.is_from_slurm(documents):
        return read_sinfo(slurm.records_in_json(documents[0], source), source)
    if (table := as_table(documents)) and _header_test(hints, readers)(table.header.cells):
        return readers.table(table, source, hints)
    return readers.documents(documents, source)


def _read_workbook(book: Workbook, source: str, hints: Hints, readers: _Readers) -> Inventory:
    found = {title: table_in(book.rows(title), _header_test(hints, readers)) for title in book.sheets(hints.sheets)}
    tables = {title: table for title, table in found.items() if table}
    # RVTools' sheets of virtual machines have a host and amounts too.
    if readers is _HOSTS and not hints.sheets:
        tables = {title: table for title, table in tables.items() if dialect_of(table[0].cells)} or tables
    others = ", ".join(shown(title) for title in found if title not in tables)
    if not tables or (hints.sheets and others):
        raise _no_header(source, readers, f"looked in the sheets {others}")
    if len(tables) > 1 and not hints.sheets:
        raise Invalid(
            f"{source}: the sheets {', '.join(map(shown, tables))} each hold such a table; "
            "choose with --sheet NAME, once for each that counts"
        )
    inventory = Inventory(notes=[f"{source}: passed over, for want of such a table: {others}"] if others else [])
    for title, (header, rows) in tables.items():
        inventory.extend(readers.table(Table("", header, list(rows)), f"{source}, sheet {shown(title)}", hints))
    return inventory


def _header_test(hints: Hints, readers: _Readers) -> Callable[[list[str]], bool]:
    return lambda cells: readers.is_header(columns.meant(cells, hints.columns))


def _no_header(source: str, readers: _Readers, remark: str) -> Invalid:
    remedy = "--column 'HEADER=MEANING' reads a header as one of these"
    return Invalid(f"{source}: found no header with {readers.expected_header} ({remedy}); {remark}")


def _check_not_empty(text: str, source: str) -> None:
    if not text or text.isspace():
        raise Invalid(f"{source}: is empty")


def _guess_format(text: str) -> FileFormat:
    if _STARTS_LIKE_JSON.match(text):
        return FileFormat.JSON
    if _STARTS_LIKE_YAML.match(text):
        return FileFormat.YAML
    return FileFormat.SLURM if has_node_lines(text) else FileFormat.CSV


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


def _parsed(
    entries: list[InventoryEntry], kind: str, parse: Callable[[dict[str, object], str], T], step: Progress
) -> list[T]:
    specs = []
    for entry in entries:
        try:
            specs.append(parse(entry.document, kind))
        except (Invalid, TooLarge) as error:
            raise type(error)(_blamed(entry, kind, error.detail)) from None
        step(1)
    return specs


def _blamed(entry: InventoryEntry, kind: str, detail: str) -> str:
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


def _check_unique(entries: Sequence[InventoryEntry], keys: Iterable[str], what: str) -> None:
    first: dict[str, InventoryEntry] = {}
    repeats = [
        f"{shown(entry.document.get('name') or entry.document['id'])} ({earlier.place} and {entry.place})"
        for entry, key in zip(entries, keys, strict=True)
        if (earlier := first.setdefault(key, entry)) is not entry
    ]
    if repeats:
        more = f" and {len(repeats) - _DUPLICATES_SHOWN} more" if len(repeats) > _DUPLICATES_SHOWN else ""
        raise Invalid(f"duplicate {what}: {', '.join(repeats[:_DUPLICATES_SHOWN])}{more}")
