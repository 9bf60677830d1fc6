"""Nodes as hosts: what a pod takes from one, and which selectors and tolerations match it.

A pod's demand is counted as kube-scheduler and the kubelet count it.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from ringyard.bridges.hosts import CLUSTER, CORDONED, PLATFORM, Amounts, Description, add, digest, host_name
from ringyard.bridges.kubernetes.objects import (
    Container,
    Expression,
    Labels,
    Node,
    NodeTerm,
    NodeTerms,
    Pod,
    PodTerm,
    Port,
    Quantities,
    Selector,
    Taint,
    Toleration,
)

PODS, GPU = "pods", "gpu"
_MOST_GPUS = 64  # On a host.
_DEVICE = re.compile(r"nvidia\.com/(gpu(\.shared)?|mig-.+)|amd\.com/gpu|gpu\.intel\.com/(i915|xe)")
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
    return _with_gpus(_rounded(total)) | {PODS: 1}


def amounts(quantities: Quantities) -> Amounts:
    """What a node offers."""
    found = _with_gpus(_rounded(_exact(quantities)))
    return found | {GPU: min(found[GPU], _MOST_GPUS)} if GPU in found else found


def is_device(resource: str) -> bool:
    return bool(_DEVICE.fullmatch(resource))


def _with_gpus(found: Amounts) -> Amounts:
    """Devices count as `gpu` for quotas and packing, and keep their names so that no vendor stands in for another."""
    devices = sum(amount for name, amount in found.items() if is_device(name))
    return found | {GPU: devices} if devices else found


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
    return {_RENAMED.get(name, name): quantity(text) for name, text in quantities.items()}


def _rounded(exact: Amounts) -> Amounts:
    """Up, to thousandths of a core and to whole units of all else."""
    return {
        name: Decimal(math.ceil(amount * 1000)) / 1000 if name == "cpu" else math.ceil(amount)
        for name, amount in sorted(exact.items())
        if amount > 0
    }


@lru_cache(maxsize=4096)
def quantity(text: str) -> Decimal:
    match = _QUANTITY.fullmatch(text)
    assert match
    # Kubernetes accepts any exponent, and caps the value when it reads it.
    number = min(Decimal(match[1]), Decimal(2**63))
    return number * _FACTORS[match[2]]


NODE_NAME = "<name>"
"""Stands among a node's labels for its name. No real label is spelled so."""

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


class AnyOf(NamedTuple):
    """Holds if all the expressions of some branch do."""

    branches: tuple[tuple[Expression, ...], ...]


NodeCondition = Expression | AnyOf


def holds(expression: NodeCondition, labels: Labels) -> bool:
    if isinstance(expression, AnyOf):
        return any(all(holds(each, labels) for each in branch) for branch in expression.branches)
    value, values = labels.get(expression.key), expression.values
    match expression.operator:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt":
            return value is not None and len(values) == 1 and _compares(value, expression.operator, values[0])
    return False  # An operator from a later release must not pass for met.


def selects(selector: Selector | None, labels: Labels) -> bool:
    """An absent selector matches nothing, and an empty one everything."""
    return (
        selector is not None
        and selector.match_labels.items() <= labels.items()
        and all(holds(expression, labels) for expression in selector.match_expressions)
    )


def expressions_of(term: NodeTerm) -> list[Expression]:
    """The only field that a term may name is the node's name."""
    fields = [Expression(NODE_NAME, each.operator, each.values) for each in term.match_fields]
    return [*term.match_expressions, *fields]


def conditions_of(required: NodeTerms | None) -> tuple[NodeCondition, ...]:
    """An empty term matches no node."""
    if required is None:
        return ()
    branches = tuple(tuple(found) for found in map(expressions_of, required.node_selector_terms) if found)
    return branches[0] if len(branches) == 1 else (AnyOf(branches),)


def means(term: PodTerm, holder: Pod, other: Pod, namespaces: Mapping[str, Labels]) -> bool:
    """Whether `other` is one of the pods that the term of `holder` is about."""
    namespace = other.metadata.namespace
    if stays_in_namespace(term):
        in_scope = namespace == holder.metadata.namespace
    else:
        in_scope = namespace in term.namespaces or selects(term.namespace_selector, namespaces.get(namespace, {}))
    return in_scope and selects(term.label_selector, other.metadata.labels)


def stays_in_namespace(term: PodTerm) -> bool:
    return not term.namespaces and term.namespace_selector is None


def tolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> bool:
    return all(any(_tolerates(toleration, taint) for toleration in tolerations) for taint in taints)


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    if toleration.operator in ("", "Equal"):
        return toleration.value == taint.value
    return toleration.operator == "Exists"


def _compares(value: str, operator: str, bound: str) -> bool:
    if not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(bound)):
        return False
    return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)


