"""Trial moves on a snapshot, and the fewest instances that must leave a host. Nothing is written."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import structs

from coordinator.leader.request_cache import RequestCache
from coordinator.moves.plans import Companion, GroupMove, MoveStep, hops_of
from coordinator.moves.target_finder import TargetFinder
from scheduler.model.amounts import Amounts
from scheduler.model.booking import added
from scheduler.model.errors import Refusal
from scheduler.model.groups import groups_in
from scheduler.model.hosts import Host
from scheduler.model.instances import Instance, arrived, grants_by_instance, held_grants
from scheduler.model.requests import Grant, Member, Move, RequestRecord, RequestSpec
from scheduler.placement import fit
from scheduler.placement.table import Counts, HostTable, Mask


@dataclass(frozen=True, eq=False)
class Resident:
    key: str
    instance: Instance
    member: Member
    grant: Grant
    size: float


@dataclass(frozen=True)
class Opening:
    host: str
    leavers: tuple[Resident, ...]
    gain: int
    """How many more instances fit once they have left."""

    @property
    def price(self) -> tuple[int, float]:
        return len(self.leavers), sum(leaver.size for leaver in self.leavers)


def likeliest_hosts(table: HostTable, member: Member, among: Mask, most: int) -> list[str]:
    """Those that should need the fewest moves to take one more instance. The member must suit them when empty."""
    rows = rows_by_name(table, among & (table.instances > 0))
    slots = fit.slots(table, member, fit.fitting(table, member))[rows]
    lack = np.zeros(len(rows))  # As a part of what is in use.
    lack[np.isin(rows, list(table.exclusive_rows)) | member.exclusive] = 1
    for resource, amount in member.resources.items() if len(rows) else ():
        free, capacity = table.columns[resource].free[rows], table.columns[resource].capacity[rows]
        lack = np.maximum(lack, ((slots + 1) * float(amount) - free) / np.maximum(capacity - free, 1))
    return [table.names[row] for row in rows[np.argsort(lack * table.instances[rows], kind="stable")[:most]]]


def rows_by_name(table: HostTable, among: Mask) -> Counts:
    """Rows differ between coordinators, and plans should not."""
    return np.array(sorted(np.flatnonzero(among).tolist(), key=table.names.__getitem__), np.int64)


def without(host: Host, leavers: Iterable[Resident]) -> Host:
    usage = host.usage
    for leaver in leavers:
        usage = added(usage, leaver.member, leaver.grant, -1, False)
    return Host(host.record, usage, host.version)


def openings(host: Host, residents: Sequence[Resident], member: Member) -> Iterator[Opening]:
    """Ever more room for the member's instances. Each opening includes the leavers of the one before."""
    slots = _slot_counter(member)
    at_first = now = slots(host)
    leavers: tuple[Resident, ...] = ()

    def has_slots(wanted: int, emptier: Host) -> bool:
        return slots(emptier) >= wanted

    while now < member.count:
        wanted = now + 1
        demand = {resource: wanted * amount for resource, amount in member.resources.items()}
        staying = [each for each in residents if each not in leavers]
        more = fewest(host, staying, demand, partial(has_slots, wanted))
        if more is None:
            return
        host, leavers = without(host, more), (*leavers, *more)
        now = slots(host)
        yield Opening(host.name, leavers, now - at_first)


def fewest(
    host: Host, residents: Sequence[Resident], demand: Amounts, enough: Callable[[Host], bool]
) -> list[Resident] | None:
    """Few leavers, and small ones, after which the host is `enough`. That takes at least `demand` to be free."""
    if not enough(without(host, residents)):
        return None
    staying, leavers = sorted(residents, key=lambda each: each.size), []
    emptier = host
    while not enough(emptier):
        capacity, used = emptier.spec.capacity, emptier.usage.amounts
        short = {name: lack for name, due in demand.items() if (lack := due + used.get(name, 0) - capacity[name]) > 0}
        kinds = list({(id(each.member), each.grant): each for each in reversed(staying)}.values())
        kinds.sort(key=lambda each: each.size)
        decisive = (each for each in kinds if _relief(each, short) == len(short) and enough(without(emptier, [each])))
        chosen = next(decisive, None) or max(kinds, key=lambda each: (_relief(each, short), each.size))
        staying.remove(chosen)
        leavers.append(chosen)
        emptier = without(emptier, [chosen])
    for leaver in leavers[:-1]:
        if enough(without(host, others := [each for each in leavers if each is not leaver])):
            leavers = others
    return leavers


