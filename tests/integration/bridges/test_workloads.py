"""Everyday workloads under Kubernetes' real controllers, once with kube-scheduler and once with the bridge.

Both have to meet the same expectations. They run side by side on one control plane, the bridge with the RBAC of
deploy/bridges, and each scenario has a namespace and nodes of its own.
"""

import secrets
import time
from collections import Counter
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from bench.control_plane import ControlPlane, node, pod, workload
from ringyard import Client
from ringyard.local.cluster import LocalCluster
from tests.integration.bridges.kube import Kube
from tests.integration.bridges.kubelets import PROVISIONER, only_on, running_kubelets
from tests.ringyard.bridges.harness import PREFERRED, REQUIRED
from tests.support.waiting import eventually

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]
HOST, THEIRS, OURS = "kubernetes.io/hostname", "default-scheduler", "ringyard"
both = pytest.mark.parametrize("site", [THEIRS, OURS], indirect=True)
only_ours = pytest.mark.parametrize("site", [OURS], indirect=True)
"""For groups and quotas, which kube-scheduler lacks."""


def soon(probe):
    return eventually(lambda: probe() or time.sleep(0.2), seconds=60)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("workloads")
        plane = ControlPlane(folder, stack, {"disable-admission-plugins": "TaintNodesByCondition"})
        plane.start_controllers()
        plane.start_kube_scheduler()
        cluster = stack.enter_context(LocalCluster(folder / "ringyard", flags={"session-timeout": "30s"}))
        bridge = plane.start_bridge(cluster.urls)
        stack.enter_context(running_kubelets(plane))
        classes = {"high": {}, "polite": {"preemptionPolicy": "Never"}}
        for name, more in classes.items():
            body = {"metadata": {"name": name}, "value": 1000, **more}
            plane.calls([("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", body)])
        eventually(lambda: "mirroring" in bridge.log_tail(), seconds=240)
        yield SimpleNamespace(plane=plane, bridge=bridge, client=stack.enter_context(Client(cluster.urls, token="")))


