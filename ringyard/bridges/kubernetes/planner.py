"""The bridge's planner: which pods to submit, bind or evict next. No I/O.

A bound pod names its instance of a placed request in an annotation.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ringyard import Instance, Request
from ringyard.bridges.hosts import Amounts, Description, add, excess, host_name
from ringyard.bridges.kubernetes import nodes, requests, rules
from ringyard.bridges.kubernetes.cluster import IN_GROUP, IN_SEAT, JOINING, ON_NODE, PENDING, ClusterCache
from ringyard.bridges.kubernetes.nodes import PODS, host_ports
from ringyard.bridges.kubernetes.objects import Pod, PodAffinity
from ringyard.bridges.kubernetes.requests import (
    BridgeSettings,
    Document,
    Held,
    by_age,
    is_outdated,
    pod_uids,
    request_for,
)
from ringyard.bridges.ledger import Key, Ledger, key_of, seat_of

_NO_RULES = PodAffinity()
_OPEN_LANE = ""


class Backlog:
    """The pods that are due for a request, by priority and age. A pass costs only as much as the pods it takes."""

    def __init__(self) -> None:
        self._uids: set[str] = set()
        self._lanes: dict[str, list[tuple[tuple[int, str, str], str]]] = {}  # Heaps, which may hold discarded pods.

    def __bool__(self) -> bool:
        return bool(self._uids)

    def add(self, pod: Pod) -> None:
        if pod.uid not in self._uids:
            self._uids.add(pod.uid)
            heapq.heappush(self._lanes.setdefault(_lane_of(pod), []), (by_age(pod), pod.uid))

    def discard(self, pods: Iterable[Pod]) -> None:
        self._uids.difference_update(pod.uid for pod in pods)

    def drain(self, start: Callable[[str], bool], most: int) -> None:
        """Hand out pods until `start` has said of `most` that it submitted a request."""
        heads = [(lane[0], name) for name, lane in self._lanes.items()]
        heapq.heapify(heads)
        while heads and most:
            name = heapq.heappop(heads)[1]
            _, uid = heapq.heappop(lane := self._lanes[name])
            is_due = uid in self._uids
            self._uids.discard(uid)
            submitted = is_due and start(uid)
            most -= submitted
            if not lane:
                del self._lanes[name]
            elif name == _OPEN_LANE or not submitted:
                heapq.heappush(heads, (lane[0], name))


def _lane_of(pod: Pod) -> str:
    """Pods with the same rules about each other go one a pass, so that each sees where the last one went."""
    affinity = pod.spec.affinity
    rules = (affinity.pod_affinity, affinity.pod_anti_affinity, pod.spec.topology_spread_constraints, host_ports(pod))
    return _OPEN_LANE if rules == (_NO_RULES, _NO_RULES, (), []) else repr((pod.metadata.namespace, rules))


class Binding(NamedTuple):
    pod: Pod
    node: str
    seat: str


def instance_under(pod: Pod, cluster: ClusterCache, ledger: Ledger) -> Instance | None:
    seat = ledger.seats.get(pod.metadata.annotations.seat)
    return seat.instance if seat and seat.instance.host == host_name(pod.spec.node_name, cluster.platform) else None


def describe(node: str, cluster: ClusterCache, ledger: Ledger) -> Description | None:
    """Whatever no instance covers is reserved: the pods of other schedulers, and what a pod has grown by."""
    if node not in cluster.machines:
        return None
    others: Amounts = {}
    taken: set[str] = set()
    for pod in cluster.find(ON_NODE, node):
        seat = pod.metadata.annotations.seat
        instance = None if seat in taken else instance_under(pod, cluster, ledger)
        add(others, excess(cluster.demands[pod.uid], instance.resources if instance else {}))
        taken.add(seat)
    return nodes.describe(cluster.machines[node], others, cluster.platform, cluster.identity)


def take(request: Request, pairs: Sequence[tuple[Pod, Instance]], cluster: ClusterCache) -> list[Binding]:
    """Assume all the pods on their nodes, or none. Each is judged with the others in place."""
    bindings = []
    for pod, instance in pairs:
        if instance.host not in cluster.node_names:
            raise Held(f"the host {instance.host}, which Ringyard chose, is no longer a node")
        bindings.append(Binding(pod, cluster.node_names[instance.host], seat_of(request, instance)))
    for binding in bindings:
        cluster.assume(*binding)
    for pod, node, _ in bindings:
        if cause := rules.veto(pod, node, cluster):
            for binding in bindings:
                cluster.unassume(binding.pod.uid)
            raise Held(f"the node {node}, which Ringyard chose for {pod.metadata.name}, is ruled out by {cause}")
    return bindings


def join(pod: Pod, request: Request | None, cluster: ClusterCache, ledger: Ledger) -> list[Binding]:
    """Seat a pod in a request that somebody else submitted."""
    name, member = pod.metadata.annotations.request, pod.metadata.annotations.member
    if cause := rules.unsupported(pod, cluster):
        raise Held(cause)
    if request is None or ledger.made_here(request):
        raise Held(f"waiting until the request {name} is placed with instances on {cluster.platform}")
    instances = [instance for instance in ledger.instances(request) if instance.member == member]
    if not instances:
        raise Held(f"the request {name} has no instance of a member {member} on {cluster.platform}")
    for resource in excess(cluster.demands[pod.uid], {**instances[0].resources, PODS: 1}):
        raise Held(f"the pod asks for more {resource} than the member {member} of the request {name} has")
    refusal = Held(f"every instance of the member {member} of the request {name} has a pod")
    for instance in instances:
        if not cluster.find(IN_SEAT, seat_of(request, instance)):
            try:
                return take(request, [(pod, instance)], cluster)
            except Held as held:
                refusal = held
    raise refusal


@dataclass
class PodActions:
    """Hosts are to be written before any release, so that room still in use is reserved by then."""

    hosts: dict[str, Description | None] = field(default_factory=dict)
    releases: list[Request] = field(default_factory=list)
    shrunk: list[tuple[Request, str, Amounts]] = field(default_factory=list)
    """Members whose pod was made smaller, or has ended while others of the group still run, with their new amounts."""
    submissions: list[Document] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    evictions: list[Pod] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)
    """Why a pod is pending, by its uid."""


class PodPlanner:
    """Decides the next actions from what Kubernetes and Ringyard now show. After a restart, every pod is due."""

    def __init__(self, cluster: ClusterCache, ledger: Ledger, settings: BridgeSettings) -> None:
        self._cluster, self._ledger, self._settings = cluster, ledger, settings
        self._request_of: dict[str, Key] = {}
        self._due = Backlog()
        self._resting: set[str] = set()  # Vetoed: not tried again before the next review.
        self._reviewing = False
        self._plan = PodActions()

    @property
    def has_more(self) -> bool:
        return bool(self._due)

    def review(self) -> None:
        """Look again at all that waits, since the pods and nodes around it may have changed."""
        self._resting.clear()
        self._reviewing = True
        self._cluster.touched_pods.update(pod.uid for pod in self._cluster.find(PENDING))

    def start_over(self) -> None:
        self._cluster.touched_pods.update(self._cluster.pods, self._request_of)
        self._cluster.touched_nodes.update(self._cluster.machines)

    def plan(self, most_submissions: int) -> PodActions:
        self._plan, cluster = PodActions(), self._cluster
        keys = self._absorb_ledger()
        touched, cluster.touched_pods = cluster.touched_pods, set()
        for key in sorted(keys | {self._request_of[uid] for uid in touched if uid in self._request_of}):
            self._settle(self._ledger.requests[key])
        for uid in touched:
            if self.has_lost_its_seat(uid):
                self._plan.evictions.append(cluster.pods[uid])
            elif pod := self._startable(uid):
                self._due.add(pod)
        self._due.drain(self._start, most_submissions)
        # Nothing is learnt from the planner's own assumptions, and looking at them again would never end.
        cluster.touched_pods.clear()
        nodes, cluster.touched_nodes = cluster.touched_nodes, set()
        self._plan.hosts = {host_name(n, cluster.platform): describe(n, cluster, self._ledger) for n in nodes}
        self._reviewing = False
        return self._plan

    def _absorb_ledger(self) -> set[Key]:
        """Return the bridge's own requests that changed."""
        cluster, ledger, own = self._cluster, self._ledger, set()
        for key, versions in ledger.take_changes().items():
            current = ledger.requests.get(key)
            for request in [*versions, *filter(None, [current])]:
                self._touch_nodes(request)
                for uid in pod_uids(request) if ledger.made_here(request) else ():
                    cluster.touched_pods.add(uid)
                    if self._request_of.get(uid) == key:
                        del self._request_of[uid]
            if current and ledger.made_here(current):
                own.add(key)
            cluster.touched_pods.update(pod.uid for pod in cluster.find(JOINING, key[1]))
        return own

    def _settle(self, request: Request) -> None:
        cluster, uids = self._cluster, pod_uids(request)
        instances = {instance.member: instance for instance in request.instances}
        waiting = [pod for pod in map(cluster.pending, uids) if pod and self._is_for(pod, request)]
        seated = {
            pod.uid
            for pod in map(cluster.running, uids)
            if pod and pod.uid in instances and instance_under(pod, cluster, self._ledger) is instances[pod.uid]
        }
        self._request_of |= dict.fromkeys(seated, key_of(request))
        if request.state not in ("pending", "placed") or (not seated and len(waiting) < len(uids)):
            return self._release(request)
        try:
            if request.state == "pending":
                if self._reviewing and is_outdated(request, request_for(waiting, cluster, self._settings)):
                    return self._release(request)
                return self._notice(waiting, _why_waiting(request))
            self._plan.bindings += take(request, [(pod, instances[pod.uid]) for pod in waiting], cluster)
        except Held as held:
            self._notice(waiting, str(held))
            self._resting.update(pod.uid for pod in waiting)
            return self._release(request)
        in_use = seated | {pod.uid for pod in waiting}
        for uid in uids:
            needs = cluster.demands[uid] if uid in in_use else {}
            if less := {key: needs.get(key, 0) for key in excess(instances[uid].resources, needs)}:
                self._plan.shrunk.append((request, uid, less))
        return None

    def _is_for(self, pod: Pod, request: Request) -> bool:
        """A send that was given up on may land late, and leave a pod in two requests."""
        key = key_of(request)
        return request.tenant == self._settings.tenant_of(pod) and self._request_of.setdefault(pod.uid, key) == key

    def _release(self, request: Request) -> None:
        self._plan.releases.append(request)
        self._ledger.put(key_of(request), None)
        self._touch_nodes(request)

    def _touch_nodes(self, request: Request) -> None:
        nodes = (self._cluster.node_names.get(instance.host) for instance in request.instances)
        self._cluster.touched_nodes.update(filter(None, nodes))

    def has_lost_its_seat(self, uid: str) -> bool:
        if (pod := self._cluster.running(uid)) is None:
            return False
        annotations = pod.metadata.annotations
        return (
            bool(annotations.seat)
            and pod in self._cluster.find(JOINING, annotations.request)
            and not pod.metadata.deletion_timestamp
            and instance_under(pod, self._cluster, self._ledger) is None
        )

    def _startable(self, uid: str) -> Pod | None:
        return None if uid in self._request_of or uid in self._resting else self._cluster.pending(uid)

    def _start(self, uid: str) -> bool:
        """Return whether a request is submitted for it."""
        if (pod := self._startable(uid)) is None:
            return False
        cluster, pods = self._cluster, [pod]
        try:
            if pod.group:
                pods = [each for each in cluster.find(IN_GROUP, pod.group) if cluster.pending(each.uid)]
                needed = requests.quorum(pod, cluster)
                if any(each.uid in self._request_of for each in pods) and needed:
                    return False  # The review looks at latecomers again.
                self._due.discard(pods if needed else ())
                pods = needed or [pod]
            elif name := pod.metadata.annotations.request:
                request = self._ledger.requests.get((self._settings.tenant_of(pod), name))
                self._plan.bindings += join(pod, request, cluster, self._ledger)
                return False
            self._plan.submissions.append(request_for(pods, cluster, self._settings))
            return True
        except Held as held:
            self._notice(pods, str(held))
            return False
        finally:
            self._due.discard(pods)

    def _notice(self, pods: list[Pod], message: str) -> None:
        self._plan.notices |= {pod.uid: message for pod in pods}


def _why_waiting(request: Request) -> str:
    reasons = ", ".join(f"{count} by {cause}" for cause, count in (request.raw.get("reasons") or {}).items())
    detail = request.raw.get("detail") or (f"hosts ruled out: {reasons}" if reasons else "it is not its turn yet")
    return f"the request {request.id} waits in Ringyard's queue: {detail}"
