"""Quotas have no stored counters. The coordinator admits a capped tenant's growth one request at a time.

Shards place nothing for such a tenant, the rules' version stops what was decided before the cap, and the epoch stops
an earlier coordinator. Releases only lower the use, so they need no turn.
"""

from collections.abc import Mapping

from coordinator.context import Context
from coordinator.office.service import Office
from scheduler.charges import Headroom, charge, depends_on_hosts, device_sizes, held, on_hosts
from scheduler.draft import Draft
from scheduler.errors import NoFit
from scheduler.hosts import Host
from scheduler.loading import read_hosts
from scheduler.requests import Grant, RequestRecord, RequestSpec, hosts_of
from scheduler.tenants import tenant_in


class Allowance:
    """A tenant's quota, as it stood when one attempt began."""

    def __init__(self, context: Context, office: Office, tenant: str) -> None:
        self._office = office
        self._store = context.store
        self._tenant = tenant
        self._quota = tenant_in(context.shard.slice.config, tenant).quota

    @property
    def capped(self) -> bool:
        return bool(self._quota)

    @property
    def headroom(self) -> Headroom:
        return Headroom(self._tenant, self._quota, self._office.roster.used.get(self._tenant, {}))

    async def require(self, more: Mapping[str, int], less: Mapping[str, int] | None = None) -> None:
        """Raises `OverQuota`. It binds only if the ledger's lock is held from here to the commit."""
        if self._quota:
            await self._office.catch_up()
            if refusal := self.headroom.refusal(more, less):
                raise refusal

    async def require_grants(
        self, spec: RequestSpec, grants: tuple[Grant, ...], hosts: Mapping[str, Host] | None = None
    ) -> None:
        """`require`, for a new placement. Without `hosts`, they are read if they matter."""
        await self.require(spec.demand)
        if depends_on_hosts(self._quota, spec):
            hosts = hosts or await read_hosts(self._store, hosts_of(grants))
            if refusal := self.headroom.refusal(charge(spec, grants, device_sizes(hosts))):
                raise on_hosts(refusal, len(hosts_of(grants)))

    async def require_change(self, old: RequestRecord | None, new: RequestRecord, hosts: Mapping[str, Host]) -> None:
        """`require`, for what a request gains by this change."""
        if self._quota:
            size = device_sizes(hosts)
            await self.require(held(new, size), held(old, size) if old else None)

    def guard(self, draft: Draft) -> None:
        if tenant_in(draft.config, self._tenant).quota != self._quota:
            raise NoFit("the quota has changed")