def _relief(resident: Resident, short: Amounts) -> float:
    return sum(min(resident.member.resources.get(name, 0) / lack, 1.0) for name, lack in short.items())


def _slot_counter(member: Member) -> Callable[[Host], int]:
    """For hosts that could take the member if they were empty."""

    def by_amounts(host: Host) -> int:
        capacity, used = host.spec.capacity, host.usage.amounts
        each = ((capacity[name] - used.get(name, 0)) // amount for name, amount in member.resources.items())
        if host.usage.instances and (member.exclusive or host.usage.exclusive):
            return 0
        most = max(min(each, default=member.count), 0)
        return min(most, 1) if member.exclusive else most

    if not (member.device_need or member.cells):
        return by_amounts
    table = HostTable()

    def by_grants(host: Host) -> int:
        if not by_amounts(host):
            return 0
        table.put(host)
        return int(fit.slots(table, member, fit.fitting(table, member)).sum())

    return by_grants


class OutOfBudget(Exception):
    """The time for planning has run out."""


class Savepoint(NamedTuple):
    snapshot: int
    steps: int


class _Taken(NamedTuple):
    before: RequestRecord
    moves: tuple[Move, ...]
    worsens: list[str]
    group: GroupMove | None = None


class MoveTrial:
    """A snapshot on which moves are tried one after another, within a time budget."""

    def __init__(self, target_finder: TargetFinder, requests: RequestCache, *, gone: bool = False) -> None:
        """If instances are `gone` from their sources, a move is one transaction, and no mover confirms it."""
        self.table = target_finder.snapshot.table
        self.target_finder, self._snapshot = target_finder, target_finder.snapshot
        self._requests = requests
        self.may_follow_group: Callable[[RequestSpec], bool] = lambda _spec: False
        """Whether a request may be moved because its `together` group has to."""
        self._gone = gone
        self._records: dict[str, RequestRecord | None] = {}
        self._changed_meanwhile: list[str] = []
        self._taken: list[_Taken] = []
        self._roomy: dict[object, list[str]] = {}
        self._roomy_at = -1

    def __enter__(self) -> "MoveTrial":
        self._requests.observers.append(self._keep_as_it_was)
        return self

    def __exit__(self, *_: object) -> None:
        self._requests.observers.remove(self._keep_as_it_was)

    @property
    def moved(self) -> int:
        return sum(len(taken.moves) for taken in self._taken)

    def record(self, key: str) -> RequestRecord:
        record = self.look_up(key)
        assert record
        return record

    def on_host(self, host: str) -> list[RequestRecord]:
        """The requests that had an instance there, or one on its way, and still do."""
        records = map(self.look_up, sorted({*self._requests.keys_on(host), *self._changed_meanwhile}))
        return [record for record in records if record and host in record.hosts]

    def in_group(self, key: str) -> list[RequestRecord]:
        """The requests that the group counts."""
        hosts = self._snapshot.groups[key].hosts if key in self._snapshot.groups else {}
        found = {each.spec.key: each for host in hosts for each in self.on_host(host)}
        return [record for _, record in sorted(found.items()) if key in groups_in(record.spec)]

    def size(self, resources: Amounts, host: str) -> float:
        capacity = self.table.hosts[host].spec.capacity
        return sum(amount / max(capacity.get(resource, 0), amount) for resource, amount in resources.items())

    def movable(self, host: str) -> list[Resident]:
        """The instances there that some other host has room for, leaving their constraints aside."""
        found = []
        for record in self.on_host(host):
            stays = record.moves or record.spec.unit or self.target_finder.spares(record.spec)
            for instance, grant in () if stays else held_grants(record).items():
                member = record.spec.members[grant.member]
                if grant.host == host and self._fits_elsewhere(member, host):
                    found.append(Resident(record.spec.key, instance, member, grant, self.size(member.resources, host)))
        return found

    async def try_move(self, key: str, moving: Sequence[Instance], allowed: Mask) -> Refusal | None:
        """Take the step, as if it had been confirmed; or say why it cannot be taken."""
        await self.pause()
        record = self.record(key)
        try:
            moves = await self.target_finder.best_moves(record, moving, allowed, gone=self._gone)
        except Refusal as refusal:
            return refusal
        if moves:
            self.take(record, moves, self.target_finder.worsened(record, moves))
        return None

    def assume_confirmed(self, key: str) -> None:
        self.take(self.record(key), self.record(key).moves)

    def assume_aborted(self, key: str) -> None:
        self.take(self.record(key), ())

    def assume_state(self, name: str, state: str) -> None:
        host = self.table.hosts[name]
        self._snapshot.set_host(structs.replace(host, record=host.record.ordered(state)))

    @contextmanager
    def assuming(self, hosts: Iterable[Host]) -> Iterator[None]:
        with self._snapshot.trial():
            for host in hosts:
                self._snapshot.set_host(host)
            yield

    @contextmanager
    def setting_aside(self, spec: RequestSpec, grants: tuple[Grant, ...]) -> Iterator[None]:
        """The steps taken inside stay, and leave this room alone."""
        self._snapshot.book(spec, grants, 1)
        yield
        self._snapshot.book(spec, grants, -1)

    async def try_place(self, spec: RequestSpec) -> tuple[Grant, ...]:
        """Empty if no placement was found."""
        await self.pause()
        return (await self.target_finder.find(spec)).grants

    def mark(self) -> Savepoint:
        return Savepoint(self._snapshot.mark(), len(self._taken))

    def rewind(self, mark: Savepoint) -> None:
        self._snapshot.undo(mark.snapshot)
        while len(self._taken) > mark.steps:
            before = self._taken.pop().before
            self._records[before.spec.key] = before

    def claim_as_group(self, mark: Savepoint, name: str) -> None:
        """Make the steps since then one claim."""
        first, *others = self._taken[mark.steps :]
        requests = [
            Companion(each.before.spec.id, each.before.uid, hops_of(each.before, each.moves)) for each in others
        ]
        self._taken[mark.steps] = first._replace(group=GroupMove(name, requests))

    @property
    def moved_keys(self) -> list[str]:
        return list(dict.fromkeys(taken.before.spec.key for taken in self._taken))

    def before(self, key: str) -> RequestRecord:
        """A moved request as it was before its first step."""
        return next(taken.before for taken in self._taken if taken.before.spec.key == key)

    def targets_since(self, mark: Savepoint) -> list[str]:
        return [move.target.host for taken in self._taken[mark.steps :] for move in taken.moves]

    def steps(self) -> list[MoveStep]:
        return [
            MoveStep(
                before.spec.tenant,
                before.spec.id,
                before.uid,
                hops_of(before, moves),
                claimed=bool(before.moves),
                keep_wishes=self.target_finder.keeps_wishes,
                worsens=worsens,
                group=group,
            )
            for before, moves, worsens, group in self._taken
        ]

    async def pause(self) -> None:
        """Let the replica's other work go on."""
        await asyncio.sleep(0)
        if self.target_finder.seconds_left <= 0:
            raise OutOfBudget

    def take(self, record: RequestRecord, moves: tuple[Move, ...], worsens: Iterable[str] = ()) -> None:
        self._taken.append(_Taken(record, moves, list(worsens)))
        self._records[record.spec.key] = arrived(record, moves)
        places = grants_by_instance(record.grants)
        given_back = [
            *(move.debit(record.grants) for move in record.moves),
            *(places[move.member, move.index] for move in moves),
        ]
        self._snapshot.book(record.spec, tuple(move.target for move in moves), 1)
        self._snapshot.book(record.spec, tuple(given_back), -1)

    def _fits_elsewhere(self, member: Member, host: str) -> bool:
        if self._roomy_at != self.table.changes:
            self._roomy, self._roomy_at = {}, self.table.changes
        shape = tuple(member.resources.items()), member.where, member.cells, member.exclusive
        if shape not in self._roomy:
            self._roomy[shape] = [self.table.names[row] for row in np.flatnonzero(fit.fitting(self.table, member))[:2]]
        return any(name != host for name in self._roomy[shape])

    def look_up(self, key: str) -> RequestRecord | None:
        if key not in self._records:
            cached = self._requests.get(key)
            self._records[key] = cached.record if cached else None
        return self._records[key]

    def _keep_as_it_was(self, key: str, old: RequestRecord | None, _new: RequestRecord | None) -> None:
        """The request cache goes on following the journal, but the snapshot does not."""
        self._records.setdefault(key, old)
        if old:
            self._changed_meanwhile.append(key)
