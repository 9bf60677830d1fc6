"""Streams at the replicas themselves: order, resuming, and readers that fall behind."""

import asyncio
from collections import Counter

import pytest

from coordinator.events import service
from coordinator.events.entries import Cursor, Filter, parse_cursor
from ring import journal
from ring.errors import Unavailable
from ring.journal import Position
from tests.support.rig import running_rig, until


class Listener:
    def __init__(self, replica, after=None):
        self.events, self.reading = [], asyncio.Event()
        self.reading.set()
        self.task = replica.context.tasks.start(replica.events.stream(after, Filter(), self._take, 60, lambda: True))

    async def _take(self, events, _cursor):
        self.events += events
        await self.reading.wait()

    async def first(self, count):
        await until(lambda: len(self.events) >= count)
        return [(event.action, event.name) for event in self.events]

    def cursor(self, index):
        return parse_cursor(self.events[index].id, "id")


async def opened(replica):
    listener = Listener(replica)
    assert await listener.first(1) == [("opened", None)]
    return listener


async def test_every_replica_gives_the_same_events_and_resumes_after_any_of_them(rig):
    one, two = await opened(rig["r1"]), await opened(rig["r2"])
    ids = [f"x{number}" for number in range(12)]
    await asyncio.gather(*map(rig.submit, ids))  # Several to a transaction.
    await asyncio.gather(*(rig.release(id, "r2") for id in ids))
    seen = (await one.first(25))[1:]
    assert Counter(seen[:12]) == Counter(("placed", id) for id in ids)
    assert Counter(seen[12:]) == Counter(("released", id) for id in ids)
    await two.first(25)
    assert two.events == one.events
    for at in range(24):
        resumed = Listener(rig["r2"], one.cursor(at))
        await resumed.first(24 - at)
        assert resumed.events == one.events[at + 1 :]


async def test_a_stream_goes_on_across_a_new_ring_and_at_a_replica_that_was_not_there(rig):
    early = await opened(rig["r1"])
    await rig.submit("before")
    await rig.stop("r2")
    rig.start("r3")
    await rig.settle()
    await rig.submit("after")
    late = Listener(rig["r3"], early.cursor(0))
    assert await late.first(2) == (await early.first(3))[1:] == [("placed", "before"), ("placed", "after")]


async def test_a_stalled_reader_delays_nobody_and_loses_nothing_that_the_journal_has(rig, monkeypatch):
    monkeypatch.setattr(service, "_NAMES_KEPT", 4)
    slow, quick = await opened(rig["r1"]), await opened(rig["r1"])
    slow.reading.clear()
    for number in range(1, 9):
        await rig.submit(f"x{number}")
        await quick.first(1 + number)
    assert len(slow.events) <= 2
    slow.reading.set()
    assert await slow.first(9) == await quick.first(9)


async def test_a_reader_behind_the_journal_or_ahead_of_it_is_told_to_list_again(rig):
    early, store = await opened(rig["r1"]), rig.stores["r2"]
    await rig.submit("lost")
    while ops := await journal.plan_trim(store, await journal.head(store), 1000):
        await store.commit(ops)
    listeners = [Listener(rig["r2"], after) for after in (early.cursor(0), Cursor(Position(999, 0)))]
    for listener in listeners:
        await listener.first(1)
    await rig.submit("next")
    for listener in listeners:
        assert await listener.first(2) == [("reset", None), ("placed", "next")]


async def test_an_id_of_another_store_gives_a_reset_and_outlasts_a_restart_of_its_own(tmp_path):
    async with running_rig(tmp_path / "one", replicas=1) as rig:
        after = (await opened(rig.any)).cursor(0)
        await rig.add({"name": "h1", "resources": {"cpu": 1}})
    async with running_rig(tmp_path / "other", replicas=2) as rig:
        await rig.add({"name": "h2", "resources": {"cpu": 1}})
        assert await journal.head(rig.stores["r1"]) > after.position
        assert await Listener(rig.any, after).first(1) == [("reset", None)]
    async with running_rig(tmp_path / "one", replicas=1) as rig:
        assert await Listener(rig.any, after).first(1) == [("changed", "h1")]


async def test_a_stream_ends_when_its_replica_cannot_read_the_journal(rig):
    listener = await opened(rig["r1"])

    async def fail(_paths):
        raise Unavailable("no connection")

    rig.stores["r1"].read = fail
    with pytest.raises(Unavailable, match="cannot read the journal"):
        await asyncio.wait_for(listener.task, 30)


async def test_the_journal_is_followed_only_while_somebody_listens(rig, monkeypatch):
    monkeypatch.setattr(service, "_LINGER_SECONDS", 0)
    following = rig["r1"].events._follower
    assert following.tail is None
    (await opened(rig["r1"])).task.cancel()
    await until(lambda: following.tail is None)
    await rig.submit("unseen")
    again = await opened(rig["r1"])
    await rig.submit("seen")
    assert (await again.first(2))[1:] == [("placed", "seen")]
