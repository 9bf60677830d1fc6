"""The queue's decisions, without I/O or a clock: hear what changed, wake whom it may help, and plan a pass."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from coordinator.queue.forecast import Forecast, FreedHosts
from coordinator.queue.order import QueuePolicy, RunningWork, Shares, StartOrder
from coordinator.queue.passes import Pass, PassResult, PassState
from coordinator.queue.rematch import Start
from coordinator.queue.waiters import EquivalenceClass, WaitingRoom, pending_reason_of
from scheduler.model.amounts import Amounts
from scheduler.model.config import Config, tenant_in
from scheduler.model.errors import NeverFits, NoRoom, OverQuota, Refusal, Undecided
from scheduler.model.pools import PoolSpec
from scheduler.model.records import Entry, Reservation
from scheduler.model.requests import PENDING, PendingReason, RequestRecord, RequestSpec
from scheduler.placement.charges import depends_on_hosts
from scheduler.placement.fit import NO_MASK
from scheduler.placement.place import place
from scheduler.placement.snapshot import Snapshot


class QueuePlanner:
    """Tell it of every change by `observe` and `note`. While `stirred`, or once `overdue`, call `plan`."""

    def __init__(
        self, queue_policy: QueuePolicy, is_ruled: Callable[[RequestSpec], bool] = lambda _spec: False
    ) -> None:
        self.room = WaitingRoom(is_ruled)
        self.running = RunningWork()
        self.promise: Forecast | None = None
        self.stirred = False
        self.config = 0
        """The count of config changes under which the equivalence classes were formed."""
        self._queue_policy = queue_policy
        self._stale = False
        self._freed = FreedHosts()
        self._setting = PassState(self.room, self.running, self._freed, queue_policy)
        self._relieved: dict[str, None] = {}
        self._pools: dict[str, PoolSpec] = {}
        self._described = self._shared = False

    def observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None, now: float) -> None:
        self.running.observe(key, old, new, now)
        if key in self.room.waiters:
            self.room.remove(key)
            if self.promise and self.promise.reservation.key == key:
                self.stirred = self._stale = True
        if new and new.state == PENDING and not new.spec.unit:  # Units are placed by coordinator/jobs.
            self.room.add(new)
            self.stirred = True
        if not self.room.waiters or (old and new and (old.debits, old.spec) == (new.debits, new.spec)):
            return
        if old and old.grants:
            self._freed.add(old.hosts)
            self._relieved[old.spec.tenant] = None
            self._shared |= old.spec.shares_records
            self.stirred = True
        if promise := self.promise:
            for record in (old, new):
                if record and any(grant.host in promise.usage for grant in record.debits):
                    self.stirred = self._stale = True

    def note(self, entry: Entry) -> None:
        if self.room.waiters and (entry.hosts or entry.pools or entry.groups):
            self._freed.add(entry.hosts)
            self._described |= bool(entry.hosts)
            self._shared |= bool(entry.pools or entry.groups)
            self.stirred = True

    def wake(self, causes: Iterable[str]) -> None:
        """Those that one of these codes holds, or that have one of them among their reasons."""
        named = set(causes)
        for equivalence_class in self.room.equivalence_classes.values():
            why = equivalence_class.pending_reason
            # One that is awake may be about to fall asleep on what it was told a moment ago.
            if (equivalence_class.awake and equivalence_class.ruled) or (
                why and (why.code in named or not named.isdisjoint(why.reasons))
            ):
                equivalence_class.wake()
                equivalence_class.hopeless, self.stirred = False, True

    def recheck_reservation(self) -> None:
        """Nothing tells when a reading shuts a host, and room must not be kept where its waiter may not go."""
        equivalence_class = self.room.equivalence_class_of(self.promise.reservation.key) if self.promise else None
        searched = (
            equivalence_class
            and equivalence_class.pending_reason
            and equivalence_class.pending_reason.code == Undecided.code
        )  # Those wake in their time.
        if (
            equivalence_class
            and not searched
            and any(step.kind == "filter" for step in equivalence_class.policy_result.steps)
        ):
            equivalence_class.wake()
            self.stirred = True

    def refuse(self, equivalence_class: EquivalenceClass, refusal: Refusal) -> None:
        """For a cause that no pass can see."""
        equivalence_class.sleep(refusal)
        equivalence_class.refused_at = self._freed.serial

    def wake_all(self) -> None:
        self.room.regroup()
        self.stirred = self._stale = True

    @property
    def reservation(self) -> Reservation | None:
        return self.promise.reservation if self.promise and self.room.waiters else None

    def overdue(self, now: float) -> bool:
        return self.promise is not None and self.promise.reservation.starts_at < now

    def rouse(self, config: Config) -> None:
        """Wake the waiters whose cause may have gone. Those that lack room on hosts are left to the pass."""
        relieved = [tenant for tenant in self._relieved if tenant_in(config, tenant).quota]
        for equivalence_class in (each for tenant in relieved for each in self.room.by_age.get(tenant, ())):
            why = equivalence_class.pending_reason
            by_hosts = depends_on_hosts(tenant_in(config, equivalence_class.spec.tenant).quota, equivalence_class.spec)
            if (
                not equivalence_class.awake
                and why
                and (why.code == OverQuota.code or (by_hosts and equivalence_class.lacks_room))
            ):
                equivalence_class.wake()
                equivalence_class.hopeless &= not by_hosts
        for equivalence_class in self.room.equivalence_classes.values() if self._shared or self._described else ():
            equivalence_class.hopeless &= not self._described
            if not equivalence_class.awake and self._relieves(equivalence_class):
                equivalence_class.wake()
        self._stale |= self._described
        self._relieved = {}
        self._described = self._shared = self.stirred = False

    def plan(
        self,
        snapshot: Snapshot,
        used: Mapping[str, Amounts],
        config: Config,
        now: float,
        callers: Sequence[EquivalenceClass] = (),
        is_late: Callable[[], bool] = bool,
    ) -> PassResult:
        """`callers` will not wait. The starts count once they are observed; the snapshot is left as it was.

        Once `is_late`, the pass ends unfinished.
        """
        # The journal cannot tell a pool's edit from its use, as either may share a transaction with a placement.
        before, self._pools = self._pools, {name: pool.spec for name, pool in snapshot.pools.items()}
        self._described |= before != self._pools
        self.rouse(config)
        with snapshot.trial():
            one = Pass(self._setting, snapshot, Shares(snapshot, used, config), now, is_late)
            outcome = one.run(callers, self.promise, stale=self._stale or self.overdue(now))
        self.promise, self._stale = outcome.promise, (self._stale or bool(outcome.starts)) and not outcome.reviewed
        for equivalence_class in outcome.refusals:
            equivalence_class.refused_at = self._freed.serial
        freed, stalled = self._freed, outcome.exhausted and not outcome.starts
        deferred = freed.stalled_at < freed.serial
        freed.stalled_at = min(freed.stalled_at, freed.serial) if stalled else math.inf
        if not (outcome.unfinished or deferred):
            self._freed.hosts = {}
        if outcome.vacated:
            self._freed.add(outcome.vacated)
        self.stirred |= outcome.unfinished or deferred or bool(outcome.vacated)
        for start in outcome.starts:
            snapshot.table.packer.learn(start.waiter.spec)
        return outcome

    def retract(self, outcome: PassResult) -> None:
        """Some start did not happen, so the room that it was to take may serve another."""
        for equivalence_class in (*outcome.refusals, *(start.equivalence_class for start in outcome.starts)):
            equivalence_class.wake()
        self._freed.add(grant.host for start in outcome.starts for grant in start.result.grants)
        self.stirred = self._stale = True

    def judge(
        self,
        snapshot: Snapshot,
        used: Mapping[str, Amounts],
        config: Config,
        now: float,
        equivalence_class: EquivalenceClass,
    ) -> Start | Refusal:
        return Pass(self._setting, snapshot, Shares(snapshot, used, config), now).judge(equivalence_class, self.promise)

    def pending_reason_now(
        self, snapshot: Snapshot, shares: Shares, now: float, equivalence_class: EquivalenceClass
    ) -> PendingReason | None:
        """A sleeper's own dates from its last try. Counting the hosts again does not wake it."""
        old, spec, promise = equivalence_class.pending_reason, equivalence_class.waiters[0].spec, self.promise
        if old is None or old.code not in (NoRoom.code, NeverFits.code, OverQuota.code):
            return old
        reservation_mask = (
            promise.reservation_mask(snapshot.table) if promise and promise.reservation.binds(spec, now) else NO_MASK
        )
        refusal = (
            shares.over_quota(spec)
            or place(
                snapshot, spec, equivalence_class.policy_result, shares.reservation_mask(spec, reservation_mask)
            ).refusal
        )
        return old if refusal is None or isinstance(refusal, Undecided) else pending_reason_of(refusal)

    def in_order(
        self, snapshot: Snapshot, used: Mapping[str, Amounts], config: Config, now: float
    ) -> Iterator[RequestRecord]:
        """The order in which they would start if each fitted, and nothing ended."""
        shares, starving_before = Shares(snapshot, used, config), now - self._queue_policy.starving_seconds
        for _, waiter in StartOrder(self.room, shares, self.running.estimate, starving_before):
            yield waiter
            shares.add(waiter.spec)

    def _relieves(self, equivalence_class: EquivalenceClass) -> bool:
        code = equivalence_class.pending_reason.code if equivalence_class.pending_reason else ""
        if code in (NeverFits.code, OverQuota.code):  # On a new host it may count for less.
            return self._described
        # A host that comes, goes or is relabelled can change what a rule allows on other hosts.
        by_rules = self._described and bool(equivalence_class.spec.constraints)
        return equivalence_class.lacks_room and (by_rules or (self._shared and equivalence_class.spec.shares_records))
