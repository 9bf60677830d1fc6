"""The target finder: new hosts for some instances of a placed request.

A target is the best that the solver finds, or a host that the caller named.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
from msgspec import structs

from coordinator.leader.request_cache import CachedRequest
from coordinator.moves.subrequest import Subrequest, best_targets, named_targets, placing_anew
from coordinator.moves.wishes import Wishes
from coordinator.queue.outsiders import Evictor
from ring.world import World
from scheduler.model.errors import NoFit, NoRoom, Refusal, Undecided
from scheduler.model.groups import Standing
from scheduler.model.instances import Instance, arrived, grants_by_instance, held_grants
from scheduler.model.jobs import run_terms
from scheduler.model.pools import book_pools, pools_of
from scheduler.model.records import Reservation, Rules
from scheduler.model.requests import Move, RequestRecord, RequestSpec
from scheduler.placement.breaches import breaches, fullest, severity
from scheduler.placement.charges import Headroom
from scheduler.placement.constraints import ConstraintMasks, PlacementContext
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.place import PlacementResult, place, search, solve_quickly
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import Mask
from scheduler.plan.plan import Change, Plan
from scheduler.shard.reservations import reservation_mask
from scheduler.solver.problem import Runner

Evaluate = Callable[[RequestSpec], Awaitable[PolicyResult]]

WISH = "wish"
"""The reason for a target that is worse for one of the request's wishes."""

_SEARCH_SHARE = 0.25  # Of the time that is left, for one request.
_LEAST_SECONDS = 0.05
_MOST_MOVES_SPARED = 32  # Each try judges the whole request.
_WISH_SECONDS = 0.5  # A plan may try thousands of moves.


class LeavesByItself(Refusal):
    code = "unit"


class RunsAJob(Refusal):
    code = "job"


