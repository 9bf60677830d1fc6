"""Quota admission. Use has no stored counter: the leader adds it up from the requests, and hands out tickets for more.

Invariant: a tenant's use as the leader last saw it, plus its outstanding tickets, is never less than its real use; and
so for the sums over a parent's tenants. Where a quota or a guarantee limits a counter, `validate` lets it grow only by
a ticket, which is bound to the epoch, the config and a claim, and a claim lands at most once. A ticket ends when the
leader sees its claim used or voided, or when a definite failure returns it. Time alone never ends one.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from msgspec import structs

from coordinator import calls
from coordinator.context import Context
from coordinator.leader.state import LeaderState
from ring.errors import Unavailable, Unreachable
from ring.hashring import Ring
from ring.store import Node
from ring.tasks import Signal
from scheduler.model.amounts import Amounts
from scheduler.model.errors import OverQuota
from scheduler.model.records import Claim, Entry, Rules
from scheduler.model.requests import RequestSpec
from scheduler.model.tenants import TenantTree, tenant_tree
from scheduler.placement.accounts import Accounts, ByTenant, accounts_of, capacity_of
from scheduler.placement.charges import Headroom, as_written, counts_by_host, held, on_hosts
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.plan import Plan, Ticket
from scheduler.plan.validate import quota_growth
from scheduler.shard.draft import Draft

_WAIT_SECONDS = 0.02
_VOID_AFTER_SECONDS = 3.0
"""A ticket that is in the way for this long has most likely been lost with a replica or a message."""
_CAPACITY_SECONDS = 1.0
"""Work that ends on a cordoned host lowers the capacity, though no host changes."""


@dataclass(frozen=True, slots=True)
class _Issued:
    ticket: Ticket
    key: str
    claim: Claim
    epoch: int
    at: float


class Tickets:
    """The outstanding quota tickets. Each lets one claim add to its tenant's use."""

    def __init__(self, context: Context, leader: LeaderState) -> None:
        self._context = context
        self._leader = leader
        self._numbers = itertools.count()
        self._issued: dict[int, _Issued] = {}
        self._by_key: dict[str, list[_Issued]] = {}
        self._outstanding: dict[str, Counter[str]] = {}
        """By tenant."""
        self._ended = Signal()
        self._capacity: Amounts = {}
        """Of each guaranteed counter."""
        self._capacity_until = -math.inf
        leader.entry_observers.append(self._note)
        leader.node_observers.append(self._observe)
        leader.on_caught_up.append(self._end_void)
        context.link.serve(calls.TICKET, self._serve)
        context.link.serve(calls.RETURN_TICKET, self._take_back)

    def headroom(self, tenant: str, snapshot: Snapshot) -> Headroom:
        """By committed use alone, as the leader last saw it."""
        return Headroom(tenant, accounts_of(snapshot, self._context.shard.slice.config, self._leader.requests.used))

    async def require(self, spec: RequestSpec) -> None:
        """Raises `OverQuota` if committed use leaves no room for the request as it is written."""
        await self._require(spec.tenant, as_written(self._tree, spec), {})

    async def check(self, plan: Plan) -> None:
        """`require`, for a dry run of the plan."""
        try:
            await self._require(plan.tenant, *await self._growth(plan))
        except OverQuota as refusal:
            raise self._explained(refusal, plan) from None

    async def offer(self, ring: Ring, plan: Plan) -> Plan | None:
        """The plan, with a ticket if it needs one. None if only other tickets are in the way. Raises `OverQuota`."""
        growth, evicted = await self._growth(plan)
        if not growth:
            return plan
        last = plan.changes[-1]
        try:
            ticket = await self.issue(ring, plan.tenant, last.key, last.claim, growth, evicted)
        except OverQuota as refusal:
            raise self._explained(refusal, plan) from None
        return structs.replace(plan, ticket=ticket) if ticket else None

    async def take(self, ring: Ring, plan: Plan) -> Plan:
        """As `offer`, but waits for the tickets that are in the way."""
        while (ticketed := await self.offer(ring, plan)) is None:
            await self.wait(ring, plan.tenant)
        return ticketed

    async def issue(
        self, ring: Ring, tenant: str, key: str, claim: Claim, amounts: Amounts, evicted: ByTenant | None = None
    ) -> Ticket | None:
        """None if only other tickets are in the way. Only committed use, freshly counted, justifies `OverQuota`.

        `evicted` is what other tenants lose in the same plan, in negative amounts.
        """
        leader, caught_up = self._leader, False
        while True:
            await self._read_capacity(again=caught_up)
            config = self._context.shard.slice.rules.config
            known = self._capacity.keys() >= self._tree.guaranteed.keys()
            if known and leader.follows(self._context.ring_at(ring.epoch).epoch, config):
                layers = [evicted] if evicted else []
                twins = (each.ticket for each in self._by_key.get(key, ()) if each.claim == claim)  # Only one can land.
                undone = [{tenant: {name: -amount for name, amount in twin.amounts.items()}} for twin in twins]
                if not self._accounts(*layers).with_tickets(self._outstanding, *undone).refusal(tenant, amounts):
                    return self._issue(Ticket(tenant, next(self._numbers), config, amounts), key, claim, ring.epoch)
                if caught_up:
                    if refusal := self._accounts(*layers).refusal(tenant, amounts):
                        raise refusal
                    return None
            await leader.catch_up()
            caught_up = True

    async def wait(self, ring: Ring, tenant: str) -> None:
        """Until a ticket in the tenant's way may have ended. A claim that stays open for too long is voided."""
        overdue = self._context.world.now() - _VOID_AFTER_SECONDS
        old = (each for each in self._issued.values() if each.at < overdue)
        lost = [each.claim.sweep for each in old if self._tree.competitors([each.ticket.tenant], [tenant])]

        def void_claims(draft: Draft) -> None:
            if draft.rules.sweep <= max(lost):
                draft.change_rules(structs.replace(draft.rules, sweep=draft.rules.sweep + 1))

        if lost:
            await self._context.shard.submit(void_claims, ring.epoch)
        else:
            await self._ended.wait(_WAIT_SECONDS)

    def give_back(self, ticket: Ticket) -> None:
        """After a failure that is known to have written nothing."""
        if (issued := self._issued.get(ticket.number)) and issued.ticket == ticket:
            self._end(issued)

    async def _serve(self, request: calls.TicketRequest) -> Ticket:
        ring = self._context.ring_at(request.epoch)
        try:
            while not (ticket := await self.issue(ring, request.tenant, request.key, request.claim, request.amounts)):
                await self.wait(ring, request.tenant)
        except Unavailable as error:  # Nothing of the request has been written.
            raise error if isinstance(error, Unreachable) else Unreachable(error.detail) from None
        return ticket

    async def _take_back(self, returned: calls.ReturnedTicket) -> calls.Done:
        issued = self._issued.get(returned.ticket.number)
        if issued and issued.epoch == returned.epoch:
            self.give_back(returned.ticket)
        return calls.Done()

    @property
    def _tree(self) -> TenantTree:
        return tenant_tree(self._context.shard.slice.config)

    def _accounts(self, *layers: ByTenant) -> Accounts:
        return Accounts(self._tree, lambda counter: self._capacity.get(counter, 0), self._leader.requests.used, *layers)

    async def _read_capacity(self, *, again: bool) -> None:
        """Only guarantees need it."""
        if self._tree.guaranteed and (again or self._context.world.now() >= self._capacity_until):
            async with self._leader.snapshot(fresh=False) as snapshot:
                capacity = capacity_of(snapshot, self._tree)
                self._capacity = {counter: capacity(counter) for counter in self._tree.guaranteed}
                self._capacity_until = self._context.world.now() + _CAPACITY_SECONDS

    def _note(self, entry: Entry) -> None:
        if entry.hosts or entry.pools or entry.config:
            self._capacity_until = -math.inf

    async def _require(self, tenant: str, amounts: Amounts, evicted: ByTenant) -> None:
        if not self._tree.limited(tenant).isdisjoint(amounts):
            await self._leader.catch_up()
            await self._read_capacity(again=True)
            if refusal := self._accounts(evicted).refusal(tenant, amounts):
                raise refusal

    async def _growth(self, plan: Plan) -> tuple[Amounts, ByTenant]:
        """What the plan adds to its tenant's limited counters, and what it takes from other tenants."""
        tree = self._tree
        if not tree.limited(plan.tenant) or plan.config is None or plan.adopts:
            return {}, {}
        by_host = (each for each in plan.booked if any(counts_by_host(tree, member) for member in each.spec.members))
        hosts = await self._leader.host_specs(name for each in by_host for name in each.hosts)
        evicted: dict[str, Counter[str]] = {}
        for _, _, old, new in plan.changes:
            if old and old.spec.tenant != plan.tenant and not (new and new.grants):
                evicted.setdefault(old.spec.tenant, Counter()).subtract(held(tree, old, hosts))
        return quota_growth(plan, tree, hosts), evicted

    def _explained(self, refusal: OverQuota, plan: Plan) -> OverQuota:
        _, _, old, new = plan.changes[-1]
        starts = new and not (old and old.grants)
        if new and starts and not self._accounts().refusal(plan.tenant, as_written(self._tree, new.spec)):
            return on_hosts(refusal, new.spec, len(new.hosts))
        return refusal

    def _issue(self, ticket: Ticket, key: str, claim: Claim, epoch: int) -> Ticket:
        issued = self._issued[ticket.number] = _Issued(ticket, key, claim, epoch, self._context.world.now())
        self._by_key.setdefault(key, []).append(issued)
        self._outstanding.setdefault(ticket.tenant, Counter()).update(ticket.amounts)
        return ticket

    def _end(self, issued: _Issued) -> None:
        ticket = issued.ticket
        del self._issued[ticket.number]
        self._by_key[issued.key].remove(issued)
        if not self._by_key[issued.key]:
            del self._by_key[issued.key]
        self._outstanding[ticket.tenant].subtract(ticket.amounts)
        if not any(self._outstanding[ticket.tenant].values()):
            del self._outstanding[ticket.tenant]
        self._ended.fire()

    def _observe(self, key: str, node: Node | None, sweep: int) -> None:
        """The leader has just counted this node. Versions start again after a sweep, so later claims stay open."""
        for issued in list(self._by_key.get(key, ())) if node else ():
            claim = issued.claim
            if node and claim.sweep <= sweep and (claim.version is None or node.version > claim.version):
                self._end(issued)

    def _end_void(self, epoch: int, rules: Rules) -> None:
        """The leader has counted all that landed before these rules, and nothing older can land under them."""
        for issued in list(self._issued.values()):
            if issued.epoch < epoch or issued.ticket.config < rules.config or issued.claim.sweep < rules.sweep:
                self._end(issued)
