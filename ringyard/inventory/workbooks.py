"""Read the sheets of an xlsx file as rows of text, as a spreadsheet shows them but with every digit."""

import contextlib
import datetime
import io
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from decimal import Decimal
from types import ModuleType
from typing import Any

from ringyard.inventory import text
from ringyard.inventory.rows import Date, Number, Row, Uncomputed, known_unit, trimmed
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import shown

_MOST_PACKING = 100  # Real workbooks unpack to between 5 and 30 times their size.
_SMALL_BYTES = 8 * 2**20
_PARTS = 10_000
_ROWS = 2**20
_CELLS = 20_000_000
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3})([0-9]{1,7}):[A-Z]{1,3}([0-9]{1,7})["']""")
_TO_BE_COMPUTED = re.compile(rb"""fullCalcOnLoad=["'](?:1|true)""")
_FIXED_DIGITS = re.compile(r"(0{1,20})(?:\.(0{1,20}))?")
_UNIT_IN_FORMAT = re.compile(r'[#0,.]+[\\ ]*"\s*([A-Za-z]+)"')


def load_openpyxl() -> ModuleType:
    """Without NumPy, which openpyxl would load only to know its number types."""
    hide = "numpy" not in sys.modules
    if hide:
        sys.modules["numpy"] = None  # type: ignore[assignment]
    try:
        import openpyxl
    finally:
        if hide:
            del sys.modules["numpy"]
    return openpyxl


