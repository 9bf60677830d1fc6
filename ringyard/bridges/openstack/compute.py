"""Which compute nodes are down. Only Nova's API knows: Placement keeps their providers as they were."""

import asyncio

import msgspec
from keystoneauth1 import exceptions
from keystoneauth1.adapter import Adapter

from ringyard.bridges.running import BridgeFailures, PlatformError

_HEADERS = {"OpenStack-API-Version": "compute 2.53"}
"""The first in which a hypervisor's id is the UUID of its provider."""
_TIMEOUT_SECONDS = 30


class _Hypervisor(msgspec.Struct):
    id: str
    state: str


class _Page(msgspec.Struct):
    hypervisors: list[_Hypervisor]
    hypervisors_links: list[object] = []


class ComputeNodes:
    """A polled copy of the state of Nova's hypervisors. While Nova does not answer, the last one stands."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._failures = adapter, BridgeFailures("Nova")
        self.down: frozenset[str] = frozenset()
        """The UUIDs of their root providers."""

    async def poll(self) -> None:
        try:
            self.down = await asyncio.to_thread(self._read)
        except exceptions.EndpointNotFound:  # Placement also runs without Nova.
            self.down = frozenset()
        except (exceptions.AuthPluginException, exceptions.Unauthorized):
            pass  # Placement's calls use the same credential, and report this.
        except (exceptions.ClientException, msgspec.DecodeError) as error:
            cause = " ".join(str(error).split())
            self._failures.failed("hypervisors", PlatformError(f"cannot ask Nova which nodes are down: {cause}"))
        else:
            self._failures.passed("hypervisors")

    def _read(self) -> frozenset[str]:
        found: list[_Hypervisor] = []
        while True:
            path = f"/os-hypervisors?marker={found[-1].id}" if found else "/os-hypervisors"
            reply = self._adapter.get(path, headers=dict(_HEADERS), timeout=_TIMEOUT_SECONDS)
            page = msgspec.json.decode(reply.content, type=_Page)
            found += page.hypervisors
            if not (page.hypervisors and page.hypervisors_links):
                return frozenset(each.id for each in found if each.state == "down")
