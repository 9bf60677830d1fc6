"""The routes under /v1/metrics and /v1/state."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from ring.hashring import Ring
from ringyard.server.access.roles import Unauthenticated
from ringyard.server.call import Call
from ringyard.server.decoding import decode
from ringyard.server.policy_schemas import ReadingsBody, StateBody, ttl_of
from ringyard.server.replies import NO_CONTENT, BareReply, reply
from ringyard.server.route import Access, Lane, Route
from ringyard.server.views import host_view
from scheduler.errors import TooLarge
from scheduler.hosts import Host
from scheduler.loading import read_hosts
from scheduler.names import check_name
from scheduler.policy import limits

Handler = Callable[[Call], Awaitable[web.Response]]

_HOSTS_PER_WEIGHT = 10


async def report_host(call: Call) -> BareReply:
    return await _report(call, call.name("name"))


async def report_site(call: Call) -> BareReply:
    return await _report(call, None)


async def get_state(call: Call) -> web.Response:
    return await _state(call, [name for name in call.http.query.get("hosts", "").split(",") if name])


async def post_state(call: Call) -> web.Response:
    return await _state(call, decode(await call.body(), StateBody).hosts)


async def _report(call: Call, host: str | None) -> BareReply:
    body = decode(await call.body(), ReadingsBody)
    await call.replica.chain.readings.report(host, body.values, ttl_of(body))
    return NO_CONTENT


async def _state(call: Call, asked: list[str]) -> web.Response:
    """Hosts that do not exist are left out: one may have been deleted since a plug-in was told of it."""
    if len(asked) > limits.HOSTS_IN_STATE:
        raise TooLarge(f"hosts: {len(asked)} hosts; the limit is {limits.HOSTS_IN_STATE} in a call")
    names = list(dict.fromkeys(check_name(name, "hosts") for name in asked))
    call.weigh(len(names) // _HOSTS_PER_WEIGHT)
    context, readings = call.replica.context, call.replica.chain.readings

    async def read(_ring: Ring) -> dict[str, Host]:
        await context.shard.barrier()
        return await read_hosts(context.store, names)

    hosts, metrics = await context.persist(read), await readings.of_hosts(names)
    views = [
        host_view(hosts[name], context.membership.ring) | {"metrics": metrics.get(name, {})}
        for name in names
        if name in hosts
    ]
    return reply({"hosts": views, "site": await readings.of_site()})


def _for_plugins(handler: Handler) -> Handler:
    """The secret in the path stands in for a token."""

    async def checked(call: Call) -> web.Response:
        if not call.replica.chain.plugins.honours(call.http.match_info["secret"]):
            raise Unauthenticated("this state_url is unknown or has expired; use the one in the plug-in's latest call")
        if call.ticket:
            call.ticket.enter()
        return await handler(call)

    return checked


ROUTES = (
    Route("PUT", "/v1/metrics/hosts/{name}", report_host, Access.REPORT_HOST, lane=Lane.UNHURRIED),
    Route("PUT", "/v1/metrics/site", report_site, Access.ADMINISTER),
    Route("GET", "/v1/state", get_state, Access.READ_CLUSTER, ("hosts",)),
    Route("POST", "/v1/state", post_state, Access.READ_CLUSTER),
    Route("GET", "/v1/state/{secret}", _for_plugins(get_state), Access.OPEN, ("hosts",)),
    Route("POST", "/v1/state/{secret}", _for_plugins(post_state), Access.OPEN),
)
