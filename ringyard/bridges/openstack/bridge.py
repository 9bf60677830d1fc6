"""The OpenStack bridge's loop, which syncs allocations, hosts and pools."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from ringyard import ApiError, AsyncClient, Request, RingyardError
from ringyard.bridges.attachment import Attachment
from ringyard.bridges.hosts import Description, HostSync, is_on, spelled
from ringyard.bridges.ledger import Ledger, LedgerFollower, for_each, key_of
from ringyard.bridges.openstack import planner
from ringyard.bridges.openstack.compute import ComputeNodes
from ringyard.bridges.openstack.placement import ANSWERED, CONCURRENT_UPDATE, Marks, PlacementApi, ProviderCache
from ringyard.bridges.openstack.providers import KIND, Allocation, Cloud, cloud_of
from ringyard.bridges.openstack.servers import ClaimChanges, Claims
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
_POLLS_PER_NOVA_POLL = 3  # Nova itself takes a minute to call a service down.


class Bridge:
    """The bridge's loop: read both sides, reconcile the allocations, then describe the hosts."""

    def __init__(self, placement: PlacementApi, client: AsyncClient, platform: str, poll_seconds: float) -> None:
        self._placement, self._platform, self._poll_seconds = placement, platform, poll_seconds
        self._client = client
        self._changed = asyncio.Event()
        self._openstack, self._ringyard = BridgeFailures("Placement"), BridgeFailures("Ringyard")
        self._ledger = Ledger(platform, KIND)
        self._follower = LedgerFollower(client, self._ledger, self._ringyard, self._changed.set, self._join)
        self._marks = Marks(placement, platform)
        self._attachment = Attachment(client, self._marks)
        self._cloud_ids: list[str] = []
        self._survey = ProviderCache(placement)
        self._hosts, self._pools = HostSync(client, platform), PoolSync(client, platform)
        self._claims, self._nodes = Claims(), ComputeNodes(placement.compute)
        self._uncharged: set[str] = set()
        self._refused: dict[str | None, str] = {}  # Placement's words, by the request's uid.
        self._familiar: set[str] = set()
        self._next_poll = self._next_reload = 0.0
        self._announced = self._has_loaded = False

    async def run(self) -> None:
        await self._nodes.poll()  # First, or a restart would uncordon the nodes that are down.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_nodes())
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

    async def _follow_nodes(self) -> None:
        while True:
            await asyncio.sleep(self._poll_seconds * _POLLS_PER_NOVA_POLL)
            await self._nodes.poll()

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
        refused = await self._allocate(plan, cloud)
        cloud = self._cloud()
        claims = self._claims.review(cloud, self._ledger, began if polled else None, time.monotonic())
        await self._charge(claims, cloud)
        # Hosts come first: what waits for the room must not be sent where Placement has just refused.
        hosts, pools = planner.describe(cloud, self._ledger, claims.migrations)
        await self._hosts.write(dict.fromkeys(self._hosts.stored) | hosts)
        await self._pools.write(pools)
        await for_each(self._follower.release, claims.releases)
        await for_each(self._fail, refused)
        await for_each(self._show_refusal, self._misreported())
        self._openstack.passed("calls")
        self._ringyard.passed("requests")
        if not self._announced:
            self._announced = True
            log.info("mirroring %d hosts and %d pools as %s", len(hosts), len(pools), self._platform)

    def _cloud(self) -> Cloud:
        return cloud_of(self._survey.providers, self._platform, self._cloud_ids[0], self._nodes.down)

    async def _charge(self, claims: ClaimChanges, cloud: Cloud) -> None:
        """Book what servers have beyond their claims. It is theirs already, so no quota or gate is asked."""
        for claim, amounts in claims.shrinks:
            self._follower.doubt(key_of(claim))
            with suppress(ApiError):  # The next pass tries again.
                await self._client.resize(claim, spelled(amounts))
        uncharged = set()
        if claims.charges:
            # The room must not count as others' as well, or the adoption would not fit.
            adopting = [(each.server, {each.host: each.amounts}) for each in claims.charges]
            await self._hosts.write(planner.describe(cloud, self._ledger, claims.migrations, adopting)[0])
            outcomes = await self._client.adopt(each.document(self._platform) for each in claims.charges)
            for charge, outcome in zip(claims.charges, outcomes, strict=True):
                if isinstance(outcome, Request):
                    self._ledger.put(key_of(outcome), outcome)
                    continue
                uncharged.add(charge.server)
                if charge.server not in self._uncharged:
                    log.warning("cannot yet charge the server %s on %s: %s", charge.server, charge.host, outcome)
        self._uncharged = uncharged

    async def _fail(self, request: Request) -> None:
        log.warning("%s/%s has failed: %s", request.tenant, request.id, self._refused[request.uid])
        await self._show_refusal(request, ends=True)

    def _misreported(self) -> list[Request]:
        """The placed requests whose `cause` lacks a refusal by Placement, or shows one that is over."""
        return [
            request
            for request in self._ledger.requests.values()
            if request.state == "placed"
            and (request.uid in self._refused) != (request.cause or "").startswith(ANSWERED)
        ]

    async def _show_refusal(self, request: Request, ends: bool = False) -> None:
        cause = self._refused.get(request.uid, "")
        try:
            self._ledger.put(key_of(request), await self._client.fail_request(request, cause=cause, ends=ends))
        except ApiError as error:
            if error.code != "not_found":
                raise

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
        """Return the requests to fail. Writes go one by one, as those to one provider would only conflict."""
        for consumer in plan.removals:
            await self._write({consumer: {}}, cloud)
        failed, refused = [], {}
        for request, allocations in plan.writes:
            if (refusal := await self._write(allocations, cloud)) is None:
                continue
            refused[request.uid] = refusal
            if planner.is_allocated(request, cloud, self._ledger):
                if self._refused.get(request.uid) != refusal:
                    log.warning("cannot change the allocations of %s/%s: %s", request.tenant, request.id, refusal)
            elif request.uid in self._refused:
                failed.append(request)
            else:
                self._next_poll = 0.0  # The room may only be held by something that has just ended: look once more.
        self._refused = refused
        written = [*plan.removals, *(consumer for _, allocations in plan.writes for consumer in allocations)]
        new = [provider for _, allocations in plan.writes for each in allocations.values() for provider in each]
        await self._survey.read_allocations(
            [*new, *(old for each in written for old in cloud.allocations.get(each, ()))]
        )
        return failed

    async def _write(self, allocations: dict[str, Allocation], cloud: Cloud) -> str | None:
        """Return Placement's refusal. After a lost race there is none, and the next poll tries again."""
        try:
            await self._placement.write(allocations, cloud.generations)
        except PlatformError as error:
            if error.status not in _REFUSALS or not error.code:
                raise
            return None if error.code == CONCURRENT_UPDATE else str(error)
        return None
