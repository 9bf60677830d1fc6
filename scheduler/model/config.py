"""Config documents, which admins write and every replica caches: tenants, policies, probes and profiles.

A tenant needs no document to submit requests.

A change raises the rules' version, so no transaction that was decided under the old ones can land after it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, msgpack

from scheduler.model.amounts import WHOLE, Amounts
from scheduler.model.selectors import Selector

T = TypeVar("T")


class ConfigItem(Struct, frozen=True):
    kind: str
    name: str
    body: bytes

    @property
    def key(self) -> str:
        return config_key(self.kind, self.name)


class ConfigChange(Struct, frozen=True):
    kind: str
    name: str
    body: Struct | None
    """None deletes the document."""


class Config:
    """An immutable set of all config documents. An edit makes a new one."""

    def __init__(self, items: Iterable[ConfigItem] = ()) -> None:
        self.items = {item.key: item for item in items}
        self._decoded: dict[str, Mapping[str, Any]] = {}
        self._unreadable: dict[str, Mapping[str, str]] = {}

    def of(self, kind: str, body: type[T]) -> Mapping[str, T]:
        """The documents of one kind, in name order, but for those that are `unreadable`."""
        if kind not in self._decoded:
            self._decode(kind, body)
        return self._decoded[kind]

    def unreadable(self, kind: str, body: type) -> Mapping[str, str]:
        """Why each document of this kind that cannot be decoded cannot, by name."""
        self.of(kind, body)
        return self._unreadable[kind]

    def has(self, kind: str, name: str) -> bool:
        return config_key(kind, name) in self.items

    def _decode(self, kind: str, body: type) -> None:
        decoded: dict[str, Any] = {}
        unreadable = {}
        for item in sorted((item for item in self.items.values() if item.kind == kind), key=lambda item: item.name):
            try:
                decoded[item.name] = msgpack.decode(item.body, type=body)
            except (DecodeError, UnicodeDecodeError, RecursionError) as error:
                unreadable[item.name] = f"its stored record cannot be read ({str(error)[:200]})"
        self._decoded[kind], self._unreadable[kind] = decoded, unreadable


def config_key(kind: str, name: str) -> str:
    return f"{kind}+{name}"


TENANT = "tenant"


class HostClass(Struct, frozen=True, omit_defaults=True):
    """A quota and a guarantee that count only the instances on some hosts."""

    where: Selector
    quota: Amounts = {}
    guarantee: Amounts = {}


class Tenant(Struct, frozen=True, omit_defaults=True):
    quota: Amounts = {}
    """A resource that is not listed has no cap."""
    weight: int = WHOLE
    """In thousandths."""
    max_priority: int = 0
    """The highest priority that a token bound to it may give."""
    parent: str = ""
    guarantee: Amounts = {}
    classes: tuple[HostClass, ...] = ()
    min_runtime: float = 0.0


_UNLISTED = Tenant()


def tenant_in(config: Config, name: str) -> Tenant:
    return config.of(TENANT, Tenant).get(name, _UNLISTED)
