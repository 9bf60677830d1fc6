import json
from contextlib import ExitStack

import pytest

from bench.control_plane import ControlPlane
from ringyard import Client
from tests.integration.bridges.kube import Kube
from tests.integration.bridges.openstack_servers import OpenStack
from tests.ringyard.client.conftest import closed_url  # noqa: F401


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    rule = {"level": "Metadata", "users": ["system:serviceaccount:ringyard:ringyard-bridge"]}
    (folder / "audit.json").write_text(json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}))
    auditing = {"audit-policy-file": folder / "audit.json", "audit-log-path": folder / "audit.log"}
    with ExitStack() as stack:
        yield ControlPlane(folder, stack, auditing)


@pytest.fixture(scope="session")
def openstack_servers(tmp_path_factory):
    with ExitStack() as stack:
        yield OpenStack(tmp_path_factory.mktemp("openstack"), stack)


@pytest.fixture
def kube(plane):
    kube = Kube(plane)
    yield kube
    kube.empty()


@pytest.fixture
def cloud(openstack_servers):
    yield openstack_servers
    openstack_servers.empty()


@pytest.fixture
def client(cluster):
    with Client(cluster.urls, token="") as client:
        yield client
        for policy in list(client.list_policies()):
            client.delete_policy(policy.name)


@pytest.fixture
def running(kube_or_cloud_first):
    """Ends a bridge with the test, before the servers are emptied."""
    bridges = []
    yield lambda bridge: bridges.append(bridge) or bridge
    for bridge in bridges:
        bridge.kill()
        print(f"--- {bridge.name}\n{bridge.log_tail()}")
    assert not any("Traceback" in bridge.log_tail() or "does not allow" in bridge.log_tail() for bridge in bridges)


@pytest.fixture
def kube_or_cloud_first(request):
    for name in sorted({"kube", "cloud", "client"} & set(request.fixturenames)):
        request.getfixturevalue(name)
