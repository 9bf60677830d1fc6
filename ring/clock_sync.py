"""Keep this replica's `Clock` on the cluster's time. The coordinator's is the reference, and it alone steps it."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from msgspec import Struct
from msgspec.structs import replace

from ring import codec
from ring.backoff import Backoff
from ring.clock import SYNC_SECONDS, TOLERANCE_SECONDS, Clock, ClockRecord, agreed_error
from ring.errors import Unavailable
from ring.hashring import Ring
from ring.link import Link, Method
from ring.membership import RING, Membership
from ring.store import Check, Committed, Op, Store, put_or_create

log = logging.getLogger(__name__)

CLOCK = "/clock"
_SAVE_SECONDS = 10.0
_ANSWER_SECONDS = 1.0
_BACKOFF = Backoff(0.005, 0.2)


class Sample(Struct, frozen=True):
    time: float
    error: float
    steps: int | None
    """None from a replica that is not aligned."""


_SAMPLE = Method("clock", bool, Sample)

OnRestart = Callable[[float, float, int], Awaitable[list[Op]]]
"""Given the last time that was stored, the new time and the epoch. Its writes land before any replica serves."""


async def read_record(clock: Clock, store: Store) -> tuple[ClockRecord, int | None]:
    """With its version. A clock that has missed a step is no longer aligned afterwards."""
    (node,) = await store.read([CLOCK])
    record = codec.decode(node.data, ClockRecord) if node else ClockRecord()
    clock.compare(record)
    return record, node.version if node else None


class ClockSync:
    """The loop that synchronises one replica's clock with the leader's."""

    def __init__(self, clock: Clock, store: Store, membership: Membership, link: Link, on_restart: OnRestart) -> None:
        self.first_aligned = asyncio.Event()
        self._clock = clock
        self._store = store
        self._membership = membership
        self._link = link
        self._on_restart = on_restart
        self._voters = 1
        """The most members seen at once, so that a lone survivor does not impose its wall clock."""
        self._warned = False
        link.serve(_SAMPLE, self._sample)

    async def run(self) -> None:
        pauses = _BACKOFF.pauses()
        while True:
            if self._membership.joined:
                with contextlib.suppress(Unavailable):
                    await self._sync(self._membership.ring)
            if self._clock.aligned:
                self.first_aligned.set()
                self._warn_of_error()
                pauses = _BACKOFF.pauses()
                await self._membership.changed.wait(SYNC_SECONDS)
            else:
                await self._membership.changed.wait(next(pauses))

    async def _sample(self, _question: bool) -> Sample:
        clock = self._clock
        return Sample(clock.time(), clock.error(), clock.record.steps if clock.aligned else None)

    async def _sync(self, ring: Ring) -> None:
        clock, name = self._clock, self._membership.name
        self._voters = max(self._voters, len(ring.members))
        record, version = await read_record(clock, self._store)
        peers = [peer for peer in ring.members if peer != name]
        if not clock.aligned:
            await asyncio.gather(*(self._follow(peer, record) for peer in peers))
        elif ring.coordinator != name:
            await self._follow(ring.coordinator, record)
        if ring.coordinator == name:
            await self._lead(ring, peers, record, version)

    async def _ask(self, peer: str) -> Sample | None:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self._link.call(peer, _SAMPLE, True)
        except (Unavailable, TimeoutError):
            return None

    async def _follow(self, peer: str, record: ClockRecord) -> None:
        """The peer read its clock during the call. This one moves only as far as it must to agree with that."""
        clock, loop = self._clock, asyncio.get_running_loop()
        began = loop.time()
        sample = await self._ask(peer)
        took = loop.time() - began
        if sample and sample.steps == record.steps and took <= _ANSWER_SECONDS:
            behind = sample.time - clock.time()
            clock.align(record, min(max(behind, 0.0), behind + took + 0.001))  # The loop may count whole milliseconds.

    async def _lead(self, ring: Ring, peers: list[str], record: ClockRecord, version: int | None) -> None:
        clock = self._clock
        if clock.aligned:
            samples = await asyncio.gather(*map(self._ask, peers))
            errors = [sample.error for sample in samples if sample and sample.steps == record.steps]
            now, shift = clock.time(), agreed_error([clock.error(), *errors], self._voters)
            if not shift and now - record.time < _SAVE_SECONDS:
                return
            wanted = record.stepped(now, now + shift) if shift else replace(record, time=now)
        else:  # No replica has the time, and an outage cannot be told from a wall clock that has jumped.
            shift = clock.error()
            wanted = record.stepped(record.time, clock.time() + shift)
        ops: list[Op] = [Check(RING, ring.epoch), put_or_create(CLOCK, codec.encode(wanted), version)]
        if not clock.aligned:
            ops += await self._on_restart(record.time, wanted.time, ring.epoch)
        if isinstance(await self._store.commit(ops), Committed):
            if clock.aligned and shift:
                log.warning("the cluster's time moves by %+.0f s, to that of most replicas; nothing ends early", shift)
            clock.align(wanted, shift)

    def _warn_of_error(self) -> None:
        error = self._clock.error()
        if abs(error) > 2 * TOLERANCE_SECONDS and not self._warned:
            self._warned = True
            log.warning("%s: this machine's clock is %+.0f s off the cluster's time", self._membership.name, error)
        elif abs(error) < TOLERANCE_SECONDS:
            self._warned = False
