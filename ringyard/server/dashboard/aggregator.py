"""The dashboard aggregator: it gathers status and the heat map from all replicas, and shares the answers.

Nothing here touches the store or waits for a transaction. So it costs placements next to nothing, and still answers
during a takeover or an outage. The price is that an answer may be a second old.

The heat map takes two bytes for each host. Viewers who ask the same at about the same time share one answer.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Hashable
from itertools import compress
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web
from msgspec import Struct
from numpy.typing import NDArray

from coordinator.calls import Done
from coordinator.policy.plugins import LastCall
from coordinator.replica import Replica
from ring.errors import Unavailable, Unreachable
from ring.link import Method
from ringyard.server.metrics import monitor as history
from ringyard.server.metrics.collector import STATES, HostTotals, state_codes, totals_of
from ringyard.server.metrics.monitor import Monitor, QueueSize
from ringyard.server.views import View
from scheduler.model.hosts import HOST_LABEL
from scheduler.model.selectors import Selector
from scheduler.placement.table import HostTable, ResourceColumn

NO_RESOURCE = 255
"""In place of a percentage, for a host without the resource."""


class HeatQuestion(Struct, frozen=True):
    resource: str = ""
    """Empty for each host's fullest."""
    by: str = ""
    where: Selector = ()
    known: tuple[str, ...] = ()
    """The stamps of layouts that the page already has."""


class Layout(Struct, frozen=True):
    names: str
    """One to a line, which is far cheaper to pass on than a list."""
    values: list[str | None]
    codes: bytes
    """Each host's index into `values`, as little-endian 32-bit integers."""


class Heat(Struct, frozen=True):
    stamp: str
    layout: Layout | None
    use: bytes
    state: bytes
    """Indices into `STATES`."""
    resources: list[str]
    labels: list[str]
    old: bool = False
    """The replica has lost the store, so this is what it last knew."""


def heat_of(shard: str, table: HostTable, question: HeatQuestion) -> Heat:
    shown = table.present & table.labels.matching(question.where)
    names = "\n".join(compress(table.names, shown.tobytes()))
    label = table.labels.columns.get(question.by)
    values: list[str | None] = list(label.values) if label else [None]
    codes = (label.codes[shown] if label else np.zeros(np.count_nonzero(shown))).astype("<i4").tobytes()
    stamp = hashlib.sha256(f"{shard}\n{values}\n{names}\n".encode() + codes).hexdigest()[:16]
    columns = [column for name, column in table.columns.items() if question.resource in ("", name)]
    return Heat(
        stamp,
        None if stamp in question.known else Layout(names, values, codes),
        _highest_percent(columns, len(shown))[shown].tobytes(),
        state_codes(table)[shown].tobytes(),
        list(table.columns),
        [key for key in table.labels.columns if key != HOST_LABEL],
    )


def _highest_percent(columns: list[ResourceColumn], rows: int) -> NDArray[np.uint8]:
    """0 and 100 are kept for hosts that are exactly idle and full."""
    highest = np.full(rows, -1.0)
    for column in columns:
        share = np.divide(
            column.capacity - column.free, column.capacity, np.full(rows, -1.0), where=column.capacity > 0
        )
        np.maximum(highest, share, out=highest)
    percent = np.clip(np.rint(highest * 100), highest > 0, 100 - (highest < 1))
    return np.where(highest < 0, NO_RESOURCE, percent).astype(np.uint8)


Q = TypeVar("Q")
A = TypeVar("A")

_ANSWER_SECONDS = 2.0
_LEAST_INTERVAL_SECONDS = 2.0
_INTERVAL_SECONDS_PER_HOST = 4e-5
_MOST_CHOICES = 200


class ReplicaStatus(Struct, frozen=True):
    state: str
    totals: HostTotals
    queue: QueueSize | None
    moving: int = 0
    plugins: dict[str, LastCall] = {}


class Steps(Struct, frozen=True):
    first: int
    count: int


STATUS = Method("dashboard_status", Done, ReplicaStatus)
HISTORY = Method("dashboard_history", Steps, bytes)
HEAT = Method("dashboard_heat", HeatQuestion, Heat)


