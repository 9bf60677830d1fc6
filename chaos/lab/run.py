"""One run with real processes, from an empty folder to a closed history."""

import asyncio
import contextlib
import dataclasses
import signal
import time
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from random import Random
from typing import Any

from rich.console import Console

from chaos.history import FILE_NAME, History, Recorder
from chaos.lab.display import Display
from chaos.lab.schedule import inflict
from chaos.lab.testbed import running_testbed
from chaos.plan import SCENARIOS, Plan
from chaos.workload import Size, Workload

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(plan: Plan, folder: Path, console: Console) -> History:
    """A signal ends the run early, with its processes stopped and its history whole."""
    with (folder / FILE_NAME).open("wb") as sink:
        recorder = Recorder({**dataclasses.asdict(plan), "command": plan.command}, time.monotonic, sink)
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(_run(plan, folder, recorder, Display(plan, recorder.history, console)))
        return recorder.close()


async def _run(plan: Plan, folder: Path, recorder: Recorder, display: Display) -> None:
    _cancel_on_signals()
    async with (
        _beside(display.show()),
        running_testbed(folder, plan.replicas, plan.zookeeper_nodes, recorder) as bed,
        _beside(bed.watch_ownership()),
    ):
        size = Size(
            hosts=max(12, 3 * plan.replicas),
            clients=8,
            seats=plan.replicas + 1,
            rate=plan.rate,
            annex_pace=SCENARIOS[plan.scenario].annex_pace,
        )
        async with contextlib.aclosing(Workload(bed, recorder, Random(f"workload {plan.seed}"), size)) as workload:
            if not await workload.set_up():
                return
            display.begin()
            async with asyncio.TaskGroup() as group:
                group.create_task(workload.drive())
                await inflict(plan, bed, recorder, display.announce)
                workload.stop()
            display.announce("reading the final state")
            await workload.finish()


def _cancel_on_signals() -> None:
    task = asyncio.current_task()
    assert task is not None

    def interrupt() -> None:
        if not task.cancelling():  # A second signal must not cut the clean-up short.
            task.cancel()

    for number in _STOP_SIGNALS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # Respect nohup.
            asyncio.get_running_loop().add_signal_handler(number, interrupt)


@contextlib.asynccontextmanager
async def _beside(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