TAINTS = "ringyard/taints"
"""One value for each set of hard taints. A pod lists the sets that it tolerates, so a new taint keeps it off."""
SOFT_TAINTS = "ringyard/soft-taints"
NO_TAINTS = "none"
CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
"""A cordon is this taint, as in kube-scheduler, since some pods tolerate it."""

_PLAIN = re.compile(r"[A-Za-z0-9._/-]+")
_MOST_TERMS = 100  # In one `or`. A selector may have 256 in all.
_SIGNS = {"Gt": ">", "Lt": "<"}


@dataclass(frozen=True, slots=True)
class Machine:
    name: str
    labels: Labels
    """The node's, with its name and its taints."""
    allocatable: Amounts
    taints: dict[str, tuple[Taint, ...]]
    """By the label that stands for them."""


def machine_of(node: Node) -> Machine:
    ordered = sorted({*node.spec.taints, *([CORDON] if node.spec.unschedulable else [])}, key=repr)
    taints = {
        TAINTS: tuple(taint for taint in ordered if taint.effect != "PreferNoSchedule"),
        SOFT_TAINTS: tuple(taint for taint in ordered if taint.effect == "PreferNoSchedule"),
    }
    labels = node.metadata.labels | {key: digest(some) if some else NO_TAINTS for key, some in taints.items()}
    name = node.metadata.name
    return Machine(name, labels | {NODE_NAME: name}, amounts(node.status.allocatable), taints)


def describe(machine: Machine, others: Amounts, platform: str, identity: str) -> Description:
    """`others` is what runs there beyond Ringyard's grants. It may be more than the node has."""
    labels = {label_key(key): value for key, value in machine.labels.items() if key != NODE_NAME}
    labels |= {PLATFORM: platform, CLUSTER: identity}
    size = machine.allocatable
    return Description(size, labels, {name: min(amount, size[name]) for name, amount in others.items() if name in size})


def label_key(key: str) -> str:
    """A node's label that would pass for one of Ringyard's own gets a prefix."""
    if key == NODE_NAME:
        return "host"
    return f"node/{key}" if key in ("host", PLATFORM, CLUSTER, CORDONED) else key


def selector_text(expressions: Iterable[NodeCondition], machines: Collection[Machine], platform: str) -> str:
    return ", ".join(dict.fromkeys(_term(expression, machines, platform) for expression in expressions))


def on_names(names: Collection[str], machines: Collection[Machine]) -> Expression:
    """The shorter of the two ways to say that a node is one of these."""
    if len(names) * 2 <= len(machines):
        return Expression(NODE_NAME, "In", tuple(sorted(names)))
    return Expression(NODE_NAME, "NotIn", tuple(sorted(each.name for each in machines if each.name not in names)))


def _term(expression: NodeCondition, machines: Collection[Machine], platform: str) -> str:
    if isinstance(expression, AnyOf) and 0 < sum(map(len, expression.branches)) <= _MOST_TERMS:
        return f"({' or '.join(selector_text(branch, machines, platform) for branch in expression.branches)})"
    if isinstance(expression, AnyOf) or (expression.key != NODE_NAME and not _can_be_written(expression, machines)):
        expression = on_names({each.name for each in machines if holds(expression, each.labels)}, machines)
    key, operator, values = label_key(expression.key), expression.operator, expression.values
    if expression.key == NODE_NAME:
        values = tuple(host_name(name, platform) for name in values)
    if operator in _SIGNS:
        return f"{key}{_SIGNS[operator]}{values[0]}"
    if operator in ("Exists", "DoesNotExist"):
        return key if operator == "Exists" else f"!{key}"
    if not values:  # Every host has the label `host`.
        return "!host" if operator == "In" else "host"
    if values == ("",):
        return f"{key}=" if operator == "In" else f"{key}!="
    return f"{key} {operator.lower()} ({','.join(values)})"


def _can_be_written(expression: Expression, machines: Collection[Machine]) -> bool:
    if expression.operator in _SIGNS:
        plain_values = len(expression.values) == 1 and bool(re.fullmatch(r"[0-9]{1,18}", expression.values[0]))
        labels = {each.labels.get(expression.key, "") for each in machines}
        # Kubernetes compares only whole numbers, where a selector would also compare "2.5" and "4Gi".
        plain_values &= all(_INTEGER.fullmatch(label) or not label[:1].isdigit() for label in labels)
    else:
        plain_values = expression.values == ("",) or all(map(_PLAIN.fullmatch, expression.values))
    known = expression.operator in ("In", "NotIn", "Exists", "DoesNotExist", *_SIGNS)
    return known and plain_values and bool(_PLAIN.fullmatch(expression.key))
