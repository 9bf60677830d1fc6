"""What the header of a table says about each column."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ringyard.inventory import states
from ringyard.inventory.numbers import WORDS_FOR_NO_UNIT, known_unit
from scheduler.amounts import BYTE_RESOURCES
from scheduler.errors import Invalid
from scheduler.names import shown

NAME = "name"
IMAGES = "images"
CELLS = "cells"
CORDONED = "cordoned"
LABELS = "labels"
RESOURCES = "resources"
RESERVED = "reserved"
OVERCOMMIT = "overcommit"
IGNORE = "ignore"
KIND = "ringyard:kind"
REST = "ringyard:rest"
"""A JSON object with whatever an export could not spell in the other columns."""

AMOUNT_SECTIONS = (RESOURCES, RESERVED, OVERCOMMIT)
NAME_HEADERS = (
    *("name", "hostname", "nodename", "servername", "machinename", "computername", "devicename"),
    *("host", "node", "server", "machine", "computer", "hypervisorhostname", "hypervisor", "fqdn"),
)
"""If a table has several, the first of these is the name and the others are labels."""

_RESOURCE_HEADERS = {
    header: resource
    for resource, headers in {
        "cpu": ("cpu", "cpus", "vcpu", "vcpus", "core", "cores", "cpucores", "ncpus", "processors", "logicalcpus"),
        "memory": ("memory", "mem", "ram", "realmemory", "physicalmemory"),
        "disk": ("disk", "storage", "diskspace", "localdisk", "localstorage"),
        "gpu": ("gpu", "gpus", "ngpus"),
        "gpu_memory": ("gpumemory", "gpumem", "gpuram"),
    }.items()
    for header in headers
}
_FILLERS = frozenset({"total", "size", "capacity", "count", "number", "num", "no", "of", "installed", "qty"})
_OTHER_HEADERS = {"images": IMAGES, "cells": CELLS, "numacells": CELLS, "numanodes": CELLS, "cordoned": CORDONED}
_PREFIXES = {
    "resource": RESOURCES,
    "resources": RESOURCES,
    "reserved": RESERVED,
    "overcommit": OVERCOMMIT,
    "label": LABELS,
    "labels": LABELS,
}
_PREFIXED = re.compile(rf"({'|'.join(_PREFIXES)})\s*[:.]\s*(.+)", re.IGNORECASE)
_BRACKETED_UNIT = re.compile(r"(.+?)\s*[(\[]\s*(?:in\s+)?(.*?)\s*[)\]]")
_TRAILING_UNIT = re.compile(r"(.+?)(?:\s+in\s+|[\s_/,-]+|(?=(?i:[kmgt]i?b)$))([A-Za-z]+)")
_LEADING_UNIT = re.compile(r"([A-Za-z]+)[\s_](?:of\s)?(.+)")
_WORD = re.compile(r"[^\s_.#*:-]+")
_NO_UNIT = WORDS_FOR_NO_UNIT | {"count", "ratio", "total", "s", "#", "threads"}


@dataclass(frozen=True)
class Column:
    header: str
    section: str
    """The field of a host that the column fills."""
    key: str = ""
    unit: str = ""
    tells: str = ""
    """Of a label: what it says of the host's state."""

    @property
    def field(self) -> str:
        return f"{self.section}.{self.key}" if self.key else self.section

    @property
    def meaning(self) -> str:
        kind = {RESOURCES: "resource", LABELS: "label", IGNORE: "ignored"}.get(self.section, self.section)
        return " ".join(filter(None, [kind, self.key, self.unit and f"in {self.unit}", self.tells and "and state"]))


def plain(header: str) -> str:
    """A header without what varies between writers: "# GPU  Model" is "gpu_model"."""
    return "_".join(header.lstrip("#").lower().split())


def squeezed(header: str) -> str:
    """The same for "Host Name", "host_name" and "HostName"."""
    return "".join(_WORD.findall(header.lower()))


def is_name(header: str) -> bool:
    return squeezed(header) in NAME_HEADERS


def is_resource(header: str) -> bool:
    prefixed = _PREFIXED.fullmatch(header)
    return _PREFIXES[prefixed[1].lower()] == RESOURCES if prefixed else _standard(_split_unit(header)[0]) is not None


def meant(headers: Sequence[str], meanings: Mapping[str, str]) -> list[str]:
    """Each header, or what the user said to read it as."""
    by_plain = {plain(header): meaning for header, meaning in meanings.items()}
    return [by_plain.get(plain(header), header) for header in headers]


