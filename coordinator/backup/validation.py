"""Validation of stored records, for audits and restores: what no cluster could have stored.

A matching checksum does not show that a file came from a cluster, so names and numbers are checked too. A cluster can
survive a breach of a host's or a request's invariants, so only audits check those.
"""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

import msgspec
from msgspec import msgpack

from coordinator.profiles import learning
from coordinator.profiles.learning import Learned, phase_faults, profile_faults
from ring import codec
from scheduler.model import calendar, limits
from scheduler.model.amounts import GPU, WHOLE
from scheduler.model.config import TENANT, ConfigItem, HostClass, Tenant
from scheduler.model.errors import Invalid
from scheduler.model.hosts import CORDONED, DRAINING, LOST, READY, HostRecord
from scheduler.model.instances import grants_by_instance
from scheduler.model.jobs import FAILED, RUNNING, STOPPED, SUCCEEDED, run_terms
from scheduler.model.names import check_name, check_text, shown
from scheduler.model.past_use import PastUse
from scheduler.model.pools import Pool
from scheduler.model.records import Identity, Reservation, Rules
from scheduler.model.requests import EXPIRED, PENDING, PLACED, PREEMPTED, Member, RequestRecord
from scheduler.policy.compiling import compile_rule
from scheduler.policy.documents import POLICY, Policy

LARGEST = limits.AMOUNT * WHOLE
LAST_SECOND = 253_402_300_799  # Of the year 9999, where `datetime` ends.


def check_ranges(record: object) -> None:
    if isinstance(record, HostRecord):
        _check_host(record)
    elif isinstance(record, RequestRecord):
        _check_request(record)
    elif isinstance(record, Pool):
        check_name(record.spec.name, "name")
        check_numbers("resources", record.spec.resources.values())
    elif isinstance(record, Learned):
        check_name(record.tenant, "tenant")
        check_name(record.name, "name")
        for fault in profile_faults(record):
            raise Invalid(fault)
    elif isinstance(record, PastUse):
        check_name(record.tenant, "tenant")
        check_numbers("at", [record.at], most=LAST_SECOND)
        check_numbers("amounts", [*record.mean.values(), *record.held.values()], most=2**63)
    elif isinstance(record, Identity):
        for id in (record.id, *record.accepted):
            check_ledger_id(id)
        check_numbers("key", [len(record.key)], least=32, most=32)
        check_numbers("saved_at", [record.saved_at], most=LAST_SECOND)
        times = [time for each in record.outages for time in (each.saved_at, each.restored_at)]
        check_numbers("outages", times, most=LAST_SECOND)
    elif isinstance(record, Reservation):
        starts = [each.starts_at for each in (record, *record.later) if each.starts_at != math.inf]
        check_numbers("starts_at", starts, most=LAST_SECOND)


