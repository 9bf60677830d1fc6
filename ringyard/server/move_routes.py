"""The handlers that move instances, and those that plan moves: drain and defrag."""

from typing import Any

import msgspec
from aiohttp import web

from coordinator.moves.plans import Companion, GroupMove, Hop, MovePlan
from coordinator.moves.restoring import MisplacedQuery
from coordinator.moves.service import Goal, MoveRequest
from coordinator.routing.reads import HostFilter
from ring.tasks import gather_all
from ringyard.api import moves as moves_api
from ringyard.api.decoding import decode, whole
from ringyard.api.hosts import DrainBody
from ringyard.api.moves import DefragBody, DrainHostsBody, HopBody, MoveBody, SettleBody
from ringyard.api.roles import Access
from ringyard.server.call import Call
from ringyard.server.host_parser import parse_reason, parse_where
from ringyard.server.replies import reply
from ringyard.server.route import RouteTable
from ringyard.server.views import View, request_view
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid, NotFound
from scheduler.model.hosts import DRAINING
from scheduler.model.names import check_name
from scheduler.model.requests import PENDING, RequestSpec

ROUTES = RouteTable()

_BUDGET_SECONDS, _LONGEST_BUDGET_SECONDS = 5.0, 30.0
_PLAN_WEIGHT = 20
_MOST_HOSTS_DRAINED = 1_000


@ROUTES.serve(moves_api.MOVE)
async def move(call: Call, body: MoveBody) -> web.Response:
    hops = _hops(body.moves)
    if hops and (body.source, body.target) != (None, None):
        raise Invalid("moves: with a list of instances, `source` and `target` belong in each entry")
    if len({hop.target is None for hop in hops}) > 1:
        raise Invalid("moves: give `target` for every instance, or for none")
    if (despite_reservation := call.flag("despite_reservation")) or body.group:
        call.caller.require(Access.ADMINISTER, None)
    source, target = _host(body.source, "source"), _host(body.target, "target")
    wanted = MoveRequest(
        call.key,
        await call.uid_to_reshape(),
        hops,
        source,
        target,
        despite_reservation,
        call.flag("keep_wishes"),
        _group(call, body),
    )
    claimed = await call.replica.moves.claim(wanted)
    return reply(request_view(claimed.record), 201 if claimed.created else 200)


@ROUTES.serve(moves_api.CONFIRM_MOVE)
async def confirm(call: Call, body: SettleBody) -> web.Response:
    hops = _targeted(body.moves)
    return reply(request_view(await call.replica.moves.confirm(call.key, await call.uid_to_reshape(), hops)))


@ROUTES.serve(moves_api.ABORT_MOVE)
async def abort(call: Call, body: SettleBody) -> web.Response:
    hops = _targeted(body.moves)
    return reply(request_view(await call.replica.moves.abort(call.key, await call.uid_to_reshape(), hops)))


@ROUTES.serve(moves_api.DRAIN)
async def drain(call: Call, body: DrainBody) -> web.Response:
    goal, reason = Goal(_budget(call), drain=(call.name("name"),)), parse_reason(body.reason)
    if not call.flag("dry_run"):
        await call.replica.host_edits.set_state(call.name("name"), DRAINING, reason, call.caller.name)
    return reply(_plan_view(await call.replica.moves.plan(goal)))


@ROUTES.serve(moves_api.DRAIN_HOSTS)
async def drain_hosts(call: Call, body: DrainHostsBody) -> web.Response:
    seconds, where, reason = _budget(call), parse_where(body.where, "where"), parse_reason(body.reason)
    if not where:
        raise Invalid("where: is empty, and would drain every host")
    page = await call.replica.reads.hosts_passing(None, _MOST_HOSTS_DRAINED, HostFilter(where))
    if page.next:
        raise Invalid(f"where: more than {_MOST_HOSTS_DRAINED} hosts pass it; drain fewer at a time")
    if not (names := tuple(sorted(host.name for host in page.items))):
        raise NotFound("no host passes the selector")
    if not call.flag("dry_run"):
        await gather_all(call.replica.host_edits.set_state(name, DRAINING, reason, call.caller.name) for name in names)
    return reply(_plan_view(await call.replica.moves.plan(Goal(seconds, drain=names))))


