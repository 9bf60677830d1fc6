"""The waiters' reservations: who gets one, and what they leave to other work. No I/O.

A waiter *leads* if it could use some host, pool or quota that no leader ahead of it waits for. Its reservation binds
work of its own priority and below. Any other waiter *follows*, and its reservation binds only lower priorities.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from coordinator.queue.forecast import Forecast, merged, usable_hosts
from coordinator.queue.order import expected_end
from coordinator.queue.waiters import EquivalenceClass
from scheduler.model import limits
from scheduler.model.amounts import Amounts
from scheduler.model.errors import OverQuota
from scheduler.model.pools import Pool
from scheduler.model.records import RESERVED, Reservation
from scheduler.model.requests import PLACED, Grant, RequestRecord, RequestSpec
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import HostTable, Mask

_MOST_SHAPES = 4_096
_MOST_PENALISED = 100
_OVERRUN_SHARE, _OVERRUN_SECONDS = 0.1, 1.0  # Work may take this much longer than it said, whichever is more.


@dataclass(frozen=True)
class ReservationPolicy:
    depth: int = 10
    """How many waiters lead for hosts and pools, and how many for quotas. One fewer follow."""
    overrun_penalty_seconds: float = 3_600.0


DEFAULT_RESERVING = ReservationPolicy()


@dataclass
class Reservations:
    """The forecasts of the waiters that hold one, in the queue's order."""

    forecasts: list[Forecast] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.forecasts)

    def __iter__(self) -> Iterator[Forecast]:
        return iter(self.forecasts)

    @property
    def reservation(self) -> Reservation | None:
        """As they are stored. Every replica reads that record, so the last are left out if they name too many hosts."""
        if not self.forecasts:
            return None
        later, hosts = [], 0
        for each in self.forecasts[1:]:
            if (hosts := hosts + len(each.usage)) <= limits.HOSTS_IN_PLACEMENT:
                later.append(each.reservation)
        return structs.replace(self.forecasts[0].reservation, later=tuple(later))

    @property
    def first(self) -> Forecast | None:
        """The first that keeps hosts."""
        return next((each for each in self.forecasts if each.usage), None)

    def is_past_a_start(self, now: float) -> bool:
        """Whether a leader should have started by now."""
        return any(each.reservation.starts_at < now for each in self if not each.reservation.follows)

    def of(self, key: str) -> Forecast | None:
        return next((each for each in self.forecasts if each.reservation.key == key), None)

    def inherit(self, stored: Iterable[Reservation], snapshot: Snapshot) -> None:
        """Take on those that an earlier coordinator stored. They stand, as any do, until a pass makes them anew."""
        self.forecasts += [_sparing_nothing(each, snapshot) for each in stored if not self.of(each.key)]

    def but_for(self, outranked: Callable[[str], bool]) -> "Reservations":
        """Without those of some tenants."""
        return Reservations([each for each in self.forecasts if not outranked(each.reservation.key.partition("+")[0])])

    def binding(self, spec: RequestSpec, now: float) -> Forecast | None:
        """The hosts and pools that the request has to leave to others, as one forecast."""
        return merged([each for each in self._binding(spec, now) if each.usage])

    def quota_refusal(self, spec: RequestSpec, now: float, growth: Amounts | None = None) -> OverQuota | None:
        """A refusal if it would take quota that an earlier waiter of its tenant needs."""
        for each in self._binding(spec, now):
            for resource, spare in each.spare_quota.items():
                if (spec.demand if growth is None else growth).get(resource, 0) > spare:
                    waiter = each.reservation.key.partition("+")[2]
                    detail = f"the {resource} quota of tenant {spec.tenant} is reserved for its request {waiter}"
                    return OverQuota(detail, reasons={RESERVED: 1})
        return None

    def passed_by(self, spec: RequestSpec, grants: tuple[Grant, ...], now: float) -> None:
        """Count a start against the room that they have to spare."""
        for each in self._binding(spec, now):
            each.outlasted_by(spec, grants)

    def _binding(self, spec: RequestSpec, now: float) -> Iterator[Forecast]:
        for each in self.forecasts:
            if each.reservation.key == spec.key:  # Those behind it have no claim on it.
                return
            if each.reservation.binds(spec, now):
                yield each


def _sparing_nothing(stored: Reservation, snapshot: Snapshot) -> Forecast:
    """The record does not say how much of its room is to spare."""
    hosts = filter(None, map(snapshot.table.hosts.get, stored.hosts))
    pools = filter(None, map(snapshot.pools.get, stored.pools))
    return Forecast(
        structs.replace(stored, later=()),
        {host.spec.name: structs.replace(host.usage, amounts=host.spec.capacity) for host in hosts},
        {pool.spec.name: Pool(pool.spec, pool.spec.resources) for pool in pools},
        spare_quota=dict.fromkeys(stored.quota, 0),
        outdated=True,
    )


class UsableHosts:
    """For each kind of waiter, the hosts that it could use, as the bits of an integer."""

    def __init__(self) -> None:
        self._by_shape: dict[object, int] = {}
        self._known_for: object = None

    def of(self, table: HostTable, eq_class: EquivalenceClass) -> int:
        if (current := (table, table.labels.version)) != self._known_for or len(self._by_shape) > _MOST_SHAPES:
            self._by_shape, self._known_for = {}, current
        shape = tuple(eq_class.needs)
        if shape not in self._by_shape:
            self._by_shape[shape] = as_bits(usable_hosts(table, eq_class.spec))
        return self._by_shape[shape]


