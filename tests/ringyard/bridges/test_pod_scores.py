"""Where pods go among the nodes that their hard rules allow, and what groups ask for."""

from collections import Counter

import pytest

from ringyard.bridges.kubernetes.nodes import demand
from tests.ringyard.bridges.harness import PREFERRED, REQUIRED, PlannerHarness, container, make_pod, stored

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
REPLICA = {"ownerReferences": [{"uid": "web", "kind": "ReplicaSet", "controller": True}]}
WEB = {"app": "web"}


@pytest.fixture
def harness():
    harness = PlannerHarness()
    for name in "abc":
        harness.node(name, "64", labels={HOST: name, f"is-{name}": "yes"}, devices={"nvidia.com/gpu": "8"})
    return harness


def web_by(key, **more):
    return {"topologyKey": key, "labelSelector": {"matchLabels": WEB}, **more}


def has(key):
    return {"matchExpressions": [{"key": key, "operator": "Exists"}]}


def with_gpus(count):
    return [container(requests={"nvidia.com/gpu": str(count)})]


def spread_of(harness, count, prefix="p", **fields):
    for number in range(count):
        harness.pod(f"{prefix}{number}", **{"labels": WEB} | fields)
    return sorted(Counter(harness.schedule().values()).values())


def in_group(name, size, **notes):
    return {"labels": WEB | {"ringyard/group": name}, "notes": {"ringyard/group-size": str(size), **notes}}


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"metadata": REPLICA}, [2, 2, 2]),
        ({"metadata": REPLICA, "containers": with_gpus(1)}, [6]),
        ({"affinity": {"podAntiAffinity": {PREFERRED: [{"podAffinityTerm": web_by(HOST)}]}}}, [2, 2, 2]),
        ({"affinity": {"podAffinity": {PREFERRED: [{"podAffinityTerm": web_by(HOST)}]}}}, [6]),
        ({"topologySpreadConstraints": [web_by(HOST, whenUnsatisfiable="ScheduleAnyway", maxSkew=4)]}, [2, 2, 2]),
        ({"topologySpreadConstraints": [web_by(HOST)]}, [2, 2, 2]),
    ],
)
def test_six_pods_are_placed_in_one_pass(harness, fields, counts):
    harness.foreign("load", "a", "30")
    assert spread_of(harness, 6, **fields) == counts


def test_replicas_spread_over_zones_too(harness):
    for name, zone in zip("abcd", "xxxy", strict=True):
        harness.node(name, labels={ZONE: zone})
    for name in "pq":
        harness.pod(name, metadata=REPLICA)
    assert "d" in harness.schedule().values()


def test_terms_count_by_their_weights(harness):
    terms = [{"weight": weight, "preference": has(key)} for key, weight in (("is-b", 10), ("is-b", 10), ("is-c", 30))]
    assert harness.nodes_for("prefer", affinity={"nodeAffinity": {PREFERRED: terms}}) == {"c"}


def test_the_preferred_terms_of_a_running_pod_count_for_a_newcomer(harness):
    harness.foreign("host", "b", affinity={"podAffinity": {PREFERRED: [{"podAffinityTerm": web_by(HOST)}]}})
    assert harness.nodes_for("prefer", labels=WEB) == {"b"}


def test_a_node_that_ringyard_would_not_use_is_not_suggested_again(harness):
    harness.pod("p", metadata=REPLICA, affinity={"nodeAffinity": {PREFERRED: [{"preference": has("is-a")}]}})
    harness.store(harness.plan().submissions[0], "b")
    harness.plan()
    assert harness.nodes_for("prefer", metadata=REPLICA) == {"c"}


def test_groups_and_pods_with_gpus_pack_and_others_spread(harness):
    harness.pod("gpu", containers=with_gpus(1))
    harness.pod("member", **in_group("g", 1))
    harness.pod("plain")
    assert [each["strategy"] for each in harness.plan().submissions] == ["pack", "pack", "spread"]


def test_a_vendors_devices_count_as_gpu_and_keep_their_name(harness):
    assert demand(make_pod("p", containers=with_gpus(8))) == {"cpu": 1, "gpu": 8, "nvidia.com/gpu": 8, "pods": 1}
    assert harness.plan().hosts["a@k"].resources["gpu"] == 8


def test_a_cordon_keeps_off_only_the_pods_that_do_not_tolerate_it(harness):
    harness.node("a", unschedulable=True)
    assert harness.nodes_for() == {"b", "c"}
    tolerations = [{"key": "node.kubernetes.io/unschedulable", "operator": "Exists", "effect": "NoSchedule"}]
    assert harness.nodes_for(tolerations=tolerations) == {"a", "b", "c"}


def test_a_group_levels_a_spread_that_also_counts_other_pods(harness):
    harness.cluster.put_node("c", None)
    for number in range(3):
        harness.foreign(f"first{number}", "a", labels=WEB)
    assert spread_of(harness, 3, topologySpreadConstraints=[web_by(HOST)], **in_group("second", 3)) == [3]


@pytest.mark.parametrize("terms", [2, 150])
def test_a_large_group_with_several_node_selector_terms_is_one_request(terms):
    harness = PlannerHarness()
    for number in range(200):
        harness.node(
            f"node-{number}.with-a-name-as-long-as-in-the-largest-clouds",
            labels={f"pool-{number % (2 * terms)}": "yes"},
        )
    either = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [has(f"pool-{number}") for number in range(terms)]}}}
    for number in range(64):
        harness.pod(f"p{number}", affinity=either, **in_group("g", 64))
    (document,) = harness.plan().submissions
    member = document["members"][0]
    assert len(stored(document).members) == 64 and len(str(document)) < 100_000
    assert len(harness.passing(member.get("prefer", member["where"]))) == (100 if terms == 2 else 1)


def test_a_group_asks_for_topology_and_its_replacement_stays_within_it(harness):
    for name, block in zip("abc", "xxy", strict=True):
        harness.node(name, labels={"block": block})
    topology = {"ringyard/required-topology": "block", "ringyard/preferred-topology": "rack, host"}
    for name in "pq":
        harness.pod(name, **in_group("g", 2, **topology))
    (document,) = harness.plan().submissions
    assert document["constraints"] == [
        {"type": "together", "by": "block"},
        {"type": "together", "by": ["rack", "node/host"], "soft": True},
    ]
    harness.store(document, "a", "b")
    assert len(harness.plan().bindings) == 2
    harness.cluster.put_pod("q", None)
    assert harness.nodes_for(**in_group("g", 2, **topology)) == {"a", "b"}
