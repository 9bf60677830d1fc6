"""The OpenStack bridge's loop, which syncs allocations, hosts and pools."""

import asyncio
import time
from collections.abc import Mapping

from ringyard import ApiError, AsyncClient, Request, RingyardError
from ringyard.bridges.attachment import Attachment
from ringyard.bridges.hosts import Description, HostSync, is_on, spelled
from ringyard.bridges.ledger import Ledger, LedgerFollower, for_each
from ringyard.bridges.openstack import planner
from ringyard.bridges.openstack.placement import CONCURRENT_UPDATE, Marks, PlacementApi, ProviderCache
from ringyard.bridges.openstack.planner import Claims
from ringyard.bridges.openstack.providers import KIND, Allocation, Cloud, cloud_of
from ringyard.bridges.running import RELOAD_SECONDS, BridgeFailures, PlatformError, log, woken


class PoolSync:
    def __init__(self, client: AsyncClient, platform: str) -> None:
        self._client, self._platform = client, platform
        self._stored: dict[str, Description | None] = {}

    async def load(self) -> None:
        self._stored = {pool.name: None async for pool in self._client.list_pools() if is_on(pool.name, self._platform)}

    async def write(self, pools: Mapping[str, Description]) -> None:
        for name, pool in pools.items():
            if self._stored.get(name) != pool:
                await self._client.put_pool(name, {"resources": spelled(pool.resources), "where": pool.labels})
                self._stored[name] = pool
        for name in sorted(self._stored.keys() - pools.keys()):
            try:
                await self._client.delete_pool(name)
            except ApiError as error:
                if error.code == "in_use":  # No host carries its label any more, so it gets nothing new.
                    continue
                if error.code != "not_found":
                    raise
            del self._stored[name]


_PASS_SECONDS = 0.05  # Lets changes gather.
_REFUSALS = (400, 409)


