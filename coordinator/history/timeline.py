"""A request's timeline: its waits and runs, folded from transitions. No I/O. Times are microseconds since 1970."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from scheduler.model.amounts import Amounts
from scheduler.model.requests import PENDING, PLACED
from scheduler.plan.transitions import ReasonChange, Transition

MICROSECONDS = 1_000_000
UNKNOWN = "unknown"
"""The outcome of a request that went away during a gap."""
MOST_RUNS = 1_000

_LOST_IN_GAP = "it ended during a gap in the history"


def microseconds(seconds: float) -> int:
    return round(seconds * MICROSECONDS)


class Run(Struct, omit_defaults=True, gc=False):
    """From one start of a request until it lost or gave back its room."""

    placed_at: int
    hosts: list[str]
    resources: Amounts
    """The most that it held at once."""
    ended_at: int = 0
    cause: str = ""
    evicted_by: str = ""


class Timeline(Struct, omit_defaults=True, gc=False):
    """Stored as JSON, by field name."""

    uid: str
    tenant: str
    id: str
    submitted_at: int
    since: int
    """When its present state began. So for one that has ended, when it ended."""
    submitted_by: str = ""
    state: str = UNKNOWN
    code: str = ""
    cause: str = ""
    started_at: float = 0.0
    """As the transitions of its present run give it."""
    holds: Amounts = {}
    waited: dict[str, int] = {}
    runs: list[Run] = []
    incomplete: bool = False

    @property
    def ended(self) -> bool:
        return self.state not in (PENDING, PLACED)

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(host for run in self.runs for host in run.hosts))


class HeldSpan(NamedTuple):
    """What one request held, unchanged, for a while."""

    tenant: str
    resources: Amounts
    since: int
    until: int


class Fold:
    """Applies a batch from the journal to the timelines that it concerns."""

    def __init__(self, known: Iterable[Timeline], complete_until: int | None) -> None:
        """`complete_until` is the start of the gap that is open, if one is."""
        self.timelines = {timeline.uid: timeline for timeline in known}
        self.usage: list[HeldSpan] = []
        self._complete_until = complete_until or 0

    def apply(self, change: Transition | ReasonChange) -> None:
        if isinstance(change, ReasonChange):
            for uid in change.uids:
                if (waiter := self.timelines.get(uid)) and waiter.state == PENDING:
                    self._advance(waiter, microseconds(change.at))
                    waiter.code = change.code
            return
        timeline = self.timelines.get(change.uid)
        if timeline is None:
            timeline = self._begin(change)
            timeline.incomplete = change.previous_start is not None
        elif change.previous_start != timeline.started_at:
            self._interrupt(timeline)
        self._enter(timeline, change, microseconds(change.at))

    def reconcile(self, stored: Mapping[str, Transition], uids: Iterable[str], now: int) -> None:
        """After a gap: bring these timelines in line with the ledger's requests, which are given by uid."""
        for uid in uids:
            timeline, found = self.timelines.get(uid), stored.get(uid)
            if found is None:
                if timeline:
                    self._interrupt(timeline)
            elif timeline is None:
                timeline = self._begin(found)
                timeline.incomplete = found.at != found.submitted_at
                self._enter(timeline, found, microseconds(found.at))
            elif (timeline.state, timeline.started_at) != (found.state, found.started_at):
                self._interrupt(timeline)
                self._enter(timeline, found, microseconds(found.at))
            elif found.state == PLACED:
                timeline.incomplete |= timeline.holds != found.resources
                self._enter(timeline, found, now)

    def _begin(self, first: Transition) -> Timeline:
        tenant, _, id = first.key.partition("+")
        submitted_at = microseconds(first.submitted_at)
        timeline = Timeline(first.uid, tenant, id, submitted_at, submitted_at, first.submitted_by)
        self.timelines[first.uid] = timeline
        return timeline

    def _enter(self, timeline: Timeline, change: Transition, at: int) -> None:
        self._advance(timeline, at)
        if timeline.state == PLACED and change.started_at != timeline.started_at:
            run = timeline.runs[-1]
            run.ended_at, run.evicted_by = timeline.since, change.evicted_by
            run.cause = change.cause or ("it was started again" if change.state == PLACED else change.state)
        if change.state == PLACED and change.started_at != timeline.started_at:
            timeline.runs.append(Run(timeline.since, list(change.hosts), change.resources))
            if len(timeline.runs) > MOST_RUNS:
                del timeline.runs[0]
                timeline.incomplete = True
        elif change.state == PLACED:
            run = timeline.runs[-1]
            run.hosts = list(dict.fromkeys((*run.hosts, *change.hosts)))
            most = {name: max(amount, run.resources.get(name, 0)) for name, amount in change.resources.items()}
            run.resources = run.resources | most
        timeline.state, timeline.code, timeline.cause = change.state, change.code, change.cause
        timeline.started_at, timeline.holds = change.started_at, change.resources

    def _interrupt(self, timeline: Timeline) -> None:
        """It changed unseen. Its last state counts only until the gap began, so nobody is charged for a guess."""
        self._advance(timeline, self._complete_until)
        if timeline.state == PLACED:
            timeline.runs[-1].ended_at, timeline.runs[-1].cause = timeline.since, _LOST_IN_GAP
        timeline.state, timeline.code, timeline.cause = UNKNOWN, "", _LOST_IN_GAP
        timeline.started_at, timeline.holds, timeline.incomplete = 0.0, {}, True

    def _advance(self, timeline: Timeline, at: int) -> None:
        """Count its present state up to then. Replicas' stamps differ a little, so one may lie before the last."""
        if at <= timeline.since:
            return
        if timeline.state == PENDING:
            timeline.waited[timeline.code] = timeline.waited.get(timeline.code, 0) + at - timeline.since
        elif timeline.holds:
            self.usage.append(HeldSpan(timeline.tenant, timeline.holds, timeline.since, at))
        timeline.since = at
