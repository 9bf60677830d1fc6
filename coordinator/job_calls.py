"""The RPC messages about jobs and units, which any replica sends to the leader."""

from msgspec import Struct

from coordinator.calls import Attempt, Done
from coordinator.queue_signals import Entered
from ring.link import Method
from scheduler.model.amounts import Amounts
from scheduler.model.requests import Member

Awaited = tuple[tuple[str, str], ...]
"""The id and uid of each request that another waits for."""


class JobInstance(Struct, frozen=True, array_like=True):
    """One instance that is to run."""

    key: str
    """Names it for as long as it keeps its place; a request that is placed anew has other keys."""
    member: int
    index: int
    host: str
    devices: tuple[int, ...]
    cells: tuple[int, ...]
    attempt: str
    """Empty until a worker has claimed it."""
    retries: int = 0
    """How many it has spent."""


class Assignment(Struct, frozen=True, array_like=True):
    tenant: str
    id: str
    uid: str
    member: Member
    limits: Amounts
    instances: list[JobInstance]
    receipt: bytes
    held: bool
    """It may have run elsewhere since the backup, so it does not begin before other workers have had time to say so."""
    hosts: str = ""
    """Of all the member's instances, by index and joined by commas."""
    awaits_peers: bool = False
    """It is a gang that may be claimed, but may not begin."""
    array_index: int | None = None


class LogRead(Struct, frozen=True):
    id: str
    job: str
    """Empty in a search, which names the job by the fields below."""
    offset: int
    log_name: str = ""
    member: str | None = None
    index: int = 0
    attempt: int | None = None


class Pull(Struct, frozen=True):
    host: str
    after: str
    seconds: float


class Work(Struct, frozen=True):
    version: str
    incarnation: str
    as_of: float
    assignments: list[Assignment]
    log_reads: list[LogRead]


class JobReport(Struct, frozen=True):
    host: str
    request: str
    """Its key."""
    job: str
    attempt: str
    state: str
    exit_status: int | None = None
    detail: str = ""
    final: bool = False
    """A failure after which it must not start again."""


class Reported(Struct, frozen=True):
    member: Member
    """As it was asked for."""


class Recalled(Struct, frozen=True):
    """A job that a worker began before the ledger was restored, as it stands now."""

    host: str
    job: str
    receipt: bytes
    attempt: str
    state: str
    exit_status: int | None
    detail: str


class Recovered(Struct, frozen=True):
    booked: bool
    reason: str = ""
    """Why it cannot be booked yet. Without one, a job that is not booked never will be."""


class LogQuestion(Struct, frozen=True):
    host: str
    job: str
    offset: int


class LogSearch(Struct, frozen=True):
    """For the log of an earlier attempt, or of a request that was released."""

    tenant: str
    id: str
    member: str | None
    index: int
    attempt: int | None
    offset: int
    hosts: list[str] = []
    """Those to ask, for a request that stands."""


class LogPage(Struct, frozen=True):
    text: str
    offset: int
    next: int
    ended: bool
    started_at: float | None = None
    """In the answer to a search, by the worker's clock. None if it keeps no such log."""


class LogAnswer(Struct, frozen=True):
    host: str
    id: str
    page: LogPage


class Dependent(Struct, frozen=True):
    """A new request that is to wait for others."""

    attempt: Attempt
    awaited: Awaited


class Succeeded(Struct, frozen=True):
    key: str


PULL = Method("jobs_pull", Pull, Work)
REPORT = Method("jobs_report", JobReport, Reported)
RECOVER = Method("jobs_recover", Recalled, Recovered)
READ_LOG = Method("jobs_read_log", LogQuestion, LogPage)
SEARCH_LOG = Method("jobs_search_log", LogSearch, LogPage)
ANSWER_LOG = Method("jobs_answer_log", LogAnswer, Done)
ENTER_DEPENDENT = Method("jobs_enter_dependent", Dependent, Entered)
PASS_ON_SUCCESS = Method("jobs_pass_on_success", Succeeded, Done)
ENTER_UNIT = Method("jobs_enter_unit", Attempt, Entered)
