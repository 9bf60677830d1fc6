"""Edits of a live request: a member's count, its priority and its time limits. No I/O."""

from msgspec import Struct, structs

from scheduler.model import limits
from scheduler.model.errors import Invalid, NotPlaced, TooLarge
from scheduler.model.instances import grants_by_instance, joined
from scheduler.model.jobs import JOBS_IN_REQUEST, run_terms
from scheduler.model.requests import PENDING, RequestRecord, RequestSpec
from scheduler.model.topology import check_segments


class Terms(Struct, frozen=True):
    """New values for these fields of a request. None leaves one as it is, and 0 seconds is no limit."""

    priority: int | None = None
    wait: float | None = None
    duration: float | None = None
    max_runtime: float | None = None


def with_terms(record: RequestRecord, terms: Terms) -> RequestRecord:
    """Its submission and its start stay, so a waiter keeps its age, and each limit counts from where it did."""
    old = record.spec
    if record.ended_at:
        raise NotPlaced(f"the request {old.id} has ended: it is {record.state}", state=record.state)
    new = structs.replace(old, **{name: value for name, value in structs.asdict(terms).items() if value is not None})
    if record.state == PENDING and old.wait and not new.wait:
        raise Invalid(f"wait: the request {old.id} is pending, so it needs one; release it to stop waiting")
    return _respecified(record, new)


def runs_longer(old: RequestSpec, new: RequestSpec) -> bool:
    """Whether it may now hold its room past the end that it had given."""
    lifted = bool(old.max_runtime) and not 0 < new.max_runtime <= old.max_runtime
    return lifted or new.longest_run > old.longest_run


def with_count(record: RequestRecord, member: int, count: int) -> RequestRecord:
    """With so many instances of the member. The highest indexes are dropped, and new ones have no grant yet."""
    spec, old = record.spec, record.spec.members[member]
    if spec.unit:
        raise Invalid("count: a unit is one instance, or one on each host; submit another under an id of its own")
    if old.run and run_terms(old.run).gang:
        raise Invalid(f"count: the ranks of the gang {old.name} were started for their number; submit it anew")
    members = tuple(structs.replace(each, count=count) if each is old else each for each in spec.members)
    spec = structs.replace(spec, members=members)
    if spec.instances > limits.INSTANCES:
        raise TooLarge(f"count: that makes {spec.instances} instances; the limit is {limits.INSTANCES} in a request")
    if (jobs := sum(each.count for each in members if each.run)) > JOBS_IN_REQUEST:
        raise TooLarge(f"count: that makes {jobs} instances that execute; the limit is {JOBS_IN_REQUEST} in a request")
    check_segments(spec)

    def stays(number: int, index: int) -> bool:
        return number != member or index < count

    return structs.replace(
        _respecified(record, spec),
        grants=joined(grant for instance, grant in grants_by_instance(record.grants).items() if stays(*instance)),
        jobs=tuple(each for each in record.jobs if stays(each.member, each.index)),
        restarts=tuple(each for each in record.restarts if stays(each.member, each.index)),
    )


def _respecified(record: RequestRecord, spec: RequestSpec) -> RequestRecord:
    """What was first sent is kept, so that a late repeat of the submission is still the same request."""
    return record if spec == record.spec else structs.replace(record, spec=spec, asked=record.asked or record.spec)
