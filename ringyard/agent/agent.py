"""The agent: its start-up checks and its loops."""

import asyncio
import contextlib
import ctypes
import os
import pwd
import shutil
import signal
import stat
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from ring.backoff import Backoff
from ring.folder_lock import lock_folder
from ring.tasks import wait_at_most
from ringyard import ApiError, AsyncClient
from ringyard.agent import programs
from ringyard.agent.accounts import has_tenant_ids
from ringyard.agent.hardware import find_gpus
from ringyard.agent.programs import FailureLog, log
from ringyard.agent.readings import (
    check_source,
    expand,
    gpu_levels,
    is_loopback,
    levels,
    rates,
    read_counters,
    read_source,
    taking_pushes,
)
from ringyard.agent.registration import Registration
from ringyard.agent.settings import AgentSettings
from ringyard.agent.worker import Worker
from scheduler.model.errors import Invalid
from scheduler.model.names import shown

_INTERVALS_PER_SURVEY = 6
_INTERVALS_PER_READING = 3
_LEAST_TTL_SECONDS = 5.0
_FIRST_SAMPLE_SECONDS = 0.25


class Agent:
    """The agent's main loops. Each activity has its own, so a slow script or tool delays no heartbeat."""

    def __init__(self, client: AsyncClient, settings: AgentSettings) -> None:
        self._client, self._settings = client, settings
        self._troubles = FailureLog()
        self._registration = Registration(client, settings, self._troubles)
        self._counters = read_counters()

    async def run(self) -> None:
        """Until cancelled. Only a refusal of the first description ends it: then the fault is in its settings."""
        settings, registration = self._settings, self._registration
        with lock_folder(settings.data):
            async with contextlib.AsyncExitStack() as stack:
                if settings.listen:
                    await stack.enter_async_context(taking_pushes(settings.listen, self._report))
                await registration.survey()
                await self._first_registration()
                loops = [self._describe(), *map(self._regularly, (self._beat, self._measure, self._consult))]
                if settings.work:
                    loops.append(Worker(self._client, settings, registration, self._troubles).run())
                log.info("reporting as %s%s", settings.name, ", and taking jobs" if settings.work else "")
                async with asyncio.TaskGroup() as group:
                    for loop in loops:
                        group.create_task(loop)

    async def _first_registration(self) -> None:
        pauses, fatal = Backoff(0.5, self._settings.interval_seconds).pauses(), None
        while fatal is None:
            with self._troubles.outlasting("registration"):
                try:
                    return await self._registration.register()
                except ApiError as error:
                    if error.code not in ("invalid", "too_large", "forbidden"):
                        raise
                    fatal = error
                    continue
            await asyncio.sleep(next(pauses))
        raise fatal

    async def _describe(self) -> None:
        while True:
            await wait_at_most(self._registration.due, _INTERVALS_PER_SURVEY * self._settings.interval_seconds)
            self._registration.due.clear()
            with self._troubles.outlasting("registration"):
                await self._registration.survey()
                await self._registration.register()

    async def _regularly(self, action: Callable[[], Awaitable[None]]) -> None:
        while True:
            began = time.monotonic()
            await action()
            await asyncio.sleep(max(began + self._settings.interval_seconds - time.monotonic(), 0))

    async def _beat(self) -> None:
        with self._troubles.outlasting("heartbeat"):
            try:
                await self._client.heartbeat(self._settings.name, grace=self._settings.grace_seconds)
            except ApiError as error:
                if error.code in ("not_found", "other_ledger"):
                    self._registration.due.set()
                raise

    async def _measure(self) -> None:
        await asyncio.sleep(max(self._counters.at + _FIRST_SAMPLE_SECONDS - time.monotonic(), 0))
        with self._troubles.outlasting("readings"):
            before, self._counters = self._counters, read_counters()
            await self._report(_rounded(rates(before, self._counters) | levels(self._settings.disk)))

    async def _consult(self) -> None:
        """Each source reports by itself, so a bad one costs only its own readings."""
        sources = []
        for source in self._settings.sources:
            with self._troubles.outlasting(f"the folder {source}", calls_cluster=False):
                sources += expand(source)
        await asyncio.gather(self._measure_gpus(), *map(self._read, sources))

    async def _measure_gpus(self) -> None:
        if self._registration.hardware.gpus:
            with self._troubles.outlasting("readings of GPUs"):
                await self._report(_rounded(gpu_levels(await find_gpus())))

    async def _read(self, source: str) -> None:
        with self._troubles.outlasting(f"readings from {source}"):
            seconds = min(max(self._settings.interval_seconds, _LEAST_TTL_SECONDS / 2), programs.SECONDS)
            await self._report(await read_source(source, seconds))

    async def _report(self, values: Mapping[str, float | bool | str], ttl: str | None = None) -> None:
        usual = max(_INTERVALS_PER_READING * self._settings.interval_seconds, _LEAST_TTL_SECONDS)
        if values:
            await self._client.report(values, host=self._settings.name, ttl=ttl or usual)


