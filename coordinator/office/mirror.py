"""Cache sync: keeps the leader's snapshot like the real cluster. Changes are only noted until somebody looks.

Invariant: hosts' usage and groups come from the cached requests, not from stored counters, so the two always agree.
"""

import asyncio

from coordinator.office.roster import IDLE, Roster
from ring import codec
from ring.store import Store
from scheduler.errors import GroupConflict
from scheduler.hosts import Host, HostRecord
from scheduler.loading import host_names, pool_names, read_pools
from scheduler.placement.snapshot import Snapshot
from scheduler.records import Entry, host_path
from scheduler.requests import RequestRecord

_PER_READ = 500


class Mirror:
    def __init__(self, store: Store, roster: Roster) -> None:
        self.scene = Snapshot()
        self._store = store
        self._roster = roster
        self._listed = self._noting = False
        self._hosts: dict[str, None] = {}
        self._pools: dict[str, None] = {}
        self._regrouped: dict[str, None] = {}
        self._grouped: dict[str, RequestRecord] = {}
        """The requests that the snapshot's groups count, as they count them."""
        self._rebooked: dict[str, None] = {}

    def observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        for record in (old, new):
            if record and self._noting:
                for grant in record.debits:
                    self._rebooked[grant.host] = None
        if self._noting and (key in self._grouped or key in self._roster.grouped):
            self._regrouped[key] = None

    def note(self, entry: Entry) -> None:
        if self._noting:
            self._hosts |= dict.fromkeys(entry.hosts)
            self._pools |= dict.fromkeys(entry.pools)

    async def sync(self) -> Snapshot:
        """Nothing is awaited after the last look at the roster."""
        if not self._listed:
            await self._list()
        while self._hosts or self._pools:
            hosts, pools = _take(self._hosts), _take(self._pools)
            try:
                await self._read(hosts, pools)
            except BaseException:
                self.note(Entry(hosts=hosts, pools=pools))
                raise
        table = self.scene.table
        for name in self._rebooked:
            if host := table.hosts.get(name):
                table.put(Host(host.record, self._roster.usage.get(name, IDLE), 0))
        self._rebooked.clear()
        self._regroup()
        self.scene.keep()
        return self.scene

    async def _list(self) -> None:
        self._noting = True
        async for names in host_names(self._store):
            self.note(Entry(hosts=names))
        self.note(Entry(pools=await pool_names(self._store)))
        self._regrouped |= dict.fromkeys(self._roster.grouped)
        self._listed = True

    async def _read(self, hosts: list[str], pools: list[str]) -> None:
        scene = self.scene
        if hosts:
            for name, node in zip(hosts, await self._store.read([host_path(name) for name in hosts]), strict=True):
                if node:
                    scene.table.put(Host(codec.decode(node.data, HostRecord), self._roster.usage.get(name, IDLE), 0))
                else:
                    scene.table.remove(name)
            scene.relabelled(hosts)
            await asyncio.sleep(0)
        if pools:
            found = await read_pools(self._store, pools)
            scene.pools = {name: pool for name, pool in scene.pools.items() if name not in pools} | found

    def _regroup(self) -> None:
        keys, self._regrouped = self._regrouped, {}
        for key in keys:
            if counted := self._grouped.pop(key, None):
                self.scene.book_groups(counted.spec, counted.debits, -1)
        for key in keys:
            if record := self._roster.grouped.get(key):
                try:
                    self.scene.book_groups(record.spec, record.debits, 1)
                    self._grouped[key] = record
                except GroupConflict:  # The group has a new rule, and the end of its last request is yet to be read.
                    self._regrouped[key] = None


def _take(stale: dict[str, None]) -> list[str]:
    return [stale.popitem()[0] for _ in range(min(len(stale), _PER_READ))]
