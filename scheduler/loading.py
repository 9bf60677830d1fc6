"""Read hosts, pools, the rules and the config from the store, and set aside the records that cannot be decoded."""

import logging
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

from msgspec import Struct
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from ring import codec
from ring.errors import Unavailable
from ring.store import Node, Store
from scheduler.config import Config, ConfigItem
from scheduler.errors import Unreadable
from scheduler.hosts import Host, HostRecord, Usage
from scheduler.records import (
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
from scheduler.shared import Pool

log = logging.getLogger(__name__)

T = TypeVar("T")

_NOUNS = {HOSTS: "host", USAGE: "host", REQUESTS: "request", POOLS: "pool", GROUPS: "group", PROFILES: "profile"}
_HOSTS_PER_READ = 500
_BUCKETS_PER_READ = 32


class UnreadableRecord(Struct, frozen=True):
    kind: str
    name: str
    detail: str
    version: int

    @property
    def subject(self) -> str:
        return f"{self.kind} {self.name}"


class _TornRead(Unavailable):
    """A host was edited between the read of its description and that of its usage."""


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

    def note(self, path: str, node: Node, detail: str, name: str = "") -> None:
        """`name` is for a usage record, which goes by its host's."""
        noun = _NOUNS[path[: path.index("/", 1)]]
        record = UnreadableRecord(noun, name or path.rpartition("/")[2], detail, node.version)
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


@retry(retry=retry_if_exception_type(_TornRead), stop=stop_after_attempt(20), reraise=True)
async def _read_into(found: dict[str, Host], store: Store, names: Sequence[str], aside: SetAside) -> None:
    paths, records, torn = {name: host_path(name) for name in names if name not in found}, [], None
    for (name, path), node in zip(paths.items(), await store.read(list(paths.values())), strict=True):
        if record := aside.decode(path, node, HostRecord):
            records.append(record)
        elif node:
            found[name] = Host(HostRecord.placeholder(name, {}), Usage(), 0)
    usage_paths = [usage_path(record.key) for record in records]
    for record, path, node in zip(records, usage_paths, await store.read(usage_paths), strict=True):
        name = record.spec.name
        usage = aside.decode(path, node, Usage, name)
        if node and usage is None:
            found[name] = Host(HostRecord.placeholder(name, record.spec.labels), Usage(), 0)
        elif node and usage and usage.revision == record.revision:
            found[name] = Host(record, usage, node.version)
        else:
            torn = name
    if torn:
        raise _TornRead(f"the description and the usage of host {torn} do not match")
