"""The check on evictions.

Only preemptible work is evicted: for a higher priority, to reclaim a guarantee, or by the calendar. No request evicts
work before its `min_runtime`, nor the work of another tenant that is within its guarantee.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from chaos.checker.evidence import Document, Violation, ViolationKind, violation
from chaos.checker.lifecycle.calendar import may_have_evicted
from chaos.checker.lifecycle.config_model import ConfigModel
from chaos.checker.lifecycle.guarantees import Guarantees
from chaos.checker.lifecycle.histories import Look, RequestHistory, demand_of
from chaos.checker.placements import Phantom
from chaos.history import SECOND


class _Rival(NamedTuple):
    """A request that may have taken room at some moment from `start` to `end`."""

    request: Document
    start: float
    end: float
    priority: float
    """The highest that it may have had."""


def check_evictions(
    histories: Sequence[RequestHistory], phantoms: Sequence[Phantom], config: ConfigModel, guarantees: Guarantees
) -> Iterator[Violation]:
    rivals = [rival for history in histories for rival in _as_rival(history)]
    rivals += [_Rival(each.request, each.start, each.end, each.request.get("priority", 0)) for each in phantoms]
    for history in histories:
        yield from islice(_check_victim(history, rivals, config, guarantees), 1)


def _as_rival(history: RequestHistory) -> Iterator[_Rival]:
    """It takes room when it starts, when it starts again or leaves a lost host, and when it grows."""
    request, life = history.request, history.life
    starts_once = not request.keys() & {"preemptible", "unit", "reschedule"}
    started = (look.call.completed for look in history.looks if starts_once and look.state != "pending")
    resizes = ((each.invoked, life.end if each.in_doubt else each.completed) for each in history.actions("resize"))
    for start, end in (life.start, next(started, life.end)), *resizes:
        yield _Rival(request, start, end, max(history.values("priority", start, end, 0)))


def _check_victim(
    history: RequestHistory, rivals: list[_Rival], config: ConfigModel, guarantees: Guarantees
) -> Iterator[Violation]:
    request = history.request
    for before, look in history.steps():
        lost_place = before and before.run not in (None, look.run) and "ended_at" not in look.view
        preempted = look.state == "preempted" and not (before and before.state == "preempted")
        if "unit" in request or not (lost_place or preempted):
            continue
        since, until = history.since(before), look.call.completed
        if not request.get("preemptible"):
            objection: str | None = "it is not preemptible"
        elif preempted and request.get("wait") == "forever":
            objection = "it should be waiting again"
        elif may_have_evicted(history, look, since, config):
            objection = None
        else:
            meanwhile = (each for each in rivals if each.start < until and since < each.end)
            others = [
                each
                for each in meanwhile
                if each.request is not request and demand_of(each.request)[0] == history.resource
            ]
            objection = _too_soon(history, before, look, guarantees) or _no_right(
                history, others, since, until, guarantees
            )
        if objection:
            summary = f"{history.id} was evicted, but {objection}"
            yield violation(ViolationKind.WRONGLY_EVICTED, summary, before and before.call, look.call)


def _too_soon(history: RequestHistory, before: Look | None, look: Look, guarantees: Guarantees) -> str | None:
    least = guarantees.min_runtime(history.request["tenant"])
    began = history.bounds(before, "placed_at")[0] if before and before.run else history.life.start
    later = "ended_at" if "ended_at" in look.view else "placed_at" if look.run else None
    ran = ((history.bounds(look, later)[1] if later else look.call.completed) - began) / SECOND
    return f"it had run for at most {ran:.2f} s of its min_runtime of {least:g} s" if least and ran < least else None


def _no_right(
    history: RequestHistory, rivals: list[_Rival], since: float, until: float, guarantees: Guarantees
) -> str | None:
    """A rival may have acted on how the tenants stood at any time since it was sent."""
    tenant, priority = history.request["tenant"], min(history.values("priority", since, until, 0))
    are_guarantees = history.resource in guarantees.resources
    objection = f"nothing above its priority of {priority} can have taken room meanwhile"
    for request, start, _, highest in rivals:
        is_higher = highest > priority
        if not are_guarantees or request["tenant"] == tenant:
            if is_higher:
                return None
        elif is_higher or guarantees.may_have_reclaimed(request, start, until):
            if guarantees.may_have_borrowed(tenant, start, until):
                return None
            objection = f"its tenant {tenant} was within its guarantee"
    return objection
