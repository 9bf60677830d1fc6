"""The move controller: the calls that any replica takes, and the rescheduler that moves work off lost hosts."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec import structs

from coordinator.calls import Done
from coordinator.commit.applier import Applier
from coordinator.commit.lifecycle import Lifecycle
from coordinator.context import CALL_SECONDS, Context
from coordinator.leader.quotas import Tickets
from coordinator.leader.request_cache import CachedRequest
from coordinator.leader.state import LeaderState
from coordinator.moves import plans
from coordinator.moves.failure_detector import FailoverSettings, Throttle
from coordinator.moves.heartbeats import ALARM, SILENCE, HeartbeatEpoch, Heartbeats
from coordinator.moves.planning import instances_on, relocate
from coordinator.moves.plans import Hop, MovePlan, hops_of
from coordinator.moves.restoring import MisplacedRequests
from coordinator.moves.service import CLAIM, PLAN, Claimed, Goal, MoveRequest, MoveService, joined
from coordinator.moves.trial import MoveTrial, OutOfBudget
from coordinator.policy.chain import Chain
from coordinator.queue.outsiders import Evictor
from coordinator.queue.service import Queue
from coordinator.queue_signals import nudge
from ring.errors import Fault
from ring.tasks import wait_at_most
from scheduler.model.errors import NoRoom
from scheduler.model.hosts import LOST
from scheduler.model.records import Entry
from scheduler.model.requests import RequestRecord, RequestSpec
from scheduler.placement.table import Mask
from scheduler.plan.plan import Change, Plan
from scheduler.solver.problem import Runner

log = logging.getLogger(__name__)

_ROUNDS_UNTIL_CALM = 10
_TRIES_PER_ROUND = 50
_PLUGIN_SECONDS = 1.0
"""For a whole round, so that a hung plug-in holds up no other request. A later round goes by a late answer."""
_MOST_ROUNDS_BETWEEN_TRIES = 16


class Rescheduler:
    """On the leader: places again the instances on lost hosts, for the requests that asked for it.

    It keeps nothing that matters. Owners raise the alarm for as long as a lost host has instances.
    """

    def __init__(
        self, context: Context, leader: LeaderState, move_service: MoveService, pace: FailoverSettings, queue: Queue
    ) -> None:
        self._queue = queue
        self._context = context
        self._leader = leader
        self._move_service = move_service
        self._pace = pace
        self._throttle = Throttle(pace)
        self._alarmed = asyncio.Event()
        self._round = 0
        self._refused: dict[str, tuple[int, int]] = {}
        """By key: the round of the next try, and the rounds until the one after."""
        self._priorities: dict[tuple[str, int], int | None] = {}
        """By key and version, which spares decoding each round; None for a request that stays."""
        self._room_may_have_come = self._due_in_queue = False
        self._stranded: list[str] = []
        self._doubtful: list[str] = []
        """Hosts that are about to be lost themselves, most likely."""
        leader.requests.observers.append(self._observe)
        leader.entry_observers.append(self._note)
        queue.contenders.append(self)
        context.link.serve(ALARM, self._hear_alarm)

    async def run(self) -> None:
        while True:
            await wait_at_most(self._alarmed, _ROUNDS_UNTIL_CALM * self._pace.round_seconds)
            if not self._alarmed.is_set():
                self._throttle.calm()
                self._refused, self._priorities = {}, {}
                continue
            try:
                await self._context.persist(lambda _ring: self._one_round(), self._context.set_seconds)
            except Fault as fault:
                log.info("%s: rescheduling put off: %s", self._context.name, fault.detail)
            self._alarmed.clear()
            await asyncio.sleep(self._pace.round_seconds)

    def due(self) -> dict[str, int]:
        came, self._due_in_queue = self._due_in_queue, False
        known = self._priorities.items() if came else ()
        return {key: priority for (key, _), priority in known if priority is not None and key in self._refused}

    async def try_again(self, key: str) -> None:
        if self._throttle.open:
            await self._summary()  # The brake, and the hosts that are silent too, may have changed.
        if self._throttle.open:
            await self._try(key, 0.0)

    async def _hear_alarm(self, _: Done) -> Done:
        self._alarmed.set()
        return Done()

    def _observe(self, _key: str, old: RequestRecord | None, _new: RequestRecord | None) -> None:
        if old and old.grants:
            self._room_may_have_come = self._due_in_queue = True

    def _note(self, entry: Entry) -> None:
        self._room_may_have_come = True
        self._due_in_queue |= bool(entry.hosts)

    async def _one_round(self) -> None:
        self._round += 1
        context = self._context
        await context.shard.barrier()
        if not (context.coordinates and context.shard.slice.rules.needs_leader):
            return
        await self._summary()
        if not self._throttle.open:
            return
        await self._leader.catch_up()
        patient_until = context.world.now() + _PLUGIN_SECONDS
        for key in self._leavers(self._stranded)[:_TRIES_PER_ROUND]:
            if not self._throttle.open:
                break
            if cached := self._leader.requests.get(key):
                await self._queue.waiters_first(cached.record.spec.priority)
            await self._try(key, max(patient_until - context.world.now(), 0))

    async def _try(self, key: str, patience: float) -> None:
        context, moved = self._context, False
        try:
            with context.controllers.isolating("moves", key):
                moved = await self._reschedule(key, self._stranded, patience)
        except Fault as fault:  # One request's trouble must not hold up the rest.
            log.info("%s: rescheduling %s put off: %s", context.name, key, fault.detail)
        if moved:
            self._throttle.spend()
        else:
            _, rounds = self._refused.get(key, (0, 1))
            self._refused[key] = self._round + rounds, min(2 * rounds, _MOST_ROUNDS_BETWEEN_TRIES)

    async def _summary(self) -> None:
        """Learn which hosts are stranded. The brake needs every owner's count."""
        context, ring = self._context, self._context.membership.ring
        answers, silence = await context.ask_all(ring.members, SILENCE, HeartbeatEpoch(ring.epoch))
        if silence:
            raise silence
        watched, quiet = sum(each.watched for each in answers.values()), sum(each.quiet for each in answers.values())
        braked = self._throttle.braked_since is not None
        self._throttle.update(watched, quiet, context.world.now())
        if braked != (self._throttle.braked_since is not None):
            state = "off" if braked else "on"
            log.warning("%s: %d of %d hosts are silent; the brake on moves is %s", context.name, quiet, watched, state)
        doubtful = [name for each in answers.values() for name in each.doubtful]
        self._room_may_have_come |= not set(self._doubtful).issubset(doubtful)
        self._doubtful = doubtful
        self._stranded = [name for each in answers.values() for name in each.stranded]

    def _leavers(self, hosts: list[str]) -> list[str]:
        """Those not yet refused go first, and among them the highest priority."""
        requests, known = self._leader.requests, self._priorities
        self._priorities = {}
        for key in dict.fromkeys(key for host in hosts for key in requests.keys_on(host)):
            stamp = key, requests.nodes[key].version
            if stamp not in known and (cached := requests.get(key)):
                known[stamp] = cached.record.spec.priority if _leaves(cached.record.spec) else None
            self._priorities[stamp] = known[stamp]
        leavers = {key: priority for (key, _), priority in self._priorities.items() if priority is not None}
        self._refused = {key: tries for key, tries in self._refused.items() if key in leavers}
        due = {key: self._refused.get(key, (0, 0))[0] for key in leavers}
        ready = [key for key in due if due[key] <= self._round or self._room_may_have_come]
        self._room_may_have_come = False
        return sorted(ready, key=lambda key: (due[key], -leavers[key], key))

    async def _reschedule(self, key: str, stranded: list[str], patience: float) -> bool:
        plan, lost = await self._move_service.decide(key, partial(self._relocate, stranded), patience, gone=True)
        if plan is None:
            return False
        await self._move_service.commit(plan)
        log.info("%s: %s has left the lost %s", self._context.name, key, ", ".join(lost))
        for change in plan.changes:
            if change.new and not change.new.grants:
                self._context.meter.count("preemption")
        nudge(self._context, [name for record in plan.booked for name in record.hosts])
        return True

    async def _relocate(
        self, stranded: list[str], trial: MoveTrial, cached: CachedRequest | None
    ) -> tuple[Plan | None, list[str]]:
        """Also the lost hosts that the request leaves."""
        if cached is None or not _leaves(cached.record.spec):
            return None, []
        table, old, key = trial.table, cached.record, cached.record.spec.key
        named = set(stranded).intersection(old.hosts)
        lost = [name for name in old.hosts if name in named and table.hosts[name].record.state == LOST]
        moving = instances_on(old, lost)
        if lost and old.moves:
            trial.assume_aborted(key)
        allowed = table.present & ~table.mask_of(self._doubtful)
        trial.may_follow_group = _leaves
        evictions: list[Change] = []
        victims: list[RequestRecord] = []
        with suppress(OutOfBudget):
            refusal = await relocate(trial, key, moving, allowed) if moving else None
            evictor = self._queue.evictor(trial.target_finder.snapshot)
            if isinstance(refusal, NoRoom) and evictor and await _evict_for(trial, key, lost, allowed, evictor):
                refusal, evictions, victims = None, evictor.changes(old.spec), evictor.victims
            if refusal and key not in self._refused:
                log.warning("%s: %s stays on a lost host: %s", self._context.name, key, refusal.detail)
        new = trial.record(key)
        if not lost or (moving and instances_on(new, lost) == moving):
            return None, []
        parts = [trial.target_finder.plan(cached, new.evicting(victims))]
        for other in (each for each in trial.moved_keys if each != key):  # Its `together` group.
            if (mate := self._leader.requests.get(other)) is None or mate.record != trial.before(other):
                return None, []
            parts.append(trial.target_finder.plan(mate, trial.record(other)))
        plan = joined(parts)
        return structs.replace(plan, changes=[*evictions, *plan.changes]), lost


