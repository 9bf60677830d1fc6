"""Place a gang of identical instances in the fewest domains, or in segments, with whole-column operations.

Invariant: what it finds keeps every rule. It leaves to the solver whatever might be placed better, so a miss proves
nothing.
"""

from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from scheduler.model import limits
from scheduler.model.hosts import HOST_LABEL
from scheduler.model.requests import Constraint, Grant, RequestSpec
from scheduler.placement import fit, kernel
from scheduler.placement.admission import admitted
from scheduler.placement.devices import grant_on
from scheduler.placement.domains import completing, nested, share_out
from scheduler.placement.gpu_hosts import gpu_hosts
from scheduler.placement.policy_result import PolicyMask
from scheduler.placement.strategies import fill_evenly
from scheduler.placement.table import Counts, HostTable, Labels, Mask
from scheduler.solver.solution import clip_by

_MOST_CACHED = 16
_trees: WeakKeyDictionary[Labels, dict[tuple[int, tuple[str, ...]], tuple[list[Counts], Mask]]] = WeakKeyDictionary()


def is_gang(spec: RequestSpec) -> bool:
    """One member under a soft `together`, segments or both, which may also be `apart` by host."""
    if len(spec.members) > 1 or spec.shares_records:
        return False
    trees, segments, apart = _rules(spec)
    known = len(trees) + len(segments) + len(apart) == len(spec.constraints)
    return known and len(trees) <= 1 and bool(trees or segments)


def place_gang(
    table: HostTable, spec: RequestSpec, allowed: Mask | None, policy_mask: PolicyMask | None
) -> tuple[Grant, ...] | None:
    """For a request that `is_gang`, on the whole cluster's table."""
    if policy_mask and policy_mask.scores:
        return None
    member, (trees, segments, apart) = spec.members[0], _rules(spec)
    hosts = fit.fitting(table, member)
    if (allowed := admitted(table, spec, allowed)) is not None:
        hosts &= allowed
    if policy_mask:
        hosts = policy_mask.narrowed(0, hosts)
    slots = fit.slots(table, member, hosts, min((rule.limit for rule in apart), default=limits.INSTANCES))
    levels, size = trees[0].levels if trees else (), segments[0].size if segments else 1
    leaves = levels if not segments or segments[0].by in levels[-1:] else (*levels, segments[0].by)
    domains, labelled = tree_of(table.labels, leaves)
    if segments and trees and not _lies_within(table.labels.codes(segments[0].by), domains[-1], slots * labelled):
        return None

    counted = domains[: len(levels)] or domains
    shares = _shares(counted, domains[-1], slots * labelled, member.count, size)
    wished = labelled & table.labels.matching(member.prefer) if member.prefer else labelled
    wished = wished & table.labels.having_image(member.image) if member.image else wished
    if shares is not None and wished is not labelled:
        anywhere, shares = shares, _shares(counted, domains[-1], slots * wished, member.count, size)
        if (
            shares is not None
            and trees
            and _used(counted, domains[-1], shares) != _used(counted, domains[-1], anywhere)
        ):
            return None
    if shares is None:
        return None
    if not member.device_need and (scarce := gpu_hosts(table)) is not None:
        sparing = _shares(counted, domains[-1], slots * (wished & ~scarce), member.count, size)
        if sparing is not None and _used(counted, domains[-1], sparing) <= _used(counted, domains[-1], shares):
            shares, wished = sparing, wished & ~scarce
    rows, counts = _fill(table, spec, domains[-1], slots * wished, shares)
    if len(rows) > limits.HOSTS_IN_PLACEMENT:
        return None
    names = map(table.names.__getitem__, rows.tolist())
    return tuple(grant_on(table.hosts[name], spec, 0, each) for name, each in zip(names, counts.tolist(), strict=True))


