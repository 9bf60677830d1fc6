"""The constraint checker: judges grants against their hosts' labels. It shares no code with the solver.

Room on hosts, devices, cells and pools is checked where it is booked.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from scheduler.model.hosts import Host
from scheduler.model.pools import Pool
from scheduler.model.requests import Constraint, Grant, RequestSpec
from scheduler.plan.plan import Counted

Bound = Sequence[Mapping[str, int]]
"""For each side of a constraint, the instances that it already binds, by label value."""


def is_whole(spec: RequestSpec, grants: Sequence[Grant]) -> bool:
    """Whether every instance has exactly one place."""
    missing = [member.count for member in spec.members]
    for grant in grants:
        if grant.count < 1:
            return False
        missing[grant.member] -= grant.count
    return not any(missing)


def violations(
    spec: RequestSpec,
    grants: Sequence[Grant],
    hosts: Mapping[str, Host],
    pools: Mapping[str, Pool],
    standing: Sequence[Bound],
    counted: Counted,
) -> Iterator[str]:
    """What these new instances would break. `standing` goes with the constraints, and `hosts` has every grant's."""
    for grant in grants:
        if not _reaches_its_pools(spec, grant, hosts[grant.host], pools):
            yield f"the grant on {grant.host} lacks a pool that the host reaches"
    known: dict[tuple[str, tuple[int, ...]], Counter[str | None]] = {}  # Many rules may count the same instances.

    def by_value(label: str, side: tuple[int, ...]) -> Counter[str | None]:
        if (label, side) not in known:
            counts, members = known.setdefault((label, side), Counter()), set(side)
            for grant in grants:
                if grant.member in members:
                    counts[hosts[grant.host].spec.label(label)] += grant.count
        return known[label, side]

    for rule, bound in zip(spec.constraints, standing, strict=True):
        if not rule.soft and not _holds(rule, [by_value(rule.by, side) for side in spec.sides(rule)], bound, counted):
            yield f"the constraint '{rule.describe()}' is broken"


def split_segments(
    spec: RequestSpec, before: Sequence[Grant], after: Sequence[Grant], hosts: Mapping[str, Host]
) -> Iterator[str]:
    """The segments that gain an instance, and are not in one value afterwards. Indexes follow the grants' order.

    An instance on a host that `hosts` lacks has ended, and binds no other.
    """
    for rule in spec.constraints:
        for member in spec.sides(rule)[0] if rule.size and not rule.soft else ():
            old, new = (
                [g.host for g in each if g.member == member for _ in range(g.count)] for each in (before, after)
            )
            for first in range(0, len(new), rule.size):
                segment = new[first : first + rule.size]
                values = {hosts[name].spec.label(rule.by) for name in segment if name in hosts}
                if segment != old[first : first + rule.size] and (len(values) > 1 or len(segment) < rule.size):
                    yield f"the constraint '{rule.describe()}' is broken from index {first}"


def _reaches_its_pools(spec: RequestSpec, grant: Grant, host: Host, pools: Mapping[str, Pool]) -> bool:
    shared = spec.members[grant.member].shared
    if [len(names) for names in grant.pools] != ([len(shared)] * grant.count if shared else []):
        return False
    names = {name for names in grant.pools for name in names}
    return all(name in pools and host.spec.matches(pools[name].spec.where) for name in names)


def _holds(rule: Constraint, new: Sequence[Counter[str | None]], standing: Bound, counted: Counted) -> bool:
    """A release can unbalance a group, and nothing rebalances it. So only values that gain an instance are judged."""
    if None in new[0] or None in new[1]:
        return False
    values = [value for side in new for value in side if value is not None]

    def total(value: str, side: int = 0) -> int:
        return new[side][value] + standing[side].get(value, 0)

    if not values or rule.size:  # Segments go by index: see `split_segments`.
        return True
    if rule.between:
        return not any(total(value) and total(value, 1) for value in values)
    if rule.type == "apart":
        return max(map(total, values)) <= rule.limit
    if rule.type == "together":
        return len(values) == 1 and (standing[0].get(values[0], 0) > 0 or not any(standing[0].values()))
    return max(map(total, values)) - min(map(total, (*counted[rule], *values))) <= rule.limit
