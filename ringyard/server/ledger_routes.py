"""The handlers of the ledger as a whole: its identity, and the stored records that backup, restore and audit carry."""

from aiohttp import web

from coordinator.backup.messages import LedgerBegin, LedgerCatchUp, LedgerPart, Repair
from coordinator.backup.validation import check_ledger_id
from ringyard.api import cluster as cluster_api
from ringyard.api import internal as internal_api
from ringyard.api.replies import json_of
from ringyard.api.roles import Access
from ringyard.client.wire import INCARNATION_HEADER
from ringyard.server.call import Call
from ringyard.server.replies import reply
from ringyard.server.route import Route, RouteTable
from scheduler.model.records import Identity

ROUTES = RouteTable()
_UNPINNED = ("/v1/identity", "/v1/hosts/{name}/identity", "/v1/events")
"""These tell a caller of the change."""


async def check_incarnation(route: Route, call: Call) -> None:
    if route.access is not Access.OPEN and route.path not in _UNPINNED:
        await call.replica.identities.require(call.http.headers[INCARNATION_HEADER])


@ROUTES.serve(cluster_api.GET_IDENTITY)
async def get_identity(call: Call) -> web.Response:
    return _identity_reply(await call.replica.identities.read())


@ROUTES.serve(cluster_api.GET_IDENTITY_AS_HOST)
async def get_identity_as_host(call: Call) -> web.Response:
    call.name("name")  # Refuses a bad one.
    return _identity_reply(await call.replica.identities.read())


@ROUTES.serve(cluster_api.ACCEPT_LEDGER)
async def accept_ledger(call: Call) -> web.Response:
    return _identity_reply(await call.replica.identities.accept(check_ledger_id(call.name("ledger"))))


def _identity_reply(identity: Identity) -> web.Response:
    return reply(
        json_of(cluster_api.LedgerIdentity)(
            ledger=identity.id,
            incarnation=identity.incarnation,
            complete_until={each.incarnation: each.saved_at for each in identity.outages},
            accepted=identity.accepted,
        )
    )


@ROUTES.serve(internal_api.START_EXPORT)
async def get_ledger(call: Call) -> web.Response:
    return reply(await call.replica.backups.exports.start())


@ROUTES.serve(internal_api.LIST_RECORDS)
async def list_records(call: Call) -> web.Response:
    return reply(await call.replica.backups.exports.page(call.http.query.get("cursor")))


@ROUTES.serve(internal_api.REPAIR_RECORD)
async def repair_record(call: Call, body: Repair) -> web.Response:
    return reply(await call.replica.repairs.repair(body))


@ROUTES.serve(internal_api.GET_CLUSTER_HEALTH)
async def cluster_health(call: Call) -> web.Response:
    """It names every tenant's records. An exception's text could quote anything, so only admins see it."""
    return reply(await call.replica.health.of_cluster(error_texts=call.caller.may(Access.ADMINISTER)))


@ROUTES.serve(internal_api.READ_CHANGES)
async def read_changes(call: Call, body: LedgerCatchUp) -> web.Response:
    return reply(await call.replica.backups.exports.changes(body))


@ROUTES.serve(internal_api.BEGIN_RESTORE)
async def begin_restore(call: Call, body: LedgerBegin) -> web.Response:
    return reply(await call.replica.backups.restores.begin(body))


@ROUTES.serve(internal_api.WRITE_RESTORE)
async def write_restore(call: Call, body: LedgerPart) -> web.Response:
    return reply(await call.replica.backups.restores.write(body))


@ROUTES.serve(internal_api.ABANDON_RESTORE)
async def abandon_restore(call: Call) -> web.Response:
    return reply(await call.replica.backups.restores.abandon())
