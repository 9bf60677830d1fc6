"""Resizes: a placed request with one member's resources changed, on the same hosts. An instance keeps its devices."""

from collections import Counter
from collections.abc import Mapping

from msgspec import structs

from ring.errors import Fault
from scheduler.model.amounts import GPU, GPU_MEMORY, WHOLE, Amounts
from scheduler.model.errors import Invalid, NoFit
from scheduler.model.hosts import NUMA, Host
from scheduler.model.names import did_you_mean
from scheduler.model.requests import Grant, Member, RequestRecord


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
