"""The API of moves, and of the plans that drain and defrag make."""

from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from ringyard.api.decoding import Body
from ringyard.api.endpoints import BUDGET, DRY_RUN, PLACING, TENANT, UID, Flag, Parameter, Section, Takes
from ringyard.api.fields import Name, Where, bounded, like
from ringyard.api.hosts import DrainBody
from ringyard.api.replies import Document, Omitted, Reasons
from ringyard.api.requests import Move, Request
from ringyard.api.roles import Access
from scheduler.model import limits
from scheduler.model.requests import MAIN

_DEFAULT_MOST_MOVES = 100
_MOST_COMPANIONS = 63
Count = Annotated[float, msgspec.Meta(ge=1, le=limits.INSTANCES), bounded(multipleOf=1)]


class HopBody(Body, kw_only=True):
    member: Name = MAIN
    index: Annotated[float, msgspec.Meta(ge=0, le=limits.INSTANCES), bounded(multipleOf=1)]
    source: Name | None = None
    target: Name | None = None


class SettleBody(Body, kw_only=True):
    moves: Annotated[list[HopBody], msgspec.Meta(min_length=1, max_length=limits.INSTANCES)] | None = None


class CompanionBody(Body, kw_only=True):
    id: Name
    uid: str | None = None
    moves: Annotated[list[HopBody], msgspec.Meta(min_length=1, max_length=limits.INSTANCES)]


class GroupBody(Body, kw_only=True):
    """A `together` group that moves as one, and the moves of its other requests."""

    name: Name
    requests: Annotated[list[CompanionBody], msgspec.Meta(max_length=_MOST_COMPANIONS)] = []


class MoveBody(SettleBody, kw_only=True):
    """The instances in `moves`, or else those on `source`, or else all. Without a `target`, one is chosen."""

    source: Name | None = None
    target: Name | None = None
    group: GroupBody | None = None
    """For admins, as a plan's step has it. All the targets are claimed, or none."""


class DrainHostsBody(DrainBody, kw_only=True):
    where: Where
    """The hosts to empty."""


class DefragBody(Body, kw_only=True):
    hosts: Count | None = None
    """How many to free."""
    where: Where | None = None
    """Which may be freed."""
    admit: Annotated[msgspec.Raw, like("RequestOrId", or_null=True)] = msgspec.field(default_factory=msgspec.Raw)
    restore: bool = False
    """Instead, restore the rules and wishes that placed requests do not keep."""
    max_moves: Count = _DEFAULT_MOST_MOVES
    worsen_wishes: bool = False
    """Allow moves that leave a soft constraint, `prefer` or `image` worse off."""
    restart_jobs: bool = False
    """Allow moves of running jobs that are neither `preemptible` nor ask for `reschedule`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Companion:
    """Another request of a group that moves as one."""

    id: str
    uid: str
    moves: tuple[Move, ...]


@dataclass(frozen=True, kw_only=True, slots=True)
class GroupMove:
    """A `together` group whose targets are all claimed with this step. The steps of its other requests follow."""

    name: str
    requests: tuple[Companion, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class MoveStep:
    """Instances of one request that move together. It is `claimed` if that move is under way already."""

    id: str
    tenant: str
    uid: str
    moves: tuple[Move, ...]
    claimed: bool = False
    despite_reservation: bool = False
    keep_wishes: bool = False
    worsens: tuple[str, ...] = ()
    """The wishes that it leaves worse off."""
    group: Omitted[GroupMove | None] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Stuck:
    """A request with instances that have nowhere to go, and the refusal that says why."""

    id: str
    tenant: str
    host: str
    instances: int
    code: str
    detail: str
    reasons: Reasons = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class MovePlan(Document):
    """Steps to take in order, and the hosts that they leave empty. It holds nothing."""

    steps: tuple[MoveStep, ...] = ()
    stuck: tuple[Stuck, ...] = ()
    freed: tuple[str, ...] = ()
    cut_short: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Breach:
    """A rule that a placed request breaks, or a wish that it misses."""

    id: str
    tenant: str
    rule: str
    wish: bool
    detail: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Misplaced(Document):
    """Broken rules first. It is `cut_short` after 1,000 items, or when the budget ends."""

    items: tuple[Breach, ...] = ()
    cut_short: bool = False


_DESPITE_RESERVATION = Parameter(
    "despite_reservation", Flag, "For admins: take room that is kept for a waiting request."
)
_KEEP_WISHES = Parameter("keep_wishes", Flag, "Refuse a move that worsens a soft constraint, `prefer` or `image`.")
_MOVING = ("not_placed", "move_conflict")


MOVES = Section("moves", "Moving instances, and plans for doing so.")
MOVE = MOVES.add(
    "move",
    "POST /v1/requests/{id}/move",
    Access.WRITE_REQUESTS,
    "Claim room for instances on other hosts",
    Request,
    Takes(MoveBody, {"moves": [{"member": "main", "index": 0}]}, required=False),
    query=(TENANT, UID, _DESPITE_RESERVATION, _KEEP_WISHES),
    statuses=(200, 201),
    conflicts=(*_MOVING, *PLACING),
    detail="They hold room on both sides until the move is confirmed or aborted. 200: it was already under way.",
)
CONFIRM_MOVE = MOVES.add(
    "confirm_move",
    "POST /v1/requests/{id}/move/confirm",
    Access.WRITE_REQUESTS,
    "End a move, and free its sources",
    Request,
    Takes(SettleBody, {}, required=False),
    query=(TENANT, UID),
    conflicts=_MOVING,
)
ABORT_MOVE = MOVES.add(
    "abort_move",
    "POST /v1/requests/{id}/move/abort",
    Access.WRITE_REQUESTS,
    "Give a move up, and free its targets",
    Request,
    Takes(SettleBody, {}, required=False),
    query=(TENANT, UID),
    conflicts=_MOVING,
)
DRAIN = MOVES.add(
    "drain",
    "POST /v1/hosts/{name}/drain",
    Access.ADMINISTER,
    "Close a host, and plan the moves that empty it",
    MovePlan,
    Takes(DrainBody, {"reason": "new firmware"}, required=False),
    query=(DRY_RUN, BUDGET),
)
DRAIN_HOSTS = MOVES.add(
    "drain_hosts",
    "POST /v1/drain",
    Access.ADMINISTER,
    "Close the hosts that pass a selector, and plan the moves that empty them",
    MovePlan,
    Takes(DrainHostsBody, {"where": "rack=r2"}),
    query=(DRY_RUN, BUDGET),
    misses=True,
)
MISPLACED = MOVES.add(
    "misplaced",
    "GET /v1/misplaced",
    Access.READ_REQUESTS,
    "List the placed requests that break a rule or miss a wish",
    Misplaced,
    query=(TENANT, BUDGET),
)
DEFRAG = MOVES.add(
    "defrag",
    "POST /v1/defrag",
    Access.ADMINISTER,
    "Plan moves that free hosts, admit a request, or restore rules and wishes",
    MovePlan,
    Takes(DefragBody, {"hosts": 1}, required=False),
    query=(TENANT, BUDGET),
    conflicts=PLACING,
    misses=True,
)
