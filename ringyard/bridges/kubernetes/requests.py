"""Pods and pod groups as requests."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

from ringyard import Request
from ringyard.bridges.hosts import PLATFORM, digest, spelled
from ringyard.bridges.kubernetes import rules, scoring
from ringyard.bridges.kubernetes.cluster import IN_GROUP, ClusterCache
from ringyard.bridges.kubernetes.nodes import (
    GPU,
    NODE_NAME,
    TAINTS,
    NodeCondition,
    holds,
    host_ports,
    label_key,
    means,
    ports_clash,
    selector_text,
)
from ringyard.bridges.kubernetes.objects import (
    GROUP,
    GROUP_SIZE,
    PREFERRED_TOPOLOGY,
    REQUIRED_TOPOLOGY,
    Expression,
    Pod,
    label_keys,
)
from ringyard.bridges.kubernetes.rules import NodeRule
from ringyard.bridges.kubernetes.scoring import Ranking
from ringyard.bridges.kubernetes.volumes import claim_names
from ringyard.bridges.ledger import section

LARGEST_GROUP = 500
"""Each pod is a member, so that its room can be given back alone."""
_SELECTOR_BYTES = 150_000
"""For all the members of a request, which may have 256 KiB in all."""
_DOMAINS_TRIED = 16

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
    notes = [each.metadata.annotations for each in pending]
    if len({(each.required_topology, each.preferred_topology) for each in notes}) > 1:
        raise Held(f"the pods of the group {name} differ in {REQUIRED_TOPOLOGY} or {PREFERRED_TOPOLOGY}")
    if any(each.metadata.annotations.request for each in pending):
        raise Held(f"a pod of the group {name} also names a request; give one or the other")
    size, started = int(sizes[0]), sum(_has_started(each, pending[0], cluster) for each in members)
    if started + len(pending) < size:
        raise Held(f"the group {name} has {started + len(pending)} of its {size} pods")
    return pending[: max(size - started, 0)]


def by_age(pod: Pod) -> tuple[int, str, str]:
    return -pod.spec.priority, pod.metadata.creation_timestamp or "", pod.metadata.name


def group_constraints(pods: Sequence[Pod], cluster: ClusterCache) -> list[Constraint]:
    found = [*_apart(pods, cluster), *_together(pods, cluster), *_spread(pods), *_topology(pods[0])]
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
        if terms and not rules.meant(terms, pod, cluster).any():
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


def _topology(pod: Pod) -> Iterator[Constraint]:
    annotations = pod.metadata.annotations
    for key in label_keys(annotations.required_topology):
        yield {"type": "together", "by": label_key(key)}
    if levels := list(map(label_key, label_keys(annotations.preferred_topology))):
        yield {"type": "together", "by": levels if len(levels) > 1 else levels[0], "soft": True}


KIND = "kubernetes"

Document = dict[str, Any]


@dataclass(frozen=True)
class BridgeSettings:
    tenant: str | None = None
    """None makes each namespace a tenant."""
    strategy: str | None = None
    """None packs groups and pods with GPUs, and spreads the rest."""

    def tenant_of(self, pod: Pod) -> str:
        return self.tenant or pod.metadata.namespace

    def packs(self, pod: Pod, cluster: ClusterCache) -> bool:
        return self.strategy == "pack" if self.strategy else bool(pod.group) or GPU in cluster.demands[pod.uid]


class Submission(NamedTuple):
    """A request, with each pod's rules and the nodes that it wishes for, by uid."""

    document: Document
    rules: dict[str, tuple[NodeRule, ...]]
    suggested: dict[str, list[str]]


