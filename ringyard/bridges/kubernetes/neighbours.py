"""Rules that depend on where other pods are, whoever placed them, as conditions on nodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ringyard.bridges.kubernetes.cluster import (
    BOUND,
    EVERYWHERE,
    IN_NAMESPACE,
    REPELLING,
    WITH_CLAIMS,
    WITH_PORTS,
    Cluster,
)
from ringyard.bridges.kubernetes.demand import host_ports, ports_clash
from ringyard.bridges.kubernetes.matching import NODE_NAME, holds, means, selects, stays_in_namespace
from ringyard.bridges.kubernetes.objects import Expression, Pod, PodTerm, Spread
from ringyard.bridges.kubernetes.storage import Attachment


def free_ports(pod: Pod, cluster: Cluster) -> Iterator[Expression]:
    if host_ports(pod):
        rivals = [other for other in cluster.find(WITH_PORTS) if other.uid != pod.uid and ports_clash(pod, other)]
        yield Expression(NODE_NAME, "NotIn", _domains(rivals, NODE_NAME, cluster))


def unshared(pod: Pod, cluster: Cluster) -> Iterator[Expression]:
    """No node will do while another pod has a claim that is for one pod at a time."""
    storage = cluster.storage
    for claim in storage.claims_of(pod):
        if "ReadWriteOncePod" in claim.spec.access_modes and any(
            other.uid != pod.uid and claim in storage.claims_of(other) for other in cluster.find(WITH_CLAIMS)
        ):
            yield Expression(NODE_NAME, "In", ())


def attachable(pod: Pod, cluster: Cluster) -> Iterator[Expression]:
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


def away(pod: Pod, terms: Iterable[PodTerm], cluster: Cluster) -> Iterator[Expression]:
    for term in terms:
        yield Expression(term.topology_key, "NotIn", _domains(_meant(term, pod, cluster), term.topology_key, cluster))


def beside(pod: Pod, term: PodTerm, cluster: Cluster) -> Iterator[Expression]:
    yield Expression(term.topology_key, "In", _domains(_meant(term, pod, cluster), term.topology_key, cluster))


def unwelcome(pod: Pod, cluster: Cluster) -> Iterator[Expression]:
    """Anti-affinity binds both ways: a pod that runs keeps newcomers off."""
    by_key: defaultdict[str, list[Pod]] = defaultdict(list)
    for scope in (pod.metadata.namespace, EVERYWHERE):
        for other in cluster.find(REPELLING, scope):
            for term in other.spec.affinity.pod_anti_affinity.required:
                if other.uid != pod.uid and means(term, other, pod, cluster.namespaces):
                    by_key[term.topology_key].append(other)
    for key in sorted(by_key):
        yield Expression(key, "NotIn", _domains(by_key[key], key, cluster))


def near(pod: Pod, cluster: Cluster, siblings: Sequence[Pod]) -> Iterator[Expression]:
    """The first of a set of pods that want each other may go anywhere."""
    found = anchors(pod, cluster)
    terms = pod.spec.affinity.pod_affinity.required
    is_first = terms and not found and any(attracts(each, pod, cluster) for each in (pod, *siblings))
    for key in (term.topology_key for term in terms):
        yield Expression(key, "Exists") if is_first else Expression(key, "In", _domains(found, key, cluster))


def anchors(pod: Pod, cluster: Cluster) -> list[Pod]:
    terms = pod.spec.affinity.pod_affinity.required
    return [other for other in _meant(terms[0], pod, cluster) if attracts(other, pod, cluster)] if terms else []


def attracts(other: Pod, pod: Pod, cluster: Cluster) -> bool:
    """As in kube-scheduler, one pod has to meet all the terms."""
    return all(means(term, pod, other, cluster.namespaces) for term in pod.spec.affinity.pod_affinity.required)


def level(spread: Spread, pod: Pod, cluster: Cluster, chosen: Sequence[Expression], taints: Expression) -> Expression:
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


def _meant(term: PodTerm, pod: Pod, cluster: Cluster) -> list[Pod]:
    pods = cluster.find(IN_NAMESPACE, pod.metadata.namespace) if stays_in_namespace(term) else cluster.find(BOUND)
    return [other for other in pods if other.uid != pod.uid and means(term, pod, other, cluster.namespaces)]


def _domains(pods: Iterable[Pod], key: str, cluster: Cluster) -> tuple[str, ...]:
    machines = filter(None, (cluster.machines.get(pod.spec.node_name) for pod in pods))
    return tuple(sorted({machine.labels[key] for machine in machines if key in machine.labels}))
