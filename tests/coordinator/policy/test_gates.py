"""A gate is the same on every replica, and a damped one follows its rule only after a while."""

import asyncio

import pytest

from coordinator.policy.readings import SiteEpoch
from ring import codec
from ring.journal import segment
from ring.membership import RING
from ring.store import Create, Put
from ringyard.server.policy_routes import POLICIES
from scheduler.model.errors import GateClosed
from scheduler.policy.gates import Gates, OpeningRate
from scheduler.policy.rulebook import Rulebook
from tests.support.policies import add_hosts, report, set_policy
from tests.support.rig import running_rig, until


async def test_a_gate_follows_the_site_through_every_replica(rig):
    await add_hosts(rig, {"a": 0.1, "b": 0.1}, cpu=100)
    await set_policy(rig, "db", when="request.annotations.kind == 'nightly'", gate="site.queries < 100")
    nightly = {"annotations": {"kind": "nightly"}}
    with pytest.raises(GateClosed, match="the gate db is closed: queries is missing") as refusal:
        await rig.submit("x", via="r3", **nightly)
    assert refusal.value.facts == {"policy": "db", "reasons": {"policy:db": 2}}
    assert (await rig.submit("other")).created
    for via in rig.replicas:
        await report(rig, queries=20, via="r2")
        assert (await rig.submit(via, via=via, **nightly)).created
        await report(rig, queries=250, via="r3")
        assert not (await rig.submit(via, via=via, **nightly)).created
        with pytest.raises(GateClosed, match=r"`site\.queries < 100` is false"):
            await rig.submit("y", via=via, count=2, constraints=[{"type": "apart", "by": "host"}], **nightly)
    await set_policy(rig, "db")
    assert (await rig.submit("y", via="r3", **nightly)).created


@pytest.mark.parametrize(("missed_a_ring", "left"), [(False, {"up": True}), (True, {})])
async def test_a_replica_that_returns_alone_keeps_the_site_unless_it_missed_a_ring(tmp_path, missed_a_ring, left):
    async with running_rig(tmp_path, 1) as rig:
        await report(rig, up=True)
        membership, store = rig.any.context.membership, rig.stores["r1"]
        ring = membership.ring

        async def let_a_ring_pass(commit, ops):
            outcome = await commit(ops)
            if any(op.path == "/members/r1" for op in ops):
                await commit([Put(RING, codec.encode(ring.record), ring.epoch), Create(segment(ring.epoch + 1))])
            return outcome

        store.on_commit = let_a_ring_pass if missed_a_ring else None
        membership.resign(membership.seat)
        await rig.settle()
        assert membership.ring.epoch == ring.epoch + 1 + missed_a_ring
        assert await rig.any.chain.readings.of_site() == left


async def test_every_replica_and_a_new_one_agree_on_a_damped_gate(rig):
    await set_policy(rig, "dns", gate="site.dns", open_after="1h")
    await report(rig, dns=True, via="r2")
    rig.start("r4")
    await rig.settle()
    for via in rig.replicas:
        with pytest.raises(GateClosed, match="it opens once its rule has held for 3600s"):
            await rig.submit("x", via=via)


@pytest.mark.parametrize(
    ("rule", "states"),
    [
        ("+--+--+--+-", "ooooooooooo"),
        ("+-----+++++", "ooooccccccc"),
        ("-+++++++---", "ccccccooooo"),
        ("-++++-++++-", "ccccccccccc"),
        ("+???????+++", "ooooccccccc"),
    ],
)
def test_a_damped_gate_does_not_flap(rule, states):
    """One look a second, at a rule that holds, fails or lacks its reading."""
    rulebook = Rulebook({"g": POLICIES.parse("g", b'{"gate": "site.up", "open_after": 5, "close_after": 3}')})
    gates, sites = Gates(), {"+": {"up": True}, "-": {"up": False}, "?": {}}
    seen = [gates.status(rulebook.entries["g"], None, sites[sign], 0, now).state[0] for now, sign in enumerate(rule)]
    assert "".join(seen) == states


@pytest.mark.parametrize("per_second", [0.5, 4, 100])
def test_a_pace_is_kept_even_after_a_long_rest(per_second):
    pace, passed = OpeningRate(per_second, 0.25, 0.0), 0
    for tick in range(100):
        while pace.has_room(1000 + tick / 10):
            pace.take()
            passed += 1
    assert 9.5 * per_second <= passed <= 10.25 * per_second + 1


async def test_a_gate_closes_the_moment_that_its_reading_runs_out(rig):
    await add_hosts(rig, {"h": 0.1}, cpu=10)
    await set_policy(rig, "dns", gate="site.dns")
    await report(rig, dns=True)
    await rig.submit("x")
    rig["r1"].chain._site._sheet.merge({"dns": True}, rig.any.context.world.now())
    with pytest.raises(GateClosed, match="dns is missing"):
        await rig.submit("y")


async def test_a_copy_of_the_site_has_every_report_that_was_under_way(rig):
    ring = rig.any.context.membership.ring
    coordinator, other = rig[ring.coordinator].chain._site, next(n for n in ring.members if n != ring.coordinator)
    await report(rig, up=True)
    async with coordinator._in_order:  # As while it was itself making a copy.
        reporting = asyncio.create_task(report(rig, up=False))
        await until(lambda: rig[other].chain._site.values()["up"] is False)
        copying = asyncio.create_task(coordinator._copy(SiteEpoch(ring.epoch)))
        await asyncio.sleep(0)
    await reporting
    assert (await copying).readings["up"].value is False
