"""Pull this host's jobs, and bring what runs here in line with them. Only its own ledger can stop one."""

import asyncio
import time
from functools import partial

from ring.tasks import Tasks, wait_at_most
from ringyard import ApiError, AsyncClient, Job, LogRead, Work
from ringyard.agent.job_folder import JobFolder, load
from ringyard.agent.job_plan import Limits, Plan, Result
from ringyard.agent.keeper import Keeper, Ticket
from ringyard.agent.planning import Planner, allowance
from ringyard.agent.recovery import Recovery, keep_receipt
from ringyard.agent.registration import Registration
from ringyard.agent.settings import AgentSettings
from ringyard.agent.troubles import Troubles
from scheduler.jobs import LOG_PAGE_BYTES

KEPT_SECONDS, MOST_KEPT, KEPT_LOG_BYTES = 86_400.0, 2_000, 2 * 2**30

_PULL_SECONDS = 10.0
_TICK_SECONDS, _RETRY_SECONDS, _SWEEP_SECONDS = 0.1, 1.0, 60.0
_KILL_SECONDS = 5.0


class Worker:
    def __init__(
        self, client: AsyncClient, settings: AgentSettings, registration: Registration, troubles: Troubles
    ) -> None:
        self._client, self._settings, self._registration, self._troubles = client, settings, registration, troubles
        self._folder = settings.data / "jobs"
        self._folder.mkdir(exist_ok=True)
        self._recovery = Recovery(client, settings.name, self._folder)
        self._keepers: dict[str, Keeper] = {}
        self._wanted: dict[str, Job] = {}
        self._spared: set[str] = set()
        """Jobs that the ledger has yet to book again, so that `_wanted` is wrong about them."""
        self._incarnation = ""
        """Of the ledger that `_wanted` is from."""
        self._receipts: dict[str, str] = {}
        """As saved, for the jobs that have a keeper."""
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
                if not folder.reported.exists() and (ticket := load(folder.ticket, Ticket)):
                    self._keep(Keeper(self._client, self._settings.name, folder, ticket))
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
                    self._wanted = {key: job for key, job in self._wanted.items() if key in self._keepers}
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
        for key, keeper in self._keepers.items():
            if key in self._spared:
                continue
            if key not in self._wanted:
                keeper.stop()
                self._making_way.setdefault(key, now + keeper.stop_seconds + _KILL_SECONDS)
                continue
            self._keep_receipt(keeper)
            if keeper.limits and (keeper.limits.cpu, keeper.limits.memory) != allowance(self._wanted[key]):
                keeper.set_limits(self._limits(self._wanted[key]))
        if self._recovery.owes_room or any(until > now for until in self._making_way.values()):
            return  # Their memory and devices may be the very ones that a new job was given.
        for key, job in self._wanted.items():
            if key not in self._keepers and key not in self._ended_at and not job.held:
                self._keep(keeper := self._take(job))
                self._keep_receipt(keeper)

    def _keep_receipt(self, keeper: Keeper) -> None:
        job = self._wanted[keeper.ticket.job.key]
        if self._receipts.get(job.key) != job.receipt and keeper.folder.path.exists():
            keep_receipt(keeper.folder, job, self._incarnation)
            self._receipts[job.key] = job.receipt

    def _take(self, job: Job) -> Keeper:
        """The cluster can forget a job's end, in a restore or when a global unit's host comes back."""
        folder = JobFolder(self._folder / job.key)
        ticket, result = load(folder.ticket, Ticket), load(folder.result, Result)
        if ticket and result and not result.stopped and (job.attempt or "service" not in job.run):
            return Keeper(self._client, self._settings.name, folder, ticket)  # It only tells of that end again.
        # One that was moved away and back goes on under its attempt.
        keeper = Keeper.begin(self._client, self._settings.name, folder, job, ticket.attempt if ticket else "")
        keeper.set_limits(self._limits(job))
        return keeper

    def _keep(self, keeper: Keeper) -> None:
        self._keepers[keeper.ticket.job.key] = keeper
        self._tasks.start(self._follow(keeper))

    async def _follow(self, keeper: Keeper) -> None:
        key, done = keeper.ticket.job.key, False
        while not done:
            pause = _RETRY_SECONDS
            with self._troubles.outlasting(keeper.title, calls_cluster=False):
                done, pause = await keeper.advance(partial(self._plan, keeper)), _TICK_SECONDS
            await asyncio.sleep(pause)
        del self._keepers[key]
        self._receipts.pop(key, None)
        self._ended_at[key] = time.monotonic()
        if self._making_way.pop(key, None):
            self._changed.set()

    def _planner(self) -> Planner:
        return Planner(self._settings, self._registration.hardware, self._registration.engine)

    def _limits(self, job: Job) -> Limits:
        others = (keeper.limits for key, keeper in self._keepers.items() if key != job.key and keeper.limits)
        return self._planner().limits(job, others)

    def _plan(self, keeper: Keeper) -> Plan:
        return self._planner().plan(keeper.ticket.job, keeper.folder, keeper.limits or Limits())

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
                paths = (path for path in self._folder.iterdir() if path.name not in (*self._keepers, *self._wanted))
                log_bytes = 0
                for number, (at, path) in enumerate(sorted(((p.stat().st_mtime, p) for p in paths), reverse=True)):
                    log_bytes += JobFolder(path).log_bytes()
                    if number >= MOST_KEPT or log_bytes > KEPT_LOG_BYTES or at < time.time() - KEPT_SECONDS:
                        JobFolder(path).remove()
            await asyncio.sleep(_SWEEP_SECONDS)
