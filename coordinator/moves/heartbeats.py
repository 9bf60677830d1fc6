"""Heartbeats: an owner receives them, and marks silent hosts as lost. Only the opt-in and the state are stored.

Invariant: a host is marked lost only after a whole grace during which it could have been heard. That is: under one
ring, with the store and every peer in reach, and with this process running.
"""

import asyncio
import logging
from functools import partial

from msgspec import Struct, structs

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.moves.failure_detector import DEFAULT_GRACE_SECONDS, FailoverSettings, FailureDetector
from ring.errors import Fault, RingMoved
from ring.link import Method
from scheduler.model.hosts import LOST
from scheduler.shard.decisions import existing_host, revise_host
from scheduler.shard.draft import Draft

log = logging.getLogger(__name__)

_MARKS_AT_ONCE = 1_000
_QUIET_PART_OF_GRACE = 0.5  # Hosts that stop together are lost some heartbeats apart; the brake must not wait.


class Beat(Struct, frozen=True, array_like=True):
    epoch: int
    host: str
    grace: float | None
    """None keeps the stored one. 0 opts the host out."""


class HeartbeatEpoch(Struct, frozen=True):
    epoch: int


class Silence(Struct, frozen=True):
    """One owner's report on its silent hosts."""

    watched: int
    quiet: int
    doubtful: list[str]
    """Quiet, but not yet lost."""
    stranded: list[str]
    """Lost, silent for a whole grace up to now, and with instances."""


BEAT = Method("beat", Beat, Done, unhurried=True)
SILENCE = Method("silence", HeartbeatEpoch, Silence)
ALARM = Method("alarm", Done, Done)
"""An owner tells the coordinator that it has stranded hosts."""


