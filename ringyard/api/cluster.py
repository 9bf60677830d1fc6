"""The API of the cluster as a whole: health, replicas, the ledger's identity, events and metrics."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from ringyard.api.endpoints import TENANT, Media, Parameter, Section
from ringyard.api.fields import Name, bounded
from ringyard.api.replies import Document, NoContent, Omitted, RingyardError
from ringyard.api.roles import Access

EVENT_KINDS = ("request", "host", "pool")


@dataclass(frozen=True, kw_only=True, slots=True)
class Health:
    status: str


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
class LedgerIdentity(Document):
    """Which ledger a cluster holds."""

    ledger: str
    """A backup carries it, and a restore brings it back."""
    incarnation: str
    """New after every restore, and whenever all replicas have been down at once."""
    complete_until: dict[str, float] = field(default_factory=dict)
    """For earlier incarnations, in seconds since 1970: the ledger has all that they wrote until then."""
    accepted: tuple[str, ...] = ()
    """Other ledgers, whose workers and bridges may work under this one."""

    def require_successor_of(self, remembered: str) -> None:
        """Raises unless a worker or a bridge that remembers that id, or none, may work under this ledger."""
        if remembered not in ("", self.ledger, *self.accepted):
            raise RingyardError(
                f"the cluster holds the ledger {self.ledger}, not {remembered}, so nothing is stopped, removed or "
                f"registered. Restore a backup, or give up the old ledger's work: ringyard accept-ledger {remembered}"
            )


@dataclass(frozen=True, kw_only=True, slots=True)
class Event(Document):
    """What happened to a request, a host or a pool. One of the kind `stream` says to list again."""

    id: str
    kind: str
    action: str
    name: Omitted[str | None] = None
    tenant: Omitted[str | None] = None


_EventId = Annotated[str, Meta(pattern="^[0-9]+-[0-9]+-[0-9]+(-[0-9]+)?$")]
_Kinds = Annotated[list[Annotated[str, bounded(enum=list(EVENT_KINDS))]], Meta(min_length=1)]
_KIND = Parameter("kind", _Kinds, "Only these kinds.")
_NAME = Parameter("name", Name, "Only events about this id or name.")
_AFTER = Parameter("after", _EventId, "Resume after this event. The header Last-Event-ID goes first.")


CLUSTER = Section("cluster", "Health, events and metrics.")
GET_HEALTH = CLUSTER.add("get_health", "GET /healthz", Access.OPEN, "Ask whether the process works", Health)
GET_READINESS = CLUSTER.add(
    "get_readiness", "GET /readyz", Access.OPEN, "Ask whether it reaches the store and has its slice", Health
)
GET_CLUSTER = CLUSTER.add("get_cluster", "GET /v1/cluster", Access.READ_CLUSTER, "List the live replicas", Cluster)
GET_IDENTITY = CLUSTER.add(
    "get_identity",
    "GET /v1/identity",
    Access.READ_CLUSTER,
    "Read the ledger's identity",
    LedgerIdentity,
    detail="A call whose header Ringyard-Incarnation names another incarnation gets 409 `other_ledger`.",
)
GET_IDENTITY_AS_HOST = CLUSTER.add(
    "get_identity_as_host",
    "GET /v1/hosts/{name}/identity",
    Access.READ_HOST,
    "Read the ledger's identity with an agent's token",
    LedgerIdentity,
)
ACCEPT_LEDGER = CLUSTER.add(
    "accept_ledger",
    "PUT /v1/identity/accepted/{ledger}",
    Access.ADMINISTER,
    "Take over the workers and bridges of another ledger",
    LedgerIdentity,
    detail="They register their hosts here, and stop the work that this ledger lacks.",
)
STREAM_EVENTS = CLUSTER.add(
    "stream_events",
    "GET /v1/events",
    Access.READ_REQUESTS,
    "Follow changes to requests, hosts and pools",
    NoContent,
    query=(_KIND, TENANT, _NAME, _AFTER),
    media=Media(("text/event-stream",), "Server-sent events. One without data is a heartbeat.", Event),
)
GET_METRICS = CLUSTER.add(
    "get_metrics",
    "GET /metrics",
    Access.READ_CLUSTER,
    "Scrape this replica",
    NoContent,
    media=Media(("text/plain",), "In Prometheus's text format."),
)
GET_OPENAPI = CLUSTER.add("get_openapi", "GET /openapi.json", Access.OPEN, "Read this document", dict[str, Any])
