"""The matching benchmark, and its seeded lab queues.

One by one is the queue's order, each set on the hosts that are cheapest for it. PyGMO evolves that order and the host
at which each set starts looking; the same fast code then assigns the sets, so every individual is a valid assignment.
Its population includes the queue's order. Each of its algorithms gets the whole budget in processor time, or what the
holistic pass took if that is more, and the best of them counts. Needs the extra `bench`.
Exits with 1 if the holistic pass costs more than either on any queue.

The queues are a test lab's: mixed hardware in several labs, and more work than the idle machines can take.
"""

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from random import Random
from typing import Any

import numpy as np
import pygmo

from coordinator.queue.matching.assignment import Matching, admit
from coordinator.queue.matching.problem import (
    WHOLE,
    Assignment,
    Cost,
    CostTerms,
    MatchingProblem,
    PackedProblem,
    Waiter,
    WaiterMember,
)
from coordinator.queue.matching.search import match, one_by_one
from scheduler.placement.table import Mask

_RESOURCES = ("system", "cpu", "memory", "disk", "gpu")
_LAB_SHARES = (5, 3, 2, 1)
_ARCHITECTURE_SHARES = (7, 2, 1)
_DEVICE_SHARES = (0.3, 0.15, 0.08, 0.04)
_MACHINES = {(4, 8, 250): 4, (8, 32, 500): 4, (16, 64, 500): 3, (32, 128, 4000): 2, (64, 512, 2000): 1}
_JOBS = {(1, 2, 20): 6, (2, 8, 100): 4, (8, 16, 200): 3, (8, 64, 400): 2, (16, 96, 1000): 1, (32, 256, 1500): 0.4}
_SET_SIZES = {1: 12, 2: 4, 3: 2, 4: 1, 8: 0.5}
_GPU_HOSTS, _GPU_JOBS, _DEVICE_JOBS, _URGENT_JOBS, _SOFT_LABS = 0.1, 0.06, 0.3, 0.15, 0.5
_OLDEST_SECONDS = 86_400


def lab_queue(seed: int, hosts: int, waiters: int, whole_machines: bool) -> MatchingProblem:
    """With `whole_machines` an instance has its host to itself, as in Beaker. Without, hosts are shared."""
    chance = Random(seed)
    labs = np.array(chance.choices(range(len(_LAB_SHARES)), _LAB_SHARES, k=hosts))
    architectures = np.array(chance.choices(range(len(_ARCHITECTURE_SHARES)), _ARCHITECTURE_SHARES, k=hosts))
    devices = [np.array([chance.random() < share for _ in range(hosts)]) for share in _DEVICE_SHARES]
    machines = chance.choices(list(_MACHINES), list(_MACHINES.values()), k=hosts)
    free = np.array([(1, *machine, 4 * (chance.random() < _GPU_HOSTS)) for machine in machines])

    @cache
    def eligible(architecture: int, device: int | None) -> Mask:
        mask: Mask = architectures == architecture
        return mask if device is None else mask & devices[device]

    def member(count: int, architecture: int) -> WaiterMember:
        (job,) = chance.choices(list(_JOBS), list(_JOBS.values()))
        device = chance.randrange(len(devices)) if chance.random() < _DEVICE_JOBS else None
        demand = np.array([whole_machines, *job, chance.random() < _GPU_JOBS], np.int64)
        return WaiterMember(count, demand, eligible(architecture, device))

    def waiter() -> Waiter:
        (size,) = chance.choices(list(_SET_SIZES), list(_SET_SIZES.values()))
        (architecture,) = chance.choices(range(len(_ARCHITECTURE_SHARES)), _ARCHITECTURE_SHARES)
        return Waiter(
            [member(count, architecture) for count in (1, size - 1) if count],  # A server and its clients.
            priority=int(chance.random() < _URGENT_JOBS),
            age_seconds=chance.uniform(0, _OLDEST_SECONDS),
            labs=labs if size > 1 else None,
            soft_lab=chance.random() < _SOFT_LABS,
            apart=size > 1,
        )

    queue = sorted((waiter() for _ in range(waiters)), key=lambda each: (-each.priority, -each.age_seconds))
    return MatchingProblem(_RESOURCES, free, free, queue)


_SIZES = ((20, 20), (100, 100), (1000, 500))
_SHARED_HOSTS_PER_WHOLE = 0.4
"""Shared hosts take several instances, so fewer of them make as tight a queue."""
_POPULATION = 8
_ALGORITHMS: tuple[Callable[[int], Any], ...] = (
    lambda seed: pygmo.sga(gen=1, mutation="uniform", m=0.05, seed=seed),
    lambda seed: pygmo.sade(gen=1, memory=True, seed=seed),
)
_OURS, _RIVALS = "holistic", ("one by one", "PyGMO")


