"""What the cluster answered for each pod, and what its ledger holds afterwards."""

from dataclasses import dataclass

from ringyard import Host, Request, RingyardError
from ringyard.replay.trace import Pod


@dataclass(frozen=True, slots=True)
class Outcome:
    pod: Pod
    answer: Request | RingyardError
    seconds: float


@dataclass(frozen=True)
class Ledger:
    hosts: list[Host]
    requests: list[Request]


@dataclass(frozen=True)
class Run:
    outcomes: list[Outcome]
    seconds: float
    """The time spent sending pods."""
    ledger: Ledger
