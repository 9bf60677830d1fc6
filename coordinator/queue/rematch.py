"""Hand the waiters that the holistic matcher can describe to it, and seat its answer in the scene."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from coordinator.queue.cohorts import Cohort
from coordinator.queue.matching import problem as matching
from coordinator.queue.matching.search import match, place_all
from scheduler import fit, limits
from scheduler.booking import book
from scheduler.errors import NoFit, TooLarge
from scheduler.hosts import HOST_LABEL
from scheduler.labels import Mask
from scheduler.placement.place import PlacementResult
from scheduler.placement.snapshot import Snapshot
from scheduler.requests import Constraint, Grant, RequestRecord, RequestSpec, hosts_of
from scheduler.screening import Sieve
from scheduler.seating import grant_on
from scheduler.strategies import lowest
from scheduler.table import Counts, HostTable

_LEAST_SECONDS, _MOST_SECONDS, _SECONDS_PER_WAITER = 0.02, 0.2, 0.000_2
_MOST_HOSTS = 2_000


@dataclass(eq=False)
class Start:
    cohort: Cohort
    waiter: RequestRecord
    finding: PlacementResult = field(default_factory=PlacementResult)
    victims: Sequence[RequestRecord] = ()
    required: bool = True
    allowed: Mask | None = None
    """The hosts that the reservation leaves it; None for all."""
    pinned: bool = False
    """Its hosts are not to be changed."""


def is_matchable(cohort: Cohort) -> bool:
    """The matcher knows resources, `where`, one `together`, and `apart` by host, each over all members."""
    spec = cohort.spec
    kinds = [rule.type for rule in spec.constraints if _over_all(spec, rule)]
    simple = not any(each.shared or each.prefer or each.image for each in spec.members) and spec.strategy == "pack"
    return simple and not cohort.screening.ranks and len(set(kinds)) == len(spec.constraints)


def has_choice(scene: Snapshot, starts: Sequence[Start]) -> bool:
    """Whether other hosts could serve. After one release there are usually none, and matching would only take time."""
    if len(starts) > 1 or len(starts[0].finding.grants) > 1:
        return len(scene.table.hosts) > 1
    others = _slots(scene.table, starts[0])[0] > 0
    others[scene.table.row_of[starts[0].finding.grants[0].host]] = False
    return bool(others.any())


def rematch(scene: Snapshot, starts: Sequence[Start], now: float, *, all_or_none: bool = False) -> bool:
    """Give each a new finding, which may be empty unless it is required. If that fails, nothing has changed."""
    mark = scene.mark()
    for start in starts:
        scene.book(start.waiter.spec, start.finding.grants, -1)
    findings = _solve(scene, starts, now, all_or_none)
    if findings is None:
        scene.undo(mark)
        return False
    for start, finding in zip(starts, findings, strict=True):
        start.finding = finding
    return True


def _solve(scene: Snapshot, starts: Sequence[Start], now: float, all_or_none: bool) -> list[PlacementResult] | None:
    table = scene.table
    slots = {start.cohort: _slots(table, start) for start in {each.cohort: each for each in starts}.values()}
    rows = _rows(table, starts, [each for own in slots.values() for each in own])
    if len(rows) < 2:
        return None
    resources = sorted(table.columns)
    members = {cohort: _members(cohort.spec, resources, [each[rows] for each in own]) for cohort, own in slots.items()}
    labs = {rule.by: _labs(table, rule.by)[rows] for cohort in slots for rule in cohort.spec.constraints}
    columns = [table.columns[name] for name in resources]
    problem = matching.Problem(
        resources,
        np.stack([column.free[rows] for column in columns], axis=1),
        np.stack([column.capacity[rows] for column in columns], axis=1),
        [_waiter(start, members[start.cohort], labs, now) for start in starts],
    )
    place_of = {table.names[row]: place for place, row in enumerate(rows.tolist())}
    before = [[matching.Seat(place_of[g.host], g.member, g.count) for g in s.finding.grants] or None for s in starts]
    seconds = min(max(_SECONDS_PER_WAITER * len(starts), _LEAST_SECONDS), _MOST_SECONDS)
    answer = place_all(problem, seconds, before) if all_or_none else match(problem, seconds, before)
    if answer is None or any(start.required and not seats for start, seats in zip(starts, answer, strict=True)):
        return None
    try:
        return [_seat(scene, start.waiter.spec, rows, seats or ()) for start, seats in zip(starts, answer, strict=True)]
    except (NoFit, TooLarge):  # The matcher counts devices and cells for each member alone.
        return None


def _over_all(spec: RequestSpec, rule: Constraint) -> bool:
    if rule.group or rule.between or len(spec.sides(rule)[0]) < len(spec.members):
        return False
    return rule.type == "together" or (rule.type, rule.by, rule.limit, rule.soft) == ("apart", HOST_LABEL, 1, False)


def _slots(table: HostTable, start: Start) -> list[Counts]:
    allowed = table.present if start.allowed is None else start.allowed
    sieve = Sieve(table, start.cohort.screening)
    return [
        fit.slots(table, member, sieve.narrowed(index, fit.fitting(table, member) & allowed))
        for index, member in enumerate(start.cohort.spec.members)
    ]


def _rows(table: HostTable, starts: Sequence[Start], slots: Sequence[Counts]) -> Counts:
    chosen = table.mask_of(grant.host for start in starts for grant in start.finding.grants)
    for each in slots:
        rows, most = np.flatnonzero(each), max(_MOST_HOSTS // len(slots), len(starts))
        chosen[rows[lowest(table.slack[rows], most)] if len(rows) > most else rows] = True
    return np.flatnonzero(chosen) if table.columns else np.zeros(0, np.int64)


def _members(spec: RequestSpec, resources: Sequence[str], slots: Sequence[Counts]) -> list[matching.Member]:
    return [
        matching.Member(member.count, np.array([member.resources.get(name, 0) for name in resources]), each > 0, each)
        for member, each in zip(spec.members, slots, strict=True)
    ]


def _labs(table: HostTable, label: str) -> Counts:
    column = table.labels.columns.get(label)
    return column.codes.astype(np.int64) - 1 if column else np.full(len(table.names), -1)


def _waiter(start: Start, members: list[matching.Member], labs: dict[str, Counts], now: float) -> matching.Waiter:
    spec = start.waiter.spec
    together = next((rule for rule in spec.constraints if rule.type == "together"), None)
    return matching.Waiter(
        members,
        priority=spec.priority,
        age_seconds=max(now - start.waiter.submitted_at, 0.0),
        required=start.required,
        labs=labs[together.by] if together else None,
        soft_lab=bool(together and together.soft),
        apart=any(rule.type == "apart" for rule in spec.constraints),
    )


def _seat(scene: Snapshot, spec: RequestSpec, rows: Counts, seats: Sequence[matching.Seat]) -> PlacementResult:
    table = scene.table
    grants: list[Grant] = []
    for seat in sorted(seats, key=lambda seat: (seat.host, seat.member)):
        name = table.names[rows[seat.host]]
        grant = grant_on(table.hosts[name], spec, int(seat.member), int(seat.instances))
        scene.set_usage(name, book(table.hosts, spec, (grant,))[name])
        grants.append(grant)
    if len(hosts_of(tuple(grants))) > limits.HOSTS_IN_PLACEMENT:
        raise NoFit
    return PlacementResult(tuple(grants))
