"""The client's calls for probes and bundles."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ringyard.client.core import AsyncCore
from ringyard.client.replies import Amount, Document, read_reply
from ringyard.client.threads import BlockingCore, blocking, iterating


@dataclass(frozen=True, kw_only=True, slots=True)
class ProbeStatus:
    """The last run. `state` is `ok`, `failed`, `starting` or `unknown`."""

    state: str
    at: datetime | None = None
    value: Amount | None = None
    hosts: int | None = None
    skipped: int | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Probe(Document):
    """What it asks is in `raw`. Only a probe that was read has a `status`."""

    name: str
    reading: str
    host: str | None = None
    status: ProbeStatus | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    """What became of one entry of a bundle: `created`, `changed`, `deleted` or `unchanged`."""

    kind: str
    name: str
    action: str
    before: dict[str, Any] | None = None
    after: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Applied(Document):
    changes: tuple[Change, ...]


class AsyncBundleCalls(AsyncCore):
    async def apply(
        self, bundle: Mapping[str, Sequence[Mapping[str, Any]]], /, *, dry_run: bool = False, delete: bool = False
    ) -> Applied:
        """Set all the `policies`, `probes` and `profiles` of a bundle, or none. With `delete`, delete them."""
        query = {"dry_run": "true" if dry_run else None, "delete": "true" if delete else None}
        if dry_run:
            return await self._fetch(Applied, "POST", "apply", query=query, body=bundle)
        return read_reply(Applied, (await self._transport.call("POST", "apply", query=query, body=bundle)).unwrap())

    async def put_probe(self, name: str, probe: Mapping[str, Any], /) -> Probe:
        """Create a probe, or describe it anew."""
        return read_reply(Probe, (await self._transport.call("PUT", "probes", name, body=probe)).unwrap())

    async def get_probe(self, name: str, /) -> Probe:
        """One probe, with its last result."""
        return await self._fetch(Probe, "GET", "probes", name)

    def list_probes(self) -> AsyncIterator[Probe]:
        """Every probe, with its last result, in name order."""
        return self._list(Probe, "probes", {})

    async def delete_probe(self, name: str, /) -> None:
        """Delete a probe, and with it its readings."""
        await self._delete("probes", name)


class BundleCalls(BlockingCore):
    apply = blocking(AsyncBundleCalls.apply)
    put_probe = blocking(AsyncBundleCalls.put_probe)
    get_probe = blocking(AsyncBundleCalls.get_probe)
    list_probes = iterating(AsyncBundleCalls.list_probes)
    delete_probe = blocking(AsyncBundleCalls.delete_probe)
