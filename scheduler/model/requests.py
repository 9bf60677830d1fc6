"""The request model: what was asked for, its phases, and what was granted."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest
from operator import attrgetter
from typing import Literal

from msgspec import Struct, field, structs

from scheduler.model.amounts import CELL_RESOURCES, GPU, GPU_MEMORY, WHOLE, Amounts
from scheduler.model.jobs import RUNNING, JobStatus, Restart, Unit
from scheduler.model.names import DEFAULT_TENANT
from scheduler.model.selectors import Selector

PHASES_IN_MEMBER = 32
PHASES_IN_REQUEST = 256


class Phase(Struct, frozen=True, omit_defaults=True, gc=False):
    """All that an instance needs for a while. The maps are as a member's."""

    resources: Amounts
    shared: Amounts = {}
    seconds: float = 0.0
    """0 for the last, which lasts until the request ends."""


def covering(phases: Sequence[Phase]) -> Phase:
    """The most that any of them needs: of the host, of each device and of each pool."""
    resources = _most(phase.resources for phase in phases)
    if GPU_MEMORY in resources:
        resources[GPU_MEMORY] = max(_memory_over(_devices(resources), phase.resources) for phase in phases)
    return Phase(resources, _most(phase.shared for phase in phases))


def _most(maps: Iterable[Amounts]) -> Amounts:
    most: Amounts = {}
    for amounts in maps:
        for resource, amount in amounts.items():
            most[resource] = max(amount, most.get(resource, 0))
    return dict(sorted(most.items()))


