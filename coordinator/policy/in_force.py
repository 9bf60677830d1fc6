"""The policies as this replica last read them. A decision made under older ones cannot be committed."""

from scheduler.model.config import Config
from scheduler.placement.policy_result import PoliciesChanged, PolicyResult
from scheduler.policy.documents import POLICY, Policy
from scheduler.policy.rulebook import Rulebook, unreadable_entries
from scheduler.shard.slice import Slice


class InForce:
    def __init__(self, slice: Slice) -> None:
        self._slice = slice
        self._config: Config | None = None
        self._rulebook = Rulebook({})
        self._agreed: object = None

    @property
    def config(self) -> int:
        return self._slice.rules.config

    @property
    def rulebook(self) -> Rulebook:
        """The same object for as long as the policies are the same."""
        if self._slice.config is not self._config:
            config = self._slice.config
            policies, unreadable = config.of(POLICY, Policy), unreadable_entries(config)
            if (policies, unreadable) != (self._rulebook.policies, self._rulebook.unreadable):
                self._rulebook = Rulebook(policies, unreadable)
            self._config = config  # Last, so that a failure above cannot leave the old policies in force.
        return self._rulebook

    def agrees_with(self, policy_result: PolicyResult | None) -> bool:
        """None is from a replica that knew of no policy."""
        if policy_result is None or policy_result.empty:
            return not self.rulebook.entries or (policy_result is not None and policy_result.config == self.config)
        rulebook = self.rulebook  # The config can be read a moment later than its count.
        if policy_result.config != self.config:
            return False
        if (rulebook, policy_result.steps) != self._agreed:
            known = rulebook.entries
            for step in policy_result.steps:
                if step.kind != "closed" and (step.policy not in known or known[step.policy].kind != step.kind):
                    return False
            self._agreed = rulebook, policy_result.steps
        return True

    def require(self, policy_result: PolicyResult | None) -> None:
        if not self.agrees_with(policy_result):
            raise PoliciesChanged("the policies have just changed")
