"""The leader's state: every request, and a snapshot of the cluster, kept current by following the journal.

Invariant: all of it can be rebuilt from the store, and it is loaded only once something needs it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial

from coordinator.context import Context
from coordinator.leader.cache_sync import CacheSync
from coordinator.leader.request_cache import RequestCache
from coordinator.leader.timers import Timers
from ring import codec, journal
from ring.errors import RingMoved, Unavailable, Unreachable
from ring.journal import Position
from ring.store import Node
from ring.tasks import wait_at_most
from scheduler.model.calendar import calendar_in
from scheduler.model.errors import Unreadable
from scheduler.model.records import BUCKETS, REQUESTS, Entry, Rules, bucket_path, live_request, request_path
from scheduler.model.tenants import tenant_tree
from scheduler.placement.charges import HostSpecs, specs_of
from scheduler.placement.snapshot import Snapshot
from scheduler.shard.slice import read_hosts

_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.1, 1.0
_KEEP_OPEN_SECONDS = 600.0
_OUTAGE_SECONDS = 2.0
_PER_READ = 500
_BUCKETS_PER_READ = 8


class LeaderState:
    """The leader's in-memory view of the cluster, which its controllers share."""

    def __init__(self, context: Context) -> None:
        self.requests = RequestCache(partial(context.controllers.item_failed, "leader_state"))
        self.timers = Timers(context.world, context.clock)
        self.entry_observers: list[Callable[[Entry], None]] = []
        self.loaders: list[Callable[[], Awaitable[None]]] = []
        """Each reads more of the leader's state, once the request cache has been read whole."""
        self.on_reopen: list[Callable[[], None]] = []
        """Called when the request cache has been read whole, so that journal entries were missed."""
        self.node_observers: list[Callable[[str, Node | None, int], None]] = []
        """Each hears a request's key, its node as it has just been counted, and a sweep from before that was read."""
        self.on_caught_up: list[Callable[[int, Rules], None]] = []
        """Each hears the epoch and the rules. All that landed before they took effect has been counted."""
        self._context = context
        self._aside = context.shard.slice.aside
        self._cache_sync = self._new_cache_sync()
        self._doubted: dict[str, None] = {}
        self.requests.observers += [self.timers.observe, lambda *change: self._cache_sync.observe(*change)]
        self._position: Position | None = None
        self._callers: list[asyncio.Future[None]] = []
        self._asked = asyncio.Event()
        self._looking = asyncio.Lock()
        self._wanted_until = self._followed_at = 0.0
        self._deciding_until = 0.0
        """Until then it polls often. Readers alone do not need that, as each of them catches up."""
        self._epoch = self._config = -1
        self._sweep = 0

    @property
    def open(self) -> bool:
        """Whether the request cache is loaded. It may be a poll behind."""
        return self._position is not None

    @property
    def last_snapshot(self) -> Snapshot:
        """As somebody last left it, or is using it. Only for hints."""
        return self._cache_sync.snapshot

    def follows(self, epoch: int, config: int) -> bool:
        """Whether it has caught up under this epoch and config. Asking keeps it open."""
        self._wanted_until = self._deciding_until = self._context.world.now() + _KEEP_OPEN_SECONDS
        return self.open and (self._epoch, self._config) == (epoch, config)

    def keep_open(self) -> None:
        """For a reader that cannot wait. If it is closed, it opens soon."""
        self._wanted_until = self._context.world.now() + _KEEP_OPEN_SECONDS
        if not self.open and self._context.coordinates:
            self._asked.set()

    async def host_specs(self, hosts: Iterable[str]) -> HostSpecs:
        """Good for these hosts. From now on the request cache follows their descriptions."""
        requests = self.requests
        if unknown := set(hosts) - requests.host_specs.keys():
            requests.unread_hosts |= unknown
            await self.catch_up()
        return requests.host_specs.get

    def read_again(self, key: str) -> None:
        """At the next catch-up, whether or not the journal names that request."""
        if key in self.requests.nodes or key in self.requests.unreadable:
            self._doubted[key] = None

    async def catch_up(self, *, read_only: bool = False) -> None:
        """Afterwards the request cache has every write that was acknowledged before the call.

        Raises only `Unreachable`.
        """
        self._callers.append(caller := asyncio.get_running_loop().create_future())
        self._wanted_until = self._context.world.now() + _KEEP_OPEN_SECONDS
        if not read_only:
            self._deciding_until = self._wanted_until
        self._asked.set()
        await caller

    @contextlib.asynccontextmanager
    async def snapshot(self, *, fresh: bool = True) -> AsyncIterator[Snapshot]:
        """For one user at a time; changes are taken back.

        It agrees with the request cache until the user first awaits.
        """
        if fresh or not self.open or self._config != self._context.shard.slice.rules.config:
            await self.catch_up()
        async with self._looking:
            cache_sync = self._cache_sync
            try:
                snapshot = await cache_sync.sync()
            except Unavailable as error:
                raise Unreachable(error.detail) from error
            if cache_sync is not self._cache_sync or not self.open:
                raise Unreachable("the coordinator is reading its requests again")
            snapshot.table.calendar = calendar_in(self._context.shard.slice.config, self._context.world.wall_time())
            with snapshot.trial():
                yield snapshot

    async def run(self) -> None:
        context = self._context
        while True:
            decides = context.shard.slice.rules.needs_leader or context.world.now() < self._deciding_until
            await wait_at_most(self._asked, _POLL_SECONDS if self.open and decides else _IDLE_POLL_SECONDS)
            self._asked.clear()
            callers, self._callers = self._callers, []
            failure: Unreachable | None = Unreachable("the coordinator failed; `ringyard doctor` shows the error")
            try:
                await self._follow()
                failure = None
            except Unavailable as error:
                failure = error if isinstance(error, Unreachable) else Unreachable(error.detail)
            except journal.Trimmed:
                self._position, self._callers, callers = None, callers + self._callers, []
                self._asked.set()
            finally:
                for caller in callers:
                    if not caller.done():
                        caller.set_exception(failure) if failure else caller.set_result(None)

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
        rules, tree = context.shard.slice.rules, tenant_tree(context.shard.slice.config)
        if not rules.needs_leader and context.world.now() >= self._wanted_until:
            await self._close()
            return
        self._sweep = rules.sweep
        self.requests.count_under(tree)
        position = self._position or await self._load()
        while True:
            page, position = await journal.read_entries(context.store, position)
            await self._take_in([codec.decode(data, Entry) for _, data in page])
            if not page or (len(page) < journal.PAGE and position.epoch >= epoch):
                break
        await self._read_host_specs()
        reopened, self._position, self.requests.sweep = not self.open, position, rules.sweep
        if epoch != self._epoch or context.world.now() - self._followed_at > _OUTAGE_SECONDS:
            self.timers.restart()  # Holders may have been unable to renew.
        self._epoch, self._config, self._followed_at = epoch, rules.config, context.world.now()
        for observer in self.on_reopen if reopened else ():
            observer()
        for caught_up in self.on_caught_up:
            caught_up(epoch, rules)

    def _new_cache_sync(self) -> CacheSync:
        return CacheSync(self._context.store, self.requests, self._aside)

    async def _load(self) -> Position:
        store, unseen = self._context.store, dict.fromkeys([*self.requests.nodes, *sorted(self.requests.unreadable)])
        self._cache_sync = self._new_cache_sync()
        self.requests.unread_hosts.update(self.requests.host_specs)
        head = await journal.head(store)
        for first in range(0, BUCKETS, _BUCKETS_PER_READ):
            paths = [bucket_path(REQUESTS, bucket) for bucket in range(first, first + _BUCKETS_PER_READ)]
            keys = [key for listing in await store.children(paths) for key in listing]
            await self._read(keys)
            for key in keys if unseen else ():
                unseen.pop(key, None)
        await self._read(list(unseen))
        for load in self.loaders:
            await load()
        return head

    async def _close(self) -> None:
        if self.open:
            self._position, self._cache_sync = None, self._new_cache_sync()
        for number, key in enumerate(list(self.requests.nodes), start=1):
            self.requests.put(key, None)
            if number % _PER_READ == 0:
                await asyncio.sleep(0)

    async def _take_in(self, entries: Sequence[Entry]) -> None:
        keys = (key for entry in entries for key in (*entry.released, *entry.changed, *entry.placed))
        for key in (key for entry in entries for key in entry.buried):  # So an unreadable request is deleted.
            self.read_again(key)
        doubted = list(self._doubted)
        await self._read(list(dict.fromkeys((*keys, *doubted))))
        for key in doubted:
            del self._doubted[key]
        for entry in entries:
            entry.hosts += self._cache_sync.with_surplus(entry)
            if entry.hosts or entry.pools or entry.groups or entry.config:
                self._cache_sync.note(entry)
                self.requests.unread_hosts |= self.requests.host_specs.keys() & entry.hosts
                for observer in self.entry_observers:
                    observer(entry)

    async def _read(self, keys: Sequence[str]) -> None:
        for first in range(0, len(keys), _PER_READ):
            part = keys[first : first + _PER_READ]
            for key, node in zip(
                part, await self._context.store.read([request_path(key) for key in part]), strict=True
            ):
                cached = self.requests.nodes.get(key)
                try:
                    self.requests.put(key, node)
                except Unreadable as error:
                    assert node
                    self._aside.note(request_path(key), node, error.detail)
                    if former := live_request(cached):  # Their stored counters keep its room booked.
                        self._cache_sync.note(Entry(hosts=list(former.hosts)))
                    continue
                for observer in self.node_observers:
                    observer(key, node, self._sweep)

    async def _read_host_specs(self) -> None:
        while names := sorted(self.requests.unread_hosts)[:_PER_READ]:
            spec_of = specs_of(await read_hosts(self._context.store, names))
            self.requests.set_host_specs({name: spec_of(name) for name in names})
