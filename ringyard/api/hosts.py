"""The API of hosts and pools."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from ringyard.api.decoding import Body
from ringyard.api.endpoints import PAGING, Parameter, Section, SelectorText, Takes, one_of
from ringyard.api.fields import AmountMap, DurationOrNone, Key, Name, Where, bounded, like, whole_from
from ringyard.api.replies import Amount, Document, Listing, NoContent, Nullable, Numbers, Omitted, Time, so_far
from ringyard.api.reservations import ReservedTime
from ringyard.api.roles import Access
from scheduler.model import limits

HOST_STATES = ("ready", "cordoned", "draining", "lost")
HostState = Annotated[str, so_far(*HOST_STATES)]
GpuNumbers = Annotated[
    list[Annotated[float, whole_from(0, limits.GPU_DEVICES - 1)]], bounded(minItems=1, maxItems=limits.GPU_DEVICES)
]


class HostBody(Body, kw_only=True):
    """Its capacity is (resources - reserved) * overcommit, rounded down."""

    name: Name | None = None
    """Needed unless the path has it."""
    resources: AmountMap
    reserved: AmountMap = {}
    overcommit: dict[str, Annotated[Any, like("Ratio")]] = {}
    labels: Annotated[dict[str, Any], like("Labels")] = {}
    images: Annotated[list[Key], bounded(maxItems=limits.IMAGES)] = []
    """Those that it has cached."""
    cells: Annotated[list[AmountMap], bounded(maxItems=limits.CELLS)] = []
    """The cpu, memory and gpu of each NUMA cell."""


class HostsBody(Body):
    hosts: Annotated[list[Annotated[msgspec.Raw, like("HostBody")]], bounded(maxItems=limits.HOSTS_IN_CALL)]


class DrainBody(Body):
    reason: Annotated[str, bounded(maxLength=limits.REASON_CHARS)] = ""
    """Without one, the reason that stands is kept."""


class CordonBody(DrainBody):
    gpus: GpuNumbers | None = None
    """Only these devices, while the rest of the host works."""


class UncordonBody(Body):
    gpus: GpuNumbers | None = None
    """These devices, and not the host."""


class LabelsBody(Body):
    labels: Annotated[dict[str, Any], like("LabelChanges")]


class HeartbeatBody(Body):
    grace: DurationOrNone = None
    """The host is lost after so long without one."""


class PoolBody(Body, kw_only=True):
    name: Name | None = None
    resources: Annotated[AmountMap, bounded(minProperties=1)]
    where: Where | None = None
    """The hosts that reach it; all by default."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Cordon:
    """Why a host or a GPU was taken out of service, by whom and when."""

    reason: str = ""
    by: str = ""
    """The token's name; empty for a caller without one."""
    at: Time


@dataclass(frozen=True, kw_only=True, slots=True)
class GpuCordon(Cordon):
    """The cordon of one device."""

    gpu: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Host(Document):
    """A host as it was described, with its capacity, its use, and the replica that owns it."""

    name: str
    state: HostState
    resumes: Nullable[HostState] = None
    """The state that a lost host returns to."""
    cordon: Nullable[Cordon] = None
    """Of a host that is cordoned or draining."""
    gpu_cordons: tuple[GpuCordon, ...] = ()
    """The devices that take no new work."""
    grace: Nullable[float] = None
    """Seconds without a heartbeat until it is lost; null if it sends none."""
    instances: int = 0
    exclusive: bool = False
    """Whether its one instance has it to itself."""
    owner: str | None = None
    """The replica whose slice has it."""
    revision: str | None = None
    """For `if_revision`."""
    resources: Numbers = field(default_factory=dict)
    reserved: Numbers = field(default_factory=dict)
    overcommit: dict[str, Amount] = field(default_factory=dict)
    capacity: Numbers = field(default_factory=dict)
    used: Numbers = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    images: tuple[str, ...] = ()
    cells: tuple[Numbers, ...] = ()
    cells_used: tuple[Numbers, ...] = ()
    reservations: Omitted[tuple[ReservedTime, ...]] = ()
    """Those that cover it and have not ended, the earliest first."""


