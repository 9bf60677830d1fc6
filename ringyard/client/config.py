"""The client's calls about config: tenants, policies and their readings, probes, bundles and profiles."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from ringyard.api import policies as policies_api
from ringyard.api import profiles as profiles_api
from ringyard.api import tenants as tenants_api
from ringyard.api.policies import Applied, Policy, Probe, State
from ringyard.api.profiles import Profile, Usage
from ringyard.api.tenants import Tenant
from ringyard.client import wire
from ringyard.client.core import Amounts, AsyncCore, read_reply


class ConfigCalls(AsyncCore):
    async def put_tenant(
        self,
        name: str,
        /,
        *,
        quota: Amounts | None = None,
        weight: float | Decimal = 1,
        max_priority: int = 0,
        parent: str | None = None,
        guarantee: Amounts | None = None,
        classes: Sequence[Mapping[str, Any]] = (),
        min_runtime: float | str | None = None,
    ) -> None:
        """Describe a tenant anew. A lower quota evicts nothing. A class has `where`, and `quota` or `guarantee`."""
        more = {"parent": parent, "guarantee": guarantee, "classes": list(classes), "min_runtime": min_runtime}
        body: dict[str, Any] = {"quota": quota or {}, "weight": weight, "max_priority": max_priority}
        body |= {field: value for field, value in more.items() if value}
        await self._send(tenants_api.PUT_TENANT, name, body=body)

    async def get_tenant(self, name: str, /) -> Tenant:
        """One tenant, described or not."""
        return await self._fetch(tenants_api.GET_TENANT, name)

    def list_tenants(self) -> AsyncIterator[Tenant]:
        """The tenants that have been described."""
        return self._list(tenants_api.LIST_TENANTS, Tenant)

    async def delete_tenant(self, name: str, /) -> None:
        """Drop all that was set for a tenant. Its requests stay."""
        await self._delete(tenants_api.DELETE_TENANT, name)

    async def put_policy(self, name: str, policy: Mapping[str, Any], /) -> None:
        """Set a policy. It is in force on every replica when this returns."""
        await self._send(policies_api.PUT_POLICY, name, body=policy)

    async def get_policy(self, name: str, /) -> Policy:
        """One policy."""
        return await self._fetch(policies_api.GET_POLICY, name)

    def list_policies(self) -> AsyncIterator[Policy]:
        """The policies, by name."""
        return self._list(policies_api.LIST_POLICIES, Policy)

    async def delete_policy(self, name: str, /) -> None:
        """Remove a policy."""
        await self._delete(policies_api.DELETE_POLICY, name)

    async def report(
        self,
        values: Mapping[str, bool | int | float | Decimal | str | None],
        /,
        host: str | None = None,
        *,
        ttl: float | str | None = None,
    ) -> None:
        """Merge readings of a host, or else of the site. None withdraws one; `ttl` is 60 seconds if not given."""
        for name, value in values.items():
            if isinstance(value, float | Decimal) and not Decimal(value).is_finite():  # JSON would make it null.
                raise ValueError(f"the reading {name} is {value}, and must be finite")
        body = {"values": values, "ttl": ttl}
        if host is None:
            await self._send(policies_api.PUT_SITE_READINGS, body=body)
        else:
            await self._send(policies_api.PUT_HOST_READINGS, host, body=body)

    async def get_state(self, hosts: Iterable[str] = (), /) -> State:
        """The site's readings, and those of these hosts that exist, with theirs."""
        names = list(hosts)
        whole: dict[str, Any] = {"hosts": []}
        for first in range(0, len(names) or 1, wire.HOSTS_IN_CALL):
            part = await self._fetch(
                policies_api.QUERY_STATE, body={"hosts": names[first : first + wire.HOSTS_IN_CALL]}
            )
            whole = part.raw | {"hosts": [*whole["hosts"], *part.raw["hosts"]]}
        return read_reply(State, whole)

    async def put_probe(self, name: str, probe: Mapping[str, Any], /) -> Probe:
        """Create a probe, or describe it anew."""
        return await self._change(policies_api.PUT_PROBE, name, body=probe)

    async def get_probe(self, name: str, /) -> Probe:
        """One probe, with its last result."""
        return await self._fetch(policies_api.GET_PROBE, name)

    def list_probes(self) -> AsyncIterator[Probe]:
        """Every probe, with its last result, in name order."""
        return self._list(policies_api.LIST_PROBES, Probe)

    async def delete_probe(self, name: str, /) -> None:
        """Delete a probe, and with it its readings."""
        await self._delete(policies_api.DELETE_PROBE, name)

    async def apply(
        self, bundle: Mapping[str, Sequence[Mapping[str, Any]]], /, *, dry_run: bool = False, delete: bool = False
    ) -> Applied:
        """Set all the `policies`, `probes` and `profiles` of a bundle, or none. With `delete`, delete them."""
        query = {"dry_run": "true" if dry_run else None, "delete": "true" if delete else None}
        if dry_run:
            return await self._fetch(policies_api.APPLY, query=query, body=bundle)
        return await self._change(policies_api.APPLY, query=query, body=bundle)

    async def put_profile(self, name: str, profile: Mapping[str, Any], /) -> None:
        """Give a name to some `resources`, `shared` or `phases`."""
        await self._send(profiles_api.PUT_PROFILE, name, body=profile)

    async def get_profile(self, name: str, /) -> Profile:
        """One named profile."""
        return await self._fetch(profiles_api.GET_PROFILE, name)

    def list_profiles(self) -> AsyncIterator[Profile]:
        """Every named profile."""
        return self._list(profiles_api.LIST_PROFILES, Profile)

    async def delete_profile(self, name: str, /) -> None:
        """Remove a named profile. Stored requests, and what has been learned under the name, stay."""
        await self._delete(profiles_api.DELETE_PROFILE, name)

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
        await self._send(profiles_api.REPORT_USAGE, name, query={"tenant": tenant}, body=body)

    async def get_usage(self, name: str, /, *, tenant: str | None = None) -> Usage:
        """What has been learned of one profile."""
        return await self._fetch(profiles_api.GET_USAGE, name, query={"tenant": tenant})

    def list_usage(self, *, tenant: str | None = None) -> AsyncIterator[Usage]:
        """The learned profiles of one tenant, or of all that the caller may see, in no particular order."""
        return self._list(profiles_api.LIST_USAGE, Usage, tenant=tenant)

    async def forget_usage(self, name: str, /, *, tenant: str | None = None) -> None:
        """Drop what has been learned of a profile, its peaks included."""
        await self._delete(profiles_api.FORGET_USAGE, name, {"tenant": tenant})
