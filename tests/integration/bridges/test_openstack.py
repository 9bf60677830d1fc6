"""The bridge signs in to a real Keystone from clouds.yaml, and finds a real Placement in its catalog."""

import random
import uuid
from contextlib import suppress

import pytest
from keystoneauth1.exceptions import Conflict

from ringyard import Refused
from tests.integration.bridges.kube import soon

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]
GI = 2**30
THERE = "ringyard/platform=openstack"


def cores_left(client):
    return {host.name: int(host.capacity["cpu"] - host.used["cpu"]) for host in client.list_hosts()}


@pytest.mark.parametrize("copies", [1, 2])
def test_placements_usage_and_the_ledger_agree_after_churn(cloud, cluster, client, running, copies):
    inventory = {"total": 10, "reserved": 2, "allocation_ratio": 4.0, "max_unit": 8}
    providers = {f"n{n}@openstack": cloud.add_provider(f"n{n}", VCPU=inventory, MEMORY_MB=65536) for n in range(4)}
    bridge, *_ = [running(cloud.start_bridge(cluster.urls)) for _ in range(copies)]
    soon(lambda: cores_left(client) == dict.fromkeys(providers, 32))
    chance, ours, theirs = random.Random(1), [], {}

    for step in range(240):
        size, roll = chance.randint(1, 6), chance.random()
        with suppress(Refused, Conflict):
            if roll < 0.45:
                ours.append(
                    client.submit(count=chance.randint(1, 3), resources={"cpu": size, "memory": size * GI}, where=THERE)
                )
            elif roll < 0.6:
                provider = chance.choice(list(providers.values()))
                theirs[cloud.allocate(provider, VCPU=size, MEMORY_MB=size * 1024)] = (provider, size)
            elif roll < 0.9 and ours:
                client.release(ours.pop(chance.randrange(len(ours))))
            elif theirs:
                cloud.call("DELETE", f"/allocations/{theirs.popitem()[0]}")
        if step % 20 == 0:
            soon(
                lambda: cores_left(client) == {name: 32 - cloud.usage(each)["VCPU"] for name, each in providers.items()}
            )
        if step == 130:
            bridge.kill()
        if step == 139:
            bridge.start()

    def agree():
        for host in client.list_hosts():
            others = sum(size for provider, size in theirs.values() if provider == providers[host.name])
            expected = {"VCPU": host.used["cpu"] + others, "MEMORY_MB": host.used["memory"] // 2**20 + others * 1024}
            if cloud.usage(providers[host.name]) != expected or host.capacity["cpu"] != 32 - others:
                return False
        return True

    soon(agree)
    assert theirs and list(client.list_requests())
    cluster.release_all()
    soon(agree)


def test_a_claim_that_placement_refuses_fails_whole_with_the_cause(cloud, cluster, client, running):
    free, taken = (cloud.add_provider(name, VCPU=4) for name in ("free", "taken"))
    running(cloud.start_bridge(cluster.urls, "--poll=1h"))
    soon(lambda: len(cores_left(client)) == 2)
    cloud.allocate(taken, VCPU=3)

    client.submit(id="pair", count=2, resources={"cpu": 4}, where=THERE)

    soon(lambda: cores_left(client) == {"free@openstack": 4, "taken@openstack": 1})
    pair = client.get_request("pair")
    assert pair.state == "failed" and pair.cause.startswith("Placement answered 409")
    assert (cloud.usage(free), cloud.usage(taken)) == ({"VCPU": 0}, {"VCPU": 3})


def test_traits_aggregates_devices_and_shared_storage_are_mirrored(cloud, cluster, client, running):
    rack = str(uuid.uuid4())
    cloud.add_provider("plain", VCPU=8)
    cloud.add_provider("off", VCPU=8, traits=["COMPUTE_STATUS_DISABLED"])
    root = cloud.add_provider("rich node", VCPU=8, traits=["HW_CPU_X86_AVX2"], aggregates=[rack])
    card = cloud.add_provider("card", parent=root, VGPU=2)
    ceph = cloud.add_provider("ceph", DISK_GB=100, traits=["MISC_SHARES_VIA_AGGREGATE"], aggregates=[rack])
    running(cloud.start_bridge(cluster.urls))
    soon(lambda: list(client.list_pools()))
    assert client.get_host("off@openstack").state == "cordoned"

    where = f"{THERE}, trait/HW_CPU_X86_AVX2, aggregate/{rack}"
    request = client.submit(resources={"cpu": 2, "VGPU": 1}, shared={"disk": "40Gi"}, where=where)
    soon(lambda: list(map(cloud.usage, (root, card, ceph))) == [{"VCPU": 2}, {"VGPU": 1}, {"DISK_GB": 40}])
    client.resize(request, resources={"cpu": 5, "VGPU": 1})
    soon(lambda: cloud.usage(root) == {"VCPU": 5})
    assert client.get_pool("ceph@openstack").capacity == {"disk": 100 * GI}


def test_a_bridge_leaves_alone_another_cloud_of_the_same_name(cloud, cluster, client, running):
    provider = cloud.add_provider("ours", VCPU=8)
    first = running(cloud.start_bridge(cluster.urls))
    soon(lambda: cores_left(client))
    first.kill()
    with pytest.raises(Refused, match="taint"):
        client.submit(resources={"cpu": 1})
    cloud.empty()  # Nothing is left by which the next bridge could tell that it is the same cloud.
    assert cloud.add_provider("theirs", VCPU=8) != provider

    second = running(cloud.start_bridge(cluster.urls))
    soon(lambda: "give this bridge another --name" in second.log_tail())
    assert cores_left(client) == {"ours@openstack": 8}


def test_an_outage_or_a_rejected_credential_is_told_once_and_releases_nothing(cloud, cluster, client, running):
    provider = cloud.add_provider("n", VCPU=8)
    bridge = running(cloud.start_bridge(cluster.urls))
    stranger = running(cloud.start_bridge(cluster.urls, password="wrong"))
    soon(lambda: cores_left(client) and "Keystone rejected the credential" in stranger.log_tail())
    client.submit(id="before", resources={"cpu": 1}, where=THERE)
    soon(lambda: cloud.usage(provider) == {"VCPU": 1})

    cloud.placement.ask_to_stop()
    soon(lambda: not cloud.placement.running and "cannot reach Placement" in bridge.log_tail())
    client.submit(id="during", resources={"cpu": 2}, where=THERE)
    cloud.placement.start()
    soon(lambda: "Placement works again" in bridge.log_tail())

    assert cloud.usage(provider) == {"VCPU": 3} and len(list(client.list_requests())) == 2
    assert bridge.log_tail().count("cannot reach") == 1 and stranger.log_tail().count("\n") == 1
