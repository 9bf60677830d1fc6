"""Where the processor time of a run went."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ringyard.local.cluster import LocalCluster


@contextmanager
def cpu_seconds(cluster: LocalCluster) -> Iterator[dict[str, float]]:
    """Yield a map, filled on leaving, from each process's name to the seconds that it ran meanwhile."""
    pids = {each.name: each.pid for each in cluster.processes if each.running} | {"load generator": os.getpid()}
    before = {name: _seconds_so_far(pid) for name, pid in pids.items()}
    spent: dict[str, float] = {}
    yield spent
    spent.update({name: _seconds_so_far(pid) - before[name] for name, pid in pids.items()})


def _seconds_so_far(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system
