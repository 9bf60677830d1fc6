"""Problems for the solver's tests: by hand, and at random."""

import math
import random
from dataclasses import replace

import numpy as np

from scheduler.model.requests import DeviceNeed
from scheduler.solver.problem import NO_VALUE, Cells, Devices, Pools, Problem, Rule
from tests.scheduler.solver.oracle import host_holds


def ints(values):
    return np.array(values, np.int64)


def rule(kind, members, value_of, standing=None, **fields):
    standing = np.zeros(max(value_of) + 1, np.int64) if standing is None else ints(standing)
    if kind == "spread":
        fields.setdefault("counted", np.ones(len(standing), np.bool_))
    if kind == "between":
        fields.setdefault("standing_others", np.zeros_like(standing))
    return Rule(kind, tuple(members), ints(value_of), standing, **fields)


def problem_of(free, demand, counts=None, allowed=True, **fields):
    """`free` and `demand` have a number, or a row of them, for each host and member."""
    free, demand = ints(free).reshape(len(free), -1), ints(demand).reshape(len(demand), -1)
    counts = ints(counts or [1] * len(demand))
    fits = np.where(demand > 0, free[:, None] // np.maximum(demand, 1), counts.max())
    slots = np.minimum(fits.min(axis=2), counts) * allowed
    for each in fields.get("rules", ()):
        if not each.soft:
            slots[np.ix_(each.value_of == NO_VALUE, each.members + each.others)] = 0
    slack = (free / np.maximum(free.max(axis=0), 1)).sum(axis=1)
    problem = Problem(counts, demand, free, fields.pop("capacity", free), slots, slack, **fields)
    if problem.devices or problem.cells:
        for host, member in np.argwhere(slots).tolist():
            while not host_holds(problem, host, [member] * slots[host, member]):
                slots[host, member] -= 1
    return problem


def packing(seed, hosts, each, resources=3):
    """Hosts cut into pieces, so that the pieces fill them exactly."""
    rng = np.random.default_rng(seed)
    pieces = rng.multinomial(1000 - 100 * each, rng.dirichlet([2] * each, (hosts, resources))) + 100
    return problem_of([[1000] * resources] * hosts, rng.permutation(pieces.transpose(0, 2, 1).reshape(-1, resources)))


def random_problem(seed):
    """Small enough for exhaustive search. Hosts are often alike, and amounts sometimes near the limit of int64."""
    rng = random.Random(seed)
    hosts, members = rng.randint(1, 6), rng.randint(1, 3)
    counts = [rng.randint(1, 5 - members if hosts < 6 else 2) for _ in range(members)]
    kinds = [rng.randrange(rng.choice([1, 2, hosts])) for _ in range(hosts)]
    unit = rng.choice([1, 1, 1, 2**30, 2**59])

    def by_host(draw):
        drawn = [draw() for _ in range(max(hosts, 2))]
        return [drawn[kind] for kind in kinds]

    def amounts(size, *choices):
        return [(amount := rng.choice(choices)) * unit + (amount and unit > 1) * rng.randrange(2) for _ in range(size)]

    fields = {"strategy": rng.choice(["pack", "spread"])}
    if rng.random() < 0.35:
        fields["devices"] = Devices(
            tuple(
                rng.choice([None, DeviceNeed(1, rng.choice([3, 4, 6]), rng.choice([0, 2, 3])), DeviceNeed(2, share, 0)])
                for share in rng.choices([10, 10, 4], k=members)
            ),
            ints(by_host(lambda: rng.choices([0, 6, 10, 10, 10], k=4))),
            ints(by_host(lambda: rng.choices([2, 5, 5], k=4))),
        )
    if rng.random() < 0.35:
        needs = fields["devices"].needs if "devices" in fields else [None] * members
        fields["cells"] = Cells(
            ints([rng.randint(0, need.count if need else 2) for need in needs]),
            ints([amounts(2, 0, 1, 2, 3) for _ in range(members)]),
            ints(by_host(lambda: [amounts(2, 2, 3, 4, 6) for _ in range(3)])),
            ints(by_host(lambda: [[rng.choice([-1, 2 * unit, *[9 * unit] * 4])] * 2 for _ in range(3)])),
            ints(by_host(lambda: rng.choice([[0, 0, 1, 1], [0, 1, 0, 2]]))),
        )
    if rng.random() < 0.3:
        fields["pools"] = Pools(
            ints([amounts(2, 0, 1, 2, 3) for _ in range(members)]),
            ints([amounts(2, 0, 3, 4, 5, 9) for _ in range(3)]),
            np.array(by_host(lambda: [rng.random() < 0.7 for _ in range(3)])),
        )
    if rng.random() < 0.1:
        fields["most_hosts"] = rng.randint(1, 3)
    problem = problem_of(
        by_host(lambda: amounts(2, 3, 4, 5, 6, 8, 12)),
        [amounts(2, 0, 1, 1, 2, 2, 3) for _ in range(members)],
        counts,
        np.array(by_host(lambda: [rng.random() < 0.93 for _ in range(members)])),
        rules=tuple(each for _ in range(rng.choice([0, 1, 1, 2, 3])) for each in _random_rules(rng, hosts, counts)),
        wishes=tuple(ints(by_host(lambda: rng.choices(range(3), k=members))) for _ in range(rng.choice([0, 0, 1, 2]))),
        **fields,
    )
    return replace(problem, rules=tuple(_counting_open_hosts(each, problem.slots) for each in problem.rules))


def _random_rules(rng, hosts, counts):
    """One rule, or the two levels of a soft `together`."""
    first = _random_rule(rng, hosts, len(counts))
    if first.kind == "segments":
        size = math.gcd(*(counts[member] for member in first.members))
        return [replace(first, limit=2 if size == 4 else size, standing=first.standing * 0)]
    if first.kind != "together" or not first.soft or rng.random() < 0.4:
        return [first]
    inner = [value if value == NO_VALUE else 2 * value + rng.randrange(2) for value in first.value_of.tolist()]
    standing = [each for height in first.standing.tolist() for each in (height, 0)]
    return [first, rule("together", first.members, inner, standing, soft=True, depth=1)]


def _random_rule(rng, hosts, members):
    kind = rng.choice(["apart", "between", "together", "together", "segments", "spread"])
    value_of = list(range(hosts)) if rng.random() < 0.4 else rng.choices([NO_VALUE, 0, 0, 0, 1, 1, 1, 2], k=hosts)
    values = max(value_of) + 1 + (rng.random() < 0.2)
    heights = [0] if rng.random() < 0.6 else [0, 0, 0, 1, 2]
    bound = rng.sample(range(members), rng.randint(1, members))
    fields = {"soft": rng.random() < 0.45, "limit": rng.choice([1, 1, 2])}
    if kind == "between":
        cut = rng.randint(0, len(bound))
        bound, fields["others"] = bound[:cut], tuple(bound[cut:])
        fields["standing_others"] = ints(rng.choices(heights, k=values))
    if kind == "spread":
        fields["counted"] = np.array([rng.random() < 0.4 for _ in range(values)], np.bool_)
    return rule(kind, bound, value_of, rng.choices(heights, k=values), **fields)


def _counting_open_hosts(each, slots):
    if each.kind != "spread":
        return each
    values = each.value_of[slots[:, each.members].any(axis=1)]
    return replace(each, counted=each.counted | np.isin(np.arange(len(each.standing)), values))
