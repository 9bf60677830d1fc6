"""The bridge's writes to Kubernetes: bindings of pods and volumes, evictions, nominations, events and conditions."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from ringyard.bridges.kubernetes import rules
from ringyard.bridges.kubernetes.api import Api, Lease, is_about_object
from ringyard.bridges.kubernetes.cluster import ClusterCache
from ringyard.bridges.kubernetes.objects import SCHEDULER_NAME, SEAT, SELECTED_NODE, Pod
from ringyard.bridges.kubernetes.planner import Binding
from ringyard.bridges.kubernetes.preemption import Nomination
from ringyard.bridges.kubernetes.volumes import VolumeBinding
from ringyard.bridges.running import BridgeFailures, PlatformError, log

_LONGEST_MESSAGE = 1000
_FAILED = "FailedScheduling"


class Notices:
    """Sends pods' events, and the conditions that autoscalers read.

    One is sent at a time, and a pod's newest replaces its last, so they never crowd out bindings.
    """

    def __init__(self, api: Api, cluster: ClusterCache) -> None:
        self._api, self._cluster = api, cluster
        self._unsent: dict[str, tuple[str, str]] = {}
        self._said: dict[str, str] = {}
        self._more = asyncio.Event()

    def pending(self, uid: str, message: str) -> None:
        if self._said.get(uid) != message:
            self._said[uid] = message
            self.tell(uid, _FAILED, message)

    def tell(self, uid: str, reason: str, message: str) -> None:
        self._unsent[uid] = (reason, message[:_LONGEST_MESSAGE])
        self._more.set()

    def tidy(self) -> None:
        self._said = {uid: message for uid, message in self._said.items() if uid in self._cluster.pods}
        self._unsent = {uid: notice for uid, notice in self._unsent.items() if uid in self._cluster.pods}

    async def run(self, trouble: BridgeFailures) -> None:
        while True:
            while not self._unsent:
                self._more.clear()
                await self._more.wait()
            uid = next(iter(self._unsent))
            reason, message = self._unsent.pop(uid)
            pod = self._cluster.pending(uid) if reason == _FAILED else self._cluster.pods.get(uid)
            try:
                if pod:
                    await self.send(pod, reason, message)
                    trouble.passed("events")
            except PlatformError as error:
                self._said.pop(uid, None)  # The next review says it again.
                if not is_about_object(error):
                    await asyncio.sleep(trouble.failed("events", error))

    async def send(self, pod: Pod, reason: str, message: str) -> None:
        metadata, now = pod.metadata, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        if reason == _FAILED:
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
            if not any((each.type, each.reason) == ("PodScheduled", "Unschedulable") for each in pod.status.conditions):
                condition["lastTransitionTime"] = now
            # With the version, this cannot land on a pod that was bound meanwhile.
            patch = {"metadata": {"resourceVersion": metadata.resource_version}, "status": {"conditions": [condition]}}
            await self._api.call("PATCH", f"{pod_path(pod)}/status", patch)
        subject = {"apiVersion": "v1", "kind": "Pod", "namespace": metadata.namespace, "name": metadata.name}
        event: dict[str, Any] = {
            "metadata": {"generateName": f"{metadata.name[:50].rstrip('.-')}-"},
            "involvedObject": subject | {"uid": pod.uid},
            "type": "Normal" if reason == "Scheduled" else "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": SCHEDULER_NAME},
        }
        times = {"firstTimestamp": now, "lastTimestamp": now, "count": 1}
        await self._api.call("POST", f"/api/v1/namespaces/{metadata.namespace}/events", event | times)


def pod_path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.metadata.namespace}/pods/{pod.metadata.name}"


def _eviction(pod: Pod) -> object:
    metadata, options = {"name": pod.metadata.name}, {"preconditions": {"uid": pod.uid}}
    return {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}


_CALLS_AT_ONCE = 32
_WATCH_LAG_SECONDS = 2.0
_VOLUME_SECONDS = 600.0  # As in kube-scheduler.
_VOLUME_POLL_SECONDS = 0.1


class Binder:
    """Binds and evicts pods, many at a time. Both calls name the pod's uid, so neither can hit a namesake."""

    def __init__(
        self,
        api: Api,
        lease: Lease,
        cluster: ClusterCache,
        notices: Notices,
        trouble: BridgeFailures,
        tasks: asyncio.TaskGroup,
        wake: Callable[[], None],
        refuse: Callable[[str, str, str], None],
    ) -> None:
        self._api, self._cluster, self._notices, self._trouble = api, cluster, notices, trouble
        self._lease, self._tasks, self._wake, self._refuse = lease, tasks, wake, refuse
        self._slots = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._evicting: set[str] = set()
        self.backlog = 0

    def bind(self, binding: Binding) -> None:
        if binding.volumes:
            self._tasks.create_task(self._bind_with_volumes(binding))
        else:
            self.backlog += 1
            self._tasks.create_task(self._bind(binding.pod, binding.node, binding.seat))

    def preempt(self, nomination: Nomination) -> None:
        self._tasks.create_task(self._nominate(nomination.pod, nomination.node))
        for victim in nomination.victims:
            self._tasks.create_task(self._preempt(victim, nomination.pod))

    def evict(self, pod: Pod) -> None:
        if pod.uid not in self._evicting:
            self._evicting.add(pod.uid)
            self._tasks.create_task(self._evict(pod))

    async def _bind_with_volumes(self, binding: Binding) -> None:
        pod, node, seat, volumes = binding
        try:
            for volume in volumes:
                await self._ask_for(volume)
            await self._wait_for_volumes(binding)
        except PlatformError as error:
            self._refuse(pod.uid, node, f"its volumes could not be bound on {node}: {error}")
            self._cluster.unassume(pod.uid)
            return self._wake()
        self.backlog += 1
        return await self._bind(pod, node, seat)

    async def _ask_for(self, volume: VolumeBinding) -> None:
        """Kubernetes' volume controller, or the provisioner, does the rest. The version makes a rival's write fail."""
        claim, disk = volume.claim.metadata, volume.disk
        if disk and disk.spec.claim_ref and disk.spec.claim_ref.uid:
            return
        if disk:
            reference = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "uid": claim.uid}
            notes = {} if disk.spec.claim_ref else {"pv.kubernetes.io/bound-by-controller": "yes"}
            path, metadata = f"/api/v1/persistentvolumes/{disk.key}", disk.metadata
            change = {"spec": {"claimRef": reference | {"namespace": claim.namespace, "name": claim.name}}}
        elif claim.annotations.selected_node:
            return
        else:
            path, metadata = f"/api/v1/namespaces/{claim.namespace}/persistentvolumeclaims/{claim.name}", claim
            notes, change = {SELECTED_NODE: volume.node}, {}
        patch = {"metadata": {"resourceVersion": metadata.resource_version, "annotations": notes}, **change}
        if failure := (await self._call("volumes", "PATCH", path, patch))[1]:
            raise failure

    async def _wait_for_volumes(self, binding: Binding) -> None:
        cluster, deadline = self._cluster, time.monotonic() + _VOLUME_SECONDS
        while sum(map(self._is_bound, binding.volumes)) < len(binding.volumes):
            if time.monotonic() > deadline:
                raise PlatformError(f"they were not ready within {_VOLUME_SECONDS:.0f} s")
            if binding.pod.uid not in cluster.storage.assumed:
                raise PlatformError("the pod is no longer pending")
            await asyncio.sleep(_VOLUME_POLL_SECONDS)
        if binding.node not in cluster.machines or not cluster.running(binding.pod.uid):
            raise PlatformError("the pod or the node has gone")
        with cluster.without([binding.pod]):
            if cause := rules.veto(binding.pod, binding.node, cluster):
                raise PlatformError(f"the node is now ruled out by {cause}")

    def _is_bound(self, volume: VolumeBinding) -> bool:
        """Raises if it never will be."""
        storage, name = self._cluster.storage, volume.claim.metadata.name
        if (claim := storage.claims.get(volume.claim.key)) is None:
            raise PlatformError(f"the claim {name} has gone")
        if storage.is_bound(claim):
            return True
        if volume.disk:
            disk = storage.disks.get(volume.disk.key)
            if disk is None or not (disk.spec.claim_ref or disk.metadata == volume.disk.metadata):
                raise PlatformError(f"the volume {volume.disk.key} is no longer meant for the claim {name}")
        elif claim.metadata != volume.claim.metadata and claim.metadata.annotations.selected_node != volume.node:
            raise PlatformError(f"the provisioner gave the claim {name} back")
        return False

    async def _nominate(self, pod: Pod, node: str) -> None:
        """Autoscalers read it, and so does the next copy of the bridge."""
        patch = {"metadata": {"uid": pod.uid}, "status": {"nominatedNodeName": node}}
        await self._call("nominations", "PATCH", f"{pod_path(pod)}/status", patch)

    async def _preempt(self, victim: Pod, preemptor: Pod) -> None:
        """It is tried once. If a budget has run out meanwhile, the next review chooses anew."""
        cause = f"to make room for the pod {preemptor.uid} on {victim.spec.node_name}"
        log.info("evicting %s for %s", victim.title, preemptor.title)
        if (await self._post(victim, "eviction", _eviction(victim)))[1]:
            self._cluster.evicted.discard(victim.uid)
            return
        with suppress(PlatformError):
            await self._notices.send(victim, "Preempted", cause)

    async def _bind(self, pod: Pod, node: str, seat: str) -> None:
        metadata = {"name": pod.metadata.name, "uid": pod.uid, "annotations": {SEAT: seat}}
        body = {"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"kind": "Node", "name": node}}
        pause, failure = await self._post(pod, "binding", body)
        self.backlog -= 1
        self._wake()
        if failure is None:
            return self._notices.tell(pod.uid, "Scheduled", f"Ringyard placed {pod.title} on {node}")
        # Its request stands. If the watch does not show the pod bound or gone by then, it is judged and bound anew.
        await asyncio.sleep(pause)
        self._cluster.unassume(pod.uid)
        if not is_about_object(failure):
            self._notices.pending(pod.uid, f"the binding failed: {failure}")
        return self._wake()

    async def _evict(self, pod: Pod) -> None:
        """An eviction, unlike a deletion, waits for the pod's disruption budget."""
        cause = f"its place in the request {pod.metadata.annotations.request} has ended"
        log.info("evicting %s: %s", pod.title, cause)
        self._notices.tell(pod.uid, "Evicting", cause)
        while (current := self._cluster.running(pod.uid)) and not current.metadata.deletion_timestamp:
            pause, _ = await self._post(pod, "eviction", _eviction(pod))
            await asyncio.sleep(pause)
        self._evicting.discard(pod.uid)

    async def _post(self, pod: Pod, subresource: str, body: object) -> tuple[float, PlatformError | None]:
        return await self._call(subresource, "POST", f"{pod_path(pod)}/{subresource}", body)

    async def _call(self, activity: str, method: str, path: str, body: object) -> tuple[float, PlatformError | None]:
        """Return how long to wait before another try, and the failure."""
        async with self._slots:
            if not self._lease.held:
                return _WATCH_LAG_SECONDS, PlatformError("the bridge could not renew its lease in time")
            try:
                await self._api.call(method, path, body)
            except PlatformError as error:
                pause = 0.0 if is_about_object(error) else self._trouble.failed(activity, error)
                return max(pause, _WATCH_LAG_SECONDS), error
        self._trouble.passed(activity)
        return _WATCH_LAG_SECONDS, None