def as_bits(hosts: Mask) -> int:
    return int.from_bytes(np.packbits(hosts).tobytes())


class Contested:
    """What the leaders so far wait for."""

    def __init__(self, snapshot: Snapshot, usable: UsableHosts, demand_keys: Iterable[int]) -> None:
        """`demand_keys` has the hosts that any waiter might use."""
        self._snapshot, self._usable = snapshot, usable
        self._hosts = 0
        self._wanted = 0
        for hosts in demand_keys:
            self._wanted |= hosts
        self._pools: set[str] = set()
        self.tenants: set[str] = set()
        """Those whose quota is reserved."""

    def leaves_room_for(self, eq_class: EquivalenceClass) -> bool:
        spec = eq_class.spec
        if self._wanted & ~self._hosts and self._usable.of(self._snapshot.table, eq_class) & ~self._hosts:
            return not (self._pools and self._pools >= set(self._snapshot.pools_for(spec)) != set())
        return bool(self._snapshot.pools) and not self._pools.issuperset(self._short_pools(spec))

    def add(self, eq_class: EquivalenceClass) -> None:
        if pools := self._short_pools(eq_class.spec):
            self._pools.update(pools)
        else:
            self._hosts |= self._usable.of(self._snapshot.table, eq_class)

    def _short_pools(self, spec: RequestSpec) -> list[str]:
        """Its pools, if they cannot give all that it needs of them."""
        pools = self._snapshot.pools_for(spec)
        shared = {resource for member in spec.members for resource in member.shared}
        enough = all(sum(each.free(name) for each in pools.values()) >= spec.demand[name] for name in shared)
        return [] if enough else list(pools)


def forecast_quota(
    spec: RequestSpec,
    quota: Amounts,
    used: Mapping[str, int],
    ends: Iterable[tuple[float, RequestRecord]],
    passers: Mapping[str, Amounts],
) -> Forecast | None:
    """When the tenant's quota has room for the waiter. None if it never has, or if that quota is not what holds it.

    `ends` has the tenant's work that will end, and `passers` the work that has gone ahead of this waiter.
    """
    demand = spec.demand
    left = {name: most - used.get(name, 0) - demand[name] for name, most in quota.items() if name in demand}
    if min(left.values(), default=0) >= 0 or any(demand[name] > quota[name] for name in left):
        return None
    starts_at = math.inf
    for end, record in sorted(ends, key=lambda pair: pair[0]):
        if end > starts_at:
            break
        left = {name: amount + record.spec.demand.get(name, 0) for name, amount in left.items()}
        if min(left.values()) >= 0:
            starts_at = end
    if starts_at == math.inf:
        left = {name: quota[name] - demand[name] - sum(each.get(name, 0) for each in passers.values()) for name in left}
    reservation = Reservation(spec.key, spec.priority, starts_at, (), quota=tuple(left))
    spare = {name: max(amount, 0) for name, amount in left.items()}
    return Forecast(reservation, {}, {}, spare_quota=spare, passers=dict(passers))


def ends_of(records: Iterable[RequestRecord], now: float) -> Iterator[tuple[float, RequestRecord]]:
    return ((expected_end(each, now), each) for each in records)


class BackfillCredit:
    """The tenants whose `duration` is not believed, since work that it let into reserved room ran longer."""

    def __init__(self, penalty_seconds: float) -> None:
        self._penalty_seconds = penalty_seconds
        self._due: dict[str, tuple[float, str]] = {}
        """By key: when it must have ended, and its tenant."""
        self._until: dict[str, float] = {}

    @property
    def lost_by(self) -> tuple[str, ...]:
        return tuple(sorted(self._until))

    @property
    def next_change(self) -> float:
        return min((*(due for due, _ in self._due.values()), *self._until.values()), default=math.inf)

    def observe(self, old: RequestRecord | None, new: RequestRecord | None, held: Reservations, now: float) -> None:
        was_placed, is_placed = (each is not None and each.state == PLACED for each in (old, new))
        if old and was_placed and not is_placed and (due := self._due.pop(old.spec.key, None)) and due[0] < now:
            self._due[old.spec.key] = due  # The next review must still see it.
        elif new and is_placed and not was_placed and self._penalty_seconds and _starts_on_credit(new, held):
            seconds = new.spec.duration + max(_OVERRUN_SHARE * new.spec.duration, _OVERRUN_SECONDS)
            self._due[new.spec.key] = new.started_at + seconds, new.spec.tenant

    def review(self, now: float) -> bool:
        """Whether some tenant has lost its credit, or has it back."""
        before = self.lost_by
        for key, (due, tenant) in list(self._due.items()):
            if due < now:
                del self._due[key]
                self._until.pop(tenant, None)
                self._until[tenant] = now + self._penalty_seconds
        self._until = dict([each for each in self._until.items() if each[1] >= now][-_MOST_PENALISED:])
        return self.lost_by != before


def _starts_on_credit(record: RequestRecord, held: Reservations) -> bool:
    """Whether only its `duration` let it take what is reserved."""
    spec, now = record.spec, record.started_at
    if not (spec.duration and held):
        return False
    untimed = structs.replace(spec, duration=0.0)
    return any(
        each.reservation.binds(untimed, now)
        and not each.reservation.binds(spec, now)
        and (each.reservation.quota or each.reservation.overlaps(record.grants))
        for each in held
    )
