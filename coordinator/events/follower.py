"""Follow the journal for all who listen at one replica. While nobody does, it reads nothing."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.events.entries import Commit, origin_of
from coordinator.events.tail import Tail
from ring import journal
from ring.errors import Fault, Unavailable
from ring.journal import Position
from ring.link import Method
from ring.tasks import Signal, wait_at_most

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


class Follower:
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
