"""Misplaced requests: list those that break a rule or miss a wish, and plan the moves that restore them."""

import asyncio

from msgspec import Struct

from coordinator.context import CALL_SECONDS, Context
from coordinator.leader.request_cache import RequestCache
from coordinator.leader.state import LeaderState
from coordinator.moves.plans import MovePlan, Stuck
from coordinator.moves.trial import MoveTrial, OutOfBudget
from ring.link import Method
from scheduler.model.errors import NoRoom, Refusal
from scheduler.model.requests import RequestRecord
from scheduler.placement.breaches import Misplaced, breaches, may_breach, misplaced, severity

MOST_LISTED = 1_000
_TURN_SECONDS = 0.01  # Others wait for the snapshot meanwhile.


class MisplacedQuery(Struct, frozen=True):
    seconds: float
    tenant: str | None = None


class MisplacedList(Struct, frozen=True):
    items: list[Misplaced]
    cut_short: bool


SURVEY = Method("misplaced", MisplacedQuery, MisplacedList)


class MisplacedRequests:
    """Any replica asks, and the leader looks at its snapshot."""

    def __init__(self, context: Context, leader: LeaderState) -> None:
        self._context = context
        self._leader = leader
        context.link.serve(SURVEY, self._survey)

    async def survey(self, query: MisplacedQuery) -> MisplacedList:
        context, seconds = self._context, CALL_SECONDS + query.seconds
        return await context.persist(lambda ring: context.link.call(ring.coordinator, SURVEY, query), seconds)

    async def _survey(self, query: MisplacedQuery) -> MisplacedList:
        await self._leader.catch_up()
        requests, now = self._leader.requests, self._context.world.now
        keys = [key for key in requests.nodes if query.tenant in (None, key.partition("+")[0])]
        found: list[Misplaced] = []
        deadline = now() + query.seconds
        while keys and now() < deadline and len(found) < MOST_LISTED:
            async with self._leader.snapshot(fresh=False) as snapshot:
                until = now() + _TURN_SECONDS
                while keys and now() < until:
                    if cached := requests.get(keys.pop()):
                        found += misplaced(snapshot, cached.record)
            await asyncio.sleep(0)
        found.sort(key=lambda each: (each.wish, each.tenant, each.id))
        return MisplacedList(found[:MOST_LISTED], bool(keys) or len(found) > MOST_LISTED)


async def plan_restoring(trial: MoveTrial, requests: RequestCache, most_moves: int) -> MovePlan:
    """Broken rules come first. A request's step may make room for another's, so the stuck are tried again."""
    snapshot, stuck, cut_short = trial.target_finder.snapshot, dict[str, Stuck](), False
    try:
        worst: dict[str, list[int]] = {}
        for key in sorted(requests.nodes):
            await trial.pause()
            if (record := trial.look_up(key)) and may_breach(record) and (found := breaches(snapshot, record)):
                worst[key] = severity(found)
        waiting, moved = sorted(worst, key=lambda key: [not amount for amount in worst[key]]), -1
        while moved < trial.moved:
            moved = trial.moved
            for key in waiting:
                stuck.pop(key, None)
                if refusal := await _restore(trial, trial.record(key), most_moves):
                    stuck[key] = refusal
            waiting = list(stuck)
    except OutOfBudget:
        cut_short = True
    return MovePlan(trial.steps(), list(stuck.values()), cut_short=cut_short)


async def _restore(trial: MoveTrial, record: RequestRecord, most_moves: int) -> Stuck | None:
    await trial.pause()
    if not (found := breaches(trial.target_finder.snapshot, record)):
        return None
    try:
        moves = await trial.target_finder.restoring_moves(record)
        if trial.moved + len(moves) > most_moves:
            raise NoRoom(f"it takes {len(moves)} moves, and max_moves leaves {most_moves - trial.moved}", reasons={})
    except Refusal as refusal:
        spec, instances = record.spec, sum(grant.count for grant in record.debits)
        detail, reasons = f"'{found[0].text}' is not kept: {refusal.detail}", refusal.facts.get("reasons", {})
        return Stuck(spec.tenant, spec.id, record.hosts[0], instances, refusal.code, detail, reasons)
    trial.take(record, moves, trial.target_finder.worsened(record, moves))
    return None
