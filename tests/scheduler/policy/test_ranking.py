"""The kernel and the ladder against a plain sort of all slots by rank."""

import math
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler import fit, kernel
from scheduler.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.policy.ladder import RUNGS, Ladder
from scheduler.policy.ranking import rungs
from scheduler.requests import Member, RequestSpec
from scheduler.screening import Screening, Sieve, Step
from scheduler.table import HostTable

SCORE = st.sampled_from([-math.inf, -1.0, 0.0, 0.5, math.inf])
HOSTS = st.lists(st.tuples(st.integers(0, 3), st.tuples(SCORE, SCORE)), max_size=8)


def shard_of(hosts):
    table, names = HostTable(), tuple(map(str, range(len(hosts))))
    for name, (slots, _) in zip(names, hosts, strict=True):
        table.put(Host(HostRecord(HostSpec(name, {"cpu": slots}), 0), Usage(), 0))
    steps = tuple(Step(f"p{at}", "score", names, tuple(rank[at] for _, rank in hosts)) for at in range(2))
    return table, Sieve(table, Screening(0, steps))


def best_ranks(hosts, count):
    ranks = sorted((rank for slots, rank in hosts for _ in range(slots)), reverse=True)
    return Counter(ranks[:count]) if len(ranks) >= count else None


@settings(max_examples=100, deadline=None)
@given(HOSTS, st.integers(1, 8), st.sampled_from(["pack", "spread"]))
def test_the_kernel_takes_the_best_slots(hosts, count, strategy):
    table, sieve = shard_of(hosts)
    grants = kernel.plan(table, RequestSpec("x", (Member({"cpu": 1}, count=count),), strategy=strategy), None, sieve)
    taken = grants and Counter(hosts[int(grant.host)][1] for grant in grants for _ in range(grant.count))
    assert taken == best_ranks(hosts, count)


@settings(max_examples=100, deadline=None)
@given(st.lists(HOSTS, min_size=1, max_size=3), st.integers(1, 4))
def test_a_request_is_dealt_to_a_shard_only_if_nothing_better_is_to_be_had(shards, count):
    offers, member = {}, Member({"cpu": 1})
    for number, hosts in enumerate(shards):
        table, sieve = shard_of(hosts)
        offers[number] = rungs(fit.slots(table, member, fit.fitting(table, member)), sieve.scores, RUNGS)
    best = best_ranks([host for hosts in shards for host in hosts], count)
    able = [number for number, hosts in enumerate(shards) if best and best_ranks(hosts, count) == best]
    assert Ladder(offers).deal(count, list(offers)) == next(iter(able), None)


def test_a_shared_step_follows_hosts_to_other_rows():
    table, _ = shard_of([(1, (0.0, 0.0))] * 2)
    screening = Screening(0, (Step("f", "filter", ("1", "gone")), Step("s", "score", ("1", "gone"), (5.0, 9.0))))
    for _ in range(2):
        sieve, row = Sieve(table, screening), table.row_of["1"]
        assert sieve.narrowed(0, table.present).nonzero()[0].tolist() == [row] and sieve.scores[0].max() == 5
        hosts = [table.hosts[name] for name in table.names if name]
        for host in hosts:
            table.remove(host.name)
        for host in hosts:
            table.put(host)
        assert table.row_of["1"] != row
