"""Logs in the Standard Workload Format of the Parallel Workloads Archive: a job a line, in 18 numbers."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ringyard.inventory.text import read_text, source_name
from scheduler.model.errors import Invalid
from scheduler.model.names import shown

_FIELDS = 18
_NUMBER = re.compile(r"[-+]?[0-9]{1,10}(\.[0-9]*)?")
_SIZE_HEADER = re.compile(r";\s*(MaxProcs|MaxNodes)\s*:\s*([0-9]{1,9})\b", re.IGNORECASE)
_SUBMITTED, _RUN, _ALLOCATED, _REQUESTED, _ESTIMATE, _STATUS, _USER = 2, 4, 5, 8, 9, 11, 12
_NAMES = {
    _SUBMITTED: "submit time",
    _RUN: "run time",
    _ALLOCATED: "allocated processors",
    _REQUESTED: "requested processors",
    _ESTIMATE: "requested time",
    _STATUS: "status",
    _USER: "user",
}
_PIECES = (2, 3, 4)
"""Statuses of the pieces of a job that was swapped out. The whole job has a line of its own."""


class Job(NamedTuple):
    submitted_at: float
    run_seconds: float
    processors: int
    estimate_seconds: float | None
    user: int
    is_piece: bool = False


@dataclass(frozen=True)
class Log:
    processors: int
    jobs: list[Job]
    """In the order of submission."""
    notes: list[str]
    """How the file was understood."""

    def at_load(self, load: float) -> "Log":
        """With the same jobs arriving so many times as fast."""
        return replace(self, jobs=[job._replace(submitted_at=job.submitted_at / load) for job in self.jobs])


def read_swf(path: Path, processors: int | None = None) -> Log:
    """`processors` takes the place of the machine's size in the header."""
    source, sizes, jobs = source_name(path), dict[str, int](), list[Job]()
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if size := _SIZE_HEADER.match(line.strip()):
            sizes[size[1].lower()] = int(size[2])
        if words := line.partition(";")[0].split():
            jobs.append(_job(words, f"{source}, line {number}"))
    if not jobs:
        raise Invalid(f"{source}: has no jobs; a job is a line of {_FIELDS} numbers with spaces between them")
    processors = processors or sizes.get("maxprocs") or sizes.get("maxnodes")
    if not processors:
        raise Invalid(f"{source}: has no header line such as '; MaxProcs: 128'; add one, or give --processors")
    whole = [job for job in jobs if not job.is_piece]
    ran = [job for job in whole if job.submitted_at >= 0 and job.run_seconds > 0 and job.processors > 0]
    kept = [job for job in ran if job.processors <= processors]
    if not kept:
        raise Invalid(f"{source}: none of its {len(jobs):,} jobs both ran and fits {processors:,} processors")
    cut = [job._replace(run_seconds=min(job.run_seconds, job.estimate_seconds or job.run_seconds)) for job in kept]
    counts = {
        "Left out as pieces of jobs that were swapped out": len(jobs) - len(whole),
        "Left out for lack of a submit time, a run time or processors": len(whole) - len(ran),
        "Left out as larger than the machine": len(ran) - len(kept),
        "Ended at the requested time, which they overran": sum(old != new for old, new in zip(kept, cut, strict=True)),
        "Without a requested time, and so with no duration": sum(job.estimate_seconds is None for job in kept),
    }
    notes = [f"{what}: {count:,}." for what, count in counts.items() if count]
    return Log(processors, sorted(cut, key=lambda job: job.submitted_at), notes)


def _job(words: list[str], place: str) -> Job:
    if len(words) != _FIELDS:
        raise Invalid(f"{place}: has {len(words)} of a job's {_FIELDS} fields; a comment starts with a semicolon")
    for field, name in _NAMES.items():
        if not _NUMBER.fullmatch(words[field - 1]):
            raise Invalid(f"{place}, field {field} ({name}): {shown(words[field - 1])} is not a number; -1 is unknown")
    values = {field: float(words[field - 1]) for field in _NAMES}
    field = _REQUESTED if values[_REQUESTED] > 0 else _ALLOCATED
    if not values[field].is_integer():
        raise Invalid(f"{place}, field {field} ({_NAMES[field]}): {shown(words[field - 1])} is not a whole number")
    estimate = values[_ESTIMATE] if values[_ESTIMATE] > 0 else None
    is_piece = values[_STATUS] in _PIECES
    return Job(values[_SUBMITTED], values[_RUN], int(values[field]), estimate, int(values[_USER]), is_piece)
