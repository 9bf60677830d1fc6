"""Readers of YAML and JSON: hosts, pools and bundles.

YAML's own typing would turn the label `no` into false, `010` into 8 and `1.10` into 1.1. So values are kept
as written, and get their type afterwards from the field that they stand in.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from ringyard.inventory.entries import Inventory, InventoryEntry
from ringyard.inventory.rows import Number, Row, Table, as_header
from ringyard.inventory.text import format_suffix, read_text, source_name
from scheduler.model import limits
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import did_you_mean, shown

_TEXT_MAPS = frozenset({"labels", "where", "prefer"})
_TEXT_FIELDS = _TEXT_MAPS | {"name", "id", "tenant", "image", "images", "by", "group", "between", "members"}
_TEXT_FIELDS |= {"when", "filter", "score", "gate", "command", "reading", "host", "host_from"}  # In bundles.
_TEXT_FIELDS |= {"query", "database", "key", "user", "env", "file", "contains", "field", "expect"}
_SWITCH_FIELDS = frozenset({"soft", "preemptible", "reschedule", "cordoned"})
_COUNT_FIELDS = frozenset({"count", "priority", "max", "max_skew", "cells", "gpus", "devices"})
_FREE_MAPS = frozenset({"annotations", "resources", "reserved", "overcommit", "shared"})
"""Their keys are the user's, so a key that looks like one of the API's fields means nothing."""

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,63})")
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,4})?")
_UP_TO_BRACE = re.compile(r'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+([{}])')
_COLON = re.compile(r"\s*:")
_MERGE_KEY = "<<"
_CHARACTERS_BEFORE_ERROR = 30
_SPARE_VALUES = 200_000
_VALUES_PER_CHARACTER = 4
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Fields(dict[str, Any]):
    """A mapping that remembers the line on which it starts."""

    line: int | None = None


class _Bare(str):
    """A value that was written without quotes."""


def parse_json(text: str, source: str) -> list[Any]:
    """The one document in `text`, in a list as `parse_yaml` gives it."""

    def fields(pairs: list[tuple[str, Any]]) -> Fields:
        found = Fields()
        for key, value in pairs:
            if key in found:
                raise Invalid(f"{source}: the key {shown(key)} appears twice in one object")
            found[key] = value
        found.line = next(lines)
        return found

    lines = _lines_of_objects(text)
    try:
        written = json.loads(text, parse_int=_Bare, parse_float=_Bare, parse_constant=_Bare, object_pairs_hook=fields)
        return [_typed(written, source)]
    except json.JSONDecodeError as error:
        raise _bad_syntax(text, source, error.lineno, error.colno, f"not valid JSON: {error.msg}") from None
    except RecursionError:
        raise _too_deep(source) from None


def _lines_of_objects(text: str) -> Iterator[int]:
    """The line on which each object starts, in the order in which they end, as the parser hands them over."""
    line, counted, starts = 1, 0, list[int]()
    for match in _UP_TO_BRACE.finditer(text):
        if match[1] == "}":
            yield starts.pop()
        else:
            line, counted = line + text.count("\n", counted, match.end()), match.end()
            starts.append(line)


def parse_yaml(text: str, source: str) -> list[Any]:
    """The documents in `text` that are not empty."""
    try:
        _check_events(text, source)
        builder = _Builder(text, source)
        documents = [_typed(builder.build(node), source) for node in yaml.compose_all(text, _Loader)]
    except yaml.YAMLError as error:
        if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
            problem = f"not valid YAML: {error.problem}"
            raise _bad_syntax(text, source, mark.line + 1, mark.column + 1, problem) from None
        raise Invalid(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None
    return [document for document in documents if document is not None]


def _bad_syntax(text: str, source: str, line: int, column: int, problem: str) -> Invalid:
    lines = text.split("\n", line)[:line]
    near = lines[-1][max(column - _CHARACTERS_BEFORE_ERROR, 0) :]
    message = f"{source}, line {line}, column {column}: {problem}" + (f", near {shown(near)}" if near else "")
    if near.startswith("\t"):
        message += "; indent with spaces, not tabs"
    elif any("\N{NO-BREAK SPACE}" in each for each in lines[-2:]):
        message += "; replace the no-break space on this line or the one before with a plain space"
    return Invalid(message)


def _too_deep(source: str) -> Invalid:
    return Invalid(f"{source}: is nested more than {limits.JSON_DEPTH} deep")


def _check_events(text: str, source: str) -> None:
    """libyaml's composer recurses in C, where deep nesting would end the process."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > limits.JSON_DEPTH:
            raise _too_deep(source)
        # YAML takes the start of `where: !spot` for a tag and drops it, which would lose the rule or turn it round.
        if (tag := getattr(event, "tag", None)) and not tag.startswith("tag:yaml.org") and event.start_mark:
            raise Invalid(f"{source}, line {event.start_mark.line + 1}: put quotes around a value that starts with !")


