"""Every route with every role, generated from the route table; and what a tenant can learn of another."""

import base64
import logging
import re

import pytest

from ring.websocket import LINK_PATH
from ringyard.api.roles import Access
from ringyard.server.app import FrontDoor
from ringyard.server.route import Route
from ringyard.server.routes import ROUTES, healthz
from tests.support.cluster import host, request

ROLES = ("reader", "submitter", "executor", "agent", "admin")
EVERYONE = {None, "unknown", *ROLES}
SUBMITTERS = {"submitter", "executor", "admin"}
READERS = {"reader", *SUBMITTERS}


def only(roles, *routes):
    return dict.fromkeys(routes, roles)


# Written apart from the server's own rules. A route that is not here is for admins only.
LET_IN = {
    **only(EVERYONE, "GET /healthz", "GET /readyz", "GET /", "GET /assets/{file}", "GET /openapi.json"),
    # What there is, and the rules that a tenant's requests are held to.
    **only(READERS, *(f"GET /dashboard/{name}" for name in ("session", "status", "history", "map", "hosts/{name}"))),
    **only(READERS, "GET /metrics", "GET /v1/cluster", "GET /v1/hosts", "GET /v1/state", "POST /v1/state"),
    **only(READERS, *(f"GET /v1/{kind}{one}" for kind in ("pools", "policies", "profiles") for one in ("", "/{name}"))),
    **only({"reader", "admin"}, "GET /v1/probes", "GET /v1/probes/{name}", "GET /v1/cluster/health"),
    **only(READERS, "GET /v1/identity", "GET /v1/reservations", "GET /v1/reservations/{name}"),
    # Narrowed to the token's tenant.
    **only(READERS, "GET /v1/requests", "GET /dashboard/requests", "GET /v1/queue", "GET /v1/events"),
    **only(READERS, *(f"GET /v1/requests/{{id}}{part}" for part in ("", "/explain", "/log"))),
    **only(READERS, "GET /v1/hosts/{name}/instances", "GET /v1/tenants", "GET /v1/tenants/{name}"),
    **only(
        READERS, "GET /dashboard/hosts/{name}/expected", "GET /v1/history", "GET /v1/accounting", "GET /v1/misplaced"
    ),
    **only(READERS, "GET /v1/usage", "GET /v1/profiles/{name}/usage"),
    **only(READERS, "POST /v1/plan", "POST /v1/explain", "POST /v1/capacity"),
    **only(SUBMITTERS, "POST /v1/requests", "POST /v1/batch", "DELETE /v1/requests/{id}"),
    **only(SUBMITTERS, "DELETE /dashboard/requests/{id}", "PATCH /v1/requests/{id}"),
    **only(
        SUBMITTERS,
        *(f"POST /v1/requests/{{id}}/{verb}" for verb in ("renew", "resize", "move", "move/confirm", "move/abort")),
    ),
    **only(SUBMITTERS, "POST /v1/profiles/{name}/usage", "DELETE /v1/profiles/{name}/usage"),
    # Narrowed to the token's host.
    **only({*READERS, "agent"}, "GET /v1/hosts/{name}", "GET /v1/hosts/{name}/identity"),
    **only(
        {"agent", "admin"},
        "PUT /v1/hosts/{name}",
        "PATCH /v1/hosts/{name}",
        "PUT /v1/metrics/hosts/{name}",
        "POST /v1/hosts/{name}/heartbeat",
        "DELETE /v1/hosts/{name}/heartbeat",
        "GET /v1/hosts/{name}/jobs",
        "PUT /v1/hosts/{name}/jobs/{job}",
        "PUT /v1/hosts/{name}/jobs/{job}/recovery",
        "PUT /v1/hosts/{name}/log-reads/{read}",
    ),
}
MINE, ADMIN = {"token": "secret-submitter"}, {"token": "secret-admin"}


def path_of(route, name):
    return re.sub(r"\{\w+\}", name, route.path)


@pytest.fixture
async def door(open_door, token_gate):
    return await open_door(gate=token_gate)


async def test_each_route_lets_in_only_its_roles(door):
    assert LET_IN.keys() <= {f"{route.method} {route.path}" for route in ROUTES}
    for route in ROUTES:
        await check_roles(door, route)


async def check_roles(door, route):
    let_in = LET_IN.get(f"{route.method} {route.path}", {"admin"})
    for who in (None, "unknown", *ROLES):
        reply = await door.call(route.method, path_of(route, "mine"), token=who and f"secret-{who}")
        if "{secret}" in route.path:  # No token stands in for a plug-in's secret.
            assert (reply.status, reply.outcome) == (401, "unauthenticated"), (who, route)
        elif who in let_in:
            assert reply.status not in (401, 403, 500), (who, route, reply)
        elif who in ROLES:
            assert (reply.status, reply.outcome) == (403, "forbidden"), (who, route)
        else:
            assert (reply.status, reply.outcome) == (401, "unauthenticated"), (who, route)
            assert reply.headers["WWW-Authenticate"] == "Bearer"
    if route.method == "GET" and let_in != EVERYONE:
        assert (await door.call("HEAD", path_of(route, "mine"))).status == 401


