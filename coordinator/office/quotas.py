"""Quotas have no stored counters. The coordinator admits a capped tenant's growth one request at a time.

Shards place nothing for such a tenant, the rules' version stops what was decided before the cap, and the epoch stops
an earlier coordinator. Releases only lower the use, so they need no turn.
"""

from collections.abc import Mapping

from coordinator.context import Context
from coordinator.office.service import Office
from scheduler.draft import Draft
from scheduler.errors import NoFit
from scheduler.tenants import over_quota, tenant_in


class Allowance:
    """A tenant's quota, as it stood when one attempt began."""

    def __init__(self, context: Context, office: Office, tenant: str) -> None:
        self._office = office
        self._tenant = tenant
        self._quota = tenant_in(context.shard.slice.config, tenant).quota

    @property
    def capped(self) -> bool:
        return bool(self._quota)

    async def require(self, more: Mapping[str, int], less: Mapping[str, int] | None = None) -> None:
        """Raises `OverQuota`. It binds only if the ledger's lock is held from here to the commit."""
        if self._quota:
            await self._office.catch_up()
            net = {resource: amount - (less or {}).get(resource, 0) for resource, amount in more.items()}
            if refusal := over_quota(self._tenant, self._quota, self._office.roster.used.get(self._tenant, {}), net):
                raise refusal

    def guard(self, draft: Draft) -> None:
        if tenant_in(draft.config, self._tenant).quota != self._quota:
            raise NoFit("the quota has changed")
