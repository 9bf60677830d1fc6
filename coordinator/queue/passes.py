"""One pass over the queue: start waiters in order, reserve room for the first that is blocked, and backfill."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from coordinator.queue.eviction import fewest_victims
from coordinator.queue.forecast import Forecast, FreedHosts, FreedRoom, forecast
from coordinator.queue.order import QueuePolicy, Rank, RankedMerge, RunningWork, Shares, StartOrder, backfill_rank
from coordinator.queue.rematch import Start, has_choice, is_matchable, rematch
from coordinator.queue.waiters import LACKS_ROOM, EquivalenceClass, WaitingRoom
from scheduler.model.booking import book
from scheduler.model.errors import NoFit, PlacementFailed, Refusal, TooLarge, Undecided
from scheduler.model.requests import RequestRecord, RequestSpec, hosts_of
from scheduler.placement.fit import NO_MASK, FeasibilityMask
from scheduler.placement.place import PlacementResult, place
from scheduler.placement.snapshot import Snapshot
from scheduler.shard.reservations import RESERVED

_TRIES = 200  # Also where time stands still. What is left over goes into the next pass.
_LEAST_TRIES = 2  # However late it is: the first blocked waiter, and one more.
_HOPEFULS, _HOPEFULS_PER_START = 20, 4  # How far down the queue the matcher looks.
_SCREENED_TOGETHER = 20


@dataclass
class PassResult:
    starts: list[Start] = field(default_factory=list)
    refusals: dict[EquivalenceClass, Refusal] = field(default_factory=dict)
    """Of the equivalence classes that were put to sleep."""
    open: dict[EquivalenceClass, PlacementResult] = field(default_factory=dict)
    """Those among them that take a search."""
    errors: dict[EquivalenceClass, Exception] = field(default_factory=dict)
    """Those among them whose try raised."""
    promise: Forecast | None = None
    vacated: list[str] = field(default_factory=list)
    """Hosts that starts were moved away from, which those who were refused before may be able to use."""
    unfinished: bool = False
    exhausted: bool = False
    """Whether it is unfinished for lack of time or tries."""
    reviewed: bool = False
    """Whether it got as far as the reservation."""


@dataclass(frozen=True)
class PassState:
    """What lasts from one pass to the next."""

    room: WaitingRoom
    running: RunningWork
    freed: FreedHosts
    queue_policy: QueuePolicy


class Pass:
    def __init__(
        self, setting: PassState, snapshot: Snapshot, shares: Shares, now: float, is_late: Callable[[], bool] = bool
    ) -> None:
        self._room, self._running, self._freed = setting.room, setting.running, setting.freed
        self._queue_policy = setting.queue_policy
        self._snapshot = snapshot
        self._shares = shares
        self._now = now
        self._out = PassResult()
        self._is_late = is_late
        self._tries = self._tried = self._polished = 0
        self._victims: list[RequestRecord] = []
        self._highest_victim = -math.inf
        self._started: dict[EquivalenceClass, int] = {}

    def run(self, callers: Sequence[EquivalenceClass], promise: Forecast | None, *, stale: bool) -> PassResult:
        """`promise` is the last pass's, which is made anew if it is `stale`. The snapshot is left with the starts."""
        out, freed = self._out, self._freed_room(None)
        out.promise = promise

        def counts(equivalence_class: EquivalenceClass) -> bool:
            return equivalence_class.awake or (
                equivalence_class.lacks_room and (not equivalence_class.hopeless or freed.may_help(equivalence_class))
            )

        starving_before = self._now - self._queue_policy.starving_seconds
        line = StartOrder(self._room, self._shares, self._running.estimate, starving_before, counts, callers)
        turns = iter(line)
        for equivalence_class, waiter in turns:
            if not equivalence_class.awake and (
                equivalence_class.behind_reservation or freed.may_help(equivalence_class)
            ):
                equivalence_class.wake()
            if self._must_stop(equivalence_class) or not equivalence_class.screened:
                for later, _ in () if equivalence_class.screened else itertools.islice(turns, _SCREENED_TOGETHER):
                    if not later.awake and freed.may_help(later):
                        later.wake()
                self._polish(freed)
                out.unfinished = True
                return out
            tried = equivalence_class.awake or self._shares.over_quota(waiter.spec)
            if tried and self._start_in_turn(equivalence_class, waiter):
                continue
            line.drop(equivalence_class)
            if not (equivalence_class.patient and equivalence_class.lacks_room) or equivalence_class.hopeless:
                continue
            if self._victims:  # A forecast would count them as running.
                out.unfinished = True
                return out
            self._polish(freed)
            if stale or tried or out.starts or not promise or promise.reservation.key != waiter.spec.key:
                out.promise = self._forecast(equivalence_class, waiter)
            if out.promise:
                out.reviewed = True
                if not promise or stale or (promise.reservation, promise.usage) != _terms(out.promise):
                    self._reconsider(promise)
                self._backfill(callers)
                return out
            equivalence_class.hopeless, stale = True, True
        out.promise, out.reviewed = None, True
        self._polish(freed)
        return out

    def judge(self, equivalence_class: EquivalenceClass, promise: Forecast | None) -> Start | Refusal:
        """What one request would get, if nobody else started."""
        self._out.promise = promise
        with self._snapshot.trial():
            start = self._try(equivalence_class, equivalence_class.waiters[0], promise) or self._evict(
                equivalence_class, equivalence_class.waiters[0], promise
            )
        return start or self._out.refusals[equivalence_class]

    @contextmanager
    def _isolating(self, equivalence_class: EquivalenceClass) -> Iterator[None]:
        """If the work on one equivalence class raises, take it back and put the equivalence class to sleep."""
        mark = self._snapshot.mark()
        try:
            yield
        except Exception as error:
            self._snapshot.undo(mark)
            equivalence_class.sleep(refusal := PlacementFailed.of_a_bug())
            self._out.refusals[equivalence_class], self._out.errors[equivalence_class] = refusal, error
            self._out.open.pop(equivalence_class, None)

    def _freed_room(self, promise: Forecast | None) -> FreedRoom:
        return FreedRoom(self._snapshot.table, self._freed, self._running, self._now, promise)

    def _must_stop(self, next_up: EquivalenceClass) -> bool:
        """Victims wait again only once they are stored, and nobody whom they would be ahead of may start before."""
        if next_up.spec.priority <= self._highest_victim:
            return True
        self._out.exhausted = self._tries >= _TRIES or (self._tried >= _LEAST_TRIES and self._is_late())
        return self._out.exhausted

    def _start_in_turn(self, equivalence_class: EquivalenceClass, waiter: RequestRecord) -> bool:
        start = None
        with self._isolating(equivalence_class):
            start = self._try(equivalence_class, waiter, None) or self._make_way(equivalence_class, waiter)
            start = start or self._evict(equivalence_class, waiter, None)
        if start:
            self._keep(start)
        return start is not None

    def _keep(self, start: Start) -> None:
        if start.victims:
            self._book_eviction(start)
        self._out.starts.append(start)
        self._out.refusals.pop(start.equivalence_class, None)
        self._out.open.pop(start.equivalence_class, None)
        self._started[start.equivalence_class] = self._started.get(start.equivalence_class, 0) + 1
        start.equivalence_class.awake, start.equivalence_class.hopeless = True, False
        start.equivalence_class.would_evict = start.equivalence_class.searched_in_vain = False
        self._shares.add(start.waiter.spec, start.result.grants)

    def _book_eviction(self, start: Start) -> None:
        for earlier in self._out.starts:  # They are committed first, so they must not move into the victims' room.
            earlier.pinned = True
        for victim in start.victims:
            self._snapshot.credit(victim)
            self._highest_victim = max(self._highest_victim, victim.spec.priority)
        self._victims += start.victims
        self._snapshot.book(start.waiter.spec, start.result.grants, 1)

    def _try(
        self, equivalence_class: EquivalenceClass, waiter: RequestRecord, promise: Forecast | None
    ) -> Start | None:
        """Book it in the snapshot, or put its equivalence class to sleep."""
        snapshot, spec = self._snapshot, waiter.spec
        self._tries, self._tried = self._tries + 1, self._tried + 1
        bound = promise if promise and promise.reservation.binds(spec, self._now) else None
        if over := self._shares.over_quota(spec):
            result, spare = PlacementResult(refusal=over), False
        else:
            result, spare = self._find(equivalence_class, waiter, bound, NO_MASK)
            if not self._shares.allows(spec, result.grants):
                result, spare = self._find(equivalence_class, waiter, bound, self._shares.reservation_mask(spec))
        if result.refusal:
            equivalence_class.sleep(result.refusal, behind_reservation=spare)
            self._out.refusals[equivalence_class] = result.refusal
            if isinstance(result.refusal, Undecided):
                self._out.open[equivalence_class] = result
            return None
        snapshot.book(spec, result.grants, 1)
        allowed = bound.reservation_mask(snapshot.table).passing if bound else None
        return Start(
            equivalence_class, waiter, result, allowed=allowed, pinned=spare or self._shares.limits_hosts(spec)
        )

    def _find(
        self,
        equivalence_class: EquivalenceClass,
        waiter: RequestRecord,
        bound: Forecast | None,
        reservation_mask: FeasibilityMask,
    ) -> tuple[PlacementResult, bool]:
        """Also says whether the reserved hosts made a difference."""
        snapshot, spec = self._snapshot, waiter.spec
        searched, equivalence_class.searched = equivalence_class.searched, None
        if searched and _still_fits(snapshot, spec, searched, bound):
            return searched, True
        if bound is None:
            return place(snapshot, spec, equivalence_class.policy_result, reservation_mask), False
        with snapshot.trial():
            bound.hide_pools(snapshot)
            elsewhere = place(
                snapshot,
                spec,
                equivalence_class.policy_result,
                bound.reservation_mask(snapshot.table, reservation_mask),
            )
            if elsewhere.refusal is None or elsewhere.refusal.code not in LACKS_ROOM:
                return elsewhere, False
            if spec.plain and len(spec.members) == 1 and RESERVED not in elsewhere.refusal.facts["reasons"]:
                return elsewhere, False
            bound.hide_hosts(snapshot)
            spare = place(snapshot, spec, equivalence_class.policy_result, reservation_mask)
        return spare if spare.grants or isinstance(spare.refusal, Undecided) else elsewhere, True

    def _make_way(self, equivalence_class: EquivalenceClass, waiter: RequestRecord) -> Start | None:
        """Move the starts of this pass, if that makes room for one more."""
        movable = self._movable(self._out.starts)
        if not (
            equivalence_class.lacks_room and is_matchable(equivalence_class) and _differ(equivalence_class, movable)
        ):
            return None
        if self._shares.limits_hosts(waiter.spec) or not has_choice(self._snapshot, movable):
            return None
        start = Start(equivalence_class, waiter)
        self._tries += len(movable) // 10
        return start if rematch(self._snapshot, [*movable, start], self._now, all_or_none=True) else None

    def _evict(
        self, equivalence_class: EquivalenceClass, waiter: RequestRecord, promise: Forecast | None
    ) -> Start | None:
        if not (equivalence_class.lacks_room and self._running.preemptible):
            return None
        snapshot, spec = self._snapshot, waiter.spec
        bound = promise and promise.reservation.binds(spec, self._now)
        reservation_mask = self._shares.reservation_mask(
            spec, promise.reservation_mask(snapshot.table) if promise and bound else NO_MASK
        )
        with snapshot.trial():
            if promise and bound:
                promise.hide_pools(snapshot)
            eviction = fewest_victims(
                snapshot,
                spec,
                equivalence_class.policy_result,
                reservation_mask,
                self._running.preemptible,
                self._victims,
                self._now,
            )
        searched, equivalence_class.searched_in_vain = equivalence_class.searched_in_vain, False
        equivalence_class.would_evict = (
            bool(eviction) and equivalence_class.patient and equivalence_class in self._out.open and not searched
        )
        if eviction is None or equivalence_class.would_evict:
            return None
        return Start(equivalence_class, waiter, eviction.result, eviction.victims, pinned=True)

    def _forecast(self, equivalence_class: EquivalenceClass, waiter: RequestRecord) -> Forecast | None:
        self._tries += 5
        just_started = (each.waiter.started(each.result.grants, self._now) for each in self._out.starts)
        timed = (each for each in just_started if each.spec.duration or each.spec.max_runtime)
        ending, reservation_mask = [*self._running.ending.values(), *timed], self._shares.reservation_mask(waiter.spec)
        with self._isolating(equivalence_class):
            return forecast(
                self._snapshot, waiter.spec, equivalence_class.policy_result, ending, self._now, reservation_mask
            )
        return None

    def _movable(self, starts: Sequence[Start]) -> list[Start]:
        return [each for each in starts if not each.pinned and is_matchable(each.equivalence_class)]

    def _left(self, equivalence_class: EquivalenceClass) -> Iterator[RequestRecord]:
        return itertools.islice(equivalence_class.waiters, self._started.get(equivalence_class, 0), None)

    def _untried(self, freed: FreedRoom) -> Iterator[EquivalenceClass]:
        yield from (each for each in self._room.equivalence_classes.values() if each.awake)
        yield from (each for each in freed.hopefuls(self._room) if each not in self._out.refusals)

    def _hopefuls(self, equivalence_classes: Iterable[EquivalenceClass], starts: int) -> list[Start]:
        """Waiters to be matched together with so many that start."""
        fitting = (each for each in equivalence_classes if each.screened and is_matchable(each))
        waiters = ((each, waiter) for each in fitting for waiter in itertools.islice(self._left(each), starts + 4))
        most = _HOPEFULS + _HOPEFULS_PER_START * starts
        return [Start(each, waiter, required=False) for each, waiter in itertools.islice(waiters, most)]

    def _rematch(self, movable: Sequence[Start], hopefuls: Sequence[Start]) -> bool:
        before = [each.result.grants for each in movable]
        matched = rematch(self._snapshot, [*movable, *hopefuls], self._now)
        for start, grants in zip(movable, before, strict=True):
            self._out.vacated += hosts_of(grants) if grants != start.result.grants else ()
        return matched

    def _polish(self, freed: FreedRoom) -> None:
        """Choose the hosts of those that start in order so as to waste least, and leave the most to the others."""
        movable = self._movable(self._out.starts)
        if not movable or self._victims or len(movable) == self._polished or not has_choice(self._snapshot, movable):
            return
        self._polished = len(movable)
        hopefuls = self._hopefuls(_distinct(self._untried(freed)), len(movable))
        if _differ(movable[0].equivalence_class, (*movable, *hopefuls)):
            self._rematch(movable, hopefuls)
            for each in hopefuls:
                self._snapshot.book(each.waiter.spec, each.result.grants, -1)

    def _reconsider(self, former: Forecast | None) -> None:
        """What the reservation held back may be allowed under the new one."""
        promises = [each for each in (former, self._out.promise) if each]
        self._freed.add(name for each in promises for name in each.usage)
        for equivalence_class in (
            self._room.equivalence_classes.values() if any(each.pools for each in promises) else ()
        ):
            if (
                equivalence_class.behind_reservation
                and equivalence_class.spec.shares_records
                and equivalence_class not in self._out.refusals
            ):
                equivalence_class.wake()

    def _backfill(self, callers: Sequence[EquivalenceClass]) -> None:
        out, room, first, unscreened = self._out, self._room, len(self._out.starts), 0
        freed = at_first = self._freed_room(out.promise)

        def is_hopeful(equivalence_class: EquivalenceClass) -> bool:
            return (
                not equivalence_class.awake
                and freed.may_help(equivalence_class)
                and equivalence_class not in out.refusals
                and self._has_more(equivalence_class)
            )

        roll = room.by_length if self._queue_policy.shortest_first else room.by_age
        sleepers = (
            (filter(is_hopeful, equivalence_classes) for equivalence_classes in roll.values())
            if freed.helps_any(room)
            else ()
        )
        turns = RankedMerge(self._backfill_rank, sleepers)
        for equivalence_class in [
            each for each in (*room.equivalence_classes.values(), *callers) if each.awake and self._has_more(each)
        ]:
            turns.add(equivalence_class)
        for equivalence_class in turns:
            if not (equivalence_class.awake or freed.may_help(equivalence_class)):
                continue
            if self._must_stop(equivalence_class) or unscreened == _SCREENED_TOGETHER:
                out.unfinished = True
                break
            if slept := not equivalence_class.awake:
                equivalence_class.wake()
            if not equivalence_class.screened:
                out.unfinished, unscreened = True, unscreened + 1
            elif self._start_early(equivalence_class):
                freed = freed.anew()
                if not freed.helps_any(room):
                    turns.close_sources()
                if self._has_more(equivalence_class):
                    equivalence_class.awake = not slept or freed.may_help(equivalence_class)
                    turns.add(equivalence_class)
        self._start_more(self._movable(out.starts[first:]), at_first)

    def _has_more(self, equivalence_class: EquivalenceClass) -> bool:
        return self._started.get(equivalence_class, 0) < len(equivalence_class.waiters)

    def _backfill_rank(self, equivalence_class: EquivalenceClass) -> Rank:
        waiter = equivalence_class.waiters[self._started.get(equivalence_class, 0)]
        return backfill_rank(self._queue_policy, self._shares, self._running, self._now, equivalence_class, waiter)

    def _start_early(self, equivalence_class: EquivalenceClass) -> bool:
        promise, waiter = self._out.promise, equivalence_class.waiters[self._started.get(equivalence_class, 0)]
        start = None
        with self._isolating(equivalence_class):
            start = self._try(equivalence_class, waiter, promise) or self._evict(equivalence_class, waiter, promise)
        if start:
            self._keep_early(start)
        return start is not None

    def _keep_early(self, start: Start) -> None:
        assert self._out.promise
        if start.allowed is not None:
            self._out.promise.outlasted_by(start.waiter.spec, start.result.grants)
        self._keep(start)

    def _start_more(self, movable: list[Start], freed: FreedRoom) -> None:
        """Backfill took waiters one by one. Matched together, more of them may fit."""
        out, promise = self._out, self._out.promise
        assert promise
        if not movable or self._victims or not has_choice(self._snapshot, movable):
            return
        unreserved, all_were_tried = promise.reservation_mask(self._snapshot.table).passing, not out.unfinished
        first = self._room.equivalence_class_of(promise.reservation.key)
        blocked = (each for each in out.refusals if each.lacks_room and each is not first)
        others = _distinct(itertools.chain(blocked, self._untried(freed)))
        hopefuls = self._hopefuls((each for each in others if not self._shares.capped(each.spec.tenant)), len(movable))
        for start in hopefuls:
            start.allowed = unreserved if promise.reservation.binds(start.equivalence_class.spec, self._now) else None
        if not (hopefuls and self._rematch(movable, hopefuls)):
            return
        for start in hopefuls:
            if start.result.grants and all_were_tried:
                if (
                    start.equivalence_class.ruled
                    and not start.equivalence_class.awake
                    and start.equivalence_class not in out.refusals
                ):
                    # Its policy result is as old as its last try. The room stays free for its next.
                    start.equivalence_class.wake()
                else:
                    self._keep_early(start)
                out.unfinished = True


def _terms(promise: Forecast) -> tuple[object, object]:
    return promise.reservation, promise.usage


def _differ(equivalence_class: EquivalenceClass, starts: Iterable[Start]) -> bool:
    """Whether the matcher could tell any of them from that equivalence class. If not, it has nothing to gain."""

    def shape(each: EquivalenceClass) -> tuple[object, ...]:
        return each.spec.members, each.spec.constraints, each.policy_result

    return any(
        each.equivalence_class is not equivalence_class and shape(each.equivalence_class) != shape(equivalence_class)
        for each in starts
    )


def _distinct(equivalence_classes: Iterable[EquivalenceClass]) -> Iterator[EquivalenceClass]:
    seen = set[EquivalenceClass]()
    for equivalence_class in equivalence_classes:
        if equivalence_class not in seen:
            seen.add(equivalence_class)
            yield equivalence_class


def _still_fits(snapshot: Snapshot, spec: RequestSpec, result: PlacementResult, bound: Forecast | None) -> bool:
    """As to hosts. Pools and rules are checked at the commit."""
    with snapshot.trial():
        if bound:
            bound.hide_hosts(snapshot)
        try:
            book(snapshot.table.hosts, spec, result.grants)
        except (NoFit, TooLarge):
            return False
    return True
