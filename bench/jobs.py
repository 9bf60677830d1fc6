"""What a job of `true` costs in a large array, beside its cost in a small one. Nothing else should be running.

The cost is the processor time of ZooKeeper, the replicas, four agents and all that those start, from the submit until
the last job has succeeded. Each job asks for a hundredth of a core, so a worker holds many at once.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from bench.load import LoadFailed
from bench.targets import Target
from ringyard import Client, Request
from ringyard.local.cluster import LocalCluster
from ringyard.local.process import Process, stop_all, wait_until

_WORKERS = 4
_WARM_UP_JOBS = 8
_JOB = {"resources": {"cpu": "10m"}, "run": {"command": ["true"]}}


def _agent(name: str, cluster: LocalCluster) -> Process:
    flags = ["--name", name, "--data", str(cluster.folder / name), "--engine", "none", "--url", ",".join(cluster.urls)]
    user = ["--job-user", "root"] if os.getuid() == 0 else []
    command = [sys.executable, "-m", "ringyard", "agent", "--work", *flags, *user]
    return Process(name, command, cluster.folder / f"{name}.log")


def _cpu_seconds(processes: Sequence[Process]) -> float:
    """With that of their children that have ended."""
    return float(sum(sum(psutil.Process(each.pid).cpu_times()[:4]) for each in processes))


def _cost(client: Client, servers: Sequence[Process], agents: Sequence[Process], size: int) -> float:
    """Milliseconds of processor time for each job."""
    began, before = time.monotonic(), [_cpu_seconds(each) for each in (servers, agents)]
    for request in client.submit_array(_JOB, size):
        if not isinstance(request, Request) or client.wait_for_end(request).state != "succeeded":
            raise LoadFailed(f"a job did not succeed: {request}")
    serving, working = (
        1000 * (_cpu_seconds(each) - at) / size for each, at in zip((servers, agents), before, strict=True)
    )
    seconds = time.monotonic() - began
    print(
        f"{size:,} jobs in {seconds:.0f} s; each took {serving:.1f} ms of servers and {working:.1f} ms of workers",
        flush=True,
    )
    return serving + working


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.jobs", description=__doc__)
    parser.add_argument(
        "--jobs", type=int, default=2_000, metavar="N", help="the small array has a tenth; default 2,000"
    )
    options = parser.parse_args()
    if options.jobs < 10:
        parser.error("--jobs must be at least 10")
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        client = stack.enter_context(Client(cluster.urls))
        agents = [_agent(f"w{number}", cluster) for number in range(_WORKERS)]
        stack.callback(stop_all, agents)
        for agent in agents:
            agent.start()
        wait_until(lambda: len(list(client.list_hosts())) == _WORKERS, "the workers to register", agents, 60)
        sizes = _WARM_UP_JOBS, options.jobs // 10, options.jobs
        _, small, large = (_cost(client, cluster.processes, agents, size) for size in sizes)
    print(
        target := Target("a job's processor time, over that among a tenth as many", large / small, 1.5, at_least=False)
    )
    sys.exit(0 if target.met else 1)


if __name__ == "__main__":
    main()
