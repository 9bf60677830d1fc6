"""From a request as it was asked to the one that is booked: named profiles fill it in, and learned ones resize it."""

from collections.abc import Mapping

from msgspec import Struct, structs

from coordinator.profiles import learning
from coordinator.profiles.learning import Learned
from scheduler.amounts import GPU, GPU_MEMORY, LEAST_SHARE, Amounts
from scheduler.errors import Invalid
from scheduler.phases import Phase, covering
from scheduler.requests import Member, RequestRecord, RequestSpec
from scheduler.spelling import did_you_mean
from scheduler.stepping import check_phases, phases_of, with_phases

KIND = "profile"


class Named(Struct, frozen=True):
    """What an admin says that a kind of task needs: the stored body of a config document."""

    phases: tuple[Phase, ...]
    """Just one, for needs that do not change."""


def sized(spec: RequestSpec, named: Mapping[str, Named], learned: Mapping[str, Learned]) -> RequestSpec:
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


def _filled_in(member: Member, named: Named) -> Member:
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
    resources = learning.booking(profile, member.resources, margin)
    shared = learning.booking(profile, member.shared, margin)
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
