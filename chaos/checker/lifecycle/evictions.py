"""The check that only preemptible work is evicted, and only for a higher priority or a reservation."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from chaos.checker.evidence import Document, Violation, ViolationKind, violation
from chaos.checker.lifecycle.calendar import may_have_evicted
from chaos.checker.lifecycle.config_model import ConfigModel
from chaos.checker.lifecycle.histories import RequestHistory
from chaos.checker.placements import Phantom


class _Rival(NamedTuple):
    """A request that may have taken room at some moment from `start` to `end`."""

    request: Document
    start: float
    end: float


def check_evictions(
    histories: Sequence[RequestHistory], phantoms: Sequence[Phantom], config: ConfigModel
) -> Iterator[Violation]:
    rivals = [rival for history in histories for rival in _as_rival(history)]
    rivals += [_Rival(each.request, each.start, each.end) for each in phantoms]
    for history in histories:
        yield from islice(_evictions(history, rivals, config), 1)


def _as_rival(history: RequestHistory) -> Iterator[_Rival]:
    """It takes room when it starts, when it starts again or leaves a lost host, and when it grows."""
    request, life = history.request, history.life
    starts_once = not request.keys() & {"preemptible", "unit", "reschedule"}
    started = (look.call.completed for look in history.looks if starts_once and look.state != "pending")
    yield _Rival(request, life.start, next(started, life.end))
    for resize in history.actions("resize"):
        yield _Rival(request, resize.invoked, life.end if resize.in_doubt else resize.completed)


def _evictions(history: RequestHistory, rivals: list[_Rival], config: ConfigModel) -> Iterator[Violation]:
    request, priority = history.request, history.request.get("priority", 0)
    for before, look in history.steps():
        lost_place = before and before.stint not in (None, look.stint) and "ended_at" not in look.view
        preempted = look.state == "preempted" and not (before and before.state == "preempted")
        if "unit" in request or not (lost_place or preempted):
            continue
        since, until = history.since(before), look.call.completed
        if not request.get("preemptible"):
            cause = "it is not preemptible"
        elif not may_have_evicted(history, look, since, config) and not any(
            each.request.get("priority", 0) > priority and each.start < until and since < each.end for each in rivals
        ):
            cause = f"nothing above its priority of {priority} can have taken room meanwhile"
        elif preempted and request.get("wait") == "forever":
            cause = "it should be waiting again"
        else:
            continue
        yield violation(
            ViolationKind.WRONGLY_EVICTED, f"{history.id} was evicted, but {cause}", before and before.call, look.call
        )
