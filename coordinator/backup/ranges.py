"""Names and numbers that no cluster could have stored. A matching checksum does not show that a file came from one."""

import math
import re
from collections.abc import Iterable

import msgspec

from coordinator.profiles.learning import Learned
from coordinator.profiles.soundness import phase_faults, profile_faults
from scheduler import limits
from scheduler.amounts import GPU, WHOLE
from scheduler.errors import Invalid
from scheduler.hosts import CORDONED, DRAINING, LOST, READY, HostRecord
from scheduler.jobs import FAILED, RUNNING, SUCCEEDED
from scheduler.names import check_name, shown
from scheduler.records import Identity, Reservation
from scheduler.requests import EXPIRED, PENDING, PLACED, PREEMPTED, RequestRecord
from scheduler.shared import Pool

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
    elif isinstance(record, Identity):
        for id in (record.id, *record.accepted):
            check_ledger_id(id)
        check_numbers("key", [len(record.key)], least=32, most=32)
        check_numbers("saved_at", [record.saved_at], most=LAST_SECOND)
    elif isinstance(record, Reservation) and record.starts_at != math.inf:
        check_numbers("starts_at", [record.starts_at], most=LAST_SECOND)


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
        _check_among("jobs", job.state, RUNNING, SUCCEEDED, FAILED)


def _check_among(field: str, state: str, *states: str) -> None:
    if state not in states:
        raise Invalid(f"{field}: {shown(state)} is not one of {', '.join(states)}")


def check_numbers(field: str, numbers: Iterable[float], least: float = 0, most: int = LARGEST) -> None:
    for number in numbers:
        if not least <= number <= most:
            raise Invalid(f"{field}: {number} is not from {least} to {most}")
