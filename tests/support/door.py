"""One real replica behind its real front door, on a loopback port of this process."""

import asyncio
import json
from contextlib import asynccontextmanager, closing

import aiohttp
from aiohttp import web

from ring.link import LinkSecret
from ring.websocket import WebSockets
from ringyard.server.admission import Admission
from ringyard.server.app import FrontDoor
from ringyard.server.connections import Patience
from ringyard.server.quick_lane.connections import QuickConnections
from ringyard.server.quick_lane.lane import QuickLane
from ringyard.server.routes import ROUTES
from tests.support.http import Reply
from tests.support.rig import running_rig


class Door:
    def __init__(self, rig, session, port, connections, front, server):
        self.rig, self.session, self.port, self.connections = rig, session, port, connections
        self.front, self.server = front, server
        self.admission = connections.admission
        self.url = f"http://127.0.0.1:{port}"
        self.writers = []

    async def call(self, method, path, body=None, *, token=None, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        async with self.session.request(method, self.url + path, data=data, headers=headers) as response:
            content = b"" if response.content_type == "text/event-stream" else await response.read()
        is_json = content and response.content_type.endswith("json")
        return Reply(response.status, response.headers, json.loads(content) if is_json else content)

    async def connect(self, first_bytes=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers.append(writer)
        writer.write(first_bytes)
        return reader, writer


async def read_reply(reader):
    async with asyncio.timeout(30):
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        body = await reader.readexactly(int(headers.get("Content-Length", 0)))
        return Reply(int(status.split()[1]), headers, json.loads(body) if body else None)


@asynccontextmanager
async def running_door(
    folder, *, gate=None, admission=None, routes=ROUTES, port=0, history=None, tuning=None, **patience
):
    async with running_rig(folder, 1, history=history, **tuning or {}) as rig, aiohttp.ClientSession() as session:
        admission = admission or Admission()
        sockets = WebSockets("r1", session, 30, LinkSecret(rig.stores["r1"]))
        front = FrontDoor(rig.any, sockets, gate, admission)
        runner = web.AppRunner(front.application(routes), shutdown_timeout=0.1)
        await runner.setup()
        lane = QuickLane(routes, front.answer)
        connections = QuickConnections(runner.server, lane, admission, Patience(**patience))
        patrol = asyncio.create_task(connections.patrol())
        with closing(await asyncio.get_running_loop().create_server(connections, "127.0.0.1", port)) as listener:
            door = Door(rig, session, listener.sockets[0].getsockname()[1], connections, front, runner.server)
            try:
                yield door
            finally:
                patrol.cancel()
                for writer in door.writers:
                    writer.close()
                await runner.cleanup()
                await lane.close()
