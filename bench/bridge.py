"""The Kubernetes bridge's binding rate beside kube-scheduler's, on one API server.

Each in turn binds a backlog that is there when it starts, then pods as 32 clients create them. A pod counts when a
watch sees it bound. Each runs under its own RBAC: kube-scheduler unthrottled, the bridge with 3 replicas on ZooKeeper.
"with events" is the second phase until each pod's event is written too. CPU times are per pod.
Needs `sh scripts/integration/bridges.sh PYTHON`.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import psutil

from bench.control_plane import START_SECONDS, ControlPlane, node, pod
from bench.targets import Target
from ringyard.local.cluster import LocalCluster
from ringyard.local.process import Process

_METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}


async def watch_bindings(plane: ControlPlane, path: str, bound: dict[str, float]) -> None:
    query = {"watch": "1", "fieldSelector": "spec.nodeName!=", "resourceVersion": "0"}
    async with plane.session() as session:
        while True:  # The server ends a watch that falls behind.
            async with session.get(path, params=query, headers=_METADATA_ONLY) as reply:
                async for line in reply.content:
                    metadata = json.loads(line)["object"]["metadata"]
                    query["resourceVersion"] = metadata.get("resourceVersion", "0")
                    if "name" in metadata:
                        bound.setdefault(metadata["name"], time.monotonic())


async def measure(
    plane: ControlPlane, scheduler: str, count: int, start: Callable[[], Process], helpers: list[Process]
) -> dict[str, float]:
    path, bound = f"/api/v1/namespaces/{scheduler}-pods/pods", dict[str, float]()

    async def create(phase: str) -> None:
        await plane.send(("POST", path, pod(f"{phase}-{number}", schedulerName=scheduler)) for number in range(count))

    async def last_binding(total: int) -> float:
        async with asyncio.timeout(START_SECONDS):
            while len(bound) < total and not watching.done():
                await asyncio.sleep(0.02)
        if watching.done():
            await watching
        return max(bound.values())

    def cpu_seconds() -> dict[str, float]:
        parts = {"scheduler": [process], "ringyard": helpers, "api_server": [plane.server, plane.etcd]}
        return {name: sum(sum(psutil.Process(p.pid).cpu_times()[:2]) for p in part) for name, part in parts.items()}

    def cost(before: dict[str, float]) -> dict[str, float]:
        return {f"{name}_cpu_ms": (now - before[name]) / count * 1000 for name, now in cpu_seconds().items()}

    await plane.send([("POST", "/api/v1/namespaces", {"metadata": {"name": f"{scheduler}-pods"}})])
    await create("backlog")
    watching = asyncio.create_task(watch_bindings(plane, path, bound))
    process = start()
    await last_binding(1)
    spent = cpu_seconds()
    figures = {"backlog": {"per_s": (count - 1) / (await last_binding(count) - min(bound.values())), **cost(spent)}}
    await _all_events_written(plane, f"{scheduler}-pods", count)
    began, spent = time.monotonic(), cpu_seconds()
    await create("load")
    figures["created"] = {"per_s": count / (await last_binding(2 * count) - began), **cost(spent)}
    await _all_events_written(plane, f"{scheduler}-pods", 2 * count)
    figures["with events"] = {"per_s": count / (time.monotonic() - began), **cost(spent)}
    process.kill()
    watching.cancel()
    for phase, row in figures.items():
        print(f"{scheduler:<18}{phase:<12}", *(f"{name}={value:<7.2f}" for name, value in row.items()), flush=True)
    return {phase: row["per_s"] for phase, row in figures.items()}


async def _all_events_written(plane: ControlPlane, namespace: str, count: int) -> None:
    """Both write a pod's event after its binding. kube-scheduler drops events when it has too many."""
    last = -1
    while True:
        (page,) = await plane.send([("GET", f"/api/v1/namespaces/{namespace}/events?limit=1", None)])
        written = len(page["items"]) + page["metadata"].get("remainingItemCount", 0)
        if written >= count or written == last:
            return
        last = written
        await asyncio.sleep(0.25)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=1000, help="in each phase")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        plane = ControlPlane(Path(folder), stack)
        plane.calls(("POST", "/api/v1/nodes", node(f"n{number}")) for number in range(options.nodes))
        theirs = asyncio.run(measure(plane, "default-scheduler", options.pods, plane.start_kube_scheduler, []))
        # The bridge starts on empty nodes too.
        pods = (f"{phase}-{number}" for phase in ("backlog", "load") for number in range(options.pods))
        plane.calls(("DELETE", f"/api/v1/namespaces/default-scheduler-pods/pods/{name}", None) for name in pods)
        cluster = stack.enter_context(LocalCluster(Path(folder) / "ringyard", flags={"session-timeout": "30s"}))
        ours = asyncio.run(
            measure(plane, "ringyard", options.pods, lambda: plane.start_bridge(cluster.urls), cluster.processes)
        )
    phases = {"backlog": "from a backlog", "created": "as pods are created"}
    targets = [
        Target(f"bindings/s {phase}, over kube-scheduler's", ours[key] / theirs[key], 1, True)
        for key, phase in phases.items()
    ]
    print(*targets, sep="\n")
    return 0 if all(target.met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