def check_ledger_id(id: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{16}", id):
        raise Invalid(f"ledger: {shown(id)} is not a ledger's id, which has 16 hexadecimal digits")
    return id


def _check_host(host: HostRecord) -> None:
    spec = host.spec
    check_name(spec.name, "name")
    check_numbers("key", [host.key], most=2**63 - 1)
    check_numbers("revision", [host.revision])
    check_numbers("grace", [host.grace])
    _check_among("state", host.state, READY, CORDONED, DRAINING, LOST)
    _check_among("resumes", host.resumes, READY, CORDONED, DRAINING)
    check_numbers("gpu_cordons", dict(host.gpu_cordons), most=limits.GPU_DEVICES - 1)
    for cordon in filter(None, (host.cordon, *dict(host.gpu_cordons).values())):
        check_numbers("cordon", [cordon.at], most=LAST_SECOND)
        check_text(cordon.reason, "cordon", limits.REASON_CHARS)
    for amounts in (spec.resources, spec.reserved, spec.overcommit, spec.ceiling, spec.capacity, *spec.cells):
        check_numbers("resources", amounts.values())
    check_numbers(GPU, [spec.devices, spec.resources.get(GPU, 0) // WHOLE], most=limits.GPU_DEVICES)


def _check_request(request: RequestRecord) -> None:
    spec = request.spec
    check_name(spec.id, "id")
    check_name(spec.tenant, "tenant")
    check_numbers("count", [len(spec.members), spec.instances], least=1, most=limits.INSTANCES)
    check_numbers("submitted_at", [request.submitted_at], most=LAST_SECOND)
    _check_life(request)
    for field, text in (("annotations", spec.annotations), *(("run", member.run) for member in spec.members)):
        try:
            msgspec.json.decode((text or b"{}").decode(), type=dict[str, msgspec.Raw])
        except (ValueError, RecursionError):
            raise Invalid(f"{field}: not a JSON object") from None
    for member in spec.members:
        check_numbers("resources", [member.count, *member.resources.values(), *member.shared.values()], least=1)
        for fault in phase_faults(member):
            raise Invalid(fault)
    for constraint in spec.constraints:
        if constraint.group:
            check_name(constraint.group, "group")


def _check_life(request: RequestRecord) -> None:
    spec = request.spec
    _check_among("state", request.state, PLACED, PENDING, EXPIRED, PREEMPTED, SUCCEEDED, FAILED)
    for field in ("placed_at", "ended_at"):
        check_numbers(field, [getattr(request, field)], most=LAST_SECOND)
    for field in ("wait", "duration", "max_runtime", "ttl"):
        if (seconds := getattr(spec, field)) and (field, seconds) != ("wait", math.inf):
            check_numbers(field, [seconds])
    check_numbers("moves", [move.started_at for move in request.moves], most=LAST_SECOND)
    for job in request.jobs:
        check_numbers("jobs", [job.started_at, job.ended_at], most=LAST_SECOND)
        _check_among("jobs", job.state, RUNNING, SUCCEEDED, FAILED, STOPPED)
    for id in (*spec.after, *(id for id, _ in request.awaited)):
        check_name(id, "after")
    if spec.array and not re.fullmatch(f"{re.escape(spec.array)}-[0-9]{{1,9}}", spec.id):
        raise Invalid(f"array: the id is none of {shown(spec.array)}")
    try:
        terms = [run_terms(member.run) for member in spec.members]
    except msgspec.DecodeError as error:
        raise Invalid(f"run: {error}") from None
    check_numbers("stop_timeout", [each.stop_seconds for each in terms])
    for restart in request.restarts:
        check_numbers("restarts", [restart.member], most=len(spec.members) - 1)
        check_numbers("restarts", [restart.index, restart.starts, restart.retries])


def _check_among(field: str, state: str, *states: str) -> None:
    if state not in states:
        raise Invalid(f"{field}: {shown(state)} is not one of {', '.join(states)}")


def check_numbers(field: str, numbers: Iterable[float], least: float = 0, most: int = LARGEST) -> None:
    for number in numbers:
        if not least <= number <= most:
            raise Invalid(f"{field}: {number} is not from {least} to {most}")


PROBE = "probe"

Checks = Mapping[str, Callable[[bytes], object]]
"""By kind of document: what raises for a body that is unfit."""


class _Broken(Invalid):
    """A document that cannot be read or compiled. Replicas load it, and refuse the requests that depend on it."""


def _check_tenant(body: bytes) -> None:
    tenant = msgpack.decode(body, type=Tenant)
    limited: list[Tenant | HostClass] = [tenant, *tenant.classes]
    for terms in limited:
        check_numbers("quota", terms.quota.values())
        check_numbers("guarantee", terms.guarantee.values())
    if tenant.parent:
        check_name(tenant.parent, "parent")
    if not all(each.where for each in tenant.classes):
        raise Invalid("classes: one has no selector")
    check_numbers("min_runtime", [tenant.min_runtime])
    check_numbers("weight", [tenant.weight], least=1)
    check_numbers("max_priority", [tenant.max_priority])


def _check_policy(body: bytes) -> None:
    policy = msgpack.decode(body, type=Policy)
    if sum(map(bool, (policy.filter, policy.score, policy.gate, policy.url, policy.command))) != 1:
        raise Invalid("it must have one of filter, score, gate, url and command")
    check_numbers("seconds", [policy.open_after, policy.close_after, policy.timeout or 0.0])
    check_numbers("wake_rate", [policy.wake_rate])
    try:
        if policy.when:
            compile_rule(policy.when, "when")
        if (kind := policy.kind) != "plugin":
            compile_rule(policy.rule, kind)
    except Invalid as error:
        raise _Broken(error.detail) from None


def _check_profile(body: bytes) -> None:
    phases = msgpack.decode(body, type=learning.NamedProfile).phases
    if not phases:
        raise Invalid("it has no needs")
    for fault in phase_faults(Member({}, "it", phases=phases)):
        raise Invalid(fault)


def _check_window(body: bytes) -> None:
    window = msgpack.decode(body, type=calendar.Window)
    times = [window.start, window.every] + [window.end] * (window.end != math.inf)
    check_numbers("times", times, most=int(calendar.LAST_TIME))
    calendar.check_times(window)
    for name in (*window.tenants, *window.hosts):
        check_name(name, "name")


CHECKS: Checks = {
    calendar.WINDOW: _check_window,
    TENANT: _check_tenant,
    POLICY: _check_policy,
    PROBE: lambda body: msgpack.decode(body, type=dict),  # Its fields belong to the server, which can check more.
    learning.PROFILE_KIND: _check_profile,
}


def check_document(item: ConfigItem, checks: Checks = CHECKS) -> None:
    """Raises unless it may be restored. A broken one may: to leave it out would lift its limits."""
    with contextlib.suppress(_Broken):
        audit_document(item, checks)


def audit_document(item: ConfigItem, checks: Checks) -> None:
    """Raises for any fault."""
    check_name(item.name, "name")
    if item.kind not in checks:
        raise Invalid(f"there is no kind of document {shown(item.kind)}")
    try:
        checks[item.kind](item.body)
    except codec.DECODE_ERRORS as error:
        raise _Broken(f"it cannot be read: {shown(str(error))}") from None


def host_faults(host: HostRecord) -> Iterator[str]:
    if host.state == LOST and not host.grace:
        yield "it is lost, but sends no heartbeats"
    if host.cordon and host.found().state == READY:
        yield "it has a cordon's reason, but is not cordoned"


def request_faults(request: RequestRecord, rules: Rules) -> Iterator[str]:
    """For one that the recount has passed. The rules may have been read later, as they only ever expect more."""
    spec = request.spec
    if spec.needs_leader and not rules.expects(spec):
        ignored = "nothing can preempt it" if rules.needs_leader else "the coordinator does not attend to it"
        yield f"the rules record does not allow for it, so {ignored}"
    if bool(request.ended_at) == (request.state in (PENDING, PLACED)):
        yield f"it is {request.state}, but has {'a' if request.ended_at else 'no'} time at which it ended"
    if request.state == PENDING and not spec.wait:
        yield "it is pending, but has no `wait`"
    if not {id for id, _ in request.awaited}.issubset(spec.after):
        yield "it waits for a request that is not in its `after`"
    if request.awaited and (request.grants or request.jobs):
        yield "it was placed before all in its `after` had succeeded"
    for restart in request.restarts:
        if restart.retries > run_terms(spec.members[restart.member].run).retries:
            yield "one of its jobs has started again more often than its `retries` allows"
    if spec.executes != any(member.run for member in spec.members):
        yield "it is marked as a job, but runs nothing" if spec.executes else "it has a `run`, but is not marked so"
    for member in spec.members:
        remainders = (member.covering(member.phases[first:]) for first in range(len(member.phases)))
        if member.phases and member not in remainders:
            yield f"what it books for {member.name} is not what its remaining phases need"
    if spec.unit:
        for host, count in Counter(grant.host for grant in grants_by_instance(request.grants).values()).items():
            if count > 1:
                yield f"it is a unit, but has {count} instances on host {host}"
    places = grants_by_instance(request.grants) if request.moves else {}
    for move in request.moves:
        if places[move.member, move.index].host == move.target.host:
            yield f"its move to host {move.target.host} is for an instance that is there already"
