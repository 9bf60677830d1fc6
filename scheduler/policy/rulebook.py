"""The policies in force: compiled, and in their order."""

from collections.abc import Mapping
from dataclasses import dataclass

from scheduler.policy.compiling import compile_rule
from scheduler.policy.documents import Kind, Policy
from scheduler.policy.rules import Rule
from scheduler.policy.variables import NOW
from scheduler.requests import RequestSpec


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    policy: Policy
    kind: Kind
    when: Rule | None
    _rule: Rule | None

    @property
    def rule(self) -> Rule:
        assert self._rule, "a plug-in has no rule"
        return self._rule

    def applies_to(self, spec: RequestSpec) -> bool:
        """A test that fails, as on an annotation that the request lacks, is false."""
        return self.when is None or self.when.answer(self.when.request_inputs(spec)) is True


class Rulebook:
    def __init__(self, policies: Mapping[str, Policy]) -> None:
        self.policies = policies
        ordered = sorted(policies.items(), key=lambda item: (item[1].priority, item[0]))
        self.entries = {name: _entry(name, policy) for name, policy in ordered}
        self.steady = not any(map(_varies, self.entries.values()))
        """Whether requests that the same policies apply to fare alike, until the site's readings change."""
        self.plugins = self.of_kind("plugin")
        self.plugin_seconds = sum(entry.policy.timeout or 0.0 for entry in self.plugins)
        """The longest that one pass through all of them may take."""

    def of_kind(self, kind: Kind) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.kind == kind]

    def applying(self, spec: RequestSpec) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.applies_to(spec)]


def _varies(entry: Entry) -> bool:
    if entry.kind == "plugin" or entry.rule.reads_request:
        return True
    return entry.kind == "gate" and (entry.policy.damped or NOW in entry.rule.reads)


def _entry(name: str, policy: Policy) -> Entry:
    when = compile_rule(policy.when, "when") if policy.when else None
    kind = policy.kind
    return Entry(name, policy, kind, when, None if kind == "plugin" else compile_rule(policy.rule, kind))
