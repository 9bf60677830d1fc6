"""The problem builder: it joins the shards' offers into a problem for the solver, and reads the answer back."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.model import limits
from scheduler.model.amounts import CELL_RESOURCES
from scheduler.model.errors import NoRoom, Refusal, Undecided
from scheduler.model.hosts import HOST_LABEL
from scheduler.model.requests import Grant, RequestSpec
from scheduler.model.topology import in_tree_order
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.domains import nested
from scheduler.placement.emptied import never_held
from scheduler.placement.offers import IMAGE, PREFER, Offer, demanded, score_array
from scheduler.placement.ranking import costs
from scheduler.placement.refusals import ruled_out, tightest, whole_cluster
from scheduler.placement.table import Counts
from scheduler.solver.problem import NO_VALUE, Cells, Devices, Impossible, Pools, Problem, Rule, Solved


class ProblemBuilder:
    """Builds the solver's `Problem` for one request, and turns its solution into grants."""

    def __init__(self, spec: RequestSpec, placement_context: PlacementContext, offers: Sequence[Offer]) -> None:
        self.spec = spec
        self.placement_context = placement_context
        self.tallies = whole_cluster(offer.tallies for offer in offers)
        self.hosts = [name for offer in offers for name in offer.hosts]
        self.counted = [
            list(dict.fromkeys(value for offer in offers for value in offer.values[number].counted))
            for number in range(len(spec.constraints))
        ]
        self._offers = offers
        self._shared = sorted({resource for member in spec.members for resource in member.shared})

    @cached_property
    def problem(self) -> Problem:
        members, has = self.spec.members, self._offers[0].arrays
        problem = Problem(
            counts=np.array([member.count for member in members], np.int64),
            demand=_matrix([member.resources for member in members], demanded(self.spec)),
            free=self._joined("free"),
            capacity=self._joined("capacity"),
            slots=self._joined("slots"),
            slack=self._joined("slack", np.float64),
            strategy=self.spec.strategy,
            devices=self._devices() if "device_shares" in has else None,
            cells=self._cells() if "cell_free" in has else None,
            pools=self._pools() if self._shared else None,
            rules=tuple(self._rules()),
            wishes=tuple(self._wishes()),
            most_hosts=limits.HOSTS_IN_PLACEMENT,
        )
        return _with_exclusive_use(problem, self.spec) if any(each.exclusive for each in members) else problem

    def grants(self, solved: Solved) -> tuple[Grant, ...]:
        """In tree order, and else by host, which makes a large record compress well."""
        pools = [pool.spec.name for pool in self.placement_context.pools]
        grants = tuple(
            Grant(
                self.hosts[each.host],
                int(each.member),
                int(each.count),
                _plain(each.devices),
                _plain(each.cells),
                tuple(tuple(pools[pool] for pool in chosen) for chosen in each.pools),
            )
            for each in sorted(solved.placements, key=lambda each: (each.host, each.member))
        )
        row_of = {self.hosts[each.host]: each.host for each in solved.placements}

        def label_of(host: str, label: str) -> str | None:
            value_of, names = self._labels[label]
            return None if (value := value_of.item(row_of[host])) == NO_VALUE else names[value]

        return in_tree_order(self.spec, grants, label_of)

    def impossible(self, counted: Refusal | None) -> NoRoom | None:
        """The refusal for a hard `together` that no release could satisfy. It keeps the facts of a `counted` one."""
        for number, rule in enumerate(self.spec.constraints):
            if cause := never_held(self.spec, rule, [offer.values[number].if_empty for offer in self._offers]):
                member, tally = tightest(self.spec, self.tallies)
                facts = counted.facts if counted else {"reasons": tally.reasons, "member": member.name}
                return NoRoom(cause, **facts, constraint=number, impossible=True)
        return None

    def no_room(self, proof: Impossible) -> NoRoom:
        facts: dict[str, Any] = {}
        if proof.rule is not None:
            number = [at for at, rule in enumerate(self.spec.constraints) for _ in rule.levels][proof.rule]
            cause = f"the constraint '{self.spec.constraints[number].describe()}' cannot be met with the free room"
            facts["constraint"] = number
        elif proof.resource == len(demanded(self.spec)):
            cause = "there are too few hosts for each exclusive instance to have its own"
        elif proof.resource is not None:
            cause = f"the instances need more {demanded(self.spec)[proof.resource]} than is free on the hosts they fit"
        elif proof.shared is not None:
            cause = f"the pools that these hosts reach have too little {self._shared[proof.shared]} left"
        else:
            cause = "there is room for each member alone, but no way to place the whole set"
            cause += " under its constraints" * any(not rule.soft for rule in self.spec.constraints)
        member, tally = tightest(self.spec, self.tallies)
        return NoRoom(cause + ruled_out(tally, self.spec, member), reasons=tally.reasons, member=member.name, **facts)

    def undecided(self, seconds: float) -> Undecided:
        member, tally = tightest(self.spec, self.tallies)
        search = f"within {seconds:g} s the search" if seconds else "a quick search"
        cause = f"{search} neither found a placement nor proved that there is none"
        return Undecided(cause, reasons=tally.reasons, member=member.name)

    def _joined(self, name: str, kind: type = np.int64, padding: int = 0) -> NDArray[Any]:
        """Shards differ in how many devices and cells their largest host has."""
        parts = [offer.arrays[name].unpacked() for offer in self._offers]
        if parts[0].ndim > 1 and len(widths := {part.shape[1] for part in parts}) > 1:
            rest = [(0, 0)] * (parts[0].ndim - 2)
            parts = [np.pad(p, [(0, 0), (0, max(widths) - p.shape[1]), *rest], constant_values=padding) for p in parts]
        return np.concatenate(parts).astype(kind, copy=False)

    def _wishes(self) -> Iterator[Counts]:
        """In order of rank."""
        has = self._offers[0].arrays
        if PREFER in has:
            yield self._joined(PREFER)
        for number in range(sum(step.kind == "score" for step in self.placement_context.policy_result.steps)):
            places = costs(self._joined(score_array(number), np.float64))
            yield np.repeat(places[:, None], len(self.spec.members), axis=1)
        if IMAGE in has:
            yield self._joined(IMAGE)

    def _devices(self) -> Devices:
        needs = tuple(member.device_need for member in self.spec.members)
        return Devices(needs, self._joined("device_shares"), self._joined("device_memory"))

    def _cells(self) -> Cells:
        members, none = self.spec.members, (0,) * len(CELL_RESOURCES)
        with_devices = "device_cells" in self._offers[0].arrays
        return Cells(
            spans=np.array([member.cells for member in members], np.int64),
            parts=np.array([member.cell_part if member.cells else none for member in members], np.int64),
            free=self._joined("cell_free"),
            ceiling=self._joined("cell_ceiling", padding=-1),
            of_device=self._joined("device_cells") if with_devices else np.zeros((len(self.hosts), 0), np.int64),
        )

    def _pools(self) -> Pools:
        free = [{resource: pool.free(resource) for resource in self._shared} for pool in self.placement_context.pools]
        demand = _matrix([member.shared for member in self.spec.members], self._shared)
        return Pools(demand, _matrix(free, self._shared), self._joined("reach", np.bool_))

    @cached_property
    def _labels(self) -> dict[str, tuple[Counts, list[str]]]:
        """For each label that a constraint names: each host's place among its values, or `NO_VALUE`, and the values."""
        labels = {HOST_LABEL: (np.arange(len(self.hosts)), self.hosts)}
        for number, constraint in enumerate(self.spec.constraints):
            for depth, label in enumerate(constraint.levels):
                if label not in labels:
                    offered = [[offer.values[number], *offer.values[number].inner][depth] for offer in self._offers]
                    index: dict[str, int] = {}
                    codes = [np.array([*_places(index, v.names), NO_VALUE])[v.codes.unpacked()] for v in offered]
                    labels[label] = np.concatenate(codes), list(index)
        return labels

    def _rules(self) -> Iterator[Rule]:
        for number, constraint in enumerate(self.spec.constraints):
            yield from self._levels(number) if constraint.inner else [self._rule(number)]

    def _levels(self, number: int) -> Iterator[Rule]:
        """A rule for each level. The domains in which instances stand are numbered along with the hosts'."""
        constraint, paths = self.spec.constraints[number], self.placement_context.standing_of(number).paths
        codes, hosts = [], len(self.hosts)
        for depth, label in enumerate(constraint.levels):
            value_of, names = self._labels[label]
            standing = _places({name: at for at, name in enumerate(names)}, [path[depth] for path in paths])
            codes.append(np.concatenate((value_of, np.array(standing, np.int64))) + 1)
        labelled, members = np.all(codes, axis=0)[:hosts], self.spec.sides(constraint)[0]
        for depth, domains in enumerate(nested(codes)):
            heights = np.bincount(domains[hosts:], minlength=int(domains.max(initial=0)) + 1)
            value_of = np.where(labelled, domains[:hosts], NO_VALUE)
            yield Rule("together", members, value_of, heights, soft=True, depth=depth)

    def _rule(self, number: int) -> Rule:
        constraint, standing = self.spec.constraints[number], self.placement_context.standing_of(number)
        value_of, names = self._labels[constraint.by]
        index = dict(zip(names, range(len(names)), strict=True))
        places = partial(_places, index)
        counted, ours, others = places(self.counted[number]), places(list(standing.ours)), places(list(standing.others))

        def by_value(at: list[int], amounts: list[int] | int) -> Counts:
            array = np.zeros(len(index), np.int64)
            array[at] = amounts
            return array

        members, other_members = self.spec.sides(constraint)
        return Rule(
            kind="between" if constraint.between else "segments" if constraint.size else constraint.type,
            members=members,
            value_of=value_of,
            standing=by_value(ours, list(standing.ours.values())),
            limit=constraint.size or constraint.limit,
            soft=constraint.soft,
            others=other_members,
            standing_others=by_value(others, list(standing.others.values())) if constraint.between else None,
            counted=by_value(counted, 1) > 0 if constraint.type == "spread" else None,
        )


def _places(index: dict[str, int], values: Sequence[str]) -> list[int]:
    """A value that the index lacks is added to it."""
    return [index.setdefault(value, len(index)) for value in values]


def _with_exclusive_use(problem: Problem, spec: RequestSpec) -> Problem:
    """With one more resource: every host has a unit for each instance of the set, and an exclusive one takes all."""
    demand = [[spec.instances if member.exclusive else 1] for member in spec.members]
    units = np.full((len(problem.free), 1), spec.instances)
    return replace(
        problem,
        demand=np.hstack([problem.demand, demand]),
        free=np.hstack([problem.free, units]),
        capacity=np.hstack([problem.capacity, units]),
    )


def _matrix(rows: Sequence[dict[str, int]], columns: Sequence[str]) -> Counts:
    return np.array([[row.get(column, 0) for column in columns] for row in rows], np.int64).reshape(len(rows), -1)


def _plain(picks: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(sorted(map(int, numbers))) for numbers in picks)
