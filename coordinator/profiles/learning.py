"""Learned profiles: learning from usage reports, sizing requests by them, and their invariants. No I/O.

Cores are booked by their usual use, since a task that gets fewer for a while is only slower, and the bursts of a host's
tasks seldom coincide. Nothing else can be taken back from a task, so all else is booked by its peak.

A named profile fills in a request, and a learned one resizes it. Audits and restores check the invariants.
"""

import hashlib
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct, structs

from scheduler.model import limits
from scheduler.model.amounts import BYTE_RESOURCES, GPU, GPU_MEMORY, LEAST_SHARE, WHOLE, Amounts, units_per_whole
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import did_you_mean, shown
from scheduler.model.phases import check_phases, phases_of, with_phases
from scheduler.model.requests import Member, Phase, RequestRecord, RequestSpec, covering, request_key

LEAST_RUNS = 3
RUNS_AVERAGED = 20
RUNS_RECOGNISED = 1_000
RESOURCES = 16
DEFAULT_MARGIN = 50
"""In thousandths."""

_USUAL_SHARE = Fraction(3, 4)
MARK_BYTES = 8


class UsageSample(NamedTuple):
    at_seconds: float
    used: Amounts
    """Since the sample before, or since the start."""


class RunUse(Struct, frozen=True, array_like=True):
    """One run's use of one resource."""

    milliseconds: int
    mean: int
    usual: int
    """What it stayed within for three quarters of its time; but at least the mean, which rare bursts can lift above."""
    peak: int


class TaskRun(Struct, frozen=True):
    id: str
    asked: Amounts
    used: dict[str, RunUse]


class ResourceUse(Struct, frozen=True, array_like=True):
    """The use of one resource, over many runs."""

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
    uses: dict[str, ResourceUse] = {}
    marks: bytes = b""
    """A hash of each of the latest runs' ids, by which a repeated report is known."""

    @property
    def key(self) -> str:
        return request_key(self.tenant, self.name)


def summarise(id: str, asked: Amounts, samples: Sequence[UsageSample]) -> TaskRun:
    spans: dict[str, list[tuple[int, int]]] = {}
    seen_at: dict[str, int] = {}
    for sample in sorted(samples, key=lambda sample: sample.at_seconds):
        at = round(sample.at_seconds * 1000)
        for resource, amount in sample.used.items():
            spans.setdefault(resource, []).append((max(at - seen_at.get(resource, 0), 1), amount))
            seen_at[resource] = at
    _check_count(len(spans), "samples")
    used = {resource: _run_use(spans[resource]) for resource in sorted(spans)}
    return TaskRun(id, asked, used)


def with_run(profile: Learned, run: TaskRun) -> Learned:
    """The very same profile, if the run is counted already."""
    mark, marks = hashlib.blake2b(run.id.encode(), digest_size=MARK_BYTES).digest(), profile.marks
    if any(marks[start : start + MARK_BYTES] == mark for start in range(0, len(marks), MARK_BYTES)):
        return profile
    uses = dict(profile.uses)
    for resource, used in run.used.items():
        old = uses.get(resource, ResourceUse(0, 0, ()))
        uses[resource] = ResourceUse(
            run.asked.get(resource, 0), max(old.peak, used.peak), (*old.recent, used)[-RUNS_AVERAGED:]
        )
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


PROFILE_KIND = "profile"


class NamedProfile(Struct, frozen=True):
    """What an admin says that a kind of task needs: the stored body of a config document."""

    phases: tuple[Phase, ...]
    """Just one, for needs that do not change."""


def sized(spec: RequestSpec, named: Mapping[str, NamedProfile], learned: Mapping[str, Learned]) -> RequestSpec:
    members = []
    for member in spec.members:
        if member.profile in named:
            member = _filled_in(member, named[member.profile])
        elif member.profile and not (member.resources or member.shared):
            raise Invalid(
                f"profile: there is no named profile {member.profile}{did_you_mean(member.profile, named)}; "
                f"without one, member {member.name} has to give its `resources`"
            )
        if (margin := member.margin) is not None:
            member = structs.replace(member, asked=member.resources)
            member = _as_learned(member, learned[member.profile], margin) if member.profile in learned else member
        members.append(member)
    spec = structs.replace(spec, members=tuple(members))
    check_phases(spec)
    return spec


def entitled(record: RequestRecord, index: int) -> Amounts:
    """The most that a member may use: the peak of its phases, not cut by learning. Other resources have no limit."""
    booked = record.spec.members[index]
    peak = covering(phases_of(booked)).resources
    if booked.margin is None:
        return peak
    asked = (record.asked or record.spec).members[index].resources | booked.asked
    return {resource: max(amount, peak.get(resource, 0)) for resource, amount in asked.items() if amount}


def _filled_in(member: Member, named: NamedProfile) -> Member:
    """The member's own amounts win. So do its own phases, which take what they leave out from the profile's peak."""
    bases = (covering(named.phases),) if member.phases else named.phases
    phases = tuple(
        Phase(_merged(base.resources, own.resources), _merged(base.shared, own.shared), own.seconds or base.seconds)
        for base in bases
        for own in phases_of(member)
    )
    return with_phases(member, phases)


def _as_learned(member: Member, profile: Learned, margin: int) -> Member:
    """A learned amount holds for the whole life, in place of that resource's phases."""
    resources = booking(profile, member.resources, margin)
    shared = booking(profile, member.shared, margin)
    shared = {resource: amount for resource, amount in shared.items() if resource in member.shared}
    phases = []
    for phase in phases_of(member):
        own = {name: amount for name, amount in resources.items() if name != GPU_MEMORY or GPU in phase.resources}
        phases.append(Phase(_merged(phase.resources, own), _merged(phase.shared, shared), phase.seconds))
    return with_phases(member, tuple(phases))


def _merged(base: Amounts, own: Amounts) -> Amounts:
    merged = base | own
    if own.get(GPU) == LEAST_SHARE and GPU_MEMORY in own and GPU in base:  # That share stands for "some device".
        merged[GPU] = base[GPU]
    return dict(sorted(merged.items()))


def profile_faults(profile: Learned) -> Iterator[str]:
    if profile.runs < 1 or len(profile.marks) != min(profile.runs, RUNS_RECOGNISED) * MARK_BYTES:
        yield f"it counts {profile.runs} runs, but remembers {len(profile.marks) // MARK_BYTES}"
    if not 1 <= len(profile.uses) <= RESOURCES:
        yield f"it has {len(profile.uses)} resources"
    for resource, use in profile.uses.items():
        most = limits.AMOUNT * units_per_whole(resource)
        if not 1 <= len(use.recent) <= min(profile.runs, RUNS_AVERAGED):
            yield f"it has {len(use.recent)} recent runs for {shown(resource)}"
        if not 0 <= use.asked <= most or not all(
            run.milliseconds > 0 and 0 <= run.mean <= run.usual <= run.peak <= use.peak <= most for run in use.recent
        ):
            yield f"its figures for {shown(resource)} cannot all be true"


def phase_faults(member: Member) -> Iterator[str]:
    for number, phase in enumerate(member.phases, start=1):
        amounts = (*phase.resources.items(), *phase.shared.items())
        if (
            not 0 <= phase.seconds < math.inf
            or (GPU_MEMORY in phase.resources and GPU not in phase.resources)
            or not all(0 < amount <= limits.AMOUNT * units_per_whole(resource) for resource, amount in amounts)
        ):
            yield f"phase {number} of {shown(member.name)} is out of range"
