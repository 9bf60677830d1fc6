"""The blocking client against a real cluster."""

import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from ringyard import ApiError, Client, Refused
from tests.support.cluster import host


@pytest.fixture
def client(cluster):
    with Client(cluster.urls) as connected:
        yield connected


def test_a_pool_is_described_drawn_on_and_deleted_once_free(client):
    client.put_hosts([{**host("h1", 4), "cells": [{"cpu": 1}, {"cpu": 3}]}])
    client.put_pool("net", {"resources": {"ip": 3}, "where": "!spot"})
    placed = client.submit(resources={"cpu": 2}, shared={"ip": 1}, cells=1)
    assert [(instance.pools, instance.cells) for instance in placed.instances] == [({"ip": "net"}, (1,))]
    assert client.get_host("h1").cells == ({"cpu": 1}, {"cpu": 3})
    pool = client.get_pool("net")
    assert (pool.capacity, pool.used, pool.where, list(client.list_pools())) == ({"ip": 3}, {"ip": 1}, "!spot", [pool])
    with pytest.raises(ApiError, match="in_use"):
        client.delete_pool("net")
    client.release(placed)
    client.delete_pool("net")
    assert list(client.list_pools()) == []


def test_a_request_is_placed_read_and_released_with_exact_amounts(client):
    client.put_hosts([host("h1", 1, gpu=2)])
    placed = client.submit({"tenant": "lab"}, id="x", count=3, resources={"cpu": 0.1, "gpu": Decimal("0.25")})
    assert client.get_request("x", tenant="lab") == placed and list(client.list_requests(state="placed")) == [placed]
    assert [len(instance.gpus) for instance in placed.instances] == [1, 1, 1]
    assert client.get_host("h1").used == {"cpu": Decimal("0.3"), "gpu": Decimal("0.75")}
    client.release("x", tenant="lab")
    client.release("x", tenant="lab")
    assert list(client.list_requests()) == []


def test_a_cordoned_host_is_the_reason_for_a_refusal(client):
    client.put_hosts([host("h1")])
    client.cordon("h1")
    with pytest.raises(Refused) as raised:
        client.submit(resources={"cpu": 1})
    assert (raised.value.code, raised.value.reasons["cordoned"]) == ("no_room", 1)
    client.uncordon("h1")
    assert client.submit(resources={"cpu": 1}).state == "placed"


def test_a_dry_run_holds_nothing_and_cannot_release_the_real_request(client):
    client.put_hosts([host("h1")])
    planned = client.submit(id="x", resources={"cpu": 8}, dry_run=True)
    placed = client.submit(id="x", resources={"cpu": 8})
    with pytest.raises(ValueError, match="dry run"):
        client.release(planned)
    assert planned.instances == placed.instances


def test_a_batch_gives_each_request_or_its_error(client):
    client.put_hosts([host("h1", 4)])
    placed, refused, invalid = client.submit_batch({"resources": {"cpu": cpu}} for cpu in (4, 5, "lots"))
    assert (placed.state, type(refused), type(invalid), invalid.code) == ("placed", Refused, ApiError, "invalid")


def test_threads_share_a_client(client):
    client.put_hosts([host("h1", 20)])
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: client.submit(resources={"cpu": 1}).id, range(20)))
    assert len(ids) == 20 and {request.id for request in client.list_requests()} == ids


async def test_the_blocking_client_works_inside_a_running_loop(cluster, client):
    assert sorted(replica.name for replica in client.get_cluster().replicas) == cluster.live


def test_the_example_in_the_manual_runs(cluster, capsys):
    manual = (Path(__file__).parents[3] / "docs/reference/client.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    exec(re.sub(r'"http://.*?"', repr(cluster.urls), example), {})
    assert capsys.readouterr().out == "['h1', 'h1', 'h1']\n"
