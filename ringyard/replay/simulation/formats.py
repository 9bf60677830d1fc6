"""Readers of the formats that a simulation takes."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from ringyard.inventory import columns, rows
from ringyard.inventory.columns import Column
from ringyard.inventory.files import check_inventory, read_inventory
from ringyard.inventory.rows import Table, find_table
from ringyard.inventory.text import STANDARD_INPUT, read_text, source_name
from ringyard.replay import formats
from ringyard.replay.formats import SWF, read_huawei_topology
from ringyard.replay.simulation.run import TraceArrival, TraceWorkload
from ringyard.replay.trace import TracePod, TraceRow, check_unique, records_of
from ringyard.server.host_parser import parse_host
from ringyard.server.request_parser import parse_request
from scheduler.model.amounts import WHOLE, parse_amount, parse_duration, units_per_whole
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import HostSpec
from scheduler.model.names import shown
from scheduler.model.requests import Member
from scheduler.model.selectors import parse_selector


@dataclass(frozen=True)
class RequestTable:
    source: str
    table: Table

    def records(self) -> list[TraceRow]:
        return records_of(self.table, self.source)


def split_off_hosts(
    paths: Sequence[Path], is_header: Callable[[list[str]], bool], example: str
) -> tuple[list[RequestTable], list[HostSpec], list[str]]:
    """The tables of requests, the hosts of all other files, and notes on how those were read."""
    tables, others = [], []
    for path in paths:
        if table := find_table(read_text(path), source_name(path), is_header):
            tables.append(RequestTable(source_name(path), table))
        elif path == STANDARD_INPUT:
            raise Invalid(f"standard input: has no header such as {example}; only requests can be read from there")
        else:
            others.append(path)
    if not any(each.table.rows for each in tables):
        raise Invalid(f"the trace has no requests; add a file with rows under a header such as {example}")
    if not others:
        raise Invalid("the trace has no hosts; add an inventory, as `ringyard import` reads it")
    inventory = read_inventory(others)
    check_inventory(inventory)
    for pool in inventory.pools:
        raise Invalid(f"{pool.place}: the pool {shown(pool.document['name'])} cannot be simulated; remove it")
    hosts = [parse_host(host.document) for host in inventory.hosts if not host.cordoned]
    if not hosts:
        raise Invalid("the trace has no host that takes work; all are cordoned or out of service")
    if closed := len(inventory.hosts) - len(hosts):
        inventory.notes.append(f"hosts left out, as they are cordoned or out of service: {closed:,}")
    return tables, hosts, inventory.notes


_FIELDS = ("id", "arrival", "duration", "count", "where", "cells")
_LIKE_ARRIVAL = re.compile(r"arrival[\w ()\[\]-]*", re.IGNORECASE)  # So that a near miss is refused by name.
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_WHOLE_NUMBER = re.compile(r"([0-9]{1,9})(?:[.,]0{1,2})?")


def read_own_trace(paths: Sequence[Path]) -> TraceWorkload:
    tables, hosts, notes = split_off_hosts(
        paths, lambda cells: any(map(_LIKE_ARRIVAL.fullmatch, cells)), "arrival,duration,cpu,memory"
    )
    arrivals, everything = [], []
    for table in tables:
        reader, records = _Reader(table), table.records()
        arrivals += [reader.arrival(record) for record in records]
        everything += records
    check_unique([record for record in everything if record.cells.get("id")], "id")
    for record in everything:
        if _time_form(record) != _time_form(first := everything[0]):
            raise Invalid(
                f"{record.field('arrival')}: is {_time_form(record)}, but {first.place} has {_time_form(first)}"
            )
    return TraceWorkload(hosts, arrivals, notes)


class _Reader:
    """The reader of an operator's own trace: an inventory, and a table of requests with their times."""

    def __init__(self, requests: RequestTable) -> None:
        table = requests.table
        self._amounts = _amount_columns(table.header.cells, f"{requests.source}, line {table.header.line}")
        self._point_may_group = table.delimiter == ";" or any(
            rows.has_decimal_comma(cell)
            for row in table.rows
            for header, cell in zip(table.header.cells, row.cells, strict=False)
            if header.lower() not in ("id", "where")
        )
        self._members: dict[tuple[str, ...], Member] = {}

    def arrival(self, record: TraceRow) -> TraceArrival:
        cells = record.cells
        shape = tuple(cells.get(column, "") for column in ("count", "where", "cells", *self._amounts))
        if shape not in self._members:
            self._members[shape] = self._member(record)
        return TraceArrival(
            record.text("id") or record.place,
            self._members[shape],
            _timestamp(record) if _is_dated(record) else self._seconds(record, "arrival"),
            self._seconds(record, "duration") if cells.get("duration") else None,
        )

    def _member(self, record: TraceRow) -> Member:
        resources = {}
        for header, column in self._amounts.items():
            if record.cells[header]:
                resources[column.key] = amount = self._respelled(record, header, column.unit, column.key)
                parse_amount(column.key, amount, record.field(header))
        if not resources:
            raise Invalid(f"{record.field(next(iter(self._amounts)))}: the row asks for no resource at all")
        body: dict[str, Any] = {"resources": resources, "where": record.cells.get("where") or None}
        body |= {column: _whole_number(record, column) for column in ("count", "cells") if record.cells.get(column)}
        try:
            return parse_request(msgspec.json.encode(body), lambda: "simulated").members[0]
        except (Invalid, TooLarge) as error:
            field, _, cause = error.detail.partition(": ")
            place = f"{record.field(field)}: {cause}" if field in _FIELDS else f"{record.place}: {error.detail}"
            raise type(error)(place) from None

    def _seconds(self, record: TraceRow, column: str) -> float:
        return parse_duration(self._respelled(record, column, ""), record.field(column))

    def _respelled(self, record: TraceRow, header: str, unit: str, resource: str = "") -> str:
        try:
            return rows.respell(record.cells[header], unit, self._point_may_group, resource)
        except ValueError as error:
            raise Invalid(f"{record.field(header)}: {shown(record.cells[header])} {error}") from None


