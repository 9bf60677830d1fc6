"""Read hosts, pools, the rules and the config from the store."""

import zlib
from collections.abc import AsyncIterator, Sequence

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from ring import codec
from ring.errors import Unavailable
from ring.store import Store
from scheduler.config import Config, ConfigItem
from scheduler.hosts import Host, HostRecord, Usage
from scheduler.records import (
    BUCKETS,
    CONFIG,
    HOSTS,
    POOLS,
    RULES,
    Rules,
    bucket_path,
    config_path,
    host_path,
    live,
    pool_path,
    usage_path,
)
from scheduler.shared import Pool

_HOSTS_PER_READ = 500
_BUCKETS_PER_READ = 32


class _TornRead(Unavailable):
    """A host was edited between the read of its description and that of its usage."""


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
    except (ValueError, TypeError, RecursionError, zlib.error):
        return ConfigItem(kind, name, b"")


async def read_hosts(store: Store, names: Sequence[str]) -> dict[str, Host]:
    """Those of the named hosts that exist."""
    found: dict[str, Host] = {}
    for first in range(0, len(names), _HOSTS_PER_READ):
        await _read_into(found, store, names[first : first + _HOSTS_PER_READ])
    return {name: found[name] for name in names if name in found}


async def pool_names(store: Store) -> list[str]:
    """With those that have left a tombstone."""
    return (await store.children([POOLS]))[0]


async def read_pools(store: Store, names: Sequence[str] | None = None) -> dict[str, Pool]:
    """Those of the named pools that exist; by default all."""
    names = await pool_names(store) if names is None else names
    nodes = await store.read([pool_path(name) for name in names])
    return {name: pool for name, node in zip(names, nodes, strict=True) if (pool := live(node, Pool))}


async def host_names(store: Store) -> AsyncIterator[list[str]]:
    """Every host's name, a part at a time."""
    for first in range(0, BUCKETS, _BUCKETS_PER_READ):
        paths = [bucket_path(HOSTS, bucket) for bucket in range(first, first + _BUCKETS_PER_READ)]
        yield [name for names in await store.children(paths) for name in names]


@retry(retry=retry_if_exception_type(_TornRead), stop=stop_after_attempt(20), reraise=True)
async def _read_into(found: dict[str, Host], store: Store, names: Sequence[str]) -> None:
    nodes = await store.read([host_path(name) for name in names if name not in found])
    records = [codec.decode(node.data, HostRecord) for node in nodes if node]
    torn = None
    for record, node in zip(records, await store.read([usage_path(record.key) for record in records]), strict=True):
        if node and (usage := codec.decode(node.data, Usage)).revision == record.revision:
            found[record.spec.name] = Host(record, usage, node.version)
        else:
            torn = record.spec.name
    if torn:
        raise _TornRead(f"the description and the usage of host {torn} do not match")
