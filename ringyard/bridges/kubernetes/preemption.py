"""The choice of pods to evict for pods of higher priority. No I/O.

It follows kube-scheduler, but never exceeds a disruption budget, and counts pods that are leaving as gone.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

import numpy as np

from ringyard.bridges.hosts import Amounts, add
from ringyard.bridges.kubernetes import rules
from ringyard.bridges.kubernetes.cluster import ON_NODE, ClusterCache
from ringyard.bridges.kubernetes.nodes import selects
from ringyard.bridges.kubernetes.objects import DisruptionBudget, Pod

_CANDIDATES = 100
"""Nodes that are compared, as in kube-scheduler."""


class Nomination(NamedTuple):
    pod: Pod
    node: str
    victims: list[Pod]


def may_preempt(pod: Pod, cluster: ClusterCache) -> bool:
    lower = any(count and priority < pod.spec.priority for priority, count in cluster.priorities.items())
    return lower and pod.spec.preemption_policy != "Never" and not rules.unsupported(pod, cluster)


def nominate(pods: Sequence[Pod], cluster: ClusterCache, barred: Collection[str]) -> list[Nomination]:
    """A node for each pod, with the pods to evict there. None at all if some pod gets no node, or all fit as it is."""
    nominations, needs_room = [], False
    spent = Counter(budget.key for uid in cluster.evicted for budget in _charged(cluster.running(uid), cluster))
    with cluster.trial(), ExitStack() as gone:
        for pod in pods:
            fitting = (cluster.table.names[row] for row in np.flatnonzero(rules.feasible(pod, cluster)))
            if node := next((name for name in fitting if name not in barred), None):
                best: Nomination | None = Nomination(pod, node, [])
            else:
                best = min(islice(_candidates(pod, cluster, barred, spent), _CANDIDATES), key=_harm, default=None)
                needs_room = True
            if best is None:
                return []
            spent.update(budget.key for victim in best.victims for budget in _charged(victim, cluster))
            leaving = [other for other in _lower(pod, best.node, cluster) if cluster.is_leaving(other)]
            gone.enter_context(cluster.without([*leaving, *best.victims]))
            cluster.assume(pod, best.node)
            nominations.append(best)
    return nominations if needs_room else []


def _harm(nomination: Nomination) -> tuple[int, int, int, bool]:
    """The highest priority among the victims, then the sum with each counted above 0, then their number."""
    priorities = [victim.spec.priority + 2**31 + 1 for victim in nomination.victims]
    moves = nomination.node != nomination.pod.status.nominated_node_name
    return max(priorities, default=0), sum(priorities), len(priorities), moves


def _lower(pod: Pod, node: str, cluster: ClusterCache) -> list[Pod]:
    """A pod in somebody's request frees nothing by leaving, since that request keeps its room."""
    others = cluster.find(ON_NODE, node)
    return [each for each in others if each.spec.priority < pod.spec.priority and not each.metadata.annotations.request]


def _candidates(pod: Pod, cluster: ClusterCache, barred: Collection[str], spent: Counter[str]) -> Iterator[Nomination]:
    table, demand = cluster.table, cluster.demands[pod.uid]
    possible = rules.allowed(rules.fixed_rules(pod, cluster), cluster)
    for resource, amount in demand.items():
        possible &= table.size(resource) >= float(amount)
    # Where only room is lacking, sums settle what the whole check would.
    only_room = rules.allowed(rules.hard_rules(pod, cluster), cluster)
    only_room &= not pod.spec.affinity.pod_affinity.required
    nominated = cluster.nominated_node(pod)
    for row in sorted(np.flatnonzero(possible).tolist(), key=lambda row: table.names[row] != nominated):
        node = table.names[row]
        if node not in barred and (victims := _victims(pod, node, cluster, spent, only_room[row])) is not None:
            yield Nomination(pod, node, victims)


def _victims(pod: Pod, node: str, cluster: ClusterCache, spent: Counter[str], only_room: bool) -> list[Pod] | None:
    """Remove all of lower priority, then spare as many as possible: first those that a budget protects."""

    def fits_without(gone: list[Pod]) -> bool:
        freed: Amounts = {}
        for each in gone:
            add(freed, cluster.demands[each.uid], -1)
        if rules.lacking(cluster.demands[pod.uid], node, cluster, freed):
            return False
        if only_room:
            return True
        with cluster.without(gone):
            return rules.veto(pod, node, cluster) is None

    lower = _lower(pod, node, cluster)
    if not lower or not fits_without(lower):
        return None
    leaving = [each for each in lower if cluster.is_leaving(each)]
    victims = sorted((each for each in lower if not cluster.is_leaving(each)), key=_importance)
    protected = _over_budget(victims[::-1], cluster, spent)
    for spared in sorted(victims, key=lambda each: each.uid not in protected):
        if fits_without([*leaving, *(others := [each for each in victims if each is not spared])]):
            victims = others
    return None if _over_budget(victims, cluster, spent) else victims


def _importance(pod: Pod) -> tuple[int, str, str]:
    """The most important first: by priority, then by how long it has run."""
    return -pod.spec.priority, pod.status.start_time or "9", pod.uid


def _over_budget(victims: list[Pod], cluster: ClusterCache, spent: Counter[str]) -> set[str]:
    """Those whose eviction, in this order, the API server would refuse."""
    spent, refused = spent.copy(), set()
    for victim in victims:
        budgets = _charged(victim, cluster)
        spent.update(budget.key for budget in budgets)
        if len(budgets) > 1 or any(spent[budget.key] > budget.status.disruptions_allowed for budget in budgets):
            refused.add(victim.uid)
    return refused


def _charged(pod: Pod | None, cluster: ClusterCache) -> list[DisruptionBudget]:
    """The budgets that its eviction would draw on. One that is not ready may go freely while they are met."""
    if pod is None or pod.metadata.deletion_timestamp or pod.status.phase == "Pending":
        return []
    is_ready = any((each.type, each.status) == ("Ready", "True") for each in pod.status.conditions)
    return [
        budget
        for budget in cluster.budgets.values()
        if budget.metadata.namespace == pod.metadata.namespace
        and selects(budget.spec.selector, pod.metadata.labels)
        and (is_ready or not _spares_unready(budget))
    ]


def _spares_unready(budget: DisruptionBudget) -> bool:
    is_met = budget.status.current_healthy >= budget.status.desired_healthy > 0
    return is_met or budget.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"
