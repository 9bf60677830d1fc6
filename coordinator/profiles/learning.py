"""What a kind of task uses, learned from the reports of its runs, and what to book for it.

Cores are booked by their usual use, since a task that gets fewer for a while is only slower, and the bursts of a host's
tasks seldom coincide. Nothing else can be taken back from a task, so all else is booked by its peak.
"""

import hashlib
import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from scheduler import limits
from scheduler.amounts import BYTE_RESOURCES, GPU, WHOLE, Amounts, units_per_whole
from scheduler.errors import TooLarge
from scheduler.requests import request_key

LEAST_RUNS = 3
RUNS_AVERAGED = 20
RUNS_RECOGNISED = 1_000
RESOURCES = 16
DEFAULT_MARGIN = 50
"""In thousandths."""

_USUAL_SHARE = Fraction(3, 4)
MARK_BYTES = 8


class Sample(NamedTuple):
    at_seconds: float
    used: Amounts
    """Since the sample before, or since the start."""


class RunUse(Struct, frozen=True, array_like=True):
    """Of one resource, in one run."""

    milliseconds: int
    mean: int
    usual: int
    """What it stayed within for three quarters of its time; but at least the mean, which rare bursts can lift above."""
    peak: int


class Run(Struct, frozen=True):
    id: str
    asked: Amounts
    used: dict[str, RunUse]


class Use(Struct, frozen=True, array_like=True):
    """Of one resource, over runs."""

    asked: int
    """By the latest run that reported it."""
    peak: int
    """Of every run, however old."""
    recent: tuple[RunUse, ...]

    @property
    def mean(self) -> int:
        return _mean([(run.milliseconds, run.mean) for run in self.recent])

    @property
    def usual(self) -> int:
        """Averaged over time, so that runs which fail at once count for little."""
        return _mean([(run.milliseconds, run.usual) for run in self.recent])


class Learned(Struct, frozen=True, omit_defaults=True):
    """The stored profile."""

    tenant: str
    name: str
    runs: int = 0
    uses: dict[str, Use] = {}
    marks: bytes = b""
    """A hash of each of the latest runs' ids, by which a repeated report is known."""

    @property
    def key(self) -> str:
        return request_key(self.tenant, self.name)


def summarise(id: str, asked: Amounts, samples: Sequence[Sample]) -> Run:
    spans: dict[str, list[tuple[int, int]]] = {}
    seen_at: dict[str, int] = {}
    for sample in sorted(samples, key=lambda sample: sample.at_seconds):
        at = round(sample.at_seconds * 1000)
        for resource, amount in sample.used.items():
            spans.setdefault(resource, []).append((max(at - seen_at.get(resource, 0), 1), amount))
            seen_at[resource] = at
    _check_count(len(spans), "samples")
    used = {resource: _run_use(spans[resource]) for resource in sorted(spans)}
    return Run(id, asked, used)


def with_run(profile: Learned, run: Run) -> Learned:
    """The very same profile, if the run is counted already."""
    mark, marks = hashlib.blake2b(run.id.encode(), digest_size=MARK_BYTES).digest(), profile.marks
    if any(marks[start : start + MARK_BYTES] == mark for start in range(0, len(marks), MARK_BYTES)):
        return profile
    uses = dict(profile.uses)
    for resource, used in run.used.items():
        old = uses.get(resource, Use(0, 0, ()))
        uses[resource] = Use(run.asked.get(resource, 0), max(old.peak, used.peak), (*old.recent, used)[-RUNS_AVERAGED:])
    _check_count(len(uses), f"profile {profile.name}")
    marks = (marks + mark)[-RUNS_RECOGNISED * MARK_BYTES :]
    return Learned(profile.tenant, profile.name, profile.runs + 1, dict(sorted(uses.items())), marks)


def booking(profile: Learned, asked: Amounts, margin: int = DEFAULT_MARGIN) -> Amounts:
    """What to book in place of `asked`, for those resources on which the profile has a say."""
    if profile.runs < LEAST_RUNS:
        return {}
    booked: Amounts = {}
    for resource, use in profile.uses.items():
        # A device that is busy half the time is still a whole device.
        if resource == GPU or (resource not in asked and resource != "memory"):
            continue
        amount = asked.get(resource)
        if len(use.recent) >= LEAST_RUNS or amount is None:
            needed = math.ceil((use.usual if resource == "cpu" else use.peak) * Fraction(WHOLE + margin, WHOLE))
            amount = min(max(needed, 1), amount or limits.AMOUNT * units_per_whole(resource))
        elif resource not in BYTE_RESOURCES or amount >= use.peak:
            continue
        booked[resource] = max(amount, use.peak) if resource in BYTE_RESOURCES else amount
    return booked


def _run_use(spans: list[tuple[int, int]]) -> RunUse:
    """From spans of milliseconds, each with its amount."""
    rising = sorted(spans, key=lambda span: span[1])
    elapsed = list(accumulate(milliseconds for milliseconds, _ in rising))
    mean, usual = _mean(rising), rising[bisect_left(elapsed, elapsed[-1] * _USUAL_SHARE)][1]
    return RunUse(elapsed[-1], mean, max(mean, usual), rising[-1][1])


def _mean(weighted: Sequence[tuple[int, int]]) -> int:
    """Rounded up."""
    return -(-sum(weight * amount for weight, amount in weighted) // sum(weight for weight, _ in weighted))


def _check_count(resources: int, field: str) -> None:
    if resources > RESOURCES:
        raise TooLarge(f"{field}: {resources} resources; the limit is {RESOURCES} in a learned profile")
