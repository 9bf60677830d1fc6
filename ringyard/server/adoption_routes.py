"""The route that books work where it already runs."""

from aiohttp import web

from coordinator.adoption import Outcome, adopt
from ring.errors import Fault
from ringyard.inventory.running import WORK_IN_CALL, AdoptionsBody, running_spec
from ringyard.server.call import Call
from ringyard.server.decoding import decode
from ringyard.server.replies import failed_entry, reply
from ringyard.server.route import Access, Route
from ringyard.server.views import View, request_view
from scheduler.adoption import Running
from scheduler.errors import Invalid, TooLarge


async def adopt_work(call: Call) -> web.Response:
    bodies, dry_run = decode(await call.body(), AdoptionsBody).work, call.flag("dry_run")
    if len(bodies) > WORK_IN_CALL:
        raise TooLarge(f"work: {len(bodies)} entries; the limit is {WORK_IN_CALL} in a call")
    call.weigh(len(bodies))
    works: dict[str, Running] = {}
    for index, body in enumerate(bodies):
        work = Running(running_spec(body, f"work[{index}]"), body.host, tuple(sorted(body.gpus)))
        if works.setdefault(work.spec.key, work) is not work:
            raise Invalid(f"work[{index}].id: {body.id} is listed twice")
    outcomes = await adopt(call.replica.context, call.replica.applier, list(works.values()), dry_run=dry_run)
    return reply({"results": [_result(outcome) for outcome in outcomes]})


def _result(outcome: Outcome) -> View:
    if isinstance(outcome, Fault):
        return failed_entry(outcome)
    return {"status": 201 if outcome.created else 200, "body": request_view(outcome.record)}


ROUTES = (Route("POST", "/v1/adoptions", adopt_work, Access.ADMINISTER, ("dry_run",)),)
