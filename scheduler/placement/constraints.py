"""The placement context: how a set's constraints, groups and pools bear on one shard's hosts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from scheduler.model.groups import Standing
from scheduler.model.pools import Pool
from scheduler.model.requests import Constraint, RequestSpec
from scheduler.placement.admission import with_admission
from scheduler.placement.fit import NO_MASK, FeasibilityMask
from scheduler.placement.policy_result import PolicyMask, PolicyResult
from scheduler.placement.table import Counts, HostTable, Mask


class PlacementContext(Struct, frozen=True):
    """What a shard cannot know by itself."""

    standing: list[Standing] = []
    """For each constraint; or empty, if the request has no group."""
    pools: list[Pool] = []
    """Those with a resource that the request asks for."""
    uncordoned: tuple[str, ...] = ()
    """Hosts to take as ready, for a dry run."""
    policy_result: PolicyResult = field(default_factory=PolicyResult)

    def standing_of(self, constraint: int) -> Standing:
        return self.standing[constraint] if self.standing else Standing()


class ConstraintMasks:
    """The feasibility masks that a request's constraints, groups and pools lay on one table of hosts."""

    def __init__(
        self,
        table: HostTable,
        spec: RequestSpec,
        placement_context: PlacementContext,
        base_mask: FeasibilityMask = NO_MASK,
        policy_mask: PolicyMask | None = None,
    ) -> None:
        """An owner gives the `policy_mask`, since it has the readings.

        For any other table, the policy result brings all.
        """
        self.policy_mask = policy_mask or PolicyMask(table, placement_context.policy_result)
        self.base_mask = base_mask
        self.table = table
        self.spec = spec
        self.placement_context = placement_context
        self.ready = table.ready | table.mask_of(placement_context.uncordoned)
        self.reach = [table.labels.matching(pool.spec.where) for pool in placement_context.pools]
        self.sides = [spec.sides(rule) for rule in spec.constraints]
        self.bound = [sum(spec.members[member].count for member in ours + others) for ours, others in self.sides]
        """How many instances each constraint binds."""
        self._rules: list[list[int]] = [[] for _ in spec.members]
        for number, (ours, others) in enumerate(self.sides):
            for member in ours + others:
                self._rules[member].append(number)
        # A request may have 500 members and 1,000 constraints, and the event loop waits for all of this.
        self._standing: dict[int, tuple[Counts, Counts]] = {}
        self._passing: dict[tuple[int, ...], Mask] = {}
        self._supplied: dict[tuple[str, int], tuple[Mask, Mask]] = {}

    @cached_property
    def reach_classes(self) -> tuple[list[tuple[int, ...]], Counts]:
        """The sets of pools that hosts reach, and each row's set. There must be a pool."""
        packed = np.packbits(self.reach, axis=0).T
        number_of: dict[bytes, int] = {}
        of_row = np.array([number_of.setdefault(bits.tobytes(), len(number_of)) for bits in packed])
        sets = (np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8))) for bits in number_of)
        return [tuple(pools.tolist()) for pools in sets], of_row

    def codes(self, label: str) -> NDArray[np.int32]:
        return self.table.labels.codes(label)

    def values(self, label: str) -> Sequence[str | None]:
        return self.table.labels.values(label)

    def rules_of(self, member: int) -> list[int]:
        return self._rules[member]

    def standing(self, number: int) -> tuple[Counts, Counts]:
        """Both sides of a constraint's group, by code."""
        if number not in self._standing:
            label, standing = self.spec.constraints[number].by, self.placement_context.standing_of(number)
            self._standing[number] = self._by_code(label, standing.ours), self._by_code(label, standing.others)
        return self._standing[number]

    def counted(self, number: int) -> Counts:
        """The codes that `spread` is measured over: of ready hosts, full or not, that pass some member's `where`."""
        members = self.sides[number][0]
        if members not in self._passing:
            selectors = {self.spec.members[member].where for member in members}
            self._passing[members] = self.ready & np.any(list(map(self.table.labels.taking, selectors)), axis=0)
        codes = self.codes(self.spec.constraints[number].by)
        return np.flatnonzero(np.bincount(codes[self._passing[members]])[1:]) + 1

    def counted_values(self) -> dict[Constraint, list[str]]:
        """For each `spread`, the values that it is measured over."""
        spreads = ((number, rule) for number, rule in enumerate(self.spec.constraints) if rule.type == "spread")
        return {rule: [str(self.values(rule.by)[code]) for code in self.counted(at)] for at, rule in spreads}

    def feasibility(self, member: int) -> FeasibilityMask:
        hard = [number for number in self.rules_of(member) if not self.spec.constraints[number].soft]
        labels = dict.fromkeys(self.spec.constraints[number].by for number in hard)
        further = [(f"label:{label}", self.codes(label) > 0) for label in labels]
        ever = [mask for _, mask in further]
        for resource, amount in self.spec.members[member].shared.items():
            now, if_empty = self._supplied_with(resource, amount)
            further.append((f"pool:{resource}", now))
            ever.append(if_empty)
        for number in hard:
            rule = self.spec.constraints[number]
            if (allowed := self._allowed_by_group(number, member)) is not None:
                # Without a group, what stands is the rest of a request of which a part is moving.
                cause = f"group:{rule.group}" if rule.group else f"constraint:{rule.describe()}"
                further.append((cause, allowed[self.codes(rule.by)]))
        feasibility = FeasibilityMask(
            (*self.base_mask.further, *further), tuple(ever), self.ready, self.base_mask.first
        )
        return self.policy_mask.feasibility(
            member, with_admission(feasibility, self.table, self.spec, self.spec.members[member])
        )

    def _allowed_by_group(self, number: int, member: int) -> Mask | None:
        rule, standing = self.spec.constraints[number], self.placement_context.standing_of(number)
        if not (standing.ours or standing.others) or rule.type == "spread" or rule.size:
            return None
        ours, others = self.standing(number)
        if rule.between:
            return (others if member in self.sides[number][0] else ours) < 1
        return ours < rule.limit if rule.type == "apart" else ours > 0

    def _supplied_with(self, resource: str, amount: int) -> tuple[Mask, Mask]:
        """The hosts that reach a pool with this much: now, and if the pools were empty."""
        if (resource, amount) not in self._supplied:
            self._supplied[resource, amount] = (
                self._reaching([pool.free(resource) >= amount for pool in self.placement_context.pools]),
                self._reaching(
                    [pool.spec.resources.get(resource, 0) >= amount for pool in self.placement_context.pools]
                ),
            )
        return self._supplied[resource, amount]

    def _reaching(self, chosen: list[bool]) -> Mask:
        mask = np.zeros_like(self.ready)
        for reach, is_chosen in zip(self.reach, chosen, strict=True):
            if is_chosen:
                mask |= reach
        return mask

    def _by_code(self, label: str, counts: dict[str, int]) -> Counts:
        by_code, column = np.zeros(len(self.values(label)), np.int64), self.table.labels.columns.get(label)
        for value, count in counts.items():
            if column and value in column.code_of:
                by_code[column.code_of[value]] = count
        return by_code
