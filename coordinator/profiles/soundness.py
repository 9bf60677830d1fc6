"""What holds of every profile and phase that a cluster has stored. For an audit, and before a restore."""

import math
from collections.abc import Iterator

from coordinator.profiles import learning
from coordinator.profiles.learning import Learned
from scheduler import limits
from scheduler.amounts import GPU, GPU_MEMORY, units_per_whole
from scheduler.names import shown
from scheduler.requests import Member


def profile_faults(profile: Learned) -> Iterator[str]:
    if profile.runs < 1 or len(profile.marks) != min(profile.runs, learning.RUNS_RECOGNISED) * learning.MARK_BYTES:
        yield f"it counts {profile.runs} runs, but remembers {len(profile.marks) // learning.MARK_BYTES}"
    if not 1 <= len(profile.uses) <= learning.RESOURCES:
        yield f"it has {len(profile.uses)} resources"
    for resource, use in profile.uses.items():
        most = limits.AMOUNT * units_per_whole(resource)
        if not 1 <= len(use.recent) <= min(profile.runs, learning.RUNS_AVERAGED):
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
