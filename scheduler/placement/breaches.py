"""The rules and wishes that a placed request does not keep, judged by its hosts' present labels.

A placement keeps its rules when it is made. Releases, new labels and adoption can break them afterwards.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from msgspec import Struct

from scheduler.model.instances import Instance, held_grants
from scheduler.model.requests import Constraint, Grant, RequestRecord
from scheduler.model.selectors import selector_text
from scheduler.model.topology import domains_at, labels_in, path_of, segments_split
from scheduler.placement.constraints import ConstraintMasks, PlacementContext
from scheduler.placement.emptied import fewest_if_empty
from scheduler.placement.gangs import tree_of
from scheduler.placement.snapshot import Snapshot

RULE, SOFT_RULE, PREFER, IMAGE = range(4)

_Finding = tuple[int, str]
"""How far a rule is from being kept, 0 if it is, and the same in words."""


class Breach(Struct, frozen=True):
    rank: int
    """From `RULE`, which matters most, to `IMAGE`."""
    text: str
    amount: int
    detail: str


class Misplaced(Struct, frozen=True):
    """One breach, with the request's name."""

    tenant: str
    id: str
    rule: str
    wish: bool
    detail: str

    def __str__(self) -> str:
        return f"request {self.tenant}/{self.id} {'misses' if self.wish else 'breaks'} '{self.rule}': {self.detail}"


def may_breach(record: RequestRecord) -> bool:
    spec = record.spec
    return bool(record.grants and (spec.constraints or any(m.where or m.prefer or m.image for m in spec.members)))


def misplaced(snapshot: Snapshot, record: RequestRecord) -> list[Misplaced]:
    spec, found = record.spec, breaches(snapshot, record) if may_breach(record) else []
    return [Misplaced(spec.tenant, spec.id, each.text, each.rank != RULE, each.detail) for each in found]


def breaches(snapshot: Snapshot, record: RequestRecord, moved: RequestRecord | None = None) -> list[Breach]:
    """Those of `record`, which the snapshot's groups count; or those that it would have once `moved`."""
    return [each for each in _Judge(snapshot, record, moved or record).all() if each.amount]


def severity(found: Sequence[Breach]) -> list[int]:
    """To compare placements of one request. Lower is better."""
    return [sum(each.amount for each in found if each.rank == rank) for rank in range(IMAGE + 1)]


def fullest(counts: Mapping[str, int]) -> str:
    """The value in which a group that is split should come together."""
    return min(counts, key=lambda value: (-counts[value], value))


class _Judge:
    def __init__(self, snapshot: Snapshot, booked: RequestRecord, record: RequestRecord) -> None:
        self._snapshot, self._hosts, self._spec = snapshot, snapshot.table.hosts, record.spec
        self._label_of = labels_in(self._hosts)
        self._booked = booked.debits
        self._places: dict[Instance, Grant] = {
            instance: grant for instance, grant in held_grants(record).items() if grant.host in self._hosts
        }

    def all(self) -> Iterator[Breach]:
        spec = self._spec
        for number, rule in enumerate(spec.constraints):
            text = rule.describe() + (f" (group {rule.group})" if rule.group else "")
            yield Breach(SOFT_RULE if rule.soft else RULE, text, *self._of_rule(number, rule))
        by_member: list[list[str]] = [[] for _ in spec.members]
        for grant in self._places.values():
            by_member[grant.member].append(grant.host)
        for member, names in zip(spec.members, by_member, strict=True):
            hosts = [self._hosts[name].spec for name in names]
            whose = f" for {member.name}" * (len(spec.members) > 1)
            for rank, word, selector in (RULE, "where", member.where), (PREFER, "prefer", member.prefer):
                if missed := [host.name for host in hosts for term in selector if not host.matches((term,))]:
                    yield Breach(rank, f"{word} {selector_text(selector)}{whose}", len(missed), _on(missed))
            if member.image and (missed := [host.name for host in hosts if member.image not in host.images]):
                yield Breach(IMAGE, f"image {member.image}{whose}", len(missed), _on(missed))

    @cached_property
    def _context(self) -> PlacementContext:
        return self._snapshot.placement_context(self._spec)

    def _of_rule(self, number: int, rule: Constraint) -> _Finding:
        sides = self._spec.sides(rule)
        if rule.size:
            split = segments_split(self._spec, rule, self._places, self._label_of)
            return split, f"segments that are not within one {rule.by}: {split}"
        hosts = [[grant.host for grant in self._places.values() if grant.member in side] for side in sides]
        if bare := [name for name in hosts[0] + hosts[1] if not path_of(rule, name, self._label_of)]:
            worse_than_any = (len(self._places) + 1) ** (len(rule.levels) + 1)
            return len(bare) * worse_than_any, f"{_on(bare)}, without the label {' or '.join(rule.levels)}"
        if rule.counts_domains and not rule.group:
            return self._of_domains(number, rule, hosts[0])
        own = [Counter(str(self._label_of(name, rule.by)) for name in side) for side in hosts]
        ours, others = (self._with_group(number, at, counts) for at, counts in enumerate(own))
        if rule.between:
            mixed = sorted(value for value in own[0] + own[1] if ours[value] and others[value])
            return sum(
                own[0][value] + own[1][value] for value in mixed
            ), f"both are in {rule.by} {', '.join(mixed[:3])}"
        if not own[0]:
            return 0, ""
        if rule.type == "together":
            home = fullest(ours)
            return (outside := own[0].total() - own[0][home]), f"{outside} outside {rule.by} {home}"
        top, floor = fullest({value: ours[value] for value in own[0]}), 0
        detail = f"{ours[top]} in {rule.by} {top}"
        if rule.type == "spread":
            names = self._snapshot.table.labels.values(rule.by)
            counted = [str(names[code]) for code in self._snapshot.counted(self._spec, rule).tolist()]
            floor = min(ours[value] for value in (*counted, *own[0]))
            detail += f", and {floor} in the emptiest"
        return sum(max(ours[value] - floor - rule.limit, 0) for value in own[0]), detail

    def _with_group(self, number: int, side: int, own: Counter[str]) -> Counter[str]:
        rule, standing = self._spec.constraints[number], self._context.standing_of(number)
        if not rule.group:
            return own
        counts, members = Counter(standing.others if side else standing.ours), self._spec.sides(rule)[side]
        for grant in self._booked:
            if grant.member in members and (value := self._label_of(grant.host, rule.by)) is not None:
                counts[value] -= grant.count
        return counts + own

    def _of_domains(self, number: int, rule: Constraint, hosts: list[str]) -> _Finding:
        """It is met once it has no more domains than it would need if all hosts were empty."""
        paths = {path_of(rule, name, self._label_of) for name in set(hosts)}
        if len(paths) <= 1:
            return 0, ""
        table = self._snapshot.table
        masks, (domains, _) = ConstraintMasks(table, self._spec, self._context), tree_of(table.labels, rule.levels)
        amount, details = 0, []
        for depth, level in enumerate(rule.levels):
            used, needed = len(domains_at(paths, depth)), fewest_if_empty(masks, number, domains[depth])
            amount = amount * (len(hosts) + 1) + max(used - needed, 0)
            details += [f"on {used} values of {level}, where {needed} could hold it"] * (used > needed)
        return amount, "; ".join(details)


def _on(hosts: Sequence[str]) -> str:
    first, *more = dict.fromkeys(hosts)
    return f"on {first}" + f" and {len(more)} more" * bool(more)
