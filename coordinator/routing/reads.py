"""Reads of hosts and requests, one at a time or by pages."""

import asyncio
import base64
import binascii
import bisect
import contextlib
import heapq
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from coordinator import calls
from coordinator.context import Context
from coordinator.routing.shard_picker import ShardPicker
from ring.errors import Unavailable
from ring.hashring import Ring
from ring.link import Method
from ring.store import Store
from scheduler.model.errors import Invalid, NotFound
from scheduler.model.hosts import READY, Host
from scheduler.model.records import BUCKETS, HOSTS, REQUESTS, bucket_of, bucket_path, request_path
from scheduler.model.requests import RequestRecord, request_key
from scheduler.model.selectors import Selector
from scheduler.placement.table import HostTable
from scheduler.shard.decisions import require_readable
from scheduler.shard.digest import Digest
from scheduler.shard.slice import read_hosts

Place = tuple[int, str]
"""A host's bucket and name: the order of every list of hosts."""


class HostFilter(Struct, frozen=True):
    selector: Selector = ()
    state: str | None = None

    def passes(self, host: Host) -> bool:
        return self.state in (None, host.record.state) and host.spec.matches(self.selector)


class _Question(Struct, frozen=True):
    epoch: int
    wanted: HostFilter
    after: Place
    count: int


class _Found(Struct, frozen=True):
    places: list[Place]


_SEARCH = Method("search_hosts", _Question, _Found)


class HostSearch:
    """Finds hosts by label or state in the shards' tables, a page at a time.

    A walk of the store would read every host to find a rare one. Here a page costs a few array operations on each
    shard.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._names: list[str] = []
        """The table's, when its rows were last put in order."""
        self._places: list[Place] = []
        self._rows = np.zeros(0, np.int64)
        context.link.serve(_SEARCH, self._search)

    async def first(self, ring: Ring, wanted: HostFilter, after: Place, count: int) -> list[Place]:
        question = _Question(ring.epoch, wanted, after, count)
        answers, silence = await self._context.ask_all(ring.members, _SEARCH, question)
        if silence:
            raise silence
        return list(islice(heapq.merge(*(found.places for found in answers.values())), count))

    async def _search(self, question: _Question) -> _Found:
        return await self._context.shard.submit(lambda draft: self._in_table(draft.table, question), question.epoch)

    def _in_table(self, table: HostTable, question: _Question) -> _Found:
        if self._names != table.names:
            self._names = list(table.names)
            self._places = sorted((bucket_of(name), name) for name in table.row_of)
            self._rows = np.array([table.row_of[name] for _, name in self._places], np.int64)
        passing, state = table.labels.matching(question.wanted.selector), question.wanted.state
        if state is not None:
            passing = passing & (table.ready if state == READY else table.unready.get(state, False))
        start = bisect.bisect_right(self._places, question.after)
        found = np.flatnonzero(passing[self._rows[start:]])[: question.count]
        return _Found([self._places[start + index] for index in found.tolist()])


T = TypeVar("T")

_NAMES_PER_READ = 200
_NAMES_PER_PAGE = 50_000  # Bounds the work of a page whose filter passes few. Such a page may be short.
_WEIGHT_PER_PAGE = 50_000
_BUCKETS_PER_READ = 128


class Page(NamedTuple, Generic[T]):
    items: list[T]
    next: str | None


async def read_page(
    store: Store,
    folder: str,
    cursor: str | None,
    limit: int,
    load: Callable[[Sequence[str]], Awaitable[Sequence[T | None]]],
    weigh: Callable[[T], int] = lambda _item: 1,
    prefix: str = "",
) -> Page[T]:
    """`load` gives each name's item, or None to leave it out. A page ends early once its items weigh too much.

    Names without the `prefix` are never looked at, so no cursor can give one away.
    """
    after = place_of(cursor)
    items: list[T] = []
    last, weight, seen, bucket, window = after, 0, 0, after[0], 1
    while bucket < BUCKETS:
        buckets = range(bucket, min(bucket + window, BUCKETS))
        listings = await store.children([bucket_path(folder, each) for each in buckets])
        places = [(b, name) for b, names in zip(buckets, listings, strict=True) for name in names if (b, name) > after]
        places = [place for place in places if place[1].startswith(prefix)]
        for first in range(0, len(places), _NAMES_PER_READ):
            part = places[first : first + _NAMES_PER_READ]
            for place, item in zip(part, await load([name for _, name in part]), strict=True):
                full = item is not None and (len(items) == limit or weight >= _WEIGHT_PER_PAGE)
                if full or seen == _NAMES_PER_PAGE:
                    return Page(items, cursor_of(last))
                if item is not None:
                    items.append(item)
                    weight += weigh(item)
                last, seen = place, seen + 1
        bucket = buckets.stop
        if len(places) <= limit and sum(map(len, listings)) < _NAMES_PER_PAGE // 8:
            window = min(8 * window, _BUCKETS_PER_READ)
    return Page(items, None)


