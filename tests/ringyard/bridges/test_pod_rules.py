"""A pod's rules as a `where`, judged by Ringyard's own selectors against the mirrored hosts."""

import pytest

from tests.ringyard.bridges.harness import PREFERRED, REQUIRED, PlannerHarness, container

WEB = {"app": "web"}


@pytest.fixture
def harness():
    harness = PlannerHarness()
    harness.node("a1", labels={"zone": "a", "generation": "3", "host": "rack-1", "role": ""})
    harness.node("a2", labels={"zone": "a", "generation": "5"})
    harness.node("b1", labels={"zone": "b", "ringyard/platform": "other"})
    harness.node("bare")
    return harness


def one_of(*terms):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}


def label(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


def by_zone(**more):
    return {"topologyKey": "zone", "labelSelector": {"matchLabels": WEB}, **more}


def repels(**more):
    return {"podAntiAffinity": {REQUIRED: [by_zone(**more)]}}


@pytest.mark.parametrize(
    ("terms", "nodes"),
    [
        ([label("zone", "In", "a")], "a1 a2"),
        ([label("zone", "NotIn", "a")], "b1 bare"),
        ([label("zone", "DoesNotExist")], "bare"),
        ([label("role", "In", "")], "a1"),
        ([label("role", "In", "", "x")], "a1"),
        ([label("generation", "Gt", "3")], "a2"),
        ([label("generation", "Lt", "+4")], "a1"),
        ([label("host", "Exists")], "a1"),
        ([label("ringyard/platform", "In", "other")], "b1"),
        ([label("zone", "In", "b", "x), zone in (a")], "b1"),
        ([label("zone", "In", "b"), label("generation", "Gt", "3")], "a2 b1"),
        ([label("zone", "In", "b"), label("zone", "In", "a"), {}], "a1 a2 b1"),
        ([label("zone", "Exists"), label("zone", "DoesNotExist")], "a1 a2 b1 bare"),
        ([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a2"]}]}], "a2"),
    ],
)
def test_required_node_affinity(harness, terms, nodes):
    assert harness.nodes_for(affinity=one_of(*terms)) == set(nodes.split())


@pytest.mark.parametrize("terms", [[], [{}], [label("zone", "SemverGt", "1")]])
def test_an_empty_or_unknown_term_matches_no_node(harness, terms):
    assert harness.nodes_for(affinity=one_of(*terms)) == "every node is ruled out: 4 by node affinity"


def test_the_selector_and_the_affinity_must_both_hold(harness):
    assert harness.nodes_for(nodeSelector={"zone": "a"}, affinity=one_of(label("generation", "NotIn", "3"))) == {"a2"}


@pytest.mark.parametrize(
    ("tolerations", "nodes"),
    [
        ([], "b1 bare"),
        ([{"key": "gpu", "value": "yes"}], "a1 b1 bare"),
        ([{"key": "gpu", "value": "no"}], "b1 bare"),
        ([{"key": "gpu", "operator": "Exists", "effect": "NoExecute"}], "b1 bare"),
        ([{"key": "gpu", "operator": "Exists"}, {"key": "sick", "operator": "Exists"}], "a1 a2 b1 bare"),
        ([{"operator": "Exists"}], "a1 a2 b1 bare"),
    ],
)
def test_every_hard_taint_needs_a_toleration(harness, tolerations, nodes):
    gpu = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}
    harness.node("a1", taints=[gpu])
    harness.node("a2", taints=[gpu, {"key": "sick", "effect": "NoExecute"}])
    harness.node("b1", taints=[{"key": "old", "effect": "PreferNoSchedule"}])
    assert harness.nodes_for(tolerations=tolerations) == set(nodes.split())


def test_a_taint_that_comes_later_keeps_a_waiting_request_off(harness):
    harness.pod("p")
    where = harness.plan().submissions[0]["members"][0]["where"]
    harness.node("a1", taints=[{"key": "new", "effect": "NoSchedule"}])
    assert harness.passing(where) == {"a2", "b1", "bare"}


def test_anti_affinity_counts_the_pods_of_other_schedulers_in_the_namespaces_meant(harness):
    harness.foreign("here", "a1", labels=WEB)
    harness.foreign("there", "b1", labels=WEB, namespace="shop")
    harness.cluster.namespaces["shop"] = {"team": "retail"}
    assert harness.nodes_for(affinity=repels()) == {"b1", "bare"}
    assert harness.nodes_for(affinity=repels(namespaces=["shop"])) == {"a1", "a2", "bare"}
    assert harness.nodes_for(affinity=repels(namespaceSelector={"matchLabels": {"team": "retail"}})) == {
        "a1",
        "a2",
        "bare",
    }
    assert harness.nodes_for(affinity=repels(namespaceSelector={})) == {"bare"}


def test_the_anti_affinity_of_a_running_pod_keeps_newcomers_off(harness):
    harness.foreign("loner", "a1", affinity=repels())
    harness.foreign("far", "b1", affinity=repels(namespaces=["shop"]), namespace="other")
    assert harness.nodes_for(labels=WEB) == {"b1", "bare"}
    assert harness.nodes_for(labels=WEB, namespace="shop") == {"a1", "a2", "bare"}
    assert len(harness.nodes_for()) == 4


def test_pod_affinity_lets_only_the_first_of_its_kind_go_anywhere(harness):
    near = {"podAffinity": {REQUIRED: [by_zone()]}}
    assert harness.nodes_for(affinity=near) == "every node is ruled out: 4 by pod affinity"
    assert harness.nodes_for(affinity=near, labels=WEB) == {"a1", "a2", "b1"}
    harness.foreign("first", "a2", labels=WEB)
    assert harness.nodes_for(affinity=near, labels=WEB) == {"a1", "a2"}


def test_topology_spread(harness):
    def nodes(labels=WEB, selector=None, **more):
        return harness.nodes_for(
            labels=labels, topologySpreadConstraints=[by_zone(**more)], nodeSelector=selector or {}
        )

    harness.foreign("one", "a1", labels=WEB | {"revision": "1"})
    harness.foreign("leaving", "b1", labels=WEB, metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})
    assert nodes() == {"b1"}
    assert nodes(maxSkew=2) == nodes(labels={}) == {"a1", "a2", "b1"}
    assert nodes(labels=WEB | {"revision": "2"}, matchLabelKeys=["revision"]) == {"a1", "a2", "b1"}
    assert nodes(selector={"zone": "a"}) == {"a1", "a2"}
    assert "2 by topology spread" in nodes(selector={"zone": "a"}, nodeAffinityPolicy="Ignore")
    assert "2 by topology spread" in nodes(selector={"zone": "a"}, minDomains=2)
    harness.node("b1", labels={"zone": "b"}, taints=[{"key": "sick", "effect": "NoSchedule"}])
    assert "2 by topology spread" in nodes()
    assert nodes(nodeTaintsPolicy="Honor") == {"a1", "a2"}


def test_a_host_port_is_given_once(harness):
    def listening(**port):
        return [container(ports=[{"hostPort": 80, **port}])]

    harness.foreign("any", "a1", containers=listening())
    harness.foreign("one", "a2", containers=listening(hostIP="192.0.2.1"))
    assert harness.nodes_for(containers=listening()) == {"b1", "bare"}
    assert harness.nodes_for(containers=listening(hostIP="192.0.2.2")) == {"a2", "b1", "bare"}
    assert len(harness.nodes_for(containers=listening(protocol="UDP"))) == 4


def test_soft_rules_become_wishes(harness):
    harness.foreign("one", "a1", labels=WEB)
    apart = {"podAntiAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": by_zone()}]}}
    assert len(harness.nodes_for(affinity=apart)) == 4
    assert harness.nodes_for("prefer", affinity=apart) == {"b1"}
    newer = {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": label("generation", "Gt", "3")}]}}
    assert harness.nodes_for("prefer", affinity=newer) == {"a2"}
    harness.node("a1", taints=[{"key": "old", "effect": "PreferNoSchedule"}])
    assert harness.nodes_for("prefer") == {"a2", "b1", "bare"}


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "c"}}]}, "claim c does not exist"),
        ({"volumes": [{"name": "scratch", "ephemeral": {}}]}, "claim probe-scratch does not exist"),
        ({"volumes": [{"name": "empty", "emptyDir": {}}, {"name": "lun", "iscsi": {}}]}, "volume lun"),
        ({"resourceClaims": [{"name": "gpu"}]}, "resourceClaims"),
        ({"workloadRef": {"name": "w"}}, "ringyard/group"),
    ],
)
def test_a_rule_that_cannot_be_judged_holds_the_pod(harness, spec, named):
    assert named in harness.nodes_for(**spec)
