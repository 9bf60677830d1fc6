"""A cache of the pools and groups that this replica writes, as versioned rows.

Versions alone keep them safe. But writers on several replicas would abort most of each other's transactions, so the
leader makes nearly every write.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from coordinator.context import Context
from coordinator.leader.state import LeaderState
from ring.store import Node
from scheduler.model.booking import SHARED_ALLOWANCE
from scheduler.model.groups import Group, GroupCounts, groups_in, rule_of
from scheduler.model.pools import Pool, PoolSpec, pools_of
from scheduler.model.records import Entry, group_path, pool_path
from scheduler.model.requests import Constraint, RequestRecord
from scheduler.plan.plan import Change, Plan
from scheduler.shard.rows import Row, Rows, generation_of

_MOST_ROWS = 4_096


class SharedRows:
    """The cached pools and groups, each with the version at which it was read."""

    def __init__(self, context: Context, leader: LeaderState) -> None:
        self._context = context
        self._leader = leader
        self._rows: dict[str, Row[Any]] = {}
        self._loading = asyncio.Lock()
        """Two rows of one record would abort each other."""
        leader.entry_observers.append(self._note)
        leader.on_reopen.append(self._rows.clear)

    async def load(self, plans: Sequence[Plan], booked: Sequence[Sequence[RequestRecord]]) -> list[Rows]:
        """For each plan, the pools and groups of the records that it books."""
        sharing = [[record for record in records if record.spec.shares_records] for records in booked]
        pools = [{name: pool_path(name) for each in records for name in pools_of(each.debits)} for records in sharing]
        groups = [{key: group_path(key) for each in records for key in groups_in(each.spec)} for records in sharing]
        kinds: dict[str, type] = {path: Pool for each in pools for path in each.values()}
        kinds |= {path: Group for each in groups for path in each.values()}
        joined = _joined_groups([change for plan in plans for change in plan.changes]) if any(groups) else {}
        rows = self._cached(kinds, joined)
        if len(rows) < len(kinds):
            async with self._loading:
                rows = self._cached(kinds, joined)
                rows |= await self._read({path: kind for path, kind in kinds.items() if path not in rows}, joined)
        return [
            Rows(None, *({name: rows[path] for name, path in paths.items()} for paths in each))
            for each in zip(pools, groups, strict=True)
        ]

    async def pool(self, name: str) -> Row[Pool]:
        """Read afresh."""
        async with self._loading:
            return (await self._read({pool_path(name): Pool}, {}))[pool_path(name)]

    @asynccontextmanager
    async def excluding(self, path: str) -> AsyncIterator[None]:
        """Meanwhile no plan of this replica's writes that record."""
        async with self._loading:
            if row := self._rows.pop(path, None):
                row.stale = True
            yield

    def doubt_request(self, path: str) -> None:
        """After a conflict. If the record was changed from outside, no journal entry would ever show it."""
        self._leader.read_again(path.rpartition("/")[2])

    def doubt(self, rows: Rows) -> None:
        """After a plan was turned down. No conflict would ever show that it went by a stale row."""
        for row in Rows(None, rows.pools, rows.groups):
            if self._rows.get(row.path) is row:
                del self._rows[row.path]

    def _cached(self, kinds: dict[str, type], joined: dict[str, tuple[str, Constraint]]) -> dict[str, Row[Any]]:
        rules, found = self._context.shard.slice.rules, (self._rows[path] for path in kinds if path in self._rows)
        return {row.path: row for row in found if row.is_current(rules) and (row.counts or row.path not in joined)}

    async def _read(self, kinds: dict[str, type], joined: dict[str, tuple[str, Constraint]]) -> dict[str, Row[Any]]:
        if not kinds:
            return {}
        for path in kinds:
            if former := self._rows.pop(path, None):
                former.stale = True
        await self._context.shard.barrier()
        generation = generation_of(self._context.shard.slice.rules)
        nodes = await self._context.store.read(list(kinds))
        rows = {path: self._row(path, kinds[path], node, generation) for path, node in zip(kinds, nodes, strict=True)}
        if counted := rows.keys() & joined.keys():
            # After the records. If the counts are newer than those, the commit conflicts.
            async with self._leader.snapshot() as snapshot:
                for path in counted:
                    key, rule = joined[path]
                    rows[path].counts = snapshot.groups[key].copy() if key in snapshot.groups else GroupCounts(rule)
        self._rows |= {path: row for path, row in rows.items() if not row.unreadable}
        while len(self._rows) > _MOST_ROWS:
            del self._rows[next(iter(self._rows))]
        return rows

    def _row(self, path: str, kind: type, node: Node | None, generation: tuple[int, int]) -> Row[Any]:
        aside = self._context.shard.slice.aside
        value: object = aside.decode(path, node, kind)
        if (error := aside.error(path)) and kind is Pool:
            value = Pool(PoolSpec(path.rpartition("/")[2], {}))
        return Row(path, value, node.version if node else None, SHARED_ALLOWANCE, generation, unreadable=error)

    def _note(self, entry: Entry) -> None:
        """A host that is described anew may have other labels."""
        for path, row in list(self._rows.items()) if entry.hosts else ():
            if row.counts and not row.counts.hosts.keys().isdisjoint(entry.hosts):
                del self._rows[path]


def _joined_groups(changes: Sequence[Change]) -> dict[str, tuple[str, Constraint]]:
    """The groups that may gain an instance, each with its key and rule, by path."""
    joined: dict[str, tuple[str, Constraint]] = {}
    for change in changes:
        if change.new and change.new.spec.constraints and change.arriving:
            joined |= {group_path(key): (key, rule_of(rule)) for key, rule in groups_in(change.new.spec).items()}
    return joined
