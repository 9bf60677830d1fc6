"""What the views make. Tests hold real replies to these, and fail for a field that is not here.

A reply that the coordinator already has a type for is described by that type.
"""

from datetime import datetime
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from coordinator.explain.census import MemberRoom
from coordinator.explain.conflicts import Conflict
from coordinator.explain.host_verdicts import HostVerdict
from coordinator.explain.policy_steps import PolicyStep
from coordinator.explain.wishes import Wish
from coordinator.jobs.calls import LogRead
from coordinator.moves.plans import Hop, Stuck
from ringyard.probes.sources import ClickHouse, Dns, Http, InfluxDb, Prometheus, Tcp, Zabbix
from ringyard.server.constraint_schemas import ConstraintBody
from ringyard.server.fields import Where, bounded, like
from ringyard.server.host_routes import HOST_STATES
from ringyard.server.job_schemas import RunBody, UnitBody
from ringyard.server.replies import CODES
from ringyard.server.request_routes import STATES
from scheduler.policy.gates import GateStatus
from scheduler.requests import Strategy

KNOWN_VALUES = "x-extensible-enum"


def _so_far(*values: str) -> Meta:
    """Not an `enum`, since a later release may add to them."""
    return bounded(**{KNOWN_VALUES: list(values)})


Numbers = Annotated[dict[str, float], Meta(description="By resource: cores, bytes or a count.")]
Reasons = Annotated[dict[str, int], Meta(description="How many hosts each cause rules out, each under its first.")]
Values = dict[str, float | bool | str]
Time = Annotated[datetime, Meta(tz=True)]
Code = Annotated[str, _so_far(*CODES)]
HostState = Annotated[str, _so_far(*HOST_STATES)]
RequestState = Annotated[str, _so_far(*STATES)]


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
    resource: NotRequired[str]
    """With `quota`."""
    policy: NotRequired[str]
    """With `gate_closed` and `policy_failed`."""
    state: NotRequired[RequestState]
    """With `not_placed`."""
    line: NotRequired[int]
    """Of a mistake in a rule; and likewise the column."""
    column: NotRequired[int]
    entry: NotRequired[BundleEntry]


class Health(TypedDict):
    status: str


class Replica(TypedDict):
    name: str
    url: str
    hosts: int


class Identity(TypedDict):
    ledger: str
    """A backup carries it, and a restore brings it back."""
    incarnation: str
    """New after every restore."""
    accepted: list[str]
    """Other ledgers, whose workers and bridges may work under this one."""


class Cluster(TypedDict):
    epoch: int
    ledger: str
    coordinator: str
    replicas: list[Replica]


class Host(TypedDict):
    name: str
    resources: Numbers
    reserved: Numbers
    overcommit: dict[str, float]
    labels: dict[str, str]
    images: list[str]
    cells: list[Numbers]
    capacity: Numbers
    used: Numbers
    cells_used: list[Numbers]
    instances: int
    owner: str
    """The replica whose slice has it."""
    state: HostState
    revision: str
    """For `if_revision`."""
    resumes: HostState | None
    """The state that a lost host returns to."""
    grace: float | None
    """Seconds without a heartbeat until it is lost; null if it sends none."""


class HostCounts(TypedDict):
    created: int
    updated: int


class HostWithReadings(Host):
    metrics: Values


class State(TypedDict):
    hosts: list[HostWithReadings]
    """Those that exist, of the ones asked for."""
    site: Values


class Pool(TypedDict):
    name: str
    resources: Numbers
    where: Where
    capacity: Numbers
    used: Numbers


class Phase(TypedDict):
    duration: NotRequired[float]
    resources: Numbers
    shared: NotRequired[Numbers]


class Member(TypedDict):
    name: str
    count: int
    resources: Numbers
    """What each instance books now."""
    where: NotRequired[Where]
    shared: NotRequired[Numbers]
    prefer: NotRequired[Where]
    image: NotRequired[str]
    cells: NotRequired[int]
    profile: NotRequired[str]
    book: NotRequired[Literal["learned"]]
    margin: NotRequired[float]
    phases: NotRequired[list[Phase]]
    run: NotRequired[RunBody]


