"""The parts of a request's record that describe a job or a unit."""

from msgspec import Struct

WORKER_LABEL, ENGINE_LABEL = "ringyard/worker", "ringyard/engine"
"""An agent sets these on a host that runs jobs, and on one that runs containers too."""
TENANTS_LABEL = "ringyard/tenants"
"""The tenants whose jobs a worker runs, joined by commas. A worker without it runs everyone's."""

RUNNING, SUCCEEDED, FAILED = "running", "succeeded", "failed"
STOPPED = "stopped"
"""Never stored: a job that did not end by itself."""

JOBS_IN_REQUEST = 1_000
RUN_BYTES = 32 * 2**10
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


class Unit(Struct, frozen=True, omit_defaults=True, gc=False):
    """Rules about a tenant's other requests, by their ids."""

    machine_of: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    """Globs."""
    everywhere: bool = False
