"""The handlers of requests: submitting, adopting, reading, the queue, leases, resizing and releasing."""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime

from aiohttp import web
from msgspec import structs

from coordinator.queue.reports import Outlook
from coordinator.request_edits import Scale
from coordinator.resizes import Resize
from coordinator.routing.adoption import Outcome, adopt
from ring.errors import Fault, GaveUp
from ringyard.api import requests as requests_api
from ringyard.api.requests import STATES, WORK_IN_CALL, AdoptionsBody, BatchBody, FailureBody, ResizeBody, UpdateBody
from ringyard.inventory.running import running_spec
from ringyard.server.access.change_log import log_execution
from ringyard.server.call import Call
from ringyard.server.event_routes import polled_request
from ringyard.server.metrics.logs import counted
from ringyard.server.replies import NO_CONTENT, BareReply, bare_reply, failed_entry, reply
from ringyard.server.request_parser import parse_annotations, parse_count, parse_terms
from ringyard.server.route import Lane, RouteTable
from ringyard.server.views import View, evictions_view, pending_reason_view, request_view
from scheduler.model import limits
from scheduler.model.amounts import parse_amounts
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import check_name
from scheduler.model.requests import PENDING, RequestRecord, RequestSpec, request_key
from scheduler.placement.adoption import RunningInstance

ROUTES = RouteTable()

_OUTLOOK_SECONDS = 1.0
_CAUSE_CHARS = 1000


@ROUTES.serve(requests_api.SUBMIT, Lane.QUICK)
async def submit(call: Call) -> BareReply:
    status, view = await _submit(call, await call.request_spec(await call.body()), call.flag("dry_run"))
    return bare_reply(view, status)


@ROUTES.serve(requests_api.SUBMIT_BATCH)
async def submit_batch(call: Call, body: BatchBody) -> web.Response:
    entries, dry_run = body.requests, call.flag("dry_run")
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

    # An entry is sent after the earlier ones that its `after` names.
    answered = {key: asyncio.Event() for key in by_id} if any(each[0][1].after for each in by_id.values()) else {}

    async def in_order(same_id: list[tuple[int, RequestSpec]]) -> None:
        for index, spec in same_id:
            for key in (request_key(spec.tenant, id) for id in spec.after if answered):
                if key in by_id and by_id[key][0][0] < index:
                    await answered[key].wait()
            try:
                status, view = await _submit(call, spec, dry_run)
                results[index] = {"status": status, "body": view}
            except Fault as fault:
                results[index] = failed_entry(fault)
            if answered:
                answered[spec.key].set()

    await asyncio.gather(*map(in_order, by_id.values()))
    return reply({"results": results})


@ROUTES.serve(requests_api.GET_REQUEST)
async def get_request(call: Call) -> web.Response:
    (view,) = await with_outlooks(call, [await polled_request(call, call.choice("state", STATES))])
    return reply(view)


@ROUTES.serve(requests_api.LIST_REQUESTS)
async def list_requests(call: Call) -> web.Response:
    page = await call.replica.reads.requests(
        *call.page,
        tenant=call.option("tenant"),
        state=call.choice("state", STATES),
        array=call.option("array"),
        group=call.option("group"),
    )
    return reply({"items": await with_outlooks(call, page.items), "next": page.next})


@ROUTES.serve(requests_api.RELEASE, Lane.QUICK)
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
    by = call.caller.name if call.replica.history else ""
    record, created = await call.replica.router.submit(
        booked, call.is_open, dry_run=dry_run, asked=asked, submitted_by=by
    )
    view = request_view(record)
    view["evicts"] = evictions_view(record, call.caller.tenant) if created or not dry_run else []
    if dry_run:
        return 200, view | {"dry_run": True}
    return (202 if record.state == PENDING else 201) if created else 200, view


@ROUTES.serve(requests_api.ADOPT)
async def adopt_work(call: Call, body: AdoptionsBody) -> web.Response:
    bodies, dry_run = body.work, call.flag("dry_run")
    if len(bodies) > WORK_IN_CALL:
        raise TooLarge(f"work: {len(bodies)} entries; the limit is {WORK_IN_CALL} in a call")
    call.weigh(len(bodies))
    works: dict[str, RunningInstance] = {}
    for index, entry in enumerate(bodies):
        spec = structs.replace(running_spec(entry, f"work[{index}]"), annotations=parse_annotations(entry.annotations))
        work = RunningInstance(spec, entry.host, tuple(sorted(entry.gpus)))
        if works.setdefault(work.spec.key, work) is not work:
            raise Invalid(f"work[{index}].id: {entry.id} is listed twice")
    replica, by = call.replica, call.caller.name if call.replica.history else ""
    outcomes = await adopt(replica.context, replica.applier, list(works.values()), dry_run=dry_run, submitted_by=by)
    return reply({"results": [_adoption_result(outcome) for outcome in outcomes]})


