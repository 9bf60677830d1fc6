"""The bridge's cache of the Kubernetes cluster: nodes, pods and volumes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace

from ringyard.bridges.hosts import Amounts, add, host_name
from ringyard.bridges.kubernetes.nodes import Machine, demand, host_ports, machine_of, stays_in_namespace
from ringyard.bridges.kubernetes.objects import SCHEDULER_NAME, DisruptionBudget, Labels, Node, Object, Pod, PodTerm
from ringyard.bridges.kubernetes.table import NodeTable
from ringyard.bridges.kubernetes.volumes import Storage, claim_names

T = TypeVar("T")

BOUND, IN_NAMESPACE, ON_NODE, IN_GROUP, IN_SEAT, JOINING, NOMINATED, WITH_PORTS, WITH_CLAIMS, PENDING = range(10)
FORBIDDING = 0
"""The weight of a required anti-affinity term."""
_EVERYWHERE = ""
_ENDED = ("Succeeded", "Failed")


class HeldTerm(NamedTuple):
    """An affinity term that running pods have, and that newcomers are judged by."""

    term: PodTerm
    weight: int
    holder: Pod
    nodes: Counter[str]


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
        self.priorities: Counter[int] = Counter()
        """Of the bound pods."""
        self.budgets: dict[str, DisruptionBudget] = {}
        self.nominated: dict[str, str] = {}
        """By uid, the node on which the bridge makes room for a pod, or "" once it has given that up."""
        self.evicted: set[str] = set()
        """Victims, which the watch may not show as leaving yet."""
        self.with_preemptible_work: set[str] = set()
        """The nodes that have instances which Ringyard itself may evict."""
        self.touched_pods: set[str] = set()
        self.touched_nodes: set[str] = set()
        self._unconfirmed: dict[str, Pod] = {}  # As the API server last showed them.
        self._index: dict[Hashable, dict[str, Pod]] = {}
        self._index_keys: dict[str, list[Hashable]] = {}
        self._derived: dict[Hashable, Any] = {}
        self._table: NodeTable | None = None
        self._terms: defaultdict[str, dict[Hashable, HeldTerm]] = defaultdict(dict)  # By the namespace they are about.

    @property
    def table(self) -> NodeTable:
        if self._table is None:
            self._table = NodeTable(self.machines, self.in_use)
        return self._table

    def find(self, *key: Hashable) -> Iterable[Pod]:
        return self._index.get(key, {}).values()

    def pending(self, uid: str) -> Pod | None:
        return self._index.get((PENDING,), {}).get(uid)

    def running(self, uid: str) -> Pod | None:
        return self._index.get((BOUND,), {}).get(uid)

    def terms_about(self, namespace: str) -> list[HeldTerm]:
        return [held for scope in (namespace, _EVERYWHERE) for held in self._terms.get(scope, {}).values()]

    def nominations(self) -> list[tuple[Pod, str]]:
        """The unbound pods, of any scheduler, for which room is being made on a node."""
        nodes = {pod.uid: pod.status.nominated_node_name for pod in self.find(NOMINATED)}
        nodes |= {uid: node for uid, node in self.nominated.items() if self.pending(uid)}
        return [(self.pods[uid], node) for uid, node in nodes.items() if node in self.machines]

    def nominated_node(self, pod: Pod) -> str:
        return self.nominated.get(pod.uid, pod.status.nominated_node_name)

    def is_leaving(self, pod: Pod) -> bool:
        return bool(pod.metadata.deletion_timestamp) or pod.uid in self.evicted

    def derived(self, key: Hashable, compute: Callable[[], T]) -> T:
        """A result that depends only on the nodes. It is kept until one changes."""
        if key not in self._derived:
            if len(self._derived) > 1000:
                self._derived.clear()
            self._derived[key] = compute()
        return cast(T, self._derived[key])

    def put_namespace(self, name: str, namespace: Object | None) -> None:
        if self._table:
            self._table.forget_tallies()  # Some select namespaces by their labels.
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
        self._table = None

    def put_pod(self, uid: str, pod: Pod | None) -> None:
        if uid in self._unconfirmed and pod and _is_pending(pod):
            self._unconfirmed[uid] = pod
            return
        self._unconfirmed.pop(uid, None)
        self.storage.assumed.pop(uid, None)
        if pod is None or pod.spec.node_name:
            self.nominated.pop(uid, None)
        if pod is None:
            self.evicted.discard(uid)
        self._file(uid, pod)

    def assume(self, pod: Pod, node: str, seat: str = "") -> None:
        """Count a pending pod as bound, and the volumes that it would get as taken."""
        if claim_names(pod):
            self.storage.assume(pod, node, self.table)
        metadata = replace(pod.metadata, annotations=replace(pod.metadata.annotations, seat=seat))
        bound = replace(pod, metadata=metadata, spec=replace(pod.spec, node_name=node))
        self._file(pod.uid, bound, self.demands.get(pod.uid))
        self._unconfirmed[pod.uid] = pod

    def unassume(self, uid: str) -> None:
        self.storage.assumed.pop(uid, None)
        if pod := self._unconfirmed.pop(uid, None):
            self._file(uid, pod)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Undoes what is assumed within it."""
        before, nodes = set(self._unconfirmed), set(self.touched_nodes)
        try:
            yield
        finally:
            for uid in self._unconfirmed.keys() - before:
                self.unassume(uid)
            self.touched_nodes = nodes

    @contextmanager
    def without(self, pods: Iterable[Pod]) -> Iterator[None]:
        """The cluster as it would be if these bound pods were gone. They can be judged as if they were pending."""
        hidden = [(self.pods[pod.uid], self.demands[pod.uid], self.storage.assumed.pop(pod.uid, ())) for pod in pods]
        for pod, amounts, _ in hidden:
            self._file(pod.uid, None)
            self.demands[pod.uid] = amounts
        try:
            yield
        finally:
            for pod, amounts, volumes in hidden:
                self._file(pod.uid, pod, amounts)
                if volumes:
                    self.storage.assumed[pod.uid] = volumes

    def _file(self, uid: str, pod: Pod | None, amounts: Amounts | None = None) -> None:
        if old := self.running(uid):
            self._count(old, -1)
        for key in self._index_keys.pop(uid, ()):
            del self._index[key][uid]
            if not self._index[key]:
                del self._index[key]
        for version in (self.pods.pop(uid, None), pod):
            if version and version.status.nominated_node_name:
                self.touched_nodes.add(version.status.nominated_node_name)
        self.demands.pop(uid, None)
        self.touched_pods.add(uid)
        if pod is None or not (keys := _keys(pod)):
            return
        self.pods[uid], self.demands[uid], self._index_keys[uid] = pod, amounts or demand(pod), keys
        for key in keys:
            self._index.setdefault(key, {})[uid] = pod
        if self.running(uid):
            self._count(pod, 1)

    def _count(self, pod: Pod, sign: int) -> None:
        node, namespace = pod.spec.node_name, pod.metadata.namespace
        add(self.in_use[node], self.demands[pod.uid], sign)
        self.priorities[pod.spec.priority] += sign
        self.touched_nodes.add(node)
        if self._table:
            self._table.count(pod, sign)
        for term, weight in _weighted_terms(pod):
            terms = self._terms[namespace if stays_in_namespace(term) else _EVERYWHERE]
            key = (weight, msgspec.json.encode(term))
            nodes = terms.setdefault(key, HeldTerm(term, weight, pod, Counter())).nodes
            nodes[node] += sign
            if not nodes[node]:
                del nodes[node]
            if not nodes:
                del terms[key]