@dataclass(frozen=True, kw_only=True, slots=True)
class HostCounts:
    created: int
    updated: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Pool(Document):
    """Resources that the hosts which pass `where` share."""

    name: str
    resources: Numbers = field(default_factory=dict)
    where: Where = ""
    capacity: Numbers = field(default_factory=dict)
    used: Numbers = field(default_factory=dict)


_IF_REVISION = Parameter("if_revision", Name, "Write only if the host has this `revision`; `none` if it must be new.")
_SELECTOR = Parameter("selector", SelectorText, "Only hosts with these labels.", "zone=a")
_STATE = Parameter("state", one_of(HOST_STATES), "Only hosts in this state.")
_EXAMPLE = {"resources": {"cpu": 64, "memory": "256Gi"}, "labels": {"zone": "a", "rack": "r1"}}


HOSTS = Section("hosts", "What instances are placed on.")
PUT_HOST = HOSTS.add(
    "put_host",
    "PUT /v1/hosts/{name}",
    Access.DESCRIBE_HOST,
    "Create a host, or describe it anew",
    Host,
    Takes(HostBody, _EXAMPLE | {"reserved": {"memory": "4Gi"}, "overcommit": {"cpu": 4}}),
    query=(_IF_REVISION,),
    statuses=(200, 201),
    conflicts=("changed", "in_use"),
    detail="Its instances and its state stay. Shrinking below use evicts nothing.",
)
PUT_HOSTS = HOSTS.add(
    "put_hosts",
    "POST /v1/hosts",
    Access.ADMINISTER,
    "Create or describe many hosts",
    HostCounts,
    Takes(HostsBody, {"hosts": [{"name": "h2", **_EXAMPLE}, {"name": "h3", **_EXAMPLE, "labels": {"zone": "b"}}]}),
    conflicts=("in_use",),
    detail="One invalid entry refuses all.",
)
LIST_HOSTS = HOSTS.add(
    "list_hosts", "GET /v1/hosts", Access.READ_CLUSTER, "List hosts", Listing[Host], query=(*PAGING, _SELECTOR, _STATE)
)
GET_HOST = HOSTS.add("get_host", "GET /v1/hosts/{name}", Access.READ_HOST, "Read a host", Host)
LABEL_HOST = HOSTS.add(
    "label_host",
    "PATCH /v1/hosts/{name}",
    Access.DESCRIBE_HOST,
    "Set and remove some of a host's labels",
    Host,
    Takes(LabelsBody, {"labels": {"rack": "r2", "spot": None}}),
    detail="Its other labels and its instances stay.",
)
CORDON = HOSTS.add(
    "cordon",
    "POST /v1/hosts/{name}/cordon",
    Access.ADMINISTER,
    "Keep new instances off a host, or off some of its GPUs",
    Host,
    Takes(CordonBody, {"reason": "the fan is failing"}, required=False),
)
UNCORDON = HOSTS.add(
    "uncordon",
    "POST /v1/hosts/{name}/uncordon",
    Access.ADMINISTER,
    "Put a host, or some of its GPUs, back in service",
    Host,
    Takes(UncordonBody, {}, required=False),
)
SEND_HEARTBEAT = HOSTS.add(
    "send_heartbeat",
    "POST /v1/hosts/{name}/heartbeat",
    Access.REPORT_HOST,
    "Say that a host is alive",
    NoContent,
    Takes(HeartbeatBody, {"grace": "5m"}, required=False),
)
STOP_HEARTBEATS = HOSTS.add(
    "stop_heartbeats",
    "DELETE /v1/hosts/{name}/heartbeat",
    Access.DESCRIBE_HOST,
    "Stop expecting a host's heartbeats",
    NoContent,
)
DELETE_HOST = HOSTS.add(
    "delete_host", "DELETE /v1/hosts/{name}", Access.ADMINISTER, "Delete an idle host", NoContent, conflicts=("in_use",)
)

POOLS = Section("pools", "What hosts share: addresses, volume space, a link, licences.")
PUT_POOL, LIST_POOLS, GET_POOL, DELETE_POOL = POOLS.add_collection(
    "pool",
    "pools",
    Pool,
    Listing[Pool],
    Takes(PoolBody, {"resources": {"ip": 254}, "where": {"zone": "a"}}),
    conflicts=("in_use",),
)
