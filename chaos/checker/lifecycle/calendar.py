"""The check that an acknowledged reservation keeps other work off its hosts. Repeats and counts are not understood."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice

from chaos.checker.evidence import Document, Violation, ViolationKind, target, violation
from chaos.checker.inventory import matches
from chaos.checker.lifecycle.config_model import ConfigModel
from chaos.checker.lifecycle.histories import CLOCK_SLACK, Look, RequestHistory
from chaos.history import SECOND, Operation


def excludes(reservation: Document, tenant: str, host: str) -> bool:
    return tenant not in reservation["tenants"] and host in reservation["where"]["host"]


def is_declined(operation: Operation) -> bool:
    """An edit that came after its own end, or while a lost one had lent the host to another tenant."""
    is_edit = operation.method == "PUT" and target(operation).collection == "reservations"
    return is_edit and (operation.code == "in_use" or (operation.code == "invalid" and "end" in operation.body))


def may_have_evicted(history: RequestHistory, look: Look, since: float, config: ConfigModel) -> bool:
    """Whether a reservation that does not admit it may have been under way between that moment and the look."""
    request, latest = history.request, _latest_time(history, look) if history.has_steady_clock(look) else math.inf
    return any(
        each
        and request["tenant"] not in each["tenants"]
        and any(matches(request.get("where"), {"host": host}) for host in each["where"]["host"])
        and _time(each, "start", -math.inf) <= latest
        for register in config.documents["reservations"].values()
        for each in register.during(since, look.call.completed)
    )


def check_calendar(histories: Sequence[RequestHistory], config: ConfigModel) -> Iterator[Violation]:
    for history in histories:
        yield from islice(_check_arrivals(history, config), 1)


def _check_arrivals(history: RequestHistory, config: ConfigModel) -> Iterator[Violation]:
    request = history.request
    for look, hosts, since in history.arrivals():
        if not history.has_steady_clock(look):
            return
        started = _time(look.view, "placed_at", _time(look.view, "submitted_at", 0))
        # It may begin before a reservation if it is evicted at the start, or has certainly ended by then.
        shortest = min(history.values("max_runtime", since, look.call.completed, math.inf))
        needs_until = started if request.get("preemptible") else started + shortest
        for name, register in config.documents["reservations"].items():
            stood = register.during(since, look.call.completed)
            for host in sorted(hosts):
                if all(
                    each
                    and excludes(each, request["tenant"], host)
                    and _time(each, "start", -math.inf) + CLOCK_SLACK / SECOND < needs_until
                    and _latest_time(history, look) < _time(each, "end", math.inf)
                    for each in stood
                ):
                    summary = f"{history.id} was put on {host}, which the reservation {name} kept from it"
                    yield violation(
                        ViolationKind.BROKEN_RESERVATION, summary, *config.last_edit(name, since), look.call
                    )


def _latest_time(history: RequestHistory, look: Look) -> float:
    """The latest that the cluster's clock can have shown during the look."""
    return _time(look.view, "submitted_at", 0) + (look.call.completed - history.life.start + CLOCK_SLACK) / SECOND


def _time(document: Document, field: str, default: float) -> float:
    return datetime.fromisoformat(document[field]).timestamp() if document.get(field) else default
