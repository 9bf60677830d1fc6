"""Stand-ins for the kubelets and for a storage driver, which no test machine can run."""

import threading
import time
from contextlib import contextmanager, suppress

PROVISIONER = "disks.example.org"
_STOPPING_SECONDS = 1.0


@contextmanager
def running_kubelets(plane):
    stop, stopping = threading.Event(), {}

    def loop():
        while not stop.wait(0.25):
            with suppress(OSError):  # An object changed meanwhile; the next round sees it.
                (pods,) = plane.calls([("GET", "/api/v1/pods?fieldSelector=spec.nodeName!=", None)])
                (claims,) = plane.calls([("GET", "/api/v1/persistentvolumeclaims", None)])
                calls = [*(_step(each, stopping) for each in pods["items"]), *map(_provision, claims["items"])]
                plane.calls(filter(None, calls))

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _step(pod, stopping):
    metadata = pod["metadata"]
    path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
    if "deletionTimestamp" in metadata:
        has_stopped = time.monotonic() - stopping.setdefault(metadata["uid"], time.monotonic()) > _STOPPING_SECONDS
        return has_stopped and ("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}})
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    return pod["status"]["phase"] == "Pending" and ("PATCH", f"{path}/status", {"status": status})


def _provision(claim):
    metadata, spec = claim["metadata"], claim["spec"]
    notes = metadata.get("annotations", {})
    node = notes.get("volume.kubernetes.io/selected-node")
    if not node or spec.get("volumeName") or notes.get("volume.kubernetes.io/storage-provisioner") != PROVISIONER:
        return None
    volume = {
        "capacity": spec["resources"]["requests"],
        "accessModes": spec["accessModes"],
        "storageClassName": spec["storageClassName"],
        "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
        "csi": {"driver": PROVISIONER, "volumeHandle": metadata["uid"]},
        "nodeAffinity": only_on(node),
    }
    return "POST", "/api/v1/persistentvolumes", {"metadata": {"name": f"pvc-{metadata['uid']}"}, "spec": volume}


def only_on(node):
    expression = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    return {"required": {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}}
