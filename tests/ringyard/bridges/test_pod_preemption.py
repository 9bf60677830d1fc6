"""Priorities: whom a pod evicts, whose room it leaves alone, and when it goes ahead of a reservation."""

import msgspec
import pytest

from ringyard.bridges.kubernetes.objects import DisruptionBudget
from tests.ringyard.bridges.harness import REQUIRED, PlannerHarness

READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
LEAVING = {"deletionTimestamp": "2030-01-01T00:00:00Z"}
GROUP = {"labels": {"ringyard/group": "g"}, "notes": {"ringyard/group-size": "2"}}


@pytest.fixture
def harness():
    """Two full nodes."""
    harness = PlannerHarness()
    for node, priorities in (("a", (1, 2, 3, 4)), ("b", (0, 5, 6, 7))):
        harness.node(node, "4", labels={"name": node})
        for priority in priorities:
            harness.foreign(f"{node}{priority}", node, priority=priority, labels={"on": node}, status=READY)
    return harness


def evictions(harness, *names, **fields):
    """Queue such pods, and return each one's node and victims."""
    for name in names:
        harness.pod(name, **{"priority": 10} | fields)
    first = harness.plan()
    for document in first.submissions:
        harness.store(document)
    found = [each for plan in (first, harness.plan()) for nominations in plan.preemptions for each in nominations]
    return {pod.uid: (node, sorted(victim.uid for victim in victims)) for pod, node, victims in found}


def budget(harness, node, allowed):
    found = {"metadata": {"name": node, "namespace": "default"}, "spec": {"selector": {"matchLabels": {"on": node}}}}
    found["status"] = {"disruptionsAllowed": allowed}
    harness.cluster.budgets[node] = msgspec.convert(found, DisruptionBudget)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cpu": "1"}, {"p": ("b", ["b0"])}),
        ({"cpu": "2"}, {"p": ("a", ["a1", "a2"])}),
        ({"cpu": "2", "nodeSelector": {"name": "b"}}, {"p": ("b", ["b0", "b5"])}),
        ({"cpu": "2", "priority": 2}, {}),
        ({"cpu": "5"}, {}),
        ({"preemptionPolicy": "Never"}, {}),
    ],
)
def test_the_victims_are_the_fewest_of_the_lowest_priority(harness, fields, expected):
    assert evictions(harness, "p", **fields) == expected


def test_no_budget_is_exceeded_by_one_pod_or_by_several(harness):
    budget(harness, "a", 1)
    budget(harness, "b", 2)
    assert evictions(harness, "p", "q", cpu="2") == {"p": ("b", ["b0", "b5"])}


def test_two_pods_do_not_count_on_the_same_victims_and_neither_evicts_twice(harness):
    assert evictions(harness, "p", "q") == {"p": ("b", ["b0"]), "q": ("a", ["a1"])}
    harness.foreign("b0", "b", metadata=LEAVING)
    assert not harness.review().preemptions


def test_the_room_is_kept_from_replacements_until_the_pod_is_bound(harness):
    evictions(harness, "p", cpu="2")
    harness.cluster.put_pod("a1", None)
    assert harness.nodes_for() == {"b"}
    harness.cluster.put_pod("a2", None)
    (request,) = harness.ledger.requests.values()
    harness.store(
        {"id": request.id, "members": [{"name": "p", "resources": {"cpu": 2}}], "annotations": request.annotations}, "a"
    )
    assert [binding.node for binding in harness.plan().bindings] == ["a"]


def test_a_pod_evicts_one_that_it_may_not_be_beside(harness):
    harness.node("b", "9", labels={"name": "b"})
    harness.foreign("rival", "b", labels={"app": "x"})
    apart = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "name", "labelSelector": {"matchLabels": {"app": "x"}}}]}}
    assert evictions(harness, "p", affinity=apart, nodeSelector={"name": "b"}) == {"p": ("b", ["rival"])}


@pytest.mark.parametrize(("priority", "nodes"), [(10, ["a", "b"]), (5, [])])
def test_a_group_evicts_for_all_its_pods_or_for_none(harness, priority, nodes):
    found = evictions(harness, "p", "q", cpu="4", priority=priority, **GROUP)
    assert sorted(node for node, _ in found.values()) == nodes


def test_another_node_is_tried_if_ringyard_rules_out_the_first(harness):
    harness.pod("p", priority=10)
    harness.store(harness.plan().submissions[0])
    (nominations,) = harness.plan().preemptions
    harness.planner.abandon(nominations, nominations)
    assert [each.node for each in harness.review().preemptions[0]] == ["a"]


def test_room_that_another_scheduler_has_nominated_is_left_to_its_pod(harness):
    harness.cluster.put_pod("a1", None)
    nominated = {"nominatedNodeName": "a"}
    harness.pod("theirs", "3", schedulerName="default-scheduler", priority=10, status=nominated)
    assert harness.plan().hosts["a@k"].reserved["cpu"] == 4
    assert harness.nodes_for() == {"b"}
    harness.cluster.put_pod("theirs", None)
    assert harness.plan().hosts["a@k"].reserved["cpu"] == 3 and harness.nodes_for() == {"a", "b"}


def test_a_pod_that_never_preempts_keeps_its_priority_and_spares_preemptible_requests(harness):
    harness.store({"id": "vm", "resources": {"cpu": 1}}, "a", preemptible=True)
    harness.pod("p", priority=10, preemptionPolicy="Never")
    (document,) = harness.plan().submissions
    assert document["priority"] == 10 and harness.passing(document["members"][0]["where"]) == {"b"}


@pytest.mark.parametrize(("kind", "passes"), [("StatefulSet", True), ("DaemonSet", True), ("Job", False)])
def test_a_services_pod_goes_ahead_of_a_reservation(harness, kind, passes):
    harness.cluster.put_pod("a1", None)
    harness.pod("p", metadata={"ownerReferences": [{"kind": kind, "controller": True}]})
    harness.store(harness.plan().submissions[0], reasons={"reserved": 1})
    assert bool(harness.plan().releases) == passes
    assert [each["priority"] for each in harness.plan().submissions] == [1] * passes


def test_only_as_many_go_ahead_as_fit_and_only_while_they_do(harness):
    harness.cluster.put_pod("a1", None)
    for name in "pq":
        harness.pod(name, metadata={"ownerReferences": [{"kind": "ReplicaSet", "controller": True}]})
    first, _ = (harness.store(each, reasons={"reserved": 1}) for each in harness.plan().submissions)
    assert harness.plan().releases == [first]
    raised = harness.store(harness.plan().submissions[0])
    harness.foreign("rival", "a")
    assert raised.priority == 1 and harness.review().releases == [raised]
    assert harness.plan().submissions[0]["priority"] == 0


def test_so_does_the_replacement_in_a_running_group_but_not_a_new_group(harness):
    harness.node("c")
    for name in "pq":
        harness.pod(name, **GROUP)
    (document,) = harness.plan().submissions
    harness.store(document, reasons={"reserved": 1})
    assert not harness.review().releases
    harness.store(document, "c", "c")
    harness.plan()
    harness.cluster.put_pod("q", None)
    harness.pod("replacement", **GROUP)
    request = harness.store(harness.plan().submissions[0], reasons={"reserved": 1})
    assert harness.plan().releases == [request] and harness.plan().submissions[0]["priority"] == 1
