"""The waiting requests, grouped into equivalence classes."""

import asyncio
import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import msgpack, structs

from coordinator.calls import Attempt
from ring.fairness import Shares
from scheduler.model.errors import NoRoom, OverQuota, Refusal, Undecided
from scheduler.model.hosts import HostSpec
from scheduler.model.requests import PENDING, PendingReason, RequestRecord, RequestSpec
from scheduler.model.selectors import Selector
from scheduler.placement.place import PlacementResult
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import NO_POLICIES

# The waiters, in equivalence classes that the cluster cannot tell apart. An equivalence class that is blocked sleeps
# until its cause may have gone, so ten thousand waiters of one kind cost as little as one.

LACKS_ROOM = (NoRoom.code, Undecided.code)
_MOST_APPETITES_CHECKED = 64

Appetite = tuple[Selector, tuple[str, ...]]
"""Where a member may stand, and which resources it takes."""


@dataclass(eq=False, slots=True)
class EquivalenceClass:
    spec: RequestSpec
    """Of any of them."""
    patient: bool = True
    """False for a caller who wants an answer now, and so reserves nothing."""
    waiters: list[RequestRecord] = field(default_factory=list)
    """The oldest first."""
    awake: bool = True
    pending_reason: PendingReason | None = None
    refused_at: int = -1
    """The serial of the freed hosts when it was last refused."""
    behind_reservation: bool = False
    hopeless: bool = False
    """It would not fit even if the hosts were emptied, so it reserves nothing."""
    screened: bool = True
    policy_result: PolicyResult = NO_POLICIES
    ruled: bool = False
    """Whether a policy bears on it."""
    searched: PlacementResult | None = None
    """What a worker found for it, on a snapshot that may have changed since."""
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
        return self.pending_reason is not None and self.pending_reason.code in LACKS_ROOM

    @property
    def lacks_quota(self) -> bool:
        return self.pending_reason is not None and self.pending_reason.code == OverQuota.code

    def sleep(self, refusal: Refusal, *, behind_reservation: bool = False) -> None:
        lacked_quota, self.pending_reason = self.lacks_quota, pending_reason_of(refusal)
        self.awake, self.behind_reservation = False, behind_reservation
        self.hopeless &= lacked_quota == self.lacks_quota

    def wake(self) -> None:
        self.awake, self.screened = True, not self.ruled


def pending_reason_of(refusal: Refusal) -> PendingReason:
    return PendingReason(refusal.code, refusal.detail, refusal.facts.get("reasons", {}))


def age_order(record: RequestRecord) -> tuple[float, str]:
    return record.submitted_at, record.spec.id


class ClassesByTenant(dict[str, list[EquivalenceClass]]):
    """Each tenant's equivalence classes, in an order that must not change for an equivalence class while it
    is listed."""

    def __init__(self, order: Callable[[EquivalenceClass], tuple[float | str, ...]]) -> None:
        self._order = order

    def enter(self, equivalence_class: EquivalenceClass) -> None:
        bisect.insort(self.setdefault(equivalence_class.spec.tenant, []), equivalence_class, key=self._order)

    def strike(self, equivalence_class: EquivalenceClass) -> None:
        own = self[equivalence_class.spec.tenant]
        del own[bisect.bisect_left(own, self._order(equivalence_class), key=self._order)]
        if not own:
            del self[equivalence_class.spec.tenant]


