"""The figures of a replay."""

import math
from collections import Counter
from dataclasses import dataclass

from ringyard import Host, Refused, Request
from ringyard.api.replies import Amount
from ringyard.replay.recount import find_faults
from ringyard.replay.trace import ReplayRun

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Allocation:
    used: Amount
    capacity: Amount
    percent: float


@dataclass(frozen=True)
class ReplayReport:
    hosts: int
    pods: int
    placed: int
    refused: int
    refusals: dict[str, int]
    """By code."""
    failed: int
    allocation: dict[str, Allocation]
    seconds: float
    answers_per_second: float
    latency_ms: dict[str, float]
    """From a pod's first send to its answer, repeats included."""
    kicks: int
    escalations: int
    """Both count placed pods only, because a refusal carries no route."""
    clean: bool
    faults: list[str]


def summarize(run: ReplayRun) -> ReplayReport:
    answers = [outcome.answer for outcome in run.outcomes]
    routes = [answer.route for answer in answers if isinstance(answer, Request)]
    refusals = Counter(answer.code for answer in answers if isinstance(answer, Refused))
    latencies = sorted(outcome.seconds for outcome in run.outcomes)
    faults = find_faults(run.outcomes, run.ledger)
    return ReplayReport(
        hosts=len(run.ledger.hosts),
        pods=len(answers),
        placed=len(routes),
        refused=refusals.total(),
        refusals=dict(refusals),
        failed=len(answers) - len(routes) - refusals.total(),
        allocation=_allocation(run.ledger.hosts),
        seconds=round(run.seconds, 3),
        answers_per_second=round(len(answers) / run.seconds, 1),
        latency_ms={
            name: round(1000 * latencies[math.ceil(len(latencies) * rank / 100) - 1], 1)
            for name, rank in _PERCENTILES.items()
        },
        kicks=sum(len(route.shards[1:]) for route in routes),
        escalations=sum(route.coordinated for route in routes),
        clean=not faults,
        faults=faults,
    )


def refusals_text(refusals: dict[str, int]) -> str:
    codes = ", ".join(f"{code} {count:,}" for code, count in sorted(refusals.items()))
    return f"{sum(refusals.values()):,}" + (f" ({codes})" if codes else "")


def _allocation(hosts: list[Host]) -> dict[str, Allocation]:
    allocation = {}
    for resource in sorted({name for host in hosts for name, amount in host.capacity.items() if amount}):
        used = sum(host.used.get(resource, 0) for host in hosts)
        capacity = sum(host.capacity.get(resource, 0) for host in hosts)
        allocation[resource] = Allocation(used, capacity, round(100 * float(used) / float(capacity), 2))
    return allocation
