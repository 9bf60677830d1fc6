import pytest

from ringyard.bridges.hosts import CORDONED
from ringyard.bridges.ledger import key_of
from ringyard.server.host_parser import parse_host
from tests.ringyard.bridges.yard import REQUIRED, Yard

APART = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "zone", "labelSelector": {}}]}}


@pytest.fixture
def yard():
    yard = Yard()
    for name in ("a", "b", "c"):
        yard.node(name, labels={"zone": name})
    return yard


def bound(plan):
    return {binding.pod.uid: binding.node for binding in plan.bindings}


def placed(yard, *nodes):
    (document,) = yard.plan().submissions
    return yard.store(document, *nodes)


def in_group(yard, *names, size=3, **fields):
    for name in names:
        yard.pod(name, labels={"ringyard/group": "g"}, notes={"ringyard/group-size": str(size)}, **fields)


def test_a_pod_is_submitted_bound_and_released_when_it_ends(yard):
    yard.pod("p", "2")
    request = placed(yard, "b")
    assert bound(yard.plan()) == {"p": "b"}
    assert yard.reserved("b") == {}
    assert not yard.review().bindings
    yard.pod("p", "2", nodeName="b", status={"phase": "Succeeded"})
    assert yard.plan().releases == [request]


def test_a_pod_that_is_being_deleted_keeps_its_room_until_it_is_gone(yard):
    yard.pod("p")
    request = placed(yard, "a")
    seat = {"ringyard/seat": yard.plan().bindings[0].seat}
    yard.pod("p", nodeName="a", notes=seat, metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})
    assert not yard.plan().releases
    yard.cluster.put_pod("p", None)
    assert yard.plan().releases == [request]


def test_gated_pods_and_those_of_other_schedulers_are_left_alone(yard):
    yard.pod("gated", schedulingGates=[{"name": "x"}])
    yard.pod("theirs", schedulerName="default-scheduler")
    plan = yard.plan()
    assert not plan.submissions and not plan.notices


def test_others_pods_are_counted_on_a_cordoned_node_that_they_overfill(yard):
    yard.node("a", unschedulable=True)
    yard.foreign("big", "a", "20")
    description = yard.plan().hosts["a@k"]
    assert description.labels[CORDONED] and description.reserved == {"cpu": 8, "pods": 1}
    assert parse_host(description.document("a@k")).capacity["cpu"] == 0
    yard.cluster.put_pod("big", None)
    assert yard.plan().hosts["a@k"].reserved == {}


def test_what_a_pod_grows_by_or_keeps_after_a_release_is_reserved(yard):
    yard.pod("p", "2")
    request = placed(yard, "a")
    yard.pod("p", "5", nodeName="a", notes={"ringyard/seat": yard.plan().bindings[0].seat})
    assert yard.plan().hosts["a@k"].reserved == {"cpu": 3}
    yard.ledger.put(key_of(request), None)
    plan = yard.plan()
    assert plan.hosts["a@k"].reserved == {"cpu": 5, "pods": 1} and not plan.evictions


def test_a_pod_that_has_shrunk_gives_the_difference_back(yard):
    yard.pod("p", "2")
    request = placed(yard, "a")
    seated = {"nodeName": "a", "notes": {"ringyard/seat": yard.plan().bindings[0].seat}}
    still_large = {"containerStatuses": [{"name": "main", "allocatedResources": {"cpu": "2"}}]}
    yard.pod("p", "1", status=still_large, **seated)
    assert yard.plan().shrunk == []
    yard.pod("p", "1", **seated)
    assert yard.plan().shrunk == [(request, "p", {"cpu": 1})]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda yard: yard.foreign("rival", "a", "7"), "too little free cpu"),
        (lambda yard: yard.foreign("rival", "a", affinity=APART), "another pod's anti-affinity"),
        (lambda yard: yard.node("a", taints=[{"key": "x", "effect": "NoSchedule"}]), "a taint"),
        (lambda yard: yard.node("a", unschedulable=True), "a cordon"),
        (lambda yard: yard.cluster.put_node("a", None), "no longer a node"),
    ],
)
def test_a_change_after_the_placement_stops_the_binding(yard, change, cause):
    yard.pod("p", "2")
    request = placed(yard, "a")
    change(yard)
    plan = yard.plan()
    assert not plan.bindings and plan.releases == [request] and cause in plan.notices["p"]
    assert not yard.plan().submissions
    assert len(yard.review().submissions) == 1


def test_a_new_bridge_binds_what_was_placed_and_releases_what_has_gone(yard):
    for name in ("bound", "gone", "placed", "taken"):
        yard.pod(name)
    requests = {each["members"][0]["name"]: yard.store(each, "a") for each in yard.plan().submissions}
    yard.plan()
    yard.cluster.put_pod("gone", None)
    yard.cluster.unassume("placed")
    yard.pod("taken", nodeName="b")

    plan = yard.restarted().plan()

    assert bound(plan) == {"placed": "a"} and not plan.submissions
    assert plan.releases == [requests["gone"], requests["taken"]]
    assert plan.hosts["a@k"].reserved == {} and plan.hosts["b@k"].reserved == {"cpu": 1, "pods": 1}


def test_a_request_of_another_tenant_cannot_steer_a_pod(yard):
    yard.pod("p")
    request = yard.store(yard.plan().submissions[0] | {"tenant": "other"}, "a")
    plan = yard.plan()
    assert not plan.bindings and plan.releases == [request]


