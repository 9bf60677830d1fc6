"""Move planners: empty a host, free whole hosts, or make room for a blocked request.

An instance that fits nowhere may move once smaller ones have moved out of its way.

Freeing whole hosts takes the cheapest first, and never moves work onto an empty host.

A host is first priced by its instances. If one of them has nowhere to go, it is tried again later with others making
way, at the price that this turns out to have.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby

import numpy as np
from msgspec import structs

from coordinator.moves.groups import relocate_group, together_groups
from coordinator.moves.plans import MovePlan, MoveStep, Stuck
from coordinator.moves.subrequest import with_companions
from coordinator.moves.target_finder import WISH
from coordinator.moves.trial import (
    MoveTrial,
    Opening,
    OutOfBudget,
    Resident,
    fewest,
    likeliest_hosts,
    openings,
    rows_by_name,
    without,
)
from scheduler.model.booking import book
from scheduler.model.errors import NoFit, NoRoom, Refusal, Undecided
from scheduler.model.hosts import DRAINING, NUMA, Host
from scheduler.model.instances import Instance, grants_by_instance, held_grants
from scheduler.model.requests import Grant, RequestRecord, RequestSpec
from scheduler.model.selectors import Selector
from scheduler.placement import fit
from scheduler.placement.table import Counts, HostTable, Mask

_DRAIN_ORDERS = 4


async def relocate(trial: MoveTrial, key: str, moving: Sequence[Instance], allowed: Mask) -> Refusal | None:
    """Move as many of these as can be: all in one step; or with those tied to them; or a few at a time, which needs
    less spare room in pools. Returns why some stay."""
    refusal = await trial.try_move(key, moving, allowed)
    if refusal is None:
        return None
    companions = with_companions(trial.record(key), moving)
    if len(companions) > len(moving) and await trial.try_move(key, companions, allowed) is None:
        return None
    before = held_grants(trial.record(key))
    if await relocate_group(trial, key, allowed):
        places = held_grants(trial.record(key))
        left = [each for each in moving if places[each].host == before[each].host]
        return await trial.try_move(key, left, allowed) if left else None
    if len(moving) <= 1:
        return refusal
    last = None
    for _, same_member in groupby(moving, key=lambda instance: instance[0]):
        waiting = list(same_member)
        size = min(len(waiting), len(moving) - 1)
        while waiting and size:
            if refusal := await trial.try_move(key, waiting[:size], allowed):
                size //= 2
            else:
                del waiting[:size]
        last = refusal if waiting else last
    return last


async def evacuate(trial: MoveTrial, host: str, allowed: Mask, orders: int) -> dict[str, Refusal]:
    """Why requests stay, by key. The largest go first; in each further order, those that found no room before."""
    keys = [record.spec.key for record in sorted(trial.on_host(host), key=lambda each: -_largest(trial, each, host))]
    start = trial.mark()
    best: tuple[int, list[str]] | None = None
    for _ in range(orders):
        stuck = await _in_order(trial, host, keys, allowed)
        left, tried = trial.table.hosts[host].usage.instances, keys
        keys = [*stuck, *(key for key in keys if key not in stuck)]
        if best is None or left < best[0]:
            best = left, tried
        if keys == tried or orders == 1:
            if left == best[0]:
                return stuck
            break
        trial.rewind(start)
    assert best
    trial.rewind(start)
    return await _in_order(trial, host, best[1], allowed)


async def plan_drain(trial: MoveTrial, hosts: Sequence[str]) -> MovePlan:
    trial.may_follow_group = lambda _spec: True
    for host in hosts:
        trial.assume_state(host, DRAINING)
    for host in hosts:
        _take_up_moves(trial, host)
    stuck: dict[str, dict[str, Refusal]] = {}
    with suppress(OutOfBudget):
        for host in hosts:
            stuck[host] = await evacuate(trial, host, trial.table.present, _DRAIN_ORDERS)
    late = Undecided("the time for planning ran out; plan again after these steps")
    staying = [
        stuck_on(record, host, stuck.get(host, {}).get(record.spec.key, late))
        for host in hosts
        for record in trial.on_host(host)
    ]
    used = {each.host for each in staying}
    return MovePlan(trial.steps(), staying, [host for host in hosts if host not in used], len(stuck) < len(hosts))


def _take_up_moves(trial: MoveTrial, host: str) -> None:
    """Those under way from this host, and those of their `together` groups."""
    for record in trial.on_host(host):
        places = grants_by_instance(record.grants)
        if any(places[move.member, move.index].host == host for move in record.moves):
            mates = [each for group in together_groups(record.spec) for each in trial.in_group(group)]
            for each in record, *mates:
                if trial.record(each.spec.key).moves:
                    trial.assume_confirmed(each.spec.key)


def instances_on(record: RequestRecord, hosts: Sequence[str]) -> list[Instance]:
    named = frozenset(hosts)
    return sorted(instance for instance, grant in held_grants(record).items() if grant.host in named)


async def _in_order(trial: MoveTrial, host: str, keys: Sequence[str], allowed: Mask) -> dict[str, Refusal]:
    stuck = {}
    for key in keys:
        moving = instances_on(trial.record(key), [host])  # It may have left with its group.
        if (moving or trial.record(key).moves) and (refusal := await relocate(trial, key, moving, allowed)):
            stuck[key] = refusal
    return stuck


def _largest(trial: MoveTrial, record: RequestRecord, host: str) -> float:
    members = [record.spec.members[grant.member] for grant in record.debits if grant.host == host]
    return max((trial.size(member.resources, host) for member in members), default=0.0)


def stuck_on(record: RequestRecord, host: str, refusal: Refusal) -> Stuck:
    instances = sum(grant.count for grant in record.debits if grant.host == host)
    reasons = refusal.facts.get("reasons", {})
    return Stuck(record.spec.tenant, record.spec.id, host, instances, refusal.code, refusal.detail, reasons)


_HOSTS_LOOKED_AT = 30
_OPENINGS_TRIED = 8


async def move_by_making_way(trial: MoveTrial, keys: Sequence[str], host: str, allowed: Mask) -> bool:
    """Whether all instances of these requests have left the host. If not, the caller rewinds."""
    for key in keys:
        for instance in instances_on(trial.record(key), [host]):
            if await trial.try_move(key, [instance], allowed) and not await _make_way(trial, key, instance, allowed):
                return False
    return True


async def _make_way(trial: MoveTrial, key: str, instance: Instance, allowed: Mask) -> bool:
    table, start = trial.table, trial.mark()
    member = structs.replace(trial.record(key).spec.members[instance[0]], count=1)
    found: list[Opening] = []
    for name in likeliest_hosts(table, member, allowed & fit.possible(table, member), _HOSTS_LOOKED_AT):
        await trial.pause()
        found += openings(table.hosts[name], trial.movable(name), member)
    for opening in sorted(found, key=lambda each: each.price)[:_OPENINGS_TRIED]:
        there = table.mask_of([opening.host])
        for leaver in opening.leavers:
            if await trial.try_move(leaver.key, [leaver.instance], allowed & ~there):
                break
        else:
            if await trial.try_move(key, [instance], there) is None:
                return True
        trial.rewind(start)
    return False


_ORDERS = 2


async def plan_freeing(trial: MoveTrial, where: Selector, most_hosts: int | None, most_moves: int) -> MovePlan:
    table = trial.table
    in_use = table.ready & (table.instances > 0)
    candidates = _cheapest_first(table, in_use & table.labels.matching(where))
    hopeful = np.ones(len(candidates), np.bool_)
    line = [(int(table.instances[row]), False, place) for place, row in enumerate(candidates.tolist())]
    received = np.zeros_like(in_use)
    freed: list[str] = []
    while line and len(freed) < (most_hosts or len(table.hosts)):
        price, making_way, place = heapq.heappop(line)
        row, before, start = int(candidates[place]), trial.moved, trial.mark()
        if before + price > most_moves:
            break
        hopeful[place] = False
        if received[row] or not in_use[row]:
            continue
        following = np.concatenate([[row], candidates[hopeful & ~received[candidates] & in_use[candidates]]])
        following = following[: most_hosts and most_hosts - len(freed)]
        spared = following[: _could_be_emptied(table, in_use, following, most_moves - before)]
        try:
            emptied = await _empty(trial, row, in_use, spared, making_way)
        except OutOfBudget:
            trial.rewind(start)
            return MovePlan(trial.steps(), freed=freed, cut_short=True)
        if not emptied or trial.moved - before > price:
            if emptied or not making_way:
                heapq.heappush(line, (max(trial.moved - before, price + 1), making_way or not emptied, place))
            trial.rewind(start)
            continue
        received |= table.mask_of(trial.targets_since(start))
        freed += sorted(table.names[each] for each in np.flatnonzero(in_use & (table.instances == 0)))
        in_use &= table.instances > 0
    if freed or not len(candidates):
        return MovePlan(trial.steps(), freed=freed)
    return MovePlan([], await _obstacles(trial, int(candidates[0]), in_use))


async def _obstacles(trial: MoveTrial, row: int, in_use: Mask) -> list[Stuck]:
    """What keeps the likeliest host from being freed. Nothing does if it only takes too many moves."""
    host, start = trial.table.names[row], trial.mark()
    try:
        stuck = await evacuate(trial, host, in_use & ~trial.table.mask_of([host]), 1)
        return [stuck_on(trial.record(key), host, refusal) for key, refusal in stuck.items()]
    except OutOfBudget:
        return []
    finally:
        trial.rewind(start)


async def _empty(trial: MoveTrial, row: int, in_use: Mask, spared: Counts, making_way: bool) -> bool:
    """Filling the `spared` hosts, which might be emptied next, is the last resort."""
    await trial.pause()
    if not len(spared):  # Not even this host could be.
        return False
    host, start = trial.table.names[row], trial.mark()
    others, preferred = in_use.copy(), in_use.copy()
    others[row] = preferred[row] = preferred[spared] = False
    for allowed in (others,) if len(spared) < 2 else (preferred, others):
        stuck = await evacuate(trial, host, allowed, _ORDERS)
        if not stuck or (making_way and await move_by_making_way(trial, list(stuck), host, allowed)):
            return True
        trial.rewind(start)
    return False


def _cheapest_first(table: HostTable, among: Mask) -> Counts:
    """By instances, and then by the room that they take."""
    rows = rows_by_name(table, among)
    load = np.zeros(len(rows))
    for column in table.columns.values():
        load += (column.capacity - column.free)[rows] / max(int(column.capacity.max()), 1)
    ordered: Counts = rows[np.lexsort([load, table.instances[rows]])]
    return ordered


def _could_be_emptied(table: HostTable, in_use: Mask, rows: Counts, moves: int) -> int:
    """How many of the first rows the others have room for, by totals alone."""
    fits = np.cumsum(table.instances[rows]) <= moves
    for column in table.columns.values():
        fits &= np.cumsum(column.capacity[rows], dtype=float) <= column.free[in_use].sum(dtype=float)
    return int(np.count_nonzero(fits))


_ROUNDS = 24
_HOSTS_FOR_ADMISSION = 500


async def plan_admitting(trial: MoveTrial, spec: RequestSpec, most_moves: int) -> MovePlan:
    """Raises `Undecided` if it finds no plan, and any refusal that moves cannot help."""
    blocked = (await trial.target_finder.find(spec)).refusal
    if blocked is None:
        return MovePlan([])
    if not isinstance(blocked, NoRoom | Undecided):
        raise blocked
    search, cut_short = _Search(trial, spec, most_moves), False
    try:
        await search.run()
    except OutOfBudget:
        cut_short = True
    if search.best is None:
        limit = "in the time given" if cut_short else f"with at most {most_moves} moves"
        limit += " and no wish worsened" * search.kept_a_wish
        raise Undecided(f"no way was found to admit it {limit}; as things stand, {blocked.detail}", **blocked.facts)
    return MovePlan(search.best, cut_short=cut_short)


class _Search:
    """The search for a few moves after which a blocked request fits.

    1. List the openings of the hosts that lack least, the cheapest first.
    2. Find the shortest run of them in which the solver places the request, with all its constraints.
    3. Keep only the leavers that this placement needs, set its room aside, and find them other hosts.

    A leaver that finds none is pinned, and the search starts again. So it does after a success, without those leavers.
    """

    def __init__(self, trial: MoveTrial, spec: RequestSpec, most_moves: int) -> None:
        self.best: list[MoveStep] | None = None
        self.kept_a_wish = False
        self._trial, self._table, self._spec = trial, trial.table, spec
        self._most_moves = most_moves
        self._pinned: set[tuple[str, Instance]] = set()
        self._openings: dict[str, list[tuple[float, Opening]]] = {}
        self._shortages: list[int] = []
        self._suits: dict[str, list[int]] = {}
        """By host, the members that only its residents keep out."""

    async def run(self) -> None:
        trial, spec = self._trial, self._spec
        await self._choose_hosts()
        for host in self._suits:
            await self._list_openings(host)
        for _ in range(_ROUNDS):
            found = await self._cheapest_placement()
            if found is None:
                return
            start = trial.mark()
            leavers = self._needed(*found)
            stuck = await self._clear(found[0], leavers) if len(leavers) <= self._most_moves else None
            if stuck == [] and trial.moved <= self._most_moves and await trial.try_place(spec):
                self.best, self._most_moves = trial.steps(), trial.moved - 1
                if not self._most_moves or (len(spec.members) == 1 and not spec.constraints):
                    return
            trial.rewind(start)
            self._pinned.update((each.key, each.instance) for each in stuck or leavers)
            for host in dict.fromkeys(each.grant.host for each in stuck or leavers):
                await self._list_openings(host)

    async def _choose_hosts(self) -> None:
        table, spec = self._table, self._spec
        masks = await self._trial.target_finder.setting(spec)
        for number, member in enumerate(spec.members):
            feasibility = masks.feasibility(number)
            mask = fit.possible(table, member, feasibility)
            for cause, passing in fit.tests(table, member, feasibility):
                if not cause.startswith("resource:") and cause != NUMA:
                    mask &= passing
            self._shortages.append(max(member.count - fit.tally(table, member, feasibility).slots, 1))
            for name in likeliest_hosts(table, member, mask, _HOSTS_FOR_ADMISSION + member.count):
                self._suits.setdefault(name, []).append(number)

    async def _list_openings(self, name: str) -> None:
        await self._trial.pause()
        host = self._table.hosts[name]
        residents = [each for each in self._trial.movable(name) if (each.key, each.instance) not in self._pinned]
        found = [
            (len(opening.leavers) / min(opening.gain, self._shortages[number]), opening)
            for number in self._suits[name]
            for opening in openings(host, residents, self._spec.members[number])
        ]
        if residents and len(self._spec.members) > 1:  # Several members may need the same host.
            found.append((len(residents), Opening(name, tuple(residents), 0)))
        self._openings[name] = found

    async def _cheapest_placement(self) -> tuple[tuple[Grant, ...], dict[str, list[Resident]]] | None:
        priced = [each for found in self._openings.values() for each in found]
        priced.sort(key=lambda each: (each[0], each[1].price))
        ordered, best = [opening for _, opening in priced], None
        too_few, enough = 0, len(ordered) + 1
        while too_few + 1 < enough:
            count = (too_few + enough) // 2 if best else min(2 * too_few + 1, len(ordered))
            leavers = _by_host(ordered[:count])
            with self._trial.assuming(without(self._table.hosts[name], each) for name, each in leavers.items()):
                grants = await self._trial.try_place(self._spec)
            if grants:
                best, enough = (grants, leavers), count
            else:
                too_few = count
        return best

    def _needed(self, grants: tuple[Grant, ...], leavers: dict[str, list[Resident]]) -> list[Resident]:
        needed = []
        for name, among in leavers.items():
            if own := tuple(grant for grant in grants if grant.host == name):
                demand = Counter[str]()
                for grant in own:
                    resources = self._spec.members[grant.member].resources
                    demand.update({resource: grant.count * amount for resource, amount in resources.items()})
                needed += fewest(self._table.hosts[name], among, demand, partial(_takes, self._spec, own)) or []
        return needed

    async def _clear(self, grants: tuple[Grant, ...], leavers: Sequence[Resident]) -> list[Resident]:
        """Returns the leavers that found no other host."""
        trial, stuck = self._trial, []
        with trial.setting_aside(self._spec, grants):
            by_size = sorted(leavers, key=lambda each: (-each.size, each.key, each.grant.host))
            for (key, host), same in groupby(by_size, key=lambda each: (each.key, each.grant.host)):
                places = grants_by_instance(trial.record(key).grants)  # Some may have left with their companions.
                group = [each for each in same if places[each.instance].host == host]
                moving, allowed = sorted(each.instance for each in group), ~self._table.mask_of([host])
                if group and (refusal := await relocate(trial, key, moving, allowed)):
                    self.kept_a_wish |= WISH in refusal.facts.get("reasons", ())
                    stuck += group
        return stuck


def _by_host(some: Iterable[Opening]) -> dict[str, list[Resident]]:
    leavers: dict[str, dict[Resident, None]] = {}
    for opening in some:
        leavers.setdefault(opening.host, {}).update(dict.fromkeys(opening.leavers))
    return {host: list(residents) for host, residents in leavers.items()}


def _takes(spec: RequestSpec, grants: tuple[Grant, ...], host: Host) -> bool:
    try:
        book({host.name: host}, spec, grants)
    except NoFit:
        return False
    return True