class WaitingRoom:
    def __init__(self, is_ruled: Callable[[RequestSpec], bool]) -> None:
        self.equivalence_classes: dict[bytes, EquivalenceClass] = {}
        self.waiters: dict[str, tuple[RequestRecord, bytes]] = {}
        self.places = Shares()
        self.by_age = ClassesByTenant(lambda each: (-each.spec.priority, *age_order(each.waiters[0])))
        self.by_length = ClassesByTenant(
            lambda each: (-each.spec.priority, each.longest_run, *age_order(each.waiters[0]))
        )
        self.appetites: dict[Appetite, dict[EquivalenceClass, None]] = {}
        self.least: dict[Appetite, tuple[int, ...]] = {}
        """Nobody with that appetite takes less of any resource."""
        self._is_ruled = is_ruled

    def equivalence_class_of(self, key: str) -> EquivalenceClass | None:
        return self.equivalence_classes[self.waiters[key][1]] if key in self.waiters else None

    def add(self, record: RequestRecord) -> EquivalenceClass:
        spec = record.spec
        ruled = self._is_ruled(spec)  # A policy may look at any part of a request.
        traits = spec.tenant, spec.priority, spec.longest_run, spec.strategy, spec.members, spec.constraints
        signature = msgpack.encode(spec.key if ruled else (traits, spec.preemptible, spec.max_runtime))
        equivalence_class = self.equivalence_classes.get(signature)
        if equivalence_class is None:
            equivalence_class = self._new_equivalence_class(signature, record, ruled=ruled)
        else:
            self._unlist(equivalence_class)
        bisect.insort(equivalence_class.waiters, record, key=age_order)
        self._list(equivalence_class)
        if spec.key not in self.waiters:
            self.places.add(spec.tenant, 1)
        self.waiters[spec.key] = record, signature
        return equivalence_class

    def remove(self, key: str) -> None:
        if key not in self.waiters:
            return
        record, signature = self.waiters.pop(key)
        self.places.add(record.spec.tenant, -1)
        equivalence_class = self.equivalence_classes[signature]
        self._unlist(equivalence_class)
        del equivalence_class.waiters[bisect.bisect_left(equivalence_class.waiters, age_order(record), key=age_order)]
        if equivalence_class.waiters:
            self._list(equivalence_class)
            return
        del self.equivalence_classes[signature]
        for appetite in dict(equivalence_class.needs):
            del self.appetites[appetite][equivalence_class]
            if not self.appetites[appetite]:
                del self.appetites[appetite], self.least[appetite]

    def regroup(self) -> None:
        """Wakes everybody."""
        before = dict(self.equivalence_classes)
        for index in (self.equivalence_classes, self.by_age, self.by_length, self.appetites, self.least):
            index.clear()
        regrouped: list[RequestRecord] = []
        for signature, old in before.items():
            if old.ruled or any(self._is_ruled(each.spec) for each in old.waiters):
                regrouped += old.waiters
            else:  # Adding them one by one would hold up the event loop.
                equivalence_class = self._new_equivalence_class(signature, old.waiters[0], ruled=False)
                equivalence_class.waiters += old.waiters
                self._list(equivalence_class)
        for record in regrouped:
            self.add(record)

    def may_want(self, host: HostSpec) -> bool:
        return len(self.appetites) > _MOST_APPETITES_CHECKED or any(
            host.takes(where) and all(resource in host.resources for resource in resources)
            for where, resources in self.appetites
        )

    def _new_equivalence_class(self, signature: bytes, first: RequestRecord, *, ruled: bool) -> EquivalenceClass:
        equivalence_class = self.equivalence_classes[signature] = EquivalenceClass(
            first.spec, ruled=ruled, screened=not ruled, pending_reason=first.pending_reason
        )
        for appetite, amounts in equivalence_class.needs:
            self.appetites.setdefault(appetite, {})[equivalence_class] = None
            self.least[appetite] = tuple(map(min, amounts, self.least.get(appetite, amounts)))
        return equivalence_class

    def _list(self, equivalence_class: EquivalenceClass) -> None:
        self.by_age.enter(equivalence_class)
        self.by_length.enter(equivalence_class)

    def _unlist(self, equivalence_class: EquivalenceClass) -> None:
        self.by_age.strike(equivalence_class)
        self.by_length.strike(equivalence_class)


# Requests that were just refused, or are expected to be, and whose callers are still on the line.


@dataclass(eq=False)
class Arrival:
    attempt: Attempt
    screened: PolicyResult | Refusal
    answer: asyncio.Future[RequestRecord]
    passed_over: int = 0

    @property
    def record(self) -> RequestRecord:
        return structs.replace(self.attempt.order.record(()), state=PENDING)

    @property
    def waits(self) -> bool:
        return bool(self.attempt.order.spec.wait) and not self.attempt.order.dry_run

    @property
    def direct(self) -> bool:
        """Whether it came without asking the shards, so that it may well fit."""
        return not self.attempt.patient

    def alone(self) -> EquivalenceClass:
        assert isinstance(self.screened, PolicyResult)
        return EquivalenceClass(
            self.attempt.order.spec, patient=False, waiters=[self.record], policy_result=self.screened
        )

    def settle(self, result: RequestRecord | Exception) -> None:
        if self.answer.done():
            return
        if isinstance(result, Exception):
            self.answer.set_exception(result)
        else:
            self.answer.set_result(result)
