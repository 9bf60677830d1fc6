"""Gates: whether each is open and why not, with damping against flapping.

A gate follows its rule only once the rule has kept its answer for a while, and it opens by degrees.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from scheduler.model.requests import RequestSpec
from scheduler.policy.documents import Policy
from scheduler.policy.rulebook import CompiledPolicy, Rulebook
from scheduler.policy.rules import Failed


@dataclass(slots=True)
class Damper:
    open: bool
    differs_since: float | None = None
    """Since when the rule has said otherwise, without a break."""

    def observe(self, policy: Policy, holds: bool, now: float) -> None:
        if self.differs_since is not None and self.seconds_left(policy, now) <= 0:
            self.open, self.differs_since = not self.open, None
        if holds == self.open:
            self.differs_since = None
        elif not (policy.close_after if self.open else policy.open_after):
            self.open = holds
        elif self.differs_since is None:
            self.differs_since = now

    def seconds_left(self, policy: Policy, now: float) -> float:
        assert self.differs_since is not None
        return self.differs_since + (policy.close_after if self.open else policy.open_after) - now


class OpeningRate:
    """The rate limit of a gate that has just opened: a token bucket that saves up one, and `burst_seconds` more."""

    def __init__(self, per_second: float, burst_seconds: float, now: float) -> None:
        self._per_second = per_second
        self._most = 1 + per_second * burst_seconds
        self._saved, self._at = 1.0, now

    def has_room(self, now: float) -> bool:
        self._saved, self._at = min(self._saved + (now - self._at) * self._per_second, self._most), now
        return self._saved >= 1

    def take(self) -> None:
        self._saved -= 1


Site = Mapping[str, object]


class GateStatus(Struct, frozen=True):
    state: Literal["open", "closed", "per_request", "broken"]
    """A policy of any kind can be `broken`."""
    detail: str = ""


class GateMemory(Struct, frozen=True):
    """A damper, on its way to a replica that has just joined."""

    open: bool
    differed_seconds: float | None


OPEN = GateStatus("open")


class Gates:
    """The state of every gate on one replica."""

    def __init__(self) -> None:
        self.openings = self.closings = 0
        """Of the gates that are one for all requests."""
        self._dampers: dict[str, tuple[Policy, Damper]] = {}

    def observe(self, rulebook: Rulebook, site: Site, wall_time: float, now: float) -> None:
        dampers = {}
        for entry in rulebook.of_kind("gate"):
            if not entry.rule.reads_request:
                holds = entry.rule.answer(entry.rule.site_inputs(site, wall_time)) is True
                dampers[entry.name] = entry.policy, self._follow(entry, holds, now)
        self._dampers = dampers

    def status(
        self, entry: CompiledPolicy, spec: RequestSpec | None, site: Site, wall_time: float, now: float
    ) -> GateStatus:
        """Its detail stays the same for as long as its cause does, since waiting requests store it."""
        rule, policy = entry.rule, entry.policy
        inputs = rule.site_inputs(site, wall_time)
        if rule.reads_request:
            if spec is None:
                return GateStatus("per_request")
            inputs |= rule.request_inputs(spec)
        answer = rule.answer(inputs)
        holds = answer is True
        is_open = self._follow(entry, holds, now).open if policy.damped else holds
        if holds:
            return (
                OPEN if is_open else GateStatus("closed", f"it opens once its rule has held for {policy.open_after:g}s")
            )
        cause = answer.cause if isinstance(answer, Failed) else f"`{policy.rule_in_one_line}` is false"
        if is_open:
            return GateStatus("open", f"{cause}; it closes if that lasts for {policy.close_after:g}s")
        return GateStatus("closed", cause)

    def memories(self, now: float) -> dict[str, GateMemory]:
        return {
            name: GateMemory(damper.open, None if damper.differs_since is None else now - damper.differs_since)
            for name, (_, damper) in self._dampers.items()
        }

    def adopt(self, rulebook: Rulebook, memories: Mapping[str, GateMemory], now: float) -> None:
        for name, memory in memories.items():
            if name in rulebook.policies:
                since = None if memory.differed_seconds is None else now - memory.differed_seconds
                self._dampers[name] = rulebook.policies[name], Damper(memory.open, since)

    def _follow(self, entry: CompiledPolicy, holds: bool, now: float) -> Damper:
        """A gate that is new, or has a new rule, starts as its rule says."""
        known = self._dampers.get(entry.name)
        if known is None or known[0].gate != entry.policy.gate:
            known = self._dampers[entry.name] = entry.policy, Damper(holds)
            self.openings += holds
        damper = known[1]
        was_open = damper.open
        damper.observe(entry.policy, holds, now)
        self.openings += damper.open and not was_open
        self.closings += was_open and not damper.open
        return damper
