"""Live progress: a line for each fault, and on a terminal a bar with running counts."""

import asyncio
import time
from collections import Counter

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from chaos.history import Fault, History, Operation
from chaos.plan import Plan
from chaos.report.figures import Outcome, clock, outcome_of, recovery_seconds, subject_of

_REFRESH_SECONDS = 0.25


class Display:
    def __init__(self, plan: Plan, history: History, console: Console) -> None:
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
