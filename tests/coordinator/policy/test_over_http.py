"""The routes, and real plug-ins on loopback, behind a front door that takes tokens."""

import asyncio
import runpy
import threading
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from msgspec import structs

from ringyard.api.roles import Role
from ringyard.plugin import make_server
from ringyard.server.access.gates import TokenGate
from ringyard.server.access.tokens import Keyring, TokenEntry, hash_token
from ringyard.server.plugin_calls import PluginCalls
from scheduler.policy import documents
from tests.support.door import running_door
from tests.support.policies import eventually

EXAMPLES = Path(__file__).parents[3] / "examples" / "plugins"
ONE_CORE = {"id": "x", "resources": {"cpu": 1}}


@pytest.fixture
async def door(tmp_path):
    gate = TokenGate(
        Keyring([TokenEntry(name=role, role=role, sha256=hash_token(role)) for role in (Role.ADMIN, Role.READER)])
    )
    async with running_door(tmp_path / "store", gate=gate) as door:
        context = door.rig.any.context
        context.tasks.start(PluginCalls(door.rig.any).run())
        structs.force_setattr(context.membership.ring.members["r1"], "url", door.url)  # The rig's has no address.
        structs.force_setattr(context.membership.seat, "url", door.url)
        door.admin = partial(door.call, token="admin")
        await door.rig.add(
            *({"name": n, "resources": {"cpu": 4}, "labels": {"rack": n[0]}} for n in ("a1", "a2", "b1"))
        )
        yield door