def _amount_columns(headers: list[str], place: str) -> dict[str, Column]:
    """By header, in lower case as records have it."""
    amounts = [header for header in headers if header and header.lower() not in _FIELDS]
    for header in amounts:
        if not columns.is_resource(header):
            raise Invalid(
                f"{place}, column {shown(header)}: cannot be simulated; the known columns are {', '.join(_FIELDS)}, "
                "cpu, memory, disk, gpu, gpu_memory and resource:NAME"
            )
    if not amounts:
        raise Invalid(f"{place}: no column names a resource, such as cpu, memory or resource:NAME")
    try:
        _, *layout = columns.read_header([columns.NAME, *amounts])
    except Invalid as error:
        raise Invalid(f"{place}: {error.detail}") from None
    return {column.header.lower(): column for column in layout if column}


def _whole_number(record: TraceRow, column: str) -> int:
    if match := _WHOLE_NUMBER.fullmatch(record.cells[column]):
        return int(match[1])
    raise Invalid(f"{record.field(column)}: {shown(record.cells[column])} is not a whole number in plain digits")


def _is_dated(record: TraceRow) -> bool:
    return bool(_DATE.match(record.cells["arrival"]))


def _moment(record: TraceRow) -> datetime:
    try:
        return datetime.fromisoformat(record.cells["arrival"])
    except ValueError:
        cell = shown(record.cells["arrival"])
        raise Invalid(f"{record.field('arrival')}: {cell} is not a time such as 2025-03-01T08:30:00Z") from None


def _timestamp(record: TraceRow) -> float:
    moment = _moment(record)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _time_form(record: TraceRow) -> str:
    if not _is_dated(record):
        return "a time from the start"
    return "a date with a time zone" if _moment(record).tzinfo else "a date without a time zone"


_ALIBABA_HISTORY = ("qos", "pod_phase", "scheduled_time")
_ALIBABA_OPTIONAL = ("gpu_spec", "creation_time", "deletion_time", *_ALIBABA_HISTORY)
_EAST_COLUMNS = ("vmid", "cpu", "mem", "at", "lt")
_GIB = 2**30


