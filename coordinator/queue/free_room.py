"""Find free room for one waiter, within its tenant's quota and without delaying those that have a reservation."""

from functools import partial
from typing import NamedTuple

from coordinator.queue.forecast import Forecast
from coordinator.queue.reservations import Reservations
from coordinator.queue.shares import Shares
from coordinator.queue.waiters import LACKS_ROOM, EquivalenceClass
from scheduler.model.booking import book
from scheduler.model.errors import NoFit, TooLarge, Undecided
from scheduler.model.records import RESERVED
from scheduler.model.requests import RequestSpec
from scheduler.placement.fit import NO_MASK, FeasibilityMask
from scheduler.placement.place import PlacementResult, place
from scheduler.placement.snapshot import Snapshot


class Found(NamedTuple):
    result: PlacementResult
    reservation_mattered: bool = False


class RoomFinder:
    """One waiter's search for free room. It leaves the snapshot as it was."""

    def __init__(
        self, snapshot: Snapshot, shares: Shares, reservations: Reservations, spec: RequestSpec, now: float
    ) -> None:
        self._snapshot, self._shares, self._reservations = snapshot, shares, reservations
        self._spec, self._now = spec, now
        self.binding = binding_forecast(reservations, shares, spec, now)

    def find(self, eq_class: EquivalenceClass) -> Found:
        if over := self._shares.over_quota(self._spec):
            return Found(PlacementResult(refusal=over))
        if over := self._reservations.quota_refusal(self._spec, self._now):
            return Found(PlacementResult(refusal=over), True)
        found = self._unreserved(eq_class, NO_MASK)
        return found if self._shares.allows(self._spec, found.result.grants) else self._within_quota(eq_class)

    def _within_quota(self, eq_class: EquivalenceClass) -> Found:
        """On hosts that could take all of it; failing that, with as much of it in each class as is allowed there."""
        snapshot, spec, headroom = self._snapshot, self._spec, self._shares.headroom(self._spec)
        result, mattered = self._unreserved(eq_class, self._shares.quota_mask(spec))
        if result.grants and (over := headroom.refusal(self._shares.charge(spec, result.grants))):
            result = PlacementResult(refusal=over)
        with snapshot.trial():
            if result.refusal and spec.instances > 1 and headroom.hide_excess(snapshot, spec):
                split, _ = self._unreserved(eq_class, headroom.quota_mask(snapshot.table, spec, instances=1))
                if split.grants and self._shares.allows(spec, split.grants):
                    return Found(split, True)
        return Found(result, mattered)

    def _unreserved(self, eq_class: EquivalenceClass, mask: FeasibilityMask) -> Found:
        """On hosts without a reservation; failing that, in what the reserved hosts can spare."""
        snapshot, spec, binding = self._snapshot, self._spec, self.binding
        searched, eq_class.searched = eq_class.searched, None
        if searched and self._still_fits(searched):
            return Found(searched, True)
        if binding is None:
            return Found(place(snapshot, spec, eq_class.policy_result, mask))
        with snapshot.trial():
            binding.hide_pools(snapshot)
            elsewhere = place(snapshot, spec, eq_class.policy_result, binding.reservation_mask(snapshot.table, mask))
            if elsewhere.refusal is None or elsewhere.refusal.code not in LACKS_ROOM:
                return Found(elsewhere)
            if spec.plain and len(spec.members) == 1 and RESERVED not in elsewhere.refusal.facts["reasons"]:
                return Found(elsewhere)
            binding.hide_hosts(snapshot)
            spare = place(snapshot, spec, eq_class.policy_result, mask)
        return Found(spare if spare.grants or isinstance(spare.refusal, Undecided) else elsewhere, True)

    def _still_fits(self, result: PlacementResult) -> bool:
        """As to hosts. Pools and rules are checked at the commit."""
        with self._snapshot.trial():
            if self.binding:
                self.binding.hide_hosts(self._snapshot)
            try:
                book(self._snapshot.table.hosts, self._spec, result.grants)
            except (NoFit, TooLarge):
                return False
        return True


def binding_forecast(reservations: Reservations, shares: Shares, spec: RequestSpec, now: float) -> Forecast | None:
    """The reservations that the request must not delay, as one."""
    return reservations.but_for(partial(shares.outranks, spec)).binding(spec, now)
