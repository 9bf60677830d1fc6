"""JSON Schemas from msgspec's types, with the docstrings of their fields."""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec

from ringyard.server.fields import SCHEMAS
from ringyard.server.openapi.values import VALUES, Schema

_PUBLIC_NAMES = {
    "Body": "EmptyBody",
    "Stuck": "StuckRequest",
    **{name: f"Ledger{name}" for name in ("Begin", "CatchUp", "Changes", "Mark", "Page", "Part", "Progress", "Start")},
    **{name: f"{name}Source" for name in ("ClickHouse", "Dns", "Http", "InfluxDb", "Prometheus", "Tcp", "Zabbix")},
}
"""For types whose names make sense only in their own modules."""


def schemas_of(types: Sequence[Any]) -> tuple[dict[Any, Schema], dict[str, Schema]]:
    """Each type's schema, and the components that those refer to."""
    schemas, components = msgspec.json.schema_components(types, ref_template=SCHEMAS + "{name}")
    classes = {each.__name__: each for info in msgspec.inspect.multi_type_info(types) for each in _classes_in(info)}
    for name, component in components.items():
        del component["title"]
        notes = {field: note for base in reversed(_lineage(classes[name])) for field, note in _notes(base).items()}
        for field, schema in component["properties"].items():
            if field in notes:
                schema["description"] = notes[field]
    named = {_PUBLIC_NAMES.get(name, name): _tidy(component) for name, component in components.items()}
    return dict(zip(types, map(_tidy, schemas), strict=True)), dict(sorted((named | VALUES).items()))


def _tidy(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_tidy, schema))
    if not isinstance(schema, dict):
        return schema
    if "properties" in schema:  # Its keys are the names of fields, not keywords.
        return schema | {"properties": {name: _tidy(each) for name, each in schema["properties"].items()}}
    tidied = {key: _tidy(value) for key, value in schema.items()}
    if "default" in tidied and (tidied["default"] is None or not isinstance(tidied["default"], bool | int | str)):
        del tidied["default"]
    if "$ref" in tidied:
        name = tidied["$ref"].removeprefix(SCHEMAS)
        tidied["$ref"] = SCHEMAS + _PUBLIC_NAMES.get(name, name)
        tidied.pop("type", None)
    if tidied.pop("multipleOf", None):  # The decoder's `float` or `int | float`, which must be whole.
        tidied = {key: value for key, value in tidied.items() if key != "anyOf"} | {"type": "integer"}
    if "anyOf" in tidied:
        tidied["anyOf"] = [each for each in tidied["anyOf"] if each.get("not") != {}]
    if "pattern" in tidied:
        tidied["pattern"] = tidied["pattern"].replace(r"\A", "^").replace(r"\Z", "$")
    return tidied


def _classes_in(info: object) -> Iterator[type]:
    if isinstance(info, msgspec.inspect.StructType | msgspec.inspect.TypedDictType):
        yield info.cls
    for part in msgspec.structs.astuple(info) if isinstance(info, msgspec.Struct) else ():
        for inner in part if isinstance(part, tuple) else (part,):
            yield from _classes_in(inner)


def _lineage(kind: type) -> list[type]:
    """Not `__mro__`, from which a TypedDict drops its bases."""
    bases = [getattr(sys.modules[kind.__module__], name, None) for name in _bases(kind)]
    return [kind, *(each for base in bases if inspect.isclass(base) for each in _lineage(base))]


def _bases(kind: type) -> list[str]:
    definition = _definitions(kind.__module__).get(kind.__name__)
    return [base.id for base in definition.bases if isinstance(base, ast.Name)] if definition else []


def _notes(kind: type) -> dict[str, str]:
    definition = _definitions(kind.__module__).get(kind.__name__)
    return {
        ast.unparse(field.target): inspect.cleandoc(str(note.value.value))
        for field, note in pairwise(definition.body if definition else ())
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr) and isinstance(note.value, ast.Constant)
    }


@cache
def _definitions(module: str) -> dict[str, ast.ClassDef]:
    try:
        source = inspect.getsource(sys.modules[module])
    except (OSError, TypeError):  # Installed without source, or built in.
        return {}
    return {node.name: node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)}