async def _evict_for(trial: MoveTrial, key: str, lost: list[str], allowed: Mask, evictor: Evictor) -> bool:
    """Move all that is still on lost hosts into the room of lower work. False if it stays."""
    record, mark, stays = trial.record(key), trial.mark(), True
    moving = instances_on(record, lost)
    try:
        if await trial.target_finder.evict_for(record, moving, allowed, evictor):
            stays = await trial.try_move(key, moving, allowed) is not None
    finally:
        if stays:
            trial.rewind(mark)
    return not stays


def _leaves(spec: RequestSpec) -> bool:
    return spec.reschedule and spec.unit is None  # Units have a unit reconciler of their own.


Stage = Callable[[RequestRecord, Sequence[Hop]], RequestRecord]


class Moves:
    """The entry point for lost hosts, moves, draining and defragmenting, on any replica."""

    def __init__(
        self,
        context: Context,
        leader: LeaderState,
        applier: Applier,
        tickets: Tickets,
        lifecycle: Lifecycle,
        chain: Chain,
        solver: Runner,
        pace: FailoverSettings,
        queue: Queue,
    ) -> None:
        self.heartbeats = Heartbeats(context, pace)
        self.misplaced = MisplacedRequests(context, leader)
        self._context = context
        self._lifecycle = lifecycle
        self.service = MoveService(context, leader, applier, tickets, chain, solver)
        self.rescheduler = Rescheduler(context, leader, self.service, pace, queue)

    async def claim(self, wanted: MoveRequest) -> Claimed:
        context = self._context
        if wanted.uid is None:  # A repeat must not reach the id's next holder.
            found = await self._lifecycle.amend(wanted.key, None, lambda record: record)
            wanted = structs.replace(wanted, uid=found.uid)
        return await context.persist(
            lambda ring: context.link.call(ring.coordinator, CLAIM, wanted), context.set_seconds
        )

    async def confirm(self, key: str, uid: str | None, hops: Sequence[Hop] = ()) -> RequestRecord:
        return await self._settle(plans.confirmed, key, uid, hops)

    async def abort(self, key: str, uid: str | None, hops: Sequence[Hop] = ()) -> RequestRecord:
        return await self._settle(plans.aborted, key, uid, hops)

    async def plan(self, goal: Goal) -> MovePlan:
        context = self._context
        seconds = CALL_SECONDS + goal.seconds
        return await context.persist(lambda ring: context.link.call(ring.coordinator, PLAN, goal), seconds)

    async def _settle(self, stage: Stage, key: str, uid: str | None, hops: Sequence[Hop]) -> RequestRecord:
        def change(record: RequestRecord) -> RequestRecord:
            nonlocal hops
            hops = hops or hops_of(record, record.moves)  # So that a repeat touches only the move that was seen first.
            return stage(record, hops)

        return await self._lifecycle.amend(key, uid, change)
