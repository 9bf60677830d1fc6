"""Debit and credit hosts, one at a time and in plain integers.

Every placement passes through `book`, whatever found it, so a fault in a search cannot overbook.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from ring.store import TRANSACTION_BYTES, op_bytes
from scheduler.model import limits
from scheduler.model.amounts import WHOLE, Amounts
from scheduler.model.errors import Conflicted, NoFit, TooLarge
from scheduler.model.hosts import READY, Host, HostSpec, Usage
from scheduler.model.pools import pool_debits
from scheduler.model.records import usage_path
from scheduler.model.requests import Grant, Member, RequestRecord, RequestSpec, hosts_of

_USAGE_PATH_BYTES = len(usage_path(0))
_LEAST_ALLOWANCE = 230
_JOURNALED_BYTES = 17  # The journal entry names each usage record.
SHARED_ALLOWANCE = limits.POOL_BYTES + 1_200  # For a pool or a group, with its path and its name in the journal.
_RELEASE_BYTES = TRANSACTION_BYTES - 20_000  # The rest is for guards, the tombstone and the journal.
_WIDE_HOSTS = 32  # Even the largest usage records of this many hosts fit one transaction.


def book(
    hosts: Mapping[str, Host], spec: RequestSpec, grants: tuple[Grant, ...], *, running: bool = False
) -> dict[str, Usage]:
    """Each host's usage with the grants added. Raises `NoFit` if one of them does not fit."""
    wide = is_wide(grants)
    usages: dict[str, Usage] = {}
    for grant in grants:
        host, member = hosts.get(grant.host), spec.members[grant.member]
        if host is None or not _takes(host, member, running):
            raise NoFit(f"host {grant.host} no longer takes {member.name}")
        usages[grant.host] = usage = added(usages.get(grant.host, host.usage), member, grant, 1, wide)
        if not _within(host.spec, usage, member, grant):
            raise NoFit(f"host {grant.host} has no room for {member.name}")
        if host.record.gpu_cordons and not running:
            _check_cordoned_gpus(host, usage)
    if wide or spec.shares_records:
        _check_releasable([hosts[name] for name in usages], spec, grants)
    return usages


def unbook(hosts: Mapping[str, Host], spec: RequestSpec, grants: tuple[Grant, ...]) -> dict[str, Usage]:
    """Each host's usage with the grants taken off."""
    wide = is_wide(grants)
    usages: dict[str, Usage] = {}
    for grant in grants:
        if grant.host not in hosts:
            raise Conflicted(f"the request has been released, and its host {grant.host} deleted")
        usage = usages.get(grant.host) or hosts[grant.host].usage
        usages[grant.host] = added(usage, spec.members[grant.member], grant, -1, wide)
    return usages


def rebook(
    hosts: Mapping[str, Host], old: RequestRecord, new: RequestRecord, *, running: bool = False
) -> dict[str, Usage]:
    """Each host's usage after a placed request has changed. Only what arrives or grows has to fit."""
    usages, wide = unbook(hosts, old.spec, old.debits), is_wide(new.debits)
    arrivals = Counter[tuple[str, int]]()
    for sign, record in ((-1, old), (1, new)):
        for grant in record.debits:
            arrivals[grant.host, grant.member] += sign * grant.count
    for grant in new.debits:
        if grant.host not in hosts:
            raise NoFit(f"host {grant.host} is gone")
        usage = usages.get(grant.host) or hosts[grant.host].usage
        usages[grant.host] = added(usage, new.spec.members[grant.member], grant, 1, wide)
    for grant in new.debits:
        host, member, usage = hosts[grant.host], new.spec.members[grant.member], usages[grant.host]
        arrives, before = arrivals[grant.host, grant.member] > 0, old.spec.members[grant.member].resources
        if arrives and not _takes(host, member, running):
            raise NoFit(f"host {grant.host} no longer takes {member.name}")
        grown = {name: amount for name, amount in member.resources.items() if arrives or amount > before.get(name, 0)}
        takes = arrives or grown or _takes_other_devices_or_cells(host.usage, usage)
        if takes and not _within(host.spec, usage, member, grant, grown):
            raise NoFit(f"host {grant.host} has no room for {member.name}")
        if host.record.gpu_cordons and not running:
            _check_cordoned_gpus(host, usage)
    if (wide or new.spec.shares_records) and max(arrivals.values()) > 0:
        _check_releasable([hosts[name] for name in new.hosts], new.spec, new.debits)
    return usages


def _takes(host: Host, member: Member, running: bool) -> bool:
    """A cordon or a taint keeps new work away, but work that is `running` there takes room all the same."""
    spec = host.record.spec
    return spec.matches(member.where) if running else host.record.state == READY and spec.takes(member.where)


def _check_cordoned_gpus(host: Host, usage: Usage) -> None:
    """Work stays on a cordoned device, but takes no more of it."""
    counters = (host.usage.device_shares, usage.device_shares), (host.usage.device_memory, usage.device_memory)
    for number, _ in host.record.gpu_cordons:
        if any(_at(after, number) > _at(before, number) for before, after in counters):
            raise NoFit(f"GPU {number} of host {host.name} is cordoned")


def _takes_other_devices_or_cells(before: Usage, after: Usage) -> bool:
    counters = ("device_shares", "device_memory", "cell_cpu", "cell_memory")
    pairs = (zip_longest(getattr(before, name), getattr(after, name), fillvalue=0) for name in counters)
    return any(now > then for pair in pairs for then, now in pair)


