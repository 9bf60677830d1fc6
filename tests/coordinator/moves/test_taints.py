"""A tainted host takes only what asks for it, by whichever way work arrives."""

import pytest

from coordinator.routing.adoption import adopt
from scheduler.model.errors import NeverFits, NoRoom
from scheduler.placement.adoption import RunningInstance
from tests.coordinator.moves.harness import hops, soon, spec_of, where

BRIDGED = {"ringyard/platform": "k8s", "ringyard/taints": "none"}
TAINTED = {"ringyard/taints": "3f2a"}


def host(name, labels, cpu=4):
    return {"name": name, "resources": {"cpu": cpu}, "labels": labels}


async def test_only_a_positive_term_on_each_taint_or_the_name_gets_past(small):
    await small.rig.add(host("node", BRIDGED, 2), host("both", BRIDGED | TAINTED, 1))

    async def found(**fields):
        return where((await small.rig.send({"resources": {"cpu": 1}, **fields}, dry_run=True)).record)

    apart = [{"type": "apart", "by": "host", "soft": True}]
    for fields in ({}, {"count": 2}, {"constraints": apart}, {"prefer": "ringyard/platform=k8s"}):
        for selector in ("", "host", "host!=x", "ringyard/platform!=x"):
            with pytest.raises(NeverFits, match="asks for its ringyard/platform") as refusal:
                await found(where=selector, **fields)
            assert refusal.value.facts["reasons"] == {"taint": 2}
    for _ in range(300):  # Enough for the packer to keep track of the term.
        small.rig.any.context.shard.slice.table.packer.learn(spec_of({"resources": {}, "where": "ringyard/platform"}))
    assert await found(where="ringyard/platform") == ["node"]
    assert await found(where="ringyard/platform=k8s, ringyard/taints") == ["both"]
    assert await found(where={"host": ["both"]}) == ["both"]


async def test_waiters_moves_and_spread_leave_it_out_until_the_taint_goes(small):
    await small.rig.add(host("plain", {"ringyard/taints": "none"}, 3), host("kept", TAINTED))
    web = await small.rig.submit("web", count=3, constraints=[{"type": "spread", "by": "host"}])
    assert where(web.record) == ["plain"] * 3
    with pytest.raises(NoRoom, match="ruled out by taint"):
        await small.move("web", target="kept")
    assert hops(await small.plan(drain="plain")) == []
    waiter = (await small.rig.submit("next", wait="1h")).record
    assert waiter.pending_reason.reasons == {"taint": 1, "resource:cpu": 1}

    await small.rig.add(host("kept", {}))
    await soon(lambda: small.where("next"), ["kept"])


async def test_what_runs_there_already_is_adopted(small):
    await small.rig.add(host("kept", TAINTED))
    await adopt(
        small.rig.any.context,
        small.rig.any.applier,
        [RunningInstance(spec_of({"id": "etcd", "resources": {"cpu": 1}}), "kept")],
        dry_run=False,
    )
    assert await small.used() == {"kept": 1}
