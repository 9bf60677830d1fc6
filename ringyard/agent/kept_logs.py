"""The logs that a worker keeps: finding one by its request, reading it, and removing old jobs' folders."""

import time
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from ringyard import LogRead
from ringyard.agent.job_folder import JobFolder
from ringyard.agent.job_runner import JobClaim
from scheduler.model.jobs import LOG_PAGE_BYTES, log_name

KEPT_SECONDS, MOST_KEPT, KEPT_LOG_BYTES = 86_400.0, 2_000, 2 * 2**30


class _Run(NamedTuple):
    taken_at: float
    member: str
    retries: int


class Page(NamedTuple):
    text: str
    offset: int
    next: int
    ended: bool
    started_at: float | None = None


class KeptLogs:
    def __init__(self, jobs: Path) -> None:
        self._jobs = jobs
        self._runs: dict[tuple[str, int], dict[str, _Run]] = {}
        """By log name and index, and then by the job's key."""

    def add(self, ticket: JobClaim) -> list[JobFolder]:
        """Returns the folders of the instance's other runs."""
        job = ticket.job
        runs = self._runs.setdefault((log_name(job.tenant, job.request), job.index), {})
        runs[job.key] = _Run(ticket.taken_at or 1.0, job.member, job.retries)
        return [JobFolder(self._jobs / key) for key, run in runs.items() if key != job.key and run.member == job.member]

    def read(self, read: LogRead) -> Page:
        if read.job:
            return self._page(read.job, read.offset)
        found = [
            (run.taken_at, key)
            for key, run in self._runs.get((read.log_name, read.index), {}).items()
            if read.member in (None, run.member) and read.attempt in (None, run.retries) and self._has_begun(key)
        ]
        if not found:
            return Page("", read.offset, read.offset, ended=True)
        taken_at, key = max(found)
        return self._page(key, read.offset)._replace(started_at=taken_at)

    def sweep(self, in_use: Container[str]) -> None:
        paths = (path for path in self._jobs.iterdir() if path.name not in in_use)
        log_bytes, removed = 0, set()
        for number, (at, path) in enumerate(sorted(((p.stat().st_mtime, p) for p in paths), reverse=True)):
            log_bytes += JobFolder(path).log_bytes()
            if number >= MOST_KEPT or log_bytes > KEPT_LOG_BYTES or at < time.time() - KEPT_SECONDS:
                JobFolder(path).remove()
                removed.add(path.name)
        left = ((name, {key: runs[key] for key in runs.keys() - removed}) for name, runs in self._runs.items())
        self._runs = {name: runs for name, runs in left if runs}

    def _has_begun(self, key: str) -> bool:
        folder = JobFolder(self._jobs / key)
        return folder.started.exists() or folder.log_bytes() > 0

    def _page(self, key: str, offset: int) -> Page:
        folder = JobFolder(self._jobs / key)
        ended = not folder.ticket.exists() or folder.result.exists()  # Before the read, so that no line is missed.
        return Page(*folder.read_log(offset, LOG_PAGE_BYTES, ended=ended), ended)
