"""On the coordinator: write workers' reports. Those for one request share a transaction, rather than race."""

import asyncio

from coordinator.context import Context
from coordinator.jobs import calls
from coordinator.jobs.calls import Report, Reported
from coordinator.jobs.progress import with_reports
from coordinator.lifecycle import Lifecycle
from ring.errors import Fault, Unavailable
from scheduler.errors import NotFound
from scheduler.jobs import JobStatus
from scheduler.requests import RequestRecord

_Waiting = tuple[Report, "asyncio.Future[Reported | Fault]"]


class Reports:
    def __init__(self, context: Context, lifecycle: Lifecycle) -> None:
        self._context, self._lifecycle = context, lifecycle
        self._waiting: dict[str, list[_Waiting]] = {}
        context.link.serve(calls.REPORT, self._report)

    async def _report(self, report: Report) -> Reported:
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

    async def _write(self, key: str, reports: list[Report]) -> list[Reported | Fault]:
        outcomes: list[JobStatus | Fault] = []

        def change(record: RequestRecord) -> RequestRecord:
            if not record.spec.executes:
                raise NotFound
            changed, outcomes[:] = with_reports(record, reports, self._context.world.wall_time())
            return changed

        record = await self._lifecycle.amend(key, None, change)
        members = (record.asked or record.spec).members
        return [each if isinstance(each, Fault) else Reported(members[each.member]) for each in outcomes]
