"""One replica, wired together. It is given its store, its way to dial peers, its time and chance, and its solver."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial

from coordinator.backup.identity import Identities
from coordinator.backup.repairs import Repairs
from coordinator.backup.service import Backups
from coordinator.commit.applier import Applier
from coordinator.commit.shared import SharedRows
from coordinator.config_edits import ConfigEdits
from coordinator.context import Context
from coordinator.events.service import Events
from coordinator.explain import service as explain
from coordinator.gangs import Coordinator
from coordinator.health import Health
from coordinator.hints import Hints
from coordinator.host_edits import HostEdits
from coordinator.janitor import PASS_SECONDS, Janitor
from coordinator.jobs.service import Jobs
from coordinator.lifecycle import Lifecycle
from coordinator.moves.pace import Pace
from coordinator.moves.service import Moves
from coordinator.office.endings import TimerController
from coordinator.office.quotas import Tickets
from coordinator.office.service import Office
from coordinator.owner import Owner
from coordinator.policy.chain import Chain
from coordinator.pools import Pools
from coordinator.profiles.service import Profiles
from coordinator.queue.order import STARVING_SECONDS, Discipline
from coordinator.queue.reports import Reports
from coordinator.queue.service import Queue
from coordinator.reads import Reads
from coordinator.releases import Releases
from coordinator.resizes import Resizes
from coordinator.router import Router
from coordinator.solver.problem import Runner
from coordinator.solver.worker import WorkerPool
from coordinator.turns import Turns
from ring.clock import Clock
from ring.clock_sync import ClockSync
from ring.link import Dial, Link
from ring.membership import Membership
from ring.meter import Meter
from ring.reader import Reader
from ring.store import Store
from ring.tasks import Controllers, Tasks
from ring.world import World
from scheduler.records import skeleton
from scheduler.shard import Shard


@dataclass(frozen=True)
class Tuning:
    name_wait_seconds: float = 60.0
    """How long to wait for an earlier replica of the same name to expire."""
    solve_seconds: float = 5.0
    janitor_seconds: float = PASS_SECONDS
    starving_seconds: float = STARVING_SECONDS
    pace: Pace = field(default_factory=Pace)


class Replica:
    def __init__(
        self, name: str, url: str, store: Store, dial: Dial, world: World, tuning: Tuning, solver: Runner | None = None
    ) -> None:
        tasks, meter, clock = Tasks(), Meter(world.wall_time), Clock(world)
        world = replace(world, wall_time=clock.time)
        membership = Membership(store, world, name, url, skeleton(), tuning.name_wait_seconds, self._ring_changed)
        link, shard = Link(name, dial, tasks), Shard(store, membership, meter)
        self._clock_sync = ClockSync(clock, store, membership, link)
        reader, controllers = Reader(store, tasks), Controllers(name, world)
        self.context = context = Context(
            name, store, world, clock, tasks, membership, link, shard, reader, tuning.solve_seconds, meter, controllers
        )
        self._solver = solver or WorkerPool()
        self.turns = Turns(context)
        self._janitor = Janitor(context, tuning.janitor_seconds)
        self.chain = chain = Chain(context)
        self.router = Router(context, self.turns, Hints(context), chain)
        self.office = office = Office(context)
        shared, tickets = SharedRows(context, office), Tickets(context, office)
        self.applier = applier = Applier(context, shared, tickets)
        self.releases = Releases(context, applier)
        self.lifecycle = Lifecycle(context, applier)
        self.config = ConfigEdits(context)
        office.roster.observers.append(chain.observe)
        self.queue = Queue(context, office, self.chain, applier, self._solver, Discipline(tuning.starving_seconds))
        self.reports = Reports(context, office, self.queue.planner)
        self.resizes = Resizes(context, office, applier, self.queue.planner)
        self.chain.wake = self.queue.wake
        self.events = Events(context)
        self.moves = Moves(context, office, applier, tickets, self.lifecycle, self.chain, self._solver, tuning.pace)
        self.profiles = Profiles(context, office)
        self.identities = Identities(context)
        self.jobs = Jobs(context, office, self.lifecycle, applier, self.chain, self.identities)
        self.repairs = Repairs(context, office, shared)
        self.pools = Pools(context, shared, self.repairs)
        self.host_edits = HostEdits(context)
        self.backups = Backups(context)
        self.reads = Reads(context, self.turns)
        self.health = Health(context)
        self._timers = TimerController(context, office, applier)
        # These act only when the link or the leader calls them.
        Owner(context, chain.judge, self.repairs)
        explain.serve(context, chain.judge)
        Coordinator(context, office, applier, tickets, self._solver, chain.in_force)

    @property
    def ready(self) -> bool:
        return self.context.shard.ready and self.context.clock.aligned

    async def run(self) -> None:
        """Serve until cancelled. Closing the store then hands the slice over at once.

        Only a failure of the membership or of the shard's writer ends it: the slice is then safer with another replica.
        """
        context = self.context
        controllers = {
            "gossip": self.turns.gossip,
            "cleanup": self._janitor.run,
            "leader_state": self.office.run,
            "queue": self.queue.run,
            "policy": self.chain.run,
            "events": self.events.run,
            "heartbeats": self.moves.heartbeats.run,
            "moves": self.moves.rescheduler.run,
            "units": self.jobs.run,
            "timers": self._timers.run,
            "unreadable_records": self.health.run,
        }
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
        self.context.shard.wake()
