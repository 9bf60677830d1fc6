"""Gather what the dashboard shows from the memory of all replicas.

Nothing here touches the store or waits for a transaction. So it costs placements next to nothing, and still answers
during a takeover or an outage. The price is that an answer may be a second old.
"""

import asyncio
import contextlib
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct

from coordinator.calls import Done
from ring.errors import Unavailable, Unreachable
from ring.link import Method
from ringyard.server.dashboard.heat import Heat, HeatQuestion, heat_of
from ringyard.server.metrics import history
from ringyard.server.metrics.monitor import Monitor
from ringyard.server.metrics.stock import STATES, Stock, stock_of
from ringyard.server.metrics.waiters import QueueSize
from ringyard.server.views import View

Q = TypeVar("Q")
A = TypeVar("A")

_ANSWER_SECONDS = 2.0
_LEAST_REST_SECONDS = 2.0
_REST_SECONDS_PER_HOST = 4e-5
_MOST_CHOICES = 200


class Status(Struct, frozen=True):
    state: str
    stock: Stock
    queue: QueueSize | None


class Steps(Struct, frozen=True):
    first: int
    count: int


STATUS = Method("dashboard_status", Done, Status)
HISTORY = Method("dashboard_history", Steps, bytes)
HEAT = Method("dashboard_heat", HeatQuestion, Heat)


class Lookout:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._context = context = monitor.context
        self._last_hosts: dict[str, int] = {}
        context.link.serve(STATUS, self._status)
        context.link.serve(HISTORY, self._history)
        context.link.serve(HEAT, self._heat)

    async def pulse(self) -> View:
        self._monitor.look()
        ring, changes = self._context.membership.ring, list(self._monitor.changes)
        answers = await self._ask_all(STATUS, Done())
        statuses = {
            name: answers.get(name) or Status("silent", Stock(self._last_hosts.get(name, 0)), None)
            for name in ring.members
        }
        self._last_hosts = {name: status.stock.hosts for name, status in statuses.items()}
        return {
            "now": self._context.world.wall_time(),
            "epoch": ring.epoch,
            "coordinator": ring.coordinator,
            "changes": changes,
            "queue": statuses[ring.coordinator].queue if ring.coordinator else None,
            "replicas": [
                {"name": name, "url": ring.members[name].url, "state": each.state, **msgspec.structs.asdict(each.stock)}
                for name, each in statuses.items()
            ],
        }

    async def series(self, seconds: float) -> View:
        count = int(seconds // history.STEP_SECONDS)
        first = history.step_at(self._context.world.wall_time()) - count
        return history.series(first, count, (await self._ask_all(HISTORY, Steps(first, count))).values())

    async def heat_map(self, question: HeatQuestion) -> View:
        heats = await self._ask_all(HEAT, question)
        hosts = len(self._context.shard.slice.table.hosts) * len(heats)
        return {
            "shards": [
                {"name": name, "stamp": heat.stamp, "layout": heat.layout, "use": heat.use, "state": heat.state}
                for name, heat in heats.items()
            ],
            "missing": [name for name in self._context.membership.ring.members if name not in heats],
            "states": STATES,
            "resources": sorted({name for heat in heats.values() for name in heat.resources})[:_MOST_CHOICES],
            "labels": sorted({name for heat in heats.values() for name in heat.labels})[:_MOST_CHOICES],
            "rest_seconds": max(_LEAST_REST_SECONDS, hosts * _REST_SECONDS_PER_HOST),
        }

    async def _ask_all(self, method: Method[Q, A], question: Q) -> dict[str, A]:
        """The answers that come in time, in ring order."""

        async def ask(name: str) -> Any:
            with contextlib.suppress(TimeoutError, Unavailable):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    return await self._context.link.call(name, method, question)

        names = list(self._context.membership.ring.members)
        if not names:
            raise Unavailable(f"replica {self._context.name} has not joined the ring yet")
        answers = await asyncio.gather(*map(ask, names))
        return {name: answer for name, answer in zip(names, answers, strict=True) if answer is not None}

    async def _status(self, _: Done) -> Status:
        context = self._context
        state = "serving" if context.shard.ready else "no store" if context.store.session is None else "loading"
        return Status(state, stock_of(context.shard.slice.table), self._monitor.waiters.size())

    async def _history(self, steps: Steps) -> bytes:
        return self._monitor.history.packed(steps.first, min(steps.count, history.STEPS))

    async def _heat(self, question: HeatQuestion) -> Heat:
        context = self._context
        if not context.shard.ready:  # Its table may then have hosts that another replica shows too.
            raise Unreachable(f"replica {context.name} has not loaded its hosts")
        return heat_of(context.name, context.shard.slice.table, question)


LOOKOUT = web.AppKey("lookout", Lookout)
