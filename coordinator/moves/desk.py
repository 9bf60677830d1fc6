"""The coordinator's side of moves: claim targets, make plans, and commit what was chosen on a scene."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from msgspec import Struct, structs

from coordinator.amendments import Amendment, Amendments
from coordinator.context import Context
from coordinator.lifecycle import holder
from coordinator.moves import stages
from coordinator.moves.admitting import plan_admitting
from coordinator.moves.board import Board
from coordinator.moves.evacuation import plan_drain
from coordinator.moves.freeing import plan_freeing
from coordinator.moves.instances import seats
from coordinator.moves.plans import Hop, Plan
from coordinator.moves.premises import Premises
from coordinator.moves.seeker import Seeker
from coordinator.office.quotas import Allowance
from coordinator.office.scene import Scene
from coordinator.office.service import Office
from coordinator.policy.chain import Chain
from coordinator.shared_ledger import Shared
from coordinator.solver.problem import Runner
from ring.errors import Unreachable
from ring.link import Method
from scheduler.charges import Headroom
from scheduler.errors import Conflicted, NoFit, NotFound, Refusal
from scheduler.hosts import Host
from scheduler.records import Claim
from scheduler.requests import RequestRecord, RequestSpec
from scheduler.selectors import Selector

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
PLAN = Method("plan_moves", Goal, Plan)


class Desk:
    def __init__(self, context: Context, office: Office, amendments: Amendments, chain: Chain, solver: Runner) -> None:
        self.roster = office.roster
        self._context = context
        self._office = office
        self._amendments = amendments
        self._chain = chain
        self._solver = solver
        self._planning = asyncio.Lock()
        """One copy of the scene at a time."""
        context.link.serve(CLAIM, self._claim)
        context.link.serve(PLAN, self._plan)

    @asynccontextmanager
    async def seeking(self, seconds: float, key: str, patience: float | None = None) -> AsyncIterator[Seeker]:
        """For one request. Plug-ins are asked before the scene is taken, as the queue waits for that."""
        if self._chain.in_force.rulebook.plugins:
            await self._office.catch_up()
            if filed := self.roster.get(key):
                with suppress(Refusal):
                    await self._chain.screen(filed.record.spec, patience=seconds if patience is None else patience)
        async with self._office.scene() as scene:
            rules = self._context.shard.slice.rules
            seeker = Seeker(scene, self._context.world, rules, self._chain.screen, self._solver, seconds)
            seeker.headroom = self._headroom
            yield seeker

    async def commit(self, claim: Claim, premises: Premises) -> None:
        """Raises `Unreachable`, which has the caller try again, if the cluster is not as the scene had it."""
        amendment = Amendment(premises.old.spec.key, claim, premises.old, premises.new)
        allowance = Allowance(self._context, self._office, premises.old.spec.tenant)

        async def check(hosts: Mapping[str, Host], shared: Shared) -> None:
            await premises.check(hosts, shared)
            await allowance.require_change(premises.old, premises.new, hosts)

        try:
            ring = self._context.membership.ring
            await self._amendments.apply(ring, [amendment], check=check, guard=premises.guard, alone=allowance.capped)
        except (Conflicted, NoFit) as change:
            raise Unreachable(f"the cluster keeps changing: {change.detail}") from change

    def _headroom(self, tenant: str) -> Headroom:
        return Allowance(self._context, self._office, tenant).headroom

    async def _claim(self, wanted: Wanted) -> Claimed:
        async with self.seeking(self._context.solve_seconds, wanted.key) as seeker:
            filed = self.roster.get(wanted.key)
            old = holder(wanted.key, wanted.uid, filed.record if filed else None)
            hosts = stages.chosen(old, wanted.hops, wanted.source, wanted.target)
            if stages.is_under_way(old, hosts):
                return Claimed(old, created=False)
            claim = self.roster.claim(wanted.key)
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
            premises = seeker.premises(old, new)
        await self.commit(claim, premises)
        return Claimed(new, created=True)

    async def _plan(self, goal: Goal) -> Plan:
        """On a copy of the scene, as the queue would wait for the office's own throughout the budget."""
        context, copy = self._context, Scene()
        screen = partial(self._chain.screen, patience=goal.seconds)
        async with self._planning, AsyncExitStack() as boards:
            async with self._office.scene() as scene:
                hosts, copy.pools, copy.groups = list(scene.table.hosts.values()), dict(scene.pools), dict(scene.groups)
                seeker = Seeker(copy, context.world, context.shard.slice.rules, screen, self._solver, goal.seconds)
                seeker.headroom = self._headroom
                board = boards.enter_context(Board(seeker, self.roster))
            for number, host in enumerate(hosts, start=1):
                copy.table.put(host)
                if number % _HOSTS_COPIED_AT_ONCE == 0:
                    await asyncio.sleep(0)
            seeker.restart_budget()
            return await _plan_on(board, goal)


async def _plan_on(board: Board, goal: Goal) -> Plan:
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
