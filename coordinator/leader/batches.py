"""The batch scheduler: on the leader, places the requests that have arrived on its snapshot, and commits them together.

It takes tenants in turn, and places each request with the earlier ones booked. The next batch is planned while this one
commits. Invariant: it only ever places. Whatever it cannot place is decided on the owners' fenced offers.
"""

import asyncio
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from coordinator.calls import Attempt
from coordinator.commit.applier import Applier
from coordinator.context import Context
from coordinator.leader.quotas import Tickets
from coordinator.leader.state import LeaderState
from coordinator.policy.in_force import InForce
from ring.errors import Fault, Unavailable, Unreachable
from ring.hashring import Ring
from ring.tasks import settle
from scheduler.model.errors import NoFit
from scheduler.model.requests import Grant
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.place import place
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import HostTable, Mask
from scheduler.plan.plan import Plan
from scheduler.shard.reservations import reservation_mask

_PLANNING_SECONDS = 0.025
"""The event loop waits for this. What is left over goes into the next batch."""
_MOST_PLANS = 500
_MOST_UNCOUNTED = 64


@dataclass(eq=False, slots=True)
class _Arrival:
    attempt: Attempt
    policy_result: PolicyResult
    answer: asyncio.Future[tuple[Grant, ...]]
    number: int
    exact: bool
    """Whether it needs a snapshot with every write that was acknowledged before it came."""


