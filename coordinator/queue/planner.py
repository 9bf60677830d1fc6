"""The queue's decisions, without I/O or a clock: hear what changed, wake whom it may help, and plan a pass."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial

from coordinator.queue.forecast import FreedHosts
from coordinator.queue.order import QueuePolicy, RunningWork, StartOrder
from coordinator.queue.pass_result import PassResult
from coordinator.queue.passes import Pass, PassState
from coordinator.queue.rematch import Start
from coordinator.queue.reservations import (
    DEFAULT_RESERVING,
    BackfillCredit,
    ReservationPolicy,
    Reservations,
    UsableHosts,
)
from coordinator.queue.reserving import REFRESH_SECONDS
from coordinator.queue.shares import Shares
from coordinator.queue.waiters import EquivalenceClass, WaitingRoom, pending_reason_of
from ring.clock import Gap
from scheduler.model.amounts import Amounts
from scheduler.model.config import Config
from scheduler.model.errors import NeverFits, NoRoom, OverQuota, Refusal, Undecided
from scheduler.model.past_use import PastUses
from scheduler.model.pools import PoolSpec
from scheduler.model.records import Entry, Reservation
from scheduler.model.requests import PENDING, PendingReason, RequestRecord, RequestSpec
from scheduler.model.tenants import tenant_tree
from scheduler.placement.charges import depends_on_hosts
from scheduler.placement.fit import NO_MASK
from scheduler.placement.guarantees import borrowers
from scheduler.placement.place import place
from scheduler.placement.snapshot import Snapshot


class QueuePlanner:
    """The queue's planner, which keeps its state between passes.

    Tell it of every change by `observe` and `note`. While `stirred`, or once `overdue`, call `plan`.
    """

    def __init__(
        self,
        queue_policy: QueuePolicy,
        is_ruled: Callable[[RequestSpec], bool] = lambda _spec: False,
        reserving: ReservationPolicy = DEFAULT_RESERVING,
        gaps: Callable[[], Sequence[Gap]] = tuple,
    ) -> None:
        self.gaps = gaps
        """Gives what the steps of the cluster's clock have skipped."""
        self.room = WaitingRoom(is_ruled)
        self.running = RunningWork()
        self.past = PastUses()
        """Its owner tells it of each change in a tenant's use."""
        self.reservations = Reservations()
        self.stirred = False
        self.config = 0
        """The count of config changes under which the equivalence classes were formed."""
        self._queue_policy = queue_policy
        self._stale = False
        self._freed = FreedHosts()
        self.usable, self._credit = UsableHosts(), BackfillCredit(reserving.overrun_penalty_seconds)
        self._setting = PassState(
            self.room, self.running, reserving.depth, self.usable, self._credit, queue_policy, self._freed
        )
        self._relieved: dict[str, None] = {}
        self._pools: dict[str, PoolSpec] = {}
        self._described = self._shared = False
        self._has_guarantees = self._use_changed = False
        self._borrowers: set[tuple[str, str]] = set()
        self._sheltered_until = math.inf
        """When a `min_runtime` ends that may have kept some waiter from evicting."""

    def observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None, now: float) -> None:
        self.running.observe(key, old, new, now)
        self._credit.observe(old, new, self.reservations, now)
        if key in self.room.waiters:
            self.room.remove(key)
            if self.reservations.of(key):
                self.stirred = self._stale = True
        # Units have a reconciler of their own. A dependent joins once coordinator/jobs has found that it may.
        if new and new.state == PENDING and not new.spec.unit and not new.awaited:
            self.room.add(new)
            self.stirred = True
        if not self.room.waiters or (old and new and (old.debits, old.spec) == (new.debits, new.spec)):
            return
        if self._has_guarantees and any(each and each.grants for each in (old, new)):
            self._use_changed = self.stirred = True
        if old and old.grants:
            self._freed.add(old.hosts)
            self._relieved[old.spec.tenant] = None
            self._shared |= old.spec.shares_records
            self.stirred = True
        for forecast in self.reservations:
            if not (new and new.grants):
                forecast.passers.pop(key, None)
            if any(record and _bears_on(record, forecast.reservation, forecast.usage) for record in (old, new)):
                forecast.outdated = self.stirred = True
                self._stale |= not forecast.reservation.follows

    def note(self, entry: Entry) -> None:
        if self.room.waiters and (entry.hosts or entry.pools or entry.groups):
            self._freed.add(entry.hosts)
            self._described |= bool(entry.hosts)
            self._shared |= bool(entry.pools or entry.groups)
            self.stirred = True

    def wake(self, causes: Iterable[str]) -> None:
        """Those that one of these codes holds, or that have one of them among their reasons."""
        named = set(causes)
        for eq_class in self.room.equivalence_classes.values():
            why = eq_class.pending_reason
            # One that is awake may be about to fall asleep on what it was told a moment ago.
            if (eq_class.awake and eq_class.ruled) or (
                why and (why.code in named or not named.isdisjoint(why.reasons))
            ):
                eq_class.wake()
                eq_class.hopeless, self.stirred = False, True

    def recheck_reservation(self) -> None:
        """Nothing tells when a reading shuts a host, and room must not be kept where its waiter may not go."""
        for key in (each.reservation.key for each in self.reservations if each.usage and not each.reservation.follows):
            holder = self.room.equivalence_class_of(key)
            searched = holder and holder.pending_reason and holder.pending_reason.code == Undecided.code
            if holder and not searched and any(step.kind == "filter" for step in holder.policy_result.steps):
                holder.wake()  # One that takes a search wakes in its own time.
                self.stirred = True

    def refuse(self, eq_class: EquivalenceClass, refusal: Refusal) -> None:
        """For a cause that no pass can see."""
        eq_class.sleep(refusal)
        eq_class.refused_at = self._freed.serial

    def wake_all(self) -> None:
        self.room.regroup()
        self.stirred = self._stale = True

    @property
    def reservation(self) -> Reservation | None:
        return self.reservations.reservation if self.room.waiters else None

    def overdue(self, now: float) -> bool:
        """Whether it takes another pass, though nothing has happened."""
        if self._sheltered_until <= now:
            return True
        held = self.reservations
        old = (each.made_at + REFRESH_SECONDS <= now for each in held if each.outdated)
        return held.is_past_a_start(now) or any(old) or (bool(held) and self._credit.next_change < now)

    def rouse(self, config: Config) -> None:
        """Wake the waiters whose cause may have gone. Those that lack room on hosts are left to the pass."""
        tree = tenant_tree(config)
        relieved = tree.competitors(self._relieved, self.room.by_age)
        for eq_class in (each for tenant in relieved for each in self.room.by_age.get(tenant, ())):
            why = eq_class.pending_reason
            by_hosts = depends_on_hosts(tree, eq_class.spec)
            if not eq_class.awake and why and (why.code == OverQuota.code or (by_hosts and eq_class.lacks_room)):
                eq_class.wake()
                eq_class.hopeless &= not (by_hosts or eq_class.lacks_quota)
        for eq_class in self.room.equivalence_classes.values() if self._shared or self._described else ():
            eq_class.hopeless &= not self._described
            if not eq_class.awake and self._relieves(eq_class):
                eq_class.wake()
        self._stale |= self._described
        self._relieved = {}
        self._described = self._shared = self.stirred = False

    def shares(self, snapshot: Snapshot, used: Mapping[str, Amounts], config: Config, now: float) -> Shares:
        return Shares(snapshot, used, config, partial(self.past.of, now=now), self.gaps())

    def _rouse_evictors(self, shares: Shares, now: float) -> None:
        """Wake the waiters that may evict more than they could, though no room has come free."""
        self._has_guarantees, before = bool(shares.accounts.tree.guaranteed), self._borrowers
        self._borrowers = borrowers(shares.accounts)
        exposed = self._sheltered_until <= now or not self._borrowers <= before
        changed = self._has_guarantees and (self._use_changed or self._described)
        for each in self.room.equivalence_classes.values() if exposed or changed else ():
            blocked = not each.awake and (each.lacks_room or each.lacks_quota)
            if blocked and (exposed or self._described or shares.may_reclaim(each.spec)):
                each.wake()
        self._use_changed = False
        if self._sheltered_until <= now:  # Those that are woken find the next.
            self._sheltered_until = math.inf

    def plan(
        self,
        snapshot: Snapshot,
        used: Mapping[str, Amounts],
        config: Config,
        now: float,
        callers: Sequence[EquivalenceClass] = (),
        is_late: Callable[[], bool] = bool,
        above: float = -math.inf,
    ) -> PassResult:
        """`callers` will not wait. The starts count once they are observed; the snapshot is left as it was.

        Once `is_late`, or when it comes to a waiter that is not `above` that priority, the pass ends unfinished.
        """
        # The journal cannot tell a pool's edit from its use, as either may share a transaction with a placement.
        before, self._pools = self._pools, {name: pool.spec for name, pool in snapshot.pools.items()}
        self._described |= before != self._pools
        self._stale |= self._credit.review(now)
        shares = self.shares(snapshot, used, config, now)
        self._rouse_evictors(shares, now)
        self.rouse(config)
        with snapshot.trial():
            one = Pass(self._setting, snapshot, shares, now, is_late)
            outcome = one.run(callers, config, self.reservations, above=above, stale=self._stale)
        self.reservations = outcome.reservations
        self._sheltered_until = min(self._sheltered_until, shares.sheltered_until)
        self._stale = (self._stale or bool(outcome.starts)) and not outcome.reviewed
        for eq_class in outcome.refusals:
            eq_class.refused_at = self._freed.serial
        freed, stalled = self._freed, outcome.exhausted and not outcome.starts
        deferred = freed.stalled_at < freed.serial
        freed.stalled_at = min(freed.stalled_at, freed.serial) if stalled else math.inf
        if not (outcome.unfinished or deferred):
            self._freed.hosts = {}
        if outcome.vacated:
            self._freed.add(outcome.vacated)
        self.stirred |= outcome.unfinished or outcome.hurried or deferred or bool(outcome.vacated)
        for start in outcome.starts:
            snapshot.table.packer.learn(start.waiter.spec)
        return outcome

    def retract(self, outcome: PassResult) -> None:
        """Some start did not happen, so the room that it was to take may serve another."""
        for eq_class in (*outcome.refusals, *(start.equivalence_class for start in outcome.starts)):
            eq_class.wake()
        self._freed.add(grant.host for start in outcome.starts for grant in start.result.grants)
        self.stirred = self._stale = True

    def judge(
        self,
        snapshot: Snapshot,
        used: Mapping[str, Amounts],
        config: Config,
        now: float,
        eq_class: EquivalenceClass,
    ) -> Start | Refusal:
        return Pass(self._setting, snapshot, self.shares(snapshot, used, config, now), now).judge(
            eq_class, self.reservations
        )

    def pending_reason_now(
        self, snapshot: Snapshot, shares: Shares, now: float, eq_class: EquivalenceClass
    ) -> PendingReason | None:
        """A sleeper's own dates from its last try. Counting the hosts again does not wake it."""
        old, spec = eq_class.pending_reason, eq_class.waiters[0].spec
        if old is None or old.code not in (NoRoom.code, NeverFits.code, OverQuota.code):
            return old
        bound = self.reservations.binding(spec, now)
        base_mask = bound.reservation_mask(snapshot.table) if bound else NO_MASK
        refusal = (
            shares.over_quota(spec)
            or self.reservations.quota_refusal(spec, now)
            or place(snapshot, spec, eq_class.policy_result, shares.quota_mask(spec, base_mask)).refusal
        )
        return old if refusal is None or isinstance(refusal, Undecided) else pending_reason_of(refusal)

    def in_order(
        self, snapshot: Snapshot, used: Mapping[str, Amounts], config: Config, now: float
    ) -> Iterator[RequestRecord]:
        """The order in which they would start if each fitted, and nothing ended."""
        shares, starving_before = self.shares(snapshot, used, config, now), now - self._queue_policy.starving_seconds
        for _, waiter in StartOrder(self.room, shares, self.running.estimate, starving_before):
            yield waiter
            shares.add(waiter.spec)

    def _relieves(self, eq_class: EquivalenceClass) -> bool:
        code = eq_class.pending_reason.code if eq_class.pending_reason else ""
        if code in (NeverFits.code, OverQuota.code):  # On a new host it may count for less.
            return self._described
        # A host that comes, goes or is relabelled can change what a rule allows on other hosts.
        by_rules = self._described and bool(eq_class.spec.constraints)
        return eq_class.lacks_room and (by_rules or (self._shared and eq_class.spec.shares_records))


def _bears_on(record: RequestRecord, reservation: Reservation, hosts: Container[str]) -> bool:
    if reservation.quota:
        return bool(record.grants) and reservation.key.startswith(f"{record.spec.tenant}+")
    return any(grant.host in hosts for grant in record.debits)
