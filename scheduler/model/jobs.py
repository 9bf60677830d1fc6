"""The parts of a request's record that describe a job or a unit."""

import hashlib
from functools import lru_cache

import msgspec
from msgspec import Struct

WORKER_LABEL, ENGINE_LABEL = "ringyard/worker", "ringyard/engine"
"""An agent sets these on a host that runs jobs, and on one that runs containers too."""
TENANTS_LABEL = "ringyard/tenants"
"""The tenants whose jobs a worker runs, joined by commas. A worker without it runs everyone's."""

RUNNING, SUCCEEDED, FAILED = "running", "succeeded", "failed"
STOPPED = "stopped"
"""A job that did not end by itself. It is stored only for the ranks of a gang that has failed."""
HOST_FAULT = "host_fault"
"""Never stored: a worker's report that a job failed because its host is broken."""
DEPENDENCY = "dependency"
"""The code of a request that is pending until others have succeeded."""

JOBS_IN_REQUEST = 1_000
RUN_BYTES = 32 * 2**10
FILES, FILE_BYTES = 256, 128 * 2**10
"""In a `run`, all together."""
RUN_BYTES_IN_REQUEST = JOBS_IN_REQUEST * RUN_BYTES
"""With its files, over all instances: each gets a copy."""
RETRIES = 100
DEPENDENCIES = 1_000
ARRAY_SIZE = 10_000
STOP_SECONDS, LONGEST_STOP_SECONDS = 10.0, 3_600.0
KILL_SECONDS = 5.0
"""The time that SIGKILL is given to take effect."""
DETAIL_BYTES = 120
RULES_IN_UNIT = 64
LOG_PAGE_BYTES = 256 * 2**10


class JobStatus(Struct, frozen=True, array_like=True, gc=False):
    """One instance that a worker has claimed."""

    member: int
    index: int
    host: str
    attempt: str
    """Chosen by the worker. A second claim from the same host, under another, is refused."""
    started_at: float
    state: str = RUNNING
    ended_at: float = 0.0
    exit_status: int | None = None
    detail: str = ""
    keeps_room: bool = False
    """A rank that has ended keeps its room while its gang may start again."""


class Restart(Struct, frozen=True, array_like=True, gc=False):
    """How often an instance has been started again. A gang has one for all its ranks, under the index 0."""

    member: int
    index: int
    starts: int = 0
    """For any cause. It is part of the job's key."""
    retries: int = 0
    """Those that counted against its `retries`."""
    stopping: tuple[tuple[str, str], ...] = ()
    """The host and attempt of each earlier rank that may still run."""


class RunTerms(Struct, frozen=True, gc=False):
    """The fields of a `run` that the cluster acts on. The rest is for the worker."""

    retries: int = 0
    gang: bool = False
    stop_seconds: float = msgspec.field(default=STOP_SECONDS, name="stop_timeout")


@lru_cache(maxsize=64)
def run_terms(run: bytes) -> RunTerms:
    return msgspec.json.decode(run or b"{}", type=RunTerms)


def log_name(tenant: str, id: str) -> str:
    """What workers are asked for a request's logs by. It tells those that never ran the request nothing."""
    return hashlib.sha256(f"{tenant}+{id}".encode()).hexdigest()[:32]


class Unit(Struct, frozen=True, omit_defaults=True, gc=False):
    """Rules about a tenant's other requests, by their ids."""

    machine_of: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    """Globs."""
    everywhere: bool = False
