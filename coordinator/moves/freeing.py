"""Plan moves that empty whole hosts, the cheapest first, and never onto an empty host.

A host is first priced by its instances. If one of them has nowhere to go, it is tried again later with others making
way, at the price that this turns out to have.
"""

import heapq

import numpy as np

from coordinator.moves.board import Board, OutOfBudget
from coordinator.moves.evacuation import evacuate, stuck_on
from coordinator.moves.making_way import move_by_making_way
from coordinator.moves.openings import rows_by_name
from coordinator.moves.plans import MovePlan, Stuck
from scheduler.labels import Mask
from scheduler.selectors import Selector
from scheduler.table import Counts, HostTable

_ORDERS = 2


async def plan_freeing(board: Board, where: Selector, most_hosts: int | None, most_moves: int) -> MovePlan:
    table = board.table
    in_use = table.ready & (table.instances > 0)
    candidates = _cheapest_first(table, in_use & table.labels.matching(where))
    hopeful = np.ones(len(candidates), np.bool_)
    line = [(int(table.instances[row]), False, place) for place, row in enumerate(candidates.tolist())]
    received = np.zeros_like(in_use)
    freed: list[str] = []
    while line and len(freed) < (most_hosts or len(table.hosts)):
        price, making_way, place = heapq.heappop(line)
        row, before, start = int(candidates[place]), board.moved, board.mark()
        if before + price > most_moves:
            break
        hopeful[place] = False
        if received[row] or not in_use[row]:
            continue
        following = np.concatenate([[row], candidates[hopeful & ~received[candidates] & in_use[candidates]]])
        following = following[: most_hosts and most_hosts - len(freed)]
        spared = following[: _could_be_emptied(table, in_use, following, most_moves - before)]
        try:
            emptied = await _empty(board, row, in_use, spared, making_way)
        except OutOfBudget:
            board.rewind(start)
            return MovePlan(board.steps(), freed=freed, cut_short=True)
        if not emptied or board.moved - before > price:
            if emptied or not making_way:
                heapq.heappush(line, (max(board.moved - before, price + 1), making_way or not emptied, place))
            board.rewind(start)
            continue
        received |= table.mask_of(board.targets_since(start))
        freed += sorted(table.names[each] for each in np.flatnonzero(in_use & (table.instances == 0)))
        in_use &= table.instances > 0
    if freed or not len(candidates):
        return MovePlan(board.steps(), freed=freed)
    return MovePlan([], await _hindrances(board, int(candidates[0]), in_use))


async def _hindrances(board: Board, row: int, in_use: Mask) -> list[Stuck]:
    """What keeps the likeliest host from being freed. Nothing does if it only takes too many moves."""
    host, start = board.table.names[row], board.mark()
    try:
        stuck = await evacuate(board, host, in_use & ~board.table.mask_of([host]), 1)
        return [stuck_on(board.record(key), host, refusal) for key, refusal in stuck.items()]
    except OutOfBudget:
        return []
    finally:
        board.rewind(start)


async def _empty(board: Board, row: int, in_use: Mask, spared: Counts, making_way: bool) -> bool:
    """Filling the `spared` hosts, which might be emptied next, is the last resort."""
    await board.pause()
    if not len(spared):  # Not even this host could be.
        return False
    host, start = board.table.names[row], board.mark()
    others, preferred = in_use.copy(), in_use.copy()
    others[row] = preferred[row] = preferred[spared] = False
    for allowed in (others,) if len(spared) < 2 else (preferred, others):
        stuck = await evacuate(board, host, allowed, _ORDERS)
        if not stuck or (making_way and await move_by_making_way(board, list(stuck), host, allowed)):
            return True
        board.rewind(start)
    return False


def _cheapest_first(table: HostTable, among: Mask) -> Counts:
    """By instances, and then by the room that they take."""
    rows = rows_by_name(table, among)
    load = np.zeros(len(rows))
    for column in table.columns.values():
        load += (column.capacity - column.free)[rows] / max(int(column.capacity.max()), 1)
    ordered: Counts = rows[np.lexsort([load, table.instances[rows]])]
    return ordered


def _could_be_emptied(table: HostTable, in_use: Mask, rows: Counts, moves: int) -> int:
    """How many of the first rows the others have room for, by totals alone."""
    fits = np.cumsum(table.instances[rows]) <= moves
    for column in table.columns.values():
        fits &= np.cumsum(column.capacity[rows], dtype=float) <= column.free[in_use].sum(dtype=float)
    return int(np.count_nonzero(fits))
