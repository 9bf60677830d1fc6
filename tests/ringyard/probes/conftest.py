import pytest
from aiohttp import web

from ring.tasks import Tasks
from ringyard.server.run import run_sidecars
from ringyard.server.settings import Settings
from tests.support.door import running_door


class Service:
    """A loopback server that gives whatever `answer` returns, and keeps the calls."""

    def __init__(self):
        self.calls = []
        self.says(1)

    def says(self, body, status=200, **options):
        async def answer(_request):
            if isinstance(body, bytes):
                return web.Response(body=body, status=status, **options)
            return web.json_response(body, status=status, **options)

        self.answer = answer

    async def handle(self, request):
        self.calls.append(request)
        return await self.answer(request)


@pytest.fixture
async def service():
    service = Service()
    service.runner = web.ServerRunner(web.Server(service.handle, handler_cancellation=True), shutdown_timeout=0.01)
    await service.runner.setup()
    await web.TCPSite(service.runner, "127.0.0.1", 0).start()
    service.address = f"127.0.0.1:{service.runner.addresses[0][1]}"
    service.url = f"http://{service.address}"
    yield service
    await service.runner.cleanup()


@pytest.fixture
async def door(tmp_path):
    """One replica with its sidecars. Its secrets and its plug-ins are in `tmp_path`."""
    async with running_door(tmp_path / "data") as door:
        settings = Settings("sqlite:unused", "127.0.0.1", 1, secrets_dir=tmp_path, plugins_dir=tmp_path)
        tasks = Tasks()
        tasks.start(run_sidecars(door.rig.any, settings))
        yield door
        await tasks.cancel()
