"""The bridge runs as its service account, with the RBAC of deploy/bridges and nothing more."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import yaml

from bench.control_plane import MANIFESTS, pod
from ringyard import Client
from ringyard.local.cluster import LocalCluster
from tests.integration.bridges.kube import LEASES, soon
from tests.ringyard.bridges.harness import REQUIRED

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]


def requests(client, state=None):
    return list(client.list_requests(state=state))


def test_a_thousand_pods_are_bound_once_though_the_bridge_and_a_replica_are_killed(kube, own_cluster, running):
    nodes = [f"n{number}" for number in range(40)]
    kube.add_nodes(*nodes, cpu=52)
    # These leave room for exactly 1,000, so a leak shows as well as an overbooking.
    kube.create(*(pod(f"theirs-{name}", schedulerName="default-scheduler", nodeName=name) for name in nodes))
    kube.create(*(pod(f"p{number}") for number in range(1010)))
    urls = own_cluster.urls

    def kill_once_bound(count, kill):
        soon(
            lambda: (
                len(kube.call("GET", f"{kube.path}/pods?fieldSelector=spec.nodeName!=&limit={count}")["items"]) == count
            )
        )
        bridge.pause()
        assert len(kube.bound()) < 1040
        kill()

    bridge = running(kube.plane.start_bridge(urls))
    kill_once_bound(100, bridge.kill)
    gone = [name for name in kube.bound() if name.startswith("p")][:5]
    kube.delete(*gone)
    bridge.start()
    kill_once_bound(
        len(kube.bound()) + 50, lambda: own_cluster.kill(own_cluster.ok("GET", "/v1/cluster")["coordinator"])
    )
    bridge.resume()

    with Client(urls, token="") as client:
        soon(lambda: len(kube.bound()) >= 1040 and len(requests(client, "pending")) == 5)
        assert kube.cores_by_node() == dict.fromkeys(nodes, 52)
        ledger = {
            each.raw["annotations"]["kubernetes"]["pod"]: each.instances[0].host for each in requests(client, "placed")
        }
        assert ledger == {name: f"{node}@kubernetes" for name, node in kube.bound().items() if name.startswith("p")}
        own_cluster.recount()
        kube.delete(*kube.pods())
        soon(lambda: not requests(client) and not any(host.reserved for host in client.list_hosts()))


def test_a_group_that_does_not_fit_binds_none_of_its_pods(kube, cluster, client, running):
    kube.add_nodes("a", "b", cpu=4)
    running(kube.plane.start_bridge(cluster.urls))
    workers = [f"worker-{number}" for number in range(5)]
    kube.create(*map(pod, workers), labels={"ringyard/group": "train"}, annotations={"ringyard/group-size": "5"})
    soon(lambda: all("waits in Ringyard's queue" in kube.events(name) for name in workers))
    assert kube.bound() == {} and not any(host.used["cpu"] for host in client.list_hosts())
    assert kube.pods()["worker-0"]["status"]["conditions"][0]["reason"] == "Unschedulable"

    kube.add_nodes("c", cpu=2)
    soon(lambda: len(kube.bound()) == 5)
    kube.create(pod("next"))
    soon(lambda: "FailedScheduling" in kube.events("next"))
    freed = kube.bound()["worker-0"]
    kube.call("PATCH", f"{kube.path}/pods/worker-0/status", {"status": {"phase": "Succeeded"}})
    assert soon(lambda: kube.bound().get("next")) == freed
    kube.delete("next", *workers)
    soon(lambda: not requests(client))


def test_hard_rules_hold_on_a_real_api_server(kube, cluster, client, running):
    for zone in "abc":
        kube.add_nodes(f"{zone}1", f"{zone}2", zone=zone)
    kube.call("PATCH", "/api/v1/nodes/a1", {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}})
    kube.call("PATCH", "/api/v1/nodes/b1", {"spec": {"unschedulable": True}})
    running(kube.plane.start_bridge(cluster.urls))

    def by_zone(app, **more):
        return {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": app}}, **more}

    apart = {"podAntiAffinity": {REQUIRED: [by_zone("db")]}}
    level = [by_zone("web", maxSkew=1, whenUnsatisfiable="DoNotSchedule")]
    kube.create(pod("db-theirs", schedulerName="default-scheduler", nodeName="c1"), labels={"app": "db"})
    kube.create(*(pod(f"db-{number}", affinity=apart) for number in range(3)), labels={"app": "db"})
    kube.create(*(pod(f"web-{number}", topologySpreadConstraints=level) for number in range(9)), labels={"app": "web"})
    group = {"labels": {"app": "set", "ringyard/group": "set"}, "annotations": {"ringyard/group-size": "6"}}
    level = [by_zone("set", maxSkew=1, whenUnsatisfiable="DoNotSchedule")]
    kube.create(*(pod(f"set-{number}", topologySpreadConstraints=level) for number in range(6)), **group)
    on_a1 = {"nodeSelector": {"kubernetes.io/hostname": "a1"}}
    kube.create(pod("tolerant", tolerations=[{"key": "gpu", "operator": "Exists"}], **on_a1), pod("plain", **on_a1))
    kube.create(pod("stateful", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]))

    bound = soon(lambda: len(found := kube.bound()) == 19 and found)
    zones = Counter(f"{name.partition('-')[0]}:{node[0]}" for name, node in bound.items())
    assert zones == {f"{app}:{zone}": n for app, n in (("db", 1), ("web", 3), ("set", 2)) for zone in "abc"} | {
        "tolerant:a": 1
    }
    assert [name for name, node in bound.items() if node in ("a1", "b1")] == ["tolerant"]
    soon(lambda: "1 by a taint" in kube.events("plain") and "the claim data does not exist" in kube.events("stateful"))
    soon(lambda: "Scheduled: " in kube.events("tolerant"))
    assert client.get_host("b1@kubernetes").labels["ringyard/taints"] != "none"

    in_zone_b = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["b"]}]}]}
    kube.add_claim("data", nodeAffinity={"required": in_zone_b})
    assert soon(lambda: kube.bound().get("stateful")) == "b2"
    kube.delete("db-theirs")
    soon(lambda: sorted(node[0] for name, node in kube.bound().items() if name.startswith("db")) == list("abc"))
    kube.call("DELETE", "/api/v1/nodes/b1")
    soon(lambda: len(list(client.list_hosts())) == 5)


def test_demand_follows_limits_devices_gates_and_resizes(kube, cluster, client, running):
    kube.add_nodes("plain", "rich")
    devices = {"example.com/gpu": "2", "hugepages-2Mi": "1Gi", "ephemeral-storage": "10Gi", "pods": "2"}
    kube.call("PATCH", "/api/v1/nodes/rich/status", {"status": {"capacity": devices, "allocatable": devices}})
    running(kube.plane.start_bridge(cluster.urls))
    limits = {"cpu": "3", "memory": "1Mi", "example.com/gpu": "1", "hugepages-2Mi": "4Mi", "ephemeral-storage": "1Gi"}
    only_limits = [{"name": "main", "image": "none", "resources": {"limits": limits}}]
    on_rich = {"nodeSelector": {"kubernetes.io/hostname": "rich"}}
    kube.create(pod("gated", containers=only_limits, schedulingGates=[{"name": "later"}]), pod("resized", **on_rich))
    soon(lambda: kube.bound() == {"resized": "rich"})
    assert len(requests(client)) == 1

    kube.call("PATCH", f"{kube.path}/pods/gated", {"spec": {"schedulingGates": None}})
    soon(lambda: kube.bound().get("gated") == "rich")
    taken = {"example.com/gpu": 1, "hugepages-2Mi": 2**22, "disk": 2**30, "pods": 2}
    assert client.get_host("rich@kubernetes").used == taken | {"cpu": 5, "memory": 2**32 + 2**20}
    kube.create(pod("third", **on_rich))
    soon(lambda: "pods" in kube.events("third"))

    def resize(cpu):
        change = json.dumps({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]}})
        kube.plane.kubectl("patch", "pod", "resized", "-n", kube.namespace, "--subresource=resize", "--patch", change)

    resize("1")
    soon(lambda: client.get_host("rich@kubernetes").used["cpu"] == 4)
    resize("7")
    soon(lambda: client.get_host("rich@kubernetes").reserved == {"cpu": 6})
    assert "third" not in kube.bound()


def test_a_second_copy_stands_by_and_takes_over_from_one_that_stalls_or_stops(kube, cluster, client, running):
    def holder():
        return kube.call("GET", f"{LEASES}/ringyard-bridge")["spec"]["holderIdentity"]

    def create(*names):
        apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
        kube.create(*(pod(name, affinity={"podAntiAffinity": {REQUIRED: [apart]}}) for name in names))

    kube.add_nodes(*"abcdef")
    first = running(kube.plane.start_bridge(cluster.urls))
    soon(lambda: "mirroring" in first.log_tail())
    second = running(kube.plane.start_bridge(cluster.urls))
    soon(lambda: f"standing by, since {holder()} holds" in second.log_tail())
    create("p", "q")
    soon(lambda: len(kube.bound()) == 2)
    assert "mirroring" not in second.log_tail()

    first.pause()
    create("r", "s")
    soon(lambda: len(kube.bound()) == 4)
    first.resume()
    soon(lambda: "standing by" in first.log_tail())
    stopped = holder()
    second.ask_to_stop()
    assert second.wait(30) and second.exit_status == 0 and holder() != stopped
    create("t", "u")
    soon(lambda: sorted(kube.bound().values()) == list("abcdef"))
    assert len(requests(client)) == 6


def test_the_bridge_uses_every_permission_that_it_is_given_and_no_other(kube, cluster, client, running):
    audit = kube.plane.folder / "audit.log"
    before = audit.stat().st_size if audit.exists() else 0
    kube.add_nodes("a")
    kube.create(pod("guest"), annotations={"ringyard/request": "visit"})
    kube.create(pod("lost"), annotations={"ringyard/request": "no such id" * 2000})
    bridge = running(kube.plane.start_bridge(cluster.urls))
    soon(lambda: "waiting until" in kube.events("guest"))
    request = client.submit(
        id="visit", tenant=kube.namespace, resources={"cpu": 2, "memory": "4Gi"}, where="ringyard/platform"
    )
    soon(kube.bound)
    client.release(request)
    soon(lambda: not kube.bound())

    size, name = {"storage": "1Gi"}, {"name": kube.namespace}
    delayed = {"metadata": name, "provisioner": "disks", "volumeBindingMode": "WaitForFirstConsumer"}
    kube.call("POST", "/apis/storage.k8s.io/v1/storageclasses", delayed)
    kind = {"accessModes": ["ReadWriteOnce"], "storageClassName": kube.namespace}
    volume = {"metadata": name, "spec": {**kind, "capacity": size, "hostPath": {"path": "/data"}}}
    kube.call("POST", "/api/v1/persistentvolumes", volume)
    path = f"/api/v1/persistentvolumes/{kube.namespace}"
    kube.call("PATCH", f"{path}/status", {"status": {"phase": "Available"}})
    for claim in ("one", "two"):
        body = {"metadata": {"name": claim}, "spec": {**kind, "resources": {"requests": size}}}
        kube.call("POST", f"{kube.path}/persistentvolumeclaims", body)
    kube.create(
        pod("stateful", volumes=[{"name": n, "persistentVolumeClaim": {"claimName": n}} for n in ("one", "two")])
    )
    soon(lambda: "selected-node" in str(kube.call("GET", f"{kube.path}/persistentvolumeclaims/two")))
    assert kube.call("GET", path)["spec"]["claimRef"]["name"] == "one" and not kube.bound()
    bridge.ask_to_stop()
    assert bridge.wait(30)

    calls = [json.loads(line) for line in audit.read_bytes()[before:].splitlines()]
    names = ("resource", "subresource")
    used = {(call["verb"], "/".join(filter(None, map(call["objectRef"].get, names)))) for call in calls}
    rules = [
        rule for part in yaml.safe_load_all((MANIFESTS / "rbac.yaml").read_text()) for rule in part.get("rules", ())
    ]
    assert used == {(verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]}
    assert all(call.get("annotations", {}).get("authorization.k8s.io/decision") != "forbid" for call in calls)


def test_a_bridge_leaves_alone_another_cluster_of_the_same_name(kube, cluster, client, running):
    client.put_hosts([{"name": "n@kubernetes", "resources": {"cpu": 1}, "labels": {"ringyard/cluster": "other"}}])
    theirs = client.submit(resources={"cpu": 1}, annotations={"kubernetes": {"platform": "kubernetes"}})
    bridge = running(kube.plane.start_bridge(cluster.urls))
    soon(lambda: "give this bridge another --name" in bridge.log_tail())
    assert client.get_request(theirs.id).state == "placed" and client.get_host("n@kubernetes").state == "ready"


def test_an_outage_or_a_rejected_credential_is_told_once_and_releases_nothing(kube, cluster, client, running):
    kube.add_nodes("a")
    kube.create(pod("kept"))
    bridge = running(kube.plane.start_bridge(cluster.urls))
    soon(lambda: "Scheduled" in kube.events("kept"))
    before = requests(client)
    stranger = running(kube.plane.start_bridge(cluster.urls, config=kube.plane.kubeconfig("stranger", "wrong")))
    soon(lambda: "rejected the credential" in stranger.log_tail())
    assert stranger.log_tail().count("\n") == 1

    kube.plane.server.kill()
    soon(lambda: "cannot reach Kubernetes" in bridge.log_tail())
    kube.plane.server.start()
    kube.plane.wait_until_ready()
    kube.create(pod("later"))
    soon(lambda: "later" in kube.bound())

    assert before[0] in requests(client) and len(requests(client)) == 2
    assert bridge.log_tail().count("cannot reach") == 1 and stranger.running
    bridge.ask_to_stop()
    assert bridge.wait(30) and bridge.exit_status == 0
    bridge.log_path.write_text("")  # An API server that is starting forbids every call for a moment.


def test_a_replaced_ringyard_token_is_picked_up(kube, running, tmp_path):
    tokens, file = tmp_path / "tokens", tmp_path / "token"
    create = [sys.executable, "-m", "ringyard", "token", "create", "bridge", "--role=admin", f"--tokens={tokens}"]
    valid = subprocess.check_output(create, text=True)
    file.write_text("ry_revoked\n")
    kube.add_nodes("a")
    kube.create(pod("waiting"))
    with LocalCluster(tmp_path / "ringyard", 1, flags={"tokens": str(tokens)}) as cluster:
        bridge = running(kube.plane.start_bridge(cluster.urls, f"--token-file={file}"))
        soon(lambda: "keeps trying" in bridge.log_tail())
        assert not kube.bound()
        file.write_text(valid)
        assert soon(kube.bound) == {"waiting": "a"}
