"""The quick lane answers as aiohttp does, and the two never disagree on where a call ends."""

import asyncio
import json
import logging
import socket
from random import Random

import pytest

from ringyard.server.quick_lane import lane
from ringyard.server.quick_lane.framing import read_head
from tests.support.cluster import host, request
from tests.support.door import read_reply, running_door
from tests.support.rig import until

NOT_PLAIN = "Content-Encoding: identity"
JSON = "Content-Type: application/json"


def wire(action, body=None, *headers):
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    defaults = [
        each for each in ("Host: localhost", JSON) if not any(own.split()[0] == each.split()[0] for own in headers)
    ]
    return (
        "\r\n".join([f"{action} HTTP/1.1", *defaults, *headers, f"Content-Length: {len(data)}", "", ""]).encode() + data
    )


def submission(id, *headers):
    return wire("POST /v1/requests", request(id), *headers)


def bearer(role):
    return f"Authorization: Bearer secret-{role}"


READINGS = {"values": {"load": 0.5}}
WITHOUT_TOKENS = [
    (201, "POST /v1/requests", request("a")),
    (200, "POST /v1/requests", request("a")),
    (409, "POST /v1/requests", request("a", 2)),
    (409, "POST /v1/requests", request("huge", 999)),
    (200, "POST /v1/requests?dry_run", request("b")),
    (201, "POST /v1/requests?tenant=t&dry_run=false", request("b")),
    (400, "POST /v1/requests?dryrun=1", request("c")),
    (400, "POST /v1/requests?tenant=a&tenant=b", request("c")),
    (400, "POST /v1/requests", b"{"),
    (400, "POST /v1/requests", None),
    (415, "POST /v1/requests", request("c"), "Content-Type: text/plain"),
    (403, "POST /v1/requests", request("c"), "Host: elsewhere.example"),
    (403, "POST /v1/requests", request("c"), "origin: http://elsewhere.example"),
    (204, "DELETE /v1/requests/a", None),
    (204, "DELETE /v1/requests/b?tenant=t", None),
    (204, "PUT /v1/metrics/hosts/mine", READINGS),
    (404, "PUT /v1/metrics/hosts/absent", READINGS),
    (204, "POST /v1/hosts/mine/heartbeat", None),
]
WITH_TOKENS = [
    (401, "POST /v1/requests", request("a")),
    (401, "POST /v1/requests", request("a"), bearer("unknown")),
    (403, "POST /v1/requests", request("a"), bearer("reader")),
    (403, "POST /v1/requests?tenant=other", request("a"), bearer("submitter")),
    (201, "POST /v1/requests", request("a"), bearer("submitter")),
    (403, "DELETE /v1/requests/a?tenant=other", None, bearer("submitter")),
    (204, "DELETE /v1/requests/a?tenant=mine", None, bearer("admin")),
    (204, "PUT /v1/metrics/hosts/mine", READINGS, bearer("agent")),
    (403, "PUT /v1/metrics/hosts/other", READINGS, bearer("agent")),
]


@pytest.mark.parametrize("with_tokens", [False, True])
async def test_both_lanes_answer_and_log_alike(tmp_path, token_gate, with_tokens, caplog):
    calls = WITH_TOKENS if with_tokens else WITHOUT_TOKENS
    caplog.set_level(logging.INFO, "ringyard.changes")

    async def seen(*more_headers):
        caplog.clear()
        async with running_door(tmp_path / str(len(more_headers)), gate=token_gate if with_tokens else None) as door:
            await door.rig.add(host("mine"))
            reader, writer = await door.connect()
            replies = []
            for status, *call in calls:
                writer.write(wire(*call, *more_headers))
                reply = await read_reply(reader)
                assert reply.status == status and "Date" in reply.headers, call
                body = reply.body and {key: reply.body[key] for key in reply.body.keys() - {"uid", "submitted_at"}}
                replies.append((body, {name: reply.headers.get(name) for name in ("Content-Type", "WWW-Authenticate")}))
            assert door.server.requests_count == len(calls) * len(more_headers)
            assert (door.admission.weight, door.connections.lane.arriving) == (0, 0)
        return replies, [each.getMessage() for each in caplog.records if each.name == "ringyard.changes"]

    quick = await seen()
    assert quick == await seen(NOT_PLAIN) and len(quick[1]) == with_tokens


def test_only_a_call_that_is_framed_beyond_doubt_has_a_head():
    plain = wire("POST /v1/requests", b"{}", "connection: Keep-Alive")
    assert (read_head(plain).body_start, read_head(plain[:-1]).end) == (len(plain) - 2, len(plain))
    headers = ("Transfer-Encoding: chunked", "content-length: 2", "Connection: close", "Expect: 100-continue")
    headers += ("Transfer-Encoding : chunked", " folded", "A: b\nContent-Length: 9", "Upgrade: h2c", "A: " + "b" * 5000)
    doubtful = [wire("POST /v1/requests", b"{}", header) for header in headers]
    doubtful += [plain.replace(*change) for change in ((b"1.1", b"1.0"), (b": 2", b": +2"), (b"Host", b"Ghost"))]
    doubtful += [plain[:cut] for cut in range(len(plain) - 2)]
    assert [data for data in doubtful if read_head(data)] == []


