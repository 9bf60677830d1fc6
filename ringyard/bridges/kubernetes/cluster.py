"""What the bridge knows of the Kubernetes cluster, with the indexes that scheduling needs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from ringyard.bridges.hosts import Amounts, add, host_name
from ringyard.bridges.kubernetes.demand import demand, host_ports
from ringyard.bridges.kubernetes.matching import stays_in_namespace
from ringyard.bridges.kubernetes.nodes import Machine, machine_of
from ringyard.bridges.kubernetes.objects import SCHEDULER_NAME, Labels, Node, Object, Pod
from ringyard.bridges.kubernetes.storage import Storage, claim_names

T = TypeVar("T")

BOUND, IN_NAMESPACE, ON_NODE, IN_GROUP, IN_SEAT, JOINING, REPELLING, WITH_PORTS, WITH_CLAIMS, PENDING = range(10)
EVERYWHERE = ""
_ENDED = ("Succeeded", "Failed")


class Cluster:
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
        self._filed_under: dict[str, list[Hashable]] = {}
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
        for key in self._filed_under.pop(uid, ()):
            del self._index[key][uid]
            if not self._index[key]:
                del self._index[key]
        self.pods.pop(uid, None)
        self.demands.pop(uid, None)
        self.touched_pods.add(uid)
        if pod is None or not (keys := _keys(pod)):
            return
        self.pods[uid], self.demands[uid], self._filed_under[uid] = pod, demand(pod), keys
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
