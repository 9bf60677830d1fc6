"""The OpenAPI document, generated from the declared endpoints and their types."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from itertools import pairwise
from typing import Any, cast, get_origin

import msgspec

from ringyard.api import (
    cluster,
    explain,
    history,
    hosts,
    internal,
    jobs,
    moves,
    policies,
    profiles,
    requests,
    reservations,
    tenants,
)
from ringyard.api.endpoints import IN_PATH, Endpoint, Parameter, Section
from ringyard.api.fields import SCHEMAS, VALUES
from ringyard.api.replies import NULLABLE, OMITTED, NoContent, Problem
from ringyard.api.roles import Access, roles_for

Schema = dict[str, Any]

SECTIONS = (
    hosts.HOSTS,
    hosts.POOLS,
    requests.REQUESTS,
    explain.EXPLAINING,
    moves.MOVES,
    tenants.TENANTS,
    reservations.RESERVATIONS,
    policies.POLICIES,
    policies.READINGS,
    profiles.PROFILES,
    jobs.JOBS,
    history.HISTORY,
    cluster.CLUSTER,
    internal.LEDGER,
    internal.DASHBOARD,
)
ENDPOINTS = tuple(endpoint for section in SECTIONS for endpoint in section.endpoints)

_JSON = "application/json"
_INTRODUCTION = """\
Any replica answers any call, and a call sees every write that was acknowledged before it began.

