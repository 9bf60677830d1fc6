"""Run an SWF log through the queue, as plain EASY backfill and in Ringyard's own order. No timing is involved.

Exits with 1 if the own order's longest wait is over 1.25 times EASY's, or a bound that was given is missed. For the
log KTH-SP2 of the Parallel Workloads Archive, give `--published-easy 92.58 --below 58`.
"""

import argparse
import sys
from pathlib import Path

from bench.targets import Target
from ring.errors import Fault
from ringyard.replay.simulation.queueing import ORDERS, start_times, summarize
from ringyard.replay.swf import read_swf

_LONGEST_WAIT_RATIO = 1.25
_EASY_ERROR_PERCENT = 2


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.swf", description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--published-easy", type=float, metavar="X", help="EASY's known mean bounded slowdown")
    parser.add_argument("--below", type=float, metavar="X", help="the bound on the own order's mean bounded slowdown")
    options = parser.parse_args()
    try:
        log = read_swf(options.log)
    except Fault as fault:
        parser.error(fault.detail)
    easy, fair = (summarize(log, start_times(log, ORDERS[order])) for order in ("easy", "fair"))
    print(f"easy: {easy}", f"fair: {fair}", "", sep="\n")
    ratio = fair.longest_wait_seconds / max(easy.longest_wait_seconds, 1)
    targets = [Target("longest wait, over EASY's", ratio, _LONGEST_WAIT_RATIO, False)]
    if published := options.published_easy:
        error = 100 * abs(easy.mean_bounded_slowdown / published - 1)
        targets.append(Target("EASY's slowdown, percent from the published one", error, _EASY_ERROR_PERCENT, False))
    if options.below:
        targets.append(Target("mean bounded slowdown", fair.mean_bounded_slowdown, options.below, False))
    print(*targets, sep="\n")
    sys.exit(0 if all(target.met for target in targets) else 1)


if __name__ == "__main__":
    main()