def _rounded(readings: Mapping[str, float]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in readings.items()}


async def serve(client: AsyncClient, settings: AgentSettings) -> None:
    """Until SIGTERM or Ctrl-C. Jobs go on, and the next agent finds them."""
    async with client:
        running = asyncio.create_task(Agent(client, settings).run())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await running


_SHORTEST_INTERVAL_SECONDS = 0.1
_PR_SET_DUMPABLE = 4


def default_folder(name: str) -> Path:
    if os.getuid() == 0:  # Not under its home, through which a job's user could not pass.
        return Path("/var/lib/ringyard-agent", name)
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "ringyard-agent", name)


def prepare(settings: AgentSettings) -> None:
    if settings.interval_seconds < _SHORTEST_INTERVAL_SECONDS:
        raise Invalid(f"--interval: must be at least {_SHORTEST_INTERVAL_SECONDS:g}s")
    if settings.grace_seconds < 2 * settings.interval_seconds:
        raise Invalid("--grace: must be at least two intervals, or one late heartbeat would lose the host")
    if not settings.disk.is_dir():
        raise Invalid(f"--disk: {settings.disk} is not a folder")
    for source in settings.sources:
        check_source(source)
    if settings.listen and not is_loopback(settings.listen[0]):
        raise Invalid("--listen: takes no token, so it must be a loopback address, such as 127.0.0.1:7390")
    if len(settings.engines) == 1 and not shutil.which(settings.engines[0]):
        raise Invalid(f"--engine: {settings.engines[0]} is not on PATH")
    if (settings.job_user or settings.unit_users or settings.tenants) and not settings.work:
        raise Invalid("--job-user, --unit-user and --tenant are for jobs; add --work")
    if (settings.secrets or settings.health_check) and not settings.work:
        raise Invalid("--secrets and --health-check are for jobs; add --work")
    if (check := settings.health_check) and not (check.is_file() and os.access(check, os.X_OK)):
        raise Invalid(f"--health-check: {check} is not a program")
    if settings.secrets:
        _check_secrets(settings.secrets)
    if settings.work:
        _prepare_users(settings)
    if settings.work and settings.cgroup:  # The shipped unit names one for every agent.
        _open_cgroup(settings.cgroup)
    if os.getuid() == 0:
        _create_passable(settings.data)


def _create_passable(folder: Path) -> None:
    """Create the data folder so that jobs, which run as other users, can reach their own folders in it."""
    with contextlib.suppress(OSError):  # One that exists keeps its mode, and `lock_folder` reports any other failure.
        folder.mkdir(parents=True)
        folder.chmod(0o711)


def _check_secrets(folder: Path) -> None:
    """Under a root agent, jobs run as other users, who must not read each other's secrets."""
    if not folder.is_dir():
        raise Invalid(f"--secrets: {folder} is not a folder")
    if os.getuid() == 0 and not any(map(_is_closed, (real := folder.resolve(), *real.parents))):
        raise Invalid(f"--secrets: every job could read {folder}; close it with `chmod 700`")


def _prepare_users(settings: AgentSettings) -> None:
    if settings.job_user:
        _check_user(settings.job_user, "--job-user")
    for _, user in settings.unit_users:
        _check_user(user, "--unit-user")
    if settings.separates and not has_tenant_ids():
        raise Invalid("--work: this user namespace lacks the ids that tenants run under; name one user with --job-user")
    if os.getuid() != 0:
        _hide_own_memory()
    elif closed := [each for each in (settings.data, *settings.data.parents) if _is_closed(each)]:
        log.warning("jobs cannot reach their HOME through %s; give it `chmod o+x`, or move --data", closed[0])
    if settings.served:
        log.info("running only the jobs of the tenant %s; --tenant changes that", ", ".join(settings.served))


def _is_closed(folder: Path) -> bool:
    return folder.exists() and not folder.stat().st_mode & stat.S_IXOTH


def _hide_own_memory() -> None:
    """Or any process of its user could read the token in /proc. Root still can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0), 0, 0, 0)


def _check_user(name: str, flag: str) -> None:
    try:
        pwd.getpwnam(name)
    except KeyError:
        raise Invalid(f"{flag}: there is no user {shown(name)}") from None
    if os.getuid() != 0:
        raise Invalid(f"{flag}: only root can run commands as another user")


def _open_cgroup(folder: Path) -> None:
    try:
        if (folder.parent / "cgroup.controllers").exists():
            folder.mkdir(exist_ok=True)
        if not {"cpu", "memory"} <= set((folder / "cgroup.controllers").read_text().split()):
            raise Invalid(f"--cgroup: {folder} lacks the cpu or the memory controller")
        (folder / "cgroup.subtree_control").write_text("+cpu +memory")
    except OSError as error:
        raise Invalid(
            f"--cgroup: {folder} must be a cgroup (v2) that the agent may write, without processes: {error.strerror}"
        ) from None
