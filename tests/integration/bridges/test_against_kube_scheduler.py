"""For seeded clusters and pods, the bridge allows exactly the nodes that pass kube-scheduler's own filters.

kube-scheduler shows them to an extender, which turns them all down, so no pod is bound and none affects another.
"""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest

from bench.control_plane import node, pod
from ringyard.bridges.kubernetes import rules
from ringyard.bridges.kubernetes.objects import Node, Object, Pod
from ringyard.bridges.kubernetes.volumes import Disk, Drivers, VolumeClaim
from tests.integration.bridges.kube import Kube, soon
from tests.ringyard.bridges.harness import REQUIRED, PlannerHarness

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]
ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
NODES, PROBES = [f"n{number}" for number in range(12)], 250
CSI_NODES = "/apis/storage.k8s.io/v1/csinodes"


class Dice(random.Random):
    def some(self, chance, **fields):
        return {key: value for key, value in fields.items() if self.random() < chance}

    def few(self, make, most=2):
        return [make() for _ in range(self.randint(1, most))]

    def node(self, name):
        labels = self.some(0.85, **{ZONE: self.choice("abc"), "rack": str(self.randrange(5))})
        taint = {"key": self.choice("xy"), "value": "1", "effect": self.choice(["NoSchedule", "PreferNoSchedule"])}
        return node(name, cpu=self.choice([4, 8, 16]), **labels) | {"spec": self.some(0.3, taints=[taint])}

    def node_terms(self):
        def expression():
            key, operator, values = self.choice(
                [
                    (ZONE, self.choice(["In", "NotIn"]), self.sample("abc", self.randint(1, 2))),
                    ("rack", self.choice(["Gt", "Lt"]), [str(self.randrange(5))]),
                    (self.choice([ZONE, "rack"]), self.choice(["Exists", "DoesNotExist"]), []),
                ]
            )
            return {"key": key, "operator": operator, "values": values}

        return {"nodeSelectorTerms": self.few(lambda: {"matchExpressions": self.few(expression)})}

    def about_pods(self, key):
        selector = {"labelSelector": {"matchLabels": {"app": self.choice("pqrs")}}}
        return {"topologyKey": key, **selector, **self.some(0.3, matchLabelKeys=["revision"])}

    def pod_term(self):
        scope = self.some(0.3, namespaceSelector=self.choice([{}, {"matchLabels": {"team": "other"}}]))
        return self.about_pods(self.choice([ZONE, "rack", HOST, HOST])) | scope

    def spread(self, key):
        policies = {f"node{kind}Policy": self.choice(["Honor", "Ignore"]) for kind in ("Affinity", "Taints")}
        more = self.some(0.4, minDomains=self.randint(2, 4), **policies)
        return self.about_pods(key) | {"maxSkew": self.randint(1, 2), "whenUnsatisfiable": "DoNotSchedule", **more}

    def container(self, **fields):
        size = {self.choice(["requests", "limits"]): {"cpu": f"{self.randint(1, 8) * 250}m"}}
        port = {"containerPort": 80, "hostPort": self.randint(80, 999) if self.random() < 0.3 else 80}
        ports = self.some(0.1, ports=[port | self.some(0.4, protocol="UDP", hostIP=f"127.0.0.{self.randint(1, 2)}")])
        return {"name": f"c{self.getrandbits(40)}", "image": "none", "resources": size, **ports, **fields}

    def pod(self, name, **fields):
        affinity = self.some(
            0.15,
            nodeAffinity={REQUIRED: self.node_terms()},
            podAffinity={REQUIRED: self.few(self.pod_term)},
            podAntiAffinity={REQUIRED: self.few(self.pod_term)},
        )
        spec = self.some(
            0.3,
            initContainers=self.few(lambda: self.container(ports=[], **self.some(0.5, restartPolicy="Always")), 3),
            tolerations=[{"key": self.choice("xy"), **self.choice([{"operator": "Exists"}, {"value": "1"}])}],
            topologySpreadConstraints=list(map(self.spread, self.sample([ZONE, "rack", HOST], self.randint(1, 2)))),
            volumes=[
                {"name": f"v{number}", "persistentVolumeClaim": {"claimName": f"claim-{number}"}}
                for number in self.sample(range(9), self.randint(1, 2))
            ],
        )
        spec |= self.some(0.1, nodeSelector={ZONE: self.choice("abc")}, resources={"requests": {"cpu": "8"}})
        made = pod(name, containers=[self.container()], affinity=affinity, schedulerName="default-scheduler")
        made["metadata"]["labels"] = {"app": self.choice("pqrs"), "revision": self.choice("12")}
        made["spec"] |= spec | fields
        return made


