"""Replay Huawei's topology trace on clusters of several sizes, and check every rule and every refusal."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from ringyard.client.settings import read_settings
from ringyard.local.cluster import LocalCluster
from ringyard.replay.formats import read_trace
from ringyard.replay.report import summarize
from ringyard.replay.sending import send_trace

_CLIENTS = 8
_CALL_SECONDS = 120


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.topology", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="the hosts, the racks and one list of VMs")
    parser.add_argument("--shards", type=int, nargs="+", default=[3, 16], metavar="N")
    options = parser.parse_args()
    trace, clean = read_trace("huawei-topology", options.files), True
    for shards in options.shards:
        # Sixteen processes may starve each other on a small machine, and a takeover is not what is measured.
        with (
            tempfile.TemporaryDirectory() as folder,
            LocalCluster(Path(folder), shards, flags={"session-timeout": "30s"}) as cluster,
        ):
            report = summarize(
                asyncio.run(send_trace(trace, read_settings(cluster.urls, None, _CALL_SECONDS), _CLIENTS))
            )
        counts = f"{report.placed} placed, refused {report.refusals}, {report.allocation['cpu'].percent}% of cpu"
        print(f"{shards} shards: {counts}, {len(report.faults)} faults")
        for fault in report.faults[:10]:
            print(f"  {fault}")
        clean &= report.clean
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    main()
