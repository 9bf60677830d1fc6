"""The job service: it dispatches jobs to workers that pull, and stores their reports."""

import asyncio
import hashlib
from typing import TypeVar

import msgspec

from coordinator import job_calls
from coordinator.commit.applier import Applier
from coordinator.commit.lifecycle import Lifecycle
from coordinator.context import CALL_SECONDS, Context
from coordinator.identity import Identities
from coordinator.job_calls import Assignment, JobInstance, JobReport, Pull, Reported, Work
from coordinator.jobs.controller import JobController
from coordinator.jobs.dependencies import DependencyController
from coordinator.jobs.logs import LOG_SECONDS, LogRelay
from coordinator.jobs.progress import hosts_by_index, job_instances, job_key, with_reports
from coordinator.jobs.recovery import Recovery, receipt_for
from coordinator.leader.state import LeaderState
from coordinator.moves.service import MoveService
from coordinator.policy.chain import Chain
from coordinator.profiles.learning import entitled
from coordinator.queue.service import Queue
from coordinator.units.reconciler import UnitReconciler
from ring.errors import Fault, Unavailable
from ring.link import Method
from ring.tasks import wait_at_most
from scheduler.model.errors import NotFound
from scheduler.model.jobs import RUNNING, JobStatus, run_terms
from scheduler.model.records import Identity
from scheduler.model.requests import Member, RequestRecord
from scheduler.model.restarts import gang_has_begun

Q = TypeVar("Q")
A = TypeVar("A")

HOLD_SECONDS = 15.0
"""How long workers get, after an outage, to tell of their jobs before any from before it begins."""
_RECENT_SECONDS = 600.0
"""A coordinator that takes over within this time of an outage gives them that long again."""


class JobDispatcher:
    """On the coordinator: answers the workers that pull. Nobody dials a worker."""

    def __init__(self, context: Context, leader: LeaderState, identities: Identities) -> None:
        self._context, self._leader, self._identities = context, leader, identities
        self._incarnation, self._held_until = "", 0.0
        self._pulling: dict[str, list[asyncio.Event]] = {}
        self._assignments: dict[str, dict[str, list[Assignment]]] = {}
        """By key and host, until the request changes. A host with many jobs pulls whenever one of them does."""
        self._logs = LogRelay(context, leader, self._wake)
        leader.requests.observers.append(self._observe)
        context.link.serve(job_calls.PULL, self._pull)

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
        now, requests = self._context.world.now(), self._leader.requests
        if identity.incarnation != self._incarnation:
            is_recent = self._context.clock.elapsed(identity.restored_at) < _RECENT_SECONDS
            self._incarnation, self._held_until = identity.incarnation, now + HOLD_SECONDS if is_recent else 0.0
            self._assignments.clear()
        elif 0 < self._held_until <= now:
            self._held_until = 0.0
            self._assignments.clear()
        assignments = []
        for key in requests.keys_on(host):
            by_host = self._assignments.setdefault(key, {})
            if host not in by_host and (cached := requests.get(key)):
                by_host[host] = _assignments(cached.record, host, identity, holding=now < self._held_until)
            assignments += by_host[host]
        assignments.sort(key=lambda each: each.uid)
        reads = self._logs.reads_of(host)
        version = hashlib.sha256(msgspec.msgpack.encode([identity.incarnation, assignments, reads])).hexdigest()[:16]
        return Work(version, identity.incarnation, self._context.world.wall_time(), assignments, reads)

    def _observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        self._assignments.pop(key, None)
        for record in (old, new) if self._pulling else ():
            if record and record.spec.executes:
                for host in record.hosts:
                    self._wake(host)

    def _wake(self, host: str) -> None:
        for news in self._pulling.get(host, ()):
            news.set()


_Waiting = tuple[JobReport, "asyncio.Future[Reported | Fault]"]


class JobReports:
    """On the coordinator: writes workers' reports. Those for one request share a transaction, rather than race."""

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


def _assignments(record: RequestRecord, host: str, identity: Identity, *, holding: bool) -> list[Assignment]:
    spec, by_member = record.spec, dict[int, list[JobInstance]]()
    is_broken = host in dict(record.broken_hosts)
    for instance in job_instances(record, host) if spec.executes else ():
        if instance.attempt or not is_broken:
            by_member.setdefault(instance.member, []).append(instance)
    receipt = receipt_for(record, host, identity) if by_member else b""
    return [
        Assignment(
            spec.tenant,
            spec.id,
            record.uid,
            spec.members[at],
            entitled(record, at),
            instances,
            receipt,
            held=holding and record.submitted_at < identity.restored_at,
            hosts=",".join(hosts_by_index(record, at)),
            awaits_peers=run_terms(spec.members[at].run).gang and not gang_has_begun(record, at),
            array_index=int(spec.id.rpartition("-")[2]) if spec.array else None,
        )
        for at, instances in by_member.items()
    ]


class Jobs:
    """Jobs and units, as any replica offers them. The coordinator answers the calls."""

    def __init__(
        self,
        context: Context,
        leader: LeaderState,
        lifecycle: Lifecycle,
        applier: Applier,
        chain: Chain,
        identities: Identities,
        moves: MoveService,
        queue: Queue,
    ) -> None:
        self._context = context
        self.controllers = {
            "units": UnitReconciler(context, leader, applier, chain, queue).run,
            "dependencies": DependencyController(context, leader, lifecycle, applier).run,
            "jobs": JobController(context, leader, lifecycle, moves).run,
        }
        JobDispatcher(context, leader, identities)
        Recovery(context, leader, applier, identities)
        JobReports(context, lifecycle)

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

    async def search_log(self, search: job_calls.LogSearch) -> job_calls.LogPage:
        return await self._ask(job_calls.SEARCH_LOG, search, LOG_SECONDS)

    async def answer_log(self, answer: job_calls.LogAnswer) -> None:
        await self._ask(job_calls.ANSWER_LOG, answer)

    async def _ask(self, method: Method[Q, A], question: Q, seconds: float = 0.0) -> A:
        link = self._context.link
        return await self._context.persist(
            lambda ring: link.call(ring.coordinator, method, question), CALL_SECONDS + seconds
        )
