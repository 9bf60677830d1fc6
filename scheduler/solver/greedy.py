"""The greedy stage: it places the members one after another, the most constrained first.

Each member takes a few rounds over whole columns of hosts.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from scheduler.placement.domains import nested, share_out
from scheduler.placement.strategies import fill_evenly, fill_in_order
from scheduler.placement.table import Counts, Scores
from scheduler.solver.bounds import holding_all, wishes_within
from scheduler.solver.problem import NO_VALUE, Effort, Problem, Rule
from scheduler.solver.solution import (
    UNLIMITED,
    Batch,
    Mask,
    PartialSolution,
    Solution,
    bound_by,
    clip_by,
    count_by,
    first_by,
    keeps,
    levels,
    look_up,
    order_by,
    per_value,
    standing_others,
    water_level,
)


class RuleCounts:
    """One rule's instance counts during a greedy pass, and how many more each value may take."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.heights = rule.standing.copy()
        self.target: int | None = None
        """The value chosen for a hard `together`."""
        self.chosen = np.zeros(len(self.heights), np.bool_)
        """The values chosen for a soft one."""
        self.due: Counts | None = None
        """For segments: the heights that the present member is to reach."""
        self._others = standing_others(rule).copy()
        self._placed = False

    @property
    def started(self) -> bool:
        return self._placed or self.target is not None

    def add(self, member: int, hosts: Counts, counts: Counts) -> None:
        heights = self.heights if member in self.rule.members else self._others
        heights += count_by(self.rule.value_of[hosts], counts, len(heights))
        self._placed = True

    def open_to(self, member: int) -> Mask:
        """The values that a hard rule leaves. A `spread` is judged only at the end."""
        if self.rule.kind == "apart":
            return self.heights < self.rule.limit
        if self.rule.kind == "between":
            return np.equal(self._others if member in self.rule.members else self.heights, 0)
        if self.due is not None:
            return self.heights < self.due
        if self.rule.kind == "together" and self.rule.soft:
            return self.chosen | (self.heights > 0)
        if self.target is not None:
            return np.equal(np.arange(len(self.heights)), self.target)
        return np.ones(len(self.heights), np.bool_)

    def penalty(self, member: int, hosts: Counts) -> Counts:
        """About what a soft rule charges for one more instance on each host."""
        costs: Counts | Mask
        if self.rule.kind == "apart":
            costs = np.clip(self.heights + 1 - self.rule.limit, 0, 2)  # Beyond that, `limits` levels them.
        elif self.rule.kind == "between":
            costs = self.heights < self._others if member in self.rule.members else self._others < self.heights
        else:
            costs = ~self.open_to(member)
        return look_up(costs, self.rule.value_of[hosts], 2 if self.rule.kind == "together" else 1)

    def limits(self, hosts: Counts, room: Counts, left: int) -> Counts | None:
        """How many each value may get in one round. At least one of the hosts may get some."""
        rule, heights = self.rule, self.heights
        if self.due is not None and look_up(heights < self.due, rule.value_of[hosts]).any():
            missing: Counts = np.maximum(self.due - heights, 0)
            return missing
        if rule.kind in ("between", "together", "segments") or not len(heights):
            return None
        if rule.kind == "apart" and not rule.soft:
            return np.maximum(rule.limit - heights, 0)
        fits = count_by(rule.value_of[hosts], room, len(heights))
        if not fits.any():
            return None
        lowest = int(heights[fits > 0].min())
        if rule.kind == "apart" and lowest <= rule.limit:
            return np.maximum(max(rule.limit, lowest + 1) - heights, 0)
        return np.maximum(max(water_level(heights, fits, left), lowest + 1) - heights, 0)


STAGE = "greedy"

_Limit = tuple[Counts, Counts]
"""Each candidate's value, and how many instances each value may get in this round."""


