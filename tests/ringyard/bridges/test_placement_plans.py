import uuid
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringyard.bridges.hosts import CORDONED, host_name
from ringyard.bridges.ledger import Ledger, seat_of
from ringyard.bridges.openstack import planner
from ringyard.bridges.openstack.providers import Provider, ProviderInventory, cloud_of
from ringyard.bridges.openstack.servers import GRACE_SECONDS, Claims
from ringyard.server.host_parser import parse_host
from scheduler.model.names import check_name
from tests.ringyard.bridges.harness import stored

SERVER = str(uuid.UUID(int=7))
MI, GI = 2**20, 2**30


def compute(name="n1", allocations=None, root=None, traits=(), aggregates=(), **inventories):
    inventories = inventories or {"VCPU": ProviderInventory(8), "MEMORY_MB": ProviderInventory(8192)}
    return Provider(name, name, root or name, 0, inventories, traits, aggregates, allocations or {})


def cloud(*providers):
    return cloud_of({each.uuid: each for each in providers}, "os", "c")


def ledger(*requests):
    result = Ledger("os", "openstack")
    result.replace_all(requests)
    return result


def vm(cpu=2, *, id="vm", host="n1@os", notes=None, **fields):
    return stored({"id": id, "resources": {"cpu": cpu}, "annotations": {"openstack": notes or {}}, **fields}, host)


def consumer(request):
    return planner.consumer_of(seat_of(request, request.instances[0]), "os")


def mirrored(providers, *requests):
    return parse_host(planner.describe(cloud(*providers), ledger(*requests))[0]["n1@os"].document("n1@os"))


@given(
    total=st.integers(1, 512),
    reserved=st.integers(0, 4),
    ratio=st.sampled_from([0.5, 1.0, 1.1, 1.5, 4.0, 16.0]),
    largest=st.integers(1, 512),
    used=st.integers(0, 2000),
)
def test_a_host_has_exactly_the_whole_cores_that_placement_has_left(total, reserved, ratio, largest, used):
    inventory = ProviderInventory(total, min(reserved, total), max_unit=largest, allocation_ratio=ratio)
    host = mirrored([compute(allocations={SERVER: {"VCPU": used}}, VCPU=inventory)])
    left = max(inventory.capacity - used, 0)
    assert host.capacity["cpu"] // 1000 == left
    assert host.ceiling["cpu"] // 1000 == min(left, largest)


@given(total=st.integers(1024, 2**22), used=st.integers(0, 2**22))
def test_overcommitted_memory_is_never_overstated(total, used):
    inventory = ProviderInventory(total, 512, max_unit=total, allocation_ratio=1.5)
    host = mirrored([compute(allocations={SERVER: {"MEMORY_MB": used}}, MEMORY_MB=inventory)])
    left = max(inventory.capacity - used, 0)
    assert left - total / 1000 - 1 <= host.capacity["memory"] // MI <= left


def test_a_tree_is_one_host_with_its_traits_and_aggregates():
    cards = [compute(name, root="n1", traits=("CUSTOM_A100",), VGPU=ProviderInventory(2)) for name in ("g0", "g1")]
    host = mirrored([compute(traits=("COMPUTE_STATUS_DISABLED",), aggregates=("rack",)), *cards])
    assert (host.capacity["VGPU"], host.ceiling["VGPU"]) == (4000, 2000)
    assert {"trait/CUSTOM_A100", "aggregate/rack", CORDONED} <= host.labels.keys()

    request = stored({"id": "vm", "count": 2, "resources": {"cpu": 1, "VGPU": 2}}, "n1@os", "n1@os")
    ((_, writes),) = planner.plan(cloud(compute(), *cards), ledger(request)).writes
    assert list(writes.values()) == [{"n1": {"VCPU": 1}, card: {"VGPU": 2}} for card in ("g0", "g1")]


