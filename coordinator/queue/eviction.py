"""The choice of victims: the lowest highest priority, the fewest, the least cost to them, and the request's wishes.

Plain sums of resources propose victims, and the snapshot judges them. The answer is the least possible unless a bound
below cuts the search short; even then it has no victim that could be spared.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, islice
from typing import NamedTuple

import numpy as np

from coordinator.queue.forecast import fewest_steps, usable_hosts
from coordinator.queue.preemptible import ENDS, INSTANCES, Candidates, holdings, of_pools
from scheduler.model.amounts import Amounts
from scheduler.model.requests import Constraint, Member, RequestRecord, RequestSpec, hosts_of
from scheduler.model.topology import domains_at, labels_in, path_of
from scheduler.placement import fit
from scheduler.placement.admission import admitted
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.gangs import confinements
from scheduler.placement.place import PlacementResult, place
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import Counts, HostTable, Mask

_SETS_PER_HOST = 500
_SETS_IN_GREEDY = 10_000
_SETS_IN_SEARCH = 5_000
_TRIALS_IN_SEARCH = 300
_HOSTS_VISITED = 300
_HOSTS_COMPARED = 16  # Of those that take equally few victims.
_SHORTLIST = 64  # Hosts for each member of a set, beyond one for each instance.


class Eviction(NamedTuple):
    victims: list[RequestRecord]
    result: PlacementResult


def fewest_victims(
    snapshot: Snapshot,
    spec: RequestSpec,
    policy_result: PolicyResult,
    base_mask: FeasibilityMask,
    candidates: Candidates,
    now: float,
) -> Eviction | None:
    """From among these candidates. The snapshot is left as it was."""
    if not len(candidates.entries):
        return None
    choice = _Choice(snapshot, spec, policy_result, base_mask, now)
    if not choice.may_suffice(candidates):
        return None
    levels = np.unique(candidates.priorities).tolist()

    def up_to(at: int) -> Candidates:
        return candidates.only(candidates.priorities <= levels[at])

    low = bisect.bisect_left(range(len(levels) - 1), True, key=lambda at: choice.may_suffice(up_to(at)))
    high = len(levels) - 1
    if (best := choice.among(up_to(low))) or low == high:
        return best
    best = choice.among(candidates)  # The sums were too hopeful.
    while best and high - low > 1:
        middle = (low + high) // 2
        if found := choice.among(up_to(middle)):
            best, high = found, middle
        else:
            low = middle
    return best


class _Choice:
    """One request's search for victims, on whole columns as far as they go."""

    def __init__(
        self,
        snapshot: Snapshot,
        spec: RequestSpec,
        policy_result: PolicyResult,
        base_mask: FeasibilityMask,
        now: float,
    ) -> None:
        self._snapshot, self._table, self._now = snapshot, snapshot.table, now
        self._spec, self._policy_result, self._base_mask = spec, policy_result, base_mask
        passing = admitted(snapshot.table, spec, base_mask.passing)
        allowed = snapshot.table.ready if passing is None else snapshot.table.ready & passing
        self._possible = [fit.possible(snapshot.table, member) & allowed for member in spec.members]

    def may_suffice(self, candidates: Candidates) -> bool:
        """Whether it might fit if they all went: by its pools, each member alone, and all at the smallest's size."""
        spec, members = self._spec, self._spec.members
        for resource in {name for member in members for name in member.shared}:
            free = sum(max(pool.free(resource), 0) for pool in self._snapshot.pools_for(spec).values())
            wanted = sum(member.shared.get(resource, 0) * member.count for member in members)
            if free + int(candidates.amounts(of_pools(resource)).sum()) < wanted:
                return False
        alone = ([index] for index in range(len(members)))
        parts = chain(alone, [list(range(len(members)))] if len(members) > 1 else [])
        return all(self._may_hold(part, candidates) for part in parts)

    def among(self, candidates: Candidates) -> Eviction | None:
        best = self._fewest(candidates)
        rule = next((rule for rule in self._spec.constraints if rule.counts_domains), None)
        return self._tightest(best, rule, candidates) if best and rule else best

    def _tightest(self, best: Eviction, rule: Constraint, candidates: Candidates) -> Eviction:
        """Search again within few domains, and take victims there if they are no more and cost no more."""
        spec, table, costs = self._spec, self._table, candidates.costs(self._now)
        bound = spec.sides(rule)[0]

        def entries(victims: Sequence[RequestRecord]) -> dict[str, int]:
            keys, hosts = {each.spec.key for each in victims}, (name for each in victims for name in each.hosts)
            there = np.flatnonzero(table.mask_of(hosts)[candidates.rows]).tolist()
            return {key: at for at in there if (key := candidates.record(at).spec.key) in keys}

        def rank(eviction: Eviction) -> tuple[int, ...]:
            hosts = (grant.host for grant in eviction.result.grants if grant.member in bound)
            paths = [path_of(rule, name, labels_in(table.hosts)) for name in hosts]
            used = (len(domains_at(paths, depth)) for depth in range(len(rule.levels)))
            cost = int(costs[list(entries(eviction.victims).values())].sum())
            return len(eviction.victims), cost, paths.count(()), *used

        if not (taken := list(entries(best.victims).values())):
            return best
        index = max(bound, key=lambda each: spec.members[each].count)
        cheap = candidates.only(costs <= costs[taken].max())
        now, then = self._slots([index], cheap.only(cheap.rows < 0)), self._slots([index], cheap)
        victims_each = cheap.by_host(np.ones_like(cheap.rows)) / (then - now).clip(min=1)
        room = np.where(victims_each <= victims_each[candidates.rows[taken]].max(), then, now)
        for hosts in confinements(table, spec, rule, index, room, now > 0):
            mask = replace(self._base_mask, further=(*self._base_mask.further, ("domain", hosts)))
            within = _Choice(self._snapshot, spec, self._policy_result, mask, self._now)
            best = min(best, within._fewest(cheap) or best, key=rank)
        return best

    def _fewest(self, candidates: Candidates) -> Eviction | None:
        spec, indices = self._spec, range(len(self._spec.members))
        useful = np.any([self._slots([index], candidates) > 0 for index in indices], axis=0)[candidates.rows]
        candidates = candidates.only(useful | (spec.shares_records & (candidates.field("shares_records") > 0)))
        if spec.instances == 1 and not (spec.constraints or spec.shares_records) and self._policy_result.empty:
            return self._for_one(candidates)
        if (shortlisted := self._shortlisted(candidates)).all():
            return self._for_set(candidates)
        if eviction := self._for_set(candidates.only(shortlisted)):
            return eviction
        everybody = {record.spec.key: record for record in map(candidates.record, range(len(candidates.rows)))}
        return self._for_set(candidates) if self._without(everybody.values()).grants else None

    def _without(self, victims: Iterable[RequestRecord]) -> PlacementResult:
        with self._snapshot.trial():
            for victim in victims:
                self._snapshot.credit(victim)
            return place(self._snapshot, self._spec, self._policy_result, self._base_mask)

    def _slots(self, part: Sequence[int], gone: Candidates) -> Counts:
        """For each host, the most instances of these members that it could hold."""
        members = [self._spec.members[index] for index in part]
        hosts = [self._possible[index] for index in part]
        if self._table.exclusive_rows or any(each.exclusive for each in members):
            staying = self._table.instances - gone.by_host(gone.amounts(INSTANCES))
            hosts = [own & fit.may_join(self._table, each, staying) for own, each in zip(hosts, members, strict=True)]
        most = 1 if all(each.exclusive for each in members) else sum(each.count for each in members)
        slots: Counts = np.any(hosts, axis=0) * most
        for name in members[0].resources if slots.any() else ():
            if (amount := min(each.resources.get(name, 0) for each in members)) and name in self._table.columns:
                room = self._table.columns[name].free + gone.by_host(gone.amounts(name))
                np.minimum(slots, room // amount, out=slots)
        return slots

    def _rules_over(self, part: Sequence[int]) -> Iterator[Constraint]:
        """The hard constraints that count all instances of these members together."""
        hard = (rule for rule in self._spec.constraints if not (rule.soft or rule.between))
        return (rule for rule in hard if set(part) <= set(self._spec.sides(rule)[0]))

    def _may_hold(self, part: Sequence[int], gone: Candidates) -> bool:
        slots = self._slots(part, gone)
        most = int(slots.sum())
        for rule in (rule for rule in self._rules_over(part) if rule.type != "spread"):
            by_value = np.bincount(self._table.labels.codes(rule.by), slots)[1:]
            held = by_value.max(initial=0) if rule.type == "together" else by_value.clip(max=rule.limit).sum()
            most = min(most, int((by_value // rule.size * rule.size).sum() if rule.size else held))
        return most >= sum(self._spec.members[index].count for index in part)

    def _least_victims(self, member: Member, candidates: Candidates) -> Counts:
        """For each host, a lower bound on the victims that one instance takes."""
        columns, least = self._table.columns, np.ones(len(self._table.names), np.int64)
        if member.exclusive:
            return candidates.by_host(np.ones_like(candidates.rows))
        for name, amount in member.resources.items():
            if ((short := amount - columns[name].free)[candidates.rows] > 0).any():
                np.maximum(least, candidates.fewest_to_free(name, short), out=least)
        return least

    def _shortlisted(self, candidates: Candidates) -> Mask:
        """The candidates on the hosts that take the fewest for an instance, and those that stand on several hosts."""
        hosts, on_host = np.zeros_like(self._table.ready), candidates.by_host(np.ones_like(candidates.rows))
        if np.count_nonzero(on_host) <= _SHORTLIST:
            return np.ones(len(candidates.rows), np.bool_)
        mean_costs = candidates.by_host(candidates.costs(self._now)) / on_host.clip(min=1)
        for index, member in enumerate(self._spec.members):
            slots = self._slots([index], candidates)
            rows = np.flatnonzero(slots * on_host)
            if not len(rows):
                continue
            each = np.minimum(self._least_victims(member, candidates)[rows], on_host[rows] / slots[rows])
            rows = rows[np.lexsort((_missed_wishes(self._table, member)[rows], mean_costs[rows], each))]
            for rule in self._rules_over([index]):
                rows = _suiting(rule, self._table, rows, slots, member.count)
            hosts[rows[: member.count + _SHORTLIST]] = True
        shortlisted: Mask = hosts[candidates.rows] | (candidates.field("hosts") > 1)
        return shortlisted

    def _for_one(self, candidates: Candidates) -> Eviction | None:
        """One instance takes victims on one host. Hosts are visited by a lower bound, until none can do better."""
        table, member, costs = self._table, self._spec.members[0], candidates.costs(self._now)
        least, missed = self._least_victims(member, candidates), _missed_wishes(table, member)
        # A host's cheapest victims: all but those that cost 0 cost at least 1, and so on.
        least_cost = np.sum([(least - candidates.by_host(costs <= cost)).clip(min=0) for cost in range(ENDS)], axis=0)
        lowest, latest = np.full(len(least), candidates.priorities.max(initial=0)), np.zeros(len(least))
        np.minimum.at(lowest, candidates.rows, candidates.priorities)
        np.maximum.at(latest, candidates.rows, candidates.field("started_at"))
        rows = np.flatnonzero(np.bincount(candidates.rows))
        rows = rows[np.lexsort((-latest[rows], lowest[rows], missed[rows], least_cost[rows], least[rows]))]
        best: tuple[tuple[int, int, int], list[RequestRecord]] | None = None
        compared = 0
        for row in rows[:_HOSTS_VISITED]:
            compared += best is not None and best[0][0] == least[row]
            if best and (compared > _HOSTS_COMPARED or best[0] <= (least[row], least_cost[row], missed[row])):
                break
            here = [(costs.item(at), candidates.record(at)) for at in np.flatnonzero(candidates.rows == row).tolist()]
            if chosen := self._on_host(int(row), sorted(here, key=_cheapest_first), least.item(row)):
                rank = len(chosen), sum(cost for cost, _ in chosen), missed.item(row)
                if best is None or rank < best[0]:
                    best = rank, [record for _, record in chosen]
        if best is None:
            return self._for_set(candidates) if len(rows) > _HOSTS_VISITED else None
        result = self._without(best[1])
        return Eviction(best[1], result) if result.grants else None

    def _on_host(self, row: int, here: list["_Priced"], least: int) -> list["_Priced"]:
        """The fewest of these, and then the cheapest, that make room for the instance. Empty if none do."""
        snapshot, table, member = self._snapshot, self._table, self._spec.members[0]
        frees = [holdings(record)[table.names[row]] for _, record in here]
        short = {name: amount - table.columns[name].free.item(row) for name, amount in member.resources.items()}

        def suffices(chosen: Sequence[int]) -> bool:
            if any(sum(frees[at].get(name, 0) for at in chosen) < amount for name, amount in short.items()):
                return False
            with snapshot.trial():
                for at in chosen:
                    snapshot.credit(here[at][1])
                return bool(fit.fitting(table, member)[row])

        everybody = range(len(here))
        if (member.device_need or member.cells) and not suffices(everybody):
            return []
        for size in range(least, len(here) + 1):
            sets = list(islice(combinations(everybody, size), _SETS_PER_HOST))
            sets.sort(key=lambda chosen: sum(here[at][0] for at in chosen))
            if found := next(filter(suffices, sets), None):
                return [here[at] for at in found]
            if len(sets) == _SETS_PER_HOST:
                break
        # Too many to try every set: take the largest until they suffice, and spare whoever can be.
        lacking = [name for name, amount in short.items() if amount > 0]
        largest = sorted(
            everybody, key=lambda at: -sum(min(frees[at].get(name, 0) / short[name], 1) for name in lacking)
        )
        kept = largest[: bisect.bisect_left(range(len(here)), True, key=lambda size: suffices(largest[:size]))]
        if not suffices(kept):
            return []
        for spared in sorted(kept, reverse=True):
            if suffices(rest := [at for at in kept if at != spared]):
                kept = rest
        return [here[at] for at in kept]

    def _for_set(self, candidates: Candidates) -> Eviction | None:
        missed = np.min([_missed_wishes(self._table, member) for member in self._spec.members], axis=0)
        youth, costs = -candidates.field("started_at"), candidates.costs(self._now)
        order = np.lexsort((youth, candidates.priorities, missed[candidates.rows], costs))
        records = {record.spec.key: record for record in map(candidates.record, order.tolist())}
        return _search(self._snapshot, self._spec, self._policy_result, self._base_mask, list(records.values()))


_Priced = tuple[int, RequestRecord]
"""A candidate, after what its eviction would cost it."""


def _cheapest_first(priced: _Priced) -> tuple[float, ...]:
    return priced[0], priced[1].spec.priority, -priced[1].started_at


def _suiting(rule: Constraint, table: HostTable, rows: Counts, slots: Counts, count: int) -> Counts:
    """Hosts in order of merit, put by value for `together`, and else with the best of each value first."""
    codes = table.labels.codes(rule.by)
    values = codes[rows]
    by_value = np.argsort(values, kind="stable")
    first = np.searchsorted(values[by_value], values)
    if rule.type == "together":
        too_small = np.bincount(codes, slots)[values] < (rule.size or count)
        return rows[np.lexsort((by_value[first], too_small))]
    return rows[np.argsort(np.argsort(by_value) - first, kind="stable")]


def _missed_wishes(table: HostTable, member: Member) -> Counts:
    """By host. As in a placement, a term of `prefer` outweighs the image."""
    missed = np.zeros(len(table.names), np.int64)
    for term in member.prefer:
        missed += 2 * ~table.labels.matching((term,))
    if member.image:
        missed += ~table.labels.having_image(member.image)
    return missed


def _search(
    snapshot: Snapshot,
    spec: RequestSpec,
    policy_result: PolicyResult,
    base_mask: FeasibilityMask,
    candidates: Sequence[RequestRecord],
) -> Eviction | None:
    """For any request. Of equally few victims it prefers the earlier candidates."""
    sums = _Sums(snapshot, spec, base_mask, candidates)
    everybody = range(len(sums.victims))
    if not everybody or any(sums.lacking(everybody)):
        return None

    def trial(chosen: Iterable[int]) -> PlacementResult:
        with snapshot.trial():
            for number in chosen:
                snapshot.credit(sums.victims[number])
            return place(snapshot, spec, policy_result, base_mask)

    proposed = sums.greedy()
    order = list(dict.fromkeys([*proposed, *sums.by_host_order()]))
    with snapshot.trial():
        steps = [partial(snapshot.credit, sums.victims[number]) for number in order]
        count, grants = fewest_steps(
            snapshot, steps, lambda: place(snapshot, spec, policy_result, base_mask, reasons=False).grants
        )
    if not grants:
        return None
    used = set(hosts_of(grants))
    best = [n for n in order[:count] if spec.shares_records or not used.isdisjoint(sums.victims[n].hosts)]
    with snapshot.trial():
        for number in best:
            snapshot.credit(sums.victims[number])
        needed = sums.indispensable(best)
        for number in sorted(set(best) - needed, reverse=True):
            mark = snapshot.mark()
            snapshot.debit(sums.victims[number])
            if place(snapshot, spec, policy_result, base_mask, reasons=False).grants:
                best.remove(number)
            else:
                snapshot.undo(mark)
    smaller = (chosen for size in range(1, len(best)) for chosen in combinations(everybody, size))
    hopeful = (chosen for chosen in islice(smaller, _SETS_IN_SEARCH) if not any(sums.lacking(chosen)))
    for chosen in (*islice(hopeful, _TRIALS_IN_SEARCH), best, order[:count]):
        if (result := trial(chosen)).grants:
            return Eviction([sums.victims[number] for number in chosen], result)
    return None


class _Sums:
    """How many instances of each member fit, by resources alone, if some victims go. It never says too few."""

    def __init__(
        self,
        snapshot: Snapshot,
        spec: RequestSpec,
        base_mask: FeasibilityMask,
        candidates: Sequence[RequestRecord],
    ) -> None:
        self._table, self._members = snapshot.table, spec.members
        allowed, row_of = usable_hosts(snapshot.table, spec), snapshot.table.row_of
        if base_mask.passing is not None:
            allowed &= base_mask.passing
        self._possible = [fit.possible(snapshot.table, member) & allowed for member in spec.members]
        self.victims: list[RequestRecord] = []
        self._frees: list[dict[int, Amounts]] = []
        self._on_row: dict[int, list[int]] = {}
        for record in candidates:
            held = holdings(record).items()
            frees = {row_of[host]: amounts for host, amounts in held if host in row_of and allowed[row_of[host]]}
            if frees or (spec.shares_records and record.spec.shares_records):
                for row in frees:
                    self._on_row.setdefault(row, []).append(len(self.victims))
                self.victims.append(record)
                self._frees.append(frees)
        self._now = [self._slots_now(index) for index in range(len(spec.members))]
        self._short = [member.count - int(now.sum()) for member, now in zip(spec.members, self._now, strict=True)]

    def lacking(self, chosen: Iterable[int]) -> list[int]:
        """For each member, the instances that still have no room."""
        freed = self._freed(chosen)
        return [
            max(short - sum(self._gain(index, row, amounts) for row, amounts in freed.items()), 0)
            for index, short in enumerate(self._short)
        ]

    def indispensable(self, chosen: Sequence[int]) -> set[int]:
        """Those without whom the others make too little room."""
        freed, needed = self._freed(chosen), set[int]()
        for index, short in enumerate(self._short):
            gains = {row: self._gain(index, row, amounts) for row, amounts in freed.items()}
            spare = sum(gains.values()) - short
            for number in chosen:
                lost = 0
                for row, own in self._frees[number].items():
                    rest = {name: amount - own.get(name, 0) for name, amount in freed[row].items()}
                    lost += gains[row] - self._gain(index, row, rest)
                if lost > spare:
                    needed.add(number)
        return needed

    def greedy(self) -> list[int]:
        """Victims in the order of the room that they make each, alone or with a few on the same host."""
        before, options, budget = sum(self.lacking(())), [], _SETS_IN_GREEDY
        for victims in self._on_row.values() if before else ():
            for chosen in _small_sets(victims):
                budget -= 1
                if gain := before - sum(self.lacking(chosen)):
                    options.append((len(chosen) / gain, max(chosen), chosen))
                    if gain == before or len(chosen) > 1:
                        break
            if budget < 0:
                break
        return list(dict.fromkeys(number for *_, chosen in sorted(options) for number in chosen))

    def by_host_order(self) -> list[int]:
        return [*(number for victims in self._on_row.values() for number in victims), *range(len(self.victims))]

    def _freed(self, chosen: Iterable[int]) -> dict[int, Amounts]:
        freed: dict[int, Amounts] = {}
        for number in chosen:
            for row, amounts in self._frees[number].items():
                total = freed.setdefault(row, {})
                for name, amount in amounts.items():
                    total[name] = total.get(name, 0) + amount
        return freed

    def _slots_now(self, index: int) -> Counts:
        member = self._members[index]
        hosts = self._possible[index] & fit.may_join(self._table, member, self._table.instances)
        slots: Counts = hosts.astype("int64") * (1 if member.exclusive else member.count)
        for name, amount in member.resources.items() if slots.any() else ():
            slots = slots.clip(max=self._table.columns[name].free // amount)
        return slots

    def _gain(self, index: int, row: int, freed: Amounts) -> int:
        if not self._possible[index][row]:
            return 0
        member, columns = self._members[index], self._table.columns
        alone = member.exclusive or row in self._table.exclusive_rows
        if alone and freed.get(INSTANCES, 0) < self._table.instances[row]:
            return 0
        each = (
            (columns[name].free.item(row) + freed.get(name, 0)) // amount for name, amount in member.resources.items()
        )
        most = 1 if member.exclusive else member.count
        return int(min(most, min(each, default=most)) - self._now[index].item(row))


def _small_sets(victims: list[int]) -> Iterator[tuple[int, ...]]:
    """Every subset by size, as far as that is cheap; then all of them."""
    subsets = (chosen for size in range(1, len(victims)) for chosen in combinations(victims, size))
    yield from islice(subsets, _SETS_PER_HOST)
    yield tuple(victims)
