"""The benchmark targets, the peers that they compare with, and the plot of both.

Each target is a ratio within one run. The scripts that measure the peers are kept outside this repository, with the
peers' binaries.

Each takes --hosts, --requests, --clients, --port (the first of three) and --timeout, and ends with a line of JSON.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from bench.load import LoadFailed
from ringyard.local.process import PortClaims

Results = Mapping[str, Mapping[str, Any]]

_SHARES = {"quota": 0.5, "prefer": 0.5, "image": 0.5, "pool": 0.3, "apart": 0.3, "spread": 0.3, "3": 0.2, "8": 0.2}
"""Of the plain rate, by the first word of a kind."""
_QUEUE_SHARES = {"joining": 0.2, "starts": 0.2, "preemption": 0.1}
_IN_KUBE = {
    "prefer": (50, "prefer"),
    "apart, 50 groups": (50, "apart"),
    "apart, one group": (1, "apart"),
    "spread, 50 groups": (50, "spread"),
    "spread, one group": (1, "spread"),
}


class Target(NamedTuple):
    name: str
    value: float
    bound: float
    at_least: bool

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.at_least else self.value <= self.bound

    def __str__(self) -> str:
        bound = f"{'at least' if self.at_least else 'at most'} {self.bound:.3g}"
        return f"{self.name:<58}{self.value:>9.2f}   {bound:<15}{'met' if self.met else 'SHORT'}"


def targets(results: Results) -> Iterator[Target]:
    """Those for which the run has both sides."""
    kube, speed = results.get("kube-scheduler"), results.get("speed")
    if kube and speed:
        rate = kube["end_to_end_per_s"]
        yield Target("placements/s, one per call, over kube-scheduler's", speed["per_second"] / rate, 10, True)
        yield Target("placements/s in batches, over kube-scheduler's", speed["batch_per_second"] / rate, 25, True)
        yield Target(
            "median latency, over kube-scheduler's", speed["single_p50_ms"] / kube["single_p50_ms"], 0.5, False
        )
        yield Target(
            "failover time, over kube-scheduler's", speed["failover_seconds"] / kube["failover_s"], 1 / 3, False
        )
        yield Target(
            "instances/s in gangs, over kube-scheduler's", results["gangs"]["instances_per_second"] / rate, 100, True
        )
    yield from _of_kinds(results)
    yield from _of_neighbours(results.get("neighbours", {}))
    if queue := results.get("queue kinds"):
        for name, share in _QUEUE_SHARES.items():
            rate = queue[name]["per_second"] / queue["plain"]["per_second"]
            yield Target(f"rate of the queue's {name}, over the plain one", rate, share, True)
        yield Target("ms of event-loop lag beside blocked urgent waiters", queue["blocked"]["lag_ms"], 250, False)
    if history := results.get("history"):
        share = history["on_per_second"] / history["off_per_second"]
        yield Target("plain rate with history, over the rate without", share, 0.8, True)
    if pages := results.get("history pages"):
        for name, cost in pages["large"].items():
            yield Target(f"cost of a history page '{name}' at 10 times the size", cost / pages["small"][name], 2, False)
    if full := results.get("near full"):
        yield Target(
            "rate at 95% occupancy, over the empty cluster's", full["per_second"] / full["empty_per_second"], 0.7, True
        )
    for filling in ("gangs", "singles"):
        if large := results.get(f"large, {filling}"):
            cost = large["cpu_us"] / large["empty_cpu_us"]
            yield Target(f"cost of a request at full scale ({filling}), over small", cost, 1.5, False)
            yield Target(
                f"MB in a replica at full scale ({filling})", max(large["replica_mb"], large["survivor_mb"]), 600, False
            )


def _of_neighbours(floods: Mapping[str, Any]) -> Iterator[Target]:
    for flood, figures in floods.items():
        for call in figures if isinstance(figures, dict) else ():
            if usual := figures.get(f"usual_{call}"):
                name = f"latency of '{call.removesuffix('_ms')}' beside {flood}, over usual"
                yield Target(name, figures[call] / usual, 3, False)


def _of_kinds(results: Results) -> Iterator[Target]:
    kinds = {name: each for name, each in results.get("kinds", {}).items() if isinstance(each, dict)}
    for name, figures in kinds.items():
        rate = figures["per_second"]
        if share := _SHARES.get(name.split()[0].rstrip(",")):
            yield Target(f"rate of '{name}', over the plain one", rate / kinds["plain"]["per_second"], share, True)
        apps, peer_name = _IN_KUBE.get(name, (0, ""))
        if kube := results.get(f"kube-scheduler, {apps} apps"):
            yield Target(f"rate of '{name}', over kube-scheduler's", rate / kube[f"{peer_name}_per_s"], 5, True)
        if large := results.get("kinds, 10 times the hosts", {}).get(name):
            yield Target(f"cost of '{name}' on 10 times the hosts", large["cpu_us"] / figures["cpu_us"], 2, False)


_LIMIT_SECONDS = 900


def measure_peer(script: Path, *switches: str, **flags: int) -> dict[str, Any]:
    with closing(PortClaims()) as ports:
        flags |= {"port": ports.claim(3), "timeout": _LIMIT_SECONDS}
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        with subprocess.Popen(
            [sys.executable, script, *switches, *arguments], stdout=subprocess.PIPE, text=True
        ) as peer:
            try:
                output, _ = peer.communicate()
            finally:
                peer.terminate()  # Not a kill: the script has servers of its own to stop.
    if peer.returncode != 0:
        raise LoadFailed(f"{script} exited with status {peer.returncode}")
    figures: dict[str, Any] = json.loads(output.splitlines()[-1])
    return figures


_WIDTH, _LEFT, _LONGEST, _ROW = 720, 250, 370, 58
_FONT = 'font-family="sans-serif" font-size="13"'
_COLOURS = {"Ringyard": "#1f6feb", "kube-scheduler": "#9aa4b2"}


def plot(results: Results) -> str:
    speed, kube = results["speed"], results["kube-scheduler"]
    rows = [
        ("Placements/s, one per call", speed["per_second"], kube["end_to_end_per_s"]),
        ("Placements/s, in batches", speed["batch_per_second"], kube["end_to_end_per_s"]),
        ("Median latency, ms (less is better)", speed["single_p50_ms"], kube["single_p50_ms"]),
        ("Failover, s (less is better)", speed["failover_seconds"], kube["failover_s"]),
    ]
    height = 44 + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" {_FONT}>',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
    ]
    for number, (name, colour) in enumerate(_COLOURS.items()):
        left = _LEFT + 100 * number
        parts.append(f'<rect x="{left}" y="12" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{left + 17}" y="23">{name}</text>')
    for row, (title, *values) in enumerate(rows):
        top = 42 + _ROW * row
        parts.append(f'<text x="{_LEFT - 12}" y="{top + 25}" text-anchor="end">{title}</text>')
        for number, (value, colour) in enumerate(zip(values, _COLOURS.values(), strict=True)):
            y, width = top + 21 * number, _LONGEST * value / max(values)
            label = f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="19" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + width + 6:.1f}" y="{y + 14}">{label}</text>')
    return "\n".join([*parts, "</svg>\n"])
