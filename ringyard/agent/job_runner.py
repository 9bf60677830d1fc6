"""The job runner: it sees one job through, from claim to final report. All that it remembers is in the job's folder.

Invariant: nothing runs before the cluster has recorded this folder's attempt, and the cluster records one attempt.
"""

import asyncio
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable

from msgspec import Struct

from ringyard import ApiError, AsyncClient, Job
from ringyard.agent.job_folder import MARK, SIGNALLED, STOP_SECONDS, JobFolder, JobPlan, JobResult, Limits, load, save
from ringyard.agent.programs import log, tokenless_environment
from ringyard.agent.supervisor import start
from ringyard.agent.supervisor.children import marked, signal_all
from scheduler.model.errors import Invalid

_MOST_LAUNCHES = 3
_STEADY_SECONDS = 60.0
_OUT_OF_MEMORY = SIGNALLED + signal.SIGKILL


class JobClaim(Struct, frozen=True):
    job: Job
    attempt: str
    claimed: bool = False


class JobRunner:
    """Runs one job: starts its supervisor, follows it, and reports the result."""

    def __init__(self, client: AsyncClient, host: str, folder: JobFolder, ticket: JobClaim) -> None:
        self._client, self._host = client, host
        self.folder, self.ticket = folder, ticket
        self.limits = load(folder.limits, Limits)
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._launches: list[float] = []
        self._planned = False

    @classmethod
    def begin(cls, client: AsyncClient, host: str, folder: JobFolder, job: Job, attempt: str = "") -> "JobRunner":
        folder.remove()
        folder.path.mkdir(parents=True)
        folder.path.chmod(0o711)  # Another user may pass through to the folder that the job works in.
        ticket = JobClaim(job, attempt or uuid.uuid4().hex[:16])
        save(folder.ticket, ticket)
        return cls(client, host, folder, ticket)

    @property
    def title(self) -> str:
        job = self.ticket.job
        return f"job {job.tenant}/{job.request} {job.member}[{job.index}]"

    @property
    def stop_seconds(self) -> float:
        """The longest that it takes to stop."""
        plan = load(self.folder.plan, JobPlan)
        return plan.stop_seconds * (len(plan.stop) + 1 + len(plan.after)) if plan and plan.service else STOP_SECONDS

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        save(self.folder.limits, limits)

    def stop(self) -> None:
        if not self.folder.stop.exists() and not self.folder.result.exists():
            log.info("%s: stopping, as it no longer has this place", self.title)
            self.folder.stop.touch()

    async def advance(self, plan: Callable[[], JobPlan]) -> bool:
        """Take the next step, if one is due. True once there is nothing more to do."""
        folder = self.folder
        if self._supervisor:
            self._supervisor.poll()
        if not folder.ticket.exists():
            log.warning("%s: its folder is gone", self.title)
            return True
        if folder.is_supervised():
            return False
        if result := load(folder.result, JobResult):
            await self._report(result)
            save(folder.reported, time.time())
            return True
        if folder.stop.exists() and not folder.started.exists():
            save(folder.result, JobResult(None, stopped=True))
        elif not self.ticket.claimed:
            await self._claim()
        elif self._needs_plan():
            try:
                save(folder.plan, await asyncio.to_thread(plan))
                self._planned = True
            except (Invalid, KeyError, ValueError) as error:
                self._give_up(error.detail if isinstance(error, Invalid) else f"its `run` cannot be read: {error!r}")
        else:
            self._launch()
        return False

    def _needs_plan(self) -> bool:
        """Whatever is still to start does so under this agent's settings, and not those of an earlier one."""
        will_start = "service" in self.ticket.job.run or not self.folder.started.exists()
        return not self.folder.plan.exists() or (will_start and not self._planned)

    async def _claim(self) -> None:
        job, attempt = self.ticket.job, self.ticket.attempt
        if job.attempt not in (None, attempt):
            # It began here under a folder that is gone, and may have done its work. A supervisor ends what is left.
            save(self.folder.started, time.time())
            save(self.folder.ticket, ticket := JobClaim(job, job.attempt or "", claimed=True))
            self.ticket = ticket
            return
        try:
            await self._client.report_job(self._host, job, attempt=attempt)
        except ApiError as error:
            if error.code not in ("not_found", "changed"):
                raise
            self.folder.stop.touch()
        else:
            self.ticket = JobClaim(job, attempt, claimed=True)
            save(self.folder.ticket, self.ticket)

    def _launch(self) -> None:
        now = time.monotonic()
        self._launches = [at for at in self._launches if at > now - _STEADY_SECONDS] + [now]
        if len(self._launches) > _MOST_LAUNCHES:
            self._give_up("its supervisor keeps failing; the agent's log has the cause")
        elif (lock := self.folder.take_lock()) is not None:
            log.info("%s: %s", self.title, "its supervisor is gone" if self.folder.started.exists() else "starting")
            try:
                self._supervisor = subprocess.Popen(
                    [sys.executable, "-P", start.__file__, str(self.folder.path)],
                    env=tokenless_environment() | {MARK: self.ticket.job.key},  # So that a successor finds it too.
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[lock],
                    start_new_session=True,
                )
            finally:
                os.close(lock)

    def _give_up(self, detail: str) -> None:
        if self.folder.started.exists():
            signal_all(marked(MARK, self.ticket.job.key), signal.SIGKILL)
        self.folder.append_log(f"ringyard: {detail}\n".encode())
        save(self.folder.result, JobResult(None, detail))

    async def _report(self, result: JobResult) -> None:
        if result.stopped:
            return
        telling = result.exit_status in (0, _OUT_OF_MEMORY)  # A job that broke early says little of its needs.
        samples = [{"at": each.at, "used": {"cpu": each.cpu, "memory": each.memory}} for each in result.samples]
        try:
            await self._client.report_job(
                self._host,
                self.ticket.job,
                attempt=self.ticket.attempt,
                state="succeeded" if result.exit_status == 0 else "failed",
                exit_status=result.exit_status,
                detail=result.detail,
                samples=samples if telling else (),
            )
        except ApiError as error:
            if error.code not in ("not_found", "changed"):
                raise
        log.info("%s: ended with status %s%s", self.title, result.exit_status, result.detail and f": {result.detail}")