@pytest.fixture
def helper():
    servers = []

    def start(choose):
        servers.append(server := make_server(choose, port=0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}/"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


async def test_a_policy_reads_back_and_a_broken_one_leaves_it_in_force(door):
    policy = {"priority": 3, "gate": "site.dns", "open_after": "1m", "wake_rate": 5}
    assert (await door.admin("PUT", "/v1/policies/dns", policy)).status == 201
    broken = await door.admin("PUT", "/v1/policies/dns", {"gate": "site.dns &&\n"})
    assert (broken.outcome, broken.body["line"], broken.body["column"]) == ("invalid", 2, 1)
    (shown,) = (await door.admin("GET", "/v1/policies")).body["items"]
    status = {"state": "closed", "detail": "dns is missing"}
    assert shown == policy | {"name": "dns", "open_after": 60, "status": status}
    assert (await door.admin("PUT", "/v1/policies/dns", shown)).status == 200
    assert (await door.admin("POST", "/v1/requests", ONE_CORE)).outcome == "gate_closed"
    assert (await door.admin("DELETE", "/v1/policies/dns")).status == 204
    assert (await door.admin("GET", "/v1/policies/dns")).status == 404


async def test_bad_policies_are_refused_by_field(door, monkeypatch):
    for body, words in [
        ({}, "one of filter, score, gate, url and command"),
        ({"filter": "true", "score": "1"}, "not filter and score"),
        ({"filter": "true", "timeout": "1s"}, "timeout: only a policy with a url"),
        ({"filter": "true", "priority": 1.5}, "priority: 1.5 is not a whole number"),
        ({"filter": "true", "when": "request.tenat == 'a'"}, "did you mean 'request.tenant'"),
        ({"gate": "request.priority > 1", "open_after": 5}, "move `request` into `when`"),
        ({"gate": "true", "wake_rate": 0}, "wake_rate"),
        ({"url": "ftp://127.0.0.1/"}, "not an http or https URL"),
        ({"url": "http://[::1"}, "not an http or https URL"),
        ({"url": "http://me:secret@127.0.0.1/"}, "user and password"),
        ({"url": "http://127.0.0.1/", "timeout": "2m"}, "at most 60s"),
        ({"command": []}, "command"),
    ]:
        reply = await door.admin("PUT", "/v1/policies/p", body)
        assert reply.outcome == "invalid" and words in reply.body["detail"], reply
    monkeypatch.setattr(documents, "POLICIES", 1)
    statuses = [(await door.admin("PUT", f"/v1/policies/{name}", {"score": "1"})).status for name in "aab"]
    assert statuses == [201, 200, 413]


async def test_readings_merge_and_a_bad_report_changes_nothing(door):
    put = partial(door.admin, "PUT", "/v1/metrics/hosts/a1")
    await put({"values": {"load": 0.4, "gone": 1, "kernel": "6.1"}})
    assert (await put({"values": {"up": True, "gone": None}, "ttl": "1h"})).status == 204
    for body, status in [
        (b'{"values": {"load": 9, "big": 1e999}}', 400),
        (b'{"values": {"load": NaN}}', 400),
        ({"values": {"load": 9, "big": 10**400}}, 400),
        ({"values": {"load": [1]}}, 400),
        ({"values": {"load": "x" * 257}}, 400),
        ({"values": {"": 1}}, 400),
        ({"values": {"load": 9}, "ttl": 0}, 400),
        ({"values": {"load": 9} | {f"r{number}": 1 for number in range(254)}}, 413),
    ]:
        assert (await put(body)).status == status, body
    assert (await door.admin("PUT", "/v1/metrics/hosts/nobody", {"values": {"load": 1}})).status == 404
    await door.admin("PUT", "/v1/metrics/site", {"values": {"queries": 7}})
    state = (await door.admin("GET", "/v1/state?hosts=a1,nobody,b1")).body
    metrics = {host["name"]: host["metrics"] for host in state["hosts"]}
    assert metrics == {"a1": {"load": 0.4, "kernel": "6.1", "up": True}, "b1": {}} and state["site"] == {"queries": 7}
    await door.admin("DELETE", "/v1/hosts/a1")
    await door.admin("PUT", "/v1/hosts/a1", {"resources": {"cpu": 1}})
    assert (await door.admin("POST", "/v1/state", {"hosts": ["a1"]})).body["hosts"][0]["metrics"] == {}


async def test_the_rack_example_reads_the_state_without_a_token(door, helper):
    for name, load in {"a1": 0.1, "a2": 0.9, "b1": 0.3}.items():
        await door.admin("PUT", f"/v1/metrics/hosts/{name}", {"values": {"load": load}})
    choose, calls = runpy.run_path(EXAMPLES / "least_loaded_racks.py")["choose"], []
    url = helper(lambda call: calls.append(call) or choose(call))
    await door.admin("PUT", "/v1/policies/racks", {"url": url, "timeout": "30s"})
    assert (await door.admin("POST", "/v1/requests", ONE_CORE)).hosts == ["b1"]
    path = calls[0].state_url.removeprefix(door.url)
    assert (await door.call("GET", f"{path}?hosts=a2")).body["hosts"][0]["metrics"] == {"load": 0.9}
    assert (await door.call("GET", f"{path}x")).status == (await door.call("GET", "/v1/state")).status == 401


async def test_the_approval_example_holds_a_request_until_its_file_is_renamed(door, helper, tmp_path):
    url = helper(partial(runpy.run_path(EXAMPLES / "approval.py")["choose"], tmp_path))
    await door.admin("PUT", "/v1/policies/approval", {"url": url, "timeout": "none"})
    pending = await door.admin("POST", "/v1/requests", ONE_CORE | {"wait": "forever"})
    assert (pending.status, pending.body["code"]) == (202, "policy_failed")
    (asked,) = await eventually(lambda: asyncio.sleep(0, list(tmp_path.glob("default+x+*.asked"))))
    asked.rename(asked.with_suffix(".yes"))

    async def placed():
        return (await door.admin("GET", "/v1/requests/x")).body["state"] == "placed"

    await eventually(placed)


async def test_a_plugin_that_answers_badly_fails_with_the_cause(door, monkeypatch):
    monkeypatch.setattr(documents, "PLUGIN_ANSWER_BYTES", 10_000)
    answers = {
        "status 500": lambda: web.Response(status=500),
        "status 307": lambda: web.Response(status=307, headers={"Location": "/"}),
        "malformed": lambda: web.Response(text="<html>"),
        "missing required field": lambda: web.json_response({}),
        r"Expected `str`": lambda: web.json_response({"hosts": [1]}),
        "answered with more than": lambda: web.json_response({"hosts": ["a1"] * 5_000}),
    }

    async def answer(request):
        return answers[(await request.json())["request"]["annotations"]["expect"]]()

    application = web.Application()
    application.router.add_post("/", answer)
    async with TestServer(application) as server:
        await door.admin("PUT", "/v1/policies/p", {"url": str(server.make_url("/")), "timeout": "30s"})
        for words in answers:
            reply = await door.admin("POST", "/v1/requests", ONE_CORE | {"annotations": {"expect": words}})
            assert reply.outcome == "policy_failed" and words in reply.body["detail"], reply
    reply = await door.admin("POST", "/v1/requests", ONE_CORE)
    assert reply.body["detail"] == "the plug-in p cannot be reached: Connection refused"


async def test_explain_shows_each_step(door, helper):
    for name, load in {"a1": 0.1, "a2": 0.9, "b1": 0.3}.items():
        await door.admin("PUT", f"/v1/metrics/hosts/{name}", {"values": {"load": load}})
    chain = {
        "ci-only": {"when": "request.tenant == 'ci'", "filter": "false"},
        "load": {"filter": "host.metrics.load < 0.7"},
        "db": {"gate": "site.queries < 100"},
        "dns": {"gate": "site.dns"},
        "pick": {"url": helper(lambda call: call.hosts[-1:] if call.dry_run else []), "timeout": "30s"},
        "idle": {"score": "-host.metrics.load"},
    }
    for priority, (name, policy) in enumerate(chain.items()):
        await door.admin("PUT", f"/v1/policies/{name}", {"priority": priority, **policy})

    async def explain(host):
        body = (await door.admin("POST", f"/v1/explain?host={host}", ONE_CORE)).body
        steps = [f"{step['name']} {step['result']} {step['hosts_left']['main']}" for step in body["policies"]]
        return body["outcome"], steps[1:], [cause["detail"] for cause in body["host"]["members"][0]["causes"]]

    outcome, steps, _ = await explain("a1")
    assert outcome == "gate_closed"
    assert steps == ["load applied 2", "db closed 0", "dns closed 0", "pick not_reached 0", "idle not_reached 0"]
    await door.admin("PUT", "/v1/metrics/site", {"values": {"queries": 7, "dns": True}})
    steps = ["load applied 2", "db open 2", "dns open 2", "pick applied 1", "idle applied 1"]
    assert await explain("a1") == ("fits", steps, ["the plug-in did not keep it"])
    assert await explain("a2") == ("fits", steps, ["`host.metrics.load < 0.7` is false; load is 0.9"])
    assert (await door.admin("POST", "/v1/capacity", ONE_CORE)).body["fits"] == 4


async def test_only_admins_see_the_query_of_a_url(door):
    url = "http://127.0.0.1:1/check?key=tulip"
    for plural, document in {"policies": {"url": url}, "probes": {"http": {"url": url}}}.items():
        await door.admin("PUT", f"/v1/{plural}/x", document)
        for path in (f"/v1/{plural}", f"/v1/{plural}/x"):
            assert url in str((await door.admin("GET", path)).body)
            seen = str((await door.call("GET", path, token="reader")).body)
            assert "/check?[hidden]" in seen and "tulip" not in seen
