"""An assignment under construction, and how one set is added to it.

A set starts on free room, or by shifting instances of others along an augmenting path.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from coordinator.queue.matching.problem import EVERYWHERE, Gang, GangMember, Hosts, Match, PackedProblem, each, lowest

Mark = tuple[int, int]


class Matching:
    """An assignment under construction: each instance's host, the cost, and an undo log."""

    def __init__(self, layout: PackedProblem) -> None:
        self.layout = layout
        self.cost = 0
        """Against starting nobody."""
        self.steps = 0
        """Work done, in about microseconds."""
        self.used: Hosts = 0
        self.residents: dict[int, dict[GangMember, int]] = {}
        self.hosts_of: dict[Gang, Hosts] = dict.fromkeys(layout.gangs, 0)
        self.started: dict[Gang, tuple[Hosts, int]] = {}
        """The labs that each must stay in, and how many they are beyond the first."""
        self.too_full: list[Hosts] = [0] * layout.shapes
        """By shape, hosts that were found to lack room and have gained none since."""
        self._turned_away: dict[int, list[int]] = {}
        self._rooms: dict[int, int] = {}
        self._match_log: list[tuple[GangMember, int, int]] = []
        self._start_log: list[tuple[Gang, tuple[Hosts, int] | None]] = []

    def room(self, host: int) -> int:
        if (room := self._rooms.get(host)) is None:
            room = self._rooms[host] = self.layout.room(host)
            self.residents[host], self._turned_away[host] = {}, []
            self.steps += 3
        return room

    def open_to(self, part: GangMember, within: Hosts) -> Hosts:
        """Hosts that may take an instance. `takes` has the last word."""
        hosts = part.hosts & within & ~self.too_full[part.shape]
        return hosts & ~self.hosts_of[part.gang] if part.gang.apart else hosts

    def takes(self, part: GangMember, host: int, most: int = 1) -> int:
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

    def slots_left(self, part: GangMember, host: int) -> int:
        if part.slots is None:
            return part.count
        return int(part.slots.item(self.layout.rows[host])) - self.residents[host].get(part, 0)

    def within(self, gang: Gang) -> Hosts:
        return self.started[gang][0]

    def assign(self, part: GangMember, host: int, count: int) -> None:
        """A negative count takes instances off."""
        self._match_log.append((part, host, count))
        self._assign(part, host, count)

    def start(self, gang: Gang) -> None:
        """Count a set whose instances are all seated."""
        within, splits = EVERYWHERE, 0
        if gang.labs:
            labs = list(gang.labs.among(self.hosts_of[gang]))
            within, splits = sum(labs), len(labs) - 1
        self._start_log.append((gang, None))
        self._set_started(gang, (within, splits))

    def stop(self, gang: Gang) -> None:
        for part, host, count in self._matches(gang):
            self.assign(part, host, -count)
        self._start_log.append((gang, self.started[gang]))
        self._set_started(gang, None)

    def mark(self) -> Mark:
        return len(self._match_log), len(self._start_log)

    def seated_since(self, mark: Mark) -> list[tuple[GangMember, int, int]]:
        return self._match_log[mark[0] :]

    def undo(self, mark: Mark) -> None:
        while len(self._match_log) > mark[0]:
            part, host, count = self._match_log.pop()
            self._assign(part, host, -count)
        while len(self._start_log) > mark[1]:
            self._set_started(*self._start_log.pop())

    def assignment(self, waiters: int) -> list[list[Match] | None]:
        matches: list[list[Match] | None] = [None] * waiters
        rows = self.layout.rows
        for gang in self.started:
            matches[gang.position] = sorted(Match(rows[host], part.member, n) for part, host, n in self._matches(gang))
        return matches

    def _matches(self, gang: Gang) -> list[tuple[GangMember, int, int]]:
        matches, hosts = [], self.hosts_of[gang]
        while hosts:
            host = hosts.bit_length() - 1
            hosts ^= 1 << host
            matches += [(part, host, count) for part, count in self.residents[host].items() if part.gang is gang]
        return matches

    def _set_started(self, gang: Gang, state: tuple[Hosts, int] | None) -> None:
        self.steps += 1
        if state is None:
            self.cost += gang.value - self.started.pop(gang)[1] * self.layout.split_cost
        else:
            self.started[gang] = state
            self.cost -= gang.value - state[1] * self.layout.split_cost

    def _assign(self, part: GangMember, host: int, count: int) -> None:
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


_USED_HOSTS_COMPARED = 4
_LABS_COMPARED = 3

Shift = tuple[GangMember, int, "Shift | None"]
"""An instance, the host that it leaves (-1 for none), and the shift that then takes its place."""


def admit(matching: Matching, gang: Gang, shift_until: int = 0, within: Hosts = EVERYWHERE) -> bool:
    """Start the set, or change nothing. Others are shifted for it while the board's steps are below `shift_until`."""
    matching.steps += 1
    shifting = matching.steps < shift_until
    if not shifting and not all(matching.open_to(part, within) for part in gang.parts):
        return False
    if gang.labs is None:
        seated = _assign_all(matching, gang, within, shift_until)
    else:
        seated = _assign_in_one_lab(matching, gang, within, shift_until)
        seated = seated or (gang.soft_lab and _assign_across_labs(matching, gang, within, shift_until))
    if seated:
        matching.start(gang)
    return seated


