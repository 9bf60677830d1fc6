"""Split delimited text into a header and rows, whatever the delimiter and whatever stands above the header."""

import csv
import io
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from scheduler.errors import Invalid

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