def read_header(
    headers: Sequence[str],
    meanings: Mapping[str, str] | None = None,
    roles: Mapping[str, Sequence[str]] | None = None,
) -> list[Column | None]:
    """A column for each header, or None where the header is empty.

    Each of the `roles` goes to one column: the one that `meanings` gives it, or else that of its earliest synonym.
    """
    texts, taken = meant(headers, meanings or {}), dict[int, str]()
    for role, synonyms in (roles or {NAME: NAME_HEADERS}).items():
        ranks = {
            at: (text == headers[at], synonyms.index(squeezed(text)))
            for at, text in enumerate(texts)
            if squeezed(text) in synonyms
        }
        taken |= {at: role for at, rank in ranks.items() if rank == min(ranks.values())}
    columns: list[Column | None] = []
    for at, (header, text) in enumerate(zip(headers, texts, strict=True)):
        if at in taken or (text == IGNORE and header != text) or header == "#":
            columns.append(Column(header, taken.get(at, IGNORE)))
        elif not text:
            columns.append(None)
        else:
            columns.append(replace(column := column_of(text), header=header))
            if text != header and column.section == LABELS and not (column.tells or _PREFIXED.fullmatch(text)):
                raise Invalid(f"{shown(text)} is no meaning for a column, such as cpu, resource:NAME or label:NAME")
    seen: dict[str, Column] = {}
    for column in filter(None, columns):
        if column.section != IGNORE and (first := seen.setdefault(column.field, column)) is not column:
            raise Invalid(
                f"the columns {shown(first.header)} and {shown(column.header)} both give "
                f"{column.key or column.section}; remove one, or rename it to label:NAME"
            )
    return columns


def column_of(header: str) -> Column:
    if header.lower() in (KIND, REST):
        return Column(header, header.lower())
    if prefixed := _PREFIXED.fullmatch(header):
        section, rest = _PREFIXES[prefixed[1].lower()], prefixed[2]
        if not prefixed[1].islower():  # Then the case of the whole header is styling.
            rest = rest.lower()
        return Column(header, LABELS, rest) if section == LABELS else _amount_column(header, section, rest)
    if is_resource(header):
        return _amount_column(header, RESOURCES, header)
    words = re.split(r"[\s_-]+", header)
    for section in (RESERVED, OVERCOMMIT):
        # As a label, "Reserved memory" would leave the memory unreserved without a word.
        others = [word for word in words if word.lower() not in (section, "ratio")]
        if section in header.lower() and len(others) < len(words) and is_resource(rest := " ".join(others)):
            return _amount_column(header, section, rest)
    other = _OTHER_HEADERS.get(squeezed(header))
    return (
        Column(header, other)
        if other
        else Column(header, LABELS, plain(header), tells=states.kind_of(squeezed(header)))
    )


def _amount_column(header: str, section: str, text: str) -> Column:
    name, written_unit = _split_unit(text)
    resource = _standard(name) or name
    if not written_unit or written_unit.lower() in _NO_UNIT:
        return Column(header, section, resource)
    unit = known_unit(written_unit, resource)
    fits_resource = unit not in (None, "m") if resource in BYTE_RESOURCES else unit == "m" or not _standard(name)
    if unit is None or not fits_resource or section == OVERCOMMIT:
        raise Invalid(
            f"the column {shown(header)} has the unit {shown(written_unit)}, which {resource} cannot be counted in; "
            "change or remove the unit, or rename the column to label:NAME"
        )
    return Column(header, section, resource, unit)


def _split_unit(text: str) -> tuple[str, str]:
    if match := _BRACKETED_UNIT.fullmatch(text):
        return match[1], match[2]
    if (match := _TRAILING_UNIT.fullmatch(text)) and _standard(match[1]) and known_unit(match[2]):
        return match[1], match[2]
    if (match := _LEADING_UNIT.fullmatch(text)) and _standard(match[2]) in BYTE_RESOURCES and known_unit(match[1]):
        return match[2], match[1]
    return text, ""


def _standard(name: str) -> str | None:
    words = _WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[CG]PU)", " ", name).lower())
    # "No. of CPUs" counts them, but "GPU no." and "Core number" point at one.
    if len(words) > 1 and words[-1] in ("no", "number"):
        return None
    return _RESOURCE_HEADERS.get("".join(word for word in words if word not in _FILLERS))
