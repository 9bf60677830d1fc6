"""Describe, delete and read pools."""

import asyncio
from functools import partial

from coordinator import calls
from coordinator.backup.repairs import Repairs
from coordinator.commit.shared import SharedRows
from coordinator.context import Context
from coordinator.paging import Page
from coordinator.queue.signals import offer
from ring.errors import GaveUp, Unavailable, Unreachable
from ring.hashring import Ring
from scheduler import limits
from scheduler.draft import Draft
from scheduler.errors import InUse, NotFound, TooLarge
from scheduler.loading import pool_names, read_pools
from scheduler.records import Entry, pool_path
from scheduler.rows import Row, StaleRow
from scheduler.shared import Pool, PoolSpec
from scheduler.spelling import did_you_mean


class Pools:
    def __init__(self, context: Context, shared: SharedRows, repairs: Repairs) -> None:
        self._context = context
        self._store = context.store
        self._shared = shared
        self._repairs = repairs
        self._aside = context.shard.slice.aside
        self._editing = asyncio.Lock()
        """Keeps the number of pools within its limit."""
        context.link.serve(calls.CHANGE_POOL, self._apply)

    async def describe(self, spec: PoolSpec) -> tuple[Pool, bool]:
        """Also says whether the pool is new."""
        changed = await self._context.persist(partial(self._send, spec.name, spec))
        assert changed.pool
        await offer(self._context)
        return changed.pool, changed.created

    async def delete(self, name: str) -> None:
        await self._context.persist(partial(self._send, name, None))

    async def get(self, name: str) -> Pool:
        async def read(_ring: Ring) -> Pool:
            await self._context.shard.barrier()
            found = await read_pools(self._store, [name], self._aside)
            self._aside.check(pool_path(name))
            return found.get(name) or await self._not_found(name)

        return await self._context.persist(read)

    async def page(self, after: str | None, limit: int) -> Page[Pool]:
        """In name order. The cursor is a name."""

        async def read(_ring: Ring) -> Page[Pool]:
            await self._context.shard.barrier()
            names = [name for name in await pool_names(self._store) if name > (after or "")]
            pools = list((await read_pools(self._store, names, self._aside)).values())
            return Page(pools[:limit], pools[limit - 1].spec.name if len(pools) > limit else None)

        return await self._context.persist(read)

    async def _send(self, name: str, spec: PoolSpec | None, ring: Ring) -> calls.PoolChanged:
        change = calls.PoolChange(ring.epoch, name, spec)
        try:
            return await self._context.link.call(ring.coordinator, calls.CHANGE_POOL, change)
        except Unreachable:
            raise
        except Unavailable as error:  # Were it sent again, the lost copy could land after a later edit.
            raise GaveUp(error.detail) from error

    async def _apply(self, change: calls.PoolChange) -> calls.PoolChanged:
        """Through the pool's row, so that an edit and the placements that draw on the pool do not abort each other."""
        async with self._editing:
            try:
                row = await self._shared.pool(change.name)
                if row.unreadable:
                    await self._repairs.rewrite_pool(change.epoch, change.name, change.spec)
                    row = await self._shared.pool(change.name)
                if row.value is None:
                    await self._admit(change)
            except Unavailable as error:
                raise Unreachable(error.detail) from error
            try:
                return await self._context.shard.submit(partial(_edit, row, change), change.epoch)
            except StaleRow:
                raise Unreachable(f"pool {change.name} keeps changing") from None

    async def _admit(self, change: calls.PoolChange) -> None:
        if change.spec is None:
            await self._not_found(change.name)
        if len(await pool_names(self._store)) >= limits.POOLS and len(await read_pools(self._store)) >= limits.POOLS:
            raise TooLarge(f"there are {limits.POOLS} pools already, which is the limit")

    async def _not_found(self, name: str) -> Pool:
        known = await read_pools(self._store)
        raise NotFound(f"there is no pool {name}{did_you_mean(name, known)}")


def _edit(row: Row[Pool], change: calls.PoolChange, draft: Draft) -> calls.PoolChanged:
    if not row.is_current(draft.rules):
        raise StaleRow
    old = row.value
    new = Pool(change.spec, old.used if old else {}) if change.spec else None
    if new is None and old and old.used:
        raise InUse(f"pool {change.name} is still in use; release its requests first")
    if new and new.largest_bytes() > limits.POOL_BYTES:
        raise TooLarge(f"pool {change.name}: the description is larger than the limit of {limits.POOL_BYTES} bytes")
    draft.stage_rows([], Entry(pools=[change.name]), {}, {row: new})
    return calls.PoolChanged(new, created=old is None)
