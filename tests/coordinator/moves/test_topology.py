"""Levels and segments in a running cluster: refusals, the queue, preemption, moves, and restoring what has broken."""

from collections import Counter
from contextlib import closing

import pytest

from coordinator.backup.ledger_copy import LedgerCopy, fill
from coordinator.backup.placements import misplaced_in
from coordinator.moves.plans import Hop
from coordinator.moves.restoring import MisplacedQuery
from scheduler.model.errors import NoRoom
from tests.coordinator.moves.harness import hops, soon

NEAR = {"type": "together", "by": ["block", "rack"], "soft": True}
PAIRS = {"type": "together", "by": "rack", "size": 2}


def host(name, rack, **labels):
    return {"name": name, "resources": {"cpu": 1}, "labels": {"block": rack[0], "rack": rack, **labels}}


async def add_racks(harness, **sizes):
    """Hosts of 1 cpu, named RACK-N. A rack's first letter is its block."""
    await harness.rig.add(*(host(f"{rack}-{n}", rack) for rack, size in sizes.items() for n in range(size)))


async def racks_of(harness, id):
    labels = {each.name: each.spec.labels for each in await harness.all_hosts()}
    return [labels[name]["rack"] for name in await harness.where(id)]


async def is_placed(harness, id):
    return bool((await harness.record(id)).grants)


async def misplaced(harness):
    return [
        (each.id, each.rule, each.wish) for each in (await harness.moves.misplaced.survey(MisplacedQuery(600))).items
    ]


async def test_a_rule_that_no_emptied_rack_could_hold_is_impossible_also_for_a_waiter(harness):
    await add_racks(harness, a1=6, a2=5)
    await harness.rig.submit("busy", where="rack=a1")
    one_rack = [{"type": "together", "by": "rack"}]
    with pytest.raises(NoRoom, match="cannot be met with the free room"):
        await harness.rig.submit("six", count=6, constraints=one_rack)
    with pytest.raises(NoRoom, match=r"is impossible.*no rack could hold 7 instances; the largest holds 6") as refusal:
        await harness.rig.submit("seven", count=7, constraints=one_rack)
    assert refusal.value.facts["impossible"]
    waiter, _ = await harness.rig.submit("seven", count=7, constraints=one_rack, wait="1h")
    assert "is impossible" in waiter.pending_reason.detail
    assert (await harness.rig.submit("small", count=5)).record.grants


@pytest.mark.parametrize("rule", [NEAR, NEAR | {"by": "rack"}])
async def test_a_waiter_starts_in_the_tightest_racks_in_order(small, rule):
    await small.rig.submit("gang", count=7, constraints=[rule], wait="1h")
    await add_racks(small, a1=1, a2=4, a3=3, a4=6, a5=2, a6=9)
    await soon(lambda: racks_of(small, "gang"), ["a6"] * 7)
    await small.rig.submit("next", count=7, constraints=[rule], wait="1h", where="block=b")
    await add_racks(small, b1=2, b2=4, b3=3, b4=6)
    await soon(lambda: is_placed(small, "next"), True)
    assert await racks_of(small, "next") in (["b2"] * 4 + ["b3"] * 3, ["b3"] * 3 + ["b2"] * 4)


@pytest.mark.parametrize("count, wanted", [(4, [4]), (8, [4, 4])])
async def test_a_gang_evicts_within_the_fewest_racks(small, count, wanted):
    await add_racks(small, a1=4, a2=4, b1=4, b2=4)
    for name in (f"{rack}-{n}" for n in range(4) for rack in ("a1", "b1", "a2", "b2")):
        await small.rig.submit(name, preemptible=True, where=f"host={name}")
    record, _ = await small.rig.submit("gang", count=count, priority=9, constraints=[NEAR])
    racks = await racks_of(small, "gang")
    assert (list(Counter(racks).values()), len({rack[0] for rack in racks}), len(record.evicts)) == (wanted, 1, count)


async def test_a_gang_evicts_around_the_room_that_is_free_and_for_whole_segments(small):
    await add_racks(small, a1=4, a2=4, b1=4)
    for name in (f"{rack}-{n}" for n in range(4) for rack in ("a1", "a2", "b1")):
        if name != "a2-0":
            await small.rig.submit(name, preemptible=True, where=f"host={name}")
    record, _ = await small.rig.submit("gang", count=4, priority=9, constraints=[NEAR])
    assert (await racks_of(small, "gang"), len(record.evicts)) == (["a2"] * 4, 3)
    await small.rig.submit("pairs", count=6, priority=9, constraints=[PAIRS])
    racks = await racks_of(small, "pairs")
    assert len(racks) == 6 and racks[::2] == racks[1::2]