class RequestSpec(TypedDict):
    """A request in one spelling, which can be submitted again. Durations are in seconds."""

    id: str
    tenant: str
    members: list[Member]
    strategy: Strategy
    constraints: NotRequired[list[ConstraintBody]]
    annotations: NotRequired[dict[str, Any]]
    priority: NotRequired[int]
    preemptible: NotRequired[bool]
    reschedule: NotRequired[bool]
    wait: NotRequired[float | Literal["forever"]]
    duration: NotRequired[float]
    max_runtime: NotRequired[float]
    ttl: NotRequired[float]
    unit: NotRequired[UnitBody]


class _Seat(TypedDict):
    member: str
    index: int
    gpus: NotRequired[list[int]]
    cells: NotRequired[list[int]]
    pools: NotRequired[dict[str, str]]
    """By resource."""


class Instance(_Seat):
    host: str
    resources: Numbers


class HostInstance(Instance):
    request: str
    tenant: str
    uid: str


class Move(_Seat):
    """Under way: the instance has room on both hosts. Devices, cells and pools are those at the target."""

    source: str
    target: str
    started_at: Time


class JobStatus(TypedDict):
    member: str
    index: int
    host: str
    state: Annotated[str, _so_far("running", "succeeded", "failed", "stopped")]
    started_at: Time
    ended_at: NotRequired[Time]
    exit_status: NotRequired[int | None]
    detail: NotRequired[str]


class Route(TypedDict):
    shards: list[str]
    """The replicas that were tried, in order."""
    coordinated: bool


class Victim(TypedDict):
    """A request that goes to make room. Both fields are null if it is of a tenant that the token may not see."""

    tenant: str | None
    id: str | None


class Request(RequestSpec):
    """What was asked for, and what has become of it. Only a placed request has instances."""

    uid: str
    """Tells this holder of the id from earlier and later ones."""
    state: RequestState
    instances: list[Instance]
    route: Route
    submitted_at: Time
    placed_at: NotRequired[Time]
    ended_at: NotRequired[Time]
    cause: NotRequired[str]
    """Why it ended, or lost its place."""
    moves: NotRequired[list[Move]]
    jobs: NotRequired[list[JobStatus]]
    code: NotRequired[Code]
    """What it would be refused with, were it not waiting; and likewise `detail` and `reasons`."""
    detail: NotRequired[str]
    reasons: NotRequired[Reasons]
    position: NotRequired[int]
    """Among the waiters of all tenants."""
    expected_start: NotRequired[Time]
    reserved: NotRequired[list[str]]
    """The hosts on which room is kept for it."""
    evicts: NotRequired[list[Victim]]
    """In the reply to a submit."""
    dry_run: NotRequired[bool]


class BatchResult(TypedDict):
    status: int
    body: Annotated[Any, bounded(anyOf=[like(name).extra_json_schema for name in ("Request", "Problem")])]


class BatchResults(TypedDict):
    results: list[BatchResult]
    """In the order given."""


class Tenant(TypedDict):
    name: str
    quota: Numbers
    weight: float
    max_priority: int
    used: NotRequired[Numbers]
    """In reads."""


class Placement(TypedDict):
    instances: list[Instance]
    route: Route
    wishes: list[Wish]
    evicts: list[Victim]


class Suggestion(TypedDict):
    kind: str
    text: str
    request: RequestSpec
    """It was seen to fit, with the hosts of `uncordon` ready."""
    uncordon: list[str]


class Explanation(TypedDict):
    outcome: Annotated[str, _so_far("fits", *STATES, *CODES)]
    detail: str
    members: list[MemberRoom]
    policies: list[PolicyStep]
    host: HostVerdict | None
    conflict: Conflict | None
    suggestions: list[Suggestion]
    instances: list[Instance]
    route: Route | None
    wishes: list[Wish]
    evicts: list[Victim]
    cut_short: bool
    """The budget ran out."""


class MoveStep(TypedDict):
    id: str
    tenant: str
    uid: str
    moves: list[Hop]
    claimed: bool
    despite_reservation: bool
    keep_wishes: bool
    worsens: list[str]
    """The wishes that it leaves worse off."""


