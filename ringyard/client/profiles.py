"""The client's calls for profiles."""

from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ringyard.client.core import AsyncCore
from ringyard.client.replies import Amount, Document
from ringyard.client.threads import BlockingCore, blocking, iterating


@dataclass(frozen=True, kw_only=True, slots=True)
class Profile(Document):
    """Needs that an admin has given a name. It has either amounts or phases."""

    name: str
    resources: dict[str, Amount] = field(default_factory=dict)
    shared: dict[str, Amount] = field(default_factory=dict)
    phases: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage(Document):
    """What one tenant's runs of a profile asked for and used, and what the same ask would book if it opted in."""

    name: str
    tenant: str
    runs: int
    ready: bool
    asked: dict[str, Amount] = field(default_factory=dict)
    mean: dict[str, Amount] = field(default_factory=dict)
    usual: dict[str, Amount] = field(default_factory=dict)
    peak: dict[str, Amount] = field(default_factory=dict)
    booked: dict[str, Amount] = field(default_factory=dict)


class AsyncProfileCalls(AsyncCore):
    async def put_profile(self, name: str, profile: Mapping[str, Any], /) -> None:
        """Give a name to some `resources`, `shared` or `phases`."""
        (await self._transport.call("PUT", "profiles", name, body=profile)).unwrap()

    async def get_profile(self, name: str, /) -> Profile:
        """One named profile."""
        return await self._fetch(Profile, "GET", "profiles", name)

    def list_profiles(self) -> AsyncIterator[Profile]:
        """Every named profile."""
        return self._list(Profile, "profiles", {})

    async def delete_profile(self, name: str, /) -> None:
        """Remove a named profile. Stored requests, and what has been learned under the name, stay."""
        await self._delete("profiles", name)

    async def report_usage(
        self,
        name: str,
        /,
        *,
        run: str,
        samples: Iterable[Mapping[str, Any]],
        asked: Mapping[str, int | float | Decimal | str] | None = None,
        tenant: str | None = None,
    ) -> None:
        """Teach a profile one finished run. A sample is `{"at": SECONDS, "used": {...}}`. A repeat counts once."""
        body = {"run": run, "asked": asked or {}, "samples": list(samples)}
        (await self._transport.call("POST", "profiles", name, "usage", query={"tenant": tenant}, body=body)).unwrap()

    async def get_usage(self, name: str, /, *, tenant: str | None = None) -> Usage:
        """What has been learned of one profile."""
        return await self._fetch(Usage, "GET", "profiles", name, "usage", query={"tenant": tenant})

    def list_usage(self, *, tenant: str | None = None) -> AsyncIterator[Usage]:
        """The learned profiles of one tenant, or of all that the caller may see, in no particular order."""
        return self._list(Usage, "usage", {"tenant": tenant})

    async def forget_usage(self, name: str, /, *, tenant: str | None = None) -> None:
        """Drop what has been learned of a profile, its peaks included."""
        answer = await self._transport.call("DELETE", "profiles", name, "usage", query={"tenant": tenant})
        if not (answer.status == 404 and answer.after_lost_send):
            answer.unwrap()


class ProfileCalls(BlockingCore):
    put_profile = blocking(AsyncProfileCalls.put_profile)
    get_profile = blocking(AsyncProfileCalls.get_profile)
    list_profiles = iterating(AsyncProfileCalls.list_profiles)
    delete_profile = blocking(AsyncProfileCalls.delete_profile)
    report_usage = blocking(AsyncProfileCalls.report_usage)
    get_usage = blocking(AsyncProfileCalls.get_usage)
    list_usage = iterating(AsyncProfileCalls.list_usage)
    forget_usage = blocking(AsyncProfileCalls.forget_usage)
