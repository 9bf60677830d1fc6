import msgspec
import pytest

from ringyard.bridges.kubernetes.cluster import Disk, Drivers, VolumeClaim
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
