"""Gangs on small trees, against exhaustive search: by the whole-column stage, and by offers and the solver."""

from collections import Counter
from itertools import groupby, product
from random import Random

import msgspec
import numpy as np
import pytest

from ringyard.server.host_parser import parse_host
from ringyard.server.request_parser import parse_request
from scheduler.model.errors import Invalid
from scheduler.model.hosts import Host, HostRecord, Usage
from scheduler.model.requests import Grant
from scheduler.placement import domains
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.offers import make_offer
from scheduler.placement.place import place
from scheduler.placement.problem_builder import ProblemBuilder
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.checker import split_segments
from scheduler.solver.problem import Solved
from scheduler.solver.stages import solve

LEVELS = ["zone", "block", "rack"]
NEAR = {"type": "together", "by": ["block", "rack"], "soft": True}


def spec_of(*constraints, **fields):
    body = {"id": "gang", "constraints": constraints, **fields}
    return parse_request(msgspec.json.encode(body if "members" in body else {"resources": {"cpu": 1}, **body}), str)


def snapshot_of(hosts):
    snapshot = Snapshot()
    for key, (name, (cpu, labels)) in enumerate(hosts.items()):
        spec = parse_host({"name": name, "resources": {"cpu": cpu}, "labels": labels})
        snapshot.table.put(Host(HostRecord(spec, key), Usage(), 0))
    return snapshot


def racks(**sizes):
    """Hosts of 1 cpu. A rack's first letter is its block."""
    return {f"{rack}-{n}": (1, {"block": rack[0], "rack": rack}) for rack, size in sizes.items() for n in range(size)}


def hosts_by_index(grants, member=0):
    return [grant.host for grant in grants if grant.member == member for _ in range(grant.count)]


def rank(leaves, room):
    """The domains at each level, and then their room at each level. `room` is by path."""
    used = [{path[: depth + 1] for path in leaves} for depth in range(len(next(iter(room))))]
    totals = [sum(free for path, free in room.items() if path[: depth + 1] in each) for depth, each in enumerate(used)]
    return *map(len, used), *totals


