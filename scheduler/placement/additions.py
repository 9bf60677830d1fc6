"""The instances that a higher count adds, as a request of their own, which `place` and preemption take as any other.

The request's standing instances must bind them. So each of its constraints becomes a group on the snapshot.
"""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from scheduler.model.errors import Refusal
from scheduler.model.requests import Constraint, Grant, RequestRecord, RequestSpec
from scheduler.placement.constraints import ConstraintMasks, PlacementContext
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.refusals import causes_text
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.plan import Counted

CONSTRAINT = "constraint"
"""The reason for a host that the request's own instances rule out."""

_OWN = "+"  # No group's name has one.


class Addition:
    """The missing instances of one member."""

    def __init__(self, snapshot: Snapshot, record: RequestRecord, member: int) -> None:
        """`record` has the new count, and the old grants. This adds groups to the snapshot, so it is for a trial."""
        self._snapshot, self._record, self._member = snapshot, record, member
        whole, calendar = record.spec, snapshot.table.calendar
        missing = whole.members[member].count - sum(each.count for each in record.grants if each.member == member)
        alone = structs.replace(
            calendar.remainder(record) if calendar else whole,
            members=(structs.replace(whole.members[member], count=missing),),
        )
        self._numbers = [at for at, rule in enumerate(whole.constraints) if member in sum(whole.sides(rule), ())]
        rules = [whole.constraints[number] for number in self._numbers]
        alone = structs.replace(alone, constraints=tuple(rules))
        self.counted = self._counted(whole)
        """What each `spread` of the whole request is measured over."""
        rules += self._ceilings(alone)
        # New instances are whole segments, which the others do not bind.
        grouped = [
            rule if rule.group or rule.size else structs.replace(rule, group=f"{_OWN}{at}")
            for at, rule in enumerate(rules)
        ]
        own = tuple(rule for rule in grouped if rule.group.startswith(_OWN))
        snapshot.book_groups(structs.replace(whole, constraints=own), record.debits, 1)
        self.spec = structs.replace(alone, constraints=tuple(grouped))

    def narrowed(self, policy_result: PolicyResult) -> PolicyResult:
        """From what the policies said of the whole request."""
        steps = (
            structs.replace(step, choices=(step.choices[self._member],)) if step.choices else step
            for step in policy_result.steps
        )
        return structs.replace(policy_result, steps=tuple(steps))

    def completed(self, grants: tuple[Grant, ...]) -> RequestRecord:
        """The whole request, with these grants for `spec` under the highest indexes."""
        added = (structs.replace(grant, member=self._member) for grant in grants)
        return structs.replace(self._record, grants=(*self._record.grants, *added))

    def reworded(self, refusal: Refusal) -> Refusal:
        """A refusal of `spec`, in the terms of the whole request."""
        facts, reasons = dict(refusal.facts), Counter[str]()
        for cause, hosts in facts.get("reasons", {}).items():
            reasons[CONSTRAINT if cause.startswith(f"group:{_OWN}") else cause] += hosts
        detail = refusal.detail.replace(causes_text(facts.get("reasons", {})), causes_text(reasons))
        if (number := facts.pop("constraint", None)) in range(len(self._numbers)):
            facts["constraint"] = self._numbers[number]
        more = self.spec.instances
        return type(refusal)(f"cannot add {more}, so the count stays: {detail}", **facts | {"reasons": dict(reasons)})

    def _counted(self, spec: RequestSpec) -> Counted:
        return ConstraintMasks(self._snapshot.table, spec, PlacementContext()).counted_values()

    def _ceilings(self, alone: RequestSpec) -> Iterator[Constraint]:
        """A spread is also measured over values that only other members can have. The lowest of those caps the rest."""
        whole, hosts = self._record.spec, self._snapshot.table.hosts
        for rule, reachable in self._counted(alone).items():
            if rule.soft or not (others := set(self.counted[rule]).difference(reachable)):
                continue
            if rule.group:  # Each addition to a group is measured over its own hosts, as a new request is.
                self.counted = {**self.counted, rule: reachable}
                continue
            bound, heights = whole.sides(rule)[0], Counter[str | None]()
            for grant in self._record.debits:
                heights[hosts[grant.host].spec.label(rule.by)] += grant.count * (grant.member in bound)
            yield Constraint("apart", rule.by, rule.members, min(heights[value] for value in others) + rule.limit)
