"""Real replicas with tokens and TLS, on a real ZooKeeper with access lists and TLS."""

import asyncio
import json
import shutil
import ssl
import uuid
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from urllib.request import urlopen

import pytest
from cryptography.hazmat.primitives import serialization
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError
from kazoo.security import CREATOR_ALL_ACL, OPEN_ACL_UNSAFE

from ring import tls
from ring.link import SECRET_PATH
from ring.store import Committed, Create, Put, transaction_bytes
from ring.zookeeper import AccessDenied, Credentials, Multi, ZooKeeperStore, parse_credentials
from ringyard import ApiError, Client, Unavailable
from ringyard.cli.main import run
from ringyard.local.cluster import ReplicaProcess
from ringyard.local.process import PortClaims
from ringyard.local.zookeeper import LocalZooKeeper
from tests.support.cluster import host
from tests.support.rig import until
from tests.support.waiting import eventually

OURS = Credentials("y" * 28, "hush-hush")
PARTS = ("ca", "cert", "key")


@pytest.fixture(scope="module")
def ports():
    with closing(PortClaims()) as claims:
        yield claims


@pytest.fixture(scope="module")
def server(pems, ports, tmp_path_factory):
    """Has a plain port, and at `.secure` one that takes TLS with a client certificate."""
    folder, port = tmp_path_factory.mktemp("secure-zookeeper"), ports.claim()
    key = serialization.load_pem_private_key((pems / "key.pem").read_bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "identity.pem").write_bytes(pkcs8 + (pems / "cert.pem").read_bytes())
    settings = {
        "secureClientPort": str(port),
        "secureClientPortAddress": "127.0.0.1",
        "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
        "ssl.keyStore.location": str(folder / "identity.pem"),
        "ssl.trustStore.location": str(pems / "ca.pem"),
    }
    with LocalZooKeeper(folder, settings=settings) as running:
        running.secure = f"127.0.0.1:{port}"
        yield running


@pytest.fixture
def root():
    return f"/secured/{uuid.uuid4().hex}"


@pytest.fixture
def kazoo(server):
    with ExitStack() as stack:

        def connect(**options):
            client = stack.enter_context(closing(KazooClient(server.address, **options)))
            client.start(30)
            stack.callback(client.stop)
            return client

        yield connect


@pytest.fixture
async def connect(server, root):
    async with AsyncExitStack() as stack:

        async def connected(credentials=None, context=None, address=None, wait=True):
            address = address or (server.secure if context else server.address)
            store = ZooKeeperStore(address, root, 20, credentials, context)
            stack.push_async_callback(store.close)
            store.open(lambda: None)
            await until(lambda: store.session or not wait)
            return store

        yield connected


def trusting(pems, authority="ca.pem"):
    return tls.client_context(pems / authority, pems / "cert.pem", pems / "key.pem")


def assert_closed(kazoo, root):
    """Returns the paths, each of which a client without credentials could neither read nor write."""
    owner, stranger = kazoo(auth_data=[("digest", f"{OURS.user}:{OURS.password}")]), kazoo()
    paths, level = [], [root]
    while level:
        paths += level
        listings = [(path, owner.get_children_async(path)) for path in level]
        level = [f"{path}/{name}" for path, names in listings for name in names.get(30)]
    attempts = [stranger.delete_async(path) for path in paths[1:20]]
    for path in paths[:20]:
        attempts += [stranger.get_children_async(path), stranger.create_async(f"{path}/x")]
        attempts += [stranger.set_acls_async(path, OPEN_ACL_UNSAFE)]
    for path in paths:
        attempts += [stranger.get_async(path), stranger.set_async(path, b"x")]
    for attempt in attempts:
        with pytest.raises(NoAuthError):
            attempt.get(30)
    return paths


async def test_credentials_close_the_nodes_that_were_there_before(connect, kazoo, root):
    before = await connect()
    await before.commit([Create("/a"), Create(SECRET_PATH, b"seen"), *(Create(f"/a/{n}", b"old") for n in range(50))])
    store = await connect(OURS)
    await store.sync()
    await store.commit([Create("/a/0/new"), Create("/live", ephemeral=True)])
    assert len(assert_closed(kazoo, root)) == 54
    old, secret = await store.read(["/a/49", SECRET_PATH])
    assert (old.data, old.version, secret) == (b"old", 0, None)
    for attempt in (before.read(["/a"]), before.children(["/a"]), before.commit([Put("/a", b"", 0)])):
        with pytest.raises(AccessDenied, match="give --zookeeper-auth-file"):
            await attempt


async def test_closing_that_was_cut_short_is_finished(connect, kazoo, root):
    await (await connect()).commit([Create("/a"), Create("/a/b")])
    owner = kazoo(auth_data=[("digest", f"{OURS.user}:{OURS.password}")])
    owner.set_acls(root, CREATOR_ALL_ACL)
    await (await connect(OURS)).sync()
    assert len(assert_closed(kazoo, root)) == 3


async def test_the_longest_user_fits_the_bound_on_a_create(connect, root):
    store, op = await connect(OURS), Create("/a", b"data")
    await store.sync()
    one, two = (len(Multi(root, [op] * count, store._acl).serialize()) for count in (1, 2))
    assert two - one - len(root) <= transaction_bytes([op]) - 64


