"""Enter work that already runs into the ledger, under a hold on its host.

Quotas, policies and reservations are not asked: they decide what may start, and this has started.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial

from coordinator.commit.applier import Applier
from coordinator.commit.holding import Holding
from coordinator.context import Context
from coordinator.routing.router import Submitted
from ring.errors import Fault
from ring.hashring import Ring
from ring.tasks import gather_all
from scheduler.model.errors import Conflicted, IdConflict, NoFit, NoRoom, NotFound
from scheduler.model.records import live_request
from scheduler.model.requests import RequestRecord, Route
from scheduler.placement.adoption import RunningInstance, check_same, grants_for
from scheduler.plan.plan import Change, Plan

Outcome = Submitted | Fault

_HOSTS_AT_ONCE = 64
_IN_TRANSACTION = 32


async def adopt(
    context: Context, applier: Applier, works: Sequence[RunningInstance], *, dry_run: bool, submitted_by: str = ""
) -> list[Outcome]:
    """Their ids must differ. In a dry run too, each finds the room that those before it on its host have left."""
    by_host: dict[str, list[RunningInstance]] = {}
    # Those that name their devices go first, so that no other is given one of them.
    for work in sorted(works, key=lambda work: not work.devices):
        by_host.setdefault(work.host, []).append(work)
    outcomes: dict[str, Outcome] = {}
    shard_picker = asyncio.Semaphore(_HOSTS_AT_ONCE)

    async def on_host(neighbours: list[RunningInstance]) -> None:
        step = len(neighbours) if dry_run else _IN_TRANSACTION
        async with shard_picker:
            for first in range(0, len(neighbours), step):
                some = neighbours[first : first + step]
                outcomes.update(await context.persist(partial(_settle, context, applier, some, dry_run, submitted_by)))

    await gather_all(map(on_host, by_host.values()))
    return [outcomes[work.spec.key] for work in works]


async def _settle(
    context: Context, applier: Applier, works: list[RunningInstance], dry_run: bool, submitted_by: str, ring: Ring
) -> dict[str, Outcome]:
    while True:
        with contextlib.suppress(Conflicted, NoFit):
            return await _attempt(context, applier, works, dry_run, submitted_by, ring)
        await context.shard.barrier()


async def _attempt(
    context: Context, applier: Applier, works: list[RunningInstance], dry_run: bool, submitted_by: str, ring: Ring
) -> dict[str, Outcome]:
    name, now = works[0].host, context.world.wall_time()
    outcomes: dict[str, Outcome] = {}
    changes: list[Change] = []
    with Holding(context, ring) as holding:
        await holding.take([name])
        host = holding.hosts.get(name)
        # Read under the hold, so that the room which another copy of this call took is seen to be its own.
        await context.shard.barrier()
        seen = await gather_all(context.look_up(work.spec.key, fresh=False) for work in works)
        for work, (node, claim) in zip(works, seen, strict=True):
            key = work.spec.key
            try:
                if record := live_request(node):
                    check_same(record, work)
                    outcomes[key] = Submitted(record, False)
                    continue
                if host is None:
                    raise NotFound(f"there is no host {name}")
                grant, host = grants_for(host, work)
            except (IdConflict, NoRoom, NotFound) as refusal:
                outcomes[key] = refusal
                continue
            uid = f"{int(now * 1000):011x}{context.world.token()}"
            record = RequestRecord(work.spec, uid, (grant,), Route(), now, submitted_by=submitted_by)
            outcomes[key] = Submitted(record, True)
            changes.append(Change(key, claim, None, record))
        if changes and not dry_run:
            await applier.apply(ring, Plan(changes, adopts=True), holding)
    return outcomes
