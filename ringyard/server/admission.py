"""Admission control: bounds on the calls that a replica has taken on, and on the bytes of their bodies.

A call is let in whenever there is any room, whatever its weight. So light calls cannot starve a batch, and the bound
is passed by one call at most. Tenants share it as `ring.fairness` describes.
"""

import re

from ring.fairness import CEILING_FACTOR, Holdings
from ringyard.server.settings import MAX_IN_FLIGHT
from scheduler.model.errors import Busy
from scheduler.model.names import DEFAULT_TENANT

BODIES_BYTES = 64 * 2**20
_SMALL_BODY_BYTES = 8 * 2**10  # Never refused for its size, so that large uploads cannot shut out plain requests.
_TENANT = re.compile(rb'"tenant"\s*:\s*"([^"]{1,253})"')
_UNREAD = ""
"""Stands for the tenant of a call whose body, which may name one, has yet to be read."""


class Admission:
    def __init__(self, limit: int = MAX_IN_FLIGHT, bodies_bytes: int = BODIES_BYTES) -> None:
        self.limit = limit
        self.ceiling = CEILING_FACTOR * limit
        """At this weight, not even a newcomer or an urgent call gets in."""
        self.shares = Holdings()
        self.free_bytes = bodies_bytes
        self.shed = 0
        """Submissions refused before they were parsed."""

    @property
    def weight(self) -> int:
        return self.shares.total

    def refusal(self) -> Busy:
        return Busy(f"this replica is at its limit of work in flight ({self.limit}); nothing was changed")


class Permit:
    """One call's share. An `urgent` call, such as a release, still gets in when others are refused."""

    __slots__ = ("_admission", "_bytes", "_named", "_tenant", "_urgent", "_weight")

    def __init__(self, admission: Admission, urgent: bool = False) -> None:
        self._admission = admission
        self._urgent = urgent
        self._named: str | None = None
        self._tenant = _UNREAD
        self._weight = self._bytes = 0

    def charge_to(self, named: str | None, body: bytes | None) -> None:
        """Before `enter`. `named` is the tenant of the token or the query, and `body` is None until it has been read.

        A body is searched, not parsed, so that a refusal stays cheap. A wrong guess gains nothing: a caller who is
        bound to no tenant may name any.
        """
        self._named = named
        if named or body is None:
            self._tenant = named or _UNREAD
        else:
            self._tenant = found[1].decode("latin-1") if (found := _TENANT.search(body)) else DEFAULT_TENANT

    def enter(self) -> None:
        admission = self._admission
        shares = admission.shares
        if not (shares.total < admission.ceiling if self._urgent else shares.admits(self._tenant, admission.limit)):
            raise admission.refusal()
        self.add_weight(1)

    def enter_with(self, body: bytes) -> None:
        """Enter anew, now that the body has been read."""
        self.step_out()
        self.charge_to(self._named, body)
        self.enter()

    def add_weight(self, weight: int) -> None:
        self._weight += weight
        self._admission.shares.add(self._tenant, weight)

    def step_out(self) -> None:
        """Give back the weight while waiting for the client, who could otherwise hold it by sending slowly."""
        self.add_weight(-self._weight)

    def hold_bytes(self, count: int) -> None:
        if count > self._admission.free_bytes and self._bytes + count > _SMALL_BODY_BYTES:
            raise Busy(f"this replica is at its limit of {BODIES_BYTES} bytes of bodies at once; nothing was changed")
        self._bytes += count
        self._admission.free_bytes -= count

    def close(self) -> None:
        self._admission.shares.add(self._tenant, -self._weight)
        self._admission.free_bytes += self._bytes
        self._weight = self._bytes = 0
