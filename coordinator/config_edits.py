"""Read and change config documents, through any replica."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from msgspec import msgpack, structs

from coordinator.context import Context
from coordinator.queue.signals import offer
from ring import codec
from ring.errors import GaveUp, Unavailable, Unreachable
from ring.hashring import Ring
from ring.store import ANY_VERSION, Delete, Op, put_or_create
from scheduler import limits
from scheduler.config import Config, ConfigChange, ConfigItem, config_key
from scheduler.draft import Draft
from scheduler.errors import TooLarge
from scheduler.records import Entry, config_path


class ConfigEdits:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def current(self) -> Config:
        return await self._context.persist(lambda _ring: self._context.shard.submit(lambda draft: draft.config, None))

    async def change(self, changes: Sequence[ConfigChange], *, dry_run: bool = False) -> Config:
        """Make all the changes or none, and return the config as it was before."""
        items = {config_key(change.kind, change.name): _item(change) for change in changes}

        async def attempt(_ring: Ring) -> Config:
            try:
                return await self._context.shard.submit(partial(_change, items, dry_run), None)
            except Unreachable:
                raise
            except Unavailable as error:  # Sent again, it could undo someone else's later edit.
                raise GaveUp(error.detail) from error

        before = await self._context.persist(attempt)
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


def _change(items: dict[str, ConfigItem | None], dry_run: bool, draft: Draft) -> Config:
    old = draft.config.items
    changed = {key: item for key, item in items.items() if item != old.get(key)}
    for kind, count in Counter(item.kind for item in (old | changed).values() if item).items():
        if count > limits.CONFIG_ITEMS:
            raise TooLarge(f"that would make {count} of the kind {kind}; the limit is {limits.CONFIG_ITEMS}")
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
