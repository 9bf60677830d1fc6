"""The client's calls about the calendar."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from datetime import datetime

from ringyard.api import reservations as api
from ringyard.api.reservations import Reservation
from ringyard.client.core import AsyncCore


class ReservationCalls(AsyncCore):
    async def put_reservation(
        self,
        name: str,
        /,
        *,
        where: str | Mapping[str, str | Sequence[str]] | None = None,
        count: int | None = None,
        start: datetime | str | None = None,
        end: datetime | str | None = None,
        every: float | str | None = None,
        tenants: Iterable[str] = (),
        reason: str = "",
    ) -> Reservation:
        """Keep hosts for `tenants`, or with none for maintenance. Times need a zone, and default to now and never."""
        body = {"where": where, "count": count, "start": start, "end": end, "every": every, "reason": reason}
        names = [tenants] if isinstance(tenants, str) else list(tenants)
        return await self._change(api.PUT_RESERVATION, name, body=body | {"tenants": names})

    async def get_reservation(self, name: str, /) -> Reservation:
        """One reservation, with its hosts and the work that overlaps it."""
        return await self._fetch(api.GET_RESERVATION, name)

    def list_reservations(self) -> AsyncIterator[Reservation]:
        """The reservations, by name."""
        return self._list(api.LIST_RESERVATIONS, Reservation)

    async def delete_reservation(self, name: str, /) -> None:
        """Cancel a reservation, or end it early."""
        await self._delete(api.DELETE_RESERVATION, name)
