"""Pods on the instances of placed requests. A bound pod names its instance in an annotation, its seat."""

from collections.abc import Sequence
from typing import NamedTuple

from ringyard import Instance, Request
from ringyard.bridges.hosts import Amounts, Description, add, excess, host_name
from ringyard.bridges.kubernetes import nodes, rules
from ringyard.bridges.kubernetes.cluster import IN_SEAT, ON_NODE, Cluster
from ringyard.bridges.kubernetes.demand import PODS
from ringyard.bridges.kubernetes.groups import Held
from ringyard.bridges.kubernetes.objects import Pod
from ringyard.bridges.ledger import Ledger, seat_of


class Binding(NamedTuple):
    pod: Pod
    node: str
    seat: str


def instance_under(pod: Pod, cluster: Cluster, ledger: Ledger) -> Instance | None:
    seat = ledger.seats.get(pod.metadata.annotations.seat)
    return seat.instance if seat and seat.instance.host == host_name(pod.spec.node_name, cluster.platform) else None


def describe(node: str, cluster: Cluster, ledger: Ledger) -> Description | None:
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


def take(request: Request, pairs: Sequence[tuple[Pod, Instance]], cluster: Cluster) -> list[Binding]:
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


def join(pod: Pod, request: Request | None, cluster: Cluster, ledger: Ledger) -> list[Binding]:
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
