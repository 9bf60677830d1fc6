"""The reservation mask: the hosts that a reservation leaves to the requests that it binds."""

from scheduler.model.records import RESERVED, Reservation
from scheduler.placement.fit import NO_MASK, FeasibilityMask
from scheduler.placement.table import HostTable


def reservation_mask(table: HostTable, reservation: Reservation | None) -> FeasibilityMask:
    """A reserved host is ruled out whole. The queue, which is asked before a refusal, knows what is to spare there."""
    if reservation and reservation.quota:
        return FeasibilityMask(further=((RESERVED, ~table.present),))
    if reservation is None or table.hosts.keys().isdisjoint(reservation.hosts):
        return NO_MASK
    return FeasibilityMask(further=((RESERVED, ~table.mask_of(reservation.hosts)),))
