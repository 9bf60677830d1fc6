"""Hand the waiters that the holistic matcher can describe to it, and assign its answer in the snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from coordinator.queue.matching import problem as matching
from coordinator.queue.matching.search import match, place_all
from coordinator.queue.waiters import EquivalenceClass
from scheduler.model import limits
from scheduler.model.booking import book
from scheduler.model.errors import NoFit, TooLarge
from scheduler.model.hosts import HOST_LABEL
from scheduler.model.requests import Constraint, Grant, RequestRecord, RequestSpec, hosts_of
from scheduler.model.topology import in_tree_order, labels_in
from scheduler.placement import fit
from scheduler.placement.admission import admitted
from scheduler.placement.devices import grant_on
from scheduler.placement.gangs import is_gang, place_gang
from scheduler.placement.place import PlacementResult
from scheduler.placement.policy_result import PolicyMask
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.strategies import lowest
from scheduler.placement.table import Counts, HostTable, Mask

_LEAST_SECONDS, _MOST_SECONDS, _SECONDS_PER_WAITER = 0.02, 0.2, 0.000_2
_MOST_HOSTS = 2_000


@dataclass(eq=False)
class Start:
    equivalence_class: EquivalenceClass
    waiter: RequestRecord
    result: PlacementResult = field(default_factory=PlacementResult)
    victims: Sequence[RequestRecord] = ()
    required: bool = True
    allowed: Mask | None = None
    """The hosts that the reservation leaves it; None for all."""
    pinned: bool = False
    """Its hosts are not to be changed."""


def is_matchable(eq_class: EquivalenceClass) -> bool:
    """The matcher knows resources, `where`, one `together`, and `apart` by host, each over all members."""
    spec = eq_class.spec
    kinds = [rule.type for rule in spec.constraints if _over_all(spec, rule)]
    simple = (
        not any(each.shared or each.prefer or each.image or each.exclusive for each in spec.members)
        and spec.strategy == "pack"
    )
    return simple and not eq_class.policy_result.ranks and len(set(kinds)) == len(spec.constraints)


def has_choice(snapshot: Snapshot, starts: Sequence[Start]) -> bool:
    """Whether other hosts could serve. After one release there are usually none, and matching would only take time."""
    if len(starts) > 1 or len(starts[0].result.grants) > 1:
        return len(snapshot.table.hosts) > 1
    others = _slots(snapshot.table, starts[0])[0] > 0
    others[snapshot.table.row_of[starts[0].result.grants[0].host]] = False
    return bool(others.any())


def rematch(snapshot: Snapshot, starts: Sequence[Start], now: float, *, all_or_none: bool = False) -> bool:
    """Give each a new finding, which may be empty unless it is required. If that fails, nothing has changed."""
    mark = snapshot.mark()
    for start in starts:
        snapshot.book(start.waiter.spec, start.result.grants, -1)
    findings = _solve(snapshot, starts, now, all_or_none)
    if findings is None:
        snapshot.undo(mark)
        return False
    for start, result in zip(starts, findings, strict=True):
        start.result = _tightened(snapshot, start, result)
    return True


def _tightened(snapshot: Snapshot, start: Start, result: PlacementResult) -> PlacementResult:
    """The matcher knows neither room to spare nor the order of indexes. So a gang is placed anew, among the others."""
    spec, table = start.waiter.spec, snapshot.table
    if not (result.grants and is_gang(spec)):
        return result
    snapshot.book(spec, result.grants, -1)
    grants = place_gang(table, spec, start.allowed, PolicyMask(table, start.equivalence_class.policy_result))
    grants = grants or in_tree_order(spec, result.grants, labels_in(table.hosts))
    snapshot.book(spec, grants, 1)
    return PlacementResult(grants)


def _solve(snapshot: Snapshot, starts: Sequence[Start], now: float, all_or_none: bool) -> list[PlacementResult] | None:
    table = snapshot.table
    slots = {
        start.equivalence_class: _slots(table, start)
        for start in {each.equivalence_class: each for each in starts}.values()
    }
    rows = _rows(table, starts, [each for own in slots.values() for each in own])
    if len(rows) < 2:
        return None
    resources = sorted(table.columns)
    members = {
        eq_class: _members(eq_class.spec, resources, [each[rows] for each in own]) for eq_class, own in slots.items()
    }
    labs = {rule.by: _labs(table, rule.by)[rows] for eq_class in slots for rule in eq_class.spec.constraints}
    columns = [table.columns[name] for name in resources]
    problem = matching.MatchingProblem(
        resources,
        np.stack([column.free[rows] for column in columns], axis=1),
        np.stack([column.capacity[rows] for column in columns], axis=1),
        [_waiter(start, members[start.equivalence_class], labs, now) for start in starts],
    )
    place_of = {table.names[row]: place for place, row in enumerate(rows.tolist())}
    before = [[matching.Match(place_of[g.host], g.member, g.count) for g in s.result.grants] or None for s in starts]
    seconds = min(max(_SECONDS_PER_WAITER * len(starts), _LEAST_SECONDS), _MOST_SECONDS)
    answer = place_all(problem, seconds, before) if all_or_none else match(problem, seconds, before)
    if answer is None or any(start.required and not matches for start, matches in zip(starts, answer, strict=True)):
        return None
    try:
        return [
            _book_matches(snapshot, start.waiter.spec, rows, matches or ())
            for start, matches in zip(starts, answer, strict=True)
        ]
    except (NoFit, TooLarge):  # The matcher counts devices and cells for each member alone.
        return None


def _over_all(spec: RequestSpec, rule: Constraint) -> bool:
    if rule.group or rule.between or len(spec.sides(rule)[0]) < len(spec.members):
        return False
    if rule.size or rule.inner or (rule.counts_domains and not is_gang(spec)):
        return False
    return rule.type == "together" or (rule.type, rule.by, rule.limit, rule.soft) == ("apart", HOST_LABEL, 1, False)


def _slots(table: HostTable, start: Start) -> list[Counts]:
    passing = admitted(table, start.equivalence_class.spec, start.allowed)
    allowed = table.present if passing is None else passing
    policy_mask = PolicyMask(table, start.equivalence_class.policy_result)
    return [
        fit.slots(table, member, policy_mask.narrowed(index, fit.fitting(table, member) & allowed))
        for index, member in enumerate(start.equivalence_class.spec.members)
    ]


def _rows(table: HostTable, starts: Sequence[Start], slots: Sequence[Counts]) -> Counts:
    chosen = table.mask_of(grant.host for start in starts for grant in start.result.grants)
    for each in slots:
        rows, most = np.flatnonzero(each), max(_MOST_HOSTS // len(slots), len(starts))
        chosen[rows[lowest(table.slack[rows], most)] if len(rows) > most else rows] = True
    return np.flatnonzero(chosen) if table.columns else np.zeros(0, np.int64)


def _members(spec: RequestSpec, resources: Sequence[str], slots: Sequence[Counts]) -> list[matching.WaiterMember]:
    return [
        matching.WaiterMember(
            member.count, np.array([member.resources.get(name, 0) for name in resources]), each > 0, each
        )
        for member, each in zip(spec.members, slots, strict=True)
    ]


def _labs(table: HostTable, label: str) -> Counts:
    column = table.labels.columns.get(label)
    return column.codes.astype(np.int64) - 1 if column else np.full(len(table.names), -1)


def _waiter(start: Start, members: list[matching.WaiterMember], labs: dict[str, Counts], now: float) -> matching.Waiter:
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


def _book_matches(
    snapshot: Snapshot, spec: RequestSpec, rows: Counts, matches: Sequence[matching.Match]
) -> PlacementResult:
    table = snapshot.table
    grants: list[Grant] = []
    for matched in sorted(matches, key=lambda matched: (matched.host, matched.member)):
        name = table.names[rows[matched.host]]
        grant = grant_on(table.hosts[name], spec, int(matched.member), int(matched.instances))
        snapshot.set_usage(name, book(table.hosts, spec, (grant,))[name])
        grants.append(grant)
    if len(hosts_of(tuple(grants))) > limits.HOSTS_IN_PLACEMENT:
        raise NoFit
    return PlacementResult(tuple(grants))
