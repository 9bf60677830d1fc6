"""Dependencies between requests: `after`.

A request that awaits others is stored as pending, with their ids and uids, and the queue passes over it. The
controller strikes each one that has succeeded from the record, or fails the request. A dependency exists before its
dependents do, so there are no cycles.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice

from msgspec import structs

from coordinator import job_calls
from coordinator.calls import Done
from coordinator.commit.applier import Applier
from coordinator.commit.lifecycle import Lifecycle
from coordinator.context import Context
from coordinator.job_calls import Awaited
from coordinator.leader.state import LeaderState
from coordinator.queue_signals import Entered
from ring.errors import Fault, Unavailable, Unreachable
from ring.tasks import gather_all, wait_at_most
from scheduler.model import limits
from scheduler.model.errors import Busy, NotFound, Unreadable
from scheduler.model.jobs import DEPENDENCY, FAILED, SUCCEEDED
from scheduler.model.records import live_request
from scheduler.model.requests import PENDING, PendingReason, RequestRecord, request_key
from scheduler.plan.plan import Change, Plan

_IDS_SHOWN = 3
_WRITES_AT_ONCE = 200
_RETRY_SECONDS = 0.5


def awaiting(record: RequestRecord, awaited: Awaited) -> RequestRecord:
    """The request as pending for these, or for room alone if there are none."""
    ids = ", ".join(id for id, _ in awaited[:_IDS_SHOWN])
    more = f" and {len(awaited) - _IDS_SHOWN} more" if len(awaited) > _IDS_SHOWN else ""
    reason = PendingReason(DEPENDENCY, f"it waits for {ids}{more} to succeed") if awaited else None
    return structs.replace(record, state=PENDING, awaited=awaited, pending_reason=reason)


def with_outcomes(record: RequestRecord, seen: Mapping[str, RequestRecord | None], now: float) -> RequestRecord:
    """`seen` has some requests by key, each read after this one was submitted."""
    if record.state != PENDING:
        return record
    left = []
    for id, uid in record.awaited:
        key = request_key(record.spec.tenant, id)
        other = seen.get(key)
        if key in seen and (other is None or other.uid != uid):
            return record.ended(FAILED, f"its dependency {id} was released", now)
        if other is None or not other.ended_at:
            left.append((id, uid))
        elif other.state != SUCCEEDED:
            outcome = "failed" if other.state == FAILED else f"is {other.state}"
            return record.ended(FAILED, f"its dependency {id} {outcome}", now)
    return record if len(left) == len(record.awaited) else awaiting(record, tuple(left))


class DependencyController:
    def __init__(self, context: Context, leader: LeaderState, lifecycle: Lifecycle, applier: Applier) -> None:
        self._context, self._leader, self._lifecycle, self._applier = context, leader, lifecycle, applier
        self._dependents: dict[str, dict[str, str]] = {}
        """By a dependency's key: the key and uid of each request that awaits it."""
        self._waiting = 0
        self._due: dict[str, None] = {}
        """The dependencies to read again."""
        self._news = asyncio.Event()
        leader.requests.observers.append(self._observe)
        context.link.serve(job_calls.ENTER_DEPENDENT, self._enter)
        context.link.serve(job_calls.PASS_ON_SUCCESS, self._pass_on_success)

    async def run(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            due, self._due = self._due, {}
            try:
                await self._update_dependents(due)
                due = {key: None for key in due if self._is_unobserved(key)}
                if due:
                    await wait_at_most(self._news, _RETRY_SECONDS)
            except Fault:
                await asyncio.sleep(_RETRY_SECONDS)
            finally:
                self._mark(due)

    def _is_unobserved(self, key: str) -> bool:
        """The request cache tells of a release only if it had the request. Until it has, the store is read again."""
        return key in self._dependents and key not in self._leader.requests.nodes

    def _mark(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key in self._dependents:
                self._due[key] = None
                self._news.set()

    def _observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        is_same = old is not None and new is not None and old.uid == new.uid
        if self._dependents and (not is_same or (new and new.ended_at)):
            self._mark([key])
        if not ((old and old.awaited) or (new and new.awaited)):
            return
        before, after = _dependencies(old), _dependencies(new)
        self._waiting += bool(after) - bool(before)
        for dependency in before:
            del self._dependents[dependency][key]
            if not self._dependents[dependency]:
                del self._dependents[dependency]
        for dependency in after:
            assert new
            self._dependents.setdefault(dependency, {})[key] = new.uid
        self._mark(each for each in after if not (is_same and each in before))

    async def _update_dependents(self, keys: Iterable[str]) -> None:
        """The dependencies are read from the store, as the request cache may have a dependent before it has them."""
        awaited = [key for key in keys if key in self._dependents]
        dependents = iter({key: uid for each in awaited for key, uid in self._dependents[each].items()}.items())
        seen: dict[str, RequestRecord | None] = {}
        for key, (node, _) in zip(awaited, await gather_all(map(self._context.look_up, awaited)), strict=True):
            with contextlib.suppress(Unreadable):  # Its dependents wait until it is repaired or released.
                seen[key] = live_request(node)
        while some := list(islice(dependents, _WRITES_AT_ONCE)):
            await gather_all(self._update(key, uid, seen) for key, uid in some)

    async def _update(self, key: str, uid: str, seen: Mapping[str, RequestRecord | None]) -> None:
        change = partial(with_outcomes, seen=seen, now=self._context.world.wall_time())
        cached = self._leader.requests.get(key)
        if cached is None or change(cached.record) != cached.record:
            with contextlib.suppress(NotFound, Unreadable), self._context.controllers.isolating("dependencies", key):
                await self._lifecycle.amend(key, uid, change)

    async def _enter(self, call: job_calls.Dependent) -> Entered:
        order, ring = call.attempt.order, self._context.ring_at(call.attempt.epoch)
        await self._leader.catch_up()
        if self._waiting >= limits.WAITERS:
            raise Busy(f"{limits.WAITERS} requests wait for others already")
        record = awaiting(order.record(()), call.awaited)
        await self._applier.apply(ring, Plan((Change(order.spec.key, order.claim, None, record),)))
        return Entered(record)

    async def _pass_on_success(self, succeeded: job_calls.Succeeded) -> Done:
        """Before a request that has succeeded is released, or its dependents would see only the release."""
        try:
            await self._leader.catch_up()
            await self._update_dependents([succeeded.key])
        except Unavailable as error:  # The release itself has not been tried.
            raise Unreachable(error.detail) from error
        return Done()


def _dependencies(record: RequestRecord | None) -> dict[str, None]:
    if record is None or record.state != PENDING:
        return {}
    return dict.fromkeys(request_key(record.spec.tenant, id) for id, _ in record.awaited)
