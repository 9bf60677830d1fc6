"""The bridge's planner: which pods to submit, bind or evict next. No I/O.

A bound pod names its instance of a placed request in an annotation.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ringyard import Instance, Request
from ringyard.bridges.hosts import Amounts, Description, add, excess, host_name
from ringyard.bridges.kubernetes import nodes, preemption, requests, rules
from ringyard.bridges.kubernetes.cluster import IN_GROUP, IN_SEAT, JOINING, NOMINATED, ON_NODE, PENDING, ClusterCache
from ringyard.bridges.kubernetes.nodes import GPU, NODE_NAME, PODS, is_device
from ringyard.bridges.kubernetes.objects import SCHEDULER_NAME, Pod
from ringyard.bridges.kubernetes.preemption import Nomination
from ringyard.bridges.kubernetes.requests import (
    BridgeSettings,
    Document,
    Held,
    Submission,
    by_age,
    is_outdated,
    pod_uids,
    submission_for,
)
from ringyard.bridges.kubernetes.scoring import Ranking
from ringyard.bridges.kubernetes.volumes import VolumeBinding, claim_names
from ringyard.bridges.ledger import Key, Ledger, key_of, seat_of

_RESERVED = "reserved"
_PREEMPTIONS_IN_A_PASS = 64
_REVIEWS_REMEMBERED = 15
"""For so long the planner avoids a node that Ringyard would not use, since it does not know the cause."""


class Backlog:
    """The pods that are due for a request, by priority and age. A pass costs only as much as the pods it takes."""

    def __init__(self) -> None:
        self._uids: set[str] = set()
        self._heap: list[tuple[tuple[int, str, str], str]] = []  # It may hold discarded pods.

    def __len__(self) -> int:
        return len(self._uids)

    def add(self, pod: Pod) -> None:
        if pod.uid not in self._uids:
            self._uids.add(pod.uid)
            heapq.heappush(self._heap, (by_age(pod), pod.uid))

    def discard(self, pods: Iterable[Pod]) -> None:
        self._uids.difference_update(pod.uid for pod in pods)

    def drain(self, start: Callable[[str], bool], most: int) -> None:
        """Hand out pods until `start` has said of `most` that it submitted a request."""
        while self._heap and most:
            _, uid = heapq.heappop(self._heap)
            if uid in self._uids:
                self._uids.remove(uid)
                most -= start(uid)


class Binding(NamedTuple):
    pod: Pod
    node: str
    seat: str
    volumes: tuple[VolumeBinding, ...] = ()
    """To be bound or provisioned first."""


def instance_under(pod: Pod, cluster: ClusterCache, ledger: Ledger) -> Instance | None:
    seat = ledger.seats.get(pod.metadata.annotations.seat)
    return seat.instance if seat and seat.instance.host == host_name(pod.spec.node_name, cluster.platform) else None


def describe(node: str, cluster: ClusterCache, ledger: Ledger) -> Description | None:
    """Whatever no instance covers is reserved: other schedulers' pods and nominees, and what a pod has grown by."""
    if node not in cluster.machines:
        return None
    others: Amounts = {}
    taken: set[str] = set()
    for pod in cluster.find(ON_NODE, node):
        seat = pod.metadata.annotations.seat
        instance = None if seat in taken else instance_under(pod, cluster, ledger)
        add(others, excess(cluster.demands[pod.uid], instance.resources if instance else {}))
        taken.add(seat)
    for pod in cluster.find(NOMINATED):
        if pod.status.nominated_node_name == node and pod.spec.scheduler_name != SCHEDULER_NAME:
            add(others, cluster.demands[pod.uid])
    return nodes.describe(cluster.machines[node], others, cluster.platform, cluster.identity)


def take(request: Request, pairs: Sequence[tuple[Pod, Instance]], cluster: ClusterCache) -> list[Binding]:
    """Assume all the pods on their nodes, or none. Each is judged with the others in place."""
    for _, instance in pairs:
        if instance.host not in cluster.node_names:
            raise Held(f"the host {instance.host}, which Ringyard chose, is no longer a node")
    bindings = [Binding(pod, cluster.node_names[each.host], seat_of(request, each)) for pod, each in pairs]
    if len(bindings) == 1:
        _check(bindings[0], cluster)
    else:
        with cluster.trial():
            for binding in bindings:
                cluster.assume(binding.pod, binding.node)
            for binding in bindings:
                with cluster.without([binding.pod]):
                    _check(binding, cluster)
    for binding in bindings:
        cluster.assume(binding.pod, binding.node, binding.seat)
    return [each._replace(volumes=cluster.storage.assumed.get(each.pod.uid, ())) for each in bindings]


def _check(binding: Binding, cluster: ClusterCache) -> None:
    pod, node = binding.pod, binding.node
    if cause := rules.veto(pod, node, cluster):
        raise Held(f"the node {node}, which Ringyard chose for {pod.metadata.name}, is ruled out by {cause}")


