"""Rules for CP-SAT, hard and soft."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from coordinator.solver.columns import counted, instances_of, standing_others
from coordinator.solver.problem import NO_VALUE, Problem, Rule
from coordinator.solver.sat import Sat, Sum, Variable, total

Placed = list[dict[int, tuple[Variable, int]]]
"""By member and host: the instances there, and the most that there can be."""

_New = dict[int, tuple[Sum, int]]
"""The same by value, for the values that can get any."""


def add_rule(sat: Sat, problem: Problem, rule: Rule, placed: Placed) -> Sum:
    """Returns a soft rule's cost: never below the true one, and equal to it when minimised."""
    new, others = (_by_value(problem, rule, members, placed) for members in (rule.members, rule.others))
    strays = [side.pop(NO_VALUE)[0] for side in (new, others) if NO_VALUE in side]
    if rule.kind == "apart":
        cost = _apart(sat, rule, new)
    elif rule.kind == "between":
        cost = _between(sat, rule, new, others)
    elif rule.kind == "together":
        cost = _together(sat, rule, new, instances_of(problem, rule.members))
    else:
        cost = _spread(sat, rule, new)
    return total([cost, *strays])


def _by_value(problem: Problem, rule: Rule, members: Sequence[int], placed: Placed) -> _New:
    found = defaultdict(list)
    for member in members:
        for value, entry in zip(rule.value_of[list(placed[member])].tolist(), placed[member].values(), strict=True):
            found[value].append(entry)
    count = instances_of(problem, members)
    return {
        value: (total(variable for variable, _ in entries), min(sum(most for _, most in entries), count))
        for value, entries in found.items()
    }


def _apart(sat: Sat, rule: Rule, new: _New) -> Sum:
    excess = np.maximum(rule.standing - rule.limit, 0)
    costs = [total([]) + int((excess * (excess + 1) // 2).sum())]
    for value, (instances, most) in new.items():
        room = max(rule.limit - int(rule.standing[value]), 0)
        if most > room:
            # Each instance past the limit costs one more than the last, so the cheapest steps are taken first.
            steps = [sat.count(1) for _ in range(most - room if rule.soft else 0)]
            sat.model.add(instances <= room + total(steps))
            costs.append(Sum.weighted_sum(steps, [int(excess[value]) + 1 + step for step in range(len(steps))]))
    return total(costs)


def _between(sat: Sat, rule: Rule, new: _New, others: _New) -> Sum:
    """Hard rules come with no slots where the other side stands."""
    standing = rule.standing, standing_others(rule)
    if not rule.soft:
        for value in sorted(new.keys() & others.keys()):
            ours = sat.count(1)
            sat.model.add(new[value][0] <= new[value][1] * ours)
            sat.model.add(others[value][0] <= others[value][1] * (1 - ours))
        return total([])
    values = sorted(new.keys() | others.keys())
    costs = [total([]) + int(np.delete(np.minimum(*standing), values).sum())]
    for value in values:
        (side_a, most), (side_b, _) = (side.get(value, (total([]), 0)) for side in (new, others))
        here, there = (int(side[value]) for side in standing)
        costs.append(fewer := sat.count(here + most))
        sat.model.add_min_equality(fewer, [side_a + here, side_b + there])
    return total(costs)


def _together(sat: Sat, rule: Rule, new: _New, count: int) -> Sum:
    """Hard rules come with no slots away from what stands."""
    if not rule.soft:
        for instances, _ in new.values():
            sat.model.add(instances == count * sat.count(1))
        return total([])
    if not len(rule.standing):
        return total([])
    candidates = {int(rule.standing.argmax()): (total([]), 0)} | new
    chosen, kept = [], []
    for value, (instances, most) in candidates.items():
        choice, there = sat.count(1), sat.count(most)
        sat.model.add(there <= instances)
        sat.model.add(there <= most * choice)
        chosen.append(choice)
        kept.append(there + int(rule.standing[value]) * choice)
    sat.model.add(total(chosen) == 1)
    return total(instances for instances, _ in new.values()) + int(rule.standing.sum()) - total(kept)


def _spread(sat: Sat, rule: Rule, new: _New) -> Sum:
    among = counted(rule).copy()
    if not among.any():
        return total([])
    highest = int(rule.standing.max()) + max((most for _, most in new.values()), default=0)
    limit, peak = min(rule.limit, highest), int(rule.standing[among].max())
    among[list(new)] = False
    floor = sat.count(int(rule.standing[among].min(initial=highest)))
    excess = sat.count(highest if rule.soft else 0)
    for value, (instances, most) in new.items():
        standing = int(rule.standing[value])
        sat.model.add(floor <= instances + standing)
        within = sat.model.add(instances + standing <= floor + limit + excess)
        if standing > limit and not rule.soft:  # It may be too high already, and then gets none.
            gets_any = sat.model.new_bool_var("")
            within.only_enforce_if(gets_any)
            sat.model.add(instances <= most * gets_any)
    if rule.soft:
        sat.model.add(floor + limit + excess >= peak)
    return excess
