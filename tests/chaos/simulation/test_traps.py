"""The simulated store, network and processes misbehave in the ways that they claim to."""

import asyncio
import functools
from random import Random

import pytest

from chaos.simulation.loop import LoopStuck, VirtualLoop, VirtualProcess
from chaos.simulation.network import Delay, Network
from chaos.simulation.store import Ensemble
from ring.errors import Unreachable
from ring.store import Committed, Create, Node, Put, Unknown

SESSION_SECONDS = 3


def simulated(test):
    @functools.wraps(test)
    def run():
        VirtualLoop().run(test())

    return run


async def two_clients(on_change=lambda: None):
    """The ensemble, the first client's process, and the clients. `/a` exists."""
    ensemble, process = Ensemble(Random(1), Delay(Random(2), 0.001)), VirtualProcess("one")
    one, other = ensemble.client(process, SESSION_SECONDS), ensemble.client(VirtualProcess("other"), SESSION_SECONDS)
    one.open(on_change)
    other.open(lambda: None)
    await asyncio.sleep(1)
    await other.commit([Create("/a", b"old")])
    return ensemble, process, one, other


@simulated
async def test_a_commit_may_land_although_its_reply_is_lost():
    ensemble, process, one, other = await two_clients()
    commit = process.start(one.commit([Put("/a", b"new", 0)]))
    await ensemble.landed.next(lambda _ops: True, 1)
    one.drop_connection()
    assert await commit == Unknown()
    assert await other.read(["/a"]) == [Node(b"new", 1)]


@simulated
async def test_a_commit_may_land_after_its_client_has_seen_that_it_had_not():
    ensemble, process, one, _ = await two_clients()
    commit = process.start(one.commit([Put("/a", b"new", 0)]))
    await ensemble.sent.next(lambda _ops: True, 1)
    one.drop_connection(linger=2)
    assert await commit == Unknown()
    await asyncio.sleep(1)
    await one.sync()
    assert await one.read(["/a"]) == [Node(b"old", 0)]
    await asyncio.sleep(2)
    assert await one.read(["/a"]) == [Node(b"new", 1)]


@simulated
async def test_after_a_long_pause_writes_go_out_on_a_new_session():
    _, process, one, other = await two_clients()
    await one.commit([Create("/mine", ephemeral=True)])
    first = one.session
    process.pause()
    await asyncio.sleep(SESSION_SECONDS + 1)
    assert await other.read(["/mine"]) == [None]
    assert one.session == first
    process.wake()
    await asyncio.sleep(1)
    assert one.session not in (first, None)
    assert await one.commit([Put("/a", b"new", 0)]) == Committed()


@simulated
async def test_without_a_quorum_calls_fail_and_watches_drop_but_sessions_last():
    changes = []
    ensemble, _, one, other = await two_clients(lambda: changes.append(None))
    first = one.session
    await one.watch("/a")
    ensemble.set_serving(False)
    await asyncio.sleep(10 * SESSION_SECONDS)
    with pytest.raises(Unreachable):
        await one.read(["/a"])
    ensemble.set_serving(True)
    await asyncio.sleep(1)
    changes.clear()
    await other.commit([Put("/a", b"new", 0)])
    await asyncio.sleep(1)
    assert (one.session, changes) == (first, [])


@simulated
async def test_reads_are_stale_until_a_sync_or_a_write():
    _, _, one, other = await two_clients()
    one.lag = 100
    assert await one.read(["/a"]) == [None]
    await one.sync()
    await other.commit([Put("/a", b"new", 0), Create("/a/child")])
    assert (await one.read(["/a"]), await one.children(["/a"])) == ([Node(b"old", 0)], [[]])
    await one.commit([Create("/b")])
    assert (await one.read(["/a"]), await one.children(["/a"])) == ([Node(b"new", 1)], [["child"]])


@simulated
async def test_an_election_stalls_writes():
    ensemble, _, one, _ = await two_clients()
    ensemble.stall(5)
    assert await one.commit([Create("/b")]) == Committed()
    assert asyncio.get_running_loop().time() > 6


@simulated
async def test_frames_arrive_after_their_sender_saw_the_link_end():
    near, far = Network(Delay(Random(1), 0.001), 3).connect(VirtualProcess("a"), VirtualProcess("b"))
    await near.send(b"late")
    near.end(linger=2)
    assert (await near.receive(), asyncio.get_running_loop().time()) == (None, 0)
    assert (await far.receive(), asyncio.get_running_loop().time()) == (b"late", 2)
    assert await far.receive() is None


@simulated
async def test_a_link_that_is_cut_one_way_carries_the_other_until_it_falls_silent():
    network = Network(Delay(Random(1), 0.001), 3)
    network.cut.append(("a", "b"))
    near, far = network.connect(VirtualProcess("a"), VirtualProcess("b"))
    await near.send(b"there")
    await far.send(b"back")
    assert await near.receive() == b"back"
    assert (await far.receive(), asyncio.get_running_loop().time()) == (None, 3)


@simulated
async def test_a_killed_process_says_no_last_words():
    _, process, one, other = await two_clients()
    network = Network(Delay(Random(1), 0.001), 3)
    near, far = network.connect(process, VirtualProcess("b"))
    process.on_change.append(network.review)
    await one.commit([Create("/mine", ephemeral=True)])

    async def until_killed(last_words):
        try:
            await asyncio.sleep(100)
        finally:
            await last_words()

    words = (lambda: near.send(b"bye"), lambda: one.commit([Create("/bye")]), one.close)
    tasks = [process.start(until_killed(each)) for each in words]
    await asyncio.sleep(1)
    process.kill()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert await far.receive() is None
    assert [node is not None for node in await other.read(["/bye", "/mine"])] == [False, True]
    await asyncio.sleep(SESSION_SECONDS + 1)
    assert await other.read(["/mine"]) == [None]


def test_waiting_for_nothing_is_reported():
    with pytest.raises(LoopStuck, match="every task waits"):
        VirtualLoop().run(asyncio.Event().wait())
