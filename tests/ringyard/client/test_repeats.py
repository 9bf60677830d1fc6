"""What the client does when replicas fail, replies get lost, or the server is newer than it."""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import format_datetime

import pytest
from aiohttp import web

from ringyard import ApiError, AsyncClient, Refused, RingyardError, Unavailable
from tests.support.cluster import host

PLACED = {"id": "x", "tenant": "default", "uid": "u1", "state": "placed"}
NO_ROOM = {"code": "no_room", "detail": "full", "reasons": {"resource:cpu": 3}}
AWAY = {"code": "unavailable", "detail": "the store is away"}


def nothing():
    pass


async def test_a_lost_reply_places_the_request_once(cluster, scripted, relay):
    cluster.add(host("h1", 8))
    lossy = await scripted(relay(lose_reply=nothing))
    async with AsyncClient([lossy.url, cluster.urls[1]]) as client:
        placed = await client.submit(resources={"cpu": 2})
    assert [entry["id"] for entry in cluster.items("requests")] == [placed.id] == [lossy.calls[0][1]["id"]]


@pytest.mark.parametrize("by_id", [False, True])
async def test_a_repeated_release_spares_the_next_holder_of_the_id(cluster, scripted, relay, by_id):
    cluster.add(host("h1", 8))
    lossy = await scripted(*[relay()] * (1 + by_id), relay(lose_reply=lambda: cluster.submit("x", 3)), relay())
    async with AsyncClient(lossy.url) as client:
        first = await client.submit(id="x", resources={"cpu": 2})
        await client.release("x" if by_id else first)
        assert (await client.get_request("x")).instances[0].resources == {"cpu": 3}


async def test_deleting_a_host_succeeds_although_the_repeat_finds_none(cluster, scripted, relay):
    cluster.add(host("h1"))
    lossy = await scripted(relay(lose_reply=nothing))
    async with AsyncClient([lossy.url, cluster.urls[0]]) as client:
        await client.delete_host("h1")
        with pytest.raises(ApiError, match="not_found"):
            await client.delete_host("h1")


@pytest.mark.parametrize(("first_status", "methods"), [(503, ["POST", "POST", "DELETE"]), (429, ["POST", "POST"])])
async def test_a_refusal_cancels_an_earlier_send_only_if_that_could_still_land(scripted, first_status, methods):
    server = await scripted((first_status, AWAY), (409, NO_ROOM), (200, {}))
    async with AsyncClient(server.url) as client:
        with pytest.raises(Refused):
            await client.submit(id="x", resources={"cpu": 1})
    assert [request.method for request, _ in server.calls] == methods


async def test_an_id_conflict_never_releases_the_other_request(scripted):
    server = await scripted((503, AWAY), (409, {"code": "id_conflict"}))
    async with AsyncClient(server.url) as client:
        with pytest.raises(ApiError, match="id_conflict"):
            await client.submit(id="x", resources={"cpu": 1})
    assert [request.method for request, _ in server.calls] == ["POST", "POST"]


async def test_the_client_moves_on_and_stays_with_the_replica_that_answers(scripted, closed_url):
    failing, working = await scripted((502, "Bad Gateway")), await scripted((201, PLACED))
    async with AsyncClient(f"{closed_url}, {failing.url},{working.url}") as client:
        for _ in range(3):
            await client.submit(id="x")
    assert (len(failing.calls), len(working.calls)) == (1, 3)


async def test_a_silent_replica_leaves_time_for_the_next(scripted):
    done = asyncio.Event()

    async def hang(_):
        await done.wait()
        return web.Response()

    silent, working = await scripted(hang), await scripted((201, PLACED))
    async with AsyncClient([silent.url, working.url, working.url], timeout=3) as client:
        assert (await client.submit(id="x")).uid == "u1"
    done.set()


@pytest.mark.parametrize(
    "retry_after",
    ["3600", format_datetime(datetime.now(UTC) + timedelta(days=1), usegmt=True)],
    ids=["seconds", "date"],
)
async def test_a_retry_after_past_the_deadline_ends_the_call_and_names_the_id(scripted, retry_after):
    server = await scripted((503, AWAY, {"Retry-After": retry_after}))
    async with AsyncClient(server.url) as client:
        with pytest.raises(Unavailable, match="the store is away") as raised:
            await client.submit(resources={"cpu": 1})
    ((_, sent),) = server.calls
    assert raised.value.outcome_unknown and raised.value.request_ids == (sent["id"],)


async def test_repeats_end_at_the_deadline(scripted):
    server = await scripted((503, AWAY))
    async with AsyncClient(server.url, timeout=0.3) as client:
        with pytest.raises(Unavailable) as raised:
            await client.get_cluster()
    assert not raised.value.outcome_unknown


async def test_a_call_that_was_never_sent_has_a_known_outcome(closed_url):
    async with AsyncClient(closed_url, timeout=3600) as client:
        with pytest.raises(Unavailable, match="connection refused") as raised:
            await client.submit(resources={"cpu": 1})
    assert not raised.value.outcome_unknown


async def test_a_batch_repeats_only_its_unsettled_entries(scripted):
    results = [{"status": 409, "body": NO_ROOM}, {"status": 503, "body": AWAY}]
    server = await scripted((200, {"results": results}), (200, PLACED))
    async with AsyncClient(server.url) as client:
        refused, placed = await client.submit_batch([{"count": 1}, {"count": 2}])
    (_, batch), (_, repeat) = server.calls
    assert (refused.code, placed.uid, repeat) == ("no_room", "u1", batch["requests"][1])


async def test_every_call_carries_the_token_and_the_content_type(scripted, monkeypatch):
    monkeypatch.setenv("RINGYARD_TOKEN", "secret\n")
    server = await scripted((200, {}))
    async with AsyncClient(server.url) as client:
        await client.cordon("a/../b")
    ((request, _),) = server.calls
    assert (request.headers["Authorization"], request.content_type) == ("Bearer secret", "application/json")
    assert request.raw_path == "/v1/hosts/a%2F..%2Fb/cordon"


async def test_new_fields_states_and_codes_are_tolerated(scripted):
    instance = {"member": "m", "index": 0, "host": "h", "resources": {"cpu": 0.1}, "cells": [1]}
    newer = PLACED | {"state": "migrating", "eta": 3, "route": None, "instances": [instance]}
    server = await scripted((200, newer), (409, NO_ROOM | {"code": "embargo"}))
    async with AsyncClient(server.url) as client:
        request = await client.get_request("x")
        with pytest.raises(Refused, match="embargo"):
            await client.submit(id="y")
    assert (request.state, request.raw["eta"]) == ("migrating", 3)
    assert request.instances[0].resources == {"cpu": Decimal("0.1")}


async def test_paging_goes_on_past_an_empty_page(scripted):
    pages = [{"items": [], "next": "a+b/c"}, {"items": [PLACED], "next": "d"}, {"items": [], "next": None}]
    server = await scripted(*((200, page) for page in pages))
    async with AsyncClient(server.url) as client:
        assert [request.id async for request in client.list_requests()] == ["x"]
    assert [request.query.get("cursor") for request, _ in server.calls] == [None, "a+b/c", "d"]


@pytest.mark.parametrize("body", ["<html>", {"hello": 1}])
async def test_another_kind_of_server_is_named_as_such(scripted, body):
    server = await scripted((200, body))
    async with AsyncClient(server.url) as client:
        with pytest.raises(RingyardError, match="Ringyard"):
            await client.get_cluster()
