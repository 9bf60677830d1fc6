"""The route table: every call that a replica answers."""

import asyncio
from functools import cache

import msgspec
from aiohttp import web

from ring.errors import Unavailable
from ringyard.server import (
    adoption_routes,
    backup_routes,
    bundle_routes,
    event_routes,
    explain_routes,
    host_routes,
    identity_routes,
    job_routes,
    move_routes,
    policy_routes,
    pool_routes,
    probe_routes,
    profile_routes,
    queue_routes,
    reading_routes,
    request_routes,
    tenant_routes,
)
from ringyard.server.call import Call
from ringyard.server.dashboard import routes as dashboard_routes
from ringyard.server.metrics import routes as metrics_routes
from ringyard.server.replies import reply
from ringyard.server.route import Access, Route
from ringyard.server.views import cluster_view


async def healthz(_call: Call) -> web.Response:
    return reply({"status": "ok"})


async def readyz(call: Call) -> web.Response:
    if not call.replica.ready:
        store = call.replica.context.store
        if store.session is None:
            raise Unavailable(store.failure or "this replica cannot reach the store")
        raise Unavailable("this replica is joining the ring")
    return reply({"status": "ready"})


async def cluster(call: Call) -> web.Response:
    view = cluster_view(*await call.replica.reads.cluster())
    identity = call.replica.context.shard.slice.rules.identity or await call.replica.identities.read()
    return reply(view | {"ledger": identity.id})


async def openapi(_call: Call) -> web.Response:
    return web.Response(body=await asyncio.to_thread(_openapi_text), content_type="application/json")


@cache
def _openapi_text() -> bytes:
    from ringyard.server.openapi.document import document  # Most replicas are never asked for it.

    return msgspec.json.encode(document(ROUTES))


ROUTES: tuple[Route, ...] = (
    Route("GET", "/healthz", healthz, Access.OPEN),
    Route("GET", "/readyz", readyz, Access.OPEN),
    Route("GET", "/openapi.json", openapi, Access.OPEN),
    Route("GET", "/v1/cluster", cluster, Access.READ_CLUSTER),
    *identity_routes.ROUTES,
    *host_routes.ROUTES,
    *pool_routes.ROUTES,
    *request_routes.ROUTES,
    *adoption_routes.ROUTES,
    *queue_routes.ROUTES,
    *tenant_routes.ROUTES,
    *explain_routes.ROUTES,
    *backup_routes.ROUTES,
    *event_routes.ROUTES,
    *move_routes.ROUTES,
    *policy_routes.ROUTES,
    *reading_routes.ROUTES,
    *probe_routes.ROUTES,
    *bundle_routes.ROUTES,
    *profile_routes.ROUTES,
    *job_routes.ROUTES,
    *dashboard_routes.ROUTES,
    *metrics_routes.ROUTES,
)
