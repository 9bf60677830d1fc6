"""Exponential back-off, for loops that decide for themselves what to try again and how to wait."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from tenacity import RetryCallState, Retrying, wait_exponential


@dataclass(frozen=True)
class Backoff:
    """Pauses that start at `first_seconds` and double up to `longest_seconds`. It reads no clock and never sleeps."""

    first_seconds: float
    longest_seconds: float

    def after(self, failures: int, jitter: Random | None = None) -> float:
        """The pause after so many failures in a row, counted from 1. With `jitter`, between half of it and all."""
        retrying = Retrying(wait=wait_exponential(self.first_seconds, self.longest_seconds))
        state = RetryCallState(retrying, None, (), {})
        state.attempt_number = failures
        seconds = retrying.wait(state)
        return jitter.uniform(seconds / 2, seconds) if jitter else seconds

    def pauses(self) -> Iterator[float]:
        """The pause after each failure in turn, without end."""
        return map(self.after, itertools.count(1))
