"""Release a request: credit exactly what it debited, and leave a tombstone, in one transaction."""

import asyncio
from dataclasses import dataclass
from functools import partial

from coordinator import calls
from coordinator.commit.applier import Applier
from coordinator.context import Context, IsOpen
from coordinator.job_calls import PASS_ON_SUCCESS, Succeeded
from coordinator.queue_signals import offer_room_of
from ring.errors import GaveUp, RingMoved, Unavailable, Unreachable
from ring.hashring import Ring
from ring.tasks import settle
from scheduler.model.errors import Changed, Conflicted, Unreadable
from scheduler.model.jobs import SUCCEEDED
from scheduler.model.records import Claim, live_request
from scheduler.model.requests import RequestRecord
from scheduler.plan.plan import Change, Plan


@dataclass(slots=True)
class _Call:
    key: str
    uid: str | None
    is_open: IsOpen
    state: str | None
    fresh: bool = False
    in_doubt: bool = False
    doubted_uid: str | None = None


class Releases:
    """Routes a release to the replica that can commit it."""

    def __init__(self, context: Context, applier: Applier) -> None:
        self._context = context
        self._applier = applier
        self._shared: list[tuple[calls.Release, asyncio.Future[calls.Done]]] = []
        """Those that wait for the next batch."""
        self._releasing = False
        context.link.serve(calls.RELEASE_SHARED, self._release_shared)

    async def release(self, key: str, uid: str | None, is_open: IsOpen, state: str | None = None) -> None:
        """With a `uid`, only that holder of the id is touched. With a `state`, any other raises `Changed`."""
        await self._context.persist(partial(self._release, _Call(key, uid, is_open, state)))

    async def _release(self, call: _Call, ring: Ring) -> None:
        while True:
            # The first read may be stale: the write that follows is conditional on it.
            fresh, call.fresh = call.fresh, True
            node, claim = await self._context.look_up(call.key, fresh=fresh)
            try:
                record = live_request(node)
            except Unreadable:
                if call.uid is not None:
                    raise
                record = None  # Its room stays booked until the counters are repaired.
            holder = record.uid if record else None
            if call.uid is not None and holder != call.uid:
                if fresh:
                    return None
                continue
            if record and call.state not in (None, record.state):
                if fresh:
                    raise Changed(f"request {record.spec.id} is {record.state} now")
                continue
            if call.in_doubt and holder not in (None, call.doubted_uid):
                raise GaveUp("the id may have been released and used again since this call was sent")
            if record and record.state == SUCCEEDED:
                await self._context.link.call(ring.coordinator, PASS_ON_SUCCESS, Succeeded(call.key))
            if not call.is_open():
                raise GaveUp("the client has gone")
            try:
                return await self._write(ring, call.key, claim, record)
            except Conflicted:
                continue
            except Unavailable as error:
                if not isinstance(error, Unreachable) and not call.in_doubt:
                    call.in_doubt, call.doubted_uid = True, holder
                raise

    async def _write(self, ring: Ring, key: str, claim: Claim, record: RequestRecord | None) -> None:
        context, hosts = self._context, record.hosts if record else []
        release, owners = calls.Release(ring.epoch, key, claim, record), list(ring.by_owner(hosts))
        if record and hosts and record.spec.shares_records:
            await context.link.call(ring.coordinator, calls.RELEASE_SHARED, release)
        elif len(owners) <= 1:
            await context.link.call(owners[0] if owners else context.name, calls.RELEASE, release)
        else:
            await self._applier.apply(ring, Plan((Change(key, claim, record, None),)))
        if record:
            await offer_room_of(context, record)

    def _release_shared(self, release: calls.Release) -> asyncio.Future[calls.Done]:
        """On the leader, so that writes to pools and groups do not abort each other."""
        self._shared.append((release, answer := asyncio.get_running_loop().create_future()))
        if not self._releasing:
            self._releasing = True
            self._context.tasks.start(self._release_in_batches())
        return answer

    async def _release_in_batches(self) -> None:
        """One at a time, each would wait for the last one's hold on the same host."""
        try:
            while self._shared:
                batch, self._shared, ring = self._shared, [], self._context.membership.ring
                for release, answer in batch:
                    if release.epoch != ring.epoch:
                        settle(answer, RingMoved(f"ring {release.epoch} is no longer current"))
                current = [(release, answer) for release, answer in batch if not answer.done()]
                plans = [Plan((Change(each.key, each.claim, each.record, None),)) for each, _ in current]
                for (_, answer), fault in zip(current, await self._applier.apply_all(ring, plans), strict=True):
                    settle(answer, fault or calls.Done())
        finally:
            self._releasing = False
