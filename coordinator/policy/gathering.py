"""Fetch the owners' answers for the coordinator, once for all the waiters that would get the same."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from coordinator.context import Context
from coordinator.policy.in_force import InForce
from coordinator.policy.inquiries import Inquiries
from ring.hashring import Ring
from ring.tasks import gather_all
from scheduler.policy.rules import fingerprint
from scheduler.requests import RequestSpec
from scheduler.screening import Screening, Step

T = TypeVar("T")

_COUNT_SECONDS = 1.0
_MOST_COUNTS = 1_024


class Gathering:
    def __init__(self, context: Context, in_force: InForce, inquiries: Inquiries) -> None:
        self._context = context
        self._in_force = in_force
        self._inquiries = inquiries
        self._about_to_ask: dict[bytes, asyncio.Future[Any]] = {}
        self._counts: dict[bytes, tuple[float, dict[str, int]]] = {}

    async def filled_in(self, ring: Ring, spec: RequestSpec, screening: Screening) -> Screening:
        """Callers in one turn of the event loop share their calls, so none gets answers from before it asked."""
        self._in_force.require(screening)

        async def fill(step: Step, key: bytes) -> Step:
            if step.kind == "plugin":
                return step
            return await self._shared(key, partial(self._inquiries.filled_in, ring, spec, screening.config, step))

        keys = [self._key(spec, screening.config, step) for step in screening.steps]
        return Screening(screening.config, tuple(await gather_all(map(fill, screening.steps, keys))))

    async def reasons(self, ring: Ring, spec: RequestSpec, screening: Screening) -> dict[str, int]:
        """These only inform, so they may be a little old."""
        self._in_force.require(screening)
        key = fingerprint(
            [spec.members[0].where, *(self._key(spec, screening.config, step) for step in screening.steps)]
        )
        if key not in self._counts or self._context.world.now() > self._counts[key][0]:
            reasons = await self._shared(key, partial(self._inquiries.reasons, ring, spec, screening))
            if len(self._counts) >= _MOST_COUNTS:
                self._counts.clear()
            self._counts[key] = self._context.world.now() + _COUNT_SECONDS, reasons
        return self._counts[key][1]

    def _key(self, spec: RequestSpec, config: int, step: Step) -> bytes:
        is_rule = step.kind in ("filter", "score")
        inputs = self._in_force.rulebook.entries[step.policy].rule.request_inputs(spec) if is_rule else None
        return fingerprint((config, step, inputs))

    async def _shared(self, key: bytes, fetch: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def run(future: asyncio.Future[T]) -> None:
            del self._about_to_ask[key]
            try:
                future.set_result(await fetch())
            except Exception as error:
                future.set_exception(error)

        if key not in self._about_to_ask:
            self._about_to_ask[key] = future = asyncio.get_running_loop().create_future()
            self._context.tasks.start(run(future))
        result: T = await asyncio.shield(self._about_to_ask[key])
        return result
