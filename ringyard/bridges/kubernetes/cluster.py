"""The bridge's cache of the Kubernetes cluster: nodes, pods and volumes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from ringyard.bridges.hosts import Amounts, add, host_name
from ringyard.bridges.kubernetes.nodes import Machine, demand, host_ports, machine_of, stays_in_namespace
from ringyard.bridges.kubernetes.objects import SCHEDULER_NAME, KubeStruct, Labels, Node, NodeTerms, Object, Pod, Volume

_ZONE, _REGION = "topology.kubernetes.io/zone", "topology.kubernetes.io/region"
_TOPOLOGY = {
    _ZONE: _ZONE,
    _REGION: _REGION,
    "failure-domain.beta.kubernetes.io/zone": _ZONE,
    "failure-domain.beta.kubernetes.io/region": _REGION,
}
"""Each label by which a volume may name its place, and the node's label that stands in for it."""


class _ClaimSpec(KubeStruct, frozen=True):
    volume_name: str = ""
    access_modes: tuple[str, ...] = ()


class _ClaimStatus(KubeStruct, frozen=True):
    phase: str = ""


class VolumeClaim(Object, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()
    status: _ClaimStatus = _ClaimStatus()


class Attachment(KubeStruct, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class _Reach(KubeStruct, frozen=True):
    required: NodeTerms | None = None


class _DiskSpec(KubeStruct, frozen=True):
    node_affinity: _Reach = _Reach()
    csi: Attachment | None = None
    local: KubeStruct | None = None
    host_path: KubeStruct | None = None
    nfs: KubeStruct | None = None


class Disk(Object, frozen=True):
    """A PersistentVolume."""

    spec: _DiskSpec = _DiskSpec()


class _Limit(KubeStruct, frozen=True):
    count: int | None = None


class _Driver(KubeStruct, frozen=True):
    name: str
    allocatable: _Limit = _Limit()


class _DriversSpec(KubeStruct, frozen=True):
    drivers: tuple[_Driver, ...] | None = None


class Drivers(Object, frozen=True):
    """A CSINode."""

    spec: _DriversSpec = _DriversSpec()


@dataclass
class Storage:
    """Volume claims and their volumes, as far as they decide where a pod may go."""

    claims: dict[str, VolumeClaim] = field(default_factory=dict)
    """By namespace and name."""
    disks: dict[str, Disk] = field(default_factory=dict)
    drivers: dict[str, Drivers] = field(default_factory=dict)
    """By node."""

    def why_unusable(self, pod: Pod) -> str | None:
        for volume in pod.spec.volumes:
            if name := _claim_name(pod, volume):
                if fault := self._fault(pod, volume, self.claims.get(f"{pod.metadata.namespace}/{name}")):
                    return f"the claim {name} {fault}"
            elif not volume.works_on_any_node:
                return f"the volume {volume.name} is of a kind whose node rules Ringyard cannot check"
        return None

    def claims_of(self, pod: Pod) -> list[VolumeClaim]:
        keys = (f"{pod.metadata.namespace}/{name}" for name in claim_names(pod))
        return [self.claims[key] for key in keys if key in self.claims]

    def disks_of(self, pod: Pod) -> list[Disk]:
        return [self.disks[name] for claim in self.claims_of(pod) if (name := claim.spec.volume_name) in self.disks]

    def attachments_of(self, pod: Pod) -> set[Attachment]:
        return {disk.spec.csi for disk in self.disks_of(pod) if disk.spec.csi}

    def limits(self, driver: str) -> Iterator[tuple[str, int]]:
        """The nodes that can attach only so many of its volumes."""
        for node, drivers in self.drivers.items():
            for each in drivers.spec.drivers or ():
                if each.name == driver and each.allocatable.count is not None:
                    yield node, each.allocatable.count

    def _fault(self, pod: Pod, volume: Volume, claim: VolumeClaim | None) -> str | None:
        if claim is None:
            return "does not exist"
        if claim.metadata.deletion_timestamp:
            return "is being deleted"
        if volume.ephemeral is not None and all(owner.uid != pod.uid for owner in claim.metadata.owner_references):
            return "was not made for this pod"
        if claim.status.phase != "Bound" or (disk := self.disks.get(claim.spec.volume_name)) is None:
            return "is not bound to a volume, and Ringyard binds none: use a class with volumeBindingMode Immediate"
        if all(kind is None for kind in (disk.spec.csi, disk.spec.local, disk.spec.host_path, disk.spec.nfs)):
            return "has a volume of a kind whose node rules Ringyard cannot check"
        return None


def claim_names(pod: Pod) -> list[str]:
    return [name for volume in pod.spec.volumes if (name := _claim_name(pod, volume))]


def zones_of(disk: Disk) -> tuple[tuple[str, str], ...]:
    return tuple((key, value) for key in _TOPOLOGY if (value := disk.metadata.labels.get(key)))


def is_in_zones(labels: Labels, zones: tuple[tuple[str, str], ...]) -> bool:
    """A node that names no place at all passes, as in kube-scheduler."""
    return labels.keys().isdisjoint(_TOPOLOGY) or all(
        labels.get(key, labels.get(_TOPOLOGY[key])) in value.split("__") for key, value in zones
    )


def _claim_name(pod: Pod, volume: Volume) -> str:
    if volume.ephemeral is not None:
        return f"{pod.metadata.name}-{volume.name}"
    return volume.persistent_volume_claim.claim_name if volume.persistent_volume_claim else ""


T = TypeVar("T")

BOUND, IN_NAMESPACE, ON_NODE, IN_GROUP, IN_SEAT, JOINING, REPELLING, WITH_PORTS, WITH_CLAIMS, PENDING = range(10)
EVERYWHERE = ""
_ENDED = ("Succeeded", "Failed")


class ClusterCache:
    """The cached nodes and pods, with the indexes that scheduling needs."""

    def __init__(self, platform: str) -> None:
        self.platform = platform
        self.identity = ""
        """The uid of kube-system, which lasts as long as the cluster."""
        self.storage = Storage()
        self.machines: dict[str, Machine] = {}
        self.node_names: dict[str, str] = {}
        """By host name."""
        self.namespaces: dict[str, Labels] = {}
        self.pods: dict[str, Pod] = {}
        """By uid. A pod whose binding is on its way already counts as bound."""
        self.demands: dict[str, Amounts] = {}
        self.in_use: defaultdict[str, Amounts] = defaultdict(dict)
        self.touched_pods: set[str] = set()
        self.touched_nodes: set[str] = set()
        self._unconfirmed: dict[str, Pod] = {}  # As the API server last showed them.
        self._index: dict[Hashable, dict[str, Pod]] = {}
        self._index_keys: dict[str, list[Hashable]] = {}
        self._derived: dict[Hashable, Any] = {}

    def find(self, *key: Hashable) -> Iterable[Pod]:
        return self._index.get(key, {}).values()

    def pending(self, uid: str) -> Pod | None:
        return self._index.get((PENDING,), {}).get(uid)

    def running(self, uid: str) -> Pod | None:
        return self._index.get((BOUND,), {}).get(uid)

    def derived(self, key: Hashable, compute: Callable[[], T]) -> T:
        """A result that depends only on the nodes. It is kept until one changes."""
        if key not in self._derived:
            if len(self._derived) > 1000:
                self._derived.clear()
            self._derived[key] = compute()
        return cast(T, self._derived[key])

    def put_namespace(self, name: str, namespace: Object | None) -> None:
        if namespace:
            self.namespaces[name] = namespace.metadata.labels
            if name == "kube-system":
                self.identity = namespace.metadata.uid
        else:
            self.namespaces.pop(name, None)

    def put_node(self, name: str, node: Node | None) -> None:
        machine = machine_of(node) if node else None
        if machine == self.machines.get(name):
            return
        if machine:
            self.machines[name] = machine
            self.node_names[host_name(name, self.platform)] = name
        else:
            del self.machines[name], self.node_names[host_name(name, self.platform)]
        self.touched_nodes.add(name)
        self._derived.clear()

    def put_pod(self, uid: str, pod: Pod | None) -> None:
        if uid in self._unconfirmed and pod and _is_pending(pod):
            self._unconfirmed[uid] = pod
            return
        self._unconfirmed.pop(uid, None)
        self._file(uid, pod)

    def assume(self, pod: Pod, node: str, seat: str) -> None:
        metadata = replace(pod.metadata, annotations=replace(pod.metadata.annotations, seat=seat))
        self._file(pod.uid, replace(pod, metadata=metadata, spec=replace(pod.spec, node_name=node)))
        self._unconfirmed[pod.uid] = pod

    def unassume(self, uid: str) -> None:
        if pod := self._unconfirmed.pop(uid, None):
            self._file(uid, pod)

    def _file(self, uid: str, pod: Pod | None) -> None:
        if old := self.running(uid):
            add(self.in_use[old.spec.node_name], self.demands[uid], -1)
            self.touched_nodes.add(old.spec.node_name)
        for key in self._index_keys.pop(uid, ()):
            del self._index[key][uid]
            if not self._index[key]:
                del self._index[key]
        self.pods.pop(uid, None)
        self.demands.pop(uid, None)
        self.touched_pods.add(uid)
        if pod is None or not (keys := _keys(pod)):
            return
        self.pods[uid], self.demands[uid], self._index_keys[uid] = pod, demand(pod), keys
        for key in keys:
            self._index.setdefault(key, {})[uid] = pod
        if self.running(uid):
            add(self.in_use[pod.spec.node_name], self.demands[uid])
            self.touched_nodes.add(pod.spec.node_name)


def _is_pending(pod: Pod) -> bool:
    return (
        pod.spec.scheduler_name == SCHEDULER_NAME
        and not (pod.spec.node_name or pod.spec.scheduling_gates or pod.metadata.deletion_timestamp)
        and pod.status.phase not in _ENDED
    )


def _keys(pod: Pod) -> list[Hashable]:
    """A pod that is being deleted holds its room until it is gone."""
    namespace, annotations = pod.metadata.namespace, pod.metadata.annotations
    keys: list[Hashable] = []
    if _is_pending(pod):
        keys.append((PENDING,))
    elif pod.spec.node_name and pod.status.phase not in _ENDED:
        keys += [(BOUND,), (IN_NAMESPACE, namespace), (ON_NODE, pod.spec.node_name)]
        if annotations.seat:
            keys.append((IN_SEAT, annotations.seat))
        if terms := pod.spec.affinity.pod_anti_affinity.required:
            keys.append((REPELLING, namespace if all(map(stays_in_namespace, terms)) else EVERYWHERE))
        if host_ports(pod):
            keys.append((WITH_PORTS,))
        if claim_names(pod):
            keys.append((WITH_CLAIMS,))
    if keys and annotations.request and pod.spec.scheduler_name == SCHEDULER_NAME:
        keys.append((JOINING, annotations.request))
    if pod.group and (keys or pod.status.phase == "Succeeded") and not pod.metadata.deletion_timestamp:
        keys.append((IN_GROUP, pod.group))
    return keys
