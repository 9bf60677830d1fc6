import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ringyard.doctor.asking import Reply, Visit, ZooKeeperVisit
from ringyard.doctor.checks import judge_replicas, judge_zookeeper
from tests.support.cluster import host


def complaints(done):
    found = json.loads(done.out)["items"]
    return [f"{each['level']} {each['subject']}: {each['detail']} {each['remedy']}" for each in found if each["remedy"]]


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_sound_cluster_gets_no_complaint(ringyard, cluster):
    cluster.add(host("h1", memory="4Gi"))
    done = ringyard("doctor")
    assert done.status == 0 and {row[0] for row in done.rows} == {"ok"} and "3 replicas" in done.out


def test_what_keeps_work_from_being_placed_is_named(ringyard, cluster, monkeypatch):
    assert "ringyard import" in ringyard("doctor").out
    cluster.add({"name": "h1", "resources": {"cores": 4, "memory": "1Gi"}})
    ringyard("cordon", "h1")
    monkeypatch.setenv("RINGYARD_TOKN", "a secret")
    done = ringyard("doctor", "-o", "json")
    variable, cordoned, bare = complaints(done)
    assert done.status == 0 and "Did you mean RINGYARD_TOKEN?" in variable and "a secret" not in done.out
    assert "1 cordoned" in cordoned and "1 with no cpu, such as h1" in bare


def test_each_wrong_address_gets_its_own_remedy(ringyard, cluster, zookeeper, closed_port):
    cluster.add(host("h1", memory="4Gi"))
    urls = [f"127.0.0.1:{closed_port}", cluster.urls[0].replace("http:", "https:"), zookeeper.address, cluster.urls[1]]
    done = ringyard("doctor", "--url", ",".join(urls), "-o", "json")
    closed, secure, store = complaints(done)
    assert done.status == 1 and "ringyard up" in closed and "write http://" in secure and "ZooKeeper's port" in store


def test_another_server_is_not_given_the_token(ringyard, monkeypatch):
    tokens = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_error(404)

    monkeypatch.setenv("RINGYARD_TOKEN", "secret")
    with HTTPServer(("127.0.0.1", 0), Other) as server:
        threading.Thread(target=server.handle_request).start()
        done = ringyard("doctor", "--url", f"127.0.0.1:{server.server_port}")
    assert (done.status, tokens) == (1, [None]) and "no Ringyard replica" in done.out


def test_a_replicas_store_and_token_file_are_checked(ringyard, cluster, zookeeper, closed_port, tmp_path):
    cluster.add(host("h1", memory="4Gi"))
    (alone,) = complaints(ringyard("doctor", "--store", f"zk://{zookeeper.address}/yard", "-o", "json"))
    assert "the only copy" in alone
    words = "--store", f"zk://127.0.0.1:{closed_port}/yard", "--tokens", tmp_path / "absent"
    store, tokens = complaints(ringyard("doctor", *words, "-o", "json"))
    assert "connection refused" in store and "problem --tokens" in tokens
    (tmp_path / "file").touch()
    assert ringyard("doctor", "--store", f"sqlite:{tmp_path}/file/data").status == 1
    assert ringyard("doctor", "--store", f"sqlite:{tmp_path}/new/data").status == 0
    assert ringyard("doctor", "--store", "zk:2181").failed_with(2, "--store")


@pytest.mark.parametrize(
    ("modes", "verdict"),
    [
        ("leader follower follower", None),
        ("standalone standalone standalone", "not one ensemble"),
        ("leader leader follower", "not one ensemble"),
        ("follower", "one node of an ensemble"),
        ("leader follower follower follower", "4 nodes survive no more losses than 3"),
    ],
)
def test_an_ensembles_shape_is_judged(modes, verdict):
    found = [each.detail for each in judge_zookeeper([ZooKeeperVisit("z", m) for m in modes.split()]) if each.remedy]
    assert (verdict in found[0]) if verdict else not found


def visit(url="https://a:1", ring=("https://a:1", "https://b:1"), **replies):
    members = [{"name": f"r{number}", "url": each} for number, each in enumerate(ring)]
    usual = {
        "health": Reply(200, {"status": "ok"}),
        "readiness": Reply(200),
        "cluster": Reply(200, {"coordinator": "r0", "replicas": members}),
        "hosts": Reply(200, {"items": [{"name": "h", "state": "ready", "capacity": {"cpu": 1, "memory": 1}}]}),
    }
    return Visit(url, **usual | replies)


def listing(name, **status):
    return Reply(200, {"items": [{"name": name, "status": status}]})


@pytest.mark.parametrize(
    ("first", "has_token", "verdict"),
    [
        (visit(), True, None),
        (visit(cluster=Reply(401)), False, "Set RINGYARD_TOKEN"),
        (visit(cluster=Reply(503)), True, "--advertise"),
        (visit(readiness=Reply(503, {"detail": "cannot reach the store"})), True, "cannot reach the store"),
        (visit(health=Reply(200, {"status": "ok"}, clock_ahead_seconds=-90)), True, "90 s behind"),
        (visit("http://a:1"), True, "in the clear"),
        (visit(), False, "anyone who reaches it"),
        (visit(ring=("https://c:1",)), True, "different clusters"),
        (visit(ring=("https://a:1", "https://127.0.0.1:1")), True, "r1 can be reached only"),
        (visit(policies=listing("dns", state="closed")), True, "the gate is closed"),
        (visit(probes=listing("dns", state="failed", error="timeout")), True, "fails: timeout"),
    ],
)
def test_replies_are_judged(first, has_token, verdict):
    found = [
        each.detail + each.remedy for each in judge_replicas([first, visit("https://b:1")], has_token) if each.remedy
    ]
    assert (verdict in found[0]) if verdict else not found
