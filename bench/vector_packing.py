"""Place tight vector-packing instances, each as one request onto exactly its optimal number of hosts.

The folder holds SET.tar.gz and SET_summary_known.tsv for each set of the data published with "Classification and
evaluation of the algorithms for vector bin packing" (Vectorpack/experiments_vector_paper, MIT). Taken are the
instances with a known optimum, up to 5 dimensions and 120 items, that are at least 90% full in some dimension.
Exits with 1 unless at least 90% are placed and none gets `no_room`.
"""

import argparse
import csv
import statistics
import sys
import tarfile
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ringyard import Client, Refused
from ringyard.local.cluster import LocalCluster
from scheduler.placement.table import Counts
from scheduler.solver.problem import Impossible, Problem, Solved
from scheduler.solver.stages import solve

_MOST_DIMENSIONS = 5
_MOST_ITEMS = 120
_LEAST_FULL_PERCENT = 90
_TARGET_PERCENT = 90
_BUDGET_SECONDS = 5.0
_REPLICAS = 3
_OUTCOMES = ("placed", "undecided", "no_room")


@dataclass(frozen=True)
class Instance:
    family: str
    name: str
    bins: int
    capacity: Counts
    sizes: Counts
    counts: Counts

    @property
    def selected(self) -> bool:
        small = len(self.capacity) <= _MOST_DIMENSIONS and self.counts.sum() <= _MOST_ITEMS
        full = 100 * (self.counts @ self.sizes) >= _LEAST_FULL_PERCENT * self.bins * self.capacity
        return bool(small and full.any() and (self.sizes >= 0).all())


Outcome = tuple[str, list[tuple[int, int]]]
"""Its name, and for each item placed its row and bin."""


def read_instances(folder: Path) -> Iterator[Instance]:
    for summary in sorted(folder.glob("*_summary_known.tsv")):
        family = summary.name.removesuffix("_summary_known.tsv")
        with summary.open(newline="") as rows:
            optimum = {row["instance_name"]: int(row["OPT"]) for row in csv.DictReader(rows, delimiter="\t")}
        with tarfile.open(folder / f"{family}.tar.gz") as archive:
            for entry in archive:
                name = Path(entry.name).stem
                if optimum.get(name, -1) > 0 and (file := archive.extractfile(entry)):
                    dimensions, *numbers = map(int, file.read().split())
                    items = np.array(numbers[dimensions + 1 :]).reshape(numbers[dimensions], dimensions + 1)
                    capacity = np.array(numbers[:dimensions])
                    yield Instance(family, name, optimum[name], capacity, items[:, :-1], items[:, -1])


def first_fit_decreasing(instance: Instance) -> bool:
    """Items go in falling order of their summed shares of a bin."""
    items = np.repeat(instance.sizes, instance.counts, axis=0)
    free = np.tile(instance.capacity, (instance.bins, 1))
    for item in items[np.argsort(-(items / instance.capacity).sum(axis=1), kind="stable")]:
        fitting = np.flatnonzero((free >= item).all(axis=1))
        if not len(fitting):
            return False
        free[fitting[0]] -= item
    return True


def problem_of(instance: Instance) -> Problem:
    free = np.tile(instance.capacity, (instance.bins, 1))
    fits = np.where(instance.sizes > 0, instance.capacity // np.maximum(instance.sizes, 1), _MOST_ITEMS).min(axis=1)
    slots = np.tile(np.minimum(fits, instance.counts), (instance.bins, 1))
    return Problem(instance.counts, instance.sizes, free, free, slots, np.ones(instance.bins))


def place_directly(instance: Instance) -> Outcome:
    verdict = solve(problem_of(instance), _BUDGET_SECONDS, time.process_time)
    if isinstance(verdict, Solved):
        return "placed", [(each.member, each.host) for each in verdict.placements for _ in range(each.count)]
    return "no_room" if isinstance(verdict, Impossible) else "undecided", []


def place_over_http(client: Client, instance: Instance) -> Outcome:
    def resources(amounts: Counts) -> dict[str, int]:
        return {f"d{dimension}": amount for dimension, amount in enumerate(amounts.tolist())}

    hosts = [f"bin{number}" for number in range(instance.bins)]
    client.put_hosts({"name": name, "resources": resources(instance.capacity)} for name in hosts)
    members = [
        {"name": f"item{row}", "count": int(count), "resources": resources(size)}
        for row, (size, count) in enumerate(zip(instance.sizes, instance.counts, strict=True))
    ]
    try:
        placed = client.submit({"members": members})
    except Refused as refusal:
        return refusal.code, []
    else:
        client.release(placed)
        return "placed", [(int(each.member.removeprefix("item")), hosts.index(each.host)) for each in placed.instances]
    finally:
        for name in hosts:
            client.delete_host(name)


@contextmanager
def placer(direct: bool) -> Iterator[Callable[[Instance], Outcome]]:
    if direct:
        yield place_directly
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(Path(folder), _REPLICAS) as cluster,
        Client(cluster.urls) as client,
    ):
        yield lambda instance: place_over_http(client, instance)


def check(instance: Instance, items: list[tuple[int, int]]) -> None:
    taken = np.zeros((instance.bins, len(instance.counts)), np.int64)
    for row, number in items:
        taken[number, row] += 1
    if (taken.sum(axis=0) != instance.counts).any() or (taken @ instance.sizes > instance.capacity).any():
        sys.exit(f"{instance.family}/{instance.name}: the placement is not a valid packing")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--direct", action="store_true", help="call the solver without a cluster, on CPU time")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every N-th instance")
    arguments = parser.parse_args()
    instances = [each for each in read_instances(arguments.folder) if each.selected][:: max(arguments.every, 1)]
    if not instances:
        parser.error(f"{arguments.folder} has no instances to take")
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    clock, seconds = time.process_time if arguments.direct else time.monotonic, []
    with placer(arguments.direct) as place:
        for instance in instances:
            start = clock()
            outcome, items = place(instance)
            seconds.append(clock() - start)
            if outcome == "placed":
                check(instance, items)
            else:
                print(f"{instance.family}/{instance.name}: {outcome}", file=sys.stderr)
            tallies[instance.family].update({"instances": 1, outcome: 1, "first-fit": first_fit_decreasing(instance)})
    whole = tallies["all"] = sum(tallies.values(), Counter[str]())
    columns = ("instances", *_OUTCOMES, "first-fit")
    print(f"{'set':<12}" + "".join(f"{column:>11}" for column in columns))
    for family, tally in tallies.items():
        print(f"{family:<12}" + "".join(f"{int(tally[column]):>11}" for column in columns))
    share = 100 * whole["placed"] / len(instances)
    print(f"\nPlaced {share:.1f}%; first-fit-decreasing {100 * whole['first-fit'] / len(instances):.1f}%.")
    print(f"Seconds per instance: median {statistics.median(seconds):.2f}, mean {statistics.mean(seconds):.2f}.")
    return 0 if share >= _TARGET_PERCENT and not whole["no_room"] else 1


if __name__ == "__main__":
    sys.exit(main())
