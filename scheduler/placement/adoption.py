"""Book work where it already runs. There is nothing to choose but the devices that it does not name."""

from msgspec import Struct

from scheduler.model.amounts import GPU, to_text
from scheduler.model.booking import book
from scheduler.model.errors import IdConflict, NoFit, NoRoom
from scheduler.model.hosts import Host
from scheduler.model.requests import Grant, RequestRecord, RequestSpec
from scheduler.placement.devices import grant_on
from scheduler.placement.fit import EXCLUSIVE


class RunningInstance(Struct, frozen=True, gc=False):
    """A request of one instance, and where that runs."""

    spec: RequestSpec
    host: str
    devices: tuple[int, ...] = ()


def grants_for(host: Host, work: RunningInstance) -> tuple[Grant, Host]:
    """The work's grant, and the host with it booked. Raises `NoRoom`."""
    grant = Grant(host.name, 0, 1, (work.devices,)) if work.devices else grant_on(host, work.spec, 0, 1)
    try:
        usage = book({host.name: host}, work.spec, (grant,), running=True)[host.name]
    except NoFit:
        if host.usage.exclusive:
            raise NoRoom(f"an instance has host {host.name} to itself", reasons={EXCLUSIVE: 1}) from None
        resource, lack = _lack(host, work)
        raise NoRoom(f"host {host.name} {lack}", reasons={f"resource:{resource}": 1}) from None
    return grant, Host(host.record, usage, host.version)


def check_same(record: RequestRecord, work: RunningInstance) -> None:
    """Raises `IdConflict` unless the request that holds the id is this very work."""
    same = record.spec.same_content(work.spec) and record.hosts == [work.host]
    if not same or (work.devices and record.grants[0].devices != (work.devices,)):
        where = f"on {record.hosts[0]}" if record.hosts else record.state
        raise IdConflict(f"the id {work.spec.id} stands with other content, {where}; release it, or choose another id")


def _lack(host: Host, work: RunningInstance) -> tuple[str, str]:
    """The resource that is short, and the rest of a sentence about the host."""
    spec = host.spec
    for resource, amount in work.spec.members[0].resources.items():
        if not spec.capacity.get(resource):
            return resource, f"has no {resource}"
        needed, free = to_text(resource, amount), spec.capacity[resource] - host.usage.amounts.get(resource, 0)
        if amount > free:
            return resource, f"has {to_text(resource, max(free, 0))} {resource} left, not {needed}"
        if amount > (most := spec.ceiling[resource]):
            return resource, f"gives one instance at most {to_text(resource, most)} {resource}, not {needed}"
    need, (shares, memory) = work.spec.members[0].device_need, host.free_devices()
    assert need
    for number in work.devices:
        if number >= spec.devices:
            return GPU, f"has no GPU {number}; its GPUs are 0 to {spec.devices - 1}"
        if shares[number] < need.share or memory[number] < need.memory:
            return GPU, f"has too little left of GPU {number}"
    return GPU, "has too little left on each of its GPUs"
