"""Hold defrag's plans against the fewest moves that CP-SAT can prove, and replay each plan to see that it is valid.

Seeded clusters are always taken. A folder adds the instances of Google's ROADEF/EURO 2012 Machine Reassignment
challenge, with their capacities, conflicts and first assignment. CP-SAT judges only the final state, so it may swap
instances that no order of single moves can. Exits with 1 if a plan is invalid, or if all the plans together take more
than 1.25 times the proven fewest moves.
"""

import argparse
import asyncio
import gzip
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
from ortools.sat.python import cp_model

from coordinator.leader.request_cache import IDLE, RequestCache
from coordinator.moves.planning import plan_admitting, plan_freeing
from coordinator.moves.plans import MovePlan
from coordinator.moves.target_finder import TargetFinder
from coordinator.moves.trial import MoveTrial
from ring import codec
from ring.store import Node
from ring.world import World
from scheduler.model.errors import Refusal
from scheduler.model.hosts import Host, HostRecord, HostSpec
from scheduler.model.records import Rules
from scheduler.model.requests import Constraint, Grant, Member, RequestRecord, RequestSpec, Route
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import Counts
from scheduler.solver.problem import Problem, Verdict
from scheduler.solver.stages import solve

_TARGET_RATIO = 1.25
_MOST_MOVES = 100
_PLAN_SECONDS, _PROOF_SECONDS = 5.0, 2.0
_LARGEST_PROOF = 20_000  # Instances times hosts.


@dataclass(frozen=True)
class Site:
    name: str
    capacity: Counts
    demand: Counts
    homes: list[int]
    services: list[int]
    """Instances of one service must be on different hosts."""

    def holds(self, homes: list[int]) -> bool:
        apart = len(set(zip(self.services, homes, strict=True))) == len(homes)
        return apart and bool((self.free(homes) >= 0).all())

    def free(self, homes: list[int]) -> Counts:
        free = self.capacity.copy()
        np.subtract.at(free, homes, self.demand)
        return free


class InPlace:
    async def solve(self, problem: Problem, seconds: float, tenant: str) -> Verdict:
        return solve(problem, seconds)

    async def close(self) -> None:
        pass


def seeded(seed: int) -> Site:
    """Twelve hosts, filled at random to between 55% and 85% of their cores."""
    random = Random(seed)
    capacity = np.array([random.choice([(32, 128), (32, 256), (64, 256)]) for _ in range(12)])
    free, demand, homes = capacity.copy(), [], []
    spare = capacity[:, 0].sum() * random.uniform(0.15, 0.45)
    for _ in range(1_000):
        cores, host = random.choice([2, 4, 4, 8, 8, 16]), random.randrange(12)
        shape = np.array([cores, cores * random.choice([2, 4, 8])])
        if free[:, 0].sum() > spare and (shape <= free[host]).all():
            free[host] -= shape
            demand.append(shape)
            homes.append(host)
    services = list(range(len(homes)))
    for number in range(1, len(homes), 2):  # In pairs, where the two happen to be apart.
        services[number] -= homes[number] != homes[number - 1]
    return Site(f"seed {seed}", capacity, np.array(demand), homes, services)


def roadef(folder: Path) -> Iterator[Site]:
    for model in sorted(folder.glob("model_*.txt.gz")):
        numbers = map(int, gzip.decompress(model.read_bytes()).split())

        def take(count: int, numbers: Iterator[int] = numbers) -> list[int]:
            return [next(numbers) for _ in range(count)]

        take(2 * (resources := next(numbers)))
        machines = next(numbers)
        capacity = np.array([take(2 + 2 * resources + machines)[2 : 2 + resources] for _ in range(machines)])
        for _ in range(next(numbers)):
            take(take(2)[1])
        processes = np.array([take(2 + resources) for _ in range(next(numbers))])
        homes = gzip.decompress(model.with_name(model.name.replace("model", "assignment")).read_bytes()).split()
        name = model.name.removeprefix("model_").removesuffix(".txt.gz")
        yield Site(name, capacity, processes[:, 1:-1], list(map(int, homes)), processes[:, 0].tolist())


def amounts(row: Counts) -> dict[str, int]:
    return {f"r{number:02}": int(amount) for number, amount in enumerate(row) if amount}


