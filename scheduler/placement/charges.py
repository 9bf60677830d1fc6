"""What work counts for against quotas and guarantees: what it keeps from others, which depends on its hosts.

GPU memory counts as that share of a device, and a share or a whole device as that much GPU memory.
A pinned core also counts as a core.
An exclusive instance counts as its whole host.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from scheduler.model.amounts import GPU, GPU_MEMORY, PINNED_CPU, WHOLE, Amounts
from scheduler.model.errors import OverQuota
from scheduler.model.hosts import Host, HostSpec
from scheduler.model.requests import Grant, Member, RequestRecord, RequestSpec
from scheduler.model.tenants import (
    NO_TENANTS,
    TenantTree,
    class_of,
    counter_of,
    is_non_preemptible,
    non_preemptible,
    resource_of,
)
from scheduler.placement import fit
from scheduler.placement.accounts import Accounts
from scheduler.placement.admission import with_admission
from scheduler.placement.fit import NO_MASK, FeasibilityMask
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import HostTable, Mask

QUOTA = "quota"
"""The reason for a host on which a request would count for more than its quota has left."""

_NO_LIMITS = Accounts(NO_TENANTS, lambda _counter: 0)

HostSpecs = Callable[[str], HostSpec | None]
"""Hosts' descriptions, by name."""


def specs_of(hosts: Mapping[str, Host]) -> HostSpecs:
    return lambda name: hosts[name].spec if name in hosts else None


def counts_by_host(tree: TenantTree, member: Member) -> bool:
    """Whether it takes the host's description to say what an instance counts for."""
    return GPU in member.resources or member.exclusive or bool(tree.classes)


def as_written(tree: TenantTree, spec: RequestSpec) -> Amounts:
    """The least that a request counts for, by counter."""
    return _with_kind(tree, spec, spec.demand)


def charge(tree: TenantTree, spec: RequestSpec, grants: Iterable[Grant], hosts: HostSpecs) -> Amounts:
    """What these instances count for on their hosts, by counter."""
    total: Amounts = {}
    for grant in grants:
        member = spec.members[grant.member]
        host = hosts(grant.host) if counts_by_host(tree, member) else None
        classes = [text for text, where in tree.classes.items() if host.matches(where)] if host else []
        _add(total, member, grant.count, _on_host(member, host), classes)
    return _with_kind(tree, spec, total)


def held(tree: TenantTree, record: RequestRecord, hosts: HostSpecs) -> Amounts:
    """What a request counts for. An instance that is moving counts once, for the more costly of its two places."""
    spec = record.spec
    total = charge(tree, spec, record.unfinished if record.jobs else record.grants, hosts)
    if record.moves:
        places: dict[int, list[str]] = {}
        for grant in record.grants:
            places.setdefault(grant.member, []).extend([grant.host] * grant.count)
        for move in record.moves:
            source = charge(tree, spec, [Grant(places[move.member][move.index], move.member, 1)], hosts)
            for counter, amount in charge(tree, spec, [move.target], hosts).items():
                total[counter] = total.get(counter, 0) + max(amount - source.get(counter, 0), 0)
    return total


def depends_on_hosts(tree: TenantTree, spec: RequestSpec) -> bool:
    """Whether the choice of hosts can take a request past one of its tenant's limits."""
    return any(
        _varies(member, counter) or (class_of(counter) and resource_of(counter) in member.resources)
        for counter in _binding(tree, spec)
        for member in spec.members
    )


