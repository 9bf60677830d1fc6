"""Some instances of a placed request, as a request of their own, and the targets that it gets."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
from msgspec import structs

from scheduler.model.booking import book
from scheduler.model.errors import NoRoom, NotFound, Refusal
from scheduler.model.groups import Standing
from scheduler.model.hosts import Host
from scheduler.model.instances import Instance, grants_by_instance, held_grants
from scheduler.model.pools import Pool, book_pools
from scheduler.model.requests import Constraint, Grant, Member, Move, RequestRecord, RequestSpec
from scheduler.model.selectors import Requirement
from scheduler.model.topology import LabelOf, labels_in, paths_of, segment_rule
from scheduler.placement import fit
from scheduler.placement.constraints import ConstraintMasks, PlacementContext
from scheduler.placement.devices import grant_on
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.offers import make_offer
from scheduler.placement.place import search, solve_quickly
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.problem_builder import ProblemBuilder
from scheduler.placement.refusals import counted_refusal, ruled_out
from scheduler.placement.table import HostTable, Mask
from scheduler.plan.checker import split_segments, violations
from scheduler.solver.problem import Problem, Runner


class Subrequest:
    """Some instances of a placed request, as a request of their own. The others constrain it as a group would."""

    def __init__(
        self,
        table: HostTable,
        record: RequestRecord,
        placement_context: PlacementContext,
        base_mask: FeasibilityMask,
        moving: Iterable[Instance],
        *,
        gone: bool,
    ) -> None:
        """`placement_context` is that of the whole request, whose instances its groups count. If they are `gone`, the
        moving instances leave their sources as they take their targets; otherwise either place may turn out to be
        theirs."""
        whole, places = record.spec, held_grants(record)
        self.table = table
        self.base_mask = base_mask
        self.sources = {instance: places.pop(instance) for instance in sorted(moving)}
        self._whole, self._label_of = whole, labels_in(table.hosts)
        self._tied = _tied_to_segments(whole, self.sources, places, self._label_of)
        by_need: dict[tuple[int, Requirement | None], list[Instance]] = {}
        for instance in self.sources:
            by_need.setdefault((instance[0], self._tied.get(instance)), []).append(instance)
        self.instances = list(by_need.values())
        """Those of each member of `spec`."""
        self.members = [number for number, _ in by_need]
        """The whole request's number for each member of `spec`."""
        members = tuple(_part_of(whole, number, len(own), term) for (number, term), own in by_need.items())
        masks = ConstraintMasks(table, whole, PlacementContext())
        rules: list[Constraint] = []
        standing: list[Standing] = []
        self.counted = masks.counted_values()
        self._leaving: list[Counter[str]] = []
        for number, rule in enumerate(whole.constraints):
            sides = masks.sides[number]
            if rule.size:  # An instance that is tied to its segment's value needs the rule no more.
                free = {*sides[0]}.intersection(self.members).difference(member for member, _ in self._tied)
                sides = tuple(free), ()
                rule = structs.replace(rule, members=tuple(sorted(whole.members[each].name for each in free)))
            if set(self.members).isdisjoint(sides[0] + sides[1]):
                continue
            leaving = [self._by_value(rule, side, self.sources.values()) for side in sides]
            group = placement_context.standing_of(number)
            if not rule.group:
                staying = [self._by_value(rule, side, places.values()) for side in sides]
            elif rule.type == "together" and not gone:  # Others may join the group at the source meanwhile.
                staying = [Counter(group.ours), Counter[str]()]
            else:
                staying = [Counter(group.ours) - leaving[0], Counter(group.others) - leaving[1]]
            rules.append(rule)
            hosts = (grant.host for grant in places.values() if grant.member in sides[0])
            paths = group.paths or paths_of(rule, hosts, self._label_of) if rule.inner else ()
            standing.append(Standing() if rule.size else Standing(dict(staying[0]), dict(staying[1]), paths))
            self._leaving.append(leaving[0])
        rest = table.calendar.remainder(record) if table.calendar else whole
        self.spec = structs.replace(rest, members=members, constraints=tuple(rules))
        self.placement_context = structs.replace(
            placement_context, standing=standing, policy_result=_narrowed(placement_context.policy_result, self.members)
        )

    def faults(self, grants: Sequence[Grant]) -> Iterator[str]:
        """The hard constraints that these grants for `spec` would break."""
        pools = {pool.spec.name: pool for pool in self.placement_context.pools}
        standing = [(each.ours, each.others) for each in self.placement_context.standing]
        yield from violations(self.spec, grants, self.table.hosts, pools, standing, self.counted)
        yield from split_segments(self.spec, (), grants, self.table.hosts)
        for number, rule in enumerate(self.spec.constraints):
            # Leaving a value can break a spread between two others, which no placement could.
            if rule.type == "spread" and not rule.soft:
                staying = Counter(self.placement_context.standing[number].ours)
                before = _skew(staying + self._leaving[number], self.counted[rule])
                after = _skew(staying + self._by_value(rule, self.spec.sides(rule)[0], grants), self.counted[rule])
                if after > max(rule.limit, before):
                    yield f"the constraint '{rule.describe()}' is broken"

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Add to a refusal what binds a move and would not bind a new request."""
        try:
            yield
        except Refusal as refusal:
            causes, notes = refusal.facts.get("reasons", {}), []
            if self._tied and "where" in causes:
                notes.append(f"the rest of a segment holds it to its {next(iter(self._tied.values())).key}")
            for rule in self.spec.constraints:
                if rule.type == "together" and f"group:{rule.group}" in causes:
                    notes.append(f"the group {rule.group} holds it to its {rule.by}")
            raise type(refusal)("; ".join([refusal.detail, *notes]), **refusal.facts) from None

    def moves(self, grants: Sequence[Grant]) -> tuple[Move, ...]:
        """Each target for an instance, in order. One that would get its own host stays as it is."""
        targets: list[list[Grant]] = [[] for _ in self.members]
        for (number, _), grant in grants_by_instance(grants).items():
            targets[number].append(grant)
        moves = (move for own in zip(self.instances, targets, strict=True) for move in self._paired(*own))
        return tuple(sorted(moves, key=lambda move: (move.member, move.index)))

    def _paired(self, instances: list[Instance], targets: list[Grant]) -> Iterator[Move]:
        member = instances[0][0]
        rule = None if instances[0] in self._tied else segment_rule(self._whole, member)
        for own, open_targets in self._by_segment(rule, instances, targets) if rule else [(instances, targets)]:
            unpaired = []
            for instance in own:
                source = self.sources[instance].host
                same = next((at for at, each in enumerate(open_targets) if each.host == source), None)
                if same is None:
                    unpaired.append(instance)
                else:
                    del open_targets[same]
            for instance, target in zip(unpaired, open_targets, strict=True):
                yield Move(*instance, structs.replace(target, member=member))

    def _by_segment(
        self, rule: Constraint, instances: list[Instance], targets: list[Grant]
    ) -> list[tuple[list[Instance], list[Grant]]]:
        """The targets in each value, with the whole segments that go there: first those that have its hosts already."""
        by_value: dict[str | None, list[Grant]] = {}
        for first in range(0, len(targets), rule.size):
            run = targets[first : first + rule.size]
            value, *others = {self._label_of(target.host, rule.by) for target in run}
            by_value.setdefault(None if others else value, []).extend(run)
        value_of = {target.host: value for value, own in by_value.items() for target in own}
        hosts = (self.sources[instance].host for instance in instances)
        staying = Counter((at // rule.size, value_of[host]) for at, host in enumerate(hosts) if host in value_of)
        left = dict.fromkeys(range(len(instances) // rule.size))
        segments: dict[str | None, list[int]] = {value: [] for value in by_value}
        for (segment, value), _ in staying.most_common():
            if segment in left and len(segments[value]) * rule.size < len(by_value[value]):
                segments[value].append(segment)
                del left[segment]
        following, paired = iter(left), []
        for value, own in by_value.items():
            numbers = sorted([*segments[value], *islice(following, len(own) // rule.size - len(segments[value]))])
            paired.append(([instances[each * rule.size + at] for each in numbers for at in range(rule.size)], own))
        return paired

    def _by_value(self, rule: Constraint, members: Sequence[int], grants: Iterable[Grant]) -> Counter[str]:
        counts, bound = Counter[str](), frozenset(members)
        for grant in grants:
            if grant.member in bound and (value := self.table.hosts[grant.host].spec.label(rule.by)) is not None:
                counts[value] += grant.count
        return counts


def with_companions(record: RequestRecord, moving: Iterable[Instance]) -> list[Instance]:
    """These instances, and all that a hard `together` ties to them: their segments, or whole members."""
    spec, chosen = record.spec, set(moving)
    for member, index in list(chosen):
        if (sized := segment_rule(spec, member)) and not sized.soft:
            first = index - index % sized.size
            chosen.update((member, each) for each in range(first, first + sized.size))
    hard = (rule for rule in spec.constraints if rule.type == "together" and not (rule.soft or rule.size))
    ties = [set(spec.sides(rule)[0]) for rule in hard]
    members, tied = {member for member, _ in chosen}, set[int]()
    while more := [tie for tie in ties if tie & members and not tie <= tied]:
        tied.update(*more)
        members |= tied
    return [instance for instance in held_grants(record) if instance in chosen or instance[0] in tied]


def _tied_to_segments(
    spec: RequestSpec, moving: Mapping[Instance, Grant], staying: Mapping[Instance, Grant], label_of: LabelOf
) -> dict[Instance, Requirement]:
    """Where some segment of a member moves only in part, all its moving instances keep their segments' values."""
    tied: dict[Instance, Requirement] = {}
    for member in {member for member, _ in moving}:
        if not (rule := segment_rule(spec, member)):
            continue
        own = Counter(index // rule.size for each, index in moving if each == member)
        for segment in own if set(own.values()) != {rule.size} else ():
            instances = [(member, segment * rule.size + offset) for offset in range(rule.size)]
            grants = [staying[each] for each in instances if each in staying]
            grants = grants or [moving[each] for each in instances if each in moving]
            value = Counter(label_of(grant.host, rule.by) or "" for grant in grants).most_common(1)[0][0]
            tied |= {each: Requirement(rule.by, "in", (value,)) for each in instances if each in moving}
    return tied


def _part_of(spec: RequestSpec, number: int, count: int, term: Requirement | None) -> Member:
    member, rule = structs.replace(spec.members[number], count=count), segment_rule(spec, number)
    if not (term and rule):
        return member
    if rule.soft:
        return structs.replace(member, prefer=(*member.prefer, term))
    return structs.replace(member, where=(*member.where, term))


def _narrowed(policy_result: PolicyResult, members: Sequence[int]) -> PolicyResult:
    steps = (
        structs.replace(step, choices=tuple(step.choices[member] for member in members)) if step.choices else step
        for step in policy_result.steps
    )
    return structs.replace(policy_result, steps=tuple(steps))


def _skew(counts: Mapping[str, int], counted: Sequence[str]) -> int:
    amounts = [counts.get(value, 0) for value in counted]
    return max(amounts, default=0) - min(amounts, default=0)


async def best_targets(
    part: Subrequest, allowed: Mask, solver: Runner, seconds: float, *, thorough: bool = False
) -> tuple[Move, ...]:
    """Raises the `Refusal`. `seconds` is for a search, should the greedy pass find nothing, or, if it is to be
    `thorough`, nothing that is known to be best for the wishes."""
    offer = make_offer(part.table, part.spec, part.placement_context, allowed, part.base_mask)
    builder = ProblemBuilder(part.spec, part.placement_context, [offer])
    builder.counted = [part.counted.get(rule, []) for rule in part.spec.constraints]
    tally = builder.tallies[0]
    if not (offer.hosts or counted_refusal(part.spec, builder.tallies)):
        raise NoRoom(
            f"no other host has room{ruled_out(tally, part.spec, part.spec.members[0])}", reasons=tally.reasons
        )
    found = await search(solve_quickly(builder, best=thorough), solver, seconds)
    if found.refusal:
        raise found.refusal
    if fault := next(part.faults(found.grants), None):
        builder.problem = _evenly(builder.problem)
        found = await search(solve_quickly(builder), solver, seconds)
        if found.refusal or (fault := next(part.faults(found.grants), None)):
            raise NoRoom(f"with the room that is free, {fault}", reasons=tally.reasons)
    return part.moves(found.grants)


def named_targets(part: Subrequest, hosts: Mapping[Instance, str]) -> tuple[Move, ...]:
    """Raises `NoRoom`, with the cause. The table is left as it was."""
    table, spec = part.table, part.spec
    masks = ConstraintMasks(table, spec, part.placement_context, part.base_mask)
    pools = {pool.spec.name: pool for pool in part.placement_context.pools}
    before: dict[str, Host] = {}
    grants: dict[Instance, Grant] = {}
    try:
        for number, instance in ((at, each) for at, own in enumerate(part.instances) for each in own):
            name = hosts[instance]
            if name not in table.hosts:
                raise NotFound(f"there is no host {name}")
            host, member = table.hosts[name], spec.members[number]
            subject = f"host {name} cannot take instance {instance[1]} of {member.name}"
            for cause, passing in fit.tests(table, member, masks.feasibility(number)):
                if not passing[table.row_of[name]]:
                    raise NoRoom(f"{subject}: it is ruled out by {cause}", reasons={cause: 1})
            grant = grant_on(host, spec, number, 1)
            if member.shared:
                chosen = (_pool_for(host, list(pools.values()), *need, subject) for need in member.shared.items())
                grant = structs.replace(grant, pools=(tuple(chosen),))
                pools |= book_pools(pools, spec, (grant,), 1)
            before.setdefault(name, host)
            table.put(Host(host.record, book(table.hosts, spec, (grant,))[name], host.version))
            grants[instance] = grant
    finally:
        for host in before.values():
            table.put(host)
    for fault in part.faults(list(grants.values())):
        raise NoRoom(f"with these targets, {fault}", reasons={})
    return tuple(Move(*instance, structs.replace(grant, member=instance[0])) for instance, grant in grants.items())


def _pool_for(host: Host, pools: Sequence[Pool], resource: str, amount: int, subject: str) -> str:
    for pool in pools:
        if pool.free(resource) >= amount and host.spec.matches(pool.spec.where):
            return pool.spec.name
    raise NoRoom(f"{subject}: it is ruled out by pool:{resource}", reasons={f"pool:{resource}": 1})


def placing_anew(whole: Subrequest, homes: Mapping[Constraint, str]) -> ProblemBuilder:
    """The problem of placing it again, with the last wish to stay. A `together` group is taken to be in its home."""
    table, spec, context = whole.table, whole.spec, whole.placement_context
    standing = [
        Standing({homes[rule]: 1}, {}, tuple(path for path in each.paths if path[0] == homes[rule]))
        if rule.group and rule.type == "together"
        else each
        for rule, each in zip(spec.constraints, context.standing, strict=True)
    ]
    steps = tuple(step for step in context.policy_result.steps if step.kind != "score")  # No reason to move.
    policy_result = structs.replace(context.policy_result, steps=steps)
    context = structs.replace(context, standing=standing, policy_result=policy_result)
    sources = [{whole.sources[each].host for each in own} for own in whole.instances]
    own = table.mask_of(set().union(*sources))
    offers = [make_offer(table, spec, context, hosts, whole.base_mask) for hosts in (own, ~own)]
    builder = ProblemBuilder(spec, context, offers)
    builder.tallies, builder.counted = offers[0].tallies, [whole.counted.get(rule, []) for rule in spec.constraints]
    if builder.hosts:
        moved = np.array([[name not in hosts for hosts in sources] for name in builder.hosts], np.int64)
        builder.problem = replace(builder.problem, wishes=(*builder.problem.wishes, moved))
    return builder


def _evenly(problem: Problem) -> Problem:
    """With the least skew, the targets fill the values that the sources leave thin."""
    rules = tuple(replace(rule, limit=1) if rule.kind == "spread" else rule for rule in problem.rules)
    return replace(problem, rules=rules)
