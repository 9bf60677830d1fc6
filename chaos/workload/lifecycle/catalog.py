"""The lifecycle workload's hosts, tenants and requests."""

from random import Random

from chaos.workload.catalog import Document, Size

HOSTS = STEADY, FLAKY, *_ = ("steady", "flaky", "worker2", "worker3")
POOL = "ports"
FREE, CAPPED, RULED = "free", "capped", "ruled"
QUOTAS = 4, 6
PARENT = "division"
"""It has no work of its own, and always the highest of the quotas."""

_SLOTS = 4
_KINDS = {"leases": 2, "phases": 1, "jobs": 1, "heartbeats": 2, "units": 1}


def hosts() -> list[Document]:
    return [{"name": name, "resources": {"slot": _SLOTS}, "labels": {"ringyard/worker": "true"}} for name in HOSTS]


def pool() -> Document:
    return {"resources": {"port": 3}}


def tenants(size: Size) -> list[str]:
    """One for each client in turn. A quota is only raced for by two."""
    return [*[CAPPED] * 2 * ("quotas" in size.lifecycle), *[RULED] * ("policies" in size.lifecycle), FREE, FREE]


def draw_cap(random: Random) -> Document:
    """The capped tenant's document. Its cap is its own quota, that of a class of all its hosts, or its parent's."""
    quota = {"quota": {"slot": random.choice(QUOTAS)}}
    in_class = {"classes": [{"where": {"ringyard/worker": ["true"]}, **quota}]}
    return random.choice((quota, quota, in_class, {"parent": PARENT}))


def draw_request(random: Random, size: Size) -> Document:
    """A request without an id or a tenant."""
    kinds = ["lasting"] * 2 + [kind for kind in size.lifecycle for _ in range(_KINDS.get(kind, 0))]
    kind = random.choice(kinds)
    request: Document = {"resources": {"slot": random.choice((1, 1, 2, 2, 3, 4))}} | _life(kind, random)
    if kind != "units":
        request |= _shape(random)
    if "queue" in size.lifecycle and random.random() < 0.75:
        request["wait"] = random.choice(("forever", "forever", _seconds(random)))
        if random.random() < 0.3:
            request["duration"] = _seconds(random)
    if "preemption" in size.lifecycle:
        request["priority"] = random.randint(0, 2)
        if kind not in ("jobs", "units") and random.random() < 0.8 - 0.25 * request["priority"]:
            request["preemptible"] = True
    return request


def _shape(random: Random) -> Document:
    apart = {"type": "apart", "by": "host"}
    return random.choice(
        (
            {},
            {},
            {"where": {"host": random.choice(HOSTS)}},
            {"count": 2},
            {"count": random.randint(2, 3), "constraints": [apart]},
            {"constraints": [apart | {"group": "spares"}]},
            {"shared": {"port": 1}},
        )
    )


def _life(kind: str, random: Random) -> Document:
    match kind:
        case "leases":
            return {random.choice(("ttl", "ttl", "max_runtime")): _seconds(random)}
        case "phases":
            first = {"duration": _seconds(random), "resources": {"slot": random.randint(2, 4)}}
            return {"resources": {}, "phases": [first, {"resources": {"slot": 1}}]}
        case "jobs":  # No agent takes part, so nothing is ever executed.
            gang = {"gang": True, "retries": random.randint(0, 1), "stop_timeout": 0}
            return {"run": {"command": ["true"]} | random.choice(({}, gang))}
        case "heartbeats":
            return {"reschedule": True}
        case "units":
            return {"unit": {}}
    return {}


def _seconds(random: Random) -> float:
    return round(random.uniform(0.5, 3), 1)
