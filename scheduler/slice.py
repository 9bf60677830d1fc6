"""A replica's copy of the hosts that it owns, and how that copy is kept true.

Invariant: between transactions, every host that is neither held nor marked stale is as the store has it.
"""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from ring.errors import Unavailable
from ring.hashring import Ring
from ring.store import Store
from scheduler.config import Config
from scheduler.holds import Holds
from scheduler.hosts import Host, Usage
from scheduler.loading import SetAside, host_names, read_config, read_hosts, read_rules
from scheduler.pauses import Pauses
from scheduler.records import Rules
from scheduler.table import HostTable

_HOSTS_PER_TURN = 500
_RESTORING = "a restore is under way; if it was interrupted, run it again, or drop it with `ringyard restore --abandon`"


class Settlement(Struct, frozen=True):
    """The end of a hold whose transaction, if there was one, can no longer land."""

    hold: str
    written: dict[str, tuple[Usage, int]] = {}
    """The usage and version that were committed, by host."""
    conflicted: bool = False


class Slice:
    def __init__(self, store: Store, name: str, on_hold_end: Callable[[], None]) -> None:
        self.table = HostTable()
        self.holds = Holds(on_hold_end)
        self.ring: Ring | None = None
        self.rules = Rules()
        self.rules_version: int | None = None
        self.config = Config()
        """Never older than the rules."""
        self._config_of = 0
        self.stale: set[str] = set()
        self.settlements: list[Settlement] = []
        self.pauses = Pauses()
        self.aside = SetAside()
        self._restores = 0
        """How many restores had ended when the table was loaded."""
        self._store = store
        self._name = name

    async def adopt(self, ring: Ring) -> None:
        """Take this replica's share of a new ring. Only hosts that it has owned all along need no reading."""
        self.void_holds()
        unbroken = self.ring is not None and ring.epoch == self.ring.epoch + 1
        self.ring = None
        rules, _ = await read_rules(self._store)  # Before the hosts: a restore that ends meanwhile must be noticed.
        unbroken &= rules.restores == self._restores
        owned: dict[str, None] = {}
        async for names in host_names(self._store):
            owned |= dict.fromkeys(name for name in names if ring.owner(name) == self._name)
        unknown = [name for name in owned if not unbroken or name not in self.table.hosts]
        loaded = await read_hosts(self._store, unknown, self.aside)
        await self._replace([name for name in self.table.hosts if name not in owned], loaded)
        self.stale &= owned.keys()
        self.ring, self._restores = ring, rules.restores

    async def refresh(self) -> None:
        """Catch up with ended holds and known conflicts. Nothing is awaited after the last look at either."""
        while True:
            self._apply_settlements()
            if self.pauses:
                await self.pauses.wait()
            elif self.rules_version is None:
                await self._read_rules()
            elif self.ring and self.rules.restores > self._restores:
                await self.adopt(self.ring)
            elif self.stale:
                names = sorted(self.stale)
                await self._store.sync()  # Holders write through other sessions, so a follower may be behind the table.
                loaded = await read_hosts(self._store, names, self.aside)
                await self._replace([name for name in names if name not in loaded], loaded)
                self.stale.difference_update(names)
            else:
                return

    def void_holds(self) -> None:
        self.stale |= self.holds.held
        for id in list(self.holds.by_id):
            self.holds.end(id)

    async def _read_rules(self) -> None:
        rules, version = await read_rules(self._store)
        if rules.config != self._config_of:
            self.config, self._config_of = await read_config(self._store), rules.config
        self.rules = rules
        if rules.restoring:
            raise Unavailable(_RESTORING)
        self.rules_version = version

    def _apply_settlements(self) -> None:
        for settlement in self.settlements:
            hold = self.holds.by_id.get(settlement.hold)
            if hold is None:  # It has lapsed or been voided, and its hosts are read again.
                continue
            if settlement.conflicted:
                self.stale |= hold.hosts
            for name, (usage, version) in settlement.written.items():
                host = self.table.hosts.get(name)
                if host and version > host.version:
                    self.table.put(Host(host.record, usage, version))
            self.holds.end(hold.id)
        self.settlements.clear()

    async def _replace(self, gone: list[str], loaded: dict[str, Host]) -> None:
        for number, name in enumerate([*gone, *loaded], start=1):
            if name in loaded:
                self.table.put(loaded[name])
            else:
                self.table.remove(name)
            if number % _HOSTS_PER_TURN == 0:
                await asyncio.sleep(0)
