"""The queue's routes, client calls and commands, on a real cluster."""

import json
from datetime import UTC, datetime

import pytest

from ringyard import Client, Refused, Victim
from ringyard.cli.main import run
from tests.support.cluster import host


@pytest.fixture
def client(cluster):
    with Client(cluster.urls) as connected:
        yield connected
        for tenant in connected.list_tenants():
            connected.delete_tenant(tenant.name)
        for waiter in connected.list_queue():
            connected.release(waiter)


def test_a_waiter_shows_its_reasons_position_and_expected_start(cluster, client):
    cluster.add(host("h1", 4), host("small", 1))
    cluster.submit("x", 4, duration="1h")
    assert [cluster.submit(id, 2, wait="2h", priority=rank).status for rank, id in enumerate("ab")] == [202, 202]
    assert cluster.submit("a", 2, wait=7200).status == 200
    first, second = client.list_queue()
    assert [(each.id, each.position, each.code) for each in (first, second)] == [
        ("b", 1, "no_room"),
        ("a", 2, "no_room"),
    ]
    assert (first.reasons, first.raw["reserved"]) == ({"resource:cpu": 2}, ["h1"])
    assert second.expected_start == first.expected_start
    assert 3_500 < (first.expected_start - datetime.now(UTC)).total_seconds() <= 3_600
    assert client.get_request("a") == second
    assert cluster.ok("GET", "/v1/queue?limit=1&cursor=1") == {"items": [second.raw], "next": None, "total": 2}
    client.release("x")
    assert client.wait(second, 30).instances[0].host == "h1"
    assert [item["request"] for item in cluster.items("hosts/h1/instances")] == ["a", "b"]


def test_a_resize_keeps_devices_other_resources_and_the_first_content(cluster, client):
    cluster.add(host("h1", 8, gpu=4, memory="8Gi"))
    other = client.submit(resources={"gpu": 1})
    asked = {"id": "x", "resources": {"cpu": 2, "memory": "1Gi", "gpu": 1}}
    (before,) = client.submit(asked).instances
    client.release(other)
    (after,) = client.resize("x", {"gpu": 3, "cpu": 0}).instances
    assert after.resources == {"gpu": 3, "memory": 2**30} and set(before.gpus) < set(after.gpus)
    with pytest.raises(Refused, match="old size stands"):
        client.resize("x", {"memory": "9Gi"})
    assert client.submit(asked).instances == (after,)
    assert client.get_host("h1").used == {"cpu": 0, "gpu": 3, "memory": 2**30}


@pytest.mark.parametrize(
    ("method", "path", "body", "field"),
    [
        *(
            ("POST", "requests", {"resources": {}, field: value}, field)
            for field in ("wait", "duration", "max_runtime", "ttl")
            for value in ("soon", -1, True, [1], "1e999")
        ),
        ("POST", "requests", {"resources": {}, "ttl": 0}, "ttl"),
        ("POST", "requests", {"resources": {}, "duration": "forever"}, "duration"),
        *(("POST", "requests", {"resources": {}, "priority": value}, "priority") for value in (1.5, "high", 2**31)),
        ("POST", "requests", {"resources": {}, "preemptible": "yes"}, "preemptible"),
        *(("PUT", "tenants/t", {"quota": {"cpu": value}}, "quota.cpu") for value in (-1, "lots", None)),
        *(("PUT", "tenants/t", {"weight": value}, "weight") for value in (0, -1, 0.0001, "2", True)),
        ("POST", "requests/x/resize", {"resources": {}}, "resources"),
        ("GET", "queue?cursor=x", None, "cursor"),
    ],
)
def test_bad_input_names_its_field(shared_cluster, method, path, body, field):
    reply = shared_cluster.call(method, f"/v1/{path}", body)
    assert (reply.status, reply.body["code"]) == (400, "invalid") and reply.body["detail"].startswith(field)


def test_the_commands(cluster, client, capsys, monkeypatch):
    monkeypatch.setenv("RINGYARD_URL", cluster.urls[0])

    def ringyard(line, status=0):
        assert run(line.split()) == status
        return "".join(capsys.readouterr())

    cluster.add(host("h1", 8))
    assert "quota cpu=4,gpu=1, uses" in ringyard("tenant default cpu=4 gpu=1")
    assert "weight 2.5, quota cpu=4," in ringyard("tenant default gpu=none --weight 2.5")
    ringyard("submit --id x --cpu 3 --ttl 10m")
    ringyard("submit --id y --cpu 3 --wait 1h --no-block")
    assert "has a quota of 4 cpu, uses 3" in ringyard("queue").splitlines()[1]
    assert ringyard("renew x") == "Renewed x for 10m.\n"
    assert "quota" in ringyard("resize x cpu=5", 1)
    assert "cpu=1" in ringyard("resize x cpu=1")
    assert client.wait("y", 30).state == "placed"
    assert json.loads(ringyard("tenants -o json"))["items"][0]["used"] == {"cpu": 4}
    assert "no lease" in ringyard("renew y", 2)


def test_every_answer_that_rests_on_an_eviction_names_it(cluster, client, capsys):
    cluster.add(host("h1", 1))
    assert client.submit(id="batch", tenant="lab", resources={"cpu": 1}, preemptible=True).evicts == ()
    urgent, victims = {"id": "urgent", "resources": {"cpu": 1}, "priority": 5}, (Victim(tenant="lab", id="batch"),)
    assert client.submit(urgent, dry_run=True).evicts == client.plan(urgent).evicts == victims
    found = client.explain(urgent)
    assert (found.detail, found.evicts) == ("It fits, by evicting 1 request.", victims)
    assert "1 of 2 fits, by evicting 1 request" in [each.text for each in client.explain(urgent, count=2).suggestions]
    flags = ["--id", "urgent", "--cpu", "1", "--priority", "5", "--url", cluster.urls[0]]
    for words, said in ((["plan"], "Would evict"), (["submit", "--dry-run"], "Would evict"), (["submit"], "Evicted")):
        assert run([*words, *flags]) == 0
        assert f"{said} batch (tenant lab)." in capsys.readouterr().out
    assert (client.submit(urgent).evicts, client.submit(urgent, dry_run=True).evicts) == (victims, ())


def test_submitting_an_id_that_has_ended_badly_fails(cluster, client, capsys):
    cluster.add(host("h1", 1))
    words = ["submit", "--id", "x", "--cpu", "1", "--max-runtime", "1s", "--url", cluster.urls[0]]
    assert run(words) == 0
    client.wait(client.get_request("x"), 30, state="placed")
    for more in ([], ["--dry-run"], ["-o", "json"]):
        assert run(words + more) == 1
        assert "x is expired" in capsys.readouterr().err
