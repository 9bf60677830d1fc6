import pytest

from ring.meter import Meter
from ringyard.server.metrics.monitor import STEP_SECONDS, STEPS, CountHistory, series


def history_of(*events):
    """Each event is a step, a number of placements, and how long each took."""
    history = CountHistory(meter := Meter())
    for step, count, seconds in events:
        for _ in range(count):
            meter.count("placement", "shard")
            meter.time("submit", seconds)
        history.note(step * STEP_SECONDS + 1)
    return history


def test_replicas_are_added_before_percentiles_are_taken():
    fast, slow = history_of((100, 90, 0.004), (102, 5, 0.004)), history_of((100, 10, 0.7))
    found = series(100, 3, [fast.packed(100, 3), slow.packed(100, 3), b"another release"])
    assert found["times"] == [505, 510, 515]
    assert found["placed"] == [20, 0, 1]
    assert found["p50"] == [pytest.approx(0.003 + 0.002 * 50 / 90, abs=1e-6), None, 0.004]
    assert found["p99"][0] == 0.95
    assert found["last_minute"]["placed"] == 1.75


def test_an_hour_is_thinned_without_losing_counts_and_older_steps_do_not_return():
    history = history_of((7, 1000, 0.1), (2000, 40, 0.1), (2001, 40, 99))
    first = 2002 - STEPS
    found = series(first, STEPS, [history.packed(first, STEPS)])
    assert len(found["times"]) == 180 and found["times"][-1] == 2002 * STEP_SECONDS
    assert found["placed"] == [0] * 179 + [4]
    assert found["p99"][-1] == 60
