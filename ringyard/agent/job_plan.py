"""What the worker and a job's supervisor tell each other, through the job's folder."""

import signal

from msgspec import Struct, field

from ringyard.inventory.services import Condition, Restrictions

STOP_SECONDS = 10.0
CANNOT_RUN, NOT_FOUND, SIGNALLED = 126, 127, 128
"""Exit statuses, as a shell gives them. A signal's number is added to the last."""
MARK = "RINGYARD_JOB"
"""A variable whose value tells a job's processes from all others."""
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
    expands: bool = False
    """Variables in its arguments are replaced when it starts."""


class Account(Struct, frozen=True):
    """A user that commands run as. The machine need not have an entry for it."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str = ""


class Plan(Struct, frozen=True, kw_only=True):
    main: Step
    environment: dict[str, str]
    folder: str
    environment_files: list[str] = []
    """Read before each step, and laid over `environment`."""
    overrides: dict[str, str] = {}
    """Variables that no file changes."""
    conditions: list[Condition] = []
    host_names: list[str] = []
    """What `ConditionHost` is compared with."""
    checks: list[Step] = []
    """If one ends with a status from 1 to 254, the job is skipped."""
    before: list[Step] = []
    beside: list[Step] = []
    """Run once `main` has started; or, if it `waits`, once that has ended."""
    waits: bool = False
    stop: list[Step] = []
    after: list[Step] = []
    account: Account | None = None
    """None for the agent's own."""
    restrictions: Restrictions = field(default_factory=Restrictions)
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
    start_seconds: float = 0.0
    """The longest that a step of its start may take; 0 is no limit."""
    stop_seconds: float = STOP_SECONDS
    stop_signal: int = signal.SIGTERM.value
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
