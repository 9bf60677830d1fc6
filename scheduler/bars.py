"""What rules a shard's hosts out for a request, beyond the request's own fields."""

from scheduler.draft import Draft
from scheduler.errors import NeedsCoordinator
from scheduler.fit import NO_NEEDS, Needs
from scheduler.records import Rules
from scheduler.requests import RequestSpec
from scheduler.table import HostTable
from scheduler.tenants import tenant_in

RESERVED = "reserved"


def bars(table: HostTable, rules: Rules, spec: RequestSpec, now: float) -> Needs:
    """A reserved host is barred whole. The queue, which is asked before a refusal, knows what is to spare there."""
    reservation = rules.reservation
    if reservation is None or table.hosts.keys().isdisjoint(reservation.hosts) or not reservation.binds(spec, now):
        return NO_NEEDS
    return Needs(further=((RESERVED, ~table.mask_of(reservation.hosts)),))


def require_local(draft: Draft, spec: RequestSpec) -> None:
    """The router may have gone by older rules."""
    if draft.config.items and tenant_in(draft.config, spec.tenant).quota:
        raise NeedsCoordinator
