"""What only the coordinator can tell: the queue's order, each waiter's outlook, and a host's requests."""

import math
from typing import TypeVar

from msgspec import Struct

from coordinator.context import Context
from coordinator.leader.state import LeaderState
from coordinator.queue.expected_starts import expected_starts
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.shares import Shares
from coordinator.queue.waiters import EquivalenceClass
from ring.link import Method, Q
from scheduler.model.requests import PendingReason, RequestRecord
from scheduler.placement.snapshot import Snapshot

A = TypeVar("A")

_EXACT_UP_TO = 500
_ORDERED_PER_SECOND = 2_000  # Which takes about a fiftieth of the coordinator's time.
_RECOUNTED = 100  # Kinds of waiter in one answer. The others show why they were last refused.
_FORECAST_WAITERS, _FORECAST_SECONDS = 2_000, 0.1
_QUICK_SECONDS, _REST_PER_FORECAST = 0.01, 50


class Outlook(Struct, frozen=True):
    uid: str
    position: int
    pending_reason: PendingReason | None
    starts_at: float | None = None
    reserved: tuple[str, ...] = ()


class Keys(Struct, frozen=True):
    keys: list[str]


class Outlooks(Struct, frozen=True):
    by_key: dict[str, Outlook]


class WaiterQuery(Struct, frozen=True):
    tenant: str | None
    after: int
    limit: int


class WaiterPage(Struct, frozen=True):
    items: list[tuple[RequestRecord, Outlook]]
    total: int
    more: bool


class Records(Struct, frozen=True):
    records: list[RequestRecord]


_OUTLOOKS = Method("queue_outlooks", Keys, Outlooks)
_WAITERS = Method("queue_waiters", WaiterQuery, WaiterPage)
_ON_HOSTS = Method("on_hosts", Keys, Records)
_RESERVING = Method("queue_reserving", Keys, Records)


