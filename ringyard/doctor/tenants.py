"""What may be amiss in the tree of tenants, judged by their documents. No I/O."""

from collections.abc import Iterator, Sequence
from typing import Any

Document = dict[str, Any]


def tenant_warnings(tenants: Sequence[Document]) -> Iterator[tuple[str, str, str]]:
    """Each with its subject, its detail and its remedy."""
    shrunk: dict[str, list[str]] = {}
    for tenant in tenants:
        for terms in (tenant, *tenant.get("classes", ())):
            for resource, amount in terms.get("guarantee", {}).items():
                if (in_force := terms.get("guarantee_in_force", {}).get(resource, 0)) < amount:
                    subject = resource if terms is tenant else f"{resource} in classes"
                    shrunk.setdefault(subject, []).append(f"{tenant['name']} has {in_force} of its {amount}")
    for subject, cases in shrunk.items():
        detail = f"those of {subject} exceed the cluster, and shrink in proportion: {', '.join(cases[:3])}"
        yield "guarantees", detail, "Add or uncordon hosts, or lower the guarantees."
    names = {tenant["name"] for tenant in tenants}
    listed = {resource for tenant in tenants for resource, amount in tenant.get("guarantee", {}).items() if amount}
    for tenant in tenants:
        subject, own = f"tenant {tenant['name']}", tenant.get("guarantee_in_force", {})
        if (parent := tenant.get("parent")) and parent not in names:
            yield subject, f"its parent {parent} is not described", f"Check the name, or describe {parent}."
        if own and (missing := ", ".join(sorted(listed - own.keys() - tenant.get("guarantee", {}).keys()))):
            detail = f"others are guaranteed {missing}, and it is not, so all its work that needs {missing} borrows"
            yield subject, detail, f"Add {missing} to its guarantee."