class TargetFinder:
    """Finds moves on a snapshot, under every rule that binds a placement."""

    def __init__(
        self, snapshot: Snapshot, world: World, rules: Rules, evaluate: Evaluate, solver: Runner, seconds: float
    ) -> None:
        self.snapshot = snapshot
        self.heeds_reservation = True
        self.moving_group = ""
        """A `together` group that moves as one, and so holds none of its requests back."""
        self.spares_jobs = False
        self.keeps_wishes = False
        """Whether a move that worsens a wish is refused. Otherwise it is the last resort."""
        self.headroom: Callable[[str], Headroom] = Headroom
        self._world = world
        self._rules = rules
        self._ask_chain = evaluate
        self._solver = solver
        self._seconds = seconds
        self._deadline = world.now() + seconds
        self.policy_results: dict[str, PolicyResult | Refusal] = {}

    @property
    def seconds_left(self) -> float:
        return self._deadline - self._world.now()

    def restart_budget(self) -> None:
        self._deadline = self._world.now() + self._seconds

    def is_reserved_for(self, spec: RequestSpec) -> bool:
        return self._rules.reserves_for(spec.key)

    def spares(self, spec: RequestSpec) -> bool:
        """Whether it stays because a move would start its jobs again, and it has not said that they can bear that."""
        if not (self.spares_jobs and spec.executes):
            return False
        is_gang = any(run_terms(member.run).gang for member in spec.members)  # A move would take one of its retries.
        return is_gang or not (spec.preemptible or spec.reschedule)

    async def best_moves(
        self, record: RequestRecord, moving: Iterable[Instance], allowed: Mask, *, gone: bool = False
    ) -> tuple[Move, ...]:
        """Raises the `Refusal`."""
        self._require_movable(record)
        part = await self._part(record, moving, gone)
        with part.explaining():
            moves = await best_targets(part, allowed, self._solver, self._search_seconds)
        if self.worsened(record, moves):
            allowed = allowed & self._wishes(record).hosts_as_good_as(list(part.sources.values()))
            seconds = min(self._search_seconds, _WISH_SECONDS)
            with suppress(Refusal):
                better = await best_targets(part, allowed, self._solver, seconds, thorough=True)
                moves = moves if self.worsened(record, better) else better
        return self._judged(record, moves if gone else self._within_pools(record, moves))

    async def restoring_moves(self, record: RequestRecord) -> tuple[Move, ...]:
        """Few moves after which the request keeps its rules and wishes better. Raises the `Refusal`."""
        self._require_movable(record)
        whole = await self._part(record, held_grants(record), gone=True)
        with self.snapshot.trial():
            groups = self.snapshot.placement_context(record.spec)
            homes = [fullest(each.ours) if each.ours else "" for each in groups.standing]
            self.snapshot.book(record.spec, record.debits, -1)
            builder = placing_anew(whole, dict(zip(record.spec.constraints, homes, strict=False)))
        seconds = min(self._search_seconds, _WISH_SECONDS)
        if (found := await search(solve_quickly(builder, best=True), self._solver, seconds)).refusal:
            raise found.refusal

        def after(moves: Iterable[Move]) -> list[int]:
            return severity(breaches(self.snapshot, record, arrived(record, moves)))

        moves = list(whole.moves(found.grants))
        if (reached := after(moves)) >= after(()):
            raise NoRoom("the room that is free allows no better placement", reasons={})
        for move in moves[:] if len(moves) <= _MOST_MOVES_SPARED else ():
            if after(others := [each for each in moves if each is not move]) <= reached:
                moves = others
        return await self.named_moves(record, {(move.member, move.index): move.target.host for move in moves})

    async def named_moves(self, record: RequestRecord, hosts: Mapping[Instance, str]) -> tuple[Move, ...]:
        part = await self._part(record, hosts, False)
        with part.explaining():
            moves = named_targets(part, hosts)
        return self._judged(record, self._within_pools(record, moves))

    async def evict_for(
        self, record: RequestRecord, moving: Sequence[Instance], allowed: Mask, evictor: Evictor
    ) -> bool:
        """Whether victims have left the snapshot, so that these instances, which are gone, may fit."""
        part = await self._part(record, moving, gone=True)
        masks = ConstraintMasks(part.table, part.spec, part.placement_context, part.base_mask)
        # The instances that stay bind the others only through these masks. A pool may have room after the eviction.
        open_hosts = [
            reduce(
                np.logical_and,
                (hosts for cause, hosts in masks.feasibility(at).further if not cause.startswith("pool:")),
                allowed,
            )
            for at in range(len(part.spec.members))
        ]
        sources = tuple(part.sources.values())
        evictor.replacing(structs.replace(record, grants=sources, moves=(), jobs=()))
        self.snapshot.book(record.spec, sources, -1)
        mask = FeasibilityMask(further=(("constraints", np.any(open_hosts, axis=0)),))
        found = evictor.make_room(part.spec, part.placement_context.policy_result, mask)
        self.snapshot.book(record.spec, sources, 1)
        return found is not None

    def worsened(self, record: RequestRecord, moves: Iterable[Move]) -> list[str]:
        """The wishes that these moves would leave worse off. To be asked while the snapshot has `record`."""
        return self._wishes(record).worsened_by(moves) if record.spec.has_wishes else []

    async def find(self, spec: RequestSpec) -> PlacementResult:
        """For a request that is not placed."""
        policy_result = await self._evaluate(spec)
        with self.snapshot.trial():
            if reservation := self._reservation(spec):
                self.snapshot.fill_pools(reservation.pools)
            found = place(self.snapshot, spec, policy_result, self._reservation_mask(spec))
        return await search(found, self._solver, self._search_seconds)

    async def setting(self, spec: RequestSpec) -> ConstraintMasks:
        return ConstraintMasks(
            self.snapshot.table, spec, await self._placement_context(spec), self._reservation_mask(spec)
        )

    def plan(self, cached: CachedRequest, new: RequestRecord) -> Plan:
        spec, evaluated = new.spec, self.policy_results.get(new.spec.key)
        return Plan(
            (Change(spec.key, cached.claim, cached.record, new),),
            evaluated.config if isinstance(evaluated, PolicyResult) else None,
            self._world.wall_time(),
            ConstraintMasks(self.snapshot.table, spec, PlacementContext()).counted_values(),
            ignores_reservation=not self.heeds_reservation,
        )

    @property
    def _search_seconds(self) -> float:
        return max(self.seconds_left * _SEARCH_SHARE, _LEAST_SECONDS)

    def _require_movable(self, record: RequestRecord) -> None:
        if record.spec.unit:
            raise LeavesByItself("it is a unit, which leaves a draining host by itself once another has room")
        if self.spares(record.spec):
            raise RunsAJob("a move would stop its job, and start it again from the beginning")
        if record.moves:
            hosts = ", ".join(list(dict.fromkeys(move.target.host for move in record.moves))[:3])
            raise NoRoom(f"it has a move to {hosts} under way; confirm or abort that one first", reasons={})

    def _wishes(self, record: RequestRecord) -> Wishes:
        return Wishes(self.snapshot.table, record, self.snapshot.placement_context(record.spec))

    def _within_pools(self, record: RequestRecord, moves: tuple[Move, ...]) -> tuple[Move, ...]:
        """An instance may keep its own share of a pool, but cannot have another's before that one has moved."""
        moves = tuple(structs.replace(move, pools_once=bool(move.target.pools)) for move in moves)
        try:
            book_pools(self.snapshot.pools, record.spec, tuple(move.debit(record.grants) for move in moves), 1)
        except NoFit as lack:
            raise NoRoom(f"{lack.detail} while the move holds both places", reasons={}) from None
        return moves

    def _judged(self, record: RequestRecord, moves: tuple[Move, ...]) -> tuple[Move, ...]:
        if self.keeps_wishes and (worse := self.worsened(record, moves)):
            targets = len({move.target.host for move in moves})
            raise NoRoom(f"the move would worsen its wish '{worse[0]}'", reasons={WISH: targets})
        return moves

    async def _part(self, record: RequestRecord, moving: Iterable[Instance], gone: bool) -> Subrequest:
        snapshot, spec, moving = self.snapshot, record.spec, list(moving)
        placement_context = await self._placement_context(spec)
        pools = placement_context.pools
        if pools:
            places = grants_by_instance(record.grants)
            with snapshot.trial():
                snapshot.book(spec, tuple(places[instance] for instance in moving), -1)
                pools = snapshot.placement_context(spec).pools
        if reservation := self._reservation(spec):
            barred = set(reservation.pools).difference(pools_of(record.grants))
            pools = [pool for pool in pools if pool.spec.name not in barred]
        if self.moving_group:
            rules = zip(spec.constraints, placement_context.standing, strict=False)
            standing = [Standing() if rule.group == self.moving_group else each for rule, each in rules]
            placement_context = structs.replace(placement_context, standing=standing)
        part = Subrequest(
            snapshot.table,
            record,
            structs.replace(placement_context, pools=pools),
            self._reservation_mask(spec),
            moving,
            gone=gone,
        )
        headroom = self.headroom(spec.tenant)
        given_back = headroom.charge(snapshot.table, spec, part.sources.values())
        part.base_mask = headroom.quota_mask(snapshot.table, part.spec, part.base_mask, given_back)
        return part

    async def _placement_context(self, spec: RequestSpec) -> PlacementContext:
        return self.snapshot.placement_context(spec, await self._evaluate(spec))

    async def _evaluate(self, spec: RequestSpec) -> PolicyResult:
        if spec.key not in self.policy_results:
            try:
                async with asyncio.timeout(max(self.seconds_left, _LEAST_SECONDS)):
                    self.policy_results[spec.key] = await self._ask_chain(spec)
            except TimeoutError:
                self.policy_results[spec.key] = Undecided("the policy chain did not answer in time", reasons={})
            except Refusal as refusal:
                self.policy_results[spec.key] = refusal
        if isinstance(verdict := self.policy_results[spec.key], Refusal):
            raise verdict
        return verdict

    def _reservation(self, spec: RequestSpec) -> Reservation | None:
        return self._rules.binding(spec, self._world.wall_time(), grows=False) if self.heeds_reservation else None

    def _reservation_mask(self, spec: RequestSpec) -> FeasibilityMask:
        return reservation_mask(self.snapshot.table, self._reservation(spec))
