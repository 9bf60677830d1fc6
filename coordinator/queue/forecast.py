"""Forecasts of when a blocked waiter can start, and a cheap filter for those that freed room might start.

The filter may pass a waiter that does not fit, and never drops one that does.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

import numpy as np

from coordinator.leader.request_cache import IDLE
from coordinator.queue.order import RunningWork, expected_end
from coordinator.queue.waiters import DemandKey, EquivalenceClass, WaitingRoom
from scheduler.model.amounts import Amounts
from scheduler.model.booking import added
from scheduler.model.groups import groups_in
from scheduler.model.hosts import Usage
from scheduler.model.pools import Pool, pool_debits, pools_of
from scheduler.model.records import RESERVED, Reservation
from scheduler.model.requests import Grant, RequestRecord, RequestSpec, hosts_of
from scheduler.placement import fit, kernel
from scheduler.placement.fit import NO_MASK, FeasibilityMask
from scheduler.placement.place import place
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import HostTable, Mask

_MOST_STEPS = 4_096  # Requests ended, or hosts emptied, in one forecast.
_MOST_WINDOWS = 16


@dataclass
class Forecast:
    """When and where a blocked waiter can start, and what other work may take of that room meanwhile."""

    reservation: Reservation
    usage: dict[str, Usage]
    """Of the reserved hosts once the waiter has started; and likewise the pools."""
    pools: dict[str, Pool]
    start: RequestRecord | None = None
    """The waiter as it will be placed. None if it waits for its quota."""
    spare_quota: Amounts = field(default_factory=dict)
    passers: dict[str, Amounts] = field(default_factory=dict)
    """By key: what the running work that has gone ahead of it takes of that quota."""
    made_at: float = 0.0
    outdated: bool = False

    @property
    def terms(self) -> tuple[object, ...]:
        """All that decides what other work may do."""
        return self.reservation, self.usage, self.spare_quota

    def reservation_mask(self, table: HostTable, others: FeasibilityMask = NO_MASK) -> FeasibilityMask:
        return FeasibilityMask(further=(*others.further, (RESERVED, ~table.mask_of(self.usage))))

    def hide_hosts(self, snapshot: Snapshot) -> None:
        """Leave of the reserved hosts only what is free now, and is still free when the waiter has started."""
        for name, then in self.usage.items():
            if host := snapshot.table.hosts.get(name):
                snapshot.set_usage(name, _fuller(host.usage, then))

    def hide_pools(self, snapshot: Snapshot) -> None:
        for name, then in self.pools.items():
            if pool := snapshot.pools.get(name):
                snapshot.set_pool(Pool(pool.spec, _larger(pool.used, then.used)))

    def outlasted_by(self, spec: RequestSpec, grants: tuple[Grant, ...]) -> None:
        if self.spare_quota:
            self.passers[spec.key] = demand = spec.demand
            self.spare_quota = {name: spare - demand.get(name, 0) for name, spare in self.spare_quota.items()}
        for grant in grants:
            if grant.host in self.usage:
                self.usage[grant.host] = added(self.usage[grant.host], spec.members[grant.member], grant, 1, False)
        for name, amounts in pool_debits(spec, grants).items():
            if pool := self.pools.get(name):
                self.pools[name] = Pool(pool.spec, dict(Counter(pool.used) + Counter(amounts)))


def merged(forecasts: Sequence[Forecast]) -> Forecast | None:
    """One that spares only what each of them does. It is not to be changed."""
    if len(forecasts) < 2:
        return forecasts[0] if forecasts else None
    usage: dict[str, Usage] = {}
    pools: dict[str, Pool] = {}
    for each in forecasts:
        usage |= {name: _fuller(usage[name], then) if name in usage else then for name, then in each.usage.items()}
        pools |= {
            name: Pool(then.spec, _larger(pools.get(name, then).used, then.used)) for name, then in each.pools.items()
        }
    return Forecast(forecasts[0].reservation, usage, pools)


def forecast(
    snapshot: Snapshot,
    waiter: RequestRecord,
    policy_result: PolicyResult,
    ending: Iterable[RequestRecord],
    now: float,
    base_mask: FeasibilityMask = NO_MASK,
    ahead: Sequence[Forecast] = (),
) -> Forecast | None:
    """None if it would not fit even after waiting. The waiters `ahead` hold their room from now until they end."""
    if not usable_hosts(snapshot.table, waiter.spec).any():
        return None
    base_mask = _without_loans(snapshot.table, waiter.spec, base_mask)
    starts = [each.start for each in ahead if each.start]
    timed = (each for each in starts if each.started_at + each.spec.longest_run < math.inf)
    with snapshot.trial():
        for record in starts:
            snapshot.debit(record)
        ends = [(expected_end(each, now), each) for each in (*ending, *timed)]
        found = first_start(snapshot, waiter, policy_result, ends, now, base_mask)
        return found or _once_emptied(snapshot, waiter, policy_result, base_mask, starts)


def _without_loans(table: HostTable, spec: RequestSpec, mask: FeasibilityMask) -> FeasibilityMask:
    """Room that was kept for it on hosts that are lent to other tenants would be taken from them."""
    loans = [each for each in table.calendar.closed_to(spec) if each.window.tenants] if table.calendar else ()
    outside = ((each.cause, ~table.labels.matching(each.window.selector)) for each in loans)
    return replace(mask, further=(*mask.further, *outside)) if loans else mask


def first_start(
    snapshot: Snapshot,
    waiter: RequestRecord,
    policy_result: PolicyResult,
    ends: Iterable[tuple[float, RequestRecord]],
    now: float,
    base_mask: FeasibilityMask = NO_MASK,
    *,
    at_once: bool = False,
) -> Forecast | None:
    """The first time from `now` on at which these ends, and the calendar, let it start. None if they never do.

    Unless it may fit `at_once`, it is taken to have just been refused.
    """
    spec, table = waiter.spec, snapshot.table
    usable, row_of = usable_hosts(table, spec), table.row_of

    def bears(record: RequestRecord) -> bool:
        shares = spec.shares_records and record.spec.shares_records
        return shares or any(each.host in row_of and usable[row_of[each.host]] for each in record.grants)

    def grants() -> tuple[Grant, ...]:
        return place(snapshot, spec, policy_result, base_mask, reasons=False).grants

    bearing = sorted((pair for pair in ends if bears(pair[1])), key=lambda pair: pair[0])[:_MOST_STEPS]
    for _ in range(_MOST_WINDOWS):
        with snapshot.trial(), _calendar_at(table, now):
            opens_at = (
                min((each.end for each in table.calendar.closed_to(spec)), default=math.inf)
                if table.calendar
                else math.inf
            )
            for _, record in (pair for pair in bearing if pair[0] <= now):
                snapshot.credit(record)
            later = [pair for pair in bearing if pair[0] > now]
            steps, found = 0, grants() if at_once or table.calendar or len(later) < len(bearing) or not later else ()
            if not found and later:
                steps, found = fewest_steps(snapshot, [partial(snapshot.credit, each) for _, each in later], grants)
            starts_at = math.inf if not found else later[steps - 1][0] if steps else now
            if found and (starts_at == now or not table.calendar):
                for _, record in (pair for pair in later[steps:] if pair[0] <= starts_at):
                    snapshot.credit(record)
                return _promise(snapshot, waiter, found, starts_at)
        # Other windows may be closed to it by then.
        if (now := min(starts_at, opens_at)) == math.inf:
            break
    return None


@contextmanager
def _calendar_at(table: HostTable, time: float) -> Iterator[None]:
    present = table.calendar
    table.calendar = present and present.at(time)
    try:
        yield
    finally:
        table.calendar = present


def _once_emptied(
    snapshot: Snapshot,
    waiter: RequestRecord,
    policy_result: PolicyResult,
    base_mask: FeasibilityMask,
    ahead: Sequence[RequestRecord],
) -> Forecast | None:
    """For a waiter whose start is unknown: the emptiest hosts that suffice, beside the starts that are `ahead`."""
    spec = waiter.spec

    def grants() -> tuple[Grant, ...]:
        return place(snapshot, spec, policy_result, base_mask, reasons=False).grants

    def empty(name: str) -> None:
        snapshot.set_usage(name, kept.get(name, IDLE))

    kept: dict[str, Usage] = {}
    for record in ahead:
        for grant in record.grants:
            kept[grant.host] = added(kept.get(grant.host, IDLE), record.spec.members[grant.member], grant, 1, False)
    with snapshot.trial():
        for pool in snapshot.placement_context(spec).pools if any(member.shared for member in spec.members) else ():
            snapshot.set_pool(Pool(pool.spec))
        mark, usable = snapshot.mark(), usable_hosts(snapshot.table, spec)
        emptiest = [partial(empty, name) for name in _emptiest(snapshot.table, spec, usable)]
        _, found = fewest_steps(snapshot, emptiest, grants)
        if not found and (groups := groups_in(spec)):  # Then it waits for its groups' requests to end too.
            snapshot.undo(mark)
            for key in groups:
                snapshot.drop_group(key)
            found = grants() or fewest_steps(snapshot, emptiest, grants)[1]
    with snapshot.trial():
        return _promise(snapshot, waiter, found, math.inf) if found else None


def usable_hosts(table: HostTable, spec: RequestSpec) -> Mask:
    """The ready hosts that some instance would fit if they were empty."""
    usable: Mask = table.ready & np.any([fit.possible(table, member) for member in spec.members], axis=0)
    return usable


def fewest_steps(
    snapshot: Snapshot, steps: Sequence[Callable[[], object]], grants: Callable[[], tuple[Grant, ...]]
) -> tuple[int, tuple[Grant, ...]]:
    """How many of the steps it takes until there are grants, and those. The steps are left taken."""
    marks = [snapshot.mark()]

    def go_to(count: int) -> None:
        del marks[count + 1 :]
        snapshot.undo(marks[-1])
        while len(marks) <= count:
            steps[len(marks) - 1]()
            marks.append(snapshot.mark())

    too_few, enough = 0, min(1, len(steps))
    while True:
        go_to(enough)
        if (found := grants()) or enough == len(steps):
            break
        too_few, enough = enough, min(2 * enough, len(steps))
    while found and enough - too_few > 1:
        middle = (too_few + enough) // 2
        go_to(middle)
        if sooner := grants():
            found, enough = sooner, middle
        else:
            too_few = middle
    go_to(enough)
    return enough, found


def _emptiest(table: HostTable, spec: RequestSpec, usable: Mask) -> list[str]:
    """Room that comes free on a reserved host stays free, so the next forecast keeps to the same hosts."""
    rows = np.flatnonzero(usable & (table.instances > 0))
    in_use = np.sum([kernel.levels(table, member)[0][rows] for member in spec.members], axis=0)
    return [table.names[row] for row in rows[np.argsort(in_use, kind="stable")[:_MOST_STEPS]].tolist()]


def _promise(snapshot: Snapshot, waiter: RequestRecord, grants: tuple[Grant, ...], starts_at: float) -> Forecast:
    spec = waiter.spec
    snapshot.book(spec, grants, 1)
    hosts, pools = sorted(hosts_of(grants)), pools_of(grants)
    return Forecast(
        Reservation(spec.key, spec.priority, starts_at, tuple(hosts), tuple(pools)),
        {name: snapshot.table.hosts[name].usage for name in hosts},
        {name: snapshot.pools[name] for name in pools},
        waiter.started(grants, starts_at),
    )


def _larger(one: Amounts, other: Amounts) -> Amounts:
    return {name: max(one.get(name, 0), other.get(name, 0)) for name in one | other}


def _fuller(now: Usage, then: Usage) -> Usage:
    def larger(counters: str) -> tuple[int, ...]:
        return tuple(map(max, zip_longest(getattr(now, counters), getattr(then, counters), fillvalue=0)))

    by_number = map(larger, ("device_shares", "device_memory", "cell_cpu", "cell_memory"))
    instances, exclusive = max(now.instances, then.instances), max(now.exclusive, then.exclusive)
    amounts, (shares, memory, cell_cpu, cell_memory) = _larger(now.amounts, then.amounts), by_number
    return Usage(now.revision, instances, now.wide_grants, amounts, shares, memory, cell_cpu, cell_memory, exclusive)


_FEW_HOSTS = 4  # Up to here, asking each host is quicker than asking the table.

_Most = list[int] | None
"""For each resource of a demand key, the most that any one host has; None if no host has some of each."""


class FreedHosts:
    """The hosts on which room may have grown. They are kept until a pass has offered them to everybody."""

    def __init__(self) -> None:
        self.hosts: dict[str, None] = {}
        self.serial = 0
        """An equivalence class that was refused under this number has seen them all."""
        self.stalled_at = math.inf
        """The serial since which every pass has used up its time on refusals.

        Those refused since wait until the others have been tried, or steady releases would keep the rest from a turn.
        """

    def add(self, hosts: Iterable[str]) -> None:
        self.hosts |= dict.fromkeys(hosts)
        self.serial += 1


class FreedRoom:
    """The free room, at one moment, of the hosts on which some was released."""

    def __init__(
        self, table: HostTable, freed: FreedHosts, running: RunningWork, now: float, promise: Forecast | None
    ) -> None:
        self._table, self._serial, self._now, self._promise = table, freed.serial, now, promise
        self._stalled_at = freed.stalled_at
        self._names = [name for name in freed.hosts if name in table.row_of and table.ready[table.row_of[name]]]
        self._rows = np.array([table.row_of[name] for name in self._names], np.int64)
        self._lowest_preemptible = min(map(running.preemptible.lowest_priority_on, self._names), default=math.inf)
        self._evictable = running.preemptible.held_on(table, self._rows) if self._lowest_preemptible < math.inf else {}
        self._read()

    def anew(self) -> "FreedRoom":
        later = copy.copy(self)
        later._read()
        return later

    def may_help(self, eq_class: EquivalenceClass) -> bool:
        """For one that sleeps: whether one of its instances might fit, if need be after an eviction."""
        if not self._names or eq_class.refused_at == self._serial or not eq_class.lacks_room:
            return False
        if eq_class.refused_at >= self._stalled_at and (self._promise or eq_class.hopeless):  # Never the first in line.
            return False
        spec = eq_class.spec
        if spec.priority > self._lowest_preemptible:
            kind = "evicted"
        else:
            kind = "spare" if self._promise and self._promise.reservation.binds(spec, self._now) else "free"
        return any(_within(amounts, self._most(demand_key, kind)) for demand_key, amounts in eq_class.needs)

    def helps_any(self, room: WaitingRoom) -> bool:
        return any(self._tempting(room))

    def candidates(self, room: WaitingRoom) -> Iterator[EquivalenceClass]:
        """The sleepers that it may help. One with several demand keys can come more than once."""
        for classes in self._tempting(room):
            yield from (eq_class for eq_class in classes if not eq_class.awake and self.may_help(eq_class))

    def _tempting(self, room: WaitingRoom) -> Iterator[Iterable[EquivalenceClass]]:
        kind = "free" if self._lowest_preemptible == math.inf else "evicted"
        for demand_key, least in room.least.items() if self._names else ():
            if _within(least, self._most(demand_key, kind)):
                yield room.demand_keys[demand_key]

    def _read(self) -> None:
        columns, rows = self._table.columns, self._rows
        free = {resource: column.usable[rows] for resource, column in columns.items()}
        spare = {resource: amounts.copy() for resource, amounts in free.items()}
        reserved = self._promise.usage if self._promise else {}
        for at, name in enumerate(self._names) if reserved else ():
            for resource, used in reserved[name].amounts.items() if name in reserved else ():
                if resource in columns:
                    spare[resource][at] = min(free[resource][at], columns[resource].capacity[rows[at]] - used)
        evicted = {resource: amounts + self._evictable.get(resource, 0) for resource, amounts in free.items()}
        self._amounts = {"free": free, "spare": spare, "evicted": evicted}
        self._known: dict[tuple[DemandKey, str], _Most] = {}

    def _most(self, demand_key: DemandKey, kind: str) -> _Most:
        try:
            return self._known[demand_key, kind]
        except KeyError:
            most = self._known[demand_key, kind] = self._measure(demand_key, kind)
            return most

    def _measure(self, demand_key: DemandKey, kind: str) -> _Most:
        (where, resources), amounts, table = demand_key, self._amounts[kind], self._table
        if len(self._names) <= _FEW_HOSTS and not any(table.hosts[name].spec.takes(where) for name in self._names):
            return None
        if not all(resource in amounts for resource in resources):
            return None
        wanted = table.labels.taking(where)[self._rows]
        for resource in resources:
            wanted &= amounts[resource] > 0
        return [int(amounts[resource][wanted].max()) for resource in resources] if wanted.any() else None


def _within(amounts: tuple[int, ...], most: _Most) -> bool:
    return most is not None and all(map(int.__le__, amounts, most))
