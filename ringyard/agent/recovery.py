"""A worker's receipts, with which it tells a restored or restarted ledger of the jobs that it may have lost."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from ringyard import AsyncClient, Job, Work
from ringyard.agent.job_folder import JobFolder, JobResult, load, save
from ringyard.agent.job_runner import JobClaim
from ringyard.agent.programs import log
from scheduler.model.jobs import FAILED, RUNNING, STOPPED, SUCCEEDED


class _Receipt(Struct, frozen=True):
    incarnation: str
    """The last one of the ledger that has heard of the job."""
    text: str
    known_at: float | None = None
    """By this time, that incarnation had stored the job's claim and this placement, or the end of both."""
    closed: bool = False
    """The ledger no longer lists the job."""

    def is_news(self, complete_until: Mapping[str, float]) -> bool:
        return self.known_at is None or self.known_at >= complete_until.get(self.incarnation, 0.0)


class Recovery:
    def __init__(self, client: AsyncClient, host: str, jobs: Path) -> None:
        self._client, self._host, self._jobs = client, host, jobs
        self.incarnation = ""
        """The one that has been told of every job, be it in vain."""
        self.unbooked: dict[str, str] = {}
        """Jobs that the ledger has yet to find room for, by key, each with the cause."""
        self.owes_room = False
        """One of those runs, so what the ledger shows as free here is not."""
        self._open: set[str] = set()
        """The jobs whose receipts are not closed."""

    def keep_receipt(self, folder: JobFolder, job: Job, work: Work) -> None:
        save(folder.receipt, _Receipt(work.incarnation, job.receipt, work.as_of if job.attempt else None))
        self._open.add(job.key)

    def close_receipts(self, work: Work) -> None:
        """Note which jobs the ledger has finished with. It must have been told of all."""
        for key in self._open - {job.key for job in work.jobs} - self.unbooked.keys():
            self._open.remove(key)
            path = JobFolder(self._jobs / key).receipt
            with contextlib.suppress(OSError):  # A full disk must not keep the worker from stopping a job.
                if receipt := load(path, _Receipt):
                    save(path, _Receipt(work.incarnation, receipt.text, work.as_of, closed=True))

    async def tell(self, incarnation: str) -> bool:
        """Returns whether the ledger may have changed."""
        if incarnation == self.incarnation and not self.unbooked:
            return False
        paths = self._jobs.iterdir() if incarnation != self.incarnation else map(self._jobs.joinpath, self.unbooked)
        # Ends go first, as they free the room of the jobs that followed.
        folders = sorted(map(JobFolder, paths), key=lambda folder: not folder.result.exists())
        complete_until = (await self._client.get_identity(self._host)).complete_until
        unbooked, changed = {}, False
        for folder in folders:
            receipt, ticket = load(folder.receipt, _Receipt), load(folder.ticket, JobClaim)
            if receipt is None or ticket is None:
                continue
            if not receipt.closed:
                self._open.add(folder.path.name)
            if receipt.incarnation == incarnation or not receipt.is_news(complete_until):
                continue
            if reason := await self._tell_of(folder, ticket, receipt):
                unbooked[folder.path.name] = reason
            else:
                changed = True
                save(folder.receipt, _Receipt(incarnation, receipt.text))
                self._open.add(folder.path.name)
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
