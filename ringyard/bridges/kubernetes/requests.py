"""Pods as a request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ringyard import Request
from ringyard.bridges.hosts import PLATFORM, digest, spelled
from ringyard.bridges.kubernetes import groups, rules
from ringyard.bridges.kubernetes.cluster import Cluster
from ringyard.bridges.kubernetes.groups import Held
from ringyard.bridges.kubernetes.nodes import selector_text
from ringyard.bridges.kubernetes.objects import GROUP, Pod
from ringyard.bridges.ledger import section

KIND = "kubernetes"

Document = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    tenant: str | None = None
    """None makes each namespace a tenant."""
    strategy: str = "pack"

    def tenant_of(self, pod: Pod) -> str:
        return self.tenant or pod.metadata.namespace


def request_for(pods: Sequence[Pod], cluster: Cluster, settings: Settings) -> Document:
    """Each pod is a member named by its uid. The id follows from the uids, so a repeat after a crash is harmless."""
    pods = sorted(pods, key=lambda pod: pod.uid)
    first = pods[0]
    members = [_member(pod, [other for other in pods if other is not pod], cluster) for pod in pods]
    constraints = groups.constraints(pods, cluster) if len(pods) > 1 else []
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


def _member(pod: Pod, siblings: Sequence[Pod], cluster: Cluster) -> Document:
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
