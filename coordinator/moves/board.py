"""A scene on which moves are tried out, one step after another, within a time budget. Nothing is written."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from msgspec import structs

from coordinator.moves.instances import Instance, arrived, held_seats, seats
from coordinator.moves.openings import Resident
from coordinator.moves.plans import Step, hops_of
from coordinator.moves.seeker import Seeker
from coordinator.office.roster import Roster
from scheduler import fit
from scheduler.amounts import Amounts
from scheduler.errors import Refusal
from scheduler.hosts import Host
from scheduler.labels import Mask
from scheduler.requests import Grant, Member, Move, RequestRecord, RequestSpec


class OutOfBudget(Exception):
    """The time for planning has run out."""


class Mark(NamedTuple):
    scene: int
    steps: int


class _Taken(NamedTuple):
    before: RequestRecord
    moves: tuple[Move, ...]
    worsens: list[str]


class Board:
    def __init__(self, seeker: Seeker, roster: Roster, *, gone: bool = False) -> None:
        """If instances are `gone` from their sources, a move is one transaction, and no mover confirms it."""
        self.table = seeker.scene.table
        self.seeker, self._scene = seeker, seeker.scene
        self._roster = roster
        self._gone = gone
        self._records: dict[str, RequestRecord | None] = {}
        self._changed_meanwhile: list[str] = []
        self._taken: list[_Taken] = []
        self._roomy: dict[object, list[str]] = {}
        self._roomy_at = -1

    def __enter__(self) -> "Board":
        self._roster.observers.append(self._keep_as_it_was)
        return self

    def __exit__(self, *_: object) -> None:
        self._roster.observers.remove(self._keep_as_it_was)

    @property
    def moved(self) -> int:
        return sum(len(taken.moves) for taken in self._taken)

    def record(self, key: str) -> RequestRecord:
        record = self._look_up(key)
        assert record
        return record

    def on_host(self, host: str) -> list[RequestRecord]:
        """The requests that had an instance there, or one on its way, and still do."""
        records = map(self._look_up, sorted({*self._roster.keys_on(host), *self._changed_meanwhile}))
        return [record for record in records if record and host in record.hosts]

    def size(self, resources: Amounts, host: str) -> float:
        capacity = self.table.hosts[host].spec.capacity
        return sum(amount / max(capacity.get(resource, 0), amount) for resource, amount in resources.items())

    def movable(self, host: str) -> list[Resident]:
        """The instances there that some other host has room for, leaving their constraints aside."""
        found = []
        for record in self.on_host(host):
            stays = record.moves or record.spec.unit or self.seeker.spares(record.spec)
            for instance, seat in () if stays else held_seats(record).items():
                member = record.spec.members[seat.member]
                if seat.host == host and self._fits_elsewhere(member, host):
                    found.append(Resident(record.spec.key, instance, member, seat, self.size(member.resources, host)))
        return found

    async def try_move(self, key: str, moving: Sequence[Instance], allowed: Mask) -> Refusal | None:
        """Take the step, as if it had been confirmed; or say why it cannot be taken."""
        await self.pause()
        record = self.record(key)
        try:
            moves = await self.seeker.best_moves(record, moving, allowed, gone=self._gone)
        except Refusal as refusal:
            return refusal
        if moves:
            self._take(record, moves, self.seeker.worsened(record, moves))
        return None

    def assume_confirmed(self, key: str) -> None:
        self._take(self.record(key), self.record(key).moves)

    def assume_aborted(self, key: str) -> None:
        self._take(self.record(key), ())

    def assume_state(self, name: str, state: str) -> None:
        host = self.table.hosts[name]
        self._scene.set_host(structs.replace(host, record=host.record.ordered(state)))

    @contextmanager
    def assuming(self, hosts: Iterable[Host]) -> Iterator[None]:
        with self._scene.trial():
            for host in hosts:
                self._scene.set_host(host)
            yield

    @contextmanager
    def setting_aside(self, spec: RequestSpec, grants: tuple[Grant, ...]) -> Iterator[None]:
        """The steps taken inside stay, and leave this room alone."""
        self._scene.book(spec, grants, 1)
        yield
        self._scene.book(spec, grants, -1)

    async def try_place(self, spec: RequestSpec) -> tuple[Grant, ...]:
        """Empty if no placement was found."""
        await self.pause()
        return (await self.seeker.find(spec)).grants

    def mark(self) -> Mark:
        return Mark(self._scene.mark(), len(self._taken))

    def rewind(self, mark: Mark) -> None:
        self._scene.undo(mark.scene)
        while len(self._taken) > mark.steps:
            before = self._taken.pop().before
            self._records[before.spec.key] = before

    def targets_since(self, mark: Mark) -> list[str]:
        return [move.target.host for taken in self._taken[mark.steps :] for move in taken.moves]

    def steps(self) -> list[Step]:
        return [
            Step(
                before.spec.tenant,
                before.spec.id,
                before.uid,
                hops_of(before, moves),
                claimed=bool(before.moves),
                keep_wishes=self.seeker.keeps_wishes,
                worsens=worsens,
            )
            for before, moves, worsens in self._taken
        ]

    async def pause(self) -> None:
        """Let the replica's other work go on."""
        await asyncio.sleep(0)
        if self.seeker.seconds_left <= 0:
            raise OutOfBudget

    def _take(self, record: RequestRecord, moves: tuple[Move, ...], worsens: Iterable[str] = ()) -> None:
        self._taken.append(_Taken(record, moves, list(worsens)))
        self._records[record.spec.key] = arrived(record, moves)
        places = seats(record.grants)
        given_back = [*(move.target for move in record.moves), *(places[move.member, move.index] for move in moves)]
        self._scene.book(record.spec, tuple(move.target for move in moves), 1)
        self._scene.book(record.spec, tuple(given_back), -1)

    def _fits_elsewhere(self, member: Member, host: str) -> bool:
        if self._roomy_at != self.table.changes:
            self._roomy, self._roomy_at = {}, self.table.changes
        shape = tuple(member.resources.items()), member.where, member.cells
        if shape not in self._roomy:
            self._roomy[shape] = [self.table.names[row] for row in np.flatnonzero(fit.fitting(self.table, member))[:2]]
        return any(name != host for name in self._roomy[shape])

    def _look_up(self, key: str) -> RequestRecord | None:
        if key not in self._records:
            filed = self._roster.get(key)
            self._records[key] = filed.record if filed else None
        return self._records[key]

    def _keep_as_it_was(self, key: str, old: RequestRecord | None, _new: RequestRecord | None) -> None:
        """The roster goes on following the journal, but the scene does not."""
        self._records.setdefault(key, old)
        if old:
            self._changed_meanwhile.append(key)
