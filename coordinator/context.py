"""The dependencies that all parts of a replica share, and retries of a call across a change of the ring."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from ring.backoff import Backoff
from ring.clock import Clock
from ring.clock_sync import read_record
from ring.errors import GaveUp, RingMoved, Unavailable, Unreachable
from ring.hashring import Ring
from ring.link import Link, Method
from ring.membership import Membership
from ring.meter import Meter
from ring.store import Node, Reader, Store
from ring.tasks import Controllers, Tasks
from ring.world import World
from scheduler.model.records import Claim, request_path
from scheduler.shard.shard import Shard

T = TypeVar("T")
Q = TypeVar("Q")

CALL_SECONDS = 15.0
"""Long enough for a takeover, or for ZooKeeper to elect a leader."""
_BACKOFF = Backoff(0.005, 0.1)

IsOpen = Callable[[], bool]
"""Whether the client is still waiting for its answer."""


@dataclass(frozen=True)
class Context:
    """The dependencies that every part of a replica is given."""

    name: str
    store: Store
    world: World
    clock: Clock
    tasks: Tasks
    membership: Membership
    link: Link
    shard: Shard
    reader: Reader
    solve_seconds: float
    meter: Meter
    controllers: Controllers

    @property
    def coordinates(self) -> bool:
        return self.membership.joined and self.membership.ring.coordinator == self.name

    @property
    def set_seconds(self) -> float:
        """How long a call may take that needs a search. A set that loses its hosts twice is solved three times."""
        return CALL_SECONDS + 3 * self.solve_seconds

    async def persist(self, attempt: Callable[[Ring], Awaitable[T]], seconds: float = CALL_SECONDS) -> T:
        """Repeat `attempt` under the latest ring while a peer is silent. Without the store, fail at once."""
        failures, cause = 0, "a replica or the store is slow"
        try:
            async with asyncio.timeout(seconds):
                while True:
                    joined = self.membership.joined
                    if not joined and self.store.session is None:
                        raise GaveUp(self.store.failure or f"replica {self.name} has no connection to the store")
                    try:
                        if not joined:
                            raise RingMoved(f"replica {self.name} is joining the ring")
                        if not self.clock.aligned:
                            raise Unreachable(f"replica {self.name} is asking the others for the time")
                        return await attempt(self.membership.ring)
                    except Unavailable as error:
                        failures, cause = failures + 1, error.detail
                        pause = _BACKOFF.after(failures)
                        if isinstance(error, RingMoved) and pause == _BACKOFF.longest_seconds:
                            self.membership.mark_stale()  # The one who is behind may be this replica.
                    await asyncio.sleep(pause)
        except TimeoutError:
            raise GaveUp(f"no answer within {seconds:g} s: {cause}") from None

    async def at_most_once(self, attempt: Callable[[Ring], Awaitable[T]], seconds: float = CALL_SECONDS) -> T:
        """As `persist`, but what may have arrived is not sent again: the lost copy could undo a later edit."""

        async def unless_in_doubt(ring: Ring) -> T:
            try:
                return await attempt(ring)
            except Unreachable:
                raise
            except Unavailable as error:
                raise GaveUp(error.detail) from error

        return await self.persist(unless_in_doubt, seconds)

    async def call_leader_once(
        self, method: Method[Q, T], at_epoch: Callable[[int], Q], seconds: float = CALL_SECONDS
    ) -> T:
        return await self.at_most_once(
            lambda ring: self.link.call(ring.coordinator, method, at_epoch(ring.epoch)), seconds
        )

    async def stamp(self) -> float:
        """The cluster's time, for a call that may arrive before this replica has it, or after it has missed a step."""

        async def look_for_a_step(_ring: Ring) -> None:
            await self.store.sync()
            await read_record(self.clock, self.store)

        while not self.clock.current:
            await self.persist(look_for_a_step)
        return self.world.wall_time()

    def ring_at(self, epoch: int) -> Ring:
        """For a call that was made under that epoch."""
        if self.membership.ring.epoch != epoch:
            raise RingMoved(f"ring {epoch} is no longer current")
        return self.membership.ring

    def tell(self, peer: str, method: Method[Q, Any], message: Q) -> None:
        """Send to any replica, this one included, without waiting. The message may be lost."""

        async def here() -> None:
            await self.link.call(peer, method, message)

        if peer == self.name:
            self.tasks.start(here())
        else:
            self.link.notify(peer, method, message)

    async def ask_all(
        self, shards: Iterable[str], method: Method[Q, T], question: Q
    ) -> tuple[dict[str, T], Unavailable | None]:
        """The answers that came, and why one did not. A refusal needs them all; a placement may do with fewer."""
        names = list(shards)
        calls = (self.link.call(name, method, question) for name in names)
        answers: dict[str, T] = {}
        silence = None
        for name, answer in zip(names, await asyncio.gather(*calls, return_exceptions=True), strict=True):
            if isinstance(answer, Unavailable) and not isinstance(answer, RingMoved):
                silence = answer
            elif isinstance(answer, BaseException):
                raise answer
            else:
                answers[name] = answer
        return answers, silence

    async def look_up(self, key: str, *, fresh: bool = True) -> tuple[Node | None, Claim]:
        """A request's node, and the claim to write over what was seen."""
        if fresh:
            await self.shard.barrier()
        sweep = self.shard.slice.rules.sweep  # Taken first: a sweep during the read must void the claim.
        node = await self.reader.read(request_path(key))
        return node, Claim(sweep, node.version if node else None)
