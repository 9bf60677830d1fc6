"""Replies as typed values. A field that this client does not know is kept in `raw`; a state is any text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from ringyard.client.errors import RingyardError

Amount = int | Decimal
"""Cores, bytes or a count. Never a float, so sums and comparisons are exact."""

Reply = TypeVar("Reply")


@dataclass(frozen=True, kw_only=True, slots=True)
class Document:
    raw: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class Host(Document):
    """A host as it was described, with its capacity, its use, and the replica that owns it."""

    name: str
    state: str
    resumes: str | None = None
    """The state that a lost host returns to."""
    grace: float | None = None
    """Of a host that sends heartbeats: the seconds of silence after which it is lost."""
    instances: int = 0
    owner: str | None = None
    revision: str | None = None
    resources: dict[str, Amount] = field(default_factory=dict)
    reserved: dict[str, Amount] = field(default_factory=dict)
    overcommit: dict[str, Amount] = field(default_factory=dict)
    capacity: dict[str, Amount] = field(default_factory=dict)
    used: dict[str, Amount] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    images: tuple[str, ...] = ()
    cells: tuple[dict[str, Amount], ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Pool(Document):
    """Resources that the hosts which pass `where` share."""

    name: str
    resources: dict[str, Amount] = field(default_factory=dict)
    where: str | dict[str, str | list[str]] = ""
    capacity: dict[str, Amount] = field(default_factory=dict)
    used: dict[str, Amount] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Instance:
    """One instance of a request's member, on its host. `gpus` and `cells` are numbers; `pools` is by resource."""

    member: str
    index: int
    host: str
    resources: dict[str, Amount] = field(default_factory=dict)
    gpus: tuple[int, ...] = ()
    cells: tuple[int, ...] = ()
    pools: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Move:
    """One instance on its way between two hosts. Once claimed, it has its `gpus`, `cells` and `pools` at the target."""

    member: str
    index: int
    source: str
    target: str
    gpus: tuple[int, ...] = ()
    cells: tuple[int, ...] = ()
    pools: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Route:
    """The replicas that were tried, in order, and whether the coordinator placed the request."""

    shards: tuple[str, ...] = ()
    coordinated: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Victim:
    """A request that goes to make room for another. Both are None for a tenant that the token may not see."""

    tenant: str | None = None
    id: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Request(Document):
    """A request. An id can be used again after a release; `uid` tells its holders apart."""

    id: str
    tenant: str
    state: str
    uid: str | None = None
    instances: tuple[Instance, ...] = ()
    route: Route = Route()
    cause: str | None = None
    """Why it ended, or is pending again."""
    code: str | None = None
    """The refusal that holds a pending request. The next four are for one too."""
    detail: str | None = None
    reasons: dict[str, int] = field(default_factory=dict)
    position: int | None = None
    expected_start: datetime | None = None
    moves: tuple[Move, ...] = ()
    evicts: tuple[Victim, ...] = field(default=(), compare=False)
    """In the reply to a submit: the requests that went to make room, or in a dry run would go."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Replica:
    """A live replica, and the number of hosts that it owns."""

    name: str
    url: str
    hosts: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Cluster(Document):
    """The ring: its epoch, its coordinator and its live replicas."""

    epoch: int
    ledger: str = ""
    coordinator: str | None = None
    replicas: tuple[Replica, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Page:
    items: list[dict[str, Any]]
    next: str | int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchResult:
    status: int
    body: dict[str, Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class Batch:
    results: list[BatchResult]


def read_reply(kind: type[Reply], document: Mapping[str, Any]) -> Reply:
    present = {name: value for name, value in document.items() if value is not None}
    try:
        return msgspec.convert(present | {"raw": document}, kind)
    except msgspec.ValidationError as error:
        raise RingyardError(f"the reply is not a Ringyard {kind.__name__.lower()}: {error}") from None
