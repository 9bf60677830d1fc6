"""What a unit's record should become. No I/O."""

from typing import NamedTuple

from msgspec import structs

from coordinator.jobs.neighbours import rules_of
from coordinator.jobs.siting import Siting, with_count
from scheduler.amounts import Amounts
from scheduler.charges import Headroom, charge, device_sizes
from scheduler.errors import Refusal
from scheduler.fit import Needs
from scheduler.jobs import JOBS_IN_REQUEST
from scheduler.placement.place import PlacementResult
from scheduler.requests import PENDING, Grant, Hindrance, RequestRecord
from scheduler.screening import Screening


class Terms(NamedTuple):
    screened: Screening | Refusal
    bars: Needs
    quota: Amounts
    now: float
    age_seconds: float


class Decision(NamedTuple):
    record: RequestRecord
    finding: PlacementResult
    too_many_hosts: bool = False


def decide(siting: Siting, record: RequestRecord, terms: Terms) -> Decision:
    """It changes the scene, which the caller takes back."""
    return (_global if rules_of(record.spec).everywhere else _single)(siting, record, terms)


def _single(siting: Siting, record: RequestRecord, terms: Terms) -> Decision:
    if siting.is_settled(record):
        return Decision(record, PlacementResult())
    siting.scene.credit(record)
    anew = structs.replace(record, spec=record.spec.rewound, jobs=())
    if isinstance(terms.screened, Refusal):
        finding = PlacementResult(refusal=terms.screened)
    else:
        table = siting.scene.table
        given_back = charge(record.spec, record.grants, device_sizes(table.hosts))
        headroom = _headroom(siting, record, terms)
        over = None if record.grants else headroom.refusal_anywhere(table, anew.spec)
        bars = terms.bars if over else headroom.bars(table, anew.spec, terms.bars, given_back)
        finding = siting.find(anew.spec, terms.screened, bars)
    finding = finding if record.grants else _within_quota(siting, record, finding, terms)
    if finding.grants:
        return Decision(anew.started(finding.grants, terms.now), finding)
    if record.grants and (cause := siting.must_leave(record.spec, record.grants[0].host)):
        record = record.evicted(cause, terms.now, terms.age_seconds)
    return Decision(hindered(record, finding.refusal), finding)


def _global(siting: Siting, record: RequestRecord, terms: Terms) -> Decision:
    spec = record.spec
    kept = [each for each in record.grants if not (siting.must_leave(spec, each.host) or siting.is_draining(each.host))]
    if isinstance(terms.screened, Refusal):
        finding = PlacementResult(refusal=terms.screened)
    else:
        finding = siting.find_all(spec, terms.screened, terms.bars, [grant.host for grant in kept])
    finding = _within_quota(siting, record, finding, terms)
    grants = (*kept, *finding.grants)
    if not grants:
        record = record.evicted("it has left its last host", terms.now, terms.age_seconds) if record.grants else record
        return Decision(hindered(record, finding.refusal), finding)
    placed = record if record.grants else record.started(grants, terms.now)
    return Decision(_spanning(placed, grants[:JOBS_IN_REQUEST]), finding, len(grants) > JOBS_IN_REQUEST)


def _spanning(record: RequestRecord, grants: tuple[Grant, ...]) -> RequestRecord:
    """Its count follows its hosts, and its jobs are numbered anew."""
    numbers = {grant.host: index for index, grant in enumerate(grants)}
    jobs = (structs.replace(job, index=numbers[job.host]) for job in record.jobs if job.host in numbers)
    spec, asked = with_count(record.spec, len(grants)), record.asked or record.spec
    return structs.replace(record, spec=spec, asked=None if asked == spec else asked, grants=grants, jobs=tuple(jobs))


def _within_quota(siting: Siting, record: RequestRecord, finding: PlacementResult, terms: Terms) -> PlacementResult:
    more = charge(record.spec, finding.grants, device_sizes(siting.scene.table.hosts))
    refusal = _headroom(siting, record, terms).refusal(more)
    return PlacementResult(refusal=refusal) if refusal else finding


def _headroom(siting: Siting, record: RequestRecord, terms: Terms) -> Headroom:
    return Headroom(record.spec.tenant, terms.quota, siting.roster.used.get(record.spec.tenant, {}))


def hindered(record: RequestRecord, refusal: Refusal | None) -> RequestRecord:
    """The record with that as its pending reason."""
    if record.state != PENDING or refusal is None:
        return record
    hindrance, old = Hindrance(refusal.code, refusal.detail, refusal.facts.get("reasons", {})), record.hindrance
    same_causes = old and (old.code, old.reasons.keys()) == (hindrance.code, hindrance.reasons.keys())
    return record if same_causes else structs.replace(record, hindrance=hindrance)  # Counts change with every request.
