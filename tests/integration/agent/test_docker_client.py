"""Docker's real client reads the worker's command lines. A server on loopback records what it asks of an engine."""

import asyncio
import shutil
from subprocess import PIPE

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ringyard.agent.engines import Engine, parse_images, write_variables
from ringyard.agent.hardware import Gpu
from ringyard.agent.job_folder import Limits

pytestmark = pytest.mark.integration

DOCKER = Engine("docker")


@pytest.fixture
async def asked(tmp_path):
    """Run a command line. Returns the last call that it made, that call's body, and what it printed."""
    calls, program = [], shutil.which("docker")
    assert program, "docker is not installed: run scripts/integration/agent.sh"

    async def answer(request):
        if request.path == "/_ping":
            return web.Response(headers={"Api-Version": "1.41", "Ostype": "linux"})
        calls.append((request, await request.read()))
        if request.path.endswith("/images/json"):
            return web.json_response([{"Id": "sha256:0a", "RepoTags": ["redis:latest", "quay.io/a/b:1"]}])
        return web.json_response({"message": "only recording"}, status=500)

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(application) as server:

        async def ask(command):
            environment = {"DOCKER_HOST": f"tcp://127.0.0.1:{server.port}", "DOCKER_BUILDKIT": "0", "HOME": tmp_path}
            process = await asyncio.create_subprocess_exec(program, *command[1:], env=environment, stdout=PIPE)
            out, _ = await process.communicate()
            return *calls.pop(), out.decode()

        yield ask


async def test_run_carries_the_grant_and_no_text_becomes_an_option(asked, tmp_path):
    command, environment = ["--privileged", "-v", "/:/host"], {"A": ' "é" --privileged #x,y=\\n ', "EMPTY": ""}
    write_variables(variables := tmp_path / "variables", environment)
    limits, gpus = Limits(0.5, 2**30, (0, 1), (0,)), [Gpu(0, "GPU-a", 0, None), Gpu(3, "GPU-b", 0, None)]
    call, _, _ = await asked(DOCKER.run("c", "python:3.12", "-a b", command, variables, "/a b", limits, gpus))
    body = await call.json()
    host = body["HostConfig"]
    assert (call.query["name"], body["Image"], body["Cmd"], body["WorkingDir"]) == ("c", "python:3.12", command, "/a b")
    assert body["Entrypoint"] == ["-a b"]
    assert sorted(body["Env"]) == [f"{name}={value}" for name, value in environment.items()]
    assert (host["NanoCpus"], host["Memory"], host["MemorySwap"]) == (5 * 10**8, 2**30, 2**30)
    assert (host["CpusetCpus"], host["CpusetMems"], host["SecurityOpt"]) == ("0,1", "0", ["no-new-privileges"])
    assert [each["DeviceIDs"] for each in host["DeviceRequests"]] == [["GPU-a", "GPU-b"]]
    assert (host["AutoRemove"], host["Privileged"], host["Binds"]) == (False, False, None)


async def test_the_other_calls(asked, tmp_path):
    call, _, _ = await asked(DOCKER.update("c", Limits(0.25, 2**29)))
    assert call.path.endswith("/containers/c/update")
    assert [(await call.json())[name] for name in ("NanoCpus", "Memory", "MemorySwap")] == [25 * 10**7, 2**29, 2**29]

    call, _, _ = await asked(DOCKER.remove("c"))
    assert (call.method, call.path.endswith("/containers/c"), call.query["force"]) == ("DELETE", True, "1")

    call, _, _ = await asked(DOCKER.stats("c"))
    assert call.path.endswith("/containers/c/stats") and call.query["stream"] == "0"

    (tmp_path / "Dockerfile").write_text("FROM scratch\n")
    call, context, _ = await asked(DOCKER.build("localhost/ringyard-build:0a", tmp_path))
    assert (call.query["t"], b"FROM scratch" in context) == ("localhost/ringyard-build:0a", True)

    assert sorted(parse_images((await asked(DOCKER.list_images()))[2])) == ["quay.io/a/b:1", "redis", "redis:latest"]
