"""Which of a request's wishes a move would leave worse off: its soft constraints, `prefer` and `image`. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from scheduler.model.instances import Instance, arrived, held_grants
from scheduler.model.requests import Constraint, Grant, Move, RequestRecord
from scheduler.model.selectors import selector_text
from scheduler.model.topology import domains_at, labels_in, paths_of, segments_split
from scheduler.placement.constraints import ConstraintMasks, PlacementContext
from scheduler.placement.table import HostTable, Mask

Shortfall = tuple[int, ...]
"""Measures of how far a placement is from a wish. The wish is worse off if any of them grows."""


class Wishes:
    """Compares how well a request's wishes are met before and after a move."""

    def __init__(self, table: HostTable, record: RequestRecord, placement_context: PlacementContext) -> None:
        """The groups in `placement_context` count the request's own instances."""
        self._table = table
        self._record = record
        self._setting = ConstraintMasks(table, record.spec, placement_context)
        self._grants = list(held_grants(record).values())

    def worsened_by(self, moves: Iterable[Move]) -> list[str]:
        after = self._shortfalls(held_grants(arrived(self._record, moves)))
        pairs = zip(self._shortfalls(held_grants(self._record)), after, strict=True)
        worse = (text for (text, old), (_, new) in pairs if any(a < b for a, b in zip(old, new, strict=True)))
        return list(dict.fromkeys(worse))

    def hosts_as_good_as(self, sources: Sequence[Grant]) -> Mask:
        """The hosts that have every preferred label and image that these instances have now."""
        table, mask = self._table, self._table.present.copy()
        for number, name in {(grant.member, grant.host) for grant in sources}:
            member, host = self._record.spec.members[number], table.hosts[name].spec
            mask &= table.labels.matching(tuple(term for term in member.prefer if host.matches((term,))))
            if member.image and member.image in host.images:
                mask &= table.labels.having_image(member.image)
        return mask

    def _shortfalls(self, places: Mapping[Instance, Grant]) -> Iterator[tuple[str, Shortfall]]:
        spec, grants = self._record.spec, list(places.values())
        for number, rule in enumerate(spec.constraints):
            if rule.soft and rule.size:
                yield rule.describe(), (segments_split(spec, rule, places, labels_in(self._table.hosts)),)
            elif rule.inner:
                yield rule.describe(), self._of_levels(number, rule, grants)
            elif rule.soft:
                yield rule.describe(), self._of_rule(number, rule, grants)
        for number, member in enumerate(spec.members):
            hosts = [self._table.hosts[grant.host].spec for grant in grants if grant.member == number]
            if member.prefer:
                missed = [sum(not host.matches((term,)) for term in member.prefer) for host in hosts]
                yield f"prefer {selector_text(member.prefer)}", (sum(missed), sum(map(bool, missed)))
            if member.image:
                yield f"image {member.image}", (sum(member.image not in host.images for host in hosts),)

    def _of_levels(self, number: int, rule: Constraint, grants: Sequence[Grant]) -> Shortfall:
        """The domains of all levels make one measure, so that fewer blocks make up for more racks."""
        label_of, members = labels_in(self._table.hosts), self._setting.sides[number][0]
        hosts = [grant.host for grant in grants if grant.member in members]
        paths = {*paths_of(rule, hosts, label_of), *self._setting.placement_context.standing_of(number).paths}
        domains = 0
        for depth in range(len(rule.levels)):
            domains = domains * (len(self._table.hosts) + 1) + len(domains_at(paths, depth))
        return sum(not paths_of(rule, [host], label_of) for host in hosts), domains

    def _of_rule(self, number: int, rule: Constraint, grants: Sequence[Grant]) -> Shortfall:
        masks = self._setting
        standing, sides, unlabelled = masks.placement_context.standing_of(number), [], 0
        for members, group in zip(masks.sides[number], (standing.ours, standing.others), strict=True):
            own = self._by_value(rule, members, grants)
            unlabelled += own.pop(None, 0)
            sides.append(Counter[str | None](group) - self._by_value(rule, members, self._grants) + own)
        ours, others = sides
        if rule.between:
            return unlabelled, sum(count * others[value] for value, count in ours.items())
        if rule.type == "together":
            return unlabelled, max(len(ours), 1)
        if rule.type == "apart":
            excess = [max(count - rule.limit, 0) for count in ours.values()]
            return unlabelled, sum(excess), max(excess, default=0)
        values = masks.values(rule.by)
        levels = [ours[values[code]] for code in masks.counted(number)] or [0]
        least = min(levels)
        return (
            unlabelled,
            sum(max(level - least - rule.limit, 0) for level in levels),
            max(max(levels) - least, rule.limit),
        )

    def _by_value(self, rule: Constraint, members: Sequence[int], grants: Iterable[Grant]) -> Counter[str | None]:
        bound = frozenset(members)
        return Counter(self._table.hosts[grant.host].spec.label(rule.by) for grant in grants if grant.member in bound)