def confinements(
    table: HostTable, spec: RequestSpec, rule: Constraint, member: int, room: Counts, in_use: Mask
) -> Iterator[Mask]:
    """Few domains in which the rule's instances, if all were like this member, would find `room`.

    First come those around the hosts `in_use`, and then the fewest of all.
    """
    domains, labelled = tree_of(table.labels, rule.levels)
    count, room = sum(spec.members[each].count for each in spec.sides(rule)[0]), room * labelled
    for each in sorted(spec.constraints, key=lambda each: each.size):
        if not (each.soft or each.between) and member in spec.sides(each)[0] and (each.size or each.type == "apart"):
            codes = table.labels.codes(each.by).astype(np.int64)
            total = np.bincount(codes, room).astype(np.int64)
            room = clip_by(codes, room, total // each.size * each.size if each.size else total.clip(max=each.limit))
    if room.sum() >= count:
        if (in_use := in_use & (room > 0)).any():
            yield completing(domains, room, in_use, count)
        yield completing(domains, room, np.zeros_like(in_use), count)


def _rules(spec: RequestSpec) -> tuple[list[Constraint], list[Constraint], list[Constraint]]:
    """Those that count domains, those of segments, and those that keep apart by host. A soft one is tried as hard."""
    rules = spec.constraints
    return (
        [rule for rule in rules if rule.counts_domains],
        [rule for rule in rules if rule.size and not (rule.soft and len(rules) > 1)],
        [rule for rule in rules if rule.type == "apart" and rule.by == HOST_LABEL and not rule.soft],
    )


def tree_of(labels: Labels, levels: tuple[str, ...]) -> tuple[list[Counts], Mask]:
    """Each row's domains, and the rows that have every label. Kept until a host is described anew."""
    known, key = _trees.setdefault(labels, {}), (labels.version, levels)
    if key not in known:
        if len(known) == _MOST_CACHED:
            known.clear()
        codes = [labels.codes(level).astype(np.int64) for level in levels]
        known[key] = nested(codes), np.all(codes, axis=0)
    return known[key]


def _lies_within(values: NDArray[np.int32], leaves: Counts, slots: Counts) -> bool:
    """Whether each value's room is all in one innermost domain, so that no segment could use more of it."""
    rows = np.flatnonzero(slots)
    return len(np.unique(values[rows])) == len(np.unique(leaves[rows]))


def _shares(counted: Sequence[Counts], leaves: Counts, slots: Counts, count: int, size: int) -> Counts | None:
    """The instances for each leaf, in whole segments. The leaves lie within the domains that are `counted`."""
    room = np.bincount(leaves, slots).astype(np.int64) // size
    if room.sum() < count // size:
        return None
    if counted[-1] is leaves:
        return share_out(counted, room, count // size) * size
    parents = np.zeros_like(room)
    parents[leaves] = counted[-1]
    by_parent = share_out(counted, np.bincount(parents, room).astype(np.int64), count // size)
    order, shares = np.argsort(-room, kind="stable"), np.zeros_like(room)
    shares[order] = clip_by(parents[order], room[order], by_parent)
    return shares * size


def _used(counted: Sequence[Counts], leaves: Counts, shares: Counts) -> list[int]:
    return [len(np.unique(domains[shares[leaves] > 0])) for domains in counted]


def _fill(table: HostTable, spec: RequestSpec, leaves: Counts, slots: Counts, shares: Counts) -> tuple[Counts, Counts]:
    """The rows in tree order, and the instances on each. The strategy decides within each leaf."""
    member = spec.members[0]
    rows = np.flatnonzero((shares > 0).take(leaves) & (slots > 0))
    rows = rows[np.lexsort((kernel.preference(table, member, spec.strategy)[rows], leaves[rows]))]
    counts = clip_by(leaves[rows], slots[rows], shares)
    if spec.strategy == "spread":
        level, step = kernel.levels(table, member)
        for leaf in np.unique(leaves[rows[counts < slots[rows]]]).tolist():
            own = rows[inside := leaves[rows] == leaf]
            counts[inside] = fill_evenly(slots[own], level[own], step[own], int(shares[leaf]))
    return rows[counts > 0], counts[counts > 0]