def assign_freely(matching: Matching, part: GangMember, count: int, within: Hosts) -> int:
    """Assign instances on free room, each where it adds least to the cost. Returns how many are left."""
    layout, hosts = matching.layout, matching.open_to(part, within)
    while count and hosts:
        matching.steps += 2
        best, best_cost, compared = -1, 0, 0
        for host in each(hosts & matching.used):
            if not matching.takes(part, host):
                hosts ^= 1 << host
                continue
            if best < 0 or layout.scarcity[host] < best_cost:
                best, best_cost = host, layout.scarcity[host]
            if (compared := compared + 1) == _USED_HOSTS_COMPARED:
                break
        if unused := hosts & ~matching.used:
            host = lowest(unused)
            if best < 0 or layout.opening[host] + layout.scarcity[host] < best_cost:
                best = host
        if best < 0:
            break
        taken = matching.takes(part, best, count)
        matching.assign(part, best, taken)
        count -= taken
        hosts ^= 1 << best
    return count


def assign_by_shifting(
    matching: Matching, part: GangMember, within: Hosts, until: int, allowed: Hosts = EVERYWHERE
) -> bool:
    """Assign one instance in the place of another, which takes a third's, and so on until one finds free room.

    The search is breadth first and enters a host once, so the shifts of a path cannot disturb each other. Where each
    instance fills one slot of a host and no set is bound to a lab, it finds a path whenever there is one.
    """
    guards, unseen = matching.layout.guards, allowed
    shifts = deque[Shift]([(part, -1, None)])
    queued = {part}
    while shifts and matching.steps < until:
        mover, _, _ = shift = shifts.popleft()
        gang = mover.gang
        hosts = mover.hosts & unseen & (within if gang is part.gang else matching.within(gang))
        matching.steps += 2
        for host in each(matching.open_to(mover, hosts)):
            if matching.takes(mover, host):
                _carry_out(matching, shift, host)
                return True
        for host in each(hosts):
            matching.steps += 2
            short = matching.room(host) - mover.demand
            if matching.slots_left(mover, host) <= 0:
                continue
            only_its_own = gang.apart and matching.hosts_of[gang] >> host & 1
            for resident in matching.residents[host]:
                if resident in queued or (only_its_own and resident.gang is not gang):
                    continue
                if (short + resident.demand) & guards == guards:
                    queued.add(resident)
                    shifts.append((resident, host, shift))
                    unseen &= ~(1 << host)
    return False


def _carry_out(matching: Matching, shift: Shift | None, target: int) -> None:
    while shift:
        part, source, shift = shift
        if source >= 0:
            matching.assign(part, source, -1)
        matching.assign(part, target, 1)
        target = source


def _assign_all(matching: Matching, gang: Gang, within: Hosts, shift_until: int) -> bool:
    mark = matching.mark()
    for part in gang.parts:
        for _ in range(assign_freely(matching, part, part.count, within)):
            if matching.steps >= shift_until or not assign_by_shifting(matching, part, within, shift_until):
                matching.undo(mark)
                return False
    return True


def _promising_labs(matching: Matching, gang: Gang, within: Hosts, shifting: bool) -> Iterator[Hosts]:
    assert gang.labs
    hosts = [part.hosts & within if shifting else matching.open_to(part, within) for part in gang.parts]
    fewest = [part.count if gang.apart else 1 for part in gang.parts]
    for lab in gang.labs.among(hosts[0]):
        matching.steps += 2
        if all((some & lab).bit_count() >= least for some, least in zip(hosts, fewest, strict=True)):
            yield lab & within


def _assign_in_one_lab(matching: Matching, gang: Gang, within: Hosts, shift_until: int) -> bool:
    mark = matching.mark()

    def trials() -> Iterator[tuple[int, list[tuple[GangMember, int, int]]]]:
        for lab in _promising_labs(matching, gang, within, matching.steps < shift_until):
            if _assign_all(matching, gang, lab, shift_until):
                trial = matching.cost, matching.seated_since(mark)
                matching.undo(mark)
                yield trial

    if not (found := list(islice(trials(), _LABS_COMPARED))):
        return False
    for part, host, count in min(found, key=lambda trial: trial[0])[1]:
        matching.assign(part, host, count)
    return True


def _assign_across_labs(matching: Matching, gang: Gang, within: Hosts, shift_until: int) -> bool:
    """In few labs: those with most hosts to offer, and twice as many after each failure."""
    assert gang.labs
    offered = 0
    for part in gang.parts:
        offered |= matching.open_to(part, within)
    labs = sorted(gang.labs.among(gang.reach & within), key=lambda lab: -(lab & offered).bit_count())
    matching.steps += 2 * len(labs)
    count = 1
    while count < len(labs):
        count *= 2
        if _assign_all(matching, gang, sum(labs[:count]) & within, shift_until if count >= len(labs) else 0):
            return True
    return False