class Heartbeats:
    """Receives the heartbeats of this replica's hosts, and stores their changes of state."""

    def __init__(self, context: Context, pace: FailoverSettings) -> None:
        self._context = context
        self._slice = context.shard.slice
        self._pace = pace
        self._failure_detector = FailureDetector(pace)
        self._clock = 0.0
        """Seconds of listening. Heartbeats wait unread while the process stalls, so that time does not count."""
        self._storing: set[str] = set()
        """Hosts with a heartbeat on its way to the store. The table shows it already, but it may yet fail."""
        self._listening_under: tuple[int, int] | None = None
        self._closed = False
        self._marking: asyncio.Task[None] | None = None
        self._alarmed_at = -pace.round_seconds
        context.link.serve(BEAT, self._hear)
        context.link.serve(SILENCE, self._silence)

    async def send(self, host: str, grace: float | None) -> None:
        link = self._context.link
        await self._context.persist(lambda ring: link.call(ring.owner(host), BEAT, Beat(ring.epoch, host, grace)))

    async def run(self) -> None:
        world, pace = self._context.world, self._pace
        while True:
            before = world.now()
            await asyncio.sleep(pace.tick_seconds)
            elapsed = world.now() - before
            self._clock += min(elapsed, 2 * pace.tick_seconds)
            conditions = self._conditions() if elapsed < pace.stall_seconds else None
            if conditions is not None and conditions == self._listening_under:
                self._look()
            elif conditions is not None:
                hosts = self._slice.table.hosts
                graces = {name: host.record.grace for name, host in hosts.items() if host.record.grace}
                self._failure_detector.restart(graces, self._clock)
            self._listening_under = conditions

    def close(self) -> None:
        """For a replica that has begun to turn calls away, heartbeats among them: it takes no more hosts for lost."""
        self._closed = True

    def _conditions(self) -> tuple[int, int] | None:
        """What must stay the same throughout a grace; None if a heartbeat might not get through now."""
        context, ring = self._context, self._context.membership.ring
        if self._closed or not context.shard.ready or self._slice.rules.restoring:
            return None
        return (ring.epoch, self._slice.rules.restores) if all(map(context.link.reaches, ring.members)) else None

    def _listening(self) -> bool:
        return self._listening_under is not None and self._listening_under == self._conditions()

    def _look(self) -> None:
        context, hosts = self._context, self._slice.table.hosts
        overdue, stranded = [], False
        for name in self._failure_detector.silent(self._clock):
            host = hosts.get(name)
            if host is None or not host.record.grace:
                self._failure_detector.forget(name)
            elif host.record.state != LOST:
                overdue.append(name)
            elif host.usage.instances:
                stranded = True
        if overdue and (self._marking is None or self._marking.done()):
            self._marking = context.tasks.start(self._mark(overdue[:_MARKS_AT_ONCE], context.membership.ring.epoch))
        if stranded and self._clock - self._alarmed_at >= self._pace.round_seconds:
            self._alarmed_at = self._clock
            context.tasks.start(self._alarm())

    async def _alarm(self) -> None:
        await self._context.link.call(self._context.membership.ring.coordinator, ALARM, Done())

    async def _mark(self, names: list[str], epoch: int) -> None:
        jobs = [self._context.shard.submit(partial(self._lose, name), epoch) for name in names]
        for name, lost in zip(names, await asyncio.gather(*jobs, return_exceptions=True), strict=True):
            if lost is True:
                self._failure_detector.note_loss(name, self._clock)
                log.warning("%s: host %s is lost: no heartbeat within its grace", self._context.name, name)
            elif isinstance(lost, BaseException) and not isinstance(lost, Fault):
                raise lost

    def _lose(self, name: str, draft: Draft) -> bool:
        """The job may have waited, so the silence is judged again."""
        host = draft.table.hosts.get(name)
        if host is None or not host.record.grace or not self._listening():
            return False
        return (
            self._failure_detector.is_silent(name, self._clock)
            and revise_host(draft, host, host.record.lost()) is not host
        )

    async def _hear(self, beat: Beat) -> Done:
        ring, host = self._slice.ring, self._slice.table.hosts.get(beat.host)
        if ring is None or ring.epoch != beat.epoch:
            raise RingMoved(f"ring {beat.epoch} is no longer current")
        if host is not None and host.record.grace and beat.grace in (None, host.record.grace):
            self._failure_detector.hear(beat.host, host.record.grace, self._clock)
            settled = beat.host not in self._storing
            if settled and (host.record.state != LOST or not self._failure_detector.may_return(beat.host, self._clock)):
                return Done()
        if await self._store(beat):
            self._failure_detector.note_return(beat.host, self._clock)
            log.info("%s: host %s is back", self._context.name, beat.host)
        if beat.grace == 0:
            self._failure_detector.forget(beat.host)
        return Done()

    async def _store(self, beat: Beat) -> bool:
        first = beat.host not in self._storing
        self._storing.add(beat.host)
        try:
            return await self._context.shard.submit(partial(self._store_beat, beat), beat.epoch)
        finally:
            if first:
                self._storing.discard(beat.host)

    def _store_beat(self, beat: Beat, draft: Draft) -> bool:
        """Says whether a lost host is back."""
        host = existing_host(draft, beat.host)
        grace = (host.record.grace or DEFAULT_GRACE_SECONDS) if beat.grace is None else beat.grace
        if grace:
            self._failure_detector.hear(beat.host, grace, self._clock)
        back = host.record.state == LOST and (not grace or self._failure_detector.may_return(beat.host, self._clock))
        revise_host(draft, host, structs.replace(host.record.found() if back else host.record, grace=grace))
        return back

    async def _silence(self, question: HeartbeatEpoch) -> Silence:
        return await self._context.shard.submit(self._count_silent, question.epoch)

    def _count_silent(self, draft: Draft) -> Silence:
        hosts = draft.table.hosts
        silent = [
            hosts[name] for name in self._failure_detector.silent(self._clock) if name in hosts and self._listening()
        ]
        stranded = [host.name for host in silent if host.record.state == LOST and host.usage.instances]
        gone = (hosts[name] for name in self._failure_detector.long_gone(self._clock) if name in hosts)
        written_off = {host.name for host in gone if host.record.state == LOST and not host.usage.instances}
        quiet = [
            name for name in self._failure_detector.silent(self._clock, _QUIET_PART_OF_GRACE) if name not in written_off
        ]
        doubtful = [name for name in quiet if name in hosts and hosts[name].record.state != LOST]
        return Silence(len(self._failure_detector) - len(written_off), len(quiet), doubtful, stranded)
