"""Change one stored request, through any replica."""

from collections.abc import Callable

from msgspec import structs

from coordinator.commit.applier import Applier
from coordinator.context import Context
from coordinator.queue_signals import nudge
from ring.hashring import Ring
from scheduler.model.errors import Conflicted, Invalid, NotFound, NotPlaced
from scheduler.model.jobs import FAILED
from scheduler.model.records import live_request
from scheduler.model.requests import PLACED, RequestRecord
from scheduler.plan.plan import Change, Plan


class Lifecycle:
    def __init__(self, context: Context, applier: Applier) -> None:
        self._context = context
        self._applier = applier

    async def amend(self, key: str, uid: str | None, change: Callable[[RequestRecord], RequestRecord]) -> RequestRecord:
        """`change` may be applied to its own result, after a lost reply. It must take no room."""

        async def attempt(ring: Ring) -> RequestRecord:
            nonlocal uid
            while True:
                node, claim = await self._context.look_up(key)
                old = holder(key, uid, live_request(node))
                uid, new = old.uid, change(old)
                if new == old:
                    return old
                rewrite = Change(key, claim, old, new)
                try:
                    await self._applier.apply(ring, Plan((rewrite,)))
                except Conflicted:
                    continue
                if rewrite.rebooks:
                    nudge(self._context, old.hosts)
                return new

        return await self._context.persist(attempt)

    async def renew(self, key: str, uid: str | None) -> RequestRecord:
        return await self.amend(key, uid, _renewed)

    async def fail(self, key: str, uid: str | None, cause: str, *, ends: bool) -> RequestRecord:
        """End it with this cause, or else only show the cause while it is placed."""
        now = self._context.world.wall_time()

        def failed(old: RequestRecord) -> RequestRecord:
            if ends and not old.ended_at:
                return old.ended(FAILED, cause, now)
            return structs.replace(old, cause=cause) if old.state == PLACED else old

        return await self.amend(key, uid, failed)


def holder(key: str, uid: str | None, record: RequestRecord | None) -> RequestRecord:
    if record is None or uid not in (None, record.uid):
        tenant, _, id = key.partition("+")
        raise NotFound(f"tenant {tenant} has no request {id}" + (f" with the uid {uid}" if record else ""))
    return record


def require_placed(record: RequestRecord) -> None:
    if record.state != PLACED:
        cause = f": {record.cause}" if record.cause else ""
        raise NotPlaced(f"the request {record.spec.id} is {record.state}{cause}", state=record.state)


def _renewed(record: RequestRecord) -> RequestRecord:
    if not record.spec.ttl:
        raise Invalid(f"ttl: the request {record.spec.id} has no lease to renew")
    if not record.ended_at and record.state != PLACED:
        return record  # Its lease has yet to begin.
    require_placed(record)
    return structs.replace(record, renewals=record.renewals + 1)
