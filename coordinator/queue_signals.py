"""The calls by which any replica reaches the queue.

Signals only save time: the leader finds every change in the journal.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from msgspec import Struct

from coordinator.calls import Attempt, Done
from coordinator.context import Context
from ring.errors import Fault, Unavailable
from ring.link import Method
from scheduler.model.amounts import Amounts
from scheduler.model.config import Config
from scheduler.model.errors import NoRoom, OverQuota, Refusal, Undecided
from scheduler.model.records import RESERVED, Rules
from scheduler.model.requests import PENDING, RequestRecord, RequestSpec
from scheduler.model.tenants import tenant_tree
from scheduler.placement.charges import QUOTA
from scheduler.shard.draft import Draft

OFFER_SECONDS = 1.0


class Nudge(Struct, frozen=True, array_like=True):
    hosts: Sequence[str]
    """None at all stands for a change that may concern any waiter."""


class Import(Struct, frozen=True, array_like=True):
    id: str
    ended: bool


NUDGE = Method("queue_nudge", Nudge, Done)
IMPORT = Method("queue_import", Import, Done)
RULES_CHANGED = Method("queue_rules_changed", Done, Done)


def nudge(context: Context, hosts: Sequence[str]) -> None:
    """Room has come free on these hosts."""
    context.tell(context.membership.ring.coordinator, NUDGE, Nudge(hosts))


async def offer(context: Context, hosts: Sequence[str] = ()) -> None:
    """Let the waiters have their turn before the caller hears of a change, or its next request would pass them."""
    if context.shard.slice.rules.needs_leader and context.membership.joined:
        with contextlib.suppress(Fault, TimeoutError):
            async with asyncio.timeout(OFFER_SECONDS):
                await context.link.call(context.membership.ring.coordinator, NUDGE, Nudge(hosts))


async def offer_room_of(context: Context, record: RequestRecord) -> None:
    """After it has been released, or has shrunk."""
    books = context.shard.slice
    if not books.rules.needs_leader:
        return
    if not record.grants:
        if books.rules.reserves_for(record.spec.key):
            await offer(context)
    elif tenant_tree(books.config).limited(record.spec.tenant):
        await offer(context)
    elif books.rules.reservation:  # Without one, nobody waits who could use the room.
        await offer(context, () if record.spec.shares_records else record.hosts)


def publish_rules(context: Context) -> None:
    """An idle replica would learn that there are waiters only from its next commit."""
    for name in context.membership.ring.members:
        context.link.notify(name, RULES_CHANGED, Done())


@contextlib.asynccontextmanager
async def arriving_together(context: Context) -> AsyncIterator[None]:
    """Keep the queue from matching waiters to the first hosts of a call, before the rest have come."""
    id, announced = context.world.token(), False
    with contextlib.suppress(Unavailable, TimeoutError):
        await context.shard.barrier()
        if announced := context.shard.slice.rules.needs_leader:
            async with asyncio.timeout(OFFER_SECONDS):
                await context.link.call(context.membership.ring.coordinator, IMPORT, Import(id, ended=False))
    try:
        yield
    finally:
        if announced:
            context.tell(context.membership.ring.coordinator, IMPORT, Import(id, ended=True))
    await offer(context)


_EXPECTED_SECONDS = 1.0
_MOST_EXPECTED = 1_024


class Entered(Struct, frozen=True, array_like=True):
    record: RequestRecord
    """Placed or pending."""


ENTER = Method("queue_enter", Attempt, Entered)


class RecentEntries:
    """The kinds of request that have just had to wait or evict. More of them skip the shards, which would refuse them.

    It is only a guess: the queue places one that fits, and the router tries the shards before any refusal.
    """

    def __init__(self) -> None:
        self._recent: dict[tuple[str, int, bool], tuple[float, Amounts]] = {}

    def expects(self, spec: RequestSpec, now: float) -> bool:
        """Only for requests that the queue decides without a search."""
        if not self._recent or (recent := self._recent.get(_kind(spec))) is None:
            return False
        until, demand = recent
        as_large = all(spec.demand.get(name, 0) >= amount for name, amount in demand.items())
        return now < until and as_large and spec.plain and len(spec.members) == 1

    def note(self, record: RequestRecord, now: float) -> None:
        """What the queue made of a request."""
        self.forget(record.spec)
        if record.state == PENDING or record.evicts:
            if len(self._recent) == _MOST_EXPECTED:
                del self._recent[next(iter(self._recent))]
            self._recent[_kind(record.spec)] = now + _EXPECTED_SECONDS, record.spec.demand

    def forget(self, spec: RequestSpec) -> None:
        self._recent.pop(_kind(spec), None)


def _kind(spec: RequestSpec) -> tuple[str, int, bool]:
    return spec.tenant, spec.priority, bool(spec.wait)


def may_evict(rules: Rules, config: Config, spec: RequestSpec) -> bool:
    """By its priority, or by a guarantee."""
    lowest = rules.lowest_preemptible
    return lowest is not None and (spec.priority > lowest or tenant_tree(config).has_guarantee(spec.tenant))


def queue_may_help(
    rules: Rules, config: Config, spec: RequestSpec, refusal: Refusal, now: float, *, dry_run: bool
) -> bool:
    """It may wait, it may preempt, it may count for less on other hosts, or reserved hosts may have room to spare."""
    if spec.wait and not dry_run:
        return True
    if QUOTA in refusal.facts.get("reasons", ()):
        return True
    if isinstance(refusal, NoRoom | Undecided | OverQuota) and may_evict(rules, config, spec):
        return True
    if not isinstance(refusal, NoRoom | Undecided):
        return False
    if RESERVED in refusal.facts["reasons"]:  # Even if the reservation has ended since.
        return True
    return rules.binding(spec, now) is not None and (len(spec.members) > 1 or not spec.plain)


async def announce(context: Context, spec: RequestSpec) -> None:
    """Before a request that needs the leader is stored, the rules must say that the coordinator has to look."""

    def decide(draft: Draft) -> None:
        if not draft.rules.expects(spec):
            draft.change_rules(draft.rules.expecting(spec))

    if not context.shard.slice.rules.expects(spec):
        await context.shard.submit(decide, None)
        publish_rules(context)
