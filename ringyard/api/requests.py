"""The API of requests and the queue."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

import msgspec

from ringyard.api.decoding import Body
from ringyard.api.endpoints import DRY_RUN, PAGING, PLACING, TENANT, UID, WAIT, Parameter, Section, Takes, one_of
from ringyard.api.fields import AmountMap, DurationOrNone, Key, Name, Where, bounded, like, whole_from
from ringyard.api.hosts import HOSTS
from ringyard.api.jobs import JobStatus, Run, RunBody, UnitBody
from ringyard.api.profiles import Phase, PhaseBody
from ringyard.api.replies import (
    Amount,
    Code,
    Document,
    Listing,
    NoContent,
    Nullable,
    Numbers,
    Omitted,
    Reasons,
    Time,
    so_far,
)
from ringyard.api.roles import Access
from scheduler.model import limits
from scheduler.model.jobs import DEPENDENCIES
from scheduler.model.names import DEFAULT_TENANT
from scheduler.model.requests import PHASES_IN_MEMBER, Strategy

STATES = ("pending", "placed", "expired", "preempted", "succeeded", "failed")
WORK_IN_CALL = 2_000


class ConstraintBody(Body, kw_only=True):
    type: Literal["apart", "together", "spread"]
    by: Key | Annotated[list[Key], bounded(minItems=1, maxItems=limits.LEVELS)]
    """A label. A soft `together` also takes a list of levels, from the outermost."""
    size: Annotated[int | float, whole_from(1, limits.INSTANCES)] | None = None
    """For `together`: each run of so many consecutive instances of a member shares one value."""
    members: Annotated[list[Name], bounded(minItems=1)] | None = None
    """All by default."""
    max: Annotated[int | float, whole_from(1, limits.CONSTRAINT_BOUND)] | None = None
    """For `apart`: the most instances for each value. Default 1."""
    max_skew: Annotated[int | float, whole_from(0, limits.CONSTRAINT_BOUND)] | None = None
    """For `spread`. Default 1."""
    between: Annotated[list[Name], bounded(minItems=2, maxItems=2)] | None = None
    """For `apart`: no value has instances of both members."""
    soft: bool = False
    """A wish, which never causes a refusal."""
    group: Name | None = None
    """It counts the instances of all the tenant's requests that name this group."""


class Shape(Body):
    """The fields of a member, which a request of one member may give directly."""

    count: Annotated[int | float, whole_from(1, limits.INSTANCES)] | None = None
    """Default 1."""
    resources: AmountMap | None = None
    """For each instance, from its host. `{}` asks for a host alone."""
    where: Where | None = None
    shared: AmountMap | None = None
    """For each instance. Each resource comes whole from one pool that its host reaches."""
    prefer: Where | None = None
    """As `where`, but a wish."""
    image: Key | None = None
    """Hosts that list it are preferred."""
    cells: Annotated[int | float, whole_from(1, limits.CELLS)] | None = None
    """How many NUMA cells each instance spans."""
    exclusive: bool | None = None
    """Each instance has its host to itself. Quotas and shares count the whole host."""
    phases: Annotated[list[PhaseBody], bounded(minItems=1, maxItems=PHASES_IN_MEMBER)] | None = None
    profile: Name | None = None
    book: Literal["asked", "learned"] | None = None
    margin: Annotated[Any, like("Margin", or_null=True)] = None
    run: RunBody | None = None


class MemberBody(Shape, kw_only=True):
    name: Name


