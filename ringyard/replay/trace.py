"""Traces: their rows, the form that they are read into, and the outcomes of a replay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ringyard import Host, Request, RingyardError
from ringyard.api.replies import Amount
from ringyard.inventory.rows import Table, find_table
from ringyard.inventory.text import read_text, source_name
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, check_text, shown

RACK = "rack"
FAULT_DOMAINS = 3


@dataclass(frozen=True, slots=True)
class GroupRule:
    """A group's pods share one rack, or share no host, or share a rack only with pods of their own domain."""

    kind: Literal["affinity", "anti-affinity", "fault_domain"]
    group: int
    domain: int = 0

    @property
    def member(self) -> str:
        return f"domain-{self.domain}" if self.kind == "fault_domain" else "main"

    def as_constraints(self) -> list[dict[str, Any]]:
        name = f"{self.kind}-{self.group}"
        if self.kind == "affinity":
            return [{"type": "together", "by": RACK, "group": name}]
        if self.kind == "anti-affinity":
            return [{"type": "apart", "by": "host", "group": name}]
        pairs = (sorted((self.domain, other)) for other in range(FAULT_DOMAINS) if other != self.domain)
        return [
            {"type": "apart", "by": RACK, "between": [f"domain-{a}", f"domain-{b}"], "group": f"{name}-{a}-{b}"}
            for a, b in pairs
        ]


@dataclass(frozen=True, slots=True)
class TracePod:
    """One instance to place. `where` maps a label to the values that it may have."""

    id: str
    resources: dict[str, Amount]
    where: dict[str, tuple[str, ...]] = field(default_factory=dict)
    cells: int = 0
    rule: GroupRule | None = None

    def as_request(self) -> dict[str, Any]:
        optional = {"where": self.where, "cells": self.cells}
        shape = {"resources": self.resources} | {name: value for name, value in optional.items() if value}
        if self.rule is None:
            return {"id": self.id, **shape}
        return {
            "id": self.id,
            "members": [{"name": self.rule.member, **shape}],
            "constraints": self.rule.as_constraints(),
        }


@dataclass(frozen=True)
class Trace:
    hosts: list[dict[str, Any]]
    """As the API takes them."""
    pods: list[TracePod]
    """In order of arrival. None departs."""


_MOST_DIGITS = 9


@dataclass(frozen=True)
class TraceRow:
    place: str
    cells: dict[str, str]

    def field(self, column: str) -> str:
        return f"{self.place}, column {column!r}"

    def text(self, column: str) -> str:
        return check_text(self.cells.get(column, ""), self.field(column))

    def name(self, column: str) -> str:
        return check_name(self.cells[column], self.field(column))

    def number(self, column: str) -> int:
        cell = self.cells[column]
        if not (cell.isdecimal() and len(cell) <= _MOST_DIGITS):
            raise Invalid(f"{self.field(column)}: {shown(cell)} is not a whole number of up to {_MOST_DIGITS} digits")
        return int(cell)


def read_lists(paths: Sequence[Path], kinds: Mapping[str, Sequence[str]]) -> list[list[TraceRow]]:
    """The records of each kind, given its columns. The files may come in any order; their headers tell them apart."""
    found: dict[str, list[TraceRow]] = {kind: [] for kind in kinds}

    def kind_of(cells: list[str]) -> str | None:
        present = {cell.lower() for cell in cells}
        return next((kind for kind, columns in kinds.items() if present.issuperset(columns)), None)

    for path in paths:
        source = source_name(path)
        table = find_table(read_text(path), source, lambda cells: kind_of(cells) is not None)
        if table is None:
            known = " nor ".join(f"a {kind} list ({','.join(columns)})" for kind, columns in kinds.items())
            raise Invalid(f"{source}: is neither {known}")
        found[str(kind_of(table.header.cells))] += records_of(table, source)
    for kind, records in found.items():
        if not records:
            raise Invalid(f"the trace has no {kind}s; add a file with the columns {','.join(kinds[kind])}")
    return list(found.values())


def records_of(table: Table, source: str) -> list[TraceRow]:
    """Columns go by their headers in lower case. One without a header must be empty."""
    header, records = [cell.lower() for cell in table.header.cells], []
    for index, column in enumerate(header):
        if column and column in header[:index]:
            raise Invalid(f"{source}, line {table.header.line}, column {column!r}: appears twice")
    named = [index for index, column in enumerate(header) if column]
    for row in table.rows:
        place, count = f"{source}, line {row.line}", len(row.cells)
        if count <= named[-1]:
            lacking = header[next(index for index in named if index >= count)]
            raise Invalid(f"{place}, column {lacking!r}: is missing; the row has {count} values of {len(header)}")
        if count > len(named):
            for index, cell in enumerate(row.cells):
                if cell and index not in named:
                    raise Invalid(
                        f"{place}, column {index + 1}: {shown(cell)} stands under no header; "
                        "put quotes around a value that contains the separator"
                    )
        records.append(TraceRow(place, {header[index]: row.cells[index] for index in named}))
    return records


def check_unique(records: Sequence[TraceRow], column: str) -> None:
    first: dict[str, TraceRow] = {}
    for record in records:
        if (earlier := first.setdefault(record.cells[column], record)) is not record:
            raise Invalid(f"{record.field(column)}: {shown(record.cells[column])} is also at {earlier.place}")


@dataclass(frozen=True, slots=True)
class PodOutcome:
    pod: TracePod
    answer: Request | RingyardError
    seconds: float


@dataclass(frozen=True)
class FinalLedger:
    hosts: list[Host]
    requests: list[Request]


@dataclass(frozen=True)
class ReplayRun:
    outcomes: list[PodOutcome]
    seconds: float
    """The time spent sending pods."""
    ledger: FinalLedger
