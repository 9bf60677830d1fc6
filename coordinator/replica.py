"""One replica, wired together. It is given its store, its way to dial peers, its time and chance, and its solver."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial

from coordinator.backup.repairs import Repairs
from coordinator.backup.service import Backups
from coordinator.calendar.controller import CalendarController
from coordinator.calendar.service import Windows
from coordinator.commit.applier import Applier
from coordinator.commit.lifecycle import Lifecycle
from coordinator.commit.shared_rows import SharedRows
from coordinator.context import Context
from coordinator.events.service import Events
from coordinator.explain import service as explain
from coordinator.health import Health
from coordinator.history.service import History, HistorySettings
from coordinator.identity import Identities, restart_ops
from coordinator.jobs.service import Jobs
from coordinator.leader.cross_shard import CrossShardScheduler
from coordinator.leader.garbage_collector import PASS_SECONDS, GarbageCollector
from coordinator.leader.past_use import PastUseKeeper
from coordinator.leader.quotas import Tickets
from coordinator.leader.request_index import RequestIndex
from coordinator.leader.state import LeaderState
from coordinator.leader.tenant_reports import TenantReports
from coordinator.leader.timer_controller import TimerController
from coordinator.moves.controller import Moves
from coordinator.moves.failure_detector import FailoverSettings
from coordinator.policy.chain import Chain
from coordinator.profiles.service import Profiles
from coordinator.queue.order import STARVING_SECONDS, QueuePolicy
from coordinator.queue.reports import QueueReports
from coordinator.queue.reservations import DEFAULT_RESERVING, ReservationPolicy
from coordinator.queue.service import Queue
from coordinator.request_edits import Scaling, TermEdits
from coordinator.resizes import Resizes
from coordinator.routing.edits import ConfigEdits, HostEdits, PoolEdits
from coordinator.routing.hints import RefusalHints
from coordinator.routing.owner import HostOwner
from coordinator.routing.reads import Reads
from coordinator.routing.releases import Releases
from coordinator.routing.router import Router
from coordinator.routing.shard_picker import ShardPicker
from ring.clock import Clock
from ring.clock_sync import ClockSync
from ring.fairness import FairSlots
from ring.link import Dial, Link
from ring.membership import Membership
from ring.meter import Meter
from ring.store import Reader, Store
from ring.tasks import Controllers, Tasks
from ring.world import World
from scheduler.model.past_use import HALF_LIFE_SECONDS, PastUses
from scheduler.model.records import skeleton
from scheduler.shard.shard import Shard
from scheduler.solver.problem import Runner
from scheduler.solver.worker import WorkerPool


@dataclass(frozen=True)
class Tuning:
    name_wait_seconds: float = 60.0
    """How long to wait for an earlier replica of the same name to expire."""
    solve_seconds: float = 5.0
    gc_seconds: float = PASS_SECONDS
    starving_seconds: float = STARVING_SECONDS
    usage_half_life_seconds: float = HALF_LIFE_SECONDS
    reserving: ReservationPolicy = DEFAULT_RESERVING
    pace: FailoverSettings = field(default_factory=FailoverSettings)
    history: HistorySettings | None = None


class Replica:
    """One server's scheduler: its shard, its router, and the controllers that run while it leads."""

    def __init__(
        self, name: str, url: str, store: Store, dial: Dial, world: World, tuning: Tuning, solver: Runner | None = None
    ) -> None:
        tasks, meter, clock = Tasks(), Meter(world.wall_time), Clock(world)
        world = replace(world, wall_time=clock.time)
        membership = Membership(store, world, name, url, skeleton(), tuning.name_wait_seconds, self._ring_changed)
        link, shard = Link(name, dial, tasks), Shard(store, membership, meter, clock.time)
        self._clock_sync = ClockSync(clock, store, membership, link, partial(restart_ops, store, world))
        reader, controllers = Reader(store, tasks), Controllers(name, world)
        self.context = context = Context(
            name, store, world, clock, tasks, membership, link, shard, reader, tuning.solve_seconds, meter, controllers
        )
        self._solver = solver or WorkerPool()
        self.shard_picker = ShardPicker(context)
        self._garbage_collector = GarbageCollector(context, tuning.gc_seconds)
        self.chain = chain = Chain(context)
        self.router = Router(context, self.shard_picker, RefusalHints(context), chain)
        self.leader = leader = LeaderState(context)
        shared, tickets = SharedRows(context, leader), Tickets(context, leader)
        self.applier = applier = Applier(context, shared, tickets)
        self.releases = Releases(context, applier)
        self.lifecycle = Lifecycle(context, applier)
        self.config = ConfigEdits(context)
        leader.requests.observers.append(chain.observe)
        self.queue = Queue(
            context, leader, self.chain, applier, self._solver, QueuePolicy(tuning.starving_seconds), tuning.reserving
        )
        self.queue.planner.past = past = PastUses(tuning.usage_half_life_seconds)
        self._past_use = PastUseKeeper(context, leader, past)
        self.tenants = TenantReports(context, leader, past)
        self.request_index = RequestIndex(context, leader)
        self.reports = QueueReports(context, leader, self.queue.planner)
        self.resizes = Resizes(context, leader, applier, self.queue)
        self.chain.wake = self.queue.wake
        self.events = Events(context)
        self.moves = Moves(
            context, leader, applier, tickets, self.lifecycle, self.chain, self._solver, tuning.pace, self.queue
        )
        self.scaling = Scaling(context, leader, applier, chain, self.queue.planner, self._solver)
        self.term_edits = TermEdits(context, self.applier)
        self.profiles = Profiles(context, leader)
        self.identities = Identities(context)
        self.jobs = Jobs(
            context,
            leader,
            self.lifecycle,
            applier,
            self.chain,
            self.identities,
            self.moves.service,
            self.queue,
        )
        self.repairs = Repairs(context, leader, shared)
        self.pools = PoolEdits(context, shared, self.repairs)
        self.host_edits = HostEdits(context)
        self.backups = Backups(context)
        self.reads = Reads(context, self.shard_picker)
        self.history: History | None = None
        if tuning.history:
            self.history = History(context, tuning.history, self.identities, self.queue.planner)
            self._garbage_collector.needed_from = self.history.needed_from
        self.health = Health(context, self.history)
        self._batches = CrossShardScheduler(context, leader, applier, tickets, self._solver, chain).batches
        self._timers = TimerController(context, leader, applier)
        self.windows = Windows(context, leader, self.config)
        self._calendar = CalendarController(context, leader, applier, self.config, self.queue.wake_all)
        self.explain_steps = FairSlots(explain.STEPS_AT_ONCE)
        # These act only when the link or the leader calls them.
        HostOwner(context, chain.judge, self.repairs)
        explain.serve(context, chain.judge)

    @property
    def ready(self) -> bool:
        return self.context.shard.ready and self.context.clock.aligned

    async def run(self) -> None:
        """Serve until cancelled. Closing the store then hands the slice over at once.

        Only a failure of the membership or of the shard's writer ends it: the slice is then safer with another replica.
        """
        context = self.context
        controllers = {
            "gossip": self.shard_picker.gossip,
            "cleanup": self._garbage_collector.run,
            "leader_state": self.leader.run,
            "batches": self._batches.run,
            "queue": self.queue.run,
            "past_use": self._past_use.run,
            "policy": self.chain.run,
            "events": self.events.run,
            "heartbeats": self.moves.heartbeats.run,
            "moves": self.moves.rescheduler.run,
            **self.jobs.controllers,
            "timers": self._timers.run,
            "calendar": self._calendar.run,
            "unreadable_records": self.health.run,
        }
        if self.history:
            controllers |= {"history": self.history.record, "history_reasons": self.history.note_reasons}
        supervise = context.controllers.supervise
        loops = (
            context.membership.run(),
            supervise("clock", self._clock_sync.run),
            self._once_aligned(context.shard.run),
            *(supervise(name, partial(self._once_aligned, loop)) for name, loop in controllers.items()),
        )
        running = [context.tasks.start(loop) for loop in loops]
        try:
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            await context.tasks.cancel()
            await context.store.close()
            await self._solver.close()

    async def _once_aligned(self, loop: Callable[[], Awaitable[None]]) -> None:
        await self._clock_sync.first_aligned.wait()
        await loop()

    def _ring_changed(self) -> None:
        self.context.link.follow(self.context.membership.ring.members)
        self.chain.follow_ring()
        self.context.shard.wake()