def submission_for(
    pods: Sequence[Pod], cluster: ClusterCache, settings: BridgeSettings, ranking: Ranking
) -> Submission:
    """Each pod is a member named by its uid. The id follows from the uids, so a repeat after a crash is harmless."""
    pods = sorted(pods, key=lambda pod: pod.uid)
    first, hard = pods[0], rules_for(pods, cluster)
    pack, constraints, suggested = settings.packs(first, cluster), [], {}
    where = {uid: _selectors(each, cluster) for uid, each in hard.items()}
    if len(pods) > 1:
        constraints = group_constraints(pods, cluster)
        is_too_long = sum(len(term) for terms in where.values() for term in terms) > _SELECTOR_BYTES
        if is_too_long:  # The check before the binding still has all the rules.
            where = {uid: _shortest(terms, _SELECTOR_BYTES // len(pods)) for uid, terms in where.items()}
        if (is_too_long or needs_layout(pods, cluster)) and (suggested := layout(pods, cluster, ranking.shunned)):
            constraints = [each for each in constraints if each["type"] != "spread" and not each.get("soft")]
    elif scoring.needs_ranking(first, cluster):
        feasible = rules.allowed(hard[first.uid], cluster) & cluster.table.with_room(cluster.demands[first.uid])
        suggested = {first.uid: best} if (best := ranking.best(first, feasible, pack)) else {}
    name = first.metadata.labels[GROUP] if len(pods) > 1 else first.metadata.name
    about = {
        "platform": cluster.platform,
        "namespace": first.metadata.namespace,
        "group" if len(pods) > 1 else "pod": name,
        "rules": _digest_of(hard, cluster),
    }
    document = {
        "id": f"{name[:200]}.{digest([pod.uid for pod in pods])}",
        "tenant": settings.tenant_of(first),
        "members": [_member(pod, where[pod.uid], suggested.get(pod.uid, []), cluster) for pod in pods],
        "constraints": constraints,
        "strategy": "pack" if pack else "spread",
        "wait": "forever",
        "priority": min(pod.spec.priority for pod in pods),
        "annotations": {KIND: about},
    }
    return Submission(document, hard, suggested)


def rules_for(pods: Sequence[Pod], cluster: ClusterCache) -> dict[str, tuple[NodeRule, ...]]:
    """Raises `Held` if they leave some pod no node."""
    found = {}
    for pod in sorted(pods, key=lambda pod: pod.uid):
        found[pod.uid] = rules.hard_rules(pod, cluster, [other for other in pods if other is not pod])
        if cause := rules.unsupported(pod, cluster) or rules.why_no_node(found[pod.uid], cluster):
            raise Held(f"for {pod.metadata.name} of the same group, {cause}" if len(pods) > 1 else cause)
    return found


def needs_layout(pods: Sequence[Pod], cluster: ClusterCache) -> bool:
    """Whether a group has rules that constraints cannot state, as they involve volumes or the pods outside it."""
    spreads = ((spread, pod) for pod in pods for spread in pod.spec.topology_spread_constraints if spread.hard)
    return any(claim_names(pod) or cluster.nominated_node(pod) for pod in pods) or any(
        spread.min_domains > 1 or rules.spread_counts(spread, pod, cluster).any() for spread, pod in spreads
    )


def layout(pods: Sequence[Pod], cluster: ClusterCache, shunned: Collection[str] = ()) -> dict[str, list[str]]:
    """A node for each pod of a group, chosen one after the other under all the rules. Empty if that fails."""
    table, keys = cluster.table, label_keys(pods[0].metadata.annotations.required_topology)
    untried = table.matching(())
    for _ in range(_DOMAINS_TRIED if keys else 1):
        chosen: dict[str, list[str]] = {}
        ranking = Ranking(cluster, shunned)
        with cluster.trial():
            for pod in sorted(pods, key=lambda pod: -cluster.demands[pod.uid].get("cpu", 0)):
                if not (best := ranking.best(pod, rules.feasible(pod, cluster) & untried, pack=True)):
                    break
                chosen[pod.uid] = best
                cluster.assume(pod, best[0])
        if len(chosen) in (0, len(pods)):
            return chosen
        labels = cluster.machines[next(iter(chosen.values()))[0]].labels
        untried &= ~table.matching(Expression(key, "In", (labels[key],)) for key in keys)
    return {}


def is_outdated(request: Request, old: Submission | None, pods: Sequence[Pod], cluster: ClusterCache) -> bool:
    """Whether a waiting request is worth its place in the queue to replace. `old` is None after a restart.

    It is if it rules out a node on which a pod could start now, or allows none of those that the pod may have.
    """
    fresh = rules_for(pods, cluster)
    if len(pods) > 1 and not (old and old.suggested) and needs_layout(pods, cluster) and layout(pods, cluster):
        return True
    if old is None:
        return bool(section(request, KIND).get("rules") != _digest_of(fresh, cluster))
    for pod in pods:
        then, now = rules.allowed(old.rules[pod.uid], cluster), rules.allowed(fresh[pod.uid], cluster)
        if not (then & now).any() or (now & ~then & cluster.table.with_room(cluster.demands[pod.uid])).any():
            return True
        if pod.spec.preemption_policy == "Never" and (then & ~now).any():
            return True  # There it might come to evict.
    return False


def pod_uids(request: Request) -> list[str]:
    return [member["name"] for member in request.raw["members"]]


def _digest_of(hard: dict[str, tuple[NodeRule, ...]], cluster: ClusterCache) -> str:
    return digest([(cluster.demands[uid], each) for uid, each in hard.items()])


def _selectors(hard: Sequence[NodeRule], cluster: ClusterCache) -> list[str]:
    """The rule about taints implies the one about cordons."""
    conditions = dict.fromkeys(rule.expression for rule in hard if rule.cause != rules.CORDONED)
    return [_text([condition], cluster) for condition in conditions]


def _shortest(terms: list[str], most_bytes: int) -> list[str]:
    return [term for term in terms if len(term) <= max(most_bytes // len(terms), 100) or term.startswith(TAINTS)]


def _text(conditions: Sequence[NodeCondition], cluster: ClusterCache) -> str:
    return selector_text(conditions, cluster.machines.values(), cluster.platform)


def _member(pod: Pod, terms: list[str], suggested: list[str], cluster: ClusterCache) -> Document:
    where = ", ".join([f"{PLATFORM}={cluster.platform}", *terms])
    member = {"name": pod.uid, "resources": spelled(cluster.demands[pod.uid]), "where": where}
    wishes = scoring.node_wishes(pod, cluster)
    if suggested:  # Its other wishes decide if Ringyard can use none of these.
        met = (wish for wish in wishes if all(holds(wish, cluster.machines[node].labels) for node in suggested))
        wishes = [Expression(NODE_NAME, "In", tuple(suggested)), *met]
    return member | {"prefer": _text(wishes, cluster)} if wishes else member
