"""The making of one pass's reservations. It reuses the last pass's forecasts where nothing has changed for them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec import structs

from coordinator.queue.forecast import Forecast, forecast
from coordinator.queue.order import RunningWork
from coordinator.queue.reservations import (
    BackfillCredit,
    Contested,
    Reservations,
    UsableHosts,
    as_bits,
    ends_of,
    forecast_quota,
)
from coordinator.queue.shares import Shares
from coordinator.queue.waiters import EquivalenceClass, WaitingRoom
from scheduler.model.config import Config, tenant_in
from scheduler.model.requests import RequestRecord
from scheduler.placement.snapshot import Snapshot

REFRESH_SECONDS = 1.0
"""How long a follower's forecast may be out of date, while no work of lower priority waits."""

_MOST_SHELTERED = 100  # Every replica reads the record that names them.
_MOST_DEMAND_KEYS = 64


@dataclass(frozen=True)
class ReservingState:
    """What lasts from one pass to the next."""

    room: WaitingRoom
    running: RunningWork
    depth: int
    usable: UsableHosts
    credit: BackfillCredit


class Reserver:
    def __init__(
        self,
        state: ReservingState,
        snapshot: Snapshot,
        shares: Shares,
        config: Config,
        now: float,
        former: Reservations,
        ending: Callable[[], list[RequestRecord]],
    ) -> None:
        """`ending` gives the work that has a run time, as the pass has left it so far."""
        self.held = Reservations()
        self.made = 0
        """How many forecasts for hosts it has made anew."""
        self.outdated = False
        """Whether something has changed that the remaining forecasts of the last pass did not know."""
        self.followers: list[tuple[EquivalenceClass, RequestRecord]] = []
        """Those that have yet to get a forecast."""
        self._state, self._snapshot, self._shares, self._config, self._now = state, snapshot, shares, config, now
        self._former, self._ending = former, ending
        self._contested = Contested(snapshot, state.usable, self._demand_keys())
        self._depth = state.depth
        self._leaders = self._followers = 0

    @property
    def takes_followers(self) -> bool:
        return self._followers < self._depth - 1

    def would_lead(self, eq_class: EquivalenceClass) -> bool:
        """For hosts or pools."""
        return not self._leaders or (self._leaders < self._depth and self._contested.leaves_room_for(eq_class))

    def would_lead_for_quota(self, eq_class: EquivalenceClass) -> bool:
        tenants = self._contested.tenants
        return len(tenants) < self._depth and eq_class.spec.tenant not in tenants

    def knows(self, waiter: RequestRecord) -> bool:
        """Whether its last forecast still holds."""
        return self._reusable(waiter) is not None

    def lead(self, eq_class: EquivalenceClass, waiter: RequestRecord, *, tried: bool) -> bool:
        """Reserve hosts and pools. False if it would not fit even after waiting."""
        known = None if tried else self._reusable(waiter)
        if not (known and known.usage and not known.reservation.follows):
            known = self._forecast(eq_class, waiter, follows=False)
        if known:
            self._leaders += 1
            self._contested.add(eq_class)
            self._hold(known)
        return known is not None

    def lead_for_quota(self, waiter: RequestRecord) -> bool:
        """Reserve its tenant's quota. False if waiting would not help."""
        spec, former = waiter.spec, self._former.of(waiter.spec.key)
        known = self._reusable(waiter)
        if not (known and known.reservation.quota):
            quota = tenant_in(self._config, spec.tenant).quota
            passers = former.passers if former else {}
            known = forecast_quota(spec, quota, self._shares.used(spec.tenant), self._tenants_ends(waiter), passers)
        if known:
            self._contested.tenants.add(spec.tenant)
            self._hold(known)
        return known is not None

    def queue_follower(self, eq_class: EquivalenceClass, waiter: RequestRecord) -> None:
        self._followers += 1
        self.followers.append((eq_class, waiter))

    def follow(self, eq_class: EquivalenceClass, waiter: RequestRecord, *, exact: bool, hurry: bool) -> None:
        """Unless it is to be `exact`, a recent forecast will do; and in a `hurry` any, or none."""
        known, former = self._reusable(waiter), self._former.of(waiter.spec.key)
        if not (known and known.reservation.follows):
            known = None
            recent = former and former.reservation.follows and self._now < former.made_at + REFRESH_SECONDS
            if exact or not (hurry or recent):
                known = self._forecast(eq_class, waiter, follows=True)
            elif former and former.reservation.follows:
                known, former.outdated = former, True
        if known:
            self._hold(known)

    def keep_the_rest(self, gone: Callable[[str], bool]) -> None:
        """For a pass that ends early: the waiters that it did not reach keep what they had."""
        for each in self._former:
            key = each.reservation.key
            if key in self._state.room.waiters and not (gone(key) or self.held.of(key)):
                each.outdated |= self.outdated
                self.held.forecasts.append(each)

    def keep_the_ended(self) -> None:
        """For a pass that ends early: a leader's hosts stay reserved, as an unreached waiter may be next for them.

        Shards then send newcomers to the queue, which takes them in their turn.
        """
        leaders = (each for each in self._former if each.usage and not each.reservation.follows)
        ended = [each for each in leaders if not self.held.of(each.reservation.key)]
        for each in ended[: self._depth]:
            each.reservation, each.outdated = structs.replace(each.reservation, starts_at=math.inf), True
            self.held.forecasts.append(each)

    def _hold(self, known: Forecast) -> None:
        sheltered = tuple(islice(self._shares.accounts.tree.shelters, _MOST_SHELTERED))
        known.reservation = structs.replace(known.reservation, overran=self._state.credit.lost_by, sheltered=sheltered)
        former = self._former.of(known.reservation.key)
        self.outdated |= former is None or former.terms != known.terms
        self.held.forecasts.append(known)

    def _reusable(self, waiter: RequestRecord) -> Forecast | None:
        former = self._former.of(waiter.spec.key)
        return None if self.outdated or former is None or former.outdated else former

    def _forecast(self, eq_class: EquivalenceClass, waiter: RequestRecord, *, follows: bool) -> Forecast | None:
        snapshot, spec, former = self._snapshot, waiter.spec, self._former.of(waiter.spec.key)
        self.made += 1
        ahead = [each for each in self.held if each.start]
        # Preemptible work that was let into its room will be evicted, and so delays nothing.
        gone = self._evictable_on(former.usage, spec.priority) if former else {}
        ending = [each for each in self._ending() if each.spec.key not in gone]
        with snapshot.trial():
            for record in gone.values():
                snapshot.credit(record)
            mask = self._shares.quota_mask(spec)
            found = forecast(snapshot, waiter, eq_class.policy_result, ending, self._now, mask, ahead)
        if found:
            found.reservation, found.made_at = structs.replace(found.reservation, follows=follows), self._now
        return found

    def _evictable_on(self, hosts: Iterable[str], priority: int) -> dict[str, RequestRecord]:
        if not self._state.running.preemptible:
            return {}
        table = self._snapshot.table
        lower = self._state.running.preemptible.below(table, priority, ())
        lower = lower.only(table.mask_of(hosts)[lower.rows])
        return {each.spec.key: each for each in lower.records() if self._shares.yields_to_priority(each.spec)}

    def _tenants_ends(self, waiter: RequestRecord) -> Iterator[tuple[float, RequestRecord]]:
        spec, preemptible = waiter.spec, self._state.running.preemptible.records
        own = (each for each in preemptible.values() if each.spec.tenant == spec.tenant)
        evictable = {each.spec.key: each for each in own if each.spec.priority < spec.priority}
        yield from ((self._now, each) for each in evictable.values())
        timed = (each for each in self._ending() if each.spec.tenant == spec.tenant)
        yield from ends_of((each for each in timed if each.spec.key not in evictable), self._now)

    def _demand_keys(self) -> Sequence[int]:
        table, wheres = self._snapshot.table, {where for where, _ in self._state.room.demand_keys}
        if len(wheres) > _MOST_DEMAND_KEYS:
            return [as_bits(table.ready)]
        return [as_bits(table.ready & table.labels.taking(where)) for where in wheres]