class Site(Kube):
    """One scenario's namespace and nodes, under one scheduler."""

    def __init__(self, servers, scheduler):
        super().__init__(servers.plane)
        self.scheduler, self.client, self.tag = scheduler, servers.client, secrets.token_hex(3)
        self.apps = f"/apis/apps/v1/namespaces/{self.namespace}"
        soon(lambda: self.call("GET", f"{self.path}/serviceaccounts")["items"])

    def nodes(self, *names, cpu=4, devices=None, **labels):
        made = [node(f"{name}-{self.tag}", cpu, site=self.tag, **labels) for name in names]
        for each in made:
            each["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
            each["status"]["allocatable"] |= devices or {}
        self.plane.calls(("POST", "/api/v1/nodes", each) for each in made)
        if self.scheduler == OURS:
            soon(lambda: len(list(self.client.list_hosts(selector=f"site={self.tag}"))) == len(self.all_nodes()))

    def all_nodes(self):
        return self.call("GET", f"/api/v1/nodes?labelSelector=site={self.tag}")["items"]

    def pod(self, name, cpu=1, *, gpus=0, group=None, notes=None, **spec):
        own = {"schedulerName": self.scheduler, "nodeSelector": {"site": self.tag}, "terminationGracePeriodSeconds": 30}
        made = pod(name, str(cpu), **own | spec)
        if gpus:
            made["spec"]["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": str(gpus)}
        if group:
            made["metadata"]["labels"] = {"ringyard/group": group[0]}
            made["metadata"]["annotations"] = {"ringyard/group-size": str(group[1]), **(notes or {})}
        return made

    def start(self, *pods):
        self.plane.calls(("POST", f"{self.path}/pods", each) for each in pods)

    def run(self, kind, name, template, **spec):
        self.call("POST", f"{self.apps}/{kind.lower()}s", workload(kind, name, template, **spec))

    def update(self, kind, name):
        """Return once every pod is of the new version, and ready."""
        path, count = f"{self.apps}/{kind.lower()}s/{name}", len(self.running(name))
        self.call("PATCH", path, {"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}})
        soon(lambda: len(self.running(name, version="2")) == count)

    def running(self, prefix, **labels):
        """Their nodes, by name."""
        return {
            name: each["spec"]["nodeName"].partition("-")[0]
            for name, each in self.pods().items()
            if name.startswith(prefix)
            and each["status"]["phase"] == "Running"
            and "deletionTimestamp" not in each["metadata"]
            and labels.items() <= each["metadata"].get("labels", {}).items()
        }

    def settled(self, prefix, count):
        """How many run on each node, once all do."""
        return Counter(soon(lambda: len(found := self.running(prefix)) == count and found).values())

    def waiting(self, name):
        soon(lambda: "FailedScheduling" in self.events(name))

    def storage_class(self, provisioner="kubernetes.io/no-provisioner", **more):
        body = {"metadata": {"name": self.tag}, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"}
        self.call("POST", "/apis/storage.k8s.io/v1/storageclasses", body | more)

    def local_volume(self, name, size="1Gi"):
        spec = {"capacity": {"storage": size}, "accessModes": ["ReadWriteOnce"], "storageClassName": self.tag}
        spec |= {"local": {"path": "/data"}, "nodeAffinity": only_on(f"{name}-{self.tag}")}
        self.call("POST", "/api/v1/persistentvolumes", {"metadata": {"generateName": f"{self.tag}-"}, "spec": spec})

    def stateful_set(self, replicas, cpu=1):
        spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": self.tag}
        claim = {"metadata": {"name": "data"}, "spec": spec | {"resources": {"requests": {"storage": "1Gi"}}}}
        self.run("StatefulSet", "db", self.pod("db", cpu), replicas=replicas, volumeClaimTemplates=[claim])

    def empty(self):
        for kind in ("deployments", "replicasets", "statefulsets", "daemonsets"):
            self.call("DELETE", f"{self.apps}/{kind}")
        with suppress(OSError):
            self.call("DELETE", f"{self.path}/pods", {"gracePeriodSeconds": 0})
        self.call("DELETE", f"/api/v1/nodes?labelSelector=site={self.tag}")


@pytest.fixture
def site(request, servers):
    site = Site(servers, request.param)
    yield site
    print(servers.bridge.log_tail())
    print(*(f"{each['involvedObject']['name']}: {each['message']}" for each in events_of(site)), sep="\n")
    print({name: (each["status"]["phase"], each["spec"].get("nodeName")) for name, each in site.pods().items()})
    site.empty()
    assert servers.bridge.running and "does not allow" not in servers.bridge.log_tail()


def events_of(site, reason=None):
    return site.call("GET", f"{site.path}/events" + (f"?fieldSelector=reason={reason}" if reason else ""))["items"]


def by_host(**labels):
    return {"topologyKey": HOST, "labelSelector": {"matchLabels": labels}}


def labelled(key):
    return {"matchExpressions": [{"key": key, "operator": "Exists"}]}


@both
def test_replicas_spread_by_default_and_by_preferred_anti_affinity(site):
    site.nodes(*"abc", cpu=64)
    site.run("Deployment", "plain", site.pod("plain"), replicas=6)
    assert site.settled("plain", 6) == dict.fromkeys("abc", 2)
    apart = {"podAntiAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": by_host(app="shy")}]}}
    site.run("Deployment", "shy", site.pod("shy", affinity=apart), replicas=9)
    assert site.settled("shy", 9) == dict.fromkeys("abc", 3)


@both
def test_one_heavy_term_outweighs_two_light_ones(site):
    site.nodes("heavy", ssd="yes")
    site.nodes("light", new="yes", cheap="yes")
    terms = [{"weight": w, "preference": labelled(key)} for key, w in (("ssd", 80), ("new", 10), ("cheap", 10))]
    site.start(site.pod("picky", affinity={"nodeAffinity": {PREFERRED: terms}}))
    assert site.settled("picky", 1) == {"heavy": 1}


@both
def test_a_stateful_set_gets_local_volumes_and_is_updated_while_a_large_pod_waits(site):
    site.nodes(*"abc")
    site.storage_class()
    for name, size in (("a", "1Gi"), ("b", "5Gi"), ("c", "100Mi")):
        site.local_volume(name, size)
    site.start(site.pod("filler", 4, nodeSelector={HOST: f"c-{site.tag}"}))
    site.stateful_set(2, cpu=3)
    assert site.settled("db", 2) == {"a": 1, "b": 1}
    large = site.pod("large", 4)
    large["spec"]["affinity"] = {"nodeAffinity": {REQUIRED: only_on(f"a-{site.tag}")["required"]}}
    # With its other pod there, the node that is reserved for the large pod never comes free.
    site.start(site.pod("small", 1, nodeSelector={HOST: f"a-{site.tag}"}))
    site.settled("small", 1)
    site.start(large)
    site.waiting("large")
    before = site.running("db")
    site.update("StatefulSet", "db")
    assert site.running("db") == before


@both
def test_a_stateful_set_gets_volumes_from_a_provisioner_within_the_allowed_topology(site):
    site.nodes("a", "b", zone="near")
    site.nodes("c", zone="far")
    site.storage_class(
        PROVISIONER, allowedTopologies=[{"matchLabelExpressions": [{"key": "zone", "values": ["near"]}]}]
    )
    site.stateful_set(3)
    assert site.settled("db", 3).keys() == {"a", "b"}


@both
def test_a_pod_of_high_priority_preempts_within_disruption_budgets(site):
    site.nodes("a")
    site.run("Deployment", "guarded", site.pod("guarded", 2), replicas=2)
    budget = {"metadata": {"name": "all"}, "spec": {"minAvailable": 2, "selector": {"matchLabels": {"app": "guarded"}}}}
    budgets = f"/apis/policy/v1/namespaces/{site.namespace}/poddisruptionbudgets"
    site.call("POST", budgets, budget)
    soon(lambda: site.call("GET", f"{budgets}/all")["status"]["currentHealthy"] == 2)
    site.nodes("b")
    site.run("Deployment", "batch", site.pod("batch"), replicas=4)
    site.settled("batch", 4)
    guarded, batch = site.running("guarded"), site.running("batch")

    site.start(site.pod("urgent", 2, priorityClassName="high"))

    assert site.settled("urgent", 1) == {"b": 1}
    assert site.running("guarded") == guarded and len(site.running("batch").keys() & batch.keys()) == 2


@both
def test_room_that_kube_scheduler_makes_for_its_pod_is_left_to_it(site):
    site.nodes("a")
    site.run("Deployment", "batch", site.pod("batch"), replicas=4)
    site.settled("batch", 4)
    site.start(site.pod("urgent", 4, priorityClassName="high", schedulerName=THEIRS))
    site.settled("urgent", 1)
    assert sum(each["involvedObject"]["name"].startswith("batch") for each in events_of(site, "Scheduled")) == 4


@both
def test_a_pod_that_never_preempts_goes_first_and_evicts_nobody(site):
    site.nodes("a")
    site.start(site.pod("holder", 4))
    site.settled("holder", 1)
    for name, more in (("older", {}), ("polite", {"priorityClassName": "polite"})):
        site.start(site.pod(name, 4, **more))
        site.waiting(name)
    time.sleep(3)  # Outlasts a review by the bridge, and kube-scheduler's back-off.
    assert site.running("holder")
    site.delete("holder")
    assert soon(lambda: site.running("")) == {"polite": "a"}


@both
def test_a_daemon_set_runs_and_is_updated_on_a_cordoned_node(site):
    site.nodes(*"abc")
    site.call("PATCH", f"/api/v1/nodes/b-{site.tag}", {"spec": {"unschedulable": True}})
    site.run("DaemonSet", "agent", site.pod("agent"))
    assert site.settled("agent", 3) == dict.fromkeys("abc", 1)
    site.update("DaemonSet", "agent")
    site.run("Deployment", "web", site.pod("web"), replicas=4)
    assert site.settled("web", 4).keys() == {"a", "c"}


@both
def test_a_waiting_pod_keeps_its_age_when_nodes_join(site):
    site.nodes("a", ssd="yes")
    site.start(site.pod("holder", 4))
    site.settled("holder", 1)
    either = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [labelled("ssd"), labelled("nvme")]}}}
    site.start(site.pod("older", 4, affinity=either))
    site.waiting("older")
    time.sleep(1)  # Ages are in whole seconds.
    site.start(site.pod("younger", 4))
    site.waiting("younger")
    site.nodes("b", "c", cpu=1, nvme="yes")
    time.sleep(3)
    site.delete("holder")
    assert soon(lambda: site.running("")) == {"older": "a"}


