"""On one host: the fewest instances that must leave for something else to fit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from coordinator.moves.instances import Instance
from scheduler import fit
from scheduler.amounts import Amounts
from scheduler.booking import added
from scheduler.hosts import Host
from scheduler.labels import Mask
from scheduler.requests import Grant, Member
from scheduler.table import Counts, HostTable


@dataclass(frozen=True, eq=False)
class Resident:
    key: str
    instance: Instance
    member: Member
    seat: Grant
    size: float


@dataclass(frozen=True)
class Opening:
    host: str
    leavers: tuple[Resident, ...]
    gain: int
    """How many more instances fit once they have left."""

    @property
    def price(self) -> tuple[int, float]:
        return len(self.leavers), sum(leaver.size for leaver in self.leavers)


def likeliest_hosts(table: HostTable, member: Member, among: Mask, most: int) -> list[str]:
    """Those that should need the fewest moves to take one more instance. The member must suit them when empty."""
    rows = rows_by_name(table, among & (table.instances > 0))
    slots = fit.slots(table, member, fit.fitting(table, member))[rows]
    lack = np.zeros(len(rows))  # As a part of what is in use.
    for resource, amount in member.resources.items() if len(rows) else ():
        free, capacity = table.columns[resource].free[rows], table.columns[resource].capacity[rows]
        lack = np.maximum(lack, ((slots + 1) * float(amount) - free) / np.maximum(capacity - free, 1))
    return [table.names[row] for row in rows[np.argsort(lack * table.instances[rows], kind="stable")[:most]]]


def rows_by_name(table: HostTable, among: Mask) -> Counts:
    """Rows differ between coordinators, and plans should not."""
    return np.array(sorted(np.flatnonzero(among).tolist(), key=table.names.__getitem__), np.int64)


def without(host: Host, leavers: Iterable[Resident]) -> Host:
    usage = host.usage
    for leaver in leavers:
        usage = added(usage, leaver.member, leaver.seat, -1, False)
    return Host(host.record, usage, host.version)


def openings(host: Host, residents: Sequence[Resident], member: Member) -> Iterator[Opening]:
    """Ever more room for the member's instances. Each opening includes the leavers of the one before."""
    slots = _slot_counter(member)
    at_first = now = slots(host)
    leavers: tuple[Resident, ...] = ()

    def has_slots(wanted: int, emptier: Host) -> bool:
        return slots(emptier) >= wanted

    while now < member.count:
        wanted = now + 1
        demand = {resource: wanted * amount for resource, amount in member.resources.items()}
        staying = [each for each in residents if each not in leavers]
        more = fewest(host, staying, demand, partial(has_slots, wanted))
        if more is None:
            return
        host, leavers = without(host, more), (*leavers, *more)
        now = slots(host)
        yield Opening(host.name, leavers, now - at_first)


def fewest(
    host: Host, residents: Sequence[Resident], demand: Amounts, enough: Callable[[Host], bool]
) -> list[Resident] | None:
    """Few leavers, and small ones, after which the host is `enough`. That takes at least `demand` to be free."""
    if not enough(without(host, residents)):
        return None
    staying, leavers = sorted(residents, key=lambda each: each.size), []
    emptier = host
    while not enough(emptier):
        capacity, used = emptier.spec.capacity, emptier.usage.amounts
        short = {name: lack for name, due in demand.items() if (lack := due + used.get(name, 0) - capacity[name]) > 0}
        kinds = list({(id(each.member), each.seat): each for each in reversed(staying)}.values())
        kinds.sort(key=lambda each: each.size)
        decisive = (each for each in kinds if _relief(each, short) == len(short) and enough(without(emptier, [each])))
        chosen = next(decisive, None) or max(kinds, key=lambda each: (_relief(each, short), each.size))
        staying.remove(chosen)
        leavers.append(chosen)
        emptier = without(emptier, [chosen])
    for leaver in leavers[:-1]:
        if enough(without(host, others := [each for each in leavers if each is not leaver])):
            leavers = others
    return leavers


def _relief(resident: Resident, short: Amounts) -> float:
    return sum(min(resident.member.resources.get(name, 0) / lack, 1.0) for name, lack in short.items())


def _slot_counter(member: Member) -> Callable[[Host], int]:
    """For hosts that could take the member if they were empty."""

    def by_amounts(host: Host) -> int:
        capacity, used = host.spec.capacity, host.usage.amounts
        each = ((capacity[name] - used.get(name, 0)) // amount for name, amount in member.resources.items())
        return max(min(each, default=member.count), 0)

    if not (member.device_need or member.cells):
        return by_amounts
    table = HostTable()

    def by_seats(host: Host) -> int:
        if not by_amounts(host):
            return 0
        table.put(host)
        return int(fit.slots(table, member, fit.fitting(table, member)).sum())

    return by_seats
