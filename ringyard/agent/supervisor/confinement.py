"""Hold a command to its limits: by a cgroup if the worker has one, or else by affinity and by watching its memory."""

import contextlib
import ctypes
import os
import resource
from collections.abc import Sequence
from pathlib import Path

import psutil

from ringyard.agent.job_plan import CANNOT_RUN, Limits, Plan
from ringyard.inventory.services import Restrictions

_PERIOD_MICROSECONDS, _LEAST_QUOTA_MICROSECONDS = 100_000, 1_000
_PR_SET_NO_NEW_PRIVS = 38


class Confinement:
    def __init__(self, plan: Plan, own_folder: Path) -> None:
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
