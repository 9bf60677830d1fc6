"""Servers that stand between the client and a cluster, or in its place."""

import socket
from collections import deque
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer


class Scripted:
    """Answers each call with the next step: a (status, body[, headers]) tuple, or a handler."""

    def __init__(self, steps):
        self.steps = deque(steps)
        self.calls = []
        self.url = ""

    async def handle(self, request):
        self.calls.append((request, await request.json() if request.can_read_body else None))
        step = self.steps.popleft() if len(self.steps) > 1 else self.steps[0]
        if callable(step):
            return await step(request)
        status, body, *headers = step
        return web.json_response(body, status=status, headers=dict(*headers))


@pytest.fixture
async def scripted():
    """Start a server that follows the given steps, and then repeats the last."""
    async with AsyncExitStack() as stack:

        async def start(*steps):
            script = Scripted(steps)
            server = await stack.enter_async_context(RawTestServer(script.handle, host="127.0.0.1"))
            script.url = f"http://127.0.0.1:{server.port}"
            return script

        yield start


@pytest.fixture
def relay(cluster):
    """Make a step that passes its call to the real cluster. With `lose_reply`, it runs that and hangs up."""

    def step(lose_reply=None):
        async def handle(request):
            url, headers = cluster.urls[0] + request.raw_path, {"Content-Type": "application/json"}
            async with aiohttp.request(request.method, url, data=await request.read(), headers=headers) as reply:
                body = await reply.read()
            if lose_reply:
                lose_reply()
                request.transport.abort()
            return web.Response(status=reply.status, body=body)

        return handle

    return step


@pytest.fixture
def closed_url():
    """A port that is ours, so that nothing else can listen on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
