"""A platform's machines as hosts, and their sync into Ringyard."""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from ringyard import ApiError, AsyncClient, RingyardError
from ringyard.bridges.running import log

Amounts = dict[str, int | Decimal]

PLATFORM = "ringyard/platform"
CLUSTER = "ringyard/cluster"
"""Tells two clusters or clouds apart whose bridges were given one name."""
CORDONED = "ringyard/cordoned"
"""Marks a cordon as the bridge's own, so that it never lifts an admin's."""

_LONGEST_MACHINE_NAME = 180
_MACHINE_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._:-]{{0,{_LONGEST_MACHINE_NAME}}}")
_PLATFORM_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,252}")
_SIZES = ("memory", "disk")


@dataclass(frozen=True, slots=True)
class Description:
    resources: Amounts
    labels: dict[str, str]
    reserved: Amounts = field(default_factory=dict)
    overcommit: Amounts = field(default_factory=dict)

    def document(self, name: str) -> dict[str, Any]:
        amounts = {"resources": spelled(self.resources), "reserved": spelled(self.reserved)}
        return {"name": name, **amounts, "overcommit": self.overcommit, "labels": self.labels}


def check_platform(name: str) -> str:
    if not _PLATFORM_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a platform; use 1 to 63 of A-Z a-z 0-9 . _ -")
    return name


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def host_name(machine: str, platform: str) -> str:
    """The suffix keeps a bridge from ever overwriting a host that is not its own."""
    if not _MACHINE_NAME.fullmatch(machine):
        readable = re.sub(r"[^A-Za-z0-9]+", "-", machine)[: _LONGEST_MACHINE_NAME - 20].strip("-")
        machine = f"{readable}-{digest(machine)}".lstrip("-")
    return f"{machine}@{platform}"


def is_on(host: str, platform: str) -> bool:
    return host.endswith(f"@{platform}")


def spelled(amounts: Mapping[str, int | Decimal]) -> dict[str, int | Decimal | str]:
    """Sizes get their unit, since the API takes a small bare number for a slip."""
    return {name: f"{amount}B" if name in _SIZES else amount for name, amount in amounts.items()}


def add(total: Amounts, more: Mapping[str, int | Decimal], sign: int = 1) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + sign * amount


def excess(amounts: Mapping[str, int | Decimal], cover: Mapping[str, int | Decimal]) -> Amounts:
    return {name: amount - cover.get(name, 0) for name, amount in amounts.items() if amount > cover.get(name, 0)}


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


_FAULTS_OF_ONE_HOST = ("invalid", "too_large", "in_use")


class HostSync:
    """Keeps a platform's hosts in Ringyard as the bridge describes them, and writes only what differs."""

    def __init__(self, client: AsyncClient, platform: str) -> None:
        self._client, self._platform = client, platform
        self.stored: dict[str, Description] = {}
        self._own: Collection[str] = ()
        self._states: dict[str, str] = {}
        self._refused: dict[str, Description] = {}

    async def load(self, own: Collection[str]) -> None:
        """`own` are the ids of the bridge's cluster or cloud. Raises if another has hosts under this name."""
        self._own = own
        hosts = [host async for host in self._client.list_hosts() if is_on(host.name, self._platform)]
        for host in hosts:
            if CLUSTER in host.labels and host.labels[CLUSTER] not in own:
                remedy = "give this bridge another --name, or delete the other's hosts"
                raise RingyardError(f"the host {host.name} mirrors a machine of another cluster or cloud: {remedy}")
        self.stored = {
            host.name: Description(host.resources, host.labels, host.reserved, host.overcommit) for host in hosts
        }
        self._states = {host.name: host.state for host in hosts}

    async def write(self, wanted: Mapping[str, Description | None]) -> None:
        """None removes a host. One that still has instances is cordoned instead, until a later call can."""
        described = {name: description for name, description in wanted.items() if description}
        if not self.stored and any(self._is_news(*each) for each in described.items()):
            await self.load(self._own)  # Another bridge may have taken the name while it was unused.
        for name in sorted(wanted.keys() - described.keys()):
            if name in self.stored and not await self._delete(name):
                described[name] = replace(self.stored[name], labels=self.stored[name].labels | {CORDONED: "true"})

        # The label is set before the cordon and outlasts it, so a crash in between leaves no cordon behind.
        for name, description in described.items():
            was_marked = name in self.stored and CORDONED in self.stored[name].labels
            if was_marked and CORDONED not in description.labels and self._states.get(name) == "cordoned":
                await self._client.uncordon(name)
                self._states[name] = "ready"
        await self._put({name: new for name, new in described.items() if self._is_news(name, new)})
        for name, description in described.items():
            if CORDONED in description.labels and name in self.stored and self._states.get(name, "ready") == "ready":
                await self._client.cordon(name)
                self._states[name] = "cordoned"

    async def check_role(self) -> None:
        """A lesser token may see only one tenant, and the bridge would take all other requests for released."""
        try:
            await self._client.uncordon(f"no@such@{self._platform}")  # Only an admin gets as far as `not_found`.
        except ApiError as error:
            if error.code == "forbidden":
                raise RingyardError("Ringyard does not allow the call: a bridge needs an admin's token") from None
            if error.code != "not_found":
                raise

    def _is_news(self, name: str, description: Description) -> bool:
        return description not in (self.stored.get(name), self._refused.get(name))

    async def _put(self, hosts: dict[str, Description]) -> None:
        try:
            await self._client.put_hosts(description.document(name) for name, description in hosts.items())
        except ApiError as error:
            if error.code not in _FAULTS_OF_ONE_HOST:
                raise
            if len(hosts) == 1:
                log.warning("cannot mirror %s: %s", *hosts, error.detail)
                self._refused |= hosts
                return
            items = list(hosts.items())  # One bad host must not keep the others out.
            await self._put(dict(items[::2]))
            await self._put(dict(items[1::2]))
        else:
            self.stored |= hosts

    async def _delete(self, name: str) -> bool:
        try:
            await self._client.delete_host(name)
        except ApiError as error:
            if error.code == "in_use":
                return False
            if error.code != "not_found":
                raise
        del self.stored[name]
        self._states.pop(name, None)
        return True
