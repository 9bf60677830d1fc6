"""Choose the fewest domains of a tree, such as blocks and their racks, that have room for some instances.

The best choice has the fewest domains at the outermost level, then at the next, and so on. Among equals it has the
least room, again from the outermost level. It is exact unless the tree is very large; then the outer levels are settled
first, each with as few domains as the levels above it allow.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scheduler.placement.strategies import fill_in_order
from scheduler.placement.table import Counts, Mask, Scores

_MOST_LEAVES = 1_000
_MOST_STATES = 1_000_000
"""Leaves times instances, for the exact search. Either bound is a few milliseconds."""


@dataclass(frozen=True)
class _Tree:
    """The innermost domains, or leaves, in tree order. Each array has an entry for each of them."""

    domains: list[Counts]
    """For each level: the number of the domain that the leaf is in."""
    totals: list[Counts]
    """For each level: all the room of that domain."""
    numbers: Counts

    @property
    def room(self) -> Counts:
        return self.totals[-1]

    def only(self, kept: Mask) -> "_Tree":
        return _Tree([each[kept] for each in self.domains], [each[kept] for each in self.totals], self.numbers[kept])

    def starts(self, depth: int) -> Mask:
        """The leaves that are the first in their domain."""
        domains = self.domains[depth]
        return np.concatenate(([True], domains[1:] != domains[:-1]))


def nested(levels: Sequence[Counts]) -> list[Counts]:
    """Each host's domain at each level, numbered in tree order. Racks of one name in two blocks are two domains."""
    domains: list[Counts] = []
    for codes in levels:
        paths = codes + domains[-1] * (int(codes.max(initial=0)) + 1) if domains else codes
        if paths.max(initial=0) > 16 * len(paths):
            domains.append(np.unique(paths, return_inverse=True)[1])
        else:  # The same, without a sort.
            domains.append((np.cumsum(np.bincount(paths) > 0) - 1).take(paths))
    return domains


def fewest_count(room: Counts | Scores, count: float) -> int:
    """How many of these domains it takes at least. All of them, if they have too little room."""
    falling = np.sort(room[room > 0])[::-1]
    return int(np.count_nonzero(np.cumsum(falling) - falling < count))


def share_out(domains: Sequence[Counts], room: Counts, count: int) -> Counts:
    """The instances for each innermost domain, whose `room` must add up to `count` or more. `domains` are `nested`."""
    leaves = np.flatnonzero(room)
    outer = []
    for of_host in domains[:-1]:
        of_leaf = np.zeros(len(room), np.int64)
        of_leaf[domains[-1]] = of_host
        outer.append(of_leaf[leaves])
    totals = [np.bincount(each, room[leaves]).astype(np.int64)[each] for each in outer]
    chosen = _best(_Tree([*outer, leaves], [*totals, room[leaves]], leaves), count)
    chosen = chosen[np.argsort(-room[chosen], kind="stable")]
    shares = np.zeros_like(room)
    shares[chosen] = fill_in_order(room[chosen], count)
    return shares


def completing(domains: Sequence[Counts], room: Counts, in_use: Mask, count: int) -> Mask:
    """The hosts of the domains that have a host `in_use`, and of the fewest others that make room for `count`."""
    chosen, within = in_use.copy(), np.ones_like(in_use)
    for depth, of_host in enumerate(domains):
        inside = np.isin(of_host, of_host[chosen])
        if (short := count - int(room @ (inside & within))) > 0:
            others = np.bincount(domains[-1], room * (within & ~inside)).astype(np.int64)
            chosen |= share_out(domains[depth:], others, short)[domains[-1]] > 0
        within = np.isin(of_host, of_host[chosen])
    return within


