"""The routes behind backup, restore and audit. They carry stored records, and are for those commands only."""

from aiohttp import web

from coordinator.backup.messages import Begin, CatchUp, Part
from ringyard.server.call import Call
from ringyard.server.decoding import decode
from ringyard.server.replies import reply
from ringyard.server.route import Access, Route


async def get_ledger(call: Call) -> web.Response:
    return reply(await call.replica.backups.exports.start())


async def list_records(call: Call) -> web.Response:
    return reply(await call.replica.backups.exports.page(call.http.query.get("cursor")))


async def read_changes(call: Call) -> web.Response:
    return reply(await call.replica.backups.exports.changes(decode(await call.body(), CatchUp)))


async def begin_restore(call: Call) -> web.Response:
    return reply(await call.replica.backups.restores.begin(decode(await call.body(), Begin)))


async def write_restore(call: Call) -> web.Response:
    return reply(await call.replica.backups.restores.write(decode(await call.body(), Part)))


async def abandon_restore(call: Call) -> web.Response:
    return reply(await call.replica.backups.restores.abandon())


ROUTES = (
    Route("GET", "/v1/ledger", get_ledger, Access.ADMINISTER),
    Route("GET", "/v1/ledger/records", list_records, Access.ADMINISTER, ("cursor",)),
    Route("POST", "/v1/ledger/changes", read_changes, Access.ADMINISTER),
    Route("PUT", "/v1/ledger/restore", begin_restore, Access.ADMINISTER),
    Route("POST", "/v1/ledger/restore", write_restore, Access.ADMINISTER),
    Route("DELETE", "/v1/ledger/restore", abandon_restore, Access.ADMINISTER),
)
