"""Bound the work that a replica has taken on, and the bytes of the bodies that it holds.

A call is let in whenever there is any room, whatever its weight. So light calls cannot starve a batch, and the bound
is passed by one call at most.
"""

from ringyard.server.settings import MAX_IN_FLIGHT
from scheduler.model.errors import Busy

BODIES_BYTES = 64 * 2**20
_SMALL_BODY_BYTES = 8 * 2**10  # Never refused for its size, so that large uploads cannot shut out plain requests.
_URGENT_FACTOR = 2


class Admission:
    def __init__(self, limit: int = MAX_IN_FLIGHT, bodies_bytes: int = BODIES_BYTES) -> None:
        self.limit = limit
        self.weight = 0
        self.free_bytes = bodies_bytes
        self.shed = 0
        """Submissions refused before they were parsed."""

    def refusal(self) -> Busy:
        return Busy(f"this replica is at its limit of work in flight ({self.limit}); nothing was changed")


class Permit:
    """One call's share. An `urgent` call, such as a release, still gets in when others are refused."""

    __slots__ = ("_admission", "_bytes", "_limit", "_weight")

    def __init__(self, admission: Admission, urgent: bool = False) -> None:
        self._admission = admission
        self._limit = admission.limit * _URGENT_FACTOR if urgent else admission.limit
        self._weight = self._bytes = 0

    def enter(self) -> None:
        if self._admission.weight >= self._limit:
            raise self._admission.refusal()
        self.add_weight(1)

    def add_weight(self, weight: int) -> None:
        self._weight += weight
        self._admission.weight += weight

    def step_out(self) -> None:
        """Give back the weight while waiting for the client, who could otherwise hold it by sending slowly."""
        self.add_weight(-self._weight)

    def hold_bytes(self, count: int) -> None:
        if count > self._admission.free_bytes and self._bytes + count > _SMALL_BODY_BYTES:
            raise Busy(f"this replica is at its limit of {BODIES_BYTES} bytes of bodies at once; nothing was changed")
        self._bytes += count
        self._admission.free_bytes -= count

    def close(self) -> None:
        self._admission.weight -= self._weight
        self._admission.free_bytes += self._bytes
        self._weight = self._bytes = 0
