"""The waiting requests, grouped into equivalence classes.

A blocked class sleeps until its cause may have gone, so ten thousand waiters of one kind cost as little as one.
"""

import asyncio
import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import msgpack, structs

from coordinator.calls import Attempt
from ring.fairness import Holdings
from scheduler.model.errors import NoRoom, OverQuota, Refusal, Undecided
from scheduler.model.hosts import HostSpec
from scheduler.model.requests import PENDING, PendingReason, RequestRecord, RequestSpec
from scheduler.model.selectors import Selector
from scheduler.placement.place import PlacementResult
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import NO_POLICIES

LACKS_ROOM = (NoRoom.code, Undecided.code)
_MOST_DEMAND_KEYS_CHECKED = 64

DemandKey = tuple[Selector, tuple[str, ...]]
"""Where a member may stand, and which resources it takes."""


@dataclass(eq=False, slots=True)
class EquivalenceClass:
    """Waiters that the cluster cannot tell apart: if one does not fit, none does."""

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
    evaluated: bool = True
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
    needs: list[tuple[DemandKey, tuple[int, ...]]] = field(init=False)
    """For each member, its demand key and how much it takes of each of those resources."""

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
        self.awake, self.evaluated = True, not self.ruled


def pending_reason_of(refusal: Refusal) -> PendingReason:
    return PendingReason(refusal.code, refusal.detail, refusal.facts.get("reasons", {}))


def age_order(record: RequestRecord) -> tuple[float, str]:
    return record.submitted_at, record.spec.id


class ClassesByTenant(dict[str, list[EquivalenceClass]]):
    """Each tenant's equivalence classes, in an order that must not change for an equivalence class while it
    is listed."""

    def __init__(self, order: Callable[[EquivalenceClass], tuple[float | str, ...]]) -> None:
        self._order = order

    def enter(self, eq_class: EquivalenceClass) -> None:
        bisect.insort(self.setdefault(eq_class.spec.tenant, []), eq_class, key=self._order)

    def strike(self, eq_class: EquivalenceClass) -> None:
        own = self[eq_class.spec.tenant]
        del own[bisect.bisect_left(own, self._order(eq_class), key=self._order)]
        if not own:
            del self[eq_class.spec.tenant]


class WaitingRoom:
    """All waiters, indexed by key and by equivalence class."""

    def __init__(self, is_ruled: Callable[[RequestSpec], bool]) -> None:
        self.equivalence_classes: dict[bytes, EquivalenceClass] = {}
        self.waiters: dict[str, tuple[RequestRecord, bytes]] = {}
        self.places = Holdings()
        self.by_age = ClassesByTenant(lambda each: (-each.spec.priority, *age_order(each.waiters[0])))
        self.by_length = ClassesByTenant(
            lambda each: (-each.spec.priority, each.longest_run, *age_order(each.waiters[0]))
        )
        self.demand_keys: dict[DemandKey, dict[EquivalenceClass, None]] = {}
        self.least: dict[DemandKey, tuple[int, ...]] = {}
        """Nobody with that demand key takes less of any resource."""
        self._is_ruled = is_ruled

    def equivalence_class_of(self, key: str) -> EquivalenceClass | None:
        return self.equivalence_classes[self.waiters[key][1]] if key in self.waiters else None

    def add(self, record: RequestRecord) -> EquivalenceClass:
        spec = record.spec
        ruled = self._is_ruled(spec)  # A policy may look at any part of a request.
        traits = spec.tenant, spec.priority, spec.longest_run, spec.strategy, spec.members, spec.constraints
        signature = msgpack.encode(spec.key if ruled else (traits, spec.preemptible, spec.max_runtime))
        eq_class = self.equivalence_classes.get(signature)
        if eq_class is None:
            eq_class = self._new_equivalence_class(signature, record, ruled=ruled)
        else:
            self._unlist(eq_class)
        bisect.insort(eq_class.waiters, record, key=age_order)
        self._list(eq_class)
        if spec.key not in self.waiters:
            self.places.add(spec.tenant, 1)
        self.waiters[spec.key] = record, signature
        return eq_class

    def remove(self, key: str) -> None:
        if key not in self.waiters:
            return
        record, signature = self.waiters.pop(key)
        self.places.add(record.spec.tenant, -1)
        eq_class = self.equivalence_classes[signature]
        self._unlist(eq_class)
        del eq_class.waiters[bisect.bisect_left(eq_class.waiters, age_order(record), key=age_order)]
        if eq_class.waiters:
            self._list(eq_class)
            return
        del self.equivalence_classes[signature]
        for demand_key in dict(eq_class.needs):
            del self.demand_keys[demand_key][eq_class]
            if not self.demand_keys[demand_key]:
                del self.demand_keys[demand_key], self.least[demand_key]

    def regroup(self) -> None:
        """Wakes everybody."""
        before = dict(self.equivalence_classes)
        for index in (self.equivalence_classes, self.by_age, self.by_length, self.demand_keys, self.least):
            index.clear()
        regrouped: list[RequestRecord] = []
        for signature, old in before.items():
            if old.ruled or any(self._is_ruled(each.spec) for each in old.waiters):
                regrouped += old.waiters
            else:  # Adding them one by one would hold up the event loop.
                eq_class = self._new_equivalence_class(signature, old.waiters[0], ruled=False)
                eq_class.waiters += old.waiters
                self._list(eq_class)
        for record in regrouped:
            self.add(record)

    def may_want(self, host: HostSpec) -> bool:
        return len(self.demand_keys) > _MOST_DEMAND_KEYS_CHECKED or any(
            host.takes(where) and all(resource in host.resources for resource in resources)
            for where, resources in self.demand_keys
        )

    def _new_equivalence_class(self, signature: bytes, first: RequestRecord, *, ruled: bool) -> EquivalenceClass:
        eq_class = self.equivalence_classes[signature] = EquivalenceClass(
            first.spec, ruled=ruled, evaluated=not ruled, pending_reason=first.pending_reason
        )
        for demand_key, amounts in eq_class.needs:
            self.demand_keys.setdefault(demand_key, {})[eq_class] = None
            self.least[demand_key] = tuple(map(min, amounts, self.least.get(demand_key, amounts)))
        return eq_class

    def _list(self, eq_class: EquivalenceClass) -> None:
        self.by_age.enter(eq_class)
        self.by_length.enter(eq_class)

    def _unlist(self, eq_class: EquivalenceClass) -> None:
        self.by_age.strike(eq_class)
        self.by_length.strike(eq_class)


# Requests that were just refused, or are expected to be, and whose callers are still on the line.


@dataclass(eq=False)
class Arrival:
    """A request that was just refused, or is expected to be, and whose caller still waits for the answer."""

    attempt: Attempt
    evaluated: PolicyResult | Refusal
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
        assert isinstance(self.evaluated, PolicyResult)
        return EquivalenceClass(
            self.attempt.order.spec, patient=False, waiters=[self.record], policy_result=self.evaluated
        )

    def settle(self, result: RequestRecord | Exception) -> None:
        if self.answer.done():
            return
        if isinstance(result, Exception):
            self.answer.set_exception(result)
        else:
            self.answer.set_result(result)
