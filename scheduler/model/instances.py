"""A request's instances one by one. An instance's index is its place among its member's grants, in their order."""

from collections.abc import Iterable

from msgspec import structs

from scheduler.model.requests import Grant, Move, RequestRecord
from scheduler.model.restarts import after_moves

Instance = tuple[int, int]
"""The member's number, and the index."""


def grants_by_instance(grants: Iterable[Grant]) -> dict[Instance, Grant]:
    """A grant for each instance alone."""
    found: dict[Instance, Grant] = {}
    following: dict[int, int] = {}
    for grant in grants:
        first = following.get(grant.member, 0)
        following[grant.member] = first + grant.count
        for number in range(grant.count):
            found[grant.member, first + number] = grant.only([number])
    return found


def held_grants(record: RequestRecord) -> dict[Instance, Grant]:
    """Without the instances whose job has ended, which hold no room."""
    finished = record.finished
    return {
        instance: grant for instance, grant in grants_by_instance(record.grants).items() if instance not in finished
    }


def joined(single_grants: Iterable[Grant]) -> tuple[Grant, ...]:
    """Only neighbours are joined, which keeps every index."""
    runs: list[list[Grant]] = []
    for grant in single_grants:
        if runs and (runs[-1][0].host, runs[-1][0].member) == (grant.host, grant.member):
            runs[-1].append(grant)
        else:
            runs.append([grant])
    return tuple(
        Grant(
            run[0].host,
            run[0].member,
            len(run),
            tuple(picks for grant in run for picks in grant.devices),
            tuple(picks for grant in run for picks in grant.cells),
            tuple(picks for grant in run for picks in grant.pools),
        )
        for run in runs
    )


def arrived(record: RequestRecord, moves: Iterable[Move]) -> RequestRecord:
    """The request with these instances at their targets, and no move under way."""
    targets = {(move.member, move.index): move.target for move in moves}
    moved = structs.replace(record, grants=joined((grants_by_instance(record.grants) | targets).values()), moves=())
    return after_moves(moved, targets) if record.jobs else moved
