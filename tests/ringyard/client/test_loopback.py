"""A client does not follow a loopback port to another user."""

import os
import socket
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from ring.socket_owners import listener_uid
from ringyard import AsyncClient, Unavailable


@asynccontextmanager
async def serving_as(uid, port, calls):
    async def answer(request):
        calls.append(uid)
        return web.json_response({"name": "ci"})

    os.seteuid(uid)  # A socket belongs to the user who made or accepted it.
    runner = web.ServerRunner(web.Server(answer))
    try:
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
        os.seteuid(0)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to listen as other users")
async def test_nothing_is_sent_to_a_user_who_takes_over_the_port(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)  # The client shares this process, and is to stay root.
    calls = []
    async with serving_as(65533, 0, calls) as port:
        client = AsyncClient(f"http://127.0.0.1:{port}", timeout=1)
        await client.get_tenant("ci")
    async with client:
        async with serving_as(65534, port, calls):
            with pytest.raises(Unavailable, match="user 65534 listens there"):
                await client.get_tenant("ci")
        async with serving_as(65533, port, calls):
            await client.get_tenant("ci")
    assert calls == [65533, 65533]


def test_a_port_has_a_user_while_something_listens():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        assert listener_uid(address) == os.geteuid()
    assert listener_uid(address) is None
