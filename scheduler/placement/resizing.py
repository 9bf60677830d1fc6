"""Changes to a placed request's booking, on the same hosts: resizes, and the ends of phases.

Invariant: a member books the most that any of its remaining phases needs, on its host, each device, each cell and each
pool. So a booking only ever shrinks, no step can fail for lack of room, and a step that comes late wastes room but
overbooks nothing.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate

from msgspec import msgpack, structs

from ring.errors import Fault
from scheduler.model import limits
from scheduler.model.amounts import GPU, GPU_MEMORY, WHOLE, Amounts
from scheduler.model.errors import Invalid, NoFit, TooLarge
from scheduler.model.hosts import Host
from scheduler.model.names import did_you_mean
from scheduler.model.requests import PHASES_IN_REQUEST, Grant, Member, Phase, RequestRecord, RequestSpec
from scheduler.placement.fit import NUMA


class BeingMoved(Fault):
    code = "move_conflict"


def member_index(record: RequestRecord, name: str | None) -> int:
    names = [member.name for member in record.spec.members]
    if name is None and len(names) > 1:
        raise Invalid(f"member: this field is required, as the request has {len(names)} members")
    if name is not None and name not in names:
        raise Invalid(f"member: the request has no member {name}{did_you_mean(name, names)}")
    return 0 if name is None else names.index(name)


def resized(record: RequestRecord, index: int, amounts: Amounts, hosts: Mapping[str, Host]) -> RequestRecord:
    """Resources that are not named stay, and 0 drops one. Whether it fits is left to the booking."""
    old = record.spec.members[index]
    resources = {name: amount for name, amount in sorted((old.resources | amounts).items()) if amount}
    if resources == old.resources:
        return record
    if record.moves:
        raise BeingMoved("an instance of the request is being moved; confirm or abort that first")
    if old.phases:
        raise Invalid(f"member: {old.name} is booked by its phases, so it cannot be resized")
    if GPU_MEMORY in resources and GPU not in resources:
        raise Invalid(f"resources.{GPU}: {GPU_MEMORY} has to come from a device; give both, or drop both")
    if old.cells > 1 and resources.get(GPU, 0) % (old.cells * WHOLE):
        raise Invalid(f"resources.{GPU}: it cannot be divided evenly, as whole devices, among {old.cells} cells")
    new = structs.replace(old, resources=resources, asked={} if old.margin is None else old.asked | amounts)
    members = tuple(new if member is old else member for member in record.spec.members)
    grants, first, finished = list(record.grants), 0, record.finished
    for at, grant in enumerate(grants):
        if grant.member == index:
            running = [number for number in range(grant.count) if (index, first + number) not in finished]
            grants[at], first = _reseated(grant, running, new, hosts), first + grant.count
    spec = structs.replace(record.spec, members=members)
    return structs.replace(record, spec=spec, grants=tuple(grants), asked=record.asked or record.spec)


def shortages(record: RequestRecord, index: int, amounts: Amounts, hosts: Mapping[str, Host]) -> dict[str, int]:
    """For a resize that does not fit: how many of the member's hosts each cause rules out."""
    member, counts, reasons = record.spec.members[index], Counter[str](), Counter[str]()
    for grant in record.debits:
        counts[grant.host] += grant.count * (grant.member == index)
    growth = {name: more for name in sorted(amounts) if (more := amounts[name] - member.resources.get(name, 0)) > 0}
    for name, count in (+counts).items():
        if (host := hosts.get(name)) is None:
            continue
        for resource, more in growth.items():
            free = host.spec.capacity.get(resource, 0) - host.usage.amounts.get(resource, 0)
            if count * more > free or amounts[resource] > host.spec.ceiling.get(resource, 0):
                reasons[f"resource:{resource}"] += 1
                break
    # The sums fit, so it is one device or cell that is full.
    return dict(reasons) or {f"resource:{GPU}" if growth.keys() & {GPU, GPU_MEMORY} else NUMA: 1}


def _reseated(grant: Grant, running: list[int], member: Member, hosts: Mapping[str, Host]) -> Grant:
    """An instance that has finished holds no room, so it needs none."""
    need = member.device_need
    if need is None:
        return structs.replace(grant, devices=())
    per_instance = list(grant.devices) or [()] * grant.count
    if not running:
        return structs.replace(grant, devices=tuple(per_instance))
    if grant.host not in hosts:
        raise NoFit(f"host {grant.host} is gone")
    shares, memory = hosts[grant.host].free_devices()
    homes = hosts[grant.host].spec.device_cells
    for number in running:
        had, taken = per_instance[number], list[int]()
        for cell in grant.cells[number] if grant.cells else (None,):
            among = [device for device, home in enumerate(homes) if cell in (None, home)]
            wanted = need.count // max(member.cells, 1)
            kept = [device for device in among if device in had][:wanted]
            free = [d for d in among if d not in had and shares[d] >= need.share and memory[d] >= need.memory]
            more = sorted(free, key=shares.__getitem__)[: wanted - len(kept)]
            if len(kept) + len(more) < wanted:
                raise NoFit(f"host {grant.host} has too few free devices for {member.name}")
            for device in more:
                shares[device], memory[device] = shares[device] - need.share, memory[device] - need.memory
            taken += kept + more
        per_instance[number] = tuple(sorted(taken))
    return structs.replace(grant, devices=tuple(per_instance))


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