class Aggregator:
    """Gathers what the dashboard shows from the memory of all replicas."""

    def __init__(self, replica: Replica, monitor: Monitor) -> None:
        self._replica = replica
        self._monitor = monitor
        self._context = context = monitor.context
        self._last_hosts: dict[str, int] = {}
        context.link.serve(STATUS, self._status)
        context.link.serve(HISTORY, self._history)
        context.link.serve(HEAT, self._heat)

    async def status(self) -> View:
        self._monitor.look()
        ring, changes = self._context.membership.ring, list(self._monitor.changes)
        answers = await self._ask_all(STATUS, Done())
        statuses = {
            name: answers.get(name) or ReplicaStatus("silent", HostTotals(self._last_hosts.get(name, 0)), None)
            for name in ring.members
        }
        self._last_hosts = {name: status.totals.hosts for name, status in statuses.items()}
        calls = [call for status in statuses.values() for call in status.plugins.items()]
        return {
            "now": self._context.world.wall_time(),
            "epoch": ring.epoch,
            "coordinator": ring.coordinator,
            "changes": changes,
            "queue": statuses[ring.coordinator].queue if ring.coordinator else None,
            "moving": statuses[ring.coordinator].moving if ring.coordinator else 0,
            "plugins": dict(sorted(calls, key=lambda call: call[1].at)),  # The latest of each stays.
            "replicas": [
                {
                    "name": name,
                    "url": ring.members[name].url,
                    "state": each.state,
                    **msgspec.structs.asdict(each.totals),
                }
                for name, each in statuses.items()
            ],
        }

    async def series(self, seconds: float) -> View:
        count = int(seconds // history.STEP_SECONDS)
        first = history.step_at(self._context.world.wall_time()) - count
        return history.series(first, count, (await self._ask_all(HISTORY, Steps(first, count))).values())

    async def heat_map(self, question: HeatQuestion) -> View:
        heats = await self._ask_all(HEAT, question)
        # Beside a current answer, an old one may have hosts that have passed to another replica.
        heats = {name: heat for name, heat in heats.items() if not heat.old} or heats
        hosts = len(self._context.shard.slice.table.hosts) * len(heats)
        return {
            "shards": [
                {"name": name, "stamp": heat.stamp, "layout": heat.layout, "use": heat.use, "state": heat.state}
                for name, heat in heats.items()
            ],
            "missing": [name for name in self._context.membership.ring.members if name not in heats],
            "old": any(heat.old for heat in heats.values()),
            "states": STATES,
            "resources": sorted({name for heat in heats.values() for name in heat.resources})[:_MOST_CHOICES],
            "labels": sorted({name for heat in heats.values() for name in heat.labels})[:_MOST_CHOICES],
            "interval_seconds": max(_LEAST_INTERVAL_SECONDS, hosts * _INTERVAL_SECONDS_PER_HOST),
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

    async def _status(self, _: Done) -> ReplicaStatus:
        context = self._context
        state = "serving" if context.shard.ready else "no store" if context.store.session is None else "loading"
        return ReplicaStatus(
            state,
            totals_of(context.shard.slice.table),
            self._monitor.waiters.size(),
            self._replica.request_index.count_moving(),
            self._replica.chain.plugins.last_calls,
        )

    async def _history(self, steps: Steps) -> bytes:
        return self._monitor.history.packed(steps.first, min(steps.count, history.STEPS))

    async def _heat(self, question: HeatQuestion) -> Heat:
        context = self._context
        old = context.store.session is None
        if not (context.shard.ready or old):  # Its table may then have hosts that another replica shows too.
            raise Unreachable(f"replica {context.name} has not loaded its hosts")
        return msgspec.structs.replace(heat_of(context.name, context.shard.slice.table, question), old=old)


AGGREGATOR = web.AppKey("aggregator", Aggregator)


_KEEP_SECONDS = 0.5


class SharedAnswers:
    def __init__(self) -> None:
        self._answers: dict[Hashable, asyncio.Future[View]] = {}

    async def get(self, question: Hashable, work: Callable[[], Awaitable[View]]) -> View:
        answer = self._answers.get(question)
        if answer is None:
            answer = self._answers[question] = asyncio.ensure_future(work())
            answer.add_done_callback(
                lambda done: done.get_loop().call_later(_KEEP_SECONDS, self._answers.pop, question)
            )
        return await asyncio.shield(answer)  # One viewer's leaving must not cancel it for the others.


SHARED = web.AppKey("shared_answers", SharedAnswers)
