"""The queue's decisions, without I/O or a clock: hear what changed, wake whom it may help, and plan a pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from coordinator.queue.cohorts import Cohort, WaitingRoom, hindrance_of
from coordinator.queue.forecast import Promise
from coordinator.queue.freed import Freed
from coordinator.queue.order import Discipline, Line, Shares
from coordinator.queue.passes import Outcome, Pass, Setting
from coordinator.queue.rematch import Start
from coordinator.queue.running import Running
from scheduler.amounts import Amounts
from scheduler.charges import depends_on_hosts
from scheduler.config import Config
from scheduler.errors import NeverFits, NoRoom, OverQuota, Refusal, Undecided
from scheduler.fit import NO_NEEDS
from scheduler.placement.place import place
from scheduler.placement.snapshot import Snapshot
from scheduler.records import Entry, Reservation
from scheduler.requests import PENDING, Hindrance, RequestRecord, RequestSpec
from scheduler.shared import PoolSpec
from scheduler.tenants import tenant_in


class Planner:
    """Tell it of every change by `observe` and `note`. While `stirred`, or once `overdue`, call `plan`."""

    def __init__(self, discipline: Discipline, is_ruled: Callable[[RequestSpec], bool] = lambda _spec: False) -> None:
        self.room = WaitingRoom(is_ruled)
        self.running = Running()
        self.promise: Promise | None = None
        self.stirred = False
        self.config = 0
        """The count of config changes under which the cohorts were formed."""
        self._discipline = discipline
        self._stale = False
        self._freed = Freed()
        self._setting = Setting(self.room, self.running, self._freed, discipline)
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
        for cohort in self.room.cohorts.values():
            why = cohort.hindrance
            # One that is awake may be about to fall asleep on what it was told a moment ago.
            if (cohort.awake and cohort.ruled) or (why and (why.code in named or not named.isdisjoint(why.reasons))):
                cohort.wake()
                cohort.hopeless, self.stirred = False, True

    def recheck_reservation(self) -> None:
        """Nothing tells when a reading shuts a host, and room must not be kept where its waiter may not go."""
        cohort = self.room.cohort_of(self.promise.reservation.key) if self.promise else None
        searched = cohort and cohort.hindrance and cohort.hindrance.code == Undecided.code  # Those wake in their time.
        if cohort and not searched and any(step.kind == "filter" for step in cohort.screening.steps):
            cohort.wake()
            self.stirred = True

    def refuse(self, cohort: Cohort, refusal: Refusal) -> None:
        """For a cause that no pass can see."""
        cohort.sleep(refusal)
        cohort.refused_at = self._freed.serial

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
        for cohort in (each for tenant in relieved for each in self.room.by_age.get(tenant, ())):
            why = cohort.hindrance
            by_hosts = depends_on_hosts(tenant_in(config, cohort.spec.tenant).quota, cohort.spec)
            if not cohort.awake and why and (why.code == OverQuota.code or (by_hosts and cohort.lacks_room)):
                cohort.wake()
                cohort.hopeless &= not by_hosts
        for cohort in self.room.cohorts.values() if self._shared or self._described else ():
            cohort.hopeless &= not self._described
            if not cohort.awake and self._relieves(cohort):
                cohort.wake()
        self._stale |= self._described
        self._relieved = {}
        self._described = self._shared = self.stirred = False

    def plan(
        self, scene: Snapshot, used: Mapping[str, Amounts], config: Config, now: float, callers: Sequence[Cohort] = ()
    ) -> Outcome:
        """`callers` will not wait. The starts count once they are observed; the scene is left as it was."""
        # The journal cannot tell a pool's edit from its use, as either may share a transaction with a placement.
        before, self._pools = self._pools, {name: pool.spec for name, pool in scene.pools.items()}
        self._described |= before != self._pools
        self.rouse(config)
        with scene.trial():
            one = Pass(self._setting, scene, Shares(scene, used, config), now)
            outcome = one.run(callers, self.promise, stale=self._stale or self.overdue(now))
        self.promise, self._stale = outcome.promise, (self._stale or bool(outcome.starts)) and not outcome.reviewed
        for cohort in outcome.refusals:
            cohort.refused_at = self._freed.serial
        if not outcome.unfinished:
            self._freed.hosts = {}
        if outcome.vacated:
            self._freed.add(outcome.vacated)
        self.stirred |= outcome.unfinished or bool(outcome.vacated)
        for start in outcome.starts:
            scene.table.packer.learn(start.waiter.spec)
        return outcome

    def retract(self, outcome: Outcome) -> None:
        """Some start did not happen, so the room that it was to take may serve another."""
        for cohort in (*outcome.refusals, *(start.cohort for start in outcome.starts)):
            cohort.wake()
        self._freed.add(grant.host for start in outcome.starts for grant in start.finding.grants)
        self.stirred = self._stale = True

    def judge(
        self, scene: Snapshot, used: Mapping[str, Amounts], config: Config, now: float, cohort: Cohort
    ) -> Start | Refusal:
        return Pass(self._setting, scene, Shares(scene, used, config), now).judge(cohort, self.promise)

    def hindrance_now(self, scene: Snapshot, shares: Shares, now: float, cohort: Cohort) -> Hindrance | None:
        """A sleeper's own dates from its last try. Counting the hosts again does not wake it."""
        old, spec, promise = cohort.hindrance, cohort.waiters[0].spec, self.promise
        if old is None or old.code not in (NoRoom.code, NeverFits.code, OverQuota.code):
            return old
        bars = promise.bars(scene.table) if promise and promise.reservation.binds(spec, now) else NO_NEEDS
        refusal = shares.over_quota(spec) or place(scene, spec, cohort.screening, shares.bars(spec, bars)).refusal
        return old if refusal is None or isinstance(refusal, Undecided) else hindrance_of(refusal)

    def in_order(
        self, scene: Snapshot, used: Mapping[str, Amounts], config: Config, now: float
    ) -> Iterator[RequestRecord]:
        """The order in which they would start if each fitted, and nothing ended."""
        shares, starving_before = Shares(scene, used, config), now - self._discipline.starving_seconds
        for _, waiter in Line(self.room, shares, self.running.estimate, starving_before):
            yield waiter
            shares.add(waiter.spec)

    def _relieves(self, cohort: Cohort) -> bool:
        code = cohort.hindrance.code if cohort.hindrance else ""
        if code in (NeverFits.code, OverQuota.code):  # On a new host it may count for less.
            return self._described
        # A host that comes, goes or is relabelled can change what a rule allows on other hosts.
        by_rules = self._described and bool(cohort.spec.constraints)
        return cohort.lacks_room and (by_rules or (self._shared and cohort.spec.shares_records))
