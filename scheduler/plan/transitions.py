"""Transitions: what a plan does to each of its requests, as the journal carries it for the history.

They are committed with the plan, so the history learns of a request that is gone before anybody could read it.
"""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct, structs

from ring import codec
from scheduler.model.amounts import Amounts
from scheduler.model.errors import NoRoom
from scheduler.model.hosts import Host
from scheduler.model.requests import PENDING, PLACED, RequestRecord
from scheduler.plan.plan import Change, Plan

RELEASED, CANCELLED = "released", "cancelled"
"""The outcomes of a request that is released while it is placed, and while it waits."""
NO_TRANSITION = b""
"""Stands for a write that the history has no use for, such as a renewal. It shows that nothing was left out."""


class Transition(Struct, frozen=True, array_like=True, gc=False, tag=0):
    """One request's state from `at` on. Stored by position, so a new field goes last."""

    uid: str
    key: str
    submitted_at: float
    submitted_by: str
    state: str
    at: float
    previous_start: float | None
    """`started_at` before the change; None for a new request."""
    started_at: float = 0.0
    """Tells its runs apart; 0 unless it is placed."""
    hosts: tuple[str, ...] = ()
    """Those that this run did not have before."""
    resources: Amounts = {}
    code: str = ""
    """Why it is pending."""
    cause: str = ""
    evicted_by: str = ""
    """That request's key."""
    alone: dict[str, Amounts] = {}
    """What it asked for on each host that it has to itself."""


class ReasonChange(Struct, frozen=True, array_like=True, gc=False, tag=1):
    """From `at` on, these requests wait for another reason. The queue does not rewrite their records for that."""

    uids: list[str]
    code: str
    at: float


def encode_transitions(plan: Plan, now: float) -> list[bytes]:
    encoded = []
    for change in plan.changes:
        old, new = change.old, change.new
        if old and (new is None or new.uid != old.uid):
            if old.state in (PENDING, PLACED):
                encoded.append(codec.encode(_release(old, now)))
            old = None
        if new and (old is None or _differs(old, new)):
            encoded.append(codec.encode(transition(old, new, now, _evictor(plan, change))))
    return encoded or [NO_TRANSITION]


def transition(old: RequestRecord | None, new: RequestRecord, now: float, evicted_by: str = "") -> Transition:
    previous_start, started_at = start_of(old) if old else None, start_of(new)
    hosts = new.hosts
    if new.state == PLACED and started_at != previous_start:
        at = started_at
    elif new.state == PLACED and old:
        at, had = now, set(old.hosts)
        hosts = [host for host in hosts if host not in had]
    elif new.state == PENDING:
        at = now if old else new.submitted_at
    else:
        at = new.ended_at or now
    return Transition(
        new.uid,
        new.spec.key,
        new.submitted_at,
        new.submitted_by,
        new.state,
        at,
        previous_start,
        started_at,
        tuple(hosts),
        _booked(new),
        stored_code(new),
        new.cause,
        evicted_by,
        _alone(new),
    )


def with_whole_hosts(change: Transition, hosts: Mapping[str, Host]) -> Transition:
    """An exclusive instance holds all of its host, which the writer of a transition may not have at hand."""
    total = Counter(change.resources)
    for name, asked in change.alone.items():
        total.update(Counter(hosts[name].spec.capacity if name in hosts else {}) - Counter(asked))
    return structs.replace(change, resources=dict(total), alone={})


def start_of(record: RequestRecord) -> float:
    return record.started_at if record.state == PLACED else 0.0


def stored_code(record: RequestRecord) -> str:
    if record.state != PENDING:
        return ""
    return record.pending_reason.code if record.pending_reason else NoRoom.code


def _release(old: RequestRecord, now: float) -> Transition:
    outcome = RELEASED if old.state == PLACED else CANCELLED
    return Transition(old.uid, old.spec.key, old.submitted_at, old.submitted_by, outcome, now, start_of(old))


def _differs(old: RequestRecord, new: RequestRecord) -> bool:
    if (old.state, start_of(old), stored_code(old)) != (new.state, start_of(new), stored_code(new)):
        return True
    return (_booked(old), _alone(old)) != (_booked(new), _alone(new)) or not set(new.hosts) <= set(old.hosts)


def _booked(record: RequestRecord) -> Amounts:
    """From hosts and pools. An instance that is moving counts once, and one whose job has ended not at all."""
    total: Amounts = {}
    for grant in record.unfinished if record.jobs else record.grants:
        member = record.spec.members[grant.member]
        for amounts in (member.resources, member.shared):
            for resource, amount in amounts.items():
                total[resource] = total.get(resource, 0) + amount * grant.count
    return total


def _alone(record: RequestRecord) -> dict[str, Amounts]:
    members, grants = record.spec.members, record.unfinished if record.jobs else record.grants
    return {each.host: members[each.member].resources for each in grants if members[each.member].exclusive}


def _evictor(plan: Plan, change: Change) -> str:
    """Evictions come before the change that needs their room."""
    last = plan.changes[-1]
    loses_room = change.old and change.old.grants and change.new and not change.new.grants
    return last.key if loses_room and last.new and last.new.grants else ""
