"""The policy chain, step by step, for one request."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from coordinator.policy.walk import Note, Walk
from scheduler.hosts import CORDONED
from scheduler.policy.rulebook import Entry, Rulebook
from scheduler.requests import RequestSpec
from scheduler.screening import Step, cause_of

_BEFORE_POLICIES = ("where", "taint", CORDONED, "draining", "lost")


class PolicyStep(Struct, frozen=True):
    name: str
    kind: str
    result: str
    detail: str
    hosts_left: dict[str, int]
    """By member, with room or not."""


def policy_steps(
    rulebook: Rulebook, spec: RequestSpec, walk: Walk, rooms: Sequence[tuple[int, Mapping[str, int]]]
) -> list[PolicyStep]:
    """`rooms` has, for each member, the number of hosts with room, and the reasons against the others."""
    left = [hosts + sum(n for cause, n in reasons.items() if cause not in _BEFORE_POLICIES) for hosts, reasons in rooms]
    taken, found = {step.policy: step for step in walk.screening.steps}, []
    for entry in rulebook.entries.values():
        reached = all(left) and (walk.refusal is None or entry.name in taken or entry.kind == "gate")
        if not entry.applies_to(spec):
            note = Note("does_not_apply", f"`{' '.join(entry.policy.when.split())}` is not true of it")
        else:
            note = walk.notes.get(entry.name) or (
                _passed(entry, taken.get(entry.name)) if reached else Note("not_reached")
            )
        left = [hosts - reasons.get(cause_of(entry.name), 0) for hosts, (_, reasons) in zip(left, rooms, strict=True)]
        by_member = {member.name: hosts for member, hosts in zip(spec.members, left, strict=True)}
        found.append(PolicyStep(entry.name, entry.kind, note.result, note.detail, by_member))
    return found


def _passed(entry: Entry, step: Step | None) -> Note:
    if entry.kind != "plugin":
        return Note("open" if entry.kind == "gate" else "applied", f"`{entry.policy.rule_in_one_line}`")
    choices = step.choices if step else ()
    kept, dropped = sum(len(each.kept) for each in choices), sum(len(each.dropped) for each in choices)
    if not kept + dropped:
        return Note("not_reached", "no host with room was left to offer it")
    return Note("applied", f"it kept {kept:,} of the {kept + dropped:,} that it was offered")
