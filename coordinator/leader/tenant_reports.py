"""What the leader can tell of tenants: their use, their guarantees as they stand, and how much more they may have."""

from msgspec import Struct

from coordinator.context import Context
from coordinator.leader.state import LeaderState
from ring.link import Method
from scheduler.model.amounts import Amounts
from scheduler.model.past_use import PastUses
from scheduler.model.tenants import resource_of, tenant_tree
from scheduler.placement.accounts import Accounts, capacity_of


class TenantStanding(Struct, frozen=True):
    """Its use counts that of the tenants below it."""

    used: Amounts
    """By counter, like the next."""
    guarantee: Amounts
    """After any shrinking."""
    past_use: Amounts
    left: Amounts
    """How much more it may have, of each resource in which something limits it."""
    left_if_preemptible: Amounts


class _Names(Struct, frozen=True):
    tenants: list[str]


class _Standings(Struct, frozen=True):
    by_tenant: dict[str, TenantStanding]


_STANDINGS = Method("tenant_standings", _Names, _Standings)


class TenantReports:
    def __init__(self, context: Context, leader: LeaderState, past: PastUses) -> None:
        self._context = context
        self._leader = leader
        self._past = past
        context.link.serve(_STANDINGS, self._serve)

    async def standings(self, tenants: list[str]) -> dict[str, TenantStanding]:
        """Through any replica."""
        context = self._context
        if not tenants:
            return {}
        answer = await context.persist(
            lambda ring: context.link.call(ring.coordinator, _STANDINGS, _Names(tenants)), context.set_seconds
        )
        return answer.by_tenant

    async def _serve(self, asked: _Names) -> _Standings:
        await self._leader.catch_up(read_only=True)
        tree, capacities = tenant_tree(self._context.shard.slice.config), {}
        if tree.guaranteed:  # Nothing else needs the hosts.
            async with self._leader.snapshot(fresh=False) as snapshot:
                capacities = dict(zip(tree.guaranteed, map(capacity_of(snapshot, tree), tree.guaranteed), strict=True))
        accounts = Accounts(tree, capacities.__getitem__, self._leader.requests.used)
        return _Standings({tenant: self._standing(accounts, tenant) for tenant in asked.tenants})

    def _standing(self, accounts: Accounts, tenant: str) -> TenantStanding:
        tree, now, past = accounts.tree, self._context.world.wall_time(), dict[str, float]()
        for name in tree.families.get(tenant, (tenant,)):
            for resource, mean in self._past.of(name, now).items():
                past[resource] = past.get(resource, 0.0) + mean

        def left(*, preemptible: bool) -> Amounts:
            resources = sorted({resource_of(counter) for counter in tree.limited(tenant)})
            limits = {each: accounts.left(tenant, each, preemptible=preemptible) for each in resources}
            return {resource: amount for resource, amount in limits.items() if amount is not None}

        return TenantStanding(
            dict(+accounts.totals(tenant)),
            {counter: accounts.guarantee(tenant, counter) for counter in tree.guarantees.get(tenant, ())},
            {resource: round(mean) for resource, mean in past.items() if round(mean)},
            left(preemptible=False),
            left(preemptible=True),
        )
