"""Small random clusters and sets against exhaustive search, through real shards, offers, solver and commit."""

import os
from random import Random

import pytest

from ringyard.server.host_parser import parse_pool
from scheduler.model.errors import NeverFits, NoRoom
from scheduler.solver.worker import InlineRunner
from tests.support import exhaustive
from tests.support.exhaustive import Seat
from tests.support.rig import running_rig

SEEDS = int(os.environ.get("EXHAUSTIVE_SEEDS", "36"))


def maybe(random, chance, **fields):
    return fields if random.random() < chance else {}


def random_host(random, number, with_devices):
    cpu, gpu = random.choice([2, 2, 3, 4, 6]), random.choice([0, 2]) * with_devices
    labels = maybe(random, 0.9, zone=random.choice("ab")) | maybe(random, 0.9, rack=random.choice("pqrstu"))
    first = random.randint(1, cpu - 1)
    cells = [{"cpu": first, "gpu": gpu // 2}, {"cpu": cpu - first, "gpu": gpu // 2}]
    return {
        "name": f"h{number}",
        "resources": {"cpu": cpu, "gpu": gpu},
        "labels": labels,
        "images": random.choice([[], [], ["base"]]),
        "cordoned": random.random() < 0.1,
        **maybe(random, 0.5 * with_devices, cells=cells),
    }


def random_member(random, name, count, with_devices):
    member = {"name": name, "count": count, "resources": {"cpu": random.choice([1, 1, 2, 3])}}
    member["resources"] |= maybe(random, 0.3 * with_devices, gpu=random.choice([0.4, 0.6, 1, 2]))
    spans = [1, 2] if member["resources"].get("gpu", 2) == 2 else [1]
    return (
        member
        | maybe(random, 0.4 * with_devices, cells=random.choice(spans))
        | maybe(random, 0.2, where={"zone": [random.choice("ab")]})
        | maybe(random, 0.2, prefer={"zone": ["a"], "rack": ["p", "q"]})
        | maybe(random, 0.2, image="base")
        | maybe(random, 0.2, shared={"ip": random.choice([1, 2])})
    )


def random_rule(random, names):
    rule = {"by": random.choice(["host", "rack", "zone"]), **maybe(random, 0.25, soft=True)}
    kind = random.choice(["apart", "apart", "together", "spread", "between"])
    if kind == "between" and len(names) > 1:
        return {**rule, "type": "apart", "between": random.sample(names, 2)}
    limit = {"together": {}, "spread": {"max_skew": random.choice([0, 1, 1, 2])}}.get(
        kind, {"max": random.choice([1, 1, 2])}
    )
    return {**rule, "type": "apart" if kind == "between" else kind, **limit}


def random_request(random, id, most, group_rule, with_devices):
    counts = random.choice(
        [counts for counts in [(1,), (2,), (3,), (1, 1), (2, 1), (1, 1, 1), (2, 2)] if sum(counts) <= most]
    )
    names = list("xyz"[: len(counts)])
    members = [random_member(random, name, count, with_devices) for name, count in zip(names, counts, strict=True)]
    rules = [random_rule(random, names) for _ in range(random.choice([0, 1, 1, 2]))]
    for rule in rules:
        rule |= maybe(random, 0.4 * ("between" not in rule), members=random.sample(names, 1))
    if random.random() < 0.5:
        rules.append(group_rule)
    random.shuffle(members)
    return {"id": id, "members": members, "constraints": rules, "strategy": random.choice(["pack", "spread"])}


def seats_of(record, request, hosts):
    by_name = {host["name"]: host for host in hosts}
    return [
        Seat(
            request["members"][grant.member],
            by_name[grant.host],
            *(part[n] if part else () for part in (grant.devices, grant.cells, grant.pools)),
        )
        for grant in record.grants
        for n in range(grant.count)
    ]


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_a_set_is_placed_exactly_when_it_can_be_and_as_well_as_it_can_be(tmp_path, seed):
    random = Random(seed)
    # Few hosts make tight packings; many make shards prune their offers.
    host_count, most, with_devices = [(4, 4, True), (6, 3, False), (16, 2, False)][seed % 3]
    hosts = [random_host(random, number, with_devices) for number in range(host_count)]
    pools = [
        {"name": "wide", "resources": {"ip": random.randint(1, 3)}, "where": {}},
        {"name": "narrow", "resources": {"ip": random.randint(1, 4)}, "where": {"zone": ["b"]}},
    ]
    group_rule = random_rule(random, ["x", "y"]) | {"group": "g"}
    async with running_rig(tmp_path, random.choice([1, 2, 3, 5]), solver=InlineRunner(), solve_seconds=60) as rig:
        await rig.add(*({key: value for key, value in host.items() if key != "cordoned"} for host in hosts))
        for host in hosts:
            if host["cordoned"]:
                await rig.any.host_edits.set_state(host["name"], "cordoned")
        for pool in pools:
            await rig.any.pools.describe(parse_pool(pool))
        placed = {}
        for step in range(10):
            if placed and random.random() < 0.3:
                await rig.release(id := random.choice(list(placed)))
                del placed[id]
            request, earlier = random_request(random, f"x{step}", most, group_rule, with_devices), list(placed.values())
            for member in request["members"] if seed % 4 == 3 else ():
                member |= maybe(random, 0.4, exclusive=True)
            best = exhaustive.least_cost(request, hosts, pools, earlier)
            try:
                record = (await rig.send(request, via=random.choice(list(rig.replicas)))).record
            except (NoRoom, NeverFits):
                assert best is None, request
                continue
            seats = seats_of(record, request, hosts)
            assert all(seat in exhaustive.seats_for(seat.member, seat.host, pools) for seat in seats), request
            assert not exhaustive.overbooked([*seats, *(seat for _, others in earlier for seat in others)], pools)
            assert best is not None and exhaustive.cost_of(request, seats, hosts, earlier) == best, request
            placed[request["id"]] = request, seats
        for id in placed:
            await rig.release(id)
        assert await rig.cores_used() == 0
        assert not any(pool.used for pool in (await rig.any.pools.page(None, 10)).items)
