"""Starting one set: on free room, or by shifting instances of others along an augmenting path."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from coordinator.queue.matching.board import Board
from coordinator.queue.matching.layout import EVERYWHERE, Gang, Hosts, Part, each, lowest

_USED_HOSTS_COMPARED = 4
_LABS_COMPARED = 3

Shift = tuple[Part, int, "Shift | None"]
"""An instance, the host that it leaves (-1 for none), and the shift that then takes its place."""


def admit(board: Board, gang: Gang, shift_until: int = 0, within: Hosts = EVERYWHERE) -> bool:
    """Start the set, or change nothing. Others are shifted for it while the board's steps are below `shift_until`."""
    board.steps += 1
    shifting = board.steps < shift_until
    if not shifting and not all(board.open_to(part, within) for part in gang.parts):
        return False
    if gang.labs is None:
        seated = _seat_all(board, gang, within, shift_until)
    else:
        seated = _seat_in_one_lab(board, gang, within, shift_until)
        seated = seated or (gang.soft_lab and _seat_across_labs(board, gang, within, shift_until))
    if seated:
        board.start(gang)
    return seated


def seat_freely(board: Board, part: Part, count: int, within: Hosts) -> int:
    """Seat instances on free room, each where it adds least to the cost. Returns how many are left."""
    layout, hosts = board.layout, board.open_to(part, within)
    while count and hosts:
        board.steps += 2
        best, best_cost, compared = -1, 0, 0
        for host in each(hosts & board.used):
            if not board.takes(part, host):
                hosts ^= 1 << host
                continue
            if best < 0 or layout.scarcity[host] < best_cost:
                best, best_cost = host, layout.scarcity[host]
            if (compared := compared + 1) == _USED_HOSTS_COMPARED:
                break
        if unused := hosts & ~board.used:
            host = lowest(unused)
            if best < 0 or layout.opening[host] + layout.scarcity[host] < best_cost:
                best = host
        if best < 0:
            break
        taken = board.takes(part, best, count)
        board.seat(part, best, taken)
        count -= taken
        hosts ^= 1 << best
    return count


def seat_by_shifting(board: Board, part: Part, within: Hosts, until: int, allowed: Hosts = EVERYWHERE) -> bool:
    """Seat one instance in the place of another, which takes a third's, and so on until one finds free room.

    The search is breadth first and enters a host once, so the shifts of a path cannot disturb each other. Where each
    instance fills one slot of a host and no set is bound to a lab, it finds a path whenever there is one.
    """
    guards, unseen = board.layout.guards, allowed
    shifts = deque[Shift]([(part, -1, None)])
    queued = {part}
    while shifts and board.steps < until:
        mover, _, _ = shift = shifts.popleft()
        gang = mover.gang
        hosts = mover.hosts & unseen & (within if gang is part.gang else board.within(gang))
        board.steps += 2
        for host in each(board.open_to(mover, hosts)):
            if board.takes(mover, host):
                _carry_out(board, shift, host)
                return True
        for host in each(hosts):
            board.steps += 2
            short = board.room(host) - mover.demand
            if board.slots_left(mover, host) <= 0:
                continue
            only_its_own = gang.apart and board.hosts_of[gang] >> host & 1
            for resident in board.residents[host]:
                if resident in queued or (only_its_own and resident.gang is not gang):
                    continue
                if (short + resident.demand) & guards == guards:
                    queued.add(resident)
                    shifts.append((resident, host, shift))
                    unseen &= ~(1 << host)
    return False


def _carry_out(board: Board, shift: Shift | None, target: int) -> None:
    while shift:
        part, source, shift = shift
        if source >= 0:
            board.seat(part, source, -1)
        board.seat(part, target, 1)
        target = source


def _seat_all(board: Board, gang: Gang, within: Hosts, shift_until: int) -> bool:
    mark = board.mark()
    for part in gang.parts:
        for _ in range(seat_freely(board, part, part.count, within)):
            if board.steps >= shift_until or not seat_by_shifting(board, part, within, shift_until):
                board.undo(mark)
                return False
    return True


def _promising_labs(board: Board, gang: Gang, within: Hosts, shifting: bool) -> Iterator[Hosts]:
    assert gang.labs
    hosts = [part.hosts & within if shifting else board.open_to(part, within) for part in gang.parts]
    fewest = [part.count if gang.apart else 1 for part in gang.parts]
    for lab in gang.labs.among(hosts[0]):
        board.steps += 2
        if all((some & lab).bit_count() >= least for some, least in zip(hosts, fewest, strict=True)):
            yield lab & within


def _seat_in_one_lab(board: Board, gang: Gang, within: Hosts, shift_until: int) -> bool:
    mark = board.mark()

    def trials() -> Iterator[tuple[int, list[tuple[Part, int, int]]]]:
        for lab in _promising_labs(board, gang, within, board.steps < shift_until):
            if _seat_all(board, gang, lab, shift_until):
                trial = board.cost, board.seated_since(mark)
                board.undo(mark)
                yield trial

    if not (found := list(islice(trials(), _LABS_COMPARED))):
        return False
    for part, host, count in min(found, key=lambda trial: trial[0])[1]:
        board.seat(part, host, count)
    return True


def _seat_across_labs(board: Board, gang: Gang, within: Hosts, shift_until: int) -> bool:
    """In few labs: those with most hosts to offer, and twice as many after each failure."""
    assert gang.labs
    offered = 0
    for part in gang.parts:
        offered |= board.open_to(part, within)
    labs = sorted(gang.labs.among(gang.reach & within), key=lambda lab: -(lab & offered).bit_count())
    board.steps += 2 * len(labs)
    count = 1
    while count < len(labs):
        count *= 2
        if _seat_all(board, gang, sum(labs[:count]) & within, shift_until if count >= len(labs) else 0):
            return True
    return False
