import msgspec
import pytest

from ringyard.bridges.kubernetes.volumes import Capacity, CsiDriver, Disk, Drivers, StorageClass, VolumeClaim
from tests.ringyard.bridges.harness import PlannerHarness

ZONE = "topology.kubernetes.io/zone"


@pytest.fixture
def harness():
    harness = PlannerHarness()
    for name in "abc":
        harness.node(name, labels={ZONE: name})
    harness.node("bare")
    return harness


def claim(harness, name, *, mode="ReadWriteOnce", phase="Bound", about=None, labels=None, **disk):
    spec = {"volumeName": name, "accessModes": [mode]}
    metadata = {"name": name, "namespace": "default", **(about or {})}
    found = msgspec.convert({"metadata": metadata, "spec": spec, "status": {"phase": phase}}, VolumeClaim)
    harness.cluster.storage.claims[found.key] = found
    disk = {"csi": {"driver": "disks", "volumeHandle": name}, **disk}
    harness.cluster.storage.disks[name] = msgspec.convert({"metadata": {"labels": labels or {}}, "spec": disk}, Disk)
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}}]


def test_a_pod_goes_where_all_its_volumes_reach(harness):
    terms = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]} for zone in "ab"]
    by_affinity = claim(harness, "new", nodeAffinity={"required": {"nodeSelectorTerms": terms}})
    by_label = claim(harness, "old", labels={"failure-domain.beta.kubernetes.io/zone": "b__c"})
    assert harness.nodes_for(volumes=by_affinity) == {"a", "b"}
    assert harness.nodes_for(volumes=by_label) == {"b", "c", "bare"}
    assert harness.nodes_for(volumes=by_affinity + by_label) == {"b"}


def test_a_node_attaches_no_more_than_its_driver_allows(harness):
    limited = {"metadata": {}, "spec": {"drivers": [{"name": "disks", "allocatable": {"count": 1}}]}}
    harness.cluster.storage.drivers |= dict.fromkeys("ab", msgspec.convert(limited, Drivers))
    one, other = claim(harness, "one"), claim(harness, "other")
    harness.foreign("holder", "a", volumes=one)
    assert len(harness.nodes_for(volumes=one)) == 4
    assert harness.nodes_for(volumes=other) == {"b", "c", "bare"}
    assert harness.nodes_for(volumes=one + other) == {"c", "bare"}


def test_a_claim_for_one_pod_goes_to_one_of_two_that_were_placed_at_once(harness):
    volumes = claim(harness, "only", mode="ReadWriteOncePod")
    for name in "pq":
        harness.pod(name, volumes=volumes)
    for document in harness.plan().submissions:
        harness.store(document, "a")
    plan = harness.plan()
    assert [binding.pod.uid for binding in plan.bindings] == ["p"] and "ReadWriteOncePod" in plan.notices["q"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"phase": "Pending"}, "is not bound to a volume"),
        ({"about": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}, "is being deleted"),
        ({"about": {"namespace": "other"}}, "does not exist"),
        ({"csi": None, "awsElasticBlockStore": {}}, "has a volume of a kind"),
    ],
)
def test_a_claim_that_cannot_be_used_holds_the_pod(harness, fields, cause):
    assert f"the claim data {cause}" in harness.nodes_for(volumes=claim(harness, "data", **fields))


def test_an_ephemeral_volume_needs_the_claim_that_was_made_for_its_pod(harness):
    volumes = [{"name": "scratch", "ephemeral": {}}]
    claim(harness, "probe-scratch", about={"ownerReferences": [{"uid": "earlier"}]})
    assert "was not made for this pod" in harness.nodes_for(volumes=volumes)
    claim(harness, "probe-scratch", about={"ownerReferences": [{"uid": "probe"}]})
    assert len(harness.nodes_for(volumes=volumes)) == 4


