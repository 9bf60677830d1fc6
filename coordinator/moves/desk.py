"""The coordinator's side of moves: claim targets, make plans, and commit what was chosen on a scene."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from msgspec import Struct, structs

from coordinator.commit.applier import Applier
from coordinator.context import Context
from coordinator.lifecycle import holder
from coordinator.moves import stages
from coordinator.moves.admitting import plan_admitting
from coordinator.moves.board import Board
from coordinator.moves.evacuation import plan_drain
from coordinator.moves.freeing import plan_freeing
from coordinator.moves.instances import seats
from coordinator.moves.plans import Hop, MovePlan
from coordinator.moves.seeker import Seeker
from coordinator.office.quotas import Tickets
from coordinator.office.roster import Filed
from coordinator.office.service import Office
from coordinator.policy.chain import Chain
from coordinator.solver.problem import Problem, Runner, Verdict
from ring.errors import Unreachable
from ring.link import Method
from scheduler.errors import Conflicted, NoFit, NotFound, Refusal
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.plan import Plan
from scheduler.requests import RequestRecord, RequestSpec
from scheduler.screening import Screening
from scheduler.selectors import Selector

T = TypeVar("T")

_HOSTS_COPIED_AT_ONCE = 200


class Wanted(Struct, frozen=True):
    """A move, by its instances, or else by its hosts."""

    key: str
    uid: str | None = None
    hops: list[Hop] = []
    source: str | None = None
    target: str | None = None
    despite_reservation: bool = False
    keep_wishes: bool = False


class Claimed(Struct, frozen=True):
    record: RequestRecord
    created: bool


class Goal(Struct, frozen=True):
    """To drain a host, or to admit a request, or else to free hosts."""

    seconds: float
    drain: str | None = None
    admit: RequestSpec | None = None
    where: Selector = ()
    most_hosts: int | None = None
    most_moves: int = 100
    worsen_wishes: bool = False
    restart_jobs: bool = False
    """A drain may do both in any case, as its instances have to leave."""


CLAIM = Method("claim_move", Wanted, Claimed)
PLAN = Method("plan_moves", Goal, MovePlan)


class _SearchNeeded(Exception):
    pass


class _NoSolver:
    """For the leader's own snapshot, which others wait for."""

    async def solve(self, problem: Problem, seconds: float) -> Verdict:
        raise _SearchNeeded

    async def close(self) -> None:
        pass


