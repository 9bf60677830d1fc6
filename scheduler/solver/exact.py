"""The CP-SAT stage: it finds a solution or proves that there is none, and improves one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from scheduler.model.requests import DeviceNeed
from scheduler.placement.table import Counts
from scheduler.solver.devices import deal, need_of, span_of
from scheduler.solver.problem import NO_VALUE, Cells, Devices, Effort, Impossible, Pools, Problem, Rule
from scheduler.solver.sat import Sat, SatAnswer, Sum, Term, Variable, total
from scheduler.solver.shrink import interchangeable, kinds_of, shortlisted
from scheduler.solver.solution import (
    Cost,
    Portion,
    Solution,
    counted,
    instances_of,
    order_by,
    standing_others,
    stray_cost,
)

_Counter = tuple[Variable, int]
"""A variable and its upper bound."""


class HostDeviceModel:
    """The CP-SAT model of one host's devices and cells: how often each member uses each."""

    def __init__(self, sat: Sat, problem: Problem, host: int, placed: Mapping[int, _Counter]) -> None:
        self._sat = sat
        self._problem = problem
        self._placed = placed
        self._in_cells: dict[int, dict[int, _Counter]] = {}
        self._on_devices: list[tuple[Sequence[int], dict[int, _Counter]]] = []
        """Devices counted as one, with each member's uses of them."""
        if problem.cells:
            self._add_cells(problem.cells, host)
        needs = {member: need for member in placed if (need := need_of(problem, member))}
        if problem.devices and needs:
            self._add_devices(problem.devices, host, needs)

    def uses(self) -> tuple[dict[int, Counts], dict[int, Counts]]:
        """By member, the uses of each device and of each cell in the solution."""
        devices, cells = self._problem.devices, self._problem.cells
        of_devices: dict[int, Counts] = defaultdict(lambda: np.zeros(devices.shares.shape[1] if devices else 0, int))
        of_cells: dict[int, Counts] = defaultdict(lambda: np.zeros(cells.free.shape[1] if cells else 0, int))
        for group, by_member in self._on_devices:
            turn = 0
            for member, (variable, _) in by_member.items():
                for _ in range(self._sat.value(variable)):
                    of_devices[member][group[turn % len(group)]] += 1
                    turn += 1
        for member, by_cell in self._in_cells.items():
            for cell, (variable, _) in by_cell.items():
                of_cells[member][cell] = self._sat.value(variable)
        return of_devices, of_cells

    def _add_cells(self, cells: Cells, host: int) -> None:
        sat = self._sat
        for member, (instances, most) in self._placed.items():
            if span := span_of(self._problem, member):
                usable = np.flatnonzero((cells.ceiling[host] >= cells.parts[member]).all(axis=1)).tolist()
                uses = self._in_cells[member] = {cell: (sat.count(most), most) for cell in usable}
                sat.model.add(total(variable for variable, _ in uses.values()) == span * instances)
                for variable, _ in uses.values() if span > 1 else ():
                    sat.model.add(variable <= instances)
        for (cell, part), free in np.ndenumerate(cells.free[host]):
            users = ((member, uses[cell]) for member, uses in self._in_cells.items() if cell in uses)
            sat.within([(int(cells.parts[member, part]), *counter) for member, counter in users], int(free))

    def _add_devices(self, devices: Devices, host: int, needs: Mapping[int, DeviceNeed]) -> None:
        shares, memory = devices.shares[host].tolist(), devices.memory[host].tolist()
        cells = self._problem.cells
        homes = cells.of_device[host].tolist() if cells and needs.keys() & self._in_cells else [0] * len(shares)
        alike = defaultdict(list)
        for device, kind in enumerate(zip(shares, memory, homes, strict=True)):
            alike[kind].append(device)
        taken: dict[tuple[int, int | None], list[Variable]] = defaultdict(list)
        for (share, free_memory, home), group in alike.items():
            fitting = {
                member: need
                for member, need in needs.items()
                if need.share <= share
                and need.memory <= max(free_memory, 0)
                and (member not in self._in_cells or home in self._in_cells[member])
            }
            for by_member in self._add_alike(group, fitting, share, free_memory) if fitting else ():
                for member, (variable, _) in by_member.items():
                    taken[member, home if member in self._in_cells else None].append(variable)
        for member in needs:
            for cell in self._in_cells.get(member, (None,)):
                instances, each = self._takers(member, cell)
                self._sat.model.add(total(taken[member, cell]) == each * instances)
        for as_one, by_member in self._on_devices:
            for member, (variable, _) in by_member.items():
                instances, each = self._takers(member, homes[as_one[0]])
                if each > len(as_one):
                    self._sat.model.add(variable <= len(as_one) * instances)

    def _takers(self, member: int, cell: int | None) -> tuple[Variable, int]:
        """The instances that take devices in a cell, or anywhere if the member has no span, and how many each."""
        need = need_of(self._problem, member)
        assert need
        if cell is None or member not in self._in_cells:
            return self._placed[member][0], need.count
        return self._in_cells[member][cell][0], need.count // span_of(self._problem, member)

    def _add_alike(
        self, group: Sequence[int], needs: Mapping[int, DeviceNeed], share: int, memory: int
    ) -> list[dict[int, _Counter]]:
        """Devices that hold the same number of uses, whoever's they are, are counted as one. Others are ordered."""
        sat = self._sat
        holds = {
            member: min(share // need.share, memory // need.memory if need.memory else share)
            for member, need in needs.items()
        }
        pieces = {(need.share, need.memory) for need in needs.values()}
        if len(pieces) == 1 or all(2 * piece > share for piece, _ in pieces):
            most = len(group) * max(holds.values())
            uses = {member: (sat.count(most), most) for member in needs}
            sat.within([(1, *counter) for counter in uses.values()], most)
            self._on_devices.append((group, uses))
            return [uses]
        each_device = [{member: (sat.count(most), most) for member, most in holds.items()} for _ in group]
        for device, uses in zip(group, each_device, strict=True):
            sat.within([(needs[member].share, *counter) for member, counter in uses.items()], share)
            sat.within([(needs[member].memory, *counter) for member, counter in uses.items()], memory)
            self._on_devices.append(([device], uses))
        largest = max(needs, key=lambda member: needs[member].share)
        for uses, following in pairwise(each_device):
            sat.model.add(uses[largest][0] >= following[largest][0])
        return each_device


Placed = list[dict[int, tuple[Variable, int]]]
"""By member and host: the instances there, and the most that there can be."""

_New = dict[int, tuple[Sum, int]]
"""The same by value, for the values that can get any."""


def add_rule(sat: Sat, problem: Problem, rule: Rule, placed: Placed) -> Sum:
    """Returns a soft rule's cost: never below the true one, and equal to it when minimised."""
    new, others = (_by_value(problem, rule, members, placed) for members in (rule.members, rule.others))
    strays = [side.pop(NO_VALUE)[0] for side in (new, others) if NO_VALUE in side]
    if rule.kind == "apart":
        cost = _apart(sat, rule, new)
    elif rule.kind == "between":
        cost = _between(sat, rule, new, others)
    elif rule.kind == "segments":
        cost = total(_segments(sat, problem, rule, member, placed) for member in rule.members)
    elif rule.kind == "together":
        cost = _together(sat, rule, new, instances_of(problem, rule.members))
    else:
        cost = _spread(sat, rule, new)
    return cost + total(strays) * stray_cost(problem, rule)


def _by_value(problem: Problem, rule: Rule, members: Sequence[int], placed: Placed) -> _New:
    found = defaultdict(list)
    for member in members:
        for value, entry in zip(rule.value_of[list(placed[member])].tolist(), placed[member].values(), strict=True):
            found[value].append(entry)
    count = instances_of(problem, members)
    return {
        value: (total(variable for variable, _ in entries), min(sum(most for _, most in entries), count))
        for value, entries in found.items()
    }


def _apart(sat: Sat, rule: Rule, new: _New) -> Sum:
    excess = np.maximum(rule.standing - rule.limit, 0)
    costs = [total([]) + int((excess * (excess + 1) // 2).sum())]
    for value, (instances, most) in new.items():
        room = max(rule.limit - int(rule.standing[value]), 0)
        if most > room:
            # Each instance past the limit costs one more than the last, so the cheapest steps are taken first.
            steps = [sat.count(1) for _ in range(most - room if rule.soft else 0)]
            sat.model.add(instances <= room + total(steps))
            costs.append(Sum.weighted_sum(steps, [int(excess[value]) + 1 + step for step in range(len(steps))]))
    return total(costs)


def _between(sat: Sat, rule: Rule, new: _New, others: _New) -> Sum:
    """Hard rules come with no slots where the other side stands."""
    standing = rule.standing, standing_others(rule)
    if not rule.soft:
        for value in sorted(new.keys() & others.keys()):
            ours = sat.count(1)
            sat.model.add(new[value][0] <= new[value][1] * ours)
            sat.model.add(others[value][0] <= others[value][1] * (1 - ours))
        return total([])
    values = sorted(new.keys() | others.keys())
    costs = [total([]) + int(np.delete(np.minimum(*standing), values).sum())]
    for value in values:
        (side_a, most), (side_b, _) = (side.get(value, (total([]), 0)) for side in (new, others))
        here, there = (int(side[value]) for side in standing)
        costs.append(fewer := sat.count(here + most))
        sat.model.add_min_equality(fewer, [side_a + here, side_b + there])
    return total(costs)


def _together(sat: Sat, rule: Rule, new: _New, count: int) -> Sum:
    """Hard rules come with no slots away from what stands."""
    if not rule.soft:
        for instances, _ in new.values():
            sat.model.add(instances == count * sat.count(1))
        return total([])
    opened = []
    for value, (instances, most) in new.items():
        if not rule.standing[value]:
            opened.append(sat.count(1))
            sat.model.add(instances <= most * opened[-1])
    further = sat.count(len(rule.standing))
    sat.model.add(further >= total(opened) + int(np.count_nonzero(rule.standing)) - 1)
    return further


def _segments(sat: Sat, problem: Problem, rule: Rule, member: int, placed: Placed) -> Sum:
    whole = []
    for value, (instances, most) in _by_value(problem, rule, [member], placed).items():
        if value != NO_VALUE:
            whole.append(sat.count(most // rule.limit))
            in_them = rule.limit * whole[-1]
            sat.model.add(in_them <= instances if rule.soft else in_them == instances)
    return int(problem.counts[member]) // rule.limit - total(whole) if rule.soft else total([])


def _spread(sat: Sat, rule: Rule, new: _New) -> Sum:
    among = counted(rule).copy()
    if not among.any():
        return total([])
    highest = int(rule.standing.max()) + max((most for _, most in new.values()), default=0)
    limit, peak = min(rule.limit, highest), int(rule.standing[among].max())
    among[list(new)] = False
    floor = sat.count(int(rule.standing[among].min(initial=highest)))
    excess = sat.count(highest if rule.soft else 0)
    for value, (instances, most) in new.items():
        standing = int(rule.standing[value])
        sat.model.add(floor <= instances + standing)
        within = sat.model.add(instances + standing <= floor + limit + excess)
        if standing > limit and not rule.soft:  # It may be too high already, and then gets none.
            gets_any = sat.model.new_bool_var("")
            within.only_enforce_if(gets_any)
            sat.model.add(instances <= most * gets_any)
    if rule.soft:
        sat.model.add(floor + limit + excess >= peak)
    return excess


STAGE = "cp-sat"

_ORDER_WEIGHT = 2**12


class Model:
    """The CP-SAT model of a whole problem. Variables count a member's instances, so identical ones cost nothing extra.

    With `costs`, `objectives` has a sum for each entry of a `Cost`. Without, any solution will do.
    """

    def __init__(self, problem: Problem, slots: Counts, effort: Effort, *, costs: bool) -> None:
        self.sat = Sat()
        self._problem = problem
        twins = [] if costs else interchangeable(problem, slots)  # An order among them would reject the hint.
        ranking = order_by([-(problem.demand / np.maximum(problem.free.max(axis=0), 1)).sum(axis=1)])
        slots = _triangular(problem, slots, twins, ranking)
        self._placed: Placed = [{} for _ in slots]
        self._assigner: dict[int, HostDeviceModel] = {}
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
        soft: list[list[Sum]] = [[] for _ in range(problem.depths)]
        for rule in problem.rules:
            effort.check()
            if costs or not rule.soft:
                soft[rule.depth].append(add_rule(self.sat, problem, rule, self._placed))
        for group in twins:
            self._order(group.tolist(), ranking.tolist())
        self.objectives = [self._too_wide(), *map(total, soft), *map(self._wish_cost, problem.wishes)] if costs else []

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
            uses.update({host: self._assigner[host].uses() for host in taken.keys() - uses.keys()})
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
        self._assigner[host] = HostDeviceModel(self.sat, self._problem, host, here)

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
        if most_hosts >= min(len(self._assigner), self._problem.counts.sum()):
            return total([])
        used = {host: self.sat.count(1) for host in self._assigner}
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


_POLISH_PAIRS = 4_000
_POLISH_WORK = 0.3


def decide(
    problem: Problem, slots: Counts, pairs: int, work: float, effort: Effort, seed: int
) -> Solution | Impossible | None:
    """Looks at about so many pairs of host and member; or at all, which a proof needs, if they are not far more."""
    short = slots if np.count_nonzero(slots) <= 3 * pairs else shortlisted(problem, slots, pairs, seed)
    model = Model(problem, short, effort, costs=False)
    answer = model.sat.solve(work, effort, seed)
    if answer in (SatAnswer.BEST, SatAnswer.FOUND):
        return model.solution()
    return Impossible(STAGE) if answer is SatAnswer.NONE and short is slots else None


def improvements(problem: Problem, slots: Counts, best: Solution, least: Cost, effort: Effort) -> Iterator[Solution]:
    """Ever better solutions: each entry of the cost is minimised in turn, and then held."""
    slots = shortlisted(problem, slots, _POLISH_PAIRS, 0).copy()
    for room, portion in zip(slots, best.portions, strict=True):
        room[portion.hosts] = np.maximum(room[portion.hosts], portion.counts)
    model = Model(problem, slots, effort, costs=True)
    work = _POLISH_WORK
    for level, objective in enumerate(model.objectives):
        if best.cost[: level + 1] > least[: level + 1] and (level or best.too_wide):
            model.hint(best)
            model.sat.model.minimize(objective)
            answer = model.sat.solve(max(work, _POLISH_WORK / 4), effort, linearization_level=2)
            work -= model.sat.work_done
            if answer in (SatAnswer.BEST, SatAnswer.FOUND) and (found := model.solution()).cost < best.cost:
                best = found
                yield best
        model.sat.model.add(objective <= best.cost[level])