def _best(tree: _Tree, count: int) -> Counts:
    if (whole := tree.room >= count).any():
        tree = tree.only(whole)
        return tree.numbers[np.lexsort(tree.totals[::-1])[:1]]
    tree = _hopeful(tree, count)
    for depth in range(len(tree.domains)):
        if len(tree.room) <= min(_MOST_LEAVES, _MOST_STATES // count):
            return _exact(tree, count)
        tree = _roomiest(tree, depth, count)
    return tree.numbers


def _hopeful(tree: _Tree, count: int) -> _Tree:
    """Without leaves that counting shows no best choice to need."""
    for depth in range(len(tree.domains)):
        room = tree.totals[depth][tree.starts(depth)]
        needed = fewest_count(room, count)
        if needed == 1 or not depth:  # Further in, the roomiest may lie in different blocks.
            tree = tree.only(tree.totals[depth] + np.sort(room)[::-1][: needed - 1].sum() >= count)
    if len(tree.domains) == 2 and tree.totals[0].min() >= count:
        # One block will do, and each block's best is plain to see: its roomiest racks.
        order = np.lexsort((-tree.room, tree.domains[0]))
        before = np.cumsum(tree.room[order]) - tree.room[order]
        before -= np.maximum.accumulate(before * tree.starts(0))
        racks = np.bincount(tree.domains[0], before < count)[tree.domains[0]]
        tree = tree.only(racks == racks.min())
        tree = tree.only(tree.totals[0] == tree.totals[0].min())
    return _without_spare_twins(tree, count)


def _without_spare_twins(tree: _Tree, count: int) -> _Tree:
    """Of leaves with the same parent and room, only as many as the instances could fill."""
    parents = tree.domains[-2] if len(tree.domains) > 1 else np.zeros_like(tree.room)
    kinds = parents * (int(tree.room.max()) + 1) + tree.room
    order = np.argsort(kinds, kind="stable")
    turn = np.empty_like(kinds)
    turn[order] = np.arange(len(kinds)) - np.searchsorted(kinds[order], kinds[order])
    return tree.only(turn * tree.room < count)


def _roomiest(tree: _Tree, depth: int, count: int) -> _Tree:
    """The fewest domains of one level: the roomiest, and for the rest the tightest that will do."""
    room = np.bincount(tree.domains[depth], tree.room).astype(np.int64)
    order, full = np.argsort(-room, kind="stable"), fewest_count(room, count) - 1
    enough = np.count_nonzero(room[order[full:]] >= count - room[order[:full]].sum())
    return tree.only(np.isin(tree.domains[depth], np.append(order[:full], order[full + enough - 1])))


def _prices(tree: _Tree, count: int) -> list[Scores]:
    """For each level, what it costs to use a leaf's domain. A weightier term outweighs any sum of lesser ones."""
    prices, weight = [np.zeros(len(tree.room)) for _ in tree.domains], 1.0
    for amounts in tree.totals, [np.ones_like(tree.room)] * len(prices):
        for depth in reversed(range(len(prices))):
            prices[depth] += weight * amounts[depth]
            weight *= float(np.sort(amounts[depth][tree.starts(depth)])[-count:].sum()) + 1
    return prices


def _exact(tree: _Tree, count: int) -> Counts:
    """A knapsack over the tree, in which a leaf can be taken only with the domains around it.

    Going backwards, `cost[n]` is the least price of room for n instances in the domains from here on.
    """
    innermost, room = len(tree.domains) - 1, np.minimum(tree.room, count).tolist()
    prices = [each.tolist() for each in _prices(tree, count)]
    starts = [tree.starts(depth).tolist() for depth in range(innermost)]
    padded = np.concatenate((np.zeros(count + 1), np.full(count, np.inf)))
    cost = padded[count:]
    after = [cost.copy() for _ in starts]  # For each level, the cost without the present domain.
    worth: dict[tuple[int, int], Mask] = {}
    for leaf in reversed(range(len(room))):
        taken = padded[count - room[leaf] : len(padded) - room[leaf]] + prices[innermost][leaf]
        worth[leaf, innermost] = taken <= cost
        np.minimum(cost, taken, out=cost)
        depth = innermost - 1
        while depth >= 0 and starts[depth][leaf]:
            taken = cost + prices[depth][leaf]
            worth[leaf, depth] = taken <= after[depth]
            np.minimum(after[depth], taken, out=cost)
            after[depth:] = [cost.copy()] * (innermost - depth)
            depth -= 1
    chosen, left, entered = [], count, [False] * (innermost + 1)
    for leaf in range(len(room)):
        for depth in range(innermost + 1):
            if (leaf, depth) in worth:
                entered[depth] = all(entered[:depth]) and bool(worth[leaf, depth][left])
        if entered[innermost]:
            chosen.append(leaf)
            left = max(left - room[leaf], 0)
    return tree.numbers[chosen]
