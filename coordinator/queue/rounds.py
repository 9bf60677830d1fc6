"""One round of the queue: plan on a current scene, commit the starts and the reservation, and answer the callers."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec import structs

from coordinator.commit.applier import Applier
from coordinator.context import CALL_SECONDS, Context
from coordinator.events.follower import hurry_listeners
from coordinator.office.service import Office
from coordinator.policy.chain import Chain
from coordinator.queue.arrivals import Arrival
from coordinator.queue.cohorts import Cohort
from coordinator.queue.passes import Outcome
from coordinator.queue.planner import Planner
from coordinator.queue.rematch import Start
from coordinator.queue.signals import publish_rules
from ring.errors import Fault, RingMoved, Unavailable
from ring.hashring import Ring
from ring.tasks import gather_all
from scheduler import limits
from scheduler.errors import Busy, Conflicted, NoRoom, PlacementFailed, Refusal, TooLarge, Unreadable
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.plan import Change, Plan
from scheduler.requests import Hindrance

_SCREENED_PER_ROUND = 100


@dataclass(frozen=True)
class Desk:
    """What every round works with."""

    context: Context
    office: Office
    chain: Chain
    planner: Planner
    applier: Applier


class Round:
    def __init__(self, desk: Desk, arrivals: Sequence[Arrival]) -> None:
        self.outcome = Outcome()
        self.failed = False
        self.set_aside = False
        """Whether the work on some waiter failed, so that it has to be woken later."""
        self._desk = desk
        self._arrivals = arrivals
        self._cohorts: dict[str, tuple[Arrival, Cohort]] = {}
        """The arrivals that the pass decides, by key."""
        self._pending: list[tuple[Arrival, Hindrance]] = []
        self._config = -1

    async def run(self) -> None:
        """An arrival that is left without an answer is for the next round."""
        desk, context = self._desk, self._desk.context
        async with desk.office.scene(fresh=False) as scene:
            desk.planner.rouse(context.shard.slice.config)
            plans = None if (unscreened := self._unscreened(scene)) else self._plan(scene)
        if plans is None:
            await gather_all(map(self._screen, unscreened))  # Together they share their calls to the owners.
            async with desk.office.scene(fresh=False) as scene:
                plans = self._plan(scene)
        ring = context.membership.ring
        self._conclude(plans, await self._commit(ring, plans))
        await self._store_pending(ring)

    @property
    def wrote(self) -> bool:
        """If so, the office has to catch up before the next round."""
        return bool(self.outcome.starts or self._pending)

    def _unscreened(self, scene: Snapshot) -> list[Cohort]:
        desk = self._desk
        cohorts = [cohort for cohort in desk.planner.room.cohorts.values() if not cohort.screened]
        if len(cohorts) <= _SCREENED_PER_ROUND:
            return cohorts
        config, now = desk.context.shard.slice.config, desk.context.world.wall_time()
        in_order = desk.planner.in_order(scene, desk.office.roster.used, config, now)
        ahead = (desk.planner.room.cohort_of(waiter.spec.key) for waiter in in_order)
        return list(islice((cohort for cohort in ahead if cohort and not cohort.screened), _SCREENED_PER_ROUND))

    async def _screen(self, cohort: Cohort) -> None:
        if not cohort.waiters:
            return
        cohort.screened = True  # Set first: a wake-up during the call must not be lost.
        try:
            cohort.screening = await self._desk.chain.screen(cohort.spec, cohort.waiters[0])
        except Refusal as refusal:
            woken = not cohort.screened
            self._desk.planner.refuse(cohort, refusal)
            cohort.awake = woken
        except (Fault, asyncio.CancelledError):
            cohort.screened = False
            raise
        except Exception as error:
            self._report(cohort, error)
            self._desk.planner.refuse(cohort, PlacementFailed.of_a_bug())

    def _report(self, cohort: Cohort, error: Exception) -> None:
        self.set_aside = True
        self._desk.context.controllers.item_failed("queue", cohort.spec.key, error)

    def _plan(self, scene: Snapshot) -> list[Plan]:
        desk, planner = self._desk, self._desk.planner
        books = desk.context.shard.slice
        used, now, self._config = desk.office.roster.used, desk.context.world.wall_time(), books.rules.config
        if planner.config != self._config:
            planner.config = self._config
            planner.wake_all()
        for arrival in self._arrivals:
            self._admit(arrival)
        callers = [cohort for arrival, cohort in self._cohorts.values() if not arrival.waits]
        try:
            self.outcome = planner.plan(scene, used, books.config, now, callers)
        finally:
            for key in self._cohorts:  # They come back through the roster, once they are stored.
                planner.room.remove(key)
        for cohort, error in self.outcome.errors.items():
            self._report(cohort, error)
        for arrival in self._arrivals:
            if arrival.attempt.order.dry_run and not arrival.answer.done():
                verdict = planner.judge(scene, used, books.config, now, arrival.alone())
                arrival.settle(
                    arrival.record.started(verdict.finding.grants, now, verdict.victims)
                    if isinstance(verdict, Start)
                    else verdict
                )
        return [self._start_plan(start, now) for start in self.outcome.starts]

    def _admit(self, arrival: Arrival) -> None:
        desk, order, screened = self._desk, arrival.attempt.order, arrival.screened
        key, room = order.spec.key, desk.planner.room
        if arrival.attempt.epoch != desk.context.membership.ring.epoch:
            arrival.settle(RingMoved(f"ring {arrival.attempt.epoch} is no longer current"))
        elif not isinstance(screened, Refusal) and screened.config != self._config:
            arrival.settle(Conflicted("a policy has changed"))
        elif arrival.answer.done() or order.dry_run or key in self._cohorts:
            pass
        elif key in desk.office.roster.nodes:
            arrival.settle(Conflicted("the id is in use"))
        elif not arrival.waits:
            self._cohorts[key] = arrival, arrival.alone()
        elif len(room.waiters) >= limits.WAITERS:
            arrival.settle(Busy(f"the queue is full, with {limits.WAITERS} requests"))
        else:
            cohort = room.add(arrival.record)
            cohort.screened, self._cohorts[key] = True, (arrival, cohort)
            if isinstance(screened, Refusal):
                desk.planner.refuse(cohort, screened)
            else:
                cohort.screening, cohort.searched_in_vain = screened, True  # On its way here.

    def _start_plan(self, start: Start, now: float) -> Plan:
        """One waiter's start, after the evictions that it needs."""
        roster, key = self._desk.office.roster, start.waiter.spec.key
        cause = f"a request of priority {start.waiter.spec.priority} needed its room"
        elapsed = self._desk.context.clock.elapsed
        evictions = [
            Change(v.spec.key, roster.claim(v.spec.key), v, v.evicted(cause, now, elapsed(v.submitted_at)))
            for v in start.victims
        ]
        placed = start.waiter.started(start.finding.grants, now, start.victims)
        if key in self._cohorts:
            change = Change(key, self._cohorts[key][0].attempt.order.claim, None, placed)
        else:
            change = Change(key, roster.claim(key), start.waiter, placed)
        return Plan([*evictions, change], self._config, now, start.finding.counted, ignores_reservation=True)

    async def _commit(self, ring: Ring, starts: list[Plan]) -> list[Fault | None]:
        """Why each start failed, if it did. If the reservation fails, the queue makes another round."""
        context, promise = self._desk.context, self.outcome.promise
        before, reservation = context.shard.slice.rules.reservation, promise.reservation if promise else None
        # With the starts, or after them. Before them, it would leave their room open to others.
        plans = [*starts, Plan((), reserves=reservation)] if reservation != before else starts
        faults = await self._apply(ring, plans)
        if reservation and not before:
            publish_rules(context)
        if starts:
            hurry_listeners(context)
        return faults[: len(starts)]

    async def _apply(self, ring: Ring, plans: list[Plan]) -> list[Fault | None]:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await self._desk.applier.apply_all(ring, plans)
        except TimeoutError:
            return [Unavailable("a replica or the store is slow") for _ in plans]

    def _conclude(self, plans: Sequence[Plan], faults: Sequence[Fault | None]) -> None:
        if any(faults):
            self.failed = True
            self._desk.planner.retract(self.outcome)
        for start, plan, fault in zip(self.outcome.starts, plans, faults, strict=True):
            key, _, _, placed = plan.changes[-1]
            assert placed
            if key in self._cohorts:
                arrival, _ = self._cohorts.pop(key)
                if isinstance(fault, Conflicted | TooLarge | Unavailable | None) or _is_failure(fault):
                    arrival.settle(fault or placed)
            elif isinstance(fault, TooLarge):
                self._desk.planner.refuse(start.cohort, NoRoom(fault.detail, reasons={}))
                start.cohort.hopeless = True
            elif fault and _is_failure(fault):
                self._desk.planner.refuse(start.cohort, PlacementFailed(fault.detail, reasons={}))
                self.set_aside = True
            if not fault:
                self._desk.context.meter.count("queue_start")
                for _ in start.victims:
                    self._desk.context.meter.count("preemption")
        for arrival, cohort in self._cohorts.values():
            if arrival.waits:
                self._pending.append((arrival, cohort.hindrance or _NOT_YET_TRIED))
            elif cohort in self.outcome.refusals and not self.failed:
                refusal = self.outcome.refusals[cohort]
                arrival.settle(Fault(refusal.detail) if isinstance(refusal, PlacementFailed) else refusal)

    async def _store_pending(self, ring: Ring) -> None:
        records = [structs.replace(arrival.record, hindrance=hindrance) for arrival, hindrance in self._pending]
        claims = (arrival.attempt.order.claim for arrival, _ in self._pending)
        plans = [Plan((Change(each.spec.key, claim, None, each),)) for each, claim in zip(records, claims, strict=True)]
        for (arrival, _), record, fault in zip(self._pending, records, await self._apply(ring, plans), strict=True):
            arrival.settle(fault or record)
            if fault:
                self._desk.planner.retract(Outcome())


def _is_failure(fault: Fault) -> bool:
    """Whether a commit met a bug or an unreadable record, which the next round would meet again."""
    return type(fault) in (Fault, Unreadable)


_NOT_YET_TRIED = Hindrance(NoRoom.code, "others are ahead of it in the queue")
