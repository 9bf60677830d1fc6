"""Choose hosts for a request within one table. Exact for identical instances; greedy for several members."""

from collections.abc import Sequence

import numpy as np
from msgspec import structs

from scheduler.model import limits
from scheduler.model.booking import book
from scheduler.model.hosts import Host
from scheduler.model.requests import Grant, Member, RequestSpec, Strategy
from scheduler.placement import fit
from scheduler.placement.admission import admitted
from scheduler.placement.devices import grant_on
from scheduler.placement.gpu_hosts import gpu_hosts
from scheduler.placement.pack_score import Miss
from scheduler.placement.policy_result import PolicyMask, Winner
from scheduler.placement.ranking import best_rows, split_at
from scheduler.placement.strategies import fill_evenly, fill_fewest, fill_in_order, lowest
from scheduler.placement.table import Counts, HostTable, Mask, Scores

_MOST_MEMBERS_SCORED = 4


def plan(
    table: HostTable, spec: RequestSpec, allowed: Mask | None = None, policy_mask: PolicyMask | None = None
) -> tuple[Grant, ...] | None:
    """Grants for the whole request, or None. The table is left as it was."""
    if spec.executes or table.calendar:
        allowed = admitted(table, spec, allowed)
    if len(spec.members) == 1:
        if spec.members[0].count == 1 and spec.strategy == "pack" and not (policy_mask and policy_mask.scores):
            best = table.packer.best(spec.members[0])
            if best is Miss.NO_ROOM:
                return None
            if policy_mask:
                allowed, policy_mask = policy_mask.narrowed(0, table.present if allowed is None else allowed), None
            if best is not Miss.UNSURE and (allowed is None or allowed[best[0]]):
                return (grant_on(table.hosts[table.names[best[0]]], spec, 0, 1, best[1]),)
        elif (
            policy_mask
            and policy_mask.winner
            and allowed is None
            and _wins_again(table, policy_mask.winner, spec.members[0])
        ):
            name = policy_mask.winner.host.name
            policy_mask.winner = Winner(spec.members[0], table.hosts[name], table.changes)
            return (Grant(name, 0, 1),)
        return plan_member(table, spec, 0, allowed, policy_mask, limits.HOSTS_IN_PLACEMENT)
    before: dict[str, Host] = {}
    grants: list[Grant] = []
    try:
        for member in largest_first(table, spec):
            fair_part = limits.HOSTS_IN_PLACEMENT * spec.members[member].count // spec.instances
            found = plan_member(table, spec, member, allowed, policy_mask, max(fair_part, 1))
            if found is None:
                return None
            for grant in found:
                host = table.hosts[grant.host]
                before.setdefault(grant.host, host)
                table.put(Host(host.record, book(table.hosts, spec, (grant,))[grant.host], host.version))
            grants += found
    finally:
        for host in before.values():
            table.put(host)
    return tuple(grants)


def preference(table: HostTable, member: Member, strategy: Strategy) -> Scores:
    """For offers; lower is better. `pack` prefers the least room left, `spread` the lowest share in use."""
    return table.slack if strategy == "pack" else levels(table, member)[0]


def levels(table: HostTable, member: Member) -> tuple[Scores, Scores]:
    """The share in use of the resources that a member asks for, summed, and what one instance adds to it."""
    columns = [(table.columns[name], amount) for name, amount in member.resources.items() if name in table.columns]
    if not columns:
        return table.instances.astype(np.float64), np.ones(len(table.names))
    level, step = np.zeros(len(table.names)), np.zeros(len(table.names))
    for column, amount in columns:
        capacity = np.maximum(column.capacity, 1)
        level += 1 - column.free / capacity
        step += amount / capacity
    return level, step


def _wins_again(table: HostTable, winner: Winner, member: Member) -> bool:
    """Like requests come in runs. While only the winner's use has changed, and it has room, it is still the best."""
    host = table.hosts.get(winner.host.name)
    if host is None or host.record is not winner.host.record or member != winner.member:
        return False
    if member.exclusive or host.usage.exclusive:
        return False
    if table.changes != winner.changes + (host is not winner.host):
        return False
    row = table.row_of[host.name]
    return all(table.columns[resource].usable.item(row) >= amount for resource, amount in member.resources.items())


