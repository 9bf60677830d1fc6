"""The target finder: finds moves on a snapshot, under all that binds a placement."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress

from msgspec import structs

from coordinator.moves.instances import Instance, seats
from coordinator.moves.part import Part
from coordinator.moves.targets import best_targets, named_targets
from coordinator.moves.wishes import Wishes
from coordinator.office.roster import Filed
from coordinator.solver.problem import Runner
from ring.world import World
from scheduler.bars import bars
from scheduler.charges import Headroom, charge, device_sizes
from scheduler.errors import NoRoom, Refusal, Undecided
from scheduler.fit import Needs
from scheduler.labels import Mask
from scheduler.needs import Setting, Surroundings
from scheduler.placement.place import PlacementResult, place, search
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.plan import Change, Plan
from scheduler.records import Reservation, Rules
from scheduler.requests import Move, RequestRecord, RequestSpec
from scheduler.screening import Screening
from scheduler.shared import pools_of

Screen = Callable[[RequestSpec], Awaitable[Screening]]

WISH = "wish"
"""The reason for a target that is worse for one of the request's wishes."""

_SEARCH_SHARE = 0.25  # Of the time that is left, for one request.
_LEAST_SECONDS = 0.05
_WISH_SECONDS = 0.5  # A plan may try thousands of moves.


class LeavesByItself(Refusal):
    code = "unit"


class RunsAJob(Refusal):
    code = "job"


