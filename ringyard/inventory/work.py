"""Read lists of work that already runs: what it is called, where it is, and what it takes."""

import re
from dataclasses import replace
from typing import Any

from ringyard.inventory import columns
from ringyard.inventory.cells import Sheet, field_of, name_in
from ringyard.inventory.entries import Entry, Inventory
from ringyard.inventory.hints import Hints
from ringyard.inventory.ranges import spans
from ringyard.inventory.rows import Date, Table
from ringyard.inventory.structured import ANCHOR_PREFIX, entries_in
from scheduler import limits
from scheduler.amounts import GPU
from scheduler.errors import Invalid
from scheduler.names import shown

EXPECTED_HEADER = "an id column, a host column and a resource column, such as id,host,cpu,memory,devices"

_ID, _HOST, _TENANT, _DEVICES = "id", "host", "tenant", "gpus"
_ROLES = {
    _ID: ("id", "jobid", "name", "jobname", "vmname", "job", "vm", "pod", "instance", "task"),
    _HOST: ("host", "node", "hypervisor", "server", "machine", "nodelist", "nodename", "hostname"),
    _TENANT: ("tenant", "namespace", "project", "account"),
    _DEVICES: ("devices", "device", "gpuids", "gpuid", "gpuindex", "gpuindices", "gpudevices", "cudavisibledevices"),
}
_SHAPES = "a list of work, or a mapping with the list `work`"


def is_header(cells: list[str]) -> bool:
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
        inventory.work.append(Entry(_with_gpu(work), place, sheet.headers))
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
