"""Put the OpenAPI document together from the route table and the descriptions."""

import re
from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from ringyard.server.access.roles import roles_for
from ringyard.server.openapi.components import schemas_of
from ringyard.server.openapi.operations import SECTIONS, Operation, Other
from ringyard.server.openapi.parameters import IN_PATH, IN_QUERY, Parameter
from ringyard.server.openapi.reply_types import Problem
from ringyard.server.openapi.values import Schema, reference
from ringyard.server.route import Access, Route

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


def document(routes: Iterable[Route]) -> Schema:
    """Raises `LookupError` unless the routes and their descriptions match."""
    by_name = {f"{route.method} {route.path}": route for route in routes}
    described = {name: (tag, each) for tag, section in SECTIONS.items() for name, each in section.operations.items()}
    if unmatched := by_name.keys() ^ described.keys():
        raise LookupError(f"openapi/operations.py and the route table differ in: {', '.join(sorted(unmatched))}")
    schemas, components = schemas_of([Problem, *{kind for _, each in described.values() for kind in _types(each)}])
    paths: dict[str, Schema] = {}
    for name, (tag, operation) in described.items():
        route = by_name[name]
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, tag, operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Ringyard",
            "version": version("ringyard"),
            "description": _INTRODUCTION,
            "license": {"name": "Apache 2.0", "identifier": "Apache-2.0"},
        },
        "servers": [{"url": "/"}],
        "tags": [{"name": tag, "description": section.description} for tag, section in SECTIONS.items()],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {f"Problem{status}": _problem(status, text) for status, text in _PROBLEMS.items()},
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": "Needed if the replicas have --tokens."}
            },
        },
    }


def _types(operation: Operation) -> Iterator[Any]:
    if operation.takes:
        yield operation.takes.type
    for reply in operation.replies.values():
        if kind := reply.event if isinstance(reply, Other) else reply:
            yield kind


def _operation(route: Route, tag: str, operation: Operation, schemas: Mapping[Any, Schema]) -> Schema:
    is_open = route.access is Access.OPEN
    roles = "Takes no token." if is_open else f"Roles: {', '.join(roles_for(route.access))}."
    replies = {status: _reply(status, reply, schemas) for status, reply in operation.replies.items()}
    replies |= {status: {"$ref": f"#/components/responses/Problem{status}"} for status in _problems(route, operation)}
    if operation.conflicts:
        replies[409] = _problem(409, ", ".join(f"`{code}`" for code in operation.conflicts) + ".")
    entry: Schema = {
        "operationId": operation.id,
        "tags": [tag],
        "summary": operation.summary,
        "description": f"{operation.detail} {roles}".strip(),
        "security": [] if is_open else [{"token": []}],
        "parameters": list(_parameters(route, operation)),
        "responses": {str(status): replies[status] for status in sorted(replies)},
    }
    if takes := operation.takes:
        content = {_JSON: {"schema": schemas[takes.type], "example": takes.example}}
        entry["requestBody"] = {"required": takes.required, "content": content}
    return entry | {"x-internal": True} if SECTIONS[tag].internal else entry


def _problems(route: Route, operation: Operation) -> Iterator[int]:
    yield from (400, 408, 429, 431, 503)
    if route.access is not Access.OPEN:
        yield from (401, 403)
    if "{secret}" in route.path:
        yield 401
    if "{" in route.path or operation.misses:
        yield 404
    if operation.takes or route.method != "GET":
        yield 415
    if operation.takes or {"selector", "where", "hosts"}.intersection(route.options):
        yield 413


def _parameters(route: Route, operation: Operation) -> Iterator[Schema]:
    for found in re.finditer(r"\{(\w+)\}", route.path):
        yield _parameter(found[1], "path", IN_PATH[route.path[: found.end()]]) | {"required": True}
    for name in route.options:
        yield _parameter(name, "query", operation.query.get(name) or IN_QUERY[name])


def _parameter(name: str, place: str, parameter: Parameter) -> Schema:
    entry: Schema = {"name": name, "in": place, "description": parameter.description, "schema": parameter.schema}
    if parameter.schema.get("type") == "array":
        entry["explode"] = False
    return entry if parameter.example is None else entry | {"example": parameter.example}


def _reply(status: int, reply: object, schemas: Mapping[Any, Schema]) -> Schema:
    if isinstance(reply, Other):
        schema = _event(schemas[reply.event]) if reply.event else {"type": "string"}
        content = {media_type: {"schema": schema} for media_type in reply.media_types}
        return {"description": reply.description, "content": content}
    entry: Schema = {"description": f"{HTTPStatus(status).phrase}."}
    return entry if reply is None else entry | {"content": {_JSON: {"schema": schemas[reply]}}}


def _event(data: Schema) -> Schema:
    """OpenAPI 3.1 has no words for a stream. Tools take its schema to be that of one event."""
    text = {"type": "string"}
    fields = {"id": text, "data": text | {"contentMediaType": _JSON, "contentSchema": data}}
    return {"type": "object", "properties": fields, "required": ["id"]}


def _problem(status: int, description: str) -> Schema:
    entry = {"description": description, "content": {"application/problem+json": {"schema": reference("Problem")}}}
    return entry | {"headers": _HEADERS[status]} if status in _HEADERS else entry
