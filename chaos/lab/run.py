"""One run with real processes, and its live display."""

import asyncio
import contextlib
import dataclasses
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from random import Random
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from chaos.history import FILE_NAME, Fault, History, Operation, Recorder
from chaos.lab.faults import inflict
from chaos.lab.testbed import running_testbed
from chaos.plan import SCENARIOS, RunOptions
from chaos.report.figures import Outcome, clock, outcome_of, recovery_seconds, subject_of
from chaos.workload import Size, Workload

_REFRESH_SECONDS = 0.25


class Display:
    """Live progress: a line for each fault, and on a terminal a bar with running counts."""

    def __init__(self, plan: RunOptions, history: History, console: Console) -> None:
        self._plan = plan
        self._history = history
        self._console = console
        self._activity = "starting ZooKeeper and the replicas"
        self._began: float | None = None
        self._shown = 0
        self._outcomes: Counter[Outcome] = Counter()

    def begin(self) -> None:
        self._began = time.monotonic()
        self.announce("filling the cluster")

    def announce(self, activity: str) -> None:
        self._activity = activity

    async def show(self) -> None:
        columns = TimeElapsedColumn(), BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
        hidden = not self._console.is_terminal
        with Progress(*columns, console=self._console, transient=True, auto_refresh=False, disable=hidden) as bar:
            task = bar.add_task("", total=self._plan.seconds)
            while True:
                self._catch_up()
                counts = ", ".join(f"{self._outcomes[each]:,} {each}" for each in (Outcome.PLACED, Outcome.IN_DOUBT))
                elapsed = time.monotonic() - self._began if self._began else 0
                # The last fault may outlast the duration, and a full bar would stop the clock.
                done = min(elapsed, 0.99 * self._plan.seconds)
                bar.update(task, completed=done, description=f"{counts} | {self._activity}", refresh=True)
                await asyncio.sleep(_REFRESH_SECONDS)

    def _catch_up(self) -> None:
        for event in self._history.events[self._shown :]:
            if isinstance(event, Operation):
                self._outcomes[outcome_of(event)] += 1
            elif isinstance(event, Fault):
                self._console.print(_line(event), style=None if event.took_effect else "dim")
        self._shown = len(self._history.events)


def _line(fault: Fault) -> str:
    seconds = recovery_seconds(fault)
    recovery = "not seen to recover" if seconds is None else f"recovered in {seconds:.1f} s"
    result = recovery if fault.took_effect else "no effect"
    return f"{clock(fault.started):>7}  {fault.kind:<16}  {subject_of(fault)}; {result}"


_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(plan: RunOptions, folder: Path, console: Console) -> History:
    """A signal ends the run early, with its processes stopped and its history whole."""
    with (folder / FILE_NAME).open("wb") as sink:
        recorder = Recorder({**dataclasses.asdict(plan), "command": plan.command}, time.monotonic, sink)
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(_run(plan, folder, recorder, Display(plan, recorder.history, console)))
        return recorder.close()


async def _run(plan: RunOptions, folder: Path, recorder: Recorder, display: Display) -> None:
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
            lifecycle_pace=SCENARIOS[plan.scenario].lifecycle_pace,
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
