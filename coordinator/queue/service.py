"""The queue controller: it runs rounds on the leader, and solver searches beside them."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from operator import itemgetter

from coordinator import queue_signals
from coordinator.calls import Attempt, Done
from coordinator.commit.applier import Applier
from coordinator.context import CALL_SECONDS, Context
from coordinator.leader.state import LeaderState
from coordinator.policy.chain import Chain
from coordinator.queue.order import QueuePolicy
from coordinator.queue.outsiders import Contender, Evictor
from coordinator.queue.pass_result import PassResult
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.reservations import ReservationPolicy
from coordinator.queue.rounds import Round, RoundContext
from coordinator.queue.waiters import Arrival, EquivalenceClass
from coordinator.queue_signals import ENTER, Entered
from ring.backoff import Backoff
from ring.errors import Fault, Unavailable, Unreachable
from ring.tasks import wait_at_most
from scheduler.model.errors import PlacementFailed, Refusal, Undecided
from scheduler.model.records import Entry
from scheduler.model.requests import RequestRecord
from scheduler.placement.place import PlacementResult, search
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.solver.problem import Runner

_BACKOFF = Backoff(1.0, 600.0)


class Searches:
    """Solver searches for waiters. Each tenant has one at a time, which leaves workers for callers."""

    def __init__(self, context: Context, solver: Runner, wake: Callable[[EquivalenceClass], None]) -> None:
        self._context = context
        self._solver = solver
        self._wake = wake
        self._unsolved: dict[str, dict[EquivalenceClass, PlacementResult]] = {}
        """By tenant, for as long as its searches run."""
        self._again_at: dict[EquivalenceClass, float] = {}

    def add(self, unsolved: Mapping[EquivalenceClass, PlacementResult]) -> None:
        for eq_class, result in unsolved.items():
            if eq_class.patient:
                if (tenant := eq_class.spec.tenant) not in self._unsolved:
                    self._context.tasks.start(self._run(tenant))
                self._unsolved.setdefault(tenant, {})[eq_class] = result

    def repeat_due(self) -> None:
        """A search may have run out of time only because the workers were busy, and no event will tell of that."""
        for eq_class in [eq_class for eq_class, at in self._again_at.items() if at <= self._context.world.now()]:
            del self._again_at[eq_class]
            if eq_class.waiters and eq_class.pending_reason and eq_class.pending_reason.code == Undecided.code:
                self._wake(eq_class)

    async def _run(self, tenant: str) -> None:
        own = self._unsolved[tenant]
        try:
            while own:
                eq_class = next(iter(own))
                await self._search(eq_class, own.pop(eq_class))
        finally:
            del self._unsolved[tenant]

    async def _search(self, eq_class: EquivalenceClass, result: PlacementResult) -> None:
        if not (eq_class.waiters and result.builder):
            return
        try:
            found = await search(result, self._solver, self._context.solve_seconds)
        finally:
            eq_class.searches += 1
            self._again_at[eq_class] = self._context.world.now() + _BACKOFF.after(eq_class.searches)
        if found.grants:
            eq_class.searched = found
            self._wake(eq_class)
        elif eq_class.would_evict:
            eq_class.searched_in_vain = True
            self._wake(eq_class)
        elif found.refusal and not eq_class.awake and eq_class not in self._unsolved[eq_class.spec.tenant]:
            eq_class.sleep(found.refusal, behind_reservation=eq_class.behind_reservation)


_CHECK_SECONDS = 1.0
_MOST_CONTENDERS = 50  # In one round.
_RETRY_FAILED_SECONDS = 10.0
_REST_SECONDS = 0.05  # After a round in vain. Unrelated releases must not keep the coordinator busy.
_BREATH_SECONDS = 0.005  # Between passes that wait for nothing, so that the replica serves other calls too.
_VAIN_OFFERS_PER_SECOND = 10  # Beyond these, freed room waits for the leader state's next look at the journal.


class Queue:
    """The queue controller. It runs a round whenever something may have changed for a waiter."""

    def __init__(
        self,
        context: Context,
        leader: LeaderState,
        chain: Chain,
        applier: Applier,
        solver: Runner,
        queue_policy: QueuePolicy,
        reserving: ReservationPolicy,
    ) -> None:
        self.contenders: list[Contender] = []
        self.planner = QueuePlanner(queue_policy, chain.applies, reserving, lambda: context.clock.record.gaps)
        self._round_context = RoundContext(context, leader, chain, self.planner, applier)
        self._context = context
        self._leader = leader
        self._searches = Searches(context, solver, self._wake_one)
        self._arrivals: list[Arrival] = []
        self._due = asyncio.Event()
        self._imports: dict[str, float] = {}
        """Calls whose hosts are still arriving, each with the time until which the queue waits for it."""
        self._offers: list[asyncio.Future[None]] = []
        """Calls that have made room, and are answered once the waiters have had their turn."""
        self._vain_offers: deque[float] = deque(maxlen=_VAIN_OFFERS_PER_SECOND)
        self._called = asyncio.Event()
        self._in_round = asyncio.Lock()
        self._behind = self._failed = False
        self._unconfirmed: list[PassResult] = []
        """The passes whose starts the request cache has yet to read."""
        self._recheck_at, self._retry_failed_at = 0.0, math.inf
        leader.requests.observers.append(self._observe)
        leader.entry_observers.append(self._note)
        leader.on_reopen.append(self.wake_all)
        context.link.serve(ENTER, self._enter)
        context.link.serve(queue_signals.NUDGE, self._nudge)
        context.link.serve(queue_signals.IMPORT, self._import)
        context.link.serve(queue_signals.RULES_CHANGED, self._read_rules)

    def wake(self, causes: Iterable[str]) -> None:
        """On the coordinator: try again the waiters that have one of these as their code, or among their reasons."""
        self.planner.wake(causes)
        self._due.set()

    def wake_all(self) -> None:
        self.planner.wake_all()
        self._due.set()

    def evictor(self, snapshot: Snapshot) -> Evictor:
        return Evictor(self._context, self._leader, self.planner, snapshot)

    async def waiters_first(self, priority: int) -> None:
        """Before a contender takes room by itself: let waiters of a higher priority see what has changed."""
        if (self.planner.stirred or self._in_round.locked()) and self._highest_priority > priority:
            await queue_signals.offer(self._context)

    @property
    def _highest_priority(self) -> float:
        return max((own[0].spec.priority for own in self.planner.room.by_age.values()), default=-math.inf)

    async def run(self) -> None:
        while True:
            await wait_at_most(self._due, _CHECK_SECONDS)
            self._searches.repeat_due()
            if (now := self._context.world.now()) >= self._recheck_at:
                self._recheck_at = now + _CHECK_SECONDS
                self.planner.recheck_reservation()
            if now >= self._retry_failed_at:
                self._retry_failed_at = math.inf
                self.planner.wake([PlacementFailed.code])
            self._due.clear()
            async with self._in_round:
                if not self._has_work():
                    continue
                fruitful = await self._serve()
            if not fruitful:
                await wait_at_most(self._called, _REST_SECONDS)
            if self._arrivals or self._offers or self.planner.stirred:
                self._due.set()

    async def _serve(self) -> bool:
        self._called.clear()
        arrivals, self._arrivals, offers, self._offers = self._arrivals, [], self._offers, []
        try:
            return await self._round(arrivals, offers)
        except Fault as fault:
            self._abandon(arrivals, offers, Unreachable(fault.detail))
            await asyncio.sleep(_REST_SECONDS)
            return True
        except Exception:
            self._abandon(arrivals, offers, Fault("the queue failed; `ringyard doctor` shows the error"))
            raise
        finally:
            self._arrivals[:0] = [arrival for arrival in arrivals if not arrival.answer.done()]
            self._offers += (each for each in offers if not each.done())

    def _abandon(self, arrivals: list[Arrival], offers: list[asyncio.Future[None]], fault: Fault) -> None:
        """Answer the callers of a round that broke off. Those that may have been written have their answers already."""
        for arrival in arrivals:
            arrival.settle(fault)
        _answer(offers)
        self.planner.retract(PassResult())
        self._behind = True
        self._due.set()

    def _has_work(self) -> bool:
        context, planner, now = self._context, self.planner, self._context.world.now()
        self._imports = {id: until for id, until in self._imports.items() if until > now}
        if self._imports and context.coordinates:
            return False
        if self._arrivals or self._offers:
            return True
        if not (context.coordinates and self._leader.open):
            return False
        rules = context.shard.slice.rules
        due = planner.stirred or planner.overdue(context.world.wall_time()) or planner.config != rules.config
        return rules.reservation != planner.reservation or (due and bool(planner.room.waiters))

    async def _round(self, arrivals: list[Arrival], offers: list[asyncio.Future[None]]) -> bool:
        if self._behind or arrivals or offers:
            self._behind = False
            await self._catch_up()
        await self._serve_contenders()
        one = Round(self._round_context, arrivals)
        try:
            await one.run()
        finally:
            if one.set_aside:
                self._retry_failed_at = min(self._retry_failed_at, self._context.world.now() + _RETRY_FAILED_SECONDS)
        if one.outcome.starts:
            self._unconfirmed.append(one.outcome)
        failed_again, self._failed = one.failed and self._failed, one.failed
        if failed_again or not (one.failed or one.outcome.unfinished):
            _answer(offers)
        if offers and not one.outcome.starts:
            self._vain_offers.append(self._context.world.now())
        if one.wrote and (one.outcome.open or not self._arrivals):  # Else the next round begins with it.
            await self._catch_up()
        if failed_again or (one.outcome.unfinished and not one.wrote):
            await asyncio.sleep(_REST_SECONDS if failed_again else _BREATH_SECONDS)
        elif not one.wrote and self.planner.stirred:
            await asyncio.sleep(0)  # It may have waited for nothing, and the next follows at once.
        self._searches.add(one.outcome.open)
        return bool(arrivals or one.outcome.starts or one.outcome.refusals or one.outcome.unfinished)

    async def _catch_up(self) -> None:
        """If a start has ended before the request cache read it, nothing else tells that its room is free again."""
        await self._leader.catch_up()
        outcomes, self._unconfirmed = self._unconfirmed, []
        for outcome in outcomes:
            if not all(self._runs(start.waiter) for start in outcome.starts):
                self.planner.retract(outcome)

    def _runs(self, waiter: RequestRecord) -> bool:
        cached = self._leader.requests.get(waiter.spec.key)
        return cached is not None and cached.record.uid == waiter.uid and bool(cached.record.grants)

    async def _serve_contenders(self) -> None:
        """Each goes after the waiters of a higher priority, and before the others."""
        by_age = self.planner.room.by_age
        lowest = min((own[-1].spec.priority for own in by_age.values()), default=math.inf)
        due = [(priority, key, each) for each in self.contenders if by_age for key, priority in each.due().items()]
        ahead = sorted((each for each in due if each[0] >= lowest), key=lambda each: -each[0])[:_MOST_CONTENDERS]
        for priority, alike in groupby(ahead, key=itemgetter(0)):
            if self._highest_priority > priority:
                await (one := Round(self._round_context, (), priority)).run()
                self._searches.add(one.outcome.open)
                self._unconfirmed.append(one.outcome)
                await self._catch_up()
            for _, key, contender in alike:
                with contextlib.suppress(Fault):  # Its own loop tries again.
                    await contender.try_again(key)
            await self._leader.catch_up()

    def _wake_one(self, eq_class: EquivalenceClass) -> None:
        eq_class.wake()
        self.planner.stirred = True
        self._due.set()

    async def _enter(self, attempt: Attempt) -> Entered:
        self._context.ring_at(attempt.epoch)
        order = attempt.order
        with contextlib.suppress(Unavailable):
            await self._context.shard.barrier()  # For the config.
        evaluated: PolicyResult | Refusal
        try:
            evaluated = await self._round_context.chain.evaluate(order.spec)
        except Refusal as refusal:
            if order.dry_run or not order.spec.wait:
                raise
            evaluated = refusal
        except Unavailable as error:
            raise Unreachable(error.detail) from error
        arrival = Arrival(attempt, evaluated, asyncio.get_running_loop().create_future())
        self._arrivals.append(arrival)
        self._called.set()
        self._due.set()
        return Entered(await arrival.answer)

    async def _nudge(self, nudge: queue_signals.Nudge) -> Done:
        room, hosts, vain = self.planner.room, self._leader.last_snapshot.table.hosts, self._vain_offers
        if not room.waiters or (len(vain) == vain.maxlen and self._context.world.now() < vain[0] + 1):
            return Done()
        if not nudge.hosts or any(name not in hosts or room.may_want(hosts[name].spec) for name in nudge.hosts):
            self._offers.append(answer := asyncio.get_running_loop().create_future())
            self._called.set()
            self._due.set()
            await answer
        return Done()

    async def _import(self, call: queue_signals.Import) -> Done:
        if call.ended:
            self._imports.pop(call.id, None)
            self._behind = True
            self._due.set()
        else:
            self._imports[call.id] = self._context.world.now() + CALL_SECONDS / 3
            async with self._in_round:  # A round that is under way could still see the first hosts.
                pass
        return Done()

    async def _read_rules(self, _call: Done) -> Done:
        await self._context.shard.barrier()
        return Done()

    def _observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        self.planner.observe(key, old, new, self._context.world.wall_time())
        if self.planner.stirred:
            self._due.set()

    def _note(self, entry: Entry) -> None:
        self.planner.note(entry)
        self._due.set()


def _answer(offers: Iterable[asyncio.Future[None]]) -> None:
    for offer in offers:
        if not offer.done():
            offer.set_result(None)
