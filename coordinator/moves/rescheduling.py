"""On the coordinator: place again the instances on lost hosts, for the requests that asked for it.

It keeps nothing that matters. Owners raise the alarm for as long as a lost host has instances.
"""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.moves.board import Board, OutOfBudget
from coordinator.moves.desk import Desk
from coordinator.moves.evacuation import instances_on, relocate
from coordinator.moves.heartbeats import ALARM, SILENCE, Epoch
from coordinator.moves.pace import Pace
from coordinator.moves.throttle import Throttle
from coordinator.office.roster import Filed
from coordinator.office.service import Office
from coordinator.queue.signals import nudge
from ring.errors import Fault
from ring.tasks import wait_at_most
from scheduler.hosts import LOST
from scheduler.plan.plan import Plan
from scheduler.records import Entry
from scheduler.requests import RequestRecord, RequestSpec

log = logging.getLogger(__name__)

_ROUNDS_UNTIL_CALM = 10
_TRIES_PER_ROUND = 50
_PLUGIN_SECONDS = 1.0
"""For a whole round, so that a hung plug-in holds up no other request. A later round goes by a late answer."""
_MOST_ROUNDS_BETWEEN_TRIES = 16


class Rescheduler:
    def __init__(self, context: Context, office: Office, desk: Desk, pace: Pace) -> None:
        self._context = context
        self._office = office
        self._desk = desk
        self._pace = pace
        self._throttle = Throttle(pace)
        self._alarmed = asyncio.Event()
        self._round = 0
        self._refused: dict[str, tuple[int, int]] = {}
        """By key: the round of the next try, and the rounds until the one after."""
        self._priorities: dict[tuple[str, int], int | None] = {}
        """By key and version, which spares decoding each round; None for a request that stays."""
        self._room_may_have_come = False
        self._doubtful: list[str] = []
        """Hosts that are about to be lost themselves, most likely."""
        office.roster.observers.append(self._observe)
        office.entry_observers.append(self._note)
        context.link.serve(ALARM, self._hear_alarm)

    async def run(self) -> None:
        while True:
            await wait_at_most(self._alarmed, _ROUNDS_UNTIL_CALM * self._pace.round_seconds)
            if not self._alarmed.is_set():
                self._throttle.calm()
                self._refused, self._priorities = {}, {}
                continue
            try:
                await self._context.persist(lambda _ring: self._one_round(), self._context.set_seconds)
            except Fault as fault:
                log.info("%s: rescheduling put off: %s", self._context.name, fault.detail)
            self._alarmed.clear()
            await asyncio.sleep(self._pace.round_seconds)

    async def _hear_alarm(self, _: Done) -> Done:
        self._alarmed.set()
        return Done()

    def _observe(self, _key: str, old: RequestRecord | None, _new: RequestRecord | None) -> None:
        if old and old.grants:
            self._room_may_have_come = True

    def _note(self, _entry: Entry) -> None:
        self._room_may_have_come = True

    async def _one_round(self) -> None:
        self._round += 1
        context = self._context
        await context.shard.barrier()
        if not (context.coordinates and context.shard.slice.rules.attended):
            return
        stranded = await self._census()
        if not self._throttle.open:
            return
        await self._office.catch_up()
        patient_until = context.world.now() + _PLUGIN_SECONDS
        for key in self._leavers(stranded)[:_TRIES_PER_ROUND]:
            if not self._throttle.open:
                break
            moved = False
            try:
                with context.controllers.isolating("moves", key):
                    moved = await self._reschedule(key, stranded, max(patient_until - context.world.now(), 0))
            except Fault as fault:  # One request's trouble must not hold up the rest.
                log.info("%s: rescheduling %s put off: %s", context.name, key, fault.detail)
            if moved:
                self._throttle.spend()
            else:
                _, rounds = self._refused.get(key, (0, 1))
                self._refused[key] = self._round + rounds, min(2 * rounds, _MOST_ROUNDS_BETWEEN_TRIES)

    async def _census(self) -> list[str]:
        """The stranded hosts. The brake needs every owner's count."""
        context, ring = self._context, self._context.membership.ring
        answers, silence = await context.ask_all(ring.members, SILENCE, Epoch(ring.epoch))
        if silence:
            raise silence
        watched, quiet = sum(each.watched for each in answers.values()), sum(each.quiet for each in answers.values())
        braked = self._throttle.braked_since is not None
        self._throttle.update(watched, quiet, context.world.now())
        if braked != (self._throttle.braked_since is not None):
            state = "off" if braked else "on"
            log.warning("%s: %d of %d hosts are silent; the brake on moves is %s", context.name, quiet, watched, state)
        doubtful = [name for each in answers.values() for name in each.doubtful]
        self._room_may_have_come |= not set(self._doubtful).issubset(doubtful)
        self._doubtful = doubtful
        return [name for each in answers.values() for name in each.stranded]

    def _leavers(self, hosts: list[str]) -> list[str]:
        """Those not yet refused go first, and among them the highest priority."""
        roster, known = self._office.roster, self._priorities
        self._priorities = {}
        for key in dict.fromkeys(key for host in hosts for key in roster.keys_on(host)):
            stamp = key, roster.nodes[key].version
            if stamp not in known and (filed := roster.get(key)):
                known[stamp] = filed.record.spec.priority if _leaves(filed.record.spec) else None
            self._priorities[stamp] = known[stamp]
        leavers = {key: priority for (key, _), priority in self._priorities.items() if priority is not None}
        self._refused = {key: tries for key, tries in self._refused.items() if key in leavers}
        due = {key: self._refused.get(key, (0, 0))[0] for key in leavers}
        ready = [key for key in due if due[key] <= self._round or self._room_may_have_come]
        self._room_may_have_come = False
        return sorted(ready, key=lambda key: (due[key], -leavers[key], key))

    async def _reschedule(self, key: str, stranded: list[str], patience: float) -> bool:
        plan, lost = await self._desk.decide(key, partial(self._relocate, stranded), patience, gone=True)
        if plan is None:
            return False
        await self._desk.commit(plan)
        log.info("%s: %s has left the lost %s", self._context.name, key, ", ".join(lost))
        nudge(self._context, plan.booked[0].hosts)
        return True

    async def _relocate(self, stranded: list[str], board: Board, filed: Filed | None) -> tuple[Plan | None, list[str]]:
        """Also the lost hosts that the request leaves."""
        if filed is None or not _leaves(filed.record.spec):
            return None, []
        table, old, key = board.table, filed.record, filed.record.spec.key
        named = set(stranded).intersection(old.hosts)
        lost = [name for name in old.hosts if name in named and table.hosts[name].record.state == LOST]
        moving = instances_on(old, lost)
        if lost and old.moves:
            board.assume_aborted(key)
        allowed = table.present & ~table.mask_of(self._doubtful)
        with suppress(OutOfBudget):
            refusal = await relocate(board, key, moving, allowed) if moving else None
            if refusal and key not in self._refused:
                log.warning("%s: %s stays on a lost host: %s", self._context.name, key, refusal.detail)
        new = board.record(key)
        if not lost or (moving and instances_on(new, lost) == moving):
            return None, []
        return board.seeker.plan(filed, new), lost


def _leaves(spec: RequestSpec) -> bool:
    return spec.reschedule and spec.unit is None  # Units have a steward of their own.
