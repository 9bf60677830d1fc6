"""The policies in force: compiled, and in their order. One that is broken stops only the requests that it is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from scheduler.model.config import TENANT, Config, Tenant, config_key
from scheduler.model.errors import Invalid
from scheduler.model.requests import RequestSpec
from scheduler.model.tenants import tenant_tree
from scheduler.policy.compiling import compile_rule
from scheduler.policy.documents import POLICY, Kind, Policy
from scheduler.policy.rules import NOW, CompiledRule


@dataclass(frozen=True, slots=True)
class CompiledPolicy:
    name: str
    policy: Policy
    kind: Kind | Literal["broken"]
    when: CompiledRule | None
    _rule: CompiledRule | None = None
    failure: str = ""
    """Why it is broken, as a sentence that names it."""

    @property
    def rule(self) -> CompiledRule:
        assert self._rule, "a plug-in or a broken policy has no rule"
        return self._rule

    def applies_to(self, spec: RequestSpec) -> bool:
        """Only a clear no exempts a request, or an annotation of the wrong type would get it past a gate."""
        return self.when is None or self.when.answer(self.when.request_inputs(spec)) is not False


class Rulebook:
    def __init__(self, policies: Mapping[str, Policy], unreadable: Sequence[CompiledPolicy] = ()) -> None:
        self.policies = policies
        self.unreadable = unreadable
        entries = [*unreadable, *(_entry(name, policy) for name, policy in policies.items())]
        self.entries = {each.name: each for each in sorted(entries, key=lambda each: (each.policy.priority, each.name))}
        self.steady = not any(map(_varies, self.entries.values()))
        """Whether requests that the same policies apply to fare alike, until the site's readings change."""
        self.plugins = self.of_kind("plugin")
        self.plugin_seconds = sum(entry.policy.timeout or 0.0 for entry in self.plugins)
        """The longest that one pass through all of them may take."""

    def of_kind(self, kind: Kind) -> list[CompiledPolicy]:
        return [entry for entry in self.entries.values() if entry.kind == kind]

    def applying(self, spec: RequestSpec) -> list[CompiledPolicy]:
        return [entry for entry in self.entries.values() if entry.applies_to(spec)]


def unreadable_entries(config: Config) -> tuple[CompiledPolicy, ...]:
    """An unreadable policy may be meant for any request. A tenant may have a quota, so it stops those under it."""
    entries = [_broken(name, Policy(), None, cause) for name, cause in config.unreadable(POLICY, Policy).items()]
    for name, cause in config.unreadable(TENANT, Tenant).items():
        for own in tenant_tree(config).families.get(name, (name,)):
            policy, failure = Policy(when=f"request.tenant == {own!r}"), f"the tenant {name} is broken: {cause}"
            when = compile_rule(policy.when, "when")
            entries.append(CompiledPolicy(config_key(TENANT, own), policy, "broken", when, failure=failure))
    return tuple(entries)


def _varies(entry: CompiledPolicy) -> bool:
    if entry.kind == "plugin" or entry.kind == "broken" or entry.rule.reads_request:
        return True
    return entry.kind == "gate" and (entry.policy.damped or NOW in entry.rule.reads)


def _entry(name: str, policy: Policy) -> CompiledPolicy:
    when, kind = None, policy.kind
    try:
        when = compile_rule(policy.when, "when") if policy.when else None
        if kind != "plugin":
            return CompiledPolicy(name, policy, kind, when, compile_rule(policy.rule, kind))
    except Invalid as error:
        return _broken(name, policy, when, error.detail)
    if not (policy.url or policy.command):
        return _broken(name, policy, when, "it has no filter, score, gate, url or command")
    return CompiledPolicy(name, policy, kind, when)


def _broken(name: str, policy: Policy, when: CompiledRule | None, cause: str) -> CompiledPolicy:
    return CompiledPolicy(name, policy, "broken", when, failure=f"the policy {name} is broken: {cause}")
