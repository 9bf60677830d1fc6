"""Administrative edits of hosts, pools and config documents, through any replica."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from msgspec import msgpack, structs

from coordinator import calls
from coordinator.backup.repairs import Repairs
from coordinator.commit.shared_rows import SharedRows
from coordinator.context import CALL_SECONDS, Context
from coordinator.queue_signals import arriving_together, offer
from coordinator.routing.reads import Page
from ring import codec
from ring.errors import GaveUp, Unavailable, Unreachable
from ring.hashring import Ring
from ring.store import ANY_VERSION, Delete, Op, put_or_create
from ring.tasks import gather_all
from scheduler.model import limits
from scheduler.model.config import TENANT, Config, ConfigChange, ConfigItem, config_key
from scheduler.model.errors import Changed, Conflicted, InUse, NotFound, TooLarge
from scheduler.model.hosts import READY, Cordon, Host, HostSpec
from scheduler.model.names import did_you_mean
from scheduler.model.pools import Pool, PoolSpec
from scheduler.model.records import Entry, config_path, pool_path
from scheduler.model.tenants import check_tenants
from scheduler.shard.draft import Draft
from scheduler.shard.rows import Row, StaleRow
from scheduler.shard.slice import pool_names, read_pools

T = TypeVar("T")

_HOSTS_PER_CALL = 500


class HostEdits:
    """Edits of hosts, each sent to the host's owner."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def describe(self, spec: HostSpec, if_tag: str | None = None) -> tuple[Host, bool]:
        """Also says whether the host is new."""

        async def send(ring: Ring, _repeat: bool) -> calls.Hosts:
            question = calls.Descriptions(ring.epoch, [spec], echo=True, if_tag=if_tag)
            return await self._context.link.call(ring.owner(spec.name), calls.DESCRIBE_HOSTS, question)

        answer = await self._edit(send)
        await offer(self._context)
        return answer.hosts[0], bool(answer.created)

    async def describe_many(self, specs: Sequence[HostSpec]) -> int:
        """Returns how many are new. They may take several transactions."""
        remaining = {spec.name: spec for spec in specs}
        created = 0

        async def send_to(owner: str, names: list[str], epoch: int) -> None:
            nonlocal created
            for first in range(0, len(names), _HOSTS_PER_CALL):
                part = [remaining[name] for name in names[first : first + _HOSTS_PER_CALL]]
                question = calls.Descriptions(epoch, part, echo=False)
                answer = await self._context.link.call(owner, calls.DESCRIBE_HOSTS, question)
                created += answer.created
                for spec in part:
                    del remaining[spec.name]

        async def send(ring: Ring, _repeat: bool) -> None:
            await gather_all(send_to(owner, names, ring.epoch) for owner, names in ring.by_owner(remaining).items())

        async with arriving_together(self._context):
            await self._edit(send, 2 * CALL_SECONDS)
        return created

    async def set_state(
        self, name: str, state: str, reason: str = "", by: str = "", gpus: tuple[int, ...] = ()
    ) -> Host:
        """Of the host, or only of these `gpus`. A state other than ready is stored with its reason, author and time."""
        cordon = None if state == READY else Cordon(reason, by, self._context.world.wall_time())
        answer = await self._edit(
            lambda ring, _repeat: self._change(ring, calls.HostChange(ring.epoch, name, state, cordon, gpus))
        )
        await offer(self._context)
        return answer.hosts[0]

    async def relabel(self, name: str, labels: dict[str, str | None]) -> Host:
        """Set some labels, and remove those given as None. The owner merges them, so no other edit is lost."""

        async def send(ring: Ring, _repeat: bool) -> calls.Hosts:
            change = calls.Relabelling(ring.epoch, name, labels)
            return await self._context.link.call(ring.owner(name), calls.RELABEL_HOST, change)

        answer = await self._edit(send)
        await offer(self._context)
        return answer.hosts[0]

    async def delete(self, name: str) -> None:
        async def send(ring: Ring, repeat: bool) -> None:
            with contextlib.suppress(NotFound) if repeat else contextlib.nullcontext():
                await self._change(ring, calls.HostChange(ring.epoch, name, None))

        await self._edit(send)

    async def _change(self, ring: Ring, change: calls.HostChange) -> calls.Hosts:
        return await self._context.link.call(ring.owner(change.name), calls.CHANGE_HOST, change)

    async def _edit(self, send: Callable[[Ring, bool], Awaitable[T]], seconds: float = CALL_SECONDS) -> T:
        """An unanswered edit is sent again only under a later ring. Before that it could land after the next edit."""
        doubt: tuple[int, Unavailable] | None = None

        async def attempt(ring: Ring) -> T:
            nonlocal doubt
            if doubt and doubt[0] == ring.epoch:
                takeover_due = not all(map(self._context.link.reaches, ring.members))
                raise doubt[1] if takeover_due else GaveUp(doubt[1].detail)
            try:
                return await send(ring, doubt is not None)
            except Unavailable as error:
                if not isinstance(error, Unreachable):
                    doubt = ring.epoch, error
                raise

        return await self._context.persist(attempt, seconds)


