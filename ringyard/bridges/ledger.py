"""The requests that concern one platform: those that its bridge made, and any with an instance on its hosts."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ringyard import Instance, Request
from ringyard.bridges.hosts import is_on

Key = tuple[str, str]
"""Tenant and id."""


class Seat(NamedTuple):
    request: Request
    instance: Instance


def key_of(request: Request) -> Key:
    return request.tenant, request.id


def seat_of(request: Request, instance: Instance) -> str:
    """Names one instance for good: an id can be used again, but a uid cannot."""
    return f"{request.uid}/{instance.member}/{instance.index}"


def section(request: Request, name: str) -> Mapping[str, Any]:
    """A part of the annotations, which anyone may have written in any form."""
    found = request.raw.get("annotations", {}).get(name)
    return found if isinstance(found, dict) else {}


class Ledger:
    def __init__(self, platform: str, kind: str) -> None:
        self.platform, self._kind = platform, kind
        self.requests: dict[Key, Request] = {}
        self.seats: dict[str, Seat] = {}
        self._replaced: dict[Key, list[Request]] = {}

    def made_here(self, request: Request) -> bool:
        return section(request, self._kind).get("platform") == self.platform

    def instances(self, request: Request) -> list[Instance]:
        return [instance for instance in request.instances if is_on(instance.host, self.platform)]

    def concerns(self, request: Request) -> bool:
        return self.made_here(request) or bool(self.instances(request))

    def put(self, key: Key, request: Request | None) -> None:
        new = request if request and self.concerns(request) else None
        old = self.requests.pop(key, None)
        if old:
            for instance in self.instances(old):
                del self.seats[seat_of(old, instance)]
        if new:
            self.requests[key] = new
            self.seats |= {seat_of(new, instance): Seat(new, instance) for instance in self.instances(new)}
        if old != new:
            self._replaced.setdefault(key, []).extend([old] if old else [])

    def replace_all(self, requests: Iterable[Request]) -> None:
        listed = {key_of(request): request for request in requests}
        for key in [*self.requests.keys() - listed.keys(), *listed]:
            self.put(key, listed.get(key))

    def take_changes(self) -> dict[Key, list[Request]]:
        """What changed since the last call, each with the versions that it had meanwhile."""
        changes, self._replaced = self._replaced, {}
        return changes
