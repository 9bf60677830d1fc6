"""Device and NUMA assignment: how many instances fit inside a host, and which devices and cells each gets.

`n` instances can each have `k` distinct devices exactly when the devices can be used `k * n` times in all, none more
than `n` times. Cells are alike. So every stage decides only how often each is used, and `deal` does the rest.
"""

import numpy as np

from scheduler.model.requests import DeviceNeed
from scheduler.placement.table import Counts
from scheduler.solver.problem import Problem


def need_of(problem: Problem, member: int) -> DeviceNeed | None:
    return problem.devices.needs[member] if problem.devices else None


def span_of(problem: Problem, member: int) -> int:
    return int(problem.cells.spans[member]) if problem.cells else 0


def times(free: Counts, amount: int, most: int) -> Counts:
    """How often the amount fits."""
    return np.maximum(np.minimum(free // amount, most), 0) if amount else np.full(free.shape, most)


def deal(
    problem: Problem, member: int, hosts: Counts, counts: Counts, device_uses: Counts | None, cell_uses: Counts | None
) -> tuple[Counts | None, Counts | None]:
    """Each instance's devices and cells, from the uses of each device (hosts, D) and cell (hosts, K)."""
    need, span = need_of(problem, member), span_of(problem, member)
    if cell_uses is None or problem.cells is None:
        return (None if device_uses is None or need is None else _dealt(device_uses, counts, need.count)), None
    cells = _dealt(cell_uses, counts, span)
    if device_uses is None or need is None:
        return None, cells
    uses = _by_cell(device_uses, problem.cells.of_device[hosts], cell_uses.shape[1])
    of_each_use = _dealt(uses.reshape(cell_uses.size, -1), cell_uses.ravel(), need.count // span)
    return np.sort(of_each_use[_turns(counts, span)].reshape(len(cells), -1)), cells


class DeviceAssigner:
    """Assigns devices and NUMA cells to instances, and tracks what is still free on them."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        nothing = np.zeros((0, 0), np.int64)
        self._shares = problem.devices.shares.copy() if problem.devices else nothing
        self._memory = problem.devices.memory.copy() if problem.devices else nothing
        self._cells = problem.cells.free.copy() if problem.cells else nothing

    def room(self, member: int, hosts: Counts) -> Counts:
        need, span = need_of(self._problem, member), span_of(self._problem, member)
        if span:
            return _most_sets(self._cell_room(member, hosts), span)
        if need:
            return _most_sets(self._device_room(member, need, hosts), need.count)
        return np.full(len(hosts), self._problem.counts[member])

    def take(self, member: int, hosts: Counts, counts: Counts) -> tuple[Counts | None, Counts | None]:
        """Each instance's devices and cells, on hosts that have the room."""
        problem = self._problem
        need, span = need_of(problem, member), span_of(problem, member)
        sign = 1 if problem.strategy == "pack" else -1
        cell_uses = device_uses = None
        if span and problem.cells:
            free = sign * self._cells[hosts]
            room = self._cell_room(member, hosts)
            cell_uses = self._uses(room, np.lexsort((free[..., 1], free[..., 0])), counts, span)
            self._cells[hosts] -= cell_uses[..., None] * problem.cells.parts[member]
        if need:
            order = np.lexsort((sign * self._memory[hosts], sign * self._shares[hosts]))
            room = self._device_room(member, need, hosts)
            if cell_uses is None or problem.cells is None:
                device_uses = self._uses(room, order, counts, need.count)
            else:
                cells = cell_uses.shape[1]
                room = _by_cell(room, problem.cells.of_device[hosts], cells).reshape(cell_uses.size, -1)
                uses = self._uses(room, np.repeat(order, cells, axis=0), cell_uses.ravel(), need.count // span)
                device_uses = uses.reshape(len(hosts), cells, -1).sum(axis=1)
            self._shares[hosts] -= device_uses * need.share
            self._memory[hosts] -= device_uses * need.memory
        return deal(problem, member, hosts, counts, device_uses, cell_uses)

    def _device_room(self, member: int, need: DeviceNeed, hosts: Counts) -> Counts:
        most = int(self._problem.counts[member])
        return np.minimum(times(self._shares[hosts], need.share, most), times(self._memory[hosts], need.memory, most))

    def _cell_room(self, member: int, hosts: Counts) -> Counts:
        cells, most = self._problem.cells, int(self._problem.counts[member])
        assert cells
        free, (cpu, memory) = self._cells[hosts], cells.parts[member].tolist()
        room = np.minimum(times(free[..., 0], cpu, most), times(free[..., 1], memory, most))
        ceiling = cells.ceiling[hosts]
        room *= (ceiling[..., 0] >= cpu) & (ceiling[..., 1] >= memory)
        if need := need_of(self._problem, member):
            devices = _by_cell(self._device_room(member, need, hosts), cells.of_device[hosts], room.shape[1])
            room = np.minimum(room, _most_sets(devices, need.count // int(cells.spans[member])))
        return room

    def _uses(self, room: Counts, order: Counts, counts: Counts, each: int) -> Counts:
        """Share out `each` uses per instance along each row: `pack` fills in order, `spread` goes round."""
        rows = np.arange(len(room))[:, None]
        room = np.minimum(room[rows, order], counts[:, None])
        wanted = counts[:, None] * each
        level = np.zeros_like(room)
        if self._problem.strategy == "spread":
            low, high = np.zeros_like(wanted), counts[:, None]
            while (low < high).any():
                middle = (low + high + 1) // 2
                fits = np.minimum(room, middle).sum(axis=1, keepdims=True) <= wanted
                low, high = np.where(fits, middle, low), np.where(fits, high, middle - 1)
            level = np.minimum(room, low)
            room, wanted = np.minimum(room - level, 1), wanted - level.sum(axis=1, keepdims=True)
        uses = np.empty_like(room)
        uses[rows, order] = level + np.minimum(np.maximum(wanted - (np.cumsum(room, axis=1) - room), 0), room)
        return uses


def _by_cell(amounts: Counts, of_device: Counts, cells: int) -> Counts:
    """(hosts, K, D), with 0 for the devices of other cells."""
    split: Counts = amounts[:, None, :] * (of_device[:, None, :] == np.arange(cells)[:, None])
    return split


def _most_sets(room: Counts, size: int) -> Counts:
    """How many sets of `size` distinct entries the last axis gives: the j largest serve each set only once."""
    if size > room.shape[-1]:
        return np.zeros(room.shape[:-1], np.int64)
    most: Counts = (np.cumsum(np.sort(room), axis=-1)[..., -size:] // np.arange(1, size + 1)).min(axis=-1)
    return most


def _turns(counts: Counts, each: int) -> Counts:
    """Which of the uses, listed row by row, each instance gets when a row's are dealt round like cards."""
    before = np.repeat(np.cumsum(counts) - counts, counts)
    first = before * (each - 1) + np.arange(len(before))
    turns: Counts = first[:, None] + np.repeat(counts, counts)[:, None] * np.arange(each)
    return turns


def _dealt(uses: Counts, counts: Counts, each: int) -> Counts:
    return np.repeat(np.arange(uses.size) % uses.shape[1], uses.ravel())[_turns(counts, each)]
