"""Lay hosts and pools out as a table that imports to the same thing, and that a spreadsheet will not execute.

A value gets a cell of its own only if reading that cell gives it back. All else goes into one column, as JSON.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ringyard.inventory import columns
from ringyard.inventory.cells import FORMULA_START, NAMES_OF_SUMS, text_in
from ringyard.inventory.columns import Column
from ringyard.inventory.rows import as_header, trimmed
from ringyard.inventory.tabular import BETWEEN_IMAGES, HOST, POOL, even_cells
from scheduler.errors import Invalid

Document = dict[str, Any]

_MOST_COLUMNS = 250
_PREFIXES = {columns.RESOURCES: "resource", columns.RESERVED: "reserved", columns.OVERCOMMIT: "overcommit"}
_PREFIXES |= {columns.LABELS: "label"}
_USUAL = ("cpu", "memory", "disk", "gpu", "gpu_memory")
_LAST = (columns.CELLS, columns.IMAGES, columns.CORDONED, columns.REST)
# A spreadsheet that splits at semicolons would start a cell there. The others are xlsx's escapes, or no XML.
_UNSAFE = re.compile(f'[;|][\\s"]*{FORMULA_START}|_x[0-9A-Fa-f]{{4}}_|x005F_|[\ufeff\ufffe\uffff]')
_AS_ESCAPES = re.compile(r"[;|]|(?<=_)x|x(?=005F_)")
_GUARDED_IN_TEXT = re.compile(f"'*{FORMULA_START}")
_GUARDED_IN_WORKBOOK = re.compile(f"'+{FORMULA_START}|=\"")


def table_of(hosts: Sequence[Document], pools: Sequence[Document], *, typed_cells: bool) -> list[list[str]]:
    """With its header. `typed_cells` says that the file will mark each cell as text, as xlsx can."""
    documents = [*hosts, *pools]
    uses = Counter((section, key) for each in documents for section in _PREFIXES for key in each.get(section, ()))
    fields = sorted((field for field, _ in uses.most_common(_MOST_COLUMNS)), key=_usual_order)
    headers = {field: header for field in fields if (header := _header(*field))}
    guarded = _GUARDED_IN_WORKBOOK if typed_cells else _GUARDED_IN_TEXT
    rows = [_row(each, HOST if at < len(hosts) else POOL, headers) for at, each in enumerate(documents)]
    filled = {header for row in rows for header in row}
    if any(row[columns.KIND] == POOL for row in rows) or any(_looks_like_no_host(each, headers) for each in hosts):
        order = [columns.NAME, columns.KIND]
    else:
        order = [columns.NAME]
    order += [header for header in (*headers.values(), *_LAST) if header in filled]
    cells = ([row.get(header, "") for header in order] for row in rows)
    return [order, *([f"'{cell}" if guarded.match(cell) else cell for cell in row] for row in cells)]


def _row(document: Document, kind: str, headers: dict[tuple[str, str], str]) -> dict[str, str]:
    row, rest = {columns.NAME: document["name"], columns.KIND: kind}, dict[str, Any]()
    for section, value in document.items():
        if section in _PREFIXES:
            for key, text in value.items():
                if (section, key) in headers and (section != columns.LABELS or _survives(text)):
                    row[headers[section, key]] = text if section == columns.LABELS else _unambiguous(text)
                else:
                    rest.setdefault(section, {})[key] = text
        elif section == columns.CORDONED:
            row[section] = "yes"
        elif section == columns.IMAGES and _survives(text := " ".join(value)) and BETWEEN_IMAGES.split(text) == value:
            row[section] = text
        elif section == columns.CELLS and _divide_evenly(document):
            row[section] = str(len(value))
        elif section != columns.NAME:
            rest[section] = value
    if rest:
        row[columns.REST] = _AS_ESCAPES.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(rest))
    return row


def _header(section: str, key: str) -> str | None:
    for header in (key, f"{_PREFIXES[section]}:{key}"):
        plain = header[0].isalpha() and as_header(trimmed(header)) == header and not _UNSAFE.search(header)
        try:
            if plain and not columns.is_name(header) and columns.column_of(header) == Column(header, section, key):
                return header
        except Invalid:
            continue
    return None


@lru_cache(maxsize=4096)
def _survives(text: str) -> bool:
    try:
        read = text_in(trimmed(text), Column("", columns.LABELS), "")
    except Invalid:
        return False
    return bool(text) and read == text and not _UNSAFE.search(text)


def _unambiguous(amount: str) -> str:
    """1.024 may be read as 1024, should a spreadsheet save the file with semicolons."""
    return f"{amount}0" if amount[-4:-3] == "." else amount


def _divide_evenly(host: Document) -> bool:
    try:
        return bool(even_cells(host[columns.RESOURCES], len(host[columns.CELLS]), "") == host[columns.CELLS])
    except Invalid:
        return False


def _looks_like_no_host(host: Document, headers: dict[tuple[str, str], str]) -> bool:
    has_column = any((columns.RESOURCES, name) in headers for name in host[columns.RESOURCES])
    return not has_column or host["name"].lower().rstrip(":") in NAMES_OF_SUMS


def _usual_order(field: tuple[str, str]) -> tuple[int, int, str]:
    section, key = field
    return list(_PREFIXES).index(section), _USUAL.index(key) if key in _USUAL else len(_USUAL), key
