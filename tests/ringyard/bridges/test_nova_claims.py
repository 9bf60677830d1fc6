"""The filter's adviser and the bridge, with a real replica in this process and a Placement kept in memory."""

import asyncio
import uuid
from collections import Counter

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from keystoneauth1.adapter import Adapter
from keystoneauth1.session import Session
from msgspec.structs import replace

from ringyard import AsyncClient, Client
from ringyard.bridges.openstack.advice import Adviser, Boot, NoHost, offer_of
from ringyard.bridges.openstack.bridge import Bridge
from ringyard.bridges.openstack.compute import ComputeNodes
from ringyard.bridges.openstack.providers import Provider, ProviderInventory
from ringyard.bridges.running import PlatformError
from tests.support.door import running_door

NODES = ("a", "b", "c")
SERVER, OTHER, MIGRATION = (str(uuid.UUID(int=number)) for number in (1, 2, 3))
THERE = "ringyard/platform=os"


class Placement:
    """Three nodes, each with a card. It refuses all that the bridge writes once `is_full` is set."""

    compute = None

    def __init__(self):
        self.allocations, self.traits, self.is_full = {}, set(), False

    async def list_providers(self):
        cores = {"VCPU": ProviderInventory(8), "PCPU": ProviderInventory(8), "DISK_GB": ProviderInventory(100)}
        cards = [Provider(f"{node}0", f"{node}0", node, 0, {"VGPU": ProviderInventory(2)}) for node in NODES]
        return [*(Provider(node, node, node, 0, cores) for node in NODES), *cards]

    async def with_allocations(self, provider):
        held = {consumer: each[provider.uuid] for consumer, each in self.allocations.items() if provider.uuid in each}
        return replace(provider, allocations=held)

    with_details = with_allocations

    async def write(self, allocations, _generations):
        if self.is_full:
            raise PlatformError("Placement answered 409: no VCPU left", 409, code="placement.undefined_code")
        self.allocations |= allocations

    async def list_traits(self, prefix):
        return [trait for trait in self.traits if trait.startswith(prefix)]

    async def create_trait(self, name):
        self.traits.add(name)


class Site:
    def __init__(self, client, blocking):
        self.client, self.adviser, self.placement = client, Adviser(blocking, "os"), Placement()
        self.bridge = Bridge(self.placement, client, "os", poll_seconds=0)

    async def settle(self):
        for _ in range(3):
            self.bridge._follower.distrust()
            await self.bridge._step()

    async def claim(self, server=SERVER, nodes=NODES, **fields):
        return await asyncio.to_thread(self.adviser.claim, boot(server, nodes, **fields))

    async def land(self, node, server=SERVER, **amounts):
        self.placement.allocations[server] = {node: amounts}
        await self.settle()

    async def charged(self, resource="cpu"):
        """By node."""
        total = Counter()
        async for request in self.client.list_requests(tenant="p"):
            for instance in request.instances:
                total[instance.host.removesuffix("@os")] += instance.resources.get(resource, 0)
        return +total


def boot(server=SERVER, nodes=NODES, *, is_move=False, card=None, preference=None, **amounts):
    def offer(node):
        allocations = {node: {"resources": amounts}} | ({f"{node}0": {"resources": card}} if card else {})
        return offer_of(node, allocations, ((preference or {}).get(node, 0),))

    return Boot(server, "p", {node: offer(node) for node in nodes}, is_move)


@pytest.fixture
async def site(tmp_path):
    async with running_door(tmp_path) as door, AsyncClient(door.url, token="") as client:
        with Client(door.url, token="") as blocking:
            site = Site(client, blocking)
            await site.settle()
            yield site


@pytest.mark.parametrize(
    ("quota", "flavor"),
    [
        ({"cpu": 6}, {"VCPU": 4}),
        ({"cpu": 6}, {"PCPU": 4}),
        ({"PCPU": 6}, {"PCPU": 4}),
        ({"VGPU": 1}, {"VCPU": 1, "card": {"VGPU": 1}}),
    ],
)
async def test_all_that_a_server_takes_counts_against_the_quota(site, quota, flavor):
    await site.client.put_tenant("p", quota=quota)
    await site.claim(**flavor)
    with pytest.raises(NoHost, match="quota"):
        await site.claim(OTHER, **flavor)


async def test_nodes_that_offer_different_classes_do_not_make_a_server_free(site):
    await site.client.put_tenant("p", quota={"cpu": 2})
    offers = {**boot(nodes="a", PCPU=4).offers, **boot(nodes="b", VCPU=4).offers}
    with pytest.raises(NoHost, match="quota"):
        await asyncio.to_thread(site.adviser.claim, Boot(SERVER, "p", offers))


