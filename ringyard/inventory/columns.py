"""The columns of a table: what its header says, and how its cells are read.

An error names the line, the column and the value.
"""

import re
import shlex
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from ringyard.inventory import states
from ringyard.inventory.entries import ColumnReading
from ringyard.inventory.rows import (
    WORDS_FOR_NO_UNIT,
    AmbiguousNumber,
    Date,
    Number,
    Row,
    Table,
    Uncomputed,
    has_decimal_comma,
    known_unit,
    respell,
)
from ringyard.inventory.text import DecimalMark, Hints
from scheduler.model.amounts import BYTE_RESOURCES, parse_amount, parse_ratio
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, check_text, shown

NAME = "name"
IMAGES = "images"
CELLS = "cells"
CORDONED = "cordoned"
LABELS = "labels"
RESOURCES = "resources"
RESERVED = "reserved"
OVERCOMMIT = "overcommit"
IGNORE = "ignore"
KIND = "ringyard:kind"
REST = "ringyard:rest"
"""A JSON object with whatever an export could not spell in the other columns."""

AMOUNT_SECTIONS = (RESOURCES, RESERVED, OVERCOMMIT)
NAME_HEADERS = (
    *("name", "hostname", "nodename", "servername", "machinename", "computername", "devicename"),
    *("host", "node", "server", "machine", "computer", "hypervisorhostname", "hypervisor", "fqdn"),
)
"""If a table has several, the first of these is the name and the others are labels."""

_RESOURCE_HEADERS = {
    header: resource
    for resource, headers in {
        "cpu": ("cpu", "cpus", "vcpu", "vcpus", "core", "cores", "cpucores", "ncpus", "processors", "logicalcpus"),
        "memory": ("memory", "mem", "ram", "realmemory", "physicalmemory"),
        "disk": ("disk", "storage", "diskspace", "localdisk", "localstorage"),
        "gpu": ("gpu", "gpus", "ngpus"),
        "gpu_memory": ("gpumemory", "gpumem", "gpuram"),
    }.items()
    for header in headers
}
_FILLERS = frozenset({"total", "size", "capacity", "count", "number", "num", "no", "of", "installed", "qty"})
_OTHER_HEADERS = {"images": IMAGES, "cells": CELLS, "numacells": CELLS, "numanodes": CELLS, "cordoned": CORDONED}
_PREFIXES = {
    "resource": RESOURCES,
    "resources": RESOURCES,
    "reserved": RESERVED,
    "overcommit": OVERCOMMIT,
    "label": LABELS,
    "labels": LABELS,
}
_PREFIXED = re.compile(rf"({'|'.join(_PREFIXES)})\s*[:.]\s*(.+)", re.IGNORECASE)
_BRACKETED_UNIT = re.compile(r"(.+?)\s*[(\[]\s*(?:in\s+)?(.*?)\s*[)\]]")
_TRAILING_UNIT = re.compile(r"(.+?)(?:\s+in\s+|[\s_/,-]+|(?=(?i:[kmgt]i?b)$))([A-Za-z]+)")
_LEADING_UNIT = re.compile(r"([A-Za-z]+)[\s_](?:of\s)?(.+)")
_WORD = re.compile(r"[^\s_.#*:-]+")
_NO_UNIT = WORDS_FOR_NO_UNIT | {"count", "ratio", "total", "s", "#", "threads"}


@dataclass(frozen=True)
class Column:
    header: str
    section: str
    """The field of a host that the column fills."""
    key: str = ""
    unit: str = ""
    tells: str = ""
    """Of a label: what it says of the host's state."""

    @property
    def field(self) -> str:
        return f"{self.section}.{self.key}" if self.key else self.section

    @property
    def meaning(self) -> str:
        kind = {RESOURCES: "resource", LABELS: "label", IGNORE: "ignored"}.get(self.section, self.section)
        return " ".join(filter(None, [kind, self.key, self.unit and f"in {self.unit}", self.tells and "and state"]))


def plain(header: str) -> str:
    """A header without what varies between writers: "# GPU  Model" is "gpu_model"."""
    return "_".join(header.lstrip("#").lower().split())


def squeezed(header: str) -> str:
    """The same for "Host Name", "host_name" and "HostName"."""
    return "".join(_WORD.findall(header.lower()))


def is_name(header: str) -> bool:
    return squeezed(header) in NAME_HEADERS


