"""Without tokens, programs get in and web pages do not."""

import pytest

from ringyard.server.access.gates import BrowserGate
from ringyard.server.routes import ROUTES
from ringyard.server.settings import Settings
from scheduler.errors import Invalid
from tests.support.cluster import host
from tests.support.door import read_reply

OPEN = dict.fromkeys(("/healthz", "/readyz", "/", "/openapi.json"), 200) | {
    "/assets/{file}": 404,
    "/v1/state/{secret}": 401,
}


@pytest.fixture
async def door(open_door):
    return await open_door(gate=BrowserGate(["Yard.Example"]))


async def test_only_known_names_and_addresses_pass_as_host(door):
    for name in ("localhost:1", "127.0.0.1", "[::1]:7400", "10.1.2.3:80", "yard.example", "YARD.example.:443"):
        assert (await door.call("GET", "/v1/hosts", headers={"Host": name})).status == 200, name
    for name in ("page.example", "127.0.0.1.page.example", "localhost.page.example:7400", "page.example:1:2", ":80"):
        reply = await door.call("GET", "/v1/hosts", headers={"Host": name})
        assert reply.status == 403 and "--allowed-host" in reply.body["detail"], name


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "page.example"},
        {"Origin": "http://page.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
    ],
)
async def test_a_page_reaches_only_what_holds_no_data(door, headers):
    for route in ROUTES:
        reply = await door.call(route.method, route.path.replace("{", "").replace("}", ""), headers=headers)
        assert reply.status == OPEN.get(route.path, 403), route


async def test_a_body_needs_a_type_that_a_page_cannot_send_unasked(door):
    for kind in ("text/plain", "Text/Plain; x=application/json", "application/x-www-form-urlencoded", ""):
        reply = await door.call("POST", "/v1/hosts", {"hosts": [host("h1")]}, headers={"Content-Type": kind})
        assert reply.status == 415 and "`Content-Type: application/json`" in reply.body["detail"], kind
    preflight = await door.call("OPTIONS", "/v1/hosts", headers={"Origin": "http://page.example"})
    assert preflight.status == 405 and "Access-Control-Allow-Origin" not in preflight.headers
    headers = {"Content-Type": "application/json; charset=utf-8", "Origin": door.url}
    assert (await door.call("PUT", "/v1/hosts/h1", host("h1"), headers=headers)).status == 201


async def test_bare_calls_pass(door):
    await door.rig.add(host("h1"))
    for call in (b"POST /v1/hosts/h1/cordon HTTP/1.1\r\nHost: localhost\r\n\r\n", b"GET /v1/hosts HTTP/1.0\r\n\r\n"):
        assert (await read_reply((await door.connect(call))[0])).status == 200


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "10.0.0.5", "yard.example"])
def test_listening_beyond_loopback_takes_tokens_or_a_flag(address, tmp_path):
    with pytest.raises(Invalid, match="--insecure-no-tokens"):
        Settings("sqlite:x", address, 7400)
    assert Settings("sqlite:x", address, 7400, insecure_no_tokens=True).host == address
    assert Settings("sqlite:x", address, 7400, tokens=tmp_path).host == address
