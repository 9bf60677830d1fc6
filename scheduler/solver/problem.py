"""The solver's interface: a set to place as plain arrays, the limits on effort, and the verdicts.

The sizes are: M members, H hosts, R resources, D devices and K cells per host (both padded with zeros), P pools,
S shared resources, and V values of a rule's label. Amounts are exact integers below 2^63; their sums may not be.
Only what an instance takes is checked, so a demand of 0 always fits.

Effort is counted in work, so a result does not depend on the machine's speed until time runs out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from scheduler.model.requests import DeviceNeed, Strategy
from scheduler.placement.table import Counts, Scores

NO_VALUE = -1


@dataclass(frozen=True)
class Devices:
    """An instance takes its need's share and memory from each of `count` distinct devices of its host."""

    needs: tuple[DeviceNeed | None, ...]
    """(M)"""
    shares: Counts
    """(H, D) free"""
    memory: Counts
    """(H, D) free"""


@dataclass(frozen=True)
class Cells:
    """An instance with a span of n takes its part from each of n distinct cells, as well as its demand from the host.

    Its devices lie in those cells, the same number in each. With a span of 0 it uses no cell, and any device.
    """

    spans: Counts
    """(M)"""
    parts: Counts
    """(M, 2) cpu and memory"""
    free: Counts
    """(H, K, 2)"""
    ceiling: Counts
    """(H, K, 2) the largest part that a cell can give; -1 where the host has no such cell"""
    of_device: Counts
    """(H, D) each device's cell"""


@dataclass(frozen=True)
class Pools:
    """An instance takes each shared resource whole from one pool that its host reaches."""

    demand: Counts
    """(M, S)"""
    free: Counts
    """(P, S)"""
    reach: NDArray[np.bool_]
    """(H, P)"""


@dataclass(frozen=True)
class Rule:
    """With n[v] the instances of `members` at value v plus `standing[v]`, a hard rule demands of every value that
    gets a new instance:

    - apart: n[v] <= limit
    - between: no value has both n[v] > 0 and m[v] > 0, where m counts `others` and `standing_others` likewise
    - together: it is the only value that gets any; and if anything stands, something stands there
    - segments: the new instances of each member are a multiple of limit
    - spread: n[v] - min(n[u] for u where `counted`) <= limit

    A soft rule demands nothing. It costs 1 for each new instance on a host without a value, plus:

    - apart: e * (e + 1) / 2 summed over values, with e = max(n[v] - limit, 0)
    - between: min(n[v], m[v]) summed over values
    - together: the values with n[v] > 0, less 1. An instance without a value costs more than all of them could
    - segments: for each member, its count // limit, less the sum over values of its new instances // limit
    - spread: max(max(n) - min(n) - limit, 0), both over `counted`
    """

    kind: Literal["apart", "between", "together", "segments", "spread"]
    members: tuple[int, ...]
    value_of: Counts
    """(H) each host's value, or `NO_VALUE`. Under a hard rule, `slots` is already 0 for its members on such a host."""
    standing: Counts
    """(V) the instances of the group's other requests. A value may have no host here."""
    limit: int = 1
    soft: bool = False
    others: tuple[int, ...] = ()
    standing_others: Counts | None = None
    """(V) for `between`, where either `members` or `others` may be empty"""
    counted: NDArray[np.bool_] | None = None
    """(V) for `spread`; true at least wherever a host has slots for one of `members`"""
    depth: int = 0
    """For an inner level of a soft `together`. Its values lie within those of the rule just before it."""


@dataclass(frozen=True)
class Problem:
    """A set to place.

    The best solution has the least cost of soft rules, summed at each depth in turn; then the least of each wish.

    The least room to spare in a soft `together`, then `strategy`, decide what is left as well as a greedy pass does.
    """

    counts: Counts
    """(M) instances"""
    demand: Counts
    """(M, R) per instance"""
    free: Counts
    """(H, R)"""
    capacity: Counts
    """(H, R), for `spread`, which levels the share in use"""
    slots: Counts
    """(H, M) at most this many instances of the member go on the host; 0 rules it out. Exact for one member alone,
    as to resources, devices and cells."""
    slack: Scores
    """(H) `pack` prefers the lowest"""
    strategy: Strategy = "pack"
    devices: Devices | None = None
    cells: Cells | None = None
    pools: Pools | None = None
    rules: tuple[Rule, ...] = ()
    wishes: tuple[Counts, ...] = ()
    """Each (H, M): the small cost of one instance of the member on the host."""
    most_hosts: int = 2**31
    """A solution on more hosts cannot be stored, so is given only if none on fewer was found."""

    @property
    def depths(self) -> int:
        return 1 + max((rule.depth for rule in self.rules), default=0)


@dataclass(frozen=True)
class Placement:
    """Instances of one member on one host. Each tuple has one entry per instance, or none if it does not apply."""

    host: int
    member: int
    count: int
    devices: tuple[tuple[int, ...], ...] = ()
    cells: tuple[tuple[int, ...], ...] = ()
    pools: tuple[tuple[int, ...], ...] = ()
    """A pool for each shared resource that the member demands, in column order."""


@dataclass(frozen=True)
class Solved:
    placements: tuple[Placement, ...]
    """At most one for each host and member."""
    stage: str


@dataclass(frozen=True)
class Impossible:
    """A proof that there is no solution."""

    stage: str
    rule: int | None = None
    """Set when this rule, this column of `demand` or this column of the pools' demand is to blame."""
    resource: int | None = None
    shared: int | None = None


@dataclass(frozen=True)
class OutOfTime:
    pass


Verdict = Solved | Impossible | OutOfTime


class Runner(Protocol):
    """Runs all the stages, away from the event loop."""

    async def solve(self, problem: Problem, seconds: float, tenant: str) -> Verdict:
        """Returns within about `seconds`, waiting for a worker included, whatever the worker does."""

    async def close(self) -> None: ...


Clock = Callable[[], float]

_PASS_OVERHEAD = 1_500  # The fixed cost of a pass's NumPy calls, in hosts.


class Exhausted(Exception):
    pass


class Effort:
    """Raises `Exhausted` after so much work, or so many seconds."""

    def __init__(self, work: float = math.inf, seconds: float = math.inf, clock: Clock = lambda: 0.0) -> None:
        self._work = work
        self._clock = clock
        self._deadline = clock() + seconds

    @property
    def seconds_left(self) -> float:
        return self._deadline - self._clock()

    def part(self, work: float = math.inf, seconds: float = math.inf) -> "Effort":
        return Effort(work, min(seconds, self.seconds_left), self._clock)

    def spend(self, hosts: int, passes: int = 1) -> None:
        """Announce some passes over columns of this length."""
        self._work -= passes * (hosts + _PASS_OVERHEAD)
        self.check()

    def check(self) -> None:
        if self._work < 0 or self.seconds_left <= 0:
            raise Exhausted
