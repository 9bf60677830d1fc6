"""A job's lifecycle, from its first step to its result.

Invariant: `started` is on disk before any step runs, and only a service ever runs after finding it there.
"""

import contextlib
import math
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable

import psutil
from msgspec import structs

from ring.backoff import Backoff
from ringyard.agent.job_folder import (
    CANNOT_RUN,
    MARK,
    NOT_FOUND,
    SIGNALLED,
    UNSEEN,
    JobFolder,
    JobPlan,
    JobResult,
    JobStep,
    load,
    save,
)
from ringyard.agent.supervisor.children import Children, marked, signal_all
from ringyard.agent.supervisor.unit_files import environment_of, unmet
from ringyard.agent.supervisor.watch import CommandWatch, ContainerWatch
from ringyard.inventory.services import expand
from scheduler.model.errors import Invalid

_TICK_SECONDS = 0.2
_REMOVAL_SECONDS, _CLEANUP_SECONDS = 30.0, 5.0
_MOST_KILLS = 5
_SHOWN_CHARS = 100
_SKIPPING = range(1, 255)
_FAILED, _TIMED_OUT = 1, -signal.SIGKILL
_BACKOFF, _STEADY_SECONDS = Backoff(0.1, 30.0), 10.0
_CLEAN_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)


def supervise(folder: JobFolder) -> None:
    plan = load(folder.plan, JobPlan)
    if plan is not None and not folder.result.exists() and (result := _Lifecycle(folder, plan).run()):
        shutil.rmtree(folder.work, ignore_errors=True)
        save(folder.result, result)


def restarts(rule: str, code: int) -> bool:
    """systemd's rules. A negative `code` is a signal."""
    clean = code == 0 or -code in _CLEAN_SIGNALS
    killed = code < 0 and not clean
    rules = {"always": True, "on-success": clean, "on-failure": not clean, "on-abnormal": killed, "on-abort": killed}
    return rules.get(rule, False)


