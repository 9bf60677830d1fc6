"""Repairs: the leader counts a host, a pool or a group again from its requests, while the cluster works.

Invariant: a record is read, then the leader catches up and counts, and the write is conditional on the version that was
read. Every change to a request writes the records that it draws on, so a count that lands is exact. Holds only keep a
busy record still for that long.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from msgspec import Struct

from coordinator.backup import kinds
from coordinator.backup.messages import Repair, Repaired
from coordinator.backup.recount import Recount
from coordinator.backup.walking import walk
from coordinator.calls import Done
from coordinator.commit.holding import Holding
from coordinator.commit.shared_rows import SharedRows
from coordinator.context import Context
from coordinator.leader.state import LeaderState
from ring import codec
from ring.errors import Unavailable, Unreachable
from ring.link import Method
from ring.store import Delete, Node, Op, Put, put_or_create
from scheduler.model.errors import Conflicted, InUse, Unreadable
from scheduler.model.hosts import HostRecord, HostSpec, Usage
from scheduler.model.pools import Pool, PoolSpec
from scheduler.model.records import TOMBSTONE, Claim, Entry, group_path, host_path, live, pool_path, usage_path
from scheduler.shard import decisions

T = TypeVar("T")


class _Recounting(Struct, frozen=True):
    epoch: int
    repair: Repair


class _Rewriting(Struct, frozen=True):
    epoch: int
    name: str
    spec: HostSpec | None


_RECOUNT = Method("recount", _Recounting, Repaired)
_REWRITE_HOST = Method("rewrite_host", _Rewriting, Done)


class Repairs:
    """The leader's service for `ringyard audit --repair`."""

    def __init__(self, context: Context, leader: LeaderState, shared: SharedRows) -> None:
        self._context = context
        self._leader = leader
        self._shared = shared
        context.link.serve(_RECOUNT, self._recount)
        context.link.serve(_REWRITE_HOST, self._rewrite_host)

    async def repair(self, repair: Repair) -> Repaired:
        link = self._context.link
        return await self._context.persist(
            lambda ring: link.call(ring.coordinator, _RECOUNT, _Recounting(ring.epoch, repair))
        )

    async def rewrite_host(self, epoch: int, name: str, spec: HostSpec | None) -> None:
        """Give an unreadable host that description, and count its usage. Without one, it is about to be deleted."""
        leader = self._context.ring_at(epoch).coordinator
        try:
            await self._context.link.call(leader, _REWRITE_HOST, _Rewriting(epoch, name, spec))
        except Unavailable as error:  # It is safe to repeat.
            raise Unreachable(error.detail) from error

    async def rewrite_pool(self, epoch: int, name: str, spec: PoolSpec | None) -> None:
        """As `rewrite_host`, on the leader."""
        await self._pool(epoch, name, spec or PoolSpec(name, {}), deleting=spec is None)

    async def _recount(self, call: _Recounting) -> Repaired:
        mend: dict[str, Callable[[int, str], Awaitable[bool]]]
        mend = {"host": self._host, "pool": self._pool, "group": self._group, "usage": self._orphaned_usage}
        return Repaired(await mend[call.repair.kind](call.epoch, call.repair.name))

    async def _rewrite_host(self, call: _Rewriting) -> Done:
        await self._host(call.epoch, call.name, call.spec or HostSpec(call.name, {}), deleting=call.spec is None)
        return Done()

    async def _host(self, epoch: int, name: str, spec: HostSpec | None = None, *, deleting: bool = False) -> bool:
        """`spec` is used only if the stored description cannot be read."""
        context = self._context
        with Holding(context, context.ring_at(epoch), frees=True) as holding:
            await holding.take([name])
            for _, row in holding.rows_of([name]).values():
                row.stale = True  # So that its owner reads it again.
            described, claim = await self._read(epoch, host_path(name))
            record = _readable(described, HostRecord)
            if record is None and spec:
                record = HostRecord(spec, context.world.random.getrandbits(63))
            if described is None or record is None:
                return False
            used, _ = await self._read(epoch, usage_path(record.key))
            usage = (await self._count(lambda: self._leader.requests.keys_on(name))).usage(name, record.revision)
            if deleting and usage.instances:
                raise InUse(f"host {name} still has {usage.instances} instances; release them first")
            if _readable(used, Usage) == usage:
                return False
            counters = codec.encode(usage, compress=False)
            ops = [
                Put(host_path(name), codec.encode(record), described.version),
                put_or_create(usage_path(record.key), counters, used.version if used else None),
            ]
            return await self._write(epoch, ops, Entry(hosts=[name]), claim)

    async def _pool(self, epoch: int, name: str, spec: PoolSpec | None = None, *, deleting: bool = False) -> bool:
        async with self._shared.excluding(path := pool_path(name)):
            node, claim = await self._read(epoch, path)
            stored = _readable(node, Pool)
            if node is None or node.data == TOMBSTONE or not (spec := stored.spec if stored else spec):
                return False
            pool = Pool(spec, (await self._count(lambda: self._leader.requests.pooled)).used(name))
            if deleting and pool.used:
                raise InUse(f"pool {name} is still in use; release its requests first")
            write = Put(path, codec.encode(pool, compress=False), node.version)
            return pool != stored and await self._write(epoch, [write], Entry(pools=[name]), claim)

    async def _group(self, epoch: int, key: str) -> bool:
        async with self._shared.excluding(path := group_path(key)):
            node, claim = await self._read(epoch, path)
            recount = await self._count(lambda: self._leader.requests.grouped)
            data = codec.encode(recount.group(key), compress=False) if key in recount.groups else TOMBSTONE
            if data == (node.data if node else TOMBSTONE):
                return False
            write = put_or_create(path, data, node.version if node else None)
            return await self._write(epoch, [write], Entry(groups=[key]), claim)

    async def _orphaned_usage(self, epoch: int, name: str) -> bool:
        """Delete a usage record that belongs to no host. One is made together with its host, and never gains one."""
        key = int(name, 16)
        node, claim = await self._read(epoch, usage_path(key))
        async for nodes in walk(self._context.store, [kinds.HOSTS]):
            if any((host := _readable(each, HostRecord)) is None or host.key == key for _, each in nodes):
                return False
        return node is not None and await self._write(epoch, [Delete(usage_path(key), node.version)], Entry(), claim)

    async def _read(self, epoch: int, path: str) -> tuple[Node | None, Claim]:
        shard = self._context.shard
        sweep = await shard.submit(lambda draft: draft.rules.sweep, epoch)
        (node,) = await self._context.store.read([path])
        return node, Claim(sweep)

    async def _count(self, keys: Callable[[], Iterable[str]]) -> Recount:
        leader, recount = self._leader, Recount()
        for key in sorted(leader.requests.unreadable):
            leader.read_again(key)
        await leader.catch_up()
        if unreadable := leader.requests.unreadable:
            raise InUse(
                f"request {min(unreadable)} cannot be read, and a recount would give its room away; "
                "stop its work and release it first"
            )
        for key in sorted(keys()):
            if cached := leader.requests.get(key):
                recount.add(cached.record)
        return recount

    async def _write(self, epoch: int, ops: Sequence[Op], entry: Entry, claim: Claim) -> bool:
        try:
            await self._context.shard.submit(partial(decisions.write, ops=ops, entry=entry, claim=claim), epoch)
        except Conflicted as error:
            raise Unreachable("the record keeps changing") from error
        return True


def _readable(node: Node | None, kind: type[T]) -> T | None:
    with contextlib.suppress(Unreadable):
        return live(node, kind)
    return None
