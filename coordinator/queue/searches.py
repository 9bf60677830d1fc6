"""Waiters that only the solver can decide. One is searched at a time, so the other workers stay free for callers."""

from collections.abc import Callable, Mapping

from coordinator.context import Context
from coordinator.queue.cohorts import Cohort
from coordinator.solver.problem import Runner
from ring.backoff import Backoff
from scheduler.errors import Undecided
from scheduler.placement.place import PlacementResult, search

_BACKOFF = Backoff(1.0, 600.0)


class Searches:
    def __init__(self, context: Context, solver: Runner, wake: Callable[[Cohort], None]) -> None:
        self._context = context
        self._solver = solver
        self._wake = wake
        self._unsolved: dict[Cohort, PlacementResult] = {}
        self._again_at: dict[Cohort, float] = {}
        self._searching = False

    def add(self, unsolved: Mapping[Cohort, PlacementResult]) -> None:
        self._unsolved |= {cohort: finding for cohort, finding in unsolved.items() if cohort.patient}
        if self._unsolved and not self._searching:
            self._searching = True
            self._context.tasks.start(self._run())

    def repeat_due(self) -> None:
        """A search may have run out of time only because the workers were busy, and no event will tell of that."""
        for cohort in [cohort for cohort, at in self._again_at.items() if at <= self._context.world.now()]:
            del self._again_at[cohort]
            if cohort.waiters and cohort.hindrance and cohort.hindrance.code == Undecided.code:
                self._wake(cohort)

    async def _run(self) -> None:
        try:
            while self._unsolved:
                cohort = next(iter(self._unsolved))
                await self._search(cohort, self._unsolved.pop(cohort))
        finally:
            self._searching = False

    async def _search(self, cohort: Cohort, finding: PlacementResult) -> None:
        if not (cohort.waiters and finding.market):
            return
        try:
            found = await search(finding, self._solver, self._context.solve_seconds)
        finally:
            cohort.searches += 1
            self._again_at[cohort] = self._context.world.now() + _BACKOFF.after(cohort.searches)
        if found.grants:
            cohort.searched = found
            self._wake(cohort)
        elif cohort.would_evict:
            cohort.searched_in_vain = True
            self._wake(cohort)
        elif found.refusal and not cohort.awake and cohort not in self._unsolved:
            cohort.sleep(found.refusal, behind_reservation=cohort.behind_reservation)
