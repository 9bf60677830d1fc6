"""How fast the Kubernetes bridge binds Deployments with spread and with anti-affinity, beside kube-scheduler.

Both use one API server, with Kubernetes' controllers. For each kind of rule, the controllers make all the pods while
the scheduler is paused, so that the rate is its own. The time runs from its resumption until a watch has seen the last
pod bound, and the bindings are then checked against the rule. The bridge lets its events lag behind its bindings and
kube-scheduler does not, so a second rate runs until the last event is written.
kube-scheduler is unthrottled; the bridge has 3 replicas on ZooKeeper. CPU times are per pod, with its event: of the
scheduler or the bridge, of Ringyard's replicas with ZooKeeper, and of the API server with etcd.
Needs `sh scripts/integration/bridges.sh PYTHON`.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from bench.bridge import watch_bindings
from bench.control_plane import START_SECONDS, ControlPlane, node, pod, workload
from bench.load import LoadFailed
from bench.targets import Target
from ringyard.local.cluster import LocalCluster
from ringyard.local.process import Process

_ZONES = 3
_ZONE, _HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
_KINDS = ("spread", "anti-affinity")
_POLL_SECONDS, _QUIET_SECONDS = 0.25, 2.0


def rules(kind: str, app: str) -> dict[str, Any]:
    selector = {"labelSelector": {"matchLabels": {"app": app}}}
    if kind == "spread":
        spread = {"topologyKey": _ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        return {"topologySpreadConstraints": [spread | selector]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": _HOST, **selector}]}
    return {"affinity": {"podAntiAffinity": required}}


def check(kind: str, pods: list[dict[str, Any]]) -> None:
    places = [(each["metadata"]["labels"]["app"], int(each["spec"]["nodeName"][1:])) for each in pods]
    if kind == "spread":
        counts = Counter((app, number % _ZONES) for app, number in places)
        by_zone = ([counts[app, zone] for zone in range(_ZONES)] for app in {app for app, _ in places})
        holds = all(max(each) - min(each) <= 1 for each in by_zone)
    else:
        holds = len(set(places)) == len(places)
    if not holds:
        raise LoadFailed(f"the bindings break the rule of {kind}")


async def until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(START_SECONDS):
        while not condition():
            await asyncio.sleep(0.02)


async def measure(
    plane: ControlPlane, scheduler: str, processes: list[Process], kind: str, apps: int, replicas: int
) -> float:
    """The first process is the scheduler, and the others are those that it relies on."""
    namespace, bound = f"{scheduler}-{kind}", dict[str, float]()
    pods, apps_path = f"/api/v1/namespaces/{namespace}/pods", f"/apis/apps/v1/namespaces/{namespace}"
    await plane.send([("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})])
    watching = asyncio.create_task(watch_bindings(plane, pods, bound))
    await plane.send([("POST", pods, pod("first", schedulerName=scheduler))])
    await until(lambda: bool(bound))  # It has read the cluster.
    await plane.send([("DELETE", f"{pods}/first", None)])
    bound.clear()

    total = apps * replicas
    templates = {f"app{n}": pod("", schedulerName=scheduler, **rules(kind, f"app{n}")) for n in range(apps)}
    processes[0].pause()
    deployments = (workload("Deployment", name, template, replicas=replicas) for name, template in templates.items())
    await plane.send(("POST", f"{apps_path}/deployments", each) for each in deployments)
    async with asyncio.timeout(START_SECONDS):
        while await _replicas(plane, apps_path) < total:
            await asyncio.sleep(0.5)
    parts = {"scheduler": processes[:1], "ringyard": processes[1:], "api_server": [plane.server, plane.etcd]}
    before, began = _cpu_seconds(parts), time.monotonic()
    processes[0].resume()
    await until(lambda: len(bound.keys() - {"first"}) >= total)
    rate = total / (max(bound.values()) - began)
    with_events = total / (await _last_event(plane, namespace) - began)
    costs = [f"{name}_cpu_ms={(now - before[name]) / total * 1000:<6.2f}" for name, now in _cpu_seconds(parts).items()]
    watching.cancel()
    print(f"{scheduler:<18}{kind:<15}per_s={rate:<7.1f} with_events={with_events:<7.1f}", *costs, flush=True)

    check(kind, (await plane.send([("GET", pods, None)]))[0]["items"])
    for path in (f"{apps_path}/deployments", f"{apps_path}/replicasets", pods):
        await plane.send([("DELETE", path, None)])
    return rate


async def _replicas(plane: ControlPlane, apps_path: str) -> int:
    (page,) = await plane.send([("GET", f"{apps_path}/replicasets", None)])
    return sum(each["status"]["replicas"] for each in page["items"])


async def _last_event(plane: ControlPlane, namespace: str) -> float:
    """When the number of events stopped growing. Their final number is unknown, as kube-scheduler may drop some."""
    count, changed = -1, time.monotonic()
    while (now := time.monotonic()) < changed + _QUIET_SECONDS:
        (page,) = await plane.send([("GET", f"/api/v1/namespaces/{namespace}/events?limit=1", None)])
        if (found := page["metadata"].get("remainingItemCount", 0)) != count:
            count, changed = found, now
        await asyncio.sleep(_POLL_SECONDS)
    return changed


def _cpu_seconds(parts: dict[str, list[Process]]) -> dict[str, float]:
    return {name: sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in part) for name, part in parts.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--deployments", type=int, default=20, help="of each kind")
    parser.add_argument("--replicas", type=int, default=100)
    options = parser.parse_args()

    def rates(scheduler: str, *processes: Process) -> list[float]:
        found = [
            asyncio.run(measure(plane, scheduler, list(processes), kind, options.deployments, options.replicas))
            for kind in _KINDS
        ]
        processes[0].kill()
        return found

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        plane = ControlPlane(Path(folder), stack)
        nodes = (node(f"n{number}") for number in range(options.nodes))
        plane.calls(("POST", "/api/v1/nodes", _in_zone(each, number)) for number, each in enumerate(nodes))
        plane.start_controllers("deployment,replicaset")
        theirs = rates("default-scheduler", plane.start_kube_scheduler())
        cluster = stack.enter_context(LocalCluster(Path(folder) / "ringyard", flags={"session-timeout": "30s"}))
        ours = rates("ringyard", plane.start_bridge(cluster.urls), *cluster.processes)
    targets = [
        Target(f"bindings/s with {kind}, over kube-scheduler's", rate / other, 2, True)
        for kind, rate, other in zip(_KINDS, ours, theirs, strict=True)
    ]
    print(*targets, sep="\n")
    return 0 if all(target.met for target in targets) else 1


def _in_zone(made: dict[str, Any], number: int) -> dict[str, Any]:
    made["metadata"]["labels"][_ZONE] = f"z{number % _ZONES}"
    return made


if __name__ == "__main__":
    sys.exit(main())
