"""The document is valid and complete, its examples work, and real replies have just the fields that it says."""

import asyncio
import re
from contextlib import closing
from urllib.parse import urlencode

import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator

from coordinator.history.database import HistoryDatabase
from coordinator.history.service import HistorySettings
from ringyard.api.hosts import PUT_HOST, PoolBody
from ringyard.api.openapi import ENDPOINTS
from ringyard.server.route import RouteTable
from ringyard.server.routes import ROUTES
from tests.ringyard.server.contract import Contract
from tests.support.cluster import host, request
from tests.support.door import running_door
from tests.support.jobs import soon, worker


class Caller:
    """Checks every reply."""

    def __init__(self, door):
        self.door, self.contract = door, Contract()
        self.operations = {
            operation["operationId"]: (method.upper(), path, operation)
            for path, methods in self.contract.document["paths"].items()
            for method, operation in methods.items()
        }
        self.shown = set()

    async def call(self, method, path, body=None, status=None):
        reply = await self.door.call(method, path, body)
        assert reply.status == status if status else reply.status < 300, (method, path, reply)
        self.contract.check_reply(method, path, reply)
        return reply.body

    async def example(self, operation_id, changes=None, **in_path):
        """`changes` and `in_path` are for what only an earlier reply can tell."""
        method, path, operation = self.operations[operation_id]
        given = {place: {} for place in ("path", "query")}
        for parameter in operation["parameters"]:
            if "example" in parameter:
                self.contract.check(parameter["schema"], parameter["example"])
                given[parameter["in"]][parameter["name"]] = parameter["example"]
        body = None
        if "requestBody" in operation:
            content = operation["requestBody"]["content"]["application/json"]
            self.contract.check(content["schema"], body := content["example"] | (changes or {}))
        self.shown.add(operation_id)
        return await self.call(method, f"{path.format(**given['path'] | in_path)}?{urlencode(given['query'])}", body)


@pytest.fixture
async def api(tmp_path):
    with closing(HistoryDatabase.at(f"sqlite:///{tmp_path}/history.db")) as database:
        tuning = {"usage_half_life_seconds": 1}  # So that past use shows at once.
        # It runs no probes, and calls no plug-ins.
        async with running_door(tmp_path, history=HistorySettings(database), tuning=tuning) as door:
            yield Caller(door)


async def test_the_served_document_is_valid(api):
    served = await api.call("GET", "/openapi.json")
    assert await asyncio.to_thread(list, OpenAPIV31SpecValidator(served).iter_errors()) == []
    assert len(api.operations) == len(ROUTES)
    schemas = served["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", str(served))) == schemas.keys()
    assert schemas["RequestBody"]["properties"]["count"]["description"] == "Default 1."
    for name, schema in schemas.items():
        assert re.fullmatch("[A-Z][A-Za-z]+", name), "two types share a name"
        for example in schema.get("examples", ()):
            api.contract.check(schema, example)


def test_every_endpoint_has_one_handler():
    assert sorted((each.method, each.path) for each in ROUTES) == sorted((each.method, each.path) for each in ENDPOINTS)


def test_a_handler_takes_the_body_that_its_endpoint_declares():
    async def handler(_call, _body: PoolBody): ...

    with pytest.raises(TypeError, match="does not take a PoolBody"):
        RouteTable().add(PUT_HOST, handler)


async def test_every_example_works(api):
    in_order = [name for name in api.operations if not name.startswith(("delete", "forget", "release"))]
    by_hand = ("report_job", "recover_job", "read_log", "send_log", "read_changes", "abort_move", "fail_request")
    api.door.rig.any.chain.plugins.honours = "s3cret".__eq__
    for name in sorted(in_order, key=lambda name: "restore" not in name):  # A restore needs an empty cluster.
        if name not in by_hand:
            result = await api.example(name, secret="s3cret")
            assert not isinstance(result, dict) or all(each["status"] == 201 for each in result.get("results", ()))
    await api.example("move")
    await api.example("abort_move")
    assert (await api.example("fail_request"))["state"] == "failed"
    await api.example("read_changes", {"since": (await api.example("start_export"))["mark"]})

    await api.example("release")
    await api.call("PUT", "/v1/hosts/h1", worker("h1", 64))
    await api.example("uncordon")
    await api.example("label_host")
    await api.call("POST", "/v1/requests", request("web", run={"command": ["true"]}))
    await api.example("report_job", job=(await api.example("pull_jobs"))["jobs"][0]["key"])
    await api.example("recover_job", job="unknown")
    reading = asyncio.create_task(api.example("read_log"))

    async def log_reads():
        return (await api.example("pull_jobs"))["log_reads"]

    await api.example("send_log", read=(await soon(log_reads))[0]["id"])
    assert (await reading)["text"] == "done\n"

    await api.example("release")
    await api.call("DELETE", "/v1/requests/train-7")
    for name in api.operations.keys() - api.shown:
        await api.example(name)


