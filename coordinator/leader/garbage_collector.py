"""The garbage collector: it deletes old tombstones, then trims the journal that named them.

Deleting a tombstone raises the sweep in the same transaction, which voids every claim made before it. So a slow copy
of a request cannot take the missing tombstone for an unused id.

How far each recent pass has read is stored. Otherwise every new coordinator would start to count again, and the store
would grow for as long as coordinators keep changing.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from itertools import islice

from msgspec import Struct, structs

from coordinator.context import Context
from ring import codec, journal
from ring.errors import Fault
from ring.journal import Position
from ring.membership import RING
from ring.store import TRANSACTION_BYTES, Check, Delete, Op, Store, op_bytes, put_or_create
from scheduler.model.errors import Conflicted
from scheduler.model.records import TOMBSTONE, Entry, group_path, pool_path, request_path
from scheduler.shard import decisions
from scheduler.shard.draft import Draft

log = logging.getLogger(__name__)

CLEANUP = "/cleanup"
PASS_SECONDS = 30.0
_PASSES_KEPT = 10
_ENTRIES_KEPT = 100_000
_DELETES_PER_TRANSACTION = 1_000
_TOMBSTONES_PER_TRANSACTION = 5_000
_SWEEP_BYTES = TRANSACTION_BYTES * 3 // 4


class Passes(Struct, frozen=True):
    """The latest passes of the garbage collector."""

    ends: tuple[Position, ...] = ()
    """Where each stopped reading the journal, oldest first. What the last one found has yet to be swept."""


async def read_passes(store: Store) -> tuple[Passes, int | None]:
    """With the record's version."""
    (node,) = await store.read([CLEANUP])
    return (codec.decode(node.data, Passes), node.version) if node else (Passes(), None)


class GarbageCollector:
    """The leader's controller that bounds the number of tombstones and journal entries."""

    def __init__(self, context: Context, pass_seconds: float = PASS_SECONDS) -> None:
        self._context = context
        self._store = context.store
        self._pass_seconds = pass_seconds
        self.needed_from: Callable[[], Position | None] = lambda: None
        """The first entry that the history has yet to record. Only the limit on entries trims past it."""
        self._read_to: Position | None = None
        self._seen: dict[str, int] = {}
        """Tombstones that the last pass found, with their versions."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._pass_seconds)
            ring = self._context.membership.ring
            try:
                if ring.coordinator == self._context.name and self._context.shard.ready:
                    await self.tidy(ring.epoch)
            except journal.Trimmed:  # Another coordinator has been at work.
                self._read_to = None
            except Fault as fault:
                log.info("%s: housekeeping put off: %s", self._context.name, fault.detail)

    async def tidy(self, epoch: int) -> None:
        passes, version = await read_passes(self._store)
        *_, before_last, last = Position(), Position(), *passes.ends
        if self._read_to != last:  # The last pass was another process's.
            self._seen = await self._find_tombstones(before_last, last)
        await self._sweep(epoch)
        await self._trim(epoch, passes.ends)
        end = await journal.head(self._store)
        self._seen, self._read_to = await self._find_tombstones(last, end), end
        record = codec.encode(Passes((*passes.ends, end)[-_PASSES_KEPT:]))
        await self._store.commit([Check(RING, epoch), put_or_create(CLEANUP, record, version)])

    async def _sweep(self, epoch: int) -> None:
        """In few and large transactions, since each voids every claim."""
        most = _TOMBSTONES_PER_TRANSACTION
        while batch := self._next_batch(most):
            try:
                await self._context.shard.submit(partial(_delete_tombstones, batch), epoch)
                done, most = batch, min(2 * most, _TOMBSTONES_PER_TRANSACTION)
            except Conflicted:  # An id is in use again. A smaller batch is less likely to meet the next such.
                standing = await self._tombstones([each.path for each in batch])
                done = [each for each in batch if standing.get(each.path) != each.version]
                most = max(len(batch) // 2, 1)
            for each in done:
                del self._seen[each.path]

    def _next_batch(self, most: int) -> list[Delete]:
        batch, size = [], 0
        for path, version in islice(self._seen.items(), most):
            if (size := size + op_bytes(len(path.encode()), 0)) > _SWEEP_BYTES:
                break
            batch.append(Delete(path, version))
        return batch

    async def _find_tombstones(self, start: Position, end: Position) -> dict[str, int]:
        found: dict[str, int] = {}
        start = max(start, await journal.oldest(self._store))
        while start < end:
            page, following = await journal.read_entries(self._store, start)
            entries = [codec.decode(data, Entry) for position, data in page if position < end]
            paths = list(dict.fromkeys(path for entry in entries for path in _may_have_ended(entry)))
            for first in range(0, len(paths), _DELETES_PER_TRANSACTION):
                found |= await self._tombstones(paths[first : first + _DELETES_PER_TRANSACTION])
            start = following if page else end
        return found

    async def _tombstones(self, paths: list[str]) -> dict[str, int]:
        nodes = zip(paths, await self._store.read(paths), strict=True)
        return {path: node.version for path, node in nodes if node and node.data == TOMBSTONE}

    async def _trim(self, epoch: int, ends: tuple[Position, ...]) -> None:
        by_age = ends[0] if len(ends) == _PASSES_KEPT else Position()
        if (needed := self.needed_from()) is not None:
            by_age = min(by_age, needed)
        swept_to = max(ends, default=Position())
        by_count = Position(swept_to.epoch, swept_to.sequence - _ENTRIES_KEPT)
        keep_from = max(by_age, by_count) if by_count.sequence > 0 else by_age
        while ops := await journal.plan_trim(self._store, keep_from, _DELETES_PER_TRANSACTION):
            await self._write(ops, epoch)

    async def _write(self, ops: list[Op], epoch: int) -> None:
        await self._context.shard.submit(partial(decisions.write, ops=ops, entry=Entry()), epoch)


def _delete_tombstones(deletes: list[Delete], draft: Draft) -> None:
    """From the draft's own rules: any that were read before it would be stale while the queue moves its reservation."""
    draft.change_rules(structs.replace(draft.rules, sweep=draft.rules.sweep + 1), deletes)


def _may_have_ended(entry: Entry) -> list[str]:
    return [
        *map(request_path, entry.released + entry.buried),
        *map(pool_path, entry.pools),
        *map(group_path, entry.groups),
    ]
