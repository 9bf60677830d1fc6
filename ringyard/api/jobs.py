"""The API of jobs: what a member runs, the calls of workers, and logs."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ringyard.api.decoding import Body
from ringyard.api.endpoints import TENANT, WAIT, Parameter, Section, Takes
from ringyard.api.fields import DurationOrNone, Key, Name, Refused, bounded, like
from ringyard.api.profiles import SampleBody
from ringyard.api.replies import Document, NoContent, Nullable, Numbers, Omitted, Time, so_far
from ringyard.api.roles import Access
from scheduler.model import jobs

_FEW = bounded(maxItems=jobs.RULES_IN_UNIT)
_Offset = Annotated[int, Meta(ge=0, le=2**53)]
_Attempt = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9-]{1,32}\Z")]
_ExitStatus = Annotated[int, Meta(ge=0, le=255)]
Run = Annotated[dict[str, Any], like("RunBody")]


class FileBody(Body, omit_defaults=True):
    """A file that is not plain text, or is a program. Give `text` or `base64`."""

    text: str | None = None
    base64: bytes | None = None
    executable: bool = False


class RunBody(Body, omit_defaults=True):
    """What a worker runs for each instance."""

    command: list[str] | Refused | None = None
    """A program and its arguments, which pass through no shell. In a container it replaces the entry point."""
    args: list[str] | None = None
    """Arguments for a container's own entry point."""
    shell: str | None = None
    image: Key | None = None
    dockerfile: str | None = None
    """Its text."""
    service: dict[str, list[str]] | None = None
    """The [Service] section of a unit file."""
    env: dict[str, Annotated[Any, bounded(type="string")]] = {}
    workdir: Annotated[str, bounded(pattern="^/")] | None = None
    retries: Annotated[int, Meta(ge=0, le=jobs.RETRIES)] = 0
    """How often a job that fails starts again."""
    gang: bool = False
    """The member's instances start together. If one fails or moves, all stop."""
    stop_timeout: DurationOrNone = None
    """From SIGTERM to SIGKILL. Default 10 s."""
    secrets: dict[str, str] = {}
    """By variable: the name of a file in the tenant's folder of secrets, on the worker."""
    files: dict[str, str | FileBody] = {}
    """By relative path: what to put in the job's folder, or in a Dockerfile's context."""


class UnitBody(Body):
    """Makes the request a unit: one instance that is kept placed. Its rules name the tenant's other requests."""

    machine_of: Annotated[list[Name], _FEW] = []
    conflicts: Annotated[list[str], _FEW] = []
    """Patterns of ids."""
    everywhere: bool = msgspec.field(default=False, name="global")


class JobReportBody(Body, kw_only=True):
    tenant: Name
    request: Name
    attempt: _Attempt
    """Chosen by the worker. A claim of the same job under another is refused."""
    state: Literal["running", "succeeded", "failed", "stopped", "host_fault"]
    """`stopped` is for a rank that was told to stop. `host_fault` cordons the host, with `detail` as the reason."""
    exit_status: _ExitStatus | None = None
    detail: str = ""
    samples: list[SampleBody] = []


class JobRecoveryBody(Body, kw_only=True):
    receipt: bytes
    attempt: _Attempt
    state: Literal["running", "succeeded", "failed", "stopped"]
    exit_status: _ExitStatus | None = None
    detail: str = ""


class LogBody(Body, kw_only=True):
    text: Annotated[str, bounded(maxLength=jobs.LOG_PAGE_BYTES)]
    offset: _Offset
    next: _Offset
    ended: bool
    started_at: Annotated[float, Meta(gt=0, le=2**53)] | None = None
    """In the answer to a read by `log_name`: when the job was taken, in Unix time. Absent if no such log is kept."""


