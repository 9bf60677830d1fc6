"""The matching search: a greedy assignment, augmenting paths, then local search."""

from dataclasses import replace
from itertools import groupby
from random import Random

from coordinator.queue.matching.assignment import Matching, admit, assign_by_shifting, assign_freely
from coordinator.queue.matching.problem import (
    EVERYWHERE,
    Assignment,
    Gang,
    GangMember,
    Hosts,
    Match,
    MatchingProblem,
    PackedProblem,
    each,
    lowest,
)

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
    """Local search: it takes a little of the assignment apart, rebuilds it, and keeps the result if it is no worse."""

    def __init__(self, matching: Matching, until: int, rivals: bool = True) -> None:
        """Without `rivals`, room that is freed goes only to those that were stopped."""
        self._matching, self._until = matching, until
        self._chance = Random(0)
        self._by_value = sorted(matching.layout.gangs, key=lambda gang: -gang.value) if rivals else []
        self._waiting: list[Gang] = []
        self._note_waiting()

    def run(self, patience: int) -> None:
        """Until the steps run out, or so many rounds in a row gain nothing. It ends on the best that it saw."""
        matching = self._matching
        best, best_mark, idle, stuck = matching.cost, matching.mark(), 0, 0
        while matching.steps < self._until and idle < patience and (matching.used or self._waiting):
            # Some gains take several moves, of which the first is a loss.
            leaping = stuck >= _STUCK_ROUNDS + len(self._by_value)
            if leaping and matching.cost > best:
                matching.undo(best_mark)
                self._note_waiting()
            before, mark = matching.cost, matching.mark()
            for _ in range(_MOVES_IN_A_LEAP - 1 if leaping else 0):
                self._move()
                self._note_waiting()
            self._move()
            idle, stuck = idle + 1, 0 if matching.cost < before else stuck + 1
            if matching.cost > before and not leaping:
                matching.undo(mark)
                continue
            self._note_waiting()
            if matching.cost > before:
                stuck = 0
            if matching.cost < best:
                idle = 0
            if matching.cost <= best:
                best, best_mark = matching.cost, matching.mark()
        matching.undo(best_mark)

    def _move(self) -> None:
        matching, chance = self._matching, self._chance
        matching.steps += 10
        if self._waiting and (chance.random() < _FORCING_SHARE or not matching.used):
            self.force(self._waiting[int(len(self._waiting) * chance.random() ** 2)])  # Mostly those worth more.
        elif chance.random() < 0.6:
            self._shake()
        else:
            self._vacate(self._any_of(matching.used))

    def force(self, gang: Gang) -> None:
        """Start a set by stopping those in its way, then start again whoever can. The result may be worse."""
        matching, mark = self._matching, self._matching.mark()
        within = EVERYWHERE
        if gang.labs and not (gang.soft_lab and self._chance.random() < 0.3):
            within = gang.labs.placement_context(self._any_of(gang.parts[0].hosts))
        stopped: dict[Gang, Hosts] = {}
        for part in self._chance.sample(gang.parts, len(gang.parts)):
            left, untried = part.count, part.hosts & within
            if self._chance.random() < 0.8:
                left = assign_freely(matching, part, left, within)
            while left:
                if gang.apart:
                    untried &= ~matching.hosts_of[gang]
                if not untried or matching.steps >= self._until:
                    matching.undo(mark)
                    return
                host = min(
                    (self._any_of(untried) for _ in range(self._chance.randint(1, _HOSTS_SAMPLED))), key=self._held
                )
                if self._clear(part, host, stopped):
                    matching.assign(part, host, 1)
                    left -= 1
                    if self._chance.random() < 0.8:
                        left = assign_freely(matching, part, left, within)
                else:
                    untried ^= 1 << host
        matching.start(gang)
        if stopped and self._chance.random() < (_BYSTANDER_SHARE if self._by_value else _BYSTANDER_SHARE_ALONE):
            self._stop_bystanders(gang, stopped)
        self._refill(stopped)

    def _stop_bystanders(self, forced: Gang, stopped: dict[Gang, Hosts]) -> None:
        """A path shifts one instance for another. Sets, and unlike sizes, trade places only if all are stopped."""
        matching, reach = self._matching, self._chance.choice(list(stopped)).reach
        for _ in range(self._chance.randint(1, _MOST_BYSTANDERS)):
            if near := reach & matching.used:
                other = self._chance.choice(list(matching.residents[self._any_of(near)])).gang
                if other is not forced:
                    self._stop(other, stopped)

    def _held(self, host: int) -> int:
        self._matching.steps += 3
        return sum(part.gang.value for part in self._matching.residents.get(host, ()))

    def _clear(self, part: GangMember, host: int, stopped: dict[Gang, Hosts]) -> bool:
        """Stop sets on the host until it takes an instance."""
        matching = self._matching
        while not (matching.open_to(part, 1 << host) and matching.takes(part, host)):
            others = [resident.gang for resident in matching.residents[host] if resident.gang is not part.gang]
            if not others or matching.slots_left(part, host) <= 0:
                return False
            self._stop(self._chance.choice(others), stopped)
        return True

    def _shake(self) -> None:
        """Stop a few sets that could use each other's hosts, or all the sets on a few such hosts."""
        matching, chance, near = self._matching, self._chance, self._matching.used
        stopped: dict[Gang, Hosts] = {}
        whole_hosts = chance.random() < 0.4
        for _ in range(chance.randint(1, 2 if whole_hosts else 4)):
            if near := near & matching.used:
                gangs = list(dict.fromkeys(part.gang for part in matching.residents[self._any_of(near)]))
                for gang in chance.sample(gangs, min(len(gangs), _MOST_STOPPED_ON_A_HOST) if whole_hosts else 1):
                    self._stop(gang, stopped)
                    near = gang.reach
        if chance.random() < 0.5:
            # The cheapest host for one instance is not always the cheapest for several: try opening another.
            gang = chance.choice(list(stopped))
            admit(
                matching, gang, within=-1 << self._any_of(gang.reach) | (matching.used if chance.random() < 0.5 else 0)
            )
        self._refill(stopped)

    def _vacate(self, host: int) -> None:
        """Shift a host's instances to hosts that are in use or cheaper."""
        matching, mark = self._matching, self._matching.mark()
        allowed, until = (matching.used | (1 << host) - 1) ^ 1 << host, self._shift_until()
        for part, count in list(matching.residents[host].items()):
            matching.assign(part, host, -count)
            within = matching.within(part.gang)
            for _ in range(assign_freely(matching, part, count, within & allowed)):
                if not assign_by_shifting(matching, part, within, until, allowed):
                    matching.undo(mark)
                    return

    def _stop(self, gang: Gang, stopped: dict[Gang, Hosts]) -> None:
        stopped[gang] = self._matching.hosts_of[gang]
        self._matching.stop(gang)

    def _refill(self, stopped: dict[Gang, Hosts]) -> None:
        """Offer the room to those that were stopped, and to some waiters that could use it."""
        matching, chance, freed = self._matching, self._chance, 0
        for hosts in stopped.values():
            freed |= hosts
        rivals = [gang for gang in self._waiting if gang.reach & freed]
        matching.steps += len(self._waiting) // 8 + 4 * len(stopped) + 10
        if len(rivals) > _REFILLS_TRIED:
            rivals = chance.sample(rivals, _REFILLS_TRIED)
        gangs = [gang for gang in (*stopped, *rivals) if gang not in matching.started]
        if (roll := chance.random()) < 0.4:
            gangs.sort(key=lambda gang: (gang.tier, gang.size, -gang.value))
        elif roll < 0.7:
            gangs.sort(key=lambda gang: (gang not in stopped, -gang.size))
        else:
            chance.shuffle(gangs)
        for gang in gangs:
            admit(matching, gang, self._shift_until() if gang in stopped else 0)

    def _shift_until(self) -> int:
        return min(self._matching.steps + _SHIFT_STEPS, self._until)

    def _note_waiting(self) -> None:
        self._waiting = [gang for gang in self._by_value if gang not in self._matching.started]
        self._matching.steps += len(self._by_value) // 16

    def _any_of(self, hosts: Hosts) -> int:
        """Not evenly: the first from a random point on, which takes no counting."""
        if hosts.bit_count() <= 8:
            return self._chance.choice(list(each(hosts)))
        first = lowest(hosts)
        start = self._chance.randrange(first, hosts.bit_length())
        return start + lowest(hosts >> start)


