import pytest

from ringyard.bridges.ledger import key_of
from ringyard.server.host_parser import parse_host
from tests.ringyard.bridges.harness import REQUIRED, PlannerHarness

APART = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "zone", "labelSelector": {}}]}}


@pytest.fixture
def harness():
    harness = PlannerHarness()
    for name in ("a", "b", "c"):
        harness.node(name, labels={"zone": name})
    return harness


def bound(plan):
    return {binding.pod.uid: binding.node for binding in plan.bindings}


def placed(harness, *nodes):
    (document,) = harness.plan().submissions
    return harness.store(document, *nodes)


def in_group(harness, *names, size=3, **fields):
    for name in names:
        harness.pod(name, labels={"ringyard/group": "g"}, notes={"ringyard/group-size": str(size)}, **fields)


def test_a_pod_is_submitted_bound_and_released_when_it_ends(harness):
    harness.pod("p", "2")
    request = placed(harness, "b")
    assert bound(harness.plan()) == {"p": "b"}
    assert harness.reserved("b") == {}
    assert not harness.review().bindings
    harness.pod("p", "2", nodeName="b", status={"phase": "Succeeded"})
    assert harness.plan().releases == [request]


def test_a_pod_that_is_being_deleted_keeps_its_room_until_it_is_gone(harness):
    harness.pod("p")
    request = placed(harness, "a")
    seat = {"ringyard/seat": harness.plan().bindings[0].seat}
    harness.pod("p", nodeName="a", notes=seat, metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})
    assert not harness.plan().releases
    harness.cluster.put_pod("p", None)
    assert harness.plan().releases == [request]


def test_gated_pods_and_those_of_other_schedulers_are_left_alone(harness):
    harness.pod("gated", schedulingGates=[{"name": "x"}])
    harness.pod("theirs", schedulerName="default-scheduler")
    plan = harness.plan()
    assert not plan.submissions and not plan.notices


def test_others_pods_are_counted_on_a_cordoned_node_that_they_overfill(harness):
    harness.node("a", unschedulable=True)
    harness.foreign("big", "a", "20")
    description = harness.plan().hosts["a@k"]
    assert description.labels["ringyard/taints"] != "none" and description.reserved == {"cpu": 8, "pods": 1}
    assert parse_host(description.document("a@k")).capacity["cpu"] == 0
    harness.cluster.put_pod("big", None)
    assert harness.plan().hosts["a@k"].reserved == {}


def test_what_a_pod_grows_by_or_keeps_after_a_release_is_reserved(harness):
    harness.pod("p", "2")
    request = placed(harness, "a")
    harness.pod("p", "5", nodeName="a", notes={"ringyard/seat": harness.plan().bindings[0].seat})
    assert harness.plan().hosts["a@k"].reserved == {"cpu": 3}
    harness.ledger.put(key_of(request), None)
    plan = harness.plan()
    assert plan.hosts["a@k"].reserved == {"cpu": 5, "pods": 1} and not plan.evictions


def test_a_pod_that_has_shrunk_gives_the_difference_back(harness):
    harness.pod("p", "2")
    request = placed(harness, "a")
    seated = {"nodeName": "a", "notes": {"ringyard/seat": harness.plan().bindings[0].seat}}
    still_large = {"containerStatuses": [{"name": "main", "allocatedResources": {"cpu": "2"}}]}
    harness.pod("p", "1", status=still_large, **seated)
    assert harness.plan().shrunk == []
    harness.pod("p", "1", **seated)
    assert harness.plan().shrunk == [(request, "p", {"cpu": 1})]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda harness: harness.foreign("rival", "a", "7"), "too little free cpu"),
        (lambda harness: harness.foreign("rival", "a", affinity=APART), "another pod's anti-affinity"),
        (lambda harness: harness.node("a", taints=[{"key": "x", "effect": "NoSchedule"}]), "a taint"),
        (lambda harness: harness.node("a", unschedulable=True), "a cordon"),
        (lambda harness: harness.cluster.put_node("a", None), "no longer a node"),
    ],
)
def test_a_change_after_the_placement_stops_the_binding(harness, change, cause):
    harness.pod("p", "2")
    request = placed(harness, "a")
    change(harness)
    plan = harness.plan()
    assert not plan.bindings and plan.releases == [request] and cause in plan.notices["p"]
    assert not harness.plan().submissions
    assert len(harness.review().submissions) == 1


def test_a_new_bridge_binds_what_was_placed_and_releases_what_has_gone(harness):
    for name in ("bound", "gone", "placed", "taken"):
        harness.pod(name)
    requests = {each["members"][0]["name"]: harness.store(each, "a") for each in harness.plan().submissions}
    harness.plan()
    harness.cluster.put_pod("gone", None)
    harness.cluster.unassume("placed")
    harness.pod("taken", nodeName="b")

    plan = harness.restarted().plan()

    assert bound(plan) == {"placed": "a"} and not plan.submissions
    assert plan.releases == [requests["gone"], requests["taken"]]
    assert plan.hosts["a@k"].reserved == {} and plan.hosts["b@k"].reserved == {"cpu": 1, "pods": 1}


def test_a_request_of_another_tenant_cannot_steer_a_pod(harness):
    harness.pod("p")
    request = harness.store(harness.plan().submissions[0] | {"tenant": "other"}, "a")
    plan = harness.plan()
    assert not plan.bindings and plan.releases == [request]


def test_pods_that_repel_each_other_go_at_once_to_different_nodes(harness):
    for name in "pqrs":
        harness.pod(name, affinity=APART)
    assert harness.schedule() == {"p": "a", "q": "b", "r": "c"}
    assert "3 by pod anti-affinity" in harness.review().notices["s"]


