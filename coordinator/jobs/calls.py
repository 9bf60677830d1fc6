"""What any replica asks of the coordinator about jobs and units."""

from msgspec import Struct

from coordinator.calls import Attempt, Done
from coordinator.queue.entrance import Entered
from ring.link import Method
from scheduler.requests import Member


class Seat(Struct, frozen=True, array_like=True):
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


class Assignment(Struct, frozen=True, array_like=True):
    tenant: str
    id: str
    member: Member
    seats: list[Seat]


class LogRead(Struct, frozen=True):
    id: str
    job: str
    offset: int


class Pull(Struct, frozen=True):
    host: str
    after: str
    seconds: float


class Work(Struct, frozen=True):
    version: str
    assignments: list[Assignment]
    log_reads: list[LogRead]


class Report(Struct, frozen=True):
    host: str
    request: str
    """Its key."""
    job: str
    attempt: str
    state: str
    exit_status: int | None = None
    detail: str = ""


class Reported(Struct, frozen=True):
    member: Member
    """As it was asked for."""


class LogQuestion(Struct, frozen=True):
    host: str
    job: str
    offset: int


class LogPage(Struct, frozen=True):
    text: str
    offset: int
    next: int
    ended: bool


class LogAnswer(Struct, frozen=True):
    host: str
    id: str
    page: LogPage


PULL = Method("jobs_pull", Pull, Work)
REPORT = Method("jobs_report", Report, Reported)
READ_LOG = Method("jobs_read_log", LogQuestion, LogPage)
ANSWER_LOG = Method("jobs_answer_log", LogAnswer, Done)
ENTER_UNIT = Method("jobs_enter_unit", Attempt, Entered)
