"""The Kubernetes bridge's loop, and its writes to pods: bindings, evictions, events and conditions."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from ringyard import ApiError, AsyncClient, Request, RingyardError
from ringyard.bridges.attachment import Attachment
from ringyard.bridges.hosts import Amounts, HostSync, is_id, spelled
from ringyard.bridges.kubernetes.api import Api, Lease, Watch, into, is_about_object
from ringyard.bridges.kubernetes.cluster import JOINING, PENDING, ClusterCache, Disk, Drivers, VolumeClaim
from ringyard.bridges.kubernetes.objects import SCHEDULER_NAME, SEAT, Node, Object, Pod
from ringyard.bridges.kubernetes.planner import Binding, PodActions, PodPlanner
from ringyard.bridges.kubernetes.requests import KIND, BridgeSettings, Document
from ringyard.bridges.ledger import Key, Ledger, LedgerFollower, for_each, key_of
from ringyard.bridges.running import RELOAD_SECONDS, BridgeFailures, PlatformError, log, woken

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


_CALLS_AT_ONCE = 32
_WATCH_LAG_SECONDS = 2.0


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


_BATCH = 128
"""Also the most bindings that may be waiting when more is submitted, which keeps each soon after its check."""
_PASS_SECONDS = 0.002  # Lets changes gather.
_BATCHING_SECONDS = 0.04  # While pods trickle in, this makes one call of many. The first after a lull does not wait.
_REVIEW_SECONDS = 2.0
_REVIEW_SECONDS_PER_POD = 0.002


async def run_bridge(
    api: Api, client: AsyncClient, platform: str, settings: BridgeSettings, lease_namespace: str
) -> None:
    trouble = BridgeFailures("Kubernetes")
    lease = Lease(api, lease_namespace, trouble)
    await lease.run(lambda: _Bridge(api, lease, trouble, client, platform, settings).run())


class _Bridge:
    """The bridge's loop: catch up with both sides, plan, and carry the plan out."""

    def __init__(
        self,
        api: Api,
        lease: Lease,
        trouble: BridgeFailures,
        client: AsyncClient,
        platform: str,
        settings: BridgeSettings,
    ) -> None:
        self._api, self._lease, self._client, self._settings = api, lease, client, settings
        self._changed = asyncio.Event()
        self._kubernetes, self._ringyard = trouble, BridgeFailures("Ringyard")
        self._cluster = cluster = ClusterCache(platform)
        ledger = Ledger(platform, KIND)
        self._planner = PodPlanner(cluster, ledger, settings)
        self._follower = LedgerFollower(
            client, ledger, self._ringyard, self._changed.set, self._join, self._is_named_by_a_pod
        )
        self._attachment = Attachment(client, lease)
        self._host_sync = HostSync(client, platform)
        self._notices = Notices(api, cluster)
        wake, storage = self._changed.set, cluster.storage
        self._watches = (
            Watch(api, "/api/v1/namespaces", Object, cluster.put_namespace, wake),
            Watch(api, "/api/v1/nodes", Node, cluster.put_node, wake),
            Watch(api, "/api/v1/pods", Pod, self._put_pod, wake),
            Watch(api, "/api/v1/persistentvolumeclaims", VolumeClaim, into(storage.claims), wake),
            Watch(api, "/api/v1/persistentvolumes", Disk, into(storage.disks), wake),
            Watch(api, "/apis/storage.k8s.io/v1/csinodes", Drivers, into(storage.drivers), wake),
        )
        self._next_review = self._next_reload = 0.0
        self._announced = self._is_trickling = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for watch in self._watches:
                tasks.create_task(watch.run(self._kubernetes))
            tasks.create_task(self._follower.listen())
            tasks.create_task(self._notices.run(self._kubernetes))
            binder = Binder(
                self._api, self._lease, self._cluster, self._notices, self._kubernetes, tasks, self._changed.set
            )
            while True:
                await asyncio.sleep(_BATCHING_SECONDS if self._is_trickling else _PASS_SECONDS)
                await woken(self._changed, _REVIEW_SECONDS / 4)
                try:
                    await self._step(binder)
                except RingyardError as error:
                    self._follower.distrust()  # Some of the plan may not have been carried out.
                    await asyncio.sleep(self._ringyard.failed("requests", error))
                except PlatformError as error:
                    self._follower.distrust()
                    await asyncio.sleep(self._kubernetes.failed("lease", error))

    async def _join(self) -> None:
        await self._attachment.join()
        await self._host_sync.check_role()

    def _put_pod(self, uid: str, pod: Pod | None) -> None:
        if pod and is_id(name := pod.metadata.annotations.request):
            known = self._cluster.pods.get(uid)
            if known is None or known.metadata.annotations.request != name:
                self._follower.doubt((self._settings.tenant_of(pod), name))
        self._cluster.put_pod(uid, pod)

    def _is_named_by_a_pod(self, key: Key) -> bool:
        """Reading every other request that is placed would cost Ringyard a call for each."""
        return bool(self._cluster.find(JOINING, key[1]))

    def _sees_both_sides(self) -> bool:
        return self._lease.held and self._follower.opened and all(watch.current for watch in self._watches)

    async def _step(self, binder: Binder) -> None:
        self._is_trickling = False
        if not self._sees_both_sides():
            return
        if time.monotonic() >= self._next_reload:
            self._follower.distrust()
        if await self._follower.catch_up():
            await self._host_sync.load([self._cluster.identity])
            self._planner.start_over()
            self._next_reload = time.monotonic() + RELOAD_SECONDS
        if not self._sees_both_sides():
            return
        await self._attachment.settle(self._cluster.pods, self._planner.has_lost_its_seat)
        departed: set[str] = set()
        if time.monotonic() >= self._next_review:
            self._review()
            departed = self._host_sync.stored.keys() - self._cluster.node_names.keys()

        plan = self._planner.plan(_BATCH if binder.backlog < _BATCH else 0)
        plan.hosts = dict.fromkeys(departed) | plan.hosts
        await self._carry_out(plan, binder)
        if plan.submissions and self._sees_both_sides():
            await self._carry_out(self._planner.plan(0), binder)  # Binds what was just placed.
        self._ringyard.passed("requests")
        can_go_on = self._planner.has_more and binder.backlog < _BATCH
        self._is_trickling = not can_go_on and bool(plan.submissions or binder.backlog)
        if can_go_on:
            self._changed.set()
        if not self._announced:
            self._announced = True
            log.info("mirroring %d nodes as %s", len(self._cluster.machines), self._cluster.platform)

    async def _carry_out(self, plan: PodActions, binder: Binder) -> None:
        for binding in plan.bindings:
            binder.bind(binding)
        for pod in plan.evictions:
            if pod.uid not in self._attachment.spared:
                binder.evict(pod)
        for uid, message in plan.notices.items():
            self._notices.pending(uid, message)
        await self._host_sync.write(plan.hosts)
        await for_each(self._follower.release, plan.releases)
        await for_each(self._shrink, plan.shrunk, at_once=1)
        await self._submit(plan.submissions)
        if plan.submissions or plan.releases or plan.shrunk:
            self._changed.set()

    def _review(self) -> None:
        waiting = sum(1 for _ in self._cluster.find(PENDING))
        self._next_review = time.monotonic() + _REVIEW_SECONDS + waiting * _REVIEW_SECONDS_PER_POD
        self._planner.review()
        self._notices.tidy()

    async def _shrink(self, shrunk: tuple[Request, str, Amounts]) -> None:
        request, member, amounts = shrunk
        try:
            await self._client.resize(request, member=member, resources=spelled(amounts))
        except ApiError as error:
            if error.code != "not_found":
                log.warning("cannot give back a pod's room in the request %s: %s", request.id, error)
                return
        self._follower.doubt(key_of(request))

    async def _submit(self, documents: list[Document]) -> None:
        # A large group goes alone, or the batch could pass the limit of a body.
        small = [each for each in documents if len(each["members"]) == 1 and len(each["members"][0]["where"]) < 20_000]
        for batch in [small, *([each] for each in documents if each not in small)]:
            for document, result in zip(batch, await self._client.submit_batch(batch) if batch else (), strict=True):
                if isinstance(result, Request):
                    self._follower.submitted(result)
                elif not isinstance(result, ApiError) or result.status in (401, 403):
                    raise result
                elif result.code == "id_conflict":
                    self._follower.doubt((document["tenant"], document["id"]))
                else:
                    for member in document["members"]:
                        self._notices.pending(member["name"], f"Ringyard refused its request: {result}")
