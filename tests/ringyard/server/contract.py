"""Hold replies to the OpenAPI document, more strictly than clients may: no field, state or code that it lacks."""

import json
import re
from functools import cache

import jsonschema

from ringyard.api.openapi import document
from ringyard.api.replies import KNOWN_VALUES


def _closed(schema):
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    closed = {"enum" if key == KNOWN_VALUES else key: _closed(value) for key, value in schema.items()}
    return closed | {"additionalProperties": False} if "properties" in closed else closed


@cache
def strict_document():
    strict = json.loads(json.dumps(document()))
    strict["components"]["schemas"] = _closed(strict["components"]["schemas"])
    for path in strict["paths"].values():
        for conflict in filter(None, (operation["responses"].get("409") for operation in path.values())):
            codes = re.findall(r"`(\w+)`", conflict["description"])
            conflict["content"]["application/problem+json"]["schema"]["properties"] = {"code": {"enum": codes}}
    return strict


class Contract:
    def __init__(self):
        self.document = strict_document()
        self._seen = set()

        def properties(validator, fields, instance, schema):
            if isinstance(instance, dict):
                self._seen.update((id(schema), name) for name in instance)
            return jsonschema.Draft202012Validator.VALIDATORS["properties"](validator, fields, instance, schema)

        kind = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"properties": properties})
        self._validator = kind(self.document, format_checker=kind.FORMAT_CHECKER)

    def check(self, schema, value):
        if error := jsonschema.exceptions.best_match(self._validator.evolve(schema=schema).iter_errors(value)):
            raise AssertionError(f"at {error.json_path}: {error.message}")

    def check_reply(self, method, target, reply):
        (path,) = (each for each in self.document["paths"] if _pattern(each).fullmatch(target.partition("?")[0]))
        replies = self.document["paths"][path][method.lower()]["responses"]
        assert str(reply.status) in replies, (method, target, reply)
        described = replies[str(reply.status)]
        if "$ref" in described:
            described = self.document["components"]["responses"][described["$ref"].rpartition("/")[2]]
        if "content" not in described:
            assert not reply.body
            return
        media_type = reply.headers["Content-Type"].partition(";")[0]
        assert media_type in described["content"], (method, target, media_type)
        if media_type.endswith("json"):
            self.check(described["content"][media_type]["schema"], reply.body)

    def unseen(self, names):
        """The fields of these components that nothing checked so far has had."""
        schemas = self.document["components"]["schemas"]
        return {
            f"{name}.{field}"
            for name in names
            for field in schemas[name]["properties"]
            if (id(schemas[name]), field) not in self._seen
        }


@cache
def _pattern(path):
    return re.compile(re.sub(r"\{\w+\}", "[^/]+", path))
