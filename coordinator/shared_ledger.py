"""Pools and groups in the store. The coordinator makes nearly every write to them, one at a time.

Versions alone keep them safe. But writers on several replicas would abort most of each other's transactions.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ring import codec
from ring.store import Op, Store, put_or_create
from scheduler import limits
from scheduler.errors import NoFit, TooLarge
from scheduler.records import POOLS, TOMBSTONE, Entry, group_path, live, pool_path
from scheduler.requests import Grant, RequestSpec, request_key
from scheduler.shared import Group, Pool, book_groups, book_pools, group_keys, groups_of


@dataclass
class Shared:
    """Some pools and groups as they were read, with whatever has been booked on them since."""

    pools: dict[str, Pool] = field(default_factory=dict)
    groups: dict[str, Group] = field(default_factory=dict)
    """By tenant and name."""
    versions: dict[str, int] = field(default_factory=dict)
    _pools_before: dict[str, Pool] = field(default_factory=dict)
    _groups_before: dict[str, Group | None] = field(default_factory=dict)

    def write(self, path: str, record: Pool | Group | None) -> Op:
        return put_or_create(path, TOMBSTONE if record is None else codec.encode(record), self.versions.get(path))

    def groups_of(self, spec: RequestSpec) -> dict[str, Group]:
        return groups_of(self.groups, spec)

    def book(self, spec: RequestSpec, grants: tuple[Grant, ...], sign: int) -> None:
        """Debit (1) or credit (-1) the grants."""
        for name, pool in book_pools(self.pools, spec, grants, sign, checked=False).items():
            self._pools_before.setdefault(name, self.pools[name])
            self.pools[name] = pool
        for name, group in book_groups(self.groups_of(spec), spec, grants, sign).items():
            if sign > 0 and len(codec.encode(group)) > limits.GROUP_BYTES:
                raise TooLarge(f"the group {name} would be on too many hosts; the limit is {limits.GROUP_BYTES} bytes")
            key = request_key(spec.tenant, name)
            self._groups_before.setdefault(key, self.groups.pop(key, None))
            if group:
                self.groups[key] = group

    def writes(self, entry: Entry) -> list[Op]:
        """For all that was booked, which is also named in the entry. Raises `NoFit` if a pool has grown too full."""
        for name, before in self._pools_before.items():
            for resource, used in self.pools[name].used.items():
                if used > max(before.spec.resources.get(resource, 0), before.used.get(resource, 0)):
                    raise NoFit(f"pool {name} has no room")
        entry.pools += self._pools_before
        entry.groups += self._groups_before
        return [
            *(self.write(pool_path(name), self.pools[name]) for name in self._pools_before),
            *(self.write(group_path(key), self.groups.get(key)) for key in self._groups_before),
        ]


class SharedLedger:
    def __init__(self, store: Store) -> None:
        self.writing = asyncio.Lock()
        """Held from a read to the commit that rests on it. Taken after any hold on hosts, never before."""
        self._store = store

    async def pool_names(self) -> list[str]:
        return (await self._store.children([POOLS]))[0]

    async def read(self, pools: Iterable[str], *specs: RequestSpec) -> Shared:
        """Those pools, and the groups of those requests."""
        return await self.read_named(pools, [key for spec in specs for key in group_keys(spec).values()])

    async def read_named(self, pools: Iterable[str], groups: Iterable[str]) -> Shared:
        shared = Shared()
        paths = {pool_path(name): name for name in pools} | {group_path(key): key for key in groups}
        for (path, name), node in zip(paths.items(), await self._store.read(list(paths)), strict=True):
            if node is not None:
                shared.versions[path] = node.version
            if path == pool_path(name):
                if pool := live(node, Pool):
                    shared.pools[name] = pool
            elif group := live(node, Group):
                shared.groups[name] = group
        return shared


def pools_of(grants: Sequence[Grant]) -> list[str]:
    return sorted({name for grant in grants for names in grant.pools for name in names})
