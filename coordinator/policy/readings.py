"""Readings, for whoever reports or reads them on any replica."""

from collections.abc import Mapping, Sequence

from coordinator.context import Context
from coordinator.policy.host_readings import OwnedReadings
from coordinator.policy.site import Site
from scheduler.errors import NotFound
from scheduler.policy.readings import Value, check_values


class Readings:
    def __init__(self, context: Context, hosts: OwnedReadings, site: Site) -> None:
        self._context = context
        self._hosts = hosts
        self._site = site

    async def report(self, host: str | None, values: Mapping[str, object], ttl_seconds: float) -> None:
        """Merge readings of a host, or of the site. A value of None withdraws one."""
        if host is None:
            await self._site.report(check_values(values), ttl_seconds)
        elif not await self._hosts.report_one(host, check_values(values), ttl_seconds):
            raise NotFound(f"there is no host {host}")

    async def report_many(self, values: Mapping[str, Mapping[str, object]], ttl_seconds: float) -> list[str]:
        """By host. Returns the hosts that do not exist."""
        return await self._hosts.report({host: check_values(each) for host, each in values.items()}, ttl_seconds)

    async def withdraw_everywhere(self, name: str) -> None:
        """Take one reading from every host."""
        await self._hosts.withdraw(name)

    async def of_hosts(self, hosts: Sequence[str]) -> dict[str, dict[str, Value]]:
        """Hosts that do not exist are left out."""
        return await self._hosts.read(hosts)

    async def of_site(self) -> dict[str, Value]:
        await self._context.persist(self._site.catch_up)
        return dict(self._site.values())
