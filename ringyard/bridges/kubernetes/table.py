"""The nodes as columns, so that a rule judges all of them at once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringyard.bridges.hosts import Amounts
from ringyard.bridges.kubernetes.nodes import AnyOf, Machine, NodeCondition, holds
from ringyard.bridges.kubernetes.objects import Pod, Selector

Mask = NDArray[np.bool_]
Counts = NDArray[np.intp]
Numbers = NDArray[np.float64]

_MOST_TALLIES = 1000
_MOST_MASKS = 256
_ROUNDING = 1e-6


class Domains(NamedTuple):
    """The values of one label. Code 0 stands for a node without it."""

    values: list[str]
    code_of: dict[str, int]
    codes: Counts


class NodeTable:
    """One row for each node. It is made anew when a node changes, and follows the pods through `count`."""

    def __init__(self, machines: Mapping[str, Machine], in_use: Mapping[str, Amounts]) -> None:
        self.names = sorted(machines)
        self.rows = {name: row for row, name in enumerate(self.names)}
        self._machines, self._in_use = [machines[name] for name in self.names], in_use
        self._domains: dict[str, Domains] = {}
        self._masks: dict[Hashable, Mask] = {}
        self._sizes: dict[str, Numbers] = {}
        self._used: dict[str, Numbers] = {}
        self._tallies: dict[Hashable, Counts] = {}
        self._tallies_by_label: defaultdict[Hashable, list[tuple[Callable[[Pod], bool], Counts]]] = defaultdict(list)

    def domains(self, key: str) -> Domains:
        if key not in self._domains:
            found = [machine.labels.get(key) for machine in self._machines]
            values = sorted({value for value in found if value is not None})
            code_of = {value: code for code, value in enumerate(values, start=1)}
            codes = np.array([0 if value is None else code_of[value] for value in found], np.intp)
            self._domains[key] = Domains(["", *values], code_of, codes)
        return self._domains[key]

    def matching(self, conditions: Iterable[NodeCondition]) -> Mask:
        mask = np.ones(len(self.names), bool)
        for condition in conditions:
            mask &= self._cached(condition, partial(self._holding, condition))
        return mask

    def values_on(self, key: str, nodes: Mask) -> tuple[str, ...]:
        values, _, codes = self.domains(key)
        return tuple(values[code] for code in sorted(set(codes[nodes].tolist())) if code)

    def by_domain(self, key: str, counts: Counts | Mask) -> Numbers:
        """The sum for each value of the label, by its code."""
        values, _, codes = self.domains(key)
        rows = counts.astype(bool).nonzero()[0]  # A selector's pods are on few of the nodes.
        sums = np.bincount(codes[rows], counts[rows], len(values)).astype(float)
        sums[0] = 0
        return sums

    def domains_meeting(self, key: str, conditions: tuple[NodeCondition, ...]) -> Mask:
        """For each value of the label, by its code, whether one of its nodes meets the conditions."""
        return self._cached((key, conditions), lambda: self.by_domain(key, self.matching(conditions)) > 0)

    def around(self, key: str, counts: Counts | Mask) -> Numbers:
        """For each node, the sum over its domain."""
        return self.by_domain(key, counts)[self.domains(key).codes]

    def size(self, resource: str) -> Numbers:
        if resource not in self._sizes:
            self._sizes[resource] = np.array([each.allocatable.get(resource, 0) for each in self._machines], float)
        return self._sizes[resource]

    def used(self, resource: str) -> Numbers:
        if resource not in self._used:
            self._used[resource] = np.array([self._in_use.get(name, {}).get(resource, 0) for name in self.names], float)
        return self._used[resource]

    def with_room(self, demand: Amounts) -> Mask:
        mask = np.ones(len(self.names), bool)
        for resource, amount in demand.items():
            mask &= self.size(resource) - self.used(resource) >= float(amount) - _ROUNDING
        return mask

    def tally(
        self, key: Hashable, selector: Selector | None, counts: Callable[[Pod], bool], pods: Iterable[Pod]
    ) -> Counts:
        """How many of `pods` count on each node, kept up to date under `key`. All that count match `selector`."""
        if key not in self._tallies:
            if len(self._tallies) >= _MOST_TALLIES:
                self.forget_tallies()
            rows = [self.rows[pod.spec.node_name] for pod in pods if pod.spec.node_name in self.rows and counts(pod)]
            self._tallies[key] = np.bincount(np.array(rows, np.intp), minlength=len(self.names))
            label = next(iter(selector.match_labels.items()), None) if selector else None
            self._tallies_by_label[label].append((counts, self._tallies[key]))
        return self._tallies[key]

    def forget_tallies(self) -> None:
        self._tallies.clear()
        self._tallies_by_label.clear()

    def count(self, pod: Pod, sign: int) -> None:
        """Note that a pod has come to its node, or has left it."""
        if (row := self.rows.get(pod.spec.node_name)) is None:
            return
        for resource, column in self._used.items():
            column[row] = self._in_use[pod.spec.node_name].get(resource, 0)
        for label in (None, *pod.metadata.labels.items()):
            for counts, tally in self._tallies_by_label.get(label, ()):
                if counts(pod):
                    tally[row] += sign

    def _cached(self, key: Hashable, compute: Callable[[], Mask]) -> Mask:
        """A mask that depends only on the nodes' labels. Replicas ask for the same ones."""
        if (mask := self._masks.get(key)) is None:
            if len(self._masks) >= _MOST_MASKS:
                self._masks.clear()
            mask = self._masks[key] = compute()
        return mask

    def _holding(self, condition: NodeCondition) -> Mask:
        if isinstance(condition, AnyOf):
            mask = np.zeros(len(self.names), bool)
            for branch in condition.branches:
                mask |= self.matching(branch)
            return mask
        values, code_of, codes = self.domains(condition.key)
        if condition.operator in ("Exists", "DoesNotExist"):
            return codes > 0 if condition.operator == "Exists" else codes < 1
        if condition.operator in ("In", "NotIn"):
            by_code = np.full(len(values), condition.operator == "NotIn")
            by_code[[code_of[value] for value in condition.values if value in code_of]] = condition.operator == "In"
        else:
            by_code = np.array([False, *(holds(condition, {condition.key: value}) for value in values[1:])])
        return by_code[codes]
