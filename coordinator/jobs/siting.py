"""Where a unit goes, stays or leaves, judged in a scene of the cluster. No I/O."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from coordinator.jobs.neighbours import Neighbours, rules_of
from coordinator.office.roster import Roster
from scheduler.fit import Needs
from scheduler.hosts import CORDONED, DRAINING, HOST_LABEL, READY
from scheduler.jobs import JOBS_IN_REQUEST, WORKER_LABEL
from scheduler.labels import Mask
from scheduler.offers import make_offer
from scheduler.placement.place import PlacementResult, place
from scheduler.placement.snapshot import Snapshot
from scheduler.requests import Constraint, RequestRecord, RequestSpec, request_key
from scheduler.screening import Screening
from scheduler.selectors import Requirement

_WORKERS = (Requirement(WORKER_LABEL, "in", ("true",)),)
_ONE_PER_HOST = (Constraint("apart", HOST_LABEL),)


@dataclass(frozen=True)
class Siting:
    scene: Snapshot
    roster: Roster
    neighbours: Neighbours

    def must_leave(self, spec: RequestSpec, name: str) -> str:
        """Why a unit cannot stay on this host; empty if it can. A drain is only a wish to leave."""
        host = self.scene.table.hosts.get(name)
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
        return name in self.scene.table.hosts and self.scene.table.hosts[name].record.state == DRAINING

    def find(self, spec: RequestSpec, screening: Screening, bars: Needs) -> PlacementResult:
        """As in fleet, a host with the fewest units; but the request's wishes and the policies' scores come first."""
        bars = self._with_rules(spec, bars)
        best = place(self.scene, spec, screening, bars)
        if best.refusal or spec.has_wishes or screening.ranks:
            return best
        table, crowd = self.scene.table, self.neighbours.crowd
        for most in sorted({0, *(count for count in crowd.values() if count < crowd[best.grants[0].host])}):
            busier = table.mask_of([name for name, count in crowd.items() if count > most])
            if not (emptier := place(self.scene, spec, screening, _narrowed(bars, "units", ~busier))).refusal:
                return emptier
        return best

    def find_all(self, spec: RequestSpec, screening: Screening, bars: Needs, taken: list[str]) -> PlacementResult:
        """One instance on every host that can take it, and has none; at most one past the limit."""
        table, spec = self.scene.table, with_count(spec, 1)
        bars = _narrowed(self._with_rules(spec, bars), "global", ~table.mask_of(taken))
        (tally,) = make_offer(table, spec, self.scene.surroundings(spec, screening), None, bars).tallies
        count = min(len(table.hosts) - sum(tally.reasons.values()), JOBS_IN_REQUEST + 1 - len(taken))
        spread = structs.replace(with_count(spec, count), constraints=_ONE_PER_HOST) if count > 1 else spec
        return place(self.scene, spread, screening, bars)

    def _with_rules(self, spec: RequestSpec, bars: Needs) -> Needs:
        table, member = self.scene.table, spec.members[0]
        workers = table.present & table.labels.matching(_WORKERS)
        if member.run and (workers & table.labels.taking(member.where)).any():
            bars = _narrowed(bars, "worker", workers)
        for target in rules_of(spec).machine_of:
            bars = _narrowed(bars, f"machine_of:{target}", table.mask_of(self._hosts_of(spec, target)))
        return _narrowed(bars, "conflicts", ~table.mask_of(list(self.neighbours.conflicting_hosts(spec))))

    def _hosts_of(self, spec: RequestSpec, target: str) -> list[str]:
        key = request_key(spec.tenant, target)
        record = self.neighbours.units.get(key) or ((filed := self.roster.get(key)) and filed.record)
        return [grant.host for grant in record.grants] if record else []


def with_count(spec: RequestSpec, count: int) -> RequestSpec:
    return structs.replace(spec, members=(structs.replace(spec.members[0], count=count),))


def _narrowed(bars: Needs, cause: str, passing: Mask) -> Needs:
    return bars if np.all(passing) else replace(bars, further=(*bars.further, (cause, passing)))
