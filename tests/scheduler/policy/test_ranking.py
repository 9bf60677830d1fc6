"""The kernel and the best-score summary against a plain sort of all slots by rank."""

import math
from collections import Counter
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler.model.booking import book, unbook
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.requests import Member, RequestSpec
from scheduler.placement import fit, kernel
from scheduler.placement.policy_result import PolicyMask, PolicyOutcome, PolicyResult
from scheduler.placement.ranking import levels
from scheduler.placement.table import HostTable
from scheduler.policy.best_scores import LEVELS, BestScores

SCORE = st.sampled_from([-math.inf, -1.0, 0.0, 0.5, math.inf])
HOSTS = st.lists(st.tuples(st.integers(0, 3), st.tuples(SCORE, SCORE)), max_size=8)


def shard_of(hosts):
    table, names = HostTable(), tuple(map(str, range(len(hosts))))
    for name, (slots, _) in zip(names, hosts, strict=True):
        table.put(Host(HostRecord(HostSpec(name, {"cpu": slots}), 0), Usage(), 0))
    steps = tuple(PolicyOutcome(f"p{at}", "score", names, tuple(rank[at] for _, rank in hosts)) for at in range(2))
    return table, PolicyMask(table, PolicyResult(0, steps))


def best_ranks(hosts, count):
    ranks = sorted((rank for slots, rank in hosts for _ in range(slots)), reverse=True)
    return Counter(ranks[:count]) if len(ranks) >= count else None


@settings(max_examples=100, deadline=None)
@given(HOSTS, st.integers(1, 8), st.sampled_from(["pack", "spread"]))
def test_the_kernel_takes_the_best_slots(hosts, count, strategy):
    table, policy_mask = shard_of(hosts)
    grants = kernel.plan(
        table, RequestSpec("x", (Member({"cpu": 1}, count=count),), strategy=strategy), None, policy_mask
    )
    taken = grants and Counter(hosts[int(grant.host)][1] for grant in grants for _ in range(grant.count))
    assert taken == best_ranks(hosts, count)


@settings(max_examples=100, deadline=None)
@given(st.lists(HOSTS, min_size=1, max_size=3), st.integers(1, 4))
def test_a_request_is_dealt_to_a_shard_only_if_nothing_better_is_to_be_had(shards, count):
    offers, member = {}, Member({"cpu": 1})
    for number, hosts in enumerate(shards):
        table, policy_mask = shard_of(hosts)
        offers[number] = levels(fit.slots(table, member, fit.fitting(table, member)), policy_mask.scores, LEVELS)
    best = best_ranks([host for hosts in shards for host in hosts], count)
    able = [number for number, hosts in enumerate(shards) if best and best_ranks(hosts, count) == best]
    assert BestScores(offers).deal(count, list(offers)) == next(iter(able), None)


def test_a_shared_step_follows_hosts_to_other_rows():
    table, _ = shard_of([(1, (0.0, 0.0))] * 2)
    policy_result = PolicyResult(
        0, (PolicyOutcome("f", "filter", ("1", "gone")), PolicyOutcome("s", "score", ("1", "gone"), (5.0, 9.0)))
    )
    for _ in range(2):
        policy_mask, row = PolicyMask(table, policy_result), table.row_of["1"]
        assert (
            policy_mask.narrowed(0, table.present).nonzero()[0].tolist() == [row] and policy_mask.scores[0].max() == 5
        )
        hosts = [table.hosts[name] for name in table.names if name]
        for host in hosts:
            table.remove(host.name)
        for host in hosts:
            table.put(host)
        assert table.row_of["1"] != row


def test_a_policy_mask_that_is_kept_chooses_as_a_new_one_does():
    chance = Random(1)
    table, _ = shard_of(hosts := [(6, (float(number // 2 * 2 if number < 4 else number), 0.0)) for number in range(8)])
    step = PolicyOutcome("p", "score", tuple(table.hosts), tuple(rank[0] for _, rank in hosts))
    kept, placed, repeats = PolicyMask(table, PolicyResult(0, (step,))), [], 0

    def change(usages):
        for name, usage in usages.items():
            table.put(Host(table.hosts[name].record, usage, 0))

    for _ in range(2_000):
        spec = RequestSpec("x", (Member({"cpu": chance.choice([1, 1, 1, 2])}, count=chance.choice([1] * 9 + [2])),))
        allowed = table.mask_of(chance.sample(list(table.hosts), 6)) if chance.random() < 0.1 else None
        before = kept.winner
        grants = kernel.plan(table, spec, allowed, kept)
        assert grants == kernel.plan(table, spec, allowed, PolicyMask(table, PolicyResult(0, (step,))))
        repeats += bool(before and kept.winner is not before and kept.winner.host.name == before.host.name)
        if grants and chance.random() < 0.9:
            change(book(table.hosts, spec, grants))
            placed.append((spec, grants))
        if chance.random() < 0.2:
            for _ in range(min(chance.randrange(9), len(placed))):
                change(unbook(table.hosts, *placed.pop(chance.randrange(len(placed)))))
        if chance.random() < 0.05:
            host = table.hosts[chance.choice(list(table.hosts))]
            table.put(Host(host.record.ordered(chance.choice(["ready", "ready", "cordoned"])), host.usage, 0))
    assert repeats > 200
