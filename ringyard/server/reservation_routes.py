"""The handlers of the calendar, with the parser and the views of its windows."""

import math
from datetime import UTC, datetime

import msgspec
from aiohttp import web

from coordinator.calendar.windows import Proposal
from coordinator.explain.phrases import time_text
from ringyard.api import reservations as api
from ringyard.api.decoding import decode, whole
from ringyard.api.replies import Time, json_of
from ringyard.server.call import Call
from ringyard.server.config_routes import ConfigKind
from ringyard.server.host_parser import parse_where
from ringyard.server.replies import reply
from ringyard.server.route import RouteTable
from ringyard.server.views import View
from scheduler.model import limits
from scheduler.model.amounts import parse_duration
from scheduler.model.calendar import LAST_TIME, WINDOW, Calendar, Window, check_times
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import Host
from scheduler.model.names import check_name, check_text, shown
from scheduler.model.selectors import selector_form

ROUTES = RouteTable()


def parse_proposal(name: str, body: api.ReservationBody, now: float) -> Proposal:
    if body.name not in (None, name):
        raise Invalid(f"name: the body says {shown(body.name)}, but the path says {name}")
    if body.where is None and body.count is None:
        raise Invalid('where: this field is required; "" stands for every host')
    if body.count is not None and not 1 <= body.count <= limits.HOSTS_IN_CALL:
        raise Invalid(f"count: must be from 1 to {limits.HOSTS_IN_CALL}")
    if len(body.tenants) > api.MOST_TENANTS:
        raise TooLarge(f"tenants: {len(body.tenants)} tenants; the limit is {api.MOST_TENANTS}")
    every = 0.0 if body.every is None else round(parse_duration(body.every, "every"), 3)
    window = Window(
        parse_where(body.where, "where") if body.where else (),
        # Rounded down, and so already under way.
        math.floor(now * 1_000) / 1_000 if body.start is None else _time(body.start, "start"),
        math.inf if body.end is None else _time(body.end, "end"),
        every,
        tuple(sorted({check_name(each, "tenants") for each in body.tenants})),
        reason=check_text(body.reason, "reason", api.REASON_CHARS),
    )
    if body.every is not None and not every:
        raise Invalid("every: must be above 0; leave it out for a reservation that does not repeat")
    check_times(window)
    if window.span_at(now) is None:
        raise Invalid(f"end: {shown(body.end)} has passed; it is now {time_text(now)}")
    return Proposal(name, window, whole(body.count or 0, "count"), starts_now=body.start is None)


def _time(text: str, field: str) -> float:
    try:
        time = msgspec.convert(text, Time).timestamp()
    except msgspec.ValidationError:
        raise Invalid(
            f"{field}: {shown(text)} is not a time with a zone; "
            'write it like "2027-01-05T02:00:00Z" or "2027-01-05T03:00:00+01:00"'
        ) from None
    if not 0 <= time <= LAST_TIME:
        raise Invalid(f"{field}: must be in the years 1970 to {datetime.fromtimestamp(LAST_TIME, UTC).year}")
    return round(time, 3)


def reservations_view(host: Host, calendar: Calendar | None) -> View:
    """What a host's view gains from the calendar."""
    if calendar is None or not (occurrences := calendar.on(host.spec)):
        return {}
    times = [
        api.ReservedTime(
            name=each.name,
            start=datetime.fromtimestamp(each.start, UTC),
            end=_time_view(each.end),
            active=each.start <= calendar.now,
            tenants=each.window.tenants,
            reason=each.window.reason,
        )
        for each in sorted(occurrences, key=lambda each: each.start)
    ]
    return {"reservations": times}


def _time_view(time: float) -> datetime | None:
    return datetime.fromtimestamp(time, UTC) if time < math.inf else None


def _view(name: str, window: Window, now: float) -> View:
    span = window.span_at(now)
    view = json_of(api.Reservation)(
        name=name,
        state=api.ENDED if span is None else api.ACTIVE if span.start <= now else api.UPCOMING,
        where=selector_form(window.where),
        count=len(window.hosts) or None,
        start=datetime.fromtimestamp(window.start, UTC),
        end=_time_view(window.end),
        every=window.every or None,
        next_start=_time_view(span.start) if span else None,
        next_end=_time_view(span.end) if span else None,
        tenants=window.tenants,
        reason=window.reason,
    )
    return view | {"hosts": window.hosts} if window.hosts else view


async def _whole_view(call: Call, name: str, window: Window) -> View:
    coverage, only_tenant = await call.replica.windows.coverage(window), call.caller.tenant
    overlapping = [
        api.Overlap(tenant=tenant, id=id) if only_tenant in (None, tenant) else api.Overlap()
        for tenant, id in coverage.overlapping
    ]
    now = await call.replica.context.stamp()
    return _view(name, window, now) | {"hosts": coverage.hosts, "overlapping": overlapping}


async def _documents(call: Call) -> ConfigKind[Window]:
    """The windows as config documents, as they stand now. Only the leader stores one, so its `put` is not served."""
    now = await call.replica.context.stamp()

    def parse(name: str, data: bytes) -> Window:
        return parse_proposal(name, decode(data, api.ReservationBody), now).window

    return ConfigKind(WINDOW, "reservations", Window, parse, lambda name, window: _view(name, window, now))


@ROUTES.serve(api.PUT_RESERVATION)
async def put_reservation(call: Call, body: api.ReservationBody) -> web.Response:
    name = call.name("name")
    stored = await call.replica.windows.put(parse_proposal(name, body, await call.replica.context.stamp()))
    return reply(await _whole_view(call, name, stored.window), 201 if stored.created else 200)


@ROUTES.serve(api.GET_RESERVATION)
async def get_reservation(call: Call) -> web.Response:
    window = await (await _documents(call)).stored(call)
    return reply(await _whole_view(call, call.name("name"), window))


@ROUTES.serve(api.LIST_RESERVATIONS)
async def list_reservations(call: Call) -> web.Response:
    return await (await _documents(call)).page(call)


@ROUTES.serve(api.DELETE_RESERVATION)
async def delete_reservation(call: Call) -> web.Response:
    return await (await _documents(call)).delete(call)