class MovePlan(TypedDict):
    """It holds nothing. Carry out its steps in order, each as a move."""

    steps: list[MoveStep]
    stuck: list[Stuck]
    freed: list[str]
    """The hosts that it leaves empty."""
    cut_short: bool


class Policy(TypedDict):
    name: str
    priority: int
    when: NotRequired[str]
    filter: NotRequired[str]
    score: NotRequired[str]
    gate: NotRequired[str]
    open_after: NotRequired[float]
    close_after: NotRequired[float]
    wake_rate: NotRequired[float]
    url: NotRequired[str]
    command: NotRequired[list[str]]
    timeout: NotRequired[float | Literal["none"]]
    on_error: NotRequired[Literal["hold", "skip"]]
    status: NotRequired[GateStatus]
    """Of a gate or a broken policy, in reads."""


class ProbeStatus(TypedDict):
    state: Annotated[str, _so_far("ok", "failed", "starting", "unknown")]
    at: NotRequired[Time]
    seconds: NotRequired[float]
    value: NotRequired[float]
    hosts: NotRequired[int]
    skipped: NotRequired[int]
    """Hosts in the answer that the cluster lacks."""
    error: NotRequired[str]


class Probe(TypedDict):
    name: str
    http: NotRequired[Http]
    tcp: NotRequired[Tcp]
    dns: NotRequired[Dns]
    prometheus: NotRequired[Prometheus]
    influxdb: NotRequired[InfluxDb]
    zabbix: NotRequired[Zabbix]
    clickhouse: NotRequired[ClickHouse]
    reading: str
    host: NotRequired[str]
    every: float
    timeout: float
    ttl: float
    status: NotRequired[ProbeStatus]
    """Of its last run, in reads."""


class BundleChange(TypedDict):
    kind: Annotated[str, _so_far("policy", "probe", "profile")]
    name: str
    action: Literal["created", "changed", "deleted", "unchanged"]
    before: dict[str, Any] | None
    after: dict[str, Any] | None


class BundleChanges(TypedDict):
    changes: list[BundleChange]


class Profile(TypedDict):
    """It has `resources` or `phases`."""

    name: str
    resources: NotRequired[Numbers]
    shared: NotRequired[Numbers]
    phases: NotRequired[list[Phase]]


class Usage(TypedDict):
    """What has been learned of one tenant's runs under a profile."""

    name: str
    tenant: str
    runs: int
    ready: bool
    """Whether there are enough runs to book by."""
    asked: Numbers
    mean: Numbers
    usual: Numbers
    peak: Numbers
    booked: Numbers


class Job(TypedDict):
    key: str
    tenant: str
    request: str
    member: str
    index: int
    resources: Numbers
    limits: Numbers
    """The most that it may use, which can be more than is booked."""
    gpus: list[int]
    cells: list[int]
    run: RunBody
    attempt: str | None
    """Null until a worker has claimed it."""
    receipt: str
    """Opaque. It books the job again after a restore."""
    held: bool
    """It must not begin yet."""


class Work(TypedDict):
    version: str
    """For `after`."""
    incarnation: str
    jobs: list[Job]
    log_reads: list[LogRead]


class _Page(TypedDict):
    next: str | None
    """The `cursor` of the next page. Until it is null there may be more, even after a short page."""


class HostPage(_Page):
    items: list[Host]


class PoolPage(_Page):
    items: list[Pool]


class RequestPage(_Page):
    items: list[Request]


class QueuePage(RequestPage):
    total: int


class InstancePage(_Page):
    items: list[HostInstance]


class _ConfigPage(_Page):
    unreadable: NotRequired[dict[str, str]]
    """Why each damaged record cannot be shown, by name. It can be replaced or deleted."""


class TenantPage(_ConfigPage):
    items: list[Tenant]


class PolicyPage(_ConfigPage):
    items: list[Policy]


class ProbePage(_ConfigPage):
    items: list[Probe]


class ProfilePage(_ConfigPage):
    items: list[Profile]


class UsagePage(_Page):
    items: list[Usage]
