"""The move service: on the leader, it claims targets, makes plans, and commits what was chosen on a snapshot."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import islice
from typing import TypeVar

from msgspec import Struct, structs

from coordinator.commit.applier import Applier
from coordinator.commit.lifecycle import holder
from coordinator.context import Context
from coordinator.leader.quotas import Tickets
from coordinator.leader.request_cache import CachedRequest, RequestCache
from coordinator.leader.state import LeaderState
from coordinator.moves import plans
from coordinator.moves.groups import REQUESTS_IN_GROUP_MOVE, together_groups
from coordinator.moves.planning import plan_admitting, plan_drain, plan_freeing
from coordinator.moves.plans import GroupMove, Hop, MoveConflict, MovePlan
from coordinator.moves.restoring import plan_restoring
from coordinator.moves.target_finder import TargetFinder
from coordinator.moves.trial import MoveTrial
from coordinator.policy.chain import Chain
from ring.errors import Unreachable
from ring.fairness import FairSlots
from ring.link import Method
from ring.tasks import gather_all
from scheduler.model.errors import Conflicted, NoFit, NoRoom, NotFound, Refusal
from scheduler.model.instances import grants_by_instance
from scheduler.model.requests import Move, RequestRecord, RequestSpec, request_key
from scheduler.model.selectors import Selector
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.plan import Plan
from scheduler.solver.problem import Problem, Runner, Verdict

T = TypeVar("T")

_HOSTS_COPIED_AT_ONCE = 200
_OPERATORS = ""
"""Drains and defrags take their turns as one tenant would."""


class MoveRequest(Struct, frozen=True):
    """A move, by its instances, or else by its hosts."""

    key: str
    uid: str | None = None
    hops: list[Hop] = []
    source: str | None = None
    target: str | None = None
    despite_reservation: bool = False
    keep_wishes: bool = False
    group: GroupMove | None = None


class Claimed(Struct, frozen=True):
    record: RequestRecord
    created: bool


class Goal(Struct, frozen=True):
    """To drain hosts, to admit a request, to restore rules and wishes, or else to free hosts."""

    seconds: float
    drain: tuple[str, ...] | None = None
    admit: RequestSpec | None = None
    where: Selector = ()
    most_hosts: int | None = None
    most_moves: int = 100
    worsen_wishes: bool = False
    restart_jobs: bool = False
    """A drain may do both in any case, as its instances have to leave."""
    restore: bool = False


CLAIM = Method("claim_move", MoveRequest, Claimed)
PLAN = Method("plan_moves", Goal, MovePlan)


class _SearchNeeded(Exception):
    pass


class _NoSolver:
    """For the leader's own snapshot, which others wait for."""

    async def solve(self, problem: Problem, seconds: float, tenant: str) -> Verdict:
        raise _SearchNeeded

    async def close(self) -> None:
        pass


