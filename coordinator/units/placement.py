"""Unit placement: where a unit goes, stays or leaves, and what its record becomes. No I/O."""

import fnmatch
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from coordinator.leader.request_cache import RequestCache
from coordinator.queue.outsiders import Evictor
from scheduler.model.errors import NoRoom, Refusal
from scheduler.model.hosts import CORDONED, DRAINING, HOST_LABEL, READY
from scheduler.model.jobs import JOBS_IN_REQUEST, WORKER_LABEL, Unit
from scheduler.model.requests import (
    PENDING,
    Constraint,
    Grant,
    PendingReason,
    RequestRecord,
    RequestSpec,
    hosts_of,
    request_key,
)
from scheduler.model.selectors import Requirement
from scheduler.placement.charges import Headroom
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.offers import make_offer
from scheduler.placement.place import PlacementResult, place
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import Mask
from scheduler.plan.plan import Change

_NO_RULES = Unit()


class Neighbours:
    """The live units, and the hosts that their rules leave to each other."""

    def __init__(self) -> None:
        self.units: dict[str, RequestRecord] = {}
        """Pending or placed, by key."""
        self.crowd = Counter[str]()
        """How many each host has."""

    def observe(self, key: str, _old: RequestRecord | None, new: RequestRecord | None) -> None:
        if key in self.units:
            self.crowd.subtract(self.units.pop(key).hosts)
        if new and new.spec.unit and not new.ended_at:
            self.units[key] = new
            self.crowd.update(new.hosts)

    def cycle(self, spec: RequestSpec) -> list[str]:
        """The ids by which its `machine_of` leads back to it, if it does."""
        paths, seen = [[spec.id, target] for target in rules_of(spec).machine_of], set[str]()
        for path in paths:
            if path[-1] == spec.id:
                return path
            if path[-1] not in seen and (unit := self.units.get(request_key(spec.tenant, path[-1]))):
                paths += [[*path, target] for target in rules_of(unit.spec).machine_of]
            seen.add(path[-1])
        return []

    def conflicting_hosts(self, spec: RequestSpec) -> Iterator[str]:
        """A conflict binds both sides, whichever states it."""
        for other in self.units.values():
            theirs = other.spec
            if theirs.tenant == spec.tenant and theirs.id != spec.id and (_shuns(spec, theirs) or _shuns(theirs, spec)):
                yield from hosts_of(other.debits)


def rules_of(spec: RequestSpec) -> Unit:
    return spec.unit or _NO_RULES


def _shuns(spec: RequestSpec, other: RequestSpec) -> bool:
    # fleet's globs are Go's, which turn a class around with ^.
    return any(fnmatch.fnmatchcase(other.id, glob.replace("[^", "[!")) for glob in rules_of(spec).conflicts)


_MOST_EVICTING = 16  # Hosts that a global unit clears in one decision. Each change brings on the next.
_WORKERS = (Requirement(WORKER_LABEL, "in", ("true",)),)
_ONE_PER_HOST = (Constraint("apart", HOST_LABEL),)


