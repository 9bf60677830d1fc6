"""Failures that keep their class and code when they cross the link between replicas."""

from typing import Any, ClassVar

_CLASSES: dict[str, type["Fault"]] = {}


class Fault(Exception):
    """A failure with a stable code, a sentence for people, and plain data for programs."""

    code: ClassVar[str] = "internal"

    def __init__(self, detail: str = "", **facts: Any) -> None:
        super().__init__(detail)
        self.detail = detail
        self.facts = facts

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls


def rebuild_fault(class_name: str, detail: str, facts: dict[str, Any]) -> Fault:
    return _CLASSES.get(class_name, Fault)(detail, **facts)


class Unavailable(Fault):
    """The store or a peer did not answer. A write may or may not have happened."""

    code = "unavailable"


class Unreachable(Unavailable):
    """The call was never sent, so it had no effect."""


class RingMoved(Unreachable):
    """The call was made for a ring that is no longer current, and had no effect."""


class GaveUp(Fault):
    """An `Unavailable` after which it is unsafe to try again within the same call."""

    code = "unavailable"


class FormatTooNew(Fault):
    """Stored data was written by a later release."""