class Seeker:
    def __init__(
        self, scene: Snapshot, world: World, rules: Rules, screen: Screen, solver: Runner, seconds: float
    ) -> None:
        self.scene = scene
        self.heeds_reservation = True
        self.spares_jobs = False
        self.keeps_wishes = False
        """Whether a move that worsens a wish is refused. Otherwise it is the last resort."""
        self.headroom: Callable[[str], Headroom] = lambda tenant: Headroom(tenant, {}, {})
        self._world = world
        self._rules = rules
        self._ask_chain = screen
        self._solver = solver
        self._seconds = seconds
        self._deadline = world.now() + seconds
        self.screenings: dict[str, Screening | Refusal] = {}

    @property
    def seconds_left(self) -> float:
        return self._deadline - self._world.now()

    def restart_budget(self) -> None:
        self._deadline = self._world.now() + self._seconds

    def is_reserved_for(self, spec: RequestSpec) -> bool:
        return self._rules.reservation is not None and self._rules.reservation.key == spec.key

    def spares(self, spec: RequestSpec) -> bool:
        """Whether it stays because a move would start its jobs again, and it has not said that they can bear that."""
        return self.spares_jobs and spec.executes and not (spec.preemptible or spec.reschedule)

    async def best_moves(
        self, record: RequestRecord, moving: Iterable[Instance], allowed: Mask, *, gone: bool = False
    ) -> tuple[Move, ...]:
        """Raises the `Refusal`."""
        if record.spec.unit:
            raise LeavesByItself("it is a unit, which leaves a draining host by itself once another has room")
        if self.spares(record.spec):
            raise RunsAJob("a move would stop its job, and start it again from the beginning")
        if record.moves:
            hosts = ", ".join(list(dict.fromkeys(move.target.host for move in record.moves))[:3])
            raise NoRoom(f"it has a move to {hosts} under way; confirm or abort that one first", reasons={})
        part = await self._part(record, moving, gone)
        with part.explaining():
            moves = await best_targets(part, allowed, self._solver, self._search_seconds)
        if self.worsened(record, moves):
            allowed = allowed & self._wishes(record).hosts_as_good_as(list(part.sources.values()))
            seconds = min(self._search_seconds, _WISH_SECONDS)
            with suppress(Refusal):
                better = await best_targets(part, allowed, self._solver, seconds, thorough=True)
                moves = moves if self.worsened(record, better) else better
        return self._judged(record, moves)

    async def named_moves(self, record: RequestRecord, hosts: Mapping[Instance, str]) -> tuple[Move, ...]:
        part = await self._part(record, hosts, False)
        with part.explaining():
            moves = named_targets(part, hosts)
        return self._judged(record, moves)

    def worsened(self, record: RequestRecord, moves: Iterable[Move]) -> list[str]:
        """The wishes that these moves would leave worse off. To be asked while the scene has `record`."""
        return self._wishes(record).worsened_by(moves) if record.spec.has_wishes else []

    async def find(self, spec: RequestSpec) -> PlacementResult:
        """For a request that is not placed."""
        screening = await self._screen(spec)
        with self.scene.trial():
            if reservation := self._reservation(spec):
                self.scene.fill_pools(reservation.pools)
            found = place(self.scene, spec, screening, self._bars(spec))
        return await search(found, self._solver, self._search_seconds)

    async def setting(self, spec: RequestSpec) -> Setting:
        return Setting(self.scene.table, spec, await self._surroundings(spec), self._bars(spec))

    def plan(self, filed: Filed, new: RequestRecord) -> Plan:
        spec, screened = new.spec, self.screenings.get(new.spec.key)
        return Plan(
            (Change(spec.key, filed.claim, filed.record, new),),
            screened.config if isinstance(screened, Screening) else None,
            self._world.wall_time(),
            Setting(self.scene.table, spec, Surroundings()).counted_values(),
            ignores_reservation=not self.heeds_reservation,
        )

    @property
    def _search_seconds(self) -> float:
        return max(self.seconds_left * _SEARCH_SHARE, _LEAST_SECONDS)

    def _wishes(self, record: RequestRecord) -> Wishes:
        return Wishes(self.scene.table, record, self.scene.surroundings(record.spec))

    def _judged(self, record: RequestRecord, moves: tuple[Move, ...]) -> tuple[Move, ...]:
        if self.keeps_wishes and (worse := self.worsened(record, moves)):
            targets = len({move.target.host for move in moves})
            raise NoRoom(f"the move would worsen its wish '{worse[0]}'", reasons={WISH: targets})
        return moves

    async def _part(self, record: RequestRecord, moving: Iterable[Instance], gone: bool) -> Part:
        scene, spec, moving = self.scene, record.spec, list(moving)
        around = await self._surroundings(spec)
        pools = around.pools
        if gone and pools:
            places = seats(record.grants)
            with scene.trial():
                scene.book(spec, tuple(places[instance] for instance in moving), -1)
                pools = scene.surroundings(spec).pools
        if reservation := self._reservation(spec):
            barred = set(reservation.pools).difference(pools_of(record.grants))
            pools = [pool for pool in pools if pool.spec.name not in barred]
        part = Part(scene.table, record, structs.replace(around, pools=pools), self._bars(spec), moving, gone=gone)
        given_back = charge(spec, part.sources.values(), device_sizes(scene.table.hosts))
        part.bars = self.headroom(spec.tenant).bars(scene.table, part.spec, part.bars, given_back)
        return part

    async def _surroundings(self, spec: RequestSpec) -> Surroundings:
        return self.scene.surroundings(spec, await self._screen(spec))

    async def _screen(self, spec: RequestSpec) -> Screening:
        if spec.key not in self.screenings:
            try:
                async with asyncio.timeout(max(self.seconds_left, _LEAST_SECONDS)):
                    self.screenings[spec.key] = await self._ask_chain(spec)
            except TimeoutError:
                self.screenings[spec.key] = Undecided("the policy chain did not answer in time", reasons={})
            except Refusal as refusal:
                self.screenings[spec.key] = refusal
        if isinstance(verdict := self.screenings[spec.key], Refusal):
            raise verdict
        return verdict

    def _reservation(self, spec: RequestSpec) -> Reservation | None:
        return self._rules.binding(spec, self._world.wall_time()) if self.heeds_reservation else None

    def _bars(self, spec: RequestSpec) -> Needs:
        return bars(self.scene.table, self._reservation(spec))
