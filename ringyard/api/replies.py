"""What replies are made of, and the problem document that reports a failure.

A reply is a frozen dataclass. The server always sends a field unless it is `Omitted`, and sends null only if it is
`Nullable`. Defaults let the client read an older server's reply. It reads a newer one's too: an unknown field is kept
in `raw`, and a state or a code is any text.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, NotRequired, ParamSpec, TypedDict, TypeVar, cast

from msgspec import Meta

from ring.errors import Fault
from ringyard.api.fields import bounded, like
from scheduler.model.jobs import DEPENDENCY

T = TypeVar("T")
Fields = ParamSpec("Fields")

KNOWN_VALUES = "x-extensible-enum"
OMITTED = "x-omitted"
NULLABLE = "x-nullable"

STATUS = {
    "invalid": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "id_conflict": 409,
    "group_conflict": 409,
    "in_use": 409,
    "changed": 409,
    "other_ledger": 409,
    "worker_silent": 409,
    "not_placed": 409,
    "move_conflict": 409,
    "too_large": 413,
    "busy": 429,
    "unavailable": 503,
}
REFUSALS = ("never_fits", "no_room", "undecided", "quota", "gate_closed", "policy_failed")
CODES = (*STATUS, *REFUSALS, DEPENDENCY, Fault.code)


def so_far(*values: str) -> Meta:
    """The values that a field has today. Not an `enum`, since a later release may add to them."""
    return bounded(**{KNOWN_VALUES: list(values)})


MAY_BE_NULL = bounded(**{NULLABLE: True})
Omitted = Annotated[T, bounded(**{OMITTED: True})]
Nullable = Annotated[T | None, MAY_BE_NULL]

Amount = int | Decimal
"""Cores, bytes or a count. Never a float, so sums and comparisons are exact."""
Numbers = Annotated[dict[str, Amount], Meta(description="By resource: cores, bytes or a count.")]
Reasons = Annotated[dict[str, int], Meta(description="How many hosts each cause rules out, each under its first.")]
Time = Annotated[datetime, Meta(tz=True)]
Code = Annotated[str, so_far(*CODES)]
Readings = Annotated[dict[str, Any], like("Readings")]


def json_of(_reply: Callable[Fields, object]) -> Callable[Fields, dict[str, Any]]:
    """The maker of a reply's JSON object. It is `dict`, but mypy holds its arguments to the reply's fields."""
    return cast("Callable[Fields, dict[str, Any]]", dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Document:
    """A whole reply, or an item of a list."""

    raw: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class NoContent:
    """The reply of an endpoint that sends no JSON."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Listing(Generic[T]):
    """One page of a list."""

    items: list[T]
    next: Nullable[str] = None
    """The `cursor` of the next page. Until it is null there may be more, even after a short page."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ConfigListing(Listing[T]):
    """One page of config documents."""

    unreadable: Omitted[dict[str, str]] = field(default_factory=dict)
    """Why each damaged record cannot be shown, by name. It can be replaced or deleted."""


class BundleEntry(TypedDict):
    section: str
    index: int


class Problem(TypedDict):
    """An RFC 9457 problem document. Programs go by `code`."""

    type: str
    title: str
    status: int
    code: Code
    detail: str
    """Names the field or the cause."""
    reasons: NotRequired[Reasons]
    member: NotRequired[str]
    """The one that `reasons` are about."""
    fits: NotRequired[int]
    """How many of its instances would, where counting settles that."""
    constraint: NotRequired[int]
    """The index of the one that settles it."""
    impossible: NotRequired[bool]
    """That constraint could not be met even if all hosts were empty."""
    resource: NotRequired[str]
    """With `quota`."""
    policy: NotRequired[str]
    """With `gate_closed` and `policy_failed`."""
    state: NotRequired[str]
    """With `not_placed`."""
    line: NotRequired[int]
    """Of a mistake in a rule; and likewise the column."""
    column: NotRequired[int]
    entry: NotRequired[BundleEntry]


class RingyardError(Exception):
    """The base of every failure of a call."""
