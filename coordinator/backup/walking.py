"""Read whole folders of the store, a little at a time and without decoding."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from coordinator.backup.kinds import RecordKind
from ring import codec
from ring.errors import Unavailable
from ring.hashring import RingRecord
from ring.membership import RING
from ring.store import Node, Store

PATHS_PER_READ = 250
_NAMES_PER_LISTING = 2_000
_PARENTS_PER_LISTING = 32


async def walk(
    store: Store, kinds: Iterable[RecordKind[Any]], after: str = ""
) -> AsyncIterator[list[tuple[str, Node]]]:
    """The nodes whose paths sort after `after`, in that order. Tombstones are among them."""
    first = after.rpartition("/")[0]
    parents = sorted(parent for kind in kinds for parent in kind.parents if parent >= first)
    span = 1
    while parents:
        # Buckets of one folder are about equally full, which says nothing of the next folder's.
        folder = parents[0].split("/")[1]
        listed = [parent for parent in parents[:span] if parent.split("/")[1] == folder]
        del parents[: len(listed)]
        children = zip(listed, await store.children(listed), strict=True)
        paths = [path for parent, names in children for name in names if (path := f"{parent}/{name}") > after]
        for start in range(0, len(paths), PATHS_PER_READ):
            part = paths[start : start + PATHS_PER_READ]
            if nodes := [(path, node) for path, node in zip(part, await store.read(part), strict=True) if node]:
                yield nodes
        if parents and parents[0].split("/")[1] != folder:
            span = 1
        elif len(paths) < _NAMES_PER_LISTING and listed[0] != first:
            span = min(2 * span, _PARENTS_PER_LISTING)


async def read_ring(store: Store) -> tuple[RingRecord, int]:
    """The record and its epoch, as stored: this replica's own view may lag."""
    (node,) = await store.read([RING])
    if node is None:
        raise Unavailable("the ring record is missing from the store")
    return codec.decode(node.data, RingRecord), node.version
