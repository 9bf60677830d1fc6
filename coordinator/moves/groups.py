"""Moving a hard `together` group as one, from its value of the label to another."""

import numpy as np

from coordinator.moves.subrequest import with_companions
from coordinator.moves.trial import MoveTrial
from scheduler.model.groups import groups_in
from scheduler.model.instances import Instance, held_grants
from scheduler.model.requests import Constraint, RequestRecord, RequestSpec
from scheduler.placement import fit
from scheduler.placement.table import HostTable, Mask

REQUESTS_IN_GROUP_MOVE = 64
_VALUES_TRIED = 8


def together_groups(spec: RequestSpec) -> dict[str, Constraint]:
    """By the group's key."""
    return {key: rule for key, rule in groups_in(spec).items() if rule.type == "together" and not rule.soft}


async def relocate_group(trial: MoveTrial, key: str, allowed: Mask) -> bool:
    """Move one of the request's groups whole, to the value with the least room that takes it."""
    for group, rule in together_groups(trial.record(key).spec).items():
        records = [each for each in trial.in_group(group) if _bound(each, group)]
        if not 0 < len(records) <= REQUESTS_IN_GROUP_MOVE or not all(trial.may_follow_group(e.spec) for e in records):
            continue
        records.sort(key=lambda each: -trial.size(each.spec.demand, each.hosts[0]))
        trial.target_finder.moving_group = rule.group
        try:
            for hosts in _roomy_values(trial.table, records, group, allowed):
                if await _move_all(trial, records, group, hosts):
                    return True
        finally:
            trial.target_finder.moving_group = ""
    return False


async def _move_all(trial: MoveTrial, records: list[RequestRecord], group: str, hosts: Mask) -> bool:
    mark, moved = trial.mark(), False
    try:
        for record in records:
            if await trial.try_move(record.spec.key, with_companions(record, _bound(record, group)), hosts):
                return False
        trial.claim_as_group(mark, groups_in(records[0].spec)[group].group)
        moved = True
    finally:
        if not moved:  # Also when the time runs out: a plan never has part of a group.
            trial.rewind(mark)
    return True


def _bound(record: RequestRecord, group: str) -> list[Instance]:
    members = record.spec.sides(groups_in(record.spec)[group])[0]
    return [instance for instance in held_grants(record) if instance[0] in members]


def _roomy_values(table: HostTable, records: list[RequestRecord], group: str, allowed: Mask) -> list[Mask]:
    """The hosts of each other value that has room for every member alone, and for the sum of them all."""
    codes = table.labels.codes(groups_in(records[0].spec)[group].by)
    hosts = allowed & table.ready & (codes > 0)
    roomy = np.bincount(codes, hosts) > 0
    demand: dict[str, int] = {}
    for record in records:
        places, bound = held_grants(record), _bound(record, group)
        roomy[codes[[table.row_of[places[each].host] for each in bound]]] = False
        for number in {number for number, _ in bound}:
            member, count = record.spec.members[number], sum(each[0] == number for each in bound)
            roomy &= np.bincount(codes, fit.slots(table, member, fit.fitting(table, member) & hosts)) >= count
            for resource, amount in member.resources.items():
                demand[resource] = demand.get(resource, 0) + amount * count
    for resource, amount in demand.items() if roomy.any() else ():
        roomy &= np.bincount(codes, table.columns[resource].free * hosts) >= amount
    values = np.flatnonzero(roomy)
    tightest = values[np.argsort(np.bincount(codes, table.slack * hosts)[values], kind="stable")]
    # The sums cannot show what splits badly over hosts, so the last tries go to the values with the most room.
    tried = dict.fromkeys([*tightest[: _VALUES_TRIED // 2].tolist(), *tightest[-_VALUES_TRIED // 2 :].tolist()])
    return [hosts & (codes == code) for code in tried]
