"""Pod groups: which pods go into one request, and the constraints among them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from ringyard.bridges.kubernetes import neighbours
from ringyard.bridges.kubernetes.cluster import IN_GROUP, Cluster
from ringyard.bridges.kubernetes.demand import host_ports, ports_clash
from ringyard.bridges.kubernetes.matching import NODE_NAME, means
from ringyard.bridges.kubernetes.nodes import label_key
from ringyard.bridges.kubernetes.objects import GROUP, GROUP_SIZE, Pod

LARGEST_GROUP = 500
"""Each pod is a member, so that its room can be given back alone."""

Constraint = dict[str, Any]


class Held(Exception):
    """Why pods stay pending without a request."""


def quorum(pod: Pod, cluster: Cluster) -> list[Pod]:
    """The pods that this pod's group still needs, oldest first. None, once it is complete."""
    name = pod.metadata.labels[GROUP]
    members = list(cluster.find(IN_GROUP, pod.group))
    pending = sorted((each for each in members if cluster.pending(each.uid)), key=by_age)
    sizes = sorted({each.metadata.annotations.group_size for each in pending})
    if len(sizes) > 1:
        raise Held(f"the pods of the group {name} give different values for {GROUP_SIZE}: {sizes[0]!r}, {sizes[1]!r}")
    if not (sizes[0].isdecimal() and len(sizes[0]) < 5 and 1 <= int(sizes[0]) <= LARGEST_GROUP):
        raise Held(f"the group {name} needs the annotation {GROUP_SIZE}, a number from 1 to {LARGEST_GROUP}")
    if any(each.metadata.annotations.request for each in pending):
        raise Held(f"a pod of the group {name} also names a request; give one or the other")
    size, started = int(sizes[0]), sum(_has_started(each, pending[0], cluster) for each in members)
    if started + len(pending) < size:
        raise Held(f"the group {name} has {started + len(pending)} of its {size} pods")
    return pending[: max(size - started, 0)]


def by_age(pod: Pod) -> tuple[int, str, str]:
    return -pod.spec.priority, pod.metadata.creation_timestamp or "", pod.metadata.name


def constraints(pods: Sequence[Pod], cluster: Cluster) -> list[Constraint]:
    found = [*_apart(pods, cluster), *_together(pods, cluster), *_spread(pods)]
    return list({repr(constraint): constraint for constraint in found}.values())


def _has_started(member: Pod, newcomer: Pod, cluster: Cluster) -> bool:
    """A finished pod counts only for its own Job, or an earlier run under the same name would stand in for this one."""
    if member.status.phase == "Succeeded":
        return bool(set(member.metadata.owner_references) & set(newcomer.metadata.owner_references))
    return cluster.running(member.uid) is not None


def _apart(pods: Sequence[Pod], cluster: Cluster) -> Iterator[Constraint]:
    pairs: defaultdict[tuple[str, bool], set[tuple[str, ...]]] = defaultdict(set)
    for pod in pods:
        anti_affinity = pod.spec.affinity.pod_anti_affinity
        terms = [(term, False) for term in anti_affinity.required]
        for term, soft in [*terms, *((each.pod_affinity_term, True) for each in anti_affinity.preferred)]:
            rivals = [other for other in pods if other is not pod and means(term, pod, other, cluster.namespaces)]
            pairs[term.topology_key, soft].update(tuple(sorted((pod.uid, other.uid))) for other in rivals)
    for one, other in combinations(filter(host_ports, pods), 2):
        if ports_clash(one, other):
            pairs[NODE_NAME, False].add(tuple(sorted((one.uid, other.uid))))
    for (key, soft), rivalries in sorted(pairs.items()):
        for members in _cliques(rivalries):
            yield {"type": "apart", "by": label_key(key), "members": members, "soft": soft}


def _cliques(pairs: set[tuple[str, ...]]) -> Iterator[list[str]]:
    """Sets of pods that all repel each other, which between them cover every pair."""
    everyone = sorted({uid for pair in pairs for uid in pair})
    covered: set[tuple[str, ...]] = set()
    for pair in sorted(pairs):
        if pair not in covered:
            clique = list(pair)
            for uid in everyone:
                if all((min(uid, other), max(uid, other)) in pairs for other in clique):
                    clique.append(uid)
            covered.update(combinations(sorted(clique), 2))
            yield sorted(clique)


def _together(pods: Sequence[Pod], cluster: Cluster) -> Iterator[Constraint]:
    for pod in pods:
        terms = pod.spec.affinity.pod_affinity.required
        if terms and not neighbours.anchors(pod, cluster):
            anchor = next(
                (other for other in pods if other is not pod and neighbours.attracts(other, pod, cluster)), None
            )
            for term in terms if anchor else ():
                assert anchor
                yield {"type": "together", "by": label_key(term.topology_key), "members": sorted((pod.uid, anchor.uid))}


def _spread(pods: Sequence[Pod]) -> Iterator[Constraint]:
    for pod in pods:
        for spread in pod.spec.topology_spread_constraints:
            members = sorted(other.uid for other in pods if neighbours.counts(spread, pod, other))
            if len(members) > 1:
                rule = {"by": label_key(spread.topology_key), "max_skew": spread.max_skew, "soft": not spread.hard}
                yield {"type": "spread", "members": members, **rule}