def test_a_sharing_provider_is_a_pool_of_the_hosts_in_its_aggregates():
    sharing = {"traits": ("MISC_SHARES_VIA_AGGREGATE",), "aggregates": ("x",), "DISK_GB": ProviderInventory(100)}
    site = cloud(compute(aggregates=("x",)), compute("n2"), compute("ceph", {SERVER: {"DISK_GB": 30}}, **sharing))
    hosts, pools = planner.describe(site, ledger())
    assert pools["ceph@os"].resources == {"disk": 70 * GI}
    assert [name for name, host in hosts.items() if pools["ceph@os"].labels.items() <= host.labels.items()] == ["n1@os"]

    request = vm(shared={"disk": "10Gi"})
    request = replace(request, instances=(replace(request.instances[0], pools={"disk": "ceph@os"}),))
    assert planner.plan(site, ledger(request)).writes[0][1] == {
        consumer(request): {"n1": {"VCPU": 2}, "ceph": {"DISK_GB": 10}}
    }


def test_an_instance_is_allocated_once_counted_once_and_removed_with_its_request():
    request = vm()
    assert planner.plan(cloud(compute()), ledger(request)).writes == [
        (request, {consumer(request): {"n1": {"VCPU": 2}}})
    ]
    elsewhere = planner.consumer_of("seat", "another-bridge")
    provider = compute(allocations={consumer(request): {"VCPU": 2}, SERVER: {"VCPU": 1}, elsewhere: {"VCPU": 1}})
    assert planner.plan(cloud(provider), ledger(request)) == planner.AllocationChanges()
    assert mirrored([provider], request).capacity["cpu"] == 6000
    assert planner.plan(cloud(provider), ledger()).removals == [consumer(request)]


def test_what_placement_rounds_up_is_reserved():
    request, inventory = vm(2.5), ProviderInventory(8, step_size=2)
    assert planner.plan(cloud(compute(VCPU=inventory)), ledger(request)).writes[0][1] == {
        consumer(request): {"n1": {"VCPU": 4}}
    }
    assert (
        mirrored([compute(allocations={consumer(request): {"VCPU": 4}}, VCPU=inventory)], request).capacity["cpu"]
        == 6500
    )


def test_a_claim_by_nova_covers_the_servers_allocation_and_gets_none_of_its_own():
    claim = vm(notes={"platform": "os", "server": SERVER})
    assert planner.plan(cloud(compute()), ledger(claim)) == planner.AllocationChanges()
    provider = compute(allocations={SERVER: {"VCPU": 2, "MEMORY_MB": 1024}})
    assert planner.plan(cloud(provider), ledger(claim)) == planner.AllocationChanges()
    assert mirrored([provider], claim).capacity == {"cpu": 8000, "memory": 7 * GI}


@pytest.mark.parametrize(("tenant", "cores"), [("default", 8), ("other", 6)])
def test_a_server_on_an_instance_of_its_tenants_request_is_covered_by_it(tenant, cores):
    request = vm(notes={"allocate": False})
    notes = {"platform": "os", "server": SERVER, "seat": seat_of(request, request.instances[0])}
    marker, provider = vm(0, id="marker", notes=notes, tenant=tenant), compute(allocations={SERVER: {"VCPU": 2}})
    assert planner.plan(cloud(provider), ledger(request, marker)) == planner.AllocationChanges()
    assert mirrored([provider], request, marker).capacity["cpu"] == cores * 1000


def test_a_claim_lapses_when_its_allocation_goes_or_a_late_poll_shows_none():
    seen, never = (vm(id=id, notes={"platform": "os", "server": str(uuid.uuid4())}) for id in ("seen", "never"))
    both, claims, empty = ledger(seen, never), Claims(), cloud(compute())
    used = cloud(compute(allocations={planner.server_of(seen, both): {"VCPU": 2}}))
    assert claims.review(empty, both, 100, 100).releases == []
    assert claims.review(used, both, 101, 101).releases == []
    assert claims.review(empty, both, 102, 102).releases == [seen]
    assert claims.review(empty, ledger(never), None, 500).releases == []
    assert claims.review(empty, ledger(never), 100 + GRACE_SECONDS, 500).releases == [never]


@given(st.text(min_size=1, max_size=260))
def test_any_machine_gets_a_valid_host_name_of_its_own(name):
    assert check_name(host_name(name, "p" * 63), "host") != host_name(name + " ", "p" * 63)
