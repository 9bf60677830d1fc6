"""The client of the Placement API, a polled cache of its providers, and the marks that the bridge keeps there."""

import asyncio
import secrets
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import msgspec
import openstack.config
from keystoneauth1 import exceptions
from keystoneauth1.adapter import Adapter
from msgspec.structs import replace

from ringyard.bridges.attachment import Memory
from ringyard.bridges.hosts import digest
from ringyard.bridges.ledger import for_each
from ringyard.bridges.openstack.providers import Allocation, Provider, ProviderInventory
from ringyard.bridges.running import PlatformError, seconds_in

MICROVERSION = "1.28"
"""The first with consumer generations."""
CONCURRENT_UPDATE = "placement.concurrent_update"
ANSWERED = "Placement answered"
"""How the message of a refusal begins."""

_TIMEOUT_SECONDS = 30
_NOT_FOUND = 404
_NOBODY = "ringyard"


class BadCloud(Exception):
    pass


class PlacementApi:
    """Calls to Placement, through keystoneauth. It blocks, so each runs in a thread."""

    def __init__(self, cloud: str | None) -> None:
        try:
            region = openstack.config.get_cloud_region(cloud=cloud, app_name="ringyard-bridge")
            self._adapter, self.compute = (
                Adapter(
                    region.get_session(),
                    service_type=service,
                    interface=region.get_interface(service),
                    region_name=region.get_region_name(service),
                    endpoint_override=region.get_endpoint(service),
                )
                for service in ("placement", "compute")
            )
        except Exception as error:  # The library lets through whatever a malformed file causes.
            source = f"the cloud {cloud}" if cloud else "clouds.yaml or the OS_ variables"
            raise BadCloud(f"cannot use {source}: {' '.join(str(error).split())}") from None

    async def list_providers(self) -> list[Provider]:
        """Without their details. Placement has no pages."""
        return msgspec.convert((await self._call("GET", "/resource_providers"))["resource_providers"], list[Provider])

    async def with_details(self, listed: Provider) -> Provider:
        """It keeps the generation that was listed, so a change in between is noticed next time."""
        path = f"/resource_providers/{listed.uuid}"
        parts = {
            part: (await self._call("GET", f"{path}/{part}"))[part] for part in ("inventories", "traits", "aggregates")
        }
        inventories = msgspec.convert(parts["inventories"], dict[str, ProviderInventory])
        traits, aggregates = tuple(parts["traits"]), tuple(parts["aggregates"])
        return await self.with_allocations(
            replace(listed, inventories=inventories, traits=traits, aggregates=aggregates)
        )

    async def with_allocations(self, provider: Provider) -> Provider:
        found = (await self._call("GET", f"/resource_providers/{provider.uuid}/allocations"))["allocations"]
        return replace(
            provider,
            allocations={consumer: each["resources"] for consumer, each in found.items()},
            consumer_generations={consumer: each["consumer_generation"] for consumer, each in found.items()},
        )

    async def write(self, allocations: Mapping[str, Allocation], generations: Mapping[str, int]) -> None:
        """In one transaction, which fails if any consumer is not at its generation. An empty allocation removes it."""
        owner = await asyncio.to_thread(self._guarded, self._owner)
        body = {
            consumer: {
                "allocations": {provider: {"resources": amounts} for provider, amounts in allocation.items()},
                "consumer_generation": generations.get(consumer),
                **owner,
            }
            for consumer, allocation in allocations.items()
        }
        await self._call("POST", "/allocations", body)

    async def list_traits(self, prefix: str) -> list[str]:
        # Placement matches with SQL's LIKE, in which an underscore stands for any character.
        listed = (await self._call("GET", f"/traits?name=startswith:{prefix}"))["traits"]
        return [trait for trait in listed if trait.startswith(prefix)]

    async def create_trait(self, name: str) -> None:
        await self._call("PUT", f"/traits/{name}")

    async def delete_trait(self, name: str) -> None:
        try:
            await self._call("DELETE", f"/traits/{name}")
        except PlatformError as error:
            if error.status != _NOT_FOUND:
                raise

    def _owner(self) -> dict[str, Any]:
        return {
            "project_id": self._adapter.get_project_id() or _NOBODY,
            "user_id": self._adapter.get_user_id() or _NOBODY,
        }

    async def _call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        return await asyncio.to_thread(self._guarded, lambda: self._exchange(method, path, body))

    def _guarded(self, call: Any) -> dict[str, Any]:
        """Keystone's statuses are not passed on, lest its 400 or 404 be taken for a refusal by Placement."""
        try:
            return dict(call())
        except exceptions.Unauthorized as error:
            raise PlatformError(f"Keystone rejected the credential: {error.message}", error.http_status) from None
        except (exceptions.ClientException, ValueError) as error:
            raise PlatformError(f"cannot reach Placement: {' '.join(str(error).split())}") from None

    def _exchange(self, method: str, path: str, body: object) -> Any:
        headers = {"OpenStack-API-Version": f"placement {MICROVERSION}", "Accept": "application/json"}
        reply = self._adapter.request(
            path, method, json=body, headers=headers, raise_exc=False, timeout=_TIMEOUT_SECONDS
        )
        if reply.status_code < 300:
            return reply.json() if reply.content else {}
        try:
            error = reply.json()["errors"][0]
            detail, code = " ".join(error["detail"].split()), error.get("code", "")
        except (ValueError, LookupError, TypeError):
            detail, code = reply.reason, ""
        verbs = {401: "rejected the credential", 403: "does not allow the call", 406: f"lacks version {MICROVERSION}"}
        verb = verbs.get(reply.status_code, f"answered {reply.status_code}")
        pause = seconds_in(reply.headers.get("Retry-After", ""))
        raise PlatformError(f"Placement {verb}: {detail}", reply.status_code, code=code, retry_after_seconds=pause)


