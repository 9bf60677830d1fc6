"""Each recurring shape's score in each state, worked out when the shape first meets a host in that state."""

from collections import OrderedDict
from dataclasses import dataclass
from math import inf
from operator import ge, mul

import numpy as np
from numpy.typing import NDArray

from scheduler.amounts import GPU_MEMORY
from scheduler.hosts import named_hosts
from scheduler.packing.mix import Shape, shape_of
from scheduler.packing.outlook import Floats, Integers, Outlook, demand_of
from scheduler.packing.states import TAINTED, States
from scheduler.requests import DeviceNeed, Member
from scheduler.taints import TAINT_LABELS, tolerates

UNSCORED = -(2.0**100)
"""Below every score, so that looking for the best state finds the new ones first."""

_MOST_SHAPES = 256
_MOST_SCORES = 2**22
_SCORED_AT_ONCE = 512
_FEW_STATES = 8  # Up to here a loop is quicker than NumPy.
_LOSS_PER_SLACK = 10  # A hundredth of a device outweighs a whole host's worth of one resource.


@dataclass(frozen=True, slots=True)
class Ranking:
    slot: int
    scores: Floats
    """By state. Lower is better, and infinite if the shape cannot fit."""
    shares: NDArray[np.int16]
    """The free share of the device to take; 0 for no preference."""
    demand: Integers
    least: tuple[int, ...]
    """What each column of a state must reach."""
    bits: int
    judged: int
    """The bits of a state that must equal `bits`."""
    need: DeviceNeed | None
    exact: bool
    """Whether a state shows all that the shape needs, cells and overcommit aside."""


class Rankings:
    def __init__(self, states: States, largest: tuple[int, ...], outlook: Outlook | None) -> None:
        """`largest` is the greatest capacity of each resource."""
        self.states, self.largest, self.outlook = states, largest, outlook
        self.size = len(states.values)
        slots = max(min(_MOST_SHAPES, _MOST_SCORES // self.size), 1)
        self._scores = np.empty((slots, self.size), np.float32)
        self._shares = np.empty((slots, self.size), np.int16)
        self._by_shape: OrderedDict[Shape, Ranking] = OrderedDict()
        self._slack = np.zeros(states.lens.width)
        self._slack[states.lens.amount_columns] = [1 / max(amount, 1) for amount in largest]
        self._slack_weights: list[float] = self._slack.tolist()

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self._scores[: len(self._by_shape), number] = UNSCORED

    def of(self, member: Member) -> Ranking:
        shape = shape_of(member)
        ranking = self._by_shape.get(shape)
        if ranking is None:
            full = len(self._by_shape) == len(self._scores)
            slot = self._by_shape.popitem(last=False)[1].slot if full else len(self._by_shape)
            ranking = self._by_shape[shape] = self._start(member, slot)
        self._by_shape.move_to_end(shape)
        return ranking

    def standing(self, ranking: Ranking) -> tuple[Floats, int, bool]:
        """The scores of the states that hosts are in, the best of these, and whether none had to wait for later."""
        count = len(self.states.rows) or 1
        scores = ranking.scores[:count] + self.states.vacancy[:count]
        best = int(scores.argmin())
        if scores.item(best) != UNSCORED:
            return scores, best, True
        new = (scores == UNSCORED).nonzero()[0]
        if self.outlook is None and len(new) <= _FEW_STATES:
            for number in new.tolist():
                scores[number] = ranking.scores[number] = self._slack_if_fitting(ranking, self.states.keys[number])
            return scores, int(scores.argmin()), True
        complete = len(new) <= _SCORED_AT_ONCE
        if not complete:
            scores[new] = np.inf
            new = new[-_SCORED_AT_ONCE:]
        scores[new] = ranking.scores[new] = self._score(ranking, new)
        return scores, int(scores.argmin()), complete

    def _slack_if_fitting(self, ranking: Ranking, key: tuple[int, ...]) -> float:
        fits = key[0] & ranking.judged == ranking.bits and all(map(ge, key, ranking.least))
        return sum(map(mul, key, self._slack_weights)) if fits else inf

    def _score(self, ranking: Ranking, numbers: NDArray[np.intp]) -> NDArray[np.float64]:
        values = self.states.values.take(numbers, axis=0)
        fits = np.logical_and.reduce(values >= np.array(ranking.least), axis=1)
        fits &= (values[:, 0] & ranking.judged) == ranking.bits
        scores = np.where(fits, np.vecdot(values, self._slack), np.inf)
        if self.outlook and len(fitting := fits.nonzero()[0]):
            loss, shares = self.outlook.loss(values.take(fitting, axis=0), ranking.demand, ranking.need)
            scores[fitting] += loss / _LOSS_PER_SLACK
            if shares is not None:
                ranking.shares[numbers[fitting]] = shares
        return scores

    def _start(self, member: Member, slot: int) -> Ranking:
        lens, need = self.states.lens, member.device_need
        demand, least = demand_of(lens, shape_of(member)), np.zeros(lens.width, np.int64)
        least[lens.amount_columns] = demand
        if need and need.count <= lens.devices:
            least[-need.count] = need.share
        exact = all(resource in lens.resources and resource != GPU_MEMORY for resource in member.resources) and all(
            term in lens.terms for term in member.where
        )
        bits = lens.bits(member.where)
        asks = named_hosts(member.where) or any(tolerates(member.where, key) for key in TAINT_LABELS)
        self._scores[slot], self._shares[slot] = UNSCORED, 0
        return Ranking(
            slot,
            self._scores[slot],
            self._shares[slot],
            demand,
            tuple(least.tolist()),
            bits,
            bits if asks else bits | TAINTED,
            need,
            exact,
        )
