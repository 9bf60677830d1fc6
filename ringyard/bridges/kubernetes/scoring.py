"""A pod's soft rules, as scores of nodes. The formulas and weights are those of kube-scheduler's default profile.

Ringyard's wishes have no weights, and a request cannot see the pods beside it. So the bridge ranks the nodes, and the
request wishes for the best.
"""

import math
from collections.abc import Collection, Iterator

import numpy as np

from ringyard.bridges.kubernetes import rules
from ringyard.bridges.kubernetes.cluster import FORBIDDING, IN_NAMESPACE, ClusterCache, HeldTerm, preferred_terms
from ringyard.bridges.kubernetes.nodes import GPU, SOFT_TAINTS, expressions_of, host_ports, means, tolerated
from ringyard.bridges.kubernetes.objects import HOSTNAME, ZONE, Affinity, Expression, Pod, Selector, label_keys
from ringyard.bridges.kubernetes.table import Counts, Mask, Numbers

_TAINT_WEIGHT, _AFFINITY_WEIGHT, _SPREAD_WEIGHT = 3, 2, 2
_MOST_SUGGESTED = 32


def needs_ranking(pod: Pod, cluster: ClusterCache) -> bool:
    """Whether its best node depends on weights, or on where other pods go."""
    affinity = pod.spec.affinity
    return bool(
        pod.is_replica
        or affinity.node_affinity.preferred
        or Affinity(affinity.node_affinity) != affinity
        or pod.spec.topology_spread_constraints
        or host_ports(pod)
        or cluster.storage.waits_for_volumes(pod)
        or cluster.nominated_node(pod)
        or _terms_about(pod, cluster)
    )


def node_wishes(pod: Pod, cluster: ClusterCache) -> list[Expression]:
    """The wishes that concern nodes alone."""
    wished = [each for term in pod.spec.affinity.node_affinity.preferred for each in expressions_of(term.preference)]
    welcome = rules.tolerable(pod, cluster, SOFT_TAINTS)
    if len(welcome.values) < len(rules.taint_sets(cluster, SOFT_TAINTS)):
        wished.append(welcome)
    topology = rules.with_its_group(pod, pod.metadata.annotations.preferred_topology, cluster)
    return wished + [each for each in topology if each.values]