def may_pass_reservations(pods: Sequence[Pod], cluster: ClusterCache) -> bool:
    """Whether keeping these pods' room for a waiter could go on for ever.

    That is so for a pod that a service, a volume or a running group needs, and beside replicas, which never end.
    """
    first = pods[0]
    if cluster.nominated_node(first):
        return True
    if first.group:
        return any(cluster.running(each.uid) for each in cluster.find(IN_GROUP, first.group))
    if first.is_replica or first.controller.kind == "DaemonSet" or claim_names(first):
        return True
    names = cluster.table.values_on(NODE_NAME, rules.feasible(first, cluster))
    return any(each.is_replica for node in names for each in cluster.find(ON_NODE, node))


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
    cover = {name: instances[0].resources.get(GPU, 0) for name in cluster.demands[pod.uid] if is_device(name)}
    for resource in excess(cluster.demands[pod.uid], {**cover, **instances[0].resources, PODS: 1}):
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
    preemptions: list[list[Nomination]] = field(default_factory=list)
    """Each is for one pod or group. Unless it is carried out, the planner is to `abandon` it."""
    doubts: list[Key] = field(default_factory=list)
    """Waiters whose reasons are to be read again."""
    notices: dict[str, str] = field(default_factory=dict)
    """Why a pod is pending, by its uid."""


