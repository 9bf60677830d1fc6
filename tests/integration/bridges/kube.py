"""One test's namespace and nodes on the shared API server."""

import secrets
import time
from collections import Counter

from bench.control_plane import node
from tests.support.waiting import eventually

LEASES = "/apis/coordination.k8s.io/v1/namespaces/ringyard/leases"


def soon(probe):
    """Each look is a call to a busy server, so they are spaced out."""
    return eventually(lambda: probe() or time.sleep(0.15), seconds=180)


class Kube:
    def __init__(self, plane):
        self.plane, self.namespace = plane, f"test-{secrets.token_hex(4)}"
        self.path = f"/api/v1/namespaces/{self.namespace}"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})

    def call(self, method, path, body=None):
        return self.plane.calls([(method, path, body)])[0]

    def add_nodes(self, *names, **fields):
        self.plane.calls(("POST", "/api/v1/nodes", node(name, **fields)) for name in names)

    def create(self, *pods, labels=None, annotations=None):
        for each in pods:
            each["metadata"] |= {"labels": labels, "annotations": annotations}
        self.plane.calls(("POST", f"{self.path}/pods", each) for each in pods)

    def add_claim(self, name, mode="ReadWriteOnce", labels=None, **disk):
        """Bound to a volume of its own, as the controller would leave it."""
        size, volume = {"storage": "1Gi"}, f"{self.namespace}-{name}"
        spec = {"accessModes": [mode], "capacity": size, "csi": {"driver": "disks", "volumeHandle": volume}, **disk}
        self.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": volume, "labels": labels}, "spec": spec})
        metadata = {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        spec = {"accessModes": [mode], "resources": {"requests": size}, "volumeName": volume}
        self.call("POST", f"{self.path}/persistentvolumeclaims", {"metadata": metadata, "spec": spec})
        self.call("PATCH", f"{self.path}/persistentvolumeclaims/{name}/status", {"status": {"phase": "Bound"}})

    def delete(self, *names):
        self.plane.calls(("DELETE", f"{self.path}/pods/{name}", None) for name in names)

    def pods(self):
        return {each["metadata"]["name"]: each for each in self.call("GET", f"{self.path}/pods")["items"]}

    def bound(self):
        return {name: each["spec"]["nodeName"] for name, each in self.pods().items() if "nodeName" in each["spec"]}

    def cores_by_node(self):
        cores = Counter()
        for each in self.pods().values():
            if "nodeName" in each["spec"]:
                cores[each["spec"]["nodeName"]] += int(each["spec"]["containers"][0]["resources"]["requests"]["cpu"])
        return cores

    def events(self, name):
        found = self.call("GET", f"{self.path}/events?fieldSelector=involvedObject.name={name}")["items"]
        return "\n".join(f"{each['reason']}: {each['message']}" for each in found)

    def empty(self):
        self.plane.calls(("DELETE", path, None) for path in (f"{self.path}/pods", "/api/v1/nodes", LEASES))
