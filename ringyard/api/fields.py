"""The types of fields that bodies share.

The decoder ignores their notes, since the parsers give better errors. The notes tell the OpenAPI document what the
parsers want: each names one of `VALUES` or a declared type, or gives bounds.
"""

from types import GenericAlias
from typing import Annotated, Any, Literal

from msgspec import Meta

from scheduler.model import limits
from scheduler.policy import documents

SCHEMAS = "#/components/schemas/"


def like(name: str, *, or_null: bool = False) -> Meta:
    """`or_null` is for `Any`, which would swallow a `| None` and the note with it."""
    reference = {"$ref": SCHEMAS + name}
    return Meta(extra_json_schema={"anyOf": [reference, {"type": "null"}]} if or_null else reference)


def bounded(**keywords: object) -> Meta:
    return Meta(extra_json_schema=keywords)


def whole_from(least: int, most: int) -> Meta:
    """For a float, as JSON has one kind of number."""
    return bounded(multipleOf=1, minimum=least, maximum=most)


Name = Annotated[str, like("Name")]
Key = Annotated[str, like("Key")]
Refused = Annotated[str, bounded(**{"not": {}})]
"""Text that is decoded only to be refused with advice."""
AmountMap = Annotated[dict[str, Any], like("Amounts")]
Duration = Annotated[Any, like("Duration")]
DurationOrNone = Annotated[Any, like("Duration", or_null=True)]
Where = Annotated[str, like("Selector")] | Annotated[dict[str, Any], like("LabelChoices")]
"""A map's values are checked apart, as the decoder's errors leave out the key."""

_DIGITS = r"([0-9]+\.?[0-9]*|\.[0-9]+)"


def _described(kind: Any, description: str, *examples: object) -> Any:
    return Annotated[kind, Meta(description=description, examples=list(examples) or None)]


def _number_or_text(bounds: Meta, pattern: str) -> Any:
    return Annotated[float, bounds] | Annotated[str, Meta(pattern=rf"^\s*{pattern}\s*$")]


def _map(values: Any, most: int, name_chars: int) -> Any:
    names = Annotated[str, Meta(min_length=1, max_length=name_chars)]
    return Annotated[GenericAlias(dict, (names, values)), Meta(max_length=most)]


_LabelValue = Annotated[str, Meta(max_length=limits.LABEL_CHARS)]
_Reading = float | bool | Annotated[str, Meta(max_length=documents.READING_TEXT_CHARS)] | None
_Seconds = Annotated[float, like("Duration")]

VALUES: dict[str, Any] = {
    "Name": Annotated[str, Meta(pattern="^[A-Za-z0-9][A-Za-z0-9._:@-]{0,252}$")],
    "Key": _described(
        Annotated[str, Meta(min_length=1)], "Text without control characters, and with no space at either end."
    ),
    "Amount": _described(
        _number_or_text(Meta(ge=0, le=limits.AMOUNT), rf"[+-]?{_DIGITS}([eE][+-]?[0-9]+)?\s*[A-Za-z/ ]*"),
        "Exact: whole bytes for memory, disk and gpu_memory, and thousandths for any other resource.",
        *(2, 0.5, "500m", "4Gi", "10Mb/s"),
    ),
    "Amounts": _described(
        _map(Annotated[Any, like("Amount")], limits.RESOURCES, limits.RESOURCE_NAME_CHARS),
        "By resource.",
        {"cpu": 2, "memory": "4Gi"},
    ),
    "Ratio": _described(_number_or_text(Meta(ge=0.001), _DIGITS), "A factor.", 1.5),
    "Margin": _described(
        _number_or_text(Meta(ge=0, lt=10), rf"{_DIGITS}\s*%?"), "What is booked on top of learned usage.", 0.2, "20%"
    ),
    "Duration": _described(
        _number_or_text(Meta(ge=0), rf"{_DIGITS}\s*(ms|s|m|h|d)?"),
        "Seconds, or text with a unit.",
        90,
        "200ms",
        "10m",
        "7d",
    ),
    "Wait": _described(_Seconds | Literal["forever"], "Queue for this long instead of being refused."),
    "Timeout": _Seconds | Literal["none"],
    "Labels": _map(_LabelValue, limits.LABELS, limits.LABEL_CHARS),
    "LabelChanges": _described(_map(_LabelValue | None, limits.LABELS, limits.LABEL_CHARS), "Null removes a label."),
    "LabelChoices": _described(
        _map(_LabelValue | Annotated[list[_LabelValue], Meta(min_length=1)], limits.LABELS, limits.LABEL_CHARS),
        "For each label, the value that a host must have, or a list of those that it may.",
        {"zone": ["a", "b"]},
    ),
    "Selector": _described(
        str,
        "A Kubernetes label selector, with `or`, parentheses, and >, >=, < and <= for amounts. Every host has the "
        "label `host`, its name, and `resource:NAME` is its amount of a resource.",
        "zone in (a,b), !spot",
        "resource:memory>=64Gi, (vendor=AMD or arch=aarch64)",
    ),
    "Readings": _described(
        _map(_Reading, documents.SITE_READINGS, documents.READING_NAME_CHARS), "By name. Null withdraws one."
    ),
    "RequestOrId": _described(
        Annotated[dict[str, Any], like("RequestBody")] | Name, "A request, or the id of a pending one."
    ),
}
"""The values that the parsers read, by their names in the document. Each lets in at least all that its parser does."""
