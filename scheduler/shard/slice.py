"""The slice: a replica's cache of the hosts that it owns, how it is loaded, and how it is kept true.

Invariant: between transactions, every host that is neither held nor marked stale is as the store has it.

A backup or an audit may pause a shard's commits to catch up with the journal. Safety never rests on a pause, and each
lapses by itself.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from msgspec import Struct

from ring import codec
from ring.errors import Unavailable
from ring.hashring import Ring
from ring.store import Node, Store
from ring.tasks import Signal
from scheduler.model.config import Config, ConfigItem
from scheduler.model.errors import Unreadable
from scheduler.model.hosts import Host, HostRecord, Usage
from scheduler.model.pools import Pool
from scheduler.model.records import (
    BUCKETS,
    CONFIG,
    GROUPS,
    HOSTS,
    POOLS,
    PROFILES,
    REQUESTS,
    RULES,
    USAGE,
    Rules,
    bucket_path,
    config_path,
    host_path,
    live,
    pool_path,
    usage_path,
)
from scheduler.placement.table import HostTable
from scheduler.shard.holds import Holds

log = logging.getLogger(__name__)

T = TypeVar("T")

_NOUNS = {HOSTS: "host", USAGE: "host", REQUESTS: "request", POOLS: "pool", GROUPS: "group", PROFILES: "profile"}
_HOSTS_PER_READ = 500
_BUCKETS_PER_READ = 32
_READS = 20


class UnreadableRecord(Struct, frozen=True):
    kind: str
    name: str
    detail: str
    version: int | None
    """None for one that is missing."""

    @property
    def subject(self) -> str:
        return f"{self.kind} {self.name}"


class SetAside:
    """The unreadable records that this replica has met."""

    def __init__(self) -> None:
        self.records: dict[str, UnreadableRecord] = {}
        """By path."""

    def decode(self, path: str, node: Node | None, kind: type[T], name: str = "") -> T | None:
        """As `live`, but an unreadable record is noted and taken as None."""
        try:
            record = live(node, kind)
        except Unreadable as error:
            assert node
            self.note(path, node, error.detail, name)
            return None
        if self.records:
            self.records.pop(path, None)
        return record

    def note(self, path: str, node: Node | None, detail: str, name: str = "") -> None:
        """`name` is for a usage record, which goes by its host's."""
        noun = _NOUNS[path[: path.index("/", 1)]]
        record = UnreadableRecord(noun, name or path.rpartition("/")[2], detail, node.version if node else None)
        if self.records.get(path) != record:
            log.warning("%s is set aside: %s", record.subject, detail)
        self.records[path] = record

    def error(self, path: str) -> Unreadable | None:
        record = self.records.get(path)
        return Unreadable(f"{record.subject}: {record.detail}") if record else None

    def check(self, path: str) -> None:
        if error := self.error(path):
            raise error


async def read_rules(store: Store) -> tuple[Rules, int]:
    """The record and its version."""
    (node,) = await store.read([RULES])
    if node is None:
        raise Unavailable("the rules record is missing from the store")
    return codec.decode(node.data, Rules), node.version


async def read_config(store: Store) -> Config:
    (keys,) = await store.children([CONFIG])
    nodes = await store.read([config_path(key) for key in keys]) if keys else []
    return Config(_config_item(key, node.data) for key, node in zip(keys, nodes, strict=True) if node)


def _config_item(key: str, data: bytes) -> ConfigItem:
    """A damaged record becomes an empty document, which is unreadable, and can be replaced or deleted."""
    kind, _, name = key.partition("+")
    try:
        return ConfigItem(kind, name, codec.decode(data, ConfigItem).body)
    except codec.DECODE_ERRORS:
        return ConfigItem(kind, name, b"")


async def read_hosts(store: Store, names: Sequence[str], aside: SetAside | None = None) -> dict[str, Host]:
    """Those of the named hosts that exist, with a placeholder for each that cannot be read."""
    found: dict[str, Host] = {}
    for first in range(0, len(names), _HOSTS_PER_READ):
        await _read_into(found, store, names[first : first + _HOSTS_PER_READ], aside or SetAside())
    return {name: found[name] for name in names if name in found}


async def pool_names(store: Store) -> list[str]:
    """With those that have left a tombstone."""
    return (await store.children([POOLS]))[0]


async def read_pools(
    store: Store, names: Sequence[str] | None = None, aside: SetAside | None = None
) -> dict[str, Pool]:
    """Those of the named pools that exist and can be read; by default all."""
    names = await pool_names(store) if names is None else names
    nodes = await store.read([pool_path(name) for name in names])
    aside = aside or SetAside()
    pools = ((name, aside.decode(pool_path(name), node, Pool)) for name, node in zip(names, nodes, strict=True))
    return {name: pool for name, pool in pools if pool}


async def host_names(store: Store) -> AsyncIterator[list[str]]:
    """Every host's name, a part at a time."""
    for first in range(0, BUCKETS, _BUCKETS_PER_READ):
        paths = [bucket_path(HOSTS, bucket) for bucket in range(first, first + _BUCKETS_PER_READ)]
        yield [name for names in await store.children(paths) for name in names]


