"""Device and NUMA assignment within one host: which devices and cells each instance gets."""

from scheduler.model import limits
from scheduler.model.amounts import WHOLE
from scheduler.model.hosts import Host
from scheduler.model.requests import DeviceNeed, Grant, Member, RequestSpec


def grant_on(host: Host, spec: RequestSpec, index: int, count: int, share: int = 0) -> Grant:
    """Assign devices and cells to `count` instances of a member, on a host that is known to have room.

    `share` is the free share of the device that the first should take, if that one will do.
    """
    member = spec.members[index]
    need = member.device_need
    if need is None and not member.cells:
        return Grant(host.name, index, count)
    if (
        count == 1
        and need
        and not (member.cells or need.memory or host.usage.device_memory or spec.strategy == "spread")
    ):
        return Grant(host.name, index, 1, (_tightest_devices(host, need, share),))
    room = _Room(host, member, need, roomiest=spec.strategy == "spread")
    assigned = [room.take(0 if number else share) for number in range(count)]
    devices = tuple(numbers for numbers, _ in assigned) if need else ()
    return Grant(host.name, index, count, devices, tuple(cells for _, cells in assigned) if member.cells else ())


def free_shares(host: Host, devices: int) -> list[int]:
    taken = host.usage.device_shares[:devices]
    unused = [WHOLE - share if share < WHOLE else 0 for share in taken] + [WHOLE] * (devices - len(taken))
    return host.record.in_service(unused)


def _tightest_devices(host: Host, need: DeviceNeed, share: int) -> tuple[int, ...]:
    """The common case, in a fraction of the time that `_Room` takes."""
    shares = free_shares(host, host.record.spec.devices)
    if need.count == 1 and share >= need.share and share in shares:
        return (shares.index(share),)
    fitting = [number for number, free in enumerate(shares) if free >= need.share]
    return tuple(sorted(sorted(fitting, key=shares.__getitem__)[: need.count]))


class _Room:
    """What is free on one host's devices and in its cells."""

    def __init__(self, host: Host, member: Member, need: DeviceNeed | None, *, roomiest: bool) -> None:
        self._member, self._need, self._roomiest = member, need, roomiest
        self._shares, self._memory = host.free_devices()
        if member.cells:
            self._device_cells = host.spec.device_cells
            parts = member.cell_part
            self._cell_slots = [
                min((left // part for left, part in zip(free, parts, strict=True) if part), default=limits.INSTANCES)
                * all(part <= most for part, most in zip(parts, cell.ceiling, strict=True))
                for cell, free in zip(host.spec.cell_limits, host.free_cells(), strict=True)
            ]

    def take(self, share: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        span = self._member.cells
        if not span:
            return self._take_devices(range(len(self._shares)), 1, share), ()
        slots = {cell: self._slots_in(cell) for cell in range(len(self._cell_slots))}
        # Spanning the roomiest cells is what lets the most instances follow.
        order = sorted(
            (cell for cell in slots if slots[cell]), key=slots.__getitem__, reverse=self._roomiest or span > 1
        )
        cells = tuple(sorted(order[:span]))
        for cell in cells:
            self._cell_slots[cell] -= 1
        taken = (self._take_devices(self._devices_in(cell), span, share) for cell in cells)
        return tuple(number for numbers in taken for number in numbers), cells

    def _devices_in(self, cell: int) -> list[int]:
        return [number for number, home in enumerate(self._device_cells) if home == cell]

    def _slots_in(self, cell: int) -> int:
        if self._need is None:
            return self._cell_slots[cell]
        on_devices = sum(map(self._slots_on, self._devices_in(cell)))
        return min(self._cell_slots[cell], on_devices * self._member.cells // self._need.count)

    def _slots_on(self, number: int) -> int:
        assert self._need
        by_share = self._shares[number] // self._need.share
        return min(by_share, self._memory[number] // self._need.memory) if self._need.memory else by_share

    def _take_devices(self, among: range | list[int], parts: int, share: int) -> tuple[int, ...]:
        if self._need is None:
            return ()
        fitting = [number for number in among if self._slots_on(number)]
        fitting.sort(key=lambda number: (self._shares[number], self._memory[number]), reverse=self._roomiest)
        if share:
            fitting.sort(key=lambda number: self._shares[number] != share)
        taken = tuple(sorted(fitting[: self._need.count // parts]))
        for number in taken:
            self._shares[number] -= self._need.share
            self._memory[number] -= self._need.memory
        return taken
