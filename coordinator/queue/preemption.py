"""Who may be evicted for whom: by priority, to reclaim a guarantee, or to get under a quota. It does no I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count

import numpy as np

from coordinator.queue.eviction import Eviction, fewest_victims
from coordinator.queue.preemptible import Candidates, Preemptible
from coordinator.queue.shares import Shares
from scheduler.model.amounts import Amounts
from scheduler.model.requests import RequestRecord, hosts_of
from scheduler.placement.accounts import Accounts
from scheduler.placement.charges import QUOTA, Headroom
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.guarantees import Exposure, exposure, gives_up_guarantee, may_reclaim
from scheduler.placement.place import place
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import Counts, Mask

_HOSTS_RETRIED = 16  # After so many, a tenant that would lose too much is held to the victims last found.


def choose_victims(
    snapshot: Snapshot,
    shares: Shares,
    waiter: RequestRecord,
    policy_result: PolicyResult,
    mask: FeasibilityMask,
    preemptible: Preemptible,
    evicted: Sequence[RequestRecord],
    now: float,
) -> Eviction | None:
    """`evicted` have already left the snapshot and the shares, which are left as they were."""
    tree, spec = shares.accounts.tree, waiter.spec
    highest = math.inf if shares.may_reclaim(spec) else spec.priority
    candidates = preemptible.below(snapshot.table, highest, evicted)
    if tree.shelters:
        started = candidates.field("started_at")
        until = started + candidates.by_tenant(lambda name: tree.shelters.get(name, 0.0))
        for first, last in shares.gaps:  # What a step of the clock skipped is no run time.
            skipped_from = np.maximum(started, first)
            until = until + np.maximum(last - skipped_from, 0.0) * (until > skipped_from)
        shares.sheltered_until = until[until > now].min(initial=shares.sheltered_until)
        candidates = candidates.only(until <= now)
    if not len(candidates.entries):
        return None
    if not (tree.guaranteed or tree.limited(spec.tenant)):
        return fewest_victims(snapshot, spec, policy_result, mask, candidates, now)
    return _Preemption(snapshot, shares, waiter, policy_result, now).among(candidates, mask)


class _Preemption:
    """One request's search for victims under quotas and guarantees."""

    def __init__(
        self, snapshot: Snapshot, shares: Shares, waiter: RequestRecord, policy_result: PolicyResult, now: float
    ) -> None:
        self._snapshot, self._table, self._now = snapshot, snapshot.table, now
        self._shares, self._accounts, self._tree = shares, shares.accounts, shares.accounts.tree
        self._spec, self._policy_result = waiter.spec, policy_result
        self._was_evicted = bool(waiter.cause) and waiter.spec.preemptible

    def among(self, candidates: Candidates, mask: FeasibilityMask) -> Eviction | None:
        own = candidates.by_tenant(lambda name: name == self._spec.tenant) > 0
        lower = candidates.priorities < self._spec.priority
        for more, hosts in self._attempts():
            exposures = self._exposures(candidates, more)
            reclaimable = ~own & (exposures == Exposure.RECLAIMABLE)
            others = reclaimable | (~own & lower & (exposures == Exposure.BY_PRIORITY))
            narrowed = mask if hosts is None else replace(mask, further=(*mask.further, (QUOTA, hosts)))
            # What it is owed comes back before its tenant gives up any work of its own.
            for ours in (own & False, own & lower) if reclaimable.any() and (own & lower).any() else (own & lower,):
                if eviction := self._search(candidates, others | ours, reclaimable | ours, more, narrowed):
                    return eviction
        return None

    def _attempts(self) -> Iterator[tuple[Amounts, Mask | None]]:
        """What the request would count for, each with the hosts to keep to. Those under a guarantee come first."""
        shares, spec = self._shares, self._spec
        least, most = shares.bounds(spec)
        for more, hosts in shares.confinements(spec):
            if may_reclaim(self._accounts, spec.tenant, more):
                yield more, hosts
        yield least, None
        if most != least and any(self._accounts.excesses(spec.tenant, most)):
            yield most, None

    def _exposures(self, candidates: Candidates, more: Amounts) -> Counts:
        """Judged once for each tenant, shape and set of classes."""
        if not self._tree.guaranteed:
            return np.full(len(candidates.entries), Exposure.BY_PRIORITY)
        shapes = candidates.field("shape")
        kinds = candidates.field("tenant") * (shapes.max() + 1) + shapes
        for where in self._tree.classes.values():
            kinds = 2 * np.unique(kinds, return_inverse=True)[1] + self._table.labels.matching(where)[candidates.rows]
        _, firsts, kinds = np.unique(kinds, return_index=True, return_inverse=True)
        verdicts = [self._exposure(self._accounts, more, candidates.record(at)) for at in firsts.tolist()]
        exposures: Counts = np.array(verdicts)[kinds]
        return exposures

    def _exposure(self, accounts: Accounts, more: Amounts, victim: RequestRecord) -> Exposure:
        return exposure(accounts, self._spec.tenant, more, victim.spec.tenant, self._holds(victim))

    def _search(
        self, candidates: Candidates, allowed: Mask, for_quota: Mask, more: Amounts, mask: FeasibilityMask
    ) -> Eviction | None:
        """Each candidate may go alone. If those found may not go together, look again among fewer."""
        for retries in count():
            relief = self._relief(candidates.only(allowed & for_quota), more) if allowed.any() else None
            eviction = None if relief is None else self._with_room(candidates.only(allowed), relief, mask)
            if eviction is None:
                break
            actual = self._shares.charge(self._spec, eviction.result.grants)
            if not (spared := self._too_many(eviction.victims, actual)):
                return None if self._headroom(eviction.victims).refusal(actual) else eviction
            losers, hosts = {each.spec.tenant for each in spared}, hosts_of(eviction.result.grants)
            barred = candidates.by_tenant(losers.__contains__) > 0
            if len(hosts) == 1 and retries < _HOSTS_RETRIED:
                barred &= self._table.mask_of(hosts)[candidates.rows]
            allowed = allowed & ~(barred & ~candidates.of(eviction.victims)) & ~candidates.of(spared)
        return None

    def _relief(self, candidates: Candidates, more: Amounts) -> list[RequestRecord] | None:
        """The victims that bring the request under its quotas: the lowest priorities, and of those the largest."""
        victims: list[RequestRecord] = []
        while excess := next(self._without(victims).excesses(self._spec.tenant, more), None):
            above, counter, lacking = excess
            inside = candidates.by_tenant(set(self._tree.families[above]).__contains__) > 0
            records = candidates.only(inside & ~candidates.of(victims)).records()
            if not (chosen := _enough([(self._holds(each).get(counter, 0), each) for each in records], lacking)):
                return None
            victims += chosen
        return victims

    def _with_room(self, candidates: Candidates, relief: list[RequestRecord], mask: FeasibilityMask) -> Eviction | None:
        """These victims, and any more that it takes to make room on the hosts."""
        snapshot, spec = self._snapshot, self._spec
        mask = self._headroom(relief).quota_mask(self._table, spec, mask)
        with snapshot.trial():
            for victim in relief:
                snapshot.credit(victim)
            if relief and (result := place(snapshot, spec, self._policy_result, mask)).grants:
                return Eviction(relief, result)
            rest = candidates.only(~candidates.of(relief)) if relief else candidates
            eviction = fewest_victims(snapshot, spec, self._policy_result, mask, rest, self._now)
        if eviction is None:
            return None
        victims, grants = [*relief, *eviction.victims], eviction.result.grants
        for victim in relief:  # Those who make the room may relieve the quota too.
            without = [each for each in victims if each is not victim]
            in_the_way = spec.shares_records or not set(victim.hosts).isdisjoint(hosts_of(grants))
            if not (in_the_way or self._headroom(without).refusal(self._shares.charge(spec, grants))):
                victims = without
        return Eviction(victims, eviction.result)

    def _too_many(self, victims: Sequence[RequestRecord], more: Amounts) -> list[RequestRecord]:
        """Those to spare, so that each of the rest may still be evicted once all the others have gone."""
        kept, spared = list[RequestRecord](), list[RequestRecord]()
        if not self._tree.guaranteed or self._may_all_go(victims, more):
            return spared
        for victim in sorted(victims, key=lambda each: [-self._holds(each).get(n, 0) for n in self._tree.guaranteed]):
            (kept if self._may_all_go([*kept, victim], more) else spared).append(victim)
        return spared

    def _may_all_go(self, victims: Sequence[RequestRecord], more: Amounts) -> bool:
        after = self._without(victims)
        kinds = {(each.spec.tenant, each.spec.priority, *self._holds(each).items()): each for each in victims}
        for victim in kinds.values():
            ours, theirs, holds = self._spec.tenant, victim.spec.tenant, self._holds(victim)
            if self._was_evicted and gives_up_guarantee(after, ours, more, theirs, holds):
                return False
            needed = Exposure.BY_PRIORITY if victim.spec.priority < self._spec.priority else Exposure.RECLAIMABLE
            if theirs != ours and self._exposure(after.plus({theirs: holds}), more, victim) < needed:
                return False
        return True

    def _holds(self, record: RequestRecord) -> Amounts:
        return self._shares.held(record)

    def _without(self, victims: Iterable[RequestRecord]) -> Accounts:
        gone: dict[str, Counter[str]] = {}
        for victim in victims:
            gone.setdefault(victim.spec.tenant, Counter()).subtract(self._holds(victim))
        return self._accounts.plus(gone) if gone else self._accounts

    def _headroom(self, victims: Iterable[RequestRecord]) -> Headroom:
        return Headroom(self._spec.tenant, self._without(victims))


def _enough(sized: list[tuple[int, RequestRecord]], lacking: int) -> list[RequestRecord]:
    """The fewest whose sizes add up to that, with the lowest highest priority. Empty if all of them fall short."""
    sized.sort(key=lambda each: (each[1].spec.priority, each[0], -each[1].started_at))
    totals = accumulate(size for size, _ in sized)
    last = next((record for (_, record), total in zip(sized, totals, strict=True) if total >= lacking), None)
    if last is None:
        return []
    allowed = [each for each in sized if each[1].spec.priority <= last.spec.priority]
    chosen: dict[str, RequestRecord] = {}
    for size, record in sorted(allowed, key=lambda each: -each[0]):
        if size >= lacking:  # One more will do, so take the cheapest that does.
            break
        chosen[record.spec.key], lacking = record, lacking - size
    return [*chosen.values(), next(each for size, each in allowed if size >= lacking and each.spec.key not in chosen)]
