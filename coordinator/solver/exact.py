"""The CP-SAT stage: find a solution or prove that there is none, and improve one."""

from collections.abc import Iterator

import numpy as np

from coordinator.solver.effort import Effort
from coordinator.solver.model import STAGE, Model
from coordinator.solver.problem import Impossible, Problem
from coordinator.solver.sat import Answer
from coordinator.solver.shrink import shortlisted
from coordinator.solver.solution import Cost, Solution
from scheduler.table import Counts

_POLISH_PAIRS = 4_000
_POLISH_WORK = 0.3


def decide(
    problem: Problem, slots: Counts, pairs: int, work: float, effort: Effort, seed: int
) -> Solution | Impossible | None:
    """Looks at about so many pairs of host and member; or at all, which a proof needs, if they are not far more."""
    short = slots if np.count_nonzero(slots) <= 3 * pairs else shortlisted(problem, slots, pairs, seed)
    model = Model(problem, short, effort, costs=False)
    answer = model.sat.solve(work, effort, seed)
    if answer in (Answer.BEST, Answer.FOUND):
        return model.solution()
    return Impossible(STAGE) if answer is Answer.NONE and short is slots else None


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
            if answer in (Answer.BEST, Answer.FOUND) and (found := model.solution()).cost < best.cost:
                best = found
                yield best
        model.sat.model.add(objective <= best.cost[level])
