"""The ratios that Ringyard is held to, each taken within one run."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

Results = Mapping[str, Mapping[str, Any]]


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
