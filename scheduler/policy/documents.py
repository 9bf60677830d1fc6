"""A policy, as it is stored."""

from typing import Literal

from msgspec import Struct

POLICY = "policy"
"""Its kind among the config documents."""

Kind = Literal["filter", "score", "gate", "plugin"]


class Policy(Struct, frozen=True, omit_defaults=True):
    """Has one of `filter`, `score`, `gate`, `url` and `command`."""

    priority: int = 0
    when: str = ""
    filter: str = ""
    score: str = ""
    gate: str = ""
    open_after: float = 0.0
    """Seconds for which a gate's rule must hold before it opens; and likewise fail before it closes."""
    close_after: float = 0.0
    wake_rate: float = 0.0
    """Waiters let through per second; 0 for all at once."""
    url: str = ""
    command: tuple[str, ...] = ()
    timeout: float | None = 2.0
    on_error: Literal["hold", "skip"] = "hold"

    @property
    def kind(self) -> Kind:
        return "filter" if self.filter else "score" if self.score else "gate" if self.gate else "plugin"

    @property
    def rule(self) -> str:
        return self.filter or self.score or self.gate

    @property
    def rule_in_one_line(self) -> str:
        return " ".join(self.rule.split())

    @property
    def damped(self) -> bool:
        return bool(self.open_after or self.close_after)
