"""One round of the queue: plan on a current scene, commit the starts and the reservation, and answer the callers."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec import structs

from coordinator.amendments import Amendment, Amendments
from coordinator.context import Context
from coordinator.office.scene import Scene
from coordinator.office.service import Office
from coordinator.policy.chain import Chain
from coordinator.queue.arrivals import Arrival
from coordinator.queue.cohorts import Cohort
from coordinator.queue.passes import Outcome
from coordinator.queue.planner import Planner
from coordinator.queue.rematch import Start
from coordinator.queue.starting import Opening, Starter
from ring.errors import Fault, RingMoved, Unavailable
from ring.hashring import Ring
from ring.tasks import gather_all
from scheduler import limits
from scheduler.errors import Busy, Conflicted, NoRoom, Refusal, TooLarge
from scheduler.requests import Hindrance

_SCREENED_PER_ROUND = 100


@dataclass(frozen=True)
class Desk:
    """What every round works with."""

    context: Context
    office: Office
    chain: Chain
    planner: Planner
    starter: Starter
    amendments: Amendments


class Round:
    def __init__(self, desk: Desk, arrivals: Sequence[Arrival], *, singly: bool) -> None:
        self.outcome = Outcome()
        self.failed = False
        self._desk = desk
        self._singly = singly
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
            openings = None if (unscreened := self._unscreened(scene)) else self._plan(scene)
        if openings is None:
            await gather_all(map(self._screen, unscreened))  # Together they share their calls to the owners.
            async with desk.office.scene(fresh=False) as scene:
                openings = self._plan(scene)
        ring, promise = context.membership.ring, self.outcome.promise
        reservation = promise.reservation if promise else None
        faults = await desk.starter.commit(ring, openings, self._config, reservation, singly=self._singly)
        self._conclude(openings, faults)
        await asyncio.gather(*(self._store(ring, *each) for each in self._pending))

    @property
    def wrote(self) -> bool:
        """If so, the office has to catch up before the next round."""
        return bool(self.outcome.starts or self._pending)

    def _unscreened(self, scene: Scene) -> list[Cohort]:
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
        except BaseException:
            cohort.screened = False
            raise

    def _plan(self, scene: Scene) -> list[Opening]:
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
        for arrival in self._arrivals:
            if arrival.attempt.order.dry_run and not arrival.answer.done():
                verdict = planner.judge(scene, used, books.config, now, arrival.alone())
                arrival.settle(
                    arrival.record.started(verdict.finding.grants, now, verdict.victims)
                    if isinstance(verdict, Start)
                    else verdict
                )
        return [self._opening(start, now) for start in self.outcome.starts]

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

    def _opening(self, start: Start, now: float) -> Opening:
        roster, key = self._desk.office.roster, start.waiter.spec.key
        cause = f"a request of priority {start.waiter.spec.priority} needed its room"
        elapsed = self._desk.context.clock.elapsed
        amendments = [
            Amendment(v.spec.key, roster.claim(v.spec.key), v, v.evicted(cause, now, elapsed(v.submitted_at)))
            for v in start.victims
        ]
        placed = start.waiter.started(start.finding.grants, now, start.victims)
        if key in self._cohorts:
            return Opening(
                [*amendments, Amendment(key, self._cohorts[key][0].attempt.order.claim, None, placed)], start.finding
            )
        return Opening([*amendments, Amendment(key, roster.claim(key), start.waiter, placed)], start.finding)

    def _conclude(self, openings: Sequence[Opening], faults: dict[str, Fault]) -> None:
        if faults:
            self.failed = True
            self._desk.planner.retract(self.outcome)
        for start, opening in zip(self.outcome.starts, openings, strict=True):
            key = opening.record.spec.key
            fault = faults.get(key)
            if key in self._cohorts:
                arrival, _ = self._cohorts.pop(key)
                if isinstance(fault, Conflicted | TooLarge | Unavailable | None):
                    arrival.settle(fault or opening.record)
            elif isinstance(fault, TooLarge) and self._singly:
                self._desk.planner.refuse(start.cohort, NoRoom(fault.detail, reasons={}))
                start.cohort.hopeless = True
            if not fault:
                self._desk.context.meter.count("queue_start")
                for _ in start.victims:
                    self._desk.context.meter.count("preemption")
        for arrival, cohort in self._cohorts.values():
            if arrival.waits:
                self._pending.append((arrival, cohort.hindrance or _NOT_YET_TRIED))
            elif cohort in self.outcome.refusals and not faults:
                arrival.settle(self.outcome.refusals[cohort])

    async def _store(self, ring: Ring, arrival: Arrival, hindrance: Hindrance) -> None:
        order, record = arrival.attempt.order, structs.replace(arrival.record, hindrance=hindrance)
        try:
            await self._desk.amendments.apply(ring, [Amendment(order.spec.key, order.claim, None, record)])
        except Fault as fault:
            arrival.settle(fault)
            self._desk.planner.retract(Outcome())
        else:
            arrival.settle(record)


_NOT_YET_TRIED = Hindrance(NoRoom.code, "others are ahead of it in the queue")