class Bridge:
    """The bridge's loop: read both sides, reconcile the allocations, then describe the hosts."""

    def __init__(self, placement: PlacementApi, client: AsyncClient, platform: str, poll_seconds: float) -> None:
        self._placement, self._platform, self._poll_seconds = placement, platform, poll_seconds
        self._changed = asyncio.Event()
        self._openstack, self._ringyard = BridgeFailures("Placement"), BridgeFailures("Ringyard")
        self._ledger = Ledger(platform, KIND)
        self._follower = LedgerFollower(client, self._ledger, self._ringyard, self._changed.set, self._join)
        self._marks = Marks(placement, platform)
        self._attachment = Attachment(client, self._marks)
        self._cloud_ids: list[str] = []
        self._survey = ProviderCache(placement)
        self._hosts, self._pools = HostSync(client, platform), PoolSync(client, platform)
        self._claims = Claims()
        self._refused: dict[str | None, str] = {}  # Placement's words, by the request's uid.
        self._familiar: set[str] = set()
        self._next_poll = self._next_reload = 0.0
        self._announced = self._has_loaded = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follower.listen())
            while True:
                await asyncio.sleep(_PASS_SECONDS)
                await woken(self._changed, self._next_poll - time.monotonic())
                try:
                    if self._follower.opened:
                        await self._step()
                except PlatformError as error:
                    self._next_poll = 0.0  # A write may have landed unseen.
                    if not self._has_loaded:
                        self._follower.distrust()
                    await asyncio.sleep(self._openstack.failed("calls", error))
                except RingyardError as error:
                    self._follower.distrust()
                    await asyncio.sleep(self._ringyard.failed("requests", error))

    async def _join(self) -> None:
        self._has_loaded = False
        await self._attachment.join()
        await self._hosts.check_role()
        self._cloud_ids = await self._marks.cloud_ids(self._survey.providers)

    async def _step(self) -> None:
        began = time.monotonic()
        if polled := began >= self._next_poll:
            await self._survey.poll(everything=began >= self._next_reload)
            self._next_poll = time.monotonic() + self._poll_seconds
            if began >= self._next_reload:
                self._next_reload = time.monotonic() + RELOAD_SECONDS
                self._follower.distrust()
        if relisted := await self._follower.catch_up():
            await self._hosts.load(self._cloud_ids)
            await self._pools.load()
            self._has_loaded = True
        elif any(seat.instance.host not in self._hosts.stored for seat in self._ledger.seats.values()):
            await self._hosts.load(self._cloud_ids)  # They may be another cloud's, under the same name.
        if not (self._ledger.take_changes() or polled or relisted):
            return

        cloud = self._cloud()
        plan = planner.plan(cloud, self._ledger)
        await self._attachment.settle(plan.removals, set(plan.removals).__contains__)
        plan.removals = [consumer for consumer in plan.removals if consumer not in self._attachment.spared]
        self._spare_strangers(plan, cloud, relisted)
        done = await self._allocate(plan, cloud)
        done += self._claims.lapsed(self._ledger, plan.absent, began if polled else None, time.monotonic())
        # Hosts come first: what waits for the room must not be sent where Placement has just refused.
        hosts, pools = planner.describe(self._cloud(), self._ledger)
        await self._hosts.write(dict.fromkeys(self._hosts.stored) | hosts)
        await self._pools.write(pools)
        await for_each(self._follower.release, done)
        self._openstack.passed("calls")
        self._ringyard.passed("requests")
        if not self._announced:
            self._announced = True
            log.info("mirroring %d hosts and %d pools as %s", len(hosts), len(pools), self._platform)

    def _cloud(self) -> Cloud:
        return cloud_of(self._survey.providers, self._platform, self._cloud_ids[0])

    def _spare_strangers(self, plan: planner.AllocationChanges, cloud: Cloud, relisted: bool) -> None:
        """Another copy of the bridge may have written a consumer whose request this one has yet to hear of."""
        if relisted:
            self._familiar.update(plan.removals)
        elif not self._familiar.issuperset(plan.removals):
            plan.removals = [consumer for consumer in plan.removals if consumer in self._familiar]
            self._follower.distrust()
            self._changed.set()
        self._familiar = (self._familiar & cloud.allocations.keys()) | planner.consumers(self._ledger)

    async def _allocate(self, plan: planner.AllocationChanges, cloud: Cloud) -> list[Request]:
        """Return the requests to undo. Writes go one by one, as those to one provider would only conflict."""
        for consumer in plan.removals:
            await self._write({consumer: {}}, cloud)
        undone, refused = [], {}
        for request, allocations in plan.writes:
            if (refusal := await self._write(allocations, cloud)) is None:
                continue
            refused[request.uid] = refusal
            if any(consumer in cloud.allocations for consumer in allocations):
                if self._refused.get(request.uid) != refusal:
                    log.warning("cannot change the allocations of %s/%s: %s", request.tenant, request.id, refusal)
            elif request.uid in self._refused:
                log.warning("releasing %s/%s: %s", request.tenant, request.id, refusal)
                undone.append(request)
            else:
                self._next_poll = 0.0  # The room may only be held by something that has just ended: look once more.
        self._refused = refused
        written = [*plan.removals, *(consumer for _, allocations in plan.writes for consumer in allocations)]
        new = [provider for _, allocations in plan.writes for each in allocations.values() for provider in each]
        await self._survey.read_allocations(
            [*new, *(old for each in written for old in cloud.allocations.get(each, ()))]
        )
        return undone

    async def _write(self, allocations: dict[str, Allocation], cloud: Cloud) -> str | None:
        """Return Placement's refusal. After a lost race there is none, and the next poll tries again."""
        try:
            await self._placement.write(allocations, cloud.generations)
        except PlatformError as error:
            if error.status not in _REFUSALS or not error.code:
                raise
            return None if error.code == CONCURRENT_UPDATE else str(error)
        return None
