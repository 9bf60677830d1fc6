"""A host: what it is said to have, and what is in use on it."""

from collections.abc import Iterable

from msgspec import Struct, structs

from scheduler.model import selectors
from scheduler.model.amounts import CELL_RESOURCES, GPU, GPU_MEMORY, WHOLE, Amounts
from scheduler.model.errors import Invalid
from scheduler.model.selectors import Requirement, Selector, taints_in, tolerations

HOST_LABEL = selectors.HOST_LABEL
READY, CORDONED, DRAINING, LOST = "ready", "cordoned", "draining", "lost"
NUMA = "numa"
"""The reason for a host that has room in total, but not in its cells."""

_NO_KEY = -1


class CellLimits(Struct, frozen=True, gc=False):
    """Of cpu and memory. A cell that does not list one is bounded only by its host."""

    capacity: tuple[int, ...]
    ceiling: tuple[int, ...]


class HostSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    """A host's description: its resources, labels, devices and cells."""

    name: str
    resources: Amounts
    reserved: Amounts = {}
    overcommit: dict[str, int] = {}
    """Ratios, in thousandths."""
    labels: dict[str, str] = {}
    images: tuple[str, ...] = ()
    cells: tuple[Amounts, ...] = ()
    """Devices are numbered through the cells in order. A host that describes none is one cell."""

    @property
    def ceiling(self) -> Amounts:
        """The most that one instance may get."""
        if not self.reserved:
            return self.resources
        return {name: amount - self.reserved.get(name, 0) for name, amount in self.resources.items()}

    @property
    def capacity(self) -> Amounts:
        if not self.overcommit:
            return self.ceiling
        capacity = {name: self.overcommitted(name, amount) for name, amount in self.ceiling.items()}
        if GPU in capacity:
            capacity[GPU] -= capacity[GPU] % WHOLE
        return capacity

    @property
    def devices(self) -> int:
        return self.capacity.get(GPU, 0) // WHOLE

    @property
    def device_memory(self) -> int:
        """What each device can give in all. A reserved device keeps its part."""
        devices = max(self.devices, self.resources.get(GPU, 0) // WHOLE)
        return self.capacity.get(GPU_MEMORY, 0) // devices if devices else 0

    @property
    def device_ceiling(self) -> int:
        """The most memory that one instance may get from one device."""
        installed = self.resources.get(GPU, 0) // WHOLE
        return min(self.device_memory, self.ceiling.get(GPU_MEMORY, 0) // installed) if installed else 0

    @property
    def cell_limits(self) -> list[CellLimits]:
        limits = []
        for cell in self.cells or ({},):
            sizes = [cell.get(resource, self.ceiling.get(resource, 0)) for resource in CELL_RESOURCES]
            capacity = tuple(map(self.overcommitted, CELL_RESOURCES, sizes))
            limits.append(CellLimits(capacity, tuple(map(min, sizes, capacity))))
        return limits

    @property
    def device_cells(self) -> list[int]:
        """Each device's cell."""
        if not self.cells:
            return [0] * self.devices
        return [index for index, cell in enumerate(self.cells) for _ in range(cell.get(GPU, 0) // WHOLE)][
            : self.devices
        ]

    def overcommitted(self, resource: str, amount: int) -> int:
        return amount * self.overcommit.get(resource, WHOLE) // WHOLE

    def label(self, key: str) -> str | None:
        return self.name if key == HOST_LABEL else self.labels.get(key)

    def matches(self, selector: Selector) -> bool:
        return not selector or all(map(self._meets, selector))

    def _meets(self, term: Requirement) -> bool:
        if term.branches:
            return any(map(self.matches, term.branches))
        value = self.label(term.key)
        if value is None and (resource := term.resource):
            return term.accepts_units(self.resources.get(resource, 0))
        return term.accepts(value)

    def untolerated(self, where: Selector) -> list[str]:
        """The labels of the taints that keep a member with this `where` away."""
        taints = taints_in(self.labels) if self.labels else []
        if not taints:
            return []
        asked = (keys for keys, here in tolerations(where, self.matches).items() if here)
        return min(([key for key in taints if key not in keys] for keys in asked), key=len)

    def takes(self, where: Selector) -> bool:
        """Whether a member with this `where` may arrive. One that is here already only has to match."""
        return self.matches(where) and not self.untolerated(where)


class Cordon(Struct, frozen=True, omit_defaults=True, gc=False):
    """Why a host or one of its GPUs was taken out of service, by whom and when."""

    reason: str = ""
    by: str = ""
    """The token's name; empty for a caller without one."""
    at: float = 0.0

    def over(self, standing: "Cordon | None") -> "Cordon":
        """The cordon to keep. A repeat, or one that gives no reason, leaves the one that stands."""
        return standing if standing and self.reason in ("", standing.reason) else self


class HostRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """The stored description."""

    spec: HostSpec
    key: int
    """Names the usage record. A host that is deleted and added again has a new key."""
    revision: int = 0
    state: str = READY
    grace: float = 0.0
    """The seconds of silence after which it is lost; 0 if it sends no heartbeats."""
    resumes: str = READY
    """The state that a lost host returns to."""
    cordon: Cordon | None = None
    """Of a host that is cordoned or draining, or will be once it is back."""
    gpu_cordons: tuple[tuple[int, Cordon], ...] = ()
    """The devices that take no new work, by number and in order."""

    @classmethod
    def placeholder(cls, name: str, labels: dict[str, str]) -> "HostRecord":
        """Stands in memory for a host whose description or usage cannot be read. It takes no work."""
        return cls(HostSpec(name, {}, labels=labels), _NO_KEY, state=CORDONED)

    @property
    def unreadable(self) -> bool:
        """Whether it is a placeholder, which is never stored."""
        return self.key == _NO_KEY

    def ordered(self, state: str, cordon: Cordon | None = None) -> "HostRecord":
        """An operator's order does not bring a lost host back, but outlasts the loss."""
        cordon = None if state == READY else cordon.over(self.cordon) if cordon else self.cordon
        if self.state == LOST:
            return structs.replace(self, resumes=state, cordon=cordon)
        return structs.replace(self, state=state, cordon=cordon)

    def with_gpus(self, numbers: Iterable[int], cordon: Cordon | None) -> "HostRecord":
        """With these devices cordoned, or for None back in service. A cordon outlasts its device's absence."""
        cordons = dict(self.gpu_cordons)
        for number in numbers:
            if number >= self.spec.devices and number not in cordons:
                has = f"its GPUs are 0 to {self.spec.devices - 1}" if self.spec.devices else "it has none"
                raise Invalid(f"gpus: host {self.spec.name} has no GPU {number}; {has}")
            if cordon:
                cordons[number] = cordon.over(cordons.get(number))
            else:
                cordons.pop(number, None)
        return structs.replace(self, gpu_cordons=tuple(sorted(cordons.items())))

    def in_service(self, by_device: list[int]) -> list[int]:
        """These amounts, with 0 for each device that is cordoned."""
        if not self.gpu_cordons:
            return by_device
        cordoned = dict(self.gpu_cordons)
        return [0 if number in cordoned else amount for number, amount in enumerate(by_device)]

    def lost(self) -> "HostRecord":
        return self if self.state == LOST else structs.replace(self, state=LOST, resumes=self.state)

    def found(self) -> "HostRecord":
        return structs.replace(self, state=self.resumes, resumes=READY) if self.state == LOST else self

    @property
    def tag(self) -> str:
        """The revision as users see it, which differs even after the host is deleted and added again."""
        return f"{self.key:x}-{self.revision}"


class Usage(Struct, frozen=True, array_like=True, gc=False):
    """The stored counters. Lists leave out trailing zeros, and maps leave out zeros."""

    revision: int = 0
    """That of the description, so that a reader can tell whether the two belong together."""
    instances: int = 0
    wide_grants: int = 0
    """Grants of requests on so many hosts that their release needs this record to stay small."""
    amounts: Amounts = {}
    device_shares: tuple[int, ...] = ()
    device_memory: tuple[int, ...] = ()
    cell_cpu: tuple[int, ...] = ()
    cell_memory: tuple[int, ...] = ()
    exclusive: int = 0
    """The instances that have the host to themselves: 0, or the only one."""

    def in_cell(self, cell: int) -> tuple[int, ...]:
        return tuple(used[cell] if cell < len(used) else 0 for used in (self.cell_cpu, self.cell_memory))


class Host(Struct, frozen=True, array_like=True, gc=False):
    record: HostRecord
    usage: Usage
    version: int
    """Of the usage record."""

    @property
    def spec(self) -> HostSpec:
        return self.record.spec

    @property
    def name(self) -> str:
        return self.record.spec.name

    def free_devices(self) -> tuple[list[int], list[int]]:
        """The share and the memory that each device can still give."""
        shares, memory = self._unused_devices()
        return self.record.in_service(shares), self.record.in_service(memory)

    def _unused_devices(self) -> tuple[list[int], list[int]]:
        spec, usage = self.spec, self.usage
        devices = spec.devices
        return _left(WHOLE, usage.device_shares, devices), _left(spec.device_memory, usage.device_memory, devices)

    @property
    def unavailable(self) -> Amounts:
        """What new work cannot have: all that is in use, and the rest of each cordoned device."""
        if not self.record.gpu_cordons:
            return self.usage.amounts
        amounts = dict(self.usage.amounts)
        for resource, unused in zip((GPU, GPU_MEMORY), self._unused_devices(), strict=True):
            amounts[resource] = amounts.get(resource, 0) + sum(unused) - sum(self.record.in_service(unused))
        return amounts

    def free_cells(self) -> list[tuple[int, ...]]:
        """The free cpu and memory of each cell."""
        return [
            tuple(max(most - used, 0) for most, used in zip(cell.capacity, self.usage.in_cell(index), strict=True))
            for index, cell in enumerate(self.spec.cell_limits)
        ]


def _left(each: int, used: tuple[int, ...], count: int) -> list[int]:
    return [max(each - amount, 0) for amount in used[:count]] + [each] * (count - len(used))
