"""What `pack` achieves on traces: the GPUs allocated on Alibaba's lists, and the hosts needed for Huawei-East-1."""

import argparse
import csv
import gzip
import math
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np

from ringyard.replay.simulation.cluster import POLICIES, Heuristic
from ringyard.replay.simulation.formats import read_workload
from ringyard.replay.simulation.run import TraceArrival, TraceWorkload, simulate
from scheduler.model.amounts import GPU
from scheduler.model.requests import Grant, RequestSpec
from scheduler.placement import fit
from scheduler.placement.devices import grant_on
from scheduler.placement.table import HostTable

_FIRST_SEED = 42
_DEMAND = 1.3
_SHARDS = 3
_SECONDS_APART = 0.001  # So that a digest is up to a hundred placements old.
_EARLIEST_REFUSAL = 93
_MARGIN = 0.3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.packing", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds alibaba-gpu-2023/ and huawei-east-1/")
    parser.add_argument("--only", choices=["alibaba", "huawei"])
    parser.add_argument("--host", default="80,180", metavar="CORES,GIB", help="Huawei's hosts (default: %(default)s)")
    parser.add_argument("--lists", nargs="+", metavar="NAME", help="only these of Alibaba's pod lists, such as default")
    parser.add_argument("--seeds", type=int, default=10, metavar="N", help="orders of each pod list; default 10")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("--seeds must be at least 2")
    met = True
    if options.only != "huawei":
        met &= _alibaba(
            options.data / "alibaba-gpu-2023", options.lists, range(_FIRST_SEED, _FIRST_SEED + options.seeds)
        )
    if options.only != "alibaba":
        met &= _huawei(options.data / "huawei-east-1", *map(int, options.host.split(",")))
    print("All targets are met." if met else "A target is missed.")
    sys.exit(0 if met else 1)


def _alibaba(folder: Path, lists: list[str] | None, seeds: range) -> bool:
    published, met = _published(folder), True
    known = sorted({name for name, _ in published}, key=lambda name: (name != "default", name))
    if unknown := set(lists or ()) - set(known):
        sys.exit(f"No pod list is named {min(unknown)}. The lists are {', '.join(known)}.")
    print("| pod list | strategy | shards | allocated | deviation | first refusal | earliest | published |")
    for name in lists or known:
        files = [folder / "openb_node_list_gpu_node.csv", folder / f"openb_pod_list_{name}.csv.gz"]
        listed = read_workload("alibaba-gpu", files)
        workloads, fgd = [_inflated(listed, Random(seed)) for seed in seeds], published[name, "FGD"]
        allocated, first_refusal = _row(f"{name} | pack", workloads, _SHARDS, POLICIES["pack"], fgd)
        met &= allocated >= fgd - _MARGIN
        if name == "default":
            met &= allocated >= fgd and first_refusal >= _EARLIEST_REFUSAL
            for shards in (1, 16):
                _row(f"{name} | pack", workloads, shards, POLICIES["pack"], fgd)
            _row(
                f"{name} | best fit on cpu and gpu",
                workloads,
                1,
                Heuristic(_paper_best_fit),
                published[name, "BestFit"],
            )
            _row(f"{name} | best-fit", workloads, _SHARDS, POLICIES["best-fit"], published[name, "BestFit"])
    return met


def _published(folder: Path) -> dict[tuple[str, str], float]:
    """By pod list and policy, the mean over seeds at 130%."""
    runs = defaultdict(list)
    with gzip.open(folder / "published_allocation.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            name, policy = row["workload"].removeprefix("openb_pod_list_"), row["sc_policy"].rpartition("-")[2]
            runs[name, policy].append(float(row["130"]))
    return {key: statistics.fmean(values) for key, values in runs.items()}


def _inflated(listed: TraceWorkload, random: Random) -> TraceWorkload:
    """Shuffled, then cut, or lengthened by draws from the list, to 130% of the GPUs. Nothing departs."""

    def gpu(arrival: TraceArrival) -> int:
        return arrival.member.resources.get(GPU, 0)

    pods = random.sample(listed.arrivals, len(listed.arrivals))
    excess = sum(map(gpu, pods)) - _DEMAND * sum(host.capacity[GPU] for host in listed.hosts)
    if excess > 0:
        while excess > 0:
            excess -= gpu(pods.pop())
    else:
        while (excess := excess + gpu(drawn := random.choice(listed.arrivals))) <= 0:
            pods.append(drawn)
    return replace(
        listed, arrivals=[TraceArrival(pod.id, pod.member, n * _SECONDS_APART) for n, pod in enumerate(pods)]
    )


def _row(
    title: str, workloads: list[TraceWorkload], shards: int, policy: Heuristic, published: float
) -> tuple[float, float]:
    shares = [simulate(workload, shards, policy).summary.allocation[GPU] for workload in workloads]
    finals, firsts = [share.final for share in shares], [share.at_first_refusal or 0 for share in shares]
    figures = statistics.fmean(finals), statistics.stdev(finals), statistics.fmean(firsts), min(firsts), published
    print(f"| {title} | {shards} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)
    return figures[0], figures[2]


def _paper_best_fit(table: HostTable, spec: RequestSpec) -> tuple[Grant, ...] | None:
    """Ringyard's best fit counts memory too, which the paper leaves aside."""
    mask = fit.fitting(table, spec.members[0])
    room = sum(table.columns[name].free / table.columns[name].capacity.max() for name in ("cpu", GPU))
    row = int(np.where(mask, room, np.inf).argmin())
    return (grant_on(table.hosts[table.names[row]], spec, 0, 1),) if mask[row] else None


def _huawei(folder: Path, cores: int, gib: int) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        inventory = Path(scratch, "hosts.csv")
        inventory.write_text("\n".join(["name,cpu,memory", *(f"h{n},{cores},{gib}Gi" for n in range(1, 1000))]))
        workload = read_workload("huawei-east", [inventory, folder / "Huawei-East-1-lt.csv.gz"])
    bound = _lower_bound(workload)
    print(f"Huawei-East-1 on hosts of {cores} cores and {gib} GiB, in {_SHARDS} shards. Lower bound: {bound}")
    fewest = {}
    for name in ("pack", "best-fit", "first-fit"):
        fewest[name] = _fewest_hosts(workload, bound, POLICIES[name])
        print(f"| {name} | {fewest[name]} |", flush=True)
    return fewest["pack"] == min(fewest.values())


def _fewest_hosts(workload: TraceWorkload, bound: int, policy: Heuristic) -> int:
    """Every count is tried in turn, since one more host does not always help."""
    for count in range(bound, len(workload.hosts) + 1):
        fewer = replace(workload, hosts=workload.hosts[:count])
        if not simulate(fewer, _SHARDS, policy, until_refusal=True).summary.refused:
            return count
    sys.exit("No number of such hosts serves the trace; is the largest VM larger than one?")


def _lower_bound(workload: TraceWorkload) -> int:
    """The hosts that the peak demand for one resource would fill, if nothing were stranded."""
    arrivals, bound = workload.arrivals, 0
    events = [(each.at, 1, each.member) for each in arrivals]
    events += [(each.at + each.duration, -1, each.member) for each in arrivals if each.duration is not None]
    events.sort(key=lambda event: event[:2])
    for resource, capacity in workload.hosts[0].capacity.items():
        peak = np.cumsum([sign * member.resources.get(resource, 0) for _, sign, member in events]).max()
        bound = max(bound, math.ceil(peak / capacity))
    return bound


if __name__ == "__main__":
    main()