def test_pods_that_repel_each_other_go_one_at_a_time(yard):
    for name in ("p", "q"):
        yard.pod(name, affinity=APART)
    placed(yard, "b")
    plan = yard.plan()
    assert bound(plan) == {"p": "b"}
    assert yard.passing(plan.submissions[0]["members"][0]["where"]) == {"a", "c"}


def test_a_backlog_goes_by_priority_then_age_a_few_at_a_time(yard):
    for name, year, priority in (("new", 2030, 0), ("old", 2020, 0), ("gone", 2010, 0), ("urgent", 2040, 5)):
        yard.pod(name, priority=priority, metadata={"creationTimestamp": f"{year}-01-01T00:00:00Z"})
    yard.pod("loner", affinity=APART, metadata={"creationTimestamp": "2025-01-01T00:00:00Z"})
    assert not yard.planner.plan(0).submissions
    yard.cluster.put_pod("gone", None)
    passes = [[each["members"][0]["name"] for each in yard.planner.plan(3).submissions] for _ in range(2)]
    assert passes == [["urgent", "old", "loner"], ["new"]] and not yard.planner.has_more


def test_a_waiting_request_keeps_its_place_until_its_rules_change(yard):
    yard.foreign("rival", "a")
    yard.pod("p", affinity=APART)
    request = placed(yard)
    assert "no room" in yard.plan().notices["p"]
    assert not yard.review().releases
    yard.cluster.put_pod("rival", None)
    assert yard.review().releases == [request]
    assert yard.passing(yard.plan().submissions[0]["members"][0]["where"]) == {"a", "b", "c"}


def test_a_group_waits_for_all_its_pods_and_gives_room_back_pod_by_pod(yard):
    in_group(yard, "p", "q", affinity=APART)
    plan = yard.plan()
    assert not plan.submissions and plan.notices == dict.fromkeys("pq", "the group g has 2 of its 3 pods")
    in_group(yard, "r", affinity=APART)
    (document,) = yard.plan().submissions
    assert document["constraints"] == [{"type": "apart", "by": "zone", "members": ["p", "q", "r"], "soft": False}]
    request = yard.store(document, "a", "b", "c")
    assert bound(yard.plan()) == {"p": "a", "q": "b", "r": "c"}

    yard.cluster.put_pod("q", None)
    in_group(yard, "replacement", affinity=APART)
    plan = yard.plan()
    assert plan.shrunk == [(request, "q", {"cpu": 0, "pods": 0})] and not plan.releases
    assert yard.passing(plan.submissions[0]["members"][0]["where"]) == {"b"}


def test_a_group_binds_none_if_one_of_its_nodes_was_taken(yard):
    in_group(yard, "p", "q", "r")
    request = placed(yard, "a", "b", "c")
    yard.foreign("rival", "c", "8")
    plan = yard.plan()
    assert not plan.bindings and plan.releases == [request] and set(plan.notices) == set("pqr")
    assert yard.cluster.in_use["a"]["cpu"] == 0


def test_a_group_that_loses_a_pod_before_its_binding_binds_none(yard):
    in_group(yard, "p", "q", "r")
    request = placed(yard, "a", "b", "c")
    yard.cluster.put_pod("r", None)
    plan = yard.plan()
    assert not plan.bindings and plan.releases == [request]
    assert "2 of its 3" in yard.plan().notices["p"]


@pytest.mark.parametrize(("job", "requests"), [("this", 1), ("earlier", 0)])
def test_finished_pods_count_only_for_their_own_job(yard, job, requests):
    done = {"nodeName": "a", "status": {"phase": "Succeeded"}, "metadata": {"ownerReferences": [{"uid": job}]}}
    in_group(yard, "p", "q", **done)
    in_group(yard, "r", metadata={"ownerReferences": [{"uid": "this"}]})
    assert len(yard.plan().submissions) == requests


@pytest.mark.parametrize("size", ["", "three", "0", "501", "-1", "²"])
def test_a_group_without_a_usable_size_is_held(yard, size):
    in_group(yard, "p", size=size)
    assert "ringyard/group-size, a number from 1 to 500" in yard.plan().notices["p"]


def test_a_group_whose_pods_disagree_on_its_size_is_held(yard):
    in_group(yard, "p", size=2)
    in_group(yard, "q", size=1)
    assert "different values" in yard.plan().notices["p"]


def test_pods_take_the_instances_of_a_request_that_they_name_and_leave_with_it(yard):
    joining = {"ringyard/request": "test", "ringyard/member": "web"}
    for name, cpu in (("big", "3"), ("p", "2"), ("q", "2")):
        yard.pod(name, cpu, notes=joining)
    yard.pod("stranger", notes=joining, namespace="other")
    plan = yard.plan()
    assert not plan.submissions and "waiting until the request test is placed" in plan.notices["p"]

    request = yard.store({"id": "test", "members": [{"name": "web", "resources": {"cpu": 2}}]}, "b")
    plan = yard.plan()
    assert bound(plan) == {"p": "b"} and plan.hosts["b@k"].reserved == {"pods": 1}
    assert "more cpu" in plan.notices["big"] and "has a pod" in plan.notices["q"]
    assert not yard.restarted().plan().evictions

    yard.ledger.put(key_of(request), None)
    plan = yard.plan()
    assert [pod.uid for pod in plan.evictions] == ["p"] and plan.hosts["b@k"].reserved == {"cpu": 2, "pods": 1}
