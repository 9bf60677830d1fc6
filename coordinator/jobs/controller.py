"""The job controller: moves jobs off hosts that were found broken, and ends gangs that a move has failed."""

import asyncio
import contextlib
import logging
from functools import partial

from msgspec import structs

from coordinator.commit.lifecycle import Lifecycle
from coordinator.context import Context
from coordinator.jobs.progress import displaced, ended_gangs, settled
from coordinator.leader.request_cache import CachedRequest
from coordinator.leader.state import LeaderState
from coordinator.leader.timers import Due, TimerRule
from coordinator.moves.planning import relocate
from coordinator.moves.service import MoveService
from coordinator.moves.trial import MoveTrial, OutOfBudget
from coordinator.queue_signals import nudge
from ring.errors import Fault
from ring.tasks import wait_at_most
from scheduler.model.hosts import READY
from scheduler.model.jobs import KILL_SECONDS, run_terms
from scheduler.model.requests import PLACED, RequestRecord
from scheduler.model.restarts import with_restarts
from scheduler.plan.plan import Plan

log = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS, _PAUSE_SECONDS = 2.0, 0.1
_REST_PER_WORK = 3
_PLUGIN_SECONDS = 1.0


def _stop_deadline(record: RequestRecord) -> Due | None:
    """A rank's worker may be lost, and never say that the rank has stopped."""
    restarts = [each for each in record.restarts if each.stopping] if record.state == PLACED else []
    if not restarts:
        return None
    seconds = max(run_terms(record.spec.members[each.member].run).stop_seconds for each in restarts)
    return Due(seconds + KILL_SECONDS, stamp=(record.uid, [(each.member, each.starts) for each in restarts]))


def _taken_as_stopped(record: RequestRecord, _now: float) -> RequestRecord:
    return with_restarts(record, [structs.replace(each, stopping=()) for each in record.restarts])


class JobController:
    def __init__(self, context: Context, leader: LeaderState, lifecycle: Lifecycle, moves: MoveService) -> None:
        self._context, self._leader, self._lifecycle, self._moves = context, leader, lifecycle, moves
        self._unsettled: dict[str, RequestRecord] = {}
        self._news = asyncio.Event()
        leader.requests.observers.append(self._observe)
        leader.timers.rules.append(TimerRule(_stop_deadline, _taken_as_stopped))

    async def run(self) -> None:
        world = self._context.world
        while True:
            await (wait_at_most(self._news, _LOOK_AGAIN_SECONDS) if self._unsettled else self._news.wait())
            self._news.clear()
            began = world.now()
            for key, record in sorted(self._unsettled.items(), key=lambda each: -each[1].spec.priority):
                try:
                    with self._context.controllers.isolating("jobs", key):
                        await self._settle(key, record)
                except Fault as fault:
                    log.debug("%s: the job %s is put off: %s", self._context.name, key, fault.detail)
            await asyncio.sleep(max(_REST_PER_WORK * (world.now() - began), _PAUSE_SECONDS))

    def _observe(self, key: str, _old: RequestRecord | None, new: RequestRecord | None) -> None:
        if new and new.state == PLACED and (new.broken_hosts or (new.jobs and ended_gangs(new))):
            self._unsettled[key] = new
            self._news.set()
        elif self._unsettled:
            self._unsettled.pop(key, None)

    async def _settle(self, key: str, record: RequestRecord) -> None:
        if ended_gangs(record):
            await self._lifecycle.amend(key, record.uid, partial(settled, now=self._context.world.wall_time()))
        elif plan := await self._moves.decide(key, self._leave_broken_hosts, _PLUGIN_SECONDS, gone=True):
            await self._moves.commit(plan)
            nudge(self._context, record.hosts)

    async def _leave_broken_hosts(self, trial: MoveTrial, cached: CachedRequest | None) -> Plan | None:
        """Jobs on a host that was uncordoned stay. A lone job that may still wait goes back to the queue."""
        if cached is None or not cached.record.broken_hosts:
            return None
        new = old = cached.record
        table, context = trial.table, self._context
        leaving = [each for each in displaced(old) if table.hosts[each.host].record.state != READY]
        age = context.clock.elapsed(old.submitted_at)
        if leaving and old.spec.instances == 1 and age < old.spec.wait:
            cause = f"its host {leaving[0].host} is broken: {dict(old.broken_hosts)[leaving[0].host]}"
            new = old.evicted(cause, context.world.wall_time(), age)
        elif leaving:
            with contextlib.suppress(OutOfBudget):
                await relocate(trial, old.spec.key, [(each.member, each.index) for each in leaving], table.present)
            new = trial.record(old.spec.key)
        left = {each.host for each in leaving} & {each.host for each in displaced(new)}
        new = structs.replace(new, broken_hosts=tuple(each for each in new.broken_hosts if each[0] in left))
        return trial.target_finder.plan(cached, new) if new != old else None