async def test_an_instance_moves_within_its_rack_or_else_its_block(small):
    await add_racks(small, b1=1, a1=3, a2=2, c1=1)
    await small.put("gang", "a1-0 a1-1", count=2, constraints=[NEAR])
    await small.carry_out(await small.plan(drain="a1-0"))
    assert await racks_of(small, "gang") == ["a1", "a1"]
    await small.rig.submit("filler", where="host=a1-0")
    await small.carry_out(await small.plan(drain="a1-1"))
    assert sorted(await racks_of(small, "gang")) == ["a1", "a2"]


async def test_part_of_a_segment_stays_in_its_rack_and_a_whole_one_may_leave(small):
    await add_racks(small, a1=2, a2=3, a3=2)
    await small.put("pairs", "a1-0 a1-1 a2-0 a2-1", count=4, constraints=[PAIRS])
    first = (await small.where("pairs")).index("a1-0")
    with pytest.raises(NoRoom, match="the rest of a segment holds it to its rack"):
        await small.move("pairs", Hop("main", first, None, "a2-2"))
    assert hops(await small.plan(drain="a2-0")) == [("pairs", "a2-0", "a2-2")]
    await small.carry_out(await small.plan(drain="a1-0"))
    racks = await racks_of(small, "pairs")
    assert racks[::2] == racks[1::2] and set(racks) == {"a2", "a3"}


async def test_defrag_gathers_a_gang_once_there_is_room(small):
    await add_racks(small, a1=4, b1=2)
    await small.rig.submit("filler", where="rack=a1")
    await small.rig.submit("gang", count=4, constraints=[NEAR])
    assert await misplaced(small) == [("gang", "soft together by block then rack", True)]
    assert [each.id for each in (await small.plan(restore=True)).stuck] == ["gang"]
    await small.rig.release("filler")
    await small.carry_out(plan := await small.plan(restore=True))
    assert (len(hops(plan)), await racks_of(small, "gang"), await misplaced(small)) == (1, ["a1"] * 4, [])


@pytest.mark.parametrize(
    "fields, relabelled",
    [
        ({"constraints": [{"type": "together", "by": "rack"}]}, {"rack": "z9"}),
        ({"constraints": [PAIRS]}, {"rack": "z9"}),
        ({"constraints": [{"type": "apart", "by": "host"}, {"type": "apart", "by": "pdu"}]}, {"pdu": "1"}),
        ({"where": "rack=a1"}, {"rack": "z9"}),
        ({"prefer": "rack=a1"}, {"rack": "z9"}),
    ],
)
async def test_defrag_restores_with_one_move_what_a_new_label_has_broken(small, fields, relabelled):
    await small.rig.add(*(host(f"h{n}", "a1", pdu=str(n)) for n in range(6)))
    await small.put("work", "h0 h1 h2 h3", count=4, **fields)
    assert await misplaced(small) == []
    await small.rig.add(host("h0", **{"rack": "a1", "pdu": "0"} | relabelled))
    assert [(id, wish) for id, _, wish in await misplaced(small)] == [("work", "prefer" in fields)]
    await small.carry_out(plan := await small.plan(restore=True))
    assert (len(hops(plan)), await misplaced(small)) == (1, [])


async def test_defrag_restores_groups_that_releases_and_labels_have_broken(small):
    await add_racks(small, a1=4, a2=4)
    spread = [{"type": "spread", "by": "rack", "group": "web"}]
    for number in range(4):
        await small.rig.submit(f"web{number}", constraints=spread)
    for id in [f"web{n}" for n in range(4) if await racks_of(small, f"web{n}") == ["a2"]]:
        await small.rig.release(id)
    assert len(await misplaced(small)) == 2
    await small.carry_out(plan := await small.plan(restore=True))
    assert (len(hops(plan)), await misplaced(small)) == (1, [])

    await add_racks(small, b1=4)
    for number in range(3):
        await small.put(f"db{number}", f"b1-{number}", constraints=[{"type": "together", "by": "rack", "group": "db"}])
    await small.rig.add(host("b1-0", "b2"))
    await small.carry_out(plan := await small.plan(restore=True))
    assert hops(plan) == [("db0", "b1-0", "b1-3")]


async def test_an_audit_names_a_broken_rule_without_a_difference(small):
    await add_racks(small, a1=2)
    await small.rig.submit("pair", count=2, constraints=[PAIRS])
    await small.rig.add(host("a1-0", "a2"))
    with closing(LedgerCopy()) as ledger:
        await fill(ledger, small.rig.any.backups.exports)
        assert [str(each) for each in misplaced_in(ledger)] == [
            "request default/pair breaks 'together by rack in segments of 2': segments that are not within one rack: 1"
        ]
