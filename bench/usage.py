"""Learned profiles against booking each task's peak, on Google's 2011 usage series.

A task is one of the trace's jobs, and a run is one day of it. Days 1 to 5 only teach. Each later day is judged with
the profiles learned from the days before it: its runs are offered in random order to empty hosts until one is refused,
and then what the placed runs really used is added up for each host and five-minute interval. The trace has no requested
sizes, so "its peak" is read in three ways. A task asks for that peak, and gets it while it has too little history.
The targets apply to the first two readings, on the middle size of host. Nothing here depends on timing.
"""

import argparse
import sys
import tarfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from coordinator.profiles import learning
from coordinator.profiles.learning import Learned, UsageSample, sized
from scheduler.model.amounts import Amounts, parse_measured
from scheduler.model.booking import book
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.names import DEFAULT_TENANT
from scheduler.model.requests import Member, RequestSpec
from scheduler.placement import kernel
from scheduler.placement.table import Counts, HostTable

_PER_POINT = {"cpu": 1, "memory": 2**30}
"""The trace is in percent. A point of it is taken as a core, or a GiB."""
_INTERVAL_SECONDS = 300
_LEARNING_DAYS = 5
_CLUSTER_POINTS = 1_600  # About half of what a day's tasks ask for, so the hosts always fill up.
_HOST_POINTS = (200, 400, 800)
_JUDGED_PEAKS, _JUDGED_HOST_POINTS = 2, 400
_LEAST_GAIN, _MOST_OVER = 0.3, 0.01

Series = Counts
"""By interval and resource, in units."""
Peak = Callable[[list[Series], Series], list[Series]]
"""Given a task's earlier runs and this one, those whose peak it asks for."""

_PEAKS: dict[str, Peak] = {
    "over its runs so far, this one included": lambda earlier, run: [*earlier, run],
    "over its earlier runs": lambda earlier, run: earlier or [run],
    "of this very run, known in advance": lambda _, run: [run],
}


class Task(NamedTuple):
    asked: Amounts
    learned: Amounts
    used: Series


class Outcome(NamedTuple):
    placed: float
    """On an average day."""
    over: float
    """The share of the hosts' intervals in which either resource is over capacity."""
    memory_over: float


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.usage", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds google-2011-usage/")
    parser.add_argument("--orders", type=int, default=20, help="random orders for each day (default: %(default)s)")
    options = parser.parse_args()
    runs = read_runs(options.data / "google-2011-usage" / "GCD_VMs.tar.gz")
    print("| a task's peak | host | tasks by peak | by profile | gain | over by peak | by profile | in memory |")
    met = True
    for number, (title, peak) in enumerate(_PEAKS.items()):
        days = judged_days(runs, peak)
        for points in _HOST_POINTS:
            plain = fill(days, lambda task: task.asked, points, options.orders)
            learned = fill(days, lambda task: task.learned, points, options.orders)
            gain = learned.placed / plain.placed - 1
            print(
                f"| {title} | {points}% | {plain.placed:.1f} | {learned.placed:.1f} | {gain:.1%} "
                f"| {plain.over:.2%} | {learned.over:.2%} | {learned.memory_over:.2%} |",
                flush=True,
            )
            if number < _JUDGED_PEAKS and points == _JUDGED_HOST_POINTS:
                met &= gain >= _LEAST_GAIN and learned.over < _MOST_OVER
    print("The targets are met." if met else "A target is missed.")
    sys.exit(0 if met else 1)


def read_runs(archive: Path) -> dict[int, dict[str, Series]]:
    """By day and job."""
    runs: dict[int, dict[str, Series]] = defaultdict(dict)
    with tarfile.open(archive) as files:
        for entry in files:
            if file := files.extractfile(entry):
                _, job, day = entry.name.rsplit("_", 2)
                runs[int(day)][job] = np.array([_units(line.split()) for line in file.read().decode().splitlines()])
    return runs


def judged_days(runs: dict[int, dict[str, Series]], peak: Peak) -> list[list[Task]]:
    profiles: dict[str, Learned] = {}
    earlier: dict[str, list[Series]] = defaultdict(list)
    days = []
    for day in sorted(runs):
        tasks = []
        for job, used in sorted(runs[day].items()):
            asked = _amounts(np.concatenate(peak(earlier[job], used)).max(axis=0).tolist())
            profile = profiles.get(job, Learned(DEFAULT_TENANT, job))
            tasks.append(Task(asked, _booked(asked, profile), used))
            samples = [
                UsageSample(n * _INTERVAL_SECONDS, _amounts(row)) for n, row in enumerate(used.tolist(), start=1)
            ]
            profiles[job] = learning.with_run(profile, learning.summarise(str(day), asked, samples))
            earlier[job].append(used)
        if day > _LEARNING_DAYS:
            days.append(tasks)
    return days


def _booked(asked: Amounts, profile: Learned) -> Amounts:
    member = Member(asked, profile=profile.name, margin=learning.DEFAULT_MARGIN)
    return sized(RequestSpec("task", (member,)), {}, {profile.name: profile}).members[0].resources


def fill(days: list[list[Task]], size: Callable[[Task], Amounts], host_points: int, orders: int) -> Outcome:
    capacity = _units([str(host_points)] * len(_PER_POINT))
    placed, over = [], []
    for tasks in days:
        # A task that no host could hold, booked either way, is left out of both.
        possible = [task for task in tasks if (np.array([*task.learned.values()]) <= capacity).all()]
        possible = [task for task in possible if (np.array([*task.asked.values()]) <= capacity).all()]
        for seed in range(orders):
            offered = Random(seed).sample(possible, len(possible))
            hosts = _place(offered, size, _amounts(capacity), _CLUSTER_POINTS // host_points)
            placed.append(sum(map(len, hosts)))
            over += [np.sum(series, axis=0) > capacity for series in hosts]
    intervals = np.concatenate(over)
    return Outcome(float(np.mean(placed)), float(intervals.any(axis=1).mean()), float(intervals[:, 1].mean()))


def _place(tasks: list[Task], size: Callable[[Task], Amounts], capacity: Amounts, count: int) -> list[list[Series]]:
    """What runs on each host that is in use, at the first refusal."""
    table = HostTable()
    for number in range(count):
        table.put(Host(HostRecord(HostSpec(f"h{number}", capacity), number), Usage(), 0))
    running: dict[str, list[Series]] = defaultdict(list)
    for task in tasks:
        spec = RequestSpec("task", (Member(size(task)),))
        if (grants := kernel.plan(table, spec)) is None:
            return list(running.values())
        for name, usage in book(table.hosts, spec, grants).items():
            table.put(Host(table.hosts[name].record, usage, 0))
            running[name].append(task.used)
        table.packer.learn(spec)
    sys.exit("A day's tasks did not fill the hosts, so the two ways of booking cannot be compared.")


def _units(points: Sequence[str]) -> list[int]:
    pairs = zip(_PER_POINT.items(), points, strict=True)
    return [parse_measured(resource, Decimal(text) * factor, resource) for (resource, factor), text in pairs]


def _amounts(units: Sequence[int]) -> Amounts:
    return dict(zip(_PER_POINT, units, strict=True))


if __name__ == "__main__":
    main()
