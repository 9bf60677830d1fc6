"""The job runner: it sees one job through, from claim to final report. All that it remembers is in the job's folder.

Invariant: nothing runs before the cluster has recorded this folder's attempt, and the cluster records one attempt.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from msgspec import Struct, structs

from ringyard import ApiError, AsyncClient, Job
from ringyard.agent.job_folder import MARK, SIGNALLED, JobFolder, JobPlan, JobResult, Limits, load, save
from ringyard.agent.programs import log, telling_line, tokenless_environment
from ringyard.agent.supervisor import start
from ringyard.agent.supervisor.children import marked, signal_all
from scheduler.model.errors import Invalid
from scheduler.model.jobs import FAILED, HOST_FAULT, STOP_SECONDS, STOPPED, SUCCEEDED

_MOST_LAUNCHES = 3
_STEADY_SECONDS = 60.0
_OUT_OF_MEMORY = SIGNALLED + signal.SIGKILL
_ENGINE_FAILED = 125
"""The status with which Docker and Podman say that the container never ran."""

FindFault = Callable[[Job, str | None], Awaitable[str]]
"""From a job that has failed and the end of its log, None if it never ran: what is wrong with the host, if anything."""


class JobClaim(Struct, frozen=True):
    job: Job
    attempt: str
    claimed: bool = False
    taken_at: float = 0.0


def new_attempt() -> str:
    return uuid.uuid4().hex[:16]


def supervisor_command(folder: JobFolder) -> list[str]:
    return [sys.executable, "-P", start.__file__, str(folder.path)]


async def report_host_fault(client: AsyncClient, host: str, job: Job, attempt: str, fault: str) -> None:
    log.error("job %s/%s cannot run here, so this host is cordoned: %s", job.tenant, job.request, fault)
    with _unless_obsolete():
        await client.report_job(host, job, attempt=attempt, state=HOST_FAULT, detail=fault)


@contextlib.contextmanager
def _unless_obsolete() -> Iterator[None]:
    """A report on a job that the cluster no longer has here is done with."""
    try:
        yield
    except ApiError as error:
        if error.code not in ("not_found", "changed"):
            raise


class JobRunner:
    """Runs one job: starts its supervisor, follows it, and reports the result."""

    def __init__(self, client: AsyncClient, host: str, folder: JobFolder, ticket: JobClaim) -> None:
        self._client, self._host = client, host
        self.folder, self.ticket = folder, ticket
        self.job = ticket.job
        """As the cluster last described it."""
        self.limits = load(folder.limits, Limits)
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._launches: list[float] = []
        self._planned = False
        self._host_fault: str | None = None
        """What the self-test has found, once it has run."""

    @classmethod
    def begin(cls, client: AsyncClient, host: str, folder: JobFolder, job: Job, attempt: str = "") -> "JobRunner":
        folder.remove()
        folder.path.mkdir(parents=True)
        folder.path.chmod(0o711)  # Another user may pass through to the folder that the job works in.
        ticket = JobClaim(job, attempt or new_attempt(), taken_at=time.time())
        save(folder.ticket, ticket)
        return cls(client, host, folder, ticket)

    @property
    def title(self) -> str:
        job = self.ticket.job
        return f"job {job.tenant}/{job.request} {job.member}[{job.index}]"

    @property
    def stop_seconds(self) -> float:
        """The longest that it takes to stop."""
        if "service" in self.job.run and (plan := load(self.folder.plan, JobPlan)):
            return plan.stop_seconds * (len(plan.stop) + 1 + len(plan.after))
        return float(self.job.run.get("stop_timeout", STOP_SECONDS))

    @property
    def is_starting(self) -> bool:
        """Whether it is on its way to its first step, with nothing to wait for."""
        waits = self.ticket.claimed and self.job.awaits_peers
        return not (waits or self.folder.started.exists() or self.folder.result.exists())

    def update(self, job: Job) -> None:
        """Take the cluster's latest description. A resize is saved, so that the next agent knows the room in use."""
        self.job = job
        if job.resources != self.ticket.job.resources:
            self.ticket = structs.replace(self.ticket, job=replace(self.ticket.job, resources=job.resources))
            save(self.folder.ticket, self.ticket)

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        save(self.folder.limits, limits)

    def stop(self) -> None:
        if not self.folder.stop.exists() and not self.folder.result.exists():
            log.info("%s: stopping, as it no longer has this place", self.title)
            self.folder.stop.touch()

    async def advance(self, plan: Callable[[], JobPlan], find_fault: FindFault) -> bool:
        """Take the steps that are due. True once there is nothing more to do."""
        try:
            return await self._advance(plan, find_fault)
        except OSError:
            has_ended = self._supervisor is not None and self._supervisor.returncode is not None
            may_run = self.folder.started.exists() and not has_ended
            if may_run or self.folder.result.exists() or not (fault := await find_fault(self.job, None)):
                raise
            await report_host_fault(self._client, self._host, self.job, self.ticket.attempt, fault)
            return True

    async def _advance(self, plan: Callable[[], JobPlan], find_fault: FindFault) -> bool:
        folder = self.folder
        if self._supervisor and self._supervisor.poll() is None and folder.ticket.exists():
            return False
        if not folder.ticket.exists():
            log.warning("%s: its folder is gone", self.title)
            return True
        if folder.is_supervised():
            return False
        if result := load(folder.result, JobResult):
            if "secrets" in self.job.run:
                folder.forget_variables()
            await self._report(result, find_fault)
            save(folder.reported, time.time())
            return True
        if not (self.ticket.claimed or folder.stop.exists()):
            await self._claim()
        if not folder.started.exists():
            if folder.stop.exists():
                save(folder.result, JobResult(None, stopped=True))
                return False
            if self.job.awaits_peers:
                return False
        if self._needs_plan():
            try:
                save(folder.plan, await asyncio.to_thread(plan))
                self._planned = True
            except (Invalid, KeyError, ValueError) as error:
                self._give_up(error.detail if isinstance(error, Invalid) else f"its `run` cannot be read: {error!r}")
                return False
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
            save(self.folder.ticket, ticket := structs.replace(self.ticket, attempt=job.attempt or "", claimed=True))
            self.ticket = ticket
            return
        try:
            await self._client.report_job(self._host, job, attempt=attempt)
        except ApiError as error:
            if error.code not in ("not_found", "changed"):
                raise
            self.folder.stop.touch()
        else:
            self.ticket = structs.replace(self.ticket, claimed=True)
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
                    supervisor_command(self.folder),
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

    async def _report(self, result: JobResult, find_fault: FindFault) -> None:
        job, attempt = self.job, self.ticket.attempt
        if result.stopped:
            if job.run.get("gang") and self.ticket.claimed:  # Its gang's next start waits for this.
                with _unless_obsolete():
                    await self._client.report_job(self._host, job, attempt=attempt, state=STOPPED)
            return
        if result.exit_status != 0 and self._host_fault is None:
            self._host_fault = await find_fault(job, self.folder.log_end() if self.folder.started.exists() else None)
        if self._host_fault:
            with contextlib.suppress(OSError):  # A restored ledger would take it for the job's own failure.
                self.folder.receipt.unlink()
            await report_host_fault(self._client, self._host, job, attempt, self._host_fault)
            return
        detail = result.detail
        if result.exit_status == _ENGINE_FAILED and "image" in job.run and not detail:
            detail = f"the image {job.run['image']} did not start: {telling_line(self.folder.log_end())}"
        telling = result.exit_status in (0, _OUT_OF_MEMORY)  # A job that broke early says little of its needs.
        samples = [{"at": each.at, "used": {"cpu": each.cpu, "memory": each.memory}} for each in result.samples]
        with _unless_obsolete():
            await self._client.report_job(
                self._host,
                job,
                attempt=attempt,
                state=SUCCEEDED if result.exit_status == 0 else FAILED,
                exit_status=result.exit_status,
                detail=detail,
                samples=samples if telling else (),
            )
        log.info("%s: ended with status %s%s", self.title, result.exit_status, detail and f": {detail}")
