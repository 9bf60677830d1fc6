"""Tell a pod's owner what happened: by an event, and for a pending pod by its condition, which autoscalers read."""

import asyncio
from datetime import UTC, datetime
from typing import Any

from ringyard.bridges.kubernetes.api import Api, is_about_object
from ringyard.bridges.kubernetes.cluster import Cluster
from ringyard.bridges.kubernetes.objects import SCHEDULER_NAME, Pod
from ringyard.bridges.trouble import PlatformError, Trouble

_LONGEST_MESSAGE = 1000
_FAILED = "FailedScheduling"


class Notices:
    """One is sent at a time, and a pod's newest replaces its last, so they never crowd out bindings."""

    def __init__(self, api: Api, cluster: Cluster) -> None:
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

    async def run(self, trouble: Trouble) -> None:
        while True:
            while not self._unsent:
                self._more.clear()
                await self._more.wait()
            uid = next(iter(self._unsent))
            reason, message = self._unsent.pop(uid)
            pod = self._cluster.pending(uid) if reason == _FAILED else self._cluster.pods.get(uid)
            try:
                if pod:
                    await self._send(pod, reason, message)
                    trouble.passed("events")
            except PlatformError as error:
                self._said.pop(uid, None)  # The next review says it again.
                if not is_about_object(error):
                    await asyncio.sleep(trouble.failed("events", error))

    async def _send(self, pod: Pod, reason: str, message: str) -> None:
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
