"""The stored form of a policy, and the limits on policies and readings that docs/reference/policies.md lists."""

from typing import Literal

from msgspec import Struct

POLICY = "policy"
"""Its kind among the config documents."""

Kind = Literal["filter", "score", "gate", "plugin"]


class Policy(Struct, frozen=True, omit_defaults=True):
    """A policy document. It has one of `filter`, `score`, `gate`, `url` and `command`."""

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


POLICIES = 64
RULE_CHARS = 2_000
RULE_STEPS = 2_000
ASSUMED_ITEMS = 64
"""How long a list or map is taken to be, when a rule's cost is estimated."""
REQUEST_BYTES_IN_HOST_RULE = 1_024
"""What a filter or a score reads of a request is copied for every host."""

HOST_READINGS = 256
SITE_READINGS = 1_024
READING_NAME_CHARS = 128
READING_TEXT_CHARS = 256
READING_SECONDS = 7 * 86400.0
HOSTS_IN_STATE = 5_000

URL_CHARS = 2_000
PLUGIN_SECONDS = 60.0
PLUGIN_CALLS = 64
PLUGIN_CALLS_WITHOUT_TIMEOUT = 1_024
PLUGIN_CALLS_BEHIND_STALL = 256
PLUGIN_LINE_SECONDS = 10.0
PLUGIN_ANSWER_BYTES = 2 * 2**20
"""Beyond twice the size of the call. Parsing an answer holds up the whole replica."""
