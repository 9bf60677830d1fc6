"""The coordinator: place what no single shard can decide, in one transaction or not at all."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from coordinator import calls
from coordinator.canvass import Canvass
from coordinator.checker import violations
from coordinator.context import Context
from coordinator.holding import HOLD_SECONDS, Holding
from coordinator.market import Market
from coordinator.office.quotas import Allowance
from coordinator.office.service import Office
from coordinator.policy.in_force import InForce
from coordinator.shared_ledger import Shared, SharedLedger, pools_of
from coordinator.solver.problem import Impossible, OutOfTime, Runner, Solved, Verdict
from coordinator.solver.stages import make_do, quick
from ring.errors import Unavailable
from ring.hashring import Ring
from scheduler.booking import book
from scheduler.decisions import Order
from scheduler.draft import Draft
from scheduler.errors import Conflicted, NoFit
from scheduler.records import Entry, request_path
from scheduler.requests import Grant, hosts_of
from scheduler.screening import Screening
from scheduler.shared import Group

log = logging.getLogger(__name__)

_OPTIMISTIC_TRIES = 2
_SOLUTIONS_KEPT = 16


@dataclass(frozen=True)
class _Solution:
    grants: tuple[Grant, ...]
    market: Market
    groups: Mapping[str, Group]


class Coordinator:
    def __init__(
        self, context: Context, ledger: SharedLedger, solver: Runner, office: Office, policies: InForce
    ) -> None:
        self._policies = policies
        self._office = office
        self._context = context
        self._ledger = ledger
        self._solver = solver
        self._turn = asyncio.Lock()
        """Rivals would only choose the same hosts, and all but one lose. A search does not hold it."""
        self._searched: dict[str, _Solution] = {}
        """By uid. A sweep during a search voids the claim, and the next attempt should not search again."""
        context.link.serve(calls.COORDINATE, self._coordinate)

    async def _coordinate(self, attempt: calls.Attempt) -> calls.Granted:
        try:
            async with asyncio.timeout(self._context.set_seconds):
                return calls.Granted(await self._place(attempt))
        except TimeoutError:
            raise Unavailable("the coordinator is too busy") from None

    async def _place(self, attempt: calls.Attempt) -> tuple[Grant, ...]:
        spec = attempt.order.spec
        if attempt.order.dry_run:
            await self._context.shard.barrier()  # No commit will show that the quota was stale.
        await Allowance(self._context, self._office, spec.tenant).require(spec.demand)
        searched = self._searched.pop(attempt.order.uid, None)
        if searched and searched.market.around.screening == (attempt.order.screening or Screening()):
            with contextlib.suppress(NoFit):
                return await self._take(attempt, searched)
        while True:
            for _ in range(_OPTIMISTIC_TRIES):
                with contextlib.suppress(NoFit):
                    return await self._solve_then_hold(attempt)
            with contextlib.suppress(NoFit):
                return await self._hold_then_solve(attempt)

    async def _solve_then_hold(self, attempt: calls.Attempt) -> tuple[Grant, ...]:
        async with self._turn:
            canvass = Canvass(self._context, self._ledger, self._ring(attempt), attempt)
            market = await canvass.market()
            if verdict := quick(market.problem):
                return await self._take(attempt, self._solution(attempt, canvass, market, verdict))
        solution = self._solution(attempt, canvass, market, await self._search(attempt, market))
        try:
            return await self._take(attempt, solution)
        except Conflicted:
            if len(self._searched) == _SOLUTIONS_KEPT:
                del self._searched[next(iter(self._searched))]
            self._searched[attempt.order.uid] = solution
            raise

    async def _hold_then_solve(self, attempt: calls.Attempt) -> tuple[Grant, ...]:
        """Holding every candidate stops a stream of plain requests from taking the room again and again."""
        ring = self._ring(attempt)
        canvass = Canvass(self._context, self._ledger, ring, attempt)
        with Holding(self._context, ring, seconds=self._budget(attempt) + HOLD_SECONDS) as holding:
            await holding.take((await canvass.market()).hosts)
            market = await canvass.market(within=holding.id)
            verdict = quick(market.problem) or await self._search(attempt, market)
            if isinstance(verdict, Impossible):
                raise NoFit("the held hosts are not the whole cluster, so this proves nothing")
            return await self._commit(attempt.order, holding, self._solution(attempt, canvass, market, verdict))

    async def _search(self, attempt: calls.Attempt, market: Market) -> Verdict:
        order = attempt.order
        if (
            not order.dry_run
            and (await self._context.look_up(order.spec.key, fresh=False))[1].version != order.claim.version
        ):
            raise Conflicted("the id has been used; no search is needed to say so")
        verdict = await self._solver.solve(market.problem, self._budget(attempt))
        if isinstance(verdict, OutOfTime) and (
            order.spec.has_wishes or market.problem.wishes
        ):  # Every worker may have been busy.
            return make_do(market.problem) or verdict
        return verdict

    def _solution(self, attempt: calls.Attempt, canvass: Canvass, market: Market, verdict: Verdict) -> _Solution:
        if isinstance(verdict, Solved):
            return _Solution(market.grants(verdict), market, canvass.groups)
        if canvass.silence:
            raise canvass.silence
        raise market.no_room(verdict) if isinstance(verdict, Impossible) else market.undecided(self._budget(attempt))

    async def _take(self, attempt: calls.Attempt, solution: _Solution) -> tuple[Grant, ...]:
        if attempt.order.dry_run:
            spec = attempt.order.spec
            await Allowance(self._context, self._office, spec.tenant).require_grants(spec, solution.grants)
            return solution.grants
        with Holding(self._context, self._ring(attempt)) as holding:
            await holding.take(hosts_of(solution.grants))
            return await self._commit(attempt.order, holding, solution)

    async def _commit(self, order: Order, holding: Holding, solution: _Solution) -> tuple[Grant, ...]:
        """Raises `NoFit` if the solution does not hold for the cluster as it is now."""
        spec, grants, market = order.spec, solution.grants, solution.market
        usages = book(holding.hosts, spec, grants)
        allowance = Allowance(self._context, self._office, spec.tenant)

        def guard(draft: Draft) -> None:
            self._policies.require(order.screening)
            allowance.guard(draft)
            reserved = draft.rules.reservation
            binds = reserved and reserved.binds(spec, order.submitted_at)
            if reserved and binds and (usages.keys() & reserved.hosts or set(pools_of(grants)) & set(reserved.pools)):
                raise NoFit("the room has been reserved")

        async with self._ledger.writing if spec.shares_records or allowance.capped else contextlib.nullcontext():
            await allowance.require_grants(spec, grants, holding.hosts)
            shared = await self._ledger.read(pools_of(grants), spec) if spec.shares_records else Shared()
            if shared.groups_of(spec) != solution.groups:
                raise NoFit("a group has changed")
            for violation in violations(spec, grants, holding.hosts, shared.pools, market.around, market.counted):
                log.info("%s: a solution for %s was dropped: %s", self._context.name, spec.id, violation)
                raise NoFit(violation)
            shared.book(spec, grants, 1)
            entry = Entry(placed=[spec.key])
            ops = shared.writes(entry)
            try:
                await holding.commit([order.write(grants), *ops], usages, entry, order.claim, guard)
            except Conflicted as conflict:
                if conflict.facts.get("path") in (None, request_path(spec.key)):
                    raise
                raise NoFit(conflict.detail) from conflict
        return grants

    def _ring(self, attempt: calls.Attempt) -> Ring:
        return self._context.ring_at(attempt.epoch)

    def _budget(self, attempt: calls.Attempt) -> float:
        return min(self._context.solve_seconds, attempt.assume.seconds or self._context.solve_seconds)