class PoolEdits:
    """Edits and reads of pools. The leader makes the edits."""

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
        changed = await self._send(spec.name, spec)
        assert changed.pool
        await offer(self._context)
        return changed.pool, changed.created

    async def delete(self, name: str) -> None:
        await self._send(name, None)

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

    async def _send(self, name: str, spec: PoolSpec | None) -> calls.PoolChanged:
        return await self._context.call_leader_once(
            calls.CHANGE_POOL, lambda epoch: calls.PoolChange(epoch, name, spec)
        )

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


class ConfigEdits:
    """Edits and reads of config documents."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def current(self) -> Config:
        return await self._context.persist(lambda _ring: self._context.shard.submit(lambda draft: draft.config, None))

    async def change(
        self, changes: Sequence[ConfigChange], *, dry_run: bool = False, decided_on: Config | None = None
    ) -> Config:
        """Make all the changes or none, and return the config as it was before.

        Raises `Changed` if the documents of the kinds that change are no longer as they were in `decided_on`.
        """
        items = {config_key(change.kind, change.name): _item(change) for change in changes}

        async def attempt(_ring: Ring) -> Config:
            try:
                return await self._context.shard.submit(partial(_change, items, dry_run, decided_on), None)
            except Conflicted as error:  # Another edit of the document came first, and this one was not written.
                raise Unreachable(error.detail) from error

        before = await self._context.at_most_once(attempt)
        if not dry_run:
            await offer(self._context)
        return before


def _item(change: ConfigChange) -> ConfigItem | None:
    if change.body is None:
        return None
    body = msgpack.encode(change.body, order="sorted")
    if len(body) > limits.CONFIG_ITEM_BYTES:
        raise TooLarge(f"{change.kind} {change.name}: {len(body)} bytes; the limit is {limits.CONFIG_ITEM_BYTES}")
    return ConfigItem(change.kind, change.name, body)


def _change(items: dict[str, ConfigItem | None], dry_run: bool, decided_on: Config | None, draft: Draft) -> Config:
    old = draft.config.items
    if decided_on:
        kinds = {key.partition("+")[0] for key in items}
        if any(item.kind in kinds for item in set(old.values()) ^ set(decided_on.items.values())):
            raise Changed("another edit came first")
    changed = {key: item for key, item in items.items() if item != old.get(key)}
    for kind, count in Counter(item.kind for item in (old | changed).values() if item).items():
        if count > limits.CONFIG_ITEMS:
            raise TooLarge(f"that would make {count} of the kind {kind}; the limit is {limits.CONFIG_ITEMS}")
    if any(key.startswith(config_key(TENANT, "")) for key in changed):
        check_tenants(draft.config, Config(item for item in (old | changed).values() if item))
    ops: list[Op] = [
        put_or_create(config_path(key), codec.encode(item), ANY_VERSION if key in old else None)
        if item
        else Delete(config_path(key), ANY_VERSION)
        for key, item in changed.items()
    ]
    if ops and not dry_run:
        draft.change_rules(
            structs.replace(draft.rules, config=draft.rules.config + 1), ops, Entry(config=list(changed))
        )
    return draft.config
