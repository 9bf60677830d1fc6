"""One host's devices and cells for CP-SAT: how often each member uses each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from coordinator.solver.interiors import need_of, span_of
from coordinator.solver.problem import Cells, Devices, Problem
from coordinator.solver.sat import Sat, Variable, total
from scheduler.requests import DeviceNeed
from scheduler.table import Counts

_Counter = tuple[Variable, int]
"""A variable and its upper bound."""


class HostInterior:
    def __init__(self, sat: Sat, problem: Problem, host: int, placed: Mapping[int, _Counter]) -> None:
        self._sat = sat
        self._problem = problem
        self._placed = placed
        self._in_cells: dict[int, dict[int, _Counter]] = {}
        self._on_devices: list[tuple[Sequence[int], dict[int, _Counter]]] = []
        """Devices counted as one, with each member's uses of them."""
        if problem.cells:
            self._add_cells(problem.cells, host)
        needs = {member: need for member in placed if (need := need_of(problem, member))}
        if problem.devices and needs:
            self._add_devices(problem.devices, host, needs)

    def uses(self) -> tuple[dict[int, Counts], dict[int, Counts]]:
        """By member, the uses of each device and of each cell in the solution."""
        devices, cells = self._problem.devices, self._problem.cells
        of_devices: dict[int, Counts] = defaultdict(lambda: np.zeros(devices.shares.shape[1] if devices else 0, int))
        of_cells: dict[int, Counts] = defaultdict(lambda: np.zeros(cells.free.shape[1] if cells else 0, int))
        for group, by_member in self._on_devices:
            turn = 0
            for member, (variable, _) in by_member.items():
                for _ in range(self._sat.value(variable)):
                    of_devices[member][group[turn % len(group)]] += 1
                    turn += 1
        for member, by_cell in self._in_cells.items():
            for cell, (variable, _) in by_cell.items():
                of_cells[member][cell] = self._sat.value(variable)
        return of_devices, of_cells

    def _add_cells(self, cells: Cells, host: int) -> None:
        sat = self._sat
        for member, (instances, most) in self._placed.items():
            if span := span_of(self._problem, member):
                usable = np.flatnonzero((cells.ceiling[host] >= cells.parts[member]).all(axis=1)).tolist()
                uses = self._in_cells[member] = {cell: (sat.count(most), most) for cell in usable}
                sat.model.add(total(variable for variable, _ in uses.values()) == span * instances)
                for variable, _ in uses.values() if span > 1 else ():
                    sat.model.add(variable <= instances)
        for (cell, part), free in np.ndenumerate(cells.free[host]):
            users = ((member, uses[cell]) for member, uses in self._in_cells.items() if cell in uses)
            sat.within([(int(cells.parts[member, part]), *counter) for member, counter in users], int(free))

    def _add_devices(self, devices: Devices, host: int, needs: Mapping[int, DeviceNeed]) -> None:
        shares, memory = devices.shares[host].tolist(), devices.memory[host].tolist()
        cells = self._problem.cells
        homes = cells.of_device[host].tolist() if cells and needs.keys() & self._in_cells else [0] * len(shares)
        alike = defaultdict(list)
        for device, kind in enumerate(zip(shares, memory, homes, strict=True)):
            alike[kind].append(device)
        taken: dict[tuple[int, int | None], list[Variable]] = defaultdict(list)
        for (share, free_memory, home), group in alike.items():
            fitting = {
                member: need
                for member, need in needs.items()
                if need.share <= share
                and need.memory <= max(free_memory, 0)
                and (member not in self._in_cells or home in self._in_cells[member])
            }
            for by_member in self._add_alike(group, fitting, share, free_memory) if fitting else ():
                for member, (variable, _) in by_member.items():
                    taken[member, home if member in self._in_cells else None].append(variable)
        for member in needs:
            for cell in self._in_cells.get(member, (None,)):
                instances, each = self._takers(member, cell)
                self._sat.model.add(total(taken[member, cell]) == each * instances)
        for as_one, by_member in self._on_devices:
            for member, (variable, _) in by_member.items():
                instances, each = self._takers(member, homes[as_one[0]])
                if each > len(as_one):
                    self._sat.model.add(variable <= len(as_one) * instances)

    def _takers(self, member: int, cell: int | None) -> tuple[Variable, int]:
        """The instances that take devices in a cell, or anywhere if the member has no span, and how many each."""
        need = need_of(self._problem, member)
        assert need
        if cell is None or member not in self._in_cells:
            return self._placed[member][0], need.count
        return self._in_cells[member][cell][0], need.count // span_of(self._problem, member)

    def _add_alike(
        self, group: Sequence[int], needs: Mapping[int, DeviceNeed], share: int, memory: int
    ) -> list[dict[int, _Counter]]:
        """Devices that hold the same number of uses, whoever's they are, are counted as one. Others are ordered."""
        sat = self._sat
        holds = {
            member: min(share // need.share, memory // need.memory if need.memory else share)
            for member, need in needs.items()
        }
        pieces = {(need.share, need.memory) for need in needs.values()}
        if len(pieces) == 1 or all(2 * piece > share for piece, _ in pieces):
            most = len(group) * max(holds.values())
            uses = {member: (sat.count(most), most) for member in needs}
            sat.within([(1, *counter) for counter in uses.values()], most)
            self._on_devices.append((group, uses))
            return [uses]
        each_device = [{member: (sat.count(most), most) for member, most in holds.items()} for _ in group]
        for device, uses in zip(group, each_device, strict=True):
            sat.within([(needs[member].share, *counter) for member, counter in uses.items()], share)
            sat.within([(needs[member].memory, *counter) for member, counter in uses.items()], memory)
            self._on_devices.append(([device], uses))
        largest = max(needs, key=lambda member: needs[member].share)
        for uses, following in pairwise(each_device):
            sat.model.add(uses[largest][0] >= following[largest][0])
        return each_device
