"""The site's readings, in every replica's memory. Reports pass through the coordinator, so all see one order."""

import asyncio
from collections.abc import Mapping

from msgspec import Struct

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.policy.in_force import InForce
from ring.hashring import Ring
from ring.link import Method
from scheduler.policy import limits
from scheduler.policy.gates import GateMemory, Gates
from scheduler.policy.readings import Aged, Sheet, Value, Values


class SiteReport(Struct, frozen=True):
    epoch: int
    values: Values
    seconds: float
    config: int = 0
    """The coordinator's count of changes. A damped gate must see the readings from before the report, too."""


class Epoch(Struct, frozen=True):
    epoch: int


class SiteCopy(Struct, frozen=True):
    readings: dict[str, Aged]
    gates: dict[str, GateMemory]


REPORT = Method("site_report", SiteReport, Done)
MERGE = Method("site_merge", SiteReport, Done)
COPY = Method("site_copy", Epoch, SiteCopy)


class Site:
    def __init__(self, context: Context, in_force: InForce) -> None:
        self.gates = Gates()
        self.changes = 0
        self._context = context
        self._in_force = in_force
        self._sheet = Sheet()
        self._seat: object = None
        """Under which it has heard every report."""
        self._in_order = asyncio.Lock()
        context.link.serve(REPORT, self._spread)
        context.link.serve(MERGE, self._merge)
        context.link.serve(COPY, self._copy)

    @property
    def complete(self) -> bool:
        return self._seat == self._context.membership.seat

    def values(self) -> Mapping[str, Value]:
        self.changes += self._sheet.expire(self._context.world.now())
        return self._sheet.values

    def version(self) -> int:
        """Rises whenever a reading changes or runs out."""
        self.values()
        return self.changes

    def observe(self) -> None:
        """Let the gates see the readings, the time and the policies as they are."""
        world = self._context.world
        self.gates.observe(self._in_force.rulebook, self.values(), world.wall_time(), world.now())

    async def report(self, values: Values, seconds: float) -> None:
        await self._context.persist(
            lambda ring: self._context.link.call(ring.coordinator, REPORT, SiteReport(ring.epoch, values, seconds))
        )

    async def catch_up(self, ring: Ring) -> None:
        """After joining, get what was reported before."""
        if self.complete:
            return
        async with self._in_order:
            context, seat = self._context, self._context.membership.seat
            if not self.complete and ring.coordinator != context.name:
                await context.shard.barrier()
                copy = await context.link.call(ring.coordinator, COPY, Epoch(ring.epoch))
                self._sheet, now = Sheet(), context.world.now()
                for name, reading in copy.readings.items():
                    self._sheet.merge({name: reading.value}, now + reading.seconds_left)
                self.gates.adopt(self._in_force.rulebook, copy.gates, now)
                self.changes += 1
            self._seat = seat

    async def _spread(self, report: SiteReport) -> Done:
        await self._context.shard.barrier()
        ring = self._context.ring_at(report.epoch)
        self.values()
        self._sheet.check_room(report.values, limits.SITE_READINGS, "the site")
        stamped = SiteReport(report.epoch, report.values, report.seconds, self._in_force.config)
        _, silence = await self._context.ask_all(ring.members, MERGE, stamped)
        if silence:
            raise silence
        self._context.ring_at(report.epoch)  # A replica that has joined meanwhile may have made its copy too early.
        return Done()

    async def _merge(self, report: SiteReport) -> Done:
        deadline = self._context.world.now() + report.seconds
        async with self._in_order:
            if report.config > self._in_force.config:
                await self._context.shard.barrier()
            self.observe()
            self._sheet.merge(report.values, deadline)
            self.changes += 1
            self.observe()
        return Done()

    async def _copy(self, question: Epoch) -> SiteCopy:
        self._context.ring_at(question.epoch)
        async with self._in_order:  # A report that the asker has already heard may still be waiting here.
            self.observe()
            now = self._context.world.now()
            return SiteCopy(self._sheet.aged(now), self.gates.memories(now))
