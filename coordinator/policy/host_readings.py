"""Hosts' readings, each kept in its owner's memory, and passed on when the ring gives the host to another."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from msgspec import Struct

from coordinator.calls import Done
from coordinator.context import Context
from ring.errors import Fault, RingMoved
from ring.hashring import Ring
from ring.link import Method
from ring.tasks import gather_all
from scheduler.errors import TooLarge
from scheduler.hosts import Host
from scheduler.policy.readings import Aged, HostReadings, Value, Values

_HOSTS_PER_CALL = 250


class Report(Struct, frozen=True, array_like=True):
    epoch: int
    values: dict[str, Values]
    seconds: float


class Names(Struct, frozen=True, array_like=True):
    names: list[str]
    epoch: int = 0


class Found(Struct, frozen=True):
    values: dict[str, dict[str, Value]]


class Bequest(Struct, frozen=True):
    sheets: list[tuple[tuple[str, int], dict[str, Aged]]]


REPORT = Method("readings_report", Report, Names, unhurried=True)
READ = Method("readings_read", Names, Found)
WITHDRAW = Method("readings_withdraw", Names, Done)
BEQUEATH = Method("readings_bequeath", Bequest, Done)


class OwnedReadings:
    def __init__(self, context: Context) -> None:
        self.store = HostReadings()
        self.changes = 0
        """Rises whenever this replica takes in some."""
        self._context = context
        self._sorted_under: Ring | None = None
        context.link.serve(REPORT, self._take)
        context.link.serve(READ, self._read)
        context.link.serve(WITHDRAW, self._withdraw)
        context.link.serve(BEQUEATH, self._inherit)

    async def report_one(self, host: str, values: Values, seconds: float) -> bool:
        """Whether the host exists."""
        call = self._context.link.call
        unknown = await self._context.persist(
            lambda ring: call(ring.owner(host), REPORT, Report(ring.epoch, {host: values}, seconds))
        )
        return not unknown.names

    async def report(self, values: Mapping[str, Values], seconds: float) -> list[str]:
        """Returns the hosts that do not exist."""

        async def send(ring: Ring) -> list[str]:
            calls = [
                self._context.link.call(owner, REPORT, Report(ring.epoch, {n: values[n] for n in names}, seconds))
                for owner, names in _in_parts(ring, list(values))
            ]
            return [name for answer in await gather_all(calls) for name in answer.names]

        return await self._context.persist(send)

    async def read(self, hosts: Sequence[str]) -> dict[str, dict[str, Value]]:
        async def ask(ring: Ring) -> list[Found]:
            call = self._context.link.call
            return await gather_all(
                call(owner, READ, Names(names, ring.epoch)) for owner, names in _in_parts(ring, hosts)
            )

        return {host: values for found in await self._context.persist(ask) for host, values in found.values.items()}

    async def withdraw(self, name: str) -> None:
        async def send(ring: Ring) -> None:
            await gather_all(self._context.link.call(peer, WITHDRAW, Names([name])) for peer in ring.members)

        await self._context.persist(send)

    def follow_ring(self) -> None:
        context = self._context
        ring = context.shard.slice.ring
        if ring is None or ring is self._sorted_under:
            return
        self._sorted_under = ring
        keys = {host[0]: host for host in self.store.sheets if ring.owner(host[0]) != context.name}
        now = context.world.now()
        for owner, names in _in_parts(ring, list(keys)):
            bequest = Bequest([(keys[name], self.store.take(keys[name]).aged(now)) for name in names])
            context.tasks.start(self._bequeath(owner, bequest))

    async def _bequeath(self, owner: str, bequest: Bequest) -> None:
        async def send(ring: Ring) -> None:
            if owner in ring.members:
                await self._context.link.call(owner, BEQUEATH, bequest)

        with contextlib.suppress(Fault):  # The hosts will report again.
            await self._context.persist(send)

    async def _inherit(self, bequest: Bequest) -> Done:
        now = self._context.world.now()
        for host, readings in bequest.sheets:
            for name, reading in readings.items():
                if name not in self.store.of(host):  # What was reported here is newer.
                    with contextlib.suppress(TooLarge):
                        self.store.merge(host, {name: reading.value}, now + reading.seconds_left)
        self.changes += 1
        return Done()

    def _take(self, report: Report) -> asyncio.Future[Names]:
        hosts, now = self._hosts(report.epoch), self._context.world.now()
        self.store.expire(now)
        self.changes += 1
        for name, values in report.values.items():
            if host := hosts.get(name):
                self.store.merge((name, host.record.key), values, now + report.seconds)
        answer = asyncio.get_running_loop().create_future()
        answer.set_result(Names([name for name in report.values if name not in hosts]))
        return answer

    async def _read(self, question: Names) -> Found:
        hosts = self._hosts(question.epoch)
        self.store.expire(self._context.world.now())
        known = (name for name in question.names if name in hosts)
        return Found({name: dict(self.store.of((name, hosts[name].record.key))) for name in known})

    async def _withdraw(self, readings: Names) -> Done:
        for host, sheet in self.store.sheets.items():
            if gone := [name for name in readings.names if name in sheet.values]:
                self.store.merge(host, dict.fromkeys(gone), sheet.due)
        self.changes += 1
        return Done()

    def _hosts(self, epoch: int) -> Mapping[str, Host]:
        shard = self._context.shard
        if not shard.ready or self._context.membership.ring.epoch != epoch:
            raise RingMoved(f"replica {self._context.name} is not ready under ring {epoch}")
        return shard.slice.table.hosts


def _in_parts(ring: Ring, hosts: Sequence[str]) -> list[tuple[str, list[str]]]:
    return [
        (owner, names[first : first + _HOSTS_PER_CALL])
        for owner, names in ring.by_owner(hosts).items()
        for first in range(0, len(names), _HOSTS_PER_CALL)
    ]