class QueueReports:
    """The leader's answers to reads of the queue, of tenants' use and of a host's requests."""

    def __init__(self, context: Context, leader: LeaderState, planner: QueuePlanner) -> None:
        self._context = context
        self._leader = leader
        self._planner = planner
        self._positions: dict[str, int] = {}
        self._starts: dict[str, float] = {}
        self._ordered_at = self._forecast_again_at = -math.inf
        context.link.serve(_OUTLOOKS, self._outlooks)
        context.link.serve(_WAITERS, self._waiters)
        context.link.serve(_ON_HOSTS, self._on_hosts)
        context.link.serve(_RESERVING, self._reserving)

    async def outlooks(self, keys: list[str], seconds: float) -> dict[str, Outlook]:
        return (await self._ask(_OUTLOOKS, Keys(keys), seconds)).by_key

    async def waiters(self, tenant: str | None, after: int, limit: int) -> WaiterPage:
        await self._context.persist(lambda _ring: self._context.shard.barrier())
        if (
            not self._context.shard.slice.rules.needs_leader
        ):  # Then nobody has ever waited, and the leader state can stay shut.
            return WaiterPage([], 0, False)
        return await self._ask(_WAITERS, WaiterQuery(tenant, after, limit))

    async def on_host(self, name: str) -> list[RequestRecord]:
        return (await self._ask(_ON_HOSTS, Keys([name]))).records

    async def reserving(self, host: str) -> list[RequestRecord]:
        """The waiters for which room is kept on the host."""
        return (await self._ask(_RESERVING, Keys([host]))).records

    async def _ask(self, method: Method[Q, A], question: Q, seconds: float = 0.0) -> A:
        context = self._context
        return await context.persist(
            lambda ring: context.link.call(ring.coordinator, method, question), seconds or context.set_seconds
        )

    async def _order(self) -> dict[str, int]:
        """The longer the queue, the less often it is ordered."""
        context, planner = self._context, self._planner
        await self._leader.catch_up()
        length = len(planner.room.waiters)
        if length <= _EXACT_UP_TO or context.world.now() > self._ordered_at + length / _ORDERED_PER_SECOND:
            async with self._leader.snapshot(fresh=False) as snapshot:
                config, now = context.shard.slice.config, context.world.wall_time()
                waiters = list(planner.in_order(snapshot, self._leader.requests.used, config, now))
                self._forecast(snapshot, waiters[:_FORECAST_WAITERS])
            self._positions = {each.spec.key: position for position, each in enumerate(waiters, start=1)}
            self._ordered_at = context.world.now()
        return self._positions

    def _forecast(self, snapshot: Snapshot, waiters: list[RequestRecord]) -> None:
        """The longer it takes, the less often it is done."""
        world, used, config = self._context.world, self._leader.requests.used, self._context.shard.slice.config
        if (began := world.now()) < self._forecast_again_at:
            return
        self._starts = expected_starts(
            self._planner,
            snapshot,
            waiters,
            used,
            config,
            world.wall_time(),
            lambda: world.now() > began + _FORECAST_SECONDS,
        )
        if (seconds := world.now() - began) > _QUICK_SECONDS:
            self._forecast_again_at = began + _REST_PER_FORECAST * seconds

    async def _look(self, keys: list[str]) -> list[tuple[RequestRecord, Outlook]]:
        """For those that still wait."""
        planner, room, context = self._planner, self._planner.room, self._context
        async with self._leader.snapshot(fresh=False) as snapshot:
            shares = Shares(snapshot, self._leader.requests.used, context.shard.slice.config)
            classes = {key: eq_class for key in keys if (eq_class := room.equivalence_class_of(key))}
            recounted: dict[EquivalenceClass, PendingReason | None] = {
                eq_class: planner.pending_reason_now(snapshot, shares, context.world.wall_time(), eq_class)
                for eq_class in list(dict.fromkeys(classes.values()))[:_RECOUNTED]
            }
        return [
            (
                room.waiters[key][0],
                self._outlook(key, recounted.get(eq_class, eq_class.pending_reason)),
            )
            for key, eq_class in classes.items()
        ]

    def _outlook(self, key: str, why: PendingReason | None) -> Outlook:
        room, promise = self._planner.room, self._planner.reservations.of(key)
        record, position = room.waiters[key][0], self._positions.get(key, len(room.waiters))
        at = self._starts.get(key, math.inf)
        if promise and promise.usage and (at == math.inf or not promise.reservation.follows):
            # No room is reserved on hosts that are lent to others, but it may get those first.
            calendar = self._leader.last_snapshot.table.calendar
            at = min(at, promise.reservation.starts_at) if calendar else promise.reservation.starts_at
        reserved = promise.reservation.hosts if promise else ()
        return Outlook(record.uid, position, why, at if at < math.inf else None, reserved)

    async def _outlooks(self, asked: Keys) -> Outlooks:
        await self._order()
        return Outlooks({record.spec.key: outlook for record, outlook in await self._look(asked.keys)})

    async def _waiters(self, query: WaiterQuery) -> WaiterPage:
        positions, waiters = await self._order(), self._planner.room.waiters
        in_order = dict.fromkeys([*(key for key in positions if key in waiters), *waiters])
        keys = [key for key in in_order if query.tenant in (None, waiters[key][0].spec.tenant)]
        page = keys[query.after : query.after + query.limit]
        return WaiterPage(await self._look(page), len(keys), len(keys) > query.after + len(page))

    async def _reserving(self, asked: Keys) -> Records:
        await self._leader.catch_up(read_only=True)
        waiters, hosts = self._planner.room.waiters, set(asked.keys)
        promised = ((key, promise) for key in waiters if (promise := self._planner.reservations.of(key)))
        return Records([waiters[key][0] for key, promise in promised if hosts.intersection(promise.reservation.hosts)])

    async def _on_hosts(self, asked: Keys) -> Records:
        await self._leader.catch_up(read_only=True)
        return Records([cached.record for name in asked.keys for cached in self._leader.requests.on_host(name)])
