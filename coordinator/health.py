"""A replica's health: how its controllers fare, and which stored records it has set aside as unreadable."""

import asyncio
import contextlib
from functools import partial

from msgspec import Struct, structs

from coordinator.context import Context
from coordinator.history.service import History, HistoryStatus
from ring.errors import Fault, Unavailable
from ring.link import Method
from ring.tasks import ControllerStatus
from scheduler.model.records import Entry
from scheduler.shard import decisions
from scheduler.shard.slice import UnreadableRecord

_CHECK_SECONDS = 1.0
_ANSWER_SECONDS = 2.0
_MOST_NAMED = 100


class ReplicaHealth(Struct, frozen=True):
    name: str
    controllers: dict[str, ControllerStatus]
    unreadable: list[UnreadableRecord]
    """The first hundred."""
    history: HistoryStatus | None = None
    """None if it keeps none."""


class ClusterHealth(Struct, frozen=True):
    at: float
    replicas: list[ReplicaHealth]
    """Those that answered in time."""


class _Question(Struct, frozen=True):
    error_texts: bool


_HEALTH = Method("health", _Question, ReplicaHealth)


class Health:
    """Collects the health reports of this replica and its peers."""

    def __init__(self, context: Context, history: History | None) -> None:
        self._context = context
        self._history = history
        self._records = context.shard.slice.aside.records
        self._announced: set[UnreadableRecord] = set()
        context.link.serve(_HEALTH, self._own)

    async def of_cluster(self, *, error_texts: bool = True) -> ClusterHealth:
        """Without `error_texts`, a last error is only its class."""
        context, ask = self._context, partial(self._ask, _Question(error_texts))
        answers = await asyncio.gather(*map(ask, context.membership.ring.members))
        return ClusterHealth(context.world.wall_time(), [answer for answer in answers if answer])

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._records:
                with contextlib.suppress(Fault):
                    await self._forget_mended()
                    await self._announce()

    async def _ask(self, question: _Question, name: str) -> ReplicaHealth | None:
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self._context.link.call(name, _HEALTH, question)
        return None

    async def _own(self, question: _Question) -> ReplicaHealth:
        context = self._context
        if self._records:
            with contextlib.suppress(Fault):
                await context.store.sync()
                await self._forget_mended()
        controllers = {
            name: status if question.error_texts else structs.replace(status, last_error=status.error_class)
            for name, status in context.controllers.status.items()
        }
        history = self._history.status if self._history else None
        if history and history.error and not question.error_texts:
            history = structs.replace(history, error="an admin's token shows why")
        return ReplicaHealth(context.name, controllers, [*self._records.values()][:_MOST_NAMED], history)

    async def _forget_mended(self) -> None:
        """Those that were deleted or written anew, perhaps through another replica."""
        noted = dict(self._records)
        for (path, record), node in zip(noted.items(), await self._context.store.read(list(noted)), strict=True):
            if (node.version if node else None) != record.version and self._records.get(path) == record:
                del self._records[path]

    async def _announce(self) -> None:
        """Name hosts and pools in the journal, so that the leader stops planning on the copies that it has."""
        noted = set(self._records.values())
        hosts, pools = (sorted(r.name for r in noted - self._announced if r.kind == kind) for kind in ("host", "pool"))
        if hosts or pools:
            await self._context.shard.submit(
                partial(decisions.write, ops=[], entry=Entry(hosts=hosts, pools=pools)), None
            )
        self._announced = noted
