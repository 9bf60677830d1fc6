"""Describe, delete and read pools."""

from functools import partial

from coordinator import calls
from coordinator.context import Context
from coordinator.paging import Page
from coordinator.queue.signals import offer
from coordinator.shared_ledger import SharedLedger
from ring.errors import GaveUp, Unavailable, Unreachable
from ring.hashring import Ring
from scheduler import decisions, limits
from scheduler.errors import Conflicted, InUse, NotFound, TooLarge
from scheduler.records import Claim, Entry, pool_path
from scheduler.shared import Pool, PoolSpec
from scheduler.spelling import did_you_mean


class Pools:
    def __init__(self, context: Context, ledger: SharedLedger) -> None:
        self._context = context
        self._ledger = ledger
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
            return (await self._ledger.read([name])).pools.get(name) or await self._not_found(name)

        return await self._context.persist(read)

    async def page(self, after: str | None, limit: int) -> Page[Pool]:
        """In name order. The cursor is a name."""

        async def read(_ring: Ring) -> Page[Pool]:
            await self._context.shard.barrier()
            names = [name for name in await self._ledger.pool_names() if name > (after or "")]
            pools = list((await self._ledger.read(names)).pools.values())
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
        shard = self._context.shard
        async with self._ledger.writing:
            try:
                await shard.submit(lambda _draft: None, change.epoch)  # A refusal needs its fence too.
                claim, shared = Claim(shard.slice.rules.sweep), await self._ledger.read([change.name])
                old = shared.pools.get(change.name)
                new = await self._changed(old, change)
            except Unavailable as error:
                raise Unreachable(error.detail) from error
            ops, entry = [shared.write(pool_path(change.name), new)], Entry(pools=[change.name])
            try:
                await shard.submit(partial(decisions.write, ops=ops, entry=entry, claim=claim), change.epoch)
            except Conflicted as error:
                raise Unreachable(error.detail) from error
            return calls.PoolChanged(new, created=old is None)

    async def _changed(self, old: Pool | None, change: calls.PoolChange) -> Pool | None:
        if change.spec is None:
            if (old or await self._not_found(change.name)).used:
                raise InUse(f"pool {change.name} is still in use; release its requests first")
            return None
        if old is None:
            names = await self._ledger.pool_names()
            if len(names) >= limits.POOLS and len((await self._ledger.read(names)).pools) >= limits.POOLS:
                raise TooLarge(f"there are {limits.POOLS} pools already, which is the limit")
        pool = Pool(change.spec, old.used if old else {})
        if pool.largest_bytes() > limits.POOL_BYTES:
            raise TooLarge(f"pool {change.name}: the description is larger than the limit of {limits.POOL_BYTES} bytes")
        return pool

    async def _not_found(self, name: str) -> Pool:
        known = (await self._ledger.read(await self._ledger.pool_names())).pools
        raise NotFound(f"there is no pool {name}{did_you_mean(name, known)}")
