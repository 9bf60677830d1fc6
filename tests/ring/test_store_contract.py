"""What every backend promises."""

import asyncio

import pytest

from ring.errors import Unreachable
from ring.store import (
    ANY_VERSION,
    TRANSACTION_BYTES,
    Check,
    Committed,
    Conflict,
    Create,
    Delete,
    Node,
    Put,
    TransactionTooLarge,
    transaction_bytes,
)


async def test_versions_start_at_zero_and_count_writes(connect):
    store = await connect()
    assert await store.commit([Create("/a", b"1"), Create("/empty")]) == Committed()
    assert await store.commit([Put("/a", b"2", 0), Put("/a", b"3", ANY_VERSION)]) == Committed()
    assert await store.read(["/a", "/missing", "/empty"]) == [Node(b"3", 2), None, Node(b"", 0)]


@pytest.mark.parametrize(
    "stale",
    [
        Create("/a"),
        Create("/missing/child"),
        Put("/a", b"", 1),
        Put("/missing", b"", ANY_VERSION),
        Check("/a", 1),
        Check("/missing", ANY_VERSION),
        Delete("/a/child", 1),
        Delete("/a", 0),
        Delete("/missing", ANY_VERSION),
    ],
)
async def test_a_conflict_names_the_first_failure_and_writes_nothing(connect, stale):
    store = await connect()
    await store.commit([Create("/a", b"old"), Create("/a/child")])
    assert await store.commit([Create("/b"), stale, Create("/c"), Check("/a", 7)]) == Conflict(1)
    assert await store.read(["/a", "/b", "/c"]) == [Node(b"old", 0), None, None]


async def test_a_recreated_node_is_back_at_version_zero(connect):
    store = await connect()
    await store.commit([Create("/a"), Put("/a", b"", 0)])
    assert await store.commit([Delete("/a", 1), Create("/a", b"new")]) == Committed()
    assert await store.read(["/a"]) == [Node(b"new", 0)]


async def test_children_are_sorted_and_direct(connect):
    store = await connect()
    await store.commit([Create(path) for path in ("/a", "/a/z", "/a/B", "/a/m+1", "/a/z/deep", "/ab")])
    assert await store.children(["/a", "/missing", "/ab"]) == [["B", "m+1", "z"], [], []]


async def test_sequential_numbers_have_no_gaps_and_are_never_reused(connect):
    store, entry = await connect(), Create("/log/e", sequential=True)
    await store.commit([Create("/log")])
    assert await store.commit([entry]) == Committed(0)
    assert await store.commit([entry, Check("/log", 9)]) == Conflict(1)
    await store.commit([Delete("/log/e0000000000", 0)])
    assert await store.commit([entry]) == Committed(1)
    assert await store.children(["/log"]) == [["e0000000001"]]


async def test_an_ephemeral_node_ends_with_its_session_and_a_watch_says_so(connect):
    changed = asyncio.Event()
    owner, watcher = await connect(), await connect(changed.set)
    await owner.commit([Create("/members"), Create("/members/a", b"x", ephemeral=True)])
    await watcher.sync()
    assert await watcher.read(["/members/a"]) == [Node(b"x", 0, owner.session)]
    await watcher.watch("/members")
    changed.clear()
    await owner.close()
    await asyncio.wait_for(changed.wait(), 30)
    assert await watcher.children(["/members"]) == [[]]


async def test_a_watch_reports_a_change_of_data(connect):
    changed = asyncio.Event()
    writer, watcher = await connect(), await connect(changed.set)
    await writer.commit([Create("/a")])
    await watcher.sync()
    await watcher.watch("/a")
    changed.clear()
    await writer.commit([Put("/a", b"new", 0)])
    await asyncio.wait_for(changed.wait(), 30)
    assert await watcher.read(["/a"]) == [Node(b"new", 1)]


async def test_of_racing_writers_exactly_one_wins(connect):
    stores = [await connect() for _ in range(4)]
    await stores[0].commit([Create("/a")])
    outcomes = await asyncio.gather(*(store.commit([Put("/a", b"", 0)]) for store in stores))
    assert sorted(map(repr, outcomes)) == sorted(map(repr, [Committed(), *[Conflict(0)] * 3]))


async def test_the_largest_transaction_lands_and_a_larger_one_is_never_sent(connect):
    store = await connect()
    ops = [Create(f"/n{number:04}", b"x" * 100) for number in range(3000)]
    room = TRANSACTION_BYTES - transaction_bytes([*ops, Create("/last")])
    with pytest.raises(TransactionTooLarge):
        await store.commit([*ops, Create("/last", b"x" * (room + 1))])
    assert await store.commit([*ops, Create("/last", b"x" * room)]) == Committed()
    assert await store.read([op.path for op in ops]) == [Node(b"x" * 100, 0)] * 3000


async def test_a_closed_store_fails_at_once(connect):
    store = await connect()
    await store.close()
    assert store.session is None
    for call in (store.read(["/a"]), store.commit([Create("/a")]), store.sync()):
        with pytest.raises(Unreachable):
            await call