@pytest.fixture
def extender():
    """Its URL, and by pod the nodes that it was offered."""
    offered = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            offered.setdefault(call["Pod"]["metadata"]["name"], set(call["NodeNames"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"NodeNames": []}')

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", offered
        server.shutdown()


def fill(kube, other, dice):
    kube.call("PATCH", other.path, {"metadata": {"labels": {"team": "other"}}})
    kube.plane.calls([("POST", "/api/v1/nodes", dice.node(name)) for name in NODES])
    for name in NODES[::2]:
        drivers = [{"name": "disks", "nodeID": name, "allocatable": {"count": dice.randint(1, 2)}}]
        kube.call("POST", CSI_NODES, {"metadata": {"name": name}, "spec": {"drivers": drivers}})
    for number in range(8):
        reach = dice.some(0.3, nodeAffinity={"required": dice.node_terms()}, labels={ZONE: "a__b"})
        kube.add_claim(f"claim-{number}", "ReadWriteOncePod" if number < 2 else "ReadWriteMany", **reach)
    for place, count in ((kube, 14), (other, 6)):
        pods = [dice.pod(f"there-{number}", nodeName=dice.choice(NODES)) for number in range(count)]
        kube.plane.calls(("POST", f"{place.path}/pods", each) for each in pods)
    kube.plane.calls([("POST", f"{kube.path}/pods", dice.pod(f"probe-{number}")) for number in range(PROBES)])


def as_the_bridge_sees(kube):
    harness = PlannerHarness()
    cluster, storage = harness.cluster, harness.cluster.storage
    for path, kind, put in (
        ("/api/v1/namespaces", Object, cluster.put_namespace),
        ("/api/v1/nodes", Node, cluster.put_node),
        ("/api/v1/pods", Pod, cluster.put_pod),
        ("/api/v1/persistentvolumeclaims", VolumeClaim, storage.claims.__setitem__),
        ("/api/v1/persistentvolumes", Disk, storage.disks.__setitem__),
        (CSI_NODES, Drivers, storage.drivers.__setitem__),
    ):
        for item in msgspec.convert(kube.call("GET", path)["items"], list[kind]):
            put(item.key, item)
    return harness


def allowed(harness, document):
    """By the request's `where`, and then by the last check before a binding."""
    probe = msgspec.convert(document | {"spec": document["spec"] | {"schedulerName": "ringyard"}}, Pod)
    cluster = harness.cluster
    cluster.put_pod(probe.uid, probe)
    passing = {name for name in NODES if rules.veto(probe, name, cluster) is None}
    submissions = harness.plan().submissions
    by_where = harness.passing(submissions[0]["members"][0]["where"]) if submissions else set()
    free = {name: cluster.machines[name].allocatable["cpu"] - cluster.in_use[name].get("cpu", 0) for name in NODES}
    roomy = {name for name in NODES if free[name] >= cluster.demands[probe.uid]["cpu"]}
    cluster.put_pod(probe.uid, None)
    assert by_where & roomy == passing
    return passing


@pytest.mark.parametrize("seed", range(3))
def test_the_bridge_allows_the_nodes_that_kube_scheduler_does(kube, extender, seed):
    (url, offered), other = extender, Kube(kube.plane)
    try:
        fill(kube, other, Dice(seed))
        scheduler = kube.plane.start_kube_scheduler(
            extenders=[{"urlPrefix": url, "filterVerb": "filter", "nodeCacheCapable": True}]
        )

        def judged():
            probes = {name: each for name, each in kube.pods().items() if name.startswith("probe")}
            return all(each["status"].get("conditions") for each in probes.values()) and probes

        probes = soon(judged)
        scheduler.kill()
        harness = as_the_bridge_sees(kube)
    finally:
        other.empty()
        kube.call("DELETE", CSI_NODES)

    assert sum(0 < len(nodes) < len(NODES) for nodes in offered.values()) > PROBES / 3
    for name, document in probes.items():
        assert allowed(harness, document) == offered.get(name, set()), (document["spec"], document["status"])
