"""Request histories: the views that clients had of a request, in their certain order, and the calls that changed it."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from chaos.checker.evidence import NEVER, Document, Evidence, target
from chaos.checker.inventory import Register
from chaos.checker.placements import Lives, ObservedPlacement
from chaos.history import SECOND, Operation

CLOCK_SLACK = 0.05 * SECOND  # Between the wall clock and the history's.


def demand_of(request: Document) -> tuple[str, float]:
    """The one resource that a request takes of a host, and how much of it: with phases, in the first."""
    ((resource, amount),) = (request.get("resources") or request["phases"][0]["resources"]).items()
    return resource, amount


class Look(NamedTuple):
    """The request was like this at some moment during the call."""

    call: Operation
    view: Document

    @property
    def state(self) -> str:
        return str(self.view["state"])

    @property
    def run(self) -> str | None:
        """Tells one run of the request from the next, after an eviction. None if it is not placed."""
        return self.view.get("placed_at", "at once") if self.state == "placed" else None

    @property
    def hosts(self) -> dict[int, str]:
        return {instance["index"]: instance["host"] for instance in self.view["instances"]}

    @property
    def moves(self) -> list[Document]:
        return list(self.view.get("moves", ()))

    @property
    def instances_wanted(self) -> int:
        return int(self.view["members"][0]["count"])

    @property
    def size(self) -> float:
        """What each instance books."""
        return demand_of(self.view["members"][0])[1]


def chain(looks: Sequence[Look]) -> list[Look]:
    """Of looks in the order in which they ended, some that do not overlap."""
    kept: list[Look] = []
    for look in looks:
        if not kept or kept[-1].call.completed < look.call.invoked:
            kept.append(look)
    return kept


class RequestHistory:
    def __init__(self, life: ObservedPlacement, actions: list[Operation], first_jump: float) -> None:
        self.life = life
        self.request = life.request
        self.id: str = life.request["id"]
        self.resource, self.size = demand_of(life.request)
        self._first_jump = first_jump
        self.looks = [Look(*sighting) for sighting in life.sightings]
        uid = self.looks[0].view["uid"]
        self._actions = [each for each in actions if target(each).query["uid"] == uid]

    def steps(self) -> Iterator[tuple[Look | None, Look]]:
        """Each look, after the latest that had ended before it began."""
        ends = [look.call.completed for look in self.looks]
        latest = list(itertools.accumulate(self.looks, lambda *pair: max(pair, key=lambda look: look.call.invoked)))
        for look in self.looks:
            count = bisect.bisect(ends, look.call.invoked)
            yield latest[count - 1] if count else None, look

    def since(self, before: Look | None) -> float:
        """What a look did not show happened after this moment."""
        return before.call.invoked if before else self.life.start

    def actions(self, name: str, start: float = 0, end: float = NEVER) -> list[Operation]:
        """Those that may have taken effect between the two moments."""
        named = (each for each in self._actions if each.path.partition("?")[0].endswith(f"/{name}"))
        return _between(named, start, end)

    def changes(self, field: str, start: float = 0, end: float = NEVER) -> list[Operation]:
        """The resizes and edits that may have set one field between the two moments."""
        return _between((each for each in self._actions if field in (each.body or ())), start, end)

    def values(self, field: str, start: float, end: float, default: float) -> list[float]:
        """All that a number of the request may have been between the two moments."""
        value = Register(self.request.get(field, default))
        for change in self.changes(field):
            value.write(change.body[field], change)
        return value.during(start, end)

    def has_steady_clock(self, look: Look) -> bool:
        """Whether the cluster's time had never jumped by then."""
        return look.call.completed < self._first_jump

    def bounds(self, look: Look, field: str) -> tuple[float, float]:
        """The earliest and the latest that a time in a view can be, by the history's clock."""
        if not self.has_steady_clock(look):
            return self.life.start, look.call.completed
        submitted = look.view["submitted_at"]
        span = datetime.fromisoformat(look.view.get(field) or submitted) - datetime.fromisoformat(submitted)
        after = span.total_seconds() * SECOND
        earliest = max(self.life.start + after - CLOCK_SLACK, self.life.start)
        return earliest, min(self.life.sure_from + after + CLOCK_SLACK, look.call.completed)

    def arrivals(self) -> Iterator[tuple[Look, set[str], float]]:
        """The looks that show it on hosts that it was not on before; those hosts; and when they were not yet its."""
        for before, look in self.steps():
            new = {*look.hosts.values(), *(move["target"] for move in look.moves)}
            if before and before.run == look.run:
                new -= {*before.hosts.values(), *(move["target"] for move in before.moves)}
            if new:
                yield look, new, self.since(before)


def _between(calls: Iterable[Operation], start: float, end: float) -> list[Operation]:
    """A call in doubt may take effect at any later time."""
    return [each for each in calls if each.invoked < end and (each.in_doubt or each.completed > start)]


def histories_of(lives: Lives, evidence: dict[str, Evidence], first_jump: float) -> list[RequestHistory]:
    return [RequestHistory(life, evidence[life.request["id"]].actions, first_jump) for life in lives.placements]
