"""The stream and the long poll as clients meet them."""

import asyncio
import json

import pytest

from coordinator.events import service
from ringyard import ApiError, AsyncClient
from ringyard.api.roles import Role
from ringyard.server import event_routes
from ringyard.server.access.gates import TokenGate
from ringyard.server.access.tokens import Keyring, TokenEntry, hash_token
from ringyard.server.admission import Admission
from tests.support.door import running_door
from tests.support.rig import until


@pytest.fixture
async def client(door):
    async with AsyncClient(door.url) as client:
        yield client


async def take(events, count=1):
    async with asyncio.timeout(30):
        return [
            (each.kind, each.action, each.tenant, each.name) for each in [await anext(events) for _ in range(count)]
        ]


async def block(response):
    async with asyncio.timeout(30):
        lines = (await response.content.readuntil(b"\n\n")).decode().strip().split("\n")
    return dict(line.split(": ", 1) for line in lines)


async def polls(door, count):
    await until(lambda: door.rig.any.events.listeners[service.POLLS] == count)


async def test_the_life_of_a_lease_and_the_filters(door, client):
    streams = [client.events(**wanted) for wanted in ({}, {"kind": ["host", "pool"]}, {"name": "b"}, {"tenant": "t"})]
    for stream in streams:
        assert await take(stream) == [("stream", "opened", None, None)]
    await door.rig.submit("a", ttl="1h")
    await door.call("POST", "/v1/requests/a/renew")
    await client.release("a")
    await client.cordon("h1")
    await client.put_pool("net", {"resources": {"ip": 1}})
    await client.uncordon("h1")
    await door.rig.submit("b", tenant="t", max_runtime="50ms")
    a = [("request", action, "default", "a") for action in ("placed", "changed", "released")]
    b = [("request", action, "t", "b") for action in ("placed", "expired")]
    others = [("host", "changed", None, "h1"), ("pool", "changed", None, "net"), ("host", "changed", None, "h1")]
    for stream, expected in zip(streams, (a + others + b, others, b, others + b), strict=True):
        assert await take(stream, len(expected)) == expected
        await stream.aclose()


async def test_a_bound_token_hears_only_of_its_own_tenant(tmp_path):
    gate = TokenGate(Keyring([TokenEntry(name="t", role=Role.SUBMITTER, sha256=hash_token("secret"), tenant="mine")]))
    async with running_door(tmp_path, gate=gate) as door, AsyncClient(door.url, token="secret") as client:
        await door.rig.add({"name": "h1", "resources": {"cpu": 4}})
        await door.rig.submit("a", tenant="theirs")
        await door.rig.submit("b", tenant="mine")
        assert await take(client.events(kind="request", after="0-0-0")) == [("request", "placed", "mine", "b")]
        assert (await door.call("GET", "/v1/events?tenant=theirs", token="secret")).status == 403


async def test_a_revoked_token_hears_nothing_more(tmp_path):
    keyring = Keyring([TokenEntry(name="t", role=Role.READER, sha256=hash_token("secret"))])
    async with running_door(tmp_path, gate=TokenGate(keyring)) as door:
        await door.rig.add({"name": "h1", "resources": {"cpu": 1}})
        await door.rig.submit("running")
        await door.rig.submit("waiting", wait="1h")
        poll = asyncio.create_task(door.call("GET", "/v1/requests/waiting?wait=30s", token="secret"))
        await polls(door, 1)
        async with door.session.get(f"{door.url}/v1/events", headers={"Authorization": "Bearer secret"}) as response:
            await block(response)
            keyring.replace([])
            await door.rig.release("running")
            async with asyncio.timeout(30):
                assert await response.read() == b""
        assert (await poll).status == 401


async def test_the_client_loses_and_repeats_nothing_when_streams_end(door, client, monkeypatch):
    monkeypatch.setattr(event_routes, "STREAM_SECONDS", 0.15)
    events = client.events()
    await take(events)
    for number in range(4):
        await until(lambda: not door.rig.any.events.listeners[service.STREAMS])
        await door.rig.submit(f"x{number}")
        assert await take(events) == [("request", "placed", "default", f"x{number}")]
    await events.aclose()


