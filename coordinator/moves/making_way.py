"""Move an instance that fits nowhere, by first moving smaller ones out of its way."""

from collections.abc import Sequence

from msgspec import structs

from coordinator.moves.board import Board
from coordinator.moves.evacuation import instances_on
from coordinator.moves.instances import Instance
from coordinator.moves.openings import Opening, likeliest_hosts, openings
from scheduler import fit
from scheduler.labels import Mask

_HOSTS_LOOKED_AT = 30
_OPENINGS_TRIED = 8


async def move_by_making_way(board: Board, keys: Sequence[str], host: str, allowed: Mask) -> bool:
    """Whether all instances of these requests have left the host. If not, the caller rewinds."""
    for key in keys:
        for instance in instances_on(board.record(key), [host]):
            if await board.try_move(key, [instance], allowed) and not await _make_way(board, key, instance, allowed):
                return False
    return True


async def _make_way(board: Board, key: str, instance: Instance, allowed: Mask) -> bool:
    table, start = board.table, board.mark()
    member = structs.replace(board.record(key).spec.members[instance[0]], count=1)
    found: list[Opening] = []
    for name in likeliest_hosts(table, member, allowed & fit.possible(table, member), _HOSTS_LOOKED_AT):
        await board.pause()
        found += openings(table.hosts[name], board.movable(name), member)
    for opening in sorted(found, key=lambda each: each.price)[:_OPENINGS_TRIED]:
        there = table.mask_of([opening.host])
        for leaver in opening.leavers:
            if await board.try_move(leaver.key, [leaver.instance], allowed & ~there):
                break
        else:
            if await board.try_move(key, [instance], there) is None:
                return True
        board.rewind(start)
    return False
