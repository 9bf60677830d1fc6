"""The job service: it dispatches jobs to workers that pull, and stores their reports."""

import asyncio
import hashlib
from typing import TypeVar

import msgspec

from coordinator import job_calls
from coordinator.calls import Done
from coordinator.commit.applier import Applier
from coordinator.commit.lifecycle import Lifecycle
from coordinator.context import CALL_SECONDS, Context
from coordinator.identity import Identities
from coordinator.job_calls import (
    Assignment,
    JobInstance,
    JobReport,
    LogAnswer,
    LogPage,
    LogQuestion,
    LogRead,
    Pull,
    Reported,
    Work,
)
from coordinator.jobs.progress import job_instances, job_key, with_reports
from coordinator.jobs.recovery import Recovery, receipt_for
from coordinator.leader.state import LeaderState
from coordinator.policy.chain import Chain
from coordinator.profiles.learning import entitled
from coordinator.units.reconciler import UnitReconciler
from ring.errors import Fault, Unavailable
from ring.link import Method
from ring.tasks import wait_at_most
from scheduler.model.errors import Busy, NotFound, WorkerSilent
from scheduler.model.jobs import RUNNING, JobStatus
from scheduler.model.records import Identity
from scheduler.model.requests import Member, RequestRecord

LOG_SECONDS = 5.0
HOLD_SECONDS = 15.0
"""How long workers get, after a restore, to tell of their jobs before any from the backup begins."""
_READS_PER_HOST, _READS = 32, 256


