"""Refusals that follow from counting alone, in words that name the cause."""

from collections.abc import Iterable, Mapping, Sequence

from scheduler.model.errors import NeverFits, NoRoom, Refusal
from scheduler.model.requests import Member, RequestSpec
from scheduler.model.selectors import TAINT, TAINT_LABELS
from scheduler.placement.fit import Tally, total


def whole_cluster(by_shard: Iterable[Sequence[Tally]]) -> list[Tally]:
    """Each member's tally over all the shards."""
    return [total(tallies) for tallies in zip(*by_shard, strict=True)]


def counted_refusal(spec: RequestSpec, tallies: Sequence[Tally]) -> Refusal | None:
    """A refusal if some member does not fit even on its own."""
    members = list(zip(spec.members, tallies, strict=True))
    for member, tally in members:
        if not tally.possible:
            if not tally.reasons:
                return NeverFits("the cluster has no hosts", reasons={}, member=member.name)
            detail = f"no host could take {_one(spec, member)}, even if all were empty and uncordoned"
            detail += ruled_out(tally, spec, member)
            if TAINT in tally.reasons:
                detail += f"; a host with a taint takes only a `where` that asks for its {' or '.join(TAINT_LABELS)}"
            return NeverFits(detail, reasons=tally.reasons, member=member.name)
    for member, tally in members:
        if tally.slots < member.count:
            detail = f"no host has room for {_one(spec, member)}"
            if member.count > 1:
                detail = f"there is room for {tally.slots} of the {member.count} instances{_of(spec, member)}"
            return NoRoom(
                f"{detail}{ruled_out(tally, spec, member)}", reasons=tally.reasons, member=member.name, fits=tally.slots
            )
    return None


def tightest(spec: RequestSpec, tallies: Sequence[Tally]) -> tuple[Member, Tally]:
    """The member with the least room to spare, whose reasons stand for a refusal that no single member causes."""
    return min(zip(spec.members, tallies, strict=True), key=lambda pair: pair[1].slots / pair[0].count)


def _of(spec: RequestSpec, member: Member) -> str:
    return f" of {member.name}" if len(spec.members) > 1 else ""


def _one(spec: RequestSpec, member: Member) -> str:
    return f"an instance{_of(spec, member)}" if spec.instances > 1 else "it"


def causes_text(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{count} by {cause}" for cause, count in sorted(reasons.items(), key=lambda item: -item[1]))


def ruled_out(tally: Tally, spec: RequestSpec, member: Member) -> str:
    causes = causes_text(tally.reasons)
    whose = f" for {member.name}" if len(spec.members) > 1 else ""
    return f" (hosts ruled out{whose}: {causes})" if causes else ""
