"""The routes under /v1/pools."""

from aiohttp import web

from ringyard.server.call import Call
from ringyard.server.decoding import decode
from ringyard.server.replies import reply
from ringyard.server.route import PAGE, Access, Route
from ringyard.server.schemas import PoolBody, pool_spec
from ringyard.server.views import pool_view
from scheduler.names import check_name


async def put_pool(call: Call) -> web.Response:
    spec = pool_spec(decode(await call.body(), PoolBody), name_in_path=call.name("name"))
    pool, created = await call.replica.pools.describe(spec)
    return reply(pool_view(pool), 201 if created else 200)


async def get_pool(call: Call) -> web.Response:
    return reply(pool_view(await call.replica.pools.get(call.name("name"))))


async def list_pools(call: Call) -> web.Response:
    cursor, limit = call.page
    page = await call.replica.pools.page(cursor and check_name(cursor, "cursor"), limit)
    return reply({"items": [pool_view(pool) for pool in page.items], "next": page.next})


async def delete_pool(call: Call) -> web.Response:
    await call.replica.pools.delete(call.name("name"))
    return web.Response(status=204)


ROUTES = (
    Route("GET", "/v1/pools", list_pools, Access.READ_CLUSTER, PAGE),
    Route("GET", "/v1/pools/{name}", get_pool, Access.READ_CLUSTER),
    Route("PUT", "/v1/pools/{name}", put_pool, Access.ADMINISTER),
    Route("DELETE", "/v1/pools/{name}", delete_pool, Access.ADMINISTER),
)
