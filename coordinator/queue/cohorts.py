"""The waiters, in cohorts that the cluster cannot tell apart. A cohort that is blocked sleeps until its cause may
have gone, so ten thousand waiters of one kind cost as little as one.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import msgpack

from scheduler.errors import NoRoom, Refusal, Undecided
from scheduler.hosts import HostSpec
from scheduler.placement.place import PlacementResult
from scheduler.placement.snapshot import UNSCREENED
from scheduler.requests import Hindrance, RequestRecord, RequestSpec
from scheduler.screening import Screening
from scheduler.selectors import Selector

LACKS_ROOM = (NoRoom.code, Undecided.code)
_MOST_APPETITES_CHECKED = 64

Appetite = tuple[Selector, tuple[str, ...]]
"""Where a member may stand, and which resources it takes."""


@dataclass(eq=False, slots=True)
class Cohort:
    spec: RequestSpec
    """Of any of them."""
    patient: bool = True
    """False for a caller who wants an answer now, and so reserves nothing."""
    waiters: list[RequestRecord] = field(default_factory=list)
    """The oldest first."""
    awake: bool = True
    hindrance: Hindrance | None = None
    refused_at: int = -1
    """The serial of the freed hosts when it was last refused."""
    behind_reservation: bool = False
    hopeless: bool = False
    """It would not fit even if the hosts were emptied, so it reserves nothing."""
    screened: bool = True
    screening: Screening = UNSCREENED
    ruled: bool = False
    """Whether a policy bears on it."""
    searched: PlacementResult | None = None
    """What a worker found for it, on a scene that may have changed since."""
    searches: int = 0
    would_evict: bool = False
    """It could start by evicting, but a search has first to show whether it needs to."""
    searched_in_vain: bool = False
    longest_run: float = field(init=False)
    needs: list[tuple[Appetite, tuple[int, ...]]] = field(init=False)
    """For each member, its appetite and how much it takes of each of those resources."""

    def __post_init__(self) -> None:
        self.longest_run = self.spec.longest_run
        self.needs = [((each.where, tuple(each.resources)), (*each.resources.values(),)) for each in self.spec.members]

    @property
    def lacks_room(self) -> bool:
        return self.hindrance is not None and self.hindrance.code in LACKS_ROOM

    def sleep(self, refusal: Refusal, *, behind_reservation: bool = False) -> None:
        self.awake, self.behind_reservation = False, behind_reservation
        self.hindrance = hindrance_of(refusal)

    def wake(self) -> None:
        self.awake, self.screened = True, not self.ruled


def hindrance_of(refusal: Refusal) -> Hindrance:
    return Hindrance(refusal.code, refusal.detail, refusal.facts.get("reasons", {}))


def age_order(record: RequestRecord) -> tuple[float, str]:
    return record.submitted_at, record.spec.id


class Roll(dict[str, list[Cohort]]):
    """Each tenant's cohorts, in an order that must not change for a cohort while it is listed."""

    def __init__(self, order: Callable[[Cohort], tuple[float | str, ...]]) -> None:
        self._order = order

    def enter(self, cohort: Cohort) -> None:
        bisect.insort(self.setdefault(cohort.spec.tenant, []), cohort, key=self._order)

    def strike(self, cohort: Cohort) -> None:
        own = self[cohort.spec.tenant]
        del own[bisect.bisect_left(own, self._order(cohort), key=self._order)]
        if not own:
            del self[cohort.spec.tenant]


class WaitingRoom:
    def __init__(self, is_ruled: Callable[[RequestSpec], bool]) -> None:
        self.cohorts: dict[bytes, Cohort] = {}
        self.waiters: dict[str, tuple[RequestRecord, bytes]] = {}
        self.by_age = Roll(lambda each: (-each.spec.priority, *age_order(each.waiters[0])))
        self.by_length = Roll(lambda each: (-each.spec.priority, each.longest_run, *age_order(each.waiters[0])))
        self.appetites: dict[Appetite, dict[Cohort, None]] = {}
        self.least: dict[Appetite, tuple[int, ...]] = {}
        """Nobody with that appetite takes less of any resource."""
        self._is_ruled = is_ruled

    def cohort_of(self, key: str) -> Cohort | None:
        return self.cohorts[self.waiters[key][1]] if key in self.waiters else None

    def add(self, record: RequestRecord) -> Cohort:
        spec = record.spec
        ruled = self._is_ruled(spec)  # A policy may look at any part of a request.
        traits = spec.tenant, spec.priority, spec.longest_run, spec.strategy, spec.members, spec.constraints
        signature = msgpack.encode(spec.key if ruled else traits)
        cohort = self.cohorts.get(signature)
        if cohort is None:
            cohort = self.cohorts[signature] = Cohort(spec, ruled=ruled, screened=not ruled, hindrance=record.hindrance)
            for appetite, amounts in cohort.needs:
                self.appetites.setdefault(appetite, {})[cohort] = None
                self.least[appetite] = tuple(map(min, amounts, self.least.get(appetite, amounts)))
        else:
            self._unlist(cohort)
        bisect.insort(cohort.waiters, record, key=age_order)
        self._list(cohort)
        self.waiters[spec.key] = record, signature
        return cohort

    def remove(self, key: str) -> None:
        if key not in self.waiters:
            return
        record, signature = self.waiters.pop(key)
        cohort = self.cohorts[signature]
        self._unlist(cohort)
        del cohort.waiters[bisect.bisect_left(cohort.waiters, age_order(record), key=age_order)]
        if cohort.waiters:
            self._list(cohort)
            return
        del self.cohorts[signature]
        for appetite in dict(cohort.needs):
            del self.appetites[appetite][cohort]
            if not self.appetites[appetite]:
                del self.appetites[appetite], self.least[appetite]

    def regroup(self) -> None:
        """Wakes everybody."""
        records = [record for record, _ in self.waiters.values()]
        for index in (self.cohorts, self.waiters, self.by_age, self.by_length, self.appetites, self.least):
            index.clear()
        for record in records:
            self.add(record)

    def may_want(self, host: HostSpec) -> bool:
        return len(self.appetites) > _MOST_APPETITES_CHECKED or any(
            host.takes(where) and all(resource in host.resources for resource in resources)
            for where, resources in self.appetites
        )

    def _list(self, cohort: Cohort) -> None:
        self.by_age.enter(cohort)
        self.by_length.enter(cohort)

    def _unlist(self, cohort: Cohort) -> None:
        self.by_age.strike(cohort)
        self.by_length.strike(cohort)