PHASES = [{"duration": "1h", "resources": {"cpu": 2}, "shared": {"ip": 1}}, {"resources": {"cpu": 1}}]
DESCRIBED = (
    "Problem Request Member Phase Instance Move JobStatus Explanation Suggestion Conflict HostVerdict MemberVerdict "
    "PolicyStep Wish MovePlan MoveStep StuckRequest Policy Profile Tenant HostClass"
)


async def test_every_optional_field_of_a_reply_is_real(api):
    call = api.call
    cells = [{"cpu": 4, "gpu": 1}, {"cpu": 4, "gpu": 1}]
    await call("POST", "/v1/hosts", {"hosts": [host(name, gpu=2) | {"cells": cells} for name in ("h1", "h2")]})
    await call("PUT", "/v1/hosts/w", worker("w"))
    await call("PUT", "/v1/pools/net", {"resources": {"ip": 9}})
    await call("PUT", "/v1/profiles/flat", {"resources": {"cpu": 1}, "shared": {"ip": 1}})
    await call("PUT", "/v1/profiles/steps", {"phases": PHASES})

    async def submit(id, status=None, cpu=1, **fields):
        return await call("POST", "/v1/requests", request(id, cpu, **fields), status)

    terms = {"priority": 1, "preemptible": True, "reschedule": True, "duration": "1h", "max_runtime": "2h", "ttl": "1h"}
    apart = [{"type": "apart", "by": "host"}]
    member = {"resources": {"gpu": 1}, "cells": 1, "shared": {"ip": 1}, "prefer": "!spot", "image": "shop:1"}
    await submit("seat", annotations={"a": 1}, constraints=apart, **member, **terms)
    await call("POST", "/v1/requests/seat/move", status=201)
    await call("POST", "/v1/requests/seat/resize", {"resources": {"cpu": 2}}, 409)
    await call("POST", "/v1/requests/seat/move/confirm")
    await call("GET", "/v1/requests/seat/explain?host=w")
    await call("POST", "/v1/requests?dry_run=true", {"phases": PHASES, "profile": "p", "book": "learned"})
    await call("POST", "/v1/requests?dry_run=true", request("alone", exclusive=True))
    await submit("unit", cpu=0, unit={}, where={"host": "w"})
    await submit("loose", cpu=0, prefer={"host": "w"}, duration="1h")
    await submit("job", run={"shell": "true", "retries": 1}, duration="1h")
    await submit("next-0", 202, after=["job"], array="next")
    await submit("tied", cpu=0, prefer={"host": "w"}, constraints=[{"type": "together", "by": "host", "group": "g"}])
    await call("POST", "/v1/hosts/w/drain?dry_run=true")
    job = f"/v1/hosts/w/jobs/{(await call('GET', '/v1/hosts/w/jobs'))['jobs'][0]['key']}"
    report = {"tenant": "default", "request": "job", "attempt": "a"}
    await call("PUT", job, report | {"state": "failed", "exit_status": 1})
    job = f"/v1/hosts/w/jobs/{(await call('GET', '/v1/hosts/w/jobs'))['jobs'][0]['key']}"
    await call("PUT", job, report | {"state": "running"})
    await call("PUT", job, report | {"attempt": "b", "state": "running"}, 409)
    await call("PUT", job, report | {"state": "failed", "exit_status": 1, "detail": "no"})
    await call("POST", "/v1/requests/job/resize", {"resources": {"cpu": 2}}, 409)

    await submit("many", 409, count=99)
    await submit("together", 409, 8, count=2, constraints=[{"type": "together", "by": "host"}])
    await submit("apart", 409, count=4, constraints=apart)
    await call("POST", "/v1/explain?host=w", request("apart", 5, count=3, constraints=apart))
    await submit("waiter", 202, 8, count=2, wait="forever")

    async def is_promised():
        return "expected_start" in (await call("GET", "/v1/queue"))["items"][0]

    await soon(is_promised)
    await call("GET", "/v1/requests")
    await call("PUT", "/v1/tenants/capped", {"quota": {"cpu": 0.5}})
    shares = {"quota": {"cpu": 50}, "guarantee": {"cpu": 0.5}}
    classes = [{"where": "host", **shares}]
    await call("PUT", "/v1/tenants/all", {})
    await call("PUT", "/v1/tenants/default", {"parent": "all", "min_runtime": "1m", "classes": classes, **shares})

    async def has_past_use():
        return any("past_use" in each for each in (await call("GET", "/v1/tenants"))["items"])

    await soon(has_past_use)
    await submit("over", 409, tenant="capped")

    never = {"when": "request.id == 'none'"}
    policies = [
        {"name": "gate", "gate": "site.up", "open_after": 1, "close_after": 1, "wake_rate": 1},
        {"name": "filter", "filter": "true"},
        {"name": "score", "score": "1.0"},
        {"name": "url", "url": api.door.url, **never},
        {"name": "command", "command": "absent", "timeout": "none", **never},
    ]
    await call("POST", "/v1/apply", {"policies": [{"name": "bad", "gate": "1 +"}]}, 400)
    await call("POST", "/v1/apply", {"policies": policies})
    await call("GET", "/v1/policies")
    await submit("held", 409)
    await call("POST", "/v1/explain", request("held"))
    assert api.contract.unseen(DESCRIBED.split()) == set()