def attempts(problem: Problem, slots: Counts, effort: Effort, tries: int) -> Iterator[Solution]:
    """The solutions of some passes. After a failure, the member that failed goes first, or its set elsewhere."""
    order = most_constrained_first(problem, slots)
    shunned: set[tuple[int, int]] = set()
    host_budgets = [None, problem.most_hosts, 0]
    seen = set()
    for _ in range(tries):
        seen.add(tuple(order))
        attempt = _Pass(problem, slots, effort, shunned, host_budgets[0])
        stuck = next((member for member in order if not attempt.place(member)), None)
        if stuck is None:
            spreads = (rule for rule in problem.rules if rule.kind == "spread" and not rule.soft)
            stuck = next((rule.members[-1] for rule in spreads if not keeps(rule, attempt.draft.finished())), None)
        if stuck is None:
            solution = Solution.of(problem, attempt.draft.finished(), STAGE)
            yield solution
            if solution.too_wide and len(host_budgets) > 1:
                del host_budgets[0]
                continue
            stuck = order[-1]  # It had the last choice of hosts, so its wishes may have lost most.
        order = [stuck, *(member for member in order if member != stuck)]
        if tuple(order) in seen:
            targets = attempt.targets(stuck) or attempt.targets(None)
            if not targets:
                return
            shunned.add(targets[0])
            seen.clear()


def most_constrained_first(problem: Problem, slots: Counts) -> list[int]:
    """By the part of its room that a member needs, then by its size."""
    if len(slots) == 1:
        return [0]
    room = slots.sum(axis=1)
    for rule in problem.rules:
        if rule.kind == "apart" and not rule.soft:
            members = list(rule.members)
            room[members] = np.minimum(room[members], len(rule.standing) * min(rule.limit, 2**31))
    sizes = problem.demand @ np.array([1 / max(int(column.max(initial=0)), 1) for column in problem.free.T])
    return [int(member) for member in order_by([-problem.counts / np.maximum(room, 1), -sizes])]