def alibaba_gpu(paths: Sequence[Path]) -> TraceWorkload:
    nodes, pods = formats.read_records(paths)
    _check_columns(nodes, formats.NODE_COLUMNS)
    _check_columns(pods, (*formats.POD_COLUMNS, *_ALIBABA_OPTIONAL))
    hosts = [parse_host(formats.host_of(node), f"{node.place}: host") for node in nodes]
    notes = []
    if history := [column for column in _ALIBABA_HISTORY if column in pods[0].cells]:
        notes.append(f"Not simulated, as a request has no such field: {', '.join(history)}.")
    if len({"creation_time" in pod.cells for pod in pods}) > 1:
        raise Invalid("some pod lists have the column 'creation_time' and others lack it")
    if "creation_time" not in pods[0].cells:
        _check_columns(pods, (*formats.POD_COLUMNS, "gpu_spec", *_ALIBABA_HISTORY))
        notes.append("The pods have no times, so one arrives each second and none departs.")
    return TraceWorkload(hosts, [_alibaba_arrival(pod, number) for number, pod in enumerate(pods)], notes)


def huawei_east(paths: Sequence[Path]) -> TraceWorkload:
    tables, hosts, notes = split_off_hosts(
        paths, lambda cells: {cell.lower() for cell in cells} >= set(_EAST_COLUMNS), ",".join(_EAST_COLUMNS)
    )
    vms = [record for table in tables for record in table.records()]
    _check_columns(vms, _EAST_COLUMNS)
    check_unique(vms, "vmid")
    members: dict[tuple[int, int], Member] = {}
    arrivals = []
    for vm in vms:
        cpu, memory = size = vm.number("cpu"), vm.number("mem")
        if size not in members:
            members[size] = Member(_above_zero({"cpu": cpu * WHOLE, "memory": memory * _GIB}))
        arrivals.append(TraceArrival(vm.name("vmid"), members[size], _seconds(vm, "at"), _seconds(vm, "lt")))
    return TraceWorkload(hosts, arrivals, notes)


def huawei_topology(paths: Sequence[Path]) -> TraceWorkload:
    trace = read_huawei_topology(paths)
    if rule := next((pod.rule for pod in trace.pods if pod.rule), None):
        raise Invalid(
            f"--simulate cannot simulate groups, and the column 'strategy' has {shown(rule.kind)}; "
            "replay this trace on a cluster"
        )
    arrivals = [TraceArrival(pod.id, _member(pod), number) for number, pod in enumerate(trace.pods)]
    note = "The VMs have no times, so one arrives each second and none departs."
    return TraceWorkload([parse_host(host, f"host {host['name']}") for host in trace.hosts], arrivals, [note])


def _alibaba_arrival(record: TraceRow, number: int) -> TraceArrival:
    pod = formats.pod_of(record)
    if "creation_time" not in record.cells:
        return TraceArrival(pod.id, _member(pod), number)
    at = _seconds(record, "creation_time")
    if not record.text("deletion_time"):
        return TraceArrival(pod.id, _member(pod), at)
    if (duration := _seconds(record, "deletion_time") - at) < 0:
        raise Invalid(f"{record.field('deletion_time')}: is before the pod's creation_time")
    return TraceArrival(pod.id, _member(pod), at, duration)


def _member(pod: TracePod) -> Member:
    amounts = {name: int(amount * units_per_whole(name)) for name, amount in sorted(pod.resources.items())}
    return Member(_above_zero(amounts), where=parse_selector(pod.where, f"{pod.id}: where"), cells=pod.cells)


def _above_zero(amounts: dict[str, int]) -> dict[str, int]:
    return {name: amount for name, amount in amounts.items() if amount}


def _seconds(record: TraceRow, column: str) -> float:
    return parse_duration(record.cells[column], record.field(column))


def _check_columns(records: Iterable[TraceRow], known: Sequence[str]) -> None:
    allowed = set(known)
    for record in records:
        for column in sorted(record.cells.keys() - allowed):
            if record.cells[column]:
                raise Invalid(f"{record.field(column)}: cannot be simulated; the known columns are {', '.join(known)}")


_READERS: dict[str, Callable[[Sequence[Path]], TraceWorkload]] = {
    "alibaba-gpu": alibaba_gpu,
    "huawei-topology": huawei_topology,
    "huawei-east": huawei_east,
    "csv": read_own_trace,
}


def read_workload(format_name: str, paths: Sequence[Path]) -> TraceWorkload:
    if format_name not in _READERS:
        raise Invalid(f"--format: {shown(format_name)} is not a trace format; use {', '.join([*_READERS, SWF])}")
    return _READERS[format_name](paths)
