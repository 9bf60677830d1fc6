"""The schemas of values that our own parsers read. Each lets in at least all that its parser does."""

from typing import Any

from ringyard.server.fields import SCHEMAS
from scheduler import limits
from scheduler.durations import FOREVER
from scheduler.policy import limits as policy_limits

Schema = dict[str, Any]

_DIGITS = r"([0-9]+\.?[0-9]*|\.[0-9]+)"


def reference(name: str) -> Schema:
    return {"$ref": SCHEMAS + name}


def _number_or_text(pattern: str, **bounds: float) -> Schema:
    return {"anyOf": [{"type": "number", **bounds}, {"type": "string", "pattern": rf"^\s*{pattern}\s*$"}]}


def _map(values: Schema, most: int, name_chars: int) -> Schema:
    names = {"minLength": 1, "maxLength": name_chars}
    return {"type": "object", "propertyNames": names, "additionalProperties": values, "maxProperties": most}


def _duration_or(word: str) -> Schema:
    return {"anyOf": [reference("Duration"), {"const": word}]}


_LABEL_VALUE = {"type": "string", "maxLength": limits.LABEL_CHARS}
_READING = {"type": ["number", "boolean", "string", "null"], "maxLength": policy_limits.READING_TEXT_CHARS}

VALUES: dict[str, Schema] = {
    "Name": {"type": "string", "pattern": "^[A-Za-z0-9][A-Za-z0-9._:@-]{0,252}$"},
    "Key": {
        "description": "Text without control characters, and with no space at either end.",
        "type": "string",
        "minLength": 1,
    },
    "Amount": {
        "description": "Exact: whole bytes for memory, disk and gpu_memory, and thousandths for any other resource.",
        **_number_or_text(rf"[+-]?{_DIGITS}([eE][+-]?[0-9]+)?\s*[A-Za-z/ ]*", minimum=0, maximum=limits.AMOUNT),
        "examples": [2, 0.5, "500m", "4Gi", "10Mb/s"],
    },
    "Amounts": {
        "description": "By resource.",
        **_map(reference("Amount"), limits.RESOURCES, limits.RESOURCE_NAME_CHARS),
        "examples": [{"cpu": 2, "memory": "4Gi"}],
    },
    "Ratio": {**_number_or_text(_DIGITS, minimum=0.001), "examples": [1.5]},
    "Margin": {
        "description": "What is booked on top of learned usage.",
        **_number_or_text(rf"{_DIGITS}\s*%?", minimum=0, exclusiveMaximum=10),
        "examples": [0.2, "20%"],
    },
    "Duration": {
        "description": "Seconds, or text with a unit.",
        **_number_or_text(rf"{_DIGITS}\s*(ms|s|m|h|d)?", minimum=0),
        "examples": [90, "200ms", "10m", "7d"],
    },
    "Wait": {"description": "Queue for this long instead of being refused.", **_duration_or(FOREVER)},
    "Timeout": _duration_or("none"),
    "Labels": _map(_LABEL_VALUE, limits.LABELS, limits.LABEL_CHARS),
    "LabelChoices": {
        "description": "For each label, the value that a host must have, or a list of those that it may.",
        **_map(
            {"anyOf": [_LABEL_VALUE, {"type": "array", "items": _LABEL_VALUE, "minItems": 1}]},
            limits.LABELS,
            limits.LABEL_CHARS,
        ),
        "examples": [{"zone": ["a", "b"]}],
    },
    "Selector": {
        "description": "A Kubernetes label selector, with > and < too. Every host has the label `host`, its name.",
        "type": "string",
        "examples": ["zone in (a,b), !spot"],
    },
    "Readings": {
        "description": "By name. Null withdraws one.",
        **_map(_READING, policy_limits.SITE_READINGS, policy_limits.READING_NAME_CHARS),
    },
    "RequestOrId": {
        "description": "A request, or the id of a pending one.",
        "anyOf": [reference("RequestBody"), reference("Name")],
    },
}