def _weighted_terms(pod: Pod) -> Iterator[tuple[PodTerm, int]]:
    """As in kube-scheduler, a running pod's required affinity draws others with a weight of 1."""
    affinity = pod.spec.affinity
    yield from ((term, FORBIDDING) for term in affinity.pod_anti_affinity.required)
    yield from ((term, 1) for term in affinity.pod_affinity.required)
    yield from preferred_terms(pod)


def preferred_terms(pod: Pod) -> Iterator[tuple[PodTerm, int]]:
    affinity = pod.spec.affinity
    yield from ((each.pod_affinity_term, each.weight) for each in affinity.pod_affinity.preferred)
    yield from ((each.pod_affinity_term, -each.weight) for each in affinity.pod_anti_affinity.preferred)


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
        if host_ports(pod):
            keys.append((WITH_PORTS,))
        if claim_names(pod):
            keys.append((WITH_CLAIMS,))
    if pod.status.nominated_node_name and not (pod.spec.node_name or pod.metadata.deletion_timestamp):
        keys.append((NOMINATED,))
    if keys and annotations.request and pod.spec.scheduler_name == SCHEDULER_NAME:
        keys.append((JOINING, annotations.request))
    if pod.group and (keys or pod.status.phase == "Succeeded") and not pod.metadata.deletion_timestamp:
        keys.append((IN_GROUP, pod.group))
    return keys
