"""The unit reconciler: on the leader, it places units and keeps their rules true as hosts and units come and go.

Invariant: units are decided one at a time, each on a request cache that has every earlier one; and the epoch stops an
earlier coordinator. So two that conflict never share a host.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from msgspec import structs

from coordinator import job_calls
from coordinator.calls import Attempt
from coordinator.commit.applier import Applier
from coordinator.context import Context
from coordinator.leader.state import LeaderState
from coordinator.policy.chain import Chain
from coordinator.queue.service import Queue
from coordinator.queue_signals import Entered, nudge
from coordinator.units.placement import (
    Decision,
    Neighbours,
    UnitContext,
    UnitPlacement,
    decide,
    hindered,
    rules_of,
    with_count,
)
from ring.errors import Fault, Unavailable, Unreachable
from ring.hashring import Ring
from ring.tasks import wait_at_most
from scheduler.model.errors import Invalid, NoFit, PlacementFailed, Refusal, TooLarge
from scheduler.model.jobs import JOBS_IN_REQUEST
from scheduler.model.pools import pools_of
from scheduler.model.records import Entry
from scheduler.model.requests import PENDING, RequestRecord, RequestSpec
from scheduler.placement.accounts import accounts_of
from scheduler.placement.charges import Headroom
from scheduler.placement.policy_result import PolicyResult
from scheduler.plan.plan import Change, Plan
from scheduler.shard.reservations import reservation_mask

log = logging.getLogger(__name__)

_PAUSE_SECONDS, _LOOK_AGAIN_SECONDS = 0.1, 2.0
_REST_PER_WORK = 3
_TRIES = 8
_PLUGIN_SECONDS = 10.0


class UnitReconciler:
    """The controller that starts, moves and stops units to match their rules."""

    def __init__(self, context: Context, leader: LeaderState, applier: Applier, chain: Chain, queue: Queue) -> None:
        self._queue = queue
        self._room_has_come = False
        queue.contenders.append(self)
        self._context, self._leader, self._applier, self._chain = context, leader, applier, chain
        self._neighbours = Neighbours()
        self._turn = asyncio.Lock()
        self._news = asyncio.Event()
        self._wrote = False
        """The request cache may lack a unit that was placed."""
        leader.requests.observers += [self._neighbours.observe, self._observe]
        leader.entry_observers.append(self._note)
        context.link.serve(job_calls.ENTER_UNIT, self._enter)

    async def run(self) -> None:
        """Gates open and reservations end without a word in the journal, so it also looks unprompted."""
        world = self._context.world
        while True:
            await (wait_at_most(self._news, _LOOK_AGAIN_SECONDS) if self._neighbours.units else self._news.wait())
            self._news.clear()
            began = world.now()
            with contextlib.suppress(Fault):
                for key in await self._unsettled():
                    if unit := self._neighbours.units.get(key):
                        await self._queue.waiters_first(unit.spec.priority)
                    await self.try_again(key)
            await asyncio.sleep(min(max(_REST_PER_WORK * (world.now() - began), _PAUSE_SECONDS), _LOOK_AGAIN_SECONDS))

    def due(self) -> dict[str, int]:
        came, self._room_has_come = self._room_has_come, False
        units = self._neighbours.units.items() if came else ()
        return {key: each.spec.priority for key, each in units if not each.grants or rules_of(each.spec).everywhere}

    def _observe(self, _key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        self._notice(frees=bool(old and old.grants and not (new and new.debits == old.debits)))

    def _note(self, entry: Entry) -> None:
        self._notice(frees=bool(entry.hosts))

    def _notice(self, *, frees: bool) -> None:
        if self._neighbours.units:
            self._room_has_come |= frees
            self._news.set()

    async def _enter(self, attempt: Attempt) -> Entered:
        order, spec = attempt.order, attempt.order.spec
        waiter = structs.replace(order.record(()), state=PENDING)
        for _ in range(_TRIES):
            evaluated = await self._evaluate(spec, None)
            async with self._turn:
                await self._leader.catch_up()
                if cycle := self._neighbours.cycle(spec):
                    raise Invalid(f"unit.machine_of: MachineOf forms a cycle: {' -> '.join(cycle)}")
                decision = await self._decide(waiter, evaluated)
                if decision.too_many_hosts:
                    raise TooLarge(f"unit: a global unit covers at most {JOBS_IN_REQUEST} hosts; narrow it by labels")
                if decision.result.refusal and (order.dry_run or not spec.wait):
                    raise decision.result.refusal
                with contextlib.suppress(NoFit, Refusal):
                    if not order.dry_run:
                        change = Change(spec.key, order.claim, None, decision.record)
                        await self._write(self._context.ring_at(attempt.epoch), change, evaluated, decision.evictions)
                    return Entered(decision.record)
        raise Unreachable("other requests keep taking the hosts that were found for the unit")

    async def _unsettled(self) -> list[str]:
        """By priority, and then by age."""
        if not self._context.coordinates:
            return []
        async with self._leader.snapshot() as snapshot:
            unit_placement, units = (
                UnitPlacement(snapshot, self._leader.requests, self._neighbours),
                self._neighbours.units,
            )
            keys: list[str] = []
            for key, record in units.items():
                with self._context.controllers.isolating("units", key):
                    keys += () if unit_placement.is_settled(record) else (key,)
            return sorted(keys, key=lambda key: (-units[key].spec.priority, units[key].submitted_at))

    async def try_again(self, key: str) -> None:
        """One unit's trouble must not hold up the rest."""
        try:
            with self._context.controllers.isolating("units", key):
                return await self._revisit(key)
            await self._note_failure(key)
        except Unavailable:
            raise
        except Fault as fault:
            log.debug("%s: the unit %s is put off: %s", self._context.name, key, fault.detail)

    async def _note_failure(self, key: str) -> None:
        """Make the failure the reason why the unit is pending."""
        failure = PlacementFailed.of_a_bug()
        if (seen := self._neighbours.units.get(key)) and (new := hindered(seen, failure)) != seen:
            change = Change(key, self._leader.requests.claim(key), seen, new)
            await self._write(self._context.membership.ring, change, failure)

    async def _revisit(self, key: str) -> None:
        if (seen := self._neighbours.units.get(key)) is None:
            return
        evaluated = await self._evaluate(seen.spec, seen)
        async with self._turn:
            if self._wrote:
                await self._leader.catch_up()
            self._wrote = False
            if self._neighbours.units.get(key) is seen:
                claim, decision = self._leader.requests.claim(key), await self._decide(seen, evaluated)
                if decision.record != seen:
                    change = Change(key, claim, seen, decision.record)
                    await self._write(self._context.membership.ring, change, evaluated, decision.evictions)
        await asyncio.sleep(0)

    async def _evaluate(self, spec: RequestSpec, waiter: RequestRecord | None) -> PolicyResult | Refusal:
        try:
            return await self._chain.evaluate(with_count(spec, 1), waiter, patience=0.0 if waiter else _PLUGIN_SECONDS)
        except Refusal as refusal:
            return refusal

    async def _decide(self, record: RequestRecord, evaluated: PolicyResult | Refusal) -> Decision:
        spec, now, requests = record.spec, self._context.world.wall_time(), self._leader.requests
        async with self._leader.snapshot(fresh=False) as snapshot:
            stored, age = self._context.shard.slice, self._context.clock.elapsed(record.submitted_at)
            if reservation := stored.rules.binding(spec, now, grows=not record.grants or rules_of(spec).everywhere):
                snapshot.fill_pools(set(reservation.pools).difference(pools_of(record.grants)))
            terms = UnitContext(
                evaluated,
                reservation_mask(snapshot.table, reservation),
                Headroom(spec.tenant, accounts_of(snapshot, stored.config, requests.used)),
                now,
                age,
            )
            return decide(
                UnitPlacement(snapshot, requests, self._neighbours, self._queue.evictor(snapshot)), record, terms
            )

    async def _write(
        self, ring: Ring, change: Change, evaluated: PolicyResult | Refusal, evictions: Sequence[Change] = ()
    ) -> None:
        config = evaluated.config if isinstance(evaluated, PolicyResult) else None
        self._wrote = True
        await self._applier.apply(ring, Plan((*evictions, change), config, self._context.world.wall_time()))
        for _ in evictions:
            self._context.meter.count("preemption")
        if change.old and change.old.debits:
            nudge(self._context, change.old.hosts)