class Ranking:
    """Suggests nodes to the pods of one pass. Where it can, it gives each other nodes, so that all may go at once."""

    def __init__(self, cluster: ClusterCache, shunned: Collection[str] = (), pods: int = 1) -> None:
        """`shunned` are nodes that Ringyard has lately not used though they were suggested."""
        self._cluster, self._table, self._pods = cluster, cluster.table, max(pods, 1)
        self.shunned = shunned
        self._welcome, self._unsuggested = self._table.matching(()), self._table.matching(())
        self._welcome[[self._table.rows[node] for node in shunned if node in self._table.rows]] = False

    def best(self, pod: Pod, feasible: Mask, pack: bool) -> list[str]:
        """Equally good nodes, or none if no node is feasible."""
        table, cluster = self._table, self._cluster
        if not feasible.any():
            return []
        if (node := cluster.nominated_node(pod)) in table.rows and feasible[table.rows[node]]:
            return [node]
        rows = np.flatnonzero(feasible)
        for scores in self._scores(pod, feasible, pack):
            score = scores[rows]
            rows = rows[score >= score.max()]
        load = self._load(pod, rows) * (-1 if pack else 1)
        first = rows[load.argmin()]
        for key in _topology_keys(pod, cluster, pack) - {HOSTNAME}:
            codes = table.domains(key).codes
            is_beside_first = codes[rows] == codes[first]
            load, rows = load[is_beside_first], rows[is_beside_first]
        most = 1 if pack else min(max(len(rows) // self._pods, 1), _MOST_SUGGESTED)
        rows = rows[np.argsort(load, kind="stable")[:most]]
        self._unsuggested[rows] = pack
        return [table.names[row] for row in rows]

    def _scores(self, pod: Pod, feasible: Mask, pack: bool) -> Iterator[Numbers | Mask]:
        """Each decides among the nodes that those before it found equal."""
        cluster, table = self._cluster, self._table
        yield self._welcome
        for wish in rules.with_its_group(pod, pod.metadata.annotations.preferred_topology, cluster):
            yield table.matching([wish])
        yield _wished(pod, feasible, cluster)
        if _spreads_by_default(pod, pack):
            yield -_crowding_by_default(pod, cluster)
        if GPU not in cluster.demands[pod.uid]:
            yield table.size(GPU) < 1
        yield self._unsuggested

    def _load(self, pod: Pod, rows: Counts) -> Numbers:
        table = self._table
        resources = [GPU] if GPU in self._cluster.demands[pod.uid] else ["cpu", "memory"]
        shares = [table.used(name)[rows] / np.maximum(table.size(name)[rows], 1) for name in resources]
        return np.asarray(np.add.reduce(shares))


def _wished(pod: Pod, feasible: Mask, cluster: ClusterCache) -> Numbers:
    table = cluster.table
    total = np.zeros(len(table.names))
    if len(sets := rules.taint_sets(cluster, SOFT_TAINTS)) > 1:
        taints = np.zeros_like(total)
        for value, example in sets.items():
            count = (
                sum(not tolerated([each], pod.spec.tolerations) for each in example.taints[SOFT_TAINTS])
                if example
                else 0
            )
            taints += count * table.matching([Expression(SOFT_TAINTS, "In", (value,))])
        total -= _TAINT_WEIGHT * taints / max(taints[feasible].max(), 1)
    if preferred := [term for term in pod.spec.affinity.node_affinity.preferred if expressions_of(term.preference)]:
        weights = np.sum([term.weight * table.matching(expressions_of(term.preference)) for term in preferred], axis=0)
        total += _AFFINITY_WEIGHT * weights / max(weights[feasible].max(), 1)
    if attractions := list(_attractions(pod, cluster)):
        weights = np.sum(attractions, axis=0)
        total += _AFFINITY_WEIGHT * weights / max(np.ptp(weights[feasible]), 1)
    if any(not spread.hard for spread in pod.spec.topology_spread_constraints):
        total += _SPREAD_WEIGHT * _evenness(pod, feasible, cluster)
    return total


def _attractions(pod: Pod, cluster: ClusterCache) -> Iterator[Numbers]:
    """A term counts once for each pod in the domain: the pod's own terms, and those of running pods about it."""
    table = cluster.table
    for term, weight in preferred_terms(pod):
        yield weight * table.around(term.topology_key, rules.meant([term], pod, cluster))
    for held in _terms_about(pod, cluster):
        if held.weight != FORBIDDING:
            counts = np.zeros(len(table.names), np.intp)
            for node in held.nodes.keys() & table.rows.keys():
                counts[table.rows[node]] = held.nodes[node]
            yield held.weight * table.around(held.term.topology_key, counts)


def _evenness(pod: Pod, feasible: Mask, cluster: ClusterCache) -> Numbers:
    """From 0 to 1. A node without one of the labels gets 0."""
    table, soft = cluster.table, [spread for spread in pod.spec.topology_spread_constraints if not spread.hard]
    scored = feasible & table.matching(Expression(spread.topology_key, "Exists") for spread in soft)
    crowding = np.zeros(len(table.names))
    if not scored.any():
        return crowding
    for spread in soft:
        key, tally = spread.topology_key, rules.spread_counts(spread, pod, cluster)
        domains = np.count_nonzero(table.by_domain(key, scored))
        crowding += table.around(key, tally) * math.log(domains + 2) + spread.max_skew - 1
    least, most = crowding[scored].min(), crowding[scored].max()
    return np.where(scored, (most + least - crowding) / most if most else 1.0, 0.0)


def _spreads_by_default(pod: Pod, pack: bool) -> bool:
    return pod.is_replica and not pack and not pod.spec.topology_spread_constraints


def _crowding_by_default(pod: Pod, cluster: ClusterCache) -> Numbers:
    """The replicas of the same controller on each node, and in its zone."""
    table, owner = cluster.table, pod.controller
    shared = {key: value for key, value in pod.metadata.labels.items() if key == "pod-template-hash"}
    replicas = table.tally(
        owner,
        Selector(shared),
        lambda other: (
            other.controller == owner
            and shared.items() <= other.metadata.labels.items()
            and not other.metadata.deletion_timestamp
        ),
        cluster.find(IN_NAMESPACE, pod.metadata.namespace),
    )
    zones = len(table.domains(ZONE).code_of)
    return table.around(ZONE, replicas) * math.log(zones + 2) + replicas * math.log(len(table.names) + 2)


def _terms_about(pod: Pod, cluster: ClusterCache) -> list[HeldTerm]:
    terms = cluster.terms_about(pod.metadata.namespace)
    return [held for held in terms if means(held.term, held.holder, pod, cluster.namespaces)]


def _topology_keys(pod: Pod, cluster: ClusterCache, pack: bool) -> set[str]:
    """The labels by which this pod's place matters to the next."""
    affinity = pod.spec.affinity
    terms = [*affinity.pod_affinity.required, *affinity.pod_anti_affinity.required]
    terms += [term for term, _ in preferred_terms(pod)]
    keys = {each.topology_key for each in terms} | {each.topology_key for each in pod.spec.topology_spread_constraints}
    keys.update(label_keys(pod.metadata.annotations.required_topology))
    return keys | {ZONE} if _spreads_by_default(pod, pack) else keys
