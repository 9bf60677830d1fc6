"""Small documents that admins write: tenants, policies, probes, profiles. Every replica keeps all of them.

A change raises the rules' version, so no transaction that was decided under the old ones can land after it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from msgspec import Struct, msgpack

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
    """Never changed: a new one takes its place."""

    def __init__(self, items: Iterable[ConfigItem] = ()) -> None:
        self.items = {item.key: item for item in items}
        self._decoded: dict[str, Mapping[str, Any]] = {}

    def of(self, kind: str, body: type[T]) -> Mapping[str, T]:
        """The documents of one kind, in name order."""
        if kind not in self._decoded:
            items = sorted((item for item in self.items.values() if item.kind == kind), key=lambda item: item.name)
            self._decoded[kind] = {item.name: msgpack.decode(item.body, type=body) for item in items}
        return self._decoded[kind]


def config_key(kind: str, name: str) -> str:
    return f"{kind}+{name}"