async def _read_into(found: dict[str, Host], store: Store, names: Sequence[str], aside: SetAside) -> None:
    """A host that is edited between the read of its description and that of its usage is read again."""
    torn: dict[str, HostRecord] = {}
    for _ in range(_READS):
        paths, records = [host_path(name) for name in names], []
        for name, path, node in zip(names, paths, await store.read(paths), strict=True):
            if record := aside.decode(path, node, HostRecord):
                records.append(record)
            elif node:
                found[name] = Host(HostRecord.placeholder(name, {}), Usage(), 0)
        paths, earlier, torn = [usage_path(record.key) for record in records], torn, {}
        for record, path, node in zip(records, paths, await store.read(paths), strict=True):
            name = record.spec.name
            usage = aside.decode(path, node, Usage, name)
            if node and usage and usage.revision == record.revision:
                found[name] = Host(record, usage, node.version)
            elif path in aside.records or earlier.get(name) == record:  # Nobody has edited it, so it is damaged.
                if path not in aside.records:
                    aside.note(path, node, "its usage record is missing, or is of another description", name)
                found[name] = Host(HostRecord.placeholder(name, record.spec.labels), Usage(), 0)
            else:
                torn[name] = record
        if not (names := list(torn)):
            return
    raise Unavailable(f"host {names[0]} keeps changing")


PAUSE_SECONDS = 1.0


class Pauses:
    def __init__(self) -> None:
        self._deadlines: dict[str, float] = {}
        self._ended = Signal()

    def __bool__(self) -> bool:
        return bool(self._deadlines)

    def begin(self, id: str) -> None:
        self._deadlines[id] = asyncio.get_running_loop().time() + PAUSE_SECONDS

    def end(self, id: str) -> None:
        self._deadlines.pop(id, None)
        self._ended.fire()

    async def wait(self) -> None:
        """Until the oldest pause ends or lapses."""
        id, deadline = next(iter(self._deadlines.items()))
        while id in self._deadlines and (left := deadline - asyncio.get_running_loop().time()) > 0.001:
            await self._ended.wait(left)
        self._deadlines.pop(id, None)


_HOSTS_PER_TURN = 500
_RESTORING = "a restore is under way; if it was interrupted, run it again, or drop it with `ringyard restore --abandon`"


class Settlement(Struct, frozen=True):
    """The end of a hold whose transaction, if there was one, can no longer land."""

    hold: str
    written: dict[str, tuple[Usage, int]] = {}
    """The usage and version that were committed, by host."""
    conflicted: bool = False


class Slice:
    """The cache of the hosts that this replica owns."""

    def __init__(self, store: Store, name: str, on_hold_end: Callable[[], None]) -> None:
        self.table = HostTable()
        self.holds = Holds(on_hold_end)
        self.ring: Ring | None = None
        self.rules = Rules()
        self.rules_version: int | None = None
        self.config = Config()
        """Never older than the rules."""
        self._config_of = 0
        self.stale: set[str] = set()
        self.settlements: list[Settlement] = []
        self.pauses = Pauses()
        self.aside = SetAside()
        self.on_ring: list[Callable[[Ring], None]] = []
        """Each hears of a ring before it is adopted."""
        self._restores = 0
        """How many restores had ended when the table was loaded."""
        self._store = store
        self._name = name

    async def adopt(self, ring: Ring) -> None:
        """Take this replica's share of a new ring. Only hosts that it has owned all along need no reading."""
        self.void_holds()
        for notify in self.on_ring:
            notify(ring)
        unbroken = self.ring is not None and ring.epoch == self.ring.epoch + 1
        self.ring = None
        rules, _ = await read_rules(self._store)  # Before the hosts: a restore that ends meanwhile must be noticed.
        unbroken &= rules.restores == self._restores
        owned: dict[str, None] = {}
        async for names in host_names(self._store):
            owned |= dict.fromkeys(name for name in names if ring.owner(name) == self._name)
        unknown = [name for name in owned if not unbroken or name not in self.table.hosts]
        loaded = await read_hosts(self._store, unknown, self.aside)
        await self._replace([name for name in self.table.hosts if name not in owned], loaded)
        self.stale &= owned.keys()
        self.ring, self._restores = ring, rules.restores

    async def refresh(self) -> None:
        """Catch up with ended holds and known conflicts. Nothing is awaited after the last look at either."""
        while True:
            self._apply_settlements()
            if self.pauses:
                await self.pauses.wait()
            elif self.rules_version is None:
                await self._read_rules()
            elif self.ring and self.rules.restores > self._restores:
                await self.adopt(self.ring)
            elif self.stale:
                names = sorted(self.stale)
                await self._store.sync()  # Holders write through other sessions, so a follower may be behind the table.
                loaded = await read_hosts(self._store, names, self.aside)
                await self._replace([name for name in names if name not in loaded], loaded)
                self.stale.difference_update(names)
            else:
                return

    def void_holds(self) -> None:
        self.stale |= self.holds.held
        for id in list(self.holds.by_id):
            self.holds.end(id)

    async def _read_rules(self) -> None:
        rules, version = await read_rules(self._store)
        if rules.config != self._config_of:
            self.config, self._config_of = await read_config(self._store), rules.config
        self.rules = rules
        if rules.restoring:
            raise Unavailable(_RESTORING)
        self.rules_version = version

    def _apply_settlements(self) -> None:
        for settlement in self.settlements:
            hold = self.holds.by_id.get(settlement.hold)
            if hold is None:  # It has lapsed or been voided, and its hosts are read again.
                continue
            if settlement.conflicted:
                self.stale |= hold.hosts
            for name, (usage, version) in settlement.written.items():
                host = self.table.hosts.get(name)
                if host and version > host.version:
                    self.table.put(Host(host.record, usage, version))
            self.holds.end(hold.id)
        self.settlements.clear()

    async def _replace(self, gone: list[str], loaded: dict[str, Host]) -> None:
        for number, name in enumerate([*gone, *loaded], start=1):
            if name in loaded:
                self.table.put(loaded[name])
            else:
                self.table.remove(name)
            if number % _HOSTS_PER_TURN == 0:
                await asyncio.sleep(0)
