"""What a supervisor does while it waits: measure the job, hold it to its limits, and follow a resize."""

import contextlib
import signal
import subprocess
import time

from ringyard.agent.engines import Engine, parse_stats
from ringyard.agent.job_folder import JobFolder, load
from ringyard.agent.job_plan import Limits, Plan, Step
from ringyard.agent.supervisor.children import Children
from ringyard.agent.supervisor.confinement import Confinement
from ringyard.agent.supervisor.meters import Meter

_FIRST_SECONDS, _COMMAND_SECONDS, _CONTAINER_SECONDS = 0.1, 1.0, 10.0


class Watch:
    def __init__(self, folder: JobFolder, plan: Plan, children: Children) -> None:
        self._folder, self._plan, self._children = folder, plan, children
        self._limits = load(folder.limits, Limits) or Limits()
        self._due, self._pause = time.monotonic() + _FIRST_SECONDS, _FIRST_SECONDS
        self.meter = Meter()

    def look(self) -> None:
        if time.monotonic() >= self._due:
            limits = load(self._folder.limits, Limits) or self._limits
            changed, self._limits = limits != self._limits, limits
            self._pause = min(2 * self._pause, self._inspect(changed))
            self._due = time.monotonic() + self._pause

    def prepare(self) -> None:
        """Before the first step."""

    def enter(self) -> None:
        """Runs in each child, before its exec."""

    def ran_out_of_memory(self) -> bool:
        """Since this was last asked."""
        return False

    def close(self) -> None:
        """Once nothing of the job runs."""

    def _inspect(self, limits_changed: bool) -> float:
        """Returns the longest pause before the next time."""
        raise NotImplementedError


class CommandWatch(Watch):
    def __init__(self, folder: JobFolder, plan: Plan, children: Children) -> None:
        super().__init__(folder, plan, children)
        self._confinement = Confinement(plan, folder.work)
        self._killed = False

    def prepare(self) -> None:
        self._confinement.give_folder()
        self._confinement.apply(self._limits)

    def enter(self) -> None:
        self._confinement.enter()

    def ran_out_of_memory(self) -> bool:
        killed, self._killed = self._killed, False
        return killed or self._confinement.kernel_killed()

    def close(self) -> None:
        self.meter.measure_last()
        self._confinement.close()

    def _inspect(self, limits_changed: bool) -> float:
        processes = self._children.living()
        if limits_changed:
            self._confinement.apply(self._limits, processes)
        if self._confinement.must_kill(self.meter.measure(processes), processes):
            self._killed = True
            self._children.send(signal.SIGKILL)
        return _COMMAND_SECONDS


class ContainerWatch(Watch):
    """The engine holds the limits. Its answers take seconds, so they are asked for and collected later."""

    _asking: subprocess.Popen[bytes] | None = None

    def _inspect(self, limits_changed: bool) -> float:
        engine, answer = Engine(self._plan.engine), self._folder.path / "stats"
        if limits_changed:
            self._ask(engine.update(self._plan.container, self._limits), None)
        if self._asking is None or self._asking.returncode is not None:
            self._collect()
            with answer.open("wb") as file:
                self._asking = self._ask(engine.stats(self._plan.container), file.fileno())
        return _CONTAINER_SECONDS

    def close(self) -> None:
        self._collect()

    def _collect(self) -> None:
        if self._asking and (used := parse_stats((self._folder.path / "stats").read_text(errors="replace"))):
            self.meter.record(*used)

    def _ask(self, command: list[str], output: int | None) -> subprocess.Popen[bytes] | None:
        with contextlib.suppress(OSError):
            return self._children.start(Step(command[0], command), self._plan.environment, "/", output=output)
        return None
