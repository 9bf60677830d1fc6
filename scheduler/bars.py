"""The reservation mask: the hosts that a reservation leaves to the requests that it binds."""

from scheduler.fit import NO_NEEDS, Needs
from scheduler.records import Reservation
from scheduler.table import HostTable

RESERVED = "reserved"


def bars(table: HostTable, reservation: Reservation | None) -> Needs:
    """A reserved host is ruled out whole. The queue, which is asked before a refusal, knows what is to spare there."""
    if reservation is None or table.hosts.keys().isdisjoint(reservation.hosts):
        return NO_NEEDS
    return Needs(further=((RESERVED, ~table.mask_of(reservation.hosts)),))
