"""Find the hosts and pools in documents that were read from YAML or JSON."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from typing import Any

from ringyard.inventory.documents import Fields
from ringyard.inventory.entries import Entry, Inventory
from ringyard.inventory.rows import Number, Row, Table, as_header
from scheduler.errors import Invalid
from scheduler.names import shown

_SHAPES = "a list of hosts, or a mapping with the lists `hosts` and `pools`"
_MOST_KEYS = 1_000
ANCHOR_PREFIX = "x-"  # As in Compose files: a place for YAML anchors.


def inventory_from(documents: list[Any], source: str) -> Inventory:
    inventory = Inventory()
    for document in documents:
        sections = _sections(document, source)
        inventory.hosts += map(_with_cordon, entries_in(sections.get("hosts"), "hosts", source))
        inventory.pools += entries_in(sections.get("pools"), "pools", source)
    return inventory


def as_table(documents: list[Any]) -> Table | None:
    """A list of flat records, as a database or a script gives it, is a table in another spelling."""
    records = documents[0] if len(documents) == 1 and isinstance(documents[0], list) else []
    for record in records:
        if not isinstance(record, Fields) or any(isinstance(value, dict | list) for value in record.values()):
            return None
    keys = list(dict.fromkeys(key for record in records for key in record))
    if not 0 < len(keys) <= _MOST_KEYS:
        return None
    rows = [Row(record.line or 1, [_as_cell(record.get(key)) for key in keys]) for record in records]
    return Table("", Row(rows[0].line, list(map(as_header, keys))), rows)


def entries_in(listed: Any, section: str, source: str) -> Iterator[Entry]:
    if listed is None:
        return
    if not isinstance(listed, list):
        raise Invalid(f"{source}: {section}: expected a list of mappings, each with its name or id")
    for index, fields in enumerate(listed):
        if not isinstance(fields, Fields):
            raise Invalid(f"{source}: {section}[{index}]: expected a mapping, got {shown(fields)}")
        shares_line = any(
            getattr(other, "line", 0) == fields.line
            for other in listed[max(index - 1, 0) : index + 2]
            if other is not fields
        )
        place = f"{source}, line {fields.line}" + (f", {section}[{index}]" if shares_line else "")
        # In YAML, `labels:` with nothing below it is null.
        yield Entry({key: value for key, value in fields.items() if value is not None}, place)


def _as_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return Number(value) if isinstance(value, int | Decimal) else str(value or "").strip()


def _with_cordon(host: Entry) -> Entry:
    if not isinstance(cordoned := host.document.pop("cordoned", False), bool):
        raise Invalid(f"{host.place}: cordoned: {shown(cordoned)} is neither true nor false")
    return replace(host, cordoned=True) if cordoned else host


def _sections(document: Any, source: str) -> dict[str, Any]:
    if isinstance(document, list):
        return {"hosts": document}
    if not isinstance(document, dict):
        raise Invalid(f"{source}: expected {_SHAPES}, got {shown(document)}")
    if "name" in document:
        return {"hosts": [document]}
    for key in document:
        if key not in ("hosts", "pools") and not key.startswith(ANCHOR_PREFIX):
            raise Invalid(f"{source}: unknown key {shown(key)}; expected {_SHAPES}")
    return document
