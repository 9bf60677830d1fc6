"""Count how each submission ends, on the replica that received it. This is the one part on the request path."""

import logging
from collections.abc import Awaitable, Callable

from ring.errors import Fault
from ringyard.server.call import Call
from ringyard.server.metrics.logs import log_step, requests_log
from ringyard.server.views import View
from scheduler.requests import RequestSpec

Submit = Callable[[Call, RequestSpec, bool], Awaitable[tuple[int, View]]]


def counted(submit: Submit) -> Submit:
    async def counting(call: Call, spec: RequestSpec, dry_run: bool) -> tuple[int, View]:
        if dry_run:
            return await submit(call, spec, dry_run)
        context = call.replica.context
        meter = context.meter
        began = meter.clock()
        try:
            answer = status, view = await submit(call, spec, dry_run)
        except Fault as fault:
            meter.time("submit", seconds := meter.clock() - began)
            meter.count("refusal", fault.code)
            if requests_log.isEnabledFor(logging.INFO):
                log_step(context.name, "submit", spec.key, fault.code, seconds, detail=fault.detail)
            raise
        meter.time("submit", seconds := meter.clock() - began)
        if status == 201:
            meter.count("placement", "coordinator" if view["route"]["coordinated"] else "shard")
        else:
            meter.count("queued" if status == 202 else "repeat")
        if requests_log.isEnabledFor(logging.INFO):
            outcome = "repeat" if status == 200 else view["state"]
            log_step(context.name, "submit", spec.key, outcome, seconds, uid=view["uid"], **view["route"])
        return answer

    return counting
