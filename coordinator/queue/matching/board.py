"""An assignment under construction: who sits where, what it costs, and a log by which any change is taken back."""

from coordinator.queue.matching.layout import EVERYWHERE, Gang, Hosts, Layout, Part
from coordinator.queue.matching.problem import Seat

Mark = tuple[int, int]


class Board:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.cost = 0
        """Against starting nobody."""
        self.steps = 0
        """Work done, in about microseconds."""
        self.used: Hosts = 0
        self.residents: dict[int, dict[Part, int]] = {}
        self.hosts_of: dict[Gang, Hosts] = dict.fromkeys(layout.gangs, 0)
        self.started: dict[Gang, tuple[Hosts, int]] = {}
        """The labs that each must stay in, and how many they are beyond the first."""
        self.too_full: list[Hosts] = [0] * layout.shapes
        """By shape, hosts that were found to lack room and have gained none since."""
        self._turned_away: dict[int, list[int]] = {}
        self._rooms: dict[int, int] = {}
        self._seat_log: list[tuple[Part, int, int]] = []
        self._start_log: list[tuple[Gang, tuple[Hosts, int] | None]] = []

    def room(self, host: int) -> int:
        if (room := self._rooms.get(host)) is None:
            room = self._rooms[host] = self.layout.room(host)
            self.residents[host], self._turned_away[host] = {}, []
            self.steps += 3
        return room

    def open_to(self, part: Part, within: Hosts) -> Hosts:
        """Hosts that may take an instance. `takes` has the last word."""
        hosts = part.hosts & within & ~self.too_full[part.shape]
        return hosts & ~self.hosts_of[part.gang] if part.gang.apart else hosts

    def takes(self, part: Part, host: int, most: int = 1) -> int:
        """How many instances one of the hosts `open_to` the part has room for."""
        self.steps += 1
        room, guards = self.room(host) - part.demand, self.layout.guards
        if room & guards != guards:
            self.too_full[part.shape] |= 1 << host
            self._turned_away[host].append(part.shape)
            return 0
        if part.slots is not None:
            most = min(most, self.slots_left(part, host))
        if most <= 1 or part.gang.apart:
            return min(most, 1)
        count = 1
        while count < most and (room := room - part.demand) & guards == guards:
            count += 1
        self.steps += count >> 3
        return count

    def slots_left(self, part: Part, host: int) -> int:
        if part.slots is None:
            return part.count
        return int(part.slots.item(self.layout.rows[host])) - self.residents[host].get(part, 0)

    def within(self, gang: Gang) -> Hosts:
        return self.started[gang][0]

    def seat(self, part: Part, host: int, count: int) -> None:
        """A negative count takes instances off."""
        self._seat_log.append((part, host, count))
        self._seat(part, host, count)

    def start(self, gang: Gang) -> None:
        """Count a set whose instances are all seated."""
        within, splits = EVERYWHERE, 0
        if gang.labs:
            labs = list(gang.labs.among(self.hosts_of[gang]))
            within, splits = sum(labs), len(labs) - 1
        self._start_log.append((gang, None))
        self._set_started(gang, (within, splits))

    def stop(self, gang: Gang) -> None:
        for part, host, count in self._seats(gang):
            self.seat(part, host, -count)
        self._start_log.append((gang, self.started[gang]))
        self._set_started(gang, None)

    def mark(self) -> Mark:
        return len(self._seat_log), len(self._start_log)

    def seated_since(self, mark: Mark) -> list[tuple[Part, int, int]]:
        return self._seat_log[mark[0] :]

    def undo(self, mark: Mark) -> None:
        while len(self._seat_log) > mark[0]:
            part, host, count = self._seat_log.pop()
            self._seat(part, host, -count)
        while len(self._start_log) > mark[1]:
            self._set_started(*self._start_log.pop())

    def assignment(self, waiters: int) -> list[list[Seat] | None]:
        seats: list[list[Seat] | None] = [None] * waiters
        rows = self.layout.rows
        for gang in self.started:
            seats[gang.position] = sorted(Seat(rows[host], part.member, n) for part, host, n in self._seats(gang))
        return seats

    def _seats(self, gang: Gang) -> list[tuple[Part, int, int]]:
        seats, hosts = [], self.hosts_of[gang]
        while hosts:
            host = hosts.bit_length() - 1
            hosts ^= 1 << host
            seats += [(part, host, count) for part, count in self.residents[host].items() if part.gang is gang]
        return seats

    def _set_started(self, gang: Gang, state: tuple[Hosts, int] | None) -> None:
        self.steps += 1
        if state is None:
            self.cost += gang.value - self.started.pop(gang)[1] * self.layout.split_cost
        else:
            self.started[gang] = state
            self.cost -= gang.value - state[1] * self.layout.split_cost

    def _seat(self, part: Part, host: int, count: int) -> None:
        self.steps += 2
        self._rooms[host] = self.room(host) - count * part.demand
        residents, bit, gang = self.residents[host], 1 << host, part.gang
        change = count * self.layout.scarcity[host]
        if not residents:
            self.used |= bit
            change += self.layout.opening[host]
        if now := residents.get(part, 0) + count:
            residents[part] = now
            self.hosts_of[gang] |= bit
        else:
            del residents[part]
            if len(gang.parts) == 1 or not any(other.gang is gang for other in residents):
                self.hosts_of[gang] ^= bit
            if not residents:
                self.used ^= bit
                change -= self.layout.opening[host]
        self.cost += change
        if count < 0:
            shapes = self._turned_away[host]
            while shapes:
                self.too_full[shapes.pop()] ^= bit
