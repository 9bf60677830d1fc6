"""Read the nodes and pods that `kubectl get` prints, and count them as the Kubernetes bridge does."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from ringyard.bridges.hosts import CORDONED, Amounts, spelled
from ringyard.bridges.kubernetes.nodes import NODE_NAME, TAINTS, demand, is_device, label_key, machine_of
from ringyard.bridges.kubernetes.objects import Node, Pod
from ringyard.inventory.documents import entries_in
from ringyard.inventory.entries import CORDON_MARK, Inventory, InventoryEntry
from scheduler.model import limits
from scheduler.model.amounts import GPU
from scheduler.model.errors import Invalid
from scheduler.model.names import shown

T = TypeVar("T", Node, Pod)

_GPUS = ("nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe")
_QUANTITY_MAPS = frozenset({"allocatable", "requests", "overhead", "allocatedResources"})
_UNREAD = frozenset({"annotations", "managedFields", "images", "env", "volumes"})
_QUANTITY = re.compile(r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2}|[KMGTPE]i|[numkMGTPE])?")
_ENDED = ("Succeeded", "Failed")


def is_from_kubernetes(documents: list[Any]) -> bool:
    return any(isinstance(each, dict) and "apiVersion" in each for each in documents)


def read_nodes(documents: list[Any], source: str) -> Inventory:
    inventory, tainted = Inventory(), 0
    for node, entry in _objects(documents, Node, source):
        # Its cordon is imported as a cordon. As a taint it would outlast `ringyard uncordon`.
        machine = machine_of(structs.replace(node, spec=structs.replace(node.spec, unschedulable=False)))
        if not machine.allocatable:
            raise Invalid(f"{entry.place}: has no status.allocatable; save what `kubectl get nodes -o json` prints")
        labels = {label_key(key): value for key, value in machine.labels.items() if key != NODE_NAME}
        if cordoned := node.spec.unschedulable or _is_down(entry.document["status"]):
            labels[CORDONED] = "true"
        host = {"name": machine.name, "resources": _with_devices(machine.allocatable), "labels": labels}
        inventory.hosts.append(InventoryEntry(host, entry.place, cordoned=cordoned, complete=_given_in_full(node)))
        tainted += bool(machine.taints[TAINTS]) and not cordoned
    inventory.notes.append(f"{source}: Kubernetes nodes, by what is allocatable on each")
    if tainted:
        inventory.notes.append(f"{source}: nodes with taints: {tainted:,}; only --where {TAINTS} places work on them")
    return inventory


def _is_down(status: dict[str, Any]) -> bool:
    conditions = status.get("conditions")
    return isinstance(conditions, list) and any(
        isinstance(each, dict) and each.get("type") == "Ready" and str(each.get("status")) != "True"
        for each in conditions
    )


def _given_in_full(node: Node) -> tuple[str, ...]:
    """A node that has lost its devices lists 0 of them, and then its host has no such resource."""
    names = {"disk" if name == "ephemeral-storage" else name for name in node.status.allocatable}
    if names.intersection(_GPUS):
        names.add(GPU)
    return (CORDON_MARK, *(f"resources.{name}" for name in names))


def read_pods(documents: list[Any], source: str) -> Inventory:
    inventory, left_out = Inventory(), 0
    for pod, entry in _objects(documents, Pod, source):
        if not pod.spec.node_name or pod.status.phase in _ENDED:
            left_out += 1
            continue
        work = {"id": pod.metadata.name, "tenant": pod.metadata.namespace or "default", "host": pod.spec.node_name}
        inventory.work.append(InventoryEntry(work | {"resources": _with_devices(demand(pod))}, entry.place))
    inventory.notes.append(f"{source}: Kubernetes pods; left out, as they have ended or have no node: {left_out:,}")
    return inventory


def _with_devices(amounts: Amounts) -> dict[str, Any]:
    """Ringyard numbers the devices of `gpu`. Time slicing can give more than it numbers; those keep their name."""
    if any(map(is_device, amounts)):  # The bridge has counted these as `gpu` too, beside their own names.
        amounts = {name: amount for name, amount in amounts.items() if name != GPU}
    devices = sum(amounts.get(name, 0) for name in (GPU, *_GPUS))
    if 0 < devices <= limits.GPU_DEVICES:
        amounts = {name: amount for name, amount in amounts.items() if name not in _GPUS} | {GPU: devices}
    return spelled(amounts)


def _objects(documents: list[Any], kind: type[T], source: str) -> Iterator[tuple[T, InventoryEntry]]:
    for document in documents:
        listed = isinstance(document, dict) and "items" in document
        # The API server's own lists, such as a NodeList, leave the kind out of their items.
        implied = str(document.get("kind")).removesuffix("List") if listed else None
        for entry in entries_in(document["items"] if listed else [document], "items", source):
            if (found := entry.document.get("kind", implied)) != kind.__name__:
                remedy = {"Pod": "; pods are for `ringyard adopt`", "Node": "; nodes are for `ringyard import`"}
                raise Invalid(f"{entry.place}: is a {shown(found)}, not a {kind.__name__}{remedy.get(str(found), '')}")
            try:
                yield msgspec.convert(_tidied(entry.document, entry.place), kind), entry
            except msgspec.ValidationError as error:
                raise Invalid(f"{entry.place}: is not a {kind.__name__} as kubectl prints it: {error}") from None


def _tidied(value: Any, place: str, field: str = "") -> Any:
    """Without nulls, and with each quantity checked and as text."""
    if isinstance(value, list):
        return [_tidied(item, place, field) for item in value]
    if not isinstance(value, dict) or field == "labels":
        return value
    if field in _QUANTITY_MAPS:
        for name, amount in value.items():
            if not _QUANTITY.fullmatch(str(amount)):
                raise Invalid(f"{place}: {field}, {shown(name)}: {shown(amount)} is not a Kubernetes quantity")
        return {name: str(amount) for name, amount in value.items()}
    return {key: _tidied(item, place, key) for key, item in value.items() if item is not None and key not in _UNREAD}