@dataclass(frozen=True)
class UnitPlacement:
    """Decides on a snapshot where a unit goes, and whether it may stay."""

    snapshot: Snapshot
    requests: RequestCache
    neighbours: Neighbours
    evictor: Evictor | None = None

    def must_leave(self, spec: RequestSpec, name: str) -> str:
        """Why a unit cannot stay on this host; empty if it can. A drain is only a wish to leave."""
        host = self.snapshot.table.hosts.get(name)
        if host is None or host.record.state not in (READY, CORDONED, DRAINING):
            return f"the host {name} is {host.record.state if host else 'gone'}"
        if not host.spec.matches(spec.members[0].where):
            return f"the host {name} no longer has the labels that it asks for"
        for target in rules_of(spec).machine_of:
            if name not in self._hosts_of(spec, target):
                return f"{target} is no longer on the host {name}"
        return ""

    def is_settled(self, record: RequestRecord) -> bool:
        if not record.grants or rules_of(record.spec).everywhere:
            return False
        return not (self.must_leave(record.spec, record.grants[0].host) or self.is_draining(record.grants[0].host))

    def is_draining(self, name: str) -> bool:
        return name in self.snapshot.table.hosts and self.snapshot.table.hosts[name].record.state == DRAINING

    def find(self, spec: RequestSpec, policy_result: PolicyResult, base_mask: FeasibilityMask) -> PlacementResult:
        """As in fleet, a host with the fewest units; but the request's wishes and the policies' scores come first."""
        base_mask = self._with_rules(spec, base_mask)
        best = place(self.snapshot, spec, policy_result, base_mask)
        if best.refusal or spec.has_wishes or policy_result.ranks:
            return best
        table, crowd = self.snapshot.table, self.neighbours.crowd
        for most in sorted({0, *(count for count in crowd.values() if count < crowd[best.grants[0].host])}):
            busier = table.mask_of([name for name, count in crowd.items() if count > most])
            if not (
                emptier := place(self.snapshot, spec, policy_result, _narrowed(base_mask, "units", ~busier))
            ).refusal:
                return emptier
        return best

    def find_all(
        self, spec: RequestSpec, policy_result: PolicyResult, base_mask: FeasibilityMask, taken: list[str]
    ) -> PlacementResult:
        """One instance on every host that can take it, and has none; at most one past the limit."""
        table, spec = self.snapshot.table, with_count(spec, 1)
        base_mask = _narrowed(self._with_rules(spec, base_mask), "global", ~table.mask_of(taken))
        (tally,) = make_offer(
            table, spec, self.snapshot.placement_context(spec, policy_result), None, base_mask
        ).tallies
        count = min(len(table.hosts) - sum(tally.reasons.values()), JOBS_IN_REQUEST + 1 - len(taken))
        spread = structs.replace(with_count(spec, count), constraints=_ONE_PER_HOST) if count > 1 else spec
        return place(self.snapshot, spread, policy_result, base_mask)

    def evict_for(
        self,
        spec: RequestSpec,
        policy_result: PolicyResult,
        base_mask: FeasibilityMask,
        taken: Sequence[str] = (),
    ) -> PlacementResult | None:
        """A place for one instance, on a host that is not `taken`, if lower work can make way."""
        if not self.evictor:
            return None
        mask = _narrowed(self._with_rules(spec, base_mask), "global", ~self.snapshot.table.mask_of(taken))
        return self.evictor.make_room(with_count(spec, 1), policy_result, mask)

    def _with_rules(self, spec: RequestSpec, base_mask: FeasibilityMask) -> FeasibilityMask:
        table, member = self.snapshot.table, spec.members[0]
        workers = table.present & table.labels.matching(_WORKERS)
        if member.run and (workers & table.labels.taking(member.where)).any():
            base_mask = _narrowed(base_mask, "worker", workers)
        for target in rules_of(spec).machine_of:
            base_mask = _narrowed(base_mask, f"machine_of:{target}", table.mask_of(self._hosts_of(spec, target)))
        return _narrowed(base_mask, "conflicts", ~table.mask_of(list(self.neighbours.conflicting_hosts(spec))))

    def _hosts_of(self, spec: RequestSpec, target: str) -> list[str]:
        key = request_key(spec.tenant, target)
        record = self.neighbours.units.get(key) or ((cached := self.requests.get(key)) and cached.record)
        return [grant.host for grant in record.grants] if record else []


def with_count(spec: RequestSpec, count: int) -> RequestSpec:
    return structs.replace(spec, members=(structs.replace(spec.members[0], count=count),))


def _narrowed(base_mask: FeasibilityMask, cause: str, passing: Mask) -> FeasibilityMask:
    return base_mask if np.all(passing) else replace(base_mask, further=(*base_mask.further, (cause, passing)))


class UnitContext(NamedTuple):
    evaluated: PolicyResult | Refusal
    base_mask: FeasibilityMask
    headroom: Headroom
    now: float
    age_seconds: float


class Decision(NamedTuple):
    record: RequestRecord
    result: PlacementResult
    too_many_hosts: bool = False
    evictions: Sequence[Change] = ()


def decide(unit_placement: UnitPlacement, record: RequestRecord, terms: UnitContext) -> Decision:
    """It changes the snapshot, which the caller takes back."""
    decision = (_global if rules_of(record.spec).everywhere else _single)(unit_placement, record, terms)
    if not (decision.result.grants and (evictor := unit_placement.evictor)):
        return decision
    return decision._replace(record=decision.record.evicting(evictor.victims), evictions=evictor.changes(record.spec))


