"""A tenant's token beside another tenant's work of every kind; and who can have something run."""

import asyncio
import json
import re

import pytest

from ringyard.cli.main import run
from ringyard.server.routes import ROUTES
from tests.support.cluster import request
from tests.support.jobs import soon, worker

ADMIN, SUBMITTER, EXECUTOR, AGENT = (
    {"token": f"secret-{role}"} for role in ("admin", "submitter", "executor", "agent")
)
RUN = {"command": ["true"]}
SAMPLES = {"run": "1", "samples": [{"at": 0, "used": {"cpu": 1}}]}


@pytest.fixture
async def door(open_door, token_gate):
    door = await open_door(gate=token_gate)
    await door.rig.add(worker("mine", 4), worker("h2", 4))
    return door


async def ok(door, method, path, body=None, who=ADMIN):
    reply = await door.call(method, path, body, **who)
    assert reply.status < 300, reply
    return reply.body


async def add_their_work(door):
    """All that is theirs has `theirs` in its name, but for the id `x` and the profile `x`, which any tenant may use."""
    await ok(door, "PUT", "/v1/tenants/theirs", {"quota": {"cpu": 100}})
    await ok(door, "POST", "/v1/profiles/x/usage?tenant=theirs", SAMPLES)
    group = [{"type": "apart", "by": "host", "group": "theirs-group"}]
    for body in (
        request("x", 1, ttl="1h", constraints=group, annotations={"of": "theirs"}, run={"shell": "echo theirs"}),
        request("theirs-unit", 1, unit={"conflicts": ["*"]}),
        request("theirs-waiter", 4, count=2, wait="1h", priority=5),
    ):
        await ok(door, "POST", "/v1/requests?tenant=theirs", body)


async def their_state(door):
    return [await ok(door, "GET", f"/v1/{kind}?tenant=theirs") for kind in ("requests/x", "usage")]


@pytest.mark.parametrize("has_own", [False, True])
async def test_no_route_shows_or_changes_another_tenants_work(door, has_own):
    await add_their_work(door)
    before = await their_state(door)
    bodies = [
        None,
        request("x", 4, count=2, wait="1h"),
        {"requests": [request("x", 4)]},
        {"resources": {"cpu": 2}},
        SAMPLES,
    ]
    for route in ROUTES:
        if has_own:
            await door.call("POST", "/v1/requests", bodies[1], **EXECUTOR)
        name = "mine" if "/hosts/" in route.path else "x"
        for body in bodies if route.method == "POST" else [None]:
            reply = await door.call(route.method, re.sub(r"\{\w+\}", name, route.path), body, **EXECUTOR)
            assert reply.status != 500, (route, reply)
            assert "theirs" not in str(reply.body) and before[0]["uid"] not in str(reply.body), (route, reply)
            if "{id}" in route.path and not has_own:
                expected = (403,) if route.path.endswith("/fail") else (204, 400, 404)  # That one is an admin's.
                assert reply.status in expected, (route, reply)
            if not has_own:
                await ok(door, "DELETE", "/v1/requests/x", who=EXECUTOR)
    assert (await door.call("GET", "/v1/tenants/theirs", **EXECUTOR)).status == 403
    assert await their_state(door) == before


async def test_a_tenants_token_gives_no_priority_above_its_highest(door, monkeypatch):
    async def statuses(priority):
        body = request("x", priority=priority, unit={})
        paths = ("requests?dry_run=true", "plan", "explain", "capacity", "requests")
        replies = [await door.call("POST", f"/v1/{path}", body, **SUBMITTER) for path in paths]
        (batched,) = (await ok(door, "POST", "/v1/batch", {"requests": [body]}, SUBMITTER))["results"]
        await ok(door, "POST", "/v1/requests", request("low", 0), SUBMITTER)
        replies.append(await door.call("PATCH", "/v1/requests/low", {"priority": priority}, **SUBMITTER))
        for id in ("x", "low"):
            await ok(door, "DELETE", f"/v1/requests/{id}", who=SUBMITTER)
        return {batched["status"], *(reply.status for reply in replies)}

    assert (await statuses(0), await statuses(1)) == ({200, 201}, {403})
    monkeypatch.setenv("RINGYARD_TOKEN", ADMIN["token"])
    for change in ("--max-priority=50", "cpu=4"):
        assert await asyncio.to_thread(run, ["tenant", "mine", change, f"--url={door.url}"]) == 0
    assert (await statuses(50), await statuses(51)) == ({200, 201}, {403})
    assert (await door.call("PUT", "/v1/tenants/mine", {"max_priority": 51}, **SUBMITTER)).status == 403
    await ok(door, "POST", "/v1/requests?tenant=mine", request("by-admin", priority=51))
    for value in (-1, 0.5, 10**30, "1", True):
        reply = await door.call("PUT", "/v1/tenants/mine", {"max_priority": value}, **ADMIN)
        assert reply.status == 400 and reply.body["detail"].startswith("max_priority"), value