STEPS_PER_SECOND = 1_000_000
"""The budget is counted in steps and no clock is read, so that the same problem always gets the same answer."""
_HOSTS_THAT_DOUBLE_A_STEP = 8_000
_PATIENCE = 5
"""Rounds without a gain before the search gives up, for each pair of sets."""
_FORCINGS = 100
"""Tries for a required waiter that no augmenting path admits."""


def match(problem: MatchingProblem, seconds: float, start: Assignment | None = None) -> list[list[Match] | None]:
    """The cheapest assignment found in about this long. One greedy pass is made however short the time.

    `start` must be a valid assignment, and the result then costs no more than it.
    """
    layout = PackedProblem(problem)
    matching = _first_matching(problem, layout)
    budget = _steps(layout, seconds)
    if start is not None:
        _adopt(matching, start)
    _construct(matching, budget)
    if len(layout.gangs) > 1 and matching.steps < budget:
        rival = one_by_one(layout)
        matching.steps = rival.steps = matching.steps + rival.steps
        matching = min(matching, rival, key=lambda each: each.cost)
    if len(layout.gangs) > 1 or len(matching.started) < len(layout.gangs) or matching.used.bit_count() > 1:
        constructed, waiting = matching.cost, len(layout.gangs) - len(matching.started)
        Improver(matching, budget - 3 * waiting).run(_PATIENCE * (len(layout.gangs) + 2) ** 2)
        if matching.cost < constructed:
            # The search offers freed room only to some, and nobody who fits may be left waiting.
            for gang in sorted(layout.gangs, key=_turn):
                if gang not in matching.started:
                    admit(matching, gang)
    return matching.assignment(len(problem.waiters))