class _Builder:
    """Turns YAML's nodes into values, with a bound on how far aliases may multiply them."""

    def __init__(self, text: str, source: str) -> None:
        self._text, self._source = text, source
        self._values_left = _SPARE_VALUES + _VALUES_PER_CHARACTER * len(text)

    def build(self, node: yaml.Node, depth: int = 0) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise TooLarge(f"{self._source}: its aliases expand to too many values")
        if depth > limits.JSON_DEPTH:
            raise _too_deep(self._source)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _Bare(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self._build_mapping(node, depth)

    def _build_mapping(self, node: yaml.Node, depth: int) -> Fields:
        fields = Fields()
        fields.line = node.start_mark.line + 1
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._invalid(key, "a key must be text; is this an unfilled template?")
            if value.value == "" and not _COLON.match(self._text, key.end_mark.index):
                remedy = "put a space after each colon, and [brackets] or quotes around a value with a comma"
                raise self._invalid(key, f"{shown(key.value)} has no value; {remedy}")
            name = _Bare(key.value) if key.value == _MERGE_KEY and not key.style else key.value
            if name in fields:
                raise self._invalid(key, f"the key {shown(name)} appears twice")
            fields[name] = self.build(value, depth + 1)
        merged = fields.pop(_MERGE_KEY) if _Bare in map(type, fields) else []
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self._invalid(node, f"{_MERGE_KEY} takes a mapping or a list of mappings")
            fields.update({key: value for key, value in defaults.items() if key not in fields})
        return fields

    def _invalid(self, node: yaml.Node, problem: str) -> Invalid:
        return Invalid(f"{self._source}, line {node.start_mark.line + 1}: {problem}")


def _typed(value: Any, source: str, field: str = "", within: str = "", depth: int = 0) -> Any:
    """Give bare values their type. `within` is the enclosing map of user-chosen keys, if there is one."""
    if depth > limits.JSON_DEPTH:
        raise _too_deep(source)
    if isinstance(value, dict):
        within = within or (field if field in _TEXT_MAPS or field in _FREE_MAPS else "")
        for key, item in value.items():
            value[key] = _typed(item, source, key, within, depth + 1)
        return value
    if isinstance(value, list):
        return [_typed(item, source, field, within, depth + 1) for item in value]
    is_text = within in _TEXT_MAPS if within else field in _TEXT_FIELDS
    if isinstance(value, _Bare):
        if value in _NULLS and within not in _TEXT_MAPS:
            return None
        if not within and field in _SWITCH_FIELDS and value.lower() in _SWITCHES:
            return _SWITCHES[value.lower()]
        return str(value) if is_text else _from_bare(str(value))
    if isinstance(value, str) and not within and field in _COUNT_FIELDS and _INTEGER.fullmatch(value):
        return int(value)  # Templates put quotes around everything.
    if isinstance(value, bool) and is_text:
        return str(value).lower()
    if isinstance(value, str) and not _is_unicode(value):
        raise Invalid(f"{source}: {field}: {shown(value)} holds half of a Unicode surrogate pair")
    return value


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def _from_bare(text: str) -> bool | int | Decimal | str:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return Decimal(text)
    return _BOOLEANS.get(text.lower(), text)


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


def entries_in(listed: Any, section: str, source: str) -> Iterator[InventoryEntry]:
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
        yield InventoryEntry({key: value for key, value in fields.items() if value is not None}, place)


def _as_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return Number(value) if isinstance(value, int | Decimal) else str(value or "").strip()


def _with_cordon(host: InventoryEntry) -> InventoryEntry:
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


SECTIONS = ("policies", "probes", "profiles")
BUNDLE_CHARS = 4 * 2**20

Bundle = dict[str, list[InventoryEntry]]

_SHAPE = "a mapping with the lists `policies`, `probes` and `profiles`"


def read_bundles(paths: Iterable[Path]) -> Bundle:
    """All the files as one bundle. The entries' fields are left for the server to judge."""
    bundle: Bundle = {section: [] for section in SECTIONS}
    places: dict[tuple[str, str], str] = {}
    for path in paths:
        found = [pair for document in _documents(path) for pair in _entries(document, source_name(path))]
        if not found:
            raise Invalid(f"{source_name(path)}: has no policy, probe or profile")
        for section, entry in found:
            key = section, entry.document["name"]
            if key in places:
                raise Invalid(f"{entry.place}: the name {shown(key[1])} is also in `{section}` at {places[key]}")
            places[key] = entry.place
            bundle[section].append(entry)
    return bundle


def _documents(path: Path) -> list[Any]:
    text, source = read_text(path), source_name(path)
    if len(text) > BUNDLE_CHARS:
        raise TooLarge(f"{source}: holds more than the limit of {BUNDLE_CHARS // 2**20} MiB for a bundle")
    return (parse_json if format_suffix(path) == ".json" else parse_yaml)(text, source)


def _entries(document: Any, source: str) -> Iterator[tuple[str, InventoryEntry]]:
    if not isinstance(document, dict):
        raise Invalid(f"{source}: expected {_SHAPE}")
    for section, listed in document.items():
        if section.startswith(ANCHOR_PREFIX):
            continue
        if section not in SECTIONS:
            hint = did_you_mean(section, SECTIONS) or f"; expected {_SHAPE}"
            raise Invalid(f"{source}: unknown key {shown(section)}{hint}")
        if not isinstance(listed, list | None):
            raise Invalid(f"{source}: {section}: expected a list whose entries each have a name")
        for index, fields in enumerate(listed or ()):
            line = fields.line if isinstance(fields, Fields) else None
            place = f"{source}, line {line}" if line else f"{source}, {section}[{index}]"
            if not isinstance(fields, Fields) or not isinstance(fields.get("name"), str):
                raise Invalid(f"{place}: expected a mapping with a name")
            # In YAML, `when:` with nothing after it is null.
            yield section, InventoryEntry({key: value for key, value in fields.items() if value is not None}, place)
