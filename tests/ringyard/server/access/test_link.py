"""The link between replicas: who may use it, and its bounds."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from ring import link as links
from ring.errors import Unreachable
from ring.hashring import RingMember
from ring.link import SECRET_PATH, Link, LinkSecret, MessageKind, Method, pack_frame, unpack_frame
from ring.sqlite import open_database
from ring.store import ANY_VERSION, Put
from ring.tasks import Tasks
from ring.websocket import LINK_PATH, WebSockets, _SocketChannel
from tests.support.rig import until

ECHO = Method("echo", bytes, bytes)


def member_at(door):
    return RingMember("r1", door.url, door.rig.any.context.membership.seat.incarnation)


def dialler(door, store):
    return WebSockets("r2", door.session, 30, LinkSecret(store))


@pytest.mark.parametrize("with_tokens", [False, True])
async def test_only_the_clusters_secret_opens_the_link(open_door, token_gate, with_tokens, tmp_path):
    door = await open_door(gate=token_gate if with_tokens else None)
    headers = {"Ringyard-Incarnation": member_at(door).incarnation, "Authorization": "Bearer secret-admin"}
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await door.session.ws_connect(door.url + LINK_PATH, headers=headers)
    with open_database(tmp_path / "other") as other_cluster, pytest.raises(ConnectionError):
        store = other_cluster.client()
        store.open(lambda: None)
        await dialler(door, store).dial(member_at(door))

    channel = await dialler(door, door.rig.stores["r1"]).dial(member_at(door))
    await channel.send(pack_frame([(MessageKind.CALL, 7, "digest", {})]))
    assert unpack_frame(await channel.receive())[0][:2] == (MessageKind.ANSWER, 7)
    await channel.close()


async def test_a_replaced_secret_is_picked_up(open_door):
    door = await open_door()
    store = door.rig.stores["r1"]
    earlier = dialler(door, store)
    await (await earlier.dial(member_at(door))).close()
    await store.commit([Put(SECRET_PATH, b"new", ANY_VERSION)])
    await (await dialler(door, store).dial(member_at(door))).close()
    with pytest.raises(ConnectionError):
        await earlier.dial(member_at(door))
    await (await earlier.dial(member_at(door))).close()


async def test_a_stranger_at_a_members_address_gets_no_link(open_door):
    async def echo_the_proof(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_bytes(request.headers["Ringyard-Proof"].encode())
        await socket.receive()
        return socket

    door = await open_door()
    async with RawTestServer(echo_the_proof) as stranger:
        with pytest.raises(ConnectionError, match="did not prove"):
            await dialler(door, door.rig.stores["r1"]).dial(RingMember("r3", f"http://127.0.0.1:{stranger.port}", "x"))


async def test_a_ping_from_a_peer_that_has_since_hung_up_ends_the_channel():
    """As a replica finds it after a pause."""

    async def ping_and_hang_up(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.ping()
        request.transport.close()
        return socket

    async with RawTestServer(ping_and_hang_up) as peer, aiohttp.ClientSession() as session:
        socket = await session.ws_connect(peer.make_url("/"))
        await until(lambda: socket._writer.transport.is_closing())
        assert await _SocketChannel(socket).receive() is None


class Peer:
    """A channel that takes as many frames as it has room for."""

    def __init__(self, room):
        self.sent, self.to_receive = asyncio.Queue(room), asyncio.Queue()
        self.send, self.receive = self.sent.put, self.to_receive.get

    async def close(self):
        self.to_receive.put_nowait(None)


@pytest.fixture
async def linked():
    peer, tasks = Peer(room=1), Tasks()
    link = Link("r1", lambda _member: asyncio.sleep(0, peer), tasks)
    link.follow({"r2": RingMember("r2", "", "")})
    await until(lambda: link.reaches("r2"))
    yield link, peer
    await tasks.cancel()


@pytest.mark.parametrize("step", ["dial", "receive", "send"])
async def test_a_link_is_opened_again_whatever_broke_it(step):
    broken, sound, tasks = Peer(room=1), Peer(room=1), Tasks()
    peers = iter([broken, sound])

    async def fail(*_):
        raise RuntimeError("the transport is closed")

    async def dial(_member):
        peer = next(peers)
        return await peer.dial() if hasattr(peer, "dial") else peer

    def got_through():
        link.notify("r2", ECHO, b"")
        return not sound.sent.empty()

    setattr(broken, step, fail)
    link = Link("r1", dial, tasks)
    link.follow({"r2": RingMember("r2", "", "")})
    await until(got_through)
    assert unpack_frame(sound.sent.get_nowait())[0].name == "echo"
    await tasks.cancel()


async def test_calls_to_a_peer_that_does_not_read_are_refused_unsent(linked):
    link, peer = linked
    for _ in range(links.OUTBOX_BYTES // 2**20 + 5):
        link.notify("r2", ECHO, bytes(2**20))
        await asyncio.sleep(0)
    with pytest.raises(Unreachable, match="not reading"):
        await asyncio.wait_for(link.call("r2", ECHO, b""), 30)
    assert len(peer.sent.get_nowait()) < 2 * 2**20


async def test_a_peer_cannot_queue_work_without_bound(linked, monkeypatch):
    monkeypatch.setattr(links, "CALLS_FROM_PEERS", 2)
    (link, peer), go = linked, asyncio.Event()
    link.serve(ECHO, lambda _question: go.wait())
    peer.to_receive.put_nowait(pack_frame([(MessageKind.CALL, number, "echo", b"") for number in (1, 2, 3)]))
    assert [message[:3] for message in unpack_frame(await peer.sent.get())] == [(MessageKind.FAILURE, 3, "Unreachable")]
    go.set()
    assert [message.number for message in unpack_frame(await peer.sent.get())] == [1, 2]
    peer.to_receive.put_nowait(pack_frame([(MessageKind.CALL, 4, "echo", b"")]))
    assert unpack_frame(await peer.sent.get())[0].kind == MessageKind.ANSWER


async def test_an_unhurried_call_waits_for_a_frame_only_while_others_flow(linked, monkeypatch):
    (link, peer), report, calls = linked, Method("report", bytes, bytes, unhurried=True), Tasks()

    async def send(method):
        calls.start(link.call("r2", method, b""))
        for _ in range(5):
            await asyncio.sleep(0)
        return [] if peer.sent.empty() else [message.name for message in unpack_frame(peer.sent.get_nowait())]

    monkeypatch.setattr(links, "_UNHURRIED_SECONDS", 600)
    frames = [await send(method) for method in (report, report, ECHO, report, report, ECHO)]
    assert frames == [["report"], ["report"], ["echo"], [], [], ["report", "report", "echo"]]
    monkeypatch.setattr(links, "_UNHURRIED_SECONDS", 0.01)
    assert await send(report) or unpack_frame(await peer.sent.get())[0].name == "report"
    await calls.cancel()