async def test_tls_carries_large_and_concurrent_calls_and_a_certificate_is_no_password(connect, pems):
    store = await connect(OURS, trusting(pems))
    assert isinstance(await store.commit([Create("/large", bytes(900_000)), Create("/small", b"x")]), Committed)
    reads = await asyncio.gather(*(store.read(["/small" if n % 100 else "/large"]) for n in range(500)))
    assert sum(len(node.data) for (node,) in reads) == 5 * 900_000 + 495
    with pytest.raises(AccessDenied):
        await (await connect(None, trusting(pems))).read(["/small"])


@pytest.mark.parametrize(("trusted", "name"), [("other-ca.pem", "127.0.0.1"), ("ca.pem", "localhost")])
async def test_a_zookeeper_with_the_wrong_certificate_is_not_used(connect, server, pems, caplog, trusted, name):
    store = await connect(OURS, trusting(pems, trusted), server.secure.replace("127.0.0.1", name), wait=False)
    await until(lambda: "TLS to ZooKeeper at" in caplog.text)
    assert store.session is None


@pytest.mark.parametrize(
    "text", [b"", b"hush", b"a:", b":hush", b"a:hush\nb:hush", b"y" * 29 + b":hush", b"a:hush\xff"]
)
def test_bad_credentials_are_refused_unshown(text):
    with pytest.raises(ValueError, match="USER:PASSWORD") as refusal:
        parse_credentials(text)
    assert "hush" not in str(refusal.value)
    assert parse_credentials(b"\xef\xbb\xbfyard:a:b c\r\n") == Credentials("yard", "a:b c")


def test_a_cluster_with_everything_turned_on(
    server, root, pems, ports, authority, kazoo, tmp_path, capsys, monkeypatch
):
    def token(*words):
        assert run(["token", *words, "--tokens", str(tmp_path / "tokens")]) == 0
        return capsys.readouterr().out.strip()

    def start(name, auth_file="auth"):
        flags = {"store": f"zk://{server.secure}{root}", "session-timeout": "30s", "log-level": "debug"}
        flags |= {"tokens": tmp_path / "tokens", "zookeeper-auth-file": tmp_path / auth_file}
        flags |= {f"{side}-{part}": files / f"{part}.pem" for side in ("tls", "zookeeper-tls") for part in PARTS}
        replica = ReplicaProcess(name, ports.claim(), flags, tmp_path / f"{name}.log")
        replica.url = replica.url.replace("http:", "https:")
        stack.callback(replica.kill)
        replica.start()
        return replica

    def status_for(secret, replica):
        with Client(replica.url, token=secret) as client, suppress(Unavailable):
            try:
                return 200 if len(client.get_cluster().replicas) == 2 else None
            except ApiError as error:
                return error.status

    files = shutil.copytree(pems, tmp_path / "pems")
    (tmp_path / "auth").write_text(f"{OURS.user}:{OURS.password}\n")
    (tmp_path / "wrong").write_text(f"{OURS.user}:hush-wrong\n")
    admin, leaver = token("create", "ops", "--role", "admin"), token("create", "leaver", "--role", "reader")
    monkeypatch.setenv("RINGYARD_CA", str(pems / "ca.pem"))
    with ExitStack() as stack:
        r1, r2 = start("r1"), start("r2")
        eventually(lambda: status_for(leaver, r1) == status_for(leaver, r2) == 200)
        misconfigured = start("r3", "wrong")
        with Client(r1.url, token=admin) as client:
            client.put_hosts([host(f"h{number}", 1) for number in range(30)])
            assert client.submit({"id": "gang", "count": 30, "resources": {"cpu": 1}}).route.coordinated
        assert any(path.endswith("+gang") for path in assert_closed(kazoo, root))
        assert misconfigured.wait(30) and misconfigured.exit_status == 1
        assert f"ZooKeeper refuses the user {OURS.user}" in misconfigured.log_path.read_text().splitlines()[-1]
        with urlopen(r1.url + "/healthz", context=trusting(pems)) as probe:
            assert json.load(probe) == {"status": "ok"}

        whole = (tmp_path / "tokens").read_bytes()
        (tmp_path / "tokens").write_bytes(whole[: len(whole) // 2])
        eventually(lambda: "stays in force" in r1.log_path.read_text())
        assert status_for(leaver, r1) == 200
        (tmp_path / "tokens").write_bytes(whole)
        token("revoke", "leaver")
        eventually(lambda: status_for(leaver, r1) == status_for(leaver, r2) == 401)
        assert status_for(admin, r2) == 200

        renewed = authority.issue_cert("127.0.0.1")
        renewed.cert_chain_pems[0].write_to_path(files / "cert.pem")
        renewed.private_key_pem.write_to_path(files / "key.pem")
        eventually(lambda: ssl.get_server_certificate(("127.0.0.1", r1.port)) == (files / "cert.pem").read_text())

        monkeypatch.setenv("RINGYARD_CA", str(pems / "other-ca.pem"))
        assert run(["status", "--url", r1.url]) == 3
        complaint = capsys.readouterr().err
        assert "not trusted" in complaint and "ringyard up" not in complaint
    logs = "".join(each.log_path.read_text() for each in (r1, r2, misconfigured))
    assert "admin ops from 127.0.0.1: POST '/v1/hosts'" in logs
    assert [word for word in (admin, leaver, "hush", "Traceback") if word in logs] == []
