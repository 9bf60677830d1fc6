"""The filter and the weigher, loaded by Nova's scheduler from nova.conf."""

import json
import re
import subprocess
import uuid
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from bench.control_plane import tool
from tests.integration.bridges.kube import soon
from tests.integration.bridges.openstack_servers import CHECKOUT, ini

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]
PLUGINS = "ringyard.bridges.openstack.nova"
MANUAL = dict(
    re.findall(
        r"^(enabled_filters|weight_classes) = (.*)", (CHECKOUT / "docs/reference/openstack.md").read_text(), re.M
    )
)
COMPUTE = {"MEMORY_MB": 16384, "traits": ["OWNER_NOVA"]}


@pytest.fixture
def providers(cloud, cluster, client, running):
    found = {f"n{size}": cloud.add_provider(f"n{size}", VCPU=size, **COMPUTE) for size in (16, 12, 4, 8, 10)}
    running(cloud.start_bridge(cluster.urls))
    soon(lambda: len(list(client.list_hosts())) == 5)
    client.put_policy("smallest", {"score": "-host.capacity.cpu"})
    return found


@pytest.fixture
def start_nova(cloud, cluster, tmp_path):
    def start(filters=MANUAL["enabled_filters"], concurrency="threading", **ringyard):
        config = ini(
            tmp_path / f"{uuid.uuid4()}.conf",
            DEFAULT={"use_stderr": True},
            placement={"auth_type": "password", "valid_interfaces": "public", **cloud.auth},
            filter_scheduler={
                "available_filters": "nova.scheduler.filters.all_filters\n"
                f"available_filters = {PLUGINS}.RingyardFilter",
                "enabled_filters": filters,
                "weight_classes": MANUAL["weight_classes"],
            },
            ringyard={"url": ",".join(cluster.urls), **ringyard},
        )
        command = [
            tool("openstack", "python"),
            "-P",
            Path(__file__).with_name("nova_scheduler.py"),
            config,
            concurrency,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        nova = stack.enter_context(subprocess.Popen(command, env={"PYTHONPATH": str(CHECKOUT)}, **pipes))
        stack.callback(nova.kill)

        def boot(cpu, count=1, *, move=None, specs=None, policy=None, failed_builds=None, **hints):
            servers = [move or str(uuid.uuid4()) for _ in range(count)]
            call = {"servers": servers, "cpu": cpu, "hints": hints, "move": bool(move), "policy": policy}
            call |= {"specs": specs or {}, "failed_builds": failed_builds or {}}
            print(json.dumps(call), file=nova.stdin, flush=True)
            return dict(zip(servers, json.loads(nova.stdout.readline()), strict=False))

        return boot

    with ExitStack() as stack:
        yield start


@pytest.fixture
def set_quota(client):
    yield lambda **quota: client.put_tenant("project", quota=quota)
    client.delete_tenant("project")


def charged(client):
    """The project's cores, by node."""
    total = Counter()
    for request in client.list_requests(tenant="project"):
        for instance in request.instances:
            total[instance.host.removesuffix("@openstack")] += instance.resources.get("cpu", 0)
    return +total


def first_hosts(selections):
    return [hosts[0] for hosts in selections.values()]


def settled(cloud, client, providers):
    """Once the bridge has seen all that came before: cores in use, and cores reserved for others, by node."""
    name = f"marker-{uuid.uuid4()}"
    cloud.add_provider(name, DISK_GB=1)
    soon(lambda: any(host.name.startswith(name) for host in client.list_hosts()))
    hosts = {node: client.get_host(f"{node}@openstack") for node in providers}
    return {
        node: (host.used["cpu"], host.reserved.get("cpu", 0))
        for node, host in hosts.items()
        if cloud.usage(providers[node])["VCPU"]
    }


@pytest.mark.parametrize("concurrency", ["threading", "eventlet"])
def test_nova_follows_ringyards_choices_and_gates_and_nothing_counts_twice(
    cloud, client, providers, start_nova, concurrency
):
    boot = start_nova(concurrency=concurrency)
    ((first, hosts),) = boot(4).items()
    assert hosts == ["n4", "n8", "n10"]
    assert [hosts[0] for hosts in boot(8, count=5).values()] == ["n8", "n10", "n12", "n16", "n16"]
    assert settled(cloud, client, providers) == {
        "n4": (4, 0),
        "n8": (8, 0),
        "n10": (8, 0),
        "n12": (8, 0),
        "n16": (16, 0),
    }

    cloud.call("DELETE", f"/allocations/{first}")
    soon(lambda: client.get_host("n4@openstack").used["cpu"] == 0)
    client.put_policy("night", {"gate": "site.never_reported < 1"})
    assert boot(1) == {}
    client.delete_policy("night")
    client.cordon("n4@openstack")
    assert list(boot(1).values()) == [["n10", "n12"]]


def test_a_server_takes_an_instance_of_a_placed_request(cloud, client, providers, start_nova):
    boot, hints = start_nova(), {"ringyard_request": "test", "ringyard_member": "db"}
    assert boot(12, **hints) == {}
    members = [{"name": "db", "resources": {"cpu": 12, "memory": "1Gi"}, "where": "ringyard/platform"}]
    client.submit({"annotations": {"openstack": {"allocate": False}}}, id="test", tenant="project", members=members)

    assert list(boot(12, **hints).values()) == [["n12"]]
    assert boot(12, **hints) == {}
    assert settled(cloud, client, providers) == {"n12": (12, 0)}
    client.release("test", tenant="project")
    soon(lambda: client.get_host("n12@openstack").used["cpu"] == 12 and charged(client) == {"n12": 12})


def test_a_server_stays_charged_through_resizes_and_wherever_it_lands(cloud, client, providers, start_nova, set_quota):
    set_quota(cpu=6)
    boot = start_nova()
    (server,) = boot(4)
    assert settled(cloud, client, providers) == {"n4": (4, 0)}
    claims = [each.uid for each in client.list_requests()]

    assert boot(8, move=server) == {}
    assert settled(cloud, client, providers) == {"n4": (4, 0)}
    assert [each.uid for each in client.list_requests()] == claims and boot(4) == {}

    assert first_hosts(boot(6, move=server)) == ["n8"]
    soon(lambda: charged(client) == {"n8": 6})

    # As Nova's conductor turns to an alternate after a failed build.
    allocation = cloud.call("GET", f"/allocations/{server}")
    allocation["allocations"] = {providers["n16"]: {"resources": {"VCPU": 6, "MEMORY_MB": 1024}}}
    cloud.call("DELETE", f"/allocations/{server}")
    soon(lambda: not charged(client))
    cloud.call("PUT", f"/allocations/{server}", allocation | {"consumer_generation": None, "consumer_type": "INSTANCE"})
    soon(lambda: charged(client) == {"n16": 6})
    assert settled(cloud, client, providers) == {"n16": (6, 0)} and boot(1) == {}


def test_pinned_cores_and_devices_count_against_quotas_and_instances(cloud, client, providers, start_nova, set_quota):
    cloud.add_provider("card", parent=cloud.add_provider("rich", VCPU=32, PCPU=16, **COMPUTE), VGPU=4)
    soon(lambda: any("VGPU" in host.resources for host in client.list_hosts()))
    boot, pinned, card = start_nova(), {"hw:cpu_policy": "dedicated"}, {"resources:VGPU": "1"}

    there = {"where": "host=rich@openstack", "annotations": {"openstack": {"allocate": False}}}
    small = client.submit(id="small", tenant="project", resources={"cpu": 2, "memory": "1Gi"}, **there)
    assert boot(4, specs=pinned, ringyard_request="small") == boot(2, specs=card, ringyard_request="small") == {}
    client.release(small)

    set_quota(cpu=7, VGPU=1)
    assert first_hosts(boot(4, specs=pinned)) == first_hosts(boot(1, specs=card)) == ["rich"]
    assert boot(4, specs=pinned) == boot(1, specs=card) == {}
    assert client.get_host("rich@openstack").used["PCPU"] == 4


def test_server_groups_and_failed_builds_steer_the_claim(cloud, client, providers, start_nova):
    boot = start_nova()
    assert first_hosts(boot(1, 3, policy="soft-anti-affinity")) == ["n4", "n8", "n10"]
    assert first_hosts(boot(1, policy="soft-anti-affinity")) == ["n12"]
    assert first_hosts(boot(1, policy="anti-affinity")) == ["n16"]
    assert boot(1, policy="anti-affinity") == {}
    assert first_hosts(boot(1, failed_builds={"n4": 1})) == ["n8"]
    assert charged(client) == {"n4": 1, "n8": 2, "n10": 1, "n12": 1, "n16": 1}


def test_a_node_is_cordoned_while_nova_calls_its_service_down(cloud, cluster, client, running):
    providers = {name: cloud.add_provider(name, VCPU=8, **COMPUTE) for name in ("first", "second")}

    def states():
        return {host.name.removesuffix("@openstack"): host.state for host in client.list_hosts()}

    with cloud.nova_api(providers) as nova:
        running(cloud.start_bridge(cluster.urls))
        soon(lambda: states() == {"first": "ready", "second": "ready"})
        (service,) = nova.get("/os-services?host=second").json()["services"]
        for is_down, state in ((True, "cordoned"), (False, "ready")):
            nova.put(f"/os-services/{service['id']}", json={"forced_down": is_down})
            soon(lambda state=state: states() == {"first": "ready", "second": state})


def test_the_manual_keeps_novas_default_filters():
    program = "from nova.conf import CONF; print(','.join(CONF.filter_scheduler.enabled_filters))"
    defaults = subprocess.check_output([tool("openstack", "python"), "-P", "-c", program], text=True).strip()
    assert MANUAL["enabled_filters"] == f"{defaults},RingyardFilter"


def test_the_weigher_alone_only_advises(cloud, client, providers, start_nova):
    assert next(iter(start_nova(filters="AllHostsFilter")(6).values())) == ["n8", "n10", "n12"]
    assert settled(cloud, client, providers) == {"n8": (0, 6)}


@pytest.mark.parametrize(("on_error", "servers"), [("hold", 0), ("skip", 1)])
def test_without_ringyard_nova_does_as_configured(cloud, start_nova, closed_url, on_error, servers):
    cloud.add_provider("n", VCPU=8, **COMPUTE)
    assert len(start_nova(url=closed_url, on_error=on_error)(1)) == servers
