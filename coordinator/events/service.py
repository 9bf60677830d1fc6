"""The event service: it follows the journal, and feeds the streams and long polls of one replica.

All readers of a replica share one buffer of the newest entries, and each keeps only its position in it.
"""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from coordinator.calls import Done
from coordinator.context import Context, IsOpen
from coordinator.events.entries import OPENED, RESET, STREAM, Commit, Cursor, Event, Filter, origin_of
from ring import journal
from ring.errors import Fault, Unavailable
from ring.journal import Position
from ring.link import Method
from ring.tasks import Signal, wait_at_most
from scheduler.model.errors import Busy

_NAMES_KEPT = 50_000


class Tail:
    def __init__(self, start: Position) -> None:
        self.start = self.end = start
        """It holds every entry from `start` up to `end`."""
        self._commits = deque[Commit]()
        self._names = 0

    def extend(self, commits: list[Commit], end: Position) -> None:
        self._commits += commits
        self._names += sum(len(commit.names) for commit in commits)
        self.end = end
        while self._names > _NAMES_KEPT:
            dropped = self._commits.popleft()
            self._names -= len(dropped.names)
            self.start = dropped.position.following()

    def since(self, position: Position) -> list[Commit]:
        commits = []
        for commit in reversed(self._commits):  # Most readers are near the end.
            if commit.position < position:
                break
            commits.append(commit)
        return commits[::-1]


_BUSY_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS = 0.02, 0.1
_LINGER_SECONDS = 10.0
"""Finding the journal's end lists a whole segment, which is too much for each long poll of a series."""

_HURRY = Method("events_hurry", Done, Done)


def hurry_listeners(context: Context) -> None:
    """Have every replica read the journal now, as somebody is likely to wait for what was just written."""

    async def here() -> None:
        await context.link.call(context.name, _HURRY, Done())

    context.tasks.start(here())
    for name in context.membership.ring.members:
        context.link.notify(name, _HURRY, Done())


class JournalFollower:
    """Follows the journal for all of a replica's readers. While there are none, it reads nothing."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.tail: Tail | None = None
        """None while the journal is not being followed."""
        self.moved = Signal()
        """Fires when the tail has grown, or has been lost."""
        self._listeners = 0
        self._watchers: dict[str, dict[asyncio.Event, None]] = {}
        self._askers: list[asyncio.Future[Tail | None]] = []
        self._wanted, self._hurry = asyncio.Event(), asyncio.Event()
        context.link.serve(_HURRY, self._hurried)

    @contextmanager
    def watching(self, names: Iterable[str] = ()) -> Iterator[asyncio.Event]:
        """Keeps the follower going. The event is set when an entry lists one of the names, or may have."""
        touched, distinct = asyncio.Event(), dict.fromkeys(names)
        for name in distinct:
            self._watchers.setdefault(name, {})[touched] = None
        self._listeners += 1
        self._wanted.set()
        try:
            yield touched
        finally:
            self._listeners -= 1
            for name in distinct:
                del self._watchers[name][touched]
                if not self._watchers[name]:
                    del self._watchers[name]

    async def end(self) -> Position:
        """A position after every write that was acknowledged before the call. Only for one who is watching."""
        await self._context.shard.barrier()
        asker: asyncio.Future[Tail | None] = asyncio.get_running_loop().create_future()
        self._askers.append(asker)
        self._hurry.set()
        if (tail := await asker) is None:
            raise Unavailable(f"replica {self._context.name} cannot read the journal")
        return tail.end

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            pause, last_wanted = _BUSY_PAUSE_SECONDS, self._context.world.now()
            while self._listeners or self._context.world.now() < last_wanted + _LINGER_SECONDS:
                if self._listeners:
                    last_wanted = self._context.world.now()
                pause = _BUSY_PAUSE_SECONDS if await self._round() else min(1.5 * pause, _IDLE_PAUSE_SECONDS)
                await wait_at_most(self._hurry, pause)
            self._wanted.clear()
            self.tail = None

    async def _hurried(self, _call: Done) -> Done:
        if self._listeners:
            self._hurry.set()
        return Done()

    async def _round(self) -> bool:
        """Returns whether there was anything new."""
        self._hurry.clear()
        askers, self._askers = self._askers, []
        try:
            return await self._catch_up()
        except (Fault, journal.Trimmed):
            if self.tail:
                self._replace_tail(None)
            return False
        finally:
            for asker in askers:
                if not asker.done():
                    asker.set_result(self.tail)

    async def _catch_up(self) -> bool:
        store, tail = self._context.store, self.tail
        if tail is None:
            self._replace_tail(Tail(await journal.head(store)))
            return True
        before = tail.end
        while True:
            page, end = await journal.read_entries(store, tail.end)
            origin = origin_of(self._context.clock)
            commits = [Commit(position, data, origin) for position, data in page]
            tail.extend(commits, end)
            if commits:
                self._tell(commits)
            # A short page may be the end of a segment and not of the journal.
            if not page or (len(page) < journal.PAGE and end.epoch >= self._context.membership.ring.epoch):
                return end != before

    def _tell(self, commits: list[Commit]) -> None:
        self.moved.fire()
        if watchers := self._watchers:
            for commit in commits:
                for name in commit.names:
                    for touched in watchers.get(name, ()):
                        touched.set()

    def _replace_tail(self, tail: Tail | None) -> None:
        """Entries may go unseen across the gap, so every watcher has to look for itself."""
        self.tail = tail
        self.moved.fire()
        for watchers in self._watchers.values():
            for touched in watchers:
                touched.set()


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
    """Event streams and long polls. Readers pull, so a slow one costs no memory and delays nobody."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._follower = JournalFollower(context)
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
