"""The kinds of value in bodies. Light to import.

The decoder ignores these notes, since our own checks give better errors. They tell the OpenAPI document what those
checks want: each names a schema in `openapi/values.py`, or gives bounds.
"""

from typing import Annotated, Any

from msgspec import Meta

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
