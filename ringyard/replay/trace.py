"""What every trace format is read into."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ringyard.api.replies import Amount

RACK = "rack"
FAULT_DOMAINS = 3


@dataclass(frozen=True, slots=True)
class GroupRule:
    """A group's pods share one rack, or share no host, or share a rack only with pods of their own domain."""

    kind: Literal["affinity", "anti-affinity", "fault_domain"]
    group: int
    domain: int = 0

    @property
    def member(self) -> str:
        return f"domain-{self.domain}" if self.kind == "fault_domain" else "main"

    def as_constraints(self) -> list[dict[str, Any]]:
        name = f"{self.kind}-{self.group}"
        if self.kind == "affinity":
            return [{"type": "together", "by": RACK, "group": name}]
        if self.kind == "anti-affinity":
            return [{"type": "apart", "by": "host", "group": name}]
        pairs = (sorted((self.domain, other)) for other in range(FAULT_DOMAINS) if other != self.domain)
        return [
            {"type": "apart", "by": RACK, "between": [f"domain-{a}", f"domain-{b}"], "group": f"{name}-{a}-{b}"}
            for a, b in pairs
        ]


@dataclass(frozen=True, slots=True)
class Pod:
    """One instance to place. `where` maps a label to the values that it may have."""

    id: str
    resources: dict[str, Amount]
    where: dict[str, tuple[str, ...]] = field(default_factory=dict)
    cells: int = 0
    rule: GroupRule | None = None

    def as_request(self) -> dict[str, Any]:
        optional = {"where": self.where, "cells": self.cells}
        shape = {"resources": self.resources} | {name: value for name, value in optional.items() if value}
        if self.rule is None:
            return {"id": self.id, **shape}
        return {
            "id": self.id,
            "members": [{"name": self.rule.member, **shape}],
            "constraints": self.rule.as_constraints(),
        }


@dataclass(frozen=True)
class Trace:
    hosts: list[dict[str, Any]]
    """As the API takes them."""
    pods: list[Pod]
    """In order of arrival. None departs."""
