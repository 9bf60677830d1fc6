"""Readers of tables of hosts, and of work that already runs.

In a table of hosts, a row is a host, and a column is a resource or a label.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ringyard.bridges.hosts import CORDONED
from ringyard.inventory import columns, states
from ringyard.inventory.columns import Column, Sheet, field_of, name_in, text_in
from ringyard.inventory.dialects import dialect_of
from ringyard.inventory.documents import ANCHOR_PREFIX, entries_in, parse_json
from ringyard.inventory.entries import CORDON_MARK, Inventory, InventoryEntry
from ringyard.inventory.ranges import Expander, spans
from ringyard.inventory.rows import Date, Table
from ringyard.inventory.text import Hints
from scheduler.model import limits
from scheduler.model.amounts import CELL_RESOURCES, GPU, WHOLE, parse_amount, to_text
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, check_text, shown

EXPECTED_HEADER = "a name column and a resource column, such as name,cpu,memory,rack"
BETWEEN_IMAGES = re.compile(r"[\s,;|]+")
HOST, POOL = "host", "pool"

_CELL_COUNT = re.compile(r"([1-9][0-9]?)(?:[.,]00?)?")
_STATES_SHOWN = 10


def is_header(cells: list[str]) -> bool:
    return any(map(columns.is_name, cells)) and (columns.KIND in cells or any(map(columns.is_resource, cells)))


def read_hosts(table: Table, source: str, hints: Hints) -> Inventory:
    if dialect := dialect_of(table.header.cells):
        hints = replace(hints, columns={**dialect.meanings_for(table.header.cells), **hints.columns})
    sheet = Sheet(table, source, hints, {columns.NAME: columns.NAME_HEADERS})
    inventory, ranges = Inventory(notes=[sheet.summary()], columns=sheet.readings()), Expander()
    if dialect:
        inventory.notes.insert(0, f"{source}: {dialect.name}")
    verdicts: dict[str, bool] = {}
    for place, cells in sheet.rows():
        fields = _fields(sheet, cells, place, ranges)
        names, kind, cordoned = (fields.pop(each, None) for each in (columns.NAME, columns.KIND, columns.CORDONED))
        for field, value in fields.pop(columns.REST, {}).items():
            both_maps = isinstance(value, dict) and isinstance(fields.get(field), dict)
            fields[field] = fields[field] | value if both_maps else value
        if columns.RESOURCES not in fields and not kind:
            raise Invalid(f"{place}: {shown(names[0])} has no resources; if it is a remark, start the line with #")
        fields.setdefault(columns.RESOURCES, {})
        if stated := {
            f"{column.key}={cell}": states.is_out_of_service(column.tells, cell)
            for column, cell in cells
            if column.tells
        }:
            verdicts |= stated
            if any(stated.values()) and isinstance(fields[columns.LABELS], dict):
                cordoned, fields[columns.LABELS][CORDONED] = True, "true"
        complete = (CORDON_MARK,) if stated else ()
        entries = inventory.pools if kind == POOL else inventory.hosts
        entries += (
            InventoryEntry({"name": name, **fields}, place, sheet.headers, bool(cordoned), complete) for name in names
        )
    inventory.notes += _notes_on_states(verdicts, source)
    inventory.notes += _notes_on_gaps(inventory.hosts, source)
    return inventory


def _notes_on_states(verdicts: dict[str, bool], source: str) -> Iterator[str]:
    for verdict, words in ((True, "cordoned for"), (False, "taken to be in service with")):
        if found := [shown(state) for state, each in verdicts.items() if each is verdict]:
            yield f"{source}: {words} {', '.join(found[:_STATES_SHOWN])}{' and more' * (len(found) > _STATES_SHOWN)}"


def _notes_on_gaps(hosts: list[InventoryEntry], source: str) -> Iterator[str]:
    """A host without cpu or memory takes almost no work, so among hosts that have them it is likely a slip."""
    for resource in CELL_RESOURCES:
        stated = (host for host in hosts if isinstance(host.document[columns.RESOURCES], dict))
        lacking = [host.document["name"] for host in stated if resource not in host.document[columns.RESOURCES]]
        if 0 < len(lacking) < len(hosts):
            others = f" and {len(lacking) - 1:,} more" if lacking[1:] else ""
            yield f"{source}: no {resource} is given for {lacking[0]}{others}, so no such work fits there if it is new"


def even_cells(resources: dict[str, str], count: int, field: str) -> list[dict[str, str]]:
    totals = {name: parse_amount(name, resources[name], field) for name in (*CELL_RESOURCES, GPU) if name in resources}
    if totals.get(GPU, 0) % (count * WHOLE):
        raise Invalid(f"{field}: its GPUs do not divide evenly among {count} cells; describe this host in YAML or JSON")
    return [{name: to_text(name, total // count) for name, total in totals.items()} for _ in range(count)]


def _fields(sheet: Sheet, cells: list[tuple[Column, str]], place: str, ranges: Expander) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for column, cell in cells:
        if column.key:
            read = text_in if column.section == columns.LABELS else sheet.amount
            fields.setdefault(column.section, {})[column.key] = read(cell, column, place)
        elif column.section != columns.NAME:
            fields[column.section] = _whole_field(cell, column.section, field_of(place, column))
        elif "[" in cell:
            field = field_of(place, column)
            fields[columns.NAME] = [check_name(name, field) for name in ranges.expand(cell, field)]
        else:
            fields[columns.NAME] = [name_in(cell, column, place, may_be_sum=columns.KIND not in sheet.headers)]
    if columns.CELLS in fields:
        field = f"{place}, column {shown(sheet.headers[columns.CELLS])}"
        fields[columns.CELLS] = even_cells(fields.get(columns.RESOURCES, {}), fields[columns.CELLS], field)
    return fields


def _whole_field(cell: str, section: str, field: str) -> object:
    if section == columns.IMAGES:
        return [check_text(image, field, limits.IMAGE_CHARS) for image in BETWEEN_IMAGES.split(cell) if image]
    if section == columns.CELLS:
        if not (match := _CELL_COUNT.fullmatch(cell)):
            raise Invalid(f"{field}: {shown(cell)} is not a number of NUMA cells, such as 2")
        return int(match[1])
    if section == columns.CORDONED:
        if cell.lower() not in states.YES_OR_NO:
            raise Invalid(f"{field}: {shown(cell)} is neither yes nor no")
        return states.YES_OR_NO[cell.lower()]
    if section == columns.KIND:
        if cell.lower() not in (HOST, POOL):
            raise Invalid(f"{field}: {shown(cell)} is neither {HOST} nor {POOL}")
        return cell.lower()
    (rest,) = parse_json(cell, field)
    if not isinstance(rest, dict) or "name" in rest:
        raise Invalid(f"{field}: {shown(cell)} is not a JSON object with further fields")
    return rest


EXPECTED_WORK_HEADER = "an id column, a host column and a resource column, such as id,host,cpu,memory,devices"

_ID, _HOST, _TENANT, _DEVICES = "id", "host", "tenant", "gpus"
_ROLES = {
    _ID: ("id", "jobid", "name", "jobname", "vmname", "job", "vm", "pod", "instance", "task"),
    _HOST: ("host", "node", "hypervisor", "server", "machine", "nodelist", "nodename", "hostname"),
    _TENANT: ("tenant", "namespace", "project", "account"),
    _DEVICES: ("devices", "device", "gpuids", "gpuid", "gpuindex", "gpuindices", "gpudevices", "cudavisibledevices"),
}
_SHAPES = "a list of work, or a mapping with the list `work`"


def is_work_header(cells: list[str]) -> bool:
    present = set(map(columns.squeezed, cells))
    return all(present.intersection(_ROLES[role]) for role in (_ID, _HOST)) and any(map(columns.is_resource, cells))


def read_work_table(table: Table, source: str, hints: Hints) -> Inventory:
    sheet = Sheet(table, source, hints, _ROLES)
    sheet.layout = [
        column if not column or column.section in (*_ROLES, columns.RESOURCES) else _ignored(column)
        for column in sheet.layout
    ]
    inventory = Inventory(notes=[sheet.summary()], columns=sheet.readings())
    for place, cells in sheet.rows():
        work: dict[str, Any] = {columns.RESOURCES: {}}
        for column, cell in cells:
            if column.section == columns.RESOURCES:
                work[columns.RESOURCES][column.key] = sheet.amount(cell, column, place)
            elif column.section == _DEVICES:
                work[_DEVICES] = _devices(cell, field_of(place, column))
            elif cell or column.section != _TENANT:
                work[column.section] = name_in(cell, column, place, may_be_sum=column.section == _ID)
        inventory.work.append(InventoryEntry(_with_gpu(work), place, sheet.headers))
    return inventory


def work_from(documents: list[Any], source: str) -> Inventory:
    inventory = Inventory()
    for listed in documents:
        if isinstance(listed, dict) and _ID in listed:
            listed = [listed]
        elif isinstance(listed, dict):
            for key in listed:
                if key != "work" and not key.startswith(ANCHOR_PREFIX):
                    raise Invalid(f"{source}: unknown key {shown(key)}; expected {_SHAPES}")
            listed = listed.get("work")
        for entry in entries_in(listed, "work", source):
            if "devices" in entry.document and _DEVICES not in entry.document:
                entry.document[_DEVICES] = entry.document.pop("devices")
            inventory.work.append(replace(entry, document=_with_gpu(entry.document)))
    return inventory


def _ignored(column: columns.Column) -> columns.Column:
    return columns.Column(column.header, columns.IGNORE)


def _devices(cell: str, field: str) -> list[int]:
    if isinstance(cell, Date):
        raise Invalid(f"{field}: {shown(cell)} is stored as a date; format the cell as text, and type it again")
    if not (listed := re.sub(r"[\s,;|]+", ",", cell.strip("[]").strip()).strip("-")):
        return []
    found = [numbers for numbers, _ in spans(listed, field)]
    if any(numbers.stop > limits.GPU_DEVICES for numbers in found):
        raise Invalid(f"{field}: {shown(cell)} is past the highest device number, {limits.GPU_DEVICES - 1}")
    return [number for numbers in found for number in numbers]


def _with_gpu(work: dict[str, Any]) -> dict[str, Any]:
    """Work that names its devices, but no amount, has them whole."""
    devices, resources = work.get(_DEVICES), work.get(columns.RESOURCES)
    if devices and isinstance(devices, list) and isinstance(resources, dict) and GPU not in resources:
        return work | {columns.RESOURCES: resources | {GPU: len(devices)}}
    return work
