"""The `pack` score: the host and device where an instance strands least, for the mix of shapes seen so far.

Invariant: scores order the hosts, and never decide what fits.
"""

from collections import OrderedDict
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from operator import ge, mul
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from scheduler.model.amounts import GPU, GPU_MEMORY
from scheduler.model.requests import DeviceNeed, Member, RequestSpec
from scheduler.model.selectors import TAINT_LABELS, tolerates
from scheduler.placement.gpu_hosts import GPU_HOST_PENALTY
from scheduler.placement.pack_states import (
    HAS_GPUS,
    NO_STATE,
    TAINTED,
    DeviceWorth,
    Floats,
    Integers,
    Mix,
    Shape,
    StateEncoder,
    States,
    demand_of,
    shape_of,
)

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
    """Each recurring shape's score in each state, worked out when the shape first meets a host in that state."""

    def __init__(self, states: States, largest: tuple[int, ...], outlook: DeviceWorth | None) -> None:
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
        penalty = GPU_HOST_PENALTY if key[0] & HAS_GPUS and not ranking.need else 0.0
        return sum(map(mul, key, self._slack_weights), penalty) if fits else inf

    def _score(self, ranking: Ranking, numbers: NDArray[np.intp]) -> NDArray[np.float64]:
        values = self.states.values.take(numbers, axis=0)
        fits = np.logical_and.reduce(values >= np.array(ranking.least), axis=1)
        fits &= (values[:, 0] & ranking.judged) == ranking.bits
        scores = np.where(fits, np.vecdot(values, self._slack), np.inf)
        if self.states.lens.devices and not ranking.need:
            scores[values[:, 0] & HAS_GPUS > 0] += GPU_HOST_PENALTY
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
        asks = any(tolerates(member.where, key) for key in TAINT_LABELS)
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


if TYPE_CHECKING:
    from scheduler.placement.table import HostTable

_MOST_RESOURCES = 16
_MOST_TERMS = 32
_ROWS_AT_ONCE = 512
_ROWS_SAMPLED = 2_048
_UNRANKED = 1e9


class Miss(Enum):
    NO_ROOM = auto()
    UNSURE = auto()  # States do not tell, so the caller must look at every host.


class Packer:
    """Keeps a table's scores up to date, a bounded piece at a time."""

    def __init__(self, table: "HostTable") -> None:
        self.touched: set[int] = set()
        """Rows that changed since their state was noted. The table adds to it."""
        self.redescribed = True
        """Set by the table when a host comes, goes, or is described anew."""
        self._table = table
        self._mix = Mix()
        self._rankings = Rankings(States(StateEncoder()), (), None)
        self._backlog: list[int] = []
        self._due = False

    def learn(self, spec: RequestSpec) -> None:
        """Count a request that was placed."""
        for member in spec.members:
            self._due |= self._mix.add(member)

    def best(self, member: Member) -> tuple[int, int] | Miss:
        """The row for one instance, which fits there, and the free share of the device to take, or 0."""
        if member.cells or member.exclusive or not self._catch_up():
            return Miss.UNSURE
        rankings = self._rankings
        ranking = rankings.of(member)
        if not ranking.exact:
            return Miss.UNSURE
        scores, state, complete = rankings.standing(ranking)
        if not complete and rankings.outlook is None:  # The tightest of all hosts is cheap to find.
            return Miss.UNSURE
        if scores.item(state) == np.inf:
            return Miss.NO_ROOM if complete else Miss.UNSURE
        row = rankings.states.rows[state][-1]
        spec = self._table.hosts[self._table.names[row]].record.spec
        if spec.overcommit and any(amount > spec.ceiling[name] for name, amount in member.resources.items()):
            return Miss.UNSURE
        if member.where and spec.untolerated(member.where):  # A state does not tell one taint from another.
            return Miss.UNSURE
        return row, ranking.shares.item(state)

    def scores(self, member: Member) -> NDArray[np.float64]:
        """By row, finite, and lower for better. They mean something only where the member fits."""
        slack = self._table.slack
        if not ((self._due or self._rankings.outlook) and self._catch_up() and self._rankings.outlook):
            return slack
        of_row = self._rankings.states.of_row
        scores = self._rankings.standing(self._rankings.of(member))[0].take(of_row, mode="clip")
        return np.where((scores < np.inf) & (of_row != NO_STATE), scores, _UNRANKED + slack)

    def share(self, member: Member, row: int) -> int:
        """The free share of the device to take on a row, as of the last call of `scores`; or 0."""
        rankings = self._rankings
        if rankings.outlook is None or self.redescribed or self.touched or self._backlog:
            return 0
        return int(rankings.of(member).shares[rankings.states.of_row[row]])

    def _catch_up(self) -> bool:
        """Whether every host's state is now known."""
        if self.redescribed or self._due:
            self._revise()
        if not (self.touched or self._backlog):
            return True
        rankings, hosts, names = self._rankings, self._table.hosts, self._table.names
        states, backlog = rankings.states, self._backlog
        backlog += sorted(self.touched)
        self.touched.clear()
        for _ in range(min(len(backlog), _ROWS_AT_ONCE)):
            row = backlog.pop()
            states.update(row, hosts.get(names[row]))
        if len(states.values) != rankings.size:
            self._rankings = Rankings(states, rankings.largest, rankings.outlook)
        elif states.reused:
            rankings.forget(states.reused)
        states.reused.clear()
        if len(backlog) > 2 * len(names):  # Hosts change faster than they are noted.
            self._backlog = sorted(set(backlog))
        return not backlog

    def _revise(self) -> None:
        table, old = self._table, self._rankings
        lens, states, outlook = self._lens(), old.states, old.outlook
        if lens != states.lens:
            states, outlook, self._backlog = States(lens), None, list(range(len(table.names)))
            self.touched.clear()
        states.cover(len(table.names))
        if self._due or states is not old.states:
            fresh = self._outlook(lens)
            outlook = outlook if fresh and outlook and fresh.resembles(outlook) else fresh
        largest = tuple(int(table.columns[resource].capacity.max()) for resource in lens.resources)
        if states is not old.states or outlook is not old.outlook or largest != old.largest:
            self._rankings = Rankings(states, largest, outlook)
        self.redescribed = self._due = False

    def _lens(self) -> StateEncoder:
        columns, terms = self._table.columns, self._rankings.states.lens.terms
        commonest = sorted(columns, key=lambda name: (name != GPU, -columns[name].hosts, name))[:_MOST_RESOURCES]
        if self._due and not set(wanted := self._mix.common_terms(_MOST_TERMS)) <= set(terms):
            terms = wanted
        return StateEncoder(tuple(sorted(commonest)), len(self._table.device_shares), terms)

    def _outlook(self, lens: StateEncoder) -> DeviceWorth | None:
        """None while nothing asks for devices: then the tightest host is the best."""
        counts = {shape: count for shape, count in self._mix.counts.items() if GPU in dict(shape[0])}
        if not (counts and lens.devices and GPU in lens.resources):
            return None
        return DeviceWorth(lens, counts, self._empty_states(lens))

    def _empty_states(self, lens: StateEncoder) -> Integers:
        """Of the hosts with devices, or of an even sample of them. The shares are left out."""
        table = self._table
        rows = np.flatnonzero(table.columns[GPU].capacity)
        rows = rows[:: len(rows) // _ROWS_SAMPLED + 1]
        bits = np.zeros(len(rows), np.int64)
        for index, term in enumerate(lens.terms):
            bits |= table.labels.matching((term,))[rows].astype(np.int64) << index
        return np.stack([bits, *(table.columns[resource].capacity[rows] for resource in lens.resources)], axis=1)
