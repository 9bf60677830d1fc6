"""The cross-shard scheduler: on the leader, places what no single shard can decide, in one transaction or not at all.

A request goes to the batch scheduler first. If that finds no place, the shards' offers are joined into one problem.
Invariant: a refusal rests on a fenced offer from every shard.
"""

import asyncio
import contextlib

from msgspec import structs

from coordinator import calls
from coordinator.commit.applier import Applier, TicketsInTheWay
from coordinator.commit.holding import HOLD_SECONDS, Holding
from coordinator.context import Context
from coordinator.leader.batches import Batches
from coordinator.leader.quotas import Tickets
from coordinator.leader.state import LeaderState
from coordinator.policy.chain import Chain
from ring.errors import Unavailable, Unreachable
from ring.hashring import Ring
from scheduler.model.errors import Conflicted, NoFit, NoRoom
from scheduler.model.requests import Grant, RequestSpec
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.place import PlacementResult, place_on_offers, search
from scheduler.placement.policy_result import PolicyResult
from scheduler.solver.problem import Runner

_BATCH_TRIES = 4
_OPTIMISTIC_TRIES = 2
_SOLUTIONS_KEPT = 16


class CrossShardScheduler:
    """Places one request across shards: in a batch if it can, and otherwise from every shard's offers."""

    def __init__(
        self, context: Context, leader: LeaderState, applier: Applier, tickets: Tickets, solver: Runner, chain: Chain
    ) -> None:
        self._context = context
        self._leader = leader
        self._applier = applier
        self._tickets = tickets
        self._solver = solver
        self._chain, self._policies = chain, chain.in_force
        self.batches = Batches(context, leader, applier, tickets, chain.in_force)
        self._searched: dict[str, tuple[PolicyResult | None, PlacementResult]] = {}
        """By uid. A sweep during a search voids the claim, and the next attempt should not search again."""
        context.link.serve(calls.COORDINATE, self._coordinate)
        context.link.serve(calls.PLACEMENT_CONTEXT, self._placement_context)

    async def _coordinate(self, attempt: calls.Attempt) -> calls.Granted:
        try:
            async with asyncio.timeout(self._context.set_seconds):
                return calls.Granted(await self._place(attempt))
        except TimeoutError:
            raise Unavailable("the coordinator is too busy") from None

    async def _place(self, attempt: calls.Attempt) -> tuple[Grant, ...]:
        order = attempt.order
        policy_result, searched = self._searched.pop(order.uid, (None, None))
        if searched and policy_result == order.policy_result:
            with contextlib.suppress(NoFit):
                return await self._commit(attempt, searched)
        if order.dry_run:
            await self._context.shard.barrier()  # No commit will show that the quota was stale.
        elif grants := await self._in_a_batch(attempt):
            return grants
        await self._tickets.require(order.spec)
        while True:
            for _ in range(_OPTIMISTIC_TRIES):
                with contextlib.suppress(NoFit):
                    return await self._solve_then_hold(attempt)
            with contextlib.suppress(NoFit):
                return await self._hold_then_solve(attempt)

    async def _in_a_batch(self, attempt: calls.Attempt) -> tuple[Grant, ...]:
        order, ring = attempt.order, self._ring(attempt)
        policy_result = order.policy_result or PolicyResult()
        if not policy_result.empty:
            try:
                policy_result = await self._chain.gathering.filled_in(ring, order.spec, policy_result)
            except Unavailable:  # The offers do without a silent shard where they can.
                return ()
        for number in range(_BATCH_TRIES):
            try:
                return await self.batches.place(attempt, policy_result, again=number > 0)
            except TicketsInTheWay:
                await self._tickets.wait(ring, order.spec.tenant)
            except NoFit:
                continue
        return ()

    async def _solve_then_hold(self, attempt: calls.Attempt) -> tuple[Grant, ...]:
        result, silence = await self._collect_offers(attempt)
        result = await self._search(attempt, result)
        if result.refusal:
            raise silence or result.refusal
        try:
            return await self._commit(attempt, result)
        except Conflicted:
            if len(self._searched) == _SOLUTIONS_KEPT:
                del self._searched[next(iter(self._searched))]
            self._searched[attempt.order.uid] = attempt.order.policy_result, result
            raise

    async def _hold_then_solve(self, attempt: calls.Attempt) -> tuple[Grant, ...]:
        """Holding every candidate stops a stream of plain requests from taking the room again and again."""
        result, silence = await self._collect_offers(attempt)
        if result.builder is None:
            raise silence or result.refusal or NoFit()
        holding = Holding(self._context, self._ring(attempt), seconds=self._budget(attempt) + HOLD_SECONDS)
        with holding, self.batches.avoiding(result.builder.hosts):
            await holding.take(result.builder.hosts)
            result, silence = await self._collect_offers(attempt, within=holding.id)
            result = await self._search(attempt, result)
            if isinstance(result.refusal, NoRoom):
                raise NoFit("the held hosts are not the whole cluster, so this proves nothing")
            if result.refusal:
                raise silence or result.refusal
            return await self._commit(attempt, result, holding)

    async def _collect_offers(
        self, attempt: calls.Attempt, within: str = ""
    ) -> tuple[PlacementResult, Unreachable | None]:
        """Also why a shard gave no offer: then a placement may stand, but no refusal. `within` names a hold."""
        order, ring = attempt.order, self._ring(attempt)
        try:
            placement = await placement_context(self._context, ring, order.spec, order.policy_result or PolicyResult())
            placement = structs.replace(placement, uncordoned=attempt.assume.uncordoned)
            inquiry = calls.Inquiry(ring.epoch, order.spec, order.dry_run, within, placement)
            offers, silence = await self._context.ask_all(ring.members, calls.OFFER, inquiry)
            if silence and not (offers and order.spec.plain):  # Rules and wishes are about the whole cluster.
                raise silence
        except Unavailable as error:  # Nothing has been written.
            raise error if isinstance(error, Unreachable) else Unreachable(error.detail) from None
        result = place_on_offers(order.spec, placement, list(offers.values()), best=True)
        return result, Unreachable(silence.detail) if silence else None

    async def _placement_context(self, inquiry: calls.Inquiry) -> PlacementContext:
        self._context.ring_at(inquiry.epoch)
        async with self._leader.snapshot() as snapshot:
            if reservation := self._context.shard.slice.rules.binding(inquiry.spec, self._context.world.wall_time()):
                snapshot.fill_pools(reservation.pools)
            placement_context = snapshot.placement_context(inquiry.spec)
            return structs.replace(placement_context, standing=[each.copy() for each in placement_context.standing])

    async def _search(self, attempt: calls.Attempt, result: PlacementResult) -> PlacementResult:
        order = attempt.order
        if result.undecided and not order.dry_run:
            _, claim = await self._context.look_up(order.spec.key, fresh=False)
            if claim.version != order.claim.version:
                raise Conflicted("the id has been used; no search is needed to say so")
        return await search(result, self._solver, self._budget(attempt))

    async def _commit(
        self, attempt: calls.Attempt, result: PlacementResult, holding: Holding | None = None
    ) -> tuple[Grant, ...]:
        """Raises `NoFit` if the placement does not hold for the cluster as it is now."""
        plan = attempt.order.plan(result.grants, self._policies.config, result.counted)
        if attempt.order.dry_run:
            await self._tickets.check(plan)
        else:
            self._policies.require(attempt.order.policy_result)
            await self._applier.apply(self._ring(attempt), plan, holding)
        return result.grants

    def _ring(self, attempt: calls.Attempt) -> Ring:
        return self._context.ring_at(attempt.epoch)

    def _budget(self, attempt: calls.Attempt) -> float:
        return min(self._context.solve_seconds, attempt.assume.seconds or self._context.solve_seconds)


async def placement_context(
    context: Context, ring: Ring, spec: RequestSpec, policy_result: PolicyResult
) -> PlacementContext:
    """A request's pools and groups as the leader has them now. Raises `GroupConflict`."""
    if not spec.shares_records:
        return PlacementContext(policy_result=policy_result)
    shared = await context.link.call(ring.coordinator, calls.PLACEMENT_CONTEXT, calls.Inquiry(ring.epoch, spec))
    return structs.replace(shared, policy_result=policy_result)
