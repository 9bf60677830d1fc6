"""The routes under /v1/probes. A probe is read together with its last result, which the coordinator has."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime

import msgspec
from aiohttp import web
from msgspec import structs

from ring.errors import Fault
from ringyard.probes.schema import KIND, Probe, ProbeBody, probe_from
from ringyard.probes.status import STATUSES, Names, Status
from ringyard.server.call import Call
from ringyard.server.config_routes import ConfigKind, url_for
from ringyard.server.decoding import decode
from ringyard.server.route import PAGE, Access, Route
from ringyard.server.views import View

_STATUS_SECONDS = 3.0


def _view(name: str, probe: Probe) -> View:
    return {"name": name, **msgspec.to_builtins(probe)}


PROBES = ConfigKind(KIND, "probes", Probe, lambda name, body: probe_from(name, decode(body, ProbeBody)), _view)


async def list_probes(call: Call) -> web.Response:
    names = list(PROBES.of(await call.replica.config.current()))
    return await (await _with_status(call, names)).page(call)


async def get_probe(call: Call) -> web.Response:
    return await (await _with_status(call, [call.name("name")])).get(call)


async def _with_status(call: Call, names: list[str]) -> ConfigKind[Probe]:
    context = call.replica.context
    try:
        async with asyncio.timeout(_STATUS_SECONDS):
            found = (await context.link.call(context.membership.ring.coordinator, STATUSES, Names(names))).by_name
    except (Fault, TimeoutError):
        found = {}

    def view(name: str, probe: Probe) -> View:
        if probe.http:  # No other source's URL has a query.
            probe = structs.replace(probe, http=structs.replace(probe.http, url=url_for(call, probe.http.url)))
        return {**_view(name, probe), "status": _status_view(found.get(name))}

    return replace(PROBES, view=view)


def _status_view(status: Status | None) -> View:
    view: View = msgspec.to_builtins(status or Status("unknown"))
    if status and status.at is not None:
        return {**view, "at": datetime.fromtimestamp(status.at, UTC)}
    return view


ROUTES = (
    Route("GET", "/v1/probes", list_probes, Access.READ_PROBES, PAGE),
    Route("GET", "/v1/probes/{name}", get_probe, Access.READ_PROBES),
    Route("PUT", "/v1/probes/{name}", PROBES.put, Access.ADMINISTER),
    Route("DELETE", "/v1/probes/{name}", PROBES.delete, Access.ADMINISTER),
)