def _devices(resources: Amounts) -> int:
    return max(resources.get(GPU, 0) // WHOLE, 1)


def _memory_over(devices: int, resources: Amounts) -> int:
    """Memory is booked evenly over the devices, so each must have what a phase on fewer of them needs of one."""
    memory, own = resources.get(GPU_MEMORY, 0), _devices(resources)
    return memory if own == devices else -(-memory // own) * devices


MAIN = "main"
PENDING, PLACED, EXPIRED, PREEMPTED = "pending", "placed", "expired", "preempted"

Strategy = Literal["pack", "spread"]

_COUNT, _PHASES, _PROFILE = attrgetter("count"), attrgetter("phases"), attrgetter("profile")
_SHARED, _GROUP = attrgetter("shared"), attrgetter("group")


class DeviceNeed(Struct, frozen=True, gc=False):
    """What one instance takes from each of `count` devices."""

    count: int
    share: int
    memory: int


class Member(Struct, frozen=True, omit_defaults=True, gc=False):
    """Some identical instances."""

    resources: Amounts
    """Without zeros, in name order."""
    name: str = MAIN
    count: int = 1
    where: Selector = ()
    shared: Amounts = {}
    """From pools. Without zeros, in name order."""
    prefer: Selector = ()
    image: str = ""
    cells: int = 0
    """How many NUMA cells an instance spans, evenly; 0 if it is not bound to any."""
    exclusive: bool = False
    """Whether each instance has its host to itself."""
    run: bytes = b""
    """What a worker executes for each instance, as JSON with sorted keys."""
    phases: tuple[Phase, ...] = ()
    """All of them, past ones too. `resources` and `shared` cover those that remain."""
    profile: str = ""
    margin: int | None = None
    """In thousandths, for a member that is booked by what its profile has learned."""
    asked: Amounts = {}
    """For such a member: the resources that it would have booked otherwise. 0 for one that a resize has dropped."""

    def covering(self, phases: Sequence[Phase]) -> "Member":
        most = covering(phases)
        return structs.replace(self, resources=most.resources, shared=most.shared)

    @property
    def cell_part(self) -> tuple[int, ...]:
        """What an instance takes from each of its cells."""
        return tuple(-(-self.resources.get(resource, 0) // self.cells) for resource in CELL_RESOURCES)

    @property
    def device_need(self) -> DeviceNeed | None:
        gpu = self.resources.get(GPU)
        if not gpu:
            return None
        count = max(gpu // WHOLE, 1)
        return DeviceNeed(count, min(gpu, WHOLE), -(-self.resources.get(GPU_MEMORY, 0) // count))


class Constraint(Struct, frozen=True, order=True, omit_defaults=True, gc=False):
    type: Literal["apart", "together", "spread"]
    by: str
    members: tuple[str, ...] = ()
    """Sorted. Empty means all."""
    limit: int = 1
    """`max` of `apart`, or `max_skew` of `spread`."""
    between: tuple[str, ...] = ()
    """Two members, sorted. In a group, this request may lack one of them."""
    soft: bool = False
    group: str = ""
    inner: tuple[str, ...] = ()
    """For a soft `together`: the labels of the levels within `by`, from the outside in."""
    size: int = 0
    """For `together`: the consecutive instances that share a value; 0 for all."""

    @property
    def levels(self) -> tuple[str, ...]:
        return self.by, *self.inner

    @property
    def counts_domains(self) -> bool:
        return self.type == "together" and self.soft and not self.size

    def describe(self) -> str:
        text = f"{'soft ' if self.soft else ''}{self.type} by {' then '.join(self.levels)}"
        if self.size:
            text += f" in segments of {self.size}"
        if self.between:
            return f"{text} between {' and '.join(self.between)}"
        if self.limit != 1:
            text += f" with {'max' if self.type == 'apart' else 'max_skew'} {self.limit}"
        return f"{text} for {', '.join(self.members)}" if self.members else text


class RequestSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    """A request as it was submitted: its members, constraints and terms."""

    id: str
    members: tuple[Member, ...]
    tenant: str = DEFAULT_TENANT
    strategy: Strategy = "pack"
    annotations: bytes = b""
    """JSON with sorted keys."""
    constraints: tuple[Constraint, ...] = ()
    priority: int = 0
    preemptible: bool = False
    reschedule: bool = False
    """Whether to leave a host that is lost."""
    wait: float = 0.0
    """In seconds, like the next three; 0 where none was given. Only this one may be infinite."""
    duration: float = 0.0
    max_runtime: float = 0.0
    ttl: float = 0.0
    executes: bool = False
    """Whether any member has a `run`."""
    unit: Unit | None = None
    """A unit is placed, and placed again, by coordinator/jobs alone."""
    after: tuple[str, ...] = ()
    """The ids of the requests that have to succeed first. Sorted."""
    array: str = ""

    @property
    def needs_leader(self) -> bool:
        """Whether the coordinator may have to act on it unasked."""
        timed = self.wait or self.ttl or self.max_runtime
        return bool(timed or self.preemptible or self.reschedule or self.executes or self.unit or self.phased)

    @property
    def phased(self) -> bool:
        return any(map(_PHASES, self.members))

    @property
    def names_profiles(self) -> bool:
        return any(map(_PROFILE, self.members))

    @property
    def rewound(self) -> "RequestSpec":
        """Booked for its first phase again."""
        if not self.phased:
            return self
        return structs.replace(self, members=tuple(m.covering(m.phases) if m.phases else m for m in self.members))

    @property
    def longest_run(self) -> float:
        """How long it is expected to hold its room at most."""
        return min(self.duration or math.inf, self.max_runtime or math.inf)

    @property
    def demand(self) -> Amounts:
        """The sum over all instances, from hosts and pools."""
        total: Amounts = {}
        for member in self.members:
            for resource, amount in (*member.resources.items(), *member.shared.items()):
                total[resource] = total.get(resource, 0) + amount * member.count
        return total

    @property
    def plain(self) -> bool:
        """Whether a shard can decide on it alone: no rule, pool or wish makes other shards' hosts matter."""
        for each in self.members:
            if each.shared or each.prefer or each.image:
                return False
        return not self.constraints

    @property
    def plain_but_for_wishes(self) -> bool:
        return all(each.soft for each in self.constraints) and not self.shares_records

    @property
    def without_wishes(self) -> "RequestSpec":
        members = tuple(structs.replace(each, prefer=(), image="") for each in self.members)
        return structs.replace(self, members=members, constraints=tuple(c for c in self.constraints if not c.soft))

    @property
    def has_wishes(self) -> bool:
        return any(each.soft for each in self.constraints) or any(each.prefer or each.image for each in self.members)

    @property
    def shares_records(self) -> bool:
        return any(map(_SHARED, self.members)) or any(map(_GROUP, self.constraints))

    def sides(self, constraint: Constraint) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The members that a constraint binds, by index. Only `between` has a second side."""

        def indices(names: tuple[str, ...]) -> tuple[int, ...]:
            named = set(names)
            return tuple(index for index, member in enumerate(self.members) if member.name in named)

        if constraint.between:
            return indices(constraint.between[:1]), indices(constraint.between[1:])
        return indices(constraint.members) if constraint.members else tuple(range(len(self.members))), ()

    @property
    def key(self) -> str:
        return request_key(self.tenant, self.id)

    @property
    def instances(self) -> int:
        return sum(map(_COUNT, self.members))

    def same_content(self, other: "RequestSpec") -> bool:
        return self._in_order() == other._in_order()

    def _in_order(self) -> "RequestSpec":
        members = tuple(sorted(self.rewound.members, key=lambda member: member.name))
        return structs.replace(self, members=members, constraints=tuple(sorted(self.constraints)))


class Grant(Struct, frozen=True, array_like=True, gc=False):
    """Instances of one member on one host. With that member's resources, it is exactly what was debited."""

    host: str
    member: int
    count: int
    devices: tuple[tuple[int, ...], ...] = ()
    """For each instance; and so are the next two."""
    cells: tuple[tuple[int, ...], ...] = ()
    pools: tuple[tuple[str, ...], ...] = ()
    """One for each of the member's shared resources."""

    def only(self, numbers: list[int]) -> "Grant":
        """Some of its instances."""
        devices, cells = (tuple(each[number] for number in numbers if each) for each in (self.devices, self.cells))
        pools = tuple(self.pools[number] for number in numbers if self.pools)
        return Grant(self.host, self.member, len(numbers), devices, cells, pools)


class Route(Struct, frozen=True, array_like=True, gc=False):
    shards: tuple[str, ...] = ()
    coordinated: bool = False


class Move(Struct, frozen=True, omit_defaults=True, gc=False):
    """One instance on its way to another host. Both places are booked until the move ends."""

    member: int
    index: int
    target: Grant
    started_at: float = 0.0
    pools_once: bool = False
    """Whether a pool that serves both places is booked only once. Format 1 booked it twice."""

    def debit(self, grants: Sequence[Grant]) -> Grant:
        """The target, with no name in the place of a pool that the source, one of `grants`, has booked already."""
        if not (self.pools_once and self.target.pools):
            return self.target
        own = (names for grant in grants if grant.member == self.member for names in grant.pools)
        pairs = zip_longest(self.target.pools[0], next(islice(own, self.index, None), ()), fillvalue="")
        return structs.replace(self.target, pools=(tuple("" if name == held else name for name, held in pairs),))


class PendingReason(Struct, frozen=True, omit_defaults=True, gc=False):
    """The refusal that a waiter would get if it did not wait."""

    code: str
    detail: str
    reasons: dict[str, int] = {}


class RequestRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """A request as it is stored: its spec, its state and its grants."""

    spec: RequestSpec
    """As it is booked now."""
    uid: str
    grants: tuple[Grant, ...]
    route: Route
    submitted_at: float
    state: str = PLACED
    """Only a placed request has grants."""
    placed_at: float = 0.0
    """0 for one that was placed as it was submitted."""
    ended_at: float = 0.0
    cause: str = ""
    """Why it ended, or is pending again."""
    asked: RequestSpec | None = None
    """As it was first sent, if that differs."""
    renewals: int = 0
    moves: tuple[Move, ...] = ()
    pending_reason: PendingReason | None = field(default=None, name="hindrance")
    jobs: tuple[JobStatus, ...] = ()
    restarts: tuple[Restart, ...] = ()
    broken_hosts: tuple[tuple[str, str], ...] = ()
    """Each host that its jobs have to leave before they can run, with the reason."""
    awaited: tuple[tuple[str, str], ...] = ()
    """The id and uid of each request in its `after` that has yet to succeed."""
    evicts: tuple[tuple[str, str], ...] = ()
    """The tenant and id of each request that went to make room for its last start."""
    submitted_by: str = ""
    """The name of the token, in a cluster that keeps history."""

    @property
    def finished(self) -> set[tuple[int, int]]:
        """Instances whose job has ended, by member and index. Each keeps its grant, and so its index, but no room."""
        return {(job.member, job.index) for job in self.jobs if job.state != RUNNING and not job.keeps_room}

    @property
    def debits(self) -> tuple[Grant, ...]:
        """What a release credits."""
        grants = self.unfinished if self.jobs else self.grants
        return (*grants, *(move.debit(self.grants) for move in self.moves)) if self.moves else grants

    @property
    def unfinished(self) -> tuple[Grant, ...]:
        finished, counted, grants = self.finished, Counter[int](), []
        for grant in self.grants:
            first = counted[grant.member]
            counted[grant.member] += grant.count
            if left := [number for number in range(grant.count) if (grant.member, first + number) not in finished]:
                grants.append(grant if len(left) == grant.count else grant.only(left))
        return tuple(grants)

    @property
    def hosts(self) -> list[str]:
        return hosts_of(self.debits)

    @property
    def started_at(self) -> float:
        return self.placed_at or self.submitted_at

    def ended(self, state: str, cause: str, now: float) -> "RequestRecord":
        return structs.replace(self, state=state, cause=cause, ended_at=now, grants=(), moves=(), pending_reason=None)

    def evicted(self, cause: str, now: float, age_seconds: float) -> "RequestRecord":
        """Pending again if its wait has time left, and else preempted."""
        if age_seconds >= self.spec.wait:
            return self.ended(PREEMPTED, cause, now)
        unplaced = structs.replace(self, placed_at=0.0, grants=(), moves=(), jobs=(), broken_hosts=())
        return structs.replace(unplaced, spec=self.spec.rewound, state=PENDING, cause=cause)

    def evicting(self, victims: Sequence["RequestRecord"]) -> "RequestRecord":
        """For one that is placed already, and takes more room."""
        evicts = tuple(sorted((each.spec.tenant, each.spec.id) for each in victims))
        return structs.replace(self, evicts=evicts) if victims else self

    def started(
        self, grants: tuple[Grant, ...], now: float, victims: Sequence["RequestRecord"] = ()
    ) -> "RequestRecord":
        evicts = tuple(sorted((each.spec.tenant, each.spec.id) for each in victims))
        route = Route(self.route.shards, coordinated=True)
        return structs.replace(
            self, state=PLACED, cause="", placed_at=now, grants=grants, route=route, pending_reason=None, evicts=evicts
        )


def hosts_of(grants: tuple[Grant, ...]) -> list[str]:
    return list(dict.fromkeys(grant.host for grant in grants))


def request_key(tenant: str, id: str) -> str:
    """One name for an id and its tenant. Neither may contain the plus sign."""
    return f"{tenant}+{id}"