async def test_bound_tokens_reach_no_other_host_or_tenant_by_any_route(door):
    for route in (each for each in ROUTES if each.access is not Access.OPEN):
        reply = await door.call(route.method, path_of(route, "theirs"), token="secret-agent")
        assert reply.status == 403, route
        if route.access in (Access.READ_REQUESTS, Access.WRITE_REQUESTS, Access.REPORT_USAGE):
            reply = await door.call(route.method, path_of(route, "x") + "?tenant=theirs", request("x"), **MINE)
            assert reply.status == (403 if "tenant" in route.options else 400), route
            if route.method == "POST" and "{" not in route.path and route.path != "/v1/batch":
                reply = await door.call("POST", route.path, request("x", tenant="theirs"), **MINE)
                assert reply.status == 403, route


def test_nothing_is_served_beside_the_table_and_a_route_needs_a_rule():
    served = {each.resource.canonical for each in FrontDoor(None, None).application().router.routes()}
    assert served == {route.path for route in ROUTES} | {LINK_PATH, "/{path}"}
    with pytest.raises(TypeError, match="GET /new has no rule"):
        FrontDoor(None, None).application([Route("GET", "/new", healthz, None)])


async def test_a_tenant_neither_sees_nor_touches_another(door):
    await door.rig.add(host("h1"))
    theirs = (await door.call("POST", "/v1/requests", request("x", 2, tenant="theirs"), **ADMIN)).body
    await door.call("POST", "/v1/requests", request("x", 2), **ADMIN)
    assert (await door.call("GET", "/v1/requests/x", **MINE)).status == 404
    assert (await door.call("GET", "/v1/requests", **MINE)).body["items"] == []
    assert (await door.call("DELETE", f"/v1/requests/x?uid={theirs['uid']}", **MINE)).status == 204
    assert (await door.call("DELETE", "/v1/requests/x", **MINE)).status == 204
    batch = {"requests": [request("x", 2, tenant="theirs"), request("x", tenant="default"), request("x")]}
    results = (await door.call("POST", "/v1/batch", batch, **MINE)).body["results"]
    assert [(each["status"], each["body"].get("tenant")) for each in results] == [(403, None)] * 2 + [(201, "mine")]
    everything = (await door.call("GET", "/v1/requests", token="secret-reader")).body["items"]
    assert sorted(each["tenant"] for each in everything) == ["default", "mine", "theirs"]


async def test_a_cursor_names_no_request_of_another_tenant(door):
    await door.rig.add(host("h1", 100))
    batch = [request(f"x{n}", tenant="theirs" if n % 8 else "mine") for n in range(80)]
    await door.call("POST", "/v1/batch", {"requests": batch}, **ADMIN)
    seen, cursor = [], ""
    while cursor is not None:
        assert b"theirs" not in base64.urlsafe_b64decode(cursor + "==")
        page = (await door.call("GET", f"/v1/requests?limit=1&cursor={cursor}", **MINE)).body
        seen, cursor = seen + [each["tenant"] for each in page["items"]], page["next"]
    assert seen == ["mine"] * 10


async def test_an_agent_cannot_name_another_host_in_its_body(door):
    assert (await door.call("PUT", "/v1/hosts/mine", host("theirs"), token="secret-agent")).status == 400
    assert (await door.call("PUT", "/v1/hosts/mine", host("mine"), token="secret-agent")).status == 201


async def test_each_administrative_call_is_one_line_that_says_who(door, caplog):
    caplog.set_level(logging.INFO, "ringyard.changes")
    await door.call("POST", "/v1/hosts", {"hosts": [host("h1"), host("h2")]}, **ADMIN)
    await door.call("PUT", "/v1/hosts/mine", host("mine"), token="secret-agent")
    await door.call("POST", "/v1/requests", request("x"), **MINE)
    await door.call("POST", "/v1/requests/x/resize?tenant=mine", {"resources": {"cpu": 2}}, **ADMIN)
    await door.call("POST", "/v1/requests", request("job", run={"shell": "true"}), token="secret-executor")
    await door.call("DELETE", "/v1/requests/x?tenant=mine", **ADMIN)
    await door.call("POST", "/v1/hosts/a%0D%0Ar1:%20forged/cordon", **ADMIN)
    assert [record.getMessage() for record in caplog.records if record.name == "ringyard.changes"] == [
        "r1: admin the-admin from 127.0.0.1: POST '/v1/hosts' (h1, h2): 200",
        "r1: agent the-agent from 127.0.0.1: PUT '/v1/hosts/mine': 201",
        "r1: admin the-admin from 127.0.0.1: POST '/v1/requests/x/resize?tenant=mine': 200",
        "r1: executor the-executor from 127.0.0.1: asks to run job of tenant mine",
        "r1: admin the-admin from 127.0.0.1: DELETE '/v1/requests/x?tenant=mine': 204",
        "r1: admin the-admin from 127.0.0.1: POST '/v1/hosts/a%0D%0Ar1:%20forged/cordon': 400",
    ]
