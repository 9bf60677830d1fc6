"""The routes for named profiles, and for what has been learned of a profile's usage."""

from aiohttp import web

from coordinator.profiles.sizing import KIND, Named
from ringyard.server.call import Call
from ringyard.server.config_routes import ConfigKind
from ringyard.server.decoding import decode
from ringyard.server.profile_schemas import ReportBody, learned_view, parse_profile, parse_report, profile_view
from ringyard.server.replies import reply
from ringyard.server.route import PAGE, Access, Route

PROFILES = ConfigKind(KIND, "profiles", Named, parse_profile, profile_view)

_SAMPLES_PER_WEIGHT = 100


async def report_usage(call: Call) -> web.Response:
    body = decode(await call.body(), ReportBody)
    call.weigh(len(body.samples) // _SAMPLES_PER_WEIGHT)
    await call.replica.profiles.learned.report(call.tenant, call.name("name"), parse_report(body))
    return web.Response(status=204)


async def get_usage(call: Call) -> web.Response:
    return reply(learned_view(await call.replica.profiles.learned.get(call.tenant, call.name("name"))))


async def list_usage(call: Call) -> web.Response:
    page = await call.replica.profiles.learned.page(*call.page, call.option("tenant"))
    return reply({"items": [learned_view(profile) for profile in page.items], "next": page.next})


async def forget_usage(call: Call) -> web.Response:
    await call.replica.profiles.learned.forget(call.tenant, call.name("name"))
    return web.Response(status=204)


ROUTES: tuple[Route, ...] = (
    *PROFILES.routes(),
    Route("GET", "/v1/usage", list_usage, Access.READ_REQUESTS, (*PAGE, "tenant")),
    Route("GET", "/v1/profiles/{name}/usage", get_usage, Access.READ_REQUESTS, ("tenant",)),
    Route("POST", "/v1/profiles/{name}/usage", report_usage, Access.REPORT_USAGE, ("tenant",)),
    Route("DELETE", "/v1/profiles/{name}/usage", forget_usage, Access.WRITE_REQUESTS, ("tenant",)),
)
