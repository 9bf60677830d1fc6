"""The worker: it pulls this host's jobs, runs them, and reports them to a restored ledger."""

import asyncio
import time
from functools import partial
from pathlib import Path

from msgspec import Struct

from ring.tasks import Tasks, wait_at_most
from ringyard import ApiError, AsyncClient, Job, LogRead, Work
from ringyard.agent.job_folder import JobFolder, JobPlan, JobResult, Limits, load, save
from ringyard.agent.job_runner import JobClaim, JobRunner
from ringyard.agent.planning import JobPlanner, quota_admission
from ringyard.agent.programs import FailureLog, log
from ringyard.agent.registration import Registration
from ringyard.agent.settings import AgentSettings
from scheduler.model.jobs import FAILED, LOG_PAGE_BYTES, RUNNING, STOPPED, SUCCEEDED


class _Receipt(Struct, frozen=True):
    incarnation: str
    """The last one of the ledger that has heard of the job."""
    text: str


def keep_receipt(folder: JobFolder, job: Job, incarnation: str) -> None:
    if load(folder.receipt, _Receipt) != (receipt := _Receipt(incarnation, job.receipt)):
        save(folder.receipt, receipt)


class Recovery:
    """Sends a worker's receipts to a restored ledger, which so learns of the jobs that ran since its backup."""

    def __init__(self, client: AsyncClient, host: str, jobs: Path) -> None:
        self._client, self._host, self._jobs = client, host, jobs
        self.incarnation = ""
        """The one that has been told of every job, be it in vain."""
        self.unbooked: dict[str, str] = {}
        """Jobs that the ledger has yet to find room for, by key, each with the cause."""
        self.owes_room = False
        """One of those runs, so what the ledger shows as free here is not."""

    async def tell(self, incarnation: str) -> bool:
        """Returns whether the ledger may have changed."""
        if incarnation == self.incarnation and not self.unbooked:
            return False
        paths = self._jobs.iterdir() if incarnation != self.incarnation else map(self._jobs.joinpath, self.unbooked)
        # Ends go first, as they free the room of the jobs that followed.
        folders = sorted(map(JobFolder, paths), key=lambda folder: not folder.result.exists())
        unbooked, changed = {}, False
        for folder in folders:
            receipt, ticket = load(folder.receipt, _Receipt), load(folder.ticket, JobClaim)
            if receipt is None or ticket is None or receipt.incarnation == incarnation:
                continue
            if reason := await self._tell_of(folder, ticket, receipt):
                unbooked[folder.path.name] = reason
            else:
                changed = True
                save(folder.receipt, _Receipt(incarnation, receipt.text))
        self.incarnation, self.unbooked = incarnation, unbooked
        self.owes_room = any(not JobFolder(self._jobs / key).result.exists() for key in unbooked)
        return changed

    async def _tell_of(self, folder: JobFolder, ticket: JobClaim, receipt: _Receipt) -> str:
        job, result = ticket.job, load(folder.result, JobResult)
        state = _state(folder, result)
        # A service that the ledger wants is started again, as after any other interruption.
        if not ticket.claimed or (state == STOPPED and "service" in job.run):
            return ""
        answer = await self._client.recover_job(
            self._host,
            job,
            receipt=receipt.text,
            attempt=ticket.attempt,
            state=state,
            exit_status=result.exit_status if result else None,
            detail=result.detail if result else "",
        )
        if answer.reason and state == RUNNING and job.key not in self.unbooked:
            log.warning(
                "job %s/%s goes on, but is not booked: %s. No other job starts here until it is, or has ended",
                *(job.tenant, job.request, answer.reason),
            )
        return answer.reason


def _state(folder: JobFolder, result: JobResult | None) -> str:
    if result is None:
        return STOPPED if folder.stop.exists() else RUNNING
    return STOPPED if result.stopped else SUCCEEDED if result.exit_status == 0 else FAILED