class Desk:
    def __init__(
        self, context: Context, office: Office, applier: Applier, tickets: Tickets, chain: Chain, solver: Runner
    ) -> None:
        self.roster = office.roster
        self._context = context
        self._office = office
        self._applier = applier
        self._tickets = tickets
        self._chain = chain
        self._solver = solver
        self._planning = asyncio.Lock()
        """One copy of the scene at a time."""
        context.link.serve(CLAIM, self._claim)
        context.link.serve(PLAN, self._plan)

    async def decide(
        self, key: str, work: Callable[[Board, Filed | None], Awaitable[T]], patience: float, *, gone: bool = False
    ) -> T:
        """Run `work` for one request: on the leader's snapshot, or again on a copy if that takes a search."""
        await self._office.catch_up()
        screened = await self._screen(key, patience)
        seconds = self._context.solve_seconds
        with suppress(_SearchNeeded):
            async with self._office.scene(fresh=False) as scene:
                seeker = self._seeker(scene, _NoSolver(), seconds, screened)
                with Board(seeker, self.roster, gone=gone) as board:
                    return await work(board, self.roster.get(key))
        async with self._copy(seconds, screened, key, gone=gone) as (board, filed):
            return await work(board, filed)

    async def commit(self, plan: Plan) -> None:
        """Raises `Unreachable`, which has the caller try again, if the cluster is not as the snapshot had it."""
        try:
            await self._applier.apply(self._context.membership.ring, plan)
        except (Conflicted, NoFit) as change:
            raise Unreachable(f"the cluster keeps changing: {change.detail}") from change

    async def _claim(self, wanted: Wanted) -> Claimed:
        record, plan = await self.decide(wanted.key, partial(self._choose, wanted), self._context.solve_seconds)
        if plan:
            await self.commit(plan)
        return Claimed(record, created=plan is not None)

    async def _choose(self, wanted: Wanted, board: Board, filed: Filed | None) -> tuple[RequestRecord, Plan | None]:
        seeker, old = board.seeker, holder(wanted.key, wanted.uid, filed.record if filed else None)
        assert filed
        hosts = stages.chosen(old, wanted.hops, wanted.source, wanted.target)
        if stages.is_under_way(old, hosts):
            return old, None
        seeker.heeds_reservation = not wanted.despite_reservation
        seeker.keeps_wishes = wanted.keep_wishes
        if named := {instance: host for instance, host in hosts.items() if host is not None}:
            moves = await seeker.named_moves(old, named)
        else:
            places = seats(old.grants)
            sources = seeker.scene.table.mask_of(places[instance].host for instance in hosts)
            moves = await seeker.best_moves(old, hosts, ~sources)
        now = self._context.world.wall_time()
        new = structs.replace(old, moves=tuple(structs.replace(move, started_at=now) for move in moves))
        return new, seeker.plan(filed, new)

    async def _plan(self, goal: Goal) -> MovePlan:
        async with self._copy(goal.seconds, {}) as (board, _):
            return await _plan_on(board, goal)

    async def _screen(self, key: str, patience: float) -> dict[str, Screening | Refusal]:
        filed = self.roster.get(key)
        try:
            return {key: await self._chain.screen(filed.record.spec, patience=patience)} if filed else {}
        except Refusal as refusal:
            return {key: refusal}

    def _seeker(
        self, scene: Snapshot, solver: Runner, seconds: float, screened: dict[str, Screening | Refusal]
    ) -> Seeker:
        context, screen = self._context, partial(self._chain.screen, patience=seconds)
        seeker = Seeker(scene, context.world, context.shard.slice.rules, screen, solver, seconds)
        seeker.headroom, seeker.screenings = self._tickets.headroom, screened
        return seeker

    @asynccontextmanager
    async def _copy(
        self, seconds: float, screened: dict[str, Screening | Refusal], key: str = "", *, gone: bool = False
    ) -> AsyncIterator[tuple[Board, Filed | None]]:
        """A copy of the snapshot that nobody else waits for, and the request under `key` as the copy has it."""
        copy = Snapshot()
        async with self._planning, AsyncExitStack() as boards:
            async with self._office.scene() as scene:
                hosts, copy.pools = list(scene.table.hosts.values()), dict(scene.pools)
                copy.groups = {name: group.copy() for name, group in scene.groups.items()}
                seeker, filed = self._seeker(copy, self._solver, seconds, screened), self.roster.get(key)
                board = boards.enter_context(Board(seeker, self.roster, gone=gone))
            for number, host in enumerate(hosts, start=1):
                copy.table.put(host)
                if number % _HOSTS_COPIED_AT_ONCE == 0:
                    await asyncio.sleep(0)
            seeker.restart_budget()
            yield board, filed


async def _plan_on(board: Board, goal: Goal) -> MovePlan:
    board.seeker.keeps_wishes = goal.drain is None and not goal.worsen_wishes
    board.seeker.spares_jobs = goal.drain is None and not goal.restart_jobs
    if goal.admit:
        own = board.seeker.is_reserved_for(goal.admit)
        board.seeker.heeds_reservation = not own
        plan = await plan_admitting(board, goal.admit, goal.most_moves)
        return structs.replace(plan, steps=[structs.replace(step, despite_reservation=own) for step in plan.steps])
    if goal.drain is None:
        return await plan_freeing(board, goal.where, goal.most_hosts, goal.most_moves)
    if goal.drain not in board.table.hosts:
        raise NotFound(f"there is no host {goal.drain}")
    return await plan_drain(board, goal.drain)
