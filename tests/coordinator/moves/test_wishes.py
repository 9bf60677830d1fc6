"""No move leaves a wish worse off unless it was asked for."""

import pytest

from coordinator.moves.service import MoveRequest
from scheduler.model.errors import NoRoom, Undecided
from tests.coordinator.moves.harness import hops, key, spec_of


def soft(type, by="host", **fields):
    return {"constraints": [{"type": type, "by": by, "soft": True, **fields}]}


def host(name, cpu=4, images=(), **labels):
    return {"name": name, "resources": {"cpu": cpu}, "labels": labels, "images": list(images)}


async def test_defrag_keeps_a_group_apart_unless_told_otherwise(small):
    await small.hosts(a="r", b="r", c="r")
    for name in "abc":
        await small.put(f"dns-{name}", name, **soft("apart", group="dns"))
    plan = await small.plan()
    assert (plan.steps, plan.stuck[0].reasons) == ([], {"wish": 1}) and "soft apart by host" in plan.stuck[0].detail
    told = await small.plan(worsen_wishes=True)
    assert [step.worsens for step in told.steps] == [["soft apart by host"]] * 2

    await small.rig.add(host("d"))
    await small.put("anchor", "d", where="host=d")
    assert [target for _, _, target in hops(await small.plan())] == ["d"]


BOTH = [{"name": name, "resources": {"cpu": 1}, "prefer": f"host={name}"} for name in "ab"]


@pytest.mark.parametrize(
    ("on", "fields"),
    [
        ("a", {"prefer": "rack=1"}),
        ("a", {"image": "base"}),
        ("a b", {"count": 2, **soft("apart")}),
        ("a b", {"count": 2, **soft("spread", "rack")}),
        ("a b", {"members": [each | {"prefer": "host"} for each in BOTH], **soft("apart", between=["a", "b"])}),
    ],
)
async def test_neither_kind_of_defrag_worsens_any_kind_of_wish_but_a_drain_may(small, on, fields):
    await small.rig.add(host("a", images=["base"], rack="1"), host("b", rack="2"))
    await small.put("anchor", "b", where="host=b")
    await small.put("web", on, **fields)
    assert (await small.plan()).steps == []
    whole = spec_of({"resources": {"cpu": 4}})
    with pytest.raises(Undecided, match="no wish worsened"):
        await small.plan(admit=whole)
    assert hops(await small.plan(admit=whole, worsen_wishes=True)) == [("web", "a", "b")]
    assert hops(await small.plan(drain="a")) == [("web", "a", "b")]


async def test_defrag_does_not_split_what_wishes_to_be_together(small):
    await small.rig.add(host("a", 2), host("b", 2), host("c", 2))
    await small.put("pair", "a", count=2, **soft("together"))
    for name in "bc":
        await small.put(f"anchor-{name}", name, where=f"host={name}")
    assert (await small.plan()).steps == []
    assert (await small.plan(drain="a")).steps[0].worsens == ["soft together by host"]


async def test_a_target_that_keeps_every_wish_beats_one_that_trades_them(small):
    await small.rig.add(host("a", images=["base"]), host("liked", ssd="yes"), host("same", images=["base"]))
    await small.put("web", "a", prefer="ssd=yes", image="base")
    assert hops(await small.plan(drain="a")) == [("web", "a", "same")]


async def test_a_step_is_refused_if_it_has_come_to_worsen_a_wish(small):
    await small.hosts(a="r", b="r")
    await small.put("anchor", "b", where="host=b")
    await small.put("one", "a", **soft("apart", group="dns"))
    (step,) = (await small.plan()).steps
    await small.put("two", "b", **soft("apart", group="dns"))
    with pytest.raises(NoRoom, match="would worsen"):
        await small.moves.claim(MoveRequest(key("one"), hops=step.hops, keep_wishes=step.keep_wishes))
    assert (await small.move("one", target="b")).moves
