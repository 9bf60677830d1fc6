"""Monitoring of a running job: measuring its use, and enforcing its limits."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from ringyard.agent.engines import Engine, parse_stats, was_out_of_memory
from ringyard.agent.job_folder import CANNOT_RUN, JobFolder, JobPlan, JobStep, Limits, Sample, load
from ringyard.agent.supervisor.children import Children
from ringyard.inventory.services import Restrictions

_PERIOD_MICROSECONDS, _LEAST_QUOTA_MICROSECONDS = 100_000, 1_000
_PR_SET_NO_NEW_PRIVS = 38


class Confinement:
    """Enforces a command's limits: by a cgroup if the worker has one, or else by affinity and by polling its memory."""

    def __init__(self, plan: JobPlan, own_folder: Path) -> None:
        self._own_folder, self._folder = own_folder, plan.folder
        self._cgroup = Path(plan.cgroup) if plan.cgroup else None
        self._user, self._restrictions = plan.account, plan.restrictions
        self._limits = Limits()
        self._killed_before = self._kills()

    def give_folder(self) -> None:
        if self._user:
            os.chown(self._own_folder, self._user.uid, self._user.gid)

    def apply(self, limits: Limits, processes: Sequence[psutil.Process] = ()) -> None:
        self._limits = limits
        if self._cgroup:
            self._cgroup.mkdir(exist_ok=True)
            quota = max(round(limits.cpu * _PERIOD_MICROSECONDS), _LEAST_QUOTA_MICROSECONDS) if limits.cpu else "max"
            (self._cgroup / "cpu.max").write_text(f"{quota} {_PERIOD_MICROSECONDS}")
            (self._cgroup / "memory.max").write_text(str(limits.memory or "max"))
            with contextlib.suppress(OSError):  # A kernel may be built without it.
                (self._cgroup / "memory.swap.max").write_text("0" if limits.memory else "max")
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                for thread in process.threads():
                    self._pin(thread.id)

    def enter(self) -> None:
        """Runs in the child, before its exec."""
        if self._cgroup:
            (self._cgroup / "cgroup.procs").write_text(str(os.getpid()))
        self._pin(0)
        if self._user:
            os.setgroups(self._user.groups)
            os.setgid(self._user.gid)
            os.setuid(self._user.uid)
            if self._folder != str(self._own_folder) and not os.access(self._folder, os.X_OK):  # Root has entered it.
                os.write(2, f"ringyard: the user {self._user.name} may not enter {self._folder}\n".encode())
                os._exit(CANNOT_RUN)
        _restrict(self._restrictions)

    def must_kill(self, resident_bytes: int, processes: Sequence[psutil.Process]) -> bool:
        if self._cgroup or not 0 < self._limits.memory < resident_bytes:
            return False
        shares = 0  # Forked processes each count the pages that they share, so look closer.
        for process in processes:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_full_info()
                shares += getattr(memory, "pss", memory.uss)
        return shares > self._limits.memory

    def kernel_killed(self) -> bool:
        return self._kills() > self._killed_before

    def close(self) -> None:
        if self._cgroup:
            with contextlib.suppress(OSError):
                self._cgroup.rmdir()

    def _pin(self, thread: int) -> None:
        if self._limits.cpus and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(thread, self._limits.cpus)

    def _kills(self) -> int:
        with contextlib.suppress(OSError):
            for line in (self._cgroup / "memory.events").read_text().splitlines() if self._cgroup else ():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return 0


def _restrict(restrictions: Restrictions) -> None:
    """Nothing here gives a job more than its agent has."""
    if restrictions.umask is not None:
        os.umask(restrictions.umask)
    if restrictions.nice is not None:
        os.nice(max(restrictions.nice - os.nice(0), 0))
    for name, (soft, hard) in restrictions.limits.items():
        kind = getattr(resource, f"RLIMIT_{name}")
        most = _lower(hard, resource.getrlimit(kind)[1])
        resource.setrlimit(kind, (_lower(soft, most), most))
    if restrictions.no_new_privileges and ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError("NoNewPrivileges")


def _lower(wanted: int | None, most: int) -> int:
    return most if wanted is None else wanted if most == resource.RLIM_INFINITY else min(wanted, most)


MOST_SAMPLES = 200

_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
_SLACK_BYTES = 4 * 2**20


