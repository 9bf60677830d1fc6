"""Wake the queue when a policy may let a waiter through, and hold an opened gate's waiters to its pace."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.policy.evaluator import HostEvaluator
from coordinator.policy.readings import OwnedReadings, Site
from ring.link import Method
from scheduler.model.errors import GateClosed, NoRoom, PolicyFailed, Undecided
from scheduler.model.requests import RequestRecord
from scheduler.placement.policy_result import cause_of
from scheduler.policy.gates import OpeningRate
from scheduler.policy.rulebook import CompiledPolicy, Rulebook
from scheduler.policy.rules import NOW

TICK_SECONDS = 0.1
_FILTER_SECONDS = 0.5
_REST_SECONDS_PER_WAITER = 0.002
"""Readings change all the time, and looking at a waiter again takes a quarter of this."""
_BURST_SECONDS = 1.5 * TICK_SECONDS


class Causes(Struct, frozen=True):
    causes: list[str]


class ReadingsChanged(Struct, frozen=True):
    config: int


WAKE = Method("policy_wake", Causes, Done)
CHANGED = Method("policy_changed", ReadingsChanged, Done)


@dataclass
class _PacedWaiters:
    """The waiters that a gate with a pace has held back."""

    pace: OpeningRate
    turned_away: bool = False
    """Then nobody passes until the next wake-up, after which the queue asks from its head again."""


class Waker:
    """Wakes the queue when gates, readings or policies change."""

    def __init__(
        self,
        context: Context,
        judge: HostEvaluator,
        site: Site,
        hosts: OwnedReadings,
        wake: Callable[[list[str]], None],
    ) -> None:
        self._wake = wake
        self._context = context
        self._judge = judge
        self._site = site
        self._hosts = hosts
        self._rulebook = judge.in_force.rulebook
        self._lines: dict[tuple[str, float], _PacedWaiters] = {}
        self._passed: set[str] = set()
        """Waiters that have had their turn since a gate last held them."""
        self._waiters: set[str] = set()
        self._owed: set[str] = set()
        """The causes that readings may have lifted since the last wake-up for them."""
        self._rested_at = 0.0
        self._gates_saw: object = None
        self._openings = self._closings = 0
        self._filters_saw: object = None
        self._filters_due = 0.0
        context.link.serve(WAKE, self._hear)
        context.link.serve(CHANGED, self._catch_up)

    def tick(self) -> None:
        context, rulebook = self._context, self._judge.in_force.rulebook
        if rulebook is not self._rulebook:
            self._follow(rulebook)
        if context.coordinates:
            self._watch_gates(rulebook)
            self._wake_if_rested()
        else:
            self._passed.clear()
        if context.shard.slice.rules.needs_leader and context.shard.ready and context.world.now() >= self._filters_due:
            self._filters_due = context.world.now() + _FILTER_SECONDS
            if causes := self._opened_filters(rulebook):
                self._tell([*causes, NoRoom.code])

    def _tell(self, causes: list[str]) -> None:
        if self._context.coordinates:
            self._owed.update(causes)
        else:
            self._context.link.notify(self._context.membership.ring.coordinator, WAKE, Causes(causes))

    def _wake_if_rested(self) -> None:
        if self._owed and (now := self._context.world.now()) >= self._rested_at:
            self._rested_at = now + len(self._waiters) * _REST_SECONDS_PER_WAITER
            self._wake(sorted(self._owed))
            self._owed.clear()

    def note(self, key: str, *, waits: bool) -> None:
        (self._waiters.add if waits else self._waiters.discard)(key)

    def let_through(self, waiter: RequestRecord) -> str | None:
        """For a waiter whose gates are all open. Returns the gate at which it must still wait for its turn."""
        key, now = waiter.spec.key, self._context.world.now()
        if waiter.pending_reason is None or waiter.pending_reason.code != GateClosed.code or key in self._passed:
            return None
        lines = []
        for gate in self._judge.in_force.rulebook.applying(waiter.spec):
            if rate := gate.policy.wake_rate:
                lines.append(
                    line := self._lines.setdefault(
                        (gate.name, rate), _PacedWaiters(OpeningRate(rate, _BURST_SECONDS, now))
                    )
                )
                # Until an opening has woken them all, one that happens to be awake would jump the line.
                if line.turned_away or self._openings != self._site.gates.openings or not line.pace.has_room(now):
                    line.turned_away = True
                    return gate.name
        for line in lines:
            line.pace.take()
            self._passed.add(key)
        return None

    def forget(self, key: str) -> None:
        self._passed.discard(key)

    def _follow(self, rulebook: Rulebook) -> None:
        context, old = self._context, self._rulebook.entries
        self._rulebook = rulebook
        self._lines = {key: line for key, line in self._lines.items() if key[0] in rulebook.policies}
        for peer in context.membership.ring.members:  # An idle replica would not notice.
            context.link.notify(peer, CHANGED, ReadingsChanged(self._judge.in_force.config))
        if context.coordinates:
            self._wake([GateClosed.code, PolicyFailed.code, NoRoom.code, Undecided.code, *map(cause_of, old)])

    def _watch_gates(self, rulebook: Rulebook) -> None:
        if self._closings != self._site.gates.closings:
            # A waiter that a gate now holds must say so, and give up the room that is reserved for it.
            self._closings = self._site.gates.closings
            self._wake([NoRoom.code, Undecided.code])
        per_request = [entry for entry in rulebook.of_kind("gate") if entry.rule.reads_request]
        if (seen := self._inputs(per_request, 0)) != self._gates_saw:
            self._gates_saw = seen
            self._owed.add(GateClosed.code)
        waiting = [line for line in self._lines.values() if line.turned_away]
        ready = [line for line in waiting if line.pace.has_room(self._context.world.now())]
        if ready or self._openings != self._site.gates.openings:
            self._openings = self._site.gates.openings
            for line in ready:
                line.turned_away = False
            self._wake([GateClosed.code])

    def _opened_filters(self, rulebook: Rulebook) -> list[str]:
        """A rule that reads the request cannot be tried ahead of one, so any change of its inputs counts."""
        opened, per_request = [], []
        for entry in rulebook.of_kind("filter"):
            if entry.rule.reads_request:
                per_request.append(entry)
            elif (column := self._judge.column(entry, {})).opened:
                column.opened = False
                opened.append(entry)
        if (seen := self._inputs(per_request, self._hosts.changes)) != self._filters_saw:
            self._filters_saw = seen
            opened += per_request
        return [cause_of(entry.name) for entry in opened]

    def _inputs(self, entries: list[CompiledPolicy], host_changes: int) -> object:
        second = int(self._context.world.wall_time()) if any(NOW in entry.rule.reads for entry in entries) else 0
        return (host_changes, self._site.changes, second) if entries else None

    async def _hear(self, notice: Causes) -> Done:
        self._owed.update(notice.causes)
        return Done()

    async def _catch_up(self, notice: ReadingsChanged) -> Done:
        if notice.config > self._judge.in_force.config:
            await self._context.shard.barrier()
        return Done()
