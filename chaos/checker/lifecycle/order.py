"""The checks on the queue's order and on its reservations.

They judge only requests for the resource `ORDERED`. Those are single instances of one tenant on one host, which give no
duration, are never evicted, and end only when they are released.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice

from chaos.checker.evidence import ORDERED, Violation, ViolationKind, violation
from chaos.checker.inventory import InventoryModel
from chaos.checker.lifecycle.histories import RequestHistory, demand_of
from chaos.checker.placements import Phantom


def check_order(
    histories: Sequence[RequestHistory], phantoms: Sequence[Phantom], inventory: InventoryModel
) -> Iterator[Violation]:
    unseen = [each for each in phantoms if "wait" in each.request and demand_of(each.request)[0] == ORDERED]
    for history, others in _contemporaries([each for each in histories if each.resource == ORDERED]):
        yield from islice(_check_start(history, others, unseen, capacity_for(history, inventory)), 1)


def capacity_for(history: RequestHistory, inventory: InventoryModel) -> float:
    """Of the one host that the request names."""
    described = inventory.hosts[history.request["where"]["host"]].during(history.life.start, history.life.end)
    return float(max(each["resources"][history.resource] for each in described if each))


def _contemporaries(histories: list[RequestHistory]) -> Iterator[tuple[RequestHistory, list[RequestHistory]]]:
    """Each request, with those that may have existed at the same time."""
    others: dict[RequestHistory, list[RequestHistory]] = {}
    standing: list[RequestHistory] = []
    for history in sorted(histories, key=lambda each: each.life.start):
        others[history] = [each for each in standing if each.life.end > history.life.start]
        for each in others[history]:
            others[each].append(history)
        standing = [*others[history], history]
    yield from others.items()


def _rank(history: RequestHistory) -> tuple[int, datetime]:
    """The lower goes first."""
    return -history.request.get("priority", 0), datetime.fromisoformat(history.looks[0].view["submitted_at"])


def _started_by(history: RequestHistory) -> float:
    """After this moment it was certainly not waiting."""
    return next((look.call.completed for look in history.looks if look.run), history.life.end)


def _check_start(
    started: RequestHistory, others: list[RequestHistory], unseen: list[Phantom], capacity: float
) -> Iterator[Violation]:
    """It passed no waiter that would have fitted in its place, and left the first waiter its room."""
    placed = [look for look in started.looks if look.run]
    if not placed:
        return
    in_the_way = (
        each
        for each in others
        if each.size + started.size > capacity
        and any(look.run and look.call.completed < placed[-1].call.invoked for look in each.looks)
    )
    # Its start was decided between these two moments.
    since = max([started.life.start, *(each.life.sure_until for each in in_the_way)])
    until = placed[0].call.completed
    waiting = [
        each for each in others if "wait" in each.request and each.life.start < until and since < _started_by(each)
    ]
    for waiter in (each for each in waiting if _rank(each) < _rank(started) and each.life.sure_from < since < until):
        left = next((look for look in waiter.looks if look.state == "pending" and look.call.invoked > until), None)
        if left is None:
            continue
        priority = waiter.request.get("priority", 0)
        is_first = all(each is waiter or _rank(waiter) < _rank(each) for each in waiting) and not any(
            each.request.get("priority", 0) >= priority and each.start < until and since < each.end for each in unseen
        )
        if waiter.size <= started.size:
            summary = f"{started.id} started before {waiter.id}, which was ahead of it and needs no more room"
        elif is_first and waiter.size + started.size > capacity:
            summary = f"{started.id} took room that was reserved for {waiter.id}, the first in the queue"
        else:
            continue
        yield violation(ViolationKind.OUT_OF_ORDER, summary, waiter.life.shown_by, placed[0].call, left.call)
