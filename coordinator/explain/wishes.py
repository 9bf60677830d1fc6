"""Which of a request's wishes a placement meets, judged by the hosts as they are now described."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct

from coordinator.explain.census import Census
from coordinator.explain.phrases import for_member, listed
from scheduler.hosts import HostSpec
from scheduler.requests import Constraint, Grant, RequestRecord, RequestSpec
from scheduler.selectors import selector_text


class Wish(Struct, frozen=True):
    kind: str
    text: str
    met: bool
    detail: str


def has_wishes(spec: RequestSpec) -> bool:
    return any(rule.soft for rule in spec.constraints) or any(each.prefer or each.image for each in spec.members)


def judge_wishes(
    record: RequestRecord, hosts: Mapping[str, HostSpec], census: Census, *, stored: bool
) -> Iterator[Wish]:
    """In the order in which they rank. The groups of a `stored` request already count its instances."""
    spec = record.spec

    def on_hosts(kind: str, wanted: str, index: int, test: Callable[[HostSpec], bool]) -> Wish:
        member, grants = spec.members[index], [grant for grant in record.grants if grant.member == index]
        met = sum(grant.count for grant in grants if (host := hosts.get(grant.host)) and test(host))
        detail = f"{met:,} of {member.count:,} on such hosts"
        return Wish(kind, f"{kind} {wanted}{for_member(spec, member.name)}", met == member.count, detail)

    for number, rule in enumerate(spec.constraints):
        if rule.soft:
            own = [_by_value(record.grants, side, hosts, rule.by) for side in spec.sides(rule)]
            standing = census.around.standing_of(number)
            sides = [Counter(standing.ours), Counter(standing.others)]
            if not (stored and rule.group):
                sides = [before + added for before, (added, _) in zip(sides, own, strict=True)]
            used = {value for counts, _ in own for value in counts}
            met, detail = _judge_rule(rule, sides, used, census.spread_over[number])
            if unlabelled := sum(lacking for _, lacking in own):
                met, detail = False, f"{unlabelled:,} on hosts without the label {rule.by}"
            yield Wish("constraint", rule.describe() + (f" (group {rule.group})" if rule.group else ""), met, detail)
    for index, member in enumerate(spec.members):
        if prefer := member.prefer:
            yield on_hosts("prefer", selector_text(prefer), index, lambda host: host.matches(prefer))
    for index, member in enumerate(spec.members):
        if image := member.image:
            yield on_hosts("image", image, index, lambda host: image in host.images)


def _judge_rule(rule: Constraint, sides: list[Counter[str]], used: set[str], spread_over: set[str]) -> tuple[bool, str]:
    counts, others = sides
    if rule.between:
        mixed = sorted(value for value in used if counts[value] and others[value])
        return not mixed, f"both are in {rule.by} {listed(mixed)}" if mixed else f"no {rule.by} has both"
    if rule.type == "apart":
        most = max((counts[value] for value in used), default=0)
        return most <= rule.limit, f"up to {most:,} in one {rule.by}"
    if rule.type == "together":
        return len(counts) <= 1, f"in {rule.by} {listed(sorted(counts))}" if counts else ""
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
