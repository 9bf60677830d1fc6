"""The holistic pass from start to end: a greedy assignment, augmenting paths, then local search while steps last."""

from dataclasses import replace
from itertools import groupby

from coordinator.queue.matching.board import Board
from coordinator.queue.matching.improving import Improver
from coordinator.queue.matching.layout import Gang, Layout
from coordinator.queue.matching.problem import Assignment, Problem, Seat
from coordinator.queue.matching.seating import admit

STEPS_PER_SECOND = 1_000_000
"""The budget is counted in steps and no clock is read, so that the same problem always gets the same answer."""
_HOSTS_THAT_DOUBLE_A_STEP = 8_000
_PATIENCE = 5
"""Rounds without a gain before the search gives up, for each pair of sets."""
_FORCINGS = 100
"""Tries for a required waiter that no augmenting path admits."""


def match(problem: Problem, seconds: float, start: Assignment | None = None) -> list[list[Seat] | None]:
    """The cheapest assignment found in about this long. One greedy pass is made however short the time.

    `start` must be a valid assignment, and the result then costs no more than it.
    """
    layout = Layout(problem)
    board = _first_board(problem, layout)
    budget = _steps(layout, seconds)
    if start is not None:
        _adopt(board, start)
    _construct(board, budget)
    if len(layout.gangs) > 1 and board.steps < budget:
        rival = one_by_one(layout)
        board.steps = rival.steps = board.steps + rival.steps
        board = min(board, rival, key=lambda each: each.cost)
    if len(layout.gangs) > 1 or len(board.started) < len(layout.gangs) or board.used.bit_count() > 1:
        constructed, waiting = board.cost, len(layout.gangs) - len(board.started)
        Improver(board, budget - 3 * waiting).run(_PATIENCE * (len(layout.gangs) + 2) ** 2)
        if board.cost < constructed:
            # The search offers freed room only to some, and nobody who fits may be left waiting.
            for gang in sorted(layout.gangs, key=_turn):
                if gang not in board.started:
                    admit(board, gang)
    return board.assignment(len(problem.waiters))


def place_all(problem: Problem, seconds: float, start: Assignment | None = None) -> list[list[Seat]] | None:
    """Seats for every waiter at once, or None if none were found, which is no proof. It spends no time on the fit."""
    problem = replace(problem, waiters=[replace(waiter, required=True) for waiter in problem.waiters])
    layout = Layout(problem)
    if len(layout.gangs) < len(problem.waiters):
        return None
    board, budget = _first_board(problem, layout), _steps(layout, seconds)
    if start is not None:
        _adopt(board, start)
    for gang in layout.gangs:
        if gang not in board.started and not admit(board, gang) and not _insist(board, gang, budget):
            return None
    return [seats or [] for seats in board.assignment(len(problem.waiters))]


def one_by_one(layout: Layout) -> Board:
    """In the queue's order, each set on the hosts that are cheapest for it."""
    board = Board(layout)
    for gang in layout.gangs:
        admit(board, gang)
    return board


def _steps(layout: Layout, seconds: float) -> int:
    return int(seconds * STEPS_PER_SECOND / (1 + len(layout.rows) / _HOSTS_THAT_DOUBLE_A_STEP))


def _first_board(problem: Problem, layout: Layout) -> Board:
    """Empty, and charged for the layout."""
    board, hosts = Board(layout), len(problem.free)
    board.steps = 150 + hosts // 3 + 12 * len(problem.waiters) + layout.kinds * (12 + hosts // 150)
    return board


def _adopt(board: Board, start: Assignment) -> None:
    host_at = {row: host for host, row in enumerate(board.layout.rows)}
    for gang in board.layout.gangs:
        if seats := start[gang.position]:
            parts = {part.member: part for part in gang.parts}
            for row, member, count in seats:
                board.seat(parts[member], host_at[row], count)
            board.start(gang)


def _turn(gang: Gang) -> tuple[int, float, int]:
    """Small sets first, as more of them fit."""
    return gang.tier, gang.size, -gang.value


def _construct(board: Board, budget: int) -> None:
    """A tier is done before the next begins, so lower priorities take only what shifting could not give to higher."""
    waiting = sorted((gang for gang in board.layout.gangs if gang not in board.started), key=_turn)
    to_come = len(waiting)
    for _, tier in groupby(waiting, key=lambda gang: gang.tier):
        gangs = list(tier)
        to_come -= len(gangs)
        left = [gang for gang in gangs if not admit(board, gang)]
        spare = budget - 10 * to_come
        until = board.steps + (spare - board.steps) // 2
        for gang in left:
            if len(gangs) == 1:
                _insist(board, gang, until)
            elif board.steps < until:
                admit(board, gang, until)
        if to_come and len(gangs) > 1:
            # One more set of this tier outweighs all that are to come, and moving sets is easiest before they do.
            left = [gang for gang in left if gang not in board.started]
            share = (until - board.steps) // (2 * len(left) or 1)
            for gang in left:
                _insist(board, gang, board.steps + share)


def _insist(board: Board, gang: Gang, until: int) -> bool:
    """Start a set by any rearrangement that leaves all the others started."""
    if board.steps >= until:
        return False
    if admit(board, gang, until):
        return True
    improver, started = Improver(board, until, rivals=False), len(board.started)
    for _ in range(_FORCINGS):
        if board.steps >= until:
            break
        mark = board.mark()
        improver.force(gang)
        if len(board.started) > started:
            return True
        board.undo(mark)
    return False
