"""A pod's scheduling rules, as conditions on nodes.

The same rules become the request's `where` and are checked again just before the binding, since the cluster may
have changed in between, and the API server checks nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ringyard.bridges.kubernetes.cluster import (
    BOUND,
    EVERYWHERE,
    IN_NAMESPACE,
    REPELLING,
    WITH_CLAIMS,
    WITH_PORTS,
    Attachment,
    ClusterCache,
    claim_names,
    is_in_zones,
    zones_of,
)
from ringyard.bridges.kubernetes.nodes import (
    NO_TAINTS,
    NODE_NAME,
    SOFT_TAINTS,
    TAINTS,
    Machine,
    any_term_holds,
    expressions_of,
    holds,
    host_ports,
    means,
    on_names,
    ports_clash,
    selects,
    stays_in_namespace,
    tolerated,
)
from ringyard.bridges.kubernetes.objects import Expression, NodeTerms, Pod, PodTerm, Spread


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
        yield Expression(term.topology_key, "NotIn", _domains(_meant(term, pod, cluster), term.topology_key, cluster))


def beside(pod: Pod, term: PodTerm, cluster: ClusterCache) -> Iterator[Expression]:
    yield Expression(term.topology_key, "In", _domains(_meant(term, pod, cluster), term.topology_key, cluster))


def unwelcome(pod: Pod, cluster: ClusterCache) -> Iterator[Expression]:
    """Anti-affinity binds both ways: a pod that runs keeps newcomers off."""
    by_key: defaultdict[str, list[Pod]] = defaultdict(list)
    for scope in (pod.metadata.namespace, EVERYWHERE):
        for other in cluster.find(REPELLING, scope):
            for term in other.spec.affinity.pod_anti_affinity.required:
                if other.uid != pod.uid and means(term, other, pod, cluster.namespaces):
                    by_key[term.topology_key].append(other)
    for key in sorted(by_key):
        yield Expression(key, "NotIn", _domains(by_key[key], key, cluster))


def near(pod: Pod, cluster: ClusterCache, siblings: Sequence[Pod]) -> Iterator[Expression]:
    """The first of a set of pods that want each other may go anywhere."""
    found = anchors(pod, cluster)
    terms = pod.spec.affinity.pod_affinity.required
    is_first = terms and not found and any(attracts(each, pod, cluster) for each in (pod, *siblings))
    for key in (term.topology_key for term in terms):
        yield Expression(key, "Exists") if is_first else Expression(key, "In", _domains(found, key, cluster))


def anchors(pod: Pod, cluster: ClusterCache) -> list[Pod]:
    terms = pod.spec.affinity.pod_affinity.required
    return [other for other in _meant(terms[0], pod, cluster) if attracts(other, pod, cluster)] if terms else []


def attracts(other: Pod, pod: Pod, cluster: ClusterCache) -> bool:
    """As in kube-scheduler, one pod has to meet all the terms."""
    return all(means(term, pod, other, cluster.namespaces) for term in pod.spec.affinity.pod_affinity.required)


def level(
    spread: Spread, pod: Pod, cluster: ClusterCache, chosen: Sequence[Expression], taints: Expression
) -> Expression:
    """Keep off the domains where one more pod would break the skew."""
    alike = [each for each in pod.spec.topology_spread_constraints if each.hard == spread.hard]
    eligible = [Expression(each.topology_key, "Exists") for each in alike]
    if spread.node_affinity_policy != "Ignore":
        eligible += chosen
    if spread.node_taints_policy == "Honor":
        eligible.append(taints)

    def domains_by_node() -> dict[str, str]:
        machines = (each for each in cluster.machines.values() if all(holds(rule, each.labels) for rule in eligible))
        return {each.name: each.labels[spread.topology_key] for each in machines}

    domain_of = cluster.derived((spread.topology_key, *eligible), domains_by_node)
    tally = dict.fromkeys(domain_of.values(), 0)
    for other in cluster.find(IN_NAMESPACE, pod.metadata.namespace):
        stays = other.uid != pod.uid and not other.metadata.deletion_timestamp
        if stays and other.spec.node_name in domain_of and counts(spread, pod, other):
            tally[domain_of[other.spec.node_name]] += 1
    least = min(tally.values()) if len(tally) >= max(spread.min_domains, 1) else 0
    most = least + spread.max_skew - counts(spread, pod, pod)
    full = sorted(domain for domain, count in tally.items() if count > most)
    if len(full) * 2 > len(tally):
        return Expression(spread.topology_key, "In", tuple(sorted(tally.keys() - full)))
    return Expression(spread.topology_key, "NotIn", tuple(full))


def counts(spread: Spread, pod: Pod, other: Pod) -> bool:
    mine, theirs = pod.metadata.labels, other.metadata.labels
    same_keys = all(theirs.get(key) == mine[key] for key in spread.match_label_keys if key in mine)
    return same_keys and selects(spread.label_selector, theirs)


def _meant(term: PodTerm, pod: Pod, cluster: ClusterCache) -> list[Pod]:
    pods = cluster.find(IN_NAMESPACE, pod.metadata.namespace) if stays_in_namespace(term) else cluster.find(BOUND)
    return [other for other in pods if other.uid != pod.uid and means(term, pod, other, cluster.namespaces)]


def _domains(pods: Iterable[Pod], key: str, cluster: ClusterCache) -> tuple[str, ...]:
    machines = filter(None, (cluster.machines.get(pod.spec.node_name) for pod in pods))
    return tuple(sorted({machine.labels[key] for machine in machines if key in machine.labels}))


class NodeRule(NamedTuple):
    cause: str
    expression: Expression


def unsupported(pod: Pod, cluster: ClusterCache) -> str | None:
    """A hard rule that the bridge cannot judge, or not yet."""
    if cause := cluster.storage.why_unusable(pod):
        return cause
    if pod.spec.resource_claims:
        return "Ringyard cannot allocate resourceClaims"
    if pod.spec.workload_ref is not None or pod.spec.scheduling_group is not None:
        return "Ringyard does not read Kubernetes' own pod groups; use the label ringyard/group"
    return None


def hard_rules(pod: Pod, cluster: ClusterCache, siblings: Sequence[Pod] = ()) -> tuple[NodeRule, ...]:
    """`siblings` are placed in the same request, whose constraints see to the rules among them."""
    chosen = list(_node_rules(pod, cluster))
    taints = NodeRule("a taint", _tolerable(pod, cluster, TAINTS))
    rules = [*chosen, taints]
    rules += [NodeRule("a host port in use", each) for each in free_ports(pod, cluster)]
    rules += _volume_rules(pod, cluster) if claim_names(pod) else ()
    rules += [NodeRule("pod affinity", each) for each in near(pod, cluster, siblings)]
    anti_affinity = pod.spec.affinity.pod_anti_affinity.required
    rules += [NodeRule("pod anti-affinity", each) for each in away(pod, anti_affinity, cluster)]
    rules += [NodeRule("another pod's anti-affinity", each) for each in unwelcome(pod, cluster)]
    for spread in pod.spec.topology_spread_constraints:
        if spread.hard:
            rules.append(NodeRule("a missing topology label", Expression(spread.topology_key, "Exists")))
            if not any(counts(spread, pod, sibling) for sibling in siblings):
                within = [rule.expression for rule in chosen]
                rules.append(NodeRule("topology spread", level(spread, pod, cluster, within, taints.expression)))
    return tuple(rules)


def wishes(pod: Pod, cluster: ClusterCache) -> list[Expression]:
    affinity = pod.spec.affinity
    wished = [each for term in affinity.node_affinity.preferred for each in expressions_of(term.preference)]
    if len((welcome := _tolerable(pod, cluster, SOFT_TAINTS)).values) < len(_taint_sets(cluster, SOFT_TAINTS)):
        wished.append(welcome)
    for preferred in affinity.pod_affinity.preferred:
        wished += beside(pod, preferred.pod_affinity_term, cluster)
    wished += away(pod, [each.pod_affinity_term for each in affinity.pod_anti_affinity.preferred], cluster)
    for spread in pod.spec.topology_spread_constraints:
        if not spread.hard:
            within = [rule.expression for rule in _node_rules(pod, cluster)]
            wished.append(level(spread, pod, cluster, within, _tolerable(pod, cluster, TAINTS)))
    return [each for each in wished if each.values or each.operator not in ("In", "NotIn")]


def why_no_node(rules: tuple[NodeRule, ...], cluster: ClusterCache) -> str | None:
    def judge() -> str | None:
        causes: Counter[str] = Counter()
        for machine in cluster.machines.values():
            if (cause := _first_broken(rules, machine)) is None:
                return None
            causes[cause] += 1
        counts = ", ".join(f"{count} by {cause}" for cause, count in causes.most_common())
        return f"every node is ruled out: {counts}" if causes else "the cluster has no nodes"

    return cluster.derived(rules, judge)


def veto(pod: Pod, node: str, cluster: ClusterCache) -> str | None:
    """Why a pod that is assumed on this node must not be bound to it."""
    machine = cluster.machines[node]
    if machine.unschedulable:
        return "a cordon"
    for name in cluster.demands[pod.uid]:
        if cluster.in_use[node][name] > machine.allocatable.get(name, 0):
            return f"too little free {name}"
    return unsupported(pod, cluster) or _first_broken(hard_rules(pod, cluster), machine)


def _first_broken(rules: tuple[NodeRule, ...], machine: Machine) -> str | None:
    return next((rule.cause for rule in rules if not holds(rule.expression, machine.labels)), None)


def _node_rules(pod: Pod, cluster: ClusterCache) -> Iterator[NodeRule]:
    for key, value in sorted(pod.spec.node_selector.items()):
        yield NodeRule("the node selector", Expression(key, "In", (value,)))
    yield from (NodeRule("node affinity", each) for each in _one_of(pod.spec.affinity.node_affinity.required, cluster))


def _volume_rules(pod: Pod, cluster: ClusterCache) -> Iterator[NodeRule]:
    for disk in cluster.storage.disks_of(pod):
        yield from (NodeRule("a volume's node affinity", e) for e in _one_of(disk.spec.node_affinity.required, cluster))
        if zones := zones_of(disk):
            yield NodeRule("a volume's zone", _in_zones(zones, cluster))
    yield from (NodeRule("a ReadWriteOncePod claim in use", each) for each in unshared(pod, cluster))
    yield from (NodeRule("the limit on attached volumes", each) for each in attachable(pod, cluster))


def _in_zones(zones: tuple[tuple[str, str], ...], cluster: ClusterCache) -> Expression:
    machines = cluster.machines.values()
    return cluster.derived(
        zones, lambda: on_names({m.name for m in machines if is_in_zones(m.labels, zones)}, machines)
    )


def _one_of(required: NodeTerms | None, cluster: ClusterCache) -> list[Expression]:
    if required is None:
        return []
    terms, machines = required.node_selector_terms, cluster.machines.values()
    if len(terms) == 1 and (expressions := expressions_of(terms[0])):
        return expressions

    def by_name() -> Expression:  # An expression has no "or".
        return on_names({each.name for each in machines if any_term_holds(terms, each.labels)}, machines)

    return [cluster.derived(required, by_name)]


def _tolerable(pod: Pod, cluster: ClusterCache, key: str) -> Expression:
    sets = _taint_sets(cluster, key).items()
    values = [value for value, example in sets if not example or tolerated(example.taints[key], pod.spec.tolerations)]
    return Expression(key, "In", tuple(sorted(values)))


def _taint_sets(cluster: ClusterCache, key: str) -> dict[str, Machine | None]:
    """A node that has it, for each set."""
    return cluster.derived(
        key, lambda: {NO_TAINTS: None} | {each.labels[key]: each for each in cluster.machines.values()}
    )
