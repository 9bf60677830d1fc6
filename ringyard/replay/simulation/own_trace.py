"""An operator's own trace: an inventory, and a table of requests with their times."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from ringyard.inventory import columns, numbers
from ringyard.inventory.columns import Column
from ringyard.replay.simulation.inventory import RequestTable, split_off_hosts
from ringyard.replay.simulation.workload import Arrival, Workload
from ringyard.replay.tables import Record, check_unique
from ringyard.server.request_parser import parse_request
from scheduler.amounts import parse_amount
from scheduler.durations import parse_duration
from scheduler.errors import Invalid, TooLarge
from scheduler.names import shown
from scheduler.requests import Member

_FIELDS = ("id", "arrival", "duration", "count", "where", "cells")
_LIKE_ARRIVAL = re.compile(r"arrival[\w ()\[\]-]*", re.IGNORECASE)  # So that a near miss is refused by name.
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_WHOLE_NUMBER = re.compile(r"([0-9]{1,9})(?:[.,]0{1,2})?")


def read_own_trace(paths: Sequence[Path]) -> Workload:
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
    return Workload(hosts, arrivals, notes)


class _Reader:
    def __init__(self, requests: RequestTable) -> None:
        table = requests.table
        self._amounts = _amount_columns(table.header.cells, f"{requests.source}, line {table.header.line}")
        self._point_may_group = table.delimiter == ";" or any(
            numbers.has_decimal_comma(cell)
            for row in table.rows
            for header, cell in zip(table.header.cells, row.cells, strict=False)
            if header.lower() not in ("id", "where")
        )
        self._members: dict[tuple[str, ...], Member] = {}

    def arrival(self, record: Record) -> Arrival:
        cells = record.cells
        shape = tuple(cells.get(column, "") for column in ("count", "where", "cells", *self._amounts))
        if shape not in self._members:
            self._members[shape] = self._member(record)
        return Arrival(
            record.text("id") or record.place,
            self._members[shape],
            _timestamp(record) if _is_dated(record) else self._seconds(record, "arrival"),
            self._seconds(record, "duration") if cells.get("duration") else None,
        )

    def _member(self, record: Record) -> Member:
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

    def _seconds(self, record: Record, column: str) -> float:
        return parse_duration(self._respelled(record, column, ""), record.field(column))

    def _respelled(self, record: Record, header: str, unit: str, resource: str = "") -> str:
        try:
            return numbers.respell(record.cells[header], unit, self._point_may_group, resource)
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


def _whole_number(record: Record, column: str) -> int:
    if match := _WHOLE_NUMBER.fullmatch(record.cells[column]):
        return int(match[1])
    raise Invalid(f"{record.field(column)}: {shown(record.cells[column])} is not a whole number in plain digits")


def _is_dated(record: Record) -> bool:
    return bool(_DATE.match(record.cells["arrival"]))


def _moment(record: Record) -> datetime:
    try:
        return datetime.fromisoformat(record.cells["arrival"])
    except ValueError:
        cell = shown(record.cells["arrival"])
        raise Invalid(f"{record.field('arrival')}: {cell} is not a time such as 2025-03-01T08:30:00Z") from None


def _timestamp(record: Record) -> float:
    moment = _moment(record)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _time_form(record: Record) -> str:
    if not _is_dated(record):
        return "a time from the start"
    return "a date with a time zone" if _moment(record).tzinfo else "a date without a time zone"