class _Lifecycle:
    """One run of a job's steps."""

    def __init__(self, folder: JobFolder, plan: JobPlan) -> None:
        self._folder, self._plan = folder, plan
        self._children = Children(self._log)
        self._watch = (ContainerWatch if plan.container else CommandWatch)(folder, plan, self._children)
        self._shutting_down = False
        self._detail = ""
        self._unstarted = False
        """Whether the latest step could not be started."""
        self._identity = folder.identity()
        signal.signal(signal.SIGTERM, self._shut_down)

    def run(self) -> JobResult | None:
        """None if the machine is going down or the folder is lost: the next supervisor decides what that means."""
        if self._folder.started.exists():
            signal_all(marked(MARK, self._plan.environment[MARK]), signal.SIGKILL)
            if not self._plan.service or self._folder.stop.exists():
                self._tidy(self._plan.after if self._plan.container else ())
                return JobResult(None, UNSEEN, self._folder.stop.exists())
        save(self._folder.started, time.time())
        self._folder.work.mkdir(mode=0o700, exist_ok=True)
        try:
            self._watch.prepare()
        except OSError as error:
            self._note(detail := f"cannot prepare {error.filename}: {error.strerror}")
            return JobResult(None, detail)
        for note in self._plan.notes:
            self._note(note)
        code = self._run_with_restarts() if (refusal := self._test_conditions()) is None else refusal
        self._watch.close()
        stopped = self._folder.stop.exists()
        if self._is_disowned() or (self._shutting_down and not stopped):
            return None
        return JobResult(
            SIGNALLED - code if code < 0 else code, self._detail, stopped, self._watch.meter.history.samples()
        )

    def _test_conditions(self) -> int | None:
        """The status to end with, if the job must not start."""
        try:
            for kind, outcome, code in (("Condition", "skipped", 0), ("Assert", "not started", _FAILED)):
                if failed := unmet(self._plan, kind):
                    return self._explain(f"{outcome}: {failed.setting}={failed.value} does not hold", code)
        except OSError as error:
            return self._explain(f"cannot test {error.filename}: {error.strerror}", CANNOT_RUN)
        return None

    def _run_with_restarts(self) -> int:
        plan, short_runs = self._plan, 0
        while True:
            began = time.monotonic()
            code = self._run_once()
            if code is None:
                return 0
            if self._must_stop() or not restarts(plan.restart, code):
                return code
            short_runs = short_runs + 1 if time.monotonic() - began < _STEADY_SECONDS else 0
            pause = max(plan.restart_seconds, _BACKOFF.after(short_runs) if short_runs else 0.0)
            self._note(f"{self._detail or f'ended with status {code}'}; starting again in {pause:g} s")
            if self._until(self._must_stop, pause):
                return code

    def _run_once(self) -> int | None:
        """None if a check says to skip the job."""
        plan, self._detail, self._unstarted = self._plan, "", False
        code = self._run_all(plan.checks)
        if code in _SKIPPING and not self._unstarted:
            self._explain(f"skipped: an ExecCondition ended with status {code}", 0)
            self._tidy(plan.after)
            return None
        code = code or self._run_all(plan.before)
        main = None if code or self._must_stop() else self._start(plan.main)
        if isinstance(main, subprocess.Popen):
            code = self._follow(main)
        elif main is not None:
            code = main
        self._end_all()
        if isinstance(main, subprocess.Popen) and not code and not plan.main.may_fail:
            code = main.returncode or 0
        if code and self._watch.ran_out_of_memory():
            self._detail = "killed for using more memory than it was granted"
        elif code < 0 and not self._detail:
            self._detail = f"ended by signal {-code} ({signal.strsignal(-code)})"
        self._tidy(plan.after)
        return code

    def _follow(self, main: subprocess.Popen[bytes]) -> int:
        """Until it ends or must. Returns the status of a step beside it that failed."""
        plan = self._plan

        def over() -> bool:
            return main.returncode is not None or self._must_stop()

        if plan.waits and not self._until(over, plan.start_seconds or math.inf):
            return self._timed_out(plan.main)
        if code := self._run_all(() if main.returncode else plan.beside, self._main_pid(main)):
            return code
        self._until(over)
        if main.returncode == 0 and (plan.remains or plan.forks):
            self._until(lambda: self._must_stop() or not (plan.remains or self._children.living()))
        self._tidy(plan.stop, self._main_pid(main), end_all=False)
        return 0

    def _main_pid(self, main: subprocess.Popen[bytes]) -> str:
        """That of a service which forks is a guess, as in systemd: the one process that it has left."""
        if main.returncode is None:
            return str(main.pid)
        daemons = psutil.Process().children() if self._plan.forks else []
        return str(daemons[0].pid) if len(daemons) == 1 else ""

    def _run_all(self, steps: Iterable[JobStep], main_pid: str = "") -> int:
        for step in steps:
            code = self._run_step(step, main_pid, self._must_stop, self._plan.start_seconds or math.inf)
            if code is None:
                return -signal.SIGTERM if self._must_stop() else self._timed_out(step)
            if code and not step.may_fail:
                self._detail = self._detail or f"{shlex.join(step.arguments)[:_SHOWN_CHARS]} failed"
                return code
            self._detail = ""
        return 0

    def _tidy(self, steps: Iterable[JobStep], main_pid: str = "", *, end_all: bool = True) -> None:
        """Steps whose failure changes nothing."""
        detail, seconds = self._detail, _REMOVAL_SECONDS if self._plan.container else self._plan.stop_seconds
        for step in steps:
            self._run_step(step, main_pid, lambda: False, seconds, quiet=bool(self._plan.container))
        if end_all:
            self._end_all()
        self._detail = detail

    def _run_step(
        self, step: JobStep, main_pid: str, give_up: Callable[[], bool], seconds: float, *, quiet: bool = False
    ) -> int | None:
        process = self._start(step, main_pid, subprocess.DEVNULL if quiet else None)
        if isinstance(process, int):
            return process
        self._until(lambda: process.returncode is not None or give_up(), seconds)
        code: int | None = process.returncode
        return code

    def _start(self, step: JobStep, main_pid: str = "", output: int | None = None) -> subprocess.Popen[bytes] | int:
        """Or the status that a shell gives when it cannot."""
        self._unstarted, action = True, "read the EnvironmentFile"
        try:
            environment = environment_of(self._plan) | ({"MAINPID": main_pid} if main_pid else {})
            action = "run"
            if step.expands:
                step = structs.replace(step, arguments=expand(step.arguments, environment))
            process = self._children.start(step, environment, self._plan.folder, self._watch.enter, output)
        except (OSError, ValueError, Invalid, subprocess.SubprocessError) as error:
            cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
            code = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
            return self._explain(f"cannot {action} {cause}", code)
        self._unstarted = False
        return process

    def _timed_out(self, step: JobStep) -> int:
        return self._explain(f"{step.program} did not end within TimeoutStartSec", _TIMED_OUT)

    def _explain(self, detail: str, code: int) -> int:
        self._detail = detail
        self._note(detail)
        return code

    def _end_all(self) -> None:
        children, plan = self._children, self._plan
        # The engine's command passes a signal on, and so does Podman's monitor: a container must get only one.
        stoppable = children.started if plan.container else children.living
        signal_all(stoppable(), plan.stop_signal)
        if self._until(lambda: not stoppable(), plan.stop_seconds) and plan.container:
            self._until(lambda: not children.living(), _CLEANUP_SECONDS)
        for _ in range(_MOST_KILLS):
            children.send(signal.SIGKILL)
            if self._until(lambda: not children.living(), 1.0):
                break
        children.wait(0)

    def _until(self, test: Callable[[], bool], seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not test():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._children.wait(min(left, _TICK_SECONDS))
            self._watch.look()
        return True

    def _must_stop(self) -> bool:
        return self._shutting_down or self._folder.stop.exists() or self._is_disowned()

    def _is_disowned(self) -> bool:
        """Without its folder, nobody could ever tell it to stop."""
        return self._folder.identity() != self._identity

    def _shut_down(self, *_: object) -> None:
        self._shutting_down = True

    def _note(self, line: str) -> None:
        self._log(f"ringyard: {line}\n".encode(errors="replace"))

    def _log(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # A full disk costs the log, and not the job.
            self._folder.append_log(data)
