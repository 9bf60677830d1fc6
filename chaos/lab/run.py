"""One run with real processes, and its live display."""

import asyncio
import contextlib
import dataclasses
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from chaos.history import FILE_NAME, Fault, Finding, History, Operation, Recorder
from chaos.lab.faults import INJECTORS
from chaos.lab.restore import running_workers
from chaos.lab.schedule import Injectors, inject_faults
from chaos.lab.staging import InitialState, LeftBehind, using_staging
from chaos.lab.target import Target
from chaos.lab.testbed import running_testbed
from chaos.plan import RULED_OUT, SCENARIOS, RunOptions
from chaos.report.figures import Outcome, clock, outcome_of, recovery_seconds, subject_of
from chaos.workload import LIFECYCLE_FEATURES, Size, Workload
from ringyard.cli.output import printable

_REFRESH_SECONDS = 0.25


class Display:
    """Live progress: a line for each fault, and on a terminal a bar with running counts."""

    def __init__(self, plan: RunOptions, history: History, console: Console) -> None:
        self._plan = plan
        self._history = history
        self._console = console
        self._activity = "waiting for the cluster"
        self._began: float | None = None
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
        """Events that have been shown are dropped, or the collector's pauses would grow, and stall the proxy."""
        for event in self._history.events:
            if isinstance(event, Operation):
                self._outcomes[outcome_of(event)] += 1
            elif isinstance(event, Fault):
                self._console.print(_line(event), style=None if event.took_effect else "dim")
            elif isinstance(event, Finding):
                self._console.print(printable(f"{clock(event.at):>7}  {event.kind:<16}  {event.summary}"), style="red")
        self._history.events.clear()


def _line(fault: Fault) -> str:
    seconds = recovery_seconds(fault)
    recovery = "not seen to recover" if seconds is None else f"recovered in {seconds:.1f} s"
    result = recovery if fault.took_effect else "no effect"
    return f"{clock(fault.started):>7}  {fault.kind:<16}  {subject_of(fault)}; {result}"


_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(plan: RunOptions, folder: Path, console: Console, before: InitialState | None = None) -> str | None:
    """Write the run's history into the folder. `before` is the user's own cluster, if it is to be that one.

    A signal ends the run early, with its processes stopped and its history whole. Returns what could not be cleaned up.
    """
    settings = dataclasses.asdict(plan) | {"command": plan.command} | ({"other_rules": before.rules} if before else {})
    with (folder / FILE_NAME).open("wb") as sink:
        recorder = Recorder(settings, time.monotonic, sink)
        try:
            asyncio.run(_run(plan, folder, before, recorder, Display(plan, recorder.history, console)))
        except asyncio.CancelledError:
            pass
        except LeftBehind as error:
            return str(error)
        except ExceptionGroup as errors:
            raise _first_of(errors) from None
        finally:
            recorder.close()
    return None


def _first_of(error: Exception) -> Exception:
    return _first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


async def _run(
    plan: RunOptions, folder: Path, before: InitialState | None, recorder: Recorder, display: Display
) -> None:
    _cancel_on_signals()
    cluster = _own_cluster(plan, folder, before, recorder) if before else _local_cluster(plan, folder, recorder)
    async with _in_background(display.show()), cluster as (target, injectors), _in_background(target.watch_ownership()):
        ruled_out = [feature for fault in injectors for feature in RULED_OUT.get(fault, ())]
        ruled_out += ["history"] if before and not before.history_since else []
        size = Size(
            hosts=max(12, 3 * target.size),
            clients=8,
            seats=target.size + 1,
            rate=plan.rate,
            lifecycle=tuple(feature for feature in LIFECYCLE_FEATURES if feature not in ruled_out),
            lifecycle_pace=SCENARIOS[plan.scenario].lifecycle_pace,
        )
        async with contextlib.aclosing(Workload(target, recorder, Random(f"workload {plan.seed}"), size)) as workload:
            if not await workload.set_up():
                return
            display.begin()
            async with asyncio.TaskGroup() as group:
                group.create_task(workload.drive())
                await inject_faults(plan, target, injectors, display.announce)
                workload.stop()
            display.announce("reading the final state")
            await workload.finish()
        display.announce("cleaning up")


@contextlib.asynccontextmanager
async def _local_cluster(plan: RunOptions, folder: Path, recorder: Recorder) -> AsyncIterator[tuple[Target, Injectors]]:
    async with contextlib.AsyncExitStack() as stack:
        bed = await stack.enter_async_context(running_testbed(folder, plan.replicas, plan.zookeeper_nodes, recorder))
        await stack.enter_async_context(_in_background(bed.monitor()))
        injectors: Injectors = {name: partial(INJECTORS[name], bed) for name in plan.faults if name != "restore"}
        if "restore" in plan.faults:
            injectors = {**injectors, "restore": (await stack.enter_async_context(running_workers(bed))).restore}
        yield bed, injectors


@contextlib.asynccontextmanager
async def _own_cluster(
    plan: RunOptions, folder: Path, before: InitialState, recorder: Recorder
) -> AsyncIterator[tuple[Target, Injectors]]:
    async with using_staging(before, folder, recorder) as staging:
        commands = enumerate(plan.faults, 1)
        yield staging, {f"command-{number}": partial(staging.run_command, command) for number, command in commands}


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
async def _in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
