"""The coordinator's housekeeping: delete old tombstones, then trim the journal that named them.

Deleting a tombstone raises the sweep in the same transaction, which voids every claim made before it. So a slow copy
of a request cannot take the missing tombstone for an unused id. All progress can be rebuilt from the journal.
"""

import asyncio
import logging
from collections import deque
from functools import partial

from msgspec import structs

from coordinator.context import Context
from ring import codec, journal
from ring.errors import Fault
from ring.journal import Position
from ring.store import Delete, Op, Put
from scheduler import decisions
from scheduler.records import RULES, TOMBSTONE, Entry, Rules, group_path, pool_path, request_path

log = logging.getLogger(__name__)

PASS_SECONDS = 30.0
_PASSES_KEPT = 10
_ENTRIES_KEPT = 100_000
_DELETES_PER_TRANSACTION = 1_000


class Janitor:
    def __init__(self, context: Context, pass_seconds: float = PASS_SECONDS) -> None:
        self._context = context
        self._store = context.store
        self._pass_seconds = pass_seconds
        self._read_to: Position | None = None
        self._seen: dict[str, int] = {}
        """Tombstones that the last pass found, with their versions."""
        self._swept_to: deque[Position] = deque(maxlen=_PASSES_KEPT)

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
        await self._sweep(epoch)
        if self._read_to is not None:
            self._swept_to.append(self._read_to)
            await self._trim(epoch, self._read_to)
        self._seen, self._read_to = await self._find_tombstones(self._read_to or await journal.oldest(self._store))

    async def _sweep(self, epoch: int) -> None:
        paths = list(self._seen)
        for first in range(0, len(paths), _DELETES_PER_TRANSACTION):
            (rules,) = await self._store.read([RULES])
            part = paths[first : first + _DELETES_PER_TRANSACTION]
            deletes = [
                Delete(path, version)
                for path, version in (await self._tombstones(part)).items()
                if self._seen[path] == version
            ]
            if rules and deletes:
                record = codec.decode(rules.data, Rules)
                raised = Put(RULES, codec.encode(structs.replace(record, sweep=record.sweep + 1)), rules.version)
                await self._write([raised, *deletes], epoch)

    async def _find_tombstones(self, start: Position) -> tuple[dict[str, int], Position]:
        found: dict[str, int] = {}
        end = await journal.head(self._store)
        while start < end:
            page, following = await journal.read_entries(self._store, start)
            entries = [codec.decode(data, Entry) for _, data in page]
            found |= await self._tombstones([path for entry in entries for path in _may_have_ended(entry)])
            start = following if page else end
        return found, start

    async def _tombstones(self, paths: list[str]) -> dict[str, int]:
        nodes = zip(paths, await self._store.read(paths), strict=True)
        return {path: node.version for path, node in nodes if node and node.data == TOMBSTONE}

    async def _trim(self, epoch: int, swept_to: Position) -> None:
        by_age = self._swept_to[0] if len(self._swept_to) == _PASSES_KEPT else Position()
        by_count = Position(swept_to.epoch, swept_to.sequence - _ENTRIES_KEPT)
        keep_from = max(by_age, by_count) if by_count.sequence > 0 else by_age
        while ops := await journal.plan_trim(self._store, keep_from, _DELETES_PER_TRANSACTION):
            await self._write(ops, epoch)

    async def _write(self, ops: list[Op], epoch: int) -> None:
        await self._context.shard.submit(partial(decisions.write, ops=ops, entry=Entry()), epoch)


def _may_have_ended(entry: Entry) -> list[str]:
    return [
        *map(request_path, entry.released + entry.buried),
        *map(pool_path, entry.pools),
        *map(group_path, entry.groups),
    ]
