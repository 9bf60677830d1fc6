"""What the worker and a job's supervisor tell each other, through the job's folder."""

from msgspec import Struct

STOP_SECONDS = 10.0
CANNOT_RUN, NOT_FOUND, SIGNALLED = 126, 127, 128
"""Exit statuses, as a shell gives them. A signal's number is added to the last."""
MARK = "RINGYARD_JOB"
"""A variable whose value tells a job's processes from all others."""
MAIN_PID = "%MAINPID%"
"""In the arguments of a step that runs beside the job or stops it, this stands for the id of its main process."""
UNSEEN = "nobody saw it end: its machine or its supervisor went down, or its folder was lost"


class Limits(Struct, frozen=True):
    cpu: float = 0.0
    memory: int = 0
    """0 is no limit, and so for `cpu`."""
    cpus: tuple[int, ...] = ()
    """The only cores that it may use, if there are any."""
    nodes: tuple[int, ...] = ()


class Step(Struct, frozen=True):
    program: str
    arguments: list[str]
    """From the zeroth on."""
    may_fail: bool = False
    environment: dict[str, str] = {}
    """Added to the plan's."""


class Plan(Struct, frozen=True, kw_only=True):
    main: Step
    environment: dict[str, str]
    folder: str
    before: list[Step] = []
    beside: list[Step] = []
    """Run once `main` has started; or, if it `waits`, once that has ended."""
    waits: bool = False
    stop: list[Step] = []
    after: list[Step] = []
    user: str = ""
    cgroup: str = ""
    engine: str = ""
    container: str = ""
    service: bool = False
    """It is started again when its machine or its supervisor went down under it."""
    forks: bool = False
    """It runs for as long as anything that `main` left behind."""
    remains: bool = False
    """After a success it counts as running until it is stopped."""
    restart: str = "no"
    restart_seconds: float = 0.0
    stop_seconds: float = STOP_SECONDS
    notes: list[str] = []
    """For the start of its log."""


class Sample(Struct, frozen=True, array_like=True):
    at: float
    """Seconds since the start. It describes the time since the sample before."""
    cpu: float
    memory: int


class Result(Struct, frozen=True):
    exit_status: int | None
    """None if it never ran, or nobody saw it end."""
    detail: str = ""
    stopped: bool = False
    """The worker asked it to end."""
    samples: list[Sample] = []
