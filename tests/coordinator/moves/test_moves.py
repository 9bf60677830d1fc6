"""A move holds both places until it ends, keeps every constraint, and leaks nothing whatever it races."""

import asyncio
from functools import partial

import pytest
from msgspec import structs

from coordinator.backup.recount import Recount
from coordinator.moves.plans import Hop, MoveConflict
from scheduler.model.errors import NoRoom, NotFound, NotPlaced
from tests.coordinator.backup.ledgers import differences
from tests.coordinator.moves.harness import soon, where

APART = {"type": "apart", "by": "rack"}


async def test_both_places_are_booked_until_the_mover_confirms_and_indices_stay(harness):
    await harness.hosts(a="1", b="2")
    await harness.put("web", "a", count=3)

    claimed = await harness.move("web", Hop("main", 1))
    assert (where(claimed), await harness.used()) == (["a", "a", "a"], {"a": 3, "b": 1})

    assert where(await harness.confirm("web")) == ["a", "b", "a"]
    assert await harness.used() == {"a": 2, "b": 1}


async def test_each_stage_bears_a_repeat_and_touches_only_the_move_that_it_names(harness):
    await harness.hosts(a="1", b="2", c="3")
    await harness.put("web", "a")
    to_b, to_c = Hop("main", 0, "a", "b"), Hop("main", 0, "a", "c")

    assert await harness.move("web", to_b) == await harness.move("web", to_b)
    for stage in (harness.move, harness.confirm, harness.abort):
        with pytest.raises(MoveConflict, match="another move"):
            await stage("web", to_c)
    assert await harness.abort("web", to_b) == await harness.abort("web", to_b)
    assert await harness.used() == {"a": 1}
    with pytest.raises(MoveConflict, match="aborted"):
        await harness.confirm("web", to_b)

    await harness.move("web", to_c)
    assert await harness.confirm("web", to_c) == await harness.confirm("web", to_c)
    with pytest.raises(MoveConflict, match="has been confirmed"):
        await harness.abort("web", to_c)
    with pytest.raises(MoveConflict, match="is on c"):
        await harness.move("web", to_b)


async def test_the_instances_that_stay_bind_the_target_but_its_own_source_does_not(small):
    await small.hosts(a1="a", a2="a", b1="b", b2="b")
    await small.put("db", "a1 b1", count=2, constraints=[APART])

    with pytest.raises(NoRoom, match=r"b2 cannot take .* by constraint:apart by rack"):
        await small.move("db", source="a1", target="b2")
    assert [move.target.host for move in (await small.move("db", source="a1")).moves] == ["a2"]


async def test_a_group_counts_both_places_of_a_move(small):
    await small.hosts(a="1", b="2", c="3")
    grouped = {"constraints": [APART | {"group": "db"}]}
    await small.put("one", "a", **grouped)
    await small.put("two", "b", **grouped)

    assert (await small.move("one")).moves[0].target.host == "c"
    with pytest.raises(NoRoom):
        await small.move("two")
    await small.confirm("one")
    assert (await small.move("two")).moves[0].target.host == "a"


async def test_a_move_may_not_thin_a_value_until_two_others_break_the_spread(small):
    await small.rig.add(
        *({"name": n, "resources": {"cpu": cpu}, "labels": {"rack": n}} for n, cpu in {"a": 1, "b": 1, "c": 3}.items())
    )
    await small.put("web", "a b c", count=5, constraints=[{"type": "spread", "by": "rack", "max_skew": 2}])
    await small.hosts(b2="b")

    for target in ("b2", None):  # 0, 2 and 3 would leave the target's own rack within the skew.
        with pytest.raises(NoRoom, match="spread by rack"):
            await small.move("web", source="a", target=target)


@pytest.mark.parametrize("target", [None, "b"])
async def test_the_target_gets_its_own_devices_cells_and_pools(small, target):
    cell = {"cpu": 4, "gpu": 1}
    machine = {"resources": {"cpu": 8, "gpu": 2}, "cells": [cell, cell]}
    await small.rig.add({"name": "a", **machine}, {"name": "b", **machine})
    for name in "ab":
        await small.pool(f"net-{name}", resources={"ip": 1}, where={"host": name})
    gpu = {"resources": {"cpu": 1, "gpu": 1}, "cells": 1}
    (taken,) = (await small.put("other", "b", **gpu)).grants[0].cells[0]
    await small.put("job", "a", **gpu, shared={"ip": 1})

    await small.move("job", target=target)
    (grant,) = (await small.confirm("job")).grants
    assert (grant.devices, grant.cells, grant.pools) == (((1 - taken,),), ((1 - taken,),), (("net-b",),))
    assert (await small.rig.any.pools.get("net-a")).used == {}


