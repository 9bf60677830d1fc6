"""One round of the queue: plan on a snapshot, commit, and answer the callers."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec import structs

from coordinator.commit.applier import Applier
from coordinator.context import CALL_SECONDS, Context
from coordinator.events.service import hurry_listeners
from coordinator.leader.state import LeaderState
from coordinator.policy.chain import Chain
from coordinator.queue.outsiders import evictions
from coordinator.queue.pass_result import PassResult
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.rematch import Start
from coordinator.queue.reservations import Reservations
from coordinator.queue.waiters import Arrival, EquivalenceClass
from coordinator.queue_signals import publish_rules
from ring.errors import Fault, RingMoved, Unavailable
from ring.hashring import Ring
from ring.tasks import gather_all
from scheduler.model import limits
from scheduler.model.errors import Busy, Conflicted, NoFit, NoRoom, PlacementFailed, Refusal, TooLarge, Unreadable
from scheduler.model.requests import PendingReason
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.plan import Change, Plan

_EVALUATED_PER_ROUND = 100
_PASS_SECONDS = 0.04
"""The event loop waits for this. What is left over goes into the next pass."""
_MOST_PASSED_OVER = 2
_MOST_ROUNDS_DEFERRED = 8


@dataclass(frozen=True)
class RoundContext:
    """What every round works with."""

    context: Context
    leader: LeaderState
    chain: Chain
    planner: QueuePlanner
    applier: Applier


class Round:
    """One round, from its snapshot to its commit."""

    def __init__(self, round_context: RoundContext, arrivals: Sequence[Arrival], above: float = -math.inf) -> None:
        """It starts only waiters `above` that priority."""
        self._above = above
        self.outcome = PassResult()
        self.failed = False
        self.set_aside = False
        """Whether the work on some waiter failed, so that it has to be woken later."""
        self._round_context = round_context
        self._arrivals = arrivals
        self._equivalence_classes: dict[str, tuple[Arrival, EquivalenceClass]] = {}
        """The arrivals that the pass decides, by key."""
        self._pending: list[tuple[Arrival, PendingReason]] = []
        self._config = -1
        self._former = Reservations()
        self._reservation_failed = False

    async def run(self) -> None:
        """An arrival that is left without an answer is for the next round."""
        round_context, context = self._round_context, self._round_context.context
        async with round_context.leader.snapshot(fresh=False) as snapshot:
            round_context.planner.rouse(context.shard.slice.config)
            plans = None if (unevaluated := self._unevaluated(snapshot)) else self._plan(snapshot)
        if plans is None:
            await gather_all(map(self._evaluate, unevaluated))  # Together they share their calls to the owners.
            async with round_context.leader.snapshot(fresh=False) as snapshot:
                plans = self._plan(snapshot)
        ring = context.membership.ring
        self._conclude(plans, await self._commit(ring, plans))
        await self._store_pending(ring)

    @property
    def wrote(self) -> bool:
        """If so, the leader state has to catch up before the next round."""
        return bool(self.outcome.starts or self._pending)

    def _unevaluated(self, snapshot: Snapshot) -> list[EquivalenceClass]:
        round_context = self._round_context
        classes = [
            eq_class for eq_class in round_context.planner.room.equivalence_classes.values() if not eq_class.evaluated
        ]
        if len(classes) <= _EVALUATED_PER_ROUND:
            return classes
        config, now = round_context.context.shard.slice.config, round_context.context.world.wall_time()
        in_order = round_context.planner.in_order(snapshot, round_context.leader.requests.used, config, now)
        ahead = (round_context.planner.room.equivalence_class_of(waiter.spec.key) for waiter in in_order)
        return list(
            islice(
                (eq_class for eq_class in ahead if eq_class and not eq_class.evaluated),
                _EVALUATED_PER_ROUND,
            )
        )

    async def _evaluate(self, eq_class: EquivalenceClass) -> None:
        if not eq_class.waiters:
            return
        eq_class.evaluated = True  # Set first: a wake-up during the call must not be lost.
        try:
            eq_class.policy_result = await self._round_context.chain.evaluate(eq_class.spec, eq_class.waiters[0])
        except Refusal as refusal:
            woken = not eq_class.evaluated
            self._round_context.planner.refuse(eq_class, refusal)
            eq_class.awake = woken
        except (Fault, asyncio.CancelledError):
            eq_class.evaluated = False
            raise
        except Exception as error:
            self._report(eq_class, error)
            self._round_context.planner.refuse(eq_class, PlacementFailed.of_a_bug())

    def _report(self, eq_class: EquivalenceClass, error: Exception) -> None:
        self.set_aside = True
        self._round_context.context.controllers.item_failed("queue", eq_class.spec.key, error)

    def _plan(self, snapshot: Snapshot) -> list[Plan]:
        round_context, planner = self._round_context, self._round_context.planner
        books = round_context.context.shard.slice
        used, now, self._config = (
            round_context.leader.requests.used,
            round_context.context.world.wall_time(),
            books.rules.config,
        )
        if planner.config != self._config:
            planner.config = self._config
            planner.wake_all()
        for arrival in self._arrivals:
            self._admit(arrival)
        callers = [eq_class for arrival, eq_class in self._equivalence_classes.values() if not arrival.waits]
        world = round_context.context.world
        planner.reservations.inherit(books.rules.reservations, snapshot)
        until, self._former = world.now() + _PASS_SECONDS, planner.reservations
        try:
            self.outcome = planner.plan(
                snapshot, used, books.config, now, callers, lambda: world.now() > until, self._above
            )
        finally:
            for key in self._equivalence_classes:  # They come back through the request cache, once they are stored.
                planner.room.remove(key)
        for eq_class, error in self.outcome.errors.items():
            self._report(eq_class, error)
        for arrival in self._arrivals:
            if arrival.attempt.order.dry_run and not arrival.answer.done():
                verdict = planner.judge(snapshot, used, books.config, now, arrival.alone())
                arrival.settle(
                    arrival.record.started(verdict.result.grants, now, verdict.victims)
                    if isinstance(verdict, Start)
                    else verdict
                )
        return [self._start_plan(start, now) for start in self.outcome.starts]

    def _admit(self, arrival: Arrival) -> None:
        round_context, order, evaluated = self._round_context, arrival.attempt.order, arrival.evaluated
        key, room = order.spec.key, round_context.planner.room
        if arrival.attempt.epoch != round_context.context.membership.ring.epoch:
            arrival.settle(RingMoved(f"ring {arrival.attempt.epoch} is no longer current"))
        elif not isinstance(evaluated, Refusal) and evaluated.config != self._config:
            arrival.settle(Conflicted("a policy has changed"))
        elif arrival.answer.done() or order.dry_run or key in self._equivalence_classes:
            pass
        elif key in round_context.leader.requests.nodes:
            arrival.settle(Conflicted("the id is in use"))
        elif not arrival.waits:
            self._equivalence_classes[key] = arrival, arrival.alone()
        elif not room.places.admits(tenant := order.spec.tenant, limits.WAITERS):
            arrival.settle(Busy(f"the queue is full, and {room.places.of(tenant)} of its requests are {tenant}'s"))
        else:
            eq_class = room.add(arrival.record)
            eq_class.evaluated, self._equivalence_classes[key] = True, (arrival, eq_class)
            if isinstance(evaluated, Refusal):
                round_context.planner.refuse(eq_class, evaluated)
            else:
                eq_class.policy_result, eq_class.searched_in_vain = evaluated, True  # On its way here.

    def _start_plan(self, start: Start, now: float) -> Plan:
        """One waiter's start, after the evictions that it needs."""
        requests, key = self._round_context.leader.requests, start.waiter.spec.key
        evicted = evictions(self._round_context.context, requests.claim, start.victims, start.waiter.spec, now)
        placed = start.waiter.started(start.result.grants, now, start.victims)
        if key in self._equivalence_classes:
            change = Change(key, self._equivalence_classes[key][0].attempt.order.claim, None, placed)
        else:
            change = Change(key, requests.claim(key), start.waiter, placed)
        return Plan([*evicted, change], self._config, now, start.result.counted, ignores_reservation=True)

    async def _commit(self, ring: Ring, starts: list[Plan]) -> list[Fault | None]:
        """Why each start failed, if it did. If the reservation fails, the queue makes another round.

        It is written with the starts, or after them. Before them, it would leave their room open to others.
        """
        context, reservations = self._round_context.context, self.outcome.reservations
        before, keys = context.shard.slice.rules.reservation, [plan.changes[-1].key for plan in starts]
        faults: list[Fault | None] = []
        if any(map(self._former.of, keys)):  # A waiter whose start fails keeps its reservation.
            faults = await self._apply(ring, starts)
            failed = {key for key, fault in zip(keys, faults, strict=True) if fault and not reservations.of(key)}
            reservations.forecasts[:0] = [each for each in self._former if each.reservation.key in failed]
        plans = starts[len(faults) :]
        if (reservation := reservations.reservation) != before:
            plans.append(Plan((), reserves=reservation))
        faults += await self._apply(ring, plans)
        self._reservation_failed = any(isinstance(fault, Unavailable) for fault in faults[len(starts) :])
        if reservation and not before:
            publish_rules(context)
        if starts:
            hurry_listeners(context)
        return faults[: len(starts)]

    async def _apply(self, ring: Ring, plans: list[Plan]) -> list[Fault | None]:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await self._round_context.applier.apply_all(ring, plans)
        except TimeoutError:
            return [Unavailable("a replica or the store is slow") for _ in plans]

    def _conclude(self, plans: Sequence[Plan], faults: Sequence[Fault | None]) -> None:
        if any(faults) or self._reservation_failed:
            self.failed = True
            self._round_context.planner.retract(self.outcome)
        for start, plan, fault in zip(self.outcome.starts, plans, faults, strict=True):
            key, _, _, placed = plan.changes[-1]
            assert placed
            if key in self._equivalence_classes:
                arrival, _ = self._equivalence_classes.pop(key)
                if isinstance(fault, Conflicted | TooLarge | Unavailable | None) or _is_failure(fault):
                    arrival.settle(fault or placed)
            elif isinstance(fault, TooLarge):
                self._round_context.planner.refuse(start.equivalence_class, NoRoom(fault.detail, reasons={}))
                start.equivalence_class.hopeless = True
            elif fault and _is_failure(fault):
                self._round_context.planner.refuse(start.equivalence_class, PlacementFailed(fault.detail, reasons={}))
                self.set_aside = True
            if not fault:
                self._round_context.context.meter.count("queue_start")
                for _ in start.victims:
                    self._round_context.context.meter.count("preemption")
        for arrival, eq_class in self._equivalence_classes.values():
            if arrival.direct and self._may_still_fit(eq_class):
                arrival.passed_over += 1
                if arrival.passed_over > _MOST_PASSED_OVER:
                    arrival.settle(NoFit("the queue has not come to it"))
            elif arrival.waits:
                if self._lacks_its_reservation(arrival, eq_class):  # A request sent after its answer could pass it.
                    arrival.passed_over += 1
                else:
                    self._pending.append((arrival, eq_class.pending_reason or _NOT_YET_TRIED))
            elif eq_class in self.outcome.refusals and not self.failed:
                refusal = self.outcome.refusals[eq_class]
                arrival.settle(Fault(refusal.detail) if isinstance(refusal, PlacementFailed) else refusal)

    def _lacks_its_reservation(self, arrival: Arrival, eq_class: EquivalenceClass) -> bool:
        """If so, it is left for the next round. Behind a waiter of its own class, it would get none."""
        outcome, blocked = self.outcome, eq_class.lacks_room or eq_class.lacks_quota
        unreserved = outcome.cut_short and blocked and not outcome.reservations.of(arrival.record.spec.key)
        unreached = not eq_class.waiters and ((outcome.unfinished and eq_class.awake) or unreserved)
        return (self._reservation_failed or unreached) and arrival.passed_over < _MOST_ROUNDS_DEFERRED

    def _may_still_fit(self, eq_class: EquivalenceClass) -> bool:
        unreached = self.outcome.unfinished and eq_class.lacks_room and eq_class not in self.outcome.refusals
        return eq_class.awake or unreached

    async def _store_pending(self, ring: Ring) -> None:
        records = [
            structs.replace(arrival.record, pending_reason=pending_reason) for arrival, pending_reason in self._pending
        ]
        claims = (arrival.attempt.order.claim for arrival, _ in self._pending)
        plans = [Plan((Change(each.spec.key, claim, None, each),)) for each, claim in zip(records, claims, strict=True)]
        for (arrival, _), record, fault in zip(self._pending, records, await self._apply(ring, plans), strict=True):
            arrival.settle(fault or record)
            if fault:
                self._round_context.planner.retract(PassResult())


def _is_failure(fault: Fault) -> bool:
    """Whether a commit met a bug or an unreadable record, which the next round would meet again."""
    return type(fault) in (Fault, Unreadable)


_NOT_YET_TRIED = PendingReason(NoRoom.code, "others are ahead of it in the queue")
