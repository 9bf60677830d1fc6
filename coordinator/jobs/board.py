"""On the coordinator: answer workers that pull, and pass logs from them to readers. Nobody dials a worker."""

import asyncio
import hashlib

import msgspec

from coordinator.backup.identity import Identities
from coordinator.calls import Done
from coordinator.context import Context
from coordinator.jobs import calls
from coordinator.jobs.calls import Assignment, LogAnswer, LogPage, LogQuestion, LogRead, Pull, Seat, Work
from coordinator.jobs.progress import seats_of
from coordinator.jobs.receipts import receipt_for
from coordinator.office.service import Office
from coordinator.profiles.sizing import entitled
from ring.tasks import wait_at_most
from scheduler.errors import Busy, NotFound, WorkerSilent
from scheduler.records import Identity
from scheduler.requests import RequestRecord

LOG_SECONDS = 5.0
HOLD_SECONDS = 15.0
"""How long workers get, after a restore, to tell of their jobs before any from the backup begins."""
_READS_PER_HOST, _READS = 32, 256


class Board:
    def __init__(self, context: Context, office: Office, identities: Identities) -> None:
        self._context, self._office, self._identities = context, office, identities
        self._incarnation, self._held_until = "", 0.0
        self._pulling: dict[str, list[asyncio.Event]] = {}
        self._reads: dict[str, tuple[str, LogRead, asyncio.Future[LogPage]]] = {}
        office.roster.observers.append(self._observe)
        context.link.serve(calls.PULL, self._pull)
        context.link.serve(calls.READ_LOG, self._read_log)
        context.link.serve(calls.ANSWER_LOG, self._answer_log)

    async def _pull(self, pull: Pull) -> Work:
        deadline = self._context.world.now() + pull.seconds
        self._pulling.setdefault(pull.host, []).append(news := asyncio.Event())
        try:
            while True:
                await self._office.catch_up()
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
        for record, _ in sorted(self._office.roster.on_host(host), key=lambda filed: filed.record.uid):
            spec, by_member = record.spec, dict[int, list[Seat]]()
            for seat in seats_of(record, host) if spec.executes else ():
                by_member.setdefault(seat.member, []).append(seat)
            if not by_member:
                continue
            receipt = receipt_for(record, host, identity)
            held = now < self._held_until and record.submitted_at < identity.restored_at
            for at, seats in by_member.items():
                limits = entitled(record, at)
                assignments.append(Assignment(spec.tenant, spec.id, spec.members[at], limits, seats, receipt, held))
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
