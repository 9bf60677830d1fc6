"""Local search: take a little of the assignment apart, put it together differently, and keep it if it is no worse."""

from random import Random

from coordinator.queue.matching.board import Board
from coordinator.queue.matching.layout import EVERYWHERE, Gang, Hosts, Part, each, lowest
from coordinator.queue.matching.seating import admit, seat_by_shifting, seat_freely

_SHIFT_STEPS = 300
"""For the augmenting paths of one set, so that a hopeless one does not use up the budget."""
_REFILLS_TRIED = 8
_HOSTS_SAMPLED = 3
_MOST_STOPPED_ON_A_HOST = 8
_MOVES_IN_A_LEAP = 3
_FORCING_SHARE = 0.6
_BYSTANDER_SHARE, _MOST_BYSTANDERS = 0.2, 4
_BYSTANDER_SHARE_ALONE = 0.5  # Without rivals, another arrangement of the same sets is all there is to find.
_STUCK_ROUNDS = 10
"""With one more for each set, the rounds without a gain after which a few moves are kept whatever they cost."""


class Improver:
    def __init__(self, board: Board, until: int, rivals: bool = True) -> None:
        """Without `rivals`, room that is freed goes only to those that were stopped."""
        self._board, self._until = board, until
        self._chance = Random(0)
        self._by_value = sorted(board.layout.gangs, key=lambda gang: -gang.value) if rivals else []
        self._waiting: list[Gang] = []
        self._note_waiting()

    def run(self, patience: int) -> None:
        """Until the steps run out, or so many rounds in a row gain nothing. It ends on the best that it saw."""
        board = self._board
        best, best_mark, idle, stuck = board.cost, board.mark(), 0, 0
        while board.steps < self._until and idle < patience and (board.used or self._waiting):
            # Some gains take several moves, of which the first is a loss.
            leaping = stuck >= _STUCK_ROUNDS + len(self._by_value)
            if leaping and board.cost > best:
                board.undo(best_mark)
                self._note_waiting()
            before, mark = board.cost, board.mark()
            for _ in range(_MOVES_IN_A_LEAP - 1 if leaping else 0):
                self._move()
                self._note_waiting()
            self._move()
            idle, stuck = idle + 1, 0 if board.cost < before else stuck + 1
            if board.cost > before and not leaping:
                board.undo(mark)
                continue
            self._note_waiting()
            if board.cost > before:
                stuck = 0
            if board.cost < best:
                idle = 0
            if board.cost <= best:
                best, best_mark = board.cost, board.mark()
        board.undo(best_mark)

    def _move(self) -> None:
        board, chance = self._board, self._chance
        board.steps += 10
        if self._waiting and (chance.random() < _FORCING_SHARE or not board.used):
            self.force(self._waiting[int(len(self._waiting) * chance.random() ** 2)])  # Mostly those worth more.
        elif chance.random() < 0.6:
            self._shake()
        else:
            self._vacate(self._any_of(board.used))

    def force(self, gang: Gang) -> None:
        """Start a set by stopping those in its way, then start again whoever can. The result may be worse."""
        board, mark = self._board, self._board.mark()
        within = EVERYWHERE
        if gang.labs and not (gang.soft_lab and self._chance.random() < 0.3):
            within = gang.labs.around(self._any_of(gang.parts[0].hosts))
        stopped: dict[Gang, Hosts] = {}
        for part in self._chance.sample(gang.parts, len(gang.parts)):
            left, untried = part.count, part.hosts & within
            if self._chance.random() < 0.8:
                left = seat_freely(board, part, left, within)
            while left:
                if gang.apart:
                    untried &= ~board.hosts_of[gang]
                if not untried or board.steps >= self._until:
                    board.undo(mark)
                    return
                host = min(
                    (self._any_of(untried) for _ in range(self._chance.randint(1, _HOSTS_SAMPLED))), key=self._held
                )
                if self._clear(part, host, stopped):
                    board.seat(part, host, 1)
                    left -= 1
                    if self._chance.random() < 0.8:
                        left = seat_freely(board, part, left, within)
                else:
                    untried ^= 1 << host
        board.start(gang)
        if stopped and self._chance.random() < (_BYSTANDER_SHARE if self._by_value else _BYSTANDER_SHARE_ALONE):
            self._stop_bystanders(gang, stopped)
        self._refill(stopped)

    def _stop_bystanders(self, forced: Gang, stopped: dict[Gang, Hosts]) -> None:
        """A path shifts one instance for another. Sets, and unlike sizes, trade places only if all are stopped."""
        board, reach = self._board, self._chance.choice(list(stopped)).reach
        for _ in range(self._chance.randint(1, _MOST_BYSTANDERS)):
            if near := reach & board.used:
                other = self._chance.choice(list(board.residents[self._any_of(near)])).gang
                if other is not forced:
                    self._stop(other, stopped)

    def _held(self, host: int) -> int:
        self._board.steps += 3
        return sum(part.gang.value for part in self._board.residents.get(host, ()))

    def _clear(self, part: Part, host: int, stopped: dict[Gang, Hosts]) -> bool:
        """Stop sets on the host until it takes an instance."""
        board = self._board
        while not (board.open_to(part, 1 << host) and board.takes(part, host)):
            others = [resident.gang for resident in board.residents[host] if resident.gang is not part.gang]
            if not others or board.slots_left(part, host) <= 0:
                return False
            self._stop(self._chance.choice(others), stopped)
        return True

    def _shake(self) -> None:
        """Stop a few sets that could use each other's hosts, or all the sets on a few such hosts."""
        board, chance, near = self._board, self._chance, self._board.used
        stopped: dict[Gang, Hosts] = {}
        whole_hosts = chance.random() < 0.4
        for _ in range(chance.randint(1, 2 if whole_hosts else 4)):
            if near := near & board.used:
                gangs = list(dict.fromkeys(part.gang for part in board.residents[self._any_of(near)]))
                for gang in chance.sample(gangs, min(len(gangs), _MOST_STOPPED_ON_A_HOST) if whole_hosts else 1):
                    self._stop(gang, stopped)
                    near = gang.reach
        if chance.random() < 0.5:
            # The cheapest host for one instance is not always the cheapest for several: try opening another.
            gang = chance.choice(list(stopped))
            admit(board, gang, within=-1 << self._any_of(gang.reach) | (board.used if chance.random() < 0.5 else 0))
        self._refill(stopped)

    def _vacate(self, host: int) -> None:
        """Shift a host's instances to hosts that are in use or cheaper."""
        board, mark = self._board, self._board.mark()
        allowed, until = (board.used | (1 << host) - 1) ^ 1 << host, self._shift_until()
        for part, count in list(board.residents[host].items()):
            board.seat(part, host, -count)
            within = board.within(part.gang)
            for _ in range(seat_freely(board, part, count, within & allowed)):
                if not seat_by_shifting(board, part, within, until, allowed):
                    board.undo(mark)
                    return

    def _stop(self, gang: Gang, stopped: dict[Gang, Hosts]) -> None:
        stopped[gang] = self._board.hosts_of[gang]
        self._board.stop(gang)

    def _refill(self, stopped: dict[Gang, Hosts]) -> None:
        """Offer the room to those that were stopped, and to some waiters that could use it."""
        board, chance, freed = self._board, self._chance, 0
        for hosts in stopped.values():
            freed |= hosts
        rivals = [gang for gang in self._waiting if gang.reach & freed]
        board.steps += len(self._waiting) // 8 + 4 * len(stopped) + 10
        if len(rivals) > _REFILLS_TRIED:
            rivals = chance.sample(rivals, _REFILLS_TRIED)
        gangs = [gang for gang in (*stopped, *rivals) if gang not in board.started]
        if (roll := chance.random()) < 0.4:
            gangs.sort(key=lambda gang: (gang.tier, gang.size, -gang.value))
        elif roll < 0.7:
            gangs.sort(key=lambda gang: (gang not in stopped, -gang.size))
        else:
            chance.shuffle(gangs)
        for gang in gangs:
            admit(board, gang, self._shift_until() if gang in stopped else 0)

    def _shift_until(self) -> int:
        return min(self._board.steps + _SHIFT_STEPS, self._until)

    def _note_waiting(self) -> None:
        self._waiting = [gang for gang in self._by_value if gang not in self._board.started]
        self._board.steps += len(self._by_value) // 16

    def _any_of(self, hosts: Hosts) -> int:
        """Not evenly: the first from a random point on, which takes no counting."""
        if hosts.bit_count() <= 8:
            return self._chance.choice(list(each(hosts)))
        first = lowest(hosts)
        start = self._chance.randrange(first, hosts.bit_length())
        return start + lowest(hosts >> start)