def is_resource(header: str) -> bool:
    prefixed = _PREFIXED.fullmatch(header)
    return _PREFIXES[prefixed[1].lower()] == RESOURCES if prefixed else _standard(_split_unit(header)[0]) is not None


def meant(headers: Sequence[str], meanings: Mapping[str, str]) -> list[str]:
    """Each header, or what the user said to read it as."""
    by_plain = {plain(header): meaning for header, meaning in meanings.items()}
    return [by_plain.get(plain(header), header) for header in headers]


def read_header(
    headers: Sequence[str],
    meanings: Mapping[str, str] | None = None,
    roles: Mapping[str, Sequence[str]] | None = None,
) -> list[Column | None]:
    """A column for each header, or None where the header is empty.

    Each of the `roles` goes to one column: the one that `meanings` gives it, or else that of its earliest synonym.
    """
    texts, taken = meant(headers, meanings or {}), dict[int, str]()
    for role, synonyms in (roles or {NAME: NAME_HEADERS}).items():
        ranks = {
            at: (text == headers[at], synonyms.index(squeezed(text)))
            for at, text in enumerate(texts)
            if squeezed(text) in synonyms
        }
        taken |= {at: role for at, rank in ranks.items() if rank == min(ranks.values())}
    columns: list[Column | None] = []
    for at, (header, text) in enumerate(zip(headers, texts, strict=True)):
        if at in taken or (text == IGNORE and header != text) or header == "#":
            columns.append(Column(header, taken.get(at, IGNORE)))
        elif not text:
            columns.append(None)
        else:
            columns.append(replace(column := column_of(text), header=header))
            if text != header and column.section == LABELS and not (column.tells or _PREFIXED.fullmatch(text)):
                raise Invalid(f"{shown(text)} is no meaning for a column, such as cpu, resource:NAME or label:NAME")
    seen: dict[str, Column] = {}
    for column in filter(None, columns):
        if column.section != IGNORE and (first := seen.setdefault(column.field, column)) is not column:
            raise Invalid(
                f"the columns {shown(first.header)} and {shown(column.header)} both give "
                f"{column.key or column.section}; remove one, or rename it to label:NAME"
            )
    return columns


def column_of(header: str) -> Column:
    if header.lower() in (KIND, REST):
        return Column(header, header.lower())
    if prefixed := _PREFIXED.fullmatch(header):
        section, rest = _PREFIXES[prefixed[1].lower()], prefixed[2]
        if not prefixed[1].islower():  # Then the case of the whole header is styling.
            rest = rest.lower()
        return Column(header, LABELS, rest) if section == LABELS else _amount_column(header, section, rest)
    if is_resource(header):
        return _amount_column(header, RESOURCES, header)
    words = re.split(r"[\s_-]+", header)
    for section in (RESERVED, OVERCOMMIT):
        # As a label, "Reserved memory" would leave the memory unreserved without a word.
        others = [word for word in words if word.lower() not in (section, "ratio")]
        if section in header.lower() and len(others) < len(words) and is_resource(rest := " ".join(others)):
            return _amount_column(header, section, rest)
    other = _OTHER_HEADERS.get(squeezed(header))
    return (
        Column(header, other)
        if other
        else Column(header, LABELS, plain(header), tells=states.kind_of(squeezed(header)))
    )


def _amount_column(header: str, section: str, text: str) -> Column:
    name, written_unit = _split_unit(text)
    resource = _standard(name) or name
    if not written_unit or written_unit.lower() in _NO_UNIT:
        return Column(header, section, resource)
    unit = known_unit(written_unit, resource)
    fits_resource = unit not in (None, "m") if resource in BYTE_RESOURCES else unit == "m" or not _standard(name)
    if unit is None or not fits_resource or section == OVERCOMMIT:
        raise Invalid(
            f"the column {shown(header)} has the unit {shown(written_unit)}, which {resource} cannot be counted in; "
            "change or remove the unit, or rename the column to label:NAME"
        )
    return Column(header, section, resource, unit)


def _split_unit(text: str) -> tuple[str, str]:
    if match := _BRACKETED_UNIT.fullmatch(text):
        return match[1], match[2]
    if (match := _TRAILING_UNIT.fullmatch(text)) and _standard(match[1]) and known_unit(match[2]):
        return match[1], match[2]
    if (match := _LEADING_UNIT.fullmatch(text)) and _standard(match[2]) in BYTE_RESOURCES and known_unit(match[1]):
        return match[2], match[1]
    return text, ""