def plan_member(
    table: HostTable,
    spec: RequestSpec,
    index: int,
    allowed: Mask | None,
    policy_mask: PolicyMask | None,
    most_hosts: int,
) -> tuple[Grant, ...] | None:
    member = spec.members[index]
    mask = fit.fitting(table, member)
    if allowed is not None:
        mask &= allowed
    if policy_mask:
        mask = policy_mask.narrowed(index, mask)
    scores: Sequence[Scores] = policy_mask.scores if policy_mask else ()
    if not member.device_need and (scarce := gpu_hosts(table)) is not None:
        scores = (*scores, -scarce.astype(np.float64))
    # Scoring each of hundreds of members would stall the shard.
    scored = spec.strategy == "pack" and len(spec.members) <= _MOST_MEMBERS_SCORED

    def ranks() -> Scores:
        return table.packer.scores(member) if scored else preference(table, member, spec.strategy)

    if member.count == 1:
        rows = best_rows(mask, scores)
        if not len(rows):
            return None
        alone = len(rows) == 1 and not member.device_need
        row = rows.item(0 if alone else int(ranks()[rows].argmin()))
        if alone and policy_mask and allowed is None and len(spec.members) == 1 and not member.cells:
            policy_mask.winner = Winner(member, table.hosts[table.names[row]], table.changes)
        share = table.packer.share(member, row) if scored and not alone else 0
        return (grant_on(table.hosts[table.names[row]], spec, index, 1, share),)
    slots = fit.slots(table, member, mask)
    if slots.sum() < member.count:
        return None
    if scores:
        rows, counts = _share_by_rank(table, member, spec.strategy, ranks(), slots, most_hosts, scores)
    else:
        rows, counts = _share_out(table, member, spec.strategy, ranks(), slots, most_hosts)
    return tuple(
        grant_on(table.hosts[table.names[row]], spec, index, count)
        for row, count in zip(rows[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True)
    )


def _share_by_rank(
    table: HostTable,
    member: Member,
    strategy: Strategy,
    ranks: Scores,
    slots: Counts,
    most_hosts: int,
    scores: Sequence[Scores],
) -> tuple[Counts, Counts]:
    """The policies' best hosts are filled, and the strategy decides only among equals."""
    filled, equals = split_at(slots, scores, member.count)
    rest, room = structs.replace(member, count=member.count - int(slots[filled].sum())), np.zeros_like(slots)
    room[equals] = slots[equals]
    rows, counts = _share_out(table, rest, strategy, ranks, room, max(most_hosts - len(filled), 1))
    if len(filled) + np.count_nonzero(counts) > most_hosts:  # Too many for one transaction, and a score is a wish.
        return _share_out(table, member, strategy, ranks, slots, most_hosts)
    return np.concatenate([filled, rows]), np.concatenate([slots[filled], counts])


def _share_out(
    table: HostTable, member: Member, strategy: Strategy, ranks: Scores, slots: Counts, most_hosts: int
) -> tuple[Counts, Counts]:
    roomy = np.flatnonzero(slots)
    rows = roomy[lowest(ranks[roomy], min(member.count, most_hosts))]
    if slots[rows].sum() < member.count:  # The preferred hosts are too many for one transaction.
        return roomy, fill_fewest(slots[roomy], member.count)
    if strategy == "pack":
        return rows, fill_in_order(slots[rows], member.count)
    level, step = levels(table, member)
    return rows, fill_evenly(slots[rows], level[rows], step[rows], member.count)


def largest_first(table: HostTable, spec: RequestSpec) -> list[int]:
    largest = {name: max(int(column.capacity.max()), 1) for name, column in table.columns.items()}

    def order(index: int) -> tuple[bool, float]:
        member = spec.members[index]
        return not member.where, -sum(amount / largest.get(name, 1) for name, amount in member.resources.items())

    return sorted(range(len(spec.members)), key=order)
