"""The routes under /v1/requests, and /v1/batch."""

import asyncio

from aiohttp import web

from ring.errors import Fault
from ringyard.server.access.change_log import log_execution
from ringyard.server.call import Call
from ringyard.server.decoding import decode
from ringyard.server.event_routes import polled_request
from ringyard.server.metrics.submissions import counted
from ringyard.server.queue_routes import with_outlooks
from ringyard.server.replies import NO_CONTENT, BareReply, bare_reply, failed_entry, reply
from ringyard.server.request_schemas import BatchBody
from ringyard.server.route import PAGE, Access, Lane, Route
from ringyard.server.views import View, evictions_view, request_view
from scheduler import limits
from scheduler.errors import TooLarge
from scheduler.requests import PENDING, RequestSpec

STATES = ("pending", "placed", "expired", "preempted", "succeeded", "failed")


async def submit(call: Call) -> BareReply:
    status, view = await _submit(call, await call.request_spec(await call.body()), call.flag("dry_run"))
    return bare_reply(view, status)


async def submit_batch(call: Call) -> web.Response:
    entries, dry_run = decode(await call.body(), BatchBody).requests, call.flag("dry_run")
    if len(entries) > limits.REQUESTS_IN_BATCH:
        raise TooLarge(f"requests: {len(entries)} requests; the limit is {limits.REQUESTS_IN_BATCH} in a batch")
    results: list[View] = [{}] * len(entries)
    by_id: dict[str, list[tuple[int, RequestSpec]]] = {}
    for index, entry in enumerate(entries):
        try:
            spec = await call.request_spec(entry)
        except Fault as fault:
            results[index] = failed_entry(fault)
        else:
            by_id.setdefault(spec.key, []).append((index, spec))

    async def in_order(same_id: list[tuple[int, RequestSpec]]) -> None:
        for index, spec in same_id:
            try:
                status, view = await _submit(call, spec, dry_run)
                results[index] = {"status": status, "body": view}
            except Fault as fault:
                results[index] = failed_entry(fault)

    await asyncio.gather(*map(in_order, by_id.values()))
    return reply({"results": results})


async def get_request(call: Call) -> web.Response:
    (view,) = await with_outlooks(call, [await polled_request(call, call.choice("state", STATES))])
    return reply(view)


async def list_requests(call: Call) -> web.Response:
    page = await call.replica.reads.requests(
        *call.page, tenant=call.option("tenant"), state=call.choice("state", STATES)
    )
    return reply({"items": await with_outlooks(call, page.items), "next": page.next})


async def release(call: Call) -> BareReply:
    await call.replica.releases.release(call.key, call.option("uid"), call.is_open)
    return NO_CONTENT


@counted
async def _submit(call: Call, spec: RequestSpec, dry_run: bool) -> tuple[int, View]:
    if spec.executes and not dry_run:
        call.caller.require_execution()
        log_execution(call, spec)
    booked = await call.replica.profiles.size(spec) if spec.names_profiles else spec
    asked = None if booked is spec or booked == spec else spec
    record, created = await call.replica.router.submit(booked, call.is_open, dry_run=dry_run, asked=asked)
    view = request_view(record)
    view["evicts"] = evictions_view(record, call.caller.tenant) if created or not dry_run else []
    if dry_run:
        return 200, view | {"dry_run": True}
    return (202 if record.state == PENDING else 201) if created else 200, view


ROUTES = (
    Route("GET", "/v1/requests", list_requests, Access.READ_REQUESTS, (*PAGE, "state", "tenant")),
    Route("POST", "/v1/requests", submit, Access.WRITE_REQUESTS, ("dry_run", "tenant"), Lane.QUICK),
    Route("GET", "/v1/requests/{id}", get_request, Access.READ_REQUESTS, ("tenant", "wait", "state")),
    Route("DELETE", "/v1/requests/{id}", release, Access.WRITE_REQUESTS, ("tenant", "uid"), Lane.QUICK),
    Route("POST", "/v1/batch", submit_batch, Access.WRITE_REQUESTS, ("dry_run", "tenant")),
)
