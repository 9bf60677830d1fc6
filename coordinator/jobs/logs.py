"""The log relay: passes logs from workers to readers. A read waits in a host's work until its worker answers.

The record of a request names the job of each instance. The log of an earlier attempt, or of a request that was
released, is asked for by the request's name instead, and each worker answers with the latest that it keeps.
"""

import asyncio
from collections.abc import Callable, Sequence

from coordinator import job_calls
from coordinator.calls import Done
from coordinator.context import Context
from coordinator.job_calls import LogAnswer, LogPage, LogQuestion, LogRead, LogSearch
from coordinator.leader.state import LeaderState
from scheduler.model.errors import Busy, NotFound, WorkerSilent
from scheduler.model.hosts import LOST
from scheduler.model.jobs import WORKER_LABEL, log_name
from scheduler.model.requests import RequestRecord, request_key

LOG_SECONDS = 5.0
_READS_PER_HOST, _READS = 32, 256
_SEARCHES_OF_ALL = 2
_RELEASES_REMEMBERED = 10_000


class LogRelay:
    def __init__(self, context: Context, leader: LeaderState, wake: Callable[[str], None]) -> None:
        self._context, self._leader, self._wake = context, leader, wake
        self._reads: dict[str, dict[str, tuple[LogRead, asyncio.Future[LogPage]]]] = {}
        """By host, and then by id."""
        self._open = self._searches_of_all = 0
        self._last_hosts: dict[str, dict[int, list[str]]] = {}
        """By a released request's key and an index: where that ran. It only spares asking every worker."""
        leader.requests.observers.append(self._observe)
        context.link.serve(job_calls.READ_LOG, self._read)
        context.link.serve(job_calls.SEARCH_LOG, self._search)
        context.link.serve(job_calls.ANSWER_LOG, self._answer)

    def reads_of(self, host: str) -> list[LogRead]:
        return [read for read, _ in self._reads.get(host, {}).values()]

    def _observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        if old and old.spec.executes and new is None:
            self._last_hosts.pop(key, None)
            for job in old.jobs:
                self._remember(key, job.index, job.host)

    def _remember(self, key: str, index: int, host: str) -> None:
        if host not in (hosts := self._last_hosts.setdefault(key, {}).setdefault(index, [])):
            hosts.append(host)
        if len(self._last_hosts) > _RELEASES_REMEMBERED:
            del self._last_hosts[next(iter(self._last_hosts))]

    async def _read(self, question: LogQuestion) -> LogPage:
        read = LogRead(self._context.world.token(), question.job, question.offset)
        if not (pages := await self._ask([question.host], read)):
            raise _silent(question.host)
        return pages[question.host]

    async def _search(self, search: LogSearch) -> LogPage:
        key, name = request_key(search.tenant, search.id), log_name(search.tenant, search.id)
        read = LogRead(
            self._context.world.token(), "", search.offset, name, search.member, search.index, search.attempt
        )
        await self._leader.catch_up()
        if hosts := search.hosts or self._last_hosts.get(key, {}).get(search.index):
            pages = await self._ask(hosts, read)
            if not pages:
                raise _silent(hosts[0])
        else:
            pages = await self._ask_every_worker(read)
        if not (found := {host: page.started_at for host, page in pages.items() if page.started_at}):
            subject = f"attempt {search.attempt} of {search.id}" if search.hosts else "one"
            absence = "" if search.hosts else f"tenant {search.tenant} has no request {search.id}, and "
            raise NotFound(f"{absence}no worker that answers keeps the log of {subject}")
        latest = max(found, key=found.__getitem__)
        if not search.hosts and search.attempt is None:
            self._remember(key, search.index, latest)
        return pages[latest]

    async def _ask_every_worker(self, read: LogRead) -> dict[str, LogPage]:
        if self._searches_of_all >= _SEARCHES_OF_ALL:
            raise Busy("too many logs of released jobs are being looked for at once")
        self._searches_of_all += 1
        try:
            async with self._leader.snapshot(fresh=False) as snapshot:
                hosts = snapshot.table.hosts.items() if WORKER_LABEL in snapshot.table.labels.columns else ()
                workers = [
                    name for name, host in hosts if WORKER_LABEL in host.spec.labels and host.record.state != LOST
                ]
            return await self._ask(workers, read) if workers else {}
        finally:
            self._searches_of_all -= 1

    async def _ask(self, hosts: Sequence[str], read: LogRead) -> dict[str, LogPage]:
        """The answers that came in time, by host."""
        if self._open >= _READS or any(len(self._reads.get(host, ())) >= _READS_PER_HOST for host in hosts):
            raise Busy("too many logs are being read at once")
        loop = asyncio.get_running_loop()
        pages: dict[str, asyncio.Future[LogPage]] = {host: loop.create_future() for host in hosts}
        self._open += 1
        for host, page in pages.items():
            self._reads.setdefault(host, {})[read.id] = read, page
            self._wake(host)
        try:
            await asyncio.wait(pages.values(), timeout=LOG_SECONDS)
            return {host: page.result() for host, page in pages.items() if page.done()}
        finally:
            self._open -= 1
            for host in pages:
                del self._reads[host][read.id]
                if not self._reads[host]:
                    del self._reads[host]

    async def _answer(self, answer: LogAnswer) -> Done:
        if answer.id not in self._reads.get(answer.host, ()):
            raise NotFound(f"nobody waits for this log of the host {answer.host}")
        if not (page := self._reads[answer.host][answer.id][1]).done():
            page.set_result(answer.page)
        return Done()


def _silent(host: str) -> WorkerSilent:
    return WorkerSilent(f"the log is on the host {host}, whose worker does not answer")
