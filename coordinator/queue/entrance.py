"""The router's way to the queue."""

from msgspec import Struct

from coordinator.calls import Attempt
from coordinator.context import Context
from coordinator.queue.signals import publish_rules
from ring.link import Method
from scheduler.bars import RESERVED
from scheduler.charges import QUOTA
from scheduler.draft import Draft
from scheduler.errors import NoRoom, Refusal, Undecided
from scheduler.records import Rules
from scheduler.requests import RequestRecord, RequestSpec


class Entered(Struct, frozen=True, array_like=True):
    record: RequestRecord
    """Placed or pending."""


ENTER = Method("queue_enter", Attempt, Entered)


def queue_may_help(rules: Rules, spec: RequestSpec, refusal: Refusal, now: float, *, dry_run: bool) -> bool:
    """It may wait, it may preempt, it may count for less on other hosts, or reserved hosts may have room to spare."""
    if spec.wait and not dry_run:
        return True
    if QUOTA in refusal.facts.get("reasons", ()):
        return True
    if not isinstance(refusal, NoRoom | Undecided):
        return False
    if rules.weakest is not None and spec.priority > rules.weakest:
        return True
    if RESERVED in refusal.facts["reasons"]:  # Even if the reservation has ended since.
        return True
    bound = rules.reservation is not None and rules.reservation.binds(spec, now)
    return bound and (len(spec.members) > 1 or not spec.plain)


async def announce(context: Context, spec: RequestSpec) -> None:
    """Before an attended request is stored, the rules must say that the coordinator has to look."""

    def decide(draft: Draft) -> None:
        if not draft.rules.expects(spec):
            draft.change_rules(draft.rules.expecting(spec))

    if not context.shard.slice.rules.expects(spec):
        await context.shard.submit(decide, None)
        publish_rules(context)
