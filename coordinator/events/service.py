"""Streams of events and long polls at one replica. Readers pull, so a slow one costs no memory and delays nobody."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

from coordinator.context import Context, IsOpen
from coordinator.events.entries import OPENED, RESET, STREAM, Commit, Cursor, Event, Filter, origin_of
from coordinator.events.follower import Follower
from ring import journal
from ring.errors import Unavailable
from ring.journal import Position
from ring.tasks import wait_at_most
from scheduler.errors import Busy

T = TypeVar("T")

STREAMS, POLLS = "event streams", "long polls"
MOST = {STREAMS: 256, POLLS: 2_048}
"""Together they leave room among a replica's connections for other calls."""
_GLANCE_SECONDS = 2.0
"""How often a listener looks whether its client has left."""
_EVENTS_AT_A_TIME = 1_000
_READERS_AT_THE_STORE = 2

Send = Callable[[list[Event], Cursor], Awaitable[None]]
"""Is given events, which may be none, and where the stream stands after them."""


class Events:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._follower = Follower(context)
        self._at_the_store = asyncio.Semaphore(_READERS_AT_THE_STORE)
        self._deadlines: dict[asyncio.Timeout, None] = {}
        self._closed = False
        self.listeners = Counter[str]()

    async def run(self) -> None:
        await self._follower.run()

    def close(self) -> None:
        """End every stream and answer every long poll now, so that none holds up a shutdown."""
        self._closed = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    async def poll(
        self,
        names: Iterable[str],
        read: Callable[[], Awaitable[T]],
        settled: Callable[[T], bool],
        seconds: float,
        is_open: IsOpen,
    ) -> T:
        """What `read` gives, once that is settled or the time is up. It must change only with one of the names."""
        with self._follower.watching(names) as touched:
            if not settled(value := await read()):
                async with self._listening(POLLS, seconds):
                    while is_open():
                        await wait_at_most(touched, _GLANCE_SECONDS)
                        if touched.is_set():
                            touched.clear()
                            if settled(value := await read()):
                                break
            return value

    async def stream(self, after: Cursor | None, wanted: Filter, send: Send, seconds: float, is_open: IsOpen) -> None:
        """Send events for so long. `send` is called at once, and then at least every few seconds."""
        with self._follower.watching():
            async with self._listening(STREAMS, seconds):
                end = await self._end()
                if after is None or after.origin not in (0, end.origin) or after._replace(origin=end.origin) > end:
                    after = await _begin_anew(end, RESET if after else OPENED, send)
                else:
                    after = after._replace(origin=end.origin)
                    await send([], after)
                while is_open():
                    try:
                        after = await _pass_on(await self._read(after.position), after, wanted, send)
                    except journal.Trimmed:
                        after = await _begin_anew(await self._end(), RESET, send)

    async def _end(self) -> Cursor:
        position = await self._context.persist(lambda _ring: self._follower.end())
        return Cursor(position, 0, origin_of(self._context.clock))

    async def _read(self, position: Position) -> tuple[list[Commit], Position]:
        """The entries from a position on, after a short wait if there are none, and the position after them."""
        follower = self._follower
        if follower.tail and position >= follower.tail.end:
            await follower.moved.wait(_GLANCE_SECONDS)
        if follower.tail is None:
            raise Unavailable(f"replica {self._context.name} cannot read the journal")
        if position >= follower.tail.start:
            return follower.tail.since(position), max(position, follower.tail.end)
        async with self._at_the_store:
            page, end = await journal.read_entries(self._context.store, position)
        origin = origin_of(self._context.clock)
        return [Commit(*entry, origin) for entry in page], end

    @asynccontextmanager
    async def _listening(self, kind: str, seconds: float) -> AsyncIterator[None]:
        """Take a place, and leave the block when the time is up or the replica shuts down."""
        if self.listeners[kind] >= MOST[kind]:
            raise Busy(f"this replica is at its limit of {MOST[kind]} {kind}")
        self.listeners[kind] += 1
        deadline = asyncio.timeout(0 if self._closed else seconds)
        try:
            async with deadline:
                self._deadlines[deadline] = None
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            self._deadlines.pop(deadline, None)
            self.listeners[kind] -= 1


async def _begin_anew(cursor: Cursor, action: str, send: Send) -> Cursor:
    await send([Event(str(cursor), STREAM, action)], cursor)
    return cursor


async def _pass_on(read: tuple[list[Commit], Position], after: Cursor, wanted: Filter, send: Send) -> Cursor:
    (commits, end), events = read, list[Event]()
    for commit in commits:
        events += commit.events[after.seen :] if commit.position == after.position else commit.events
        if len(events) >= _EVENTS_AT_A_TIME:
            await send(wanted.pick(events), Cursor(commit.position.following(), 0, after.origin))
            events = []
            await asyncio.sleep(0)  # A reader that is far behind must not keep the replica to itself.
    after = max(after, Cursor(end, 0, after.origin))
    await send(wanted.pick(events), after)
    return after
