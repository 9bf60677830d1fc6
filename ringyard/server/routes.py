"""The route table of a replica, and the handlers that describe the replica itself."""

import asyncio
from functools import cache

import msgspec
from aiohttp import web
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ring.errors import Unavailable
from ringyard.api import cluster as cluster_api
from ringyard.api.cluster import Cluster, Health, Replica
from ringyard.api.replies import json_of
from ringyard.server import (
    config_routes,
    event_routes,
    explain_routes,
    history_routes,
    host_routes,
    job_routes,
    ledger_routes,
    move_routes,
    policy_routes,
    request_routes,
    reservation_routes,
    tenant_routes,
)
from ringyard.server.call import Call
from ringyard.server.dashboard import routes as dashboard_routes
from ringyard.server.metrics.collector import ReplicaCollector
from ringyard.server.metrics.monitor import MONITOR
from ringyard.server.replies import reply
from ringyard.server.route import Route, RouteTable

_OWN = RouteTable()
_METHODS = ("GET", "PUT", "POST", "PATCH", "DELETE")
"""In the order in which an Allow header lists them."""


@_OWN.serve(cluster_api.GET_HEALTH)
async def healthz(_call: Call) -> web.Response:
    return reply(Health(status="ok"))


@_OWN.serve(cluster_api.GET_READINESS)
async def readyz(call: Call) -> web.Response:
    if not call.replica.ready:
        store = call.replica.context.store
        if store.session is None:
            raise Unavailable(store.failure or "this replica cannot reach the store")
        raise Unavailable("this replica is joining the ring")
    return reply(Health(status="ready"))


@_OWN.serve(cluster_api.GET_CLUSTER)
async def cluster(call: Call) -> web.Response:
    ring, digests = await call.replica.reads.cluster()
    identity = call.replica.context.shard.slice.rules.identity or await call.replica.identities.read()
    replicas = tuple(Replica(name=name, url=each.url, hosts=digests[name].hosts) for name, each in ring.members.items())
    return reply(
        json_of(Cluster)(epoch=ring.epoch, coordinator=ring.coordinator, replicas=replicas, ledger=identity.id)
    )


@_OWN.serve(cluster_api.GET_METRICS)
async def metrics(call: Call) -> web.Response:
    """It answers from memory, so it works while the store is away."""
    text = generate_latest(ReplicaCollector(call.http.app[MONITOR]))
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


@_OWN.serve(cluster_api.GET_OPENAPI)
async def openapi(_call: Call) -> web.Response:
    return web.Response(body=await asyncio.to_thread(_openapi_text), content_type="application/json")


@cache
def _openapi_text() -> bytes:
    from ringyard.api.openapi import document  # Most replicas are never asked for it.

    return msgspec.json.encode(document())


_ALL = (
    *_OWN,
    *host_routes.ROUTES,
    *request_routes.ROUTES,
    *explain_routes.ROUTES,
    *move_routes.ROUTES,
    *job_routes.ROUTES,
    *event_routes.ROUTES,
    *tenant_routes.ROUTES,
    *config_routes.ROUTES,
    *reservation_routes.ROUTES,
    *policy_routes.ROUTES,
    *ledger_routes.ROUTES,
    *history_routes.ROUTES,
    *dashboard_routes.ROUTES,
)
ROUTES: tuple[Route, ...] = tuple(sorted(_ALL, key=lambda route: _METHODS.index(route.method)))
