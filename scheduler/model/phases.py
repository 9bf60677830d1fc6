"""Phases: how the booking of a request shrinks as its needs pass.

Invariant: a member books the most that any of its remaining phases needs, on its host, each device, each cell and each
pool. So a booking only ever shrinks, no step can fail for lack of room, and a step that comes late wastes room but
overbooks nothing.
"""

from itertools import accumulate

from msgspec import msgpack, structs

from scheduler.model import limits
from scheduler.model.amounts import GPU, GPU_MEMORY, WHOLE, Amounts
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.requests import PHASES_IN_REQUEST, Grant, Member, Phase, RequestRecord, RequestSpec


def with_phases(member: Member, phases: tuple[Phase, ...]) -> Member:
    """The member as it is booked at the start. A single phase is none."""
    return structs.replace(member.covering(phases), phases=phases if len(phases) > 1 else ())


def phases_of(member: Member) -> tuple[Phase, ...]:
    return member.phases or (Phase(member.resources, member.shared),)


def capped(member: Member) -> Member:
    """A member whose amounts were lowered, with no phase or profile that would raise them again."""

    def within(amounts: Amounts, most: Amounts) -> Amounts:
        return {resource: min(amount, most[resource]) for resource, amount in amounts.items() if resource in most}

    phases = tuple(
        Phase(within(phase.resources, member.resources), within(phase.shared, member.shared), phase.seconds)
        for phase in phases_of(member)
    )
    return with_phases(structs.replace(member, profile="", margin=None), phases)


def steps(member: Member) -> list[tuple[float, Member]]:
    """Each shrinking still to come, with its seconds after placement. A member that was resized has none."""
    starts = accumulate((phase.seconds for phase in member.phases[:-1]), initial=0.0)
    stages: list[tuple[float, Member]] = []
    for number, start in enumerate(starts if member.phases else ()):
        booked = member.covering(member.phases[number:])
        if not stages or booked != stages[-1][1]:
            stages.append((start, booked))
    return next((stages[number + 1 :] for number, (_, booked) in enumerate(stages) if booked == member), [])


def next_step_seconds(spec: RequestSpec) -> float | None:
    """How long after placement the booking next shrinks."""
    return min((start for member in spec.members if member.phases for start, _ in steps(member)), default=None)


def stepped(spec: RequestSpec, seconds: float) -> RequestSpec:
    """The request as it is booked that long after placement."""

    def latest(member: Member) -> Member:
        return [member, *(booked for start, booked in steps(member) if start <= seconds)][-1]

    return structs.replace(spec, members=tuple(map(latest, spec.members)))


def stepped_record(record: RequestRecord, seconds: float) -> RequestRecord:
    spec = stepped(record.spec, seconds)

    def kept(grant: Grant) -> Grant:
        return shrunk(grant, record.spec.members[grant.member], spec.members[grant.member])

    moves = tuple(structs.replace(move, target=kept(move.target)) for move in record.moves)
    return structs.replace(record, spec=spec, grants=tuple(map(kept, record.grants)), moves=moves)


def shrunk(grant: Grant, old: Member, new: Member) -> Grant:
    """The part of a grant that a later phase keeps."""
    need, cells = new.device_need, max(new.cells, 1)
    devices = tuple(_kept_devices(numbers, need.count, cells) for numbers in grant.devices) if need else ()
    kept = [at for at, resource in enumerate(old.shared) if resource in new.shared]
    pools = tuple(tuple(names[at] for at in kept) for names in grant.pools) if kept else ()
    return structs.replace(grant, devices=devices, pools=pools)


def check_phases(spec: RequestSpec) -> None:
    """For a request whose phases and profiles are filled in, which can make it far larger than it was sent."""
    if (count := sum(len(member.phases) for member in spec.members)) > PHASES_IN_REQUEST:
        raise TooLarge(f"phases: {count} phases; the limit is {PHASES_IN_REQUEST} in a request")
    if len(msgpack.encode(spec)) > limits.REQUEST_BYTES:
        raise TooLarge(f"with its phases and profiles filled in, the request is past {limits.REQUEST_BYTES} bytes")
    for member in spec.members:
        if max(len(member.resources), len(member.shared)) > limits.RESOURCES:
            raise TooLarge(f"member {member.name}: its phases and profile name more than {limits.RESOURCES} resources")
        if member.resources.get(GPU_MEMORY, 0) > limits.AMOUNT:
            raise Invalid(f"member {member.name}: its {GPU_MEMORY} over all devices is above the limit of 2^53")
        if member.cells > 1 and any(each.resources.get(GPU, 0) % (member.cells * WHOLE) for each in phases_of(member)):
            raise Invalid(
                f"member {member.name}: in every phase, the {GPU} must divide evenly, as whole devices, "
                f"among its {member.cells} cells"
            )


def _kept_devices(numbers: tuple[int, ...], count: int, cells: int) -> tuple[int, ...]:
    """The lowest of each cell. Devices are numbered through the cells, and an instance has as many in each."""
    in_cell = len(numbers) // cells
    return tuple(number for at, number in enumerate(sorted(numbers)) if at % in_cell < count // cells)
