"""Decide what to do next from what Kubernetes and Ringyard now show. A restart is nothing special: all is due."""

from dataclasses import dataclass, field

from ringyard import Request
from ringyard.bridges.hosts import Amounts, Description, excess, host_name
from ringyard.bridges.kubernetes import groups, seats
from ringyard.bridges.kubernetes.backlog import Backlog
from ringyard.bridges.kubernetes.cluster import IN_GROUP, JOINING, PENDING, Cluster
from ringyard.bridges.kubernetes.groups import Held
from ringyard.bridges.kubernetes.objects import Pod
from ringyard.bridges.kubernetes.requests import Document, Settings, is_outdated, pod_uids, request_for
from ringyard.bridges.ledger import Key, Ledger, key_of


@dataclass
class Plan:
    """Hosts are to be written before any release, so that room still in use is reserved by then."""

    hosts: dict[str, Description | None] = field(default_factory=dict)
    releases: list[Request] = field(default_factory=list)
    shrunk: list[tuple[Request, str, Amounts]] = field(default_factory=list)
    """Members whose pod was made smaller, or has ended while others of the group still run, with their new amounts."""
    submissions: list[Document] = field(default_factory=list)
    bindings: list[seats.Binding] = field(default_factory=list)
    evictions: list[Pod] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)
    """Why a pod is pending, by its uid."""


class Planner:
    def __init__(self, cluster: Cluster, ledger: Ledger, settings: Settings) -> None:
        self._cluster, self._ledger, self._settings = cluster, ledger, settings
        self._request_of: dict[str, Key] = {}
        self._due = Backlog()
        self._resting: set[str] = set()  # Vetoed: not tried again before the next review.
        self._reviewing = False
        self._plan = Plan()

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

    def plan(self, most_submissions: int) -> Plan:
        self._plan, cluster = Plan(), self._cluster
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
        self._plan.hosts = {host_name(n, cluster.platform): seats.describe(n, cluster, self._ledger) for n in nodes}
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
            if pod and pod.uid in instances and seats.instance_under(pod, cluster, self._ledger) is instances[pod.uid]
        }
        self._request_of |= dict.fromkeys(seated, key_of(request))
        if request.state not in ("pending", "placed") or (not seated and len(waiting) < len(uids)):
            return self._release(request)
        try:
            if request.state == "pending":
                if self._reviewing and is_outdated(request, request_for(waiting, cluster, self._settings)):
                    return self._release(request)
                return self._notice(waiting, _why_waiting(request))
            self._plan.bindings += seats.take(request, [(pod, instances[pod.uid]) for pod in waiting], cluster)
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
            and seats.instance_under(pod, self._cluster, self._ledger) is None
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
                needed = groups.quorum(pod, cluster)
                if any(each.uid in self._request_of for each in pods) and needed:
                    return False  # The review looks at latecomers again.
                self._due.discard(pods if needed else ())
                pods = needed or [pod]
            elif name := pod.metadata.annotations.request:
                request = self._ledger.requests.get((self._settings.tenant_of(pod), name))
                self._plan.bindings += seats.join(pod, request, cluster, self._ledger)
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