@both
def test_two_groups_under_one_hard_spread_both_start(site):
    site.nodes("a", "b", cpu=64)
    level = [by_host(kind="worker") | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]
    for name in ("first", "second"):
        template = site.pod(name, group=(name, 3), topologySpreadConstraints=level)
        template["metadata"]["labels"]["kind"] = "worker"
        site.run("Deployment", name, template, replicas=3)
    assert site.settled("", 6) == {"a": 3, "b": 3}


@both
def test_a_group_of_64_with_two_node_selector_terms_starts_on_200_nodes(site):
    for pool, count in (("ssd", 50), ("nvme", 50), ("other", 100)):
        site.nodes(
            *(f"{pool}.{number}.a.node.with.a.name.as.long.as.in.clouds" for number in range(count)), **{pool: "y"}
        )
    either = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [labelled("ssd"), labelled("nvme")]}}}
    site.run("Deployment", "train", site.pod("train", 4, group=("train", 64), affinity=either), replicas=64)
    assert {name.partition(".")[0] for name in site.settled("train", 64)} <= {"ssd", "nvme"}


@only_ours
def test_the_replacement_of_a_groups_pod_goes_ahead_of_a_waiting_group(site):
    site.nodes(*"abcde")
    site.run("Deployment", "first", site.pod("first", 4, group=("first", 3)), replicas=3)
    site.settled("first", 3)
    site.start(*(site.pod(f"second-{number}", 4, group=("second", 5)) for number in range(5)))
    soon(lambda: "queue" in site.events("second-0"))
    failed = min(site.running("first"))
    site.call("PATCH", f"{site.path}/pods/{failed}/status", {"status": {"phase": "Failed"}})
    site.settled("first", 3)
    assert failed not in site.running("first") and not site.running("second")


