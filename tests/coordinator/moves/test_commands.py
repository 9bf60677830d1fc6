"""drain, defrag and move from the command line, against real replicas; and what the routes make of bad input."""

import json
import shlex

import pytest

from ringyard import Client
from ringyard.cli.main import run
from tests.support.cluster import host
from tests.support.door import running_door
from tests.support.waiting import eventually


@pytest.fixture
def ringyard(cluster, capfd, monkeypatch):
    monkeypatch.setenv("RINGYARD_URL", ",".join(cluster.urls))
    return lambda *words: (run(list(map(str, words))), "".join(capfd.readouterr()))


def hosts_of(cluster, id):
    return [instance["host"] for instance in cluster.read(id).body["instances"]]


def used(cluster):
    return {each["name"]: each["used"]["cpu"] for each in cluster.items("hosts") if each["used"]["cpu"]}


def test_a_drain_shows_its_plan_and_lets_the_mover_decide(cluster, ringyard, tmp_path, monkeypatch):
    cluster.add(host("a"))
    cluster.submit("web", 2, count=2)
    cluster.submit("bound", where={"host": "a"})
    cluster.add(host("b"))
    seen = shlex.quote(str(tmp_path / "seen"))

    status, said = ringyard("drain", "a", "--dry-run")
    assert (
        status == 1 and "1 web default main/1 a b" in " ".join(said.split()) and "bound: 1 instance not moved" in said
    )
    assert cluster.ok("GET", "/v1/hosts/a")["state"] == "ready"
    cluster.release("bound")

    status, said = ringyard("drain", "a", "--exec", "exit 3")
    assert (status, used(cluster)) == (1, {"a": 4}) and "web: aborted: the command ended with status 3" in said

    assert (ringyard("drain", "a")[0], used(cluster)) == (0, {"a": 4, "b": 4})
    assert ringyard("requests")[1].split()[-2:] == ["a", "b"]

    script = (
        f'echo "$RINGYARD_MOVE_ID $RINGYARD_MOVE_INSTANCES $RINGYARD_MOVE_TO$RINGYARD_TOKEN" > {seen}; cat >> {seen}'
    )
    monkeypatch.setenv("RINGYARD_TOKEN", "not-for-the-command")
    status, said = ringyard("drain", "a", "--exec", script, "-o", "json")
    assert (status, used(cluster)) == (0, {"b": 4}) and json.loads(said)["results"][0]["outcome"] == "confirmed"
    variables, document = (tmp_path / "seen").read_text().splitlines()
    assert variables == "web main/0 main/1 b b" and len(json.loads(document)["moves"]) == 2
    assert ringyard("uncordon", "a") == (0, "Host a is ready.\n")


def test_defrag_changes_nothing_until_told_to(cluster, ringyard, tmp_path):
    cluster.add(host("a", 4), host("b", 4))
    cluster.submit("web", count=2)
    assert ringyard("move", "web", "--instance", "main/1")[0] == ringyard("move", "web", "--abort")[0] == 0
    assert ringyard("move", "web", "--confirm") == (1, "ringyard: request web has no move under way\n")
    assert ringyard("move", "web", "--instance", "1", "--confirm")[0] == 0
    (tmp_path / "big.json").write_text('{"resources": {"cpu": 4}}')

    status, said = ringyard("defrag")
    assert status == 0 and "1 move would free 1 host" in said and used(cluster) == {"a": 1, "b": 1}
    assert ringyard("defrag", "--hosts", 2)[0] == 1
    assert ringyard("defrag", "--admit", tmp_path / "big.json", "--confirm")[0] == 0
    assert cluster.submit("big", 4).status == 201


def test_hosts_are_cordoned_by_name_or_by_label_and_a_slip_changes_none(cluster, ringyard):
    cluster.add(host("h2", labels={"rack": "a"}), host("h10", labels={"rack": "a"}), host("other"))
    assert ringyard("cordon", "other", "absent")[0] == ringyard("cordon", "-l", "rack=b")[0] == 1
    assert ringyard("cordon")[0] == ringyard("cordon", "h2", "-l", "rack=a")[0] == 2
    assert ringyard("cordon", "-l", "rack=a") == (0, "Host h2 is cordoned.\nHost h10 is cordoned.\n")
    assert cluster.ok("GET", "/v1/hosts/other")["state"] == "ready"
    hosts = json.loads(ringyard("uncordon", "h10", "h2", "-o", "json")[1])["items"]
    assert [(each["name"], each["state"]) for each in hosts] == [("h10", "ready"), ("h2", "ready")]


def test_the_advice_after_a_claim_works_as_it_stands(cluster, ringyard):
    cluster.add(host("a"))
    cluster.submit("web", tenant="shop")
    cluster.add(host("b"))
    said = ringyard("drain", "a")[1]
    assert "web (tenant shop): claimed" in said
    assert (ringyard(*said.split("`")[1].split()[1:])[0], used(cluster)) == (0, {"b": 1})


def test_a_drain_whose_steps_are_always_refused_gives_up(cluster, ringyard, monkeypatch):
    cluster.add(host("a"))
    cluster.submit("web")
    cluster.add(host("b"))
    monkeypatch.setattr(Client, "move", lambda client, step, move=Client.move: move(client, step.id, target="a"))
    status, said = ringyard("drain", "a", "--confirm")
    assert (status, said.count("web: refused")) == (1, 3)