async def plan(site: Site, hosts: int, wanted: Counts | None) -> MovePlan:
    """Free so many `hosts`, or admit so many instances of the shape `wanted`."""
    requests, snapshot, by_service = RequestCache(), Snapshot(), defaultdict(list)
    for number, service in enumerate(site.services):
        by_service[service].append(number)
    for service, numbers in by_service.items():
        members = tuple(Member(amounts(site.demand[number]), str(number)) for number in numbers)
        spec = RequestSpec(str(service), members, constraints=(Constraint("apart", "host"),))
        grants = tuple(Grant(str(site.homes[number]), place, 1) for place, number in enumerate(numbers))
        requests.put(spec.key, Node(codec.encode(RequestRecord(spec, spec.id, grants, Route(), 0.0)), 0))
    for number, row in enumerate(site.capacity):
        record = HostRecord(HostSpec(str(number), amounts(row)), number)
        snapshot.table.put(Host(record, requests.usage.get(str(number), IDLE), 0))

    async def unevaluated(_: RequestSpec) -> PolicyResult:
        return PolicyResult()

    with MoveTrial(TargetFinder(snapshot, World(), Rules(), unevaluated, InPlace(), _PLAN_SECONDS), requests) as trial:
        if wanted is None:
            return await plan_freeing(trial, (), hosts, _MOST_MOVES)
        try:
            return await plan_admitting(trial, RequestSpec("big", (Member(amounts(wanted), count=hosts),)), _MOST_MOVES)
        except Refusal:
            return MovePlan([], cut_short=True)


def moves_if_reached(site: Site, found: MovePlan, hosts: int, wanted: Counts | None) -> int | None:
    homes = list(site.homes)
    for step in found.steps:
        free = site.free(homes)  # The sources are still booked while the targets are claimed.
        for hop in step.hops:
            homes[int(hop.member)] = target = int(hop.target or "")
            free[target] -= site.demand[int(hop.member)]
        if (free < 0).any() or not site.holds(homes):
            sys.exit(f"{site.name}: a step of {step.id} is invalid")
    reached = len(set(site.homes)) - len(set(homes)) if wanted is None else (site.free(homes) // wanted).min(1).sum()
    if reached < hosts and (len(found.freed) >= hosts or (wanted is not None and found.steps)):
        sys.exit(f"{site.name}: the plan does not do what it says")
    return sum(len(step.hops) for step in found.steps) if reached >= hosts else None


def fewest_moves(site: Site, hosts: int, wanted: Counts | None) -> int | None:
    """None unless a way is found and proven shortest."""
    items, places = range(len(site.homes)), range(len(site.capacity))
    if len(items) * len(places) > _LARGEST_PROOF:
        return None
    model = cp_model.CpModel()
    at = np.array([[model.new_bool_var("") for _ in places] for _ in items])
    gained = [model.new_int_var(0, 1 if wanted is None else hosts, "") for _ in places]
    for item in items:
        model.add_exactly_one(at[item])
    for place in places:
        for service in (service for service, count in Counter(site.services).items() if count > 1):
            model.add_at_most_one(at[np.equal(site.services, service), place])
        for resource, room in enumerate(site.capacity[place].tolist()):
            taken = cp_model.LinearExpr.weighted_sum(list(at[:, place]), site.demand[:, resource].tolist())
            model.add(taken + gained[place] * (room if wanted is None else int(wanted[resource])) <= room)
    model.add(sum(gained) >= hosts + (len(places) - len(set(site.homes))) * (wanted is None))
    model.maximize(sum(at[item, site.homes[item]] for item in items))
    solver = cp_model.CpSolver()
    solver.parameters.num_workers, solver.parameters.max_deterministic_time = 1, _PROOF_SECONDS
    return len(items) - round(solver.objective_value) if solver.solve(model) == cp_model.OPTIMAL else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for site in (*map(seeded, range(arguments.seeds)), *(roadef(arguments.folder) if arguments.folder else ())):
        family, large = "seeded" if site.name.startswith("seed") else "roadef", site.capacity.min(axis=0) * 3 // 4 + 1
        fitting = int((site.free(site.homes) // large).min(axis=1).sum())
        for goal, hosts, wanted in (("free", 1, None), ("free", 2, None), ("admit", fitting + 2, large)):
            start = time.process_time()
            ours = moves_if_reached(site, asyncio.run(plan(site, hosts, wanted)), hosts, wanted)
            seconds, least = time.process_time() - start, fewest_moves(site, hosts, wanted)
            print(f"{site.name}, {goal} {hosts}: {ours} moves in {seconds:.2f} s; proven {least}", file=sys.stderr)
            tally = tallies[f"{family}, {goal}"]
            tally.update(cases=1, planned=ours is not None, proven=least is not None)
            if ours is not None and least is not None:
                tally.update(both=1, shortest=ours == least, moves=ours, fewest=least)
    columns = ("cases", "planned", "proven", "both", "shortest", "moves", "fewest")
    print(f"{'':<16}" + "".join(f"{column:>10}" for column in columns))
    for name, tally in tallies.items():
        print(f"{name:<16}" + "".join(f"{int(tally[column]):>10}" for column in columns))
    whole = sum(tallies.values(), Counter[str]())
    return 0 if whole["moves"] <= _TARGET_RATIO * whole["fewest"] else 1


if __name__ == "__main__":
    sys.exit(main())