class JobDispatcher:
    """On the leader: answers workers that pull, and passes their logs to readers. Nobody dials a worker."""

    def __init__(self, context: Context, leader: LeaderState, identities: Identities) -> None:
        self._context, self._leader, self._identities = context, leader, identities
        self._incarnation, self._held_until = "", 0.0
        self._pulling: dict[str, list[asyncio.Event]] = {}
        self._reads: dict[str, tuple[str, LogRead, asyncio.Future[LogPage]]] = {}
        leader.requests.observers.append(self._observe)
        context.link.serve(job_calls.PULL, self._pull)
        context.link.serve(job_calls.READ_LOG, self._read_log)
        context.link.serve(job_calls.ANSWER_LOG, self._answer_log)

    async def _pull(self, pull: Pull) -> Work:
        deadline = self._context.world.now() + pull.seconds
        self._pulling.setdefault(pull.host, []).append(news := asyncio.Event())
        try:
            while True:
                await self._leader.catch_up()
                identity = self._context.shard.slice.rules.identity
                if identity is None:
                    await self._identities.read()
                    continue
                news.clear()
                work, left = self._work(pull.host, identity), deadline - self._context.world.now()
                if work.version != pull.after or left <= 0:
                    return work
                await wait_at_most(news, left)
                if not news.is_set():
                    return work
        finally:
            self._pulling[pull.host].remove(news)
            if not self._pulling[pull.host]:
                del self._pulling[pull.host]

    def _work(self, host: str, identity: Identity) -> Work:
        now = self._context.world.now()
        if identity.incarnation != self._incarnation:
            self._incarnation, self._held_until = identity.incarnation, now + HOLD_SECONDS
        assignments = []
        for record, _ in sorted(self._leader.requests.on_host(host), key=lambda filed: filed.record.uid):
            spec, by_member = record.spec, dict[int, list[JobInstance]]()
            for instance in job_instances(record, host) if spec.executes else ():
                by_member.setdefault(instance.member, []).append(instance)
            if not by_member:
                continue
            receipt = receipt_for(record, host, identity)
            held = now < self._held_until and record.submitted_at < identity.restored_at
            for at, instances in by_member.items():
                limits = entitled(record, at)
                assignments.append(Assignment(spec.tenant, spec.id, spec.members[at], limits, instances, receipt, held))
        reads = self._reads_of(host)
        version = hashlib.sha256(msgspec.msgpack.encode([identity.incarnation, assignments, reads])).hexdigest()[:16]
        return Work(version, identity.incarnation, assignments, reads)

    def _reads_of(self, host: str) -> list[LogRead]:
        return [read for at, read, _ in self._reads.values() if at == host]

    def _observe(self, _key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        for record in (old, new) if self._pulling else ():
            if record and record.spec.executes:
                for host in record.hosts:
                    self._wake(host)

    def _wake(self, host: str) -> None:
        for news in self._pulling.get(host, ()):
            news.set()

    async def _read_log(self, question: LogQuestion) -> LogPage:
        if len(self._reads) >= _READS or len(self._reads_of(question.host)) >= _READS_PER_HOST:
            raise Busy("too many logs are being read at once")
        read = LogRead(self._context.world.token(), question.job, question.offset)
        page: asyncio.Future[LogPage] = asyncio.get_running_loop().create_future()
        self._reads[read.id] = question.host, read, page
        self._wake(question.host)
        try:
            async with asyncio.timeout(LOG_SECONDS):
                return await page
        except TimeoutError:
            raise WorkerSilent(f"the log is on the host {question.host}, whose worker does not answer") from None
        finally:
            del self._reads[read.id]

    async def _answer_log(self, answer: LogAnswer) -> Done:
        if answer.id not in self._reads or self._reads[answer.id][0] != answer.host:
            raise NotFound(f"nobody waits for this log of the host {answer.host}")
        if not (page := self._reads[answer.id][2]).done():
            page.set_result(answer.page)
        return Done()


_Waiting = tuple[JobReport, "asyncio.Future[Reported | Fault]"]


class JobReports:
    """On the leader: stores workers' reports. Those for one request share a transaction, so they cannot race."""

    def __init__(self, context: Context, lifecycle: Lifecycle) -> None:
        self._context, self._lifecycle = context, lifecycle
        self._waiting: dict[str, list[_Waiting]] = {}
        context.link.serve(job_calls.REPORT, self._report)

    async def _report(self, report: JobReport) -> Reported:
        if report.request not in self._waiting:
            self._waiting[report.request] = []
            self._context.tasks.start(self._write_all(report.request))
        answer: asyncio.Future[Reported | Fault] = asyncio.get_running_loop().create_future()
        self._waiting[report.request].append((report, answer))
        if isinstance(outcome := await answer, Fault):
            raise outcome
        return outcome

    async def _write_all(self, key: str) -> None:
        try:
            while batch := self._waiting[key]:
                self._waiting[key] = []
                try:
                    outcomes = await self._write(key, [report for report, _ in batch])
                except NotFound:  # In the words for another host's job, so that a worker learns nothing of requests.
                    outcomes = [NotFound(f"the host {report.host} has no such job") for report, _ in batch]
                except Fault as fault:
                    outcomes = [Unavailable(fault.detail)] * len(batch)
                for (_, answer), outcome in zip(batch, outcomes, strict=True):
                    if not answer.done():
                        answer.set_result(outcome)
        finally:
            del self._waiting[key]

    async def _write(self, key: str, reports: list[JobReport]) -> list[Reported | Fault]:
        outcomes: list[JobStatus | Fault] = []

        def change(record: RequestRecord) -> RequestRecord:
            if not record.spec.executes:
                raise NotFound
            changed, outcomes[:] = with_reports(record, reports, self._context.world.wall_time())
            return changed

        record = await self._lifecycle.amend(key, None, change)
        members = (record.asked or record.spec).members
        return [each if isinstance(each, Fault) else Reported(members[each.member]) for each in outcomes]


Q = TypeVar("Q")
A = TypeVar("A")


class Jobs:
    """The entry point for calls about jobs and units. Any replica takes them, and the leader answers."""

    def __init__(
        self,
        context: Context,
        leader: LeaderState,
        lifecycle: Lifecycle,
        applier: Applier,
        chain: Chain,
        identities: Identities,
    ) -> None:
        self._context = context
        self._reconciler = UnitReconciler(context, leader, applier, chain)
        JobDispatcher(context, leader, identities)
        Recovery(context, leader, applier, identities)
        JobReports(context, lifecycle)

    async def run(self) -> None:
        await self._reconciler.run()

    async def pull(self, host: str, after: str, seconds: float) -> job_calls.Work:
        """A host's work, as soon as its version is not `after`, or else after `seconds`."""
        return await self._ask(job_calls.PULL, job_calls.Pull(host, after, seconds), seconds)

    async def report(self, report: job_calls.JobReport) -> Member:
        """Returns the job's member."""
        return (await self._ask(job_calls.REPORT, report)).member

    async def recover(self, recalled: job_calls.Recalled) -> job_calls.Recovered:
        return await self._ask(job_calls.RECOVER, recalled)

    async def read_log(self, record: RequestRecord, member: int, index: int, offset: int) -> job_calls.LogPage:
        status = next((each for each in record.jobs if (each.member, each.index) == (member, index)), None)
        if status is None:
            return job_calls.LogPage("", offset, offset, ended=bool(record.ended_at))
        question = job_calls.LogQuestion(status.host, job_key(record, member, index, status.host), offset)
        page = await self._ask(job_calls.READ_LOG, question, LOG_SECONDS)
        # A reader who is told of the end finds the exit status in the request.
        ended = page.ended and (status.state != RUNNING or bool(record.ended_at))
        return job_calls.LogPage(page.text, page.offset, page.next, ended)

    async def answer_log(self, answer: job_calls.LogAnswer) -> None:
        await self._ask(job_calls.ANSWER_LOG, answer)

    async def _ask(self, method: Method[Q, A], question: Q, seconds: float = 0.0) -> A:
        link = self._context.link
        return await self._context.persist(
            lambda ring: link.call(ring.coordinator, method, question), CALL_SECONDS + seconds
        )
