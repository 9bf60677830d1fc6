"""Tenants' standing in one pass over the queue: their use, their limits and their fair shares."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ring.clock import Gap
from scheduler.model.amounts import PINNED_CPU, WHOLE, Amounts
from scheduler.model.config import Config, tenant_in
from scheduler.model.errors import OverQuota
from scheduler.model.requests import Grant, RequestRecord, RequestSpec
from scheduler.model.tenants import class_of, counter_of, tenant_tree
from scheduler.placement.accounts import Accounts, accounts_of
from scheduler.placement.charges import Headroom, as_written, charge, depends_on_hosts, held, specs_of
from scheduler.placement.fit import NO_MASK, FeasibilityMask
from scheduler.placement.guarantees import is_guaranteed, may_reclaim
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import Mask

PastUse = Callable[[str], Mapping[str, float]]
"""A tenant's mean use of each resource, with the recent past weighing most."""


class Shares:
    """Each tenant's use, with what one pass has changed."""

    def __init__(
        self,
        snapshot: Snapshot,
        used: Mapping[str, Amounts],
        config: Config,
        past: PastUse = lambda _tenant: {},
        gaps: Sequence[Gap] = (),
    ) -> None:
        self.gaps = gaps
        """Of the cluster's clock. They count towards no `min_runtime`."""
        self._snapshot = snapshot
        self._used = used
        self._config, self._tree = config, tenant_tree(config)
        self._past = past
        self._changed: dict[str, Counter[str]] = {}
        self._known: dict[tuple[str, bool], float] = {}
        self._past_known: dict[str, Mapping[str, float]] = {}
        self._held: dict[str, Amounts] = {}
        self._capacity: dict[str, float] = {}
        self.accounts = accounts_of(snapshot, config, used)
        self.sheltered_until = math.inf
        """The earliest end of a `min_runtime` that a search for victims has met."""

    def add(self, spec: RequestSpec, grants: tuple[Grant, ...] = ()) -> None:
        """Without grants, it counts as it was written."""
        self._change(spec.tenant).update(self.charge(spec, grants) if grants else as_written(self._tree, spec))

    def remove(self, victim: RequestRecord) -> None:
        self._change(victim.spec.tenant).subtract(self.held(victim))

    def held(self, record: RequestRecord) -> Amounts:
        if (key := record.spec.key) not in self._held:
            self._held[key] = held(self._tree, record, specs_of(self._snapshot.table.hosts))
        return self._held[key]

    def charge(self, spec: RequestSpec, grants: tuple[Grant, ...]) -> Amounts:
        return charge(self._tree, spec, grants, specs_of(self._snapshot.table.hosts))

    def headroom(self, spec: RequestSpec) -> Headroom:
        return Headroom(spec.tenant, self.accounts)

    def used(self, tenant: str) -> Amounts:
        """With that of the tenants below it."""
        return dict(self.accounts.totals(tenant))

    def has_relatives(self, tenant: str) -> bool:
        return len(self._tree.lineage(tenant)) > 1 or tenant in self._tree.children

    def capped(self, tenant: str) -> bool:
        return bool(self._tree.limited(tenant))

    def over_quota(self, spec: RequestSpec) -> OverQuota | None:
        """A refusal if no choice of hosts is within the tenant's limits."""
        return self.headroom(spec).refusal_anywhere(self._snapshot.table, spec) if self.capped(spec.tenant) else None

    def limits_hosts(self, spec: RequestSpec) -> bool:
        return depends_on_hosts(self._tree, spec)

    def quota_mask(self, spec: RequestSpec, others: FeasibilityMask = NO_MASK) -> FeasibilityMask:
        """`others`, and the hosts on which it could be over a limit."""
        return self.headroom(spec).quota_mask(self._snapshot.table, spec, others)

    def allows(self, spec: RequestSpec, grants: tuple[Grant, ...]) -> bool:
        return not (self.limits_hosts(spec) and self.headroom(spec).refusal(self.charge(spec, grants)))

    def bounds(self, spec: RequestSpec) -> tuple[Amounts, Amounts]:
        """The least and the most that it could count for, as far as limits and guarantees can tell."""
        if not (self._tree.classes or self.limits_hosts(spec)):
            return (written := as_written(self._tree, spec)), written
        headroom, table = self.headroom(spec), self._snapshot.table
        return headroom.least(table, spec), headroom.most(table, spec)

    def confinements(self, spec: RequestSpec) -> Iterator[tuple[Amounts, Mask]]:
        """Each class in which its tenant has a guarantee, then all other hosts; with what it would count for there."""
        tree, labels = self._tree, self._snapshot.table.labels
        counters = (each for above in tree.lineage(spec.tenant) for each in tree.guarantees.get(above, ()))
        classes = {text: labels.matching(tree.classes[text]) for text in map(class_of, counters) if text}
        for text, hosts in classes.items():
            yield spec.demand | {counter_of(name, text): amount for name, amount in spec.demand.items()}, hosts
        if classes:
            yield spec.demand, ~np.any(list(classes.values()), axis=0)

    def is_guaranteed(self, spec: RequestSpec, against: str | None = None) -> bool:
        """Whether it can start within its tenant's own guarantee, or within any that `against` does not share."""
        return any(is_guaranteed(self.accounts, spec.tenant, more, against) for more in self._ways(spec))

    def outranks(self, spec: RequestSpec, tenant: str) -> bool:
        """Whether a guarantee gives it the right to room that is reserved for a waiter of that tenant."""
        return self.is_guaranteed(spec) or self.is_guaranteed(spec, tenant)

    def yields_to_priority(self, spec: RequestSpec) -> bool:
        """For preemptible work: whether neither a guarantee nor a `min_runtime` could keep it from being evicted."""
        return not (self._tree.has_guarantee(spec.tenant) or spec.tenant in self._tree.shelters)

    def may_reclaim(self, spec: RequestSpec) -> bool:
        return any(may_reclaim(self.accounts, spec.tenant, more) for more in self._ways(spec))

    def of(self, tenant: str) -> tuple[float, ...]:
        """The weighted dominant shares of the tenants from the top of the tree down to this one. The least is first."""
        shares = [self._share(above, alone=False) for above in reversed(self._tree.lineage(tenant))]
        return (*shares, self._share(tenant, alone=True)) if tenant in self._tree.children else tuple(shares)

    def dominant(self, amounts: Mapping[str, float]) -> float:
        parts = (amount / total for name, amount in amounts.items() if (total := self._open_capacity(name)))
        return max(parts, default=0.0)

    def _ways(self, spec: RequestSpec) -> Iterator[Amounts]:
        if self._tree.has_guarantee(spec.tenant):
            yield from [more for more, _ in self.confinements(spec)] or [spec.demand]

    def _change(self, tenant: str) -> Counter[str]:
        self.accounts = Accounts(self._tree, self.accounts.capacity, self._used, self._changed)
        self._known.pop((tenant, True), None)
        for above in self._tree.lineage(tenant):
            self._known.pop((above, False), None)
        return self._changed.setdefault(tenant, Counter())

    def _share(self, tenant: str, *, alone: bool) -> float:
        """A parent's own work is `alone`, and counts as one more child of weight 1."""
        if (tenant, alone) not in self._known:
            amounts: dict[str, float] = {}
            for name in (tenant,) if alone else self._tree.families.get(tenant, (tenant,)):
                if name not in self._past_known:
                    self._past_known[name] = self._past(name)
                for part in self._used.get(name), self._changed.get(name), self._past_known[name]:
                    for counter, amount in part.items() if part else ():
                        amounts[counter] = amounts.get(counter, 0.0) + amount
            weight = WHOLE if alone else tenant_in(self._config, tenant).weight
            self._known[tenant, alone] = self.dominant(amounts) * WHOLE / weight
        return self._known[tenant, alone]

    def _open_capacity(self, name: str) -> float:
        """Of the pools, and the hosts that can take work. It is 0 for a counter that is no resource."""
        if name not in self._capacity:
            table, pools = self._snapshot.table, self._snapshot.pools.values()
            on_hosts = table.columns[name].capacity[table.ready].sum(dtype=float) if name in table.columns else 0.0
            on_hosts += self._open_capacity(PINNED_CPU) if name == "cpu" else 0.0
            self._capacity[name] = float(on_hosts) + sum(pool.spec.resources.get(name, 0) for pool in pools)
        return self._capacity[name]