async def test_a_refused_resize_keeps_the_claim_and_one_within_the_quota_replaces_it(site):
    await site.client.put_tenant("p", quota={"cpu": 6})
    await site.land(await site.claim(nodes="a", VCPU=4), VCPU=4)
    before = [request.uid async for request in site.client.list_requests()]
    allocations = site.placement.allocations

    allocations[MIGRATION] = allocations.pop(SERVER)
    await site.settle()
    with pytest.raises(NoHost, match="quota"):
        await site.claim(is_move=True, VCPU=8)
    assert (await site.client.get_host("a@os")).capacity["cpu"] == 8
    allocations[SERVER] = allocations.pop(MIGRATION)
    await site.settle()
    assert [request.uid async for request in site.client.list_requests()] == before

    allocations[MIGRATION] = allocations.pop(SERVER)
    await site.land(await site.claim(nodes="b", is_move=True, VCPU=6), VCPU=6)
    assert await site.charged() == {"b": 6}
    assert (await site.client.get_host("a@os")).capacity["cpu"] == 4


async def test_a_move_at_the_quota_enters_no_class_and_takes_no_promised_room(site):
    await site.client.put_tenant("p", quota={"cpu": 4}, classes=[{"where": {"host": "b@os"}, "quota": {"cpu": 1}}])
    await site.land(await site.claim(nodes="a", VCPU=4), VCPU=4)
    assert await site.claim(nodes="bc", is_move=True, VCPU=4) == "c"
    await site.client.submit(resources={"cpu": 6}, where=f"{THERE}, host=c@os")
    with pytest.raises(NoHost):
        await site.claim(nodes="bc", is_move=True, VCPU=4)


async def test_a_server_is_charged_wherever_it_lands_until_it_is_deleted(site):
    await site.client.put_tenant("p", quota={"cpu": 8})
    await site.claim(nodes="a", VCPU=8)
    await site.land("b", VCPU=8)
    assert await site.charged() == {"b": 8}

    del site.placement.allocations[SERVER]  # The build failed, and Nova turns to an alternate.
    await site.settle()
    await site.land("c", VCPU=8)
    assert await site.charged() == {"c": 8}
    await site.land("c", VCPU=2)
    assert await site.charged() == {"c": 2}
    assert [host.capacity["cpu"] async for host in site.client.list_hosts()] == [8, 8, 8]

    del site.placement.allocations[SERVER]
    await site.settle()
    assert await site.charged() == {}


async def test_a_server_takes_only_an_instance_as_large_and_is_charged_beyond_its_end(site):
    notes = {"openstack": {"allocate": False}}
    await site.client.submit(id="r", tenant="p", resources={"cpu": 2}, where=THERE, annotations=notes)
    for larger in ({"VCPU": 4}, {"PCPU": 2}, {"VCPU": 2, "card": {"VGPU": 1}}):
        with pytest.raises(NoHost, match="the flavor has more"):
            await asyncio.to_thread(site.adviser.seats, boot(**larger), "r", "main")

    node, _ = await asyncio.to_thread(site.adviser.seats, boot(VCPU=2, DISK_GB=10), "r", "main")
    await site.land(node, VCPU=2, DISK_GB=10)
    assert (await site.charged(), await site.charged("disk")) == ({node: 2}, {node: 10 * 2**30})
    await site.client.release("r", tenant="p")
    await site.settle()
    assert await site.charged() == {node: 2}


async def test_novas_preferences_come_before_packing_and_never_refuse(site):
    await site.claim(nodes="a", VCPU=2)
    preference = {"a": -1, "c": -1}
    assert (await asyncio.to_thread(site.adviser.rank, boot(OTHER, preference=preference, VCPU=2), 3)) == list("bac")
    assert await site.claim(OTHER, preference=preference, VCPU=2) == "b"
    await site.client.cordon("b@os")
    assert await site.claim(MIGRATION, preference=preference, VCPU=2) == "a"


async def test_a_request_that_placement_refuses_fails_with_the_cause_unless_it_runs(site):
    running = await site.client.submit(resources={"cpu": 1}, where=THERE)
    await site.settle()
    site.placement.is_full = True
    await site.client.resize(running, count=2)
    await site.client.submit(id="late", resources={"cpu": 1}, where=THERE)
    await site.settle()
    late = await site.client.get_request("late")
    assert (late.state, late.cause, late.instances) == ("failed", "Placement answered 409: no VCPU left", ())
    scaled = await site.client.get_request(running.id)
    assert (scaled.state, scaled.cause) == ("placed", late.cause)
    site.placement.is_full = False
    await site.settle()
    assert (await site.client.get_request(running.id)).cause is None


async def test_a_node_is_cordoned_while_its_compute_service_is_down(site):
    states = {"a": "up", "b": "down"}

    async def hypervisors(request):
        if not states:
            return web.Response(status=503)
        node = "b" if request.query.get("marker") == "a" else "a"
        links = {"hypervisors_links": [{"rel": "next"}]} if node == "a" else {}
        return web.json_response({"hypervisors": [{"id": node, "state": states[node]}], **links})

    async def cordoned():
        await site.bridge._nodes.poll()
        await site.settle()
        return [host.name async for host in site.client.list_hosts(state="cordoned")]

    async with RawTestServer(hypervisors, host="127.0.0.1") as nova:
        site.bridge._nodes = ComputeNodes(Adapter(Session(), endpoint_override=f"http://127.0.0.1:{nova.port}"))
        assert await cordoned() == ["b@os"]
        states.clear()
        assert await cordoned() == ["b@os"]
        states |= {"a": "up", "b": "up"}
        assert await cordoned() == []