class _Pass:
    """One greedy pass over all members."""

    def __init__(
        self, problem: Problem, slots: Counts, effort: Effort, shunned: set[tuple[int, int]], host_budget: int | None
    ) -> None:
        effort.spend(len(problem.free))
        self.draft = PartialSolution(problem, slots)
        self._tallies = [RuleCounts(rule) for rule in problem.rules]
        self._problem = problem
        self._effort = effort
        self._shunned = shunned
        self._host_budget = host_budget

    def targets(self, member: int | None) -> list[tuple[int, int]]:
        """The `together` rules, of one member or all, each with the value chosen for it."""
        return [
            (index, tally.target)
            for index, tally in enumerate(self._tallies)
            if tally.target is not None and (member is None or member in tally.rule.members)
        ]

    def place(self, member: int) -> bool:
        tallies = [tally for tally in self._tallies if member in bound_by(tally.rule)]
        trees = _trees(tallies)
        tallies.sort(key=lambda tally: len(tally.heights))
        for tally in tallies:
            unsettled = tally.rule.kind == "together" and not tally.rule.soft and tally.target is None
            if unsettled and not self._aim(tally, member):
                return False
        room, left = self.draft.room(member), int(self._problem.counts[member])
        segments = [tally for tally in tallies if tally.rule.kind == "segments"]
        batches: list[Batch] = []
        while left:
            for tree in trees:
                self._choose_domains(tree, member, self._usable(member, room, tallies), left)
            for tally in () if batches else segments:
                self._choose_segments(tally, trees, member, self._usable(member, room, tallies))
            batch = self._round(member, room, left, tallies)
            if batch is None:
                return False
            hosts, counts, _ = batch
            batches.append(batch)
            self.draft.claim(member, batch)
            for tally in tallies:
                tally.add(member, hosts, counts)
            room[hosts] -= counts
            left -= int(counts.sum())
        self.draft.settle(member, batches)
        for tally in segments:
            tally.due = None
        return True

    def _aim(self, tally: RuleCounts, first: int) -> bool:
        """Choose the value of a hard `together`, before any of its members is placed."""
        problem, rule, draft = self._problem, tally.rule, self.draft
        self._effort.spend(len(problem.free), len(rule.members) * (1 + bool(problem.wishes)))
        rooms = {member: self._room_under_rules(member) for member in rule.members}
        holds = holding_all(problem, rule, rooms, draft.free)
        allowed = holds.copy()
        allowed[[value for index, value in self._shunned if self._tallies[index] is tally]] = False
        if not allowed.any():
            return False
        keys: list[Counts | Scores] = [(~allowed).astype(np.int64)]
        if problem.wishes:
            keys += list(np.sum([wishes_within(problem, rule, *each) for each in rooms.items()], axis=0))
        hosts = np.flatnonzero(rooms[first])
        best_host = np.full(len(holds) + 1, np.inf)
        np.minimum.at(best_host, rule.value_of[hosts], self._preference(first, hosts))
        tally.target = first_by([*keys, best_host[:-1]])
        return True

    def _choose_domains(self, tree: Sequence[RuleCounts], member: int, room: Counts, left: int) -> None:
        """Add to the values of a soft `together`, level by level, until they have room for what is left."""
        room = room * (tree[0].rule.value_of != NO_VALUE)
        if room @ _inside(tree[-1], member) >= min(left, room.sum()):
            return
        self._effort.spend(len(room), len(tree))
        later = [each for each in tree[0].rule.members if each != member and each not in self.draft.portions]
        if not tree[0].open_to(member).any() and (later or self._problem.wishes):
            room = self._holding(tree, member, later, room)
        wanted = min(left + self._in_instances_of(member, later), int(room.sum()))
        for depth, tally in enumerate(tree):
            inside = _inside(tally, member)
            if (short := wanted - int(room @ inside)) > 0:
                rules = [each.rule for each in tree[depth:]]
                hosts = look_up(self._shares(rules, member, room * (1 - inside), short) > 0, rules[-1].value_of) > 0
                for each in tree[depth:]:
                    each.chosen[each.rule.value_of[hosts]] = True
            room = room * _inside(tally, member)

    def _holding(self, tree: Sequence[RuleCounts], member: int, later: list[int], room: Counts) -> Counts:
        """The room in the innermost values that may hold all these members, and suit their wishes best."""
        problem = self._problem
        self._effort.spend(len(room), 1 + len(later))
        rooms = {member: room} | {each: self._room_under_rules(each) for each in later}
        for rule in (tally.rule for tally in reversed(tree)):
            if (holds := holding_all(problem, rule, rooms, self.draft.free)).any():
                if problem.wishes and rule is tree[-1].rule:
                    for costs in np.sum([wishes_within(problem, rule, *each) for each in rooms.items()], axis=0):
                        holds &= costs == costs[holds].min()
                return room * look_up(holds, rule.value_of)
        return room

    def _in_instances_of(self, member: int, others: list[int]) -> int:
        """About how many instances of the member would take the room that the others need."""
        demand = self._problem.demand.astype(np.float64)
        needed, asked = self._problem.counts[others] @ demand[others], demand[member] > 0
        return int(min(np.ceil(needed[asked] / demand[member, asked]).max(initial=0), UNLIMITED))

    def _choose_segments(
        self, tally: RuleCounts, trees: Sequence[Sequence[RuleCounts]], member: int, room: Counts
    ) -> None:
        rule = tally.rule
        self._effort.spend(len(room))
        count = int(self._problem.counts[member]) // rule.limit
        for level in (level for tree in trees for level in tree):
            if (per_value(rule, within := room * _inside(level, member)) // rule.limit).sum() >= count:
                room = within
        tally.due = tally.heights + self._shares([rule], member, room, count, rule.limit) * rule.limit

    def _shares(self, rules: Sequence[Rule], member: int, room: Counts, count: int, size: int = 1) -> Counts:
        """For each value of the last rule, its part of `count` runs of `size`; on wished hosts if no worse."""
        leaves, wished = rules[-1], room.copy()
        for wish in self._problem.wishes if room.any() else ():
            wished *= wish[:, member] == wish[wished > 0, member].min()
        hosts = np.flatnonzero(leaves.value_of != NO_VALUE)
        domains = nested([rule.value_of[hosts] for rule in rules])
        count = min(count, int((per_value(leaves, room) // size).sum()))
        options = []
        for among in (wished, room) if self._problem.wishes else (room,):
            fits = np.bincount(domains[-1], among[hosts]).astype(np.int64) // size
            if 0 < count <= fits.sum():
                shares = share_out(domains, fits, count)[domains[-1]]
                used = [len(np.unique(each[shares > 0])) for each in domains if leaves.kind == "together"]
                options.append((used, shares))
        by_value = np.zeros_like(leaves.standing)
        if options:
            by_value[leaves.value_of[hosts]] = min(options, key=lambda option: option[0])[1]
        return by_value

    def _usable(self, member: int, room: Counts, tallies: Sequence[RuleCounts]) -> Counts:
        """The room that the hard rules leave. On an untouched host it may be more than the member's count."""
        problem = self._problem
        room = np.where((room == problem.counts[member]) & ~self.draft.touched, problem.slots[:, member], room)
        hard = [tally for tally in tallies if not tally.rule.soft]
        for tally in hard:
            room *= _inside(tally, member)
        for tally in reversed(hard):
            if tally.rule.kind == "apart":
                room = clip_by(tally.rule.value_of, room, np.maximum(tally.rule.limit - tally.heights, 0))
        for tally in hard:
            if (rule := tally.rule).kind == "segments":
                whole = per_value(rule, room) // rule.limit * rule.limit
                room = clip_by(rule.value_of, room, whole if tally.due is None else tally.due - tally.heights)
        return room

    def _room_under_rules(self, member: int) -> Counts:
        room = self.draft.room(member)
        for tally in self._tallies:
            if not tally.rule.soft and member in bound_by(tally.rule) and tally.started:
                room *= look_up(tally.open_to(member), tally.rule.value_of)
        return room

    def _preference(self, member: int, hosts: Counts) -> Scores:
        if self._problem.strategy == "pack":
            return self.draft.slack[hosts]
        return levels(self._problem, self.draft.free, member, hosts)[0]

    def _round(self, member: int, room: Counts, left: int, tallies: Sequence[RuleCounts]) -> Batch | None:
        """Place at least one instance, and as many more as can go at the same cost."""
        hosts = np.flatnonzero(room)
        for tally in tallies:
            if not tally.rule.soft:
                hosts = hosts[tally.open_to(member)[tally.rule.value_of[hosts]]]
        reach = self._problem.pools.reach.size if self._problem.pools else 0
        self._effort.spend(len(hosts) + reach // 32, 1 + len(tallies))
        for pools, _ in self.draft.next_pools(member, hosts):
            room[hosts[pools == NO_VALUE]] = 0
        hosts = hosts[room[hosts] > 0]
        if not len(hosts):
            return None
        hosts, by_rule = _cheapest(member, hosts, room, left, tallies)

        wishes = [wish[hosts, member] for wish in self._problem.wishes]
        even = self._problem.strategy == "spread" and self._host_budget is None
        if even:
            level, step = levels(self._problem, self.draft.free, member, hosts)
            level += step * (self.draft.room(member) - room)[hosts]
            order = order_by([*wishes, level])
        else:
            order = self._packing_order(member, hosts, wishes, room[hosts], left)
        hosts = hosts[order]
        picks = self.draft.next_pools(member, hosts)
        limits = [(tally.rule.value_of[hosts], limit) for tally, limit in by_rule] + picks
        fits = room[hosts]
        if even:
            fits = _evened(fits, [wish[order] for wish in wishes], level[order], step[order], limits, left)
        counts = fill_in_order(_clipped(fits, limits), left)
        used = counts > 0
        return hosts[used], counts[used], [pools[used] for pools, _ in picks]

    def _packing_order(self, member: int, hosts: Counts, wishes: list[Counts], room: Counts, left: int) -> Counts:
        if self._host_budget is None:
            return order_by([*wishes, self.draft.slack[hosts]])
        # As many of the most wished hosts as the budget allows, and the roomiest for the rest.
        budget = self._host_budget * left // int(self._problem.counts.sum())
        wished, roomiest = order_by([*wishes, -room]), order_by([~self.draft.touched[hosts] * 1, -room])
        rank = np.argsort(wished)[roomiest]

        def keeping(count: int) -> Counts:
            return np.concatenate((wished[:count], roomiest[rank >= count]))

        low, high = 0, min(budget, len(hosts))
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if room[keeping(middle)[:budget]].sum() >= left else (low, middle - 1)
        return keeping(low)


def _trees(tallies: Sequence[RuleCounts]) -> list[list[RuleCounts]]:
    """The levels of each soft `together`, from the outermost."""
    trees: list[list[RuleCounts]] = []
    for tally in tallies:
        if tally.rule.depth:
            trees[-1].append(tally)
        elif tally.rule.kind == "together" and tally.rule.soft:
            trees.append([tally])
    return trees


def _inside(tally: RuleCounts, member: int) -> Counts:
    """1 for each host whose value is open to the member."""
    return look_up(tally.open_to(member), tally.rule.value_of)


def _cheapest(
    member: int, hosts: Counts, room: Counts, left: int, tallies: Sequence[RuleCounts]
) -> tuple[Counts, list[tuple[RuleCounts, Counts]]]:
    """The hosts that suit the rules best, never none, and the rules' limits for this round, the finest first."""
    everywhere, by_rule = hosts, []
    for soft in (False, True):
        group = [tally for tally in tallies if tally.rule.soft == soft]
        if soft and group:
            penalty = np.sum([tally.penalty(member, hosts) for tally in group], axis=0)
            hosts = hosts[penalty == penalty.min()]
        for tally in group:
            for among in (everywhere, hosts):
                limit = tally.limits(among, room[among], left)
                allowed = hosts if limit is None else hosts[look_up(limit, tally.rule.value_of[hosts], 1) > 0]
                if len(allowed):
                    break
            hosts = allowed
            if limit is not None:
                by_rule.append((tally, limit))
    return hosts, sorted(by_rule, key=lambda entry: -len(entry[1]))


def _clipped(room: Counts, limits: Sequence[_Limit]) -> Counts:
    for values, limit in limits:
        room = clip_by(values, room, limit)
    return room


def _evened(
    room: Counts, wishes: Sequence[Counts], level: Scores, step: Scores, limits: Sequence[_Limit], left: int
) -> Counts:
    """The room to fill in order, so that better wished hosts are filled and the last equally wished are levelled."""
    tier = np.zeros(len(room), np.int64)
    for wish in wishes:
        tier[1:] += np.cumsum(wish[1:] != wish[:-1])
    taken = fill_in_order(_clipped(room, limits), left)
    last = tier[np.flatnonzero(taken)[-1]]
    start, end = np.searchsorted(tier, [last, last + 1])
    count = int(taken[start:].sum())
    lowest = slice(start, min(end, start + count))
    evened: Counts = room * (tier < last)
    evened[lowest] = fill_evenly(room[lowest], level[lowest], step[lowest], min(count, int(room[lowest].sum())))
    if limits:  # A limit may shut out the lowest hosts, so the others stand by.
        evened[start:end] = np.maximum(evened[start:end], 1)
    return evened
