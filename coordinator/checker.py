"""Judge a solution against the hosts as their owners have just described them. It shares no code with the solver.

Room on hosts, devices, cells and pools is checked where it is booked, in `scheduler.booking` and `scheduler.shared`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from scheduler.hosts import Host
from scheduler.needs import Standing, Surroundings
from scheduler.requests import Constraint, Grant, RequestSpec
from scheduler.shared import Pool


def violations(
    spec: RequestSpec,
    grants: Sequence[Grant],
    hosts: Mapping[str, Host],
    pools: Mapping[str, Pool],
    around: Surroundings,
    counted: Sequence[Sequence[str]],
) -> Iterator[str]:
    """`counted` has, for each `spread`, the values that it is measured over. Every grant's host must be in `hosts`."""
    placed = Counter[int]()
    for grant in grants:
        placed[grant.member] += grant.count
        if grant.count < 1 or not _reaches_its_pools(spec, grant, hosts[grant.host], pools):
            yield f"the grant on {grant.host} is empty, or lacks a pool that the host reaches"
    if placed != {index: member.count for index, member in enumerate(spec.members)}:
        yield "the set is not whole"

    @cache  # Many rules may count the same instances.
    def by_value(label: str, side: frozenset[int]) -> Counter[str | None]:
        counts = Counter[str | None]()
        for grant in grants:
            if grant.member in side:
                counts[hosts[grant.host].spec.label(label)] += grant.count
        return counts

    for number, rule in enumerate(spec.constraints):
        if rule.soft:
            continue
        ours, others = (by_value(rule.by, frozenset(side)) for side in spec.sides(rule))
        if not _holds(rule, ours, others, around.standing_of(number), counted[number]):
            yield f"the constraint '{rule.describe()}' is broken"


def _reaches_its_pools(spec: RequestSpec, grant: Grant, host: Host, pools: Mapping[str, Pool]) -> bool:
    shared = spec.members[grant.member].shared
    if [len(names) for names in grant.pools] != ([len(shared)] * grant.count if shared else []):
        return False
    names = {name for names in grant.pools for name in names}
    return all(name in pools and host.spec.matches(pools[name].spec.where) for name in names)


def _holds(
    rule: Constraint, ours: Counter[str | None], others: Counter[str | None], standing: Standing, counted: Sequence[str]
) -> bool:
    """Only values that get a new instance are judged: releases may have left a group uneven."""
    if None in ours or None in others:
        return False
    all_ours, all_others = ours.copy(), others.copy()
    all_ours.update(dict(standing.ours.items()))
    all_others.update(dict(standing.others.items()))
    if rule.between:
        return not any(all_ours[value] and all_others[value] for value in (*ours, *others))
    if rule.type == "apart":
        return all(all_ours[value] <= rule.limit for value in ours)
    if rule.type == "together":
        return len(ours) == 1 and (not standing.ours or next(iter(ours)) in standing.ours)
    least = min(all_ours[value] for value in (*counted, *ours))
    return all(all_ours[value] - least <= rule.limit for value in ours)
