"""Edits and reads of the calendar's windows. The leader answers them, since it knows every host and request."""

import asyncio
from contextlib import suppress

from msgspec import Struct

from coordinator.calendar.windows import Proposal, decide, hosts_in, overlaps
from coordinator.context import Context
from coordinator.leader.state import LeaderState
from coordinator.routing.edits import ConfigEdits
from ring.errors import Unreachable
from ring.link import Method
from scheduler.model.calendar import WINDOW, Calendar, Window
from scheduler.model.config import ConfigChange
from scheduler.model.errors import Changed

_TRIES = 20
_REQUESTS_PER_TURN = 500


class Stored(Struct, frozen=True):
    window: Window
    created: bool


class Covered(Struct, frozen=True):
    """What a window covers now."""

    hosts: list[str]
    overlapping: list[tuple[str, str]]
    """The tenant and id of each request that stays."""


class _Edit(Struct, frozen=True):
    epoch: int
    proposal: Proposal


_PUT = Method("calendar_put", _Edit, Stored)
_COVERAGE = Method("calendar_coverage", Window, Covered)


class Windows:
    def __init__(self, context: Context, leader: LeaderState, config: ConfigEdits) -> None:
        self._context = context
        self._leader = leader
        self._config = config
        context.link.serve(_PUT, self._put)
        context.link.serve(_COVERAGE, self._coverage)

    async def put(self, proposal: Proposal) -> Stored:
        return await self._context.call_leader_once(_PUT, lambda epoch: _Edit(epoch, proposal))

    async def coverage(self, window: Window) -> Covered:
        context = self._context
        return await context.persist(lambda ring: context.link.call(ring.coordinator, _COVERAGE, window))

    async def _put(self, edit: _Edit) -> Stored:
        context, name = self._context, edit.proposal.name
        for _ in range(_TRIES):
            context.ring_at(edit.epoch)
            async with self._leader.snapshot() as snapshot:
                config = context.shard.slice.config
                calendar = Calendar(config.of(WINDOW, Window), context.world.wall_time())
                window = decide(edit.proposal, calendar, snapshot.table, self._leader.requests)
            with suppress(Changed):
                await self._config.change([ConfigChange(WINDOW, name, window)], decided_on=config)
                return Stored(window, created=not config.has(WINDOW, name))
        raise Unreachable("the calendar keeps changing")

    async def _coverage(self, window: Window) -> Covered:
        requests, overlapping = self._leader.requests, []
        async with self._leader.snapshot() as snapshot:
            hosts = hosts_in(snapshot.table, window)
            keys = dict.fromkeys(key for name in hosts for key in requests.keys_on(name))
        alone = Calendar({"": window}, self._context.world.wall_time())
        for number, key in enumerate(keys, start=1):
            if (cached := requests.get(key)) and cached.record.grants and overlaps(cached.record, alone):
                overlapping.append((cached.record.spec.tenant, cached.record.spec.id))
            if number % _REQUESTS_PER_TURN == 0:
                await asyncio.sleep(0)
        return Covered(hosts, sorted(overlapping))