class RequestBody(Shape, kw_only=True):
    """Placed whole or not at all. Give `members`, or the fields of one member, which is then named `main`."""

    id: Name | None = None
    """Made up when absent. With one, the call can be repeated safely."""
    tenant: Name | None = None
    members: Annotated[list[MemberBody], bounded(minItems=1, maxItems=limits.MEMBERS)] | None = None
    constraints: Annotated[list[ConstraintBody], bounded(maxItems=limits.CONSTRAINTS)] = []
    strategy: Strategy = "pack"
    annotations: dict[str, Any] = {}
    """Stored, returned, and shown to policies."""
    priority: Annotated[int | float, whole_from(-limits.PRIORITY, limits.PRIORITY)] | None = None
    """Higher goes first. Default 0."""
    preemptible: bool | None = None
    """A request of higher priority may evict it, whole."""
    reschedule: bool | None = None
    """Instances on a lost host are placed again."""
    wait: Annotated[Any, like("Wait", or_null=True)] = None
    duration: DurationOrNone = None
    """How long it is expected to run, for backfill."""
    max_runtime: DurationOrNone = None
    """It expires this long after placement."""
    ttl: DurationOrNone = None
    """A lease: it expires unless renewed this often."""
    unit: UnitBody | None = None
    after: Annotated[list[Name], bounded(maxItems=DEPENDENCIES)] = []
    """It is pending until these requests of its tenant have succeeded, and fails if one ends otherwise."""
    array: Name | None = None
    """The array that it belongs to. Its id is then this name, a hyphen and its index."""


class BatchBody(Body):
    requests: Annotated[list[Annotated[msgspec.Raw, like("RequestBody")]], bounded(maxItems=limits.REQUESTS_IN_BATCH)]


class ResizeBody(Body):
    """Give `resources` or `count`."""

    resources: Annotated[AmountMap, bounded(minProperties=1)] | None = None
    """For each instance, where it stands. Those left out stay as they are, and 0 drops one."""
    count: Annotated[int | float, whole_from(1, limits.INSTANCES)] | None = None
    """Instances are added under the request's rules, all or none, or the highest indexes are dropped."""
    member: Name | None = None
    """Needed if there are several."""


class UpdateBody(Body):
    """Fields that are left out stay as they are, and null lifts a limit."""

    priority: Annotated[int | float, whole_from(-limits.PRIORITY, limits.PRIORITY)] | msgspec.UnsetType = msgspec.UNSET
    wait: Annotated[Any, like("Wait", or_null=True)] = msgspec.UNSET
    """From its submission."""
    duration: DurationOrNone = msgspec.UNSET
    max_runtime: DurationOrNone = msgspec.UNSET
    """From its placement."""


class FailureBody(Body):
    cause: str
    """Its first 1,000 characters are kept."""
    ends: bool = True
    """False is for a change that failed. The request stays placed and shows the cause, until an empty one is sent."""


class RunningBody(Body, kw_only=True):
    id: Name
    tenant: Name = DEFAULT_TENANT
    host: Name
    resources: AmountMap
    gpus: list[int] = []
    """The numbers of the devices that it uses, if they are known."""
    annotations: dict[str, Any] = {}


class AdoptionsBody(Body):
    work: Annotated[list[RunningBody], bounded(maxItems=WORK_IN_CALL)]


