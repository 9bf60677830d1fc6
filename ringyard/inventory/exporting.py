"""Writers of hosts and pools, in the formats that `ringyard import` reads.

Invariant: a table imports to the same hosts and pools, and a spreadsheet executes none of it.

A value gets a cell of its own only if reading that cell gives it back. All else goes into one column, as JSON.
"""

import csv
import gzip
import io
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from ringyard.inventory import columns
from ringyard.inventory.columns import FORMULA_START, NAMES_OF_SUMS, Column, text_in
from ringyard.inventory.rows import as_header, trimmed
from ringyard.inventory.tabular import BETWEEN_IMAGES, HOST, POOL, even_cells
from ringyard.inventory.text import FileFormat
from ringyard.inventory.workbooks import load_openpyxl
from scheduler.model.errors import Invalid, TooLarge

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


_CELL_CHARS = 32_767  # Excel's limit.
_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_TEXT_FORMAT = "@"
_WIDEST_COLUMN = 50
_ROWS_MEASURED = 200


def exported(hosts: Sequence[Document], pools: Sequence[Document], form: FileFormat) -> bytes:
    if form in (FileFormat.JSON, FileFormat.YAML):
        whole = {"hosts": list(map(_with_numbers, hosts)), "pools": list(map(_with_numbers, pools))}
        return (json.dumps(whole, indent=2) + "\n" if form is FileFormat.JSON else _as_yaml(whole)).encode()
    table = table_of(hosts, pools, typed_cells=form is FileFormat.XLSX)
    for row in table:
        if max(map(len, row)) > _CELL_CHARS:
            raise TooLarge(f"{row[0]} needs a cell past the limit of {_CELL_CHARS:,} characters; export YAML or JSON")
    if form is FileFormat.XLSX:
        return _as_workbook(table)
    csv.writer(file := io.StringIO(), delimiter="," if form is FileFormat.CSV else "\t").writerows(table)
    text = file.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel knows UTF-8 only by its mark.


def save(path: Path, data: bytes) -> None:
    """A failure leaves the file that was there."""
    if path.name.lower().endswith(".gz"):
        data = gzip.compress(data)
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        target = path.resolve()
        partial = target.with_name(f".{target.name[:100]}.{os.getpid()}.partial")
        try:
            partial.write_bytes(data)
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Invalid(f"{path}: cannot be written: {error.strerror}") from None


def _with_numbers(document: Document) -> Document:
    def amounts(texts: dict[str, str]) -> dict[str, int | str]:
        return {name: int(text) if _WHOLE_NUMBER.fullmatch(text) else text for name, text in texts.items()}

    changed: Document = {
        key: amounts(document[key]) for key in ("resources", "reserved", "overcommit") if key in document
    }
    return document | changed | ({"cells": list(map(amounts, document["cells"]))} if "cells" in document else {})


def _as_yaml(whole: dict[str, Any]) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return str(yaml.dump(whole, Dumper=dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120))


def _as_workbook(table: list[list[str]]) -> bytes:
    openpyxl = load_openpyxl()
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Inventory")
    sheet.freeze_panes = "B2"
    for number, column in enumerate(zip(*table[:_ROWS_MEASURED], strict=True), start=1):
        width = min(max(map(len, column)) + 3, _WIDEST_COLUMN)
        sheet.column_dimensions[openpyxl.utils.get_column_letter(number)].width = width

    def cell(text: str) -> object:
        if not text or _WHOLE_NUMBER.fullmatch(text):
            return int(text) if text else None
        if text[0].isalpha():
            return text
        # As text it is no formula, and stays none when someone edits it.
        typed = openpyxl.cell.WriteOnlyCell(sheet, text)
        typed.data_type, typed.number_format = "s", _TEXT_FORMAT
        return typed

    for row in table:
        sheet.append(list(map(cell, row)))
    book.save(file := io.BytesIO())
    return file.getvalue()
