"""Lost hosts, moves, draining and defragmenting, as any replica offers them."""

from collections.abc import Callable, Sequence

from msgspec import structs

from coordinator.commit.applier import Applier
from coordinator.context import CALL_SECONDS, Context
from coordinator.lifecycle import Lifecycle
from coordinator.moves import stages
from coordinator.moves.desk import CLAIM, PLAN, Claimed, Desk, Goal, Wanted
from coordinator.moves.heartbeats import Heartbeats
from coordinator.moves.pace import Pace
from coordinator.moves.plans import Hop, MovePlan, hops_of
from coordinator.moves.rescheduling import Rescheduler
from coordinator.office.quotas import Tickets
from coordinator.office.service import Office
from coordinator.policy.chain import Chain
from coordinator.solver.problem import Runner
from scheduler.requests import RequestRecord

Stage = Callable[[RequestRecord, Sequence[Hop]], RequestRecord]


class Moves:
    def __init__(
        self,
        context: Context,
        office: Office,
        applier: Applier,
        tickets: Tickets,
        lifecycle: Lifecycle,
        chain: Chain,
        solver: Runner,
        pace: Pace,
    ) -> None:
        self.heartbeats = Heartbeats(context, pace)
        self._context = context
        self._lifecycle = lifecycle
        self.rescheduler = Rescheduler(context, office, Desk(context, office, applier, tickets, chain, solver), pace)

    async def claim(self, wanted: Wanted) -> Claimed:
        context = self._context
        if wanted.uid is None:  # A repeat must not reach the id's next holder.
            found = await self._lifecycle.amend(wanted.key, None, lambda record: record)
            wanted = structs.replace(wanted, uid=found.uid)
        return await context.persist(
            lambda ring: context.link.call(ring.coordinator, CLAIM, wanted), context.set_seconds
        )

    async def confirm(self, key: str, uid: str | None, hops: Sequence[Hop] = ()) -> RequestRecord:
        return await self._settle(stages.confirmed, key, uid, hops)

    async def abort(self, key: str, uid: str | None, hops: Sequence[Hop] = ()) -> RequestRecord:
        return await self._settle(stages.aborted, key, uid, hops)

    async def plan(self, goal: Goal) -> MovePlan:
        context = self._context
        seconds = CALL_SECONDS + goal.seconds
        return await context.persist(lambda ring: context.link.call(ring.coordinator, PLAN, goal), seconds)

    async def _settle(self, stage: Stage, key: str, uid: str | None, hops: Sequence[Hop]) -> RequestRecord:
        def change(record: RequestRecord) -> RequestRecord:
            nonlocal hops
            hops = hops or hops_of(record, record.moves)  # So that a repeat touches only the move that was seen first.
            return stage(record, hops)

        return await self._lifecycle.amend(key, uid, change)
