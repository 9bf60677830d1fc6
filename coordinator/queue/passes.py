"""One pass over the queue: start waiters in order, reserve room for the first that is blocked, and backfill."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from coordinator.queue.backfill import Merge, backfill_rank
from coordinator.queue.cohorts import LACKS_ROOM, Cohort, WaitingRoom
from coordinator.queue.eviction import fewest_victims
from coordinator.queue.forecast import Promise, forecast
from coordinator.queue.freed import Freed, FreedRoom
from coordinator.queue.order import Discipline, Line, Rank, Shares
from coordinator.queue.rematch import Start, has_choice, is_matchable, rematch
from coordinator.queue.running import Running
from scheduler.bars import RESERVED
from scheduler.booking import book
from scheduler.errors import NoFit, PlacementFailed, Refusal, TooLarge, Undecided
from scheduler.fit import NO_NEEDS, Needs
from scheduler.placement.place import PlacementResult, place
from scheduler.placement.snapshot import Snapshot
from scheduler.requests import RequestRecord, RequestSpec, hosts_of

_TRIES = 200  # The event loop waits for a pass. What is left over goes into the next.
_HOPEFULS, _HOPEFULS_PER_START = 20, 4  # How far down the queue the matcher looks.
_SCREENED_TOGETHER = 20


@dataclass
class Outcome:
    starts: list[Start] = field(default_factory=list)
    refusals: dict[Cohort, Refusal] = field(default_factory=dict)
    """Of the cohorts that were put to sleep."""
    open: dict[Cohort, PlacementResult] = field(default_factory=dict)
    """Those among them that take a search."""
    errors: dict[Cohort, Exception] = field(default_factory=dict)
    """Those among them whose try raised."""
    promise: Promise | None = None
    vacated: list[str] = field(default_factory=list)
    """Hosts that starts were moved away from, which those who were refused before may be able to use."""
    unfinished: bool = False
    reviewed: bool = False
    """Whether it got as far as the reservation."""


@dataclass(frozen=True)
class Setting:
    """What lasts from one pass to the next."""

    room: WaitingRoom
    running: Running
    freed: Freed
    discipline: Discipline


class Pass:
    def __init__(self, setting: Setting, scene: Snapshot, shares: Shares, now: float) -> None:
        self._room, self._running, self._freed = setting.room, setting.running, setting.freed
        self._discipline = setting.discipline
        self._scene = scene
        self._shares = shares
        self._now = now
        self._out = Outcome()
        self._tries = self._polished = 0
        self._started: dict[Cohort, int] = {}

    def run(self, callers: Sequence[Cohort], promise: Promise | None, *, stale: bool) -> Outcome:
        """`promise` is the last pass's, which is made anew if it is `stale`. The scene is left with the starts."""
        out, freed = self._out, self._freed_room(None)
        out.promise = promise

        def counts(cohort: Cohort) -> bool:
            return cohort.awake or (cohort.lacks_room and (not cohort.hopeless or freed.may_help(cohort)))

        starving_before = self._now - self._discipline.starving_seconds
        line = Line(self._room, self._shares, self._running.estimate, starving_before, counts, callers)
        turns = iter(line)
        for cohort, waiter in turns:
            if not cohort.awake and (cohort.behind_reservation or freed.may_help(cohort)):
                cohort.wake()
            if self._must_stop() or not cohort.screened:
                for later, _ in () if cohort.screened else itertools.islice(turns, _SCREENED_TOGETHER):
                    if not later.awake and freed.may_help(later):
                        later.wake()
                self._polish(freed)
                out.unfinished = True
                return out
            tried = cohort.awake or self._shares.over_quota(waiter.spec)
            if tried and self._start_in_turn(cohort, waiter):
                continue
            line.drop(cohort)
            if not (cohort.patient and cohort.lacks_room) or cohort.hopeless:
                continue
            self._polish(freed)
            if stale or tried or out.starts or not promise or promise.reservation.key != waiter.spec.key:
                out.promise = self._forecast(cohort, waiter)
            if out.promise:
                out.reviewed = True
                if not promise or stale or (promise.reservation, promise.usage) != _terms(out.promise):
                    self._reconsider(promise)
                self._backfill(callers)
                return out
            cohort.hopeless, stale = True, True
        out.promise, out.reviewed = None, True
        self._polish(freed)
        return out

    def judge(self, cohort: Cohort, promise: Promise | None) -> Start | Refusal:
        """What one request would get, if nobody else started."""
        self._out.promise = promise
        with self._scene.trial():
            start = self._try(cohort, cohort.waiters[0], promise) or self._evict(cohort, cohort.waiters[0], promise)
        return start or self._out.refusals[cohort]

    @contextmanager
    def _isolating(self, cohort: Cohort) -> Iterator[None]:
        """If the work on one cohort raises, take it back and put the cohort to sleep."""
        mark = self._scene.mark()
        try:
            yield
        except Exception as error:
            self._scene.undo(mark)
            cohort.sleep(refusal := PlacementFailed.of_a_bug())
            self._out.refusals[cohort], self._out.errors[cohort] = refusal, error
            self._out.open.pop(cohort, None)

    def _freed_room(self, promise: Promise | None) -> FreedRoom:
        return FreedRoom(self._scene.table, self._freed, self._running, self._now, promise)

    def _must_stop(self) -> bool:
        return self._tries >= _TRIES or self._evicted()

    def _evicted(self) -> bool:
        """Room that an eviction leaves over can be used only once it has been committed."""
        return bool(self._out.starts and self._out.starts[-1].victims)

    def _start_in_turn(self, cohort: Cohort, waiter: RequestRecord) -> bool:
        start = None
        with self._isolating(cohort):
            start = self._try(cohort, waiter, None) or self._make_way(cohort, waiter)
            start = start or self._evict(cohort, waiter, None)
        if start:
            self._keep(start)
        return start is not None

    def _keep(self, start: Start) -> None:
        self._out.starts.append(start)
        self._out.refusals.pop(start.cohort, None)
        self._out.open.pop(start.cohort, None)
        self._started[start.cohort] = self._started.get(start.cohort, 0) + 1
        start.cohort.awake, start.cohort.hopeless = True, False
        start.cohort.would_evict = start.cohort.searched_in_vain = False
        self._shares.add(start.waiter.spec, start.finding.grants)

    def _try(self, cohort: Cohort, waiter: RequestRecord, promise: Promise | None) -> Start | None:
        """Book it in the scene, or put its cohort to sleep."""
        scene, spec = self._scene, waiter.spec
        self._tries += 1
        bound = promise if promise and promise.reservation.binds(spec, self._now) else None
        if over := self._shares.over_quota(spec):
            finding, spare = PlacementResult(refusal=over), False
        else:
            finding, spare = self._find(cohort, waiter, bound, NO_NEEDS)
            if not self._shares.allows(spec, finding.grants):
                finding, spare = self._find(cohort, waiter, bound, self._shares.bars(spec))
        if finding.refusal:
            cohort.sleep(finding.refusal, behind_reservation=spare)
            self._out.refusals[cohort] = finding.refusal
            if isinstance(finding.refusal, Undecided):
                self._out.open[cohort] = finding
            return None
        scene.book(spec, finding.grants, 1)
        allowed = bound.bars(scene.table).passing if bound else None
        return Start(cohort, waiter, finding, allowed=allowed, pinned=spare or self._shares.limits_hosts(spec))

    def _find(
        self, cohort: Cohort, waiter: RequestRecord, bound: Promise | None, bars: Needs
    ) -> tuple[PlacementResult, bool]:
        """Also says whether the reserved hosts made a difference."""
        scene, spec = self._scene, waiter.spec
        searched, cohort.searched = cohort.searched, None
        if searched and _still_fits(scene, spec, searched, bound):
            return searched, True
        if bound is None:
            return place(scene, spec, cohort.screening, bars), False
        with scene.trial():
            bound.hide_pools(scene)
            elsewhere = place(scene, spec, cohort.screening, bound.bars(scene.table, bars))
            if elsewhere.refusal is None or elsewhere.refusal.code not in LACKS_ROOM:
                return elsewhere, False
            if spec.plain and len(spec.members) == 1 and RESERVED not in elsewhere.refusal.facts["reasons"]:
                return elsewhere, False
            bound.hide_hosts(scene)
            spare = place(scene, spec, cohort.screening, bars)
        return spare if spare.grants or isinstance(spare.refusal, Undecided) else elsewhere, True

    def _make_way(self, cohort: Cohort, waiter: RequestRecord) -> Start | None:
        """Move the starts of this pass, if that makes room for one more."""
        movable = self._movable(self._out.starts)
        if not (cohort.lacks_room and is_matchable(cohort) and any(each.cohort is not cohort for each in movable)):
            return None
        if self._shares.limits_hosts(waiter.spec) or not has_choice(self._scene, movable):
            return None
        start = Start(cohort, waiter)
        self._tries += len(movable) // 10
        return start if rematch(self._scene, [*movable, start], self._now, all_or_none=True) else None

    def _evict(self, cohort: Cohort, waiter: RequestRecord, promise: Promise | None) -> Start | None:
        if not (cohort.lacks_room and self._running.preemptible):
            return None
        scene, spec = self._scene, waiter.spec
        bound = promise and promise.reservation.binds(spec, self._now)
        bars = self._shares.bars(spec, promise.bars(scene.table) if promise and bound else NO_NEEDS)
        with scene.trial():
            if promise and bound:
                promise.hide_pools(scene)
            eviction = fewest_victims(scene, spec, cohort.screening, bars, self._running.preemptible.values())
        searched, cohort.searched_in_vain = cohort.searched_in_vain, False
        cohort.would_evict = bool(eviction) and cohort.patient and cohort in self._out.open and not searched
        if cohort.would_evict:
            return None
        return Start(cohort, waiter, eviction.finding, eviction.victims, pinned=True) if eviction else None

    def _forecast(self, cohort: Cohort, waiter: RequestRecord) -> Promise | None:
        self._tries += 5
        just_started = (each.waiter.started(each.finding.grants, self._now) for each in self._out.starts)
        timed = (each for each in just_started if each.spec.duration or each.spec.max_runtime)
        ending, bars = [*self._running.ending.values(), *timed], self._shares.bars(waiter.spec)
        with self._isolating(cohort):
            return forecast(self._scene, waiter.spec, cohort.screening, ending, self._now, bars)
        return None

    def _movable(self, starts: Sequence[Start]) -> list[Start]:
        return [each for each in starts if not each.pinned and is_matchable(each.cohort)]

    def _left(self, cohort: Cohort) -> Iterator[RequestRecord]:
        return itertools.islice(cohort.waiters, self._started.get(cohort, 0), None)

    def _untried(self, freed: FreedRoom) -> Iterator[Cohort]:
        yield from (each for each in self._room.cohorts.values() if each.awake)
        yield from (each for each in freed.hopefuls(self._room) if each not in self._out.refusals)

    def _hopefuls(self, cohorts: Iterable[Cohort], starts: int) -> list[Start]:
        """Waiters to be matched together with so many that start."""
        fitting = (each for each in cohorts if each.screened and is_matchable(each))
        waiters = ((each, waiter) for each in fitting for waiter in itertools.islice(self._left(each), starts + 4))
        most = _HOPEFULS + _HOPEFULS_PER_START * starts
        return [Start(each, waiter, required=False) for each, waiter in itertools.islice(waiters, most)]

    def _rematch(self, movable: Sequence[Start], hopefuls: Sequence[Start]) -> bool:
        before = [each.finding.grants for each in movable]
        matched = rematch(self._scene, [*movable, *hopefuls], self._now)
        for start, grants in zip(movable, before, strict=True):
            self._out.vacated += hosts_of(grants) if grants != start.finding.grants else ()
        return matched

    def _polish(self, freed: FreedRoom) -> None:
        """Choose the hosts of those that start in order so as to waste least, and leave the most to the others."""
        movable = self._movable(self._out.starts)
        if not movable or self._evicted() or len(movable) == self._polished or not has_choice(self._scene, movable):
            return
        self._polished = len(movable)
        hopefuls = self._hopefuls(_distinct(self._untried(freed)), len(movable))
        if len({each.cohort for each in (*movable, *hopefuls)}) > 1:
            self._rematch(movable, hopefuls)
            for each in hopefuls:
                self._scene.book(each.waiter.spec, each.finding.grants, -1)

    def _reconsider(self, former: Promise | None) -> None:
        """What the reservation held back may be allowed under the new one."""
        promises = [each for each in (former, self._out.promise) if each]
        self._freed.add(name for each in promises for name in each.usage)
        for cohort in self._room.cohorts.values() if any(each.pools for each in promises) else ():
            if cohort.behind_reservation and cohort.spec.shares_records and cohort not in self._out.refusals:
                cohort.wake()

    def _backfill(self, callers: Sequence[Cohort]) -> None:
        out, room, first, unscreened = self._out, self._room, len(self._out.starts), 0
        freed = at_first = self._freed_room(out.promise)

        def is_hopeful(cohort: Cohort) -> bool:
            return not cohort.awake and freed.may_help(cohort) and cohort not in out.refusals and self._has_more(cohort)

        roll = room.by_length if self._discipline.shortest_first else room.by_age
        sleepers = (filter(is_hopeful, cohorts) for cohorts in roll.values()) if freed.helps_any(room) else ()
        turns = Merge(self._backfill_rank, sleepers)
        for cohort in [each for each in (*room.cohorts.values(), *callers) if each.awake and self._has_more(each)]:
            turns.add(cohort)
        for cohort in turns:
            if not (cohort.awake or freed.may_help(cohort)):
                continue
            if self._must_stop() or unscreened == _SCREENED_TOGETHER:
                out.unfinished = True
                break
            if slept := not cohort.awake:
                cohort.wake()
            if not cohort.screened:
                out.unfinished, unscreened = True, unscreened + 1
            elif self._start_early(cohort):
                freed = freed.anew()
                if not freed.helps_any(room):
                    turns.close_sources()
                if self._has_more(cohort):
                    cohort.awake = not slept or freed.may_help(cohort)
                    turns.add(cohort)
        self._start_more(self._movable(out.starts[first:]), at_first)

    def _has_more(self, cohort: Cohort) -> bool:
        return self._started.get(cohort, 0) < len(cohort.waiters)

    def _backfill_rank(self, cohort: Cohort) -> Rank:
        waiter = cohort.waiters[self._started.get(cohort, 0)]
        return backfill_rank(self._discipline, self._shares, self._running, self._now, cohort, waiter)

    def _start_early(self, cohort: Cohort) -> bool:
        promise, waiter = self._out.promise, cohort.waiters[self._started.get(cohort, 0)]
        start = None
        with self._isolating(cohort):
            start = self._try(cohort, waiter, promise) or self._evict(cohort, waiter, promise)
        if start:
            self._keep_early(start)
        return start is not None

    def _keep_early(self, start: Start) -> None:
        assert self._out.promise
        if start.allowed is not None:
            self._out.promise.outlasted_by(start.waiter.spec, start.finding.grants)
        self._keep(start)

    def _start_more(self, movable: list[Start], freed: FreedRoom) -> None:
        """Backfill took waiters one by one. Matched together, more of them may fit."""
        out, promise = self._out, self._out.promise
        assert promise
        if not movable or self._evicted() or not has_choice(self._scene, movable):
            return
        unreserved, all_were_tried = promise.bars(self._scene.table).passing, not out.unfinished
        first = self._room.cohort_of(promise.reservation.key)
        blocked = (each for each in out.refusals if each.lacks_room and each is not first)
        others = _distinct(itertools.chain(blocked, self._untried(freed)))
        hopefuls = self._hopefuls((each for each in others if not self._shares.capped(each.spec.tenant)), len(movable))
        for start in hopefuls:
            start.allowed = unreserved if promise.reservation.binds(start.cohort.spec, self._now) else None
        if not (hopefuls and self._rematch(movable, hopefuls)):
            return
        for start in hopefuls:
            if start.finding.grants and all_were_tried:
                if start.cohort.ruled and not start.cohort.awake and start.cohort not in out.refusals:
                    start.cohort.wake()  # Its screening is as old as its last try. The room stays free for its next.
                else:
                    self._keep_early(start)
                out.unfinished = True


def _terms(promise: Promise) -> tuple[object, object]:
    return promise.reservation, promise.usage


def _distinct(cohorts: Iterable[Cohort]) -> Iterator[Cohort]:
    seen = set[Cohort]()
    for cohort in cohorts:
        if cohort not in seen:
            seen.add(cohort)
            yield cohort


def _still_fits(scene: Snapshot, spec: RequestSpec, finding: PlacementResult, bound: Promise | None) -> bool:
    """As to hosts. Pools and rules are checked at the commit."""
    with scene.trial():
        if bound:
            bound.hide_hosts(scene)
        try:
            book(scene.table.hosts, spec, finding.grants)
        except (NoFit, TooLarge):
            return False
    return True
