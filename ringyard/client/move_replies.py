"""The plans of drain and defrag, as typed values."""

from dataclasses import dataclass, field

from ringyard.client.replies import Document, Move


@dataclass(frozen=True, kw_only=True, slots=True)
class MoveStep:
    """Instances of one request that move together. It is `claimed` if that move is under way already."""

    id: str
    tenant: str
    uid: str
    moves: tuple[Move, ...]
    claimed: bool = False
    despite_reservation: bool = False
    keep_wishes: bool = False
    worsens: tuple[str, ...] = ()
    """The wishes that it leaves worse off."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Stuck:
    """A request with instances that have nowhere to go, and the refusal that says why."""

    id: str
    tenant: str
    host: str
    instances: int
    code: str
    detail: str
    reasons: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class MovePlan(Document):
    """Steps to take in order, and the hosts that they leave empty. It holds nothing."""

    steps: tuple[MoveStep, ...] = ()
    stuck: tuple[Stuck, ...] = ()
    freed: tuple[str, ...] = ()
    cut_short: bool = False