def best_rank(room, count, size=1):
    subsets = (
        [path for path, bit in zip(room, bits, strict=True) if bit] for bits in product((0, 1), repeat=len(room))
    )
    return min(
        (rank(each, room) for each in subsets if sum(room[p] // size for p in each) * size >= count), default=None
    )


def random_tree(random, levels):
    """Racks have the same names in every block."""
    paths = sorted({tuple(random.choice("abc") for _ in levels) for _ in range(random.randint(2, 9))})
    owners = [path for path in paths for _ in range(random.randint(1, 3))]
    random.shuffle(owners)
    hosts = {f"h{n}": (random.randint(1, 3), dict(zip(levels, path, strict=True))) for n, path in enumerate(owners)}
    room = Counter()
    for cpu, labels in hosts.values():
        room[tuple(labels.values())] += cpu
    return hosts, room


def paths_by_index(grants, hosts, member=0):
    return [tuple(hosts[name][1].values()) for name in hosts_by_index(grants, member)]


def assert_in_tree_order(paths):
    for depth in range(len(paths[0])):
        runs = [domain for domain, _ in groupby(path[: depth + 1] for path in paths)]
        assert len(runs) == len(set(runs))


def by_the_solver(hosts, spec):
    """On the offers of two shards."""
    shards = (snapshot_of(dict(list(hosts.items())[first::2])) for first in (0, 1))
    context = PlacementContext()
    builder = ProblemBuilder(spec, context, [make_offer(shard.table, spec, context) for shard in shards])
    verdict = solve(builder.problem, 600)
    return builder.grants(verdict) if isinstance(verdict, Solved) else None


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_gang_takes_the_fewest_domains_and_the_tightest(depth):
    for seed in range(80):
        random, levels = Random(seed), LEVELS[-depth:]
        hosts, room = random_tree(random, levels)
        count, strategy = random.randint(1, room.total()), random.choice(["pack", "spread"])
        spec = spec_of(NEAR | {"by": levels}, count=count, strategy=strategy)
        result = place(snapshot_of(hosts), spec)
        assert result.builder is None
        for grants in result.grants, *([by_the_solver(hosts, spec)] if seed < 15 and count > 1 else []):
            paths = paths_by_index(grants, hosts)
            assert len(paths) == count and all(grant.count <= hosts[grant.host][0] for grant in grants), seed
            assert rank(paths, room) == best_rank(room, count), seed
            assert_in_tree_order(paths)


@pytest.mark.parametrize("seed", range(12))
def test_several_members_take_the_fewest_domains(seed):
    random = Random(seed)
    hosts, room = random_tree(random, NEAR["by"])
    workers = random.randint(1, room.total() - 1)
    members = [{"name": name, "count": n, "resources": {"cpu": 1}} for name, n in (("head", 1), ("worker", workers))]
    grants = by_the_solver(hosts, spec_of(NEAR, members=members))
    paths = paths_by_index(grants, hosts, 1)
    assert rank(paths + paths_by_index(grants, hosts), room)[:2] == best_rank(room, workers + 1)[:2]
    assert_in_tree_order(paths)


def test_segments_are_placed_exactly_when_they_can_be_and_in_the_fewest_domains():
    for seed in range(60):
        random = Random(seed)
        hosts, _ = random_tree(random, NEAR["by"])
        room = Counter()
        for cpu, labels in hosts.values():
            labels["rack"] = labels["block"] + labels["rack"]
            room[labels["block"], labels["rack"]] += cpu
        size = random.randint(2, 4)
        count = size * random.randint(1, room.total() // size + 1)
        spec = spec_of(NEAR, {"type": "together", "by": "rack", "size": size}, count=count)
        best, result = best_rank(room, count, size), place(snapshot_of(hosts), spec)
        if best is None:
            assert result.refusal.code == "no_room", seed
            continue
        for grants in result.grants, *([by_the_solver(hosts, spec)] if seed < 20 else []):
            paths = paths_by_index(grants, hosts)
            assert len(paths) == count and rank(paths, room)[:2] == best[:2], seed
            assert all(len(set(paths[first : first + size])) == 1 for first in range(0, count, size)), seed
            assert_in_tree_order(paths)


def test_soft_segments_never_refuse_and_split_as_few_as_can_be():
    spec = spec_of({"type": "together", "by": "rack", "size": 4, "soft": True}, count=12)
    names = hosts_by_index(place(snapshot_of(racks(a1=5, a2=3, a3=4)), spec).grants)
    assert [len({name[:2] for name in names[first : first + 4]}) for first in (0, 4, 8)] == [1, 1, 2]


@pytest.mark.parametrize("rack, wanted", [("a1", {"a1": 2}), ("a2", {"a3": 2})])
def test_prefer_outranks_tightness_but_not_the_count_of_racks(rack, wanted):
    spec = spec_of(NEAR, count=2, prefer=f"rack in ({rack}, a3)" if rack == "a2" else "rack=a1")
    grants = place(snapshot_of(racks(a1=6, a2=1, a3=3, a4=2)), spec).grants
    assert Counter(name[:2] for name in hosts_by_index(grants)) == wanted


def test_a_host_without_a_level_is_the_last_resort():
    snapshot = snapshot_of(racks(a1=1, b1=1) | {"bare": (9, {"block": "a"})})
    assert hosts_by_index(place(snapshot, spec_of(NEAR, count=2)).grants) == ["a1-0", "b1-0"]
    assert Counter(hosts_by_index(place(snapshot, spec_of(NEAR, count=4)).grants))["bare"] == 2


def test_a_tree_too_large_for_the_exact_search_still_gets_the_fewest_blocks():
    room = np.random.default_rng(0).integers(1, 9, 6_000)
    blocks, hosts = domains.nested([np.arange(6_000) // 300, np.arange(6_000)])
    shares = domains.share_out([blocks, hosts], room, 5_000)
    assert shares.sum() == 5_000 and (shares <= room).all()
    assert len(set(blocks[shares > 0])) == domains.fewest_count(np.bincount(blocks, room), 5_000)


def test_the_checker_judges_the_segments_that_change():
    hosts = snapshot_of(racks(a1=3, a2=3)).table.hosts
    spec = spec_of({"type": "together", "by": "rack", "size": 2}, count=4)

    def faults(before, after):
        return list(split_segments(spec, *([Grant(n, 0, 1) for n in each.split()] for each in (before, after)), hosts))

    assert faults("", "a1-0 a1-1 a2-0 a2-1") == []
    assert len(faults("", "a1-0 a2-0 a1-1 a2-1")) == 2
    assert faults("a1-0 a2-2 a2-0 a2-1", "a1-0 a2-2 a1-1 a1-2") == []


@pytest.mark.parametrize(
    "rules, words",
    [
        ([{"type": "together", "by": "rack", "size": 4}], "the count, 6, is not a multiple of 4"),
        ([{"type": "together", "by": "rack", "size": 0}], "size: must be from 1"),
        ([{"type": "together", "by": "rack", "size": 2, "group": "g"}], "cannot be combined with `group`"),
        ([{"type": "together", "by": by, "size": 2} for by in ("rack", "host")], "already divides"),
        ([{"type": "apart", "by": "rack", "size": 2}], "belongs to `together`"),
        ([NEAR | {"type": "apart"}], "only a soft `together`"),
        ([NEAR | {"soft": False}], "only a soft `together`"),
        ([NEAR | {"size": 2}], "only a soft `together`"),
        ([NEAR | {"by": []}], "name from 1 to 8 levels"),
        ([NEAR | {"by": ["rack", "rack"]}], "rack is named twice"),
    ],
)
def test_bad_rules_are_invalid(rules, words):
    with pytest.raises(Invalid, match=words):
        spec_of(*rules, count=6)
