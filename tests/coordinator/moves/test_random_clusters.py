"""On seeded clusters, every step of every plan can be claimed, and leaves every constraint whole."""

from collections import Counter, defaultdict
from contextlib import suppress
from random import Random

import pytest

from scheduler.model.errors import Refusal
from scheduler.model.instances import arrived, grants_by_instance
from tests.coordinator.moves.harness import spec_of

RACKS = {f"h{number}": f"r{number % 3}" for number in range(9)}
RULES = [
    {"type": "apart", "by": "rack", "members": ["a"]},
    {"type": "apart", "by": "host", "max": 2},
    {"type": "apart", "by": "rack", "between": ["a", "b"]},
    {"type": "apart", "by": "host", "members": ["b"], "group": "lonely"},
    {"type": "together", "by": "rack"},
    {"type": "together", "by": "host", "members": ["b"]},
    {"type": "together", "by": "rack", "members": ["a"], "group": "near"},
    {"type": "spread", "by": "rack", "max_skew": 2},
]


def request(random, id):
    members = [
        {"name": name, "count": random.randint(1, 2), "resources": {"cpu": random.randint(1, 3)}}
        | random.choice([{}, {}, {"shared": {"ip": 1}}, {"resources": {"cpu": 1, "gpu": 0.5}}])
        for name in "ab"
    ]
    return {
        "id": id,
        "members": members,
        "strategy": "spread",
        "constraints": random.sample(RULES, random.randint(0, 2)),
    }


def broken(records):
    """Counted from the instances alone."""
    counts = defaultdict(lambda: defaultdict(Counter))
    for record in records:
        for rule in record.spec.constraints:
            for (member, _), grant in grants_by_instance(record.grants).items():
                name = record.spec.members[member].name
                if name in (rule.members or name):
                    value = grant.host if rule.by == "host" else RACKS[grant.host]
                    counts[rule.group or record.spec.id, rule][name if rule.between else ""][value] += 1
    return [(owner, rule.describe()) for (owner, rule), sides in counts.items() if not holds(rule, *sides.values())]


def holds(rule, counts, others=None):
    if rule.between:
        return counts.keys().isdisjoint(others)
    if rule.type == "together":
        return len(counts) == 1
    least = min(counts[rack] for rack in RACKS.values()) if rule.type == "spread" else 0
    return max(counts.values()) - least <= rule.limit


@pytest.mark.parametrize("seed", range(4))
async def test_plans_hold(small, seed):
    random, rig, steps = Random(seed), small.rig, 0
    await rig.add(*({"name": h, "resources": {"cpu": 12, "gpu": 1}, "labels": {"rack": r}} for h, r in RACKS.items()))
    await small.pool("net", resources={"ip": 9})
    for number in range(10):
        with suppress(Refusal):
            await rig.send(request(random, f"q{number}"))
    big = {"id": "big", "count": 2, "resources": {"cpu": 10}}

    for goal in ({"admit": spec_of(big)}, {"drain": "h0"}, {"most_hosts": 2}, {"drain": "h4"}):
        try:
            plan = await small.plan(**goal)
        except Refusal:
            continue
        for step in plan.steps:
            await small.claim(step)
            await small.confirm(step.id, *step.hops)
            records = (await rig.any.reads.requests(None, 100)).items
            assert broken([arrived(each, each.moves) if each.moves else each for each in records]) == []
        steps += len(plan.steps)
        assert (await small.used()).keys().isdisjoint(plan.freed)
        if "admit" in goal:
            await rig.send(big, dry_run=True)
    assert steps