@dataclass(frozen=True, kw_only=True, slots=True)
class Member:
    """Instances of one shape within a request."""

    name: str
    count: int = 1
    resources: Numbers = field(default_factory=dict)
    """What each instance books now."""
    where: Omitted[Where | None] = None
    shared: Omitted[Numbers] = field(default_factory=dict)
    prefer: Omitted[Where | None] = None
    image: Omitted[str | None] = None
    cells: Omitted[int | None] = None
    exclusive: Omitted[bool] = False
    profile: Omitted[str | None] = None
    book: Omitted[Annotated[str, so_far("learned")] | None] = None
    margin: Omitted[Amount | None] = None
    phases: Omitted[tuple[Phase, ...]] = ()
    run: Omitted[Run | None] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class RequestSpec(Document):
    """A request in one spelling, which can be submitted again. Durations are in seconds."""

    id: str
    tenant: str
    members: tuple[Member, ...] = ()
    strategy: Annotated[str, so_far(*get_args(Strategy))] = "pack"
    constraints: Omitted[tuple[Annotated[dict[str, Any], like("ConstraintBody")], ...]] = ()
    annotations: Omitted[dict[str, Any]] = field(default_factory=dict)
    priority: Omitted[int] = 0
    preemptible: Omitted[bool] = False
    reschedule: Omitted[bool] = False
    wait: Omitted[Annotated[Any, like("Wait")]] = None
    duration: Omitted[Amount | None] = None
    max_runtime: Omitted[Amount | None] = None
    ttl: Omitted[Amount | None] = None
    unit: Omitted[Annotated[dict[str, Any], like("UnitBody")] | None] = None
    after: Omitted[tuple[str, ...]] = ()
    array: Omitted[str | None] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class _Assignment:
    member: str
    index: int
    gpus: Omitted[tuple[int, ...]] = ()
    """The numbers of its devices; and likewise its NUMA cells."""
    cells: Omitted[tuple[int, ...]] = ()
    pools: Omitted[dict[str, str]] = field(default_factory=dict)
    """By resource."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Instance(_Assignment):
    """One instance of a request's member, on its host."""

    host: str
    resources: Numbers = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class HostInstance(Instance):
    """An instance, with the request that it belongs to."""

    request: str
    tenant: str
    uid: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Move(_Assignment):
    """One instance on its way between two hosts. Once claimed, it has its `gpus`, `cells` and `pools` at the target."""

    source: str
    target: str
    started_at: Omitted[Time | None] = field(default=None, compare=False)
    """When it was claimed."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Route:
    """The replicas that were tried, in order, and whether the coordinator placed the request."""

    shards: tuple[str, ...] = ()
    coordinated: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Victim:
    """A request that goes to make room for another. Both fields are null for a tenant that the token may not see."""

    tenant: Nullable[str] = None
    id: Nullable[str] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Request(RequestSpec):
    """What was asked for, and what has become of it. Only a placed request has instances."""

    state: Annotated[str, so_far(*STATES)]
    uid: str | None = None
    """Tells this holder of the id from earlier and later ones."""
    instances: tuple[Instance, ...] = ()
    route: Route = Route()
    submitted_at: Time | None = None
    placed_at: Omitted[Time | None] = None
    ended_at: Omitted[Time | None] = None
    cause: Omitted[str | None] = None
    """Why it ended, lost its place, or could not be changed on its platform."""
    moves: Omitted[tuple[Move, ...]] = ()
    jobs: Omitted[tuple[JobStatus, ...]] = field(default=(), compare=False)
    code: Omitted[Code | None] = None
    """What it would be refused with, were it not waiting; and likewise `detail` and `reasons`."""
    detail: Omitted[str | None] = None
    reasons: Omitted[Reasons] = field(default_factory=dict)
    position: Omitted[int | None] = None
    """Among the waiters of all tenants."""
    expected_start: Omitted[Time | None] = None
    reserved: Omitted[tuple[str, ...]] = field(default=(), compare=False)
    """The hosts on which room is kept for it."""
    evicts: Omitted[tuple[Victim, ...]] = field(default=(), compare=False)
    """In the reply to a submit: the requests that went to make room, or in a dry run would go."""
    dry_run: Omitted[bool] = False


@dataclass(frozen=True, kw_only=True, slots=True)
class QueuePage(Listing[Request]):
    total: int


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchResult:
    status: int
    body: Annotated[dict[str, Any], bounded(anyOf=[like(name).extra_json_schema for name in ("Request", "Problem")])]


@dataclass(frozen=True, kw_only=True, slots=True)
class Batch:
    results: list[BatchResult]
    """In the order given."""


STATE = Parameter("state", one_of(STATES), "Only requests in this state.")
_ARRAY = Parameter("array", Name, "Only the requests of this array.")
_GROUP = Parameter("group", Name, "Only requests with a constraint that names this group.")
_OUTLAST = STATE._replace(description="With `wait`: the state to outlast. Default `pending`.")
EXAMPLE = {"count": 2, "resources": {"cpu": 2, "memory": "4Gi"}, "where": {"zone": ["a", "b"]}}


REQUESTS = Section("requests", "Placing, queueing and releasing.")
LIST_INSTANCES = HOSTS.add(
    "list_instances",
    "GET /v1/hosts/{name}/instances",
    Access.READ_REQUESTS,
    "List what is on a host",
    Listing[HostInstance],
    query=(*PAGING, TENANT),
)
SUBMIT = REQUESTS.add(
    "submit",
    "POST /v1/requests",
    Access.WRITE_REQUESTS,
    "Place a request",
    Request,
    Takes(RequestBody, {"id": "web", **EXAMPLE, "ttl": "1h"}),
    query=(DRY_RUN, TENANT),
    statuses=(200, 201, 202),
    conflicts=(*PLACING, "id_conflict"),
    misses=True,
    detail="201: placed. 202: pending. 200: a dry run, or the id already stands with this content. "
    "A refusal stores nothing. A request with `run` takes the role executor or admin.",
)
SUBMIT_BATCH = REQUESTS.add(
    "submit_batch",
    "POST /v1/batch",
    Access.WRITE_REQUESTS,
    "Place many requests, each on its own",
    Batch,
    Takes(BatchBody, {"requests": [{"id": "small", "resources": {"cpu": "500m"}, "where": "zone=b"}]}),
    query=(DRY_RUN, TENANT),
    detail="An entry that is invalid or refused gets its problem in `results`; the call still gives 200.",
)
ADOPT = REQUESTS.add(
    "adopt",
    "POST /v1/adoptions",
    Access.ADMINISTER,
    "Book work on the hosts where it already runs",
    Batch,
    Takes(AdoptionsBody, {"work": [{"id": "train-7", "host": "h1", "resources": {"cpu": 8}}]}),
    query=(DRY_RUN,),
    detail="Each entry becomes a placed request, or gets its problem in `results`.",
)
LIST_REQUESTS = REQUESTS.add(
    "list_requests",
    "GET /v1/requests",
    Access.READ_REQUESTS,
    "List requests",
    Listing[Request],
    query=(*PAGING, STATE, _ARRAY, _GROUP, TENANT),
)
GET_REQUEST = REQUESTS.add(
    "get_request",
    "GET /v1/requests/{id}",
    Access.READ_REQUESTS,
    "Read a request, or wait for it",
    Request,
    query=(TENANT, WAIT, _OUTLAST),
)
LIST_QUEUE = REQUESTS.add(
    "list_queue",
    "GET /v1/queue",
    Access.READ_REQUESTS,
    "List the waiters in their order",
    QueuePage,
    query=(*PAGING, TENANT),
)
RENEW = REQUESTS.add(
    "renew",
    "POST /v1/requests/{id}/renew",
    Access.WRITE_REQUESTS,
    "Restart a lease",
    Request,
    query=(TENANT, UID),
    conflicts=("not_placed",),
)
RESIZE = REQUESTS.add(
    "resize",
    "POST /v1/requests/{id}/resize",
    Access.WRITE_REQUESTS,
    "Resize a member in place, or change its count",
    Request,
    Takes(ResizeBody, {"member": "main", "resources": {"cpu": 4}}),
    query=(TENANT, UID),
    conflicts=("not_placed", "move_conflict", *PLACING),
    detail="A refusal keeps the old size.",
)
UPDATE_REQUEST = REQUESTS.add(
    "update_request",
    "PATCH /v1/requests/{id}",
    Access.WRITE_REQUESTS,
    "Change a request's priority or time limits",
    Request,
    Takes(UpdateBody, {"max_runtime": "4h"}),
    query=(TENANT, UID),
    conflicts=("not_placed", "no_room", "gate_closed", "policy_failed"),
    detail="A waiter keeps its age. More time is refused if the room is reserved for others by then.",
)
FAIL_REQUEST = REQUESTS.add(
    "fail_request",
    "POST /v1/requests/{id}/fail",
    Access.ADMINISTER,
    "Report that a platform has refused a request",
    Request,
    Takes(FailureBody, {"cause": "Placement has no room for it"}),
    query=(TENANT, UID),
    detail="For bridges. By default its room is freed, and it stays as `failed`. An ended one is left as it is.",
)
RELEASE = REQUESTS.add(
    "release",
    "DELETE /v1/requests/{id}",
    Access.WRITE_REQUESTS,
    "Release or cancel a request",
    NoContent,
    query=(TENANT, UID),
    detail="Also 204 when there is none.",
)
