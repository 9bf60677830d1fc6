"""Cordons with reasons, cordons of single GPUs, and label edits: through the command line and the API."""

import pytest

from tests.support.cluster import host


def shown(cluster, name):
    return cluster.ok("GET", f"/v1/hosts/{name}")


def test_a_cordon_keeps_its_reason_until_the_host_is_ready(cluster, ringyard):
    cluster.add(host("h1"))
    assert ringyard("cordon", "h1", "--reason", "the fan").status == 0
    cordon = shown(cluster, "h1")["cordon"]
    assert (cordon["reason"], cordon["by"]) == ("the fan", "")
    assert "the fan (since " in ringyard("hosts").out

    cluster.add(host("h1", labels={"new": "label"}))
    ringyard("cordon", "h1", "--reason", "the fan")
    ringyard("drain", "h1")
    assert shown(cluster, "h1")["cordon"] == cordon
    ringyard("drain", "h1", "--reason", "the board")
    assert shown(cluster, "h1")["cordon"]["reason"] == "the board"
    ringyard("uncordon", "h1")
    assert shown(cluster, "h1")["cordon"] is None


def test_a_cordoned_gpu_keeps_its_work_and_takes_no_more(cluster, ringyard):
    def gpus(id, amount, **more):
        reply = cluster.call("POST", "/v1/requests", {"id": id, "resources": {"gpu": amount}, **more})
        return reply.body.get("code") or sorted(each["gpus"] for each in reply.body["instances"])

    cluster.add(host("g", gpu=4))
    assert gpus("old", 0.5) == [[0]]
    assert ringyard("cordon", "g", "--gpu", 0, "--gpu", 2, "--reason", "ECC").out == (
        "Host g is ready, with GPU 0, 2 cordoned.\n"
    )
    cluster.add(host("g", gpu=4, labels={"described": "anew"}))
    assert [(each["gpu"], each["reason"]) for each in shown(cluster, "g")["gpu_cordons"]] == [(0, "ECC"), (2, "ECC")]
    assert gpus("three", 3) == "no_room"
    assert gpus("pair", 1, count=2, constraints=[{"type": "together", "by": "host"}]) == [[1], [3]]
    assert gpus("half", 0.5) == "no_room"

    def resize(**resources):
        return cluster.call("POST", "/v1/requests/old/resize", {"resources": resources}).status

    assert (resize(gpu=0.75), resize(cpu=1), resize(gpu=0.25)) == (409, 200, 200)
    ringyard("uncordon", "g")
    assert gpus("whole", 1) == "no_room"
    ringyard("uncordon", "g", "--gpu", 2)
    assert gpus("whole", 1) == [[2]]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"gpus": [2]}, "its GPUs are 0 to 1"),
        ({"gpus": []}, "empty"),
        ({"gpus": [0.5]}, "0.5 is not"),
        ({"reason": "x" * 301}, "limit of 300"),
        ({"reason": "a\x1b[2J"}, "control character"),
    ],
)
def test_a_bad_cordon_changes_nothing(cluster, body, cause):
    cluster.add(host("g", gpu=2))
    before, reply = shown(cluster, "g"), cluster.call("POST", "/v1/hosts/g/cordon", body)
    assert reply.status == 400 and cause in reply.body["detail"]
    assert shown(cluster, "g") == before


def test_labels_are_set_and_removed_by_name_or_by_selector(cluster, ringyard):
    cluster.add(*(host(f"h{n}", labels={"rack": f"r{n // 2}", "spot": ""}) for n in range(3)))
    assert ringyard("label", "h0", "note=a=b-", "spot-", "absent-").status == 0
    assert ringyard("label", "-l", "rack=r0", "block=b1").status == 0
    assert [shown(cluster, f"h{n}")["labels"] for n in range(3)] == [
        {"block": "b1", "note": "a=b-", "rack": "r0"},
        {"block": "b1", "rack": "r0", "spot": ""},
        {"rack": "r1", "spot": ""},
    ]


def test_each_selector_of_a_command_must_hold(cluster, ringyard):
    cluster.add(host("a", 2, labels={"zone": "a"}), host("b", 8, labels={"zone": "b"}), host("c", 8))
    assert ringyard("cordon", "-l", "zone=a or zone=b", "-l", "resource:cpu>=4").out == "Host b is cordoned.\n"


def test_a_bad_label_command_changes_no_host(cluster, ringyard):
    cluster.add(host("h1"))
    before = shown(cluster, "h1")
    for words, cause in (
        (["h1"], "KEY=VALUE"),
        (["h1", "a=1", "a-"], "twice"),
        (["h1", "a=1", "b"], "neither"),
        (["h1", "h2", "a=1"], "no host h2"),
        (["h1", "host=other"], "always the host's name"),
        (["a=1"], "either hosts' names"),
    ):
        done = ringyard("label", *words)
        assert done.status and cause in done.err
    assert shown(cluster, "h1") == before
