"""Some instances of a placed request, as a request of their own, which the others bind as a group would."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec import structs

from coordinator.moves.instances import Instance, held_seats, seats
from scheduler.errors import Refusal
from scheduler.fit import Needs
from scheduler.groups import Standing
from scheduler.needs import Setting, Surroundings
from scheduler.plan.checker import violations
from scheduler.requests import Constraint, Grant, Move, RequestRecord
from scheduler.screening import Screening
from scheduler.table import HostTable


class Part:
    def __init__(
        self,
        table: HostTable,
        record: RequestRecord,
        around: Surroundings,
        bars: Needs,
        moving: Iterable[Instance],
        *,
        gone: bool,
    ) -> None:
        """`around` is that of the whole request, whose instances its groups count. If they are `gone`, the moving
        instances leave their sources as they take their targets; otherwise either place may turn out to be theirs."""
        whole, places = record.spec, held_seats(record)
        self.table = table
        self.bars = bars
        self._gone = gone
        self.sources = {instance: places.pop(instance) for instance in sorted(moving)}
        counts = Counter(member for member, _ in self.sources)
        self.members = list(counts)
        """The whole request's number for each member of `spec`."""
        members = tuple(structs.replace(whole.members[number], count=count) for number, count in counts.items())
        setting = Setting(table, whole, Surroundings())
        rules: list[Constraint] = []
        standing: list[Standing] = []
        self.counted = setting.counted_values()
        self._leaving: list[Counter[str]] = []
        for number, rule in enumerate(whole.constraints):
            sides = setting.sides[number]
            if counts.keys().isdisjoint(sides[0] + sides[1]):
                continue
            leaving = [self._by_value(rule, side, self.sources.values()) for side in sides]
            group = around.standing_of(number)
            if not rule.group:
                staying = [self._by_value(rule, side, places.values()) for side in sides]
            elif rule.type == "together" and not gone:  # Others may join the group at the source meanwhile.
                staying = [Counter(group.ours), Counter[str]()]
            else:
                staying = [Counter(group.ours) - leaving[0], Counter(group.others) - leaving[1]]
            rules.append(rule)
            standing.append(Standing(*map(dict, staying)))
            self._leaving.append(leaving[0])
        self.spec = structs.replace(whole, members=members, constraints=tuple(rules))
        self.around = structs.replace(around, standing=standing, screening=_narrowed(around.screening, self.members))

    def faults(self, grants: Sequence[Grant]) -> Iterator[str]:
        """The hard constraints that these grants for `spec` would break."""
        pools = {pool.spec.name: pool for pool in self.around.pools}
        standing = [(each.ours, each.others) for each in self.around.standing]
        yield from violations(self.spec, grants, self.table.hosts, pools, standing, self.counted)
        for number, rule in enumerate(self.spec.constraints):
            # Leaving a value can break a spread between two others, which no placement could.
            if rule.type == "spread" and not rule.soft:
                staying = Counter(self.around.standing[number].ours)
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
            if not self._gone and any(cause.startswith("pool:") for cause in causes):
                notes.append("a move holds both places until it ends, in pools too")
            for rule in self.spec.constraints:
                if rule.type == "together" and f"group:{rule.group}" in causes:
                    notes.append(f"the group {rule.group} holds it to its {rule.by}")
            raise type(refusal)("; ".join([refusal.detail, *notes]), **refusal.facts) from None

    def moves(self, grants: Sequence[Grant]) -> tuple[Move, ...]:
        """Each target for an instance, in order. One that would get its own host stays as it is."""
        targets: dict[int, list[Grant]] = {member: [] for member in self.members}
        for (number, _), seat in seats(grants).items():
            targets[self.members[number]].append(structs.replace(seat, member=self.members[number]))
        unpaired = []
        for instance, source in self.sources.items():
            own = targets[instance[0]]
            same = next((at for at, target in enumerate(own) if target.host == source.host), None)
            if same is None:
                unpaired.append(instance)
            else:
                del own[same]
        following = {member: iter(own) for member, own in targets.items()}
        return tuple(Move(member, index, next(following[member])) for member, index in unpaired)

    def _by_value(self, rule: Constraint, members: Sequence[int], grants: Iterable[Grant]) -> Counter[str]:
        counts, bound = Counter[str](), frozenset(members)
        for grant in grants:
            if grant.member in bound and (value := self.table.hosts[grant.host].spec.label(rule.by)) is not None:
                counts[value] += grant.count
        return counts


def with_companions(record: RequestRecord, moving: Iterable[Instance]) -> list[Instance]:
    """These instances, and all that a hard `together` ties to them."""
    spec, chosen = record.spec, set(moving)
    ties = [set(spec.sides(rule)[0]) for rule in spec.constraints if rule.type == "together" and not rule.soft]
    members, tied = {member for member, _ in chosen}, set[int]()
    while more := [tie for tie in ties if tie & members and not tie <= tied]:
        tied.update(*more)
        members |= tied
    return [instance for instance in held_seats(record) if instance in chosen or instance[0] in tied]


def _narrowed(screening: Screening, members: Sequence[int]) -> Screening:
    steps = (
        structs.replace(step, choices=tuple(step.choices[member] for member in members)) if step.choices else step
        for step in screening.steps
    )
    return structs.replace(screening, steps=tuple(steps))


def _skew(counts: Mapping[str, int], counted: Sequence[str]) -> int:
    amounts = [counts.get(value, 0) for value in counted]
    return max(amounts, default=0) - min(amounts, default=0)
