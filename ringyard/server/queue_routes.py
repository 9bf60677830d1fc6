"""The routes for the queue, and for the life of a placed request."""

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

from aiohttp import web

from coordinator.queue.reports import Outlook
from coordinator.resizes import Resize
from ring.errors import GaveUp
from ringyard.server.call import Call
from ringyard.server.decoding import Body, decode
from ringyard.server.fields import AmountMap, Name, bounded
from ringyard.server.replies import reply
from ringyard.server.route import PAGE, Access, Route
from ringyard.server.views import View, hindrance_view, request_view
from scheduler.amounts import parse_amounts
from scheduler.errors import Invalid
from scheduler.names import check_name
from scheduler.requests import PENDING, RequestRecord

_OUTLOOK_SECONDS = 1.0


class ResizeBody(Body):
    resources: Annotated[AmountMap, bounded(minProperties=1)]
    """Those left out stay as they are, and 0 drops one."""
    member: Name | None = None
    """Needed if there are several."""


async def with_outlooks(call: Call, records: Sequence[RequestRecord]) -> list[View]:
    """While the coordinator is silent, a waiter shows the reasons that it was queued with, and no position."""
    outlooks: dict[str, Outlook] = {}
    if keys := [record.spec.key for record in records if record.state == PENDING]:
        with contextlib.suppress(GaveUp):
            outlooks = await call.replica.reports.outlooks(keys, _OUTLOOK_SECONDS)
    return [_view(record, outlooks.get(record.spec.key)) for record in records]


async def list_queue(call: Call) -> web.Response:
    after, limit = _window(call)
    waiters = await call.replica.reports.waiters(call.option("tenant"), after, limit)
    items = [_view(*each) for each in waiters.items]
    return reply({"items": items, "next": str(after + limit) if waiters.more else None, "total": waiters.total})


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


async def renew(call: Call) -> web.Response:
    return reply(request_view(await call.replica.lifecycle.renew(call.key, call.option("uid"))))


async def resize(call: Call) -> web.Response:
    body = decode(await call.body(), ResizeBody)
    if not body.resources:
        raise Invalid("resources: name at least one; those left out stay as they are, and 0 drops one")
    member = None if body.member is None else check_name(body.member, "member")
    amounts = parse_amounts(body.resources, "resources")
    wanted = Resize(call.key, await call.uid_to_reshape(), member, amounts)
    return reply(request_view(await call.replica.resizes.resize(wanted)))


def _window(call: Call) -> tuple[int, int]:
    cursor, limit = call.page
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise Invalid("cursor: use the `next` of an earlier page, unchanged")
    return int(cursor or 0), limit


def _view(record: RequestRecord, outlook: Outlook | None) -> View:
    view = request_view(record)
    if outlook and outlook.uid == record.uid:
        view["position"] = outlook.position
        if outlook.hindrance:
            view |= hindrance_view(outlook.hindrance)
        if outlook.starts_at is not None:
            view["expected_start"] = datetime.fromtimestamp(outlook.starts_at, UTC)
        if outlook.reserved:
            view["reserved"] = outlook.reserved
    return view


ROUTES = (
    Route("GET", "/v1/queue", list_queue, Access.READ_REQUESTS, (*PAGE, "tenant")),
    Route("GET", "/v1/hosts/{name}/instances", list_instances, Access.READ_REQUESTS, (*PAGE, "tenant")),
    Route("POST", "/v1/requests/{id}/renew", renew, Access.WRITE_REQUESTS, ("tenant", "uid")),
    Route("POST", "/v1/requests/{id}/resize", resize, Access.WRITE_REQUESTS, ("tenant", "uid")),
)
