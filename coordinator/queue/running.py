"""What the queue knows of placed requests: when they end, which may be evicted, and how long a tenant's work runs."""

import math
from collections import deque

from scheduler.requests import PLACED, PREEMPTED, RequestRecord, RequestSpec

_RUNS_KEPT = 2  # Tsafrir, Etsion and Feitelson found a user's last two runs to predict as well as a longer history.
_TENANTS_KEPT = 10_000
_SHORTEST_RUN_SECONDS = 0.001  # Dividing by less can overflow.
_KNOWN_AFTER_SECONDS = 3_600.0  # A newcomer's first runs are trials, and say little of its work.


class Running:
    def __init__(self) -> None:
        self.ending: dict[str, RequestRecord] = {}
        self.preemptible: dict[str, RequestRecord] = {}
        self._preemptible_on: dict[str, dict[str, int]] = {}
        self._runs: dict[str, tuple[float, deque[float]]] = {}
        """By tenant: when the first began, and how long the last ones took."""
        self._typical: dict[str, float] = {}

    def observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None, now: float) -> None:
        if old and old.state == PLACED:
            self.ending.pop(key, None)
            for host in old.hosts if self.preemptible.pop(key, None) else ():
                del self._preemptible_on[host][key]
                if not self._preemptible_on[host]:
                    del self._preemptible_on[host]
            if new is None or (new.ended_at and new.state != PREEMPTED):
                self._note_run(old.spec.tenant, old.started_at, now)
        if new and new.state == PLACED:
            if new.spec.duration or new.spec.max_runtime:
                self.ending[key] = new
            if new.spec.preemptible:
                self.preemptible[key] = new
                for host in new.hosts:
                    self._preemptible_on.setdefault(host, {})[key] = new.spec.priority

    def weakest_on(self, host: str) -> float:
        """The lowest priority of a preemptible request there."""
        return min(self._preemptible_on[host].values()) if host in self._preemptible_on else math.inf

    def estimate(self, spec: RequestSpec) -> float:
        """It only orders waiters. Whether one could delay a reservation is judged by what it declared."""
        return min(spec.longest_run, self._typical.get(spec.tenant, math.inf))

    def _note_run(self, tenant: str, start: float, end: float) -> None:
        if tenant not in self._runs and len(self._runs) == _TENANTS_KEPT:
            del self._runs[oldest := next(iter(self._runs))]
            self._typical.pop(oldest, None)
        first, runs = self._runs.setdefault(tenant, (start, deque(maxlen=_RUNS_KEPT)))
        runs.append(max(end - start, 0.0))
        if end - first >= _KNOWN_AFTER_SECONDS:
            self._typical[tenant] = sum(runs) / len(runs)


def expected_end(record: RequestRecord, now: float) -> float:
    """Work that outlasts its duration is given twice as long, and twice again."""
    spec, start = record.spec, record.started_at
    run = spec.longest_run
    if start + run < now and run != spec.max_runtime:
        run = max(run, _SHORTEST_RUN_SECONDS)
        run *= 2 ** math.ceil(math.log2((now - start) / run))
    return start + min(run, spec.max_runtime or math.inf)