def _standard(name: str) -> str | None:
    words = _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[CG]PU)", " ", name).lower())
    # "No. of CPUs" counts them, but "GPU no." and "Core number" point at one.
    if len(words) > 1 and words[-1] in ("no", "number"):
        return None
    return _RESOURCE_HEADERS.get("".join(word for word in words if word not in _FILLERS))


FORMULA_START = "[=+\\-@\uff1d\uff0b\uff0d\uff20]"
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
NAMES_OF_SUMS = frozenset({"total", "totals", "sum", "subtotal", "grand total"})

_GUARDED = re.compile(f"'+{FORMULA_START}")
_TEXT_FORMULA = re.compile(r'="([^"]*)"')  # How some programs keep a spreadsheet from dropping leading zeros.
_ROUNDED = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]{2}")
_NO_AMOUNT = frozenset({"-", "\N{EN DASH}", "\N{EM DASH}", "n/a", "none", "null"})
_ALWAYS_THERE = ("resources.cpu", "resources.memory")
_MARKS = {None: "", DecimalMark.POINT: ".", DecimalMark.COMMA: ","}


class Sheet:
    """A table whose header has been understood."""

    def __init__(self, table: Table, source: str, hints: Hints, roles: Mapping[str, Sequence[str]]) -> None:
        self.source, self._hints = source, hints
        try:
            self.layout = read_header(table.header.cells, hints.columns, roles)
        except Invalid as error:
            remedy = "--column 'HEADER=MEANING' reads a column as another header, or as ignore"
            raise Invalid(f"{source}, line {table.header.line}: {error.detail} ({remedy})") from None
        self.headers = {column.field: column.header for column in self.layout if column}
        self._roles = roles
        self._rows = [row for row in table.rows if not self._is_comment(row)]
        amounts = [at for at, column in enumerate(self.layout) if column and column.section in AMOUNT_SECTIONS]
        # Spreadsheets separate by semicolons exactly where the comma marks decimals.
        self._point_may_group = table.delimiter == ";" or any(
            has_decimal_comma(row.cells[at]) for row in self._rows for at in amounts if at < len(row.cells)
        )
        self._amounts: dict[tuple[str, str, type], str] = {}

    def rows(self) -> Iterator[tuple[str, list[tuple[Column, str]]]]:
        """Each row's place and its cells. Of the empty ones, only those in a column with a role are given."""
        for row in self._rows:
            place, filled = f"{self.source}, line {row.line}", []
            for number, (column, cell) in enumerate(zip_longest(self.layout, row.cells), start=1):
                if column is None:
                    if cell:
                        raise Invalid(
                            f"{place}, column {number}: {shown(cell)} stands under no header; "
                            "name the column, or put quotes around a value that contains the separator"
                        )
                elif column.section != IGNORE and (cell or column.section in self._roles):
                    cell = _unguarded(cell or "", column, place)
                    if not _says_none(cell, column):
                        filled.append((column, cell))
            yield place, filled
            self._hints.on_row(1)

    def amount(self, cell: str, column: Column, place: str) -> str:
        """As the API spells it."""
        key = column.header, cell, type(cell)
        if key not in self._amounts:
            self._amounts[key] = self._amount(cell, column, field_of(place, column))
        return self._amounts[key]

    def readings(self) -> list[ColumnReading]:
        def example(at: int) -> str:
            return next((row.cells[at] for row in self._rows if at < len(row.cells) and row.cells[at]), "")

        named = [(at, column) for at, column in enumerate(self.layout) if column]
        return [ColumnReading(self.source, column.header, column.meaning, example(at)) for at, column in named]

    def summary(self) -> str:
        sections: dict[str, list[str]] = {}
        for column in self.layout:
            if column and (column.key or column.section == IGNORE):
                name = (column.key or column.header) + (f" ({column.unit})" if column.unit else "")
                sections.setdefault("ignored" if column.section == IGNORE else column.section, []).append(name)
        whole = [section for section in (CELLS, IMAGES, CORDONED) if section in self.headers]
        parts = [*(f"{section} {', '.join(keys)}" for section, keys in sections.items()), *whole]
        return f"{self.source}: {'; '.join(parts)}"

    def _amount(self, cell: str, column: Column, field: str) -> str:
        _refuse_date(cell, field)
        mark = "." if isinstance(cell, Number) else _MARKS[self._hints.decimal]
        try:
            amount = respell(cell, column.unit, self._point_may_group, column.key, mark)
        except AmbiguousNumber as error:
            raise Invalid(f"{field}: {shown(cell)} {error}, or give --decimal point or --decimal comma") from None
        except ValueError as error:
            raise Invalid(f"{field}: {shown(cell)} {error}") from None
        try:
            if column.section == OVERCOMMIT:
                parse_ratio(amount, field)
            else:
                parse_amount(column.key, amount, field if amount == cell else f"{field}, written {shown(cell)}")
        except Invalid as error:
            raise Invalid(error.detail + _remedy(column, amount)) from None
        return str(amount)

    def _is_comment(self, row: Row) -> bool:
        first, *others = row.cells
        if not first.startswith("#") or SPREADSHEET_ERROR.fullmatch(first):
            return False
        if any(others) and self.layout[0] and self.layout[0].section not in self._roles:
            raise Invalid(
                f"{self.source}, line {row.line}: {shown(first)} may start a comment or be a label; "
                "remove the row, or put the name column first"
            )
        return True