def is_wide(grants: tuple[Grant, ...]) -> bool:
    return len(grants) > _WIDE_HOSTS and len(hosts_of(grants)) > _WIDE_HOSTS


def usage_allowance(spec: HostSpec, usage: Usage) -> int:
    """The most bytes that a write of this host's usage can take, until it is described anew."""
    names = spec.resources.keys() | usage.amounts.keys()
    devices = max(spec.devices, len(usage.device_shares))
    cells = max(len(spec.cells), len(usage.cell_cpu), len(usage.cell_memory), 1)
    largest = 31 + 18 * cells + sum(len(name.encode()) + 11 for name in names) + 12 * devices
    return op_bytes(_USAGE_PATH_BYTES, max(largest + _JOURNALED_BYTES, _LEAST_ALLOWANCE))


def _check_releasable(hosts: Sequence[Host], spec: RequestSpec, grants: tuple[Grant, ...]) -> None:
    if len(hosts) > limits.HOSTS_IN_PLACEMENT:
        raise TooLarge(f"the request needs {len(hosts)} hosts; the limit is {limits.HOSTS_IN_PLACEMENT}")
    pools, groups = len(pool_debits(spec, grants)), sum(bool(constraint.group) for constraint in spec.constraints)
    size = sum(usage_allowance(host.spec, host.usage) for host in hosts)
    size += (pools + groups) * SHARED_ALLOWANCE
    if size > _RELEASE_BYTES:
        raise TooLarge(
            f"the records of {len(hosts)} hosts, {pools} pools and {groups} groups are past the limit of "
            f"{TRANSACTION_BYTES} bytes in one transaction; split the request"
        )


def added(usage: Usage, member: Member, grant: Grant, sign: int, wide: bool) -> Usage:
    amounts = dict(usage.amounts)
    for resource, amount in member.resources.items():
        if total := amounts.get(resource, 0) + sign * grant.count * amount:
            amounts[resource] = total
        else:
            del amounts[resource]
    shares, memory = usage.device_shares, usage.device_memory
    if need := member.device_need:
        shares = _added_at(shares, grant.devices, sign * need.share)
        memory = _added_at(memory, grant.devices, sign * need.memory)
    cell_cpu, cell_memory = usage.cell_cpu, usage.cell_memory
    if grant.cells:
        cpu_part, memory_part = member.cell_part
        cell_cpu = _added_at(cell_cpu, grant.cells, sign * cpu_part)
        cell_memory = _added_at(cell_memory, grant.cells, sign * memory_part)
    instances, wide_grants = usage.instances + sign * grant.count, usage.wide_grants + sign * wide
    exclusive = usage.exclusive + sign * grant.count if member.exclusive else usage.exclusive
    return Usage(usage.revision, instances, wide_grants, amounts, shares, memory, cell_cpu, cell_memory, exclusive)


def _added_at(counters: tuple[int, ...], picks: tuple[tuple[int, ...], ...], amount: int) -> tuple[int, ...]:
    result = list(counters)
    for numbers in picks:
        for number in numbers:
            result += [0] * (number + 1 - len(result))
            result[number] += amount
    while result and not result[-1]:
        result.pop()
    return tuple(result)


def _within(spec: HostSpec, usage: Usage, member: Member, grant: Grant, only: Amounts | None = None) -> bool:
    """Only what the grant takes is checked: a host shrunk below its use still gives its other resources."""
    if usage.exclusive and usage.instances > 1:
        return False
    ceiling, capacity = spec.ceiling, spec.capacity
    for resource, amount in (member.resources if only is None else only).items():
        if amount > ceiling.get(resource, 0) or usage.amounts.get(resource, 0) > capacity[resource]:
            return False
    if (member.cells or grant.cells) and not _within_cells(spec, usage, member, grant):
        return False
    need = member.device_need
    if need is None:
        return not grant.devices
    if len(grant.devices) != grant.count or any(len(set(numbers)) != need.count for numbers in grant.devices):
        return False
    devices, device_memory = spec.devices, spec.device_memory
    return need.memory <= spec.device_ceiling and all(
        0 <= number < devices
        and _at(usage.device_shares, number) <= WHOLE
        and (not need.memory or _at(usage.device_memory, number) <= device_memory)
        for numbers in grant.devices
        for number in numbers
    )


def _at(counters: tuple[int, ...], number: int) -> int:
    """A counter can be 0 after a debit, if the credit before it was of a stale record. That commit will conflict."""
    return counters[number] if number < len(counters) else 0


def _within_cells(spec: HostSpec, usage: Usage, member: Member, grant: Grant) -> bool:
    cells = spec.cell_limits
    if len(grant.cells) != grant.count or any(len(set(numbers)) != member.cells for numbers in grant.cells):
        return False
    for index in {index for numbers in grant.cells for index in numbers}:
        if not 0 <= index < len(cells):
            return False
        amounts = zip(member.cell_part, cells[index].ceiling, usage.in_cell(index), cells[index].capacity, strict=True)
        if any(part and (part > ceiling or used > capacity) for part, ceiling, used, capacity in amounts):
            return False
    homes = dict(enumerate(spec.device_cells))
    return all(
        sorted(homes.get(number, -1) for number in devices) == sorted(own * (len(devices) // member.cells))
        for devices, own in zip(grant.devices, grant.cells, strict=False)
    )
