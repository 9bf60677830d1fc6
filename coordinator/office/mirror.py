"""Keep a scene like the real cluster. Changes are only noted, until somebody wants to look.

Usage comes from the roster, not from the hosts' own counters, so that the two always agree.
"""

import asyncio

from coordinator.office.roster import IDLE, Roster
from coordinator.office.scene import Scene
from coordinator.shared_ledger import SharedLedger
from ring import codec
from ring.store import Store
from scheduler.hosts import Host, HostRecord
from scheduler.loading import host_names
from scheduler.records import BUCKETS, GROUPS, Entry, bucket_path, host_path
from scheduler.requests import RequestRecord

_PER_READ = 500


class Mirror:
    def __init__(self, store: Store, ledger: SharedLedger, roster: Roster) -> None:
        self.scene = Scene()
        self._store = store
        self._ledger = ledger
        self._roster = roster
        self._listed = self._noting = False
        self._hosts: dict[str, None] = {}
        self._pools: dict[str, None] = {}
        self._groups: dict[str, None] = {}
        self._rebooked: dict[str, None] = {}

    def observe(self, _key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        for record in (old, new):
            if record and self._noting:
                for grant in record.debits:
                    self._rebooked[grant.host] = None

    def note(self, entry: Entry) -> None:
        if self._noting:
            for stale, names in ((self._hosts, entry.hosts), (self._pools, entry.pools), (self._groups, entry.groups)):
                stale |= dict.fromkeys(names)

    async def sync(self) -> Scene:
        """Nothing is awaited after the last look at the roster."""
        if not self._listed:
            await self._list()
        while self._hosts or self._pools or self._groups:
            hosts, pools, groups = (_take(stale) for stale in (self._hosts, self._pools, self._groups))
            try:
                await self._read(hosts, pools, groups)
            except BaseException:
                self.note(Entry(hosts=hosts, pools=pools, groups=groups))
                raise
        table = self.scene.table
        for name in self._rebooked:
            if host := table.hosts.get(name):
                table.put(Host(host.record, self._roster.usage.get(name, IDLE), 0))
        self._rebooked.clear()
        return self.scene

    async def _list(self) -> None:
        self._noting = True
        async for names in host_names(self._store):
            self.note(Entry(hosts=names))
        buckets = await self._store.children([bucket_path(GROUPS, bucket) for bucket in range(BUCKETS)])
        self.note(Entry(pools=await self._ledger.pool_names(), groups=[key for keys in buckets for key in keys]))
        self._listed = True

    async def _read(self, hosts: list[str], pools: list[str], groups: list[str]) -> None:
        scene = self.scene
        if hosts:
            for name, node in zip(hosts, await self._store.read([host_path(name) for name in hosts]), strict=True):
                if node:
                    scene.table.put(Host(codec.decode(node.data, HostRecord), self._roster.usage.get(name, IDLE), 0))
                else:
                    scene.table.remove(name)
            await asyncio.sleep(0)
        if pools or groups:
            shared = await self._ledger.read_named(pools, groups)
            for name in pools:
                scene.pools.pop(name, None)
            for key in groups:
                scene.groups.pop(key, None)
            scene.pools |= shared.pools
            scene.groups |= shared.groups


def _take(stale: dict[str, None]) -> list[str]:
    return [stale.popitem()[0] for _ in range(min(len(stale), _PER_READ))]
