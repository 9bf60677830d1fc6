"""Who is next: priority, then the starving by age, then the tenant with the least dominant share, and its oldest."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from coordinator.queue.cohorts import Cohort, WaitingRoom
from scheduler.amounts import WHOLE, Amounts
from scheduler.charges import Headroom, charge, depends_on_hosts, device_sizes
from scheduler.config import Config
from scheduler.errors import OverQuota
from scheduler.fit import NO_NEEDS, Needs
from scheduler.placement.snapshot import Snapshot
from scheduler.requests import Grant, RequestRecord, RequestSpec
from scheduler.tenants import tenant_in

STARVING_SECONDS = 24 * 3600.0

Rank = tuple[float, ...]


@dataclass(frozen=True)
class Discipline:
    starving_seconds: float = STARVING_SECONDS
    shortest_first: bool = True
    """With this off, and everybody starving, it is plain EASY backfill."""


class Shares:
    """Each tenant's use, with what one pass has added to it."""

    def __init__(self, scene: Snapshot, used: Mapping[str, Amounts], config: Config) -> None:
        self._scene = scene
        self._used = used
        self._config = config
        self._changed: dict[str, Amounts] = {}
        self._known: dict[str, float] = {}

    def used(self, tenant: str) -> Amounts:
        return self._changed.get(tenant) or self._used.get(tenant, {})

    def add(self, spec: RequestSpec, grants: tuple[Grant, ...] = ()) -> None:
        """Without grants, it counts as it was written."""
        used, demand = self.used(spec.tenant), self._charge(spec, grants) if grants else spec.demand
        self._known.pop(spec.tenant, None)
        self._changed[spec.tenant] = used | {name: used.get(name, 0) + more for name, more in demand.items()}

    def over_quota(self, spec: RequestSpec) -> OverQuota | None:
        """A refusal if no choice of hosts is within the quota."""
        return self._headroom(spec).refusal_anywhere(self._scene.table, spec) if self.capped(spec.tenant) else None

    def limits_hosts(self, spec: RequestSpec) -> bool:
        return depends_on_hosts(tenant_in(self._config, spec.tenant).quota, spec)

    def bars(self, spec: RequestSpec, others: Needs = NO_NEEDS) -> Needs:
        """`others`, and the hosts on which it could be over its quota."""
        return self._headroom(spec).bars(self._scene.table, spec, others) if self.limits_hosts(spec) else others

    def allows(self, spec: RequestSpec, grants: tuple[Grant, ...]) -> bool:
        return not (self.limits_hosts(spec) and self._headroom(spec).refusal(self._charge(spec, grants)))

    def capped(self, tenant: str) -> bool:
        return bool(tenant_in(self._config, tenant).quota)

    def of(self, tenant: str) -> float:
        if tenant not in self._known:
            self._known[tenant] = self.dominant(self.used(tenant)) * WHOLE / tenant_in(self._config, tenant).weight
        return self._known[tenant]

    def dominant(self, amounts: Amounts) -> float:
        capacity = self._capacity
        return max((amount / capacity[name] for name, amount in amounts.items() if capacity.get(name)), default=0.0)

    def _headroom(self, spec: RequestSpec) -> Headroom:
        return Headroom(spec.tenant, tenant_in(self._config, spec.tenant).quota, self.used(spec.tenant))

    def _charge(self, spec: RequestSpec, grants: tuple[Grant, ...]) -> Amounts:
        return charge(spec, grants, device_sizes(self._scene.table.hosts))

    @cached_property
    def _capacity(self) -> dict[str, float]:
        capacity = {name: float(column.capacity.sum(dtype=float)) for name, column in self._scene.table.columns.items()}
        for pool in self._scene.pools.values():
            for name, amount in pool.spec.resources.items():
                capacity[name] = capacity.get(name, 0.0) + amount
        return capacity


class Line:
    """The order, worked out only as far as it is read. A tenant's share is read again after each of its turns."""

    def __init__(
        self,
        room: WaitingRoom,
        shares: Shares,
        estimate: Callable[[RequestSpec], float],
        starving_before: float,
        counts: Callable[[Cohort], object] = bool,
        callers: Iterable[Cohort] = (),
    ) -> None:
        """`callers` will not wait, and come after all waiters of their priority."""
        self._shares = shares
        self._estimate = estimate
        self._starving_before = starving_before
        self._serial = itertools.count()
        self._unread = {tenant: filter(counts, cohorts) for tenant, cohorts in room.by_age.items()}
        self._by_tenant: dict[str, list[tuple[int, float, int, int, Cohort]]] = {}
        for tenant in self._unread:
            self._read_on(tenant)
        for cohort in callers:
            self._enter(cohort, 0)
        self._dropped: Cohort | None = None

    def __iter__(self) -> Iterator[tuple[Cohort, RequestRecord]]:
        tenants = [(self._rank(tenant), tenant) for tenant in self._by_tenant]
        heapq.heapify(tenants)
        while tenants:
            tenant = heapq.heappop(tenants)[1]
            own = self._by_tenant[tenant]
            *_, index, cohort = heapq.heappop(own)
            yield cohort, cohort.waiters[index]
            if index == 0 and cohort.patient:
                self._read_on(tenant)
            if cohort is not self._dropped and index + 1 < len(cohort.waiters):
                self._enter(cohort, index + 1)
            if own:
                heapq.heappush(tenants, (self._rank(tenant), tenant))

    def drop(self, cohort: Cohort) -> None:
        """Leave out the rest of the cohort that was read last."""
        self._dropped = cohort

    def _read_on(self, tenant: str) -> None:
        if cohort := next(self._unread[tenant], None):
            self._enter(cohort, 0)

    def _enter(self, cohort: Cohort, index: int) -> None:
        since = cohort.waiters[index].submitted_at if cohort.patient else math.inf
        place = -cohort.spec.priority, since, next(self._serial), index, cohort
        heapq.heappush(self._by_tenant.setdefault(cohort.spec.tenant, []), place)

    def _rank(self, tenant: str) -> Rank:
        urgency, since, _, _, cohort = self._by_tenant[tenant][0]
        if not cohort.patient:
            return urgency, 2
        if since <= self._starving_before or len(self._by_tenant) == 1:
            return urgency, 0, since
        size = self._shares.dominant(cohort.spec.demand)
        return urgency, 1, self._shares.of(tenant), size and size * self._estimate(cohort.spec), size, since
