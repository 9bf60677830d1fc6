"""A tenant's quota, weight and highest priority. A tenant needs no document to submit requests."""

from collections.abc import Mapping

from msgspec import Struct

from scheduler.amounts import WHOLE, Amounts, to_text
from scheduler.config import Config
from scheduler.errors import OverQuota

TENANT = "tenant"


class Tenant(Struct, frozen=True, omit_defaults=True):
    quota: Amounts = {}
    """A resource that is not listed has no cap."""
    weight: int = WHOLE
    """In thousandths."""
    max_priority: int = 0
    """The highest priority that a token bound to it may give."""


_UNLISTED = Tenant()


def tenant_in(config: Config, name: str) -> Tenant:
    return config.of(TENANT, Tenant).get(name, _UNLISTED)


def over_quota(name: str, quota: Amounts, used: Mapping[str, int], more: Mapping[str, int]) -> OverQuota | None:
    """Only what grows is checked, so a tenant that is over one cap can still use other resources."""
    for resource, cap in quota.items():
        wanted, in_use = more.get(resource, 0), used.get(resource, 0)
        if wanted > 0 and in_use + wanted > cap:
            most, uses, asks = (to_text(resource, amount) for amount in (cap, in_use, wanted))
            detail = f"tenant {name} has a quota of {most} {resource}, uses {uses}, and asks for {asks} more"
            return OverQuota(detail, reasons={}, resource=resource)
    return None