class MoveService:
    """On the leader: claims targets, plans moves on the snapshot, and commits them."""

    def __init__(
        self, context: Context, leader: LeaderState, applier: Applier, tickets: Tickets, chain: Chain, solver: Runner
    ) -> None:
        self.requests = leader.requests
        self._context = context
        self._leader = leader
        self._applier = applier
        self._tickets = tickets
        self._chain = chain
        self._solver = solver
        self._copies = FairSlots(1)
        """For copies of the snapshot, which are large."""
        context.link.serve(CLAIM, self._claim)
        context.link.serve(PLAN, self._plan)

    async def decide(
        self,
        key: str,
        work: Callable[[MoveTrial, CachedRequest | None], Awaitable[T]],
        patience: float,
        *,
        gone: bool = False,
    ) -> T:
        """Run `work` for one request: on the leader's snapshot, or again on a copy if that takes a search."""
        await self._leader.catch_up()
        evaluated = await self._evaluate(key, patience)
        seconds = self._context.solve_seconds
        with suppress(_SearchNeeded):
            async with self._leader.snapshot(fresh=False) as snapshot:
                target_finder = self._target_finder(snapshot, _NoSolver(), seconds, evaluated)
                with MoveTrial(target_finder, self.requests, gone=gone) as trial:
                    return await work(trial, self.requests.get(key))
        async with self._copy(seconds, evaluated, key, gone=gone) as (trial, cached):
            return await work(trial, cached)

    async def commit(self, plan: Plan) -> None:
        """Raises `Unreachable`, which has the caller try again, if the cluster is not as the snapshot had it."""
        try:
            await self._applier.apply(self._context.membership.ring, plan)
        except (Conflicted, NoFit) as change:
            raise Unreachable(f"the cluster keeps changing: {change.detail}") from change

    async def _claim(self, wanted: MoveRequest) -> Claimed:
        record, plan = await self.decide(wanted.key, partial(self._choose, wanted), self._context.solve_seconds)
        if plan:
            await self.commit(plan)
        return Claimed(record, created=plan is not None)

    async def _choose(
        self, wanted: MoveRequest, trial: MoveTrial, cached: CachedRequest | None
    ) -> tuple[RequestRecord, Plan | None]:
        target_finder, old = trial.target_finder, holder(wanted.key, wanted.uid, cached.record if cached else None)
        assert cached
        hosts = plans.chosen(old, wanted.hops, wanted.source, wanted.target)
        if plans.is_under_way(old, hosts):
            return old, None
        target_finder.heeds_reservation = not wanted.despite_reservation
        target_finder.keeps_wishes = wanted.keep_wishes
        target_finder.moving_group = wanted.group.name if wanted.group else ""
        if named := {instance: host for instance, host in hosts.items() if host is not None}:
            moves = await target_finder.named_moves(old, named)
        else:
            places = grants_by_instance(old.grants)
            sources = target_finder.snapshot.table.mask_of(places[instance].host for instance in hosts)
            moves = await target_finder.best_moves(old, hosts, ~sources)
        new = self._under_way(old, moves)
        plans_made = [target_finder.plan(cached, new)]
        if wanted.group:
            trial.take(old, moves)
            plans_made += await self._choose_for_group(trial, old.spec, wanted.group)
        return new, joined(plans_made)

    async def _choose_for_group(self, trial: MoveTrial, first: RequestSpec, group: GroupMove) -> list[Plan]:
        """The claims of the group's other requests."""
        made, key = [], request_key(first.tenant, group.name)
        if key not in together_groups(first):
            raise MoveConflict(f"request {first.id} is in no hard `together` group {group.name}")
        for each in group.requests:
            cached = self.requests.get(other := request_key(first.tenant, each.id))
            if cached is None or each.uid not in (None, cached.record.uid) or cached.record != trial.look_up(other):
                raise MoveConflict(f"request {each.id} of the group {group.name} has ended or changed")
            if cached.record.moves:
                raise MoveConflict(f"request {each.id} of the group {group.name} has a move under way")
            hosts = plans.chosen(cached.record, each.moves, None, None)
            moves = await trial.target_finder.named_moves(
                cached.record, {one: host or "" for one, host in hosts.items()}
            )
            trial.take(cached.record, moves)
            made.append(trial.target_finder.plan(cached, self._under_way(cached.record, moves)))
        counts = trial.target_finder.snapshot.groups.get(key)
        if counts and len(counts.standing.ours) > 1:
            raise NoRoom(f"these moves would split the group {group.name}", reasons={f"group:{group.name}": 1})
        return made

    def _under_way(self, record: RequestRecord, moves: Sequence[Move]) -> RequestRecord:
        now = self._context.world.wall_time()
        return structs.replace(record, moves=tuple(structs.replace(move, started_at=now) for move in moves))

    async def _plan(self, goal: Goal) -> MovePlan:
        async with self._copy(goal.seconds, {}) as (trial, _):
            return await _plan_on(trial, self.requests, goal)

    async def _evaluate(self, key: str, patience: float) -> dict[str, PolicyResult | Refusal]:
        """The request, and those that may have to move with it."""
        if (cached := self.requests.get(key)) is None:
            return {}
        specs = {key: cached.record.spec}
        if groups := together_groups(cached.record.spec).keys():
            mates = (each.spec for each in self.requests.grouped.values() if groups & together_groups(each.spec).keys())
            specs |= {spec.key: spec for spec in islice(mates, REQUESTS_IN_GROUP_MOVE)}

        async def evaluate(spec: RequestSpec) -> PolicyResult | Refusal:
            try:
                return await self._chain.evaluate(spec, patience=patience)
            except Refusal as refusal:
                return refusal

        return dict(zip(specs, await gather_all(map(evaluate, specs.values())), strict=True))

    def _target_finder(
        self, snapshot: Snapshot, solver: Runner, seconds: float, evaluated: dict[str, PolicyResult | Refusal]
    ) -> TargetFinder:
        context, evaluate = self._context, partial(self._chain.evaluate, patience=seconds)
        target_finder = TargetFinder(snapshot, context.world, context.shard.slice.rules, evaluate, solver, seconds)
        target_finder.headroom = partial(self._tickets.headroom, snapshot=snapshot)
        target_finder.policy_results = evaluated
        return target_finder

    @asynccontextmanager
    async def _copy(
        self, seconds: float, evaluated: dict[str, PolicyResult | Refusal], key: str = "", *, gone: bool = False
    ) -> AsyncIterator[tuple[MoveTrial, CachedRequest | None]]:
        """A copy of the snapshot that nobody else waits for, and the request under `key` as the copy has it."""
        copy, cached = Snapshot(), self.requests.get(key)
        async with AsyncExitStack() as stack:
            await stack.enter_context(self._copies.claim(cached.record.spec.tenant if cached else _OPERATORS))
            async with self._leader.snapshot() as snapshot:
                hosts, copy.pools = list(snapshot.table.hosts.values()), dict(snapshot.pools)
                copy.table.calendar = snapshot.table.calendar
                copy.groups = {name: group.copy() for name, group in snapshot.groups.items()}
                target_finder, cached = (
                    self._target_finder(copy, self._solver, seconds, evaluated),
                    self.requests.get(key),
                )
                trial = stack.enter_context(MoveTrial(target_finder, self.requests, gone=gone))
            for number, host in enumerate(hosts, start=1):
                copy.table.put(host)
                if number % _HOSTS_COPIED_AT_ONCE == 0:
                    await asyncio.sleep(0)
            target_finder.restart_budget()
            yield trial, cached


