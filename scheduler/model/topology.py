"""Topology: the domains that a request's instances are in, its segments, and the order of its indexes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from scheduler.model.errors import Invalid
from scheduler.model.hosts import Host
from scheduler.model.instances import Instance, grants_by_instance, joined
from scheduler.model.requests import Constraint, Grant, RequestSpec

Path = tuple[str, ...]
"""A domain, as its value at each level from the outermost."""

LabelOf = Callable[[str, str], str | None]
"""A host's value of a label, by their names."""


def labels_in(hosts: Mapping[str, Host]) -> LabelOf:
    return lambda name, label: hosts[name].spec.label(label) if name in hosts else None


def path_of(rule: Constraint, host: str, label_of: LabelOf) -> Path:
    """The host's innermost domain; empty if it lacks the label of any level."""
    path: Path = ()
    for level in rule.levels:
        if (value := label_of(host, level)) is None:
            return ()
        path += (value,)
    return path


def paths_of(rule: Constraint, hosts: Iterable[str], label_of: LabelOf) -> tuple[Path, ...]:
    return tuple(sorted({path_of(rule, host, label_of) for host in hosts} - {()}))


def domains_at(paths: Iterable[Path], depth: int) -> set[Path]:
    return {path[: depth + 1] for path in paths if len(path) > depth}


def segment_rule(spec: RequestSpec, member: int) -> Constraint | None:
    name = spec.members[member].name
    return next((rule for rule in spec.constraints if rule.size and name in (rule.members or (name,))), None)


def count_step(spec: RequestSpec, member: int) -> int:
    """What the member's count must be a multiple of."""
    rule = segment_rule(spec, member)
    return rule.size if rule else 1


def segments_split(spec: RequestSpec, rule: Constraint, places: Mapping[Instance, Grant], label_of: LabelOf) -> int:
    """How many of the rule's segments are not within one value."""
    members, values = spec.sides(rule)[0], defaultdict(set)
    for (member, index), grant in places.items():
        if member in members:
            values[member, index // rule.size].add(label_of(grant.host, rule.by))
    return sum(len(each) > 1 or None in each for each in values.values())


def check_segments(spec: RequestSpec) -> None:
    """Raises `Invalid` unless each member has at most one size of segment, which divides its count."""
    sized: set[int] = set()
    for number, rule in enumerate(spec.constraints):
        for index in spec.sides(rule)[0] if rule.size else ():
            member, field = spec.members[index], f"constraints[{number}].size"
            whose = f" of {member.name}" * (len(spec.members) > 1)
            if member.count % rule.size:
                raise Invalid(f"{field}: the count{whose}, {member.count}, is not a multiple of {rule.size}")
            if index in sized:
                raise Invalid(f"{field}: an earlier constraint already divides the instances{whose} into segments")
            sized.add(index)


def in_tree_order(spec: RequestSpec, grants: Sequence[Grant], label_of: LabelOf) -> tuple[Grant, ...]:
    """The grants, ordered so that the indexes of each domain are neighbours and each segment is in one value."""
    rules = [rule for rule in spec.constraints if rule.counts_domains or rule.size]
    if not rules:
        return tuple(grants)
    by_member: list[list[Grant]] = [[] for _ in spec.members]
    for grant in grants:
        by_member[grant.member].append(grant)
    ordered: list[Grant] = []
    for index, (member, own) in enumerate(zip(spec.members, by_member, strict=True)):
        hosts = {grant.host for grant in own}
        trees = [rule for rule in rules if member.name in (rule.members or (member.name,))]
        paths = [{host: path_of(rule, host, label_of) for host in hosts} for rule in trees]
        for path in sorted(paths, key=lambda each: -len(set(each.values()))):  # The coarsest sorts last, and so leads.
            own.sort(key=lambda grant: path[grant.host])
        rule = segment_rule(spec, index)
        ordered += _in_segments(own, rule, label_of) if rule else own
    return tuple(ordered)


def _in_segments(grants: Sequence[Grant], rule: Constraint, label_of: LabelOf) -> tuple[Grant, ...]:
    """Under a soft rule, the instances that make up no whole segment come last."""
    segments: list[list[Grant]] = []
    filling: dict[str | None, list[Grant]] = {}
    for grant in grants_by_instance(grants).values():
        value = label_of(grant.host, rule.by)
        if value not in filling or len(filling[value]) == rule.size:
            segments.append([])
            filling[value] = segments[-1]
        filling[value].append(grant)
    segments.sort(key=lambda segment: len(segment) < rule.size)
    return joined(grant for segment in segments for grant in segment)
