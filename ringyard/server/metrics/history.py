"""The last hour of a replica's counts, in steps of wall time, so that those of several replicas can be added."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ring.meter import BOUNDS_SECONDS, Meter

Rows = NDArray[np.int64]

STEP_SECONDS = 5
STEPS = 3600 // STEP_SECONDS
_RATES = {"placed": "placement", "refused": "refusal", "kicks": "kick", "escalations": "escalation"}
_COLUMNS = len(_RATES) + len(BOUNDS_SECONDS) + 1
_MOST_POINTS = 180
_LATELY_SECONDS = 60
_EDGES = np.array((0, *BOUNDS_SECONDS, BOUNDS_SECONDS[-1]))


def step_at(wall_time: float) -> int:
    return int(wall_time // STEP_SECONDS)


class History:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._steps = np.full(STEPS + 1, -1)
        self._rows = np.zeros((STEPS + 1, _COLUMNS), np.int64)
        self._seen = self._totals()

    def note(self, wall_time: float) -> None:
        """Book what was counted since the last call."""
        step, totals = step_at(wall_time), self._totals()
        slot = step % len(self._steps)
        if self._steps[slot] != step:
            self._steps[slot], self._rows[slot] = step, 0
        self._rows[slot] += totals - self._seen
        self._seen = totals

    def packed(self, first: int, count: int) -> bytes:
        steps = np.arange(first, first + count)
        slots = steps % len(self._steps)
        return bytes((self._rows[slots] * (self._steps[slots] == steps)[:, None]).astype("<u4").tobytes())

    def _totals(self) -> Rows:
        return np.array([*map(self._meter.total, _RATES.values()), *self._meter.timings["submit"].counts])


def series(first: int, count: int, packed: Iterable[bytes]) -> dict[str, Any]:
    """Rates and percentiles over time, and over the last minute. Another release's columns are left out."""
    rows = np.zeros((count, _COLUMNS), np.int64)
    for each in packed:
        if len(each) == 4 * rows.size:
            rows += np.frombuffer(each, "<u4").reshape(rows.shape)
    width = -(-count // _MOST_POINTS)
    points = rows[count % width :].reshape(-1, width, _COLUMNS).sum(axis=1)
    lately = rows[-_LATELY_SECONDS // STEP_SECONDS :].sum(axis=0, keepdims=True)
    return {
        "times": [step * STEP_SECONDS for step in range(first + count % width + width, first + count + 1, width)],
        **_figures(points, width * STEP_SECONDS),
        "lately": {name: values[0] for name, values in _figures(lately, _LATELY_SECONDS).items()},
    }


def _figures(rows: Rows, seconds: int) -> dict[str, list[float | None]]:
    rates = {name: (rows[:, column] / seconds).round(3).tolist() for column, name in enumerate(_RATES)}
    buckets = rows[:, len(_RATES) :]
    return rates | {"p50": _quantiles(buckets, 0.5), "p99": _quantiles(buckets, 0.99)}


def _quantiles(buckets: Rows, share: float) -> list[float | None]:
    """Interpolated within the bucket, as Prometheus does."""
    so_far, rows = buckets.cumsum(axis=1), np.arange(len(buckets))
    rank = so_far[:, -1] * share
    at = (so_far >= rank[:, None]).argmax(axis=1)
    above = (so_far[rows, at] - rank) / np.maximum(buckets[rows, at], 1)
    seconds = (_EDGES[at + 1] - above * np.diff(_EDGES)[at]).round(6)
    return [value if any_calls else None for value, any_calls in zip(seconds.tolist(), rank > 0, strict=True)]
