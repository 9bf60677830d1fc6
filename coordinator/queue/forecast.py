"""When and where a blocked waiter can start, and what other work may take of that room meanwhile."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np

from coordinator.office.roster import IDLE
from coordinator.queue.running import expected_end
from scheduler import fit, kernel
from scheduler.amounts import Amounts
from scheduler.bars import RESERVED
from scheduler.booking import added
from scheduler.fit import NO_NEEDS, Needs
from scheduler.groups import groups_in
from scheduler.hosts import Usage
from scheduler.labels import Mask
from scheduler.placement.place import place
from scheduler.placement.snapshot import Snapshot
from scheduler.records import Reservation
from scheduler.requests import Grant, RequestRecord, RequestSpec, hosts_of
from scheduler.screening import Screening
from scheduler.shared import Pool, pool_debits, pools_of
from scheduler.table import HostTable

_MOST_STEPS = 4_096  # Requests ended, or hosts emptied, in one forecast.


@dataclass
class Promise:
    reservation: Reservation
    usage: dict[str, Usage]
    """Of the reserved hosts once the waiter has started; and likewise the pools."""
    pools: dict[str, Pool]

    def bars(self, table: HostTable, others: Needs = NO_NEEDS) -> Needs:
        return Needs(further=(*others.further, (RESERVED, ~table.mask_of(self.usage))))

    def hide_hosts(self, scene: Snapshot) -> None:
        """Leave of the reserved hosts only what is free now, and is still free when the waiter has started."""
        for name, then in self.usage.items():
            if host := scene.table.hosts.get(name):
                scene.set_usage(name, _fuller(host.usage, then))

    def hide_pools(self, scene: Snapshot) -> None:
        for name, then in self.pools.items():
            if pool := scene.pools.get(name):
                scene.set_pool(Pool(pool.spec, _larger(pool.used, then.used)))

    def outlasted_by(self, spec: RequestSpec, grants: tuple[Grant, ...]) -> None:
        for grant in grants:
            if grant.host in self.usage:
                self.usage[grant.host] = added(self.usage[grant.host], spec.members[grant.member], grant, 1, False)
        for name, amounts in pool_debits(spec, grants).items():
            if pool := self.pools.get(name):
                self.pools[name] = Pool(pool.spec, dict(Counter(pool.used) + Counter(amounts)))


def forecast(
    scene: Snapshot,
    spec: RequestSpec,
    screening: Screening,
    ending: Iterable[RequestRecord],
    now: float,
    bars: Needs = NO_NEEDS,
) -> Promise | None:
    """None if it would not fit even after waiting."""
    usable = usable_hosts(scene.table, spec)
    if not usable.any():
        return None
    row_of = scene.table.row_of

    def grants() -> tuple[Grant, ...]:
        return place(scene, spec, screening, bars).grants

    def bears(record: RequestRecord) -> bool:
        shares = spec.shares_records and record.spec.shares_records
        return shares or any(each.host in row_of and usable[row_of[each.host]] for each in record.grants)

    ends = sorted(((expected_end(each, now), each) for each in ending if bears(each)), key=lambda pair: pair[0])
    with scene.trial():
        steps, found = fewest_steps(scene, [partial(scene.credit, each) for _, each in ends[:_MOST_STEPS]], grants)
        if found:
            starts_at = ends[steps - 1][0] if steps else now
            for _, record in (pair for pair in ends[steps:_MOST_STEPS] if pair[0] <= starts_at):
                scene.credit(record)
            return _promise(scene, spec, found, starts_at)
    with scene.trial():
        for pool in scene.surroundings(spec).pools if any(member.shared for member in spec.members) else ():
            scene.set_pool(Pool(pool.spec))
        mark = scene.mark()
        emptiest = [partial(scene.set_usage, name, IDLE) for name in _emptiest(scene.table, spec, usable)]
        _, found = fewest_steps(scene, emptiest, grants)
        if not found and (groups := groups_in(spec)):  # Then it waits for its groups' requests to end too.
            scene.undo(mark)
            for key in groups:
                scene.drop_group(key)
            found = grants() or fewest_steps(scene, emptiest, grants)[1]
    with scene.trial():
        return _promise(scene, spec, found, math.inf) if found else None


def usable_hosts(table: HostTable, spec: RequestSpec) -> Mask:
    """The ready hosts that some instance would fit if they were empty."""
    usable: Mask = table.ready & np.any([fit.possible(table, member) for member in spec.members], axis=0)
    return usable


def fewest_steps(
    scene: Snapshot, steps: Sequence[Callable[[], object]], grants: Callable[[], tuple[Grant, ...]]
) -> tuple[int, tuple[Grant, ...]]:
    """How many of the steps it takes until there are grants, and those. The steps are left taken."""
    marks = [scene.mark()]

    def go_to(count: int) -> None:
        del marks[count + 1 :]
        scene.undo(marks[-1])
        while len(marks) <= count:
            steps[len(marks) - 1]()
            marks.append(scene.mark())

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


def _promise(scene: Snapshot, spec: RequestSpec, grants: tuple[Grant, ...], starts_at: float) -> Promise:
    scene.book(spec, grants, 1)
    hosts, pools = sorted(hosts_of(grants)), pools_of(grants)
    return Promise(
        Reservation(spec.key, spec.priority, starts_at, tuple(hosts), tuple(pools)),
        {name: scene.table.hosts[name].usage for name in hosts},
        {name: scene.pools[name] for name in pools},
    )


def _larger(one: Amounts, other: Amounts) -> Amounts:
    return {name: max(one.get(name, 0), other.get(name, 0)) for name in one | other}


def _fuller(now: Usage, then: Usage) -> Usage:
    def larger(counters: str) -> tuple[int, ...]:
        return tuple(map(max, zip_longest(getattr(now, counters), getattr(then, counters), fillvalue=0)))

    by_number = map(larger, ("device_shares", "device_memory", "cell_cpu", "cell_memory"))
    return Usage(now.revision, now.instances, now.wide_grants, _larger(now.amounts, then.amounts), *by_number)
