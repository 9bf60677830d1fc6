"""The Kubernetes bridge's loop."""

import asyncio
import time

from ringyard import ApiError, AsyncClient, Request, RingyardError
from ringyard.bridges.attachment import Attachment
from ringyard.bridges.hosts import Amounts, HostSync, host_name, is_id, spelled
from ringyard.bridges.kubernetes.api import Api, Lease, Watch, into
from ringyard.bridges.kubernetes.cluster import JOINING, PENDING, ClusterCache
from ringyard.bridges.kubernetes.objects import DisruptionBudget, Node, Object, Pod
from ringyard.bridges.kubernetes.planner import PodActions, PodPlanner
from ringyard.bridges.kubernetes.preemption import Nomination
from ringyard.bridges.kubernetes.requests import KIND, BridgeSettings, Document
from ringyard.bridges.kubernetes.volumes import Capacity, CsiDriver, Disk, Drivers, StorageClass, VolumeClaim
from ringyard.bridges.kubernetes.writers import Binder, Notices
from ringyard.bridges.ledger import Key, Ledger, LedgerFollower, for_each, key_of
from ringyard.bridges.running import RELOAD_SECONDS, BridgeFailures, PlatformError, log, woken

_BATCH = 128
"""Also the most bindings that may be waiting when more is submitted, which keeps each soon after its check."""
_REFUSED = 409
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
            Watch(api, "/apis/storage.k8s.io/v1/storageclasses", StorageClass, into(storage.classes), wake),
            Watch(api, "/apis/storage.k8s.io/v1/csidrivers", CsiDriver, into(storage.csi_drivers), wake),
            Watch(api, "/apis/storage.k8s.io/v1/csistoragecapacities", Capacity, into(storage.capacities), wake),
            Watch(api, "/apis/policy/v1/poddisruptionbudgets", DisruptionBudget, into(cluster.budgets), wake),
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
                self._api,
                self._lease,
                self._cluster,
                self._notices,
                self._kubernetes,
                tasks,
                self._changed.set,
                self._planner.refuse,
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
        for key in plan.doubts:
            self._follower.doubt(key)
        await self._preempt(plan.preemptions, binder)
        await self._host_sync.write(plan.hosts)
        await for_each(self._follower.release, plan.releases)
        await for_each(self._shrink, plan.shrunk, at_once=1)
        await self._submit(plan.submissions)
        if plan.submissions or plan.releases or plan.shrunk:
            self._changed.set()

    async def _preempt(self, preemptions: list[list[Nomination]], binder: Binder) -> None:
        for done, nominations in enumerate(preemptions):
            try:
                barred = [each for each in nominations if each.node and not await self._lacks_only_room(each)]
            except RingyardError:
                self._planner.abandon(each for rest in preemptions[done:] for each in rest)
                raise
            if barred:
                self._planner.abandon(nominations, barred)
            else:
                for nomination in nominations:
                    binder.preempt(nomination)

    async def _lacks_only_room(self, nomination: Nomination) -> bool:
        """Nobody is evicted for a pod that a quota, a policy or a cordon in Ringyard would keep off the node."""
        pod, cluster = nomination.pod, self._cluster
        if not cluster.pending(pod.uid):
            return False
        try:
            await self._client.submit(
                dry_run=True,
                tenant=self._settings.tenant_of(pod),
                resources=spelled(cluster.demands[pod.uid]),
                where={"host": host_name(nomination.node, cluster.platform)},
                priority=pod.spec.priority,
                annotations={KIND: {"namespace": pod.metadata.namespace, "pod": pod.metadata.name}},
            )
        except ApiError as error:
            if error.status != _REFUSED:
                raise
            reasons = {reason.partition(":")[0] for reason in error.raw.get("reasons", {})}
            return error.code in ("no_room", "never_fits") and reasons <= {"where", "resource", "reserved"}
        return True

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
