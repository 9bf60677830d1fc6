"""Tenants' use against their quotas and guarantees. It does no I/O.

Invariant: work that is not preemptible leaves room for every guarantee. So whatever holds guaranteed room that is not
its own can be evicted.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping

from scheduler.model.amounts import PINNED_CPU, to_text
from scheduler.model.config import Config
from scheduler.model.errors import OverQuota
from scheduler.model.tenants import (
    TenantTree,
    class_of,
    counter_of,
    counter_text,
    non_preemptible,
    resource_of,
    tenant_tree,
)
from scheduler.placement.snapshot import Snapshot

ByTenant = Mapping[str, Mapping[str, int]]
"""By tenant and counter."""

Capacity = Callable[[str], int]
"""By counter."""

_NOTHING: Mapping[str, int] = {}


def capacity_of(snapshot: Snapshot, tree: TenantTree) -> Capacity:
    """What the pools have, and the hosts that can take work. Of other hosts, only what is in use there counts."""
    known: dict[str, int] = {}  # `functools.cache` takes longer to set up than most requests take to place.

    def capacity(counter: str) -> int:
        if counter not in known:
            known[counter] = add_up(counter)
        return known[counter]

    def add_up(counter: str) -> int:
        table, resource, where = snapshot.table, resource_of(counter), class_of(counter)
        total = 0 if where else sum(pool.spec.resources.get(resource, 0) for pool in snapshot.pools.values())
        if column := table.columns.get(resource):
            amounts = column.capacity - column.free * ~table.ready
            total += int((amounts[table.labels.matching(tree.classes[where])] if where else amounts).sum(dtype=float))
        return total + (capacity(counter_of(PINNED_CPU, where) if where else PINNED_CPU) if resource == "cpu" else 0)

    return capacity


class Accounts:
    """All tenants' use, as the sum of some layers. They must not change while it is read."""

    def __init__(self, tree: TenantTree, capacity: Capacity, *layers: ByTenant) -> None:
        self.tree = tree
        self.capacity = capacity
        self.covers: dict[Hashable, int] = {}
        """What `guarantees` has worked out from them."""
        self._layers = self._booked = layers
        self._totals: dict[tuple[str, str], int] = {}
        self._claimed: dict[tuple[str, str], int] = {}

    def plus(self, layer: ByTenant) -> "Accounts":
        return Accounts(self.tree, self.capacity, *self._layers, layer)

    def with_tickets(self, *layers: ByTenant) -> "Accounts":
        """With use that has been permitted, but that no host has booked yet."""
        accounts = Accounts(self.tree, self.capacity, *self._layers, *layers)
        accounts._booked = self._booked
        return accounts

    def own(self, tenant: str, counter: str) -> int:
        """Without its children's."""
        amount = 0
        for layer in self._layers:
            amount += layer.get(tenant, _NOTHING).get(counter, 0)
        return amount

    def total(self, tenant: str, counter: str) -> int:
        """With that of all tenants below it."""
        if tenant not in self.tree.children:
            return self.own(tenant, counter)
        if (tenant, counter) not in self._totals:
            self._totals[tenant, counter] = sum(self.own(name, counter) for name in self.tree.families[tenant])
        return self._totals[tenant, counter]

    def totals(self, tenant: str) -> Counter[str]:
        """`total`, for every counter."""
        totals = Counter[str]()
        for name in self.tree.families.get(tenant, (tenant,)):
            for layer in self._layers:
                totals.update(layer.get(name, _NOTHING))
        return totals

    def in_force(self, counter: str, guaranteed: int) -> int:
        """Guarantees that exceed the cluster shrink in proportion."""
        if not guaranteed or (capacity := self.capacity(counter)) >= (everybody := self.tree.guaranteed[counter]):
            return guaranteed
        return guaranteed * capacity // everybody

    def guarantee(self, tenant: str, counter: str) -> int:
        return self.in_force(counter, self.tree.guarantees.get(tenant, _NOTHING).get(counter, 0))

    def refusal(self, tenant: str, more: Mapping[str, int]) -> OverQuota | None:
        """Only what grows is checked, so a tenant that is over one cap can still use other resources."""
        for above, counter, _ in self.excesses(tenant, more):
            resource, cap = resource_of(counter), counter_text(counter, self.tree.quotas[above][counter])
            uses, asks = (to_text(resource, amount) for amount in (self.total(above, counter), more[counter]))
            asker = "" if above == tenant else f"{tenant}, which is part of it, "
            detail = f"tenant {above} has a quota of {cap}, uses {uses}, and {asker}asks for {asks} more"
            return _over(counter, detail)
        for counter in self.tree.guaranteed:
            wanted = more.get(non_preemptible(counter), 0)
            if wanted > 0 and (left := self._unclaimed(tenant, counter, wanted)) is not None and wanted > left:
                detail = (
                    f"tenant {tenant} asks for {counter_text(counter, wanted)}, and may have "
                    f"{to_text(resource_of(counter), left)} more; the rest is guaranteed to others, "
                    "and is lent only to preemptible work"
                )
                return _over(counter, detail)
        return None

    def excesses(self, tenant: str, more: Mapping[str, int]) -> Iterator[tuple[str, str, int]]:
        """Each quota that so much more would pass: whose it is, its counter, and by how much."""
        for above in self.tree.lineage(tenant):
            for counter, cap in self.tree.quotas.get(above, _NOTHING).items():
                if (wanted := more.get(counter, 0)) > 0 and (excess := self.total(above, counter) + wanted - cap) > 0:
                    yield above, counter, excess

    def left(self, tenant: str, counter: str, *, preemptible: bool) -> int | None:
        """How much more the tenant may have; None if only the hosts set a limit."""
        quotas = ((above, self.tree.quotas.get(above, _NOTHING)) for above in self.tree.lineage(tenant))
        limits = [max(quota[counter] - self.total(above, counter), 0) for above, quota in quotas if counter in quota]
        lent = not preemptible and counter in self.tree.guaranteed
        if lent and (unclaimed := self._unclaimed(tenant, counter)) is not None:
            limits.append(unclaimed)
        return min(limits, default=None)

    def _unclaimed(self, tenant: str, counter: str, enough: int | None = None) -> int | None:
        """What is left for its work that is not preemptible, or at least `enough`.

        None if no other tenant has guaranteed room to spare. The hosts' room then says all.
        """
        own = 0
        for above in self.tree.lineage(tenant):
            own += self._claim(above, counter) - self._claim_below(above, counter)
            if enough is not None and own >= enough:
                return own
        names = set(self.tree.lineages).union(*self._layers)
        claimed = sum(self._claim(name, counter) for name in names if len(self.tree.lineage(name)) == 1)
        held = sum(use.get(non_preemptible(counter), 0) for layer in self._booked for use in layer.values())
        return own + max(self.capacity(counter) - claimed, 0) if claimed > held + own else None

    def _claim(self, tenant: str, counter: str) -> int:
        """The room that others cannot have for good: its guarantee, or what it holds for good if that is more."""
        if (tenant, counter) not in self._claimed:
            guaranteed = self.in_force(counter, self.tree.claims.get(tenant, _NOTHING).get(counter, 0))
            self._claimed[tenant, counter] = max(guaranteed, self._claim_below(tenant, counter))
        return self._claimed[tenant, counter]

    def _claim_below(self, tenant: str, counter: str) -> int:
        children = self.tree.children.get(tenant, ())
        return self.own(tenant, non_preemptible(counter)) + sum(self._claim(child, counter) for child in children)


def accounts_of(snapshot: Snapshot, config: Config, used: ByTenant) -> Accounts:
    tree = tenant_tree(config)
    return Accounts(tree, capacity_of(snapshot, tree), used)


def _over(counter: str, detail: str) -> OverQuota:
    return OverQuota(detail, reasons={}, resource=resource_of(counter))
