"""The stream of server-sent events, and long polls."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import msgspec
from aiohttp import web

from coordinator.events.entries import KINDS, Cursor, Event, Filter, parse_cursor
from ring.errors import Unavailable
from ringyard.api import cluster as cluster_api
from ringyard.api.endpoints import LONGEST_POLL_SECONDS
from ringyard.api.roles import Forbidden, Unauthenticated
from ringyard.server.call import Call
from ringyard.server.route import RouteTable
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.names import did_you_mean, shown
from scheduler.model.requests import PENDING, RequestRecord, request_key

ROUTES = RouteTable()
T = TypeVar("T")
STREAM_SECONDS = 300.0
HEARTBEAT_SECONDS = 10.0

_LAST_EVENT_ID = "Last-Event-ID"
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_encode = msgspec.json.Encoder().encode


@ROUTES.serve(cluster_api.STREAM_EVENTS)
async def stream_events(call: Call) -> web.StreamResponse:
    wanted, after = Filter(_kinds(call), call.option("tenant"), call.option("name")), _after(call)
    response = web.StreamResponse(headers=_HEADERS)
    if call.http.method == "HEAD":
        return response
    now, last_sent = call.replica.context.world.now, 0.0

    async def send(events: list[Event], cursor: Cursor) -> None:
        nonlocal last_sent
        call.identify_again()
        if not response.prepared:
            _step_out(call)
            await response.prepare(call.http)
        elif not events and now() < last_sent + HEARTBEAT_SECONDS:
            return
        last_sent = now()
        blocks = [b"id: %s\ndata: %s\n\n" % (event.id.encode(), _encode(event)) for event in events]
        # The heartbeat has an id, or a reader whose filter passes little would fall behind the journal.
        await response.write(b"".join(blocks) or f"id: {cursor}\n\n".encode())

    try:
        with contextlib.suppress(ConnectionError):
            await call.replica.events.stream(after, wanted, send, STREAM_SECONDS, call.is_open)
    except (Unavailable, Unauthenticated, Forbidden):
        if not response.prepared:  # Otherwise the stream just ends, and its reader resumes elsewhere.
            raise
    if not response.prepared:
        raise Unavailable("this replica is shutting down; use another")
    return response


async def poll(call: Call, names: Iterable[str], read: Callable[[], Awaitable[T]], settled: Callable[[T], bool]) -> T:
    """For up to `?wait=`, read again whenever the journal lists one of the names, until the value is settled."""
    if not (seconds := min(parse_duration(call.http.query.get("wait", 0), "wait"), LONGEST_POLL_SECONDS)):
        return await read()

    async def read_and_step_out() -> T:
        value = await read()
        _step_out(call)
        return value

    value = await call.replica.events.poll(names, read_and_step_out, settled, seconds, call.is_open)
    call.identify_again()
    return value


async def polled_request(call: Call, state: str | None) -> RequestRecord:
    """The request in the path; with `?wait=`, once it has left the state or its id has another holder."""
    tenant, id = call.tenant, call.name("id")
    if state and "wait" not in call.http.query:
        raise Invalid("state: needs `wait`, the time to wait for the request to leave that state")
    first_uid = None

    def settled(record: RequestRecord) -> bool:
        nonlocal first_uid
        first_uid = first_uid or record.uid
        return record.state != (state or PENDING) or record.uid != first_uid

    return await poll(call, [request_key(tenant, id)], lambda: call.replica.reads.request(tenant, id), settled)


def _step_out(call: Call) -> None:
    """Listening is no work in flight, and has limits of its own."""
    if call.ticket:
        call.ticket.step_out()


def _kinds(call: Call) -> tuple[str, ...]:
    given = [kind.strip() for kind in call.http.query.get("kind", ",".join(KINDS)).split(",")]
    for kind in given:
        if kind not in KINDS:
            raise Invalid(f"kind: {shown(kind)} is none of {', '.join(KINDS)}{did_you_mean(kind, KINDS)}")
    return tuple(kind for kind in KINDS if kind in given)


def _after(call: Call) -> Cursor | None:
    """The header wins, since a browser that reconnects sends it along with its first URL."""
    if last := call.http.headers.get(_LAST_EVENT_ID):
        return parse_cursor(last, _LAST_EVENT_ID)
    return parse_cursor(call.http.query["after"], "after") if "after" in call.http.query else None
