"""A modest tenant's latency beside each kind of flood from another tenant, and alone just before.

The modest tenant makes one call at a time. Means are compared, since a median would hide a stall.
A run counts only if all of its calls succeed.
"""

import itertools
import multiprocessing
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from bench import kinds
from bench.load import LoadFailed, encode_call, send_all
from bench.site import REQUEST_RESOURCES, Site, progress, running_site
from ringyard import Client

Body = dict[str, Any]

_MODEST, _FLOODER = "modest", "flooder"
_HARD_HOSTS, _PIECES, _WHOLE = 30, 8, 1000
_HARD_RESOURCES = ("a", "b", "c", "d", "e")
_HARD_MOVES = 4
_LEAD_SECONDS = 1.0
_START_SECONDS = 60.0
_PLAIN = {"resources": REQUEST_RESOURCES}
_APART = _PLAIN | {"count": 3, "constraints": [{"type": "apart", "by": "rack"}]}
_SEAT = {"resources": {"seat": 1}}
_WAITER = {"tenant": _FLOODER, "resources": {"taken": 1}, "wait": "1h"}
_NEEDS_SEARCH = {
    "members": [
        {"name": f"m{size}", "count": count, "resources": {"tight": size}} for size, count in ((5, 1), (3, 2), (2, 2))
    ]
}
"""Fills two hosts of 9 and 6."""


def _hard_members() -> list[Body]:
    """Pieces that fill the hard hosts exactly. The solver does not find how within its budget."""
    random = np.random.default_rng(1)
    shares = random.dirichlet([2] * _PIECES, (_HARD_HOSTS, len(_HARD_RESOURCES)))
    pieces = random.multinomial(_WHOLE - 100 * _PIECES, shares) + 100
    rows = random.permutation(pieces.transpose(0, 2, 1).reshape(-1, len(_HARD_RESOURCES))).tolist()
    return [{"name": f"m{n}", "resources": dict(zip(_HARD_RESOURCES, row, strict=True))} for n, row in enumerate(rows)]


_HARD = {"tenant": _FLOODER, "members": _hard_members()}
_TOO_MANY = _PLAIN | {"tenant": _FLOODER, "count": 200, "constraints": [{"type": "apart", "by": "zone"}]}
_FLOODS: dict[str, tuple[int, Callable[[int], bytes]]] = {
    "hard sets": (64, lambda n: encode_call("POST", "/v1/requests", _HARD | {"id": f"hard-{n}"})),
    "hard moves": (
        _HARD_MOVES,
        lambda n: encode_call("POST", f"/v1/requests/home-{n % _HARD_MOVES}/move?tenant={_FLOODER}", {}),
    ),
    "explanations": (64, lambda n: encode_call("POST", "/v1/explain", _TOO_MANY | {"id": f"why-{n}"})),
    "calls": (
        256,
        lambda n: encode_call("POST", "/v1/requests", {"id": f"c{n}", "tenant": _FLOODER, "resources": {"cpu": "1m"}}),
    ),
    "a full queue": (8, lambda n: encode_call("POST", "/v1/requests", _WAITER | {"id": f"late-{n}"})),
}
"""How many clients send, and their call, by its number."""


def measure_neighbours(hosts: int, waiters: int, seconds: float) -> dict[str, dict[str, float]]:
    """Each flood lasts `seconds`. The last comes after the flooder has put `waiters` in the queue."""
    figures = {}
    with running_site(0) as site, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as flooder:
        _prepare(site.client, hosts)
        ports = [replica.port for replica in site.cluster.replicas.values()]
        flooder.submit(_flood, ports, "calls", 0).result()  # Its process has started before a clock runs.
        _latencies_ms(site, seconds / 2)
        for name in _FLOODS:
            usual = _latencies_ms(site, seconds / 2)
            if name == "a full queue":
                site.place_in_batches([_WAITER | {"id": f"early-{number}"} for number in range(waiters)])
            flood = flooder.submit(_flood, ports, name, _LEAD_SECONDS + seconds)
            time.sleep(_LEAD_SECONDS)
            beside = _latencies_ms(site, seconds)
            statuses = flood.result()
            progress(f"{name}: the flooder's replies were {dict(statuses)}")
            if statuses.keys() - {200, 201, 202, 409, 429, 503}:
                raise LoadFailed(f"the flood of {name} was not understood: {dict(statuses)}")
            figures[name] = {f"usual_{call}_ms": each for call, each in usual.items()}
            figures[name] |= {f"{call}_ms": each for call, each in beside.items()}
    return figures


def _prepare(client: Client, hosts: int) -> None:
    """The requests to move fill one large host. The hard hosts come after, so only a move or a hard set tries them."""
    sizes = {"seat": 1, "taken": 1} | dict.fromkeys(_HARD_RESOURCES, _HARD_MOVES * _HARD_HOSTS * _WHOLE)
    client.put_hosts([*map(kinds.host, range(hosts)), {"name": "home", "resources": sizes}])
    client.submit(_WAITER | {"id": "taker"})
    for number in range(_HARD_MOVES):
        client.submit(_HARD | {"id": f"home-{number}"})
    client.put_hosts({"name": f"tight{size}", "resources": {"tight": size}} for size in (9, 6))
    whole = dict.fromkeys(_HARD_RESOURCES, _WHOLE)
    client.put_hosts({"name": f"hard{number}", "resources": whole} for number in range(_HARD_HOSTS))


def _flood(ports: Sequence[int], name: str, seconds: float) -> Counter[int]:
    clients, call = _FLOODS[name]
    until = time.monotonic() + seconds
    numbers = itertools.takewhile(lambda _: time.monotonic() < until, itertools.count())
    return send_all(ports, map(call, numbers), clients).statuses


def _latencies_ms(site: Site, seconds: float) -> dict[str, float]:
    taken: dict[str, list[float]] = {}
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        for call, elapsed in _modest_calls(site.client):
            taken.setdefault(call, []).append(elapsed)
    return {call: 1000 * statistics.mean(each) for call, each in taken.items()}


def _modest_calls(client: Client) -> Iterator[tuple[str, float]]:
    """Each call's name and seconds. It leaves nothing behind."""
    own = {"tenant": _MODEST}
    for call, body in (("plain", _PLAIN), ("set", _APART), ("tight_set", _NEEDS_SEARCH)):
        began = time.perf_counter()
        placed = client.submit(own | body)
        yield call, time.perf_counter() - began
        client.release(placed)

    began = time.perf_counter()
    client.plan(own | _APART)
    yield "plan", time.perf_counter() - began

    seated, began = client.submit(own | _SEAT), time.perf_counter()
    waiter = client.submit(own | _SEAT | {"wait": "1h"})
    client.release(seated)
    while client.get_request(waiter.id, tenant=_MODEST).state == "pending":
        if time.perf_counter() > began + _START_SECONDS:
            raise LoadFailed("the modest tenant's waiter did not start")
    yield "queue_start", time.perf_counter() - began
    client.release(waiter)
