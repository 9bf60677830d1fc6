"""The routes under /v1/hosts."""

import asyncio

from aiohttp import web

from coordinator.host_search import HostFilter
from coordinator.moves.pace import GRACE_SECONDS
from ringyard.server.call import Call
from ringyard.server.decoding import Body, decode
from ringyard.server.fields import DurationOrNone
from ringyard.server.replies import NO_CONTENT, BareReply, reply
from ringyard.server.route import PAGE, Access, Lane, Route
from ringyard.server.schemas import HostBody, HostsBody, host_spec
from ringyard.server.views import View, host_view
from scheduler import limits
from scheduler.durations import parse_duration
from scheduler.errors import Invalid, TooLarge
from scheduler.hosts import CORDONED, DRAINING, LOST, READY, Host, HostSpec
from scheduler.selectors import parse_selector

HOST_STATES = (READY, CORDONED, DRAINING, LOST)

_HOSTS_PER_TURN = 250
_HOSTS_PER_WEIGHT = 10
_HOSTS_IN_LOG = 20


class HeartbeatBody(Body):
    grace: DurationOrNone = None
    """The host is lost after so long without one."""


async def put_host(call: Call) -> web.Response:
    spec = host_spec(decode(await call.body(), HostBody), name_in_path=call.name("name"))
    host, created = await call.replica.host_edits.describe(spec, call.option("if_revision"))
    return reply(_view(call, host), 201 if created else 200)


async def put_hosts(call: Call) -> web.Response:
    entries = decode(await call.body(), HostsBody).hosts
    if len(entries) > limits.HOSTS_IN_CALL:
        raise TooLarge(f"hosts: {len(entries)} hosts; the limit is {limits.HOSTS_IN_CALL} in a call")
    call.weigh(len(entries) // _HOSTS_PER_WEIGHT)
    specs: dict[str, HostSpec] = {}
    for index, entry in enumerate(entries):
        field = f"hosts[{index}]"
        spec = host_spec(decode(entry, HostBody, field), field)
        if specs.setdefault(spec.name, spec) is not spec:
            raise Invalid(f"{field}.name: the host {spec.name} is listed twice")
        if index % _HOSTS_PER_TURN == 0:
            await asyncio.sleep(0)
    names = ", ".join(list(specs)[:_HOSTS_IN_LOG])
    call.notes = (names if len(specs) <= _HOSTS_IN_LOG else f"{names} and {len(specs) - _HOSTS_IN_LOG} more",)
    created = await call.replica.host_edits.describe_many(list(specs.values()))
    return reply({"created": created, "updated": len(specs) - created})


async def get_host(call: Call) -> web.Response:
    return reply(_view(call, await call.replica.reads.host(call.name("name"))))


async def list_hosts(call: Call) -> web.Response:
    selector = parse_selector(call.http.query.get("selector", ""), "selector")
    wanted, reads = HostFilter(selector, call.choice("state", HOST_STATES)), call.replica.reads
    page = await (reads.hosts(*call.page) if wanted == HostFilter() else reads.hosts_passing(*call.page, wanted))
    return reply({"items": [_view(call, host) for host in page.items], "next": page.next})


async def delete_host(call: Call) -> web.Response:
    await call.replica.host_edits.delete(call.name("name"))
    return web.Response(status=204)


async def cordon(call: Call) -> web.Response:
    return reply(_view(call, await call.replica.host_edits.set_state(call.name("name"), CORDONED)))


async def uncordon(call: Call) -> web.Response:
    return reply(_view(call, await call.replica.host_edits.set_state(call.name("name"), READY)))


async def heartbeat(call: Call) -> BareReply:
    given = decode(await call.body() or b"{}", HeartbeatBody).grace
    grace, (least, most) = None if given is None else parse_duration(given, "grace"), GRACE_SECONDS
    if grace is not None and not least <= grace <= most:
        raise Invalid(f"grace: must be from {least:g} to {most:g} seconds")
    await call.replica.moves.heartbeats.send(call.name("name"), grace)
    return NO_CONTENT


async def stop_heartbeats(call: Call) -> web.Response:
    await call.replica.moves.heartbeats.send(call.name("name"), 0.0)
    return web.Response(status=204)


def _view(call: Call, host: Host) -> View:
    return host_view(host, call.replica.context.membership.ring)


ROUTES = (
    Route("GET", "/v1/hosts", list_hosts, Access.READ_CLUSTER, (*PAGE, "selector", "state")),
    Route("POST", "/v1/hosts", put_hosts, Access.ADMINISTER),
    Route("GET", "/v1/hosts/{name}", get_host, Access.READ_HOST),
    Route("PUT", "/v1/hosts/{name}", put_host, Access.DESCRIBE_HOST, ("if_revision",)),
    Route("DELETE", "/v1/hosts/{name}", delete_host, Access.ADMINISTER),
    Route("POST", "/v1/hosts/{name}/cordon", cordon, Access.ADMINISTER),
    Route("POST", "/v1/hosts/{name}/uncordon", uncordon, Access.ADMINISTER),
    Route("POST", "/v1/hosts/{name}/heartbeat", heartbeat, Access.REPORT_HOST, lane=Lane.UNHURRIED),
    Route("DELETE", "/v1/hosts/{name}/heartbeat", stop_heartbeats, Access.DESCRIBE_HOST),
)
