"""The handlers of hosts and pools."""

import asyncio
from collections.abc import Sequence

from aiohttp import web

from coordinator.moves.failure_detector import GRACE_SECONDS
from coordinator.routing.reads import HostFilter
from ringyard.api import hosts as hosts_api
from ringyard.api.decoding import decode
from ringyard.api.hosts import (
    HOST_STATES,
    CordonBody,
    HeartbeatBody,
    HostBody,
    HostsBody,
    LabelsBody,
    PoolBody,
    UncordonBody,
)
from ringyard.server.call import Call
from ringyard.server.host_parser import host_spec, label_changes, parse_gpus, parse_reason, pool_spec
from ringyard.server.replies import NO_CONTENT, BareReply, reply
from ringyard.server.reservation_routes import reservations_view
from ringyard.server.route import Lane, RouteTable
from ringyard.server.views import View, host_view, pool_view
from scheduler.model import limits
from scheduler.model.amounts import parse_duration
from scheduler.model.calendar import calendar_in
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import CORDONED, READY, Host, HostSpec
from scheduler.model.names import check_name
from scheduler.model.selectors import parse_selector

ROUTES = RouteTable()

_HOSTS_PER_TURN = 250
_HOSTS_PER_WEIGHT = 10
_HOSTS_IN_LOG = 20


@ROUTES.serve(hosts_api.PUT_HOST)
async def put_host(call: Call, body: HostBody) -> web.Response:
    spec = host_spec(body, name_in_path=call.name("name"))
    host, created = await call.replica.host_edits.describe(spec, call.option("if_revision"))
    return reply(_view(call, host), 201 if created else 200)


@ROUTES.serve(hosts_api.PUT_HOSTS)
async def put_hosts(call: Call, body: HostsBody) -> web.Response:
    entries = body.hosts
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
    return reply(hosts_api.HostCounts(created=created, updated=len(specs) - created))


@ROUTES.serve(hosts_api.GET_HOST)
async def get_host(call: Call) -> web.Response:
    return reply(_view(call, await call.replica.reads.host(call.name("name"))))


@ROUTES.serve(hosts_api.LIST_HOSTS)
async def list_hosts(call: Call) -> web.Response:
    selector = parse_selector(call.http.query.get("selector", ""), "selector")
    wanted, reads = HostFilter(selector, call.choice("state", HOST_STATES)), call.replica.reads
    page = await (reads.hosts(*call.page) if wanted == HostFilter() else reads.hosts_passing(*call.page, wanted))
    return reply({"items": _views(call, page.items), "next": page.next})


@ROUTES.serve(hosts_api.DELETE_HOST)
async def delete_host(call: Call) -> web.Response:
    await call.replica.host_edits.delete(call.name("name"))
    return web.Response(status=204)


@ROUTES.serve(hosts_api.CORDON)
async def cordon(call: Call, body: CordonBody) -> web.Response:
    reason, gpus = parse_reason(body.reason), parse_gpus(body.gpus)
    call.notes = _gpu_notes(gpus)
    host = await call.replica.host_edits.set_state(call.name("name"), CORDONED, reason, call.caller.name, gpus)
    return reply(_view(call, host))


@ROUTES.serve(hosts_api.UNCORDON)
async def uncordon(call: Call, body: UncordonBody) -> web.Response:
    gpus = parse_gpus(body.gpus)
    call.notes = _gpu_notes(gpus)
    return reply(_view(call, await call.replica.host_edits.set_state(call.name("name"), READY, gpus=gpus)))


def _gpu_notes(gpus: tuple[int, ...]) -> tuple[str, ...]:
    return (f"GPU {', '.join(map(str, gpus))}",) if gpus else ()


@ROUTES.serve(hosts_api.LABEL_HOST)
async def label_host(call: Call, body: LabelsBody) -> web.Response:
    name = call.name("name")
    return reply(_view(call, await call.replica.host_edits.relabel(name, label_changes(body.labels, name))))


@ROUTES.serve(hosts_api.SEND_HEARTBEAT, Lane.UNHURRIED)
async def heartbeat(call: Call, body: HeartbeatBody) -> BareReply:
    given = body.grace
    grace, (least, most) = None if given is None else parse_duration(given, "grace"), GRACE_SECONDS
    if grace is not None and not least <= grace <= most:
        raise Invalid(f"grace: must be from {least:g} to {most:g} seconds")
    await call.replica.moves.heartbeats.send(call.name("name"), grace)
    return NO_CONTENT


@ROUTES.serve(hosts_api.STOP_HEARTBEATS)
async def stop_heartbeats(call: Call) -> web.Response:
    await call.replica.moves.heartbeats.send(call.name("name"), 0.0)
    return web.Response(status=204)


def _view(call: Call, host: Host) -> View:
    return _views(call, [host])[0]


def _views(call: Call, hosts: Sequence[Host]) -> list[View]:
    context = call.replica.context
    calendar = calendar_in(context.shard.slice.config, context.world.wall_time())
    return [host_view(host, context.membership.ring) | reservations_view(host, calendar) for host in hosts]


@ROUTES.serve(hosts_api.PUT_POOL)
async def put_pool(call: Call, body: PoolBody) -> web.Response:
    spec = pool_spec(body, name_in_path=call.name("name"))
    pool, created = await call.replica.pools.describe(spec)
    return reply(pool_view(pool), 201 if created else 200)


@ROUTES.serve(hosts_api.GET_POOL)
async def get_pool(call: Call) -> web.Response:
    return reply(pool_view(await call.replica.pools.get(call.name("name"))))


@ROUTES.serve(hosts_api.LIST_POOLS)
async def list_pools(call: Call) -> web.Response:
    cursor, limit = call.page
    page = await call.replica.pools.page(cursor and check_name(cursor, "cursor"), limit)
    return reply({"items": [pool_view(pool) for pool in page.items], "next": page.next})


@ROUTES.serve(hosts_api.DELETE_POOL)
async def delete_pool(call: Call) -> web.Response:
    await call.replica.pools.delete(call.name("name"))
    return web.Response(status=204)