Unknown fields and query parameters are refused. Replies may gain fields, and states and codes may gain values.
A body that fits its schema can still be `invalid`, as rules between fields are not in the schemas."""
_PROBLEMS = {
    400: "`invalid`: nothing was changed.",
    401: "`unauthenticated`: the token is missing or unknown.",
    403: "`forbidden`: the token is not for this; or, without tokens, the call may come from a web page.",
    404: "`not_found`.",
    408: "`invalid`: the call was sent too slowly.",
    413: "`too_large`: past a limit; nothing was changed.",
    415: "`invalid`: the body's type or encoding is not accepted.",
    429: "`busy`: nothing was changed.",
    431: "`too_large`: the URL or the headers.",
    503: "`unavailable`: the outcome is unknown. Send the same call again.",
}
_RETRY_AFTER = {"Retry-After": {"description": "Seconds.", "required": True, "schema": {"type": "integer"}}}
_HEADERS = {401: {"WWW-Authenticate": {"required": True, "schema": {"type": "string"}}}} | dict.fromkeys(
    (429, 503), _RETRY_AFTER
)
_NULL = {"type": "null"}
_AMOUNT = [{"type": "integer"}, {"type": "string", "format": "decimal"}]
"""How msgspec describes an `Amount`, which is sent as a number."""
_PUBLIC_NAMES = {
    "Applied": "BundleChanges",
    "Batch": "BatchResults",
    "Body": "EmptyBody",
    "Change": "BundleChange",
    "LedgerIdentity": "Identity",
    "Listing_HostInstance_": "InstancePage",
    "MeasuredHost": "HostWithReadings",
    "Plan": "Placement",
    "Stuck": "StuckRequest",
    **{name: f"Ledger{name}" for name in ("Begin", "CatchUp", "Changes", "Mark", "Page", "Part", "Progress", "Start")},
    **{name: f"{name}Source" for name in ("ClickHouse", "Dns", "Http", "InfluxDb", "Prometheus", "Tcp", "Zabbix")},
}
"""Where a schema's name, which generated clients depend on, is not its type's."""


def document() -> Schema:
    components = _components([Problem, requests.RequestSpec, *(kind for each in ENDPOINTS for kind in _types(each))])
    paths: dict[str, Schema] = {}
    for section in SECTIONS:
        for endpoint in section.endpoints:
            paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint, section)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Ringyard",
            "version": version("ringyard"),
            "description": _INTRODUCTION,
            "license": {"name": "Apache 2.0", "identifier": "Apache-2.0"},
        },
        "servers": [{"url": "/"}],
        "tags": [{"name": section.tag, "description": section.description} for section in SECTIONS],
        "paths": paths,
        "components": {
            "schemas": dict(sorted((components | {name: _schema(kind) for name, kind in VALUES.items()}).items())),
            "responses": {f"Problem{status}": _problem(status, text) for status, text in _PROBLEMS.items()},
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": "Needed if the replicas have --tokens."}
            },
        },
    }


def _types(endpoint: Endpoint[Any]) -> Iterator[Any]:
    if endpoint.takes:
        yield endpoint.takes.type
    if endpoint.reply is not NoContent:
        yield endpoint.reply
    if (media := endpoint.details.get("media")) and media.event:
        yield media.event


def _operation(endpoint: Endpoint[Any], section: Section) -> Schema:
    details, is_open = endpoint.details, endpoint.access is Access.OPEN
    roles = "Takes no token." if is_open else f"Roles: {', '.join(roles_for(endpoint.access))}."
    statuses = details.get("statuses", (204 if endpoint.reply is NoContent and "media" not in details else 200,))
    replies = {status: _reply(status, endpoint) for status in statuses}
    replies |= {status: {"$ref": f"#/components/responses/Problem{status}"} for status in _problems(endpoint)}
    if conflicts := details.get("conflicts"):
        replies[409] = _problem(409, ", ".join(f"`{code}`" for code in conflicts) + ".")
    in_path = [IN_PATH[before] for before in re.findall(r"([\w-]+)/\{", endpoint.path)]
    entry: Schema = {
        "operationId": endpoint.id,
        "tags": [section.tag],
        "summary": endpoint.summary,
        "description": f"{details.get('detail', '')} {roles}".strip(),
        "security": [] if is_open else [{"token": []}],
        "parameters": [_parameter(each, "path") | {"required": True} for each in in_path]
        + [_parameter(each, "query") for each in endpoint.query],
        "responses": {str(status): replies[status] for status in sorted(replies)},
    }
    if takes := endpoint.takes:
        content = {_JSON: {"schema": _schema(takes.type), "example": takes.example}}
        entry["requestBody"] = {"required": takes.required, "content": content}
    return entry | {"x-internal": True} if section.internal else entry


def _problems(endpoint: Endpoint[Any]) -> Iterator[int]:
    yield from (400, 408, 429, 431, 503)
    if endpoint.access is not Access.OPEN:
        yield from (401, 403)
    if "{secret}" in endpoint.path:
        yield 401
    if "{" in endpoint.path or endpoint.details.get("misses"):
        yield 404
    if endpoint.takes or endpoint.method != "GET":
        yield 415
    if endpoint.takes or any(each.name in ("selector", "where", "hosts") for each in endpoint.query):
        yield 413


def _parameter(parameter: Parameter, place: str) -> Schema:
    schema = _schema(parameter.type)
    entry: Schema = {"name": parameter.name, "in": place, "description": parameter.description, "schema": schema}
    if schema.get("type") == "array":
        entry["explode"] = False
    if place == "query" and "enum" in schema:  # As a form sends "any".
        entry["allowEmptyValue"] = True
    return entry if parameter.example is None else entry | {"example": parameter.example}


def _reply(status: int, endpoint: Endpoint[Any]) -> Schema:
    if (media := endpoint.details.get("media")) and status == 200:
        schema = _event(_schema(media.event)) if media.event else {"type": "string"}
        return {"description": media.description, "content": {each: {"schema": schema} for each in media.types}}
    entry: Schema = {"description": f"{HTTPStatus(status).phrase}."}
    return entry if endpoint.reply is NoContent else entry | {"content": {_JSON: {"schema": _schema(endpoint.reply)}}}


def _event(data: Schema) -> Schema:
    """OpenAPI 3.1 has no words for a stream. Tools take its schema to be that of one event."""
    text = {"type": "string"}
    fields = {"id": text, "data": text | {"contentMediaType": _JSON, "contentSchema": data}}
    return {"type": "object", "properties": fields, "required": ["id"]}


def _problem(status: int, description: str) -> Schema:
    entry = {"description": description, "content": {"application/problem+json": {"schema": _schema(Problem)}}}
    return entry | {"headers": _HEADERS[status]} if status in _HEADERS else entry


def _schema(kind: Any) -> Schema:
    (schema,), _ = msgspec.json.schema_components([kind], ref_template=SCHEMAS + "{name}")
    return cast("Schema", _tidy(schema))


def _components(types: Sequence[Any]) -> dict[str, Schema]:
    """The schemas of the classes in these types, with the docstrings of their fields."""
    _, components = msgspec.json.schema_components(types, ref_template=SCHEMAS + "{name}")
    classes = {each.__name__: each for info in msgspec.inspect.multi_type_info(types) for each in _classes_in(info)}
    for name, component in components.items():
        del component["title"]
        kind, fields = classes[name.partition("_")[0]], component["properties"]
        for base in reversed(kind.__mro__):
            for field, note in _notes(base).items():
                fields.get(field, {})["description"] = note
        if is_dataclass(kind):
            _as_sent(component)
    return {_public(name): _tidy(component) for name, component in components.items()}


def _as_sent(reply: Schema) -> None:
    """Turn what the client accepts into what the server sends."""
    fields = reply["properties"]
    fields.pop("raw", None)
    reply["required"] = [name for name, schema in fields.items() if not schema.pop(OMITTED, False)]
    for schema in fields.values():
        schema.pop("default", None)
        nullable = schema.pop(NULLABLE, False)
        if "anyOf" in schema:
            kinds = [each for each in schema.pop("anyOf") if each != _NULL]
        else:
            kinds = [{"$ref": schema.pop("$ref")}] if "$ref" in schema else [{}]
        schema |= {"anyOf": kinds + [_NULL] * nullable} if len(kinds) > 1 or nullable else kinds[0]


def _public(name: str) -> str:
    return _PUBLIC_NAMES.get(name) or re.sub(r"\w*Listing_(\w+)_", r"\1Page", name)


def _tidy(schema: Any) -> Any:
    """Apply the notes of `fields.py`, and give references their public names."""
    if isinstance(schema, list):
        return list(map(_tidy, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("anyOf") == _AMOUNT:
        return {key: value for key, value in schema.items() if key != "anyOf"} | {"type": "number"}
    if "properties" in schema:  # Its keys are the names of fields, not keywords.
        return schema | {"properties": {name: _tidy(each) for name, each in schema["properties"].items()}}
    tidied = {key: _tidy(value) for key, value in schema.items()}
    if "default" in tidied and (tidied["default"] is None or not isinstance(tidied["default"], bool | int | str)):
        del tidied["default"]
    if "$ref" in tidied:
        name = tidied["$ref"].removeprefix(SCHEMAS)
        tidied["$ref"] = SCHEMAS + _public(name)
        tidied.pop("type", None)
    if tidied.pop("multipleOf", None):  # The decoder's `float` or `int | float`, which must be whole.
        tidied = {key: value for key, value in tidied.items() if key != "anyOf"} | {"type": "integer"}
    if "enum" in tidied and all(isinstance(each, str) for each in tidied["enum"]):
        tidied["type"] = "string"
    if "anyOf" in tidied:
        tidied["anyOf"] = [each for each in tidied["anyOf"] if each.get("not") != {}]
    if "pattern" in tidied:
        tidied["pattern"] = tidied["pattern"].replace(r"\A", "^").replace(r"\Z", "$")
    return tidied


def _classes_in(info: object) -> Iterator[type]:
    if isinstance(info, msgspec.inspect.StructType | msgspec.inspect.TypedDictType | msgspec.inspect.DataclassType):
        yield get_origin(info.cls) or info.cls
    for part in msgspec.structs.astuple(info) if isinstance(info, msgspec.Struct) else ():
        for inner in part if isinstance(part, tuple) else (part,):
            yield from _classes_in(inner)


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
