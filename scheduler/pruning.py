"""Leave hosts out of an offer without losing a solution, or the best one.

Hosts are of one class for a member if no rule or pool that binds it can tell them apart. A set of T instances uses at
most T hosts. So if a class keeps its T best, an instance on any other can move to one that is unused, and no worse.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.hosts import HOST_LABEL
from scheduler.needs import Setting
from scheduler.strategies import lowest
from scheduler.table import Counts

Column = NDArray[Any]

_MOST_RULES = 16
"""A member that more rules bind is offered every host: classes would cost more than they save."""


def best_of_each_class(setting: Setting, member: int, rows: Counts, ranks: Sequence[Column]) -> Counts:
    """Of the `rows` that fit the member, those to offer. `ranks` order hosts, the weightiest first."""
    spec = setting.spec
    if len(setting.rules_of(member)) > _MOST_RULES:
        return rows
    keep = spec.instances
    traits: list[Column] = []
    if spec.members[member].shared:
        traits.append(setting.reach_classes[1][rows])
    for number in setting.rules_of(member):
        rule = spec.constraints[number]
        codes = setting.codes(rule.by)[rows]
        if rule.by == HOST_LABEL and rule.type == "together":
            return rows  # Instances cannot move one at a time; `fold_identical` deals with these.
        largest_value = int(np.bincount(codes)[1:].max(initial=0))
        if rule.by != HOST_LABEL and (rule.type != "apart" or largest_value > spec.instances):
            traits.append(codes)
            continue
        # Any value that the set and its group have not touched is as good as another. Each instance can touch one.
        traits.append(_marked(setting, number, codes))
        if rule.by != HOST_LABEL:
            keep += (setting.bound[number] - 1) * largest_value
    traits = [trait for trait in traits if trait.min() != trait.max()]
    if not traits and len(ranks) == 1:
        return rows[lowest(ranks[0][rows], keep)]
    return rows[_first_of_each(traits, [rank[rows] for rank in ranks], keep)]


def fold_identical(setting: Setting, rows: Counts, arrays: Sequence[Column]) -> Counts:
    """The places in `rows` to keep, where a class is the hosts that the request cannot tell apart at all."""
    if not len(rows):
        return rows
    traits = [column for array in arrays for column in array.reshape(len(rows), -1).T]
    for number, rule in enumerate(setting.spec.constraints):
        codes = setting.codes(rule.by)[rows]
        traits.append(_marked(setting, number, codes) if rule.by == HOST_LABEL else codes)
    return np.sort(_first_of_each(traits, [setting.table.slack[rows]], setting.spec.instances))


def _marked(setting: Setting, number: int, codes: Column) -> Column:
    """Tells apart only the values at which the group stands, and hosts without the label."""
    ours, others = setting.standing(number)
    return np.where((ours + others)[codes] > 0, codes, np.where(codes == 0, -1, 0))


def _first_of_each(traits: Sequence[Column], ranks: Sequence[Column], keep: int) -> Counts:
    order = np.lexsort([*reversed(ranks), *traits])
    starts = np.zeros(len(order), np.bool_)
    for trait in traits:
        starts[1:] |= trait[order][1:] != trait[order][:-1]
    places = np.arange(len(order))
    kept: Counts = order[places - np.maximum.accumulate(places * starts) < keep]
    return kept
