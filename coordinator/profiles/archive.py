"""Learned profiles in the store. The coordinator makes every write, one at a time.

Thousands of runs of one task may end together, and writers on several replicas would abort each other's transactions.
"""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from coordinator.context import Context
from coordinator.paging import Page, read_page
from coordinator.profiles.learning import Learned, Run, with_run
from ring import codec
from ring.errors import GaveUp, Unavailable, Unreachable
from ring.hashring import Ring
from ring.link import Method
from ring.store import Delete, Op, put_or_create
from scheduler import decisions
from scheduler.errors import Conflicted, NotFound, TooLarge
from scheduler.records import BUCKETS, PROFILES, Claim, Entry, bucket_path, profile_path
from scheduler.requests import request_key

IN_TENANT = 1_000
IN_CLUSTER = 10_000

_BUCKETS_PER_READ = 16  # Their names fit one reply, even if all are as long as can be.


class Change(Struct, frozen=True):
    epoch: int
    tenant: str
    name: str
    run: Run | None
    """None forgets the profile."""


CHANGE = Method("change_learned", Change, Learned)


class Archive:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._writing = asyncio.Lock()
        context.link.serve(CHANGE, self._apply)

    async def report(self, tenant: str, name: str, run: Run) -> Learned:
        return await self._context.persist(partial(self._send, tenant, name, run))

    async def forget(self, tenant: str, name: str) -> None:
        await self._context.persist(partial(self._send, tenant, name, None))

    async def get(self, tenant: str, name: str) -> Learned:
        if found := await self.find(tenant, [name]):
            return found[name]
        raise _not_found(tenant, name)

    async def find(self, tenant: str, names: Sequence[str]) -> dict[str, Learned]:
        async def read(_ring: Ring) -> dict[str, Learned]:
            await self._context.shard.barrier()
            found = await self._load([request_key(tenant, name) for name in names])
            for name in names:
                self._context.shard.slice.aside.check(profile_path(request_key(tenant, name)))
            return {each.name: each for each in found if each}

        return await self._context.persist(read)

    async def page(self, cursor: str | None, limit: int, tenant: str | None) -> Page[Learned]:
        async def read(_ring: Ring) -> Page[Learned]:
            await self._context.shard.barrier()
            prefix = request_key(tenant, "") if tenant else ""
            return await read_page(self._context.store, PROFILES, cursor, limit, self._load, prefix=prefix)

        return await self._context.persist(read)

    async def _load(self, keys: Sequence[str]) -> list[Learned | None]:
        nodes = await asyncio.gather(*(self._context.reader.read(profile_path(key)) for key in keys))
        aside = self._context.shard.slice.aside
        return [aside.decode(profile_path(key), node, Learned) for key, node in zip(keys, nodes, strict=True)]

    async def _send(self, tenant: str, name: str, run: Run | None, ring: Ring) -> Learned:
        try:
            return await self._context.link.call(ring.coordinator, CHANGE, Change(ring.epoch, tenant, name, run))
        except Unavailable as error:
            if run or isinstance(error, Unreachable):
                raise
            raise GaveUp(error.detail) from error  # Were it sent again, the lost copy could forget later runs.

    async def _apply(self, change: Change) -> Learned:
        shard, key = self._context.shard, request_key(change.tenant, change.name)
        path = profile_path(key)
        await shard.submit(lambda _draft: None, change.epoch)  # A refusal, or a repeat, needs its fence too.
        async with self._writing:
            claim, node = Claim(shard.slice.rules.sweep), await self._context.reader.read(path)
            new = old = shard.slice.aside.decode(path, node, Learned) or Learned(change.tenant, change.name)
            if change.run:  # An unreadable one can only be forgotten.
                shard.slice.aside.check(path)
            op: Op
            if change.run is None:
                if node is None:
                    raise _not_found(change.tenant, change.name)
                op = Delete(path, node.version)
            elif (new := with_run(old, change.run)) is old:
                return old
            else:
                if node is None:
                    await self._require_room(change.tenant)
                op = put_or_create(path, codec.encode(new), node.version if node else None)
            try:
                write = partial(decisions.write, ops=[op], entry=Entry(profiles=[key]), claim=claim)
                await shard.submit(write, change.epoch)
            except Conflicted as error:
                raise Unreachable(error.detail) from error
            return new

    async def _require_room(self, tenant: str) -> None:
        keys: list[str] = []
        for first in range(0, BUCKETS, _BUCKETS_PER_READ):
            folders = [bucket_path(PROFILES, bucket) for bucket in range(first, first + _BUCKETS_PER_READ)]
            keys += [key for listing in await self._context.store.children(folders) for key in listing]
        own = sum(key.startswith(request_key(tenant, "")) for key in keys)
        for holder, count, limit in ((f"tenant {tenant}", own, IN_TENANT), ("the cluster", len(keys), IN_CLUSTER)):
            if count >= limit:
                raise TooLarge(f"{holder} has {limit} learned profiles, which is the limit; forget some first")


def _not_found(tenant: str, name: str) -> NotFound:
    return NotFound(f"tenant {tenant} has reported no usage for the profile {name}")
