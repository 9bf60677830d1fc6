"""The policy result for one request, and the policy mask that it lays on one table of hosts."""

import math
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Literal, Protocol

import numpy as np
from msgspec import Struct

from ring.errors import RingMoved
from scheduler.model.hosts import Host
from scheduler.model.requests import Member
from scheduler.placement.fit import NO_MASK, FeasibilityMask
from scheduler.placement.table import HostTable, Mask, Scores

UNSCORED = -math.inf
"""The score of a host that has none. A score is a wish, so that host ranks last, and is not ruled out."""

_KIND = attrgetter("kind")


class PoliciesChanged(RingMoved):
    """The request was evaluated under other policies than those in force. Nothing was written."""


class Choice(Struct, frozen=True, array_like=True):
    """A plug-in's answer for one member."""

    kept: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


class PolicyOutcome(Struct, frozen=True, array_like=True):
    policy: str
    kind: Literal["filter", "score", "plugin", "closed"]
    """`closed` stands for a gate or a failed plug-in, in explanations."""
    hosts: tuple[str, ...] | None = None
    """Those that pass a filter, or have a score. None leaves that to their owners, who have the readings."""
    scores: tuple[float, ...] = ()
    choices: tuple[Choice, ...] = ()
    """For each member."""

    @property
    def cause(self) -> str:
        return cause_of(self.policy)


class PolicyResult(Struct, frozen=True, array_like=True):
    config: int = 0
    """The rules' count of config changes that it goes by."""
    steps: tuple[PolicyOutcome, ...] = ()
    floor: tuple[float, ...] = ()
    """For one attempt at one shard: the least rank worth taking, since another shard has offered as much."""

    @property
    def empty(self) -> bool:
        """Whether it neither rules out nor ranks any host."""
        return not self.steps

    @property
    def ranks(self) -> bool:
        return "score" in map(_KIND, self.steps)


class Evaluated(Protocol):
    passing: Mask
    scores: Scores


class Winner(Struct, frozen=True, gc=False):
    """The one host that outranked all others with room for an instance, and the table's count of changes then."""

    member: Member
    host: Host
    changes: int


class PolicyMask:
    """The hosts that policies allow a request, and their scores. Valid until its rules' inputs change."""

    def __init__(
        self, table: HostTable, policy_result: PolicyResult, evaluate: Callable[[str], Evaluated] | None = None
    ):
        """`evaluate` gives a rule's answers for this table, if the policy result does not bring them."""
        self.scores: list[Scores] = []
        """The weightiest first. Higher is better."""
        self.winner: Winner | None = None
        """The kernel's note of its last choice."""
        self._table = table
        self._floor = policy_result.floor
        self._filters: list[tuple[PolicyOutcome, Mask | None]] = []
        for step in policy_result.steps:
            if step.kind == "plugin":
                self._filters.append((step, None))
            elif step.kind == "closed":
                self._filters.append((step, table.mask_of(())))
            elif step.hosts is None:
                assert evaluate, "only an owner can apply this policy result"
                if step.kind == "score":
                    self.scores.append(evaluate(step.policy).scores)
                else:
                    self._filters.append((step, evaluate(step.policy).passing))
            elif step.kind == "score":
                self.scores.append(_laid_out(table, step).scores)
            else:
                self._filters.append((step, _laid_out(table, step).passing))

    def feasibility(self, member: int, base_mask: FeasibilityMask = NO_MASK) -> FeasibilityMask:
        """`base_mask`, with the policies added."""
        first, unasked = [], []
        for step, passing in self._filters:
            if passing is not None:
                first.append((step.cause, passing))
                continue
            # A host that the plug-in was not asked about counts against it only if nothing else rules it out.
            first.append((step.cause, ~self._table.mask_of(step.choices[member].dropped)))
            unasked.append((step.cause, self._table.mask_of(step.choices[member].kept)))
        return (
            replace(base_mask, first=(*base_mask.first, *first), further=(*base_mask.further, *unasked))
            if first
            else base_mask
        )

    def narrowed(self, member: int, hosts: Mask) -> Mask:
        for step, passing in self._filters:
            hosts = hosts & (self._table.mask_of(step.choices[member].kept) if passing is None else passing)
        return hosts & _at_least(self.scores, self._floor) if self._floor else hosts


def cause_of(policy: str) -> str:
    """Its name among a refusal's reasons."""
    return f"policy:{policy}"


def is_policy(cause: str) -> bool:
    return cause.startswith(cause_of(""))


def _at_least(scores: list[Scores], floor: tuple[float, ...]) -> Mask:
    passing: Mask = scores[-1] >= floor[-1]
    for score, least in zip(scores[-2::-1], floor[-2::-1], strict=True):
        passing = (score > least) | ((score == least) & passing)
    return passing


class _Layout:
    """A step's answers by row."""

    def __init__(self, table: HostTable, step: PolicyOutcome) -> None:
        self.step, self.names = step, table.names.copy()
        rows = [table.row_of.get(name, -1) for name in step.hosts or ()]
        size = len(self.names) + 1  # The last is for hosts that the table lacks.
        passing, scores = np.zeros(size, np.bool_), np.full(size, UNSCORED)
        passing[rows] = True
        if step.scores:
            scores[rows] = step.scores
        passing.flags.writeable = scores.flags.writeable = False
        self.passing: Mask = passing[:-1]
        self.scores: Scores = scores[:-1]


_MOST_LAYOUTS = 16
_LAYOUTS: dict[str, _Layout] = {}
"""The latest for each policy."""


def _laid_out(table: HostTable, step: PolicyOutcome) -> _Layout:
    """Waiters share their steps, and looking every host up for each of them would be most of the queue's work."""
    layout = _LAYOUTS.get(step.policy)
    if layout is None or layout.step is not step or layout.names != table.names:
        if layout is None and len(_LAYOUTS) >= _MOST_LAYOUTS:
            _LAYOUTS.clear()
        layout = _LAYOUTS[step.policy] = _Layout(table, step)
    return layout
