"""A quota on `gpu` or `gpu_memory` counts what an instance keeps from others, by whichever way it gets its room."""

import pytest

from tests.support.door import running_door

GI = 2**30


def gpus(name, each, devices=4):
    return {"name": name, "resources": {"gpu": devices, "gpu_memory": each * devices * GI}}


@pytest.fixture
async def door(tmp_path):
    async with running_door(tmp_path) as running:
        yield running


async def cap(door, **quota):
    assert (await door.call("PUT", "/v1/tenants/default", {"quota": quota})).status < 300


async def submit(door, id, resources, query="", **fields):
    return (await door.call("POST", f"/v1/requests{query}", {"id": id, "resources": resources, **fields})).body


async def used(door):
    return (await door.call("GET", "/v1/tenants/default")).body["used"]


def hosts(request):
    return [instance["host"] for instance in request["instances"]]


async def test_memory_counts_as_a_share_in_placements_dry_runs_resizes_units_and_the_queue(door):
    await door.rig.add(gpus("h", 24))
    await cap(door, gpu=1)
    third = {"gpu_memory": "8Gi"}
    assert hosts(await submit(door, "thirds", third, count=3, strategy="spread")) == ["h"] * 3
    assert await used(door) == {"gpu": 0.999, "gpu_memory": 24 * GI}
    for query, fields in (("", {}), ("?dry_run=true", {}), ("", {"unit": {}}), ("", {"wait": "1h"})):
        assert (await submit(door, "more", third, query, **fields))["code"] == "quota"
    grown = await door.call("POST", "/v1/requests/thirds/resize", {"resources": {"gpu_memory": "9Gi"}})
    assert grown.body["code"] == "quota"
    await door.call("DELETE", "/v1/requests/thirds")
    assert hosts((await door.call("GET", "/v1/requests/more?wait=20s&state=pending")).body) == ["h"]


async def test_a_device_counts_as_its_memory_as_the_host_is_now_described(door):
    await door.rig.add(gpus("h", 16))
    await submit(door, "before", {"gpu": 1})
    await cap(door, gpu_memory="24Gi")
    assert (await submit(door, "whole", {"gpu": 1}))["code"] == "quota"
    assert hosts(await submit(door, "half", {"gpu": 0.5, "gpu_memory": "1Gi"})) == ["h"]
    await door.rig.add(gpus("h", 8))
    assert await used(door) == {"gpu": 1.5, "gpu_memory": 12 * GI}
    for id in ("before", "half"):
        await door.call("DELETE", f"/v1/requests/{id}")
    assert await used(door) == {"gpu_memory": 0}


@pytest.mark.parametrize("fields", [{}, {"wait": "1h"}, {"unit": {}}])
async def test_it_goes_and_moves_only_where_it_is_within_the_quota(door, fields):
    await door.rig.add(gpus("large", 80), gpus("small", 16))
    await cap(door, gpu_memory="20Gi")
    assert hosts(await submit(door, "x", {"gpu": 1}, prefer="host=large", **fields)) == ["small"]
    if "unit" not in fields:
        for body in ({}, {"target": "large"}):
            assert (await door.call("POST", "/v1/requests/x/move", body)).body["reasons"]["quota"] == 1
        await cap(door, gpu_memory="80Gi")
        assert (await door.call("POST", "/v1/requests/x/move", {})).status == 201
        assert await used(door) == {"gpu": 1, "gpu_memory": 80 * GI}


async def test_a_waiter_reserves_and_evicts_only_where_it_is_within_the_quota(door):
    await door.rig.add(gpus("large", 80), gpus("small", 16, 1))
    await cap(door, gpu_memory="20Gi")
    await submit(door, "theirs", {"gpu": 1}, where="host=small", tenant="lab", preemptible=True)
    assert (await submit(door, "x", {"gpu": 1}, wait="1h"))["reasons"] == {"quota": 1, "resource:gpu": 1}
    assert (await door.call("GET", "/v1/requests/x")).body["reserved"] == ["small"]
    assert hosts(await submit(door, "urgent", {"gpu": 1}, priority=1)) == ["small"]
