"""The worker: it pulls this host's jobs, and brings what runs here in line with them.

Only its own ledger can stop a job.
"""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from ring.tasks import Tasks, wait_at_most
from ringyard import ApiError, AsyncClient, Host, Job, LogRead, Work
from ringyard.agent.job_folder import JobFolder, JobPlan, JobResult, Limits, load
from ringyard.agent.job_runner import JobClaim, JobRunner, new_attempt, report_host_fault
from ringyard.agent.kept_logs import KeptLogs
from ringyard.agent.planning import JobPlanner, job_limits
from ringyard.agent.programs import FailureLog
from ringyard.agent.recovery import Recovery
from ringyard.agent.registration import Registration
from ringyard.agent.self_test import SelfTest
from ringyard.agent.settings import AgentSettings
from scheduler.model.jobs import KILL_SECONDS, STOP_SECONDS

_PULL_SECONDS = 10.0
_TICK_SECONDS, _RETRY_SECONDS, _SWEEP_SECONDS = 0.1, 1.0, 60.0
_STARTING_AT_ONCE = 2 * (os.cpu_count() or 1)
"""More supervisors would only slow each other down."""
_JOBS_PULLED_PER_SECOND = 200
"""Each pull lists all of the host's jobs, so one with many pulls less often."""


class Worker:
    """Pulls this host's jobs, and reconciles what runs here with them. Only its own ledger can stop a job."""

    def __init__(
        self, client: AsyncClient, settings: AgentSettings, registration: Registration, troubles: FailureLog
    ) -> None:
        self._client, self._settings, self._registration, self._troubles = client, settings, registration, troubles
        self._folder = settings.data / "jobs"
        self._folder.mkdir(exist_ok=True)
        self._recovery = Recovery(client, settings.name, self._folder)
        self._logs, self._self_test = KeptLogs(self._folder), SelfTest(settings, registration)
        self._runners: dict[str, JobRunner] = {}
        self._wanted: dict[str, Job] = {}
        self._spared: set[str] = set()
        """Jobs that the ledger has yet to book again, so that `_wanted` is wrong about them."""
        self._work = Work(version="")
        """The reply that `_wanted` is from."""
        self._receipts: dict[str, tuple[str, bool]] = {}
        """As saved, for the jobs that have a job runner, and whether the ledger had their claim."""
        self._ended_at: dict[str, float] = {}
        """When each job was seen through, for as long as `_wanted` may be older than that."""
        self._changed = asyncio.Event()
        self._tasks = Tasks()
        self._stopping: dict[str, float] = {}
        """Until when each job that is being stopped holds back all new ones. Then it holds only its own room."""
        self._starting: set[str] = set()
        self._untaken: set[str] = set()
        """Jobs whose folder could not be made, while the host is being tested."""
        self._room: dict[str, float] = {}
        """What the host has for jobs: its capacity, less other bookings. Read only while a job is slow to stop."""

    async def run(self) -> None:
        try:
            self._tasks.start(self._pull())
            await self._changed.wait()
            for folder in map(JobFolder, sorted(self._folder.iterdir())):
                if ticket := load(folder.ticket, JobClaim):
                    self._logs.add(ticket)
                    if not folder.reported.exists():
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
                self._work, self._spared = work, set(self._recovery.unbooked)
                self._ended_at = {key: at for key, at in self._ended_at.items() if at >= asked_at}
                self._room = {}  # Other bookings may have changed too.
                self._changed.set()
                self._recovery.close_receipts(work)
                for read in work.log_reads:
                    if read.id not in answered:
                        self._tasks.start(self._answer(read))
                answered = {read.id for read in work.log_reads}
                if any(
                    "stop_timeout" in each.job.run for key, each in self._runners.items() if key not in self._wanted
                ):
                    self._room = _room_for_jobs(await self._client.get_host(self._settings.name), work.jobs)
                    self._changed.set()
                await asyncio.sleep(min(len(work.jobs) / _JOBS_PULLED_PER_SECOND, _RETRY_SECONDS))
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
                if key not in self._stopping:
                    seconds = runner.stop_seconds
                    briefly = seconds if "service" in runner.job.run else min(seconds, STOP_SECONDS)
                    self._stopping[key] = now + briefly + KILL_SECONDS
                continue
            if key not in self._stopping:  # One that was moved away and back still has its old devices.
                runner.update(self._wanted[key])
            self._keep_receipt(runner)
        # The memory, ports and devices of a job that is stopping may be the very ones that another was given.
        holds_all = any(until > now for until in self._stopping.values())
        slow = [self._runners[key].job for key in self._stopping if not self._runners[key].folder.result.exists()]
        for key, runner in self._runners.items():
            if key in self._wanted and key not in self._spared:
                self._follow_resize(runner, holds_all, slow)
        if self._recovery.owes_room or holds_all:
            return
        for key, job in self._wanted.items():
            if len(self._starting) >= _STARTING_AT_ONCE:
                break
            is_new = key not in self._runners and key not in self._ended_at and key not in self._untaken
            if is_new and not job.held and not self._needs_room_of(job, slow):
                self._begin(job)

    def _follow_resize(self, runner: JobRunner, holds_all: bool, slow: list[Job]) -> None:
        """A job that grows waits for its room as a new one does."""
        cpu, memory = job_limits(runner.job)
        if (old := runner.limits) is None or (old.cpu, old.memory) == (cpu, memory):
            return
        grows = 0 < old.cpu < cpu or 0 < old.memory < memory
        if not (grows and (holds_all or self._needs_room_of(runner.job, slow))):
            runner.set_limits(self._limits(runner.job))

    def _needs_room_of(self, job: Job, stopping: list[Job]) -> bool:
        """Whether it needs what a stopping job holds, or follows one, whose checkpoint it may want."""
        if not stopping:
            return False
        for other in stopping:
            is_same_request = (other.tenant, other.request) == (job.tenant, job.request)
            if is_same_request or set(job.gpus) & set(other.gpus) or set(job.cells) & set(other.cells):
                return True
        used = _total([job, *(runner.job for key, runner in self._runners.items() if key != job.key)])
        return any(round(used[name] - self._room.get(name, 0), 3) > 0 for name in job.resources)

    def _begin(self, job: Job) -> None:
        try:
            runner = self._take(job)
        except OSError:
            self._untaken.add(job.key)
            self._tasks.start(self._test_host(job))
            raise
        for earlier in self._logs.add(runner.ticket):
            if job.run.get("gang") and earlier.stop.exists():  # A restored ledger would take it for the gang's end.
                earlier.receipt.unlink(missing_ok=True)
        self._starting.add(job.key)
        self._keep(runner)
        self._keep_receipt(runner)

    async def _test_host(self, job: Job) -> None:
        with self._troubles.outlasting("the self-test"):
            if fault := await self._self_test.host_fault(job):
                await report_host_fault(self._client, self._settings.name, job, job.attempt or new_attempt(), fault)
        await asyncio.sleep(_RETRY_SECONDS)
        self._untaken.discard(job.key)

    def _keep_receipt(self, runner: JobRunner) -> None:
        job = self._wanted[runner.ticket.job.key]
        state = job.receipt, bool(job.attempt)
        if self._receipts.get(job.key) != state and runner.folder.path.exists():
            self._recovery.keep_receipt(runner.folder, job, self._work)
            self._receipts[job.key] = state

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
        key, began = runner.ticket.job.key, time.monotonic()
        while True:
            pause = _RETRY_SECONDS
            with self._troubles.outlasting(runner.title, calls_cluster=False):
                if await runner.advance(partial(self._plan, runner), self._self_test.host_fault):
                    break
                pause = min(max((time.monotonic() - began) / 20, _TICK_SECONDS), _RETRY_SECONDS / 2)
            if key in self._starting and (pause == _RETRY_SECONDS or not runner.is_starting):
                self._starting.discard(key)
                self._changed.set()
            await asyncio.sleep(pause)
        del self._runners[key]
        self._receipts.pop(key, None)
        self._ended_at[key] = time.monotonic()
        if self._stopping.pop(key, None) or key in self._starting:
            self._starting.discard(key)
            self._changed.set()

    def _planner(self) -> JobPlanner:
        return JobPlanner(self._settings, self._registration.hardware, self._registration.engine)

    def _limits(self, job: Job) -> Limits:
        others = (runner.limits for key, runner in self._runners.items() if key != job.key and runner.limits)
        return self._planner().limits(job, others)

    def _plan(self, runner: JobRunner) -> JobPlan:
        return self._planner().plan(runner.job, runner.folder, runner.limits or Limits())

    async def _answer(self, read: LogRead) -> None:
        with self._troubles.outlasting("serving logs"):
            try:
                await self._client.send_log(self._settings.name, read, **self._logs.read(read)._asdict())
            except ApiError as error:
                if error.code != "not_found":  # The reader has gone.
                    raise

    async def _sweep(self) -> None:
        while True:
            with self._troubles.outlasting("removing old jobs", calls_cluster=False):
                self._logs.sweep({*self._runners, *self._wanted})
            await asyncio.sleep(_SWEEP_SECONDS)


def _total(jobs: Iterable[Job]) -> defaultdict[str, float]:
    total = defaultdict[str, float](float)
    for job in jobs:
        for name, amount in job.resources.items():
            total[name] += float(amount)
    return total


def _room_for_jobs(host: Host, jobs: Iterable[Job]) -> dict[str, float]:
    of_jobs = _total(jobs)
    return {
        name: float(amount) - max(float(host.used.get(name, 0)) - of_jobs[name], 0)
        for name, amount in host.capacity.items()
    }
