"""Run the comparisons in one go, and hold their ratios against the targets. Nothing else should be running."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from bench.history import measure_history_pages, measure_history_rate
from bench.kinds import KINDS, measure_kinds
from bench.load import LoadFailed
from bench.near_full import measure_near_full
from bench.neighbours import measure_neighbours
from bench.queue_kinds import measure_queue_kinds
from bench.replicas import measure_replicas
from bench.scale import Filling, measure_scale
from bench.secured import measure_secured
from bench.site import CLIENTS, progress
from bench.speed import measure_gangs, measure_lanes, measure_speed
from bench.targets import measure_peer, plot, targets
from ring.errors import Fault
from ringyard import RingyardError
from scheduler.model.limits import WAITERS

_PARTS = (
    *("speed", "placement", "secured", "kinds", "kinds-at-scale", "kinds-on-replicas", "neighbours", "near-full"),
    *("lanes", "history", "history-pages", "replicas", "scale", "scale-singles"),
)
_FILLINGS: dict[str, Filling] = {"scale": "gangs", "scale-singles": "singles"}

Step = tuple[str, Callable[[], dict[str, Any]]]


def _steps(options: argparse.Namespace) -> Iterator[Step]:
    hosts, requests, parts = options.hosts, options.requests, options.only or _PARTS
    pods = max(requests // 10, 20)
    if "speed" in parts:
        yield "speed", partial(measure_speed, hosts, requests)
        if options.kube:
            yield "kube-scheduler", partial(measure_peer, options.kube, hosts=hosts, requests=pods, clients=CLIENTS)
        yield "gangs", partial(measure_gangs, hosts, hosts // 5)
    if "placement" in parts and options.placement:
        yield "Placement", partial(measure_peer, options.placement, hosts=hosts, requests=200, clients=8)
    if "secured" in parts:
        yield "secured", partial(measure_secured, hosts, requests)
    if "lanes" in parts:
        yield "lanes", partial(measure_lanes, hosts, requests)
    if "history" in parts:
        yield "history", partial(measure_history_rate, hosts, requests)
    if "history-pages" in parts:
        yield "history pages", partial(measure_history_pages, 10 * options.large)
    kinds = partial(measure_kinds, requests=requests // 8, only=options.kind or ())
    if "kinds" in parts:
        yield "kinds", partial(kinds, hosts)
        yield from [] if options.kind else [("queue kinds", partial(measure_queue_kinds, hosts, requests))]
        for apps in (50, 1) if options.kube else ():
            sizes = {"hosts": hosts, "requests": pods // 2, "clients": CLIENTS, "apps": apps}
            yield f"kube-scheduler, {apps} apps", partial(measure_peer, options.kube, "--kinds", **sizes)
    if "kinds-at-scale" in parts:
        yield from [] if "kinds" in parts else [("kinds", partial(kinds, hosts))]
        yield "kinds, 10 times the hosts", partial(kinds, 10 * hosts)
    if "kinds-on-replicas" in parts:
        yield "kinds, 8 replicas", partial(kinds, hosts, replicas=8)
    if "neighbours" in parts:
        yield "neighbours", partial(measure_neighbours, hosts, min(WAITERS, 10 * hosts), max(requests / 2000, 2))
    if "near-full" in parts:
        yield "near full", partial(measure_near_full, hosts, requests // 2)
    if "replicas" in parts:
        for count in (1, 3, 8):
            yield f"{count} replicas", partial(measure_replicas, hosts, count, requests // 2)
    for part, filling in _FILLINGS.items():
        if part in parts:
            yield f"large, {filling}", partial(measure_scale, options.large, filling, requests)


def _run(name: str, step: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Also notes how much of the processors' time a hypervisor gave to others, which spoils a comparison."""
    progress(f"measuring {name}")
    psutil.cpu_times_percent()
    figures = step()
    figures["stolen_percent"] = getattr(psutil.cpu_times_percent(), "steal", 0.0)
    print(f"{name}: {_shown(figures)}", flush=True)
    return figures


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"\n  {k}: {_shown(v)}" if isinstance(v, dict) else f"{k} {_shown(v)}" for k, v in value.items()
        )
    return f"{value:,.2f}" if isinstance(value, float) else str(value)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, help="run only these parts")
    parser.add_argument("--kind", nargs="+", choices=KINDS, help="measure only these kinds, beside the plain one")
    parser.add_argument("--kube", type=Path, metavar="SCRIPT", help="the script that measures kube-scheduler")
    parser.add_argument("--placement", type=Path, metavar="SCRIPT", help="the script that measures OpenStack Placement")
    parser.add_argument("--hosts", type=int, default=5_000, metavar="N", help="default 5,000")
    parser.add_argument("--requests", type=int, default=20_000, metavar="N", help="timed requests; default 20,000")
    parser.add_argument("--large", type=int, default=100_000, metavar="N", help="hosts at full scale; default 100,000")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="save an SVG; needs --kube and the speed part")
    options = parser.parse_args()
    for script in (options.kube, options.placement):
        if script and not script.is_file():
            parser.error(f"{script} is not a file")
    if "placement" in (options.only or ()) and not options.placement:
        parser.error("the placement part needs --placement")
    if options.plot and not (options.kube and "speed" in (options.only or _PARTS)):
        parser.error("--plot needs --kube and the speed part")
    try:
        results = {name: _run(name, step) for name, step in _steps(options)}
    except (Fault, LoadFailed, OSError, RingyardError) as error:
        sys.exit(f"The run does not count: {error}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.plot:
        options.plot.write_text(plot(results))
    reached = list(targets(results))
    print("", *reached, sep="\n")
    sys.exit(0 if all(target.met for target in reached) else 1)


if __name__ == "__main__":
    main()
