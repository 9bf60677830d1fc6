"""Replay a trace through three replicas on a real ZooKeeper, and kill one with SIGKILL halfway.

The victim is the coordinator unless --victim names another. Exits with 1 unless the recount is clean.
"""

import argparse
import asyncio
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ringyard import Client
from ringyard.cli import output
from ringyard.cli.replaying import show_report
from ringyard.client.settings import DEFAULT_TIMEOUT_SECONDS, read_settings
from ringyard.local.cluster import LocalCluster, replica_names
from ringyard.replay.formats import DEFAULT_FORMAT, FORMATS, read_trace
from ringyard.replay.report import ReplayReport, summarize
from ringyard.replay.sending import PLACING, Advance, send_trace
from ringyard.replay.trace import Trace

_REPLICAS = 3


def replay_with_kill(cluster: LocalCluster, trace: Trace, victim: str, clients: int) -> ReplayReport:
    answered = 0

    @contextmanager
    def progress(title: str, total: int | None) -> Iterator[Advance]:
        with output.progress(title, total) as advance:

            def kill_halfway(steps: int) -> None:
                nonlocal answered
                advance(steps)
                answered += steps
                if answered >= len(trace.pods) // 2 and victim in cluster.live:
                    cluster.kill(victim)

            yield kill_halfway if title == PLACING else advance

    settings = read_settings(cluster.urls, "", DEFAULT_TIMEOUT_SECONDS)
    return summarize(asyncio.run(send_trace(trace, settings, clients, progress)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the trace's files")
    parser.add_argument("--format", choices=FORMATS, default=DEFAULT_FORMAT)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--victim", choices=replica_names(_REPLICAS))
    arguments = parser.parse_args()
    trace = read_trace(arguments.format, arguments.files)
    with tempfile.TemporaryDirectory() as folder, LocalCluster(Path(folder), _REPLICAS) as cluster:
        with Client(cluster.urls) as client:
            coordinator = client.get_cluster().coordinator
        victim = arguments.victim or coordinator or cluster.live[0]
        report = replay_with_kill(cluster, trace, victim, arguments.clients)
        print(f"Killed {victim} after {len(trace.pods) // 2:,} answers; the coordinator was {coordinator}.\n")
    show_report(report)
    return 0 if report.clean else 1


if __name__ == "__main__":
    sys.exit(main())
