"""The handlers that explain an answer. They take a request as a submit does, and change nothing."""

from aiohttp import web

from coordinator.explain.explainer import BUDGET_SECONDS, FITS, LONGEST_BUDGET_SECONDS, Explainer, Explanation
from ringyard.api import explain as explain_api
from ringyard.server.call import Call
from ringyard.server.replies import reply
from ringyard.server.route import RouteTable
from ringyard.server.views import View, evictions_view, request_view, spec_view
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.requests import RequestRecord, RequestSpec

ROUTES = RouteTable()

_WEIGHT = 20  # Each of these calls may make many dry runs.


@ROUTES.serve(explain_api.PLAN)
async def plan(call: Call) -> web.Response:
    spec = await _booked(call)
    record, wishes = await _explainer(call).plan(spec)
    return reply(_placement_view(record) | {"wishes": wishes, "evicts": evictions_view(record, call.caller.tenant)})


@ROUTES.serve(explain_api.EXPLAIN)
async def explain(call: Call) -> web.Response:
    spec = await _booked(call)
    return reply(_explanation_view(call, await _explainer(call).explain(spec, call.option("host"))))


@ROUTES.serve(explain_api.EXPLAIN_REQUEST)
async def explain_stored(call: Call) -> web.Response:
    record = await call.replica.reads.request(call.tenant, call.name("id"))
    return reply(_explanation_view(call, await _explainer(call).explain_stored(record, call.option("host"))))


@ROUTES.serve(explain_api.CAPACITY)
async def capacity(call: Call) -> web.Response:
    spec = await _booked(call)
    return reply(await _explainer(call).capacity(spec))


async def _booked(call: Call) -> RequestSpec:
    spec = await call.request_spec(await call.body())
    return await call.replica.profiles.size(spec) if spec.names_profiles else spec


def _explainer(call: Call) -> Explainer:
    given = call.http.query.get("budget")
    seconds = BUDGET_SECONDS if given is None else parse_duration(given, "budget")
    if not 0 < seconds <= LONGEST_BUDGET_SECONDS:
        raise Invalid(f"budget: must be above 0 and at most {LONGEST_BUDGET_SECONDS:g}s")
    call.weigh(_WEIGHT)
    return Explainer(call.replica, call.is_open, seconds)


def _placement_view(record: RequestRecord) -> View:
    view = request_view(record)
    return {"instances": view["instances"], "route": view["route"]}


def _explanation_view(call: Call, found: Explanation) -> View:
    suggestions = [
        {"kind": each.kind, "text": each.text, "request": spec_view(each.trial.spec), "uncordon": each.trial.uncordoned}
        for each in found.suggestions
    ]
    return {
        "outcome": found.outcome,
        "detail": found.detail,
        "members": found.summary.members,
        "policies": found.summary.policies,
        "host": found.host,
        "conflict": found.conflict,
        "suggestions": suggestions,
        **(_placement_view(found.record) if found.record else {"instances": [], "route": None}),
        "wishes": found.wishes,
        "evicts": evictions_view(found.record, call.caller.tenant) if found.record and found.outcome == FITS else [],
        "cut_short": found.cut_short,
    }
