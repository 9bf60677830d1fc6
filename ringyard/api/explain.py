"""The API of `plan`, `explain` and `capacity`: questions about a request that change nothing."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from ringyard.api.endpoints import BUDGET, PLACING, TENANT, Parameter, Section, Takes
from ringyard.api.fields import Name, like
from ringyard.api.replies import CODES, MAY_BE_NULL, Document, Nullable, so_far
from ringyard.api.requests import EXAMPLE, STATES, Instance, RequestBody, Route, Victim
from ringyard.api.roles import Access


@dataclass(frozen=True, kw_only=True, slots=True)
class Wish:
    """A soft constraint, a `prefer` or an `image`, and how a placement stands to it."""

    kind: str
    text: str
    met: bool
    """True only if it holds for every instance, by the hosts' present labels and images."""
    detail: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan(Document):
    """Where a request would go. It holds nothing, and unlike a dry run it ignores whether the id is in use."""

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
    """`count`, `resources`, `shared`, `uncordon`, `constraint`, `where`, `exclusive`, `cells`, `member`, `several`."""
    text: str
    """For people, so its wording may change. It says if the change fits only by evicting."""
    request: Annotated[dict[str, Any], like("RequestSpec")]
    uncordon: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Explanation(Document):
    """`outcome` is `fits`, a stored request's state, or a refusal's code."""

    outcome: Annotated[str, so_far("fits", *STATES, *CODES)]
    detail: str
    members: tuple[MemberRoom, ...] = ()
    policies: tuple[PolicyStep, ...] = ()
    host: Nullable[HostVerdict] = None
    conflict: Nullable[Conflict] = None
    suggestions: tuple[Suggestion, ...] = ()
    instances: tuple[Instance, ...] = ()
    route: Annotated[Route, MAY_BE_NULL] = field(default_factory=Route)
    wishes: tuple[Wish, ...] = ()
    evicts: tuple[Victim, ...] = ()
    cut_short: bool = False
    """The budget ran out."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Capacity(Document):
    """`fits` more such requests fit, and no more if `exact`. No more than `at_most` can."""

    fits: int
    exact: bool
    at_most: Nullable[int] = None
    limited_by: Nullable[str] = None
    """A cause as in `reasons`; `constraints` if more would fit without them; `packing` if the room is fragmented."""
    detail: str = ""
    members: tuple[MemberRoom, ...] = ()
    cut_short: bool = False
    """The budget ran out."""


_HOST = Parameter("host", Name, "Also say all that rules this host out.")
_ASKS = Takes(RequestBody, EXAMPLE | {"constraints": [{"type": "apart", "by": "rack", "soft": True}]})


EXPLAINING = Section("explaining", "Questions that change nothing.")
PLAN = EXPLAINING.add(
    "plan",
    "POST /v1/plan",
    Access.READ_REQUESTS,
    "See where a request would go",
    Plan,
    _ASKS,
    query=(TENANT,),
    conflicts=PLACING,
    misses=True,
)
EXPLAIN = EXPLAINING.add(
    "explain",
    "POST /v1/explain",
    Access.READ_REQUESTS,
    "See whether it fits, and what would help",
    Explanation,
    _ASKS,
    query=(TENANT, _HOST, BUDGET),
    conflicts=PLACING,
    misses=True,
)
EXPLAIN_REQUEST = EXPLAINING.add(
    "explain_request",
    "GET /v1/requests/{id}/explain",
    Access.READ_REQUESTS,
    "See why a request waits, or is where it is",
    Explanation,
    query=(TENANT, _HOST, BUDGET),
    conflicts=PLACING,
)
CAPACITY = EXPLAINING.add(
    "capacity",
    "POST /v1/capacity",
    Access.READ_REQUESTS,
    "Count how many would fit",
    Capacity,
    _ASKS,
    query=(TENANT, BUDGET),
    conflicts=PLACING,
    misses=True,
)
