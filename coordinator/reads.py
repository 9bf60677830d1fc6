"""Reads, from the store and behind a barrier, so that each sees every write acknowledged before it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from coordinator import calls
from coordinator.context import Context
from coordinator.host_search import HostFilter, HostSearch
from coordinator.paging import Page, cursor_of, place_of, read_page
from coordinator.turns import Turns
from ring.errors import Unavailable
from ring.hashring import Ring
from scheduler.decisions import require_readable
from scheduler.digest import Digest
from scheduler.errors import NotFound
from scheduler.hosts import Host
from scheduler.loading import read_hosts
from scheduler.records import HOSTS, REQUESTS, request_path
from scheduler.requests import RequestRecord, request_key

T = TypeVar("T")

_DIGEST_SECONDS = 1.0


class Reads:
    def __init__(self, context: Context, turns: Turns) -> None:
        self._context = context
        self._store = context.store
        self._aside = context.shard.slice.aside
        self._turns = turns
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
        self, cursor: str | None, limit: int, *, tenant: str | None = None, state: str | None = None
    ) -> Page[RequestRecord]:
        prefix = request_key(tenant, "") if tenant else ""

        async def load(keys: Sequence[str]) -> list[RequestRecord | None]:
            paths = [request_path(key) for key in keys]
            records = map(partial(self._aside.decode, kind=RequestRecord), paths, await self._store.read(paths))
            return [record if record and state in (None, record.state) else None for record in records]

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
        return self._turns.digests.get(shard, Digest())

    async def _fresh(self, read: Callable[[], Awaitable[T]]) -> T:
        async def attempt(_ring: Ring) -> T:
            await self._context.shard.barrier()
            return await read()

        return await self._context.persist(attempt)