def cursor_of(place: tuple[int, str]) -> str:
    return base64.urlsafe_b64encode(b"1" + bytes([place[0]]) + place[1].encode()).decode().rstrip("=")


def place_of(cursor: str | None) -> tuple[int, str]:
    if not cursor:
        return 0, ""
    try:
        raw = base64.b64decode(cursor + "=" * (-len(cursor) % 4), b"-_", validate=True)
        if len(raw) > 2 and raw.startswith(b"1"):
            return raw[1], raw[2:].decode("ascii")
    except (binascii.Error, ValueError):
        pass
    raise Invalid("cursor: use the `next` of an earlier page, unchanged")


_DIGEST_SECONDS = 1.0


class Reads:
    """Reads from the store behind a barrier, so that each sees every write acknowledged before it."""

    def __init__(self, context: Context, shard_picker: ShardPicker) -> None:
        self._context = context
        self._store = context.store
        self._aside = context.shard.slice.aside
        self._shard_picker = shard_picker
        self._search = HostSearch(context)

    async def request(self, tenant: str, id: str) -> RequestRecord:
        path = request_path(request_key(tenant, id))
        if record := self._aside.decode(
            path, await self._fresh(lambda: self._context.reader.read(path)), RequestRecord
        ):
            return record
        self._aside.check(path)
        raise NotFound(f"tenant {tenant} has no request {id}")

    async def requests(
        self,
        cursor: str | None,
        limit: int,
        *,
        tenant: str | None = None,
        state: str | None = None,
        array: str | None = None,
        group: str | None = None,
    ) -> Page[RequestRecord]:
        prefix = request_key(tenant, f"{array}-" if array else "") if tenant else ""

        def is_wanted(record: RequestRecord) -> bool:
            in_group = group is None or any(rule.group == group for rule in record.spec.constraints)
            return in_group and state in (None, record.state) and array in (None, record.spec.array)

        async def load(keys: Sequence[str]) -> list[RequestRecord | None]:
            paths = [request_path(key) for key in keys]
            records = map(partial(self._aside.decode, kind=RequestRecord), paths, await self._store.read(paths))
            return [record if record and is_wanted(record) else None for record in records]

        return await self._fresh(
            lambda: read_page(self._store, REQUESTS, cursor, limit, load, lambda record: record.spec.instances, prefix)
        )

    async def host(self, name: str) -> Host:
        if found := await self._fresh(lambda: read_hosts(self._store, [name], self._aside)):
            return require_readable(found[name])
        raise NotFound(f"there is no host {name}")

    async def hosts(self, cursor: str | None, limit: int) -> Page[Host]:
        async def load(names: Sequence[str]) -> list[Host | None]:
            found = await self._readable_hosts(names)
            return [found.get(name) for name in names]

        return await self._fresh(lambda: read_page(self._store, HOSTS, cursor, limit, load))

    async def hosts_passing(self, cursor: str | None, limit: int, wanted: HostFilter) -> Page[Host]:
        after = place_of(cursor)

        async def read() -> Page[Host]:
            places = await self._search.first(self._context.membership.ring, wanted, after, limit + 1)
            found = await self._readable_hosts([name for _, name in places[:limit]])
            items = [host for host in found.values() if wanted.passes(host)]  # One may have changed meanwhile.
            return Page(items, cursor_of(places[limit - 1]) if len(places) > limit else None)

        return await self._fresh(read)

    async def cluster(self) -> tuple[Ring, dict[str, Digest]]:
        """The ring, and each member's digest: its own word if it answers in time, or else the last one heard."""

        async def read() -> tuple[Ring, dict[str, Digest]]:
            ring = self._context.membership.ring
            return ring, dict(zip(ring.members, await asyncio.gather(*map(self._digest, ring.members)), strict=True))

        # No barrier passes during a restore, and whoever starts a cluster to finish one must see its ring.
        return await (read() if self._context.shard.slice.rules.restoring else self._fresh(read))

    async def _readable_hosts(self, names: Sequence[str]) -> dict[str, Host]:
        found = await read_hosts(self._store, names, self._aside)
        return {name: host for name, host in found.items() if not host.record.unreadable}

    async def _digest(self, shard: str) -> Digest:
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_DIGEST_SECONDS):
                return await self._context.link.call(shard, calls.DIGEST, calls.Done())
        return self._shard_picker.digests.get(shard, Digest())

    async def _fresh(self, read: Callable[[], Awaitable[T]]) -> T:
        async def attempt(_ring: Ring) -> T:
            await self._context.shard.barrier()
            return await read()

        return await self._context.persist(attempt)
