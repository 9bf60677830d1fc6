"""Both bridges through the loss of the ledger, a restart, and then a restore or an operator's acceptance."""

import asyncio

import pytest

from bench.control_plane import pod
from ringyard import Client
from tests.integration.bridges.kube import soon
from tests.support.losable import losable_door

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

MEMBERS = [
    {"name": "web", "resources": {"cpu": 2, "memory": "4Gi"}, "where": "ringyard/platform=kubernetes"},
    {"name": "db", "resources": {"cpu": 1}, "where": "ringyard/platform=openstack"},
]


async def test_nothing_is_removed_until_an_operator_accepts_another_ledger(kube, cloud, running, tmp_path):
    async with losable_door(tmp_path) as door:
        loop = asyncio.get_running_loop()
        with Client(door.url, token="") as client:
            do = lambda step: asyncio.run_coroutine_threadsafe(step, loop).result()  # noqa: E731
            await asyncio.to_thread(_lose_twice, kube, cloud, running, client, door, do)


def _lose_twice(kube, cloud, running, client, door, do):
    kube.add_nodes("node")
    provider = cloud.add_provider("hypervisor", VCPU=8)
    bridges = [running(kube.plane.start_bridge([door.url])), running(cloud.start_bridge([door.url]))]
    soon(lambda: len(list(client.list_hosts())) == 2)

    def has(*pods):
        return sorted(kube.bound()) == sorted(pods) and cloud.usage(provider)["VCPU"] == len(pods)

    def start(name):
        kube.create(pod(name), annotations={"ringyard/request": name, "ringyard/member": "web"})
        client.submit(id=name, tenant=kube.namespace, members=MEMBERS)

    def all_log(text):
        soon(lambda: all(text in bridge.log_tail() for bridge in bridges))

    def restart():
        for bridge in bridges:
            bridge.ask_to_stop()
            assert bridge.wait(30)
            bridge.log_path.write_text("")
            bridge.start()

    start("old")
    soon(lambda: has("old"))
    ledger = client.get_cluster().ledger
    do(door.back_up())
    start("new")
    soon(lambda: has("old", "new"))

    do(door.lose())
    all_log(f"accept-ledger {ledger}")
    restart()
    all_log(f"accept-ledger {ledger}")
    assert has("old", "new") and not list(client.list_hosts())

    do(door.restore())
    all_log("the restored ledger lacks")
    restart()
    all_log("mirroring")
    client.release("old", tenant=kube.namespace)
    soon(lambda: has("new") and client.get_host("hypervisor@openstack").capacity["cpu"] == 7)

    do(door.lose())
    do(door.command("accept-ledger", ledger))
    soon(lambda: has() and len(list(client.list_hosts())) == 2)
