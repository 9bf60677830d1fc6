"""The replies of `plan`, `explain` and `capacity` as typed values."""

from dataclasses import dataclass, field
from typing import Any

from ringyard.client.replies import Document, Instance, Route, Victim


@dataclass(frozen=True, kw_only=True, slots=True)
class Wish:
    """A soft constraint, a `prefer` or an `image`, and how a placement stands to it."""

    kind: str
    text: str
    met: bool
    detail: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan(Document):
    """Where a request would go. It holds nothing."""

    instances: tuple[Instance, ...]
    route: Route = field(default_factory=Route)
    wishes: tuple[Wish, ...] = ()
    evicts: tuple[Victim, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class MemberRoom:
    """The room for one member on its own: `fits` instances on `hosts` hosts. `reasons` counts the other hosts."""

    name: str
    count: int
    fits: int
    hosts: int
    reasons: dict[str, int] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=dict)
    """How many of `hosts` each cause fills first."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Cause:
    """One thing that rules a host out, under the name that it has in `reasons`."""

    cause: str
    detail: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class MemberVerdict:
    """How many instances of a member a host has room for, or all that rules it out; and how many are `placed` there."""

    name: str
    fits: int
    placed: int = 0
    causes: tuple[Cause, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class HostVerdict:
    """What one host can do for each member."""

    name: str
    members: tuple[MemberVerdict, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class PolicyStep:
    """What one policy made of a request, and how many hosts each member has left after it, with room or not."""

    name: str
    kind: str
    result: str
    detail: str = ""
    hosts_left: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Conflict:
    """Members, and constraints by their index, that cannot all be had. If `minimal`, any smaller part of them can."""

    text: str
    members: tuple[str, ...]
    constraints: tuple[int, ...] = ()
    minimal: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Suggestion:
    """A change that a dry run confirmed: uncordon these hosts, if any, then submit `request`."""

    kind: str
    text: str
    request: dict[str, Any]
    uncordon: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Explanation(Document):
    """`outcome` is `fits`, a stored request's state, or a refusal's code."""

    outcome: str
    detail: str
    members: tuple[MemberRoom, ...] = ()
    policies: tuple[PolicyStep, ...] = ()
    host: HostVerdict | None = None
    conflict: Conflict | None = None
    suggestions: tuple[Suggestion, ...] = ()
    instances: tuple[Instance, ...] = ()
    route: Route = field(default_factory=Route)
    wishes: tuple[Wish, ...] = ()
    evicts: tuple[Victim, ...] = ()
    cut_short: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Capacity(Document):
    """`fits` more such requests fit, and no more if `exact`. No more than `at_most` can."""

    fits: int
    exact: bool
    at_most: int | None = None
    limited_by: str | None = None
    detail: str = ""
    members: tuple[MemberRoom, ...] = ()
    cut_short: bool = False
