"""One request across Kubernetes and OpenStack."""

import pytest

from bench.control_plane import pod
from ringyard.inventory.files import read_request
from tests.integration.bridges.kube import soon
from tests.integration.bridges.openstack_servers import CHECKOUT

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]


def test_a_pod_and_a_vm_are_held_back_placed_and_released_together(kube, cloud, cluster, client, running):
    kube.add_nodes("node")
    provider = cloud.add_provider("hypervisor", VCPU=8, MEMORY_MB=16384)
    rival = cloud.allocate(provider, VCPU=6)
    running(kube.plane.start_bridge(cluster.urls))
    running(cloud.start_bridge(cluster.urls))
    soon(lambda: len(list(client.list_hosts())) == 2)
    document = read_request(CHECKOUT / "examples/pod-and-vm.yaml") | {"tenant": kube.namespace}

    def start(name, **terms):
        kube.create(pod(name), annotations={"ringyard/request": name, "ringyard/member": "web"})
        return client.submit(document | {"id": name, **terms})

    def has(pods, cores):
        return kube.bound() == pods and cloud.usage(provider)["VCPU"] == cores

    # The pod alone would fit.
    request = start("test")
    soon(lambda: "waiting until the request test is placed" in kube.events("test"))
    assert request.state == "pending" and has({}, 6)

    client.put_policy("quiet", {"gate": "site.queries < 100"})
    client.report({"queries": 500}, ttl="10m")
    cloud.call("DELETE", f"/allocations/{rival}")
    soon(lambda: client.get_host("hypervisor@openstack").capacity["cpu"] == 8)
    soon(lambda: client.get_request("test", tenant=kube.namespace).raw["code"] == "gate_closed")
    assert client.wait(start("impatient", wait="1s"), 60).state == "expired" and has({}, 0)

    client.report({"queries": 5}, ttl="10m")
    soon(lambda: has({"test": "node"}, 4))

    client.release(request)
    soon(lambda: has({}, 0))
    assert "Evicting" in kube.events("test")

    leased = start("leased", ttl="5s")
    soon(lambda: client.renew(leased) and has({"leased": "node"}, 4))
    soon(lambda: has({}, 0))
    assert client.get_request("leased", tenant=kube.namespace).state == "expired"
    soon(lambda: not any(host.reserved or any(host.used.values()) for host in client.list_hosts()))