@ROUTES.serve(moves_api.DEFRAG)
async def defrag(call: Call, body: DefragBody) -> web.Response:
    admit = await _blocked(call, body.admit)
    if admit and (body.hosts, body.where) != (None, None):
        raise Invalid("admit: `hosts` and `where` are for freeing hosts; give one goal or the other")
    if body.restore and (body.hosts, body.where, admit) != (None, None, None):
        raise Invalid("restore: cannot be combined with `hosts`, `where` or `admit`; give one goal")
    where = () if body.where is None else parse_where(body.where, "where")
    hosts = None if body.hosts is None else whole(body.hosts, "hosts")
    goal = Goal(
        _budget(call),
        None,
        admit,
        where,
        hosts,
        whole(body.max_moves, "max_moves"),
        body.worsen_wishes,
        body.restart_jobs,
        body.restore,
    )
    return reply(_plan_view(await call.replica.moves.plan(goal)))


@ROUTES.serve(moves_api.MISPLACED)
async def misplaced(call: Call) -> web.Response:
    survey = await call.replica.moves.misplaced.survey(MisplacedQuery(_budget(call), call.option("tenant")))
    return reply({"items": survey.items, "cut_short": survey.cut_short})


async def _blocked(call: Call, admit: msgspec.Raw) -> RequestSpec | None:
    if bytes(admit).startswith(b"{"):
        spec = await call.request_spec(admit)
        return await call.replica.profiles.size(spec) if spec.names_profiles else spec
    id: Any = decode(admit or b"null", object, "admit")
    if id is None:
        return None
    if not isinstance(id, str):
        raise Invalid("admit: give the id of a pending request, or a request")
    record = await call.replica.reads.request(call.tenant, check_name(id, "admit"))
    if record.state != PENDING:
        raise Invalid(f"admit: the request {id} is {record.state}, not pending")
    return record.spec


def _group(call: Call, body: MoveBody) -> GroupMove | None:
    if body.group is None:
        return None
    if not _targeted(body.moves):
        raise Invalid("moves: this field is required with `group`")
    requests = [
        Companion(check_name(each.id, f"{field}.id"), each.uid, _targeted(each.moves, f"{field}.moves"))
        for place, each in enumerate(body.group.requests)
        for field in [f"group.requests[{place}]"]
    ]
    if len({call.name("id"), *(each.id for each in requests)}) <= len(requests):
        raise Invalid("group.requests: a request is listed twice, or is the one in the path")
    return GroupMove(check_name(body.group.name, "group.name"), requests)


def _targeted(moves: list[HopBody] | None, field: str = "moves") -> list[Hop]:
    hops = _hops(moves, field)
    for place, hop in enumerate(hops):
        if hop.target is None:
            raise Invalid(f"{field}[{place}].target: this field is required")
    return hops


def _hops(moves: list[HopBody] | None, field: str = "moves") -> list[Hop]:
    return [
        Hop(
            check_name(each.member, f"{field}[{place}].member"),
            whole(each.index, f"{field}[{place}].index"),
            _host(each.source, f"{field}[{place}].source"),
            _host(each.target, f"{field}[{place}].target"),
        )
        for place, each in enumerate(moves or ())
    ]


def _host(name: str | None, field: str) -> str | None:
    return None if name is None else check_name(name, field)


def _budget(call: Call) -> float:
    given = call.http.query.get("budget")
    seconds = _BUDGET_SECONDS if given is None else parse_duration(given, "budget")
    if not 0 < seconds <= _LONGEST_BUDGET_SECONDS:
        raise Invalid(f"budget: must be above 0 and at most {_LONGEST_BUDGET_SECONDS:g}s")
    call.weigh(_PLAN_WEIGHT)
    return seconds


def _plan_view(plan: MovePlan) -> View:
    steps = [
        {
            "id": step.id,
            "tenant": step.tenant,
            "uid": step.uid,
            "moves": step.hops,
            "claimed": step.claimed,
            "despite_reservation": step.despite_reservation,
            "keep_wishes": step.keep_wishes,
            "worsens": step.worsens,
        }
        | ({"group": step.group} if step.group else {})
        for step in plan.steps
    ]
    return {"steps": steps, "stuck": plan.stuck, "freed": plan.freed, "cut_short": plan.cut_short}
