import re
import shutil
import socket
import ssl

import psutil
import pytest
from kazoo.client import KazooClient
from kazoo.exceptions import KazooException

from tests.deploy.tools import DEPLOY, attempt
from tests.support.waiting import eventually

pytestmark = pytest.mark.deploy


def test_the_settings_that_close_the_traps_are_in_force(ensemble):
    for node in ensemble.nodes:
        settings = dict(re.findall(r"^(\w+)=(\d+)$", node.report("conf"), re.MULTILINE))
        tick = int(settings["tickTime"])
        assert int(settings["minSessionTimeout"]) <= 1000 and int(settings["maxSessionTimeout"]) == 600_000
        assert tick <= 500 and tick * int(settings["initLimit"]) >= 60_000
        log = node.process.log_path.read_text()
        assert "Purge task started" in log
        assert int(re.search(r"os\.memory\.max=(\d+)MB", log)[1]) == 3072

        listening = {each.laddr for each in psutil.Process(node.process.pid).net_connections() if not each.raddr}
        assert {(ip.removeprefix("::ffff:"), port) for ip, port in listening} - {(node.address, 2888)} == {
            (node.address, port) for port in (2181, 2281, 3888)
        }


@pytest.mark.parametrize("port", [2281, 3888])
@pytest.mark.parametrize("certificate", [None, "tls", "zookeeper-client"])
def test_only_a_certificate_from_its_own_authority_passes(certificate, port, site, ensemble):
    files, address = site.secrets / "replica", ensemble.nodes[0].address
    context = ssl.create_default_context(cafile=files / "zookeeper-ca.crt")
    context.maximum_version = ssl.TLSVersion.TLSv1_2  # In 1.3 the client's handshake ends before it is judged.
    if certificate:
        context.load_cert_chain(files / f"{certificate}.crt", files / f"{certificate}.key")

    with socket.create_connection((address, port), timeout=30) as link:
        if certificate == "zookeeper-client":
            context.wrap_socket(link, server_hostname=address).close()
        else:
            with pytest.raises((ssl.SSLError, ConnectionError)):
                context.wrap_socket(link, server_hostname=address)


def test_the_status_port_serves_no_data(ensemble):
    client = KazooClient(f"{ensemble.nodes[0].address}:2181", timeout=30)
    client.start(60)
    try:
        with pytest.raises(KazooException):
            client.get_children("/")
    finally:
        client.stop()
        client.close()


def test_the_runbook_replaces_a_node_with_an_empty_one(ensemble):
    replaced = next(node for node in ensemble.nodes if "Mode: follower" in node.report("srvr"))
    with ensemble.client(replaced) as client:
        client.create("/before-replacement", b"kept")

    replaced.process.kill()
    shutil.rmtree(replaced.data)
    replaced.data.mkdir()
    ensemble.start()
    ensemble.wait_until_ready()
    with ensemble.client(replaced) as client:
        assert client.get("/before-replacement")[0] == b"kept"


def test_the_runbook_rebuilds_a_quorum_from_one_disk(ensemble):
    first, survivor, third = ensemble.nodes  # The second has Kubernetes' probes.
    with ensemble.client(survivor) as client:
        client.create("/acknowledged", b"kept")

    for lost in (first, third):
        lost.process.kill()
        shutil.rmtree(lost.data)
        lost.data.mkdir()
    eventually(lambda: not survivor.program.passes("ready"))
    assert survivor.program.passes("alive") and survivor.program.passes("started")

    survivor.process.kill()
    assert not survivor.program.passes("alive")
    for lost in (first, third):
        shutil.copytree(survivor.data / "version-2", lost.data / "version-2")
    ensemble.start()
    ensemble.wait_until_ready()
    with ensemble.client(third) as client:
        assert client.get("/acknowledged")[0] == b"kept"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"ZOOKEEPER_ID": "4"}, "has nodes 1 to 3"),
        ({"ZOOKEEPER_ID": "2"}, "belongs to node 1"),
        ({"ZOOKEEPER_SERVERS": ""}, "ZOOKEEPER_SERVERS"),
        ({"ZOOKEEPER_SECRETS": "/nonexistent"}, "cannot read /nonexistent/keystore.pem"),
    ],
)
def test_a_node_with_wrong_settings_says_so_and_keeps_its_id(change, complaint, site, tmp_path):
    (tmp_path / "myid").write_text("1\n")
    settings = {
        "ZOOKEEPER_ID": "1",
        "ZOOKEEPER_SERVERS": "127.0.0.1,127.0.0.2,127.0.0.3",
        "ZOOKEEPER_DATA": str(tmp_path),
        "ZOOKEEPER_SECRETS": str(site.secrets / "zookeeper"),
        "TMPDIR": str(tmp_path),
    }
    refused = attempt(DEPLOY / "zookeeper/start.sh", environment=settings | change)
    assert refused.returncode != 0 and complaint in refused.stderr
    assert (tmp_path / "myid").read_text() == "1\n"
