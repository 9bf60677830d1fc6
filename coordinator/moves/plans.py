"""What drain and defrag propose. A plan holds nothing, and each of its steps is judged again when it is claimed."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from coordinator.moves.instances import seats
from scheduler.requests import Move, RequestRecord


class Hop(Struct, frozen=True):
    """One instance's move, by names. A mover may leave out either host."""

    member: str
    index: int
    source: str | None = None
    target: str | None = None


class Step(Struct, frozen=True):
    """Instances of one request that move together. It may need the room that earlier steps give back."""

    tenant: str
    id: str
    uid: str
    hops: list[Hop]
    claimed: bool = False
    despite_reservation: bool = False
    """It makes room for the very request that holds the reservation."""
    keep_wishes: bool = False
    """Its claim is to be refused if by then it would worsen a wish."""
    worsens: list[str] = []
    """The wishes that it leaves worse off."""


class Stuck(Struct, frozen=True):
    """A request that keeps instances on a host that is to be drained or freed."""

    tenant: str
    id: str
    host: str
    instances: int
    code: str
    detail: str
    reasons: dict[str, Any] = {}


class MovePlan(Struct, frozen=True):
    steps: list[Step]
    stuck: list[Stuck] = []
    freed: list[str] = []
    """The hosts that it leaves empty."""
    cut_short: bool = False


def hops_of(record: RequestRecord, moves: Iterable[Move]) -> list[Hop]:
    places, members = seats(record.grants), record.spec.members
    return [
        Hop(members[move.member].name, move.index, places[move.member, move.index].host, move.target.host)
        for move in moves
    ]
