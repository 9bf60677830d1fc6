"""Where few instances fit on a host, list every way to fill each kind of host, and let CP-SAT choose among them.

This has no symmetry at all, and finds the exact fits that moving and swapping does not.
"""

import numpy as np

from scheduler.placement.table import Counts, Scores
from scheduler.solver.exact import STAGE
from scheduler.solver.local_search import Packing
from scheduler.solver.problem import Effort, Exhausted, Impossible, Problem
from scheduler.solver.sat import Sat, SatAnswer, Sum, Variable, total
from scheduler.solver.shrink import kinds_of
from scheduler.solver.solution import ROUNDING, Solution, completed

_MOST_FILLINGS = 20_000
_LISTING_WORK = 8_000_000
_CHUNK = 200_000
# The model is already as small as it gets, and its linear relaxation is what solves it.
_SETTINGS = {"cp_model_presolve": False, "symmetry_level": 0, "cp_model_probing_level": 0, "linearization_level": 2}


class Fillings:
    """Every way to fill each kind of host. Raises `Exhausted` if there are too many."""

    def __init__(self, problem: Problem, slots: Counts, effort: Effort) -> None:
        self._problem, self._slots = problem, slots
        self._packing = packing = Packing.of(problem, slots)
        self._sat = sat = Sat()
        self._kinds: list[tuple[Counts, Counts, list[Variable]]] = []
        """Hosts that are alike, their fillings (n, M), and how many of them get each."""
        kinds = kinds_of([packing.free, packing.slots.T], len(packing.hosts))
        spare = packing.free.sum(axis=0, dtype=float) * ROUNDING - packing.counts @ packing.sizes.astype(float)
        listing = effort.part(_LISTING_WORK)
        listed: list[tuple[Counts, Counts]] = []
        for kind in range(kinds.max() + 1):
            hosts = np.flatnonzero(kinds == kind)
            most = _MOST_FILLINGS - sum(len(fillings) for _, fillings in listed)
            listed.append((hosts, _fullest(packing, hosts[0], spare, most, listing)))
        for hosts, fillings in listed:
            effort.check()
            useful = np.where(fillings > 0, -(-packing.counts // np.maximum(fillings, 1)), 0).max(axis=1, initial=0)
            chosen = [sat.count(most) for most in np.minimum(useful, len(hosts)).tolist()]
            sat.model.add(total(chosen) <= len(hosts))
            self._kinds.append((hosts, fillings, chosen))
        every = np.concatenate([fillings for _, fillings in listed])
        chosen = [variable for _, _, variables in self._kinds for variable in variables]
        for member, count in enumerate(packing.counts.tolist()):
            rows = np.flatnonzero(every[:, member])
            held = Sum.weighted_sum([chosen[row] for row in rows.tolist()], every[rows, member].tolist())
            sat.model.add(held >= count if (packing.sizes[member] <= spare).all() else held == count)
        self.count = len(every)
        self.is_whole_problem = not (packing.rules or problem.devices or problem.cells or problem.pools)
        self.ended = False
        """Whether more turns are of no use."""

    def run(self, work: float, effort: Effort, seed: int) -> Solution | Impossible | None:
        answer = self._sat.solve(work, effort, seed, **_SETTINGS)
        self.ended = answer is not SatAnswer.UNKNOWN
        if answer in (SatAnswer.NONE, SatAnswer.UNKNOWN):
            return Impossible(STAGE) if answer is SatAnswer.NONE else None
        packing = self._packing
        taken = np.zeros_like(packing.slots)
        for hosts, fillings, chosen in self._kinds:
            used = np.repeat(fillings, [self._sat.value(variable) for variable in chosen], axis=0)
            taken[:, hosts[: len(used)]] = used.T
        taken = np.clip(packing.counts[:, None] - (np.cumsum(taken, axis=1) - taken), 0, taken)
        return completed(self._problem, self._slots, packing.widened(taken, len(self._problem.free)), STAGE)


def _fullest(packing: Packing, host: int, spare: Scores, most: int, effort: Effort) -> Counts:
    """(n, M) the fillings of a host that nothing more fits into, and that waste no more than all hosts can spare.

    Any solution can be topped up to these, so it is enough that they hold at least each member's count.
    """
    members, slots = np.arange(len(packing.counts)), packing.slots[:, host].astype(np.int32)
    rows = max(_CHUNK // len(members), 1)
    found = []
    unfinished = [(np.zeros((1, len(members)), np.int32), packing.free[host][None], np.zeros(1, np.int64))]
    while unfinished:
        held, left, last = unfinished.pop()
        effort.spend(held.size * len(spare) // 16)
        fits = held < slots
        for resource in range(len(spare)):
            fits &= packing.sizes[:, resource] <= left[:, resource, None]
        found.append(held[~fits.any(axis=1) & (left <= spare).all(axis=1)])
        if (most := most - len(found[-1])) < 0:
            raise Exhausted
        parents, added = (fits & (members >= last[:, None])).nonzero()
        after = left[parents] - packing.sizes[added]
        # One that can take nothing more, and wastes too much, is a dead end.
        alive = (after <= spare).all(axis=1) | (after >= packing.sizes.min(axis=0)).all(axis=1)
        parents, added, after = parents[alive], added[alive], after[alive]
        for start in range(0, len(parents), rows):
            part = slice(start, start + rows)
            effort.spend(len(members) * len(added[part]) // 16)
            grown = held[parents[part]]
            grown[np.arange(len(grown)), added[part]] += 1
            unfinished.append((grown, after[part], added[part]))
    return np.concatenate(found).astype(np.int64)
