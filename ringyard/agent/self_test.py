"""The self-test, which tells a fault of the host from one of a job.

It runs after a job has failed, and uses nothing of that job's: not its image, its command or its user. So only a host
that could not have run a sound job fails it. A test that takes too long proves nothing, as the host may just be busy.
"""

import asyncio
import contextlib
import re
import tarfile
import time
from collections.abc import Awaitable, Callable

from ringyard import Job
from ringyard.agent.engines import BUILT
from ringyard.agent.hardware import find_gpus
from ringyard.agent.job_folder import MARK, JobFolder, JobPlan, JobResult, JobStep, Limits, load, save
from ringyard.agent.job_runner import supervisor_command
from ringyard.agent.planning import is_container, job_limits
from ringyard.agent.programs import ProgramFailed, SourceFailed, TimedOut, output_of, telling_line
from ringyard.agent.registration import Registration
from ringyard.agent.settings import AgentSettings

_NAME = "self-test"
_SECONDS = 60.0
_CPU, _MEMORY = 1.0, 256 * 2**20
_IMAGE, _ABSENT_PROGRAM = f"{BUILT}:{_NAME}", "/no-such-program"
_NO_SUCH_IMAGE = re.compile(r"manifest unknown|access denied|access to the resource is denied|no such image", re.I)


class SelfTest:
    def __init__(self, settings: AgentSettings, registration: Registration) -> None:
        self._settings, self._registration = settings, registration
        self._folder = JobFolder(settings.data / _NAME)
        self._turn = asyncio.Lock()
        self._verdicts: dict[object, tuple[float, str]] = {}
        """By test: when it last began, and what it found."""

    async def host_fault(self, job: Job, log_end: str | None = None) -> str:
        """Why this host cannot run such a job; empty if it can. Jobs that failed together share each test."""
        asked_at, (cpu, memory) = time.monotonic(), job_limits(job)
        limits = Limits(_CPU if cpu else 0.0, _MEMORY if memory else 0)
        tests: dict[object, tuple[str, Callable[[], Awaitable[object]]]] = {
            "command": ("it cannot run a command", self._run_command)
        }
        reached_engine = log_end is not None and not _NO_SUCH_IMAGE.search(log_end)
        if is_container(job) and (reached_engine or self._registration.engine is None):
            tests[limits] = "it cannot start a container", lambda: self._run_container(limits)
        if job.gpus and self._registration.hardware.gpus:
            tests["gpus"] = "its GPUs do not answer", self._list_gpus
        if check := self._settings.health_check:
            tests["check"] = "its health check fails", lambda: output_of([str(check)], seconds=_SECONDS)
        async with self._turn:
            for name, (subject, test) in tests.items():
                if name not in self._verdicts or self._verdicts[name][0] < asked_at:
                    self._verdicts[name] = time.monotonic(), await _verdict(subject, test)
                if fault := self._verdicts[name][1]:
                    return fault
        return ""

    async def _run_command(self) -> None:
        """Under a supervisor, in a folder and a cgroup, as a job's."""
        folder, cgroup = self._folder, self._settings.cgroup
        folder.remove()
        folder.path.mkdir()
        main = JobStep("/bin/sh", ["/bin/sh", "-c", "echo written > file"])
        environment = {MARK: f"{_NAME}-{self._settings.name}"}
        save(folder.limits, Limits(_CPU, _MEMORY))
        save(
            folder.plan,
            JobPlan(
                main=main,
                environment=environment,
                folder=str(folder.work),
                cgroup=str(cgroup / _NAME) if cgroup else "",
            ),
        )
        await output_of(supervisor_command(folder), seconds=_SECONDS)
        result = load(folder.result, JobResult)
        if result and result.exit_status != 0:
            raise SourceFailed(result.detail or folder.log_end().strip() or f"exit status {result.exit_status}")

    async def _run_container(self, limits: Limits) -> None:
        """Of an image with no program in it, which needs no registry. A sound engine gets as far as missing that."""
        engine, archive, variables = (
            self._registration.engine,
            self._folder.path / "image.tar",
            self._folder.path / "variables",
        )
        if engine is None:
            raise SourceFailed("neither Docker nor Podman answers")
        variables.touch()
        try:
            await output_of(engine.inspect_image(_IMAGE), seconds=_SECONDS)
        except ProgramFailed:
            with tarfile.open(archive, "w") as image:
                image.addfile(tarfile.TarInfo("empty"))
            await output_of(engine.import_image(archive, _IMAGE), seconds=_SECONDS)
        container = f"ringyard-{_NAME}-{time.time_ns()}"
        try:
            await output_of(
                engine.run(container, _IMAGE, _ABSENT_PROGRAM, (), variables, "", limits, ()), seconds=_SECONDS
            )
        except ProgramFailed as failure:
            if _ABSENT_PROGRAM not in failure.output:
                raise
        finally:
            with contextlib.suppress(SourceFailed):
                await output_of(engine.remove(container), seconds=_SECONDS)

    async def _list_gpus(self) -> None:
        if (found := len(await find_gpus())) < (known := len(self._registration.hardware.gpus)):
            raise SourceFailed(f"nvidia-smi lists {found} of {known}")


async def _verdict(subject: str, test: Callable[[], Awaitable[object]]) -> str:
    try:
        await test()
    except TimedOut:
        return ""
    except ProgramFailed as failure:
        return f"{subject}: {telling_line(failure.output) or failure}"
    except (SourceFailed, OSError) as error:
        return f"{subject}: {error}"
    return ""
