"""Move plans, and the stages of a move. No I/O.

A plan is what drain and defrag propose. It holds no room, and each step is checked again when it is claimed.

A request has at most one move under way. It may span instances, which are confirmed or aborted together: so the
request is always wholly in one of two placements, and each of those keeps its constraints.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, structs

from coordinator.commit.lifecycle import require_placed
from ring.errors import Fault
from scheduler.model.errors import Invalid
from scheduler.model.instances import Instance, arrived, grants_by_instance, held_grants
from scheduler.model.names import did_you_mean
from scheduler.model.requests import PLACED, Move, RequestRecord


class Hop(Struct, frozen=True):
    """One instance's move, by names. A mover may leave out either host."""

    member: str
    index: int
    source: str | None = None
    target: str | None = None


class Companion(Struct, frozen=True):
    """Another request of a group that moves as one."""

    id: str
    uid: str | None
    moves: list[Hop]


class GroupMove(Struct, frozen=True):
    """A `together` group that leaves its value. The targets of all its requests are claimed in one transaction."""

    name: str
    requests: list[Companion] = []


class MoveStep(Struct, frozen=True):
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
    group: GroupMove | None = None
    """Set on the first step of a group. The steps of its other requests follow."""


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
    steps: list[MoveStep]
    stuck: list[Stuck] = []
    freed: list[str] = []
    """The hosts that it leaves empty."""
    cut_short: bool = False


def hops_of(record: RequestRecord, moves: Iterable[Move]) -> list[Hop]:
    places, members = grants_by_instance(record.grants), record.spec.members
    return [
        Hop(members[move.member].name, move.index, places[move.member, move.index].host, move.target.host)
        for move in moves
    ]


class MoveConflict(Fault):
    """The request is not as the mover takes it to be."""

    code = "move_conflict"


def chosen(
    record: RequestRecord, hops: Sequence[Hop], source: str | None, target: str | None
) -> dict[Instance, str | None]:
    """The instances to move, each with the host named for it: those of `hops`, or else all, or all on `source`."""
    require_placed(record)
    if record.spec.unit:
        raise MoveConflict(f"request {record.spec.id} is a unit; drain its host to have it placed again")
    places = held_grants(record)
    if not hops:
        found = {
            each: target for each, grant in places.items() if source in (None, grant.host) and grant.host != target
        }
        if not found:
            where = f"on {source}" if source not in (None, target) else f"that is not on {target}"
            raise MoveConflict(f"request {record.spec.id} has no instance {where}")
        return found
    by_instance = _by_instance(record, hops)
    for instance, hop in by_instance.items():
        if instance not in places:
            raise MoveConflict(f"the job of instance {hop.index} of {hop.member} has ended")
        host = places[instance].host
        if hop.source not in (None, host) or hop.target == host:
            raise MoveConflict(f"instance {hop.index} of {hop.member} is on {host}{' already' * (hop.target == host)}")
    return {instance: hop.target for instance, hop in by_instance.items()}


def is_under_way(record: RequestRecord, wanted: dict[Instance, str | None]) -> bool:
    """Whether this very move is. Raises if another is."""
    targets = {(move.member, move.index): move.target.host for move in record.moves}
    if targets and (targets.keys() != wanted.keys() or any(wanted[key] not in (None, targets[key]) for key in wanted)):
        raise MoveConflict(f"request {record.spec.id} has another move under way; confirm or abort that one first")
    return bool(targets)


def confirmed(record: RequestRecord, hops: Sequence[Hop]) -> RequestRecord:
    """With `hops`, only the move that they describe is touched, and a repeat changes nothing."""
    require_placed(record)
    if _have_arrived(record, hops):
        return record
    if not _describe_the_move(record, hops):
        raise MoveConflict(f"request {record.spec.id} has no move under way; it may have been aborted")
    return arrived(record, record.moves)


def aborted(record: RequestRecord, hops: Sequence[Hop]) -> RequestRecord:
    if record.state != PLACED:
        return record
    if _have_arrived(record, hops):
        raise MoveConflict(f"the move of request {record.spec.id} has been confirmed")
    return structs.replace(record, moves=()) if _describe_the_move(record, hops) else record


def _describe_the_move(record: RequestRecord, hops: Sequence[Hop]) -> bool:
    if not hops:
        return bool(record.moves)
    return is_under_way(record, _targets(record, hops))


def _have_arrived(record: RequestRecord, hops: Sequence[Hop]) -> bool:
    places, targets = held_grants(record), _targets(record, hops)
    return bool(targets) and all(places[instance].host == target for instance, target in targets.items())


def _targets(record: RequestRecord, hops: Sequence[Hop]) -> dict[Instance, str | None]:
    """A job that ends drops out of its move."""
    finished = record.finished
    return {instance: hop.target for instance, hop in _by_instance(record, hops).items() if instance not in finished}


def _by_instance(record: RequestRecord, hops: Sequence[Hop]) -> dict[Instance, Hop]:
    members = record.spec.members
    numbers = {member.name: number for number, member in enumerate(members)}
    found: dict[Instance, Hop] = {}
    for place, hop in enumerate(hops):
        if hop.member not in numbers:
            hint = did_you_mean(hop.member, numbers)
            raise Invalid(f"moves[{place}].member: request {record.spec.id} has no member {hop.member}{hint}")
        if hop.index >= (count := members[numbers[hop.member]].count):  # It may have been scaled in since the plan.
            raise MoveConflict(f"moves[{place}].index: {hop.member} has the instances 0 to {count - 1}")
        if found.setdefault((numbers[hop.member], hop.index), hop) is not hop:
            raise Invalid(f"moves[{place}]: instance {hop.index} of {hop.member} is listed twice")
    return found
