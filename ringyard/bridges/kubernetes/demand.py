"""What a pod takes from its node, as kube-scheduler and the kubelet count it."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from ringyard.bridges.hosts import Amounts, add
from ringyard.bridges.kubernetes.objects import Container, Pod, Port, Quantities

PODS = "pods"
_RENAMED = {"ephemeral-storage": "disk"}
_QUANTITY = re.compile(r"(.*?)([KMGTPE]i|[numkMGTPE])?")
_FACTORS: dict[str | None, int | Decimal] = {None: 1}
_FACTORS |= {prefix: Decimal(1000) ** -power for power, prefix in enumerate("mun", start=1)}
_FACTORS |= {prefix: 1000**power for power, prefix in enumerate("kMGTPE", start=1)}
_FACTORS |= {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", start=1)}
_EVERY_ADDRESS = ("", "0.0.0.0")


def demand(pod: Pod) -> Amounts:
    spec = pod.spec
    sidecars: Amounts = {}
    starting: Amounts = {}
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            add(sidecars, _requests(container, pod))
        else:
            step = _exact(container.resources.requests)  # It runs beside the sidecars that come before it.
            add(step, sidecars)
            starting = _largest([starting, step])
    running = sidecars
    for container in spec.containers:
        add(running, _requests(container, pod))
    total = _largest([starting, running]) | _exact(spec.resources.requests)
    add(total, _exact(spec.overhead))
    if spec.resources.requests and (pod.status.resources.requests or pod.status.allocated_resources):
        # The pod is resized as a whole. What the kubelet reports includes the overhead.
        actual = _largest(map(_exact, (pod.status.resources.requests, pod.status.allocated_resources)))
        total = total | actual if _cannot_resize(pod) else _largest([total, actual])
    return _rounded(total) | {PODS: 1}


def amounts(quantities: Quantities) -> Amounts:
    return _rounded(_exact(quantities))


def host_ports(pod: Pod) -> list[Port]:
    sidecars = [container for container in pod.spec.init_containers if container.restart_policy == "Always"]
    return [port for container in (*sidecars, *pod.spec.containers) for port in container.ports if port.host_port]


def ports_clash(one: Pod, other: Pod) -> bool:
    return any(
        (a.host_port, a.protocol) == (b.host_port, b.protocol)
        and (a.host_ip == b.host_ip or a.host_ip in _EVERY_ADDRESS or b.host_ip in _EVERY_ADDRESS)
        for a in host_ports(one)
        for b in host_ports(other)
    )


def _requests(container: Container, pod: Pod) -> Amounts:
    """During a resize, the larger of the old and the new size."""
    for status in (*pod.status.container_statuses, *pod.status.init_container_statuses):
        if status.name == container.name and (status.resources is not None or status.allocated_resources):
            sizes = [status.resources.requests if status.resources else {}, status.allocated_resources]
            if not _cannot_resize(pod):
                sizes.append(container.resources.requests)
            return _largest(map(_exact, sizes))
    return _exact(container.resources.requests)


def _cannot_resize(pod: Pod) -> bool:
    return any((each.type, each.reason) == ("PodResizePending", "Infeasible") for each in pod.status.conditions)


def _largest(candidates: Iterable[Amounts]) -> Amounts:
    largest: Amounts = {}
    for candidate in candidates:
        largest |= {name: amount for name, amount in candidate.items() if amount > largest.get(name, 0)}
    return largest


def _exact(quantities: Quantities) -> Amounts:
    return {_RENAMED.get(name, name): _quantity(text) for name, text in quantities.items()}


def _rounded(exact: Amounts) -> Amounts:
    """Up, to thousandths of a core and to whole units of all else."""
    return {
        name: Decimal(math.ceil(amount * 1000)) / 1000 if name == "cpu" else math.ceil(amount)
        for name, amount in sorted(exact.items())
        if amount > 0
    }


@lru_cache(maxsize=4096)
def _quantity(text: str) -> Decimal:
    match = _QUANTITY.fullmatch(text)
    assert match
    # Kubernetes accepts any exponent, and caps the value when it reads it.
    number = min(Decimal(match[1]), Decimal(2**63))
    return number * _FACTORS[match[2]]
