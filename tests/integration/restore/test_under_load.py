"""A busy cluster is saved, and goes on in the other store: with real processes, timers and a probe."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ringyard.cli.main import run
from tests.coordinator.backup.ledgers import populate
from tests.formats.at_work import check_at_work
from tests.formats.served import Served
from tests.support import http
from tests.support.cluster import Cluster
from tests.support.up import running_up
from tests.support.waiting import eventually

pytestmark = pytest.mark.integration

SLOT = {"resources": {"cpu": 1}, "where": {"use": "slot"}}
LINE = ("urgent-one", "older", "younger")
_MOST_ROUNDS = 5_000


class Healthy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Healthy) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def serving(store, folder):
    with ExitStack() as stack:
        if store == "embedded":
            yield Served(stack.enter_context(running_up(folder / store)).url)
        else:
            yield Served(stack.enter_context(Cluster(folder / store, 3, flags={"session-timeout": "20s"})).urls[1])


@contextmanager
def under_load(served):
    """Also keeps the lease and the host alive. Yields the rounds so far."""
    stop, rounds = threading.Event(), []

    def churn(id):
        for _ in itertools.takewhile(lambda _: not stop.is_set(), range(_MOST_ROUNDS)):
            body = {"id": id, "resources": {"cpu": 0.5}, "where": {"use": "churn"}, "ttl": "1h", "tenant": "churn"}
            served.ok("POST", "/v1/requests", body)
            served.ok("POST", f"/v1/requests/{id}/move?tenant=churn", {})
            served.ok("POST", "/v1/requests/short-lease/renew")
            served.ok("POST", "/v1/hosts/beating/heartbeat", {"grace": "8s"})
            served.ok("PUT", "/v1/tenants/churn", {"weight": len(rounds) % 7 + 1})
            served.ok("DELETE", f"/v1/requests/{id}?tenant=churn")
            rounds.append(id)

    with ThreadPoolExecutor(3) as pool:
        churning = [pool.submit(churn, f"c{number}") for number in range(3)]
        try:
            yield rounds
        finally:
            stop.set()
        for each in churning:
            each.result()


def state_of(served, id):
    return served.ok("GET", f"/v1/requests/{id}")["state"]


@pytest.mark.parametrize(("old", "new"), [("embedded", "zookeeper"), ("zookeeper", "embedded")])
def test_all_goes_on_in_the_other_store(old, new, tmp_path, service):
    file = str(tmp_path / "backup")
    with serving(old, tmp_path) as served:
        populate(served.ok)
        for name, use, cpu in (("slot", "slot", 1), ("c1", "churn", 4), ("c2", "churn", 4), ("beating", "none", 1)):
            served.ok("PUT", f"/v1/hosts/{name}", {"resources": {"cpu": cpu}, "labels": {"use": use}})
        served.ok("PUT", "/v1/probes/up", {"http": {"url": service}, "every": "1s"})
        served.ok("PUT", "/v1/policies/up", {"when": "request.tenant == 'probed'", "gate": "site.up < 60"})
        served.ok("POST", "/v1/requests", {"id": "short-lease", **SLOT, "ttl": "8s"})
        for id, priority in (("older", -7), ("younger", -7), ("urgent-one", -6)):
            served.ok("POST", "/v1/requests", {"id": id, **SLOT, "wait": "1h", "priority": priority})
        with under_load(served) as rounds:
            eventually(lambda: len(rounds) > 5)
            assert [run([*words, "--url", served.url]) for words in (["audit"], ["backup", file])] == [0, 0]

    with serving(new, tmp_path) as served:
        assert run(["restore", file, "--url", served.url]) == 0
        assert [state_of(served, id) for id in ("short-lease", *LINE)] == ["placed", "pending", "pending", "pending"]
        assert served.ok("GET", "/v1/hosts/beating")["state"] == "ready"
        for number, id in enumerate(LINE):  # Nothing but the restored lease's end sets this off.
            eventually(lambda id=id: state_of(served, id) == "placed")
            assert all(state_of(served, later) == "pending" for later in LINE[number + 1 :])
            served.ok("DELETE", f"/v1/requests/{id}")
        assert state_of(served, "short-lease") == "expired"
        eventually(lambda: served.ok("GET", "/v1/hosts/beating")["state"] == "lost")
        probed = {"id": "probed", "tenant": "probed", "resources": {"cpu": 0.25}}
        eventually(lambda: http.call(served.url, "POST", "/v1/requests", probed).status == 201)
        check_at_work(served)
        assert run(["audit", "--url", served.url]) == 0
        served.release_to_zero()