@both
def test_a_group_of_high_priority_preempts_for_all_its_pods(site):
    site.nodes(*"ab")
    site.run("Deployment", "batch", site.pod("batch", 2), replicas=4)
    site.settled("batch", 4)
    site.run("Deployment", "train", site.pod("train", 2, group=("train", 3), priorityClassName="high"), replicas=3)
    site.settled("train", 3)
    site.settled("batch", 1)


@only_ours
def test_the_replicas_of_a_group_pack(site):
    site.nodes(*"abc", cpu=64)
    site.run("Deployment", "train", site.pod("train", group=("train", 6)), replicas=6)
    assert list(site.settled("train", 6).values()) == [6]


@only_ours
def test_a_group_gets_the_topology_that_it_asks_for(site):
    site.nodes("a", "b", block="1", rack="1")
    site.nodes("c", block="2", rack="2")
    site.nodes("d", "e", block="2", rack="3")
    site.nodes("f", "g", "h", block="3", rack="4")
    near = {"ringyard/preferred-topology": "block,rack"}
    site.run("Deployment", "near", site.pod("near", 4, group=("near", 3), notes=near), replicas=3)
    assert site.settled("near", 3).keys() == set("fgh")
    within = {"ringyard/required-topology": "block"}
    site.run("Deployment", "within", site.pod("within", 4, group=("within", 3), notes=within), replicas=3)
    assert site.settled("within", 3).keys() == set("cde")


@only_ours
def test_pods_with_gpus_pack_and_count_against_a_quota_of_gpu(site):
    site.nodes(*"abc", cpu=64, devices={"nvidia.com/gpu": "8"})
    site.client.put_tenant(site.namespace, quota={"gpu": 4})
    site.start(site.pod("greedy", gpus=8))
    soon(lambda: "quota" in site.events("greedy"))
    site.run("Deployment", "infer", site.pod("infer", gpus=1), replicas=4)
    assert list(site.settled("infer", 4).values()) == [4] and "greedy" not in site.bound()


@only_ours
def test_nobody_is_evicted_for_a_pod_that_its_quota_holds_back(site):
    site.nodes("a")
    site.start(site.pod("holder", 4, schedulerName=THEIRS))
    site.settled("holder", 1)
    site.client.put_tenant(site.namespace, quota={"cpu": 1})
    site.start(site.pod("urgent", 4, priorityClassName="high"))
    site.waiting("urgent")
    time.sleep(3)
    assert site.running("") == {"holder": "a"}
