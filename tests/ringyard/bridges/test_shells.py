"""The bridges' I/O, against a scripted API server and a real replica in this process."""

import asyncio
import json
import ssl
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes_asyncio.config import incluster_config

from ringyard import AsyncClient, RingyardError
from ringyard.bridges.attachment import Attachment, Memory
from ringyard.bridges.hosts import CLUSTER, CORDONED, Description, HostSync
from ringyard.bridges.kubernetes.api import Api, Watch, _proxy_for, is_about_object
from ringyard.bridges.kubernetes.objects import Node
from ringyard.bridges.running import BridgeFailures, PlatformError, restart_on_change
from ringyard.cli.main import run
from tests.support.door import running_door
from tests.support.losable import losable_door


def item(name, version="1"):
    return {"metadata": {"name": name, "resourceVersion": version}}


def page(*names, more=""):
    return 200, json.dumps({"metadata": {"resourceVersion": "10", "continue": more}, "items": list(map(item, names))})


def changes(*pairs):
    return 200, "".join(json.dumps({"type": kind, "object": thing}) + "\n" for kind, thing in pairs)


def kubeconfig(folder, url, token):
    parts = {"cluster": {"server": url}, "user": {"token": token}, "context": {"cluster": "x", "user": "x"}}
    config = {f"{kind}s": [{"name": "x", kind: part}] for kind, part in parts.items()}
    (folder / "config").write_text(json.dumps(config | {"current-context": "x"}))
    return folder / "config"


@asynccontextmanager
async def serving(folder, handle):
    async with RawTestServer(handle, host="127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.port}"
        async with Api(kubeconfig(folder, url, "old"), None) as api:
            yield api, url


async def test_a_watch_pages_resumes_and_lists_again_when_its_version_is_gone(tmp_path):
    script = [
        page("stale", more="expired"),
        (410, "{}"),
        page("a", more="second"),
        page("b"),
        changes(("ADDED", item("c", "11")), ("BOOKMARK", {"metadata": {"resourceVersion": "15"}})),
        changes(("ERROR", {"code": 410, "message": "too old"})),
        page("a"),
    ]
    queries, seen, done = [], [], asyncio.Event()

    async def handle(request):
        queries.append(request.query.get("continue") or request.query.get("resourceVersion"))
        if not script:
            done.set()
        status, text = script.pop(0) if script else changes()
        return web.Response(status=status, text=text)

    async with serving(tmp_path, handle) as (api, _), asyncio.timeout(60):
        watch = Watch(
            api, "/api/v1/nodes", Node, lambda name, node: seen.append(name if node else f"-{name}"), lambda: None
        )
        task = asyncio.create_task(watch.run(BridgeFailures("Kubernetes")))
        await done.wait()
        task.cancel()

    assert queries[:8] == [None, "expired", None, "second", "10", "15", None, "10"]
    assert seen[:3] == ["a", "b", "c"] and sorted(seen[3:]) == ["-b", "-c", "a"]


async def test_a_rejected_token_is_read_again_and_a_rate_limit_is_obeyed(tmp_path):
    async def handle(request):
        if request.headers["Authorization"] != "Bearer new":
            return web.json_response({"message": "Unauthorized"}, status=401)
        return web.Response(status=429, text="Too many requests", headers={"Retry-After": "40"})

    async with serving(tmp_path, handle) as (api, url):
        kubeconfig(tmp_path, url, "new")
        with pytest.raises(PlatformError, match="rejected the credential"):
            await api.call("GET", "/api/v1/pods")
        with pytest.raises(PlatformError, match="answered 429") as limited:
            await api.call("GET", "/api/v1/pods")
    assert BridgeFailures("Kubernetes").failed("pods", limited.value) == 40


async def test_a_bridge_starts_again_with_a_replaced_token(tmp_path):
    (file := tmp_path / "token").write_text("old")
    seen = []

    async def bridge():
        seen.append(file.read_text())
        if seen == ["old"]:
            for text in ("", "new"):
                file.write_text(text)
                await asyncio.sleep(0.05)
            await asyncio.Future()

    async with asyncio.timeout(30):
        await restart_on_change([file], bridge, every_seconds=0.01)
    assert seen == ["old", "new"]


async def test_a_pods_token_is_read_again_when_it_is_rotated(tmp_path, monkeypatch, pems):
    async def handle(request):
        return web.Response(status=200 if request.headers["Authorization"] == "Bearer new" else 401)

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(pems / "cert.pem", pems / "key.pem")
    server = RawTestServer(handle, host="127.0.0.1")
    await server.start_server(ssl=tls)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token := tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(pems / "ca.pem"))
    token.write_text("old")
    async with server, Api(None, None) as api:
        token.write_text("new\n")
        with pytest.raises(PlatformError, match="rejected the credential"):
            await api.call("GET", "/api/v1/pods")
        await api.call("GET", "/api/v1/pods")


async def test_a_namespace_that_is_ending_is_no_trouble_with_the_server(tmp_path):
    async def handle(request):
        return web.json_response({"details": {"causes": [{"reason": request.path[1:]}]}}, status=403)

    async with serving(tmp_path, handle) as (api, _):
        for reason, harmless in (("NamespaceTerminating", True), ("Other", False)):
            with pytest.raises(PlatformError) as refused:
                await api.call("POST", f"/{reason}")
            assert is_about_object(refused.value) is harmless


