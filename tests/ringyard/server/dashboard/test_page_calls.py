"""The page's files and its own calls. tests/integration/dashboard drives the page itself."""

import asyncio
import base64
import itertools
import re
from urllib.parse import urlencode

import numpy as np
import pytest

from ringyard.server.dashboard.aggregator import NO_RESOURCE
from tests.support.cluster import host, request
from tests.support.rig import until


async def heat(door, query=""):
    """The shard's answer, and by host its group, percentage and state."""
    answer = (await door.call("GET", f"/dashboard/map?{query}")).body
    (shard,) = answer["shards"]
    layout = shard["layout"]
    groups = [layout["values"][code] for code in np.frombuffer(base64.b64decode(layout["codes"]), "<i4")]
    states = [answer["states"][code] for code in base64.b64decode(shard["state"])]
    rows = zip(groups, base64.b64decode(shard["use"]), states, strict=True)
    return shard, dict(zip(layout["names"].split(), rows, strict=True))


async def test_every_file_that_the_page_names_is_served_under_the_policy(door):
    wanted, seen = ["/"], set()
    while wanted:
        seen.add(path := wanted.pop())
        reply = await door.call("GET", path)
        assert reply.status == 200, path
        policy, text = reply.headers["Content-Security-Policy"], reply.body.decode()
        assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|https?://(?!www\.w3\.org/2000/svg)", text), path
        assert (await door.call("GET", path, headers={"If-None-Match": reply.headers["ETag"]})).status == 304
        wanted += {f"/assets/{name}" for name in re.findall(r'"(?:assets|\.)/([\w.]+)"', text)} - seen - set(wanted)
    assert {"/assets/theme.css", "/assets/map_paint.js"} <= seen
    assert (await door.call("GET", "/assets/..%2Froutes.py")).status == 404


async def test_the_map_tells_idle_full_and_absent_from_nearly_so(door):
    sizes = {"idle": 1, "barely": 0.001, "nearly": 9.999, "full": 10, "half": 5}
    await door.rig.add(*(host(name, 10, labels={"rack": name[0]}) for name in sizes), host("bare", 4, gpu=4))
    for name, cpu in list(sizes.items())[1:]:
        await door.rig.submit(name, cpu, where={"host": name})
    await door.rig.send(request("gpus", 1, resources={"gpu": 3}))
    await door.call("POST", "/v1/hosts/half/cordon")

    assert (await heat(door, "resource=cpu&by=rack"))[1] == {
        "idle": ("i", 0, "ready"),
        "barely": ("b", 1, "ready"),
        "nearly": ("n", 99, "ready"),
        "full": ("f", 100, "ready"),
        "half": ("h", 50, "cordoned"),
        "bare": (None, 25, "ready"),
    }
    assert (await heat(door, "where=!rack"))[1] == {"bare": (None, 75, "ready")}
    assert (await heat(door, "resource=gpu&where=rack=f"))[1] == {"full": (None, NO_RESOURCE, "ready")}
    assert (await heat(door, "where=rack=none&by=unknown"))[1] == {}


async def test_names_are_sent_again_only_when_a_name_or_a_group_changes(door):
    async def layout_is_sent(turn):
        nonlocal stamp
        (shard,) = (await door.call("GET", f"/dashboard/map?by=rack&known={turn},{stamp}")).body["shards"]
        stamp = shard["stamp"]
        return shard["layout"] is not None

    await door.rig.add(host("h1", labels={"rack": "a"}), host("h2"))
    stamp = (await heat(door, "by=rack"))[0]["stamp"]
    await door.rig.submit("x", where={"host": "h1"})
    assert not await layout_is_sent(1)
    await door.rig.add(host("h1", labels={"rack": "b"}))
    assert await layout_is_sent(2)
    await door.call("DELETE", "/v1/hosts/h2")
    await door.rig.add(host("h3"))
    assert await layout_is_sent(3)


