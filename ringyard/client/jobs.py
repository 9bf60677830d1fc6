"""The client's calls for jobs: reading a log, and all that an agent and its worker need."""

from collections.abc import Mapping, Sequence
from typing import Any

from ringyard.client.core import AsyncCore
from ringyard.client.job_replies import Job, LogPage, LogRead, Recovered, Work
from ringyard.client.replies import Request, read_reply
from ringyard.client.threads import BlockingCore, blocking


class AsyncJobCalls(AsyncCore):
    async def read_log(
        self,
        request: Request | str,
        /,
        *,
        member: str | None = None,
        index: int = 0,
        offset: int = 0,
        tenant: str | None = None,
    ) -> LogPage:
        """A page of one job's output, from a byte offset."""
        id, tenant = (request, tenant) if isinstance(request, str) else (request.id, request.tenant)
        query = {"tenant": tenant, "member": member, "index": index, "offset": offset}
        return await self._fetch(LogPage, "GET", "requests", id, "log", query=query)

    async def put_host(self, name: str, host: Mapping[str, Any], /, *, if_revision: str | None = None) -> None:
        """Create one host, or describe it anew.

        With `if_revision`, only if that is still its `revision`; "none" stands for a host that does not exist.
        Otherwise the error's code is `changed`.
        """
        (await self._transport.call("PUT", "hosts", name, query={"if_revision": if_revision}, body=host)).unwrap()

    async def pull_jobs(self, host: str, /, *, after: str | None = None, wait: float = 0) -> Work:
        """A host's work. While its version is `after`, the answer is held back for up to `wait` seconds."""
        query = {"after": after, "wait": f"{wait:f}s"}
        answer = await self._transport.call("GET", "hosts", host, "jobs", query=query, held_seconds=wait)
        return read_reply(Work, answer.unwrap())

    async def report_job(
        self,
        host: str,
        job: Job,
        /,
        *,
        attempt: str,
        state: str = "running",
        exit_status: int | None = None,
        detail: str = "",
        samples: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Claim a job before starting it, or say that it has `succeeded` or `failed`, which frees its room."""
        body = {"tenant": job.tenant, "request": job.request, "attempt": attempt, "state": state}
        outcome = {"exit_status": exit_status, "detail": detail, "samples": samples}
        (await self._transport.call("PUT", "hosts", host, "jobs", job.key, body=body | outcome)).unwrap()

    async def recover_job(
        self,
        host: str,
        job: Job,
        /,
        *,
        receipt: str,
        attempt: str,
        state: str = "running",
        exit_status: int | None = None,
        detail: str = "",
    ) -> Recovered:
        """Tell a restored ledger of a job from before the restore. Its `state` may also be `stopped`."""
        body = {"receipt": receipt, "attempt": attempt, "state": state, "exit_status": exit_status, "detail": detail}
        answer = await self._transport.call("PUT", "hosts", host, "jobs", job.key, "recovery", body=body)
        return read_reply(Recovered, answer.unwrap())

    async def send_log(self, host: str, read: LogRead, /, *, text: str, offset: int, next: int, ended: bool) -> None:
        """Answer one of the `log_reads` in a host's work."""
        body = {"text": text, "offset": offset, "next": next, "ended": ended}
        (await self._transport.call("PUT", "hosts", host, "log-reads", read.id, body=body)).unwrap()


class JobCalls(BlockingCore):
    read_log = blocking(AsyncJobCalls.read_log)
    put_host = blocking(AsyncJobCalls.put_host)
    pull_jobs = blocking(AsyncJobCalls.pull_jobs)
    report_job = blocking(AsyncJobCalls.report_job)
    recover_job = blocking(AsyncJobCalls.recover_job)
    send_log = blocking(AsyncJobCalls.send_log)