class Workbook:
    """An open xlsx file."""

    def __init__(self, data: bytes, source: str) -> None:
        if data.startswith(text.OLD_OFFICE_MARK):
            raise Invalid(f"{source}: is an .xls file, or has a password; save it as .xlsx without one, or as CSV")
        self._data, self._source, self._cells_left = data, source, _CELLS
        self._computed: Any = None
        with self._blaming_the_file():
            self._archive = zipfile.ZipFile(io.BytesIO(data))
            self._check_archive()
            self._results_are_due = bool(_TO_BE_COMPUTED.search(self._archive.read("xl/workbook.xml")))
            self._book = self._open(computed=False)

    def sheets(self, wanted: Sequence[str]) -> list[str]:
        """Those that are wanted, in any letter case, or else all that are not hidden."""
        if not wanted:
            return [sheet.title for sheet in self._book.worksheets if sheet.sheet_state == "visible"]
        titles = {sheet.title.strip().casefold(): sheet.title for sheet in self._book.worksheets}
        for name in wanted:
            if name.strip().casefold() not in titles:
                known = ", ".join(map(shown, titles.values()))
                raise Invalid(f"{self._source}: has no sheet {shown(name)}; its sheets are {known}")
        return list(dict.fromkeys(titles[name.strip().casefold()] for name in wanted))

    def rows(self, title: str) -> Iterator[Row]:
        """Without empty rows. A cell that is merged downwards stands in each of its rows."""
        merges, carried = self._merges(title), dict[int, tuple[int, str]]()
        for line, cells in enumerate(self._texts(title), start=1):
            if carried:
                carried = {at: merge for at, merge in carried.items() if merge[0] >= line}
                # A title that is merged over several rows does not make rows of them.
                for at, (_, value) in carried.items() if any(cells) else ():
                    cells += [""] * (at + 1 - len(cells))
                    cells[at] = value
            carried |= {at: (last, cells[at]) for at, last in merges.get(line, ()) if at < len(cells) and cells[at]}
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)

    def _texts(self, title: str) -> Iterator[list[str]]:
        results: Iterator[tuple[int, Any]] | None = None
        rows = _numbered_rows(self._book[title])
        while True:
            with self._blaming_the_file():
                line, cells = next(rows, (0, ()))
                if not line:
                    return
                self._cells_left -= len(cells) + 1
                if line > _ROWS or self._cells_left < 0:
                    raise TooLarge(f"{self._source}: is past the limit of {_ROWS:,} rows or {_CELLS:,} cells")
                texts = ["" if cell.value is None else _shown(cell) for cell in cells]
                # The library gives formulas or their results, so a sheet that has any is read twice.
                if formulas := [at for at, cell in enumerate(cells) if cell.data_type == "f"]:
                    self._computed = self._computed or self._open(computed=True)
                    results = results or _numbered_rows(self._computed[title])
                    computed = next(row for number, row in results if number == line)
                    for at in formulas:
                        texts[at] = self._result(computed[at], texts[at])
            yield texts

    def _result(self, cell: Any, formula: str) -> str:
        if cell.value is None:
            return "" if cell.data_type == "str" else Uncomputed(formula)
        # Some programs store 0 for every formula, and ask the spreadsheet to compute them when it opens the file.
        return Uncomputed(formula) if self._results_are_due and cell.value == 0 else _shown(cell)

    def _merges(self, title: str) -> dict[int, list[tuple[int, int]]]:
        """By first row: the column and the last row. The library leaves them out when it streams a sheet."""
        merges: dict[int, list[tuple[int, int]]] = {}
        with self._blaming_the_file():
            for letters, first, last in _MERGED.findall(self._archive.read(self._book[title]._worksheet_path)):
                column = load_openpyxl().utils.column_index_from_string(letters.decode()) - 1
                merges.setdefault(int(first), []).append((column, int(last)))
                self._cells_left -= max(int(last) - int(first), 0) * (column + 1)
        return merges

    def _open(self, *, computed: bool) -> Any:
        file = io.BytesIO(self._data)
        return load_openpyxl().load_workbook(file, read_only=True, data_only=computed, keep_links=False)

    def _check_archive(self) -> None:
        """The sizes that an archive declares can be trusted: `zipfile` reads no further."""
        parts = self._archive.infolist()
        size = sum(part.file_size for part in parts)
        if size > min(text.FILE_BYTES, max(_SMALL_BYTES, _MOST_PACKING * len(self._data))) or len(parts) > _PARTS:
            raise TooLarge(
                f"{self._source}: unpacks to {size // 2**20:,} MiB in {len(parts):,} parts; the limit is "
                f"{text.FILE_BYTES // 2**20} MiB, {_MOST_PACKING} times the file's size, and {_PARTS:,} parts"
            )
        names = {part.filename for part in parts}
        if "xl/workbook.xml" not in names:
            kinds = {"content.xml": "an OpenDocument (.ods) file", "xl/workbook.bin": "an .xlsb file"}
            kind = next((kind for name, kind in kinds.items() if name in names), "an archive but no workbook")
            raise Invalid(f"{self._source}: is {kind}; save it as .xlsx or as CSV")
        if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
            raise Invalid(f"{self._source}: is packed in a way that no spreadsheet uses")

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """The library meets a damaged file with errors of every kind, and warns of features that it drops."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (Invalid, TooLarge):
            raise
        except Exception as error:
            cause = shown(f"{type(error).__name__}: {error}")
            raise Invalid(f"{self._source}: is damaged, or no workbook ({cause}); save it as CSV or anew") from None


def _numbered_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs state a size that is too small, which would cut the table short.
    return enumerate(sheet.iter_rows(), start=1)


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return trimmed(value.replace("_x000D_", ""))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime | datetime.date | datetime.time):
        return Date(value.isoformat().removesuffix("T00:00:00"))
    return Date(value) if isinstance(value, datetime.timedelta) else "=..."


def _number(value: float, form: str) -> str:
    # A spreadsheet keeps 15 digits; further ones are the noise of binary fractions.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if (fixed := _FIXED_DIGITS.fullmatch(form)) and number >= 0:  # The rack 010, or the firmware 1.10.
        whole, _, fraction = f"{number:f}".partition(".")
        return Number(f"{whole.zfill(len(fixed[1]))}.{fraction.ljust(len(fixed[2] or ''), '0')}".rstrip("."))
    unit = _UNIT_IN_FORMAT.fullmatch(form)
    return Number(f"{number:f} {unit[1]}" if unit and known_unit(unit[1]) else f"{number:f}")
