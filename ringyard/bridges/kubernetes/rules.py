"""Which nodes a pod may go to, and which it would like, as conditions on their labels.

The same rules become the request's `where` and are checked again just before the binding, since the cluster may
have changed in between, and the API server checks nothing.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ringyard.bridges.kubernetes import neighbours
from ringyard.bridges.kubernetes.cluster import Cluster
from ringyard.bridges.kubernetes.matching import any_term_holds, expressions_of, holds, tolerated
from ringyard.bridges.kubernetes.nodes import NO_TAINTS, SOFT_TAINTS, TAINTS, Machine, on_names
from ringyard.bridges.kubernetes.objects import Expression, NodeTerms, Pod
from ringyard.bridges.kubernetes.storage import claim_names, is_in_zones, zones_of


class Rule(NamedTuple):
    cause: str
    expression: Expression


def unsupported(pod: Pod, cluster: Cluster) -> str | None:
    """A hard rule that the bridge cannot judge, or not yet."""
    if cause := cluster.storage.why_unusable(pod):
        return cause
    if pod.spec.resource_claims:
        return "Ringyard cannot allocate resourceClaims"
    if pod.spec.workload_ref is not None or pod.spec.scheduling_group is not None:
        return "Ringyard does not read Kubernetes' own pod groups; use the label ringyard/group"
    return None


def hard_rules(pod: Pod, cluster: Cluster, siblings: Sequence[Pod] = ()) -> tuple[Rule, ...]:
    """`siblings` are placed in the same request, whose constraints see to the rules among them."""
    chosen = list(_node_rules(pod, cluster))
    taints = Rule("a taint", _tolerable(pod, cluster, TAINTS))
    rules = [*chosen, taints]
    rules += [Rule("a host port in use", each) for each in neighbours.free_ports(pod, cluster)]
    rules += _volume_rules(pod, cluster) if claim_names(pod) else ()
    rules += [Rule("pod affinity", each) for each in neighbours.near(pod, cluster, siblings)]
    anti_affinity = pod.spec.affinity.pod_anti_affinity.required
    rules += [Rule("pod anti-affinity", each) for each in neighbours.away(pod, anti_affinity, cluster)]
    rules += [Rule("another pod's anti-affinity", each) for each in neighbours.unwelcome(pod, cluster)]
    for spread in pod.spec.topology_spread_constraints:
        if spread.hard:
            rules.append(Rule("a missing topology label", Expression(spread.topology_key, "Exists")))
            if not any(neighbours.counts(spread, pod, sibling) for sibling in siblings):
                within = [rule.expression for rule in chosen]
                rules.append(Rule("topology spread", neighbours.level(spread, pod, cluster, within, taints.expression)))
    return tuple(rules)


def wishes(pod: Pod, cluster: Cluster) -> list[Expression]:
    affinity = pod.spec.affinity
    wished = [each for term in affinity.node_affinity.preferred for each in expressions_of(term.preference)]
    if len((welcome := _tolerable(pod, cluster, SOFT_TAINTS)).values) < len(_taint_sets(cluster, SOFT_TAINTS)):
        wished.append(welcome)
    for preferred in affinity.pod_affinity.preferred:
        wished += neighbours.beside(pod, preferred.pod_affinity_term, cluster)
    wished += neighbours.away(pod, [each.pod_affinity_term for each in affinity.pod_anti_affinity.preferred], cluster)
    for spread in pod.spec.topology_spread_constraints:
        if not spread.hard:
            within = [rule.expression for rule in _node_rules(pod, cluster)]
            wished.append(neighbours.level(spread, pod, cluster, within, _tolerable(pod, cluster, TAINTS)))
    return [each for each in wished if each.values or each.operator not in ("In", "NotIn")]


def why_no_node(rules: tuple[Rule, ...], cluster: Cluster) -> str | None:
    def judge() -> str | None:
        causes: Counter[str] = Counter()
        for machine in cluster.machines.values():
            if (cause := _first_broken(rules, machine)) is None:
                return None
            causes[cause] += 1
        counts = ", ".join(f"{count} by {cause}" for cause, count in causes.most_common())
        return f"every node is ruled out: {counts}" if causes else "the cluster has no nodes"

    return cluster.derived(rules, judge)


def veto(pod: Pod, node: str, cluster: Cluster) -> str | None:
    """Why a pod that is assumed on this node must not be bound to it."""
    machine = cluster.machines[node]
    if machine.unschedulable:
        return "a cordon"
    for name in cluster.demands[pod.uid]:
        if cluster.in_use[node][name] > machine.allocatable.get(name, 0):
            return f"too little free {name}"
    return unsupported(pod, cluster) or _first_broken(hard_rules(pod, cluster), machine)


def _first_broken(rules: tuple[Rule, ...], machine: Machine) -> str | None:
    return next((rule.cause for rule in rules if not holds(rule.expression, machine.labels)), None)


def _node_rules(pod: Pod, cluster: Cluster) -> Iterator[Rule]:
    for key, value in sorted(pod.spec.node_selector.items()):
        yield Rule("the node selector", Expression(key, "In", (value,)))
    yield from (Rule("node affinity", each) for each in _one_of(pod.spec.affinity.node_affinity.required, cluster))


def _volume_rules(pod: Pod, cluster: Cluster) -> Iterator[Rule]:
    for disk in cluster.storage.disks_of(pod):
        yield from (Rule("a volume's node affinity", e) for e in _one_of(disk.spec.node_affinity.required, cluster))
        if zones := zones_of(disk):
            yield Rule("a volume's zone", _in_zones(zones, cluster))
    yield from (Rule("a ReadWriteOncePod claim in use", each) for each in neighbours.unshared(pod, cluster))
    yield from (Rule("the limit on attached volumes", each) for each in neighbours.attachable(pod, cluster))


def _in_zones(zones: tuple[tuple[str, str], ...], cluster: Cluster) -> Expression:
    machines = cluster.machines.values()
    return cluster.derived(
        zones, lambda: on_names({m.name for m in machines if is_in_zones(m.labels, zones)}, machines)
    )


def _one_of(required: NodeTerms | None, cluster: Cluster) -> list[Expression]:
    if required is None:
        return []
    terms, machines = required.node_selector_terms, cluster.machines.values()
    if len(terms) == 1 and (expressions := expressions_of(terms[0])):
        return expressions

    def by_name() -> Expression:  # A `where` has no "or".
        return on_names({each.name for each in machines if any_term_holds(terms, each.labels)}, machines)

    return [cluster.derived(required, by_name)]


def _tolerable(pod: Pod, cluster: Cluster, key: str) -> Expression:
    sets = _taint_sets(cluster, key).items()
    values = [value for value, example in sets if not example or tolerated(example.taints[key], pod.spec.tolerations)]
    return Expression(key, "In", tuple(sorted(values)))


def _taint_sets(cluster: Cluster, key: str) -> dict[str, Machine | None]:
    """A node that has it, for each set."""
    return cluster.derived(
        key, lambda: {NO_TAINTS: None} | {each.labels[key]: each for each in cluster.machines.values()}
    )