class UsageHistory:
    """A bounded history of a job's use. Older samples are merged: cpu by its mean, and memory by its peak."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float, int]] = []  # Seconds, core-seconds and bytes.
        self._least_seconds = 1.0

    def add(self, seconds: float, cpu: float, memory: int) -> None:
        self._append((seconds, cpu * seconds, memory))
        while len(self._spans) >= MOST_SAMPLES:
            spans, self._spans = self._spans, []
            self._least_seconds *= 2
            for span in spans:
                self._append(span)

    def samples(self) -> list[Sample]:
        samples, at = [], 0.0
        for seconds, work, memory in self._spans:
            at += seconds
            samples.append(Sample(round(at, 3), round(work / seconds, 3), memory))
        return samples

    def _append(self, span: tuple[float, float, int]) -> None:
        if self._spans and self._spans[-1][0] < self._least_seconds:
            seconds, work, memory = self._spans.pop()
            span = (seconds + span[0], work + span[1], max(memory, span[2]))
        self._spans.append(span)


class UsageMeter:
    """Measures what a job uses."""

    def __init__(self) -> None:
        self.history = UsageHistory()
        self.measured_at = time.monotonic()
        self._work = 0.0

    def record(self, cpu: float, memory: int) -> None:
        now = time.monotonic()
        self.history.add(max(now - self.measured_at, 0.001), cpu, memory)
        self.measured_at = now

    def measure_last(self) -> None:
        """The kernel knows the largest process's peak, even if it fell between two samples."""
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * _MAXRSS_BYTES
        inherited = psutil.Process().memory_info().rss + _SLACK_BYTES  # Each child begins as a copy of this process.
        seen = max((each.memory for each in self.history.samples()), default=0)
        self.measure((), peak if peak > max(seen + _SLACK_BYTES, inherited) or not seen else 0)

    def measure(self, processes: Sequence[psutil.Process], memory: int = 0) -> int:
        """Record the use of these and of all that have ended. Returns their resident bytes."""
        own = os.times()
        work = own.children_user + own.children_system
        for process in processes:
            with contextlib.suppress(psutil.Error), process.oneshot():
                work += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        self.record(max(work - self._work, 0) / max(time.monotonic() - self.measured_at, 0.01), memory)
        self._work = max(work, self._work)
        return memory


_FIRST_SECONDS, _COMMAND_SECONDS, _CONTAINER_SECONDS = 0.1, 1.0, 10.0
_ANSWER_SECONDS = 30.0


class JobWatch:
    """What a supervisor does while a job runs: it measures the job, enforces its limits, and follows a resize."""

    def __init__(self, folder: JobFolder, plan: JobPlan, children: Children) -> None:
        self._folder, self._plan, self._children = folder, plan, children
        self._limits = load(folder.limits, Limits) or Limits()
        self._due, self._pause = time.monotonic() + _FIRST_SECONDS, _FIRST_SECONDS
        self.meter = UsageMeter()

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


class CommandWatch(JobWatch):
    def __init__(self, folder: JobFolder, plan: JobPlan, children: Children) -> None:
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


class ContainerWatch(JobWatch):
    """The engine holds the limits. Its answers take seconds, so they are asked for and collected later."""

    _asking: subprocess.Popen[bytes] | None = None
    _updating: subprocess.Popen[bytes] | None = None
    _must_update = False

    def ran_out_of_memory(self) -> bool:
        end = self._output_of(Engine(self._plan.engine).inspect_end(self._plan.container))
        return was_out_of_memory(end, self._output_of(["dmesg"]))

    def _inspect(self, limits_changed: bool) -> float:
        engine, answer = Engine(self._plan.engine), self._folder.path / "stats"
        # An update fails while the image is still being pulled or built, so it is repeated.
        self._must_update |= limits_changed or bool(self._updating and self._updating.returncode)
        if self._must_update and (self._updating is None or self._updating.returncode is not None):
            self._updating = self._ask(engine.update(self._plan.container, self._limits), subprocess.DEVNULL)
            self._must_update = False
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

    def _ask(self, command: list[str], output: int) -> subprocess.Popen[bytes] | None:
        with contextlib.suppress(OSError):
            return self._children.start(JobStep(command[0], command), self._plan.environment, "/", output=output)
        return None

    def _output_of(self, command: list[str]) -> str:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(command, env=self._plan.environment, capture_output=True, timeout=_ANSWER_SECONDS)
            return done.stdout.decode(errors="replace")
        return ""
