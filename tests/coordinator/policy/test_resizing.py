"""The chain binds a resize that takes more, and never one that gives back."""

import asyncio

import pytest

from coordinator.resizes import Resize
from scheduler.model.errors import GateClosed, NoRoom, PolicyFailed
from scheduler.model.requests import request_key
from tests.support.policies import add_hosts, plug_in, report, set_policy

URL = "http://127.0.0.1:1/"


async def resize(rig, cpu):
    await rig["r2"].resizes.resize(Resize(request_key("default", "x"), None, None, {"cpu": cpu * 1000}))
    return await rig.cores_used()


async def test_growth_needs_every_step_and_shrinking_none(rig):
    await add_hosts(rig, {"a": 0.9, "b": 0.1}, cpu=8)
    await rig.submit("x", cpu=6, where={"host": "a"})
    questions = plug_in(rig, lambda question: asyncio.sleep(0, ["b"] if question.spec.demand["cpu"] > 7000 else ["a"]))
    held_by = [
        ({"gate": "site.dns"}, GateClosed),
        ({"filter": "host.metrics.load < 0.7"}, NoRoom),
        ({"url": URL, "timeout": "none"}, PolicyFailed),
        ({"url": URL, "timeout": "30s"}, NoRoom),
    ]
    for smaller, (policy, kind) in zip((5, 4, 3, 2), held_by, strict=True):
        await set_policy(rig, "rule", **policy)
        with pytest.raises(kind, match="the old size stands") as refusal:
            await resize(rig, 8)
        assert refusal.value.facts["reasons"] == {"policy:rule": 1}
        assert await resize(rig, smaller) == smaller
    await set_policy(rig, "load", filter="host.metrics.load < 0.7")
    await report(rig, "a", load=0.1)
    assert await resize(rig, 7) == 7
    assert [question.hosts for question in questions] == [["a"], ["a"]]
