"""Read bundles: policies, probes and profiles in YAML or JSON, each entry with its place in its file."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ringyard.inventory.documents import Fields, parse_json, parse_yaml
from ringyard.inventory.entries import Entry
from ringyard.inventory.structured import ANCHOR_PREFIX
from ringyard.inventory.text import format_suffix, read_text, source_name
from scheduler.errors import Invalid, TooLarge
from scheduler.names import shown
from scheduler.spelling import did_you_mean

SECTIONS = ("policies", "probes", "profiles")
BUNDLE_CHARS = 4 * 2**20

Bundle = dict[str, list[Entry]]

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


def _entries(document: Any, source: str) -> Iterator[tuple[str, Entry]]:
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
            yield section, Entry({key: value for key, value in fields.items() if value is not None}, place)
