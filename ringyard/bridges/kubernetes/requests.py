"""Pods and pod groups as requests."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from ringyard import Request
from ringyard.bridges.hosts import PLATFORM, digest, spelled
from ringyard.bridges.kubernetes import rules
from ringyard.bridges.kubernetes.cluster import IN_GROUP, ClusterCache
from ringyard.bridges.kubernetes.nodes import NODE_NAME, host_ports, label_key, means, ports_clash, selector_text
from ringyard.bridges.kubernetes.objects import GROUP, GROUP_SIZE, Pod
from ringyard.bridges.ledger import section

LARGEST_GROUP = 500
"""Each pod is a member, so that its room can be given back alone."""

Constraint = dict[str, Any]


class Held(Exception):
    """Why pods stay pending without a request."""


def quorum(pod: Pod, cluster: ClusterCache) -> list[Pod]:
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


def group_constraints(pods: Sequence[Pod], cluster: ClusterCache) -> list[Constraint]:
    found = [*_apart(pods, cluster), *_together(pods, cluster), *_spread(pods)]
    return list({repr(constraint): constraint for constraint in found}.values())


def _has_started(member: Pod, newcomer: Pod, cluster: ClusterCache) -> bool:
    """A finished pod counts only for its own Job, or an earlier run under the same name would stand in for this one."""
    if member.status.phase == "Succeeded":
        return bool(set(member.metadata.owner_references) & set(newcomer.metadata.owner_references))
    return cluster.running(member.uid) is not None


def _apart(pods: Sequence[Pod], cluster: ClusterCache) -> Iterator[Constraint]:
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


def _together(pods: Sequence[Pod], cluster: ClusterCache) -> Iterator[Constraint]:
    for pod in pods:
        terms = pod.spec.affinity.pod_affinity.required
        if terms and not rules.anchors(pod, cluster):
            anchor = next((other for other in pods if other is not pod and rules.attracts(other, pod, cluster)), None)
            for term in terms if anchor else ():
                assert anchor
                yield {"type": "together", "by": label_key(term.topology_key), "members": sorted((pod.uid, anchor.uid))}


def _spread(pods: Sequence[Pod]) -> Iterator[Constraint]:
    for pod in pods:
        for spread in pod.spec.topology_spread_constraints:
            members = sorted(other.uid for other in pods if rules.counts(spread, pod, other))
            if len(members) > 1:
                rule = {"by": label_key(spread.topology_key), "max_skew": spread.max_skew, "soft": not spread.hard}
                yield {"type": "spread", "members": members, **rule}


KIND = "kubernetes"

Document = dict[str, Any]


@dataclass(frozen=True)
class BridgeSettings:
    tenant: str | None = None
    """None makes each namespace a tenant."""
    strategy: str = "pack"

    def tenant_of(self, pod: Pod) -> str:
        return self.tenant or pod.metadata.namespace


def request_for(pods: Sequence[Pod], cluster: ClusterCache, settings: BridgeSettings) -> Document:
    """Each pod is a member named by its uid. The id follows from the uids, so a repeat after a crash is harmless."""
    pods = sorted(pods, key=lambda pod: pod.uid)
    first = pods[0]
    members = [_member(pod, [other for other in pods if other is not pod], cluster) for pod in pods]
    constraints = group_constraints(pods, cluster) if len(pods) > 1 else []
    name = first.metadata.labels[GROUP] if len(pods) > 1 else first.metadata.name
    about = {
        "platform": cluster.platform,
        "namespace": first.metadata.namespace,
        "group" if len(pods) > 1 else "pod": name,
        "rules": digest([[(each["resources"], each["where"]) for each in members], constraints]),
    }
    return {
        "id": f"{name[:200]}.{digest([pod.uid for pod in pods])}",
        "tenant": settings.tenant_of(first),
        "members": members,
        "constraints": constraints,
        "strategy": settings.strategy,
        "wait": "forever",
        "priority": min(map(_priority, pods)),
        "annotations": {KIND: about},
    }


def is_outdated(request: Request, fresh: Document) -> bool:
    """Wishes do not count: they are not worth a place in the queue."""
    return bool(section(request, KIND).get("rules") != fresh["annotations"][KIND]["rules"])


def pod_uids(request: Request) -> list[str]:
    return [member["name"] for member in request.raw["members"]]


def _member(pod: Pod, siblings: Sequence[Pod], cluster: ClusterCache) -> Document:
    hard = rules.hard_rules(pod, cluster, siblings)
    if cause := rules.unsupported(pod, cluster) or rules.why_no_node(hard, cluster):
        raise Held(f"for {pod.metadata.name} of the same group, {cause}" if siblings else cause)
    machines, platform = cluster.machines.values(), cluster.platform
    where = f"{PLATFORM}={platform}, {selector_text((rule.expression for rule in hard), machines, platform)}"
    member = {"name": pod.uid, "resources": spelled(cluster.demands[pod.uid]), "where": where}
    if wishes := rules.wishes(pod, cluster):
        member["prefer"] = selector_text(wishes, machines, platform)
    return member


def _priority(pod: Pod) -> int:
    """In Ringyard a higher priority may always preempt."""
    return min(pod.spec.priority, 0) if pod.spec.preemption_policy == "Never" else pod.spec.priority