def delayed(harness, name, size="1Gi", *, notes=None, **kind):
    """A claim of a class that waits for the first pod."""
    storage = harness.cluster.storage
    kind = {"metadata": {"name": "late"}, "volumeBindingMode": "WaitForFirstConsumer", **kind}
    storage.classes["late"] = msgspec.convert(kind, StorageClass)
    spec = {"storageClassName": "late", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    metadata = {"name": name, "namespace": "default", "annotations": notes or {}}
    storage.claims[f"default/{name}"] = msgspec.convert({"metadata": metadata, "spec": spec}, VolumeClaim)
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}}]


def local(harness, name, zone, size="1Gi", **more):
    terms = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]
    spec = {"storageClassName": "late", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": size}, "local": {}}
    spec |= {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}, **more}
    disk = {"metadata": {"name": name}, "spec": spec, "status": {"phase": "Available"}}
    harness.cluster.storage.disks[name] = msgspec.convert(disk, Disk)


@pytest.mark.parametrize(
    "flaw",
    [
        {"size": "1Mi"},
        {"storageClassName": "other"},
        {"volumeMode": "Block"},
        {"accessModes": ["ReadOnlyMany"]},
        {"claimRef": {"namespace": "default", "name": "other"}},
    ],
)
def test_a_waiting_claim_goes_where_a_volume_suits_it(harness, flaw):
    local(harness, "good", "a")
    local(harness, "bad", "b", **flaw)
    assert harness.nodes_for(volumes=delayed(harness, "data")) == {"a"}


def test_each_claim_gets_the_smallest_volume_that_is_left(harness):
    for name, zone, size in (("lone", "a", "9Gi"), ("large", "b", "9Gi"), ("small", "b", "2Gi"), ("mid", "b", "5Gi")):
        local(harness, name, zone, size)
    harness.pod("p", volumes=delayed(harness, "logs", "2Gi") + delayed(harness, "data"))
    harness.store(harness.plan().submissions[0], "b")
    (binding,) = harness.plan().bindings
    assert {each.claim.metadata.name: each.disk.key for each in binding.volumes} == {"data": "small", "logs": "mid"}
    assert "the lack of a volume" in harness.nodes_for(volumes=delayed(harness, "x") + delayed(harness, "y"))


@pytest.mark.parametrize("group", [{}, {"labels": {"ringyard/group": "g"}, "notes": {"ringyard/group-size": "3"}}])
def test_pods_that_start_together_take_different_volumes(harness, group):
    for zone in "abc":
        local(harness, zone, zone)
        harness.pod(f"p{zone}", volumes=delayed(harness, zone), **group)
    assert sorted(harness.schedule().values()) == list("abc")


def test_a_provisioner_is_asked_only_where_it_is_allowed_and_has_room(harness):
    allowed = [{"matchLabelExpressions": [{"key": ZONE, "values": ["a", "b"]}]}]
    volumes = delayed(harness, "data", "5Gi", provisioner="disks", allowedTopologies=allowed)
    assert harness.nodes_for(volumes=volumes) == {"a", "b"}
    storage = harness.cluster.storage
    storage.csi_drivers["disks"] = msgspec.convert({"metadata": {}, "spec": {"storageCapacity": True}}, CsiDriver)
    for zone, size in (("a", "1Gi"), ("b", "1Ti"), ("c", "1Ti")):
        room = {"storageClassName": "late", "nodeTopology": {"matchLabels": {ZONE: zone}}, "capacity": size}
        storage.capacities[zone] = msgspec.convert({"metadata": {}, **room}, Capacity)
    assert harness.nodes_for(volumes=volumes) == {"b"}
    begun = delayed(harness, "begun", provisioner="disks", notes={"volume.kubernetes.io/selected-node": "c"})
    assert harness.nodes_for(volumes=begun) == {"c"}


def test_a_pod_whose_volume_was_not_made_is_placed_anew_elsewhere(harness):
    harness.pod("p", volumes=delayed(harness, "data", provisioner="disks"))
    node = harness.schedule()["p"]
    harness.planner.refuse("p", node, "the provisioner gave up")
    harness.cluster.unassume("p")
    plan = harness.plan()
    assert plan.releases and plan.notices == {"p": "the provisioner gave up"}
    harness.planner.review()
    assert harness.schedule()["p"] != node