CALLS_AT_ONCE = 4
_IN_TURN = 50
_LISTED = ("generation", "name", "root_provider_uuid")


class ProviderCache:
    """A copy of Placement's providers, kept by polling, since Placement has no watches.

    A provider's generation shows most changes, but not a deleted or moved allocation. So each poll also reads the
    allocations of the providers that have gone unread the longest.
    """

    def __init__(self, placement: PlacementApi) -> None:
        self._placement = placement
        self.providers: dict[str, Provider] = {}
        """The one read longest ago comes first."""

    async def poll(self, everything: bool = False) -> None:
        listed = {provider.uuid: provider for provider in await self._placement.list_providers()}
        self.providers = {uuid: provider for uuid, provider in self.providers.items() if uuid in listed}
        changed = {uuid: each for uuid, each in listed.items() if everything or self._differs(each)}
        in_turn = [uuid for uuid in self.providers if uuid not in changed][:_IN_TURN]
        await self._update(self._placement.with_details, changed.values())
        await self.read_allocations(in_turn)

    async def read_allocations(self, uuids: Iterable[str]) -> None:
        providers = [self.providers[uuid] for uuid in set(uuids) if uuid in self.providers]
        await self._update(self._placement.with_allocations, providers)

    def _differs(self, listed: Provider) -> bool:
        known = self.providers.get(listed.uuid)
        return not known or any(getattr(known, each) != getattr(listed, each) for each in _LISTED)

    async def _update(self, read: Callable[[Provider], Awaitable[Provider]], providers: Iterable[Provider]) -> None:
        async def update(provider: Provider) -> None:
            try:
                fresh = await read(provider)
            except PlatformError as error:
                if error.status != _NOT_FOUND or not error.code:  # Without a code, it is not Placement that answered.
                    raise
                self.providers.pop(provider.uuid, None)
            else:
                self.providers.pop(provider.uuid, None)
                self.providers[provider.uuid] = fresh

        await for_each(update, providers, CALLS_AT_ONCE)


_CLOUD = "CUSTOM_RINGYARD_CLOUD_"


class Marks:
    """The bridge's own state in Placement, stored as the names of custom traits that no provider has."""

    def __init__(self, placement: PlacementApi, platform: str) -> None:
        self._placement = placement
        self._prefix = f"CUSTOM_RINGYARD_{digest(platform).upper()}_"

    async def cloud_ids(self, providers: Iterable[str]) -> list[str]:
        """Placement has no id of its own. Copies that start together make the same one, if there is any provider."""
        if not (traits := await self._placement.list_traits(_CLOUD)):
            seed = min(providers, default=secrets.token_hex())
            await self._placement.create_trait(trait := _CLOUD + digest(seed).upper())
            traits = [trait]
        return sorted(trait.removeprefix(_CLOUD).lower() for trait in traits)

    async def recall(self) -> Memory:
        ledger, incarnation, spared = "", "", set()
        for trait in await self._placement.list_traits(self._prefix):
            match trait.removeprefix(self._prefix).lower().split("_"):
                case ["ledger", id, number]:
                    ledger, incarnation = id, number
                case ["spared", consumer]:
                    spared.add(str(uuid.UUID(consumer)))
        return Memory(ledger, incarnation, frozenset(spared))

    async def remember(self, memory: Memory) -> None:
        """The ledger is written last and nothing is deleted before it, so an interruption loses nothing."""
        names = [f"spared_{uuid.UUID(consumer).hex}" for consumer in memory.spared]
        wanted = [self._prefix + name.upper() for name in (*names, f"ledger_{memory.ledger}_{memory.incarnation}")]
        stored = set(await self._placement.list_traits(self._prefix))
        for trait in wanted:
            if trait not in stored:
                await self._placement.create_trait(trait)
        for trait in stored.difference(wanted):
            await self._placement.delete_trait(trait)