async def test_a_group_that_changes_before_the_commit_is_judged_again(harness):
    await harness.hosts(a="1", b="2")
    grouped = {"constraints": [APART | {"group": "db"}]}
    await harness.put("one", "a", **grouped)
    amendments = harness.rig[harness.coordinator].applier
    apply = amendments.apply

    async def after_a_rival(*arguments, **options):
        amendments.apply = apply
        await harness.rig.submit("rival", **grouped)
        await apply(*arguments, **options)

    amendments.apply = after_a_rival
    with pytest.raises(NoRoom):
        await harness.move("one")
    assert await harness.used() == {"a": 1, "b": 1}


async def test_a_release_that_races_any_stage_frees_both_places(harness):
    await harness.hosts(a="1", b="2", c="3", d="4")
    await harness.pool("net", resources={"ip": 8})

    async def after(shard_picker, work):
        for _ in range(shard_picker):
            await asyncio.sleep(0)
        await work()

    for lead in (-60, -20, 0, 20, 60):
        for stage in (harness.move, harness.confirm, harness.abort):
            await harness.rig.submit("web", count=2, shared={"ip": 1} if lead % 3 else {})
            if stage != harness.move:
                await harness.move("web")
            racers = after(lead, partial(stage, "web")), after(-lead, partial(harness.rig.release, "web", "r2"))
            moved, released = await asyncio.gather(*racers, return_exceptions=True)
            assert released is None and (moved is None or isinstance(moved, NotFound))
            assert await harness.used() == {}
    assert (await harness.rig.any.pools.get("net")).used == {}


async def test_a_lease_that_runs_out_frees_both_places(harness):
    await harness.hosts(a="1", b="2")
    await harness.put("web", "a", ttl="1h")
    await harness.move("web")
    shorten = lambda record: structs.replace(record, spec=structs.replace(record.spec, ttl=0.01))  # noqa: E731
    await harness.rig.any.lifecycle.amend("default+web", None, shorten)

    await soon(harness.used, {})
    with pytest.raises(NotPlaced):
        await harness.confirm("web")


@pytest.mark.parametrize("lands", [True, False])
async def test_a_claim_outlives_the_coordinator_that_dies_in_its_commit(harness, lands):
    await harness.hosts(a="1", b="2", c="3")
    await harness.put("web", "a")
    dying, committing = harness.coordinator, asyncio.Event()
    harness.rig.replicas[dying] = harness.rig.replicas.pop(dying)  # The calls go through another.

    async def hang(commit, ops):
        if lands:
            await commit(ops)
        committing.set()
        await asyncio.Event().wait()

    harness.rig.stores[dying].disturb_once("default+web", hang)
    claiming = asyncio.create_task(harness.move("web"))
    await committing.wait()
    await harness.rig.stop(dying)

    (move,) = (await claiming).moves
    assert await harness.used() == {"a": 1, move.target.host: 1}
    await harness.confirm("web")
    assert await harness.used() == {move.target.host: 1}


async def test_an_audit_counts_targets_and_names_a_move_that_makes_no_sense(small):
    await small.hosts(a="1", b="2")
    await small.put("web", "a")
    record = await small.move("web")
    (move,) = record.moves

    assert Recount().add(record) == []
    assert "none of its instances" in Recount().add(structs.replace(record, moves=(structs.replace(move, index=1),)))[0]
    assert "two moves" in Recount().add(structs.replace(record, moves=(move, move)))[0]


async def test_a_move_that_takes_a_request_past_32_hosts_and_back_leaks_nothing(small):
    """Past that width its hosts count it apart, so each stage changes the counters of all of them."""
    await small.hosts(1, **{f"h{number}": "1" for number in range(33)})
    await small.rig.submit("wide", count=32)
    for settle in (small.abort, small.confirm):
        await small.move("wide", Hop("main", 0))
        assert await differences(small.rig.any.backups.exports) == []
        await settle("wide")
        assert len(await small.used()) == 32