def _single(unit_placement: UnitPlacement, record: RequestRecord, terms: UnitContext) -> Decision:
    if unit_placement.is_settled(record):
        return Decision(record, PlacementResult())
    unit_placement.snapshot.credit(record)
    anew = structs.replace(record, spec=record.spec.rewound, jobs=())
    if isinstance(terms.evaluated, Refusal):
        result = PlacementResult(refusal=terms.evaluated)
    else:
        table = unit_placement.snapshot.table
        headroom = terms.headroom
        given_back = headroom.charge(table, record.spec, record.grants)
        over = None if record.grants else headroom.refusal_anywhere(table, anew.spec)
        base_mask = terms.base_mask if over else headroom.quota_mask(table, anew.spec, terms.base_mask, given_back)
        result = unit_placement.find(anew.spec, terms.evaluated, base_mask)
        homeless = not record.grants or unit_placement.must_leave(record.spec, record.grants[0].host)
        if homeless and not over and isinstance(result.refusal, NoRoom) and unit_placement.evictor:
            unit_placement.evictor.replacing(record)
            result = unit_placement.evict_for(anew.spec, terms.evaluated, base_mask) or result
    result = result if record.grants else _within_quota(unit_placement, record, result, terms)
    if result.grants:
        return Decision(anew.started(result.grants, terms.now), result)
    if record.grants and (cause := unit_placement.must_leave(record.spec, record.grants[0].host)):
        record = record.evicted(cause, terms.now, terms.age_seconds)
    return Decision(hindered(record, result.refusal), result)


def _global(unit_placement: UnitPlacement, record: RequestRecord, terms: UnitContext) -> Decision:
    spec = record.spec
    kept = [
        each
        for each in record.grants
        if not (unit_placement.must_leave(spec, each.host) or unit_placement.is_draining(each.host))
    ]
    if isinstance(terms.evaluated, Refusal):
        result = PlacementResult(refusal=terms.evaluated)
    else:
        result = unit_placement.find_all(spec, terms.evaluated, terms.base_mask, [grant.host for grant in kept])
        unit_placement.snapshot.book(spec, result.grants, 1)
        for _ in range(min(_MOST_EVICTING, JOBS_IN_REQUEST - len(kept) - len(result.grants))):
            taken = [grant.host for grant in (*kept, *result.grants)]
            if (more := unit_placement.evict_for(spec, terms.evaluated, terms.base_mask, taken)) is None:
                break
            unit_placement.snapshot.book(spec, more.grants, 1)
            result = PlacementResult((*result.grants, *more.grants))
    result = _within_quota(unit_placement, record, result, terms)
    grants = (*kept, *result.grants)
    if not grants:
        record = record.evicted("it has left its last host", terms.now, terms.age_seconds) if record.grants else record
        return Decision(hindered(record, result.refusal), result)
    placed = record if record.grants else record.started(grants, terms.now)
    return Decision(_spanning(placed, grants[:JOBS_IN_REQUEST]), result, len(grants) > JOBS_IN_REQUEST)


def _spanning(record: RequestRecord, grants: tuple[Grant, ...]) -> RequestRecord:
    """Its count follows its hosts, and its jobs are numbered anew."""
    numbers = {grant.host: index for index, grant in enumerate(grants)}
    jobs = (structs.replace(job, index=numbers[job.host]) for job in record.jobs if job.host in numbers)
    spec, asked = with_count(record.spec, len(grants)), record.asked or record.spec
    return structs.replace(record, spec=spec, asked=None if asked == spec else asked, grants=grants, jobs=tuple(jobs))


def _within_quota(
    unit_placement: UnitPlacement, record: RequestRecord, result: PlacementResult, terms: UnitContext
) -> PlacementResult:
    refusal = terms.headroom.refusal(terms.headroom.charge(unit_placement.snapshot.table, record.spec, result.grants))
    return PlacementResult(refusal=refusal) if refusal else result


def hindered(record: RequestRecord, refusal: Refusal | None) -> RequestRecord:
    """The record with that as its pending reason."""
    if record.state != PENDING or refusal is None:
        return record
    pending_reason, old = (
        PendingReason(refusal.code, refusal.detail, refusal.facts.get("reasons", {})),
        record.pending_reason,
    )
    same_causes = old and (old.code, old.reasons.keys()) == (pending_reason.code, pending_reason.reasons.keys())
    return (
        record if same_causes else structs.replace(record, pending_reason=pending_reason)
    )  # Counts change with every request.