async def test_the_evicted_are_not_told_by_whom(door):
    await ok(door, "POST", "/v1/requests", request("x", 4, count=2, preemptible=True), SUBMITTER)
    await ok(door, "POST", "/v1/requests?tenant=theirs", request("theirs-urgent", 4, priority=1))
    for path in ("/v1/requests/x", "/v1/requests/x/explain"):
        shown = str(await ok(door, "GET", path, who=SUBMITTER))
        assert "preempted" in shown and "theirs" not in shown


async def test_a_stream_leaves_out_another_tenants_requests(door):
    headers = {"Authorization": "Bearer secret-submitter"}
    async with asyncio.timeout(60), door.session.get(f"{door.url}/v1/events", headers=headers) as stream:
        await add_their_work(door)
        await ok(door, "POST", "/v1/requests", request("last", 0), SUBMITTER)
        tenants = []
        async for line in stream.content:
            if line.startswith(b"data:") and (event := json.loads(line[5:]))["kind"] == "request":
                tenants.append(event["tenant"])
                if event["name"] == "last":
                    break
    assert tenants == ["mine"]


async def test_only_an_executor_has_work_run(door):
    members = [{"name": "idle", "resources": {}}, {"name": "busy", "resources": {}, "run": RUN}]
    for body in (request("x", run=RUN), {"id": "x", "members": members}, request("x", run=RUN, unit={})):
        assert (await door.call("POST", "/v1/requests", body, **SUBMITTER)).status == 403
        assert (await ok(door, "POST", "/v1/batch", {"requests": [body]}, SUBMITTER))["results"][0]["status"] == 403
        for path in ("/v1/requests?dry_run=true", "/v1/batch?dry_run=true", "/v1/plan", "/v1/explain", "/v1/capacity"):
            await ok(door, "POST", path, {"requests": [body]} if "batch" in path else body, SUBMITTER)
    assert (await door.call("PUT", "/v1/profiles/x", {"resources": {"cpu": 1}, "run": RUN}, **ADMIN)).status == 400
    assert (await ok(door, "GET", "/v1/requests"))["items"] == []


async def test_only_an_executor_resizes_or_moves_work_that_runs(door):
    calls = [
        ("resize", {"resources": {"cpu": 2}}),
        ("move", {}),
        ("move/abort", {}),
        ("move", {}),
        ("move/confirm", {}),
    ]
    await ok(door, "POST", "/v1/requests", request("job", run=RUN), EXECUTOR)
    await ok(door, "POST", "/v1/requests", request("plain"), SUBMITTER)
    for verb, body in calls:
        assert (await door.call("POST", f"/v1/requests/job/{verb}", body, **SUBMITTER)).status == 403, verb
        await ok(door, "POST", f"/v1/requests/job/{verb}", body, EXECUTOR)
        await ok(door, "POST", f"/v1/requests/plain/{verb}", body, SUBMITTER)
    assert (await door.call("POST", "/v1/requests/job/move?despite_reservation=true", **EXECUTOR)).status == 403


async def test_an_agent_learns_and_reports_only_its_hosts_jobs(door):
    await ok(door, "POST", "/v1/requests", request("far", run=RUN, where={"host": "h2"}, profile="p"))
    await ok(door, "POST", "/v1/requests", request("near", run=RUN, where={"host": "mine"}))

    async def jobs_of(host, who):
        return (await ok(door, "GET", f"/v1/hosts/{host}/jobs", who=who))["jobs"]

    (far,) = await soon(lambda: jobs_of("h2", ADMIN))
    assert [job["request"] for job in await jobs_of("mine", AGENT)] == ["near"]
    report = {"tenant": "default", "attempt": "a", "state": "failed", "samples": SAMPLES["samples"]}
    replies = [
        await door.call("PUT", f"/v1/hosts/mine/jobs/{far['key']}", report | {"request": id}, **AGENT)
        for id in ("far", "absent")
    ]
    assert replies[0].status == 404 and replies[0].body == replies[1].body
    assert (await ok(door, "GET", "/v1/requests/far"))["state"] == "placed"
    assert (await ok(door, "GET", "/v1/usage"))["items"] == []


async def test_a_tenant_learns_how_many_of_the_others_it_would_evict_but_not_which(door):
    await ok(door, "POST", "/v1/requests?tenant=theirs", request("theirs-batch", 4, preemptible=True, priority=-1))
    await ok(door, "POST", "/v1/requests?tenant=mine", request("batch", 4, preemptible=True, priority=-1))
    for path in ("/v1/plan", "/v1/explain", "/v1/requests?dry_run=true", "/v1/requests"):
        reply = await ok(door, "POST", path, request("big", 4, count=2), SUBMITTER)
        assert reply["evicts"] == [{"tenant": "mine", "id": "batch"}, {"tenant": None, "id": None}]
