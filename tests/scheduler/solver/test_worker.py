import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from scheduler.solver.problem import OutOfTime, Solved
from scheduler.solver.worker import InlineRunner, WorkerPool
from tests.scheduler.solver.problems import packing, problem_of
from tests.support.waiting import eventually

EASY = problem_of([9, 6], [5, 3, 2], [1, 2, 2])
HARD = packing(1, 30, 8, 5)
FOREVER = 600

PARENT = """
import asyncio
from scheduler.solver.worker import WorkerPool
from tests.scheduler.solver.problems import packing, problem_of

async def main():
    pool = WorkerPool()
    await pool.solve(problem_of([1], [1]), 60, "a")
    print(*pool.pids, flush=True)
    await pool.solve(packing(1, 30, 8, 5), 600, "a")

asyncio.run(main())
"""


@pytest.fixture
async def pool():
    pool = WorkerPool(most=2)
    yield pool
    pids = pool.pids
    await pool.close()
    assert all(map(has_ended, pids))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_busy(pid):
    process = psutil.Process(pid)
    before = process.cpu_times().user
    eventually(lambda: process.cpu_times().user > before + 0.05)


async def started(pool):
    assert isinstance(await pool.solve(EASY, 60, "a"), Solved)
    (pid,) = pool.pids
    return pid


async def test_a_worker_is_reused_runs_at_low_priority_and_agrees_with_the_inline_runner(pool):
    assert pool.pids == []
    pid = await started(pool)
    assert await pool.solve(EASY, 60, "a") == await InlineRunner().solve(EASY, 60, "a")
    assert pool.pids == [pid]
    assert psutil.Process(pid).nice() == min(psutil.Process().nice() + 10, 19)


async def test_starting_does_not_use_up_the_budget(pool):
    assert isinstance(await pool.solve(problem_of([1], [1]), 0.2, "a"), Solved)


async def test_a_solve_survives_its_workers_death(pool):
    pid = await started(pool)
    os.kill(pid, signal.SIGSTOP)
    solving = asyncio.create_task(pool.solve(EASY, 60, "a"))
    await asyncio.sleep(0.05)
    os.kill(pid, signal.SIGKILL)
    assert isinstance(await solving, Solved)
    assert pid not in pool.pids


async def test_a_hung_worker_is_replaced(pool):
    pid = await started(pool)
    os.kill(pid, signal.SIGSTOP)
    assert await pool.solve(EASY, 0.1, "a") == OutOfTime()
    assert await started(pool) != pid
    assert has_ended(pid)


async def test_hard_sets_do_not_hold_up_an_easy_one_and_cancelling_ends_them(pool):
    pid = await started(pool)
    hard = [asyncio.create_task(pool.solve(HARD, FOREVER, "a")) for _ in range(3)]
    await asyncio.to_thread(wait_until_busy, pid)
    assert isinstance(await pool.solve(problem_of([1], [1]), 60, "a"), Solved)
    assert len(pool.pids) <= 2 and not any(task.done() for task in hard)
    for task in hard:
        task.cancel()
    await asyncio.gather(*hard, return_exceptions=True)
    await asyncio.to_thread(eventually, lambda: has_ended(pid))


async def test_a_tenant_gets_a_worker_however_many_hard_sets_another_has_sent(pool, monkeypatch):
    monkeypatch.setattr("scheduler.solver.worker._TURN_SECONDS", FOREVER)
    hard = [asyncio.create_task(pool.solve(HARD, FOREVER, "greedy")) for _ in range(64)]
    await asyncio.sleep(0)
    assert isinstance(await pool.solve(EASY, 60, "modest"), Solved)
    assert len(pool.pids) <= 3 and not any(task.done() for task in hard)
    for task in hard:
        task.cancel()
    await asyncio.gather(*hard, return_exceptions=True)


async def test_workers_that_cannot_start_give_no_verdict(pool, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    start = time.monotonic()
    assert await pool.solve(EASY, FOREVER, "a") == OutOfTime()
    assert time.monotonic() - start < FOREVER / 10 and "did not start" in caplog.text


def test_a_busy_worker_dies_with_its_killed_parent(pytestconfig):
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as parent:
        try:
            pid = int(parent.stdout.readline())
            wait_until_busy(pid)
        finally:
            parent.kill()
    eventually(lambda: has_ended(pid))
