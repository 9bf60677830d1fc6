"""Quota charges. Work is charged for the room that it keeps from others, which depends on its hosts.

GPU memory counts as that share of a device, and a share or a whole device as that much GPU memory.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from scheduler.model.amounts import GPU, GPU_MEMORY, WHOLE, Amounts
from scheduler.model.config import over_quota
from scheduler.model.errors import OverQuota
from scheduler.model.hosts import Host
from scheduler.model.requests import Grant, Member, RequestRecord, RequestSpec
from scheduler.placement import fit
from scheduler.placement.fit import NO_MASK, FeasibilityMask
from scheduler.placement.table import HostTable

QUOTA = "quota"
"""The reason for a host on which a request would count for more than its quota has left."""

DeviceSize = Callable[[str], int]
"""The memory of each device of a host, by the host's name; 0 if it describes none."""


def device_sizes(hosts: Mapping[str, Host]) -> DeviceSize:
    return lambda name: hosts[name].spec.device_memory if name in hosts else 0


def charge(spec: RequestSpec, grants: Iterable[Grant], size: DeviceSize) -> Amounts:
    """What these instances count for, on their hosts."""
    members = ((spec.members[grant.member], grant) for grant in grants)
    return _total((each, grant.count, size(grant.host) if GPU in each.resources else 0) for each, grant in members)


def held(record: RequestRecord, size: DeviceSize) -> Amounts:
    """What a request counts for. An instance that is moving counts once, for the more costly of its two places."""
    total = charge(record.spec, record.unfinished if record.jobs else record.grants, size)
    if record.moves and GPU in total:
        hosts: dict[int, list[str]] = {}
        for grant in record.grants:
            hosts.setdefault(grant.member, []).extend([grant.host] * grant.count)
        for move in record.moves:
            source = charge(record.spec, [Grant(hosts[move.member][move.index], move.member, 1)], size)
            for resource, amount in charge(record.spec, [move.target], size).items():
                total[resource] = total.get(resource, 0) + max(amount - source.get(resource, 0), 0)
    return total


def depends_on_hosts(quota: Amounts, spec: RequestSpec) -> bool:
    """Whether the choice of hosts can take a request past this quota."""
    return (GPU in quota or GPU_MEMORY in quota) and any(GPU in member.resources for member in spec.members)


@dataclass(frozen=True)
class Headroom:
    """A tenant's quota, and what it uses of it."""

    tenant: str
    quota: Amounts
    used: Mapping[str, int]

    def refusal(self, more: Mapping[str, int], less: Mapping[str, int] | None = None) -> OverQuota | None:
        net = {resource: amount - (less or {}).get(resource, 0) for resource, amount in more.items()}
        return over_quota(self.tenant, self.quota, self.used, net)

    def refusal_anywhere(self, table: HostTable, spec: RequestSpec) -> OverQuota | None:
        """A refusal if the request is over the quota whichever hosts it gets."""
        if refusal := self.refusal(spec.demand):
            return refusal
        refusals = list(self._by_size(table, spec, None).values())
        if not (refusals and all(refusals)):
            return None
        assert refusals[0]
        hosts = np.any([fit.possible(table, each) for each in spec.members if GPU in each.resources], axis=0)
        return on_hosts(refusals[0], int(hosts.sum()))

    def reservation_mask(
        self,
        table: HostTable,
        spec: RequestSpec,
        others: FeasibilityMask = NO_MASK,
        less: Mapping[str, int] | None = None,
    ) -> FeasibilityMask:
        """`others`, with hosts ruled out so that every placement on the rest is within the quota."""
        barred = [size for size, refusal in self._by_size(table, spec, less).items() if size and refusal]
        if not barred:
            return others
        return replace(others, further=(*others.further, (QUOTA, ~np.isin(table.device_size, barred))))

    def _by_size(
        self, table: HostTable, spec: RequestSpec, less: Mapping[str, int] | None
    ) -> dict[int, OverQuota | None]:
        """For each size of device, the verdict if every member got the nearest to it that it can have."""
        if not depends_on_hosts(self.quota, spec):
            return {}
        members = [member for member in spec.members if GPU in member.resources]
        sizes = [np.unique(table.device_size[fit.possible(table, member)]).tolist() for member in members]
        if not all(sizes):
            return {}
        verdicts = {}
        for size in sorted(set().union(*sizes)):
            total = _total(
                (member, member.count, min(max(size, own[0]), own[-1]))
                for member, own in zip(members, sizes, strict=True)
            )
            verdicts[size] = self.refusal({name: total.get(name, 0) for name in (GPU, GPU_MEMORY)}, less)
        return verdicts


def on_hosts(refusal: OverQuota, hosts: int) -> OverQuota:
    """The refusal for a request that is within its quota as it was written, but not on these hosts."""
    detail = f"{refusal.detail}, as GPU memory counts as that share of a device, and a share as that much memory"
    return OverQuota(detail, **refusal.facts | {"reasons": {QUOTA: hosts}})


def _total(instances: Iterable[tuple[Member, int, int]]) -> Amounts:
    """For members, each with a count and a size of device. Rounding down lets three thirds make one device."""
    total = Counter[str]()
    for member, count, size in instances:
        amounts = member.resources
        if size:
            share, memory = amounts[GPU], amounts.get(GPU_MEMORY, 0)
            amounts = amounts | {
                GPU: max(share, memory * WHOLE // size),
                GPU_MEMORY: max(memory, share * size // WHOLE),
            }
        for resource, amount in (*amounts.items(), *member.shared.items()):
            total[resource] += amount * count
    return dict(total)
