"""A node as a host, and conditions on nodes as a `where`."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ringyard.bridges.hosts import CLUSTER, CORDONED, PLATFORM, Amounts, Description, digest, host_name
from ringyard.bridges.kubernetes.demand import amounts
from ringyard.bridges.kubernetes.matching import NODE_NAME, holds
from ringyard.bridges.kubernetes.objects import Expression, Labels, Node, Taint

TAINTS = "ringyard/taints"
"""One value for each set of hard taints. A pod lists the sets that it tolerates, so a new taint keeps it off."""
SOFT_TAINTS = "ringyard/soft-taints"
NO_TAINTS = "none"

_PLAIN = re.compile(r"[A-Za-z0-9._/-]+")
_SIGNS = {"Gt": ">", "Lt": "<"}


@dataclass(frozen=True, slots=True)
class Machine:
    name: str
    labels: Labels
    """The node's, with its name and its taints."""
    allocatable: Amounts
    taints: dict[str, tuple[Taint, ...]]
    """By the label that stands for them."""
    unschedulable: bool


def machine_of(node: Node) -> Machine:
    ordered = sorted(node.spec.taints, key=repr)
    taints = {
        TAINTS: tuple(taint for taint in ordered if taint.effect != "PreferNoSchedule"),
        SOFT_TAINTS: tuple(taint for taint in ordered if taint.effect == "PreferNoSchedule"),
    }
    labels = node.metadata.labels | {key: digest(some) if some else NO_TAINTS for key, some in taints.items()}
    name = node.metadata.name
    return Machine(name, labels | {NODE_NAME: name}, amounts(node.status.allocatable), taints, node.spec.unschedulable)


def describe(machine: Machine, others: Amounts, platform: str, identity: str) -> Description:
    """`others` is what runs there beyond Ringyard's grants. It may be more than the node has."""
    labels = {label_key(key): value for key, value in machine.labels.items() if key != NODE_NAME}
    labels |= {PLATFORM: platform, CLUSTER: identity}
    if machine.unschedulable:
        labels[CORDONED] = "true"
    size = machine.allocatable
    return Description(size, labels, {name: min(amount, size[name]) for name, amount in others.items() if name in size})


def label_key(key: str) -> str:
    """A node's label that would pass for one of Ringyard's own gets a prefix."""
    if key == NODE_NAME:
        return "host"
    return f"node/{key}" if key in ("host", PLATFORM, CLUSTER, CORDONED) else key


def selector_text(expressions: Iterable[Expression], machines: Collection[Machine], platform: str) -> str:
    return ", ".join(dict.fromkeys(_term(expression, machines, platform) for expression in expressions))


def on_names(names: Collection[str], machines: Collection[Machine]) -> Expression:
    """The shorter of the two ways to say that a node is one of these."""
    if len(names) * 2 <= len(machines):
        return Expression(NODE_NAME, "In", tuple(sorted(names)))
    return Expression(NODE_NAME, "NotIn", tuple(sorted(each.name for each in machines if each.name not in names)))


def _term(expression: Expression, machines: Collection[Machine], platform: str) -> str:
    if expression.key != NODE_NAME and not _can_be_written(expression):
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


def _can_be_written(expression: Expression) -> bool:
    if expression.operator in _SIGNS:
        plain_values = len(expression.values) == 1 and bool(re.fullmatch(r"[0-9]{1,18}", expression.values[0]))
    else:
        plain_values = expression.values == ("",) or all(map(_PLAIN.fullmatch, expression.values))
    known = expression.operator in ("In", "NotIn", "Exists", "DoesNotExist", *_SIGNS)
    return known and plain_values and bool(_PLAIN.fullmatch(expression.key))
