"""The API of tenants: quotas, weights and highest priorities."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from ringyard.api.decoding import Body
from ringyard.api.endpoints import Section, Takes
from ringyard.api.fields import AmountMap, Name, bounded, whole_from
from ringyard.api.replies import Amount, ConfigListing, Document, Numbers, Omitted
from ringyard.api.roles import Access
from scheduler.model import limits

HEAVIEST = 1_000_000


class TenantBody(Body):
    name: Name | None = None
    quota: AmountMap = {}
    """Caps the sum over its placed requests."""
    weight: Annotated[Any, bounded(type="number", minimum=0.001, maximum=HEAVIEST)] = 1
    """Its share, among tenants that wait."""
    max_priority: Annotated[int | float, whole_from(0, limits.PRIORITY)] = 0
    """The highest `priority` that a token bound to it may give."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Tenant(Document):
    """A tenant's caps, its weight in the queue, its highest priority, and what its placed requests hold."""

    name: str
    quota: Numbers = field(default_factory=dict)
    weight: Amount = 1
    max_priority: int = 0
    used: Omitted[Numbers] = field(default_factory=dict)
    """In reads."""


TENANTS = Section("tenants", "Quotas and weights. Any name is a tenant, described or not.")
PUT_TENANT, LIST_TENANTS, GET_TENANT, DELETE_TENANT = TENANTS.add_collection(
    "tenant",
    "tenants",
    Tenant,
    ConfigListing[Tenant],
    Takes(TenantBody, {"quota": {"cpu": 100}}),
    readers=Access.READ_REQUESTS,
)
