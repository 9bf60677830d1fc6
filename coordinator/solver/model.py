"""The whole problem for CP-SAT. Variables count a member's instances, so identical instances cost nothing extra."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from coordinator.solver.columns import order_by
from coordinator.solver.effort import Effort
from coordinator.solver.interiors import deal, need_of, span_of
from coordinator.solver.model_interiors import HostInterior
from coordinator.solver.model_rules import Placed, add_rule
from coordinator.solver.problem import Pools, Problem
from coordinator.solver.sat import Sat, Sum, Term, Variable, total
from coordinator.solver.shrink import interchangeable, kinds_of
from coordinator.solver.solution import Portion, Solution
from scheduler.table import Counts

STAGE = "cp-sat"

_ORDER_WEIGHT = 2**12


class Model:
    """With `costs`, `objectives` has a sum for each entry of a `Cost`. Without, any solution will do."""

    def __init__(self, problem: Problem, slots: Counts, effort: Effort, *, costs: bool) -> None:
        self.sat = Sat()
        self._problem = problem
        twins = [] if costs else interchangeable(problem, slots)  # An order among them would reject the hint.
        ranking = order_by([-(problem.demand / np.maximum(problem.free.max(axis=0), 1)).sum(axis=1)])
        slots = _triangular(problem, slots, twins, ranking)
        self._placed: Placed = [{} for _ in slots]
        self._interiors: dict[int, HostInterior] = {}
        self._claims: dict[tuple[int, int], dict[int, list[tuple[int, Variable]]]] = defaultdict(dict)
        """By member and shared resource, then by kind of reach: pools, with how many instances use each."""
        hosts = np.flatnonzero(slots.any(axis=0))
        for host in hosts.tolist():
            effort.check()
            self._add_host(host, slots[:, host])
        for placed, count in zip(self._placed, problem.counts.tolist(), strict=True):
            self.sat.model.add(total(variable for variable, _ in placed.values()) == count)
        if problem.pools:
            kinds = kinds_of([problem.pools.reach[hosts].astype(np.int64)], len(hosts))
            self._reach_of = dict(zip(hosts.tolist(), kinds.tolist(), strict=True))
            self._add_pools(problem.pools)
        soft = []
        for rule in problem.rules:
            effort.check()
            if costs or not rule.soft:
                soft.append(add_rule(self.sat, problem, rule, self._placed))
        for group in twins:
            self._order(group.tolist(), ranking.tolist())
        self.objectives = [self._too_wide(), total(soft), *map(self._wish_cost, problem.wishes)] if costs else []

    def hint(self, solution: Solution) -> None:
        self.sat.model.clear_hints()  # type: ignore[no-untyped-call]
        for placed, portion in zip(self._placed, solution.portions, strict=True):
            counts = dict(zip(portion.hosts.tolist(), portion.counts.tolist(), strict=True))
            for host, (variable, _) in placed.items():
                self.sat.model.add_hint(variable, counts.get(host, 0))

    def solution(self) -> Solution:
        problem, portions = self._problem, []
        uses: dict[int, tuple[dict[int, Counts], dict[int, Counts]]] = {}
        for member, placed in enumerate(self._placed):
            taken = {host: count for host, (variable, _) in placed.items() if (count := self.sat.value(variable))}
            hosts, counts = np.array(list(taken)), np.array(list(taken.values()))
            uses.update({host: self._interiors[host].uses() for host in taken.keys() - uses.keys()})
            devices = np.array([uses[host][0][member] for host in taken]) if need_of(problem, member) else None
            cells = np.array([uses[host][1][member] for host in taken]) if span_of(problem, member) else None
            picks = deal(problem, member, hosts, counts, devices, cells)
            portions.append(Portion(hosts, counts, *picks, self._pools_of(member, np.repeat(hosts, counts).tolist())))
        return Solution.of(problem, portions, STAGE)

    def _add_host(self, host: int, room: Counts) -> None:
        members = np.flatnonzero(room)
        here = {}
        for member, most in zip(members.tolist(), room[members].tolist(), strict=True):
            here[member] = self._placed[member][host] = self.sat.count(most), most
        demands = self._problem.demand[members].T.tolist()
        for amounts, free in zip(demands, self._problem.free[host].tolist(), strict=True):
            self.sat.within([(amount, *each) for amount, each in zip(amounts, here.values(), strict=True)], free)
        self._interiors[host] = HostInterior(self.sat, self._problem, host, here)

    def _add_pools(self, pools: Pools) -> None:
        terms: dict[tuple[int, int], list[Term]] = defaultdict(list)
        for member, shared in np.argwhere(pools.demand).tolist():
            amount, count = int(pools.demand[member, shared]), int(self._problem.counts[member])
            by_reach = defaultdict(list)
            for host in self._placed[member]:
                by_reach[self._reach_of[host]].append(host)
            for reach, hosts in by_reach.items():
                usable = np.flatnonzero(pools.reach[hosts[0]] & (pools.free[:, shared] >= amount)).tolist()
                claims = self._claims[member, shared][reach] = [(pool, self.sat.count(count)) for pool in usable]
                instances = total(self._placed[member][host][0] for host in hosts)
                self.sat.model.add(total(claim for _, claim in claims) == instances)
                for pool, claim in claims:
                    terms[pool, shared].append((amount, claim, count))
        for (pool, shared), each in terms.items():
            self.sat.within(each, int(pools.free[pool, shared]))

    def _pools_of(self, member: int, hosts: Sequence[int]) -> Counts | None:
        columns = []
        for shared in np.flatnonzero(self._problem.pools.demand[member]).tolist() if self._problem.pools else ():
            left = {
                reach: [pool for pool, claim in claims for _ in range(self.sat.value(claim))]
                for reach, claims in self._claims[member, shared].items()
            }
            columns.append([left[self._reach_of[host]].pop() for host in hosts])
        return np.array(columns).T if columns else None

    def _order(self, twins: Sequence[int], ranking: Sequence[int]) -> None:
        """Interchangeable hosts hold their instances in falling dictionary order, as to the first few members."""
        weights: dict[int, int] = {}
        span = 1
        for member in (member for member in ranking if twins[0] in self._placed[member]):
            radix = self._placed[member][twins[0]][1] + 1
            if weights and span * radix > _ORDER_WEIGHT:
                break
            weights = {each: weight * radix for each, weight in weights.items()} | {member: 1}
            span *= radix
        keys = [
            total(
                weight * self._placed[each][host][0] for each, weight in weights.items() if host in self._placed[each]
            )
            for host in twins
        ]
        for key, following in pairwise(keys):
            self.sat.model.add(key >= following)

    def _too_wide(self) -> Sum:
        most_hosts = self._problem.most_hosts
        if most_hosts >= min(len(self._interiors), self._problem.counts.sum()):
            return total([])
        used = {host: self.sat.count(1) for host in self._interiors}
        for placed in self._placed:
            for host, (variable, most) in placed.items():
                self.sat.model.add(variable <= most * used[host])
        too_wide = self.sat.count(1)
        self.sat.model.add(total(used.values()) <= most_hosts + len(used) * too_wide)
        return too_wide

    def _wish_cost(self, wish: Counts) -> Sum:
        variables = [variable for placed in self._placed for variable, _ in placed.values()]
        costs = [cost for member, placed in enumerate(self._placed) for cost in wish[list(placed), member].tolist()]
        return Sum.weighted_sum(variables, costs)


def _triangular(problem: Problem, slots: Counts, twins: Sequence[Counts], ranking: Counts) -> Counts:
    """In dictionary order, the first n instances lie on the first n of any interchangeable hosts."""
    slots = slots.copy()
    for group in twins:
        reach = np.cumsum((problem.counts * (slots[:, group[0]] > 0))[ranking])
        slots[np.ix_(ranking, group)] *= np.arange(len(group)) < reach[:, None]
    return slots
