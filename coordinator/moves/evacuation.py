"""Plan the moves that take instances off a host."""

from collections.abc import Sequence
from itertools import groupby

from coordinator.moves.board import Board, OutOfBudget
from coordinator.moves.instances import Instance, held_seats, seats
from coordinator.moves.part import with_companions
from coordinator.moves.plans import MovePlan, Stuck
from scheduler.errors import Refusal, Undecided
from scheduler.hosts import DRAINING
from scheduler.labels import Mask
from scheduler.requests import RequestRecord

_DRAIN_ORDERS = 4


async def relocate(board: Board, key: str, moving: Sequence[Instance], allowed: Mask) -> Refusal | None:
    """Move as many of these as can be: all in one step; or with those tied to them; or a few at a time, which needs
    less spare room in pools. Returns why some stay."""
    refusal = await board.try_move(key, moving, allowed)
    if refusal is None:
        return None
    companions = with_companions(board.record(key), moving)
    if len(companions) > len(moving) and await board.try_move(key, companions, allowed) is None:
        return None
    if len(moving) <= 1:
        return refusal
    last = None
    for _, same_member in groupby(moving, key=lambda instance: instance[0]):
        waiting = list(same_member)
        size = min(len(waiting), len(moving) - 1)
        while waiting and size:
            if refusal := await board.try_move(key, waiting[:size], allowed):
                size //= 2
            else:
                del waiting[:size]
        last = refusal if waiting else last
    return last


async def evacuate(board: Board, host: str, allowed: Mask, orders: int) -> dict[str, Refusal]:
    """Why requests stay, by key. The largest go first; in each further order, those that found no room before."""
    keys = [record.spec.key for record in sorted(board.on_host(host), key=lambda each: -_largest(board, each, host))]
    start = board.mark()
    best: tuple[int, list[str]] | None = None
    for _ in range(orders):
        stuck = await _in_order(board, host, keys, allowed)
        left, tried = board.table.hosts[host].usage.instances, keys
        keys = [*stuck, *(key for key in keys if key not in stuck)]
        if best is None or left < best[0]:
            best = left, tried
        if keys == tried or orders == 1:
            if left == best[0]:
                return stuck
            break
        board.rewind(start)
    assert best
    board.rewind(start)
    return await _in_order(board, host, best[1], allowed)


async def plan_drain(board: Board, host: str) -> MovePlan:
    board.assume_state(host, DRAINING)
    for record in board.on_host(host):
        places = seats(record.grants)
        if any(places[move.member, move.index].host == host for move in record.moves):
            board.assume_confirmed(record.spec.key)
    stuck, cut_short = {}, False
    try:
        stuck = await evacuate(board, host, board.table.present, _DRAIN_ORDERS)
    except OutOfBudget:
        cut_short = True
    late = Undecided("the time for planning ran out; plan again after these steps")
    staying = [stuck_on(record, host, stuck.get(record.spec.key, late)) for record in board.on_host(host)]
    return MovePlan(board.steps(), staying, [] if staying else [host], cut_short)


def instances_on(record: RequestRecord, hosts: Sequence[str]) -> list[Instance]:
    named = frozenset(hosts)
    return sorted(instance for instance, seat in held_seats(record).items() if seat.host in named)


async def _in_order(board: Board, host: str, keys: Sequence[str], allowed: Mask) -> dict[str, Refusal]:
    stuck = {}
    for key in keys:
        if refusal := await relocate(board, key, instances_on(board.record(key), [host]), allowed):
            stuck[key] = refusal
    return stuck


def _largest(board: Board, record: RequestRecord, host: str) -> float:
    members = [record.spec.members[grant.member] for grant in record.debits if grant.host == host]
    return max((board.size(member.resources, host) for member in members), default=0.0)


def stuck_on(record: RequestRecord, host: str, refusal: Refusal) -> Stuck:
    instances = sum(grant.count for grant in record.debits if grant.host == host)
    reasons = refusal.facts.get("reasons", {})
    return Stuck(record.spec.tenant, record.spec.id, host, instances, refusal.code, refusal.detail, reasons)
