"""The API of tenants: their tree, quotas, guarantees and weights."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from ringyard.api.decoding import Body
from ringyard.api.endpoints import Section, Takes
from ringyard.api.fields import AmountMap, DurationOrNone, Name, Where, bounded, whole_from
from ringyard.api.replies import Amount, ConfigListing, Document, Numbers, Omitted
from ringyard.api.roles import Access
from scheduler.model import limits

HEAVIEST = 1_000_000


class HostClassBody(Body):
    """A quota and a guarantee that count only the instances on some hosts."""

    where: Where
    quota: AmountMap = {}
    guarantee: AmountMap = {}


class TenantBody(Body):
    name: Name | None = None
    parent: Name | None = None
    """Its use also counts for that tenant, and so on upwards."""
    quota: AmountMap = {}
    """Caps the sum over its placed requests."""
    guarantee: AmountMap = {}
    """Room that it can always get back. Meanwhile it is lent to preemptible work."""
    classes: list[HostClassBody] = []
    weight: Annotated[Any, bounded(type="number", minimum=0.001, maximum=HEAVIEST)] = 1
    """Its share, among tenants that wait."""
    max_priority: Annotated[int | float, whole_from(0, limits.PRIORITY)] = 0
    """The highest `priority` that a token bound to it may give."""
    min_runtime: DurationOrNone = None
    """Its work is not evicted before it has run this long."""


@dataclass(frozen=True, kw_only=True, slots=True)
class HostClass:
    """A tenant's terms on some hosts. Its other fields are as the tenant's."""

    where: Where
    quota: Numbers = field(default_factory=dict)
    guarantee: Numbers = field(default_factory=dict)
    guarantee_in_force: Omitted[Numbers] = field(default_factory=dict)
    used: Omitted[Numbers] = field(default_factory=dict)
    borrowed: Omitted[Numbers] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Tenant(Document):
    """A tenant's terms, and what its placed requests hold."""

    name: str
    quota: Numbers = field(default_factory=dict)
    weight: Amount = 1
    max_priority: int = 0
    parent: Omitted[str | None] = None
    guarantee: Omitted[Numbers] = field(default_factory=dict)
    classes: Omitted[list[HostClass]] = field(default_factory=list)
    min_runtime: Omitted[float] = 0.0
    """In seconds."""
    used: Omitted[Numbers] = field(default_factory=dict)
    """In reads, like the rest. It counts the tenants below it too."""
    guarantee_in_force: Omitted[Numbers] = field(default_factory=dict)
    """With what its children's add, and less if all guarantees together exceed the cluster."""
    borrowed: Omitted[Numbers] = field(default_factory=dict)
    """Its use beyond that, of the resources that some guarantee lists."""
    past_use: Omitted[Numbers] = field(default_factory=dict)
    """Its mean use, in which the past weighs half as much with every half-life."""


TENANTS = Section("tenants", "Quotas, guarantees and weights. Any name is a tenant, described or not.")
PUT_TENANT, LIST_TENANTS, GET_TENANT, DELETE_TENANT = TENANTS.add_collection(
    "tenant",
    "tenants",
    Tenant,
    ConfigListing[Tenant],
    Takes(TenantBody, {"quota": {"cpu": 100}}),
    readers=Access.READ_REQUESTS,
)
