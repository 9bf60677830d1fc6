"""Without tokens, the owner's programs get in, and other users and web pages do not."""

import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from ring.socket_owners import peer_uid
from ringyard.server.access.gates import BrowserGate, OwnerGate
from ringyard.server.routes import ROUTES
from ringyard.server.settings import Settings
from scheduler.model.errors import Invalid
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


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_peer_has_a_user_only_while_a_process_holds_its_socket(address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, 0), family=family)
    except OSError:
        pytest.skip(f"this machine has no {address}")
    with listener, socket.create_connection(listener.getsockname()[:2]) as client, listener.accept()[0] as served:
        ends = {"peername": served.getpeername(), "sockname": served.getsockname()}
        transport = SimpleNamespace(get_extra_info=ends.get)
        assert peer_uid(transport) == os.geteuid()
        client.close()
        assert peer_uid(transport) is None


async def test_the_owner_gets_in_by_both_lanes_and_no_other_user_does(open_door, monkeypatch):
    door = await open_door(gate=OwnerGate(BrowserGate()))
    assert (await door.call("PUT", "/v1/hosts/h1", host("h1"))).status == 201
    assert (await door.call("POST", "/v1/requests", {"resources": {"cpu": 1}})).status == 201
    monkeypatch.setattr("ringyard.server.access.gates.peer_uid", lambda _: os.geteuid() + 1)
    for route in ROUTES:
        call = f"{route.method} {route.path.replace('{', '').replace('}', '')} HTTP/1.1\r\nHost: localhost\r\n\r\n"
        reader, _ = await door.connect(call.encode())
        assert int((await reader.readline()).split()[1]) == OPEN.get(route.path, 403), route


FILE = Path("file")
TOKENS, TLS = {"tokens": FILE}, {"tls_cert": FILE, "tls_key": FILE}
LOCAL_STORE, FAR_STORE = "zk://localhost,[::1]:2181,127.0.0.1:2181/yard", "zk://127.0.0.1:2181,zk2:2181/yard"


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "10.0.0.5", "yard.example"])
@pytest.mark.parametrize(
    ("store", "given", "flag", "remedy"),
    [
        ("sqlite:x", TLS, "insecure_no_tokens", TOKENS),
        ("sqlite:x", TOKENS, "insecure_no_tls", TLS),
        (LOCAL_STORE, TOKENS | TLS, "insecure_zookeeper", {"zookeeper_auth_file": FILE}),
        (FAR_STORE, TOKENS | TLS | {"zookeeper_auth_file": FILE}, "insecure_zookeeper", {"zookeeper_tls_ca": FILE}),
    ],
)
def test_each_exposure_beyond_loopback_takes_its_remedy_or_its_own_flag(address, store, given, flag, remedy):
    others = dict.fromkeys({"insecure_no_tokens", "insecure_no_tls", "insecure_zookeeper"} - {flag}, True)
    with pytest.raises(Invalid, match=f"--{flag.replace('_', '-')}"):
        Settings(store, address, 7400, **given, **others)
    for answer in (remedy, {flag: True}):
        assert Settings(store, address, 7400, **given, **answer).host == address


def test_a_replica_on_loopback_takes_a_flag_only_for_what_leaves_the_machine():
    assert Settings(LOCAL_STORE, "localhost", 7400).url == "http://localhost:7400"
    with pytest.raises(Invalid, match=r"--zookeeper-auth-file.*--zookeeper-tls-ca"):
        Settings(FAR_STORE, "127.0.0.1", 7400)
    with pytest.raises(Invalid, match=r"--advertise.*--insecure-no-tls"):
        Settings(LOCAL_STORE, "127.0.0.1", 7400, advertise="http://yard.example:7400")
