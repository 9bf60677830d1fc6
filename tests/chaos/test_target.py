"""The HTTP session through which a chaos run calls real replicas."""

import asyncio

import aiohttp
import pytest

from chaos.lab.target import open_session


async def test_a_call_whose_connection_drops_is_not_sent_again():
    calls = []

    async def hang_up(reader, writer):
        calls.append(await reader.readline())
        writer.close()

    async with (
        await asyncio.start_server(hang_up, "127.0.0.1", 0) as server,
        open_session(aiohttp.TCPConnector) as http,
    ):
        with pytest.raises(aiohttp.ClientError):
            await http.delete(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1/policies/rule")
    assert len(calls) == 1
