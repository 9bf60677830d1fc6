"""Delimited text as rows, and numbers as spreadsheets spell them.

The delimiter and the header's line are detected. An amount that could mean two things is refused.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from scheduler.model.amounts import BYTE_RESOURCES, is_rate
from scheduler.model.errors import Invalid

_LONGEST_HEADER = 400  # Past any name that is allowed, so that cutting here hides no fault.
_INVISIBLE = " \u200b\u200e\u200f\u2060"  # They come along with text that is pasted from a web page.
DELIMITERS = ",;\t|"
_ROWS_SEARCHED_FOR_HEADER = 50


class Number(str):
    """A cell that a workbook stores as a number, so that its point is a decimal point."""


class Date(str):
    """A cell that a workbook stores as a date or a time."""


class Uncomputed(str):
    """A formula whose result the workbook does not hold."""


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    delimiter: str
    header: Row
    rows: list[Row]


def find_table(
    text: str, source: str, is_header: Callable[[list[str]], bool], delimiters: str = DELIMITERS
) -> Table | None:
    """The table under the first row that `is_header`, without empty rows and repeats of the header."""
    for delimiter in delimiters:
        try:
            start = list(islice(_rows(text, source, delimiter, strict=False), _ROWS_SEARCHED_FOR_HEADER))
        except Invalid:
            continue  # The wrong delimiter can make one overlong cell of the whole file.
        if header := next((row for row in start if is_header(_as_headers(row.cells))), None):
            below = _rows(text.split("\n", header.line - 1)[-1], source, delimiter, first_line=header.line)
            rows = [row for row in below if row.cells != header.cells]
            return Table(delimiter, Row(header.line, _as_headers(header.cells)), rows)
    return None


def table_in(rows: Iterator[Row], is_header: Callable[[list[str]], bool]) -> tuple[Row, Iterator[Row]] | None:
    """For rows that need no splitting: the header, and the rows below it, which are not yet read."""
    for header in islice(rows, _ROWS_SEARCHED_FOR_HEADER):
        if is_header(cells := _as_headers(header.cells)):
            break
    else:
        return None
    return Row(header.line, cells), (row for row in rows if row.cells != header.cells)


def as_header(cell: str) -> str:
    """Full-width brackets and the like become their plain forms."""
    return " ".join(unicodedata.normalize("NFKC", cell[:_LONGEST_HEADER]).split())


def trimmed(cell: str) -> str:
    return cell.strip().strip(_INVISIBLE)


def _as_headers(cells: list[str]) -> list[str]:
    return list(map(as_header, cells))


def _rows(text: str, source: str, delimiter: str, first_line: int = 1, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            if any(stripped := list(map(trimmed, cells))):
                yield Row(line, stripped)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise Invalid(f"{source}, line {line}: a quote is misplaced or never closed ({error})") from None


WORDS_FOR_NO_UNIT = frozenset({"core", "cores", "cpu", "cpus", "vcpu", "vcpus", "gpu", "gpus", "devices", "x"})

_LONGEST = 100
_UNITS = {"b": "B", "bytes": "B", "milli": "m", "millicores": "m", "k": "k"}
for _prefix in "KMGTP":
    _UNITS |= {unit.lower(): unit for unit in (f"{_prefix}B", f"{_prefix}i", f"{_prefix}iB")}
_UNITS |= {unit.lower(): unit for unit in "GTP"}

_AMOUNT = re.compile(r"([0-9.,][0-9.,'\u2019\s]*)([eE][-+]?[0-9]+)?\s*([A-Za-z/]*)")
_GROUPED = re.compile(r"([1-9][0-9]{0,2}([.,'\u2019\s])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_DECIMAL_COMMA = re.compile(r"[0-9]*,[0-9]+")
_ONE_MARK_THEN_THREE_DIGITS = re.compile(r"([1-9][0-9]{0,2})([.,])([0-9]{3})")
# Spreadsheets save a number of twelve digits or more with only its first few.
_ROUNDED_BY_SPREADSHEET = re.compile(r"[0-9][.,][0-9]+E\+1[1-9]", re.IGNORECASE)


def known_unit(text: str, resource: str = "memory") -> str | None:
    """The API's spelling of a unit. Case matters for m and M, and for b and B unless the resource is always bytes."""
    if resource not in BYTE_RESOURCES and (is_rate(text) or text.endswith("b")):
        return text if is_rate(text) else None
    return text if text in ("m", "M") else _UNITS.get(text.lower())


class AmbiguousNumber(ValueError):
    pass


def has_decimal_comma(cell: str) -> bool:
    match = "," in cell and len(cell) <= _LONGEST and _AMOUNT.fullmatch(cell)
    return bool(match and _DECIMAL_COMMA.fullmatch(match[1].rstrip()))


def respell(cell: str, column_unit: str, point_may_group: bool, resource: str, decimal_mark: str = "") -> str:
    """`point_may_group` says that the file may come from a place where 1.024 means 1024; `decimal_mark` settles it.

    Raises ValueError with the rest of a sentence about the cell. A cell that is no number comes back as it is.
    """
    if _ROUNDED_BY_SPREADSHEET.fullmatch(cell):
        raise ValueError("looks rounded by a spreadsheet; write all its digits, or use a unit such as Gi")
    match = len(cell) <= _LONGEST and _AMOUNT.fullmatch(cell)
    if not match:
        return cell
    number, exponent, unit = match[1].rstrip(), match[2], match[3]
    plain = _by_mark(number, decimal_mark) if decimal_mark else _plain_number(number, point_may_group)
    if unit.lower() in WORDS_FOR_NO_UNIT and resource not in BYTE_RESOURCES:
        return plain + (exponent or "")
    return plain + (exponent or "") + ((known_unit(unit, resource) or unit) if unit else column_unit)


def _by_mark(number: str, mark: str) -> str:
    whole, found, fraction = number.partition(mark)
    grouped = _GROUPED.fullmatch(whole)
    if grouped and not grouped[3]:
        whole = whole.replace(grouped[2], "")
    if not (whole + fraction).isdigit():
        raise ValueError(f"is not a number whose decimal mark is {mark!r}")
    return f"{whole}.{fraction}" if found else whole


def _plain_number(number: str, point_may_group: bool) -> str:
    if match := _ONE_MARK_THEN_THREE_DIGITS.fullmatch(number):
        whole, mark, rest = match.groups()
        if mark == "," or point_may_group:
            raise AmbiguousNumber(
                f"is ambiguous: {mark!r} may group thousands or mark decimals; "
                f"write {whole}{rest} or {whole}{mark}{rest}0"
            )
        return number
    if match := _GROUPED.fullmatch(number):
        return match[1].replace(match[2], "") + (f".{match[3]}" if match[3] else "")
    return number.replace(",", ".") if _DECIMAL_COMMA.fullmatch(number) else number
