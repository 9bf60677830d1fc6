"""The recount: what every counter should be, from the requests alone.

This shares no arithmetic with the code that books and releases, so that an audit can find a fault in that code.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from scheduler.model import limits
from scheduler.model.groups import Group
from scheduler.model.hosts import Usage
from scheduler.model.requests import PLACED, Constraint, Grant, Member, RequestRecord, request_key

Counters = dict[tuple[str, Any], int]
"""By a record's field, and by the name or number within it; that is None where the field is one number."""

_WIDE_HOSTS = 32
_NUMBERS = range(max(limits.GPU_DEVICES, 1024))  # Of devices and cells. Far above any host's, but it bounds a list.


class Recount:
    """The counters of hosts, pools and groups, added up one request at a time."""

    def __init__(self) -> None:
        self.hosts: dict[str, Counters] = defaultdict(lambda: defaultdict(int))
        self.pools: dict[str, Counters] = defaultdict(lambda: defaultdict(int))
        self.groups: dict[str, Counters] = defaultdict(lambda: defaultdict(int))
        self.rules: dict[str, Constraint] = {}
        """Each group's, as its first request gives it."""
        self.users: dict[tuple[str, str], str] = {}
        """One request that draws on each host, pool and group, by its noun and name."""

    def add(self, request: RequestRecord) -> list[str]:
        """Count one request, and return what is wrong with it. A grant that makes no sense is left out."""
        spec, faults = request.spec, []
        key, wide = spec.key, len({grant.host for grant in request.debits}) > _WIDE_HOSTS
        granted = [0] * len(spec.members)
        sound = []
        for grant in request.debits:
            if 0 <= grant.member < len(granted) and _suits(grant, member := spec.members[grant.member]):
                granted[grant.member] += grant.count
                sound.append(grant)
                self._add_grant(key, member, grant, wide)
            else:
                faults.append(f"its grant on host {grant.host} suits none of its members")
        moving = {(move.member, move.index) for move in request.moves}
        if len(moving) < len(request.moves):
            faults.append("one of its instances has two moves under way")
        if moving and request.state != PLACED:
            faults.append(f"it has a move under way, but is {request.state}")
        for move in () if faults else request.moves:
            target = move.target
            granted[target.member] -= target.count
            indices = range(spec.members[target.member].count)
            if (target.member, target.count) != (move.member, 1) or move.index not in indices:
                faults.append(f"its move to host {target.host} is for none of its instances")
        jobs = {(job.member, job.index) for job in request.jobs}
        if len(jobs) < len(request.jobs) or not all(_executes(request, *job) for job in jobs):
            faults.append("it has the status of a job that is none of its instances, or two of one")
        for index, _ in request.finished if request.grants and not faults else ():
            granted[index] += 1
        for member, count in zip(spec.members, granted, strict=True):
            if not faults and count != (due := member.count if request.state == PLACED else 0):
                faults.append(f"it has {count} instances of {member.name}, but should have {due}")
        for constraint in spec.constraints:
            if constraint.group and sound and not self._add_to_group(request, constraint, sound):
                faults.append(f"it gives the group {constraint.group} another rule than an earlier request does")
        return faults

    def usage(self, host: str, revision: int) -> Usage:
        return Usage(revision, **_fields(self.hosts.get(host, {})))

    def used(self, pool: str) -> dict[str, int]:
        used: dict[str, int] = _fields(self.pools.get(pool, {})).get("used", {})
        return used

    def group(self, key: str) -> Group:
        return Group(self.rules[key], **_fields(self.groups[key]))

    def _add_grant(self, key: str, member: Member, grant: Grant, wide: bool) -> None:
        counters = self.hosts[grant.host]
        if not counters:
            self.users["host", grant.host] = key
        counters["instances", None] += grant.count
        if member.exclusive:
            counters["exclusive", None] += grant.count
        if wide:
            counters["wide_grants", None] += 1
        for resource, amount in member.resources.items():
            counters["amounts", resource] += amount * grant.count
        if grant.devices and (need := member.device_need):
            _add_each(counters, grant.devices, device_shares=need.share, device_memory=need.memory)
        if grant.cells:
            cpu, memory = member.cell_part
            _add_each(counters, grant.cells, cell_cpu=cpu, cell_memory=memory)
        for pools in grant.pools:
            for pool, (resource, amount) in zip(pools, member.shared.items(), strict=True):
                if pool:  # A move's target has none where it keeps its source's pool.
                    self.pools[pool]["used", resource] += amount
                    self.users.setdefault(("pool", pool), key)

    def _add_to_group(self, request: RequestRecord, constraint: Constraint, grants: list[Grant]) -> bool:
        """False if the group stands with another rule."""
        spec, rule = request.spec, structs.replace(constraint, members=())
        key = request_key(spec.tenant, constraint.group)
        for grant in grants:
            bound = constraint.between or constraint.members
            if not bound or spec.members[grant.member].name in bound:
                self.groups[key]["instances", None] += grant.count
        if key not in self.groups:
            return True
        self.users.setdefault(("group", key), spec.key)
        return self.rules.setdefault(key, rule) == rule


def counters_of(fields: Mapping[str, Any]) -> Counters:
    """A stored record's fields in the form that is counted. One that `Recount` does not know shows as a difference."""
    counters: Counters = {}
    for field, value in fields.items():
        if isinstance(value, int):
            counters[field, None] = value
        else:
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            counters |= {(field, part): amount for part, amount in parts}
    return counters


def _fields(counters: Counters) -> dict[str, Any]:
    """The reverse of `counters_of`, without zeros in maps or at the end of lists."""
    fields: dict[str, Any] = {}
    for (field, part), amount in sorted(counters.items()):
        if part is None:
            fields[field] = amount
        elif amount and isinstance(part, str):
            fields.setdefault(field, {})[part] = amount
        elif amount:
            before = fields.get(field, ())
            fields[field] = (*before, *[0] * (part - len(before)), amount)
    return fields


def _add_each(counters: Counters, picks: Iterable[tuple[int, ...]], **amounts: int) -> None:
    for numbers in picks:
        for number in numbers:
            for field, amount in amounts.items():
                counters[field, number] += amount


def _executes(request: RequestRecord, member: int, index: int) -> bool:
    members = request.spec.members
    return 0 <= member < len(members) and bool(members[member].run) and 0 <= index < members[member].count


def _suits(grant: Grant, member: Member) -> bool:
    """Whether each instance has the devices, cells and pools that its member asks for."""
    need = member.device_need
    for picks, width in ((grant.devices, need.count if need else 0), (grant.cells, member.cells)):
        if len(picks) != (grant.count if width else 0):
            return False
        if picks and not all(len(set(each)) == len(each) == width and _in_range(each) for each in picks):
            return False
    if len(grant.pools) != (grant.count if member.shared else 0):
        return False
    return grant.count > 0 and all(len(pools) == len(member.shared) for pools in grant.pools)


def _in_range(numbers: tuple[int, ...]) -> bool:
    return min(numbers) in _NUMBERS and max(numbers) in _NUMBERS