@dataclass(frozen=True)
class Headroom:
    """What one tenant may still take."""

    tenant: str
    accounts: Accounts = _NO_LIMITS

    def charge(self, table: HostTable, spec: RequestSpec, grants: Iterable[Grant]) -> Amounts:
        return charge(self.accounts.tree, spec, grants, specs_of(table.hosts))

    def refusal(self, more: Mapping[str, int], less: Mapping[str, int] | None = None) -> OverQuota | None:
        net = {counter: amount - less.get(counter, 0) for counter, amount in more.items()} if less else more
        return self.accounts.refusal(self.tenant, net)

    def refusal_anywhere(self, table: HostTable, spec: RequestSpec) -> OverQuota | None:
        """A refusal if the request is over a limit whichever hosts it gets."""
        tree = self.accounts.tree
        if (refusal := self.refusal(as_written(tree, spec))) or not depends_on_hosts(tree, spec):
            return refusal
        possible = [fit.possible(table, member) for member in spec.members]
        hosts, refusal = np.any(possible, axis=0), self.refusal(self.least(table, spec))
        if refusal is None and (barred := list(self._barred(table, spec, None, instances=1))):
            left = ~np.any([each for each, _ in barred], axis=0)
            refusal = None if (hosts & left).any() else barred[0][1]
        return on_hosts(refusal, spec, int(hosts.sum())) if refusal and all(each.any() for each in possible) else None

    def least(self, table: HostTable, spec: RequestSpec) -> Amounts:
        """What the request counts for at least, by counter, on the hosts that it could get."""
        return self._bound(table, spec, least=True)

    def most(self, table: HostTable, spec: RequestSpec) -> Amounts:
        return self._bound(table, spec, least=False)

    def quota_mask(
        self,
        table: HostTable,
        spec: RequestSpec,
        others: FeasibilityMask = NO_MASK,
        less: Mapping[str, int] | None = None,
        instances: int | None = None,
    ) -> FeasibilityMask:
        """`others`, with hosts ruled out so that every placement on the rest is within the limits.

        With `instances`, only the classes that cannot take that many are ruled out.
        """
        if not depends_on_hosts(self.accounts.tree, spec):
            return others
        if not (barred := [hosts for hosts, _ in self._barred(table, spec, less, instances)]):
            return others
        allowed = ~np.any(barred, axis=0)
        if (smallest := self._smallest_hosts(table, spec, others, allowed, less)) is not None:
            allowed = smallest
        return replace(others, further=(*others.further, (QUOTA, allowed)))

    def hide_excess(self, snapshot: Snapshot, spec: RequestSpec) -> bool:
        """Leave each class only as much free room as the tenant may have, for a request that it can take part of.

        Says whether there was any to hide. The caller takes the change back.
        """
        table, tree, hidden = snapshot.table, self.accounts.tree, False
        for counter in sorted(
            {counter_of(resource_of(each), class_of(each)) for each in _binding(tree, spec) if class_of(each)}
        ):
            resource = resource_of(counter)
            members = [member for member in spec.members if resource in member.resources]
            left = self.accounts.left(self.tenant, counter, preemptible=spec.preemptible)
            if left is None or not members or left >= spec.demand[resource] or resource not in table.columns:
                continue
            hosts, free = table.labels.matching(tree.classes[class_of(counter)]), table.columns[resource].free
            slots = [fit.slots(table, member, fit.fitting(table, member) & hosts) for member in members]
            useful = sum(each * member.resources[resource] for each, member in zip(slots, members, strict=True))
            useful, step = np.minimum(useful, free), min(member.resources[resource] for member in members)
            for row in sorted(np.flatnonzero(useful).tolist(), key=lambda row: -useful[row]):
                kept = min(useful.item(row), left - left % step)
                usage, left, hidden = table.hosts[table.names[row]].usage, left - kept, True
                amounts = usage.amounts | {resource: usage.amounts.get(resource, 0) + free.item(row) - kept}
                snapshot.set_usage(table.names[row], structs.replace(usage, amounts=amounts))
        return hidden

    def _smallest_hosts(
        self,
        table: HostTable,
        spec: RequestSpec,
        others: FeasibilityMask,
        allowed: Mask,
        less: Mapping[str, int] | None,
    ) -> Mask | None:
        """For exclusive instances that too few `allowed` hosts can take: a mix of sizes within the limits, if any."""
        member = spec.members[0]
        if len(spec.members) > 1 or not member.exclusive:
            return None
        free = fit.fitting(table, member, with_admission(others, table, spec, member))
        if not np.count_nonzero(free & allowed) < member.count <= np.count_nonzero(free):
            return None
        rows, limited = np.flatnonzero(free), {resource_of(each) for each in _binding(self.accounts.tree, spec)}
        sizes = [table.columns[resource].capacity[rows] for resource in sorted(limited & table.columns.keys())]
        for size in sizes:
            names = [table.names[row] for row in rows[np.lexsort([*sizes, size])[: member.count]].tolist()]
            if not self.refusal(self.charge(table, spec, [Grant(name, 0, 1) for name in names]), less):
                return table.mask_of(names)
        return None

    def _bound(self, table: HostTable, spec: RequestSpec, *, least: bool) -> Amounts:
        tree, total = self.accounts.tree, dict[str, int]()
        for member in spec.members:
            hosts = fit.possible(table, member)
            inside = {text: table.labels.matching(where)[hosts] for text, where in tree.classes.items()}
            classes = [text for text, each in inside.items() if each.any() and (each.all() or not least)]
            costs = [cost for cost, _ in _costs(table, member, hosts)] or [member.resources]
            names = dict.fromkeys(name for cost in costs for name in cost)
            each = {name: (min if least else max)(cost.get(name, 0) for cost in costs) for name in names}
            _add(total, member, member.count, each, classes)
        return _with_kind(tree, spec, total)

    def _barred(
        self, table: HostTable, spec: RequestSpec, less: Mapping[str, int] | None, instances: int | None
    ) -> Iterator[tuple[Mask, OverQuota]]:
        """Sets of hosts on which the request could pass a limit, each with the refusal that it would get there."""
        tree, binding = self.accounts.tree, _binding(self.accounts.tree, spec)
        for text in sorted({class_of(counter) for counter in binding}):
            counters = [counter for counter in binding if class_of(counter) == text]
            if not text and not any(_varies(member, each) for member in spec.members for each in counters):
                continue
            inside = table.labels.matching(tree.classes[text]) if text else table.present
            options = [(each, _costs(table, each, fit.possible(table, each) & inside)) for each in spec.members]
            for cost, hosts in (option for _, own in options for option in own):
                total: Amounts = {}
                for member, own in options:
                    if any(cost is each for each, _ in own):
                        _add(total, member, instances if text and instances else member.count, cost, [text])
                    elif own and not (text and instances):
                        _add(total, member, member.count, _nearest(own, hosts), [text])
                total = _with_kind(tree, spec, total)
                if refusal := self.refusal({counter: total.get(counter, 0) for counter in counters}, less):
                    yield hosts, refusal


