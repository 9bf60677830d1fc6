"""A pod's scheduling rules, as conditions on nodes.

The same rules become the request's `where` and are checked again just before the binding, since the cluster may
have changed in between, and the API server checks nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from ringyard.bridges.hosts import Amounts, add
from ringyard.bridges.kubernetes.cluster import (
    BOUND,
    FORBIDDING,
    IN_GROUP,
    IN_NAMESPACE,
    WITH_CLAIMS,
    WITH_PORTS,
    ClusterCache,
)
from ringyard.bridges.kubernetes.nodes import (
    CORDON,
    NO_TAINTS,
    NODE_NAME,
    TAINTS,
    Machine,
    NodeCondition,
    conditions_of,
    holds,
    host_ports,
    means,
    on_names,
    ports_clash,
    selects,
    stays_in_namespace,
    tolerated,
)
from ringyard.bridges.kubernetes.objects import Expression, Pod, PodTerm, Spread, label_keys
from ringyard.bridges.kubernetes.table import Counts, Mask
from ringyard.bridges.kubernetes.volumes import Attachment, claim_names, is_in_zones, zones_of

CORDONED = "a cordon"
_MOST_EXCLUDED = 500
"""Up to here a rule lists the domains that it rules out, which stays true when nodes join."""


class NodeRule(NamedTuple):
    cause: str
    expression: NodeCondition


def free_ports(pod: Pod, cluster: ClusterCache) -> Iterator[Expression]:
    if host_ports(pod):
        rivals = [other for other in cluster.find(WITH_PORTS) if other.uid != pod.uid and ports_clash(pod, other)]
        yield Expression(NODE_NAME, "NotIn", _domains(rivals, NODE_NAME, cluster))


def unshared(pod: Pod, cluster: ClusterCache) -> Iterator[Expression]:
    """No node will do while another pod has a claim that is for one pod at a time."""
    storage = cluster.storage
    for claim in storage.claims_of(pod):
        if "ReadWriteOncePod" in claim.spec.access_modes and any(
            other.uid != pod.uid and claim in storage.claims_of(other) for other in cluster.find(WITH_CLAIMS)
        ):
            yield Expression(NODE_NAME, "In", ())


def attachable(pod: Pod, cluster: ClusterCache) -> Iterator[Expression]:
    """A volume counts once on a node, however many pods there use it."""
    if not (wanted := cluster.storage.attachments_of(pod)):
        return
    attached: defaultdict[str, set[Attachment]] = defaultdict(set)
    for other in cluster.find(WITH_CLAIMS):
        if other.uid != pod.uid:
            attached[other.spec.node_name] |= cluster.storage.attachments_of(other)
    full = set()
    for driver in {each.driver for each in wanted}:
        for node, most in cluster.storage.limits(driver):
            new = sum(each.driver == driver for each in wanted - attached[node])
            if new and new + sum(each.driver == driver for each in attached[node]) > most:
                full.add(node)
    yield Expression(NODE_NAME, "NotIn", tuple(sorted(full)))


def away(pod: Pod, terms: Iterable[PodTerm], cluster: ClusterCache) -> Iterator[Expression]:
    for term in terms:
        taken = cluster.table.values_on(term.topology_key, meant([term], pod, cluster) > 0)
        yield Expression(term.topology_key, "NotIn", taken)


def unwelcome(pod: Pod, cluster: ClusterCache) -> Iterator[Expression]:
    """Anti-affinity binds both ways: a pod that runs keeps newcomers off."""
    by_key: defaultdict[str, set[str]] = defaultdict(set)
    for term, weight, holder, nodes in cluster.terms_about(pod.metadata.namespace):
        if weight == FORBIDDING and means(term, holder, pod, cluster.namespaces):
            by_key[term.topology_key].update(nodes)
    for key in sorted(by_key):
        yield Expression(key, "NotIn", _values(by_key[key], key, cluster))


def near(pod: Pod, cluster: ClusterCache, siblings: Sequence[Pod]) -> Iterator[Expression]:
    """The first of a set of pods that want each other may go anywhere."""
    if not (terms := pod.spec.affinity.pod_affinity.required):
        return
    found = meant(terms, pod, cluster) > 0
    is_first = not found.any() and any(attracts(each, pod, cluster) for each in (pod, *siblings))
    for key in (term.topology_key for term in terms):
        yield Expression(key, "Exists") if is_first else Expression(key, "In", cluster.table.values_on(key, found))


def attracts(other: Pod, pod: Pod, cluster: ClusterCache) -> bool:
    """As in kube-scheduler, one pod has to meet all the terms."""
    return all(means(term, pod, other, cluster.namespaces) for term in pod.spec.affinity.pod_affinity.required)


def meant(terms: Sequence[PodTerm], pod: Pod, cluster: ClusterCache) -> Counts:
    """On each node, how many pods meet all these terms of `pod`."""
    namespace = pod.metadata.namespace
    return cluster.table.tally(
        (namespace, msgspec.json.encode(terms)),
        terms[0].label_selector,
        lambda other: all(means(term, pod, other, cluster.namespaces) for term in terms),
        cluster.find(IN_NAMESPACE, namespace) if stays_in_namespace(terms[0]) else cluster.find(BOUND),
    )


def with_its_group(pod: Pod, keys: str, cluster: ClusterCache) -> Iterator[Expression]:
    """A replacement goes to the domains where the rest of its group runs."""
    if pod.group and keys:
        running = [each for each in cluster.find(IN_GROUP, pod.group) if cluster.running(each.uid)]
        for key in label_keys(keys):
            values = _domains(running, key, cluster)
            yield Expression(key, "In", values) if values else Expression(key, "Exists")


def left_to_nominees(pod: Pod, cluster: ClusterCache) -> Iterator[Expression]:
    """Keep out of the way of pods of no lower priority for which room is being made."""
    promised: defaultdict[str, Amounts] = defaultdict(dict)
    barred = set()
    for other, node in cluster.nominations():
        if other.uid != pod.uid and other.spec.priority >= pod.spec.priority:
            add(promised[node], cluster.demands[other.uid])
            if ports_clash(pod, other):
                barred.add(node)
            for holder, subject in ((pod, other), (other, pod)):
                for term in holder.spec.affinity.pod_anti_affinity.required:
                    if means(term, holder, subject, cluster.namespaces):
                        yield Expression(term.topology_key, "NotIn", _values([node], term.topology_key, cluster))
    barred |= {node for node, more in promised.items() if lacking(cluster.demands[pod.uid], node, cluster, more)}
    if barred:
        yield Expression(NODE_NAME, "NotIn", tuple(sorted(barred)))


def without_evicting(pod: Pod, cluster: ClusterCache) -> Iterator[Expression]:
    """Ringyard lets any higher priority evict preemptible requests, so such a pod needs free room beside them."""
    if pod.spec.preemption_policy == "Never":
        nodes = cluster.with_preemptible_work & cluster.machines.keys()
        if full := sorted(node for node in nodes if lacking(cluster.demands[pod.uid], node, cluster)):
            yield Expression(NODE_NAME, "NotIn", tuple(full))


def _scope(spread: Spread, pod: Pod, cluster: ClusterCache) -> tuple[NodeCondition, ...]:
    """The conditions that a node meets if the constraint is about it."""
    alike = [each for each in pod.spec.topology_spread_constraints if each.hard == spread.hard]
    conditions: list[NodeCondition] = [Expression(each.topology_key, "Exists") for each in alike]
    if spread.node_affinity_policy != "Ignore":
        conditions += (rule.expression for rule in _node_rules(pod))
    if spread.node_taints_policy == "Honor":
        conditions.append(tolerable(pod, cluster, TAINTS))
    return tuple(conditions)


def spread_counts(spread: Spread, pod: Pod, cluster: ClusterCache) -> Counts:
    """The pods that the constraint counts on each node."""
    namespace = pod.metadata.namespace

    def is_counted(other: Pod) -> bool:
        stays = other.metadata.namespace == namespace and not other.metadata.deletion_timestamp
        return stays and counts(spread, pod, other)

    own_values = [(key, pod.metadata.labels.get(key)) for key in spread.match_label_keys]
    key = ("spread", namespace, msgspec.json.encode(spread.label_selector), *own_values)
    tally = cluster.table.tally(key, spread.label_selector, is_counted, cluster.find(IN_NAMESPACE, namespace))
    return tally * cluster.table.matching(_scope(spread, pod, cluster))


def level(spread: Spread, pod: Pod, cluster: ClusterCache) -> Expression:
    """Keep off the domains where one more pod would break the skew."""
    table, key = cluster.table, spread.topology_key
    sums = table.by_domain(key, spread_counts(spread, pod, cluster))
    present = table.domains_meeting(key, _scope(spread, pod, cluster))
    least = sums[present].min() if present.sum() >= max(spread.min_domains, 1) else 0
    full = sums > least + spread.max_skew - counts(spread, pod, pod)
    is_long = full.sum() > max(_MOST_EXCLUDED, present.sum() / 2)
    values, listed = table.domains(key).values, np.flatnonzero(present & ~full if is_long else full).tolist()
    return Expression(key, "In" if is_long else "NotIn", tuple(values[code] for code in listed))


def counts(spread: Spread, pod: Pod, other: Pod) -> bool:
    mine, theirs = pod.metadata.labels, other.metadata.labels
    same_keys = all(theirs.get(key) == mine[key] for key in spread.match_label_keys if key in mine)
    return same_keys and selects(spread.label_selector, theirs)


def _domains(pods: Iterable[Pod], key: str, cluster: ClusterCache) -> tuple[str, ...]:
    return _values((pod.spec.node_name for pod in pods), key, cluster)


def _values(nodes: Iterable[str], key: str, cluster: ClusterCache) -> tuple[str, ...]:
    machines = filter(None, map(cluster.machines.get, nodes))
    return tuple(sorted({machine.labels[key] for machine in machines if key in machine.labels}))


def unsupported(pod: Pod, cluster: ClusterCache) -> str | None:
    """A hard rule that the bridge cannot judge, or not yet."""
    if cause := cluster.storage.why_unusable(pod):
        return cause
    if pod.spec.resource_claims:
        return "Ringyard cannot allocate resourceClaims"
    if pod.spec.workload_ref is not None or pod.spec.scheduling_group is not None:
        return "Ringyard does not read Kubernetes' own pod groups; use the label ringyard/group"
    return None


def fixed_rules(pod: Pod, cluster: ClusterCache) -> list[NodeRule]:
    """The rules that no eviction can help with."""
    rules = list(_node_rules(pod))
    if not tolerated([CORDON], pod.spec.tolerations) and (cordons := _cordons(cluster)):
        rules.append(NodeRule(CORDONED, Expression(TAINTS, "NotIn", cordons)))
    rules.append(NodeRule("a taint", tolerable(pod, cluster, TAINTS)))
    rules += _volume_rules(pod, cluster) if claim_names(pod) else ()
    topology = with_its_group(pod, pod.metadata.annotations.required_topology, cluster)
    return rules + [NodeRule("its group's topology", each) for each in topology]


def hard_rules(pod: Pod, cluster: ClusterCache, siblings: Sequence[Pod] = ()) -> tuple[NodeRule, ...]:
    """For an unbound pod. `siblings` are placed in the same request, which sees to the rules among them."""
    rules = fixed_rules(pod, cluster)
    rules += [NodeRule("a host port in use", each) for each in free_ports(pod, cluster)]
    if claim_names(pod):
        rules += [NodeRule("a ReadWriteOncePod claim in use", each) for each in unshared(pod, cluster)]
        rules += [NodeRule("the limit on attached volumes", each) for each in attachable(pod, cluster)]
    rules += [NodeRule("pod affinity", each) for each in near(pod, cluster, siblings)]
    anti_affinity = pod.spec.affinity.pod_anti_affinity.required
    rules += [NodeRule("pod anti-affinity", each) for each in away(pod, anti_affinity, cluster)]
    rules += [NodeRule("another pod's anti-affinity", each) for each in unwelcome(pod, cluster)]
    for spread in pod.spec.topology_spread_constraints:
        if spread.hard:
            rules.append(NodeRule("a missing topology label", Expression(spread.topology_key, "Exists")))
            if not any(counts(spread, pod, sibling) for sibling in siblings):
                rules.append(NodeRule("topology spread", level(spread, pod, cluster)))
    rules += [NodeRule("a pod that is nominated to it", each) for each in left_to_nominees(pod, cluster)]
    rules += [NodeRule("work that it may not preempt", each) for each in without_evicting(pod, cluster)]
    return tuple(rules)


def allowed(rules: Iterable[NodeRule], cluster: ClusterCache) -> Mask:
    return cluster.table.matching(rule.expression for rule in rules)


def feasible(pod: Pod, cluster: ClusterCache, siblings: Sequence[Pod] = ()) -> Mask:
    """The nodes to which the pod could be bound now."""
    return allowed(hard_rules(pod, cluster, siblings), cluster) & cluster.table.with_room(cluster.demands[pod.uid])


def why_no_node(rules: Sequence[NodeRule], cluster: ClusterCache) -> str | None:
    if allowed(rules, cluster).any():
        return None
    left, causes = cluster.table.matching(()), Counter[str]()
    for rule in rules:
        passing = left & allowed([rule], cluster)
        causes[rule.cause] += int(left.sum() - passing.sum())
        left = passing
    listed = ", ".join(f"{count} by {cause}" for cause, count in causes.most_common() if count)
    return f"every node is ruled out: {listed}" if listed else "the cluster has no nodes"


def lacking(demand: Amounts, node: str, cluster: ClusterCache, more: Amounts | None = None) -> str | None:
    """A resource of which the node has too little free, with `more` in use besides."""
    size, used, more = cluster.machines[node].allocatable, cluster.in_use[node], more or {}
    short = (
        name for name, amount in demand.items() if amount + used.get(name, 0) + more.get(name, 0) > size.get(name, 0)
    )
    return next(short, None)


def veto(pod: Pod, node: str, cluster: ClusterCache) -> str | None:
    """Why a pending pod must not be bound to this node."""
    if resource := lacking(cluster.demands[pod.uid], node, cluster):
        return f"too little free {resource}"
    labels = cluster.machines[node].labels
    broken = (rule.cause for rule in hard_rules(pod, cluster) if not holds(rule.expression, labels))
    return unsupported(pod, cluster) or next(broken, None)


def _node_rules(pod: Pod) -> Iterator[NodeRule]:
    for key, value in sorted(pod.spec.node_selector.items()):
        yield NodeRule("the node selector", Expression(key, "In", (value,)))
    yield from (NodeRule("node affinity", each) for each in conditions_of(pod.spec.affinity.node_affinity.required))


def _volume_rules(pod: Pod, cluster: ClusterCache) -> Iterator[NodeRule]:
    storage, table = cluster.storage, cluster.table
    for disk in storage.disks_of(pod):
        yield from (NodeRule("a volume's node affinity", e) for e in conditions_of(disk.spec.node_affinity.required))
        if zones := zones_of(disk):
            yield NodeRule("a volume's zone", _in_zones(zones, cluster))
    if storage.waits_for_volumes(pod):
        served = set(table.values_on(NODE_NAME, storage.served(pod, table)))
        yield NodeRule("the lack of a volume for a claim", on_names(served, cluster.machines.values()))


def _in_zones(zones: tuple[tuple[str, str], ...], cluster: ClusterCache) -> Expression:
    machines = cluster.machines.values()
    return cluster.derived(
        zones, lambda: on_names({m.name for m in machines if is_in_zones(m.labels, zones)}, machines)
    )


def tolerable(pod: Pod, cluster: ClusterCache, key: str) -> Expression:
    sets = taint_sets(cluster, key).items()
    values = [value for value, example in sets if not example or tolerated(example.taints[key], pod.spec.tolerations)]
    return Expression(key, "In", tuple(sorted(values)))


def taint_sets(cluster: ClusterCache, key: str) -> dict[str, Machine | None]:
    """A node that has it, for each set."""
    return cluster.derived(
        key, lambda: {NO_TAINTS: None} | {each.labels[key]: each for each in cluster.machines.values()}
    )


def _cordons(cluster: ClusterCache) -> tuple[str, ...]:
    """The sets of taints that include a cordon."""
    sets = taint_sets(cluster, TAINTS).items()
    return tuple(sorted(value for value, example in sets if example and CORDON in example.taints[TAINTS]))
