"""One simulation: its workload, its run and its counts."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ringyard.api.replies import Amount
from ringyard.replay.simulation.cluster import Heuristic, OfflineCluster, OfflinePlacement
from scheduler.model.amounts import to_number
from scheduler.model.errors import Invalid
from scheduler.model.hosts import HostSpec
from scheduler.model.requests import Member


class TraceArrival(NamedTuple):
    id: str
    member: Member
    at: float
    """In seconds, as is the duration."""
    duration: float | None = None
    """None if it never departs."""


@dataclass(frozen=True)
class TraceWorkload:
    hosts: list[HostSpec]
    arrivals: list[TraceArrival]
    """Those of one moment are offered in this order."""
    notes: list[str] = field(default_factory=list)
    """How the files were understood."""

    def with_fewer_hosts(self, fewer: int) -> "TraceWorkload":
        """Take hosts at even steps through the list, so that each kind loses its part."""
        count = len(self.hosts)
        if fewer >= count:
            raise Invalid(f"--fewer-hosts: the trace has only {count:,} hosts, and at least one must stay")
        gone = {(2 * step + 1) * count // (2 * fewer) for step in range(fewer)}
        return replace(self, hosts=[host for index, host in enumerate(self.hosts) if index not in gone])

    def without_departures(self) -> "TraceWorkload":
        return replace(self, arrivals=[arrival._replace(duration=None) for arrival in self.arrivals])


_STEPS = 400


@dataclass(frozen=True)
class Share:
    """Of one resource's capacity, in percent."""

    capacity: Amount
    peak: float
    final: float
    at_first_refusal: float | None


@dataclass(frozen=True)
class FirstRefusal:
    id: str
    seconds: float
    """From the first arrival."""
    detail: str


@dataclass(frozen=True)
class Summary:
    hosts: int
    shards: int
    requests: int
    placed: int
    refused: int
    refusals: dict[str, int]
    """By code."""
    first_refusal: FirstRefusal | None
    allocation: dict[str, Share]
    peak_hosts_in_use: int
    kicks: int
    escalations: int
    seconds: float
    """From the first arrival to the last."""


class TimePoint(NamedTuple):
    """The highest figures in one equal slice of the time."""

    percent: dict[str, float]
    hosts_in_use: int
    refused: int
    """So far."""


@dataclass(frozen=True)
class SimulationResult:
    summary: Summary
    steps: list[TimePoint]


class _Meter:
    """What is allocated now, and the most that was in each step."""

    def __init__(self, workload: TraceWorkload, cluster: OfflineCluster) -> None:
        capacity = Counter[str]()
        for host in workload.hosts:
            capacity.update(host.capacity)
        self.capacity = {name: amount for name, amount in sorted(capacity.items()) if amount}
        self.used = dict.fromkeys(self.capacity, 0)
        self.refusals = Counter[str]()
        self.steps: list[TimePoint] = []
        self._cluster = cluster
        self._most, self._most_hosts = dict(self.used), 0

    def percent(self, used: dict[str, int]) -> dict[str, float]:
        return {name: round(100 * amount / self.capacity[name], 3) for name, amount in used.items()}

    def count(self, placement: OfflinePlacement, sign: int) -> None:
        (member,) = placement.spec.members
        for name, amount in member.resources.items():
            self.used[name] += sign * amount * member.count
            self._most[name] = max(self._most[name], self.used[name])
        self._most_hosts = max(self._most_hosts, self._cluster.hosts_in_use)

    def reach(self, step: int) -> None:
        while len(self.steps) < step:
            self.steps.append(TimePoint(self.percent(self._most), self._most_hosts, self.refusals.total()))
            self._most, self._most_hosts = dict(self.used), self._cluster.hosts_in_use


def simulate(
    workload: TraceWorkload,
    shards: int,
    policy: Heuristic,
    advance: Callable[[int], None] = lambda _: None,
    *,
    until_refusal: bool = False,
) -> SimulationResult:
    """It ends with the last arrival. At one moment, departures come first. A refused request is dropped."""
    arrivals = sorted(workload.arrivals, key=lambda arrival: arrival.at)
    start, span = arrivals[0].at, arrivals[-1].at - arrivals[0].at
    cluster = OfflineCluster(workload.hosts, shards, policy)
    meter, placed = _Meter(workload, cluster), 0
    departures: list[tuple[float, int, OfflinePlacement]] = []
    first_refusal, at_first_refusal = None, {}

    def step_of(moment: float) -> int:
        return min(int(_STEPS * (moment - start) / span), _STEPS - 1) if span else 0

    for number, arrival in enumerate(arrivals):
        while departures and departures[0][0] <= arrival.at:
            moment, _, placement = heapq.heappop(departures)
            meter.reach(step_of(moment))
            cluster.release(placement)
            meter.count(placement, -1)
        meter.reach(step_of(arrival.at))
        answer = cluster.place(arrival.member, arrival.at)
        advance(1)
        if isinstance(answer, OfflinePlacement):
            placed += 1
            meter.count(answer, 1)
            if arrival.duration is not None:
                heapq.heappush(departures, (arrival.at + arrival.duration, number, answer))
            continue
        meter.refusals[answer.code] += 1
        if first_refusal is None:
            first_refusal = FirstRefusal(arrival.id, arrival.at - start, answer.detail)
            at_first_refusal = meter.percent(meter.used)
        if until_refusal:
            break
    meter.reach(len(meter.steps) + 1)

    final, refused = meter.percent(meter.used), meter.refusals.total()
    allocation = {
        name: Share(
            capacity=to_number(name, capacity),
            peak=max(step.percent[name] for step in meter.steps),
            final=final[name],
            at_first_refusal=at_first_refusal.get(name),
        )
        for name, capacity in meter.capacity.items()
    }
    summary = Summary(
        hosts=len(workload.hosts),
        shards=shards,
        requests=placed + refused,
        placed=placed,
        refused=refused,
        refusals=dict(meter.refusals),
        first_refusal=first_refusal,
        allocation=allocation,
        peak_hosts_in_use=max(step.hosts_in_use for step in meter.steps),
        kicks=cluster.kicks,
        escalations=cluster.escalations,
        seconds=span,
    )
    return SimulationResult(summary, meter.steps)
