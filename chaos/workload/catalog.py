"""The workload's size, and the hosts, pools and requests that it draws from.

Amounts are plain numbers, as replies give them.
"""

from dataclasses import dataclass
from random import Random
from typing import Any

FEATURES = ("gpus", "pools", "constraints", "groups", "cells", "exclusive")
LIFECYCLE_FEATURES = (
    *("queue", "preemption", "quotas", "leases", "resizes", "moves", "heartbeats"),
    *("policies", "phases", "jobs", "units", "documents", "events", "audits", "calendar"),
    *("history", "order", "guarantees", "scaling", "edits"),
)


@dataclass(frozen=True)
class Size:
    hosts: int = 12
    """At least 4, so that every rack and every kind of host is there."""
    clients: int = 6
    seats: int = 4
    """Hosts with room for one instance, each with a client of its own that knows when it must be free."""
    operations: int | None = None
    """The mixed phase ends after about this many calls, if nobody stops it sooner."""
    rate: float = 50.0
    """The most calls a second, on average, over the plain clients."""
    patience: float = 20.0
    """The seconds after which even a patient client hangs up."""
    seat_seconds: float = 3.0
    """How long a seat stays taken, on average."""
    recovery_seconds: float = 120.0
    """How long a healed cluster may fail one call and its repeats."""
    features: tuple[str, ...] = FEATURES
    lifecycle: tuple[str, ...] = LIFECYCLE_FEATURES
    """Without any, there is no lifecycle workload."""
    lifecycle_pace: float = 0.5
    """The lifecycle workload's own rate, as a multiple of `rate`. Heartbeats and the event stream come on top."""
    submitters: int = 8
    """The clients that submit the lifecycle workload's requests."""
    grace_seconds: float = 3.0
    """Of the hosts that send heartbeats. An outage shows something only if it lasts longer."""


Document = dict[str, Any]

GIB = 2**30
_RACKS = ("a1", "b1", "a2", "b2")
_ZONES = ("a", "b")


def host(name: str, number: int, cpu: int) -> Document:
    rack = _RACKS[number % len(_RACKS)]
    return {
        "name": name,
        "resources": {"cpu": cpu, "memory": 2 * cpu * GIB},
        "labels": {"zone": rack[0], "rack": rack},
    }


def hosts(size: Size) -> list[Document]:
    found = [host(f"h{number}", number, 8 if number % 3 else 4) for number in range(size.hosts)]
    for each in found[1::3] if "gpus" in size.features else ():
        each["resources"]["gpu"] = 2
    for each in found[2::3] if "cells" in size.features else ():
        each["cells"] = [{"cpu": 4, "memory": 8 * GIB}, {"cpu": 4, "memory": 8 * GIB}]
    # A seat has no cpu, so no other request can take its room.
    return found + [{"name": seat, "resources": {"seat": 1}} for seat in seats(size)]


def seats(size: Size) -> list[str]:
    return [f"seat{number}" for number in range(size.seats)]


def pools(size: Size) -> dict[str, Document]:
    if "pools" not in size.features:
        return {}
    addresses = {"ip": 1 + size.hosts // 4}
    networks = {f"net-{zone}": {"resources": addresses, "where": {"zone": zone}} for zone in _ZONES}
    return {**networks, "licences": {"resources": {"licence": 2}}}


def draw_request(random: Random, size: Size) -> Document:
    """A request without an id."""
    kinds = ["single"] * 3 + ["pinned"] * 2 + ["gang"] * 3 + ["mixed", *size.features]
    request = _request(random.choice(kinds), random, size)
    return request | {"strategy": "spread"} if random.random() < 0.3 else request


def _request(kind: str, random: Random, size: Size) -> Document:
    cpu = random.choice((1, 2, 2, 3, 4))
    single: Document = {"resources": {"cpu": cpu, "memory": random.choice((1, 2)) * cpu * GIB}}
    small: Document = {"resources": {"cpu": random.choice((0.5, 1))}}
    match kind:
        case "pinned":
            return single | {"where": {"host": f"h{random.randrange(size.hosts)}"}}
        case "gang":  # Each member names its host, so the ring alone decides how many shards it takes.
            chosen = random.sample(range(size.hosts), random.randint(2, 4))
            return {"members": [{"name": f"m{n}", **small, "where": {"host": f"h{n}"}} for n in chosen]}
        case "mixed":
            rest = {"name": "web", "count": random.randint(2, size.hosts), **small}
            return {"members": [{"name": "db", **single, "where": {"zone": random.choice(_ZONES)}}, rest]}
        case "gpus":
            return {"count": random.randint(1, 2), "resources": {"cpu": 1, "gpu": random.choice((0.25, 0.5, 0.75, 1))}}
        case "cells":
            return {"resources": {"cpu": 2, "memory": 2 * GIB}, "cells": random.choice((1, 1, 2))}
        case "exclusive":  # With a second member, it is the solver that must keep the two apart.
            alone = small | {"exclusive": True}
            return random.choice((alone, {"members": [{"name": "test", **alone}, {"name": "driver", **small}]}))
        case "pools":
            shared = random.choice(({"ip": 1}, {"licence": 1}, {"ip": 1, "licence": 1}))
            return small | {"count": random.randint(1, 2), "shared": shared}
        case "constraints":
            rule = random.choice((("apart", "rack"), ("apart", "host"), ("together", "zone"), ("spread", "rack")))
            count = random.randint(2, 4)
            if rule[0] == "together" and count == 4:
                near = {"type": "together", "by": ["zone", "rack"], "soft": True}
                return small | {"count": count, "constraints": [near, {"type": "together", "by": "rack", "size": 2}]}
            return small | {"count": count, "constraints": [{"type": rule[0], "by": rule[1]}]}
        case "groups":
            type, by = random.choice((("apart", "rack"), ("apart", "zone"), ("together", "rack")))
            return small | {"constraints": [{"type": type, "by": by, "group": f"{type}-by-{by}"}]}
    return single
