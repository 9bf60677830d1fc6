"""Bounds on work, bodies and connections; clients that are slow, stalled or speak no HTTP."""

import asyncio
import contextlib
import gzip
import itertools
import json
import logging
import zlib

import pytest
from aiohttp import web

from ringyard import AsyncClient, Unavailable
from ringyard.api.roles import Access
from ringyard.cli.failures import explain
from ringyard.server.admission import BODIES_BYTES, Admission
from ringyard.server.route import Route
from scheduler.model import limits
from scheduler.model.errors import Invalid
from tests.support.cluster import host, request
from tests.support.door import read_reply
from tests.support.rig import until

PROBE = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
HASTY = {"tick_seconds": 0.01}


def post(body=b"", length=None, extra=b""):
    head = b"POST /v1/requests HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return head + extra + b"Content-Length: %d\r\n\r\n" % (len(body) if length is None else length) + body


@contextlib.contextmanager
def stalled_store(door):
    go = asyncio.Event()

    async def wait_first(commit, ops):
        await go.wait()
        return await commit(ops)

    door.rig.stores["r1"].on_commit = wait_first
    yield
    go.set()


@pytest.fixture(autouse=True)
def no_error_is_logged(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


async def test_a_full_replica_refuses_new_work_but_not_probes_or_releases(open_door):
    door = await open_door(admission=Admission(10))
    await door.rig.add(host("h1", 100))
    await door.rig.submit("old")
    with stalled_store(door):
        batch = asyncio.create_task(door.call("POST", "/v1/batch", {"requests": [request(f"b{n}") for n in range(12)]}))
        await until(lambda: door.admission.weight == 13)
        reader, writer = await door.connect(post(json.dumps(request("shed")).encode()))
        for reply in (await read_reply(reader), await door.call("GET", "/v1/hosts")):
            assert (reply.status, reply.outcome, reply.headers["Retry-After"]) == (429, "busy", "1")
            assert "limit of work in flight (10)" in reply.body["detail"]
        async with AsyncClient(door.url, timeout=0.9) as client:
            with pytest.raises(Unavailable) as gave_up:
                await client.submit(request("late"))
        assert gave_up.value.outcome_unknown or explain(gave_up.value)[0].endswith("give a longer --timeout")
        writer.write(PROBE)
        assert (await read_reply(reader)).status == 200
        release = asyncio.create_task(door.call("DELETE", "/v1/requests/old"))
        await until(lambda: door.admission.weight == 14)
    assert ((await batch).status, (await release).status, door.admission.weight) == (200, 204, 0)
    assert await door.rig.ids() == sorted(f"b{n}" for n in range(12))


@pytest.mark.parametrize("padding", [0, 20_000])
@pytest.mark.parametrize(("query", "named"), [("?tenant={}", False), ("", True)])
async def test_a_replica_that_one_tenant_has_filled_takes_anothers_calls(open_door, query, named, padding):
    def send(tenant, path, body):
        return door.call("POST", path + query.format(tenant), json.dumps(body).encode().ljust(padding))

    def of(tenant, id):
        return request(id) | ({"tenant": tenant} if named else {})

    door = await open_door(admission=Admission(10))
    await door.rig.add(host("h1", 100))
    with stalled_store(door):
        batch = asyncio.create_task(
            send("greedy", "/v1/batch", {"requests": [of("greedy", f"b{n}") for n in range(12)]})
        )
        await until(lambda: door.admission.shares.of("greedy") == 13)
        assert (await send("greedy", "/v1/requests", of("greedy", "more"))).status == 429
        modest = asyncio.create_task(send("modest", "/v1/requests", of("modest", "one")))
        await until(lambda: door.admission.shares.of("modest") == 2)
    assert ((await batch).status, (await modest).status, door.admission.weight) == (200, 201, 0)


async def test_slow_bodies_hold_their_bytes_but_no_place_for_work(open_door):
    door = await open_door(admission=Admission(2, bodies_bytes=50_000), body_ticks=1000)
    await door.rig.add(host("h1"))
    uploads = [await door.connect(post(b" " * 10_000, 20_000)) for _ in range(5)]
    await until(lambda: door.admission.free_bytes == 0)
    assert (await door.call("POST", "/v1/requests", request("small"))).status == 201
    large = await door.call("POST", "/v1/requests", json.dumps(request("large")).encode().ljust(20_000))
    assert large.status == 429 and "bytes of bodies" in large.body["detail"]
    for _, writer in uploads:
        writer.close()
    await until(lambda: door.admission.free_bytes == 50_000)


async def test_a_compressed_body_is_read_but_not_past_the_limit(open_door):
    door = await open_door()
    body = json.dumps(host("h1")).encode()
    for encoding, data, status in (
        ("gzip", gzip.compress(body), 201),
        ("deflate", zlib.compress(body), 200),
        ("gzip", gzip.compress(body.ljust(limits.BODY_BYTES + 1), 1), 413),
        ("gzip", gzip.compress(body)[:-4], 400),
        ("gzip", body, 400),
        ("br", body, 415),
    ):
        assert (await door.call("PUT", "/v1/hosts/h1", data, headers={"Content-Encoding": encoding})).status == status


@pytest.mark.parametrize(
    ("start", "part"), [(PROBE[:-2] + b"A: ", "headers"), (post(b"{", 10**6), "body"), (post(b"{", 8000), "body")]
)
async def test_a_trickling_client_is_timed_out(open_door, start, part):
    door = await open_door(**HASTY, idle_ticks=10_000)
    reader, writer = await door.connect(start)
    answer = asyncio.create_task(read_reply(reader))
    while not (await asyncio.wait([answer], timeout=0.02))[0]:
        if door.connections.open:
            writer.write(b" ")
    assert answer.result().status == 408 and f"the {part} took longer than the limit" in answer.result().body["detail"]
    await until(lambda: not door.connections.open and not door.admission.weight)


async def test_a_bad_chunk_in_the_middle_of_a_body_is_refused(open_door):
    door = await open_door()
    reader, writer = await door.connect(
        post().replace(b"Content-Length: 0", b"Transfer-Encoding: chunked") + b"1\r\n{\r\n"
    )
    await until(lambda: door.admission.free_bytes < BODIES_BYTES)
    writer.write(b"nonsense\r\n")
    assert (await read_reply(reader)).status == 400


async def test_an_idle_connection_is_closed_but_a_long_call_is_not(open_door):
    door = await open_door(**HASTY, idle_ticks=30)
    with stalled_store(door):
        waiting, _ = await door.connect(post(json.dumps(request("x")).encode()))
        await until(lambda: door.admission.weight)
        idle, _ = await door.connect()
        assert await asyncio.wait_for(idle.read(), 30) == b""
    assert (await read_reply(waiting)).outcome == "never_fits"


@pytest.mark.parametrize("patience", [{"unread_ticks": 5}, {"unread_ticks": 10**6, "unread_bytes": 2**20}])
async def test_a_client_that_does_not_read_is_dropped(open_door, patience):
    async def large(_call):
        return web.Response(body=bytes(32 * 2**20))

    door = await open_door(routes=[Route("GET", "/healthz", large, Access.OPEN)], idle_ticks=10**6, **HASTY, **patience)
    reader, _ = await door.connect(PROBE)
    await reader.readline()
    await until(lambda: not door.connections.open)


async def test_a_stream_that_fails_midway_does_not_look_whole(open_door):
    async def broken(call):
        response = web.StreamResponse()
        await response.prepare(call.http)
        await response.write(b"half")
        raise Invalid("no more")

    door = await open_door(routes=[Route("GET", "/healthz", broken, Access.OPEN)])
    assert (await asyncio.wait_for((await door.connect(PROBE))[0].read(), 30)).endswith(b"half\r\n")


async def test_at_the_limit_of_connections_the_idlest_makes_way(open_door):
    door = await open_door(connections=2, head_ticks=1000)
    with stalled_store(door):
        idle, _ = await door.connect(PROBE[:10])
        for count in (1, 2):
            working, _ = await door.connect(post(json.dumps(request(f"x{count}")).encode()))
            await until(lambda count=count: door.admission.weight == 2 * count)
        with contextlib.suppress(ConnectionResetError):
            assert await asyncio.wait_for(idle.read(), 30) == b""
        refused = await read_reply((await door.connect())[0])
        assert refused.status == 429 and "limit of 2 connections" in refused.body["detail"]
    assert (await read_reply(working)).outcome == "never_fits"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00 not HTTP\r\n\r\n", 400),
        (PROBE[:-2] + b"Authorization: Bearer hush\x00\r\n\r\n", 400),
        (PROBE[:-2] + b"Authorization: Bearer hush" + b"h" * 9000 + b"\r\n\r\n", 431),
        (PROBE[:-2] + b"".join(b"h%d: hush\r\n" % n for n in range(200)) + b"\r\n", 431),
        (PROBE[:-2] + b"".join(b"h%d: %s\r\n" % (n, b"h" * 8000) for n in range(10)), 431),
        (b"GET /" + b"a" * 9000 + b" HTTP/1.1\r\n\r\n", 431),
        (post(b"", -1), 400),
        (post(b"{}", extra=b"Transfer-Encoding: chunked\r\n"), 400),
        (post().replace(b"Content-Length: 0", b"Transfer-Encoding: chunked") + b"hush\r\n", 400),
        (b"GET http://[hush/ HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
        (b"GET http://localhost:hush/ HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
        (b"GET /v1/hosts/%ff%00\xff HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
    ],
    ids=itertools.count(),
)
async def test_malformed_http_gets_a_problem_document_that_repeats_nothing(open_door, caplog, data, status):
    caplog.set_level(logging.DEBUG)
    door = await open_door(**HASTY, head_ticks=1000, idle_ticks=1000)
    reply = await read_reply((await door.connect(data))[0])
    assert reply.status == reply.body["status"] == status
    assert "hush" not in f"{reply.body} {caplog.text}"
