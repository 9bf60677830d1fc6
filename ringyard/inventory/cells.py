"""Read the cells of a table's rows, with errors that name line, column and value."""

import re
import shlex
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from ringyard.inventory import columns, numbers
from ringyard.inventory.columns import Column
from ringyard.inventory.entries import ColumnReading
from ringyard.inventory.hints import DecimalMark, Hints
from ringyard.inventory.rows import Date, Number, Row, Table, Uncomputed
from scheduler.amounts import BYTE_RESOURCES, parse_amount, parse_ratio
from scheduler.errors import Invalid
from scheduler.names import check_name, check_text, shown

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
            self.layout = columns.read_header(table.header.cells, hints.columns, roles)
        except Invalid as error:
            remedy = "--column 'HEADER=MEANING' reads a column as another header, or as ignore"
            raise Invalid(f"{source}, line {table.header.line}: {error.detail} ({remedy})") from None
        self.headers = {column.field: column.header for column in self.layout if column}
        self._roles = roles
        self._rows = [row for row in table.rows if not self._is_comment(row)]
        amounts = [at for at, column in enumerate(self.layout) if column and column.section in columns.AMOUNT_SECTIONS]
        # Spreadsheets separate by semicolons exactly where the comma marks decimals.
        self._point_may_group = table.delimiter == ";" or any(
            numbers.has_decimal_comma(row.cells[at]) for row in self._rows for at in amounts if at < len(row.cells)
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
                elif column.section != columns.IGNORE and (cell or column.section in self._roles):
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
            if column and (column.key or column.section == columns.IGNORE):
                name = (column.key or column.header) + (f" ({column.unit})" if column.unit else "")
                sections.setdefault("ignored" if column.section == columns.IGNORE else column.section, []).append(name)
        whole = [section for section in (columns.CELLS, columns.IMAGES, columns.CORDONED) if section in self.headers]
        parts = [*(f"{section} {', '.join(keys)}" for section, keys in sections.items()), *whole]
        return f"{self.source}: {'; '.join(parts)}"

    def _amount(self, cell: str, column: Column, field: str) -> str:
        _refuse_date(cell, field)
        mark = "." if isinstance(cell, Number) else _MARKS[self._hints.decimal]
        try:
            amount = numbers.respell(cell, column.unit, self._point_may_group, column.key, mark)
        except numbers.AmbiguousNumber as error:
            raise Invalid(f"{field}: {shown(cell)} {error}, or give --decimal point or --decimal comma") from None
        except ValueError as error:
            raise Invalid(f"{field}: {shown(cell)} {error}") from None
        try:
            if column.section == columns.OVERCOMMIT:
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
        raise Invalid(f"{field}: {shown(cell)} {cause}; correct it, or give {_flag(column, columns.IGNORE)}")
    # macOS saves an accent apart from its letter; such a label would match no `where` that someone types.
    one_line = " ".join(cell.replace("\N{NO-BREAK SPACE}", " ").splitlines())
    try:
        return check_text(unicodedata.normalize("NFC", one_line), field)
    except Invalid as error:
        raise Invalid(f"{error.detail}; correct it, or give {_flag(column, columns.IGNORE)}") from None


def _says_none(cell: str, column: Column) -> bool:
    """Every machine has some cpu and memory, so there "n/a" means that the amount is not known."""
    is_optional = column.section in columns.AMOUNT_SECTIONS and column.field not in _ALWAYS_THERE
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
    if column.key in BYTE_RESOURCES and column.section != columns.OVERCOMMIT and amount.replace(".", "").isdigit():
        prefix = "" if column.section == columns.RESOURCES else f"{column.section}:"
        return f" For the whole column, give {_flag(column, f'{prefix}{column.key} (GiB)')}, or another unit"
    if amount.lower() in _NO_AMOUNT:
        return "; leave the cell empty if there is none"
    if amount[:1].isalpha():
        return f"; if the column holds text, give {_flag(column, f'label:{columns.plain(column.header)}')}"
    return ""


def _flag(column: Column, meaning: str) -> str:
    return f"--column {shlex.quote(f'{column.header}={meaning}')}"
