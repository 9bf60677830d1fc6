"""Choose which starts of a pass may move, and which other waiters go to the matcher with them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from coordinator.queue.forecast import FreedRoom
from coordinator.queue.free_room import binding_forecast
from coordinator.queue.pass_result import PassResult
from coordinator.queue.rematch import Start, has_choice, is_matchable, rematch
from coordinator.queue.shares import Shares
from coordinator.queue.waiters import EquivalenceClass, WaitingRoom
from scheduler.model.requests import RequestRecord, RequestSpec, hosts_of
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import Mask

_CANDIDATES, _CANDIDATES_PER_START = 20, 4  # How far down the queue the matcher looks.


class PassMatcher:
    """The matching within one pass. It moves starts in the snapshot, and leaves it to the pass to add any."""

    def __init__(self, room: WaitingRoom, snapshot: Snapshot, shares: Shares, now: float, out: PassResult) -> None:
        self._room = room
        self._snapshot = snapshot
        self._shares = shares
        self._now = now
        self._out = out
        self._fixed = self._matched = 0

    def fix_starts(self) -> None:
        """A reservation counts the starts so far where they stand, so they must not be matched anew."""
        self._fixed, self._matched = len(self._out.starts), 0

    def match_starts(self, freed: FreedRoom) -> None:
        """Choose the hosts of those that start in order so as to waste least, and leave the most to the others."""
        movable = _movable(self._out.starts[self._fixed :])
        if len(movable) == self._matched or not self._can_move(movable):
            return
        self._matched = len(movable)
        candidates = self._candidates(_distinct(self._untried(freed)), len(movable))
        if _differ(movable[0].equivalence_class, (*movable, *candidates)):
            self.match(movable, candidates)
            for each in candidates:
                self._snapshot.book(each.waiter.spec, each.result.grants, -1)

    def in_the_way_of(self, eq_class: EquivalenceClass, waiter: RequestRecord) -> list[Start]:
        """The starts whose moving might make room for a waiter that was refused."""
        movable = _movable(self._out.starts[self._fixed :])
        if not (eq_class.lacks_room and is_matchable(eq_class) and _differ(eq_class, movable)):
            return []
        return movable if not self._shares.limits_hosts(waiter.spec) and has_choice(self._snapshot, movable) else []

    def make_room(self, movable: Sequence[Start], eq_class: EquivalenceClass, waiter: RequestRecord) -> Start | None:
        start = Start(eq_class, waiter, allowed=self._unreserved(waiter.spec))
        return start if rematch(self._snapshot, [*movable, start], self._now, all_or_none=True) else None

    def candidates_beside(self, backfilled: Sequence[Start], freed: FreedRoom) -> list[Start]:
        """The waiters that might fit as well, if they were matched together with those that backfill started."""
        out, movable = self._out, _movable(backfilled)
        if not self._can_move(movable):
            return []
        leaders = [
            self._room.equivalence_class_of(each.reservation.key)
            for each in out.reservations
            if not each.reservation.follows
        ]
        blocked = (each for each in out.refusals if each.lacks_room)
        others = (each for each in _distinct(itertools.chain(blocked, self._untried(freed))) if each not in leaders)
        uncapped = (each for each in others if not self._shares.capped(each.spec.tenant))
        return self._candidates(uncapped, len(movable))

    def match(self, starts: Sequence[Start], candidates: Sequence[Start]) -> bool:
        """Match those starts that may move, and book the candidates that fit. If that fails, nothing has changed."""
        movable = _movable(starts)
        before = [each.result.grants for each in movable]
        for each in candidates:
            each.allowed = self._unreserved(each.waiter.spec)
        matched = rematch(self._snapshot, [*movable, *candidates], self._now)
        for start, grants in zip(movable, before, strict=True):
            self._out.vacated += hosts_of(grants) if grants != start.result.grants else ()
        return matched

    def _can_move(self, movable: Sequence[Start]) -> bool:
        return bool(movable) and not self._out.victims and has_choice(self._snapshot, movable)

    def _untried(self, freed: FreedRoom) -> Iterator[EquivalenceClass]:
        yield from (each for each in self._room.equivalence_classes.values() if each.awake)
        yield from (each for each in freed.candidates(self._room) if each not in self._out.refusals)

    def _candidates(self, classes: Iterable[EquivalenceClass], starts: int) -> list[Start]:
        """Waiters to be matched together with so many that start."""
        fitting = (each for each in classes if each.evaluated and is_matchable(each))
        waiters = (
            (each, waiter) for each in fitting for waiter in itertools.islice(self._out.rest_of(each), starts + 4)
        )
        most = _CANDIDATES + _CANDIDATES_PER_START * starts
        return [Start(each, waiter, required=False) for each, waiter in itertools.islice(waiters, most)]

    def _unreserved(self, spec: RequestSpec) -> Mask | None:
        binding = binding_forecast(self._out.reservations, self._shares, spec, self._now)
        return binding.reservation_mask(self._snapshot.table).passing if binding else None


def _movable(starts: Sequence[Start]) -> list[Start]:
    return [each for each in starts if not each.pinned and is_matchable(each.equivalence_class)]


def _differ(eq_class: EquivalenceClass, starts: Iterable[Start]) -> bool:
    """Whether the matcher could tell any of them from that equivalence class. If not, it has nothing to gain."""

    def shape(each: EquivalenceClass) -> tuple[object, ...]:
        return each.spec.members, each.spec.constraints, each.policy_result

    return any(
        each.equivalence_class is not eq_class and shape(each.equivalence_class) != shape(eq_class) for each in starts
    )


def _distinct(classes: Iterable[EquivalenceClass]) -> Iterator[EquivalenceClass]:
    seen = set[EquivalenceClass]()
    for eq_class in classes:
        if eq_class not in seen:
            seen.add(eq_class)
            yield eq_class
