"""The proxy and its triggers, between a real store client and a real ZooKeeper, and between real WebSockets."""

import asyncio
import contextlib
import uuid

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from chaos.lab import faults
from chaos.lab.proxy import ZOOKEEPER, Connection, Proxy
from chaos.lab.target import eventually
from coordinator.calls import HOLD
from ring.errors import Unavailable
from ring.link import MessageKind, pack_frame, unpack_frame
from ring.store import Create, Unknown
from ring.zookeeper import ZooKeeperStore
from scheduler.model.records import REQUESTS
from scheduler.shard.lending import HoldRequest


@pytest.fixture
async def proxy():
    yield (proxy := Proxy())
    await proxy.close()


@pytest.fixture
async def link(proxy):
    """A WebSocket from r1 to an r2 that answers every call, and the calls that r2 has heard."""
    heard = asyncio.Queue()

    async def answer(request):
        await (socket := web.WebSocketResponse(compress=False)).prepare(request)
        async for frame in socket:
            (call,) = unpack_frame(frame.data)
            heard.put_nowait(call.number)
            await socket.send_bytes(pack_frame([(MessageKind.ANSWER, call.number, "", None)]))
        return socket

    async with RawTestServer(answer) as server, aiohttp.ClientSession() as http:
        url = f"http://127.0.0.1:{await proxy.to_replica('r2', server.port)}"
        async with http.ws_connect(url, headers={"Ringyard-From": "r1"}) as socket:
            yield socket, heard


def hold(number, *, frees=False, hosts=1):
    request = HoldRequest(1, "hold", ["a-host"] * hosts, frees, 5)
    return pack_frame([(MessageKind.CALL, number, HOLD.name, request)])


async def test_a_cut_stalls_one_way_and_loses_nothing(proxy, link):
    socket, heard = link
    with proxy.impair([("r2", "r1")]) as cut, proxy.impair([("r3", "r2")]) as other:
        await socket.send_bytes(hold(1))
        assert await heard.get() == 1
        answer = asyncio.create_task(socket.receive_bytes())
        while not cut.frames:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        assert not answer.done()
    assert unpack_frame(await answer)[0].number == 1
    assert other.frames == 0


async def test_a_delay_keeps_the_order(proxy, link):
    socket, heard = link
    began = asyncio.get_running_loop().time()
    with proxy.impair([("r1", "r2")], 0.2):
        for number in range(3):
            await socket.send_bytes(hold(number))
        assert [await heard.get() for _ in range(3)] == [0, 1, 2]
    assert asyncio.get_running_loop().time() - began > 0.19


@pytest.mark.parametrize("hosts", [1, 100, 10_000])
async def test_the_trigger_fires_between_a_hold_being_granted_and_its_holder_knowing(proxy, link, hosts):
    socket, heard = link
    triggered = asyncio.create_task(faults.on_trigger(proxy, faults.HoldGranted(), Connection.drop))
    await socket.send_bytes(hold(1, frees=True))
    await socket.receive_bytes()
    assert not triggered.done()
    await socket.send_bytes(hold(2, hosts=hosts))
    assert (await triggered).caller == "r1"
    assert heard.qsize() == 2
    assert (await socket.receive()).type is not aiohttp.WSMsgType.BINARY


@pytest.mark.parametrize(("trigger", "lands"), [(faults.CommitAnswered(), True), (faults.commit_sent, False)])
async def test_a_dropped_commit_is_unknown_to_its_sender(proxy, zookeeper, trigger, lands):
    port = await proxy.to_zookeeper("r1", zookeeper.nodes[0].port)
    store = ZooKeeperStore(f"127.0.0.1:{port}", f"/{uuid.uuid4().hex}", 30)

    async def connected():
        with contextlib.suppress(Unavailable):
            return await store.read([REQUESTS])

    store.open(lambda: None)
    try:
        assert await eventually(connected, 30)
        triggered = asyncio.create_task(faults.on_trigger(proxy, trigger, Connection.drop))
        assert await store.commit([Create(REQUESTS, b"")]) == Unknown()
        assert (await triggered).callee == ZOOKEEPER
        assert await eventually(connected, 30)
        assert (await store.read([REQUESTS]) != [None]) == lands
    finally:
        await store.close()
