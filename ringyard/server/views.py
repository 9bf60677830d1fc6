"""The JSON of stored hosts, pools and requests, as `ringyard/api` declares it.

A request's view is built key by key, because every submit makes one and most of its fields are left out.
"""

import math
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import structs

from coordinator.moves.plans import hops_of
from ring.hashring import Ring
from ringyard.api import hosts as hosts_api
from ringyard.api.replies import json_of
from scheduler.model import jobs
from scheduler.model.amounts import CELL_RESOURCES, FOREVER, from_thousandths, to_numbers
from scheduler.model.hosts import LOST, Cordon, Host
from scheduler.model.jobs import JobStatus, Unit
from scheduler.model.pools import Pool
from scheduler.model.requests import PLACED, Constraint, Grant, Member, PendingReason, Phase, RequestRecord, RequestSpec
from scheduler.model.restarts import restart_of
from scheduler.model.selectors import selector_form

View = dict[str, Any]

_TERMS = ("priority", "preemptible", "reschedule", "wait", "duration", "max_runtime", "ttl")


def host_view(host: Host, ring: Ring) -> View:
    spec = host.spec
    return json_of(hosts_api.Host)(
        name=spec.name,
        resources=to_numbers(spec.resources),
        reserved=to_numbers(spec.reserved),
        overcommit={resource: from_thousandths(ratio) for resource, ratio in spec.overcommit.items()},
        labels=spec.labels,
        images=spec.images,
        cells=tuple(map(to_numbers, spec.cells)),
        capacity=to_numbers(spec.capacity),
        used=to_numbers(dict.fromkeys(spec.resources, 0) | host.usage.amounts),
        cells_used=tuple(_cell_use(host, index) for index in range(len(spec.cells))),
        instances=host.usage.instances,
        exclusive=bool(host.usage.exclusive),
        owner=ring.owner(spec.name),
        state=host.record.state,
        revision=host.record.tag,
        resumes=host.record.resumes if host.record.state == LOST else None,
        cordon=hosts_api.Cordon(**_cordon_view(host.record.cordon)) if host.record.cordon else None,
        gpu_cordons=tuple(hosts_api.GpuCordon(gpu=at, **_cordon_view(each)) for at, each in host.record.gpu_cordons),
        grace=host.record.grace or None,
    )


def _cordon_view(cordon: Cordon) -> View:
    return {"reason": cordon.reason, "by": cordon.by, "at": datetime.fromtimestamp(cordon.at, UTC)}


def pool_view(pool: Pool) -> View:
    resources = to_numbers(pool.spec.resources)
    return json_of(hosts_api.Pool)(
        name=pool.spec.name,
        resources=resources,
        where=selector_form(pool.spec.where),
        capacity=resources,
        used=to_numbers(dict.fromkeys(resources, 0) | pool.used),
    )


def spec_view(spec: RequestSpec) -> View:
    """A document that can be submitted again."""
    view: View = {
        "id": spec.id,
        "tenant": spec.tenant,
        "members": [_member_view(member) for member in spec.members],
        "strategy": spec.strategy,
    }
    if spec.constraints:
        view["constraints"] = [_constraint_view(constraint) for constraint in spec.constraints]
    if spec.annotations:
        view["annotations"] = msgspec.Raw(spec.annotations)
    if spec.priority or spec.duration or spec.needs_leader:
        view |= {name: FOREVER if value == math.inf else value for name in _TERMS if (value := getattr(spec, name))}
        if spec.unit:
            view["unit"] = unit_view(spec.unit)
        if spec.after:
            view["after"] = spec.after
    if spec.array:
        view["array"] = spec.array
    return view


def request_view(record: RequestRecord) -> View:
    view = {
        "id": record.spec.id,
        "tenant": record.spec.tenant,
        "uid": record.uid,
        "state": record.state,
        "instances": _instances(record),
        "route": {"shards": record.route.shards, "coordinated": record.route.coordinated},
        "submitted_at": datetime.fromtimestamp(record.submitted_at, UTC),
        **spec_view(record.spec),
    }
    if record.placed_at:
        view["placed_at"] = datetime.fromtimestamp(record.placed_at, UTC)
    if record.ended_at:
        view["ended_at"] = datetime.fromtimestamp(record.ended_at, UTC)
    if record.cause:
        view["cause"] = record.cause
    if record.moves:
        view["moves"] = _moves(record)
    if record.jobs:
        view["jobs"] = jobs_view(record)
    if record.pending_reason:
        view |= pending_reason_view(record.pending_reason)
    return view


def evictions_view(record: RequestRecord, only_tenant: str | None) -> list[View]:
    """The requests that make room for it. A caller who may see only one tenant learns just the number of the others."""
    return [
        {"tenant": tenant, "id": id} if only_tenant in (None, tenant) else {"tenant": None, "id": None}
        for tenant, id in record.evicts
    ]


