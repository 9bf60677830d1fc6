"""Write hosts and pools in a format that `ringyard import` reads."""

import csv
import gzip
import io
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ringyard.inventory.export_tables import Document, table_of
from ringyard.inventory.hints import FileFormat
from ringyard.inventory.workbooks import load_openpyxl
from scheduler.errors import Invalid, TooLarge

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
