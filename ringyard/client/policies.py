"""The client's calls for policies and readings."""

from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ringyard.client import wire
from ringyard.client.core import AsyncCore
from ringyard.client.replies import Document, Host, read_reply
from ringyard.client.threads import BlockingCore, blocking, iterating


@dataclass(frozen=True, kw_only=True, slots=True)
class GateStatus:
    """`state` is `open`, `closed`, `per_request` for a gate that reads the request, or `broken` for any policy."""

    state: str
    detail: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Policy(Document):
    """One step of the chain. It has one of `filter`, `score`, `gate`, `url` and `command`; `raw` has its options."""

    name: str
    priority: int = 0
    when: str | None = None
    filter: str | None = None
    score: str | None = None
    gate: str | None = None
    url: str | None = None
    command: tuple[str, ...] | None = None
    status: GateStatus | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class MeasuredHost(Host):
    """A host with its readings."""

    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class State(Document):
    """Some hosts, and the site's readings."""

    hosts: tuple[MeasuredHost, ...] = ()
    site: dict[str, Any] = field(default_factory=dict)


class AsyncPolicyCalls(AsyncCore):
    async def put_policy(self, name: str, policy: Mapping[str, Any], /) -> None:
        """Set a policy. It is in force on every replica when this returns."""
        (await self._transport.call("PUT", "policies", name, body=policy)).unwrap()

    async def get_policy(self, name: str, /) -> Policy:
        """One policy."""
        return await self._fetch(Policy, "GET", "policies", name)

    def list_policies(self) -> AsyncIterator[Policy]:
        """The policies, by name."""
        return self._list(Policy, "policies", {})

    async def delete_policy(self, name: str, /) -> None:
        """Remove a policy."""
        await self._delete("policies", name)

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
        path = ("site",) if host is None else ("hosts", host)
        (await self._transport.call("PUT", "metrics", *path, body={"values": values, "ttl": ttl})).unwrap()

    async def get_state(self, hosts: Iterable[str] = (), /) -> State:
        """The site's readings, and those of these hosts that exist, with theirs."""
        names = list(hosts)
        whole: dict[str, Any] = {"hosts": []}
        for first in range(0, len(names) or 1, wire.HOSTS_IN_CALL):
            part = await self._fetch(
                Document, "POST", "state", body={"hosts": names[first : first + wire.HOSTS_IN_CALL]}
            )
            whole = part.raw | {"hosts": [*whole["hosts"], *part.raw["hosts"]]}
        return read_reply(State, whole)


class PolicyCalls(BlockingCore):
    put_policy = blocking(AsyncPolicyCalls.put_policy)
    get_policy = blocking(AsyncPolicyCalls.get_policy)
    list_policies = iterating(AsyncPolicyCalls.list_policies)
    delete_policy = blocking(AsyncPolicyCalls.delete_policy)
    report = blocking(AsyncPolicyCalls.report)
    get_state = blocking(AsyncPolicyCalls.get_state)