def test_work_leaves_a_host_whose_heartbeats_stop(cluster, ringyard):
    cluster.add(host("a"))
    cluster.submit("web", reschedule=True)
    cluster.add(host("b"))
    with Client(cluster.urls) as client:
        client.heartbeat("a", grace="1s")
        eventually(lambda: hosts_of(cluster, "web") == ["b"])
        assert ringyard("cordon", "a") == (0, "Host a is lost, and cordoned once it is back.\n")
        client.stop_heartbeats("a")
        assert (client.get_host("a").state, client.get_host("a").grace) == ("cordoned", None)


MOVE = "/v1/requests/web/move"
BAD_CALLS = [
    ("/v1/hosts/a/heartbeat", {"grace": 0}, 400, "grace: must be from 1"),
    ("/v1/hosts/a/heartbeat", {"grace": "soon"}, 400, "grace: "),
    ("/v1/hosts/absent/heartbeat", None, 404, "no host absent"),
    ("/v1/hosts/absent/drain?dry_run", None, 404, "no host absent"),
    ("/v1/hosts/a/drain", {"dry_run": True}, 400, "unknown field"),
    ("/v1/hosts/a/drain?budget=1h", None, 400, "budget: "),
    (MOVE, {"moves": []}, 400, "moves: "),
    (MOVE, {"moves": [{"index": 2}]}, 409, "moves[0].index: main has the instances 0 to 1"),
    (MOVE, {"moves": [{"index": 0.5}]}, 400, "moves[0].index: "),
    (MOVE, {"moves": [{"member": "mian", "index": 0}]}, 400, "moves[0].member: "),
    (MOVE, {"moves": [{"index": 0}, {"index": 0}]}, 400, "listed twice"),
    (MOVE, {"moves": [{"index": 0, "target": "b"}, {"index": 1}]}, 400, "every instance, or for none"),
    (MOVE, {"source": "b"}, 409, "no instance on b"),
    (MOVE, {"target": "a"}, 409, "no instance that is not on a"),
    (MOVE, {"target": "absent"}, 404, "no host absent"),
    (MOVE, None, 409, "no other host has room"),
    (f"{MOVE}?uid=other", None, 404, "with the uid other"),
    (f"{MOVE}/confirm", None, 409, "no move under way"),
    (f"{MOVE}/abort", {"moves": [{"index": 0}]}, 400, "moves[0].target: "),
    ("/v1/defrag", {"hosts": 0}, 400, "hosts: "),
    ("/v1/defrag", {"admit": 7}, 400, "admit: "),
    ("/v1/defrag", {"admit": "web"}, 400, "is placed, not pending"),
    ("/v1/defrag", {"admit": {"resources": {"cpu": 1}}, "hosts": 1}, 400, "one goal or the other"),
]


async def test_bad_input_names_its_cause_and_changes_nothing(tmp_path):
    async with running_door(tmp_path) as door:
        await door.rig.add(host("a"))
        await door.rig.submit("web", count=2)
        before = (await door.call("GET", "/v1/hosts")).body
        for path, body, status, cause in BAD_CALLS:
            reply = await door.call("POST", path, body)
            assert reply.status == status and cause in reply.body["detail"], (path, body, reply.body)
        assert (await door.call("GET", "/v1/hosts")).body == before


def test_defrag_worsens_a_wish_only_when_asked_to(cluster, ringyard):
    cluster.add(host("a"), host("b"))
    cluster.submit("web", count=2, constraints=[{"type": "apart", "by": "host", "soft": True}])
    status, said = ringyard("defrag", "--confirm")
    assert (status, sorted(hosts_of(cluster, "web"))) == (0, ["a", "b"]) and "--worsen-wishes allows" in said
    status, said = ringyard("defrag", "--confirm", "--worsen-wishes")
    assert (status, len(set(hosts_of(cluster, "web")))) == (0, 1) and "worsens soft apart by host" in said


def test_a_rack_is_drained_by_its_label_with_its_groups(cluster, ringyard):
    cluster.add(host("a1", labels={"rack": "a"}))
    for id in ("app", "cache"):
        cluster.submit(id, constraints=[{"type": "together", "by": "host", "group": "pair"}])
    cluster.add(host("a2", labels={"rack": "a"}), host("b1", labels={"rack": "b"}))
    assert ringyard("drain")[0] == 2 and ringyard("drain", "-l", "rack=c")[0] != 0

    status, said = ringyard("drain", "-l", "rack=a", "--confirm")
    assert status == 0 and "Host a2 is empty" in said and used(cluster) == {"b1": 2}


def test_audit_and_doctor_name_a_broken_rule_and_defrag_restores_it(cluster, ringyard):
    cluster.add(host("a") | {"labels": {"disk": "ssd"}})
    cluster.submit("db", where="disk=ssd")
    cluster.add(host("a"), host("b") | {"labels": {"disk": "ssd"}})
    status, said = ringyard("audit")
    assert status == 0 and "request default/db breaks 'where disk=ssd': on a" in said
    assert "default/db" in ringyard("doctor")[1]
    with Client(cluster.urls) as client:
        assert [(each.id, each.wish) for each in client.misplaced().items] == [("db", False)]
    assert (ringyard("defrag", "--restore", "--confirm")[0], hosts_of(cluster, "db")) == (0, ["b"])
    assert "keeps its rules and wishes" in ringyard("defrag", "--restore")[1]