KEPT_SECONDS, MOST_KEPT, KEPT_LOG_BYTES = 86_400.0, 2_000, 2 * 2**30

_PULL_SECONDS = 10.0
_TICK_SECONDS, _RETRY_SECONDS, _SWEEP_SECONDS = 0.1, 1.0, 60.0
_KILL_SECONDS = 5.0


class Worker:
    """Pulls this host's jobs, and reconciles what runs here with them. Only its own ledger can stop a job."""

    def __init__(
        self, client: AsyncClient, settings: AgentSettings, registration: Registration, troubles: FailureLog
    ) -> None:
        self._client, self._settings, self._registration, self._troubles = client, settings, registration, troubles
        self._folder = settings.data / "jobs"
        self._folder.mkdir(exist_ok=True)
        self._recovery = Recovery(client, settings.name, self._folder)
        self._runners: dict[str, JobRunner] = {}
        self._wanted: dict[str, Job] = {}
        self._spared: set[str] = set()
        """Jobs that the ledger has yet to book again, so that `_wanted` is wrong about them."""
        self._incarnation = ""
        """Of the ledger that `_wanted` is from."""
        self._receipts: dict[str, str] = {}
        """As saved, for the jobs that have a job runner."""
        self._ended_at: dict[str, float] = {}
        """When each job was seen through, for as long as `_wanted` may be older than that."""
        self._changed = asyncio.Event()
        self._tasks = Tasks()
        self._making_way: dict[str, float] = {}
        """Until when each job that is being stopped may hold new ones back."""

    async def run(self) -> None:
        try:
            self._tasks.start(self._pull())
            await self._changed.wait()
            for folder in map(JobFolder, sorted(self._folder.iterdir())):
                if not folder.reported.exists() and (ticket := load(folder.ticket, JobClaim)):
                    self._keep(JobRunner(self._client, self._settings.name, folder, ticket))
            self._tasks.start(self._sweep())
            while True:
                self._changed.clear()
                with self._troubles.outlasting("the folder of jobs", calls_cluster=False):
                    self._reconcile()
                await wait_at_most(self._changed, _RETRY_SECONDS)
        finally:
            await self._tasks.cancel()

    async def _pull(self) -> None:
        version, answered = None, set[str]()
        while True:
            with self._troubles.outlasting("pulling jobs"):
                asked_at = time.monotonic()
                work = await self._current_work(version)
                version, self._wanted = work.version, {job.key: job for job in work.jobs}
                self._incarnation, self._spared = work.incarnation, set(self._recovery.unbooked)
                self._ended_at = {key: at for key, at in self._ended_at.items() if at >= asked_at}
                self._changed.set()
                for read in work.log_reads:
                    if read.id not in answered:
                        self._tasks.start(self._answer(read))
                answered = {read.id for read in work.log_reads}
                continue
            await asyncio.sleep(_RETRY_SECONDS)

    async def _current_work(self, version: str | None) -> Work:
        """From a ledger that has heard of every job here, so that it stops none that it has merely forgotten."""
        soon = self._ended_at or self._recovery.unbooked or any(job.held for job in self._wanted.values())
        wait = _RETRY_SECONDS if soon else _PULL_SECONDS
        while True:
            try:
                work = await self._client.pull_jobs(self._settings.name, after=version, wait=wait)
                if work.incarnation != self._recovery.incarnation:
                    self._wanted = {key: job for key, job in self._wanted.items() if key in self._runners}
                if not await self._recovery.tell(work.incarnation):
                    return work
            except ApiError as error:
                if error.code != "other_ledger":
                    raise
                await self._registration.join()
                self._registration.due.set()
            version = None

    def _reconcile(self) -> None:
        now = time.monotonic()
        for key, runner in self._runners.items():
            if key in self._spared:
                continue
            if key not in self._wanted:
                runner.stop()
                self._making_way.setdefault(key, now + runner.stop_seconds + _KILL_SECONDS)
                continue
            self._keep_receipt(runner)
            if runner.limits and (runner.limits.cpu, runner.limits.memory) != quota_admission(self._wanted[key]):
                runner.set_limits(self._limits(self._wanted[key]))
        if self._recovery.owes_room or any(until > now for until in self._making_way.values()):
            return  # Their memory and devices may be the very ones that a new job was given.
        for key, job in self._wanted.items():
            if key not in self._runners and key not in self._ended_at and not job.held:
                self._keep(runner := self._take(job))
                self._keep_receipt(runner)

    def _keep_receipt(self, runner: JobRunner) -> None:
        job = self._wanted[runner.ticket.job.key]
        if self._receipts.get(job.key) != job.receipt and runner.folder.path.exists():
            keep_receipt(runner.folder, job, self._incarnation)
            self._receipts[job.key] = job.receipt

    def _take(self, job: Job) -> JobRunner:
        """The cluster can forget a job's end, in a restore or when a global unit's host comes back."""
        folder = JobFolder(self._folder / job.key)
        ticket, result = load(folder.ticket, JobClaim), load(folder.result, JobResult)
        if ticket and result and not result.stopped and (job.attempt or "service" not in job.run):
            return JobRunner(self._client, self._settings.name, folder, ticket)  # It only tells of that end again.
        # One that was moved away and back goes on under its attempt.
        runner = JobRunner.begin(self._client, self._settings.name, folder, job, ticket.attempt if ticket else "")
        runner.set_limits(self._limits(job))
        return runner

    def _keep(self, runner: JobRunner) -> None:
        self._runners[runner.ticket.job.key] = runner
        self._tasks.start(self._follow(runner))

    async def _follow(self, runner: JobRunner) -> None:
        key, done = runner.ticket.job.key, False
        while not done:
            pause = _RETRY_SECONDS
            with self._troubles.outlasting(runner.title, calls_cluster=False):
                done, pause = await runner.advance(partial(self._plan, runner)), _TICK_SECONDS
            await asyncio.sleep(pause)
        del self._runners[key]
        self._receipts.pop(key, None)
        self._ended_at[key] = time.monotonic()
        if self._making_way.pop(key, None):
            self._changed.set()

    def _planner(self) -> JobPlanner:
        return JobPlanner(self._settings, self._registration.hardware, self._registration.engine)

    def _limits(self, job: Job) -> Limits:
        others = (runner.limits for key, runner in self._runners.items() if key != job.key and runner.limits)
        return self._planner().limits(job, others)

    def _plan(self, runner: JobRunner) -> JobPlan:
        return self._planner().plan(runner.ticket.job, runner.folder, runner.limits or Limits())

    async def _answer(self, read: LogRead) -> None:
        with self._troubles.outlasting("serving logs"):
            folder = JobFolder(self._folder / read.job)
            ended = not folder.ticket.exists() or folder.result.exists()  # Before the read, so that no line is missed.
            text, start, after = folder.read_log(read.offset, LOG_PAGE_BYTES, ended=ended)
            try:
                await self._client.send_log(self._settings.name, read, text=text, offset=start, next=after, ended=ended)
            except ApiError as error:
                if error.code != "not_found":  # The reader has gone.
                    raise

    async def _sweep(self) -> None:
        while True:
            with self._troubles.outlasting("removing old jobs", calls_cluster=False):
                paths = (path for path in self._folder.iterdir() if path.name not in (*self._runners, *self._wanted))
                log_bytes = 0
                for number, (at, path) in enumerate(sorted(((p.stat().st_mtime, p) for p in paths), reverse=True)):
                    log_bytes += JobFolder(path).log_bytes()
                    if number >= MOST_KEPT or log_bytes > KEPT_LOG_BYTES or at < time.time() - KEPT_SECONDS:
                        JobFolder(path).remove()
            await asyncio.sleep(_SWEEP_SECONDS)
