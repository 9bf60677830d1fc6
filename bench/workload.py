"""The hosts and requests that Ringyard and its peers are all given, and the check that they were really placed."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from bench.load import LoadFailed, encode_call
from ringyard import Client

HOST_RESOURCES = {"cpu": 64, "memory": 256 * 2**30}
REQUEST_RESOURCES = {"cpu": 2, "memory": 4 * 2**30}
SMALL_RESOURCES = {"cpu": "250m", "memory": 2**29}
REQUESTS_IN_HOST = min(HOST_RESOURCES[name] // amount for name, amount in REQUEST_RESOURCES.items())


def hosts(count: int) -> list[dict[str, Any]]:
    return [{"name": f"n{number}", "resources": HOST_RESOURCES} for number in range(count)]


def placing_calls(ids: Iterable[str]) -> list[bytes]:
    return [encode_call("POST", "/v1/requests", {"id": id, "resources": REQUEST_RESOURCES}) for id in ids]


def recount(client: Client, acknowledged_ids: Sequence[str]) -> None:
    """Each acknowledged request is stored once and no other is; the hosts report just that, within capacity."""
    requests = list(client.list_requests())
    if sorted(request.id for request in requests if len(request.instances) == 1) != sorted(acknowledged_ids):
        raise LoadFailed(f"the {len(requests)} stored requests are not the {len(acknowledged_ids)} acknowledged")
    instances = Counter(instance.host for request in requests for instance in request.instances)
    for host in client.list_hosts():
        count = instances.pop(host.name, 0)
        if count > REQUESTS_IN_HOST or any(
            host.used.get(name, 0) != count * n for name, n in REQUEST_RESOURCES.items()
        ):
            raise LoadFailed(f"{host.name} has {count} instances, and reports {host.used} in use")
    if instances:
        raise LoadFailed(f"instances are on unknown hosts: {sorted(instances)[:5]}")


def check_instances(client: Client, small: int, ordinary: int = 0) -> None:
    """The hosts report the memory of just so many instances, and none is past its capacity."""
    hosts = list(client.list_hosts())
    expected = small * 2**29 + ordinary * REQUEST_RESOURCES["memory"]
    if (used := sum(host.used["memory"] for host in hosts)) != expected:
        raise LoadFailed(f"the hosts report {used} bytes in use, not {expected}")
    if any(amount > host.capacity[name] for host in hosts for name, amount in host.used.items()):
        raise LoadFailed("a host is past its capacity")
