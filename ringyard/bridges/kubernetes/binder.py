"""Bind and evict pods, many at a time. Both name the pod's uid, so neither can hit another pod of the same name."""

import asyncio
from collections.abc import Callable

from ringyard.bridges.kubernetes.api import Api, is_about_object
from ringyard.bridges.kubernetes.cluster import Cluster
from ringyard.bridges.kubernetes.lease import Lease
from ringyard.bridges.kubernetes.notices import Notices, pod_path
from ringyard.bridges.kubernetes.objects import SEAT, Pod
from ringyard.bridges.kubernetes.seats import Binding
from ringyard.bridges.trouble import PlatformError, Trouble, log

_CALLS_AT_ONCE = 32
_WATCH_LAG_SECONDS = 2.0


class Binder:
    def __init__(
        self,
        api: Api,
        lease: Lease,
        cluster: Cluster,
        notices: Notices,
        trouble: Trouble,
        tasks: asyncio.TaskGroup,
        wake: Callable[[], None],
    ) -> None:
        self._api, self._cluster, self._notices, self._trouble = api, cluster, notices, trouble
        self._lease, self._tasks, self._wake = lease, tasks, wake
        self._slots = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._evicting: set[str] = set()
        self.backlog = 0

    def bind(self, binding: Binding) -> None:
        self.backlog += 1
        self._tasks.create_task(self._bind(*binding))

    def evict(self, pod: Pod) -> None:
        if pod.uid not in self._evicting:
            self._evicting.add(pod.uid)
            self._tasks.create_task(self._evict(pod))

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
        metadata, options = {"name": pod.metadata.name}, {"preconditions": {"uid": pod.uid}}
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}
        while (current := self._cluster.running(pod.uid)) and not current.metadata.deletion_timestamp:
            pause, _ = await self._post(pod, "eviction", body)
            await asyncio.sleep(pause)
        self._evicting.discard(pod.uid)

    async def _post(self, pod: Pod, subresource: str, body: object) -> tuple[float, PlatformError | None]:
        """Return how long to wait before another try, and the failure."""
        async with self._slots:
            if not self._lease.held:
                return _WATCH_LAG_SECONDS, PlatformError("the bridge could not renew its lease in time")
            try:
                await self._api.call("POST", f"{pod_path(pod)}/{subresource}", body)
            except PlatformError as error:
                pause = 0.0 if is_about_object(error) else self._trouble.failed(subresource, error)
                return max(pause, _WATCH_LAG_SECONDS), error
        self._trouble.passed(subresource)
        return _WATCH_LAG_SECONDS, None
