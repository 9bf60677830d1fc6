"""The times of windows, against a count second by second."""

import math
from random import Random

from scheduler.model.calendar import Window


def draw(random):
    start, length = random.randrange(40), random.randint(1, 6)
    every = random.choice((0, length + random.randint(1, 8)))
    return Window((), start, math.inf if not every and random.random() < 0.2 else start + length, every)


def seconds_of(window, now):
    def is_in(second):
        since = second - window.start
        return since >= 0 and (since % window.every if window.every else since) < window.end - window.start

    return set(filter(is_in, range(now, 400)))


def test_spans_and_coincidence_agree_with_a_count():
    random, outcomes = Random(1), set()
    for _ in range(1_500):
        one, other, now = draw(random), draw(random), random.randrange(60)
        ours, span = seconds_of(one, now), one.span_at(now)
        assert (max(span.start, now) if span else None) == min(ours, default=None)
        assert not span or span.end not in ours
        outcomes.add(expected := bool(ours & seconds_of(other, now)))
        assert one.coincides(other, now) == other.coincides(one, now) == expected, (one, other, now)
    assert outcomes == {True, False}