def _adoption_result(outcome: Outcome) -> View:
    if isinstance(outcome, Fault):
        return failed_entry(outcome)
    return {"status": 201 if outcome.created else 200, "body": request_view(outcome.record)}


async def with_outlooks(call: Call, records: Sequence[RequestRecord]) -> list[View]:
    """While the coordinator is silent, a waiter shows the reasons that it was queued with, and no position."""
    outlooks: dict[str, Outlook] = {}
    if keys := [record.spec.key for record in records if record.state == PENDING]:
        with contextlib.suppress(GaveUp):
            outlooks = await call.replica.reports.outlooks(keys, _OUTLOOK_SECONDS)
    return [_waiter_view(record, outlooks.get(record.spec.key)) for record in records]


@ROUTES.serve(requests_api.LIST_QUEUE)
async def list_queue(call: Call) -> web.Response:
    after, limit = _window(call)
    waiters = await call.replica.reports.waiters(call.option("tenant"), after, limit)
    items = [_waiter_view(*each) for each in waiters.items]
    return reply({"items": items, "next": str(after + limit) if waiters.more else None, "total": waiters.total})


@ROUTES.serve(requests_api.LIST_INSTANCES)
async def list_instances(call: Call) -> web.Response:
    name, tenant, (after, limit) = call.name("name"), call.option("tenant"), _window(call)
    await call.replica.reads.host(name)
    records = [each for each in await call.replica.reports.on_host(name) if tenant in (None, each.spec.tenant)]
    items = [
        {"request": record.spec.id, "tenant": record.spec.tenant, "uid": record.uid, **instance}
        for record in sorted(records, key=lambda record: record.uid)
        for instance in request_view(record)["instances"]
        if instance["host"] == name
    ]
    return reply(
        {"items": items[after : after + limit], "next": str(after + limit) if len(items) > after + limit else None}
    )


@ROUTES.serve(requests_api.RENEW)
async def renew(call: Call) -> web.Response:
    return reply(request_view(await call.replica.lifecycle.renew(call.key, call.option("uid"))))


@ROUTES.serve(requests_api.FAIL_REQUEST)
async def fail_request(call: Call, body: FailureBody) -> web.Response:
    if body.ends and not body.cause:
        raise Invalid("cause: say why the request has failed")
    record = await call.replica.lifecycle.fail(call.key, call.option("uid"), body.cause[:_CAUSE_CHARS], ends=body.ends)
    return reply(request_view(record))


@ROUTES.serve(requests_api.RESIZE)
async def resize(call: Call, body: ResizeBody) -> web.Response:
    member = None if body.member is None else check_name(body.member, "member")
    if body.count is not None:
        if body.resources is not None:
            raise Invalid("count: change either `count` or `resources` in one call")
        scale = Scale(call.key, await call.uid_to_reshape(), member, parse_count(body.count))
        return reply(request_view(await call.replica.scaling.scale(scale)))
    if not body.resources:
        raise Invalid("resources: name at least one, or give `count`; those left out stay as they are, and 0 drops one")
    amounts = parse_amounts(body.resources, "resources")
    wanted = Resize(call.key, await call.uid_to_reshape(), member, amounts)
    return reply(request_view(await call.replica.resizes.resize(wanted)))


@ROUTES.serve(requests_api.UPDATE_REQUEST)
async def update_request(call: Call, body: UpdateBody) -> web.Response:
    terms = parse_terms(body)
    await call.require_priority(terms.priority or 0)
    record = await call.replica.term_edits.change(call.key, await call.uid_to_reshape(), terms)
    (view,) = await with_outlooks(call, [record])
    return reply(view)


def _window(call: Call) -> tuple[int, int]:
    cursor, limit = call.page
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise Invalid("cursor: use the `next` of an earlier page, unchanged")
    return int(cursor or 0), limit


def _waiter_view(record: RequestRecord, outlook: Outlook | None) -> View:
    view = request_view(record)
    if outlook and outlook.uid == record.uid:
        view["position"] = outlook.position
        if outlook.pending_reason:
            view |= pending_reason_view(outlook.pending_reason)
        if outlook.starts_at is not None:
            view["expected_start"] = datetime.fromtimestamp(outlook.starts_at, UTC)
        if outlook.reserved:
            view["reserved"] = outlook.reserved
    return view
