"""The rate of each kind of real request, beside the plain one's, on hosts in three zones and racks of 40.

A run counts only if every request was placed, every rule holds on the stored placements, and the ledger recounts.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bench.load import LoadFailed, encode_call
from bench.site import HOST_RESOURCES, REQUEST_RESOURCES, Site, check_instances, progress, running_site

Body = dict[str, Any]

_RACK, _ZONES, _TENANTS, _GROUPS = 40, 3, 10, 50
_IMAGE = "registry.example/app:1"


def _grouped(rule: Body, groups: int) -> Callable[[int], Body]:
    return lambda number: {"constraints": [rule | {"group": f"{rule['type']}-{groups}-{number % groups}"}]}


_APART, _SPREAD = {"type": "apart", "by": "host"}, {"type": "spread", "by": "zone"}
KINDS: dict[str, Callable[[int], Body]] = {
    "plain": lambda _: {},
    "prefer": lambda _: {"prefer": {"disk": "ssd"}},
    "image": lambda _: {"image": _IMAGE},
    "3 apart by rack": lambda _: {"count": 3, "constraints": [{"type": "apart", "by": "rack"}]},
    "8 together by rack": lambda _: {"count": 8, "constraints": [{"type": "together", "by": "rack"}]},
    "quota": lambda number: {"tenant": f"capped-{number % _TENANTS}"},
    "pool": lambda _: {"shared": {"ip": 1}},
    "apart, 50 groups": _grouped(_APART, _GROUPS),
    "apart, one group": _grouped(_APART, 1),
    "spread, 50 groups": _grouped(_SPREAD, _GROUPS),
    "spread, one group": _grouped(_SPREAD, 1),
}
"""What each adds to a plain request, by the request's number."""


def host(number: int) -> Body:
    rack = number // _RACK
    labels = {"rack": f"r{rack}", "zone": f"z{rack % _ZONES}", "disk": "hdd" if number % 5 else "ssd"}
    images = [] if number % 10 != 1 else [_IMAGE]
    return {"name": f"n{number}", "resources": HOST_RESOURCES, "labels": labels, "images": images}


def measure_kinds(
    hosts: int, requests: int, replicas: int = 3, only: Sequence[str] = ()
) -> dict[str, dict[str, float]]:
    """About `requests` of each kind are timed, after a quarter as many to warm up."""
    counts = {"plain": 4 * requests, "8 together by rack": requests // 2}
    counts["apart, one group"] = min(4 * requests, 3 * hosts // 10)  # Each needs a host that is not yet full.
    with running_site(0, replicas) as site:
        site.client.put_hosts(map(host, range(hosts)))
        site.client.put_pool("net", {"resources": {"ip": 2 * requests}})
        for number in range(_TENANTS):
            site.client.put_tenant(f"capped-{number}", quota={"cpu": 2 * requests})
        site.place(site.new_ids(8 * requests))
        kinds = [name for name in KINDS if not only or name == "plain" or name in only]
        figures = {name: _measure(site, name, counts.get(name, requests)) for name in kinds}
        _check(site, kinds)
        return figures


def _measure(site: Site, kind: str, count: int) -> dict[str, float]:
    def calls(numbers: Iterable[int]) -> list[bytes]:
        bodies = ({"id": _id(kind, n), "resources": REQUEST_RESOURCES} | KINDS[kind](n) for n in numbers)
        return [encode_call("POST", "/v1/requests", body) for body in bodies]

    site.send(calls(range(count, count + count // 4)), expect=201)
    measured = site.send(calls(range(count)), expect=201)
    figures = measured.figures(count, str(site.client.get_cluster().coordinator))
    progress(f"{kind}: " + ", ".join(f"{name} {value:,.0f}" for name, value in figures.items()))
    return figures


def _id(kind: str, number: int) -> str:
    return f"k{list(KINDS).index(kind)}-{number}"


def _check(site: Site, kinds: Sequence[str]) -> None:
    tenants = ["default", *(f"capped-{number}" for number in range(_TENANTS))]
    requests = [each for tenant in tenants for each in site.client.list_requests(tenant=tenant)]
    check_instances(site.client, 0, sum(len(each.instances) for each in requests))
    for kind in kinds:
        prefix = _id(kind, 0).removesuffix("0")
        bound: dict[object, list[Body]] = {}
        for request in (each for each in requests if each.id.startswith(prefix)):
            body = KINDS[kind](int(request.id.removeprefix(prefix)))
            scope = body["constraints"][0].get("group", request.id) if "constraints" in body else None
            bound.setdefault(scope, []).extend(host(int(each.host[1:])) for each in request.instances)
        if not bound or not all(_keeps(KINDS[kind](0), hosts) for hosts in bound.values()):
            raise LoadFailed(f"the placements of the kind '{kind}' are missing, or do not keep its rule")


def _keeps(body: Body, hosts: list[Body]) -> bool:
    """Whether the instances on these hosts meet the request's wish or rule."""
    if "constraints" not in body:
        wished = body.get("prefer", {}).items()
        return all(wished <= each["labels"].items() and ("image" not in body or each["images"]) for each in hosts)
    (rule,) = body["constraints"]
    counts = Counter(each["labels"].get(rule["by"], each["name"]) for each in hosts)
    if rule["type"] == "spread":
        heights = [counts[f"z{zone}"] for zone in range(_ZONES)]
        return max(heights) - min(heights) <= 1
    return len(counts) == 1 if rule["type"] == "together" else max(counts.values()) == 1