async def test_heartbeats_carry_a_filtered_reader_along_and_the_header_wins(door, monkeypatch):
    monkeypatch.setattr(event_routes, "HEARTBEAT_SECONDS", 0)
    async with door.session.get(f"{door.url}/v1/events?kind=pool") as response:
        assert response.content_type == "text/event-stream"
        opened = await block(response)
        await door.rig.submit("passed")
        while (beat := await block(response))["id"] == opened["id"]:
            pass
    assert "data" not in beat
    await door.rig.submit("next")
    async with door.session.get(f"{door.url}/v1/events?after=0-0-0", headers={"Last-Event-ID": beat["id"]}) as response:
        while "data" not in (first := await block(response)):
            pass
    assert json.loads(first["data"])["name"] == "next"


async def test_a_long_poll_answers_on_a_change_of_state_a_release_or_the_time(door, client):
    held = await client.submit(id="held", resources={"cpu": 1}, ttl="1h")
    assert (await door.call("GET", "/v1/requests/held?wait=1h")).body["state"] == "placed"
    assert (await client.wait(held, 0.05, state="placed")).state == "placed"
    waiting = asyncio.create_task(client.wait("held", state="placed"))
    await polls(door, 1)
    await door.call("POST", "/v1/requests/held/renew")
    await client.submit(id="brief", resources={"cpu": 1}, max_runtime="200ms")
    assert (await door.call("GET", "/v1/requests/brief?wait=40s&state=placed")).body["state"] == "expired"
    assert not waiting.done()
    await client.release(held)
    with pytest.raises(ApiError, match="not_found"):
        await asyncio.wait_for(waiting, 20)
    await client.submit(id="held", resources={"cpu": 1})
    with pytest.raises(ApiError, match="used again"):
        await client.wait(held)


async def test_listeners_have_limits_of_their_own_outlast_idling_and_do_not_delay_a_shutdown(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "MOST", {service.STREAMS: 1, service.POLLS: 1})
    async with running_door(tmp_path, admission=Admission(1), tick_seconds=0.01, idle_ticks=20) as door:
        await door.rig.add({"name": "h1", "resources": {"cpu": 4}})
        await door.rig.submit("x")
        path = "/v1/requests/x?wait=50s&state=placed"
        stream = await door.session.get(f"{door.url}/v1/events")
        polling = asyncio.create_task(door.call("GET", path))
        await polls(door, 1)
        assert (await door.call("GET", "/v1/hosts")).status == 200
        assert "1 event streams" in (await door.call("GET", "/v1/events")).body["detail"]
        assert "1 long polls" in (await door.call("GET", path)).body["detail"]
        idle_from = door.connections.tick
        await until(lambda: door.connections.tick > idle_from + 25)
        async with asyncio.timeout(20):
            await door.front.drain(40)
            assert (await polling).body["state"] == "placed"
            assert b"opened" in await stream.read()


async def test_a_listener_that_has_left_frees_its_place(door, monkeypatch):
    monkeypatch.setattr(service, "_GLANCE_SECONDS", 0.01)
    await door.rig.submit("x")
    for path in ("events", "requests/x?wait=50s&state=placed"):
        _, writer = await door.connect(f"GET /v1/{path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        await until(door.rig.any.events.listeners.total)
        writer.close()
        await until(lambda: not door.rig.any.events.listeners.total())


async def test_bad_parameters_are_named(door):
    for path, cause in {
        "events?kind=requests": "kind: 'requests' is none of",
        "events?after=7": "after: '7' is not the id of an event",
        "events?name=a+b": "name:",
        "requests/x?wait=soon": "wait: 'soon' is not a duration",
        "requests/x?wait=1s&state=pendng": "state: must be one of",
        "requests/x?state=placed": "state: needs `wait`",
    }.items():
        reply = await door.call("GET", f"/v1/{path}")
        assert (reply.status, cause in reply.body["detail"]) == (400, True), reply.body
