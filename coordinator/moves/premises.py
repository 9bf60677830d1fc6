"""What a choice of targets rests on, apart from room, which booking checks. The scene may have been out of date."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.shared_ledger import Shared
from scheduler.draft import Draft
from scheduler.errors import NoFit
from scheduler.hosts import Host, HostSpec
from scheduler.requests import RequestRecord
from scheduler.shared import Group, PoolSpec


@dataclass(frozen=True)
class Premises:
    old: RequestRecord
    new: RequestRecord
    hosts: Mapping[str, HostSpec]
    pools: Mapping[str, PoolSpec]
    groups: Mapping[str, Group]
    """Without this request."""
    config: int
    now: float
    heeds_reservation: bool

    async def check(self, hosts: Mapping[str, Host], shared: Shared) -> None:
        if any(name not in hosts or hosts[name].spec.labels != spec.labels for name, spec in self.hosts.items()):
            raise NoFit("a host's labels have changed")
        if any(name not in shared.pools or shared.pools[name].spec != spec for name, spec in self.pools.items()):
            raise NoFit("a pool has changed")
        if shared.groups_of(self.old.spec) != self.groups:
            raise NoFit("a group has changed")

    def guard(self, draft: Draft) -> None:
        if draft.rules.config != self.config:
            raise NoFit("the policies may have changed")
        reservation = draft.rules.reservation if self.heeds_reservation else None
        if reservation and reservation.binds(self.old.spec, self.now):
            arrivals = _by_host(self.new) - _by_host(self.old)
            if not arrivals.keys().isdisjoint(reservation.hosts):
                raise NoFit("the room has been reserved")


def _by_host(record: RequestRecord) -> Counter[str]:
    return Counter(grant.host for grant in record.debits for _ in range(grant.count))
