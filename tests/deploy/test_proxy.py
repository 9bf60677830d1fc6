"""The shipped haproxy.cfg in a real HAProxy: before real replicas, and before stand-ins that record what arrives."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from ringyard.local.process import wait_until
from tests.deploy.name_server import NameServer
from tests.deploy.tools import run
from tests.deploy.ways import Compose
from tests.support.cluster import host, request
from tests.support.waiting import eventually

pytestmark = pytest.mark.deploy

_MOST_CALLS = 5000


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def names():
    with serving(NameServer("replica")) as server:
        yield server


@pytest.fixture
def start_proxy(site, names, start):
    def start_and_wait() -> str:
        program = Compose(site).proxy()
        shipped = program.mounts[program.command[-1]].read_text()
        defaults = dict(re.findall(r"presetenv (\S+) (\S+)", shipped))
        listen = site.new_address() + defaults["PROXY_LISTEN"]
        program.environment = {
            "PROXY_LISTEN": listen,
            "PROXY_NAMESERVER": f"127.0.0.1:{names.server_address[1]}",
            "PROXY_CERTIFICATE": defaults["PROXY_CERTIFICATE"],
        }
        process = start("haproxy", program)
        wait_until(lambda: site.answers(f"https://{listen}"), "the proxy", [process], 30)
        return f"https://{listen}"

    return start_and_wait


def test_a_replica_stops_under_calls_and_none_is_lost(site, image, names, start_replicas, start_proxy):
    _, replicas = start_replicas(Compose(site), 3)
    names.addresses = [urlsplit(url).hostname for url in replicas]
    proxy = start_proxy()
    assert site.call(proxy, "POST", "/v1/hosts", {"hosts": [host(f"h{n}", 1000) for n in range(12)]}).status == 200
    numbers, placed, stop = itertools.count(), [], threading.Event()

    def answer(body):
        reply = site.call(proxy, "POST", "/v1/requests", body)
        return None if reply.status in (502, 503) else reply

    def keep_placing():
        while not stop.is_set() and (number := next(numbers)) < _MOST_CALLS:
            assert eventually(lambda: answer(request(f"r{number}"))).outcome == "placed"
            placed.append(f"r{number}")

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_placing) for _ in range(3)]
        try:
            eventually(lambda: len(placed) > 20)
            _, leaving = replicas.popitem()
            leaving.ask_to_stop()
            assert leaving.wait(30) and leaving.exit_status == 0
            site.wait_for_ring(replicas)
            before = len(placed)
            eventually(lambda: len(placed) > before + 20)
        finally:
            stop.set()
        for caller in callers:
            caller.result()

    # DNS still lists the stopped replica, yet a client that never retries does not notice it.
    assert [site.call(proxy, "POST", "/v1/requests", request(f"once{n}")).status for n in range(6)] == [201] * 6
    assert sum(each["used"]["cpu"] for each in site.call(proxy, "GET", "/v1/hosts").body["items"]) == len(placed) + 6
    assert site.call(proxy, "GET", "/v1/hosts", token=False).status == 401
    client = {"RINGYARD_URL": proxy, "RINGYARD_CA": str(site.secrets / "ca.crt"), "RINGYARD_TOKEN": site.token}
    run(image.ringyard, "backup", site.new_folder() / "ledger.backup", environment=client)


class StandIn(ThreadingHTTPServer):
    def __init__(self, address: str) -> None:
        super().__init__((address, 7400), Recorder)
        self.ready, self.status, self.calls = True, 200, []
        self.abandoned = threading.Event()


class Recorder(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = 200 if self.server.ready else 503
        if self.path != "/readyz":
            self.server.calls.append((self.command, self.path))
            status = self.server.status
        if self.path == "/slow":
            self.connection.settimeout(20)
            with suppress(ConnectionResetError):
                self.connection.recv(1)
            self.server.abandoned.set()
            return
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_) -> None:
        pass


@pytest.fixture
def add_stand_in(site, names):
    with ExitStack() as stack:

        def add() -> StandIn:
            server = stack.enter_context(serving(StandIn(site.new_address())))
            names.addresses.append(server.server_address[0])
            return server

        yield add


def test_a_new_replica_is_found_and_after_its_503_only_reads_are_sent_again(site, add_stand_in, start_proxy):
    old = add_stand_in()
    proxy = start_proxy()
    new = add_stand_in()
    eventually(lambda: site.call(proxy, "GET", "/v1/hosts") and new.calls)

    new.status = 503
    assert [site.call(proxy, "GET", "/v1/hosts").status for _ in range(4)] == [200] * 4
    assert {site.call(proxy, "POST", "/v1/requests", {"count": 1}).status for _ in range(6)} == {200, 503}
    assert (old.calls + new.calls).count(("POST", "/v1/requests")) == 6


def test_the_link_is_not_served_but_a_host_of_that_name_is(site, add_stand_in, start_proxy):
    replica = add_stand_in()
    proxy = start_proxy()

    for path in ("/internal/link", "/internal/link?a=b", "//internal/link", "/%69nternal/link", "/internal%2Flink"):
        assert site.call(proxy, "GET", path).outcome == "not_found"
    assert site.call(proxy, "POST", "/v1/hosts/internal/cordon").status == 200
    assert replica.calls == [("POST", "/v1/hosts/internal/cordon")]


def test_a_replica_learns_that_its_client_left(site, add_stand_in, start_proxy):
    replica = add_stand_in()
    proxy = start_proxy()

    with pytest.raises(TimeoutError):
        site.call(proxy, "POST", "/slow", {"count": 1}, timeout=1)
    assert replica.abandoned.wait(15)


def test_without_a_ready_replica_the_proxy_answers_as_one_would(site, add_stand_in, start_proxy):
    replica = add_stand_in()
    proxy = start_proxy()

    replica.ready = False
    eventually(lambda: site.call(proxy, "GET", "/v1/hosts").status == 503)
    refusal = site.call(proxy, "GET", "/v1/hosts")
    assert (refusal.outcome, refusal.headers["Retry-After"]) == ("unavailable", "1")
