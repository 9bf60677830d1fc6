"""Measure what a job uses, and keep a bounded history of it."""

import contextlib
import os
import resource
import sys
import time
from collections.abc import Sequence

import psutil

from ringyard.agent.job_plan import Sample

MOST_SAMPLES = 200

_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
_SLACK_BYTES = 4 * 2**20


class History:
    """As a job goes on, samples are joined: cpu by its mean, and memory by its peak."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float, int]] = []  # Seconds, core-seconds and bytes.
        self._least_seconds = 1.0

    def add(self, seconds: float, cpu: float, memory: int) -> None:
        self._append((seconds, cpu * seconds, memory))
        while len(self._spans) >= MOST_SAMPLES:
            spans, self._spans = self._spans, []
            self._least_seconds *= 2
            for span in spans:
                self._append(span)

    def samples(self) -> list[Sample]:
        samples, at = [], 0.0
        for seconds, work, memory in self._spans:
            at += seconds
            samples.append(Sample(round(at, 3), round(work / seconds, 3), memory))
        return samples

    def _append(self, span: tuple[float, float, int]) -> None:
        if self._spans and self._spans[-1][0] < self._least_seconds:
            seconds, work, memory = self._spans.pop()
            span = (seconds + span[0], work + span[1], max(memory, span[2]))
        self._spans.append(span)


class Meter:
    def __init__(self) -> None:
        self.history = History()
        self.measured_at = time.monotonic()
        self._work = 0.0

    def record(self, cpu: float, memory: int) -> None:
        now = time.monotonic()
        self.history.add(max(now - self.measured_at, 0.001), cpu, memory)
        self.measured_at = now

    def measure_last(self) -> None:
        """The kernel knows the largest process's peak, even if it fell between two samples."""
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * _MAXRSS_BYTES
        inherited = psutil.Process().memory_info().rss + _SLACK_BYTES  # Each child begins as a copy of this process.
        seen = max((each.memory for each in self.history.samples()), default=0)
        self.measure((), peak if peak > max(seen + _SLACK_BYTES, inherited) or not seen else 0)

    def measure(self, processes: Sequence[psutil.Process], memory: int = 0) -> int:
        """Record the use of these and of all that have ended. Returns their resident bytes."""
        own = os.times()
        work = own.children_user + own.children_system
        for process in processes:
            with contextlib.suppress(psutil.Error), process.oneshot():
                work += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        self.record(max(work - self._work, 0) / max(time.monotonic() - self.measured_at, 0.01), memory)
        self._work = max(work, self._work)
        return memory