class PodPlanner:
    """Decides the next actions from what Kubernetes and Ringyard now show. After a restart, every pod is due."""

    def __init__(self, cluster: ClusterCache, ledger: Ledger, settings: BridgeSettings) -> None:
        self._cluster, self._ledger, self._settings = cluster, ledger, settings
        self._request_of: dict[str, Key] = {}
        self._due = Backlog()
        self._resting: set[str] = set()  # Vetoed: not tried again before the next review.
        self._reviewing, self._reviews = False, 0
        self._plan = PodActions()
        self._submitted: dict[str, Submission] = {}  # By uid, until the pod is bound.
        self._waiters: list[tuple[Request, list[Pod]]] = []
        self._passing: dict[str, int] = {}  # By uid, the priority that takes a pod ahead of a reservation.
        self._refused: dict[str, str] = {}  # Why a placed pod could not be bound there.
        self._shunned: set[str] = set()
        self._barred: dict[str, set[str]] = {}  # By uid, the nodes on which an eviction would not help.
        self._stuck: dict[str, list[Pod]] = {}
        self._preemptible: dict[Key, Request] = {}

    @property
    def has_more(self) -> bool:
        return bool(self._due)

    def review(self) -> None:
        """Look again at all that waits, since the pods and nodes around it may have changed."""
        self._resting.clear()
        self._reviewing, self._reviews = True, self._reviews + 1
        if not self._reviews % _REVIEWS_REMEMBERED:
            self._shunned.clear()
            self._barred.clear()
        self._passing = {uid: priority for uid, priority in self._passing.items() if self._cluster.pending(uid)}
        self._submitted = {uid: each for uid, each in self._submitted.items() if self._cluster.pending(uid)}
        self._refused = {uid: cause for uid, cause in self._refused.items() if self._cluster.pending(uid)}
        self._cluster.touched_pods.update(pod.uid for pod in self._cluster.find(PENDING))

    def start_over(self) -> None:
        self._cluster.touched_pods.update(self._cluster.pods, self._request_of)
        self._cluster.touched_nodes.update(self._cluster.machines)

    def refuse(self, uid: str, node: str, cause: str) -> None:
        """Have a pod placed anew, since it cannot have this node."""
        self._refused[uid] = cause
        self._shunned.add(node)

    def abandon(self, nominations: Iterable[Nomination], barred: Iterable[Nomination] = ()) -> None:
        """Forget a preemption that was not carried out. Those `barred` are not tried again soon."""
        for pod, _, victims in nominations:
            self._cluster.nominated[pod.uid] = ""
            self._cluster.evicted.difference_update(victim.uid for victim in victims)
        for pod, node, _ in barred:
            self._barred.setdefault(pod.uid, set()).add(node)

    def plan(self, most_submissions: int) -> PodActions:
        self._plan, cluster = PodActions(), self._cluster
        keys = self._absorb_ledger()
        touched, cluster.touched_pods = cluster.touched_pods, set()
        keys |= {self._request_of[uid] for uid in touched if uid in self._request_of}
        for key in sorted(keys, key=self._turn):
            self._settle(self._ledger.requests[key])
        self._pass_reservations()
        for uid in touched:
            if self.has_lost_its_seat(uid):
                self._plan.evictions.append(cluster.pods[uid])
            elif pod := self._startable(uid):
                self._due.add(pod)
        if self._due and most_submissions:
            self._submit_due(most_submissions)
        self._preempt()
        # Nothing is learnt from the planner's own assumptions, and looking at them again would never end.
        cluster.touched_pods.clear()
        nodes, cluster.touched_nodes = cluster.touched_nodes, set()
        self._plan.hosts = {host_name(n, cluster.platform): describe(n, cluster, self._ledger) for n in nodes}
        self._reviewing = False
        return self._plan

    def _turn(self, key: Key) -> tuple[tuple[int, str, str], Key]:
        """Pods are bound in the order of their submission, as the rules of each counted on those before it."""
        pod = self._cluster.pending(pod_uids(self._ledger.requests[key])[0])
        return by_age(pod) if pod else (0, "", ""), key

    def _submit_due(self, most: int) -> None:
        """Each pod is assumed on its best node until the end of the pass, so that the next ones allow for it."""
        cluster, joiners = self._cluster, list[Pod]()
        ranking = Ranking(cluster, self._shunned, min(len(self._due), most))
        with cluster.trial():
            self._due.drain(lambda uid: self._start(uid, ranking, joiners), most)
        for pod in joiners:
            request = self._ledger.requests.get((self._settings.tenant_of(pod), pod.metadata.annotations.request))
            try:
                self._plan.bindings += join(pod, request, cluster, self._ledger)
            except Held as held:
                self._notice([pod], str(held))

    def _preempt(self) -> None:
        cluster, hopeless = self._cluster, set[object]()
        stuck, self._stuck = sorted(self._stuck.values(), key=lambda pods: by_age(pods[0])), {}
        for pods in stuck:
            first = pods[0]
            if len(self._plan.preemptions) >= _PREEMPTIONS_IN_A_PASS or not all(cluster.pending(p.uid) for p in pods):
                continue
            barred = {node for pod in pods for node in self._barred.get(pod.uid, ())}
            nominations = []
            if all(preemption.may_preempt(pod, cluster) for pod in pods):
                kind = (first.metadata.namespace, repr((first.metadata.labels, first.spec)), len(pods), *barred)
                if kind not in hopeless or cluster.nominated_node(first):
                    nominations = preemption.nominate(pods, cluster, barred)
                hopeless.update(() if nominations else [kind])
            if not nominations:  # Others get a node that is of no more use to it.
                useless = [p for p in pods if cluster.nominated_node(p) and not rules.feasible(p, cluster).any()]
                nominations = [Nomination(pod, "", []) for pod in useless]
            if any(victims or node != cluster.nominated_node(pod) for pod, node, victims in nominations):
                self._plan.preemptions.append(nominations)
                for pod, node, victims in nominations:
                    cluster.nominated[pod.uid] = node
                    cluster.evicted.update(victim.uid for victim in victims)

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
            self._preemptible.pop(key, None)
            if current and current.preemptible:
                self._preemptible[key] = current
            cluster.touched_pods.update(pod.uid for pod in cluster.find(JOINING, key[1]))
        hosts = (instance.host for request in self._preemptible.values() for instance in request.instances)
        cluster.with_preemptible_work = {cluster.node_names[host] for host in hosts if host in cluster.node_names}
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
                return self._wait(request, waiting)
            for pod in waiting:
                self._learn(pod, instances[pod.uid])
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

    def _wait(self, request: Request, pods: list[Pod]) -> None:
        cluster, old = self._cluster, self._submitted.get(pods[0].uid)
        if self._reviewing and is_outdated(request, old, pods, cluster):
            return self._release(request)
        if self._reviewing or _RESERVED in request.reasons:
            self._waiters.append((request, pods))
        if old and len(pods) == 1:
            old.suggested.clear()  # Where it goes later says nothing about them.
        self._stuck[pods[0].uid] = pods
        return self._notice(pods, _why_waiting(request))

    def _pass_reservations(self) -> None:
        """Only a higher priority may use reserved room. As many waiters get one as fit now, and only while they do."""
        cluster, released = self._cluster, []
        waiters, self._waiters = self._waiters, []
        if not waiters:
            return
        top = 1 + max((pod.spec.priority for pod in cluster.find(PENDING)), default=0)
        with cluster.trial():
            for request, pods in waiters:
                chosen = requests.layout(pods, cluster) if may_pass_reservations(pods, cluster) else {}
                for pod in pods if chosen else ():
                    cluster.assume(pod, chosen[pod.uid][0])
                if not chosen:
                    if request.priority > min(pod.spec.priority for pod in pods):
                        released.append(request)
                elif _RESERVED not in request.reasons:
                    self._plan.doubts.append(key_of(request))
                elif request.priority < top:
                    self._passing |= {pod.uid: top for pod in pods}
                    released.append(request)
        for request in released:
            self._release(request)

    def _learn(self, pod: Pod, instance: Instance) -> None:
        """Draw on how a pod was placed, and raise `Held` if its binding there has failed."""
        if submission := self._submitted.pop(pod.uid, None):
            suggested = submission.suggested.get(pod.uid, [])
            if self._cluster.node_names.get(instance.host) not in suggested:
                self._shunned.update(suggested)
        if cause := self._refused.pop(pod.uid, None):
            raise Held(cause)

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

    def _start(self, uid: str, ranking: Ranking, joiners: list[Pod]) -> bool:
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
            elif pod.metadata.annotations.request:
                joiners.append(pod)
                return False
            self._stuck[pods[0].uid] = pods
            submission = submission_for(pods, cluster, self._settings, ranking)
            del self._stuck[pods[0].uid]
            for each in pods:
                submission.document["priority"] = self._passing.pop(each.uid, submission.document["priority"])
            self._plan.submissions.append(submission.document)
            for each in pods:
                self._submitted[each.uid] = submission
                for node in submission.suggested.get(each.uid, [])[:1]:
                    cluster.assume(each, node)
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
