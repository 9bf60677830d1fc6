"""A tenant gets its share of what another has filled."""

import asyncio
import json
from collections import Counter

import pytest

from coordinator.explain.explainer import Explainer
from coordinator.explain.service import STEPS_AT_ONCE
from coordinator.moves.service import MoveRequest
from ringyard.server.request_parser import parse_request
from scheduler.model import limits
from scheduler.model.errors import Busy
from scheduler.model.requests import request_key
from scheduler.solver.worker import InlineRunner
from tests.support.cluster import host
from tests.support.rig import running_rig, until


class StallingSolver(InlineRunner):
    """Never ends a search of the tenant `greedy`."""

    stalled = 0

    async def solve(self, problem, seconds, tenant):
        if tenant == "greedy":
            self.stalled += 1
            await asyncio.Event().wait()
        return await super().solve(problem, 60, tenant)


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    """Every set takes the solver. `flood` leaves calls running until the test ends."""
    monkeypatch.setattr("scheduler.placement.place.quick", lambda problem: None)
    solver, tasks = StallingSolver(), []
    async with running_rig(tmp_path, 1, solver=solver, solve_seconds=60) as rig:
        rig.solver, rig.flood = solver, lambda calls: tasks.extend(map(asyncio.create_task, calls))
        await rig.add(host("h1", 9), host("h2", 6))
        yield rig
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def tight(id, tenant):
    """Fills a host of 9 and one of 6."""
    members = [{"name": f"m{n}", "resources": {"cpu": cpu}} for n, cpu in enumerate((5, 3, 3, 2, 2))]
    return {"id": id, "tenant": tenant, "members": members}


async def test_the_queue(rig, monkeypatch):
    async def join(tenant, ids):
        calls = (rig.submit(id, wait="1h", tenant=tenant) for id in ids)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return Counter(each.code if isinstance(each, Busy) else each.record.state for each in answers)

    monkeypatch.setattr(limits, "WAITERS", 4)
    await rig.submit("filler", count=15)
    assert await join("default", "abcd") == {"pending": 4}
    assert await join("default", "e") == {"busy": 1}
    assert await join("late", "abc") == {"pending": 2, "busy": 1}
    for id in "abcd":
        await rig.release(id)
    assert await join("late", "xyz") == {"pending": 2, "busy": 1}


async def test_sets(rig, monkeypatch):
    monkeypatch.setattr(rig.any.router._sets, "_limit", 10)
    rig.flood(rig.send(tight(f"s{n}", "greedy")) for n in range(8))
    await until(lambda: rig.solver.stalled)
    assert (await rig.send(tight("mine", "modest"))).record.grants
    assert rig.solver.stalled == 2


async def test_plans(rig):
    def plan(tenant):
        return Explainer(rig.any, lambda: True).plan(
            parse_request(json.dumps(tight("x", tenant)).encode(), str, tenant)
        )

    rig.flood(plan("greedy") for _ in range(3 * STEPS_AT_ONCE))
    await until(lambda: rig.solver.stalled == STEPS_AT_ONCE)
    record, _ = await plan("modest")
    assert record.grants and rig.solver.stalled == STEPS_AT_ONCE


async def test_a_move_that_searches_holds_up_neither_the_queue_nor_another_tenants_move(rig):
    await rig.submit("filler", count=15)
    await rig.add(host("home", 30))
    for tenant in ("greedy", "modest"):
        await rig.send(tight("set", tenant))
    await rig.release("filler")
    rig.flood(rig.any.moves.claim(MoveRequest(request_key("greedy", "set"))) for _ in range(4))
    await until(lambda: rig.solver.stalled)
    await rig.submit("filler", count=15)
    assert (await rig.submit("waiter", wait="1h")).record.state == "pending"
    await rig.release("filler")
    async with asyncio.timeout(20):
        while not (await rig.any.reads.request("default", "waiter")).grants:
            await asyncio.sleep(0.01)
    await rig.release("waiter")
    assert (await rig.any.moves.claim(MoveRequest(request_key("modest", "set")))).created
    assert rig.solver.stalled == 1
