"""Offer a workload's requests at their times, release them at theirs, and keep count."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ringyard.api.replies import Amount
from ringyard.replay.simulation.cluster import Cluster, Placement
from ringyard.replay.simulation.policies import Policy
from ringyard.replay.simulation.workload import Workload
from scheduler.amounts import to_number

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


class Step(NamedTuple):
    """The highest figures in one equal slice of the time."""

    percent: dict[str, float]
    hosts_in_use: int
    refused: int
    """So far."""


@dataclass(frozen=True)
class Result:
    summary: Summary
    steps: list[Step]


class _Meter:
    """What is allocated now, and the most that was in each step."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        capacity = Counter[str]()
        for host in workload.hosts:
            capacity.update(host.capacity)
        self.capacity = {name: amount for name, amount in sorted(capacity.items()) if amount}
        self.used = dict.fromkeys(self.capacity, 0)
        self.refusals = Counter[str]()
        self.steps: list[Step] = []
        self._cluster = cluster
        self._most, self._most_hosts = dict(self.used), 0

    def percent(self, used: dict[str, int]) -> dict[str, float]:
        return {name: round(100 * amount / self.capacity[name], 3) for name, amount in used.items()}

    def count(self, placement: Placement, sign: int) -> None:
        (member,) = placement.spec.members
        for name, amount in member.resources.items():
            self.used[name] += sign * amount * member.count
            self._most[name] = max(self._most[name], self.used[name])
        self._most_hosts = max(self._most_hosts, self._cluster.hosts_in_use)

    def reach(self, step: int) -> None:
        while len(self.steps) < step:
            self.steps.append(Step(self.percent(self._most), self._most_hosts, self.refusals.total()))
            self._most, self._most_hosts = dict(self.used), self._cluster.hosts_in_use


def simulate(
    workload: Workload,
    shards: int,
    policy: Policy,
    advance: Callable[[int], None] = lambda _: None,
    *,
    until_refusal: bool = False,
) -> Result:
    """It ends with the last arrival. At one moment, departures come first. A refused request is dropped."""
    arrivals = sorted(workload.arrivals, key=lambda arrival: arrival.at)
    start, span = arrivals[0].at, arrivals[-1].at - arrivals[0].at
    cluster = Cluster(workload.hosts, shards, policy)
    meter, placed = _Meter(workload, cluster), 0
    departures: list[tuple[float, int, Placement]] = []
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
        if isinstance(answer, Placement):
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
    return Result(summary, meter.steps)
