"""The routes about the ledger's identity, and the check of a call that is meant for one incarnation of it."""

from aiohttp import web

from coordinator.backup.ranges import check_ledger_id
from ringyard.client.wire import INCARNATION_HEADER
from ringyard.server.call import Call
from ringyard.server.replies import reply
from ringyard.server.route import Access, Route
from scheduler.records import Identity

_UNPINNED = ("/v1/identity", "/v1/hosts/{name}/identity", "/v1/events")
"""These tell a caller of the change."""


async def check_incarnation(route: Route, call: Call) -> None:
    if route.access is not Access.OPEN and route.path not in _UNPINNED:
        await call.replica.identities.require(call.http.headers[INCARNATION_HEADER])


async def get_identity(call: Call) -> web.Response:
    return _reply(await call.replica.identities.read())


async def accept_ledger(call: Call) -> web.Response:
    return _reply(await call.replica.identities.accept(check_ledger_id(call.name("ledger"))))


def _reply(identity: Identity) -> web.Response:
    return reply({"ledger": identity.id, "incarnation": identity.incarnation, "accepted": identity.accepted})


ROUTES = (
    Route("GET", "/v1/identity", get_identity, Access.READ_CLUSTER),
    Route("GET", "/v1/hosts/{name}/identity", get_identity, Access.READ_HOST),
    Route("PUT", "/v1/identity/accepted/{ledger}", accept_ledger, Access.ADMINISTER),
)
