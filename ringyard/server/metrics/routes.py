"""GET /metrics. It answers from memory, so it works while the store is away."""

from aiohttp import web
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ringyard.server.call import Call
from ringyard.server.metrics.collector import ReplicaCollector
from ringyard.server.metrics.monitor import MONITOR
from ringyard.server.route import Access, Route


async def metrics(call: Call) -> web.Response:
    text = generate_latest(ReplicaCollector(call.http.app[MONITOR]))
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


ROUTES = (Route("GET", "/metrics", metrics, Access.READ_CLUSTER),)
