"""The dashboard's routes and static files.

The routes under /dashboard are the page's own, and may change with any release.
"""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from aiohttp import hdrs, web

from coordinator.leader.request_index import RequestSearch
from ringyard.api import internal
from ringyard.api.requests import STATES
from ringyard.api.roles import Access
from ringyard.server.call import Call
from ringyard.server.dashboard.aggregator import AGGREGATOR, SHARED, HeatQuestion
from ringyard.server.replies import reply
from ringyard.server.reservation_routes import reservations_view
from ringyard.server.route import RouteTable
from ringyard.server.views import View, host_view, request_view
from scheduler.model.amounts import WHOLE, to_numbers
from scheduler.model.calendar import calendar_in
from scheduler.model.errors import Invalid, NotFound
from scheduler.model.names import shown
from scheduler.model.requests import RequestRecord
from scheduler.model.selectors import parse_selector

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser itself refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class _Asset(NamedTuple):
    body: bytes
    content_type: str
    tag: str


def asset_reply(name: str, request: web.BaseRequest) -> web.Response:
    asset = _assets().get(name)
    if asset is None:
        raise NotFound(f"the dashboard has no file {shown(name)}")
    headers = {**_HEADERS, "ETag": asset.tag}
    if asset.tag in request.headers.get(hdrs.IF_NONE_MATCH, ""):
        return web.Response(status=304, headers=headers)
    return web.Response(body=asset.body, content_type=asset.content_type, charset="utf-8", headers=headers)


@cache
def _assets() -> dict[str, _Asset]:
    assets = {}
    for file in (files(__package__) / "static").iterdir():
        if content_type := _TYPES.get(file.name.rpartition(".")[2]):
            body = file.read_bytes()
            assets[file.name] = _Asset(body, content_type, f'"{hashlib.sha256(body).hexdigest()[:24]}"')
    return assets


ROUTES = RouteTable()

_SPANS_SECONDS = {"5m": 300, "15m": 900, "1h": 3600}
_MAP_WEIGHT = 50


@ROUTES.serve(internal.GET_PAGE)
async def page(call: Call) -> web.Response:
    return asset_reply("index.html", call.http)


@ROUTES.serve(internal.GET_ASSET)
async def asset(call: Call) -> web.Response:
    return asset_reply(call.http.match_info["file"], call.http)


@ROUTES.serve(internal.GET_SESSION)
async def session(call: Call) -> web.Response:
    caller = call.caller
    return reply(
        {
            "replica": call.replica.context.name,
            "urls": {name: member.url for name, member in call.replica.context.membership.ring.members.items()},
            "name": caller.name,
            "role": caller.role,
            "tenant": caller.tenant,
            "may_submit": caller.may(Access.WRITE_REQUESTS),
            "may_administer": caller.may(Access.ADMINISTER),
            "request_states": STATES,
        }
    )


@ROUTES.serve(internal.GET_STATUS)
async def status(call: Call) -> web.Response:
    return await _shared(call, call.http.app[AGGREGATOR].status)


@ROUTES.serve(internal.GET_HISTORY)
async def history(call: Call) -> web.Response:
    seconds = _SPANS_SECONDS.get(call.http.query.get("span", "5m"))
    if seconds is None:
        raise Invalid(f"span: must be one of {', '.join(_SPANS_SECONDS)}")
    return await _shared(call, lambda: call.http.app[AGGREGATOR].series(seconds))


@ROUTES.serve(internal.GET_MAP)
async def heat_map(call: Call) -> web.Response:
    resource, by, where, known = (call.http.query.get(name, "") for name in ("resource", "by", "where", "known"))
    if not f"{resource}{by}{where}{known}".isprintable():
        raise Invalid("the query has a character that no name or label has")
    question = HeatQuestion(resource, by, parse_selector(where, "where"), tuple(known.split(",")))
    call.weigh(_MAP_WEIGHT)
    return await _shared(call, lambda: call.http.app[AGGREGATOR].heat_map(question))


@ROUTES.serve(internal.GET_HOST_PAGE)
async def host(call: Call) -> web.Response:
    """As GET /v1/hosts/{name}, with each device."""
    found = await call.replica.reads.host(call.name("name"))
    memory = found.spec.device_memory
    devices = [
        {"cell": cell, "share": (WHOLE - free_share) / WHOLE, "memory": memory, "memory_used": memory - free_memory}
        for cell, free_share, free_memory in zip(found.spec.device_cells, *found.free_devices(), strict=True)
    ]
    context = call.replica.context
    calendar = calendar_in(context.shard.slice.config, context.world.wall_time())
    return reply(host_view(found, context.membership.ring) | reservations_view(found, calendar) | {"devices": devices})


@ROUTES.serve(internal.LIST_EXPECTED)
async def expected(call: Call) -> web.Response:
    """Of a tenant that the token may not see, an entry tells only that there is one."""
    name, tenant, reports = call.name("name"), call.option("tenant"), call.replica.reports

    def named(record: RequestRecord, more: View) -> View:
        spec = record.spec
        return {"id": spec.id, "tenant": spec.tenant, **more} if tenant in (None, spec.tenant) else {}

    moves = [
        named(record, move)
        for record in await reports.on_host(name)
        if record.moves
        for move in request_view(record)["moves"]
        if move["target"] == name
    ]
    return reply({"moves": moves, "waiters": [named(record, {}) for record in await reports.reserving(name)]})


@ROUTES.serve(internal.LIST_SUMMARIES)
async def requests(call: Call) -> web.Response:
    """As GET /v1/requests, but newest first, and without the instances, of which a page can have 50,000."""
    (cursor, limit), text = call.page, call.http.query.get("find", "")
    if not text.isprintable():
        raise Invalid("find: it has a character that no id has")
    search = RequestSearch(limit, call.option("tenant"), call.choice("state", STATES), text, _place_of(cursor))
    found = await call.replica.request_index.search(search)
    following = f"{found.records[-1].submitted_at!r},{found.records[-1].spec.key}" if found.more else None
    return reply({"items": [_summary(record) for record in found.records], "next": following, "total": found.total})


@ROUTES.serve(internal.RELEASE_AS_SEEN)
async def release(call: Call) -> web.Response:
    await call.replica.releases.release(call.key, call.option("uid"), call.is_open, call.choice("state", STATES))
    return web.Response(status=204)


def _place_of(cursor: str | None) -> tuple[float, str] | None:
    if not cursor:
        return None
    at, _, key = cursor.partition(",")
    with contextlib.suppress(ValueError):
        if key.isprintable():
            return float(at), key
    raise Invalid("cursor: use the `next` of an earlier page, unchanged")


async def _shared(call: Call, work: Callable[[], Awaitable[View]]) -> web.Response:
    """Only for answers that are the same for every caller."""
    return reply(await call.http.app[SHARED].get(call.http.path_qs, work))


def _summary(record: RequestRecord) -> View:
    spec = record.spec
    return {
        "id": spec.id,
        "tenant": spec.tenant,
        "uid": record.uid,
        "state": record.state,
        "members": [{"count": member.count, "resources": to_numbers(member.resources)} for member in spec.members],
        "route": {"shards": record.route.shards, "coordinated": record.route.coordinated},
        "submitted_at": datetime.fromtimestamp(record.submitted_at, UTC),
    }