class _Keys:
    """PyGMO's problem. Two genes for a set: its turn within its priority, and how many cheap hosts it passes over."""

    def __init__(self, problem: MatchingProblem) -> None:
        self.layout = PackedProblem(problem)
        self.best = Matching(self.layout)

    def __deepcopy__(self, _memo: object) -> "_Keys":
        return self  # PyGMO copies its problem all the time, which is not what is being timed.

    def get_bounds(self) -> tuple[list[float], list[float]]:
        return [0.0] * 2 * len(self.layout.gangs), [1.0] * 2 * len(self.layout.gangs)

    def fitness(self, genes: Any) -> list[float]:
        board, gangs = Matching(self.layout), self.layout.gangs
        turns, skips = genes.reshape(2, -1).tolist()
        for at in sorted(range(len(gangs)), key=lambda at: (gangs[at].tier, turns[at])):
            skipped = int(max(4 * skips[at] - 3, 0) * len(self.layout.rows))  # Most values pass over none.
            if not (skipped and admit(board, gangs[at], within=-1 << skipped)):
                admit(board, gangs[at])
        if board.cost < self.best.cost:
            self.best = board
        return [float(board.cost)]


def evolved(problem: MatchingProblem, seconds: float, algorithm: Any, seed: int) -> Assignment:
    until = time.process_time() + seconds
    keys = _Keys(problem)
    if count := len(keys.layout.gangs):
        population = pygmo.population(pygmo.problem(keys), _POPULATION - 1, seed=seed)
        population.push_back(np.concatenate([np.arange(count) / count, np.zeros(count)]))
        evolution = pygmo.algorithm(algorithm)
        while time.process_time() < until:
            population = evolution.evolve(population)
    return keys.best.assignment(len(problem.waiters))


def _compare(problem: MatchingProblem, seconds: float, factor: float, seed: int) -> tuple[dict[str, Cost], float]:
    cost, began = CostTerms(problem).cost, time.process_time()
    ours = match(problem, seconds)
    took = time.process_time() - began
    by_pygmo = [evolved(problem, factor * max(seconds, took), make(seed), seed) for make in _ALGORITHMS]
    costs = cost(ours), cost(one_by_one(PackedProblem(problem)).assignment(len(ours))), min(map(cost, by_pygmo))
    return dict(zip((_OURS, *_RIVALS), costs, strict=True)), took


def _show(title: str, waiters: int, runs: Sequence[tuple[dict[str, Cost], float]]) -> int:
    """Returns how often the holistic pass lost."""
    print(f"\n{title}; the holistic pass took {1000 * statistics.median(took for _, took in runs):.0f} ms")
    print(f"{'':12}{'started':>9}{'splits':>8}{'hours left':>12}{'fit':>8}   holistic is cheaper, equal, dearer")
    lost = 0
    for name in (_OURS, *_RIVALS):
        costs = [each[name] for each, _ in runs]
        figures = [(waiters - sum(cost.left), cost.splits, cost.age / 3600, cost.fit / WHOLE) for cost in costs]
        started, splits, hours, fit = np.mean(figures, axis=0)
        signs = Counter((each[_OURS] > each[name]) - (each[_OURS] < each[name]) for each, _ in runs)
        verdicts = "" if name == _OURS else f"   {signs[-1]}, {signs[0]}, {signs[1]}"
        print(f"{name:12}{started:>9.1f}{splits:>8.1f}{hours:>12.0f}{fit:>8.1f}{verdicts}", flush=True)
        lost += signs[1]
    return lost


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.lab_queues", description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, metavar="N", help="queues of each kind; default 20")
    parser.add_argument("--first-seed", type=int, default=0, metavar="N")
    parser.add_argument("--budget", type=float, default=50, metavar="MS", help="for one pass; default 50")
    parser.add_argument("--pygmo-factor", type=float, default=1, metavar="X", help="give PyGMO so many times as long")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    lost = 0
    for whole in (True, False):
        for machines, waiters in _SIZES:
            hosts = machines if whole else int(machines * _SHARED_HOSTS_PER_WHOLE)
            runs = [
                _compare(lab_queue(seed, hosts, waiters, whole), options.budget / 1000, options.pygmo_factor, seed)
                for seed in range(options.first_seed, options.first_seed + options.seeds)
            ]
            lost += _show(f"{waiters} waiters, {hosts} {'whole machines' if whole else 'shared hosts'}", waiters, runs)
    print(f"\nThe holistic pass cost more in {lost} comparisons; the target is 0.")
    sys.exit(1 if lost else 0)


if __name__ == "__main__":
    main()
