"""The journal: one entry for each transaction that wrote, in commit order.

Each epoch has a segment of its own, because ZooKeeper numbers children with 32 bits. Every transaction checks the
epoch, so a segment is complete once the next one exists.
"""

from functools import lru_cache

from msgspec import Struct

from ring import codec
from ring.store import ANY_VERSION, Create, Delete, Node, Op, Put, Store

JOURNAL = "/journal"
PAGE = 500
_GLANCE = 32  # A reader that has nearly caught up should not ask for a page of absent nodes.


class Position(Struct, frozen=True, order=True, array_like=True):
    epoch: int = 0
    sequence: int = 0

    def following(self) -> "Position":
        return Position(self.epoch, self.sequence + 1)


class Trimmed(Exception):
    """The reader has fallen behind the oldest entry that is kept."""


def segment(epoch: int) -> str:
    return f"{JOURNAL}/{epoch}"


def append(epoch: int, entry: bytes) -> Create:
    return Create(f"{segment(epoch)}/e", entry, sequential=True)


async def read_entries(store: Store, start: Position) -> tuple[list[tuple[Position, bytes]], Position]:
    """A page of entries from `start` on, and where to go on from. An empty page means there are no more yet."""
    while True:
        # In this order. Only before the entries does the next segment prove that a missing one is the end of this
        # one, and only after them does the floor prove that none was trimmed.
        following, *nodes, root = await store.read(_glance_at(start))
        if all(nodes):
            rest = Position(start.epoch, start.sequence + _GLANCE)
            *more, root = await store.read([*_paths(rest, PAGE - _GLANCE), JOURNAL])
            nodes += more
        if start < _floor_in(root):
            raise Trimmed
        entries = []
        for sequence, node in enumerate(nodes, start.sequence):
            if node is None:
                break
            entries.append((Position(start.epoch, sequence), node.data))
        if entries:
            return entries, entries[-1][0].following()
        if following is None:
            return [], start
        start = Position(start.epoch + 1)


@lru_cache(maxsize=16)  # An idle reader asks for the same nodes again and again.
def _glance_at(start: Position) -> tuple[str, ...]:
    return segment(start.epoch + 1), *_paths(start, _GLANCE), JOURNAL


def _paths(start: Position, count: int) -> list[str]:
    prefix = f"{segment(start.epoch)}/e"
    return [f"{prefix}{sequence:010}" for sequence in range(start.sequence, start.sequence + count)]


async def head(store: Store) -> Position:
    """A position at or before the next entry, and after every entry that this client could see."""
    (segments,) = await store.children([JOURNAL])
    epoch = max(map(int, segments), default=0)
    (names,) = await store.children([segment(epoch)])
    return max(Position(epoch, int(names[-1][1:]) + 1 if names else 0), (await _floor(store))[0])


async def plan_trim(store: Store, keep_from: Position, most: int) -> list[Op]:
    """Operations that drop up to `most` of the entries before `keep_from`; none when there are no more."""
    floor, version = await _floor(store)
    if floor >= keep_from:
        return []
    if floor.epoch == keep_from.epoch:
        end = keep_from.sequence
    else:
        (names,) = await store.children([segment(floor.epoch)])
        if not names:
            moved = Put(JOURNAL, codec.encode(Position(floor.epoch + 1)), version)
            return [moved, Delete(segment(floor.epoch), ANY_VERSION)]
        end = int(names[-1][1:]) + 1
    end = min(end, floor.sequence + most)
    drops = [Delete(path, ANY_VERSION) for path in _paths(floor, end - floor.sequence)]
    return [Put(JOURNAL, codec.encode(Position(floor.epoch, end)), version), *drops]


async def _floor(store: Store) -> tuple[Position, int]:
    (node,) = await store.read([JOURNAL])
    return _floor_in(node), node.version if node and node.data else 0


def _floor_in(root: Node | None) -> Position:
    return codec.decode(root.data, Position) if root and root.data else Position()


async def oldest(store: Store) -> Position:
    return (await _floor(store))[0]
