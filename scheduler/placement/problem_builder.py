"""The problem builder: it joins the shards' offers into a problem for the solver, and reads the answer back."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.model import limits
from scheduler.model.amounts import CELL_RESOURCES
from scheduler.model.errors import NoRoom, Undecided
from scheduler.model.hosts import HOST_LABEL
from scheduler.model.requests import Grant, RequestSpec
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.offers import IMAGE, PREFER, Offer, demanded, score_array
from scheduler.placement.ranking import costs
from scheduler.placement.refusals import ruled_out, tightest, whole_cluster
from scheduler.placement.table import Counts
from scheduler.solver.problem import NO_VALUE, Cells, Devices, Impossible, Pools, Problem, Rule, Solved


class ProblemBuilder:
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
        return Problem(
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
            rules=tuple(map(self._rule, range(len(self.spec.constraints)))),
            wishes=tuple(self._wishes()),
            most_hosts=limits.HOSTS_IN_PLACEMENT,
        )

    def grants(self, solved: Solved) -> tuple[Grant, ...]:
        """By host, which makes a large record compress well."""
        pools = [pool.spec.name for pool in self.placement_context.pools]
        return tuple(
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

    def no_room(self, proof: Impossible) -> NoRoom:
        facts: dict[str, Any] = {}
        if proof.rule is not None:
            cause = f"the constraint '{self.spec.constraints[proof.rule].describe()}' cannot be met with the free room"
            facts["constraint"] = proof.rule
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
        cause = f"within {seconds:g} s the search neither found a placement nor proved that there is none"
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
        feasibility = tuple(member.device_need for member in self.spec.members)
        return Devices(feasibility, self._joined("device_shares"), self._joined("device_memory"))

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

    def _rule(self, number: int) -> Rule:
        constraint, standing = self.spec.constraints[number], self.placement_context.standing_of(number)
        index: dict[str, int] = {}

        def places(values: Sequence[str]) -> list[int]:
            return [index.setdefault(value, len(index)) for value in values]

        if constraint.by == HOST_LABEL:
            value_of = np.arange(len(self.hosts))
            index = dict(zip(self.hosts, range(len(self.hosts)), strict=True))
        else:
            labels = [offer.values[number] for offer in self._offers]
            value_of = np.concatenate(
                [np.array([*places(each.names), NO_VALUE])[each.codes.unpacked()] for each in labels]
            )
        counted, ours, others = places(self.counted[number]), places(list(standing.ours)), places(list(standing.others))

        def by_value(at: list[int], amounts: list[int] | int) -> Counts:
            array = np.zeros(len(index), np.int64)
            array[at] = amounts
            return array

        members, other_members = self.spec.sides(constraint)
        return Rule(
            kind="between" if constraint.between else constraint.type,
            members=members,
            value_of=value_of,
            standing=by_value(ours, list(standing.ours.values())),
            limit=constraint.limit,
            soft=constraint.soft,
            others=other_members,
            standing_others=by_value(others, list(standing.others.values())) if constraint.between else None,
            counted=by_value(counted, 1) > 0 if constraint.type == "spread" else None,
        )


def _matrix(rows: Sequence[dict[str, int]], columns: Sequence[str]) -> Counts:
    return np.array([[row.get(column, 0) for column in columns] for row in rows], np.int64).reshape(len(rows), -1)


def _plain(picks: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(sorted(map(int, numbers))) for numbers in picks)
