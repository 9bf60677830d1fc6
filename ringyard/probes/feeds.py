"""The readings that one probe has put out, and how they are taken back."""

from collections.abc import Iterable, Mapping

from coordinator.policy.readings import Readings
from ringyard.probes.answers import Answer
from ringyard.probes.schema import Probe

_HOSTS_IN_REPORT = 1_000

Slot = tuple[str | None, str]
"""A host, or None for the site; and a reading's name."""


class Feed:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._out: dict[Slot, None] = {}
        """All that may stand. A slot is noted before it is reported, and dropped once it is withdrawn."""
        self._swept = False
        """Whether the hosts are clear of what an earlier coordinator reported."""

    async def report(self, probe: Probe, answer: Answer) -> int:
        """Withdraws all that is not in this answer. Returns how many hosts of an answer by host exist."""
        hosts: Iterable[str | None] = answer if isinstance(answer, dict) else [probe.host]
        slots = dict.fromkeys((host, probe.reading) for host in hosts)
        await self._take_back([slot for slot in self._out if slot not in slots], probe.ttl)
        self._out |= slots
        if isinstance(answer, dict):
            values = {host: {probe.reading: value} for host, value in answer.items()}
            return len(values) - await self._report_hosts(values, probe.ttl)
        await self._readings.report(probe.host, {probe.reading: answer}, probe.ttl)
        return 1

    async def withdraw(self, probe: Probe, everywhere: bool = True) -> None:
        """`everywhere` says that no other probe feeds this reading, so all of it is this one's."""
        if not probe.per_host:
            self._out[probe.host, probe.reading] = None  # An earlier coordinator may have reported it.
        await self._take_back(list(self._out), probe.ttl)
        if probe.per_host and everywhere and not self._swept:
            await self._readings.withdraw_everywhere(probe.reading)
            self._swept = True

    async def _take_back(self, slots: list[Slot], ttl: float) -> None:
        by_host: dict[str, dict[str, float | None]] = {}
        for host, reading in slots:
            if host is None:
                await self._readings.report(None, {reading: None}, ttl)
            else:
                by_host.setdefault(host, {})[reading] = None
        await self._report_hosts(by_host, ttl)
        for slot in slots:
            del self._out[slot]

    async def _report_hosts(self, values: Mapping[str, Mapping[str, float | None]], ttl: float) -> int:
        """Returns how many of them do not exist."""
        hosts, unknown = list(values), 0
        for start in range(0, len(hosts), _HOSTS_IN_REPORT):
            some = {host: values[host] for host in hosts[start : start + _HOSTS_IN_REPORT]}
            unknown += len(await self._readings.report_many(some, ttl))
        return unknown