def test_of_two_that_repel_each_other_and_were_placed_together_the_older_is_bound(harness):
    for name in "pq":
        harness.pod(name, affinity=APART)
    for document in harness.plan().submissions:
        harness.store(document, "c")
    plan = harness.plan()
    assert bound(plan) == {"p": "c"} and "anti-affinity" in plan.notices["q"]


def test_a_backlog_goes_by_priority_then_age_a_few_at_a_time(harness):
    for name, year, priority in (("new", 2030, 0), ("old", 2020, 0), ("gone", 2010, 0), ("urgent", 2040, 5)):
        harness.pod(name, priority=priority, metadata={"creationTimestamp": f"{year}-01-01T00:00:00Z"})
    harness.pod("loner", affinity=APART, metadata={"creationTimestamp": "2025-01-01T00:00:00Z"})
    assert not harness.planner.plan(0).submissions
    harness.cluster.put_pod("gone", None)
    passes = [[each["members"][0]["name"] for each in harness.planner.plan(3).submissions] for _ in range(2)]
    assert passes == [["urgent", "old", "loner"], ["new"]] and not harness.planner.has_more


def test_a_waiting_request_keeps_its_place_until_its_rules_change(harness):
    harness.foreign("rival", "a")
    harness.pod("p", affinity=APART)
    request = placed(harness)
    assert "no room" in harness.plan().notices["p"]
    assert not harness.restarted().review().releases
    harness.node("d", "500m", labels={"zone": "d"}, taints=[{"key": "new", "effect": "NoSchedule"}])
    harness.foreign("another", "b")
    assert not harness.review().releases
    harness.cluster.put_pod("rival", None)
    assert harness.review().releases == [request]
    assert harness.passing(harness.plan().submissions[0]["members"][0]["where"]) == {"a", "c"}


def test_a_group_waits_for_all_its_pods_and_gives_room_back_pod_by_pod(harness):
    in_group(harness, "p", "q", affinity=APART)
    plan = harness.plan()
    assert not plan.submissions and plan.notices == dict.fromkeys("pq", "the group g has 2 of its 3 pods")
    in_group(harness, "r", affinity=APART)
    (document,) = harness.plan().submissions
    assert document["constraints"] == [{"type": "apart", "by": "zone", "members": ["p", "q", "r"], "soft": False}]
    request = harness.store(document, "a", "b", "c")
    assert bound(harness.plan()) == {"p": "a", "q": "b", "r": "c"}

    harness.cluster.put_pod("q", None)
    in_group(harness, "replacement", affinity=APART)
    plan = harness.plan()
    assert plan.shrunk == [(request, "q", {"cpu": 0, "pods": 0})] and not plan.releases
    assert harness.passing(plan.submissions[0]["members"][0]["where"]) == {"b"}


def test_a_group_binds_none_if_one_of_its_nodes_was_taken(harness):
    in_group(harness, "p", "q", "r")
    request = placed(harness, "a", "b", "c")
    harness.foreign("rival", "c", "8")
    plan = harness.plan()
    assert not plan.bindings and plan.releases == [request] and set(plan.notices) == set("pqr")
    assert harness.cluster.in_use["a"]["cpu"] == 0


def test_a_group_that_loses_a_pod_before_its_binding_binds_none(harness):
    in_group(harness, "p", "q", "r")
    request = placed(harness, "a", "b", "c")
    harness.cluster.put_pod("r", None)
    plan = harness.plan()
    assert not plan.bindings and plan.releases == [request]
    assert "2 of its 3" in harness.plan().notices["p"]


@pytest.mark.parametrize(("job", "requests"), [("this", 1), ("earlier", 0)])
def test_finished_pods_count_only_for_their_own_job(harness, job, requests):
    done = {"nodeName": "a", "status": {"phase": "Succeeded"}, "metadata": {"ownerReferences": [{"uid": job}]}}
    in_group(harness, "p", "q", **done)
    in_group(harness, "r", metadata={"ownerReferences": [{"uid": "this"}]})
    assert len(harness.plan().submissions) == requests


@pytest.mark.parametrize("size", ["", "three", "0", "501", "-1", "²"])
def test_a_group_without_a_usable_size_is_held(harness, size):
    in_group(harness, "p", size=size)
    assert "ringyard/group-size, a number from 1 to 500" in harness.plan().notices["p"]


def test_a_group_whose_pods_disagree_on_its_size_is_held(harness):
    in_group(harness, "p", size=2)
    in_group(harness, "q", size=1)
    assert "different values" in harness.plan().notices["p"]


def test_pods_take_the_instances_of_a_request_that_they_name_and_leave_with_it(harness):
    joining = {"ringyard/request": "test", "ringyard/member": "web"}
    for name, cpu in (("big", "3"), ("p", "2"), ("q", "2")):
        harness.pod(name, cpu, notes=joining)
    harness.pod("stranger", notes=joining, namespace="other")
    plan = harness.plan()
    assert not plan.submissions and "waiting until the request test is placed" in plan.notices["p"]

    request = harness.store({"id": "test", "members": [{"name": "web", "resources": {"cpu": 2}}]}, "b")
    plan = harness.plan()
    assert bound(plan) == {"p": "b"} and plan.hosts["b@k"].reserved == {"pods": 1}
    assert "more cpu" in plan.notices["big"] and "has a pod" in plan.notices["q"]
    assert not harness.restarted().plan().evictions

    harness.ledger.put(key_of(request), None)
    plan = harness.plan()
    assert [pod.uid for pod in plan.evictions] == ["p"] and plan.hosts["b@k"].reserved == {"cpu": 2, "pods": 1}