def field_of(place: str, column: Column) -> str:
    return f"{place}, column {shown(column.header)}"


def name_in(cell: str, column: Column, place: str, *, may_be_sum: bool = True) -> str:
    field = field_of(place, column)
    _refuse_date(cell, field)
    if not cell:
        raise Invalid(f"{field}: is empty; fill it in, or remove the row. Units belong in the header: Memory (GiB)")
    if may_be_sum and cell.lower().rstrip(":") in NAMES_OF_SUMS:
        raise Invalid(f"{field}: {shown(cell)} looks like a row of sums; remove the row, or start it with #")
    return check_name(str(cell), field)


def text_in(cell: str, column: Column, place: str) -> str:
    if cell.isascii() and cell.isprintable() and len(cell) < 64 and "#" not in cell and "E+" not in cell:
        return str(cell)
    field = field_of(place, column)
    if SPREADSHEET_ERROR.fullmatch(cell) or _ROUNDED.fullmatch(cell):
        cause = "is a spreadsheet's error" if cell[0] == "#" else "looks rounded by a spreadsheet"
        raise Invalid(f"{field}: {shown(cell)} {cause}; correct it, or give {_flag(column, IGNORE)}")
    # macOS saves an accent apart from its letter; such a label would match no `where` that someone types.
    one_line = " ".join(cell.replace("\N{NO-BREAK SPACE}", " ").splitlines())
    try:
        return check_text(unicodedata.normalize("NFC", one_line), field)
    except Invalid as error:
        raise Invalid(f"{error.detail}; correct it, or give {_flag(column, IGNORE)}") from None


def _says_none(cell: str, column: Column) -> bool:
    """Every machine has some cpu and memory, so there "n/a" means that the amount is not known."""
    is_optional = column.section in AMOUNT_SECTIONS and column.field not in _ALWAYS_THERE
    return is_optional and cell.lower() in _NO_AMOUNT


def _unguarded(cell: str, column: Column, place: str) -> str:
    if isinstance(cell, Uncomputed):
        raise Invalid(
            f"{field_of(place, column)}: the file holds no result for the formula {shown(cell)}; "
            "open it in a spreadsheet, recalculate it, and save it"
        )
    if not cell.startswith(("'", "=")):
        return cell
    if formula := _TEXT_FORMULA.fullmatch(cell):
        return formula[1]
    return cell[1:] if _GUARDED.match(cell) else cell


def _refuse_date(cell: str, field: str) -> None:
    if isinstance(cell, Date):
        raise Invalid(f"{field}: {shown(cell)} is stored as a date; format the cell as text, and type it again")


def _remedy(column: Column, amount: str) -> str:
    if column.key in BYTE_RESOURCES and column.section != OVERCOMMIT and amount.replace(".", "").isdigit():
        prefix = "" if column.section == RESOURCES else f"{column.section}:"
        return f" For the whole column, give {_flag(column, f'{prefix}{column.key} (GiB)')}, or another unit"
    if amount.lower() in _NO_AMOUNT:
        return "; leave the cell empty if there is none"
    if amount[:1].isalpha():
        return f"; if the column holds text, give {_flag(column, f'label:{plain(column.header)}')}"
    return ""


def _flag(column: Column, meaning: str) -> str:
    return f"--column {shlex.quote(f'{column.header}={meaning}')}"
