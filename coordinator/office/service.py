"""Follow the journal while this replica coordinates, and act on the timers that come due."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from coordinator.amendments import Amendment, Amendments
from coordinator.context import Context
from coordinator.office.endings import ENDINGS
from coordinator.office.mirror import Mirror
from coordinator.office.roster import Roster
from coordinator.office.scene import Scene
from coordinator.office.timers import Timers
from coordinator.shared_ledger import SharedLedger
from ring import codec, journal
from ring.errors import Fault, RingMoved, Unavailable, Unreachable
from ring.journal import Position
from ring.tasks import wait_at_most
from scheduler.charges import device_sizes
from scheduler.loading import read_hosts
from scheduler.records import BUCKETS, REQUESTS, Entry, bucket_path, request_path

_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.1, 1.0
_KEEP_OPEN_SECONDS = 600.0
_OUTAGE_SECONDS = 2.0
_PER_READ = 500
_BUCKETS_PER_READ = 8
_MOST_TIMERS_ACTING = 200
_ENDINGS_TOGETHER = 50
_SMALL_GRANTS, _SMALL_BYTES = 4, 1_000


class Office:
    def __init__(self, context: Context, ledger: SharedLedger, amendments: Amendments) -> None:
        self.roster = Roster()
        self.timers = Timers(context.world, context.clock)
        self.timers.rules += ENDINGS
        self.entry_observers: list[Callable[[Entry], None]] = []
        self.on_reopen: list[Callable[[], None]] = []
        """Called when the roster has been read whole, so that journal entries were missed."""
        self._context = context
        self._ledger = ledger
        self._amendments = amendments
        self._mirror = Mirror(context.store, ledger, self.roster)
        self.roster.observers += [self.timers.observe, lambda *change: self._mirror.observe(*change)]
        self._position: Position | None = None
        self._callers: list[asyncio.Future[None]] = []
        self._asked = asyncio.Event()
        self._looking = asyncio.Lock()
        self._wanted_until = self._followed_at = 0.0
        self._epoch = -1
        self._acting = 0

    @property
    def open(self) -> bool:
        """Whether the roster is loaded. It may be a poll behind."""
        return self._position is not None

    @property
    def last_scene(self) -> Scene:
        """As somebody last left it, or is using it. Only for hints."""
        return self._mirror.scene

    async def catch_up(self) -> None:
        """Afterwards the roster has every write that was acknowledged before the call. Raises only `Unreachable`."""
        self._callers.append(caller := asyncio.get_running_loop().create_future())
        self._wanted_until = self._context.world.now() + _KEEP_OPEN_SECONDS
        self._asked.set()
        await caller

    @contextlib.asynccontextmanager
    async def scene(self, *, fresh: bool = True) -> AsyncIterator[Scene]:
        """For one user at a time; changes are taken back. It agrees with the roster until the user first awaits."""
        if fresh or not self.open:
            await self.catch_up()
        async with self._looking:
            mirror = self._mirror
            try:
                scene = await mirror.sync()
            except Unavailable as error:
                raise Unreachable(error.detail) from error
            if mirror is not self._mirror or not self.open:
                raise Unreachable("the coordinator is reading its requests again")
            with scene.trial():
                yield scene

    async def run(self) -> None:
        while True:
            await wait_at_most(self._asked, _POLL_SECONDS if self.open else _IDLE_POLL_SECONDS)
            self._asked.clear()
            callers, self._callers, failure = self._callers, [], None
            try:
                await self._follow()
            except Unavailable as error:
                failure = error if isinstance(error, Unreachable) else Unreachable(error.detail)
            except journal.Trimmed:
                self._position, self._callers = None, callers + self._callers
                self._asked.set()
                continue
            for caller in callers:
                if not caller.done():
                    caller.set_exception(failure) if failure else caller.set_result(None)
            if not failure and self.open:
                self._act_on_timers()

    async def _follow(self) -> None:
        context = self._context
        if not context.coordinates:
            if context.membership.joined:
                await self._close()
            raise RingMoved(f"replica {context.name} is not the coordinator")
        if not context.clock.aligned:
            raise Unreachable(f"replica {context.name} is asking the others for the time")
        epoch = context.membership.ring.epoch
        await context.shard.submit(lambda _draft: None, epoch)
        rules = context.shard.slice.rules
        if not rules.attended and context.world.now() >= self._wanted_until:
            await self._close()
            return
        position = self._position or await self._load()
        while True:
            page, position = await journal.read_entries(context.store, position)
            await self._take_in([codec.decode(data, Entry) for _, data in page])
            if not page or (len(page) < journal.PAGE and position.epoch >= epoch):
                break
        await self._read_device_sizes()
        reopened, self._position, self.roster.sweep = not self.open, position, rules.sweep
        if epoch != self._epoch or context.world.now() - self._followed_at > _OUTAGE_SECONDS:
            self.timers.restart()  # Holders may have been unable to renew.
        self._epoch, self._followed_at = epoch, context.world.now()
        for observer in self.on_reopen if reopened else ():
            observer()

    async def _load(self) -> Position:
        store, unseen = self._context.store, dict.fromkeys(self.roster.nodes)
        self._mirror = Mirror(store, self._ledger, self.roster)
        self.roster.unsized.update(self.roster.device_sizes)
        head = await journal.head(store)
        for first in range(0, BUCKETS, _BUCKETS_PER_READ):
            paths = [bucket_path(REQUESTS, bucket) for bucket in range(first, first + _BUCKETS_PER_READ)]
            keys = [key for listing in await store.children(paths) for key in listing]
            await self._read(keys)
            for key in keys if unseen else ():
                unseen.pop(key, None)
        await self._read(list(unseen))
        return head

    async def _close(self) -> None:
        if self.open:
            self._position, self._mirror = None, Mirror(self._context.store, self._ledger, self.roster)
        for number, key in enumerate(list(self.roster.nodes), start=1):
            self.roster.put(key, None)
            if number % _PER_READ == 0:
                await asyncio.sleep(0)

    async def _take_in(self, entries: Sequence[Entry]) -> None:
        keys = (key for entry in entries for key in (*entry.released, *entry.changed, *entry.placed))
        await self._read(list(dict.fromkeys(keys)))
        for entry in entries:
            if entry.hosts or entry.pools or entry.groups or entry.config:
                self._mirror.note(entry)
                self.roster.unsized |= self.roster.device_sizes.keys() & entry.hosts
                for observer in self.entry_observers:
                    observer(entry)

    async def _read(self, keys: Sequence[str]) -> None:
        for first in range(0, len(keys), _PER_READ):
            part = keys[first : first + _PER_READ]
            for key, node in zip(
                part, await self._context.store.read([request_path(key) for key in part]), strict=True
            ):
                self.roster.put(key, node)

    async def _read_device_sizes(self) -> None:
        while names := sorted(self.roster.unsized)[:_PER_READ]:
            size = device_sizes(await read_hosts(self._context.store, names))
            self.roster.set_device_sizes({name: size(name) for name in names})

    def _act_on_timers(self) -> None:
        """Small endings share a transaction, or each would wait for the last one's hold on the same host."""
        together: list[Amendment] = []
        for key, rule in self.timers.take_due(_MOST_TIMERS_ACTING - self._acting):
            if filed := self.roster.get(key):
                self._acting += 1
                old, new = filed.record, rule.change(filed.record, self._context.world.wall_time())
                small = len(old.grants) <= _SMALL_GRANTS and len(self.roster.nodes[key].data) <= _SMALL_BYTES
                if small and not (old.spec.shares_records or (new and new.grants)):
                    together.append(Amendment(key, filed.claim, old, new))
                else:
                    self._context.tasks.start(self._act([Amendment(key, filed.claim, old, new)]))
        for first in range(0, len(together), _ENDINGS_TOGETHER):
            self._context.tasks.start(self._act(together[first : first + _ENDINGS_TOGETHER]))

    async def _act(self, amendments: Sequence[Amendment]) -> None:
        try:
            await self._apply(amendments)
            with contextlib.suppress(Fault):
                await self.catch_up()
        finally:
            self._acting -= len(amendments)
            for amendment in amendments:
                self.timers.again(amendment.key)

    async def _apply(self, amendments: Sequence[Amendment]) -> None:
        try:
            await self._amendments.apply(self._context.membership.ring, amendments)
        except Fault:
            if len(amendments) > 1:  # One that was renewed meanwhile, or is on a silent shard, must not keep the rest.
                await asyncio.gather(*(self._apply([each]) for each in amendments))
            else:
                await asyncio.sleep(_POLL_SECONDS)
