"""The learned score: what it prefers, and that it never decides what fits."""

from random import Random

import pytest

from scheduler.model.booking import book, unbook
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.records import Claim, Rules
from scheduler.model.requests import Grant, Member, RequestSpec, Route
from scheduler.model.selectors import parse_selector
from scheduler.placement import fit, kernel, pack_score, pack_states
from scheduler.placement.table import HostTable
from scheduler.shard import decisions
from scheduler.shard.draft import Draft
from scheduler.shard.holds import Holds
from tests.scheduler.placement.test_kernel import apply, random_host, random_member


def table_of(**hosts):
    table = HostTable()
    for name, resources in hosts.items():
        table.put(Host(HostRecord(HostSpec(name, resources, labels={"model": name[0]}), 0), Usage(), 0))
    return table


def asking(where="", **resources):
    return RequestSpec("x", (Member(resources, where=parse_selector(where, "where")),))


def teach(table, spec, times=20):
    for _ in range(times):
        table.packer.learn(spec)


def occupy(table, host, device, share):
    apply(table, book(table.hosts, asking(gpu=share), (Grant(host, 0, 1, ((device,),)),)))


def chosen(table, spec, allowed=None):
    (grant,) = kernel.plan(table, spec, allowed)
    return grant.host


def test_work_without_devices_leaves_the_cores_that_devices_need():
    table = table_of(tight={"cpu": 8000, "gpu": 1000}, roomy={"cpu": 32_000, "gpu": 1000})
    assert chosen(table, asking(cpu=6000)) == "tight"
    teach(table, asking(cpu=4000, gpu=1000))
    assert chosen(table, asking(cpu=6000)) == "roomy"
    assert chosen(table, RequestSpec("x", (Member({"cpu": 5000}, count=2),))) == "roomy"


@pytest.mark.parametrize("cells", [0, 1])
def test_a_share_takes_the_device_whose_remainder_is_still_of_use(cells):
    table = table_of(g={"gpu": 2000})
    occupy(table, "g", 0, 500)
    occupy(table, "g", 1, 300)
    spec = RequestSpec("x", (Member({"gpu": 200}, cells=cells),))
    assert kernel.plan(table, spec)[0].devices == ((0,),)
    teach(table, asking(gpu=500))
    assert kernel.plan(table, spec)[0].devices == ((1,),)


def test_work_that_may_go_anywhere_spares_the_hosts_that_others_insist_on():
    table = table_of(a={"gpu": 1000}, b={"gpu": 4000})
    assert chosen(table, asking(gpu=1000)) == "a"
    teach(table, asking("model=a", gpu=1000))
    assert chosen(table, asking(gpu=1000)) == "b"
    assert chosen(table, asking(gpu=1000), table.mask_of(["a"])) == "a"


@pytest.mark.parametrize(("dry_run", "host"), [(True, "b"), (False, "c")])
def test_only_real_placements_teach(dry_run, host):
    table = table_of(b={"cpu": 8000, "gpu": 2000}, c={"cpu": 32_000, "gpu": 2000}, a={"cpu": 4000, "gpu": 1000})
    order = decisions.Order(asking("model=a", cpu=4000, gpu=1000), "uid", 0, Claim(0), Route(), dry_run)
    other = decisions.Order(asking("model=b", cpu=4000, gpu=1000), "uid", 0, Claim(0), Route(), dry_run)
    for each in (order, other):
        decisions.place(Draft(table, Holds(lambda: None), Rules()), each, patient=False)
    assert chosen(table, asking("model!=a", cpu=3000)) == host


def test_the_mix_stays_bounded_and_keeps_what_recurs():
    seen, usual = pack_states.Mix(), Member({"cpu": 1})
    revisions = sum(seen.add(Member({"cpu": number + 2})) + seen.add(usual) for number in range(5000))
    assert len(seen.counts) <= 1024 and seen.counts[pack_states.shape_of(usual)] == 5000
    assert revisions < 30


@pytest.mark.parametrize("seed", range(12))
def test_scores_never_decide_what_fits_however_little_is_kept(seed, monkeypatch):
    if seed % 3:
        for module, name, value in (
            (pack_states, "_VACANT_KEPT", 2),
            (pack_states, "_FIRST_STATES", 2),
            (pack_score, "_MOST_SHAPES", 4),
            (pack_score, "_SCORED_AT_ONCE", 6),
            (pack_score, "_ROWS_AT_ONCE", 7),
            (pack_score, "_MOST_TERMS", 1),
            (pack_score, "_MOST_RESOURCES", 2 + seed % 3),
        ):
            monkeypatch.setattr(module, name, value)
    random, table, placed, refused = Random(seed), HostTable(), [], 0
    members = [random_member(random, "main") for _ in range(8)]
    for step in range(700):
        roll, name = random.random(), f"h{random.randrange(20 if step < 500 else 90)}"
        known = table.hosts.get(name)
        if roll < 0.08 or step < 10:
            record = HostRecord(random_host(random, name), 0, 0, random.choice(["ready"] * 5 + ["cordoned"]))
            table.put(Host(record, known.usage if known else Usage(), 0))
        elif roll < 0.12 and known and not known.usage.instances:
            table.remove(name)
        elif roll < 0.35 and placed:
            apply(table, unbook(table.hosts, *placed.pop(random.randrange(len(placed)))))
        else:
            like = random.choice(members)
            spec = RequestSpec("x", (Member(like.resources, where=like.where),))
            grants = kernel.plan(table, spec)
            assert (grants is not None) == fit.fitting(table, spec.members[0]).any()
            refused += grants is None
            if grants:
                apply(table, book(table.hosts, spec, grants))
                table.packer.learn(spec)
                placed.append((spec, grants))
    assert placed and refused


@pytest.mark.parametrize("at_once", [2, 512])
def test_without_devices_the_tightest_host_wins_however_little_is_kept(monkeypatch, at_once):
    monkeypatch.setattr(pack_score, "_SCORED_AT_ONCE", at_once)
    monkeypatch.setattr(pack_states, "_VACANT_KEPT", 1)
    random, placed = Random(1), []
    table = table_of(**{f"h{n}": {"cpu": random.randint(8, 30), "memory": random.randint(8, 30)} for n in range(30)})
    for _ in range(500):
        spec = asking(cpu=random.randint(1, 3), memory=random.randint(1, 3))
        grants = kernel.plan(table, spec)
        tightest = table.slack[fit.fitting(table, spec.members[0])].min()
        assert table.slack[table.row_of[grants[0].host]] == pytest.approx(tightest)
        apply(table, book(table.hosts, spec, grants))
        table.packer.learn(spec)
        placed.append((spec, grants))
        if len(placed) > 100:
            apply(table, unbook(table.hosts, *placed.pop(random.randrange(100))))