def place_all(problem: MatchingProblem, seconds: float, start: Assignment | None = None) -> list[list[Match]] | None:
    """Matches for every waiter at once, or None if none were found, which is no proof. It spends no time on the fit."""
    problem = replace(problem, waiters=[replace(waiter, required=True) for waiter in problem.waiters])
    layout = PackedProblem(problem)
    if len(layout.gangs) < len(problem.waiters):
        return None
    matching, budget = _first_matching(problem, layout), _steps(layout, seconds)
    if start is not None:
        _adopt(matching, start)
    for gang in layout.gangs:
        if gang not in matching.started and not admit(matching, gang) and not _insist(matching, gang, budget):
            return None
    return [matches or [] for matches in matching.assignment(len(problem.waiters))]


def one_by_one(layout: PackedProblem) -> Matching:
    """In the queue's order, each set on the hosts that are cheapest for it."""
    matching = Matching(layout)
    for gang in layout.gangs:
        admit(matching, gang)
    return matching


def _steps(layout: PackedProblem, seconds: float) -> int:
    return int(seconds * STEPS_PER_SECOND / (1 + len(layout.rows) / _HOSTS_THAT_DOUBLE_A_STEP))


def _first_matching(problem: MatchingProblem, layout: PackedProblem) -> Matching:
    """Empty, and charged for the layout."""
    matching, hosts = Matching(layout), len(problem.free)
    matching.steps = 150 + hosts // 3 + 12 * len(problem.waiters) + layout.kinds * (12 + hosts // 150)
    return matching


def _adopt(matching: Matching, start: Assignment) -> None:
    host_at = {row: host for host, row in enumerate(matching.layout.rows)}
    for gang in matching.layout.gangs:
        if matches := start[gang.position]:
            parts = {part.member: part for part in gang.parts}
            for row, member, count in matches:
                matching.assign(parts[member], host_at[row], count)
            matching.start(gang)


def _turn(gang: Gang) -> tuple[int, float, int]:
    """Small sets first, as more of them fit."""
    return gang.tier, gang.size, -gang.value


def _construct(matching: Matching, budget: int) -> None:
    """A tier is done before the next begins, so lower priorities take only what shifting could not give to higher."""
    waiting = sorted((gang for gang in matching.layout.gangs if gang not in matching.started), key=_turn)
    to_come = len(waiting)
    for _, tier in groupby(waiting, key=lambda gang: gang.tier):
        gangs = list(tier)
        to_come -= len(gangs)
        left = [gang for gang in gangs if not admit(matching, gang)]
        spare = budget - 10 * to_come
        until = matching.steps + (spare - matching.steps) // 2
        for gang in left:
            if len(gangs) == 1:
                _insist(matching, gang, until)
            elif matching.steps < until:
                admit(matching, gang, until)
        if to_come and len(gangs) > 1:
            # One more set of this tier outweighs all that are to come, and moving sets is easiest before they do.
            left = [gang for gang in left if gang not in matching.started]
            share = (until - matching.steps) // (2 * len(left) or 1)
            for gang in left:
                _insist(matching, gang, matching.steps + share)


def _insist(matching: Matching, gang: Gang, until: int) -> bool:
    """Start a set by any rearrangement that leaves all the others started."""
    if matching.steps >= until:
        return False
    if admit(matching, gang, until):
        return True
    improver, started = Improver(matching, until, rivals=False), len(matching.started)
    for _ in range(_FORCINGS):
        if matching.steps >= until:
            break
        mark = matching.mark()
        improver.force(gang)
        if len(matching.started) > started:
            return True
        matching.undo(mark)
    return False