@dataclass(frozen=True, kw_only=True, slots=True)
class JobStatus:
    """What has become of one instance's job."""

    member: str
    index: int
    host: str
    state: Annotated[str, so_far("running", "succeeded", "failed", "stopped")]
    started_at: Time | None = None
    ended_at: Omitted[Time | None] = None
    exit_status: Omitted[Nullable[int]] = None
    detail: Omitted[str] = ""
    retries: Omitted[int] = 0
    """How many it has spent."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    """An instance that a host's worker is to run. `key` names it for as long as it keeps its place."""

    key: str
    tenant: str
    request: str
    member: str
    index: int
    run: Run
    resources: Numbers = field(default_factory=dict)
    limits: Numbers = field(default_factory=dict)
    """The most that it may use, which can be more than is booked. A resource that is absent has no limit."""
    gpus: tuple[int, ...] = ()
    cells: tuple[int, ...] = ()
    attempt: Nullable[str] = None
    """Under which it was claimed on this host; null until then."""
    receipt: str = ""
    """Opaque. With `recover_job`, it books the job again after a restore."""
    held: bool = False
    """It must not be claimed yet."""
    awaits_peers: bool = False
    """It is a rank of a gang that is not ready: claim it, but do not start it yet."""
    count: int = 1
    hosts: str = ""
    """Of all the member's instances, by index and joined by commas."""
    retries: int = 0
    """How many it has spent."""
    array_index: Nullable[int] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class LogRead:
    """Somebody waits for the log of the job with this key; or, without a key, of the latest that the rest describes."""

    id: str
    job: str
    offset: int
    log_name: str = ""
    """The first 32 hex digits of the SHA-256 of `TENANT+ID`."""
    member: Nullable[str] = None
    index: int = 0
    attempt: Nullable[int] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Work(Document):
    """All that a host's worker has to do."""

    version: str
    """For `after`."""
    incarnation: str = ""
    as_of: float = 0.0
    """The cluster's time, in seconds since 1970."""
    jobs: tuple[Job, ...] = ()
    log_reads: tuple[LogRead, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Recovered(Document):
    """What a restored ledger makes of an earlier job. With a `reason`, ask again."""

    booked: bool
    reason: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class LogPage(Document):
    """Part of a log. Ask again from `next`; there is no more once a page is empty and has `ended`."""

    text: str
    offset: int
    """In bytes. Later than was asked if the log's start has been dropped."""
    next: int
    ended: bool


_FromZero = Annotated[int, Meta(ge=0), bounded(default=0)]
_AFTER = Parameter("after", Name, "With `wait`: the `version` that the worker already has.")
_MEMBER = Parameter("member", Name, "Needed if several members run.")
_INDEX = Parameter("index", _FromZero, "The instance.")
_RETRY = Parameter("attempt", Annotated[int, Meta(ge=0)], "The RINGYARD_ATTEMPT of an earlier run. Default the last.")
_OFFSET = Parameter("offset", _FromZero, "The `next` of the page before.")


JOBS = Section("jobs", "Work that workers run, and its logs.")
PULL_JOBS = JOBS.add(
    "pull_jobs",
    "GET /v1/hosts/{name}/jobs",
    Access.REPORT_HOST,
    "Fetch what a host is to run",
    Work,
    query=(_AFTER, WAIT),
)
REPORT_JOB = JOBS.add(
    "report_job",
    "PUT /v1/hosts/{name}/jobs/{job}",
    Access.REPORT_HOST,
    "Claim a job, or report its end",
    NoContent,
    Takes(JobReportBody, {"tenant": "default", "request": "web", "attempt": "a1", "state": "running"}),
    conflicts=("changed",),
)
RECOVER_JOB = JOBS.add(
    "recover_job",
    "PUT /v1/hosts/{name}/jobs/{job}/recovery",
    Access.REPORT_HOST,
    "Tell a restored ledger of an earlier job",
    Recovered,
    Takes(JobRecoveryBody, {"receipt": "", "attempt": "a1", "state": "running"}),
)
READ_LOG = JOBS.add(
    "read_log",
    "GET /v1/requests/{id}/log",
    Access.READ_REQUESTS,
    "Read a page of a job's output",
    LogPage,
    query=(TENANT, _MEMBER, _INDEX, _RETRY, _OFFSET),
    conflicts=("worker_silent",),
)
SEND_LOG = JOBS.add(
    "send_log",
    "PUT /v1/hosts/{name}/log-reads/{read}",
    Access.REPORT_HOST,
    "Answer a read of a log",
    NoContent,
    Takes(LogBody, {"text": "done\n", "offset": 0, "next": 5, "ended": True}),
)