def pending_reason_view(pending_reason: PendingReason) -> View:
    return {"code": pending_reason.code, "detail": pending_reason.detail, "reasons": pending_reason.reasons}


def _cell_use(host: Host, cell: int) -> View:
    """What instances that are bound to the cell take from it."""
    return to_numbers(dict(zip(CELL_RESOURCES, host.usage.in_cell(cell), strict=True)))


def _member_view(member: Member) -> View:
    view: View = {"name": member.name, "count": member.count, "resources": to_numbers(member.resources)}
    if member.where:
        view["where"] = selector_form(member.where)
    if member.shared:
        view["shared"] = to_numbers(member.shared)
    if member.prefer:
        view["prefer"] = selector_form(member.prefer)
    if member.image:
        view["image"] = member.image
    if member.cells:
        view["cells"] = member.cells
    if member.exclusive:
        view["exclusive"] = True
    if member.profile or member.phases:
        view |= usage_fields(member)
    if member.run:
        view["run"] = msgspec.Raw(member.run)
    return view


def _constraint_view(constraint: Constraint) -> View:
    view: View = {"type": constraint.type, "by": constraint.levels if constraint.inner else constraint.by}
    if constraint.type != "together" and not constraint.between:
        view["max" if constraint.type == "apart" else "max_skew"] = constraint.limit
    optional = {name: getattr(constraint, name) for name in ("size", "members", "between", "soft", "group")}
    return view | {name: value for name, value in optional.items() if value}


def _instances(record: RequestRecord) -> list[View]:
    members = record.spec.members
    resources = [to_numbers(member.resources) for member in members]
    by_member: list[list[View]] = [[] for _ in members]
    for grant in record.grants:
        member, instances = members[grant.member], by_member[grant.member]
        for number in range(grant.count):
            view: View = {
                "member": member.name,
                "index": len(instances),
                "host": grant.host,
                "resources": resources[grant.member],
            }
            if grant.devices or grant.cells or grant.pools:
                view |= _instance_details(member, grant, number)
            instances.append(view)
    if record.jobs and (finished := record.finished):
        return [each for at, views in enumerate(by_member) for each in views if (at, each["index"]) not in finished]
    return [instance for instances in by_member for instance in instances]


def _moves(record: RequestRecord) -> list[View]:
    return [
        structs.asdict(hop)
        | _instance_details(record.spec.members[move.member], move.target, 0)
        | {"started_at": datetime.fromtimestamp(move.started_at, UTC)}
        for move, hop in zip(record.moves, hops_of(record, record.moves), strict=True)
    ]


def _instance_details(member: Member, grant: Grant, number: int) -> View:
    view: View = {}
    if grant.devices:
        view["gpus"] = grant.devices[number]
    if grant.cells:
        view["cells"] = grant.cells[number]
    if grant.pools:
        view["pools"] = dict(zip(member.shared, grant.pools[number], strict=True))
    return view


def usage_fields(member: Member) -> dict[str, Any]:
    """A member's part of a request's document."""
    view: dict[str, Any] = {"profile": member.profile} if member.profile else {}
    if member.margin is not None:
        view |= {"book": "learned", "margin": from_thousandths(member.margin)}
    if member.phases:
        # A phase that left out what the member books now would inherit it, were the document sent again.
        zeros = Phase(dict.fromkeys(member.resources, 0), dict.fromkeys(member.shared, 0))
        view["phases"] = [phase_view(phase, zeros) for phase in member.phases]
    return view


def phase_view(phase: Phase, under: Phase) -> dict[str, Any]:
    view: dict[str, Any] = {"duration": Decimal(str(phase.seconds))} if phase.seconds else {}
    view["resources"] = to_numbers(under.resources | phase.resources)
    if shared := under.shared | phase.shared:
        view["shared"] = to_numbers(shared)
    return view


def unit_view(unit: Unit) -> dict[str, Any]:
    return {"machine_of": unit.machine_of, "conflicts": unit.conflicts, "global": unit.everywhere}


def jobs_view(record: RequestRecord) -> list[dict[str, Any]]:
    return [_status_view(record, status) for status in record.jobs]


def _status_view(record: RequestRecord, status: JobStatus) -> dict[str, Any]:
    cut_short = status.state == jobs.RUNNING and record.state != PLACED
    view: dict[str, Any] = {
        "member": record.spec.members[status.member].name,
        "index": status.index,
        "host": status.host,
        "state": "stopped" if cut_short else status.state,
        "started_at": datetime.fromtimestamp(status.started_at, UTC),
    }
    if status.ended_at:
        view |= {"ended_at": datetime.fromtimestamp(status.ended_at, UTC), "exit_status": status.exit_status}
    if retries := restart_of(record, status.member, status.index).retries:
        view["retries"] = retries
    return view | {"detail": status.detail} if status.detail else view