class Batches:
    """The batch scheduler's queue of arrived requests, and the loop that plans and commits them."""

    def __init__(
        self, context: Context, leader: LeaderState, applier: Applier, tickets: Tickets, policies: InForce
    ) -> None:
        self._context = context
        self._leader = leader
        self._applier = applier
        self._tickets = tickets
        self._policies = policies
        self._arrivals: dict[str, deque[_Arrival]] = {}
        """By tenant, in the order of their turns."""
        self._count = self._seen = 0
        """The number of the last arrival, and of the last that came before the leader caught up."""
        self._uncounted: dict[_Arrival, Plan] = {}
        """Plans that the leader may not have seen land."""
        self._arrived = asyncio.Event()
        self._long_held = Counter[str]()
        self._unheard: tuple[object, Mask] | None = None

    async def place(self, attempt: Attempt, policy_result: PolicyResult, *, again: bool) -> tuple[Grant, ...]:
        """Empty if it found no place. Raises `NoFit` if it went by a snapshot that was out of date."""
        self._count += 1
        exact = again or attempt.order.spec.has_wishes or policy_result.ranks
        arrival = _Arrival(attempt, policy_result, asyncio.get_running_loop().create_future(), self._count, exact)
        self._arrivals.setdefault(attempt.order.spec.tenant, deque()).append(arrival)
        self._arrived.set()
        return await arrival.answer

    @contextmanager
    def avoiding(self, hosts: list[str]) -> Iterator[None]:
        """For hosts that are held throughout a search, which a whole batch would have to wait for."""
        self._long_held.update(hosts)
        try:
            yield
        finally:
            self._long_held -= Counter(hosts)

    async def run(self) -> None:
        committing: asyncio.Task[None] | None = None
        while True:
            await self._arrived.wait()
            ring, count = self._context.membership.ring, self._count
            # Under load the leader catches up beside the commits, and only a wish or a second try waits for that.
            hurried = 1 < len(self._uncounted) < _MOST_UNCOUNTED
            fresh = not hurried or any(own[0].exact for own in self._arrivals.values())
            try:
                async with self._leader.snapshot(fresh=fresh) as snapshot:
                    self._seen = count if fresh else self._seen
                    batch = self._plan(ring, snapshot)
            except Exception as error:
                self._fail_all(error)
                if isinstance(error, Fault):
                    continue
                raise
            self._uncounted |= batch
            if batch and committing:
                await asyncio.wait([committing])
            if batch:
                committing = self._context.tasks.start(self._commit(ring, batch))
            await asyncio.sleep(0)

    def _plan(self, ring: Ring, snapshot: Snapshot) -> dict[_Arrival, Plan]:
        for key, _, _, record in (each.changes[0] for each in self._uncounted.values()):
            if record and key not in self._leader.requests.nodes:
                snapshot.debit(record)
        batch: dict[_Arrival, Plan] = {}
        avoided, until = self._avoided(ring, snapshot.table), self._context.world.now() + _PLANNING_SECONDS
        for arrival in self._in_turn():
            try:
                self._context.ring_at(arrival.attempt.epoch)
                if plan := self._decide(snapshot, arrival, avoided):
                    batch[arrival] = plan
                else:
                    settle(arrival.answer, () if arrival.number <= self._seen else NoFit())
            except Exception as error:  # It fails alone.
                settle(arrival.answer, error)
            if len(batch) == _MOST_PLANS or self._context.world.now() > until:
                break
        if not self._arrivals:
            self._arrived.clear()
        return batch

    def _in_turn(self) -> Iterator[_Arrival]:
        """One of each tenant at a time."""
        turns = deque(self._arrivals)
        while turns:
            tenant = turns.popleft()
            own = self._arrivals[tenant]
            if own[0].exact and own[0].number > self._seen:
                continue
            arrival = own.popleft()
            del self._arrivals[tenant]
            if own:
                self._arrivals[tenant] = own
                turns.append(tenant)
            if not arrival.answer.done():
                yield arrival

    def _decide(self, snapshot: Snapshot, arrival: _Arrival, avoided: Mask | None) -> Plan | None:
        order, table = arrival.attempt.order, snapshot.table
        self._policies.require(order.policy_result)
        reservation = self._context.shard.slice.rules.binding(order.spec, order.submitted_at)
        mask = self._tickets.headroom(order.spec.tenant, snapshot).quota_mask(
            table, order.spec, reservation_mask(table, reservation)
        )
        if avoided is not None:
            mask = FeasibilityMask(further=(*mask.further, ("unavailable", ~avoided)))
        with snapshot.trial():
            snapshot.fill_pools(reservation.pools if reservation else ())
            result = place(snapshot, order.spec, arrival.policy_result, mask, best=True)
        if not result.grants:
            return None
        snapshot.book(order.spec, result.grants, 1)
        table.packer.learn(order.spec)
        return order.plan(result.grants, self._policies.config, result.counted)

    def _avoided(self, ring: Ring, table: HostTable) -> Mask | None:
        """The hosts that a commit would have to wait for."""
        held = table.mask_of(self._long_held) if self._long_held else None
        silent = {name for name in ring.members if not self._context.link.reaches(name)}
        if not silent:
            return held
        key = ring.epoch, silent, table, table.labels.version
        if self._unheard is None or self._unheard[0] != key:
            self._unheard = key, table.mask_of([name for name in table.hosts if ring.owner(name) in silent])
        return self._unheard[1] if held is None else self._unheard[1] | held

    async def _commit(self, ring: Ring, batch: dict[_Arrival, Plan]) -> None:
        live = {arrival: plan for arrival, plan in batch.items() if not arrival.answer.done()}
        try:
            outcomes = await self._applier.apply_ready(ring, list(live.values()))
            for (arrival, plan), outcome in zip(live.items(), outcomes, strict=True):
                placed = plan.changes[0].new
                assert placed
                settle(arrival.answer, outcome or placed.grants)
                if outcome:
                    self._uncounted.pop(arrival, None)
        except Exception:
            for arrival in live:
                settle(arrival.answer, Unavailable("the batch was not seen to its end"))
            self._uncounted.clear()
            raise
        self._context.tasks.start(self._count_in(batch))

    async def _count_in(self, batch: Iterable[_Arrival]) -> None:
        try:
            await self._leader.catch_up()
        finally:
            for arrival in batch:
                self._uncounted.pop(arrival, None)

    def _fail_all(self, error: Exception) -> None:
        arrivals, self._arrivals = self._arrivals, {}
        self._arrived.clear()
        cause = error.detail if isinstance(error, Fault) else "the batch scheduler failed"
        for arrival in itertools.chain.from_iterable(arrivals.values()):
            settle(arrival.answer, Unreachable(cause))
