import asyncio
import contextlib

import pytest

from ring.deadlines import Deadlines


async def wait_within(deadlines, seconds, work):
    with deadlines.after(seconds):
        return await work


async def test_only_the_call_that_is_still_running_times_out_and_never_early():
    deadlines, loop = Deadlines(), asyncio.get_running_loop()
    began = loop.time()
    assert await wait_within(deadlines, 0.05, asyncio.sleep(0, "done")) == "done"
    slow = asyncio.create_task(wait_within(deadlines, 0.05, asyncio.Event().wait()))
    with pytest.raises(TimeoutError):
        await slow
    assert loop.time() - began >= 0.05 and not slow.cancelling()


async def test_a_cancellation_from_outside_stays_one():
    task = asyncio.create_task(wait_within(Deadlines(), 60, asyncio.Event().wait()))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_of_nested_deadlines_that_end_together_the_outer_one_raises():
    deadlines = Deadlines()

    async def retry_for_ever():
        while True:
            with contextlib.suppress(TimeoutError):
                await wait_within(deadlines, 0, asyncio.Event().wait())

    with pytest.raises(TimeoutError):
        await wait_within(deadlines, 0, retry_for_ever())
