"""Cache sync: keeps the leader's snapshot like the real cluster. Changes are only noted until somebody looks.

Invariant: hosts' usage and groups come from the cached requests, so the two always agree. Only where a host's stored
counters are higher, as with a request that cannot be read, do they count too: a commit would go by them.
"""

import asyncio
from itertools import zip_longest

from msgspec import structs

from coordinator.leader.request_cache import IDLE, RequestCache
from ring.store import Store
from scheduler.model.errors import GroupConflict
from scheduler.model.hosts import Host, HostRecord, Usage
from scheduler.model.records import Entry
from scheduler.model.requests import RequestRecord
from scheduler.placement.snapshot import Snapshot
from scheduler.shard.slice import SetAside, host_names, pool_names, read_hosts, read_pools

_PER_READ = 500


class CacheSync:
    """Applies the cluster's changes to the leader's snapshot, lazily."""

    def __init__(self, store: Store, requests: RequestCache, aside: SetAside) -> None:
        self.snapshot = Snapshot()
        self._store = store
        self._requests = requests
        self._aside = aside
        self._surplus: dict[int, Host] = {}
        """By the key of their usage records: hosts as stored, where that was more than the cached requests take."""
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
        if self._noting and (key in self._grouped or key in self._requests.grouped):
            self._regrouped[key] = None

    def note(self, entry: Entry) -> None:
        if self._noting:
            self._hosts |= dict.fromkeys(entry.hosts)
            self._pools |= dict.fromkeys(entry.pools)

    def with_surplus(self, entry: Entry) -> list[str]:
        """The hosts that go by their stored counters, and whose counters that transaction wrote."""
        keys = (int(name, 16) for name in entry.usage) if self._surplus else ()
        return [self._surplus[key].name for key in keys if key in self._surplus]

    async def sync(self) -> Snapshot:
        """Nothing is awaited after the last look at the request cache."""
        if not self._listed:
            await self._list()
        while self._hosts or self._pools:
            hosts, pools = _take(self._hosts), _take(self._pools)
            try:
                await self._read(hosts, pools)
            except BaseException:
                self.note(Entry(hosts=hosts, pools=pools))
                raise
        table = self.snapshot.table
        for name in self._rebooked:
            if host := table.hosts.get(name):
                table.put(self._booked(host.record))
        self._rebooked.clear()
        self._regroup()
        self.snapshot.keep()
        return self.snapshot

    async def _list(self) -> None:
        self._noting = True
        async for names in host_names(self._store):
            self.note(Entry(hosts=names))
        self.note(Entry(pools=await pool_names(self._store)))
        self._regrouped |= dict.fromkeys(self._requests.grouped)
        self._listed = True

    async def _read(self, hosts: list[str], pools: list[str]) -> None:
        snapshot = self.snapshot
        if hosts:
            stored = await read_hosts(self._store, hosts, self._aside)
            for name in hosts:
                if former := snapshot.table.hosts.get(name):
                    self._surplus.pop(former.record.key, None)
                if host := stored.get(name):
                    counted = self._requests.usage.get(name, IDLE)
                    if host.usage.instances and _greater(counted, host.usage) != counted:
                        self._surplus[host.record.key] = host
                    snapshot.table.put(self._booked(host.record))
                else:
                    snapshot.table.remove(name)
            snapshot.relabelled(hosts)
            await asyncio.sleep(0)
        if pools:
            found = await read_pools(self._store, pools, self._aside)
            snapshot.pools = {name: pool for name, pool in snapshot.pools.items() if name not in pools} | found

    def _booked(self, record: HostRecord) -> Host:
        usage, stored = self._requests.usage.get(record.spec.name, IDLE), self._surplus.get(record.key)
        return Host(record, _greater(usage, stored.usage) if stored else usage, 0)

    def _regroup(self) -> None:
        keys, self._regrouped = self._regrouped, {}
        for key in keys:
            if counted := self._grouped.pop(key, None):
                self.snapshot.book_groups(counted.spec, counted.debits, -1)
        for key in keys:
            if record := self._requests.grouped.get(key):
                try:
                    self.snapshot.book_groups(record.spec, record.debits, 1)
                    self._grouped[key] = record
                except GroupConflict:  # The group has a new rule, and the end of its last request is yet to be read.
                    self._regrouped[key] = None


def _take(stale: dict[str, None]) -> list[str]:
    return [stale.popitem()[0] for _ in range(min(len(stale), _PER_READ))]


def _greater(counted: Usage, stored: Usage) -> Usage:
    """The higher of each counter."""
    amounts = counted.amounts | {name: max(n, counted.amounts.get(name, 0)) for name, n in stored.amounts.items()}
    lists = {
        field: tuple(map(max, zip_longest(getattr(counted, field), getattr(stored, field), fillvalue=0)))
        for field in ("device_shares", "device_memory", "cell_cpu", "cell_memory")
    }
    instances, exclusive = max(counted.instances, stored.instances), max(counted.exclusive, stored.exclusive)
    return structs.replace(counted, instances=instances, exclusive=exclusive, amounts=amounts, **lists)
