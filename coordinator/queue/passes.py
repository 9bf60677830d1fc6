"""One pass over the queue: start waiters in order, reserve room for those that are blocked, and backfill."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from coordinator.queue.forecast import Forecast, FreedHosts, FreedRoom
from coordinator.queue.free_room import RoomFinder, binding_forecast
from coordinator.queue.order import QueuePolicy, Rank, RankedMerge, StartOrder, backfill_rank
from coordinator.queue.pass_matching import PassMatcher
from coordinator.queue.pass_result import PassResult
from coordinator.queue.preemption import choose_victims
from coordinator.queue.rematch import Start
from coordinator.queue.reservations import Reservations
from coordinator.queue.reserving import Reserver, ReservingState
from coordinator.queue.shares import Shares
from coordinator.queue.waiters import EquivalenceClass
from scheduler.model.config import Config
from scheduler.model.errors import PlacementFailed, Refusal, Undecided
from scheduler.model.requests import RequestRecord, hosts_of
from scheduler.placement.fit import NO_MASK
from scheduler.placement.gpu_hosts import gpu_hosts, needs_gpus
from scheduler.placement.snapshot import Snapshot

_TRIES = 200  # Also where time stands still. What is left over goes into the next pass.
_LEAST_TRIES = 2  # However late it is: the first blocked waiter, and one more.
_EVALUATED_TOGETHER = 20


@dataclass(frozen=True)
class PassState(ReservingState):
    queue_policy: QueuePolicy
    freed: FreedHosts


class Pass:
    """One pass over the waiters, on one snapshot."""

    def __init__(
        self, setting: PassState, snapshot: Snapshot, shares: Shares, now: float, is_late: Callable[[], bool] = bool
    ) -> None:
        self._setting = setting
        self._room, self._running, self._freed = setting.room, setting.running, setting.freed
        self._queue_policy = setting.queue_policy
        self._snapshot = snapshot
        self._shares = shares
        self._now = now
        self._out = PassResult()
        self._is_late = is_late
        self._matcher = PassMatcher(setting.room, snapshot, shares, now, self._out)
        self._tries = self._tried = 0
        self._highest_victim = self._above = -math.inf
        self._stale = False
        self._reconsidered: set[str] = set()

    def run(
        self, callers: Sequence[EquivalenceClass], config: Config, former: Reservations, *, above: float, stale: bool
    ) -> PassResult:
        """The `former` reservations are made anew if they are `stale` or late. The snapshot is left with the starts."""
        out, self._above = self._out, above
        reserver = Reserver(self._setting, self._snapshot, self._shares, config, self._now, former, self._ending)
        # Being late lasts, and frees no room: if it woke anybody, each pass would call for the next.
        self._stale, reserver.outdated = stale, stale or former.is_past_a_start(self._now)
        out.reservations = reserver.held
        if not self._take_turns(reserver, callers, former):
            out.unfinished = out.cut_short = True
            if not reserver.held:
                out.reservations = former
                return out
            reserver.keep_the_rest(self._out.has_started)
        out.reviewed = True
        if reserver.held:
            self._reconsider(former, final=False)
            self._backfill(reserver, callers)
            self._protect_followers(reserver, None)
            out.vacated += self._reconsider(former, final=True)
        reserver.held.forecasts = [each for each in reserver.held if not self._out.has_started(each.reservation.key)]
        if out.cut_short:
            reserver.keep_the_ended()
        return out

    def judge(self, eq_class: EquivalenceClass, reservations: Reservations) -> Start | Refusal:
        """What one request would get, if nobody else started."""
        self._out.reservations, waiter = reservations, eq_class.waiters[0]
        with self._snapshot.trial():
            start = self._try(eq_class, waiter) or self._evict(eq_class, waiter)
        return start or self._out.refusals[eq_class]

    def _take_turns(self, reserver: Reserver, callers: Sequence[EquivalenceClass], former: Reservations) -> bool:
        """In order, start the waiters that lead, or reserve for them. False if it had to stop before the last."""
        freed = self._freed_room(None)

        def counts(each: EquivalenceClass) -> bool:
            if not each.awake and each.lacks_quota:
                return not each.hopeless and reserver.would_lead_for_quota(each)
            if not (each.awake or (each.lacks_room and (not each.hopeless or freed.may_help(each)))):
                return False
            return each.awake or reserver.takes_followers or reserver.would_lead(each)

        starving_before = self._now - self._queue_policy.starving_seconds
        order = StartOrder(self._room, self._shares, self._running.estimate, starving_before, counts, callers)
        turns, blocked, backfilled_to = iter(order), set[EquivalenceClass](), math.inf
        for eq_class, waiter in turns:
            priority = eq_class.spec.priority
            if eq_class in blocked or (reserver.held and not self._leads(reserver, eq_class)):
                waits = eq_class.patient and (eq_class.awake or eq_class.lacks_room)
                if waits and reserver.takes_followers and not eq_class.hopeless:
                    reserver.queue_follower(eq_class, waiter)
                else:
                    order.drop(eq_class)
                continue
            held_back = eq_class.behind_reservation and (reserver.outdated or not former.of(waiter.spec.key))
            if not eq_class.awake and (held_back or freed.may_help(eq_class)):
                if eq_class.ruled:  # It has to be evaluated again, and is left its room until then.
                    self._matcher.match_starts(freed)
                eq_class.wake()
            tried = eq_class.awake or (eq_class.lacks_room and self._shares.over_quota(waiter.spec))
            if (
                tried
                and reserver.held
                and priority < min(backfilled_to, reserver.held.forecasts[0].reservation.priority)
            ):
                self._reconsider(former, final=False)  # Higher priorities have their turn at backfill first.
                self._backfill(reserver, callers, above=(backfilled_to := priority))
                self._protect_followers(reserver, priority)
                self._matcher.fix_starts()
            out_of_time = reserver.held and not reserver.knows(waiter) and self._is_spent(reserver)
            if out_of_time or ((tried or not reserver.held) and self._must_stop(eq_class)) or not eq_class.evaluated:
                for later, _ in () if eq_class.evaluated else itertools.islice(turns, _EVALUATED_TOGETHER):
                    if not later.awake and freed.may_help(later):
                        later.wake()
                self._matcher.match_starts(freed)
                return False
            if tried and self._start_in_turn(eq_class, waiter):
                reserver.outdated = True
                continue
            blocked.add(eq_class)
            if not (eq_class.patient and self._leads(reserver, eq_class)) or eq_class.hopeless:
                continue
            if self._out.victims and (eq_class.lacks_room or eq_class.lacks_quota):
                return False  # A forecast would count them as running.
            self._matcher.match_starts(freed)
            self._reserve(reserver, eq_class, waiter, tried=bool(tried))
            if first := reserver.held.first:
                freed = self._freed_room(first)
                self._matcher.fix_starts()
        self._matcher.match_starts(freed)
        return True

    def _leads(self, reserver: Reserver, eq_class: EquivalenceClass) -> bool:
        if eq_class.awake:
            capped = self._shares.capped(eq_class.spec.tenant)
            if capped and self._shares.over_quota(eq_class.spec):
                return reserver.would_lead_for_quota(eq_class)
        elif eq_class.lacks_quota:
            return reserver.would_lead_for_quota(eq_class)
        return reserver.would_lead(eq_class)

    def _reserve(self, reserver: Reserver, eq_class: EquivalenceClass, waiter: RequestRecord, *, tried: bool) -> None:
        with self._isolating(eq_class):
            if eq_class.lacks_quota:
                eq_class.hopeless = not reserver.lead_for_quota(waiter)
            elif eq_class.lacks_room:
                self._tries += 5 * (tried or not reserver.knows(waiter))
                # Behind other leaders, it may be only their room that it lacks.
                eq_class.hopeless = not (reserver.lead(eq_class, waiter, tried=tried) or reserver.held.first)

    def _protect_followers(self, reserver: Reserver, against: int | None) -> None:
        """Forecast the followers above the priority that is to be tried next; or, after the last try, the rest."""
        while reserver.followers and (against is None or reserver.followers[0][0].spec.priority > against):
            eq_class, waiter = reserver.followers.pop(0)
            if eq_class.lacks_room and eq_class.evaluated and not self._out.has_started(waiter.spec.key):
                hurry = bool(self._out.victims or self._out.starts or self._is_spent(reserver))
                exact = against is not None and not self._out.victims
                with self._isolating(eq_class):
                    reserver.follow(eq_class, waiter, exact=exact, hurry=hurry)
                self._out.hurried |= hurry and not (exact or reserver.held.of(waiter.spec.key))

    def _is_spent(self, reserver: Reserver) -> bool:
        """Whether there is no time for another forecast. However late it is, a pass makes some progress."""
        return self._tried + reserver.made >= _LEAST_TRIES and self._is_late()

    def _ending(self) -> list[RequestRecord]:
        just_started = (each.waiter.started(each.result.grants, self._now) for each in self._out.starts)
        return [*self._running.ending.values(), *(each for each in just_started if each.spec.longest_run < math.inf)]

    @contextmanager
    def _isolating(self, eq_class: EquivalenceClass) -> Iterator[None]:
        """If the work on one equivalence class raises, take it back and put the equivalence class to sleep."""
        mark = self._snapshot.mark()
        try:
            yield
        except Exception as error:
            self._snapshot.undo(mark)
            eq_class.sleep(refusal := PlacementFailed.of_a_bug())
            self._out.refusals[eq_class], self._out.errors[eq_class] = refusal, error
            self._out.open.pop(eq_class, None)

    def _freed_room(self, promise: Forecast | None) -> FreedRoom:
        return FreedRoom(self._snapshot.table, self._freed, self._running, self._now, promise)

    def _must_stop(self, next_up: EquivalenceClass) -> bool:
        """Victims wait again only once they are stored, and nobody whom they would be ahead of may start before."""
        if next_up.spec.priority <= max(self._highest_victim, self._above):
            return True
        self._out.exhausted = self._tries >= _TRIES or (self._tried >= _LEAST_TRIES and self._is_late())
        return self._out.exhausted

    def _start_in_turn(self, eq_class: EquivalenceClass, waiter: RequestRecord) -> bool:
        start = None
        with self._isolating(eq_class):
            start = self._try(eq_class, waiter) or self._start_by_rematch(eq_class, waiter)
            start = start or self._evict(eq_class, waiter)
        if start:
            self._keep(start)
        return start is not None

    def _keep(self, start: Start) -> None:
        if start.victims:
            self._book_eviction(start)
        self._out.reservations.passed_by(start.waiter.spec, start.result.grants, self._now)
        self._out.add(start)
        start.equivalence_class.awake, start.equivalence_class.hopeless = True, False
        start.equivalence_class.would_evict = start.equivalence_class.searched_in_vain = False
        self._shares.add(start.waiter.spec, start.result.grants)

    def _book_eviction(self, start: Start) -> None:
        for earlier in self._out.starts:  # They are committed first, so they must not move into the victims' room.
            earlier.pinned = True
        for victim in start.victims:
            self._snapshot.credit(victim)
            self._shares.remove(victim)
            self._highest_victim = max(self._highest_victim, victim.spec.priority)
        self._snapshot.book(start.waiter.spec, start.result.grants, 1)

    def _try(self, eq_class: EquivalenceClass, waiter: RequestRecord) -> Start | None:
        """Book it in the snapshot, or put its equivalence class to sleep."""
        snapshot, spec = self._snapshot, waiter.spec
        self._tries, self._tried = self._tries + 1, self._tried + 1
        finder = RoomFinder(snapshot, self._shares, self._out.reservations, spec, self._now)
        (result, spare), binding = finder.find(eq_class), finder.binding
        if result.refusal:
            eq_class.sleep(result.refusal, behind_reservation=spare)
            self._out.refusals[eq_class] = result.refusal
            if isinstance(result.refusal, Undecided):
                self._out.open[eq_class] = result
            return None
        snapshot.book(spec, result.grants, 1)
        allowed = binding.reservation_mask(snapshot.table).passing if binding else None
        scarce = None if needs_gpus(spec) else gpu_hosts(snapshot.table)
        if scarce is not None and not (scarce & snapshot.table.mask_of(hosts_of(result.grants))).any():
            allowed = ~scarce if allowed is None else allowed & ~scarce  # So that the matcher keeps it off them too.
        return Start(eq_class, waiter, result, allowed=allowed, pinned=spare or self._shares.limits_hosts(spec))

    def _start_by_rematch(self, eq_class: EquivalenceClass, waiter: RequestRecord) -> Start | None:
        """Move the starts of this pass, if that makes room for one more."""
        movable = self._matcher.in_the_way_of(eq_class, waiter)
        self._tries += len(movable) // 10
        return self._matcher.make_room(movable, eq_class, waiter) if movable else None

    def _evict(self, eq_class: EquivalenceClass, waiter: RequestRecord) -> Start | None:
        snapshot, spec = self._snapshot, waiter.spec
        if not ((eq_class.lacks_room or eq_class.lacks_quota) and self._running.preemptible):
            return None
        if eq_class.lacks_quota and self._out.reservations.quota_refusal(spec, self._now):
            return None
        binding = binding_forecast(self._out.reservations, self._shares, spec, self._now)
        base_mask = binding.reservation_mask(snapshot.table) if binding else NO_MASK
        with snapshot.trial():
            if binding:
                binding.hide_pools(snapshot)
            eviction = choose_victims(
                snapshot,
                self._shares,
                waiter,
                eq_class.policy_result,
                base_mask,
                self._running.preemptible,
                self._out.victims,
                self._now,
            )
        searched, eq_class.searched_in_vain = eq_class.searched_in_vain, False
        eq_class.would_evict = bool(eviction) and eq_class.patient and eq_class in self._out.open and not searched
        if eviction is None or eq_class.would_evict:
            return None
        return Start(eq_class, waiter, eviction.result, eviction.victims, pinned=True)

    def _reconsider(self, former: Reservations, *, final: bool) -> list[str]:
        """Wake what a reservation held back, if that has changed or ended. Returns the hosts that it had.

        Until the reservations are `final`, one that has yet to be made again counts as standing, if it is a follower's
        or keeps a pool or a quota. A wake-up voids a policy result, so it would end the pass before it got that far.
        """
        changed = []
        for old in former:
            new = self._out.reservations.of(key := old.reservation.key)
            may_stand = old.reservation.follows or old.pools or old.spare_quota
            pending = new is None and may_stand and key in self._room.waiters and not final
            if (
                key not in self._reconsidered
                and not pending
                and (new is None or new.terms != old.terms or (self._stale and new is not old))
            ):
                self._reconsidered.add(key)
                changed.append(old)
        hosts = [name for each in changed for name in each.usage]
        if hosts and not final:
            self._freed.add(hosts)
        shared = any(each.pools or each.spare_quota for each in changed)
        for each in self._room.equivalence_classes.values() if shared else ():
            off_hosts = each.spec.shares_records or each.lacks_quota
            if each.behind_reservation and off_hosts and not each.awake and each not in self._out.refusals:
                each.wake()
                self._out.hurried |= final
        return hosts

    def _backfill(self, reserver: Reserver, callers: Sequence[EquivalenceClass], above: float = -math.inf) -> None:
        out, room, first, unevaluated = self._out, self._room, len(self._out.starts), 0
        freed = at_first = self._freed_room(out.reservations.first)

        def may_start(eq_class: EquivalenceClass) -> bool:
            return (
                not eq_class.awake
                and freed.may_help(eq_class)
                and eq_class not in out.refusals
                and self._out.has_more(eq_class)
            )

        classes_by = room.by_length if self._queue_policy.shortest_first else room.by_age
        sleepers = (filter(may_start, classes) for classes in classes_by.values()) if freed.helps_any(room) else ()
        turns = RankedMerge(self._backfill_rank, sleepers)
        for eq_class in [
            each for each in (*room.equivalence_classes.values(), *callers) if each.awake and self._out.has_more(each)
        ]:
            turns.add(eq_class)
        for eq_class in turns:
            if eq_class.spec.priority <= above:
                break
            if not (eq_class.awake or freed.may_help(eq_class)):
                continue
            if self._must_stop(eq_class) or unevaluated == _EVALUATED_TOGETHER:
                out.unfinished = True
                break
            if slept := not eq_class.awake:
                eq_class.wake()
            if not eq_class.evaluated:
                out.unfinished, unevaluated = True, unevaluated + 1
            elif self._start_early(reserver, eq_class):
                reserver.outdated = True
                freed = freed.anew()
                if not freed.helps_any(room):
                    turns.close_sources()
                if self._out.has_more(eq_class):
                    eq_class.awake = not slept or freed.may_help(eq_class)
                    turns.add(eq_class)
        if above == -math.inf:
            self._start_more(reserver, out.starts[first:], at_first)

    def _backfill_rank(self, eq_class: EquivalenceClass) -> Rank:
        waiter = self._out.next_of(eq_class)
        return backfill_rank(self._queue_policy, self._shares, self._running, self._now, eq_class, waiter)

    def _start_early(self, reserver: Reserver, eq_class: EquivalenceClass) -> bool:
        self._protect_followers(reserver, eq_class.spec.priority)
        waiter, start = self._out.next_of(eq_class), None
        with self._isolating(eq_class):
            start = self._try(eq_class, waiter) or self._evict(eq_class, waiter)
        if start:
            self._keep(start)
        return start is not None

    def _start_more(self, reserver: Reserver, backfilled: Sequence[Start], freed: FreedRoom) -> None:
        """Backfill took waiters one by one. Matched together, more of them may fit."""
        out = self._out
        all_were_tried = not out.unfinished
        candidates = self._matcher.candidates_beside(backfilled, freed)
        for start in candidates:
            self._protect_followers(reserver, start.waiter.spec.priority)
        if not (candidates and self._matcher.match(backfilled, candidates) and all_were_tried):
            return
        for start in candidates:
            if start.result.grants:
                eq_class = start.equivalence_class
                if eq_class.ruled and not eq_class.awake and eq_class not in out.refusals:
                    eq_class.wake()  # Its policy result is as old as its last try. The room stays free for its next.
                else:
                    self._keep(start)
                out.unfinished = True