async def test_a_token_that_sees_only_one_tenant_gets_no_bridge_going(tmp_path, token_gate):
    async with running_door(tmp_path, gate=token_gate) as door:
        async with AsyncClient(door.url, token="secret-submitter") as client:
            with pytest.raises(RingyardError, match="needs an admin's token"):
                await HostSync(client, "k").check_role()
        async with AsyncClient(door.url, token="secret-admin") as client:
            await HostSync(client, "k").check_role()


def test_a_proxy_from_the_environment_spares_loopback_and_its_exceptions(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.example:3128")
    monkeypatch.setenv("no_proxy", ".internal")
    hosts = ("api.example", "api.internal", "127.0.0.1")
    assert [_proxy_for(f"https://{host}:6443") for host in hosts] == ["http://proxy.example:3128", None, None]


def test_trouble_is_told_once_and_tried_ever_more_slowly(caplog):
    caplog.set_level("INFO")
    trouble = BridgeFailures("Kubernetes")
    pauses = [trouble.failed("pods", PlatformError("down")) for _ in range(20)]
    trouble.failed("nodes", PlatformError("down"))
    trouble.passed("pods")
    assert len(caplog.messages) == 1 and pauses[0] <= 0.5 and 7 < pauses[-1] <= 15
    trouble.passed("nodes")
    assert caplog.messages[1:] == ["Kubernetes works again"]


async def test_the_mirror_keeps_to_its_own_hosts_and_cordons(tmp_path, caplog):
    plain = Description({"cpu": 4, "memory": 2**30}, {}, {"memory": 1000})
    closed = Description(plain.resources, {CORDONED: "true"})
    bad = Description({"cpu": 1}, dict.fromkeys(map(str, range(300)), ""))
    async with running_door(tmp_path) as door, AsyncClient(door.url, token="") as client:

        async def after(wanted):
            host_sync = HostSync(client, "k")  # A new one each time, as after a crash.
            await host_sync.load(["c"])
            await host_sync.write(dict.fromkeys(host_sync.stored) | wanted)
            return {host.name: host.state async for host in client.list_hosts()}

        await client.put_hosts([{"name": "other", "resources": {}}])
        states = await after({"a@k": closed, "bad@k": bad, "b@k": plain})
        assert states == {"a@k": "cordoned", "b@k": "ready", "other": "ready"}
        assert "cannot mirror bad@k" in caplog.text
        await client.cordon("b@k")
        assert await after({"a@k": plain, "b@k": plain}) == {"a@k": "ready", "b@k": "cordoned", "other": "ready"}
        request = await client.submit(resources={"cpu": 1})
        assert await after({}) == {"a@k": "cordoned", "other": "ready"}
        await client.release(request)
        assert await after({}) == {"other": "ready"}


async def test_a_mirror_writes_nothing_under_a_name_that_another_cloud_has_taken(tmp_path):
    async with running_door(tmp_path) as door, AsyncClient(door.url, token="") as client:
        ours, theirs = HostSync(client, "os"), HostSync(client, "os")
        await ours.load(["a"])
        await theirs.load(["b"])
        await theirs.write({"n@os": Description({"cpu": 4}, {CLUSTER: "b"})})
        with pytest.raises(RingyardError, match="another --name"):
            await ours.write({"n@os": Description({"cpu": 1}, {CLUSTER: "a"})})
        with pytest.raises(RingyardError, match="another --name"):
            await ours.load(["a"])
        assert (await client.get_host("n@os")).resources == {"cpu": 4}


async def test_a_bridge_joins_only_its_ledger_and_spares_what_a_restored_one_lacks(tmp_path):
    class Platform:
        memory = Memory()

        async def recall(self):
            return self.memory

        async def remember(self, memory):
            self.memory = memory

    async def spared(*unbooked):
        await (attachment := Attachment(client, platform)).join()  # A new one each time, as after a crash.
        await attachment.settle(["a", "b", "c"], unbooked.__contains__)
        return attachment.spared

    platform = Platform()
    async with losable_door(tmp_path) as door, AsyncClient(door.url, token="") as client:
        assert await spared("a") == set()
        await door.back_up()
        await door.lose()
        with pytest.raises(RingyardError, match=f"accept-ledger {platform.memory.ledger}"):
            await spared("a", "b")
        await door.restore()
        assert await spared("b") == {"b"}
        assert await spared("b", "c") == {"b"}
        await door.lose()
        await door.command("accept-ledger", platform.memory.ledger)
        assert await spared("b") == set()


@pytest.fixture
def refused(capsys, closed_url):
    def command(*words):
        assert run(["bridge", *words, f"--url={closed_url}"]) == 2
        return " ".join(capsys.readouterr().err.split())

    return command


@pytest.mark.parametrize("text", [None, "", "[", "- a", "clusters: []"])
def test_an_unusable_kubeconfig_is_named(tmp_path, refused, text):
    if text is not None:
        (tmp_path / "config").write_text(text)
    assert "cannot use the kubeconfig" in refused("kubernetes", f"--kubeconfig={tmp_path / 'config'}")


def test_an_unknown_cloud_or_a_bad_name_is_refused(tmp_path, refused, monkeypatch):
    (tmp_path / "clouds.yaml").write_text("clouds: {}")
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(tmp_path / "clouds.yaml"))
    assert "cannot use the cloud lab" in refused("openstack", "--cloud=lab")
    assert "--name: 'a@b' cannot name a platform" in refused("openstack", "--cloud=lab", "--name=a@b")


def test_a_missing_extra_is_named(tmp_path, refused, monkeypatch):
    monkeypatch.delitem(sys.modules, "ringyard.bridges.kubernetes.api")
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    assert "pip install '.[kubernetes]'" in refused("kubernetes", f"--kubeconfig={tmp_path / 'config'}")