def joined(parts: Sequence[Plan]) -> Plan:
    """One plan with the changes of them all, which are one tenant's."""
    changes = [change for each in parts for change in each.changes]
    counted = {rule: values for each in parts for rule, values in each.counted.items()}
    config = parts[0].config if len({each.config for each in parts}) == 1 else None
    return structs.replace(parts[0], changes=changes, counted=counted, config=config)


async def _plan_on(trial: MoveTrial, requests: RequestCache, goal: Goal) -> MovePlan:
    trial.target_finder.keeps_wishes = goal.drain is None and not goal.worsen_wishes
    trial.target_finder.spares_jobs = goal.drain is None and not goal.restart_jobs
    if goal.admit:
        own = trial.target_finder.is_reserved_for(goal.admit)
        trial.target_finder.heeds_reservation = not own
        plan = await plan_admitting(trial, goal.admit, goal.most_moves)
        return structs.replace(plan, steps=[structs.replace(step, despite_reservation=own) for step in plan.steps])
    if goal.restore:
        return await plan_restoring(trial, requests, goal.most_moves)
    if goal.drain is None:
        return await plan_freeing(trial, goal.where, goal.most_hosts, goal.most_moves)
    if missing := [name for name in goal.drain if name not in trial.table.hosts]:
        raise NotFound(f"there is no host {missing[0]}")
    return await plan_drain(trial, goal.drain)
