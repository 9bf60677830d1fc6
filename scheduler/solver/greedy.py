"""The greedy stage: it places the members one after another, the most constrained first."""

from collections.abc import Iterator, Sequence

import numpy as np

from scheduler.placement.strategies import fill_evenly, fill_in_order
from scheduler.placement.table import Counts, Scores
from scheduler.solver.bounds import holding_all, room_within, wishes_within
from scheduler.solver.problem import NO_VALUE, Effort, Problem, Rule
from scheduler.solver.solution import (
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
    standing_others,
    water_level,
)

# A rule's counts during a greedy pass, and what they allow next.


class RuleCounts:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.heights = rule.standing.copy()
        self.target: int | None = None
        """The value chosen for `together`."""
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
        return look_up(costs, self.rule.value_of[hosts], 1)

    def limits(self, hosts: Counts, room: Counts, left: int) -> Counts | None:
        """How many each value may get in one round. At least one of the hosts may get some."""
        rule, heights = self.rule, self.heights
        if rule.kind in ("between", "together") or not len(heights):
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


# Place the members one after another, the most constrained first, each in a few rounds over whole columns.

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
        tallies.sort(key=lambda tally: len(tally.heights))
        for tally in sorted(tallies, key=lambda tally: tally.rule.soft):
            if tally.rule.kind == "together" and tally.target is None and not self._aim(tally, member):
                return False
        room, left = self.draft.room(member), int(self._problem.counts[member])
        batches: list[Batch] = []
        while left:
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
        return True

    def _aim(self, tally: RuleCounts, first: int) -> bool:
        """Choose the value of a `together` rule, before any of its members is placed."""
        problem, rule, draft = self._problem, tally.rule, self.draft
        self._effort.spend(len(problem.free), len(rule.members) * (1 + bool(problem.wishes)))
        rooms = {member: self._room_under_rules(member) for member in rule.members}
        holds = holding_all(problem, rule, rooms, draft.free)
        allowed = np.ones_like(holds) if rule.soft else holds.copy()
        allowed[[value for index, value in self._shunned if self._tallies[index] is tally]] = False
        if not allowed.any():
            return rule.soft
        keys: list[Counts | Scores] = [(~allowed).astype(np.int64)]
        if rule.soft:
            fits = np.sum([room_within(problem, rule, member, room) for member, room in rooms.items()], axis=0)
            keys.append(-(rule.standing + fits + holds / 2))
        if problem.wishes:
            keys += list(np.sum([wishes_within(problem, rule, *each) for each in rooms.items()], axis=0))
        hosts = np.flatnonzero(rooms[first])
        best_host = np.full(len(holds) + 1, np.inf)
        np.minimum.at(best_host, rule.value_of[hosts], self._preference(first, hosts))
        tally.target = first_by([*keys, best_host[:-1]])
        return True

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
