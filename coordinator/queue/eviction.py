"""The fewest preemptible requests whose going lets another start.

Plain sums of resources propose victims, and the snapshot judges them. The answer is the least possible unless a bound
below cuts the search short; even then it has no victim that could be spared.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import combinations, islice
from typing import NamedTuple

from coordinator.queue.forecast import fewest_steps, usable_hosts
from scheduler.model.amounts import Amounts
from scheduler.model.requests import RequestRecord, RequestSpec, hosts_of
from scheduler.placement import fit
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.place import PlacementResult, place
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import Counts

_SETS_PER_HOST = 500
_SETS_IN_GREEDY = 50_000
_SETS_IN_SEARCH = 20_000
_TRIALS_IN_SEARCH = 300


class Eviction(NamedTuple):
    victims: list[RequestRecord]
    result: PlacementResult


def fewest_victims(
    snapshot: Snapshot,
    spec: RequestSpec,
    policy_result: PolicyResult,
    reservation_mask: FeasibilityMask,
    preemptible: Iterable[RequestRecord],
) -> Eviction | None:
    """The snapshot is left as it was."""
    lower = [each for each in preemptible if each.spec.priority < spec.priority]
    if not lower:
        return None
    sums = _Sums(
        snapshot, spec, reservation_mask, sorted(lower, key=lambda each: (each.spec.priority, -each.started_at))
    )
    everybody = range(len(sums.victims))
    if not everybody or any(sums.lacking(everybody)):
        return None

    def trial(chosen: Iterable[int]) -> PlacementResult:
        with snapshot.trial():
            for number in chosen:
                snapshot.credit(sums.victims[number])
            return place(snapshot, spec, policy_result, reservation_mask)

    proposed = sums.greedy()
    order = list(dict.fromkeys([*proposed, *sums.by_host_order()]))
    with snapshot.trial():
        steps = [partial(snapshot.credit, sums.victims[number]) for number in order]
        count, grants = fewest_steps(
            snapshot, steps, lambda: place(snapshot, spec, policy_result, reservation_mask).grants
        )
    if not grants:
        return None
    used = set(hosts_of(grants))
    best = [n for n in order[:count] if spec.shares_records or not used.isdisjoint(sums.victims[n].hosts)]
    with snapshot.trial():
        for number in best:
            snapshot.credit(sums.victims[number])
        for number in sorted(best, reverse=True):
            mark = snapshot.mark()
            snapshot.debit(sums.victims[number])
            if place(snapshot, spec, policy_result, reservation_mask).grants:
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
        reservation_mask: FeasibilityMask,
        candidates: Sequence[RequestRecord],
    ) -> None:
        self._table, self._members = snapshot.table, spec.members
        allowed, row_of = usable_hosts(snapshot.table, spec), snapshot.table.row_of
        if reservation_mask.passing is not None:
            allowed &= reservation_mask.passing
        self._possible = [fit.possible(snapshot.table, member) & allowed for member in spec.members]
        self.victims: list[RequestRecord] = []
        self._frees: list[dict[int, Amounts]] = []
        self._on_row: dict[int, list[int]] = {}
        for record in candidates:
            frees: dict[int, Amounts] = {}
            for grant in record.debits:
                if grant.host in row_of and allowed[row := row_of[grant.host]]:
                    amounts = frees.setdefault(row, {})
                    for name, amount in record.spec.members[grant.member].resources.items():
                        amounts[name] = amounts.get(name, 0) + amount * grant.count
            if frees or (spec.shares_records and record.spec.shares_records):
                for row in frees:
                    self._on_row.setdefault(row, []).append(len(self.victims))
                self.victims.append(record)
                self._frees.append(frees)
        self._now = [self._slots_now(index) for index in range(len(spec.members))]
        self._short = [member.count - int(now.sum()) for member, now in zip(spec.members, self._now, strict=True)]

    def lacking(self, chosen: Iterable[int]) -> list[int]:
        """For each member, the instances that still have no room."""
        freed: dict[int, Amounts] = {}
        for number in chosen:
            for row, amounts in self._frees[number].items():
                total = freed.setdefault(row, {})
                for name, amount in amounts.items():
                    total[name] = total.get(name, 0) + amount
        return [
            max(short - sum(self._gain(index, row, amounts) for row, amounts in freed.items()), 0)
            for index, short in enumerate(self._short)
        ]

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

    def _slots_now(self, index: int) -> Counts:
        member = self._members[index]
        slots: Counts = self._possible[index].astype("int64") * member.count
        for name, amount in member.resources.items() if slots.any() else ():
            slots = slots.clip(max=self._table.columns[name].free // amount)
        return slots

    def _gain(self, index: int, row: int, freed: Amounts) -> int:
        if not self._possible[index][row]:
            return 0
        member, columns = self._members[index], self._table.columns
        each = (
            (columns[name].free.item(row) + freed.get(name, 0)) // amount for name, amount in member.resources.items()
        )
        return int(min(member.count, min(each, default=member.count)) - self._now[index].item(row))


def _small_sets(victims: list[int]) -> Iterator[tuple[int, ...]]:
    """Every subset by size, as far as that is cheap; then all of them."""
    subsets = (chosen for size in range(1, len(victims)) for chosen in combinations(victims, size))
    yield from islice(subsets, _SETS_PER_HOST)
    yield tuple(victims)