def on_hosts(refusal: OverQuota, spec: RequestSpec, hosts: int) -> OverQuota:
    """The refusal for a request that is within its limits as it was written, but not on these hosts."""
    detail = refusal.detail
    if any(each.exclusive for each in spec.members):
        detail += ", as an exclusive instance counts as its whole host"
    elif refusal.facts["resource"] == "cpu" and PINNED_CPU in spec.demand:
        detail += f", as {PINNED_CPU} counts as cpu too"
    elif any(_varies(each, refusal.facts["resource"]) for each in spec.members):
        detail += ", as GPU memory counts as that share of a device, and a share as that much memory"
    return OverQuota(detail, **refusal.facts | {"reasons": {QUOTA: hosts}})


def _binding(tree: TenantTree, spec: RequestSpec) -> list[str]:
    """The counters that may hold this request back."""
    limited = tree.limited(spec.tenant)
    return [counter for counter in limited if not (spec.preemptible and is_non_preemptible(counter))]


def _varies(member: Member, counter: str) -> bool:
    """Whether an instance may count for more of that resource than it asks for."""
    if member.exclusive:
        return True
    resource = resource_of(counter)
    if resource == "cpu":
        return PINNED_CPU in member.resources
    return GPU in member.resources and (resource == GPU_MEMORY or (resource == GPU and GPU_MEMORY in member.resources))


def _on_host(member: Member, host: HostSpec | None) -> Amounts:
    """What one instance counts for there. Rounding down lets three thirds make one device."""
    amounts = member.resources
    if host and member.exclusive:
        return _with_pinned(amounts | host.capacity)
    amounts = _with_pinned(amounts)
    if not (host and GPU in amounts and (size := host.device_memory)):
        return amounts
    share, memory = amounts[GPU], amounts.get(GPU_MEMORY, 0)
    return amounts | {GPU: max(share, memory * WHOLE // size), GPU_MEMORY: max(memory, share * size // WHOLE)}


def _with_pinned(amounts: Amounts) -> Amounts:
    return amounts | {"cpu": amounts.get("cpu", 0) + amounts[PINNED_CPU]} if PINNED_CPU in amounts else amounts


def _costs(table: HostTable, member: Member, hosts: Mask) -> list[tuple[Amounts, Mask]]:
    """These hosts, grouped by what an instance counts for on them."""
    kinds = table.device_size if GPU in member.resources else np.zeros_like(table.device_size)
    if member.exclusive and table.columns:
        capacities = np.array([column.capacity for column in table.columns.values()])
        kinds = np.unique(capacities, axis=1, return_inverse=True)[1].reshape(-1)
    groups = (hosts & (kinds == kind) for kind in np.unique(kinds[hosts]).tolist())
    return [(dict(_on_host(member, table.hosts[table.names[int(each.argmax())]].spec)), each) for each in groups]


def _nearest(costs: list[tuple[Amounts, Mask]], hosts: Mask) -> Amounts:
    """What another member counts for on these hosts, or if it can have none of them, the least that it can."""
    there = [cost for cost, own in costs if (own & hosts).any()]
    among, pick = (there, max) if there else ([cost for cost, _ in costs], min)
    return {name: pick(cost.get(name, 0) for cost in among) for cost in among for name in cost}


def _add(total: Amounts, member: Member, count: int, each: Amounts, classes: Iterable[str]) -> None:
    for resource, amount in (*each.items(), *member.shared.items()):
        total[resource] = total.get(resource, 0) + amount * count
    for text in filter(None, classes):
        for resource, amount in each.items():
            counter = counter_of(resource, text)
            total[counter] = total.get(counter, 0) + amount * count


def _with_kind(tree: TenantTree, spec: RequestSpec, total: Amounts) -> Amounts:
    """With the counters for work that is not preemptible."""
    if spec.preemptible or not tree.guaranteed:
        return total
    return total | {non_preemptible(counter): amount for counter, amount in total.items() if counter in tree.guaranteed}
