"""What holds of a host or a request at every stage of its life. A cluster can bear a breach, so only audits look."""

from collections import Counter
from collections.abc import Iterator

from coordinator.moves.instances import seats
from scheduler.hosts import LOST, HostRecord
from scheduler.records import Rules
from scheduler.requests import PENDING, PLACED, RequestRecord


def host_faults(host: HostRecord) -> Iterator[str]:
    if host.state == LOST and not host.grace:
        yield "it is lost, but sends no heartbeats"


def request_faults(request: RequestRecord, rules: Rules) -> Iterator[str]:
    """For one that the recount has passed. The rules may have been read later, as they only ever expect more."""
    spec = request.spec
    if spec.attended and not rules.expects(spec):
        ignored = "nothing can preempt it" if rules.attended else "the coordinator does not attend to it"
        yield f"the rules record does not allow for it, so {ignored}"
    if bool(request.ended_at) == (request.state in (PENDING, PLACED)):
        yield f"it is {request.state}, but has {'a' if request.ended_at else 'no'} time at which it ended"
    if request.state == PENDING and not spec.wait:
        yield "it is pending, but has no `wait`"
    if spec.executes != any(member.run for member in spec.members):
        yield "it is marked as a job, but runs nothing" if spec.executes else "it has a `run`, but is not marked so"
    for member in spec.members:
        remainders = (member.covering(member.phases[first:]) for first in range(len(member.phases)))
        if member.phases and member not in remainders:
            yield f"what it books for {member.name} is not what its remaining phases need"
    if spec.unit:
        for host, count in Counter(seat.host for seat in seats(request.grants).values()).items():
            if count > 1:
                yield f"it is a unit, but has {count} instances on host {host}"
    places = seats(request.grants) if request.moves else {}
    for move in request.moves:
        if places[move.member, move.index].host == move.target.host:
            yield f"its move to host {move.target.host} is for an instance that is there already"
