"""What the checker finds."""

from dataclasses import dataclass, field
from enum import StrEnum

from chaos.history import Operation


class Verdict(StrEnum):
    VALID = "valid"
    INVALID = "invalid"
    UNKNOWN = "unknown"


class Kind(StrEnum):
    OVERBOOKED = "overbooked"
    LOST = "lost"
    DOUBLED = "doubled"
    PARTIAL = "partial"
    RESURRECTED = "resurrected"
    BROKEN_CONSTRAINT = "broken-constraint"
    OVER_QUOTA = "over-quota"
    BROKEN_POLICY = "broken-policy"
    WRONGLY_EVICTED = "wrongly-evicted"
    ENDED_EARLY = "ended-early"
    LOST_WAKE_UP = "lost-wake-up"
    OVERDUE = "overdue"
    WRONGLY_LOST_HOST = "wrongly-lost-host"
    BROKEN_STREAM = "broken-stream"
    FAILED_AUDIT = "failed-audit"
    STALE_READ = "stale-read"
    FALSE_REFUSAL = "false-refusal"
    LEAK = "leak"
    NO_PROGRESS = "no-progress"
    UNEXPECTED_REPLY = "unexpected-reply"


@dataclass(frozen=True)
class Violation:
    kind: Kind
    summary: str
    proof: tuple[Operation, ...]
    """The few operations that show it, in the order in which they began."""

    @property
    def at(self) -> int:
        return max(operation.completed for operation in self.proof)


def violation(kind: Kind, summary: str, *proof: Operation | None) -> Violation:
    distinct = {operation.invoked: operation for operation in proof if operation}
    return Violation(kind, summary, tuple(distinct[invoked] for invoked in sorted(distinct)))


@dataclass(frozen=True)
class Judgement:
    violations: list[Violation] = field(default_factory=list)
    """The earliest first."""
    doubts: list[str] = field(default_factory=list)
    """Why a history without violations still proves nothing."""

    @property
    def verdict(self) -> Verdict:
        return Verdict.INVALID if self.violations else Verdict.UNKNOWN if self.doubts else Verdict.VALID
