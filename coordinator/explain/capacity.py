"""The capacity summary of a request: room, copies that fit, policy steps, and the wishes that a placement meets.

Counting gives the number of copies for identical instances. For a set, dry runs do.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from coordinator.explain.dry_runs import DryRunner, Trial, copies_of, highest, most_copies, without_wishes
from coordinator.explain.phrases import for_member
from coordinator.explain.room import (
    LARGEST_SUM,
    MANY,
    MOST_CORDONED,
    Bounds,
    HostVerdict,
    Reach,
    Room,
    ShardRoom,
    pooled_room,
)
from coordinator.policy.evaluation import Evaluation, Note
from scheduler.model import limits
from scheduler.model.amounts import Amounts
from scheduler.model.errors import Refusal
from scheduler.model.groups import Standing
from scheduler.model.hosts import CORDONED, NUMA, HostSpec
from scheduler.model.instances import grants_by_instance
from scheduler.model.names import listed
from scheduler.model.requests import Constraint, Grant, Member, RequestRecord, RequestSpec
from scheduler.model.selectors import selector_text
from scheduler.model.topology import domains_at, paths_of, segments_split
from scheduler.placement.charges import QUOTA
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.policy_result import PolicyOutcome, cause_of
from scheduler.policy.rulebook import CompiledPolicy, Rulebook

_BEFORE_POLICIES = ("where", "taint", CORDONED, "draining", "lost")


class PolicyStep(Struct, frozen=True):
    name: str
    kind: str
    result: str
    detail: str
    hosts_left: dict[str, int]
    """By member, with room or not."""


def policy_steps(
    rulebook: Rulebook, spec: RequestSpec, evaluation: Evaluation, rooms: Sequence[tuple[int, Mapping[str, int]]]
) -> list[PolicyStep]:
    """`rooms` has, for each member, the number of hosts with room, and the reasons against the others."""
    left = [hosts + sum(n for cause, n in reasons.items() if cause not in _BEFORE_POLICIES) for hosts, reasons in rooms]
    taken, found = {step.policy: step for step in evaluation.policy_result.steps}, []
    for entry in rulebook.entries.values():
        reached = all(left) and (evaluation.refusal is None or entry.name in taken or entry.kind == "gate")
        if not entry.applies_to(spec):
            note = Note("does_not_apply", f"`{' '.join(entry.policy.when.split())}` is not true of it")
        else:
            note = evaluation.notes.get(entry.name) or (
                _passed(entry, taken.get(entry.name)) if reached else Note("not_reached")
            )
        left = [hosts - reasons.get(cause_of(entry.name), 0) for hosts, (_, reasons) in zip(left, rooms, strict=True)]
        by_member = {member.name: hosts for member, hosts in zip(spec.members, left, strict=True)}
        found.append(PolicyStep(entry.name, entry.kind, note.result, note.detail, by_member))
    return found


def _passed(entry: CompiledPolicy, step: PolicyOutcome | None) -> Note:
    if entry.kind != "plugin":
        return Note("open" if entry.kind == "gate" else "applied", f"`{entry.policy.rule_in_one_line}`")
    choices = step.choices if step else ()
    kept, dropped = sum(len(each.kept) for each in choices), sum(len(each.dropped) for each in choices)
    if not kept + dropped:
        return Note("not_reached", "no host with room was left to offer it")
    return Note("applied", f"it kept {kept:,} of the {kept + dropped:,} that it was offered")


class MemberRoom(Struct, frozen=True):
    name: str
    count: int
    fits: int
    hosts: int
    reasons: dict[str, int]
    limits: dict[str, int]


@dataclass(frozen=True)
class CapacitySummary:
    placement_context: PlacementContext
    members: list[MemberRoom]
    bounds: list[Bounds]
    """For each member on its own, leaving aside the rules between its instances."""
    free: Amounts
    cordoned: list[str]
    """The roomiest first."""
    spread_over: list[set[str]]
    host: HostVerdict | None
    policies: list[PolicyStep]
    held_back: Refusal | None
    """By a gate or a plug-in."""


async def take_summary(
    spec: RequestSpec,
    placement_context: PlacementContext,
    shards: Sequence[ShardRoom],
    host: HostVerdict | None,
    rulebook: Rulebook,
    evaluation: Evaluation,
) -> CapacitySummary:
    members, bounds = [], []
    for index, member in enumerate(spec.members):
        await asyncio.sleep(0)  # Each member with pools costs a few flows, and there may be hundreds.
        rooms = [shard.members[index] for shard in shards]
        bounds.append(_bounds(member, placement_context, rooms))
        fits, hosts = min(bounds[-1].least, MANY), sum(room.hosts for room in rooms)
        reasons, limits = _summed(room.reasons for room in rooms), _summed(room.limits for room in rooms)
        if scarcest := bounds[-1].scarcest:
            limits = {f"pool:{scarcest}": hosts}
        members.append(MemberRoom(member.name, member.count, fits, hosts, reasons, limits))
    cordoned = _summed(shard.cordoned for shard in shards)
    return CapacitySummary(
        placement_context,
        members,
        bounds,
        _summed(shard.free for shard in shards),
        sorted(cordoned, key=lambda name: (-cordoned[name], name))[:MOST_CORDONED],
        [set().union(*values) for values in zip(*(shard.spread_over for shard in shards), strict=True)],
        host,
        policy_steps(rulebook, spec, evaluation, [(each.hosts, each.reasons) for each in members]),
        evaluation.refusal,
    )


def _bounds(member: Member, placement_context: PlacementContext, rooms: list[Room]) -> Bounds:
    slots = Counter[Reach]()
    for room in rooms:
        slots.update(dict(room.slots))
    if member.shared and slots.total():
        return pooled_room(member.shared, placement_context.pools, slots)
    return Bounds(slots.total(), slots.total(), None)


def _summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(total)


_CONSTRAINTS, _PACKING = "constraints", "packing"
_SHARE_OF_ONE_PROBE = 0.2  # This search needs few.
_RUNNING_OUT = ("resource", "pool")


class Capacity(Struct, frozen=True):
    fits: int
    exact: bool
    at_most: int | None
    limited_by: str | None
    detail: str
    members: list[MemberRoom]
    cut_short: bool


async def count_copies(
    prober: DryRunner, spec: RequestSpec, summary: CapacitySummary, left: Amounts, *, by_hosts: bool
) -> Capacity:
    """`left` is what the tenant may still have. With `by_hosts`, the choice of hosts may leave it less."""
    spec = without_wishes(spec)
    most, cause = min(_ceilings(spec, summary, left), key=lambda ceiling: ceiling[0])
    endless = (most + 1) * spec.instances > MANY
    if endless and (not spec.constraints or _is_identical_instances(spec)):
        detail = "Nothing that it asks for runs out."
        return Capacity(MANY // spec.instances, False, None, None, detail, summary.members, False)
    countable = _is_identical_instances(spec) and not by_hosts
    fits = min(summary.bounds[0].least // spec.instances, most) if countable else 0
    if fits < most:
        fits, refused = await _search(prober, spec, fits, most)
        if refused is not None and prober.is_over_quota(Trial(copies_of(spec, refused))):
            most, cause = refused - 1, QUOTA
        elif refused is not None:
            most, cause = refused - 1, await _obstacle(prober, spec, refused, cause)
        elif endless:
            detail = f"At least {fits:,} more fit. Only its constraints could set a limit."
            return Capacity(fits, False, None, None, detail, summary.members, prober.cut_short)
    exact = fits == most
    detail = _sentence(spec, fits, most, cause)
    return Capacity(fits, exact, most, cause, detail, summary.members, prober.cut_short and not exact)


def _is_identical_instances(spec: RequestSpec) -> bool:
    """A rule of its own cannot bind a lone instance, except to hosts with the label, and the capacity
    summary counts that."""
    unbound = all(spec.instances == 1 and rule.limit and not rule.group for rule in spec.constraints)
    return len(spec.members) == 1 and unbound


def _ceilings(spec: RequestSpec, summary: CapacitySummary, left: Amounts) -> Iterator[tuple[int, str | None]]:
    """Numbers of copies that cannot be passed, each with its cause."""
    demand, shared = Counter[str](), Counter[str]()
    for member, room, bounds in zip(spec.members, summary.members, summary.bounds, strict=True):
        yield bounds.most // member.count, _main_cause(room)
        demand.update({resource: amount * member.count for resource, amount in member.resources.items()})
        shared.update({resource: amount * member.count for resource, amount in member.shared.items()})
    for resource, amount in demand.items():
        if (free := summary.free.get(resource, 0)) < LARGEST_SUM:
            yield free // amount, f"resource:{resource}"
    for resource, amount in shared.items():
        yield sum(pool.free(resource) for pool in summary.placement_context.pools) // amount, f"pool:{resource}"
    for resource, amount in (demand + shared).items():
        if resource in left:
            yield left[resource] // amount, QUOTA


def _main_cause(room: MemberRoom) -> str | None:
    """What fills the most hosts. If none has room, what stops those that come nearest."""
    nearest = {
        cause: hosts for cause, hosts in room.reasons.items() if cause not in ("where", "taint", "tenant", "cordoned")
    }
    causes = room.limits if room.hosts else nearest or room.reasons
    return max(causes, key=causes.__getitem__, default=None)


async def _search(prober: DryRunner, spec: RequestSpec, known: int, most: int) -> tuple[int, int | None]:
    """The most copies that were seen to fit, and the fewest that were proven not to."""
    most, refused = min(most, most_copies(spec, limits.INSTANCES, limits.MEMBERS)), []

    async def fit(copies: int) -> bool:
        trial = Trial(copies_of(spec, copies))
        verdict = await prober.verdict(trial, _SHARE_OF_ONE_PROBE) if prober.has_time() else None
        refused.extend([copies] if verdict is False or prober.is_over_quota(trial) else [])
        return verdict is True and not prober.victims(trial)  # Only free room counts.

    # Doubling first leaves a useful figure when the large trials turn out too slow.
    while known < most and await fit(more := min(max(2 * known, 1), most)):
        known = more
    return await highest(fit, known, min(2 * known - 1, most)), min(refused, default=None)


async def _obstacle(prober: DryRunner, spec: RequestSpec, copies: int, scarcest: str | None) -> str | None:
    """Why these copies were refused, though the sums allow them."""
    if not spec.constraints:
        return _PACKING
    unbound = await prober.verdict(Trial(copies_of(replace(spec, constraints=()), copies)))
    return {True: _CONSTRAINTS, False: _PACKING, None: scarcest}[unbound]


def _sentence(spec: RequestSpec, fits: int, most: int, cause: str | None) -> str:
    noun = "instance" if spec.instances == 1 else "such request"
    text = f"{fits:,} more {noun} fits" if fits == 1 else f"{fits:,} more {noun}s fit"
    if fits and spec.instances > 1:
        text += f" ({fits * spec.instances:,} instances)"
    text = f"Exactly {text}." if fits == most else f"At least {text}: this is a lower bound, and at most {most:,} can."
    if not most:
        text = "No more fit."
    kind, _, subject = (cause or "").partition(":")
    if kind in _RUNNING_OUT:
        whose = "The pools' " if kind == "pool" else "The hosts' "
        return f"{text} {whose}{subject} {'runs out first' if fits == most else 'is the scarcest'}."
    sentences = {
        "": "The cluster has no hosts." if not most else "",
        QUOTA: "The tenant's quota runs out first.",
        NUMA: "Room within NUMA cells runs out first.",
        _CONSTRAINTS: "The constraints allow no more, though there is room without them.",
        _PACKING: "The room that is left is in pieces too small for another.",
    }
    return f"{text} {sentences.get(kind, f'Hosts are ruled out by {cause}.')}".rstrip()


class Wish(Struct, frozen=True):
    kind: str
    text: str
    met: bool
    detail: str


def has_wishes(spec: RequestSpec) -> bool:
    return any(rule.soft for rule in spec.constraints) or any(each.prefer or each.image for each in spec.members)


def judge_wishes(
    record: RequestRecord, hosts: Mapping[str, HostSpec], summary: CapacitySummary, *, stored: bool
) -> Iterator[Wish]:
    """In the order in which they rank. The groups of a `stored` request already count its instances."""
    spec = record.spec

    def on_hosts(kind: str, wanted: str, index: int, test: Callable[[HostSpec], bool]) -> Wish:
        member, grants = spec.members[index], [grant for grant in record.grants if grant.member == index]
        met = sum(grant.count for grant in grants if (host := hosts.get(grant.host)) and test(host))
        detail = f"{met:,} of {member.count:,} on such hosts"
        return Wish(kind, f"{kind} {wanted}{for_member(spec, member.name)}", met == member.count, detail)

    for number, rule in enumerate(spec.constraints):
        if rule.soft and rule.type == "together":
            met, detail = _judge_together(record, rule, hosts, summary.placement_context.standing_of(number))
            yield Wish("constraint", rule.describe() + (f" (group {rule.group})" if rule.group else ""), met, detail)
        elif rule.soft:
            own = [_by_value(record.grants, side, hosts, rule.by) for side in spec.sides(rule)]
            standing = summary.placement_context.standing_of(number)
            sides = [Counter(standing.ours), Counter(standing.others)]
            if not (stored and rule.group):
                sides = [before + added for before, (added, _) in zip(sides, own, strict=True)]
            used = {value for counts, _ in own for value in counts}
            met, detail = _judge_rule(rule, sides, used, summary.spread_over[number])
            if unlabelled := sum(lacking for _, lacking in own):
                met, detail = False, f"{unlabelled:,} on hosts without the label {rule.by}"
            yield Wish("constraint", rule.describe() + (f" (group {rule.group})" if rule.group else ""), met, detail)
    for index, member in enumerate(spec.members):
        if prefer := member.prefer:
            yield on_hosts("prefer", selector_text(prefer), index, lambda host: host.matches(prefer))
    for index, member in enumerate(spec.members):
        if image := member.image:
            yield on_hosts("image", image, index, lambda host: image in host.images)


def _judge_together(
    record: RequestRecord, rule: Constraint, hosts: Mapping[str, HostSpec], group: Standing
) -> tuple[bool, str]:
    def label_of(host: str, label: str) -> str | None:
        return hosts[host].label(label) if host in hosts else None

    spec, members = record.spec, record.spec.sides(rule)[0]
    if rule.size:
        segments = sum(spec.members[member].count for member in members) // rule.size
        whole = segments - segments_split(spec, rule, grants_by_instance(record.grants), label_of)
        return whole == segments, f"{whole:,} of {segments:,} segments within one {rule.by}"
    for level in rule.levels:
        if unlabelled := _by_value(record.grants, members, hosts, level)[1]:
            return False, f"{unlabelled:,} on hosts without the label {level}"
    paths = {*paths_of(rule, (grant.host for grant in record.grants if grant.member in members), label_of)}
    paths.update(group.paths if rule.inner else zip(group.ours))
    used = (listed(sorted(path[-1] for path in domains_at(paths, depth))) for depth in range(len(rule.levels)))
    detail = "; ".join(f"in {level} {values}" for level, values in zip(rule.levels, used, strict=True))
    return len(paths) <= 1, detail if paths else ""


def _judge_rule(rule: Constraint, sides: list[Counter[str]], used: set[str], spread_over: set[str]) -> tuple[bool, str]:
    counts, others = sides
    if rule.between:
        mixed = sorted(value for value in used if counts[value] and others[value])
        return not mixed, f"both are in {rule.by} {listed(mixed)}" if mixed else f"no {rule.by} has both"
    if rule.type == "apart":
        most = max((counts[value] for value in used), default=0)
        return most <= rule.limit, f"up to {most:,} in one {rule.by}"
    levels = [counts[value] for value in spread_over | used] or [0]
    return max(levels) - min(levels) <= rule.limit, f"{min(levels):,} to {max(levels):,} in each {rule.by}"


def _by_value(
    grants: tuple[Grant, ...], members: tuple[int, ...], hosts: Mapping[str, HostSpec], label: str
) -> tuple[Counter[str], int]:
    """These members' instances by value of the label, and how many are on hosts without it."""
    counts, lacking = Counter[str](), 0
    for grant in grants:
        if grant.member in members:
            if grant.host in hosts and (value := hosts[grant.host].label(label)) is not None:
                counts[value] += grant.count
            else:
                lacking += grant.count
    return counts, lacking