@pytest.mark.parametrize("target", ["map?where=a+in+(", "map?by=%00", "history?span=9d", "requests?state=odd"])
async def test_a_bad_query_is_named(door, target):
    reply = await door.call("GET", f"/dashboard/{target}")
    assert (reply.status, reply.outcome) == (400, "invalid")


async def test_a_member_that_does_not_answer_is_shown_as_silent_and_the_rest_still_are(door):
    door.rig.start("r2")  # It has no front door, and so answers none of the dashboard's calls.
    await door.rig.settle()
    await door.rig.add_on("r1", 8)
    status = (await door.call("GET", "/dashboard/status")).body
    assert [(each["state"], each["capacity"]) for each in status["replicas"]] == [
        ("serving", {"cpu": 8}),
        ("silent", {}),
    ]
    assert (await door.call("GET", "/dashboard/map")).body["missing"] == ["r2"]


async def test_a_move_is_counted_after_the_leader_has_dropped_its_requests(door, monkeypatch):
    await door.rig.add(host("h1"), host("h2"))
    await door.rig.submit("web")
    with monkeypatch.context() as patch:
        patch.setattr("coordinator.leader.state._KEEP_OPEN_SECONDS", 0.5)
        moved = await door.call("POST", "/v1/requests/web/move", {"moves": [{"member": "main", "index": 0}]})
        assert moved.status == 201
        await until(lambda: not door.rig.any.leader.open)
    async with asyncio.timeout(10):
        while (await door.call("GET", "/dashboard/status")).body["moving"] != 1:
            await asyncio.sleep(0.05)


async def test_a_host_shows_each_device(door):
    await door.rig.add(host("h1", gpu=2, gpu_memory="32Gi"))
    (instance,) = (
        await door.call("POST", "/v1/requests", request("x", resources={"gpu": 0.25, "gpu_memory": "1Gi"}))
    ).body["instances"]
    devices = (await door.call("GET", "/dashboard/hosts/h1")).body["devices"]
    assert devices.pop(*instance["gpus"]) == {"cell": 0, "share": 0.25, "memory": 2**34, "memory_used": 2**30}
    assert devices == [{"cell": 0, "share": 0, "memory": 2**34, "memory_used": 0}]


async def test_a_waiter_is_told_what_would_help(door):
    await door.rig.add(host("h1", 4), host("h2", 4))
    await door.rig.submit("other", 4)
    await door.call("POST", "/v1/requests", request("x", 4, count=2, wait="1h"))
    found = (await door.call("GET", "/v1/requests/x/explain")).body
    assert (found["outcome"], found["instances"]) == ("pending", [])
    assert "1 of 2 fit" in [each["text"].replace("fits", "fit") for each in found["suggestions"]]


async def test_requests_are_listed_newest_first_with_a_true_total_under_every_filter(door):
    await door.rig.add(host("h1", 8))
    clock, stored = door.rig.any.context.clock, []
    for number in range(14):
        if number % 4 == 0:
            clock.align(clock.record, 1.0)  # Some share a second, and some do not.
        tenant = "ab"[number % 2]
        record = (await door.rig.submit(f"Job-{number}", tenant=tenant, wait="1h")).record
        stored.insert(0, {"id": record.spec.id, "tenant": tenant, "state": record.state})
    await door.call("GET", "/dashboard/requests")
    await door.call("DELETE", f"/v1/requests/{stored.pop(0)['id']}?tenant=b")

    for tenant, state, text in itertools.product(("", "a", "c"), ("", "placed", "pending"), ("", "job-1")):
        wanted = [
            each["id"]
            for each in stored
            if tenant in ("", each["tenant"]) and state in ("", each["state"]) and text in each["id"].lower()
        ]
        query, listed = {"tenant": tenant, "state": state, "find": text, "limit": 3}, []
        while True:
            given = urlencode({name: value for name, value in query.items() if value})
            page = (await door.call("GET", f"/dashboard/requests?{given}")).body
            assert page["total"] == len(wanted)
            listed += [each["id"] for each in page["items"]]
            if not page["next"]:
                break
            query["cursor"] = page["next"]
        assert listed == wanted
