"""The search portfolio: the searches take turns, each longer than its last, until one finds a solution or a proof.

A turn is measured in work, scaled so that 1 is about a second. A search joins once a turn is worth its setting up.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count

import numpy as np

from scheduler.placement.table import Counts
from scheduler.solver import exact, shrink
from scheduler.solver.fillings import Fillings
from scheduler.solver.local_search import Search
from scheduler.solver.problem import Effort, Exhausted, Impossible, Problem
from scheduler.solver.shrink import shortlisted
from scheduler.solver.solution import Solution

_FIRST_TURN = 0.005
_GROWTH = 2.5
_GROWING_TURNS = 12
_SEARCH_WORK = 30_000_000
_SEARCH_PAIRS = 100_000
_SAT_WORK = 0.4
_SAT_PAIRS = 10_000
_SAT_PAIRS_AT_ONCE = 200
_PAIRS_PER_MEMBER = 40
_LISTING_TURN = 0.05
_FILLINGS = 20_000


_Portfolio = Iterator[Solution | Impossible | None]
"""A search: each step takes its next turn."""


def first_found(problem: Problem, slots: Counts, effort: Effort) -> Solution | Impossible:
    """Raises `Exhausted` when time runs out."""
    searches = [search(problem, slots, effort) for search in (_moving_and_swapping, _refuting_parts, _deciding)]
    while True:
        for search in searches:
            if found := next(search, None):
                return found
            effort.check()


def _turns() -> Iterator[tuple[int, float]]:
    """Each turn's seed and length."""
    return ((number, _FIRST_TURN * _GROWTH ** min(number, _GROWING_TURNS)) for number in count())


def _moving_and_swapping(problem: Problem, slots: Counts, effort: Effort) -> _Portfolio:
    search = None
    for seed, turn in _turns():
        if search is None or search.ended or search.is_a_guess:
            search = Search(problem, shortlisted(problem, slots, _SEARCH_PAIRS, seed), effort, seed)
        try:
            yield search.run(effort.part(_SEARCH_WORK * turn))
        except Exhausted:
            yield None


def _refuting_parts(problem: Problem, slots: Counts, effort: Effort) -> _Portfolio:
    parts = shrink.suspects(problem, slots, effort) if np.count_nonzero(slots) > _SAT_PAIRS_AT_ONCE else []
    searches = [_deciding(*part, effort) for part in parts]
    while searches:
        for search in list(searches):
            if isinstance(found := next(search), Impossible):
                yield found
            elif found:
                searches.remove(search)
        yield None


def _deciding(problem: Problem, slots: Counts, effort: Effort) -> _Portfolio:
    """CP-SAT, over listed fillings where that works, and over hosts and members."""
    fewest_pairs = min(int(np.count_nonzero(slots)), _PAIRS_PER_MEMBER * len(slots) + 2 * int(problem.counts.sum()))
    fillings, listed = None, False
    for seed, turn in _turns():
        if turn >= _LISTING_TURN and not listed:
            listed = True
            with suppress(Exhausted):
                fillings = Fillings(problem, slots, effort)
        found, work, pairs = None, _SAT_WORK * max(turn, _LISTING_TURN), max(int(_SAT_PAIRS * turn), _SAT_PAIRS_AT_ONCE)
        if fillings and fillings.count <= _FILLINGS * turn:
            found = fillings.run(work, effort, seed)
            fillings = None if fillings.ended else fillings
        if not found and pairs >= fewest_pairs and not (fillings and fillings.is_whole_problem):
            found = exact.decide(problem, slots, pairs, work, effort, seed)
        yield found