async def test_calls_are_answered_in_order_however_they_are_cut(open_door):
    door, chance, ids = await open_door(), Random(1), []
    await door.rig.add(host("h1", 1000))
    hidden = submission("hidden")

    def some_call(id):
        """Its pieces, and the status that is due. Some pieces look like a whole call."""
        body = json.dumps(request(id)).encode()
        chunked = wire("POST /v1/requests").replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
        return chance.choice(
            [
                *[([submission(id)], 201)] * 3,
                ([submission(id)[: -len(body)], body], 201),
                ([wire("POST /v1/requests", body.ljust(9000))], 201),
                ([chunked, b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)], 201),
                ([chunked + b"%x\r\n" % len(hidden), hidden, b"\r\n0\r\n\r\n"], 400),
                ([wire("POST /v1/requests", hidden)[: -len(hidden)], hidden], 400),
                ([wire("POST /nowhere", hidden)[: -len(hidden)], hidden], 404),
                ([wire("GET /healthz")], 200),
            ]
        )

    for round in range(60):
        reader, writer = await door.connect()
        calls = {f"c{round}-{number}": some_call(f"c{round}-{number}") for number in range(5)}
        for pieces, _ in calls.values():
            for piece in pieces:
                cut = chance.randrange(len(piece)) if chance.random() < 0.1 else 0
                for part in (piece[:cut], piece[cut:]):
                    writer.write(part)
                    await asyncio.sleep(chance.choice([0, 0, 0.002]))
        for id, (_, status) in calls.items():
            reply = await read_reply(reader)
            assert (reply.status, reply.body.get("id", id)) == (status, id)
            ids += [id] * (status == 201)
    assert await door.rig.ids() == sorted(ids)
    assert 30 < door.server.requests_count < 270


async def test_the_rest_of_a_pipelined_head_is_not_taken_for_a_call(open_door):
    door = await open_door()
    await door.rig.add(host("h1"))
    reader, writer = await door.connect(wire("GET /healthz") + b"POST /nowhere HTTP/1.1\r\nNote: ")
    assert (await read_reply(reader)).status == 200
    writer.write(submission("hidden"))
    assert (await read_reply(reader)).status == 404 and await door.rig.ids() == []


async def test_a_connection_goes_from_lane_to_lane(open_door):
    door = await open_door()
    await door.rig.add(host("h1"))
    reader, writer = await door.connect()
    for number in range(3):
        for call, status in (
            (wire("POST /v1/batch", b'{"requests": []}'.ljust(300_000)), 200),
            (submission(f"s{number}"), 201),
        ):
            writer.write(call)
            assert (await read_reply(reader)).status == status
    assert door.server.requests_count == 3


async def test_a_long_pipeline_behind_a_quick_call_is_answered_whole(open_door):
    door = await open_door()
    await door.rig.add(host("h1"))
    go = asyncio.Event()

    async def wait_first(commit, ops):
        await go.wait()
        return await commit(ops)

    door.rig.stores["r1"].on_commit = wait_first
    reader, writer = await door.connect(submission("first"))
    await until(lambda: door.admission.weight)
    writer.write(wire("GET /healthz", b" " * 10_000) * 50)
    (connection,) = door.connections.open
    await until(lambda: not connection.transport.is_reading())
    go.set()
    assert [(await read_reply(reader)).status for _ in range(51)] == [201] + [200] * 50


@pytest.mark.parametrize("headers", [(), (NOT_PLAIN,)])
async def test_a_call_whose_client_left_before_it_was_read_places_nothing(open_door, headers):
    door = await open_door()
    await door.rig.add(host("h1"))
    with socket.create_connection(("127.0.0.1", door.port)) as client:
        await until(lambda: door.connections.open)
        client.sendall(submission("late", *headers))
    await until(lambda: door.rig.any.context.meter.total("error"))
    assert await door.rig.ids() == []


@pytest.mark.parametrize("seconds", [0.05, 600])
async def test_reports_wait_for_each_other_only_on_a_busy_replica(open_door, monkeypatch, seconds):
    monkeypatch.setattr(lane, "_GATHER_SECONDS", seconds)
    door, report = await open_door(), wire("PUT /v1/metrics/hosts/h1", READINGS)
    await door.rig.add(host("h1"))
    collector_reads, collector = await door.connect(report)
    assert (await read_reply(collector_reads)).status == 204
    assert (await door.call("POST", "/v1/requests", request("a"))).status == 201
    agent = asyncio.create_task(read_reply((await door.connect(report))[0]))
    for _ in range(5):
        collector.write(report)
        assert (await read_reply(collector_reads)).status == 204
    assert agent.cancel() if seconds == 600 else (await agent).status == 204
