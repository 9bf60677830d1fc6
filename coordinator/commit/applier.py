"""The applier: commits plans through this replica's shard, whichever shards own their hosts.

It takes quota tickets, holds the hosts that it does not own, and loads pools and groups. It decides nothing: each plan
is validated inside the group commit, and one that fails there fails alone.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

from coordinator.commit.holding import Holding
from coordinator.commit.shared_rows import SharedRows
from coordinator.context import Context
from coordinator.leader.quotas import Tickets
from ring.errors import Fault, Unavailable, Unreachable
from ring.hashring import Ring
from scheduler.model.errors import Conflicted, NeedsCoordinator, NoFit
from scheduler.plan.plan import Plan
from scheduler.shard.draft import Draft
from scheduler.shard.rows import Rows, StaleRow

Outcome = Fault | None

_TRIES = 8


class TicketsInTheWay(NoFit):
    """The tenant's quota has room for the plan only if some of its tickets go unused."""


class Applier:
    """Takes the tickets, rows and holds that a plan needs, and commits it through this replica's shard."""

    def __init__(self, context: Context, shared: SharedRows, tickets: Tickets) -> None:
        self._context = context
        self._shared = shared
        self._tickets = tickets

    async def apply(self, ring: Ring, plan: Plan, holding: Holding | None = None) -> None:
        """Raises `Conflicted`, `NoFit` or `OverQuota`. A `holding` of the caller's must have the plan's hosts."""
        # A holder must not wait for tickets, whose plans may be waiting for its hosts.
        ticketed = await (self._ticketed if holding else self._tickets.take)(ring, plan)
        (fault,) = await self._commit(ring, [ticketed], holding)
        if fault:
            raise fault

    async def apply_all(self, ring: Ring, plans: Sequence[Plan]) -> list[Outcome]:
        """Why each plan failed, if it did. They share one round of holds and, as far as they fit, one transaction."""
        outcomes = await self.apply_ready(ring, plans)
        waiting = [at for at, outcome in enumerate(outcomes) if isinstance(outcome, TicketsInTheWay)]
        later = await asyncio.gather(*(self.apply(ring, plans[at]) for at in waiting), return_exceptions=True)
        for at, result in zip(waiting, later, strict=True):
            outcomes[at] = _outcome(result)
        return outcomes

    async def apply_ready(self, ring: Ring, plans: Sequence[Plan]) -> list[Outcome]:
        """As `apply_all`, but a plan that would have to wait for a ticket fails with `TicketsInTheWay`."""
        outcomes: list[Outcome] = [None] * len(plans)
        ready: dict[int, Plan] = {}
        for at, plan in enumerate(plans):
            try:
                ready[at] = await self._ticketed(ring, plan)
            except Fault as fault:
                outcomes[at] = fault
        for at, outcome in zip(ready, await self._commit(ring, list(ready.values())), strict=True):
            outcomes[at] = outcome
        return outcomes

    async def _ticketed(self, ring: Ring, plan: Plan) -> Plan:
        if ticketed := await self._tickets.offer(ring, plan):
            return ticketed
        raise TicketsInTheWay("other requests of the tenant are being placed")

    async def _commit(self, ring: Ring, plans: Sequence[Plan], holding: Holding | None = None) -> list[Outcome]:
        outcomes: list[Outcome] = [Unreachable("the hosts, pools or groups keep changing") for _ in plans]
        left = dict(enumerate(plans))
        for _ in range(_TRIES):
            results = await self._attempt(ring, list(left.values()), holding) if left else []
            for at, result in zip(list(left), results, strict=True):
                if not isinstance(result, StaleRow):
                    outcomes[at] = _outcome(result)
                    del left[at]
                elif holding and holding.conflicted:
                    outcomes[at] = NoFit("the hold has lapsed")
                    del left[at]
        for plan, outcome in zip(plans, outcomes, strict=True):
            if plan.ticket and outcome and not in_doubt(outcome):
                self._tickets.give_back(plan.ticket)
        return outcomes

    async def _attempt(self, ring: Ring, plans: list[Plan], holding: Holding | None) -> list[BaseException | None]:
        booked = [plan.booked for plan in plans]
        hosts = [list(dict.fromkeys(name for record in records for name in record.hosts)) for records in booked]
        names = dict.fromkeys(name for each in hosts for name in each)
        try:
            shared = await self._shared.load(plans, booked)
            if holding or all(ring.owner(name) == self._context.name for name in names):
                return await self._submit(ring, plans, shared, hosts, holding)
            frees = any(change.rebooks and change.old and change.old.debits for p in plans for change in p.changes)
            # Its own hosts too: holders that wait in any but ring order can deadlock.
            with Holding(self._context, ring, frees=frees) as own:
                await own.take_what_answers(names)
                return await self._submit(ring, plans, shared, hosts, own)
        except Unavailable as error:  # Nothing has been submitted.
            return [error if isinstance(error, Unreachable) else Unreachable(error.detail) for _ in plans]

    async def _submit(
        self, ring: Ring, plans: list[Plan], shared: list[Rows], hosts: list[list[str]], holding: Holding | None
    ) -> list[BaseException | None]:
        def submit(plan: Plan, rows: Rows, names: list[str]) -> asyncio.Future[None]:
            try:
                rows.hosts = holding.rows_of(names) if holding else None
                return self._context.shard.submit(partial(Draft.apply, plan=plan, rows=rows), ring.epoch)
            except Unreachable as error:
                failed = asyncio.get_running_loop().create_future()
                failed.set_exception(error)
                return failed

        if holding:
            holding.in_doubt = True
        results = await asyncio.gather(*map(submit, plans, shared, hosts), return_exceptions=True)
        if holding:
            holding.in_doubt = any(map(in_doubt, results))
        for rows, result in zip(shared, results, strict=True):
            if isinstance(result, NoFit | Conflicted) and "path" not in result.facts:
                self._shared.doubt(rows)
            elif isinstance(result, Conflicted):
                self._shared.doubt_request(result.facts["path"])
        return results


def in_doubt(result: BaseException | None) -> bool:
    """Whether the write may have landed, or may yet."""
    return isinstance(result, Unavailable) and not isinstance(result, Unreachable)


def _outcome(result: BaseException | None) -> Outcome:
    if isinstance(result, NeedsCoordinator):  # The quota or a host has changed since the ticket was asked for.
        return NoFit(result.detail)
    if result is None or isinstance(result, Fault):
        return result
    if isinstance(result, Exception):  # The shard has logged it.
        return Fault(f"the plan could not be applied: {result!r}")
    raise result
